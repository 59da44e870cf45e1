"""Follows each replica's KV events in a thread, and takes out of its tree what it has evicted."""

import time
import weakref
from collections import Counter, deque
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from weaver.core.caches.model import CacheModel
from weaver.engines import lookup
from weaver.engines.events import Endpoints, Interruption, Subscriber
from weaver.engines.layers import Group
from weaver.engines.lookup import ServerLookup
from weaver.engines.mirror import Mirror, SentPrompt
from weaver.engines.protocol import EngineError
from weaver.errors import SettingsError, require
from weaver.planner.listener import Listener
from weaver.planner.plan import Decision, FullPrompt
from weaver.planner.state import State
from weaver.planner.stats import Stats
from weaver.settings import Settings, endpoints
from weaver.support.faults import Faults
from weaver.support.threads import ForkSafeLock, Worker

if TYPE_CHECKING:
    from weaver.engines.server import Server

AUTO = "auto"
"""As `kv_events`, it has each server asked for its endpoints."""
PATIENCE, DOUBT = 60.0, 8
"""After that many seconds and prompts with no event about them, the events count as dead."""

_Locate = Callable[[], Endpoints]


class Feed:
    """Each has its own thread, so that a replica which is down holds up no other."""

    def __init__(
        self,
        replica: int,
        locate: _Locate,
        engine: ServerLookup,
        state: Callable[[], State | None],
        faults: Faults,
    ) -> None:
        self._replica = replica
        self._locate = locate
        self._engine = engine
        self._state = state
        self._warn = partial(_warn, faults)
        self.waiting: deque[tuple[FullPrompt, SentPrompt]] = deque(maxlen=1024)
        self.worker = Worker(self._run)
        self.counts = Counter[bool]()  # of events, by whether they could be followed
        self.live = False
        """Whether the events have lately shown the prompts that were recorded."""
        self.complete = True
        """Whether they tell of every eviction. A tier that has told of none may never do so."""
        self.groups: dict[int, Group] = {}

    def _run(self) -> None:
        while not self.worker.stopped and (server := self._engine.server) is not None:
            try:
                self._follow(server)
            except Exception as error:
                self._warn(str(error) if isinstance(error, EngineError) else error)
            self.live = False
            self.worker.rest(lookup.RETRY)

    def _follow(self, server: "Server") -> None:
        settings = self._engine.settings.informed(server.cache_tokens, server.block_size, None)
        capacity = max(settings.cache_tokens, server.cache_tokens or 0)
        block = server.block_size or settings.block_size
        mirror = Mirror(capacity, block)
        confirmed = time.monotonic()
        source = self._locate()
        with closing(Subscriber(source, self._warn)) as subscriber:
            while not (self.worker.stopped or self._engine.worker.stopped):
                for batch in subscriber.receive(0.05):
                    self._watch(server, mirror)  # a prompt is recorded before its events come
                    followed: list[bool] = []
                    if batch is Interruption.RESTARTED:
                        mirror.clear()
                    elif batch is Interruption.LOST:
                        mirror.lose_track()
                    else:
                        followed = mirror.apply(batch)
                        if self.groups != mirror.groups.seen:
                            self.groups = mirror.groups.seen
                            self._engine.saw(self.groups.values())
                        self.complete = mirror.held.tells_removals or not mirror.held.offloaded
                        self.live |= not mirror.unconfirmed
                    self._change(mirror)
                    self.counts.update(followed)
                self._watch(server, mirror)
                if mirror.review():
                    self._change(mirror)
                if not mirror.unconfirmed:
                    confirmed = time.monotonic()
                elif mirror.unconfirmed >= DOUBT:
                    self.live = False
                    if time.monotonic() - confirmed > PATIENCE:
                        if self._locate() != source:  # it has started again, on other ports
                            mirror.clear()
                            self._change(mirror)
                            return
                        confirmed = time.monotonic()
                        mirror.unconfirmed = 1
                        self._warn(
                            f"no KV event from {source.events} names a prompt that was recorded"
                        )

    def _watch(self, server: "Server", mirror: Mirror) -> None:
        for _ in range(len(self.waiting)):
            prompt, sent = self.waiting.popleft()
            try:
                tokens = server.tokens(prompt.messages, prompt.tools, prompt.options)
                mirror.watch(sent, tokens, prompt.salt)
            except EngineError as error:
                self._warn(lookup.untokenized(error))
                if not error.status:
                    self.waiting.clear()
                    return

    def _change(self, mirror: Mirror) -> None:
        if (state := self._state()) is not None:
            state.change(self._correct, state, mirror)

    def _correct(self, state: State, mirror: Mirror) -> None:
        """Unless a setting gives the second tier's size, the tree grows by what it holds."""
        if self._replica >= len(state.cluster.replicas):  # its rank has only just been found
            return
        tree = state.cluster.replicas[self._replica].cache.tree
        settings = state.settings
        if (offloaded := mirror.offloaded_tokens) and not settings.offload_tokens:
            tree.capacity = max(tree.capacity, settings.cache_tokens + offloaded)
        mirror.correct(tree)


class KvEvents(Listener):
    """The feeds are made once the server has told how many ranks it has."""

    def __init__(self, engine: ServerLookup, state: State, faults: Faults) -> None:
        require("zmq", "events")
        require("msgpack", "events")
        self._engine = engine
        self._settings = state.settings
        self._faults = faults
        self._state: Callable[[], State | None] = weakref.ref(state)  # no thread keeps it alive
        self._guard = ForkSafeLock()
        self._arranged = False
        self.feeds: list[Feed] = []
        self._arrange()

    def wake(self) -> None:
        if not self._arranged:
            try:
                self._arrange()
            except SettingsError as error:
                _warn(self._faults, str(error))
        if self.feeds and not self.feeds[-1].worker.started:
            for feed in self.feeds:
                feed.worker.wake()

    def recorded(self, decision: Decision, cache: CacheModel) -> None:
        if (record := decision.record) and decision.prompt and self.feeds:
            path = [(node, node.reach) for node in cache.tree.path(record.request, record.order)]
            sent = decision.memo["sent"] = SentPrompt(record.request.head, record.end.born, path)
            feed = self.feeds[decision.replica]
            decision.followed = lambda: feed.live and feed.complete
            feed.waiting.append((decision.prompt, sent))

    def cancelled(self, decision: Decision) -> None:
        if sent := decision.memo.get("sent"):
            sent.cancelled = True

    def add_to(self, stats: Stats) -> None:
        for feed in self.feeds:
            stats.events += feed.counts[True]
            stats.skipped_events += feed.counts[False]

    def close(self, wait: bool) -> None:
        self._arranged = True
        for feed in self.feeds:  # so that they all end at the same time
            feed.worker.stop()
        if wait:
            for feed in self.feeds:
                feed.worker.stop(None)

    def _arrange(self) -> None:
        if (server := self._engine.server) is None:
            return
        with self._guard.lock:
            if self._arranged:
                return
            self._arranged = True
            if self._settings.kv_events == AUTO:
                sources = _asked(self._engine, server)
            else:
                given = _given(self._settings, len(self._engine.replicas) or 1, server.ranks)
                sources = [partial(Endpoints, *pair) for pair in given]
            shared = self._engine, self._state, self._faults
            self.feeds = [Feed(index, locate, *shared) for index, locate in enumerate(sources)]


def _warn(faults: Faults, cause: Exception | str) -> None:
    faults.note("goes on with its own model of the cache", cause)


def _asked(engine: ServerLookup, server: "Server") -> list[_Locate]:
    """Return for each replica a function that asks its server for its endpoints."""
    from weaver.engines.discovery import published  # here, since it loads httpx

    if engine.routes and len(engine.settings.replicas) > 1:
        return [partial(published, server, replica) for replica in engine.replicas]
    count = len(engine.replicas) or 1
    if count not in (1, server.ranks):
        raise SettingsError(
            "kv_events: with auto, the replicas must be the engine's data-parallel ranks;"
            " list an endpoint for each"
        )
    return [partial(published, server, f"{engine.settings.engine}#{rank}") for rank in range(count)]


def _given(settings: Settings, replicas: int, ranks: int) -> list[tuple[str, str]]:
    """Return each replica's endpoints, for its events and their replay."""
    events = endpoints(settings.kv_events)
    given = list(zip(events, endpoints(settings.kv_replay) or [""] * len(events), strict=True))
    if len(given) == replicas:
        return given
    if len(given) * ranks != replicas:
        raise SettingsError(
            f"kv_events: it needs one endpoint for each replica, or for each server's first rank;"
            f" it has {len(given)}, and `replicas` has {replicas}"
        )
    return [(_moved(a, rank), _moved(b, rank)) for a, b in given for rank in range(ranks)]


def _moved(endpoint: str, rank: int) -> str:
    """vLLM adds the rank to the port."""
    if not endpoint:
        return endpoint
    if not endpoint.removeprefix("@").startswith("tcp://"):
        raise SettingsError("kv_events: data-parallel ranks publish only on tcp:// endpoints")
    address, _, port = endpoint.rpartition(":")
    return f"{address}:{int(port) + rank}"

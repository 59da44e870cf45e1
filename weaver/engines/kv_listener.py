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
from weaver.engines.events import Break, Subscriber
from weaver.engines.layers import Group
from weaver.engines.lookup import ServerLookup
from weaver.engines.mirror import Mirror, SentPrompt
from weaver.engines.protocol import EngineError
from weaver.engines.server import feeds_by_rank
from weaver.errors import SettingsError, require
from weaver.planner.listener import Listener
from weaver.planner.plan import Decision, FullPrompt
from weaver.planner.state import State
from weaver.planner.stats import Stats
from weaver.support.faults import Faults
from weaver.support.threads import ForkSafeLock, Worker

if TYPE_CHECKING:
    from weaver.engines.server import Server

PATIENCE, DOUBT = 60.0, 8
"""After that many seconds and prompts with no event about them, the events count as dead."""


class Feed:
    """Each has its own thread, so that a replica which is down holds up no other."""

    def __init__(
        self,
        replica: int,
        endpoints: tuple[str, str],
        engine: lookup.ServerLookup,
        state: Callable[[], State | None],
        faults: Faults,
    ) -> None:
        self._replica, self._endpoints, self._engine = replica, endpoints, engine
        self._state, self._warn = state, partial(warn, faults)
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
        mirror, confirmed = Mirror(capacity, block), time.monotonic()
        with closing(Subscriber(*self._endpoints, self._warn)) as subscriber:
            while not (self.worker.stopped or self._engine.worker.stopped):
                for batch in subscriber.receive(0.05):
                    self._watch(server, mirror)  # a prompt is recorded before its events come
                    followed: list[bool] = []
                    if batch is Break.RESTARTED:
                        mirror.clear()
                    elif batch is Break.LOST:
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
                        confirmed, mirror.unconfirmed = time.monotonic(), 1
                        source = self._endpoints[0]
                        self._warn(f"no KV event from {source} names a prompt that was recorded")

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
        tree, settings = state.cluster.replicas[self._replica].cache.tree, state.settings
        if (offloaded := mirror.offloaded_tokens) and not settings.offload_tokens:
            tree.capacity = max(tree.capacity, settings.cache_tokens + offloaded)
        mirror.correct(tree)


def warn(faults: Faults, cause: Exception | str) -> None:
    faults.note("goes on with its own model of the cache", cause)


class KvEvents(Listener):
    """The feeds are made once the server has told how many ranks it has."""

    def __init__(self, engine: ServerLookup, state: State, faults: Faults) -> None:
        require("zmq", "events")
        require("msgpack", "events")
        self._engine, self._settings, self._faults = engine, state.settings, faults
        self._state: Callable[[], State | None] = weakref.ref(state)  # no thread keeps it alive
        self._guard, self._arranged = ForkSafeLock(), False
        self.feeds: list[Feed] = []
        self._arrange()

    @property
    def groups(self) -> dict[int, Group]:
        """The model's groups of layers, by their numbers, as far as the events have shown them."""
        return next(filter(None, (feed.groups for feed in self.feeds)), {})

    def wake(self) -> None:
        if not self._arranged:
            try:
                self._arrange()
            except SettingsError as error:
                warn(self._faults, str(error))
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
        for patience in (0, None) if wait else (0,):  # they all end at the same time
            for feed in self.feeds:
                feed.worker.stop(patience)

    def _arrange(self) -> None:
        if (server := self._engine.server) is None:
            return
        with self._guard.lock:
            if self._arranged:
                return
            self._arranged = True
            found = feeds_by_rank(self._settings, len(self._engine.replicas) or 1, server.ranks)
            shared = self._engine, self._state, self._faults
            self.feeds = [Feed(index, pair, *shared) for index, pair in enumerate(found)]

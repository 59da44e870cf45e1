"""A Weaver's line to its server: set-up, the tokenizer, and the thread that follows KV events."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from typing import Protocol

from weaver.core.tree import Tree
from weaver.engines.discovery import discover
from weaver.engines.events import Break, Subscriber
from weaver.engines.mirror import Mirror
from weaver.engines.protocol import EngineError
from weaver.engines.server import Server
from weaver.errors import LoggableError, require
from weaver.hooks import Sent, Whole
from weaver.inputs.items import Guess
from weaver.inputs.tokens import estimate
from weaver.settings import Settings
from weaver.support.faults import Faults
from weaver.support.locking import ForkSafe

RETRY = 3.0
"""Seconds between tries at a server or an endpoint."""
PATIENCE, DOUBT = 60.0, 8
"""After that many seconds and prompts with no event about them, the feed counts as dead."""
_WAITING = 1024
_ALONE = "goes on with its own model of the cache"


class Owner(Protocol):
    def _adopt(self, server: Server) -> None: ...

    def _correct(self, change: Callable[[Tree], None], events: int, skipped: int) -> None: ...


class Link:
    def __init__(self, settings: Settings, faults: Faults) -> None:
        self._settings, self._faults = settings, faults
        if settings.kv_events:
            require("zmq", "events")
            require("msgpack", "events")
        self.owner: Callable[[], Owner | None] = lambda: None  # weak, so that it can be collected
        self.server: Server | None = None
        self.live = False
        self._waiting: deque[tuple[Whole, Sent]] = deque(maxlen=_WAITING)
        self._guard = ForkSafe()
        self._closed = False
        self._process: int | None = None
        self._thread: threading.Thread | None = None
        self._connect()

    def count(self, text: str) -> int:
        return Guess(estimate(text)) if self.server is None else self.server.count(text)

    def wake(self) -> None:
        if self._process == os.getpid():
            return
        with self._guard.lock:
            if self._process != os.getpid() and (self.server is None or self._settings.kv_events):
                self._thread = threading.Thread(target=self._run, name="weaver", daemon=True)
                self._thread.start()
            self._process = os.getpid()

    def send(self, whole: Whole, sent: Sent) -> None:
        if self._settings.kv_events and self.server is not None and not self._closed:
            self._waiting.append((whole, sent))

    def stop(self) -> None:
        """The thread ends by itself. This takes no lock, so a finalizer may call it."""
        self._closed = True

    def close(self) -> None:
        self.stop()
        if self._thread is not None and self._process == os.getpid():
            self._thread.join()
        server, self.server = self.server, None
        if server is not None:
            server.close()

    def _connect(self) -> None:
        try:
            server = discover(self._settings.engine)
        except EngineError as error:
            final = error.status in (401, 403, 404, 405)  # no later try would do better
            self._closed |= final
            self._warn(error, "keeps its settings" + " until the engine answers" * (not final))
            return
        server.on_guess = lambda error: self._warn(_untokenized(error), "estimates lengths")
        told = {"block_size": server.block_size, "cache_tokens": server.cache_tokens}
        unknown = [n for n in told if not (told[n] or n in self._settings.model_fields_set)]
        if unknown and server.kind != "server":
            cause = EngineError(f"{server.title} did not tell its {' or '.join(unknown)}; set that")
            self._warn(cause, "keeps its defaults")
        self.server = server

    def _run(self) -> None:
        while self.server is None and self._rest():
            self._connect()
            if self.server is not None and (owner := self.owner()) is not None:
                owner._adopt(self.server)
                del owner
        while self._settings.kv_events and self.server is not None and not self._closed:
            try:
                self._follow(self.server)
            except Exception as error:
                self._warn(error)
                self._rest()
            finally:
                self.live = False

    def _follow(self, server: Server) -> None:
        settings = self._settings.informed(server.cache_tokens, server.block_size, None)
        capacity = max(settings.cache_tokens, server.cache_tokens or 0)
        mirror, confirmed = Mirror(capacity, settings.block_size), time.monotonic()
        with closing(Subscriber(settings.kv_events, settings.kv_replay, self._warn)) as subscriber:
            while not self._closed:
                for batch in subscriber.receive(0.05):
                    self._watch(server, mirror)  # a prompt is recorded before its events come
                    if batch is Break.RESTARTED:
                        mirror.clear()
                    elif batch is Break.LOST:
                        mirror.lose_track()
                    else:
                        mirror.apply(batch)
                        self.live |= not mirror.unconfirmed
                    self._correct(mirror)
                self._watch(server, mirror)
                if mirror.review():
                    self._correct(mirror)
                if not mirror.unconfirmed:
                    confirmed = time.monotonic()
                elif mirror.unconfirmed >= DOUBT:
                    self.live = False
                    if time.monotonic() - confirmed > PATIENCE:
                        confirmed, mirror.unconfirmed = time.monotonic(), 1
                        self._warn(EngineError("no KV event names a prompt that was recorded"))

    def _watch(self, server: Server, mirror: Mirror) -> None:
        for _ in range(len(self._waiting)):
            whole, sent = self._waiting.popleft()
            try:
                mirror.watch(sent, server.tokens(whole.messages, whole.tools), whole.salt)
            except EngineError as error:
                self._warn(_untokenized(error))
                if not error.status:
                    self._waiting.clear()
                    return

    def _correct(self, mirror: Mirror) -> None:
        if (owner := self.owner()) is not None:
            owner._correct(mirror.correct, *mirror.counts())

    def _rest(self) -> bool:
        until = time.monotonic() + RETRY
        while not self._closed and time.monotonic() < until:
            time.sleep(0.05)
        return not self._closed

    def _warn(self, error: Exception, outcome: str = _ALONE) -> None:
        own = isinstance(error, EngineError)
        self._faults.note(outcome, LoggableError(str(error)) if own else error)


def _untokenized(error: EngineError) -> EngineError:
    """The server's own words may quote the text."""
    cause = f"it replied {error.status}" if error.status else "it gave no reply"
    return EngineError(f"the engine did not tokenize a text; {cause}")

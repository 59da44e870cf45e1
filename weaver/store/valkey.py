"""A capped stream on Valkey or Redis, which every worker writes to and applies to its own trees."""

import contextlib
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from weaver.core.changes import Cancelled, Change
from weaver.core.request import Erasure
from weaver.errors import LoggableError, SettingsError, require
from weaver.hooks import Member
from weaver.store import entries
from weaver.support.faults import Faults
from weaver.support.locking import ForkSafe

STALE = 1.0
"""Seconds without word from the store after which a `forget` may have been missed."""
WARM_UP = 5.0
"""Seconds for which a new worker waits to catch up."""
_RETRY, _BATCH, _WAITING = 0.25, 200, 10_000
_EVERYTHING = Erasure(None, None, None)


class Stream:
    def __init__(
        self, url: str, length: int, max_age: float, faults: Faults, signature: bytes
    ) -> None:
        self._redis = require("redis", "fleet")
        try:
            parts = urlsplit(url)
            query = dict(parse_qsl(parts.query))
            self._key = f"weaver:{entries.FORMAT_VERSION}:{query.pop('name', 'default')}"
            self._url = url.partition("?")[0].replace(
                "valkey", "redis", parts.scheme.startswith("v")
            )
            self._url += f"?{urlencode(query)}" * bool(query)
            self._connect().connection_pool.make_connection()
        except (ValueError, TypeError):
            raise SettingsError(
                "store: it should be a URL such as redis://127.0.0.1:6379"
            ) from None
        self._length, self._max_age, self._faults = length, max_age, faults
        self._member: Callable[[], Member | None] = lambda: None
        self._guard = ForkSafe()
        self._process: int | None = None
        self._closed = False
        self._last = "0"
        self._heard = -STALE
        self._writable = True
        self._signature = signature

    @property
    def current(self) -> bool:
        """If it refuses our writes, it may refuse another worker's `forget`."""
        return self._writable and time.monotonic() - self._heard < STALE

    def join(self, member: Callable[[], Member | None]) -> None:
        self._member = member
        self.wake()
        self._settled.wait(WARM_UP)

    def wake(self) -> None:
        if self._process == os.getpid():
            return
        with self._guard.lock:
            if self._process == os.getpid():
                return
            self._worker = self._new_name()
            self._waiting: deque[str] = deque(maxlen=_WAITING)
            self._forgets: deque[str] = deque()
            self._work, self._settled = threading.Event(), threading.Event()
            self._writer = threading.Thread(target=self._write, name="weaver", daemon=True)
            self._writer.start()
            threading.Thread(target=self._read, name="weaver", daemon=True).start()
            self._process = os.getpid()

    def publish(self, change: Change) -> None:
        if self._closed:
            if isinstance(change, Erasure):
                self._unsent()
            return
        if not isinstance(change, Erasure):
            self._waiting.append(entries.encode(change))
        elif len(self._forgets) < _WAITING:
            self._forgets.append(entries.encode(change))
        else:  # none may be lost, so the last one stands for all that do not fit
            self._forgets[-1] = entries.encode(_EVERYTHING)
        self._work.set()

    def flush(self) -> None:
        deadline = time.monotonic() + STALE
        while self._forgets and self._writable and time.monotonic() < deadline:
            time.sleep(0.0002)

    def rewind(self) -> None:
        self._worker, self._last = self._new_name(), "0"

    def close(self) -> None:
        """Send what is waiting, if the store takes it at once."""
        self._closed = True
        if self._process == os.getpid() and threading.current_thread() is not self._writer:
            self._work.set()
            self._writer.join(2 * STALE)
            if self._forgets:
                self._unsent()

    def _new_name(self) -> bytes:
        return self._signature + secrets.token_hex(6).encode()

    def _unsent(self) -> None:
        cause = LoggableError("the store was closed before it had it")
        self._faults.note("told no other worker of a forget", cause)

    def _connect(self) -> Any:
        once = require("redis.retry", "fleet").Retry(
            require("redis.backoff", "fleet").NoBackoff(), 0
        )
        waits = {"socket_timeout": STALE, "socket_connect_timeout": STALE, "retry": once}
        return self._redis.Redis.from_url(self._url, protocol=2, **waits)

    def _write(self) -> None:
        with contextlib.closing(self._connect()) as client:
            last = False
            while not last:
                self._work.wait(None if self._writable else _RETRY)
                self._work.clear()
                last = self._closed
                # A record that fails is dropped. A forget is kept, and follows the records.
                some = [self._waiting.popleft() for _ in range(len(self._waiting))]
                forgets = [self._forgets[index] for index in range(len(self._forgets))]
                batch = client.pipeline(transaction=False)
                for entry in some + forgets or (
                    [] if self._writable else [entries.encode(Cancelled(0))]
                ):
                    batch.xadd(self._key, {self._worker: entry}, maxlen=self._length)
                try:
                    batch.execute()
                except Exception as error:
                    self._writable = False
                    self._warn(error)
                    time.sleep(0 if last else _RETRY)
                    continue
                self._writable = True
                for entry in forgets:
                    if self._forgets[0] is entry:
                        self._forgets.popleft()

    def _read(self) -> None:
        with contextlib.closing(self._connect()) as client:
            broken = True
            while not self._closed:
                try:
                    broken = self._take(client, broken)
                except Exception as error:
                    self._warn(error)
                    self._heard, broken = -STALE, True
                    self._settled.set()
                    time.sleep(_RETRY)

    def _take(self, client: Any, broken: bool) -> bool:
        """Apply the next entries. Return whether the worker has yet to catch up after a break."""
        last, asked = self._last, time.monotonic()
        reply = client.xread({self._key: last}, _BATCH, None if broken else 200)
        rows, changes = reply[0][1] if reply else [], []
        if broken and not rows and last != "0" and not client.xrange(self._key, last, last):
            self._last = "0"  # it has lost its stream, and the new one's ids may be lower
            return True
        for worker, entry in (pair for _, fields in rows for pair in fields.items()):
            try:
                if not worker.startswith(self._signature):
                    broken = True  # it may be a forget
                    raise ValueError("it is from a worker with another salt_key")
                if worker != self._worker and (change := entries.decode(entry, self._max_age)):
                    changes.append(change)
            except ValueError as error:
                self._faults.note("passed over an entry in the store", LoggableError(str(error)))
        broken |= not self.current
        caught_up = len(rows) < _BATCH
        if (member := self._member()) is not None and (changes or broken):
            member._merge(changes, doubt=broken and caught_up)
        if rows and self._last is last:
            self._last = rows[-1][0]
        if caught_up:
            self._heard = asked
            self._settled.set()
        return broken and not caught_up

    def _warn(self, error: Exception) -> None:
        """The client's own words may hold a password."""
        cause = LoggableError(f"the store is not usable ({type(error).__name__})")
        self._faults.note("plans alone for now", cause)

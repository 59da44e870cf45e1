"""A capped stream on Valkey or Redis, which every worker writes to and applies to its own trees."""

import contextlib
import functools
import re
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from weaver.core.changes import EVERYTHING, Cancelled
from weaver.core.request import Erasure
from weaver.errors import LoggableError, SettingsError, require
from weaver.inputs.keys import SharedKeys
from weaver.settings import Settings
from weaver.store import entries
from weaver.store.base import Receiver, Store
from weaver.support.faults import Faults
from weaver.support.threads import Worker

_SENTINEL_PORT = 26379

STALE = 1.0
"""Seconds without word from the store after which a `forget` may have been missed."""
WARM_UP = 5.0
"""Seconds for which a new worker waits to catch up."""
_RETRY, _BATCH, _WAITING = 0.25, 200, 10_000
_PACKED = 100
"""Forgets in one row of the stream, so that a long list does not push out every record."""
_UNSENT = "told no other worker of a forget", "the store was closed before it had it"


class _Address:
    """A server says for itself whether it is a cluster's node or a sentinel. Several sentinels
    are listed as in `redis+sentinel://:PASSWORD@HOST:PORT,HOST:PORT/MASTER`.
    """

    def __init__(self, url: str, seconds: float) -> None:
        self._redis = redis = require("redis", "fleet")
        once = redis.retry.Retry(redis.backoff.NoBackoff(), 0)
        self._waits = {"socket_timeout": seconds, "socket_connect_timeout": seconds}
        self._options = self._waits | {"retry": once, "protocol": 2}
        self._sentinels: list[tuple[str, int]] = []
        self._master = ""
        try:
            query = dict(parse_qsl(urlsplit(url).query))
            self.name = query.pop("name", "default")
            self._sentinel_password = query.pop("sentinel_password", None)
            self._url = re.sub("^valkey", "redis", url.partition("?")[0])
            if "+sentinel://" in self._url:
                self._read_sentinels()
            self._url += f"?{urlencode(query)}" * bool(query)
            self._server().connection_pool.make_connection()
        except (ValueError, TypeError):
            examples = "redis://127.0.0.1:6379 or redis+sentinel://127.0.0.1:26379/MASTER"
            raise SettingsError(f"store: it should be a URL such as {examples}") from None

    def connect(self) -> Any:
        """The client follows a failover by itself."""
        if self._sentinels:
            return self._by_sentinels(self._sentinels, self._sentinel_password)
        server = self._server()
        try:
            info = server.info("server")
        except self._redis.ResponseError:  # a user may be allowed only the stream's commands
            return server
        mode = info.get("server_mode") or info.get("redis_mode")
        if mode == "cluster":
            server.close()
            return self._redis.RedisCluster.from_url(
                self._url, require_full_coverage=False, **self._options
            )
        if mode == "sentinel":
            server.close()
            given = self._redis.connection.parse_url(self._url)
            return self._by_sentinels([(given["host"], given["port"])], given.get("password"))
        return server

    def _server(self) -> Any:
        return self._redis.Redis.from_url(self._url, **self._options)

    def _read_sentinels(self) -> None:
        """Leave in the URL what is for the master: its scheme, its user and its database."""
        parts = urlsplit(self._url)
        user, at, hosts = parts.netloc.rpartition("@")
        for host in (urlsplit(f"//{each}") for each in hosts.split(",")):
            if not host.hostname:
                raise ValueError
            self._sentinels.append((host.hostname, host.port or _SENTINEL_PORT))
        self._master, _, database = parts.path.strip("/").partition("/")
        self._url = f"{parts.scheme.removesuffix('+sentinel')}://{user}{at}master/{database}"

    def _by_sentinels(self, sentinels: list[tuple[str, int]], password: str | None) -> Any:
        given = self._redis.connection.parse_url(self._url)
        is_secure = given.pop("connection_class", None) is not None
        given = {name: value for name, value in given.items() if name not in ("host", "port")}
        secure = {name: value for name, value in given.items() if name.startswith("ssl")}
        asking = self._waits | secure | {"password": password, "ssl": is_secure, "protocol": 2}
        sentinel = self._redis.Sentinel(sentinels, sentinel_kwargs=asking)
        master = self._master or _only_master(sentinel.sentinels[0])
        return sentinel.master_for(master, ssl=is_secure, **given | self._options)


def _only_master(sentinel: Any) -> str:
    names = list(sentinel.sentinel_masters())
    if len(names) != 1:
        raise LoggableError("name Sentinel's master, as in redis+sentinel://HOST:PORT/MASTER")
    return str(names[0])


class ValkeyStore(Store):
    def __init__(self, settings: Settings, length: int, max_age: float, faults: Faults) -> None:
        super().__init__()
        self._address = _Address(settings.store, STALE)
        self._key = f"weaver:{entries.FORMAT_VERSION}:{self._address.name}"
        self._length = length
        self._max_age = max_age
        self._faults = faults
        self._writer, self._reader = Worker(self._write, self._prepare), Worker(self._read)
        self._last, self._rewound = "0", False
        self._heard = -STALE
        self._writable = True
        # Workers have the same signature if their keys agree.
        self._signature = b"%04x" % (SharedKeys(settings.key).text("") % 65_536)

    @property
    def current(self) -> bool:
        """If it refuses our writes, it may refuse another worker's `forget`."""
        return self._writable and time.monotonic() - self._heard < STALE

    @property
    def has_sent_forgets(self) -> bool:
        return not self._forgets

    def start(self, receive: Receiver) -> None:
        self._receive = receive
        self.wake()
        self._settled.wait(WARM_UP)

    def wake(self) -> None:
        if self._writer.wake():
            self._reader.wake()

    def publish(self, entry: entries.Entry) -> None:
        if self._writer.stopped:
            return
        # Its name is fixed now: after a rewind, the reader passes on all that has an older one.
        if not isinstance(entry, Erasure):
            self._waiting.append({self._name: entries.encode(entry)})
        elif len(self._forgets) < _WAITING:
            self._forgets.append((self._name, entries.encode(entry)))
        else:  # none may be lost, so the last one stands for all that do not fit
            self._forgets[-1] = self._name, entries.encode(EVERYTHING)
        self._writer.nudge()

    def flush(self) -> None:
        deadline = time.monotonic() + STALE
        while self._forgets and self._writable and not self._writer.stopped:
            if time.monotonic() > deadline:
                break
            time.sleep(0.0002)
        if self._writer.stopped:
            self._faults.note(*_UNSENT)

    def rewind(self) -> None:
        self._name = self._new_name()
        self._rewound = True

    def close(self, wait: bool = True) -> None:
        """Send what is waiting, if the store takes it at once."""
        self._reader.stop()
        self._writer.stop(3 * STALE)
        self._reader.stop(2 * STALE if wait else 0)

    def _prepare(self) -> None:
        self._name = self._new_name()
        self._settled = threading.Event()
        self._waiting: deque[dict[bytes, str]] = deque(maxlen=_WAITING)
        self._forgets: deque[tuple[bytes, str]] = deque()

    def _new_name(self) -> bytes:
        return self._signature + secrets.token_hex(6).encode()

    @contextlib.contextmanager
    def _client(self) -> Iterator[Callable[[], Any]]:
        """Give a function that connects when it is first called, or raises until it can."""
        with contextlib.ExitStack() as stack:
            yield functools.cache(
                lambda: stack.enter_context(contextlib.closing(self._address.connect()))
            )

    def _write(self) -> None:
        with self._client() as client:
            last = False
            while not last:
                last = not self._writer.rest(None if self._writable else _RETRY)
                # A record that fails is dropped. A forget is kept, and follows the records.
                some = [self._waiting.popleft() for _ in range(len(self._waiting))]
                forgets = [self._forgets[index] for index in range(len(self._forgets))]
                probe = [] if self._writable else [{self._name: entries.encode(Cancelled(0))}]
                try:
                    if rows := [*some, *_packed(forgets)] or probe:
                        self._add(client(), rows)
                except Exception as error:
                    self._writable = False
                    self._warn(error)
                    time.sleep(0 if last else _RETRY)
                    continue
                self._writable = True
                for entry in forgets:
                    if self._forgets[0] is entry:
                        self._forgets.popleft()
        if self._forgets:
            self._faults.note(*_UNSENT)

    def _add(self, client: Any, rows: list[dict[bytes, str]]) -> None:
        batch = client.pipeline(transaction=False)
        for row in rows:
            batch.xadd(self._key, row, maxlen=self._length)
        batch.execute()

    def _read(self) -> None:
        with self._client() as client:
            broken = True
            while not self._reader.stopped:
                try:
                    broken = self._take(client(), broken)
                except Exception as error:
                    if not self._reader.stopped:
                        self._warn(error)
                    self._heard = -STALE
                    broken = True
                    self._settled.set()
                    self._reader.rest(_RETRY)

    def _take(self, client: Any, broken: bool) -> bool:
        """Apply the next entries. Return whether the worker has yet to catch up after a break."""
        if self._rewound:
            self._rewound, self._last = False, "0"
        last = self._last
        asked = time.monotonic()
        reply = client.xread({self._key: last}, _BATCH, None if broken else 200)
        rows = reply[0][1] if reply else []
        changes = []
        if self._rewound or self._reader.stopped:
            return broken
        if broken and not rows and last != "0" and not client.xrange(self._key, last, last):
            self._last = "0"  # it has lost its stream, and the new one's ids may be lower
            return True
        caught_up = len(rows) < _BATCH
        if not (caught_up or broken or client.xrange(self._key, last, last)):
            self._heard = -STALE  # the stream was trimmed past our place
        for worker, entry in (pair for _, fields in rows for pair in fields.items()):
            try:
                if not worker.startswith(self._signature):
                    raise ValueError("it is from a worker with another salt_key")
                own = worker.startswith(self._name)
                if not own and (change := entries.decode(entry, self._max_age)):
                    changes.append(change)
            except ValueError as error:
                self._heard = -STALE  # it may be a forget
                self._faults.note("passed over an entry in the store", str(error))
        broken |= not self.current
        if changes or broken:
            self._receive(changes, broken and caught_up)
        if rows:
            self._last = rows[-1][0]
        if caught_up:
            self._heard = asked
            self._settled.set()
        return broken and not caught_up

    def _warn(self, error: Exception) -> None:
        """The client's own words may hold a password."""
        cause = f"the store is not usable ({type(error).__name__})"
        self._faults.note(
            "plans alone for now", error if isinstance(error, LoggableError) else cause
        )


def _packed(forgets: list[tuple[bytes, str]]) -> Iterator[dict[bytes, str]]:
    """A row's fields must differ, so each has a number after the worker's name."""
    for start in range(0, len(forgets), _PACKED):
        some = enumerate(forgets[start : start + _PACKED])
        yield {b"%s.%d" % (name, number): entry for number, (name, entry) in some}

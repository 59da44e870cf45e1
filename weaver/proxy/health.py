"""Which upstreams are up, which have lost their cache, and whether each has its ranks."""

import asyncio
import contextlib
import errno
import math
import time
from collections.abc import AsyncIterator, Callable

from weaver.api import Weaver, runtime_of
from weaver.engines.http import Connection
from weaver.engines.protocol import EngineError
from weaver.engines.server import url_and_rank
from weaver.errors import SettingsError
from weaver.proxy.upstream import Upstream
from weaver.runtime import Runtime
from weaver.support.faults import logger

PERIOD = 1.0
"""Seconds between checks."""
_HUNG = 3
"""Checks in a row that time out, after which a replica's waiting requests go elsewhere."""
RANKS_PERIOD = 5.0
RANKS_RETRY = 1.0
"""Seconds between checks: of an upstream that has answered, and of one that has not."""


class _RankCheck:
    """vLLM refuses a rank that it lacks, and would leave idle one that weaver does not know. So
    a request names its rank only while the count is known to be right. Else vLLM chooses.
    """

    def __init__(self, runtime: Runtime, url: str) -> None:
        self._runtime = runtime
        self._url = url
        self._count_seen: int | None = None
        self._connection: Connection | None = None
        self._warned = False
        self.agrees = False

    def named(self, rank: str, path: str) -> str:
        server = self._runtime.lookup.server
        is_ignored = server and server.ignores_rank_on_responses and path.endswith("/responses")
        if self.agrees and is_ignored and not self._warned:
            self._warned = True
            logger.warning(
                "weaver names a data-parallel rank, but this vLLM ignores that on /v1/responses."
                " Before 0.36, only the other routes reach the rank that has their chunks."
            )
        return rank if self.agrees else ""

    async def watch(self) -> None:
        try:
            while True:
                await asyncio.sleep(RANKS_RETRY if self._count_seen is None else RANKS_PERIOD)
                await self.check()
        finally:
            if self._connection is not None:
                self._connection.close()

    async def check(self) -> None:
        planned = self._runtime.lookup.routed_ranks
        if planned == 1:
            return
        count = await asyncio.to_thread(self._count)
        self.agrees = count == planned
        if count not in (None, planned, self._count_seen):
            cause = f"{self._url} shows {count}, not {planned}; restart weaver if all have changed"
            self._runtime.faults.note("lets vLLM choose the data-parallel rank", cause)
        self._count_seen = count

    def _count(self) -> int | None:
        try:
            self._connection = self._connection or Connection(self._url)
            server = self._runtime.lookup.server
            return server.count_ranks(self._connection) if server else None
        except EngineError:
            return None


class Health:
    """Watches the upstreams, and tells the planner which replicas it may use."""

    def __init__(self, weaver: Weaver, upstream: Upstream) -> None:
        self._weaver = weaver
        self._runtime = runtime_of(weaver)
        self._upstream = upstream
        self._several = len(upstream.urls) > 1
        self.down: set[str] = set()
        self._checked = -math.inf
        self._gone: set[str] = set()
        self._ranks = {url: _RankCheck(self._runtime, url) for url in upstream.urls}
        self._waiting: dict[asyncio.Timeout, tuple[str, Callable[[], bool]]] = {}

    @contextlib.asynccontextmanager
    async def guard(self, replica: str, movable: Callable[[], bool]) -> AsyncIterator[None]:
        """Raise TimeoutError in a request that can still move, if its replica hangs."""
        try:
            async with asyncio.timeout(None) as limit:
                self._waiting[limit] = replica, movable
                yield
        finally:
            self._waiting.pop(limit, None)

    def failed(self, replica: str, error: Exception) -> None:
        """A request that finds nothing listening shows that the process is gone. Other faults may
        be the request's own, and are left to the checks.
        """
        if getattr(error, "errno", None) == errno.ECONNREFUSED and not self._upstream.header:
            self._drop(replica, gone=True)

    def answered(self, replica: str) -> None:
        if not self._several:
            self._gone.discard(replica)

    def rank_of(self, replica: str, path: str) -> str:
        """Return the rank that a request for it should name, if any."""
        url, rank = url_and_rank(replica)
        return self._ranks[url].named(rank, path) if url in self._ranks else ""

    async def is_ready(self) -> bool:
        """Tell whether any upstream is up. A lone one, which may be a hosted API, is checked only
        now and not all the time.
        """
        if not self._several and time.monotonic() >= self._checked + PERIOD:
            self._checked = time.monotonic()
            (url,) = self._upstream.urls
            self.down = set() if await self._upstream.check(url) == "well" else {url}
        return len(self.down) < len(self._upstream.urls)

    async def start(self) -> None:
        await asyncio.gather(*(each.check() for each in self._ranks.values()))

    async def watch(self) -> None:
        checks = map(self._watch, self._upstream.urls) if self._several else ()
        await asyncio.gather(*checks, *(each.watch() for each in self._ranks.values()))

    async def _watch(self, replica: str) -> None:
        silences = 0
        while True:
            state = await self._upstream.check(replica)
            silences = silences + 1 if state == "silent" else 0
            if state == "well":
                self._gone.discard(replica)
                self.down.discard(replica)
                self._set(replica, up=True)
            else:  # a silent one may only be busy, and so keeps its tree for a while
                self._drop(replica, gone=not 0 < silences < _HUNG)
            for limit, (name, movable) in self._waiting.items():
                if silences >= _HUNG and name == replica and movable() and not limit.expired():
                    limit.reschedule(0)
            await asyncio.sleep(PERIOD)

    def _drop(self, replica: str, gone: bool) -> None:
        restarted = gone and replica not in self._gone
        if gone:
            self._gone.add(replica)
            self._ranks[replica].agrees = False  # it may come back with another number
        if self._several and replica not in self.down:
            self.down.add(replica)
            self._runtime.faults.note("dropped a replica", f"{replica} is not well")
        self._set(replica, up=not self._several, restarted=restarted)

    def _set(self, url: str, **state: bool) -> None:
        """A server's ranks stop and start together."""
        for name in self._runtime.settings.replicas:
            if self._upstream.server_of(name) == url:
                with contextlib.suppress(SettingsError):  # its ranks have just been found
                    self._weaver.set_replica(name, **state)

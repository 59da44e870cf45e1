"""Whether each upstream has the data-parallel ranks that weaver plans for."""

import asyncio

from weaver.engines.http import Connection
from weaver.engines.protocol import EngineError
from weaver.runtime import Runtime
from weaver.support.faults import logger

PERIOD, RETRY = 5.0, 1.0
"""Seconds between checks: of an upstream that has answered, and of one that has not."""


class RankCheck:
    """vLLM refuses a rank that it lacks, and would leave idle one that weaver does not know. So
    a request names its rank only while the count is known to be right. Else vLLM chooses.
    """

    def __init__(self, runtime: Runtime, url: str) -> None:
        self._runtime, self._url = runtime, url
        self._count_seen: int | None = None
        self._connection: Connection | None = None
        self._warned = self.agrees = False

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
                await asyncio.sleep(RETRY if self._count_seen is None else PERIOD)
                await self.check()
        finally:
            if self._connection is not None:
                self._connection.close()

    async def check(self) -> None:
        if (planned := self._runtime.lookup.routed_ranks) == 1:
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

"""The ASGI application: one request, from the client to the upstream and back."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import aiohttp
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.types import Receive, Scope, Send

from weaver.api import Weaver, runtime_of
from weaver.engines.server import RANK_HEADER, url_and_rank
from weaver.errors import RefusedError
from weaver.formats import format_at
from weaver.proxy.health import Health
from weaver.proxy.relay import Relay
from weaver.proxy.upstream import Upstream
from weaver.rewrite.exchange import HEADER, ID_HEADER, KEY_HEADERS, Exchange, asks_off
from weaver.rewrite.rewriter import Rewriter
from weaver.rewrite.tenants import Caller
from weaver.support.nesting import MAX_DEPTH
from weaver.support.threads import off_loop
from weaver.telemetry.metrics import Metrics

MAX_BODY_BYTES = 64 << 20


class Proxy:
    """The routes, and the choice of an upstream for each try of a request."""

    def __init__(self, weaver: Weaver, upstream: Upstream, rewriter: Rewriter) -> None:
        self._upstream = upstream
        self._rewriter = rewriter
        self._runtime = runtime_of(weaver)
        self._tenants = rewriter.tenants
        self._health = Health(weaver, upstream)
        self._metrics = Metrics(rewriter.stats, rewriter.advice.options)
        self._metrics.down.set_function(lambda: len(self._health.down))

    def application(self) -> Starlette:
        async def health(_: Request) -> Response:
            return JSONResponse({"status": "ok"})

        async def ready(_: Request) -> Response:
            is_ready = await self._health.is_ready()
            status = "ready" if is_ready else "no upstream is up"
            return JSONResponse({"status": status}, 200 if is_ready else 503)

        async def metrics(_: Request) -> Response:
            await self._health.is_ready()
            return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

        @contextlib.asynccontextmanager
        async def lifespan(_: Starlette) -> AsyncIterator[None]:
            async with self._upstream.opened():
                await self._health.start()
                watching = asyncio.create_task(self._health.watch())
                yield
                watching.cancel()
            self._rewriter.close()

        routes = [Route("/healthz", health), Route("/readyz", ready), Route("/metrics", metrics)]
        application = Starlette(routes=[*routes, Mount("", self)], lifespan=lifespan)
        application.state.forget = self._rewriter.forget
        application.state.runtime = self._runtime
        return application

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        try:
            raw = await _read(Headers(scope=scope), receive)
            if raw is None:
                return
            # Once the body is read, all that can be received is that the client has left.
            left = asyncio.ensure_future(receive())
            relay = asyncio.ensure_future(self._relay(scope, raw, send))
            left.add_done_callback(lambda _: relay.cancel())
            try:
                await asyncio.wait([relay])
            finally:
                left.cancel()
            if not relay.cancelled():
                relay.result()
        except RefusedError as error:
            status = error.args[0]
            self._metrics.refused.labels(status).inc()
            await JSONResponse(error.body, status)(scope, receive, send)

    def _caller(self, headers: Headers) -> Caller:
        """All of the tenant header's values count, since a gateway may add its own last."""
        key = "".join(headers.get(name, "") for name in KEY_HEADERS)
        tenant = ", ".join(headers.getlist(self._tenants.header)) or None
        off = asks_off(",".join(headers.getlist(HEADER)))
        return Caller(key, tenant, headers.get(ID_HEADER), off)

    def _avoid(self, tried: list[str], asked: str | None = None) -> list[str]:
        """Return the replicas of the servers that were tried, and the ranks not `asked` for."""
        if asked is None and not tried:
            return []
        known = {url_and_rank(name)[1] for name in self._runtime.settings.replicas}
        asked = asked if asked in known else None
        return [
            name
            for name in self._runtime.settings.replicas
            if self._upstream.server_of(name) in tried or asked not in (None, url_and_rank(name)[1])
        ]

    def _exchange(self, scope: Scope, raw: bytes, tried: list[str]) -> Exchange | None:
        """Return None on a route that weaver does not read."""
        wire = format_at(scope["path"]) if scope["method"] == "POST" else None
        if wire is None:
            self._tenants.check_route(scope["path"], raw)
            return None
        headers = Headers(scope=scope)
        avoid = self._avoid(tried, headers.get(RANK_HEADER))
        caller = self._caller(headers)
        exchange = Exchange(self._rewriter, wire, raw, caller, avoid, is_repeated=bool(tried))
        if exchange.reason == "too_deep":
            raise RefusedError(400, f"the body nests more than {MAX_DEPTH} deep")
        return exchange

    def _count(self, exchange: Exchange | None) -> None:
        reason = exchange.reason if exchange else "route"
        outgoing = exchange and exchange.outgoing
        if reason:
            self._metrics.passed.labels(reason).inc()
        elif outgoing:
            self._metrics.after_history.inc(bool(outgoing.rewritten.planned.segments.history))
            if outgoing.labels_stay:
                self._metrics.kept.labels(outgoing.labels_stay).inc()

    async def _relay(self, scope: Scope, raw: bytes, send: Send) -> None:
        """Try the next upstream for as long as the client has been sent nothing."""
        tried: list[str] = []
        work = self._rewriter.work(raw)
        while True:
            exchange = await off_loop(work, self._exchange, scope, raw, tried)
            if not tried:
                self._count(exchange)
            outgoing = exchange and exchange.outgoing
            planned = outgoing.rewritten.planned.plan.replica if outgoing else None
            chosen = planned or self._runtime.planner.any_replica(self._avoid(tried)) or ""
            replica = self._upstream.server_of(chosen)
            is_free = RANK_HEADER not in Headers(scope=scope)
            rank = self._health.rank_of(planned, scope["path"]) if planned and is_free else ""
            has_spare = len(tried) + 1 < len(self._upstream.urls)
            relay = Relay(self._upstream, scope, raw, exchange, send, has_spare)
            if await self._try(relay, replica, rank):
                break
            self._metrics.retries.inc()
            tried.append(replica)

    async def _try(self, relay: Relay, replica: str, rank: str) -> bool:
        """Tell whether the client has its reply. If no other upstream is left, it is told why."""
        try:
            async with self._health.guard(replica, lambda: relay.may_move):
                is_done = await relay.run(replica, rank, self._metrics.first_token.observe)
            self._health.answered(replica)
            return is_done
        except (aiohttp.ClientError, TimeoutError) as error:
            self._health.failed(replica, error)
            if relay.may_move:
                return False
            late = isinstance(error, TimeoutError)
            what = "timed out" if late else "gave no reply"
            what = "cut its reply short" if relay.has_begun else what
            message = f"the upstream {what} ({type(error).__name__})"
            self._runtime.faults.note("failed a request", message)
            if relay.has_begun:  # the reply is left unfinished, so that the client sees it cut too
                return True
            raise RefusedError(504 if late else 502, message) from None


async def _read(headers: Headers, receive: Receive) -> bytes | None:
    """Return the body, or None if the client leaves first."""
    length = headers.get("content-length", "")
    declared = int(length) if length.isdecimal() else 0
    pieces = []
    size = 0
    while max(size, declared) <= MAX_BODY_BYTES:
        message = await receive()
        if message["type"] != "http.request":
            return None
        pieces.append(message.get("body", b""))
        size += len(pieces[-1])
        if not message.get("more_body") and size <= MAX_BODY_BYTES:
            return b"".join(pieces)
    raise RefusedError(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")

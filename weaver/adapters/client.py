"""The proxy's rewriting, inside the HTTP client of an `openai` or `anthropic` SDK."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit

from weaver.adapters import sending
from weaver.adapters.hosting import new_rewriter, settings_of
from weaver.errors import RefusedError
from weaver.formats import format_at
from weaver.planner.stats import Stats
from weaver.rewrite.exchange import AS_IT_CAME, HEADER, ID_HEADER, KEY_HEADERS, Exchange, asks_off
from weaver.rewrite.rewriter import Rewriter
from weaver.rewrite.tenants import NO_CACHE, Caller, refusal
from weaver.support.faults import logger
from weaver.support.threads import ForkSafeLock, off_loop
from weaver.telemetry import collector, totals

__all__ = ["Middleware"]

C = TypeVar("C")

MAX_BASE_URLS = 64
_SIGNATURE_HEADERS = "signature", "x-amz-content-sha256"
_CLOUD_ROUTES = "/invoke", "/invoke-with-response-stream", ":rawPredict", ":streamRawPredict"


class Middleware:
    """Rewrites the requests of the HTTP clients that it wraps, as `weaver serve` would.

    Make one and keep it. It is safe to share between clients, threads and tasks. The arguments are
    the options of `weaver serve`, and then settings. One that is not given comes from its WEAVER_*
    variable, or from `config`.
    """

    def __init__(
        self,
        *,
        auto: bool | None = None,
        preset: str | Sequence[str] | None = None,
        tag: str | Sequence[str] | None = None,
        split: str | Sequence[str] | None = None,
        tool: str | Sequence[str] | None = None,
        layout: str | None = None,
        references: bool | None = None,
        relabel: bool | None = None,
        tenant_header: str | None = None,
        strict_tenants: bool | None = None,
        verify: float | None = None,
        judge: str | Callable[[str, str, str], bool] | None = None,
        **settings: Any,
    ) -> None:
        named = {
            name: value for name, value in locals().items() if name not in ("self", "settings")
        }
        self._own = settings_of(settings | named)
        self._first = new_rewriter(self._own)  # the only one with the engine and the store
        self._tenants = self._first.tenants
        self._first.check_engine()
        self._by_base: dict[str, Rewriter] = {}
        self._guard = ForkSafeLock()

    def wrap(self, http_client: C) -> C:
        """Change a `Client` or `AsyncClient` of httpx2 or httpx in place, and return it."""
        client: Any = http_client
        if not (hasattr(client, "send") and hasattr(client, "build_request")):
            raise TypeError(
                f"wrap takes an HTTP client, not {type(client).__name__}. Write, for example,"
                " OpenAI(http_client=middleware.wrap(DefaultHttpxClient()))"
            )
        if isinstance(getattr(getattr(client.send, "func", None), "__self__", None), Middleware):
            raise ValueError("this HTTP client is wrapped already")
        is_async = inspect.iscoroutinefunction(getattr(client, "aclose", None))
        client.send = functools.partial(self._send_async if is_async else self._send, client.send)
        return http_client

    def stats(self) -> Stats:
        """Return the totals so far, over all base URLs."""
        return functools.reduce(totals.add, (rewriter.stats() for rewriter in self._all()))

    def collector(self) -> Any:
        """Return the totals as metrics, for `prometheus_client.REGISTRY.register`."""
        return collector(self.stats)

    def forget(self) -> None:
        """Remove the documents that are kept for chats and bridges, in all workers of the store."""
        for rewriter in self._all():
            rewriter.forget()

    def close(self) -> None:
        """Let go of the engine's server and of the store. The HTTP clients stay open."""
        for rewriter in self._all():
            rewriter.close()

    def _all(self) -> set[Rewriter]:
        return {self._first, *self._by_base.copy().values()}

    def _send(self, inner: Any, request: Any, *, stream: bool = False, **options: Any) -> Any:
        try:
            exchange = self._exchange(request)
        except RefusedError as error:
            return sending.refused(request, error)
        if exchange is None:
            return inner(request, stream=stream, **options)
        response = sending.send(exchange, request, functools.partial(inner, stream=True, **options))
        if not stream:
            with contextlib.closing(response):
                response.read()
        return response

    async def _send_async(
        self, inner: Any, request: Any, *, stream: bool = False, **options: Any
    ) -> Any:
        try:
            exchange = await off_loop(self._work(request), self._exchange, request)
        except RefusedError as error:
            return sending.refused(request, error)
        if exchange is None:
            return await inner(request, stream=stream, **options)
        inner = functools.partial(inner, stream=True, **options)
        response = await sending.send_async(exchange, request, inner)
        if not stream:
            async with contextlib.aclosing(response):
                await response.aread()
        return response

    def _work(self, request: Any) -> int:
        """The first request to a base URL may load a tokenizer."""
        base = _base(request)
        if base is None:
            return 0
        return self._first.work(_content(request) or b"") if base in self._by_base else sys.maxsize

    def _exchange(self, request: Any) -> Exchange | None:
        """Return None for a request that weaver does not touch."""
        path = request.url.path
        headers = request.headers
        raw = _content(request)
        wire = format_at(path)
        base = _base(request)
        rewriter = self._rewriter_for(request, base) if base else None
        if wire is None or raw is None or rewriter is None:
            if path.endswith(_CLOUD_ROUTES):
                cause = "it does not know the routes of Bedrock and Vertex"
                self._first.faults.note(AS_IT_CAME, cause)
            if self._tenants.strict and raw != b"" and not path.endswith(NO_CACHE):
                cause = "weaver cannot salt a request on this route, or a signed or streamed one"
                raise refusal(cause)
            return None
        if self._tenants.strict and rewriter is not self._first:
            raise refusal("weaver salts only requests to the server that `engine` names")
        # With the base URL, since other workers may give the store to another one.
        key = "\n".join([base or "", *(headers.get(name, "") for name in KEY_HEADERS)])
        tenant = headers.get(self._tenants.header)
        caller = Caller(key, tenant, headers.get(ID_HEADER), asks_off(headers.get(HEADER)))
        return Exchange(rewriter, wire, raw, caller)

    def _rewriter_for(self, request: Any, base: str) -> Rewriter | None:
        headers = request.headers
        is_signed = headers.get("authorization", "").startswith("AWS4-")
        cause: Exception | str = f"one Middleware serves at most {MAX_BASE_URLS} base URLs"
        if is_signed or any(name in headers for name in _SIGNATURE_HEADERS):
            cause = "its body is signed"
        elif _content(request) is None:
            cause = "its body is a stream"
        else:
            try:
                if rewriter := self._by_base.get(base) or self._add(base):
                    return rewriter
            except Exception as error:
                cause = error
        self._first.faults.note(AS_IT_CAME, cause)
        return None

    def _add(self, base: str) -> Rewriter | None:
        own = self._own
        fits = not own.url or urlsplit(own.url).netloc.lower() == urlsplit(base).netloc
        with self._guard.lock:
            if fits and self._first not in self._by_base.values():
                self._by_base.setdefault(base, self._first)
        if base not in self._by_base and len(self._by_base) < MAX_BASE_URLS:
            if own.url or own.store:
                logger.warning("weaver uses `engine` and `store` for one base URL, not %s.", base)
            engine = "" if own.url else own.engine
            other = new_rewriter(own.but(engine=engine, kv_events="", kv_replay="", store=""))
            with self._guard.lock:
                self._by_base.setdefault(base, other)
        if rewriter := self._by_base.get(base):
            rewriter.terms.sent_to(base)
        return rewriter


def _content(request: Any) -> bytes | None:
    try:
        return bytes(request.content)
    except RuntimeError:  # it is a stream
        return None


def _base(request: Any) -> str | None:
    """Return the base URL, less any password or query, if weaver knows the route."""
    url = request.url
    if request.method != "POST" or (wire := format_at(url.path)) is None:
        return None
    path = url.path.removesuffix(wire.path).removesuffix("/v1")
    return f"{url.scheme}://{url.netloc.decode()}{path}"

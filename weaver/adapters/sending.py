"""An HTTP client's `send`, as the transport of an `Exchange`.

The SDKs take clients of httpx2, and of httpx. The two have one interface but not one set of
classes, so each object here is made by the library that made the caller's.
"""

import contextlib
import functools
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from datetime import timedelta
from itertools import chain
from typing import Any

from weaver.errors import RefusedError
from weaver.rewrite.exchange import HEADER, Exchange, Headers, for_a_check, for_another_body
from weaver.rewrite.verifying import from_loop
from weaver.support.threads import off_loop

_CODINGS = b"content-encoding", b"transfer-encoding"


def refused(request: Any, error: RefusedError) -> Any:
    """Return the proxy's reply. An SDK would hide an exception behind a connection error."""
    response = _library(request).Response(error.args[0], json=error.body, request=request)
    response.elapsed = timedelta()
    return response


def send(exchange: Exchange, request: Any, inner: Callable[[Any], Any]) -> Any:
    """`inner` returns a response whose body is still to be read."""
    exchange.post = functools.partial(_post, request, inner)
    while True:
        exchange.sending()
        with _cancelling(exchange), contextlib.ExitStack() as on_failure:
            response = inner(_request(exchange, request))
            on_failure.callback(response.close)
            rest = response.iter_bytes()
            head = b""
            wanted = exchange.wants(response.status_code, _content_type(response))
            if wanted == "body":
                head = response.read()
            while wanted == "event" and not exchange.has_event(head):
                data = next(rest, None)
                if data is None:
                    break
                head += data
            if exchange.falls_back(response.status_code, head):
                continue
            response.headers[HEADER] = exchange.verdict
            if exchange.reply and not exchange.streams(_content_type(response)):
                response.read()
                return _whole(response, exchange)
            on_failure.pop_all()
        if exchange.reply or wanted == "event":
            return _streamed(response, exchange, chain([head], rest))
        return response


async def send_async(
    exchange: Exchange, request: Any, inner: Callable[[Any], Awaitable[Any]]
) -> Any:
    with contextlib.suppress(RuntimeError):  # trio's loop is not asyncio's
        exchange.post = from_loop(functools.partial(_post_async, request, inner))
    while True:
        exchange.sending()
        async with contextlib.AsyncExitStack() as on_failure:
            with _cancelling(exchange):
                response = await inner(_request(exchange, request))
                on_failure.push_async_callback(response.aclose)
                rest = response.aiter_bytes()
                head = b""
                wanted = exchange.wants(response.status_code, _content_type(response))
                if wanted == "body":
                    head = await response.aread()
                while wanted == "event" and not exchange.has_event(head):
                    data = await anext(rest, None)
                    if data is None:
                        break
                    head += data
                if exchange.falls_back(response.status_code, head):
                    continue
                response.headers[HEADER] = exchange.verdict
                if exchange.reply and not exchange.streams(_content_type(response)):
                    size = len(await response.aread())
                    return await off_loop(size, _whole, response, exchange)
            on_failure.pop_all()
        if exchange.reply or wanted == "event":
            return _streamed(response, exchange, chain_async([head], rest))
        return response


def _post(request: Any, inner: Callable[[Any], Any], body: bytes) -> tuple[int, bytes]:
    with contextlib.closing(inner(_with(request, for_a_check(request.headers.raw), body))) as reply:
        return reply.status_code, reply.read()


async def _post_async(
    request: Any, inner: Callable[[Any], Awaitable[Any]], body: bytes
) -> tuple[int, bytes]:
    reply = await inner(_with(request, for_a_check(request.headers.raw), body))
    async with contextlib.aclosing(reply):
        return reply.status_code, await reply.aread()


@contextlib.contextmanager
def _cancelling(exchange: Exchange) -> Iterator[None]:
    try:
        yield
    except BaseException:
        exchange.cancel()
        raise


async def chain_async(first: list[Any], rest: AsyncIterator[Any]) -> AsyncIterator[Any]:
    for data in first:
        yield data
    async for data in rest:
        yield data


def _request(exchange: Exchange, request: Any) -> Any:
    if exchange.body == request.content:
        return request
    return _with(request, exchange.headers(request.headers.raw), exchange.body)


def _with(request: Any, headers: Headers, body: bytes) -> Any:
    kept = {"headers": _uncoded(headers), "extensions": request.extensions}
    return type(request)(request.method, request.url, content=body, **kept)


def _content_type(response: Any) -> str:
    return str(response.headers.get("content-type", ""))


def _whole(response: Any, exchange: Exchange) -> Any:
    body = exchange.whole(response.content)
    exchange.settle()
    if body == response.content:
        return response
    mapped = _like(response, content=body)
    _time(mapped, response)
    return mapped


def _streamed(response: Any, exchange: Exchange, data: Any) -> Any:
    return _body_class(_library(response))(response, exchange, data).mapped


def _like(response: Any, **body: Any) -> Any:
    """Return the response with another body, which is not compressed."""
    names = "request", "extensions", "history", "default_encoding"
    kept = {name: getattr(response, name) for name in names}
    headers = _uncoded(for_another_body(response.headers.raw))
    return type(response)(200, headers=headers, **kept, **body)


def _time(mapped: Any, response: Any) -> None:
    with contextlib.suppress(RuntimeError):  # a mock's response was never timed
        mapped.elapsed = response.elapsed


def _uncoded(headers: Headers) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in _CODINGS]


def _library(value: Any) -> Any:
    return sys.modules[type(value).__module__.partition(".")[0]]


class _MappedBody:
    """Like the libraries' own stream of bytes, it serves a sync client or an async one."""

    def __init__(self, response: Any, exchange: Exchange, data: Any) -> None:
        self._response = response
        self._exchange = exchange
        self._data = data
        self.mapped = _like(response, stream=self)

    def __iter__(self) -> Iterator[bytes]:
        yield from map(self._events, self._data)
        yield self._events(b"", last=True)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for data in self._data:
            yield self._events(data)
        yield self._events(b"", last=True)

    def close(self) -> None:
        self._exchange.abandon()
        self._response.close()
        _time(self.mapped, self._response)

    async def aclose(self) -> None:
        self._exchange.abandon()
        await self._response.aclose()
        _time(self.mapped, self._response)

    def _events(self, data: bytes, last: bool = False) -> bytes:
        events = self._exchange.feed(data, last)
        if last or events.rstrip().endswith(b"[DONE]"):  # at which an SDK stops reading
            self._exchange.settle()
        return events


@functools.cache
def _body_class(library: Any) -> Any:
    return type("MappedBody", (_MappedBody, library.SyncByteStream, library.AsyncByteStream), {})

"""One request to one upstream, and its reply on the way to the client."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial

import aiohttp
from starlette.types import Scope, Send

from weaver.proxy.upstream import Upstream, passing
from weaver.rewrite.exchange import HEADER, Exchange, Headers, for_a_check, for_another_body
from weaver.rewrite.verifying import from_loop
from weaver.support.threads import LIGHT, off_loop

_LOCATIONS = b"location", b"content-location"
_RECORD_WITHIN = 0.005
"""Seconds. By then a request has left, and an engine is still working on its first token."""


@dataclass(slots=True)
class Relay:
    """The transport of an `Exchange`. A request on a route that weaver does not read has none."""

    upstream: Upstream
    scope: Scope
    raw: bytes
    exchange: Exchange | None
    send: Send
    has_spare: bool
    """Whether another upstream could take the request."""
    has_begun: bool = False
    """Whether the client has been sent anything."""

    @property
    def may_move(self) -> bool:
        return self.has_spare and not self.has_begun

    async def run(self, replica: str, rank: str, timed: Callable[[float], None]) -> bool:
        """Return False if the request should go elsewhere. `timed` gets its first token's time."""
        exchange = self.exchange
        if exchange:
            exchange.post = from_loop(partial(_post, self.upstream, self.scope, replica, rank))
        try:
            while True:
                if exchange:
                    await _sending(exchange)
                async with self._request(replica, rank) as response:
                    if self.has_spare and self._is_elsewhere(response.status):
                        return False
                    head = await _head(exchange, response) if exchange else b""
                    if exchange and exchange.falls_back(response.status, head):
                        continue
                    last = await self._pass_on(response, replica, head)
                    break
        finally:  # a client may well leave at a stream's last event, before the upstream ends it
            if exchange:
                exchange.settle()
            if exchange and exchange.first_token is not None:
                timed(exchange.first_token)
        await self.send({"type": "http.response.body", "body": last})
        return True

    def _request(
        self, replica: str, rank: str
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        exchange = self.exchange
        if exchange is None:
            return self.upstream.send(
                self.scope, self.scope["headers"], self.raw, replica, False, rank
            )
        headers = exchange.headers(self.scope["headers"])
        return self.upstream.send(self.scope, headers, exchange.body, replica, exchange.reads, rank)

    def _is_elsewhere(self, status: int) -> bool:
        """A stored response is known only to the replica that made it."""
        is_stored = "/responses/" in self.scope["path"] or b'"previous_response_id"' in self.raw
        return status in (502, 503, 504) or (status == 404 and is_stored)

    async def _pass_on(self, response: aiohttp.ClientResponse, replica: str, head: bytes) -> bytes:
        """Return the reply's last bytes, which wait until the request is settled."""
        exchange = self.exchange
        headers = self._headers(response, replica)
        if exchange and exchange.reply and not exchange.streams(response.content_type):
            raw = await response.read()
            body = await off_loop(len(raw), exchange.whole, raw)
            if body is not raw:
                headers = for_another_body(headers)
            await self._begin(response.status, [*headers, (b"content-length", b"%d" % len(body))])
            return body
        if exchange and exchange.reply:
            headers = for_another_body(headers)
        if head or not self.has_spare:  # else they wait for a byte, so that the request can move
            await self._pass(response.status, headers, head)
        async for data in response.content.iter_any():
            await self._pass(response.status, headers, data)
        await self._begin(response.status, headers)
        return exchange.feed(b"", last=True) if exchange else b""

    def _headers(self, response: aiohttp.ClientResponse, replica: str) -> Headers:
        exchange = self.exchange
        headers = passing(response.raw_headers, [b"date", HEADER.encode()])
        if exchange and exchange.reads:
            if "content-encoding" in response.headers:  # it has been decompressed
                headers = for_another_body(headers)
            headers = passing(headers, [b"content-length", b"content-encoding"])
        for place, (name, value) in enumerate(headers):
            if name in _LOCATIONS:
                path = self.upstream.relative(value.decode("latin-1"), replica)
                headers[place] = name, path.encode("latin-1")
        return [*headers, (HEADER.encode(), exchange.verdict.encode() if exchange else b"route")]

    async def _begin(self, status: int, headers: Headers) -> None:
        if not self.has_begun:
            self.has_begun = True
            await self.send({"type": "http.response.start", "status": status, "headers": headers})

    async def _pass(self, status: int, headers: Headers, data: bytes) -> None:
        await self._begin(status, headers)
        data = self.exchange.feed(data) if self.exchange else data
        if data:
            await self.send({"type": "http.response.body", "body": data, "more_body": True})


async def _sending(exchange: Exchange) -> None:
    """A request leaves before it is recorded, so that its first token need not wait for that. A
    large one is recorded first, in a thread, since the next request must not wait for it.
    """
    if len(exchange.body) > LIGHT:
        await off_loop(len(exchange.body), exchange.sending)
    else:
        exchange.sending(record_later=True)
        asyncio.get_running_loop().call_later(_RECORD_WITHIN, exchange.record)


async def _post(
    upstream: Upstream, scope: Scope, replica: str, rank: str, body: bytes
) -> tuple[int, bytes]:
    headers = for_a_check(scope["headers"])
    async with upstream.send(scope, headers, body, replica, True, rank) as response:
        return response.status, await response.read()


async def _head(exchange: Exchange, response: aiohttp.ClientResponse) -> bytes:
    """Read as much as shows whether the upstream has refused the request."""
    wanted = exchange.wants(response.status, response.content_type)
    if wanted == "body":
        return await response.content.read()
    head = b""
    while wanted == "event" and not exchange.has_event(head):
        data = await response.content.readany()
        if not data:
            break
        head += data
    return head

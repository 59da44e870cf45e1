"""The servers behind the proxy, and which headers pass between the two."""

import contextlib
import re
import socket
from collections.abc import AsyncIterator, Container, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Literal

import aiohttp
from starlette.types import Scope
from yarl import URL

from weaver.engines.http import split_base
from weaver.engines.server import RANK_HEADER, url_and_rank
from weaver.errors import SettingsError
from weaver.rewrite.exchange import Headers

TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=3600)
"""A plain call is silent until its whole answer is there. A client that tires of that leaves."""
CHECK = aiohttp.ClientTimeout(total=5)

_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization"),
    *(b"proxy-connection", b"te", b"trailer", b"transfer-encoding", b"upgrade"),
}


class Upstream:
    """One server, several replicas, or a router that picks a replica by the value of `header`."""

    def __init__(self, urls: Sequence[str], header: str | None = None) -> None:
        self._given = {_base(url): url for url in urls or [""]}
        self.urls = list(self._given)
        if header and not re.fullmatch(r"[\w-]+", header, re.ASCII):
            raise SettingsError("--route-header should be a header's name, such as X-Session-ID")
        self.header = header
        self._session: aiohttp.ClientSession

    def reachable(self) -> str:
        """Return the one to ask for the shape of the cache, in which all are taken to be alike."""
        if len(self.urls) == 1:
            return self._given[self.urls[0]]
        for name in self.urls:
            url = URL(name)
            with (
                contextlib.suppress(OSError),
                socket.create_connection((url.host, url.port or 0), 1),
            ):
                return self._given[name]
        return self._given[self.urls[0]]

    def server_of(self, replica: str) -> str:
        """Return its URL, unless a router stands between."""
        return replica if self.header else url_and_rank(replica)[0]

    def relative(self, location: str, replica: str) -> str:
        """Return a URL at the upstream as the path that leads to it through the proxy."""
        url = self.urls[0] if self.header else replica
        base = URL(url)
        with contextlib.suppress(ValueError):
            target = base.join(URL(location, encoded=True))
            if target.origin() == base.origin() and location.startswith(("/", "http")):
                path = target.raw_path_qs.removeprefix(base.raw_path.rstrip("/"))
                has_version = not split_base(self._given[url])[1]
                fragment = f"#{target.raw_fragment}" if target.raw_fragment else ""
                return "/v1" * has_version + "/" + path.lstrip("/") + fragment
        return location

    async def check(self, url: str) -> Literal["well", "ill", "silent"]:
        try:
            reply = await self._session.get(f"{url}/health", timeout=CHECK, allow_redirects=False)
            await reply.read()
        except TimeoutError:
            return "silent"
        except aiohttp.ClientError:
            return "ill"
        return "well" if reply.status < 500 else "ill"

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(
            # Engines close an idle connection after 5 seconds, so ours must go before that.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            cookie_jar=aiohttp.DummyCookieJar(),  # one client's cookie must not reach another
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            timeout=TIMEOUT,
            max_field_size=65_536,
        ) as self._session:
            yield

    def send(
        self, scope: Scope, theirs: Headers, body: bytes, replica: str, readable: bool, rank: str
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """A `readable` reply is not compressed. Any other comes as it was sent.

        With no `rank`, vLLM chooses one.
        """
        own = {b"host", b"content-length", b"expect"}
        url = self.urls[0] if self.header else replica
        extra = []
        if readable:
            extra.append(("Accept-Encoding", "identity"))
        if readable and self.header:
            extra.append((self.header, replica))
        if rank:
            extra.append((RANK_HEADER, rank))
        own |= {name.lower().encode() for name, _ in extra}
        headers = [
            (name.decode("latin-1"), value.decode(errors="replace"))
            for name, value in passing(theirs, own)
        ]
        target = scope["raw_path"] + b"?" * bool(scope["query_string"]) + scope["query_string"]
        if target.startswith(b"/v1/"):
            target = split_base(self._given[url])[1].encode() + target.removeprefix(b"/v1")
        return self._session.request(
            scope["method"],
            URL(f"{url}/{target.decode('latin-1').removeprefix('/')}", encoded=True),
            headers=headers + extra,
            data=body or None,
            allow_redirects=False,
            auto_decompress=readable,
        )


def _base(url: str) -> str:
    try:
        base = URL(split_base(url)[0])
    except ValueError:
        base = URL()
    if base.scheme not in ("http", "https") or not base.host or base.query or base.fragment:
        raise SettingsError("--upstream should be a URL such as http://127.0.0.1:8000")
    if base.user is not None or base.password is not None:
        raise SettingsError("--upstream takes no password: each client sends its own key")
    return str(base).rstrip("/")


def passing(headers: Iterable[tuple[bytes, bytes]], own: Container[bytes]) -> Headers:
    pairs = [(name.lower(), value) for name, value in headers]
    named = b",".join(value for name, value in pairs if name == b"connection").lower()
    dropped = _HOP_BY_HOP | {name.strip() for name in named.split(b",")}
    return [(name, value) for name, value in pairs if name not in dropped and name not in own]

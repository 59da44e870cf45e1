"""A connection to an engine's server, on which every fault becomes one clear line."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import httpx

from weaver.engines.protocol import EngineError
from weaver.errors import first_line
from weaver.formats.wire import EventStream

_VERSION = re.compile(r"[^/]/v\d\w{0,16}(?:/openai)?\Z")

TIMEOUT = httpx.Timeout(300, connect=5)
"""Seconds of silence. A long prompt on a CPU can take minutes to give its first token."""
QUICK = 5
"""The same, for a question that needs no model."""


def split_base(url: str) -> tuple[str, str]:
    """Return a server's root, and what stands between that and `/chat/completions`.

    That is `/v1`, unless the root ends in a version of its own, as `/api/paas/v4` does.
    """
    url = url.strip().rstrip("/")
    root = url.removesuffix("/v1")
    return root, "" if root == url and _VERSION.search(url) else "/v1"


class Connection:
    """WEAVER_API_KEY holds the server's key."""

    def __init__(self, url: str) -> None:
        base = _base(url)
        self.url = url
        self._base = base.copy_with(username=None, password=None)  # httpx logs its URLs
        self.host = base.host
        self.api = split_base(url)[1]
        """The path of the OpenAI-compatible routes."""
        self._auth = (base.username, base.password) if base.userinfo else None
        self.name = f"the engine at {self._base}".rstrip("/")
        key = os.environ.get("WEAVER_API_KEY", "").strip()
        if not (key.isascii() and key.isprintable()):
            raise EngineError("WEAVER_API_KEY holds a character that a key cannot have")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._process = os.getpid()
        self._open = self._new_client()

    def get(self, path: str, seconds: float | None = QUICK) -> Any:
        with self.explained(seconds):
            return self._checked(self._client.get(path, timeout=seconds or TIMEOUT)).json()

    def find(self, path: str) -> str:
        """Return the text at a route that the server may not have, or may keep to itself."""
        with self.explained(QUICK):
            response = self._client.get(path, timeout=QUICK)
        return response.text if response.is_success else ""

    def post(self, path: str, body: dict[str, Any], seconds: float | None = None) -> Any:
        with self.explained(seconds):
            response = self._client.post(path, timeout=seconds or TIMEOUT, **_json(body))
            return self._checked(response).json()

    def events(
        self, path: str, body: dict[str, Any], headers: dict[str, str] | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yield the server-sent events of a reply."""
        with (
            self.explained(),
            self._client.stream("POST", path, timeout=TIMEOUT, **_json(body, headers)) as response,
        ):
            stream = EventStream()
            for piece in chain(self._checked(response).iter_bytes(), [b"\n"]):
                for data in filter(None, map(stream.data, stream.feed(piece))):
                    if data.strip() == stream.done:
                        return
                    event = json.loads(data)
                    if event.get("error") or event.get("object") == "error":
                        raise EngineError(f"{self.name} failed: {message(event)}")
                    yield event
            raise EngineError(f"{self.name} cut its reply short")

    def close(self) -> None:
        self._open.close()

    @contextlib.contextmanager
    def explained(self, seconds: float | None = None) -> Iterator[None]:
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise EngineError(
                f"cannot reach {self.name} ({first_line(error)}); is it running?"
            ) from error
        except httpx.TimeoutException as error:
            waited = seconds or TIMEOUT.read
            raise EngineError(f"{self.name} was silent for {waited:g} seconds") from error
        except httpx.HTTPError as error:
            raise EngineError(f"{self.name} cut its reply short: {first_line(error)}") from error
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise EngineError(
                f"{self.name} does not reply as an OpenAI-compatible server does"
            ) from error

    @property
    def _client(self) -> httpx.Client:
        if self._process != os.getpid():  # a fork must not talk on its parent's sockets
            self._process, self._open = os.getpid(), self._new_client()
        return self._open

    def _new_client(self) -> httpx.Client:
        try:
            return httpx.Client(base_url=self._base, headers=self._headers, auth=self._auth)
        except (ImportError, ValueError, OSError, httpx.InvalidURL) as error:
            raise EngineError(
                "cannot use the proxy or certificates that the environment names"
                f" ({type(error).__name__}); check ALL_PROXY, HTTP_PROXY and SSL_CERT_FILE"
            ) from error

    def _checked(self, response: httpx.Response) -> httpx.Response:
        if response.is_success:
            return response
        response.read()
        try:
            cause = message(response.json())
        except ValueError:
            cause = response.reason_phrase
        raise refusal(self.name, response.status_code, cause, response.headers, "WEAVER_API_KEY")


def refusal(name: str, status: int, cause: str, headers: Any, key: str) -> EngineError:
    wait = str(headers.get("retry-after", "")) if headers else ""
    if status in (401, 403):  # the reply may quote the key
        cause = "the key was not accepted"
        hint = f"; set {key}"
    elif wait.isdecimal():
        hint = f"; try again in {wait} seconds"
    else:
        hint = "; try again later" if status in (429, 503, 529) else ""
    what = "failed" if status >= 500 else "refused the request"
    return EngineError(f"{name} {what} ({status}): {cause}{hint}", status)


def message(body: Any) -> str:
    error = body.get("error", body) if isinstance(body, dict) else body
    if isinstance(error, dict):
        error = error.get("message") or error.get("detail") or error
    return first_line(error)


def _base(url: str) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL):
        base = httpx.URL(split_base(url)[0])
        if base.scheme in ("http", "https") and base.host:
            return base.copy_with(query=None, fragment=None)
    raise EngineError(
        "the engine should be embedded, vllm, a hosted API's name, or a URL such as"
        " http://127.0.0.1:8000"
    )


def _json(body: dict[str, Any], headers: dict[str, str] | None = None) -> dict[str, Any]:
    headers = {"Content-Type": "application/json", **(headers or {})}
    return {"content": json.dumps(body), "headers": headers}

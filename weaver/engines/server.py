"""Any server with OpenAI's routes. The kinds that tell more of themselves build on it."""

import time
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, ClassVar

from weaver.engines.events import Endpoints
from weaver.engines.http import QUICK, Connection
from weaver.engines.protocol import Engine, EngineError, Messages, Usage, timed
from weaver.formats import providers
from weaver.formats.chat import Chat
from weaver.inputs.tokens import Guess, estimate

RANK_HEADER = "X-data-parallel-rank"
"""Without it, vLLM picks a rank by load alone."""
PAUSE = 30
"""Seconds for which lengths are estimated, once the server has failed to count one."""


def url_and_rank(replica: str) -> tuple[str, str]:
    """Return the URL and the rank in a replica's name, `URL#RANK`. The rank may be empty."""
    url, _, rank = replica.partition("#")
    return url, rank


class Server(Engine):
    kind = "server"
    title = "an OpenAI-compatible server"
    remedies: ClassVar[dict[str, str]] = {}
    """The flag that turns on `caching` or its `reports`, or sets the `block`."""
    wide_states = False
    """Whether it says that it keeps Mamba states in float32."""

    def __init__(self, connection: Connection, entry: dict[str, Any]) -> None:
        """`entry` is the model's, from /v1/models."""
        self.http = connection
        self.url = connection.url
        self.model: str = entry["id"]
        self.source = entry.get("root") or self.model  # the model's folder, or its name on the hub
        self.window = size(entry.get("max_model_len"))
        self.truncates = entry.get("owned_by") == "library"  # Ollama, which refuses no prompt
        self.version: str | None = None
        self.caching: bool | None = None  # what the server says of its prefix cache
        self.ranks = 1  # data-parallel ones; `cache_tokens` is for each
        self.tokenizes = True
        self.on_guess: Callable[[EngineError], object] = lambda _: None
        self._paused_until = 0.0
        self._describe()

    @property
    def ignores_rank_on_responses(self) -> bool:
        return False

    def count(self, text: str) -> int:
        if self.tokenizes and time.monotonic() >= self._paused_until:
            try:
                return len(self.encode(text))
            except EngineError as error:  # if the server is down, a request will say so
                self._paused_until = time.monotonic() + PAUSE
                self.tokenizes = error.status not in (404, 405)  # a gateway may pass only /v1
                if self.tokenizes or self.kind != "server":
                    self.on_guess(error)
        return Guess(estimate(text))

    def tokens(
        self,
        messages: Messages,
        tools: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Return a whole prompt as the engine sees it, with the chat template."""
        given = {"tools": list(tools)} if tools else {}
        return self._tokenize({"messages": list(messages), **given, **(options or {})})

    def stream(
        self, messages: Messages, *, max_tokens: int, cache_salt: str | None = None
    ) -> Generator[str | Usage, None, None]:
        request = providers.request(self.kind, messages, cache_salt)
        body = request.pop("extra_body", {}) | request
        body |= {"model": self.model, "max_tokens": max_tokens, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        pinned = {RANK_HEADER: "0"} if self.ranks > 1 else {}  # so that all meet one cache
        with self.http.explained():
            events = self.http.events(f"{self.http.api}/chat/completions", body, pinned)
            yield from timed(self.http.name, Chat(), events, whole=True)
        self._paused_until = 0

    @staticmethod
    def count_ranks(connection: Connection) -> int:
        """Ask a server of this kind for its data-parallel ranks, as they are now."""
        return 1

    @staticmethod
    def event_source(connection: Connection, rank: int) -> Endpoints | None:
        """Ask a server of this kind where that rank publishes, in the server's own words."""
        return None

    def close(self) -> None:
        self.http.close()

    def _describe(self) -> None:
        """Ask for what /v1/models does not tell."""

    def encode(self, text: str) -> list[int]:
        return self._tokenize({"prompt": text, "add_special_tokens": False})

    def _tokenize(self, body: dict[str, Any], query: str = "") -> list[int]:
        reply = self.http.post(f"tokenize{query}", {"model": self.model, **body}, QUICK)
        with self.http.explained():
            return list(reply["tokens"])


def size(value: Any) -> int | None:
    return value if type(value) is int and value > 0 else None

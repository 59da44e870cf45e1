"""What weaver needs from an engine: a streamed reply, as pieces of text and then its usage."""

import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Protocol

from weaver.errors import WeaverError
from weaver.formats import read_usage
from weaver.formats.transcript import Json
from weaver.formats.usage import Counts
from weaver.formats.wire import WireFormat

Messages = Sequence[Mapping[str, Any]]


class EngineError(WeaverError):
    """The engine is down, or refused a prompt. The message is one line."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True, slots=True)
class Usage:
    """Measured for one request."""

    prompt_tokens: int | None
    cached_tokens: int | None  # None means that the engine did not say
    first_token_seconds: float


class Engine(Protocol):
    kind: str
    model: str
    url: str | None = None
    block_size: int | None = None  # None where the engine does not tell
    cache_tokens: int | None = None
    window: int | None = None
    layers: Mapping[str, Any] = MappingProxyType({})  # the settings for them, as far as it tells

    def count(self, text: str) -> int:
        """Return the length of `text` in the model's tokens."""

    def stream(
        self, messages: Messages, *, max_tokens: int, cache_salt: str | None = None
    ) -> Generator[str | Usage, None, None]:
        """Yield the greedy answer piece by piece, then one Usage. Closing it stops the engine."""

    def close(self) -> None: ...


def timed(
    name: str, wire: WireFormat, events: Iterable[Json], whole: bool = False
) -> Generator[str | Usage, None, None]:
    """`events` sends the request when it is first asked for one.

    With `whole`, it raises for a reply that is cut short, so no event need say that it is the last.
    """
    start = time.perf_counter()
    first = None
    counts = Counts()
    for fields in events:
        event = wire.event(fields)
        latest = read_usage(fields)
        if first is None and (event.token or event.last):
            first = time.perf_counter() - start
        # They are totals so far, so the latest stands. But Anthropic's last omits the cached ones.
        if latest.cached is not None or (latest.prompt or 0) > (counts.prompt or -1):
            counts = Counts(*(a if b is None else b for a, b in zip(counts, latest, strict=True)))
        whole |= event.last
        yield from (piece.holder[piece.field] for piece in event.pieces if piece.answers)
    if first is None:
        raise EngineError(f"{name} ended its reply without an answer")
    if not whole:
        raise EngineError(f"{name} cut its reply short")
    yield Usage(counts.prompt, counts.cached, first)

"""A streamed reply, as pieces of text and then its usage."""

import time
from collections.abc import Generator, Iterable

from weaver.engines.protocol import EngineError, Usage
from weaver.formats import read_usage
from weaver.formats.transcript import Json
from weaver.formats.usage import Counts
from weaver.formats.wire import WireFormat


def timed(
    name: str, wire: WireFormat, events: Iterable[Json], whole: bool = False
) -> Generator[str | Usage, None, None]:
    """`events` sends the request when it is first asked for one.

    With `whole`, it raises for a reply that is cut short, so no event need say that it is the last.
    """
    start, first, counts = time.perf_counter(), None, Counts()
    for fields in events:
        event, latest = wire.event(fields), read_usage(fields)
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

"""A streamed reply, as pieces of text and then its usage."""

import time
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple

from weaver.engines.protocol import EngineError, Usage
from weaver.formats import usage


class Step(NamedTuple):
    """One event of a stream."""

    text: str | None = None
    token: bool = False  # whether it shows that the prompt has been computed
    counts: usage.Counts | None = None
    last: bool = False


def timed(name: str, steps: Iterable[Step]) -> Generator[str | Usage, None, None]:
    """`steps` sends the request when it is first asked for one."""
    start, first, ended, counts = time.perf_counter(), None, False, usage.Counts()
    for step in steps:
        if first is None and (step.text or step.token or step.last):
            first = time.perf_counter() - start
        if step.counts is not None:  # totals so far, so the latest stands
            counts = usage.Counts(
                *(old if new is None else new for old, new in zip(counts, step.counts, strict=True))
            )
        ended |= step.last
        if step.text:
            yield step.text
    if first is None:
        raise EngineError(f"{name} ended its reply without an answer")
    if not ended:
        raise EngineError(f"{name} cut its reply short")
    yield Usage(counts.prompt, counts.cached, first)


def openai_steps(events: Iterable[dict[str, Any]]) -> Iterator[Step]:
    for event in events:
        yield Step(counts=usage.read(event))
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}  # the first holds only the role, and is not a token
            thought = delta.get("reasoning") or delta.get("reasoning_content")
            yield Step(delta.get("content"), bool(thought), last=bool(choice.get("finish_reason")))

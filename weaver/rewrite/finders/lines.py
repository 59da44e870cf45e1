"""Documents that lines of their own mark."""

import re
from dataclasses import dataclass
from itertools import islice

from weaver.rewrite.finders.finder import (
    MAX_DOCUMENTS,
    Extent,
    Found,
    UnclearError,
    check_count,
    check_gaps,
    check_ranks,
)

_LONGEST_GAP = 16


@dataclass(frozen=True)
class Enclosed:
    """`marks` finds the line before a document, with its rank in group 1, and the line after it,
    with that rank in group 2. A text with no `sign` has none.
    """

    sign: str
    marks: re.Pattern[str]

    def __call__(self, text: str) -> Found | None:
        if self.sign not in text:
            return None
        marks = list(islice(self.marks.finditer(text), 2 * MAX_DOCUMENTS + 2))
        pairs = list(zip(marks[::2], marks[1::2], strict=False))
        if len(marks) % 2 or not all(one[1] and one[1] == other[2] for one, other in pairs):
            raise UnclearError("ambiguous")
        extents = tuple(
            Extent(one.start(), one.end(), other.start(), other.end(), (one.span(1), other.span(2)))
            for one, other in pairs
        )
        check_gaps(text, extents, blank=True)
        check_ranks(text, extents)
        return Found(extents) if extents else None


@dataclass(frozen=True)
class Headed:
    """Documents that begin with a `head`, whose group 1 is a number. `ranked` and `named` find what
    stands before a head if that is a rank from 0, and if it is an id that goes with its document.

    Nothing marks a document's end. So unless they `fill` the text, the last one is left out of the
    run and stays last.
    """

    sign: str
    head: re.Pattern[str]
    ranked: re.Pattern[str]
    named: re.Pattern[str]
    fill: bool = False

    def __call__(self, text: str) -> Found | None:
        if self.sign not in text:
            return None
        heads = list(islice(self.head.finditer(text), MAX_DOCUMENTS + 2))
        if gaps := _gaps(text, heads, self.ranked):
            if [head[1] for head in heads[: len(gaps) + 1]] != [*map(str, range(len(gaps) + 1))]:
                raise UnclearError("labels")
            return _found(text, heads, gaps, ranked=True)
        check_count(len(heads) - 1)
        heads = [head for head in heads if head[0].count("\n") > 2]  # a sample has no title
        gaps = _gaps(text, heads, self.named)
        if heads and self.fill and not text[: heads[0].start()].strip():
            return _found(text, heads, gaps, ranked=False, end=len(text))
        return _found(text, heads, gaps, ranked=False) if gaps else None


def _gaps(text: str, heads: list[re.Match[str]], gap: re.Pattern[str]) -> list[str]:
    """Return what stands between the heads, as far as the last that has such a gap before it."""
    found = [gap.search(text, max(h.start() - _LONGEST_GAP, 0), h.start()) for h in heads[1:]]
    while found and found[-1] is None:  # samples, in the rules that follow
        found.pop()
    return [each[0] if each else "" for each in found]


def _found(
    text: str, heads: list[re.Match[str]], gaps: list[str], ranked: bool, end: int | None = None
) -> Found:
    if len(set(gaps)) > 1 or (end and len(gaps) + 1 < len(heads)):
        raise UnclearError("ambiguous")
    ends = [head.start() - len(gap) for head, gap in zip(heads[1:], gaps, strict=False)]
    extents = []
    for head, stop in zip(heads, [*ends, end] if end else ends, strict=False):
        stop = max(stop, head.end())
        labels = (head.span(1),) if ranked else ()
        extents.append(Extent(head.start(), head.end(), stop, stop, labels))
    check_gaps(text, tuple(extents), blank=False)
    return Found(tuple(extents))

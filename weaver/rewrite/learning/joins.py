"""Where one document ends and the next begins, if only white space or a rule joins them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import pairwise
from typing import NamedTuple

from cachetools import LRUCache

from weaver.rewrite.finders.finder import Extent, Span
from weaver.rewrite.learning.pages import hashed

ENOUGH = 150
"""Characters. Less text, such as a heading, is shared by too many documents to prove anything."""
_LONGEST_JOINER = 64
_ENDS_SENTENCE = re.compile(r"""[.!?。\uff01\uff1f…।؟][\s"'”\u2019»)\]]{0,4}\Z""")
_OUTSIDE = 0
"""The neighbour of the first line, and of the last."""


@dataclass(slots=True)
class _Edge:
    neighbour: int
    conversation: int  # the first that had it, or 0 after several
    has_varied: bool = False


class _Link(Enum):
    NEW = "the text on this side has not come before"
    SAME = "it has always had this neighbour"
    VARIED = "it has had another"


_SHOWN = {_Link.VARIED}, {_Link.VARIED, _Link.NEW}


class LineBreak(Enum):
    BOUNDARY = "the text on each side has had other neighbours"
    LIKELY = (
        "one side has, and the other is new, as it also is in a chunk that overlaps a known one"
    )
    INSIDE = "they have always stood together"


class Stretch(NamedTuple):
    """Lines in a row. Each has a hash, and one of enough text from it onwards and backwards."""

    text: str
    spans: Sequence[Span]
    lines: list[int]
    onwards: list[int]
    backwards: list[int]

    @classmethod
    def of(cls, text: str, extents: Sequence[Extent], group: bytes) -> "Stretch":
        spans = [(extent.start, extent.end) for extent in extents]
        lines = [hashed(group, text[start:end]) for start, end in spans]
        lengths = [end - start for start, end in spans]
        onwards = list(_windows(lines, lengths, 1))
        backwards = list(_windows(lines[::-1], lengths[::-1], -1))[::-1]
        return cls(text, spans, lines, onwards, backwards)

    def gap(self, index: int) -> str:
        """Return what stands above a line."""
        return self.text[self.spans[index - 1][1] : self.spans[index][0]]


def _windows(lines: list[int], lengths: list[int], way: int) -> Iterator[int]:
    """Yield 0 where too little text is left."""
    stop = total = 0
    for start, length in enumerate(lengths):
        while total < ENOUGH and stop < len(lines):
            total += lengths[stop]
            stop += 1
        yield hash((way, *lines[start:stop])) if total >= ENOUGH else 0
        total -= length


class Joins:
    """Knows the line that has stood beside each piece of text. The caller holds a lock."""

    def __init__(self, size: int) -> None:
        self._edges = LRUCache[int, _Edge](size)

    def breaks(self, stretch: Stretch) -> dict[int, LineBreak]:
        """Say what the traffic has shown of the break above each line."""
        breaks = {}
        for index in range(1, len(stretch.lines)):
            above = self._link(stretch.backwards[index - 1], stretch.lines[index])
            below = self._link(stretch.onwards[index], stretch.lines[index - 1])
            if above is below is _Link.SAME:
                breaks[index] = LineBreak.INSIDE
            elif {above, below} in _SHOWN and _may_end(stretch, index, above is below):
                breaks[index] = LineBreak.BOUNDARY if above is below else LineBreak.LIKELY
        return breaks

    def is_shared(self, stretch: Stretch, index: int, conversation: int) -> bool:
        """Tell whether another conversation has had a line."""
        edges = map(self._edges.get, (stretch.onwards[index], stretch.backwards[index]))
        return any(edge and edge.conversation != conversation for edge in edges)

    def see(self, stretch: Stretch, conversation: int) -> None:
        lines = stretch.lines
        windows = *stretch.onwards, *stretch.backwards
        neighbours = _OUTSIDE, *lines[:-1], *lines[1:], _OUTSIDE
        for window, neighbour in zip(windows, neighbours, strict=True):
            edge = self._edges.get(window)
            if edge is not None:
                edge.has_varied |= edge.neighbour != neighbour
                edge.conversation *= edge.conversation == conversation
            elif window:
                self._edges[window] = _Edge(neighbour, conversation)

    def _link(self, window: int, neighbour: int) -> _Link:
        edge = self._edges.get(window)
        if edge is None:
            return _Link.NEW
        return _Link.VARIED if edge.has_varied or edge.neighbour != neighbour else _Link.SAME


def _may_end(stretch: Stretch, index: int, is_proven: bool) -> bool:
    """A short line that ends no sentence may be wrapped, or the heading of what follows."""
    start, end = stretch.spans[index - 1]
    if end - start >= ENOUGH or _ENDS_SENTENCE.search(stretch.text, max(start, end - 5), end):
        return True
    return is_proven and stretch.gap(index).count("\n") > 1


def gaps_of(stretch: Stretch, breaks: dict[int, LineBreak], kind: LineBreak) -> list[str]:
    """Return what stands at each break of that kind, from the end of its line."""
    gaps = (stretch.gap(index).lstrip(" \t") for index in breaks if breaks[index] is kind)
    return [gap for gap in gaps if len(gap) <= _LONGEST_JOINER]


def likeliest(counts: Counter[str]) -> str:
    """Of two that are about as common, the shorter may part a document from its footer."""
    most = max(counts.values(), default=0)
    return max((gap for gap in counts if counts[gap] >= 0.9 * most), key=len, default="")


def paragraphs(stretch: Stretch, joiner: str) -> list[tuple[Span, range]]:
    """Split it at each joiner. Return each piece with the indexes of its lines."""
    count = len(stretch.spans)
    firsts = [0, *(index for index in range(1, count) if joiner in stretch.gap(index))]
    joins = [stretch.spans[n - 1][1] + stretch.gap(n).rindex(joiner) for n in firsts[1:]]
    starts = [stretch.spans[0][0], *(at + len(joiner) for at in joins)]
    spans = zip(starts, [*joins, stretch.spans[-1][1]], strict=True)
    return list(zip(spans, (range(*pair) for pair in pairwise([*firsts, count])), strict=True))

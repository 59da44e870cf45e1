"""The `Finder` seam: where in a text do the documents stand?

A finder reads a `View` of a turn, which has no escapes where a result is inside a JSON string.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from weaver.formats.transcript import Coding

MAX_DOCUMENTS = 1000
"""In one turn."""

Span = tuple[int, int]

_WORDS = re.compile(r"[^\W_]")
STRING = r'"(?:[^"\\]++|\\.)*+"'

_WRAPPED = re.compile(r'\s*+["\[{]')
_STRING = re.compile(rf"(?<!\\){STRING}")
_HOLDS_JSON = re.compile(r'"(?:\\n|\s)*+[\[{](?:\\n|[\s\[{])*+\\"')
_ESCAPE = re.compile(
    r'\\(?:["\\/bfnrt]|u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4})'
)
_MOST_ESCAPES = 100_000
_NEARLY_ALL = 0.8


class Extent(NamedTuple):
    """The offsets of one document, and within it of its text."""

    start: int
    text: int
    text_end: int
    end: int
    labels: tuple[Span, ...] = ()
    """Each place that has its rank."""
    fields: Mapping[str, str] | None = None
    """Its other values by name, as they are written. By default they are read from its markup."""
    label_field: str = ""
    """The one of those that holds its rank."""
    follows: bool = False
    """Whether it may be the rest of the one before."""

    @classmethod
    def bare(cls, start: int, end: int) -> "Extent":
        """Return one that has no markup."""
        return cls(start, start, end, end)


class Found(NamedTuple):
    """Documents in a row, with only a separator between them."""

    extents: tuple[Extent, ...]
    outer: Span | None = None
    """All that can move as one: the documents, and any element around them."""
    coding: Coding = Coding.PLAIN
    pinned: bool = False
    """Whether something else in the text may depend on their order."""
    after_template: bool = False
    """Whether the application is known to put only its own words before them."""
    copies: int = 1
    """How many times the extents go through the same documents."""
    echoes: tuple[Span, ...] = ()
    """Where their labels stand again, after them and within `outer`."""
    unechoed: Span | None = None
    """What `outer` is without those."""
    may_part_scores: bool = False
    """Whether a score may leave its document's header, for a line after them all."""
    guessed: bool = False
    """Whether only white space joins them, so that an extent may be a paragraph of one."""
    ranked: bool = False
    """Whether the application has shown that it ranks such documents."""


Finder = Callable[[str], Found | None]
"""It returns None if its shape is not there at all, and raises `UnclearError` if it is in doubt."""


class UnclearError(Exception):
    """A text has documents that cannot be told apart. Its argument is the reason."""


def has_words(text: str) -> bool:
    return _WORDS.search(text) is not None


def check_count(count: int) -> None:
    if count > MAX_DOCUMENTS:
        raise UnclearError("too_many")


def check_gaps(text: str, extents: tuple[Extent, ...], blank: bool) -> None:
    """Between documents stands `blank` space, or else one separator with no letter or digit.
    Words there would belong to one of them, and not move with it.
    """
    check_count(len(extents))
    gaps = {text[one.end : other.start] for one, other in pairwise(extents)}
    fit = (
        not any(map(str.strip, gaps)) if blank else len(gaps) < 2 and not any(map(has_words, gaps))
    )
    if not fit:
        raise UnclearError("ambiguous")


def counts_up(labels: list[str]) -> bool:
    """Tell whether the labels are ranks. Several documents may share one, as those of a file."""
    ranks = list(dict.fromkeys(labels))
    if not re.fullmatch("[0-9]{1,9}", ranks[0]):
        return False
    return ranks == [str(int(ranks[0]) + n) for n in range(len(ranks))]


def labels_of(text: str, extents: Sequence[Extent]) -> list[str]:
    return [text[slice(*extent.labels[0])] for extent in extents if extent.labels]


class View(NamedTuple):
    """A text as a finder reads it, and the way back to the turn's own offsets."""

    text: str
    raw: str
    """The turn's own text."""
    escapes: Sequence[int] = ()
    """The offsets in `text` of the characters that `raw` has escaped."""
    shifts: Sequence[int] = (0,)
    """How much further on `raw` is, before the first of those and after each."""

    @classmethod
    def of(cls, text: str) -> "View":
        return cls(text, text)

    @property
    def is_escaped(self) -> bool:
        return self.text is not self.raw

    def offset(self, at: int) -> int:
        """Return the offset in `raw`."""
        return at + self.shifts[bisect_left(self.escapes, at)]


def inner_view(text: str) -> View | None:
    """Look into a result that is mostly JSON in strings, or nearly all one string."""
    if not (_WRAPPED.match(text) and text.count("\\") <= _MOST_ESCAPES):
        return None
    try:
        value = json.loads(text, parse_int=float)
    except (ValueError, RecursionError):
        return None
    strings = [each.span() for each in _STRING.finditer(text)]
    if not strings:
        return None
    nested = (end - start for start, end in strings if _HOLDS_JSON.match(text, start))
    if not isinstance(value, str) and sum(nested) > len(text) / 2:
        return _unescaped(text, 0, len(text))
    start, end = max(strings, key=lambda span: span[1] - span[0])
    is_alone = end - start > _NEARLY_ALL * len(text) and not _has_several(value)
    return _unescaped(text, start + 1, end - 1) if is_alone else None


def _has_several(value: object, depth: int = 4) -> bool:
    """Tell whether it is or holds a list of hits, of which one may just be long."""
    if isinstance(value, list) and len(value) > 1:
        return True
    if not (depth and isinstance(value, dict | list)):
        return False
    members = value.values() if isinstance(value, dict) else value
    return any(_has_several(each, depth - 1) for each in members)


def _unescaped(raw: str, start: int, end: int) -> View:
    parts: list[str] = []
    escapes: list[int] = []
    shifts = [start]
    for escape in _ESCAPE.finditer(raw, start, end):
        parts += raw[start : escape.start()], json.loads(f'"{escape[0]}"')
        escapes.append(escape.start() - shifts[-1])
        shifts.append(shifts[-1] + len(escape[0]) - 1)
        start = escape.end()
    return View("".join([*parts, raw[start:end]]), raw, escapes, shifts)

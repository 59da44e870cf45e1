"""Documents in lines: the header above each text, and the numbers in it that are a rank."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise, takewhile
from typing import NamedTuple

from weaver.rewrite.finders.finder import Extent, Found, Span, counts_up, labels_of

GAP = " \t\r\n\f\xa0-=*_#~+|—─━"
"""The characters of a line that only parts others."""
PASSAGE = 100
"""Characters. A shorter value is taken for a title or the like."""

_LINE = re.compile(r"\S[^\n]*+")
_LEAD = re.compile(
    r"([^\w\n]{0,24}+(?:[^\W\d]{1,24}+ ?){0,3}+)"
    r"(?:([#\[(]?)(\d{1,4})(?:([\]).:>|\uff1a、】]{1,3}+\*{0,2}+)(?!\d)|(?= [^\w\s]|\**+\s*+$))"
    r"""|(?<=\w)([*"']{0,2}+[:\uff1a]\*{0,2}+)(?!//))[ \t]*+"""
)
"""How a header's line starts: `Title:`, `Source 1:`, `[1]` or `== Document 1`."""
_NUMBER = re.compile(r"(?<![\d.])\d{1,9}+(?!\.?\d)")
_TO_LAST_NUMBER = re.compile(r"(?s)\A.*[\d\n]")
_BEFORE_NUMBER = 6
_LONGEST_HEADER = 2000
_BEFORE_ECHO = 200
"""Characters, enough for a heading. A list further on is about something else."""


class Line(NamedTuple):
    """Its offsets leave out the white space around it."""

    start: int
    end: int
    lead: str
    """With `0` in place of its number."""
    value: int  # the offset of what follows the lead
    number: str


def lines_of(text: str, start: int, end: int) -> Iterator[Line]:
    """Leave out blank lines and rules."""
    for line in _LINE.finditer(text, start, end):
        if line[0].strip(GAP):
            yield _line(text, line.start(), line.start() + len(line[0].rstrip()))


def _line(text: str, start: int, end: int) -> Line:
    lead = _LEAD.match(text, start, end)
    if lead is None:
        return Line(start, end, "", start, "")
    words, bracket, number, closing, colon = lead.groups("")
    shape = f"{words}{bracket}0{closing}" if number else words + colon
    return Line(start, end, shape, lead.end(), number)


def last_count(starts: Sequence[int], numbers: Sequence[str]) -> int | None:
    """Return the index of the head at which the numbers last begin again. Earlier ones must be
    short, as samples are, and no longer than the later. Otherwise a document has a numbered list
    of its own.
    """
    again = [n for n in range(1, len(numbers)) if numbers[n] == numbers[0] != numbers[n - 1]]
    first = max(again, default=0)
    sample = max((other - one for one, other in pairwise(starts[:first])), default=0)
    real = max((other - one for one, other in pairwise(starts[first:])), default=sample)
    if sample > min(real, 2 * PASSAGE):
        return None
    return first if counts_up(list(numbers[first:])) else None


def spans_from(text: str, starts: Sequence[int], end: int) -> list[Span]:
    """Let each document run to the separator that they all have before the next."""
    stops = [*starts[1:], end]
    ends = [_last_word(text, *span) for span in zip(starts, stops, strict=True)]
    gaps = [text[one:other] for one, other in zip(ends, starts[1:], strict=False)]
    separator = min(gaps, key=len, default="").lstrip(" \t")
    if all(gap.endswith(separator) for gap in gaps):
        ends[:-1] = (start - len(separator) for start in starts[1:])
    if not text[ends[-1] : end].strip(" \t"):
        ends[-1] = end
    return list(zip(starts, ends, strict=True))


def _last_word(text: str, start: int, stop: int) -> int:
    """Return the end of the last line that is not blank or a rule."""
    at = start + len(text[start:stop].rstrip(GAP))
    line_end = text.find("\n", at, stop)
    return start + len(text[start : stop if line_end < 0 else line_end].rstrip())


def passages(spans: Sequence[Span]) -> Sequence[Span]:
    """Leave out short ones at either end, such as "3 results:"."""
    long = [index for index, (start, end) in enumerate(spans) if end - start >= PASSAGE]
    return spans[long[0] : long[-1] + 1] if long else spans


def records(text: str, spans: Sequence[Span]) -> tuple[Extent, ...]:
    """The lines whose leads they all share are their headers and footers."""
    every = [list(lines_of(text, *span)) for span in spans]
    leading = _common(every)
    trailing = _common([lines[::-1] for lines in every])
    extents = []
    for lines, (start, end) in zip(every, spans, strict=True):
        first, last = _body(lines, leading, trailing) or (start, end)
        has_footer = bool(lines) and last < lines[-1].end
        extents.append(Extent(start, first, last if has_footer else end, end))
    return tuple(extents)


def _common(every: list[list[Line]]) -> int:
    leads = ({line.lead for line in row} for row in zip(*every, strict=False))
    return len(list(takewhile(lambda row: len(row) == 1 and all(row), leads)))


def _body(lines: list[Line], leading: int, trailing: int) -> Span | None:
    header = lines[:leading]
    middle = lines[leading : len(lines) - trailing]
    first = next((line for line in header if line.end - line.value >= PASSAGE), None)
    if first is None and middle:
        return middle[0].start, middle[-1].end
    first = first or max(lines, key=lambda line: line.end - line.value, default=None)
    return first and (first.value, (middle or [first])[-1].end)


def with_labels(text: str, extents: Sequence[Extent]) -> tuple[Extent, ...]:
    """A number in the markup is a label if it is the rank that is known, or else if it counts up
    from 0 or 1.
    """
    if len(extents) < 2:
        return tuple(extents)
    numbers = [_numbers(text, extent) for extent in extents]
    given = labels_of(text, extents)
    ranks = (
        [given] if given else [[str(n + first) for n in range(len(extents))] for first in (0, 1)]
    )
    places = []
    for place in numbers[0]:
        column = [text[slice(*each[place])] for each in numbers if place in each]
        if column in ranks and len(set(column)) > 1:
            ranks = [column]
            places.append(place)
    return tuple(
        extent._replace(labels=tuple(sorted({*extent.labels, *(own[place] for place in places)})))
        for extent, own in zip(extents, numbers, strict=True)
    )


def _numbers(text: str, extent: Extent) -> dict[tuple[str, int], Span]:
    """Name each number in a document's markup by the characters before it."""
    numbers = {}
    times = Counter[str]()
    for start, end in ((extent.start, extent.text), (extent.text_end, extent.end)):
        for number in _NUMBER.finditer(text, start, min(end, start + _LONGEST_HEADER)):
            before = text[max(number.start() - _BEFORE_NUMBER, start) : number.start()]
            name = _TO_LAST_NUMBER.sub("", before)
            times[name] += 1
            numbers[name, times[name]] = number.span()
    return numbers


def with_echoes(text: str, found: Found) -> Found:
    """Take in a list after the documents that has a line for each label, such as their titles."""
    labels = list(dict.fromkeys(labels_of(text, found.extents)))
    if len(labels) < 2:
        return found
    start, end = found.outer or (found.extents[0].start, found.extents[-1].end)
    later = (line for line in lines_of(text, end, len(text)) if line.number)
    numbered = list(islice(later, len(labels)))
    is_list = all(not text[one.end : other.start].strip() for one, other in pairwise(numbered))
    if [line.number for line in numbered] != labels or not is_list:
        return found
    if numbered[0].start - end > _BEFORE_ECHO:
        return found
    if not all(line.lead.endswith("[0]") for line in numbered):  # "1." may start an instruction
        return found
    places = (text.rindex(line.number, line.start, line.value) for line in numbered)
    echoes = tuple((at, at + len(label)) for at, label in zip(places, labels, strict=True))
    outer = fenced(text, start, numbered[-1].end)
    return found._replace(echoes=echoes, outer=outer, unechoed=found.outer)


def fenced(text: str, start: int, end: int) -> Span:
    """Take in a code fence that opens just before, or closes just after."""
    opening = re.search(r"```\w*+\s*+\Z", text[max(start - 32, 0) : start])
    closing = re.match(r"\s*+```", text[end : end + 32])
    if closing is None:
        return start, end
    return start - len(opening[0]) if opening else start, end + len(closing[0])

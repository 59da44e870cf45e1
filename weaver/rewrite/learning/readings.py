"""The ways in which a turn could hold documents. Only traffic can show that one is right."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import groupby, islice, pairwise
from statistics import median
from typing import NamedTuple

from weaver.formats.transcript import Transcript, Turn, words_of
from weaver.rewrite.finders import lists, records
from weaver.rewrite.finders.finder import MAX_DOCUMENTS, Extent, Found, Span, View, inner_view
from weaver.rewrite.finders.records import GAP, PASSAGE
from weaver.rewrite.finders.runs import part_spans
from weaver.rewrite.learning.pages import Page
from weaver.rewrite.memory import digest

_SHORTEST = 2 * PASSAGE
_LONGEST = 500_000
"""Characters in a turn that is read."""
_TRIED = 3
"""Tags, leads and stretches of bare text: so many of each."""
_CLOSING = re.compile(r"</([^\W\d][\w.:-]{0,63}+)>")
_INNER_TAG = re.compile(r"</?[^\W\d][^<>]{0,2000}+>")
_NEAR = 4
"""Lines between two leads of one header."""
_SHADOWED = 0.6
"""A reading is dropped if a more exact one covers so much of it."""


class Kind(IntEnum):
    """From the most exact to the least. Shared state holds these numbers."""

    LIST = 0
    PARTS = 1
    ELEMENTS = 2
    HEADED = 3
    FOOTED = 4
    JOINED = 5


class Reading(NamedTuple):
    kind: Kind
    form: str
    """The tag's name, the header's lead or the list's notation."""
    found: Found
    """For text that is only joined, it has the lines."""
    frame: Hashable = ()
    """What else tells its layout from others: the template around it, and its labels."""
    ends: tuple[int, int] = (0, 0)
    """Its outermost lines, on each side where no markup shows that the documents end."""

    @property
    def span(self) -> Span:
        return self.found.extents[0].start, self.found.extents[-1].end


@dataclass(frozen=True)
class Subject:
    """A turn that could hold documents."""

    turn: Turn
    text: str
    group: bytes
    """Names its tenant, model, role and tool. Turns are compared only within a group."""
    name: bytes

    @classmethod
    def of(cls, came: Transcript, turn: Turn) -> "Subject | None":
        text = "".join(words_of(turn.before))
        if not _SHORTEST <= len(text) <= _LONGEST:
            return None
        group = digest(came.context, turn.role, turn.call and turn.call.tool)
        return cls(turn, text, group, digest("learned", group, text=text))

    @cached_property
    def view(self) -> View:
        inner = inner_view(self.text) if self.turn.role == "tool" else None
        return inner or View.of(self.text)

    def listed(self) -> Reading | None:
        """Return the reading that its structure gives, if there is one."""
        has_parts = self.turn.role == "tool" and not self.view.is_escaped
        return _structured(self.view.text, part_spans(self.turn) if has_parts else ())

    def is_filled_by(self, listed: Reading | None) -> bool:
        """A tool's result that is mostly a list need not be read as lines."""
        if listed is None or self.turn.role != "tool":
            return False
        start, end = listed.found.outer or listed.span
        return end - start > len(self.view.text) / 2


def rebuilt(kind: Kind, text: str, spans: Sequence[Span]) -> Found | None:
    """Return the documents in those spans. A list needs none."""
    if kind is Kind.LIST:
        found = lists.any_list(text)
    elif kind is Kind.JOINED:
        found = Found(tuple(Extent.bare(start, end) for start, end in spans), guessed=True)
    else:
        extents = _elements(text, spans) if kind is Kind.ELEMENTS else records.records(text, spans)
        found = records.with_echoes(text, Found(records.with_labels(text, extents)))
    return found and found._replace(may_part_scores=True, ranked=True)


def _structured(text: str, parts: Sequence[Span]) -> Reading | None:
    """Read a list, or else a tool's result that has a text part for each document."""
    found = rebuilt(Kind.LIST, text, ())
    if found and _are_passages(found) and (len(parts) < 2 or found.extents[-1].end > parts[-1][0]):
        return _framed(Reading(Kind.LIST, found.coding.name, found))
    found = rebuilt(Kind.PARTS, text, records.passages(parts)) if len(parts) > 1 else None
    return _framed(Reading(Kind.PARTS, "", found)) if found and _are_passages(found) else None


def readings(page: Page | None, listed: Reading | None) -> Iterator[Reading]:
    """Yield the more exact first. `listed` is what `Subject.listed` gave."""
    if page is None:
        yield from [listed] if listed else []
        return
    taken: list[Span] = []
    for reading in _candidates(page, listed):
        start, end = reading.span
        shared = (min(end, other[1]) - max(start, other[0]) for other in taken)
        if all(each < _SHADOWED * (end - start) for each in shared):
            # A lead that the documents have of their own must not hide their bare join.
            if reading.kind < Kind.HEADED or _is_tight(page, reading):
                taken.append(reading.span)
            yield reading


def _candidates(page: Page, listed: Reading | None) -> Iterator[Reading]:
    if listed:
        yield _framed(listed, page)
    for kind, form, spans in (*_tagged(page.text), *_headed(page)):
        found = rebuilt(kind, page.text, spans)
        if found and _are_passages(found):
            yield _framed(Reading(kind, form, found), page)
    yield from _joined(page)


def _are_passages(found: Found) -> bool:
    lengths = [extent.text_end - extent.text for extent in found.extents]
    return 1 < len(lengths) <= MAX_DOCUMENTS and median(lengths) >= PASSAGE


def _is_tight(page: Page, reading: Reading) -> bool:
    return bool(page.mark(page.line_at(reading.span[0]) - 1))


def _framed(reading: Reading, page: Page | None = None) -> Reading:
    found = reading.found
    frame: tuple[int, ...] = len(found.extents[0].labels), found.copies, bool(found.echoes)
    if page is not None:
        frame += (page.mark(page.line_at(reading.span[0]) - 1),)
    if page is not None and reading.kind is Kind.HEADED:  # it shows where the last one ends
        frame += (page.mark(page.line_at(reading.span[1])),)
    top, bottom = page.ends(reading.span) if page else (0, 0)
    ends = top * (reading.kind is Kind.FOOTED), bottom * (reading.kind is Kind.HEADED)
    return reading._replace(frame=frame, ends=ends)


def _tagged(text: str) -> Iterator[tuple[Kind, str, list[Span]]]:
    """Yield, for each name, its longest row of elements."""
    names = Counter(_CLOSING.findall(text))
    for name, count in names.most_common(2 * _TRIED):
        pattern = re.compile(rf"<{re.escape(name)}(?=[\s>])|</{re.escape(name)}>")
        marks = islice(pattern.finditer(text), 2 * MAX_DOCUMENTS + 8) if count > 1 else ()
        rows: list[list[Span]] = []
        for one, other in pairwise(marks):
            if one[0][1] == "/" or other[0][1] != "/":
                continue
            if not rows or text[rows[-1][-1][1] : one.start()].strip(GAP):
                rows.append([])
            rows[-1].append((one.start(), other.end()))
        if rows:
            yield Kind.ELEMENTS, name, max(rows, key=lambda row: row[-1][1] - row[0][0])


def _elements(text: str, spans: Sequence[Span]) -> list[Extent]:
    """An element's text is its longest stretch between tags, less any header."""
    inner = []
    for start, end in spans:
        tags = pairwise(_INNER_TAG.finditer(text, start, end))
        stretches = [(one.end(), other.start()) for one, other in tags]
        inner.append(max(stretches, key=lambda span: span[1] - span[0], default=(start, end)))
    bodies = zip(records.records(text, inner), spans, strict=True)
    return [body._replace(start=start, end=end) for body, (start, end) in bodies]


def _headed(page: Page) -> Iterator[tuple[Kind, str, list[Span]]]:
    """Try the template's leads that come again: those with a number, and then the earliest."""
    places = defaultdict[str, list[int]](list)
    for index, line in enumerate(page.lines):
        if page.leads[index] in page.template:
            places[line.lead].append(index)
    rows = [_after_samples(page, row) for row in places.values() if len(row) > 1]
    by_first = {row[0]: row for row in rows if len(row) > 1}
    heads = [row for row in by_first.values() if _starts_record(row, by_first)]
    fixed = [whole in page.template for whole in page.wholes]
    heads.sort(key=lambda row: (not page.lines[row[0]].number, fixed[row[0]] > fixed[row[-1]]))
    for row in heads[:_TRIED]:
        yield _footed(page, row) or _with_heads(page, row)


def _after_samples(page: Page, row: list[int]) -> list[int]:
    lines = [page.lines[index] for index in row]
    if not lines[0].number:
        return row
    first = records.last_count([line.start for line in lines], [line.number for line in lines])
    return [] if first is None else row[first:]


def _starts_record(row: list[int], by_first: dict[int, list[int]]) -> bool:
    """It does not if another lead comes as often, and each time just before it."""
    for first in range(row[0] - _NEAR, row[0]):
        other = by_first.get(first, [])
        pairs = zip(other, row, strict=False)
        if len(other) == len(row) and all(0 < own - above <= _NEAR for above, own in pairs):
            return False
    return True


def _with_heads(page: Page, row: list[int]) -> tuple[Kind, str, list[Span]]:
    """The last document ends at the first line of the template that the others do not have."""
    inside = Counter(map(page.mark, range(row[0], row[-1])))
    index = row[-1] + 1
    while index < len(page.lines) and not _ends(page.mark(index), inside, len(row)):
        index += 1
    starts = [page.lines[each].start for each in row]
    spans = records.spans_from(page.text, starts, page.lines[index - 1].end)
    return Kind.HEADED, page.lines[row[0]].lead, spans


def _ends(mark: int, inside: Counter[int], count: int) -> bool:
    return bool(mark) and 2 * inside[mark] < count


def _footed(page: Page, row: list[int]) -> tuple[Kind, str, list[Span]] | None:
    """Read leads that stand under each text, as `Source:` may."""
    size = 1
    while row[0] + size < row[1] and page.mark(row[0] + size):
        size += 1
    last = range(row[-1], min(row[-1] + size, len(page.lines)))
    is_short = all(page.lines[n].end - page.lines[n].value < PASSAGE for n in last)
    if page.mark(row[0] - 1) or not (is_short and page.mark(row[-1] + size)):
        return None
    first = row[0] - 1
    while not page.mark(first - 1):
        first -= 1
    firsts = [first, *(index + size for index in row[:-1])]
    if any(one >= other for one, other in zip(firsts, row, strict=True)):
        return None
    starts = [page.lines[index].start for index in firsts]
    spans = records.spans_from(page.text, starts, page.lines[last[-1]].end)
    return Kind.FOOTED, page.lines[row[0]].lead, spans


def _joined(page: Page) -> Iterator[Reading]:
    """Yield the longest stretches between lines of the template. One may begin after a lead."""
    stretches = []
    for is_template, group in groupby(range(len(page.lines)), lambda n: bool(page.mark(n))):
        row = list(group)
        if not is_template:
            stretches.append((row[0], row[-1] + 1))
    stretches.sort(key=lambda each: page.lines[each[0]].start - page.lines[each[1] - 1].end)
    for first, stop in stretches[:_TRIED]:
        spans = [(line.start, line.end) for line in page.lines[first:stop]]
        above = page.lines[first - 1] if first else None
        if above and above.value < above.end and page.wholes[first - 1] not in page.template:
            spans.insert(0, (above.value, above.end))
        found = rebuilt(Kind.JOINED, page.text, spans)
        if found and len(spans) > 1 and spans[-1][1] - spans[0][0] >= 3 * PASSAGE:
            before = page.text[above.end if above else 0 : spans[0][0]]
            after = page.text[spans[-1][1] : page.lines[stop].start if page.lines[stop:] else None]
            frame = page.mark(first - 1), before.strip(), page.mark(stop), after.strip()
            yield Reading(Kind.JOINED, "", found, frame, page.ends((spans[0][0], spans[-1][1])))

"""A turn's text as lines. Those that come often, and keep their place, are the template."""

import hashlib
from bisect import bisect_left
from collections.abc import Hashable
from itertools import islice
from typing import NamedTuple

from weaver.formats.transcript import Transcript, Turn, words_of
from weaver.rewrite.finders.finder import Span
from weaver.rewrite.finders.records import PASSAGE, Line, lines_of
from weaver.rewrite.learning.sightings import Asker, Sightings
from weaver.rewrite.memory import Memory

_MAX_LINES = 1000
_LINES_OF_CODE = 100
"""More are not read, unless they are prose."""
_SYMBOLS = "{}[]()<>=;_\\/|"
_SAMPLE = 4000
_REMEMBERED = 32_768
_PUBLISHED = 32
"""Lines of one template."""
_COMMON = 0.04
"""The share of conversations from which a line that keeps its place is a template's."""
_PERVASIVE = 0.8
"""A short line that comes nearly as often as the template is markup, wherever it stands."""
_OPENING = 200
"""Characters at the start of the instructions, by which an application is known."""


def hashed(group: bytes, text: str) -> int:
    """It is the same in every worker, and differs between tenants."""
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=7, key=group)
    return int.from_bytes(digest.digest())


def is_prose(text: str) -> bool:
    sample = text[:_SAMPLE]
    return 20 * sum(map(sample.count, _SYMBOLS)) < len(sample)


class Page(NamedTuple):
    text: str
    group: bytes
    lines: list[Line]
    wholes: list[int]
    """A hash of each line."""
    leads: list[int]
    """And of its lead, or 0."""
    template: frozenset[int] = frozenset()
    """Those hashes that are the application's own."""

    @classmethod
    def of(cls, text: str, group: bytes) -> "Page":
        lines = list(islice(lines_of(text, 0, len(text)), _MAX_LINES + 1))
        if len(lines) > (_MAX_LINES if is_prose(text) else _LINES_OF_CODE):
            lines = []
        wholes = [hashed(group, text[line.start : line.end]) for line in lines]
        leads = {lead: hashed(group, lead + "\n") for lead in {line.lead for line in lines} if lead}
        return cls(text, group, lines, wholes, [leads.get(line.lead, 0) for line in lines])

    def items(self) -> list[int]:
        """Return the hashes, each in the place where it comes last."""
        every = [
            item for pair in zip(self.leads, self.wholes, strict=True) for item in pair if item
        ]
        return list(dict.fromkeys(reversed(every)))[::-1]

    def mark(self, index: int) -> int:
        """Return the hash by which a line is the template's, or 0. Beyond the text it is 1."""
        if not 0 <= index < len(self.lines):
            return 1
        own = self.leads[index], self.wholes[index]
        return next((item for item in own if item in self.template), 0)

    def ends(self, span: Span) -> tuple[int, int]:
        """Return a hash of the first and of the last line in a span, or 0 for the template's."""
        first = self.line_at(span[0])
        last = bisect_left(self.lines, span[1], key=lambda line: line.start) - 1
        top = 0 if self.mark(first) else hash(("first", self.wholes[first]))
        bottom = 0 if self.mark(last) else hash(("last", self.wholes[last]))
        return top, bottom

    def line_at(self, offset: int) -> int:
        """Return the index of the first line that ends after an offset."""
        return bisect_left(self.lines, offset + 1, key=lambda line: line.end)


class TemplateLines:
    """It knows what this worker has seen, and what any has published. The caller holds a lock."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._sightings = Sightings(_REMEMBERED)

    def marked(self, page: Page) -> Page:
        """Return the page with its template."""
        items = page.items()
        rates = self._sightings.rates(page.group, items)
        steady = {item for item, (rate, stays) in rates.items() if stays and rate >= _COMMON}
        least = _PERVASIVE * min((rates[item][0] for item in steady), default=1)
        pairs = zip(page.lines, page.wholes, strict=True)
        short = {*page.leads, *(whole for line, whole in pairs if line.end - line.start < PASSAGE)}
        markup = {item for item, (rate, _) in rates.items() if rate >= least and item in short}
        published = filter(self._is_published, items)
        return page._replace(template=frozenset((*steady, *markup, *published)))

    def application(self, came: Transcript, turn: Turn, page: Page | None) -> Hashable:
        """Several may share a key and a model, but their templates begin differently."""
        if turn.role == "tool":
            return 0, 0
        opening = 0 if turn.instructs else _opening(came)
        is_known = self._sightings.rates(came.context, [opening]) or self._is_published(opening)
        return page.mark(0) if page else 0, opening if is_known else 0

    def see_opening(self, came: Transcript, conversation: int) -> None:
        opening = _opening(came)
        if opening:
            self._sightings.see(came.context, [opening], Asker(conversation, 0))

    def see(self, page: Page, conversation: int) -> None:
        self._sightings.see(page.group, page.items(), Asker(conversation, 0))

    def publish(self, came: Transcript, page: Page | None, stamp: int) -> None:
        """A note that has not changed is not published, so each holds a stamp."""
        for item in filter(None, (_opening(came), *(_telling_lines(page) if page else ()))):
            self._memory.keep(_name(item), (stamp,))

    def _is_published(self, item: int) -> bool:
        return self._memory.get(_name(item)) is not None


def _opening(came: Transcript) -> int:
    """Return a hash of the first line of the instructions, or 0."""
    first = came.turns[0] if came.turns else None
    words = words_of(first.before) if first and first.instructs else []
    line = words[0].lstrip()[:_OPENING].partition("\n")[0] if words else ""
    return hashed(came.context, line) if line else 0


def _name(item: int) -> bytes:
    return b"line" + item.to_bytes(7)


def _telling_lines(page: Page) -> list[int]:
    """Of a long template, the lines beside other text are those that tell where documents are."""
    marks = [page.mark(n) for n in range(len(page.lines))]
    beside = zip([0, *marks], marks, [*marks[1:], 0], strict=False)
    edges = [mark for above, mark, below in beside if not (above and below)]
    return list(dict.fromkeys(filter(None, edges + marks)))[:_PUBLISHED]

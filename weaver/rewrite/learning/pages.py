"""A turn's text as lines, of which some are known to be the application's template."""

import hashlib
from bisect import bisect_left
from itertools import islice
from typing import NamedTuple

from weaver.rewrite.finders.finder import Span
from weaver.rewrite.finders.records import Line, lines_of

MAX_LINES = 1000
_LINES_OF_CODE = 100
"""More are not read, unless they are prose."""
_SYMBOLS = "{}[]()<>=;_\\/|"
_SAMPLE = 4000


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
        lines = list(islice(lines_of(text, 0, len(text)), MAX_LINES + 1))
        if len(lines) > (MAX_LINES if is_prose(text) else _LINES_OF_CODE):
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

"""Documents in tags, as applications write them: that is seldom well-formed XML."""

import re
from itertools import islice, takewhile

from weaver.errors import SettingsError
from weaver.rewrite.finders.finder import (
    MAX_DOCUMENTS,
    Extent,
    Found,
    Span,
    UnclearError,
    check_gaps,
    counts_up,
    labels_of,
)

_MAX_TAG = 8192
_NAME = r"[^\W\d][\w.:-]*+"
_QUOTED = r"""(?:"[^"\n]*+"|'[^'\n]*+')"""
_OPENING = re.compile(rf"<(?:=\s*+{_QUOTED}|[^<>])*+>")
_ATTRIBUTE = re.compile(rf"\s({_NAME})\s*+=\s*+({_QUOTED}|[^\s>]++)")


class Tags:
    """Elements that are named as NAME or OUTER/NAME, with @ATTRIBUTE if that holds their rank.

    Empty ones at the end of a ranked run only give a label to a text that stands elsewhere. They
    are no documents, and stay as they are.
    """

    def __init__(self, spec: str) -> None:
        parts = re.fullmatch(rf"(?:({_NAME})/)?({_NAME})(?:@({_NAME}))?", spec.strip(" <>"))
        if parts is None:
            raise SettingsError(f"--tag should look like doc, docs/doc or doc@id, not {spec!r}")
        outer, name = (part and re.escape(part) for part in parts.groups()[:2])
        self._rank = parts[3]
        self._start = f"<{parts[2]}"
        self._marks = re.compile(rf"<(?:{name}(?=[\s>/])|/{name}\s*+>)")
        self._outer = outer and (
            re.compile(rf"<{outer}(?:\s[^<>]*+)?>\s*+(?=<{name}[\s>])"),
            re.compile(rf"</{name}\s*+>\s*+</{outer}\s*+>"),
        )

    def __call__(self, text: str) -> Found | None:
        if self._start not in text:
            return None
        start, end = 0, len(text)
        outer = None
        if self._outer:
            openings, closings = ([*islice(each.finditer(text), 2)] for each in self._outer)
            if not openings:
                return None
            if len(openings) > 1 or len(closings) != 1 or closings[0].start() < openings[0].end():
                raise UnclearError("ambiguous")
            start, end = openings[0].end(), closings[0].end()
            outer = openings[0].start(), end
        marks = list(islice(self._marks.finditer(text, start, end), 2 * MAX_DOCUMENTS + 2))
        closes = [mark[0][1] == "/" for mark in marks]
        if not any(closes):  # instructions that only speak of the tag
            return None
        if closes != [False, True] * (len(marks) // 2):
            raise UnclearError("ambiguous")
        pairs = zip(marks[::2], marks[1::2], strict=True)
        every = tuple(self._extent(text, *pair) for pair in pairs)
        check_gaps(text, every, blank=True)
        extents = tuple(takewhile(_has_text, every)) if self._rank else every
        labels = labels_of(text, extents)
        if any(map(_has_text, every[len(extents) :])) or (labels and not counts_up(labels)):
            raise UnclearError("labels")
        return Found(extents, outer or (every[0].start, every[-1].end))

    def _extent(self, text: str, opening: re.Match[str], closing: re.Match[str]) -> Extent:
        start = opening.start()
        tag = _OPENING.match(text, start, min(closing.start(), start + _MAX_TAG))
        if tag is None:
            raise UnclearError("ambiguous")
        labels = (self._label(text, tag.span()),) if self._rank else ()
        return Extent(start, tag.end(), closing.start(), closing.end(), labels)

    def _label(self, text: str, tag: Span) -> Span:
        named = [each for each in _ATTRIBUTE.finditer(text, *tag) if each[1] == self._rank]
        if len(named) != 1 or not named[0][2].strip("\"'"):
            raise UnclearError("labels")
        value = named[0][2]
        quoted = value[0] == value[-1] and value[0] in "\"'"
        return named[0].start(2) + quoted, named[0].end(2) - quoted


def _has_text(extent: Extent) -> bool:
    return extent.text < extent.text_end

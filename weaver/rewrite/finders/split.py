"""Documents whose starts a pattern matches."""

import re
from itertools import islice, pairwise

from weaver.errors import SettingsError
from weaver.rewrite.finders import records
from weaver.rewrite.finders.finder import (
    MAX_DOCUMENTS,
    Extent,
    Found,
    UnclearError,
    check_count,
    check_gaps,
)

_GROUPS = "label", "text", "end"
_MOST_MATCHES = MAX_DOCUMENTS + 8
"""Samples and ends count too."""


class Split:
    """The pattern matches a document's header, or a separator of white space and rules.

    Its group `label` is a rank. With a group `text`, a match is a whole document. A match of the
    group `end` shows where the last one ends. Without either, that one stays last, unless the
    documents `fill` the text. A separator counts only if the pattern `may_separate`.
    """

    def __init__(self, pattern: str, fill: bool = False, may_separate: bool = True) -> None:
        try:
            self._pattern = re.compile(pattern, re.MULTILINE)
        except (re.error, RecursionError, OverflowError) as error:
            raise SettingsError(f"--split is not a regular expression: {error}") from None
        if unknown := self._pattern.groupindex.keys() - {*_GROUPS}:
            names = ", ".join(_GROUPS)
            raise SettingsError(f"--split may name the groups {names}, but not {min(unknown)}")
        inside_a_word = self._pattern.match("plain", 2)
        if inside_a_word and not inside_a_word[0]:
            raise SettingsError("--split matches everywhere. It should match a document's start")
        self._fill = fill
        self._may_separate = may_separate

    def __call__(self, text: str) -> Found | None:
        matches = list(islice(self._pattern.finditer(text), _MOST_MATCHES))
        if len(matches) == _MOST_MATCHES:
            raise UnclearError("too_many")
        heads = [each for each in matches if not _has(each, "end")]
        check_count(len(heads) - 1)
        heads = _after_samples(heads)
        if not heads:
            return None
        if "text" in self._pattern.groupindex:
            extents = self._whole(text, heads)
        else:
            ends = (each for each in matches if _has(each, "end") and each.end() >= heads[0].end())
            end = next((each.start() for each in ends), len(text) if self._fill else None)
            extents = self._headed(text, _before_end(text, heads, end), end)
        check_count(len(extents))
        if "label" in self._pattern.groupindex and extents:
            extents = records.with_labels(text, extents)
        return records.with_echoes(text, Found(extents, may_part_scores=True)) if extents else None

    def _whole(self, text: str, heads: list[re.Match[str]]) -> tuple[Extent, ...]:
        if not all(map(_is_whole, heads)):
            raise UnclearError("ambiguous")
        extents = tuple(
            Extent(head.start(), *head.span("text"), head.end(), _labels(head)) for head in heads
        )
        check_gaps(text, extents, blank=False)
        return extents

    def _headed(self, text: str, heads: list[re.Match[str]], end: int | None) -> tuple[Extent, ...]:
        if not heads:
            return ()
        separates = all(_is_separator(text, head) for head in heads)
        if separates and not self._may_separate:
            return ()
        starts = [head.end() if separates else head.start() for head in heads]
        if separates and self._fill:
            starts.insert(0, 0)
        stop = len(text) if end is None else end
        spans = pairwise([*starts, stop])
        firsts = (next(records.lines_of(text, *span), None) for span in spans)
        starts = [line.start for line in firsts if line]
        if not starts:
            return ()
        if len(starts) < len(heads) and not separates:
            raise UnclearError("ambiguous")
        extents = records.records(text, records.spans_from(text, starts, stop))
        if not separates:
            extents = tuple(map(_after_head, extents, heads))
        return extents[:-1] if end is None else extents


def _has(match: re.Match[str], group: str) -> bool:
    return match.groupdict().get(group) is not None


def _labels(head: re.Match[str]) -> tuple[tuple[int, int], ...]:
    return (head.span("label"),) if _has(head, "label") else ()


def _is_whole(head: re.Match[str]) -> bool:
    """Tell whether the match holds its text, and any label apart from that."""
    if not _has(head, "text"):
        return False
    spans = sorted([head.span("text"), *_labels(head)])
    offsets = [head.start(), *(at for span in spans for at in span), head.end()]
    return offsets == sorted(offsets) and head.start() < head.end()


def _before_end(text: str, heads: list[re.Match[str]], end: int | None) -> list[re.Match[str]]:
    """A header after the end shows that what looked like the end may be a document's own words."""
    inside = [head for head in heads if end is None or head.start() < end]
    if not all(_is_separator(text, head) for head in heads[len(inside) :]):
        raise UnclearError("ambiguous")
    return inside


def _after_samples(heads: list[re.Match[str]]) -> list[re.Match[str]]:
    if not heads or "label" not in heads[0].re.groupindex:
        return heads
    labels = [head["label"] or "" for head in heads]
    first = records.last_count([head.start() for head in heads], labels)
    if first is None:
        raise UnclearError("labels")
    is_repeated = len(set(labels[first:])) < len(labels[first:])
    if is_repeated and "text" not in heads[0].re.groupindex:  # as by a list within a document
        raise UnclearError("labels")
    return heads[first:]


def _is_separator(text: str, head: re.Match[str]) -> bool:
    ends_line = head[0].rstrip(" \t").endswith("\n") or text.startswith(("\n", "\r"), head.end())
    return ends_line and not head[0].strip(records.GAP)


def _after_head(extent: Extent, head: re.Match[str]) -> Extent:
    """What the pattern matches is never part of the text."""
    labels = _labels(head)
    if labels and not extent.start <= labels[0][0] < labels[0][1] <= extent.end:
        raise UnclearError("labels")
    start = min(max(extent.text, head.end(), *(end for _, end in labels)), extent.end)
    return extent._replace(text=start, text_end=max(extent.text_end, start), labels=labels)

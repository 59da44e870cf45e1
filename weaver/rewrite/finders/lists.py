"""Documents that come as a list: in a tool's JSON, or in the request's own `weaver` field."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from weaver.formats.transcript import Coding
from weaver.rewrite.body import MAX_VALUES
from weaver.rewrite.finders.fields import is_label
from weaver.rewrite.finders.finder import (
    Extent,
    Found,
    Span,
    UnclearError,
    check_count,
    check_gaps,
    counts_up,
)

_DEPTH = 3
"""Objects that may lie around a list."""

_decode = json.JSONDecoder(parse_int=float).raw_decode  # a very long integer is slow to convert
_START = re.compile(r"\s*+(?:\{\s*+[\"}]|\[\s*+[\"{\[\]])")
_PUNCTUATION = re.compile(r"[\s,:]*+")
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_VALUE = re.compile(rf"(?<!\\)({_STRING})(\s*+:\s*+({_STRING}|[-\d][\d.eE+-]*+)?)?")
"""A string; or a name, with its value if that is a string or a number."""


class _Member(NamedTuple):
    name: str | None
    value: Any
    start: int
    end: int


def is_json(text: str) -> bool:
    return _START.match(text) is not None and text.rstrip().endswith(("]", "}"))


def json_list(text: str) -> Found | None:
    """Find a list of objects or strings, alone or in an object. An item's text is its longest
    string: whichever that is, all else stays with the item.
    """
    if sum(map(text.count, ",[{")) > MAX_VALUES:
        raise UnclearError("too_many")
    try:
        start = len(text) - len(text.lstrip())
        value, end = _decode(text, start)
        lists = list(_lists(text, _Member(None, value, start, end), _DEPTH))
    except (ValueError, RecursionError):
        return None
    if not lists or text[end:].strip():
        return None
    longest = max(lists, key=lambda each: each.end - each.start)
    check_count(len(longest.value))
    items = [_item(text, member) for member in _members(text, longest.start)]
    if not all(items):
        return None
    columns = sum(len(other.value) == len(items) for other in lists) > 1  # as of a table
    extents = _labelled(text, [item for item in items if item])
    return Found(extents, coding=Coding.JSON, pinned=columns)


def search_results(text: str) -> Found | None:
    """Take Anthropic's `search_result` blocks, as a turn's text has them."""
    extents = []
    for block in _members(text, 0):
        content = block.value.get("content")
        if not (isinstance(content, list) and all(map(_is_plain, content))):
            return None
        body = next(each for each in _members(text, block.start) if each.name == "content")
        extents.append(Extent(block.start, body.start, body.end, block.end))
    check_count(len(extents))
    return Found(tuple(extents), coding=Coding.BLOCKS)


def listed(chunks: Sequence[str], text: str) -> Found | None:
    """Find the chunks that the request itself lists."""
    extents = []
    end = 0
    for chunk in chunks:
        start = text.find(chunk, end)
        if start < 0:
            return None
        end = start + len(chunk)
        extents.append(Extent(start, start, end, end))
    # If they could be found in another way, the first or the last would be in another place.
    if text.find(chunks[0], end) >= 0 or text.find(chunks[-1], extents[-1].start + 1) >= 0:
        raise UnclearError("ambiguous")
    check_gaps(text, tuple(extents), blank=False)
    return Found(tuple(extents))


def _item(text: str, item: _Member) -> tuple[Extent, dict[str, Span]] | None:
    """Also return where each of its other values stands."""
    strings: list[Span] = []
    values: dict[str, Span] = {}
    for each in _VALUE.finditer(text, item.start, item.end):
        if not each[2]:
            strings.append(each.span(1))
        elif each[3]:
            values.setdefault(each[1][1:-1], each.span(3))
            strings += [each.span(3)] if text[each.start(3)] == '"' else []
    if not strings or isinstance(item.value, list):
        return None
    body = max(strings, key=lambda span: span[1] - span[0])
    values = {name: span for name, span in values.items() if span != body}
    fields = {name: text[start:end] for name, (start, end) in values.items()}
    return Extent(item.start, *body, item.end, fields=fields), values


def _labelled(text: str, items: list[tuple[Extent, dict[str, Span]]]) -> tuple[Extent, ...]:
    """A field is a label if it has a label's name, and counts up from 0 or 1."""
    for name in filter(is_label, items[0][1]):
        if not all(name in values for _, values in items):
            continue
        spans = [_unquoted(text, values[name]) for _, values in items]
        labels = [text[start:end] for start, end in spans]
        if len(set(labels)) > 1 and labels[0] in ("0", "1") and counts_up(labels):
            return tuple(
                extent._replace(labels=(span,), label_field=name)
                for (extent, _), span in zip(items, spans, strict=True)
            )
    return tuple(extent for extent, _ in items)


def _unquoted(text: str, span: Span) -> Span:
    start, end = span
    return (start + 1, end - 1) if text[start:end].startswith('"') else span


def _is_plain(block: Any) -> bool:
    return isinstance(block, dict) and len(block) == 2 and isinstance(block.get("text"), str)


def _lists(text: str, member: _Member, depth: int) -> Iterator[_Member]:
    if member.value and isinstance(member.value, list):
        yield member
    elif depth and isinstance(member.value, dict):
        for inner in _members(text, member.start):
            yield from _lists(text, inner, depth - 1)


def _members(text: str, start: int) -> Iterator[_Member]:
    """Take the offset of a list or an object in valid JSON."""
    at = _next(text, start + 1)
    name = None
    while text[at] not in "]}":
        if text[start] == "{":
            name, end = _decode(text, at)
            at = _next(text, end)
        value, end = _decode(text, at)
        yield _Member(name, value, at, end)
        at = _next(text, end)


def _next(text: str, at: int) -> int:
    found = _PUNCTUATION.match(text, at)
    return found.end() if found else at

"""Documents that come as a list: in JSON, in Python's notation, or in the `weaver` field."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from weaver.excerpts import is_json
from weaver.formats.transcript import Coding
from weaver.rewrite.body import MAX_VALUES
from weaver.rewrite.finders import records
from weaver.rewrite.finders.fields import is_label
from weaver.rewrite.finders.finder import (
    STRING,
    Extent,
    Found,
    Span,
    UnclearError,
    check_count,
    check_gaps,
    counts_up,
    has_words,
)

_DEPTH = 3
"""Objects that may lie around a list."""
_FALSE_STARTS = 16
"""Brackets that turn out not to start JSON. Each costs a pass over the text."""

_decode = json.JSONDecoder(parse_int=float).raw_decode  # a very long integer is slow to convert
_OPENING = re.compile(r'\{\s*+"|\[\s*+(?:\[\s*+){0,3}+["{]')
_PUNCTUATION = re.compile(r"[\s,:]*+")
_VALUE = re.compile(rf"(?<!\\)({STRING})(\s*+:\s*+({STRING}|[-\d][\d.eE+-]*+)?)?")
"""A string; or a name, with its value if that is a string or a number."""
_WRAPPER = re.compile(r'"[\]}\s]*+,\s*+([\s\w"{\[:,]{0,80}?")(?=\{)')
"""What stands between two objects that are each in a string of their own. Its group opens one."""

_PYTHON_OPENING = re.compile(rf"\[\s*+(?:\(?\w++\(\w++=|\{{'|(?:{STRING}, ){{0,16}}+')")
"""A string that has an apostrophe is written in double quotation marks."""
_ANOTHER_LIST = re.compile(r"[:=,] ?[\[(]")
_PYTHON_ESCAPE = r"""\\(?:[\\'"nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})"""
_PYTHON_TOKEN = re.compile(
    rf"""(?<!\\)'(?:[^'\\\n\r\0]++|{_PYTHON_ESCAPE})*+'|"""
    rf"""(?<!\\)"(?:[^"\\\n\r\0]++|{_PYTHON_ESCAPE})*+"|"""
    r"""[\[\](){},'"]"""
)


class _Member(NamedTuple):
    name: str | None
    value: Any
    start: int
    end: int


def any_list(text: str) -> Found | None:
    """A list in one notation may be a part of a document in the other."""
    is_only_json = is_json(text) and not _PYTHON_OPENING.match(text)
    readings = json_list(text), None if is_only_json else python_list(text)
    found = max(filter(None, readings), key=_reach, default=None)
    return found and records.with_echoes(text, found)


def _reach(found: Found) -> int:
    return found.extents[-1].end - found.extents[0].start


def json_list(text: str) -> Found | None:
    """Find the longest list of objects or strings, alone or in an object; or objects in a row, as
    in JSON Lines. An item's text is its longest string: whichever that is, all else stays with it.
    """
    if not _OPENING.search(text):
        return None
    if sum(map(text.count, ",[{")) > MAX_VALUES:
        raise UnclearError("too_many")
    values = list(_values(text))
    row = max(_rows(text, values), key=lambda row: row[-1].end - row[0].start, default=[])
    longest = max(values, key=_length, default=None)
    if row and longest and row[-1].end - row[0].start > _length(longest):
        extents = _items(text, row)
        outer = records.fenced(text, row[0].start, row[-1].end)
        return Found(extents, outer, Coding.JSON) if extents else None
    if longest is None:
        return None
    found = _in_value(text, longest)
    others = (each.value for each in values if each is not longest)
    sizes = {len(each) for each in others if isinstance(each, list)}
    is_column = found is not None and len(found.extents) in sizes
    return found._replace(pinned=True) if found and is_column else found


def _length(member: _Member) -> int:
    return member.end - member.start


def _values(text: str) -> Iterator[_Member]:
    at = 0
    tries = _FALSE_STARTS
    while tries and (opening := _OPENING.search(text, at)):
        try:
            value, at = _decode(text, opening.start())
        except (ValueError, RecursionError):
            at = opening.start() + 1
            tries -= 1
        else:
            yield _Member(None, value, opening.start(), at)
            wrapper = _WRAPPER.match(text, at)
            at = wrapper.end() if wrapper else at


def _rows(text: str, values: list[_Member]) -> Iterator[list[_Member]]:
    """Yield each row of objects that have the same separator between them."""

    def separator(pair: tuple[_Member, _Member]) -> str | None:
        gap = text[pair[0].end : pair[1].start]
        fits = not has_words(gap) or _is_wrapper(text, *pair)
        return gap if fits and all(isinstance(each.value, dict) for each in pair) else None

    for gap, group in groupby(pairwise(values), separator):
        pairs = list(group)
        if gap is not None:
            yield [pairs[0][0], *(other for _, other in pairs)]


def _is_wrapper(text: str, one: _Member, other: _Member) -> bool:
    """Both must open alike. A field that differs, such as an id, would not move with its object."""
    wrapper = _WRAPPER.match(text, one.end, other.start + 1)
    if wrapper is None or wrapper.end() != other.start:
        return False
    return text.endswith(wrapper[1], 0, one.start)


def _in_value(text: str, value: _Member) -> Found | None:
    """Another list of the same length may be a copy of the documents. Or else it may be a column of
    the same table, and then their order stays.
    """
    lists = list(_lists(text, value, _DEPTH))
    if not lists:
        return None
    longest = max(lists, key=_length)
    check_count(len(longest.value))
    extents = _items(text, list(_members(text, longest.start)))
    if not extents:
        return None
    found = Found(extents, records.fenced(text, value.start, value.end), Coding.JSON)
    alike = [each for each in lists if len(each.value) == len(extents)]
    if len(alike) == 1:
        return found
    copies = [_items(text, list(_members(text, each.start))) for each in alike[:2]]
    texts = {tuple(text[each.text : each.text_end] for each in copy) for copy in copies}
    both = (*copies[0], *copies[1])
    if len(alike) > 2 or len(texts) > 1 or any(each.labels for each in both):
        return found._replace(pinned=True)
    return found._replace(extents=both, copies=2)


def _items(text: str, members: list[_Member]) -> tuple[Extent, ...]:
    check_count(len(members))
    items = [_item(text, member) for member in members]
    return _labelled(text, [item for item in items if item]) if all(items) else ()


def python_list(text: str) -> Found | None:
    """Find what `str` makes of a list of strings, dictionaries or objects. Another list beside it
    may be a column of the same table, and then their order stays.
    """
    opening = _PYTHON_OPENING.search(text)
    if opening is None:
        return None
    extents: list[Extent] = []
    strings: list[Span] = []
    start = opening.start() + 1
    depth = 0
    for token in _PYTHON_TOKEN.finditer(text, opening.start()):
        if len(token[0]) > 1:
            strings.append(token.span())
            continue
        depth += (token[0] in "[({") - (token[0] in "])}")
        ends_item = depth == 0 or (depth == 1 and token[0] == ",")
        if token[0] in "'\"" or (ends_item and not strings):
            return None
        if ends_item:
            body = max(strings, key=lambda span: span[1] - span[0])
            extents.append(Extent(_next(text, start), *body, token.start()))
            check_count(len(extents))
            strings = []
            start = token.end()
        if depth == 0:
            outer = records.fenced(text, opening.start(), token.end())
            around = text[: opening.start()], text[token.end() :]
            pinned = any(map(_ANOTHER_LIST.search, around))
            return Found(records.with_labels(text, extents), outer, Coding.PYTHON, pinned)
    return None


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
        extents.append(Extent.bare(start, end))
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

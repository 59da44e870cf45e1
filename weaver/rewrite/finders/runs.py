"""From the offsets that a finder gives to a turn with a run of documents."""

import json
import re
from bisect import bisect_left, bisect_right
from functools import partial
from itertools import accumulate, pairwise

from weaver.formats.transcript import (
    Coding,
    Document,
    Mark,
    Markup,
    Opaque,
    Part,
    Run,
    Turn,
    words_of,
)
from weaver.rewrite.finders import fields
from weaver.rewrite.finders.finder import STRING, Extent, Found, Span, UnclearError, View, counts_up


class _Parts:
    """A turn's parts, by their offsets in its text. That holds nothing for what is not text."""

    def __init__(self, parts: tuple[Part, ...], text: str) -> None:
        self._text = text
        self._others: list[Part] = []
        self._offsets: list[int] = []
        offset = 0
        for part in parts:
            if isinstance(part, str):
                offset += len(part)
            else:
                self._others.append(part)
                self._offsets.append(offset)

    def are_within(self, start: int, end: int) -> bool:
        """Tell whether the text between two offsets is of one part."""
        return bisect_right(self._offsets, start) >= bisect_left(self._offsets, end)

    def between(self, start: int, end: int) -> tuple[Part, ...]:
        parts: list[Part] = []
        for n in range(bisect_left(self._offsets, start), bisect_right(self._offsets, end)):
            parts += self._text[start : self._offsets[n]], self._others[n]
            start = self._offsets[n]
        parts.append(self._text[start:end])
        return tuple(part for part in parts if part != "")


def part_spans(turn: Turn) -> list[Span]:
    """Return where each text part stands, in all of them joined."""
    return list(pairwise(accumulate(map(len, words_of(turn.before)), initial=0)))


def with_run(turn: Turn, view: View, found: Found) -> Turn:
    """The view is of all the turn's text parts, joined."""
    if turn.role == "user" and found.echoes:  # the list may be the user's, such as a quiz's
        found = found._replace(echoes=(), outer=found.unechoed)
    text = view.raw
    parts = _Parts(turn.before, text)
    documents, is_sorted = _documents(view.text, found)
    if view.is_escaped:
        found = _in_raw(view, found)
        documents = tuple(map(partial(_escaped, text), documents, found.extents))
    extents = found.extents
    start, end = found.outer or (extents[0].start, extents[-1].end)
    first, last = (extents[0].start, extents[-1].end) if extents else (start, start)
    if not (parts.are_within(start, first + 1) and parts.are_within(last - 1, end)):
        start, end = first, last  # what is around the documents has parts of its own
    if start == end:
        return turn
    gaps = tuple(_gap(parts.between(one.end, other.start)) for one, other in pairwise(extents))
    is_whole = all(parts.are_within(extent.start, extent.end) for extent in extents)
    if not is_whole or any(stop > end for _, stop in found.echoes):
        raise UnclearError("ambiguous")
    run = Run(
        documents,
        gaps,
        opening=text[start:first],
        closing=text[last:end],
        coding=found.coding,
        pinned=found.pinned or is_sorted,
        after_template=found.after_template,
        escaped=view.is_escaped,
        copies=found.copies,
        echoes=tuple((start - last, end - last) for start, end in found.echoes),
        guessed=found.guessed,
    )
    return turn._replace(
        before=parts.between(0, start), run=run, after=parts.between(end, len(text))
    )


def _in_raw(view: View, found: Found) -> Found:
    def span(own: Span) -> Span:
        return view.offset(own[0]), view.offset(own[1])

    extents = tuple(
        Extent(*span(each[:2]), *span(each[2:4]), tuple(map(span, each.labels)))
        for each in found.extents
    )
    outer = found.outer and span(found.outer)
    return found._replace(extents=extents, outer=outer, echoes=tuple(map(span, found.echoes)))


def _escaped(raw: str, document: Document, extent: Extent) -> Document:
    """Its `bare` markup stays without escapes. Its score stays in its place."""
    if not re.fullmatch(STRING, f'"{raw[extent.start : extent.end]}"'):
        raise UnclearError("ambiguous")
    written = raw[extent.text : extent.text_end]
    return document._replace(written=written, markup=_markup(raw, extent), score="")


def _gap(parts: tuple[Part, ...]) -> Markup:
    """An image between two documents belongs to one of them, and would not move with it."""
    gap = tuple(part for part in parts if not isinstance(part, Opaque))
    if len(gap) < len(parts):
        raise UnclearError("ambiguous")
    return gap


def _documents(text: str, found: Found) -> tuple[tuple[Document, ...], bool]:
    """Also tell whether something other than relevance has sorted them."""
    markups = [_markup(text, extent) for extent in found.extents]
    values = [
        _values(extent, markup) for extent, markup in zip(found.extents, markups, strict=True)
    ]
    cited = _cited_fields(values) if found.coding is Coding.JSON and values else set()
    size = len(found.extents) // found.copies
    documents: list[Document] = []
    for extent, markup, own in zip(found.extents, markups, values, strict=True):
        written = text[extent.text : extent.text_end]
        words = _decoded(written, found.coding)
        if found.coding is Coding.JSON:
            bare = _bare_item(text, extent, cited)
        elif found.coding is Coding.BLOCKS:  # a search result has no field that changes
            bare = markup
        else:
            bare = fields.unscored(markup)
        if len(documents) >= size:  # a copy is the same document, whatever fields it has
            bare = documents[-size].bare
        label = text[slice(*extent.labels[0])] if extent.labels else ""
        follows = extent.follows or (bool(documents) and fields.overlap(documents[-1].text, words))
        score = fields.scores(markup) if found.may_part_scores else ""
        title = fields.title_of(own)
        documents.append(Document(words, written, markup, bare, label, title, follows, score))
    if found.coding is Coding.JSON:
        values = [{name: _unescaped(value) for name, value in own.items()} for own in values]
    return tuple(documents), _is_sorted([each.text for each in documents], values, found)


def _is_sorted(texts: list[str], values: list[fields.Fields], found: Found) -> bool:
    """Any two documents are sorted one way or the other, so there proof of a ranking prevails."""
    size = len(texts) // found.copies
    if size < (3 if found.ranked else 2):
        return False
    starts = range(0, len(texts), size)
    return any(fields.is_sorted(texts[n : n + size], values[n : n + size]) for n in starts)


def _markup(text: str, extent: Extent) -> Markup:
    places = [(extent.text, extent.text_end, Mark.TEXT)]
    places += ((start, end, Mark.LABEL) for start, end in extent.labels)
    markup: list[str | Mark] = []
    done = extent.start
    for start, end, mark in sorted(places, key=lambda place: place[:2]):
        markup += text[done:start], mark
        done = end
    markup.append(text[done : extent.end])
    return tuple(part for part in markup if part != "")


def _values(extent: Extent, markup: Markup) -> fields.Fields:
    """Return a document's fields, less its label."""
    if extent.fields is None:
        return fields.in_markup("".join(words_of(markup)))
    return {name: value for name, value in extent.fields.items() if name != extent.label_field}


def _cited_fields(values: list[fields.Fields]) -> set[str]:
    """Return the names by which a model may cite a document: ids, titles, and what counts up."""
    common = set(values[0]).intersection(*values)
    columns = {name: [each[name].strip('"') for each in values] for name in common}
    counting = {name for name, column in columns.items() if counts_up(column)}
    naming = set(filter(fields.is_naming, set[str]().union(*values)))
    return naming | {
        name for name in counting if len(set(columns[name])) > 1 and "rank" not in name
    }


def _bare_item(text: str, extent: Extent, cited: set[str]) -> Markup:
    """The label stands before the text, and the other fields that name the document after it."""
    members = (extent.fields or {}).items()
    rest = "".join(f',"{n}":{v}' for n, v in members if n in cited and n != extent.label_field)
    if not extent.labels:
        return '{"content":', Mark.TEXT, rest + "}"
    quote = '"' if text[extent.labels[0][1]] == '"' else ""
    opening = f'{{"{extent.label_field}":{quote}'
    return opening, Mark.LABEL, f'{quote},"content":', Mark.TEXT, rest + "}"


def _unescaped(value: str) -> str:
    return str(json.loads(value)) if "\\" in value else value


def _decoded(written: str, coding: Coding) -> str:
    if coding is Coding.PLAIN:
        return written
    if coding is Coding.PYTHON:
        return written[1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape")
    value = json.loads(written)
    return value if isinstance(value, str) else "\n".join(block["text"] for block in value)

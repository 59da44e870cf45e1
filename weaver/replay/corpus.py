"""From a chunk as a trace writes it to its key and its length."""

import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

from weaver.errors import WeaverError
from weaver.replay.readers import Notes, fields, hints, written_rows
from weaver.replay.readers.fields import Fields, first
from weaver.replay.readers.forms import Form
from weaver.replay.readers.requests import Hit

Known = tuple[Any, str, int]
"""A chunk as the file wrote it, its name, and its tokens."""


class Corpus:
    """Lengths come from the trace itself, the corpus file or the text, or else are assumed."""

    def __init__(
        self,
        path: Path | None,
        count: Callable[[str], int],
        assumed: int,
        notes: Notes,
        form: Form,
        text_room: float = 0,
    ) -> None:
        self._count = count
        self._assumed = assumed
        self._notes = notes
        self._form = form
        self._closed = path is not None
        self._lengths: dict[str, int] = {}
        self._texts: dict[str, int] = {}  # the hash of the text that each id came with
        self._counted: dict[int, int] = {}  # lengths by the text's hash, so that no text is kept
        self._whole: dict[str, str] = {}  # by name, for excerpts
        self.text_room = text_room
        """The characters of text that may still be kept."""
        self.guessed = self.estimated = False
        self.text_options: list[str] = []
        """What would give the text of the first chunk whose length was guessed."""
        for place, written in written_rows(path, notes, form.of_chunks()) if path else ():
            row = fields.named(written)
            described = form.chunk(written, row)  # the corpus may well have other names
            if (given := self._id(described)) is None and (given := self._id(row)) is None:
                told = f'a row of the corpus needs an "id"; {hints.for_chunk(written)}'
                raise WeaverError(f"{place}: {told}")
            name = _name(fields.label(given, place, "--chunk-id-field"))
            row = row if described.get("text") is None else described
            self._keep(name, fields.text(row))
            if (tokens := self._length(row, place)) is None:
                told = 'a chunk needs "text", or "tokens" as a whole number'
                raise WeaverError(f"{place}: {told}; {hints.for_chunk(written)}")
            if self._lengths.setdefault(name, tokens) != tokens:
                raise WeaverError(f"{place}: chunk {name!r:.80} already has another length")

    def read(self, chunk: Any, place: str) -> Known:
        if type(chunk) is str and (tokens := self._lengths.get(chunk)) is not None:
            return chunk, chunk, tokens
        if isinstance(chunk, Hit):
            return self._object(chunk.fields, chunk.fields, chunk.place)
        if isinstance(chunk, list | tuple) and self._form.names_a_chunk:
            row = self._form.chunk(list(chunk), {})
            if any(value is not None for value in row.values()):
                return self._object(row, chunk, place)
        if fields.is_pair(chunk):
            if type(chunk[1]) is int:
                self._notes.once(
                    "pairs",
                    f"{place}: a pair was read as a chunk and its score; if both parts name the"
                    f" chunk, give {hints.option('chunk-id', 'to_string(@)')}",
                )
            chunk = chunk[0]
        if isinstance(chunk, dict):
            return self._object(self._form.chunk(chunk, fields.named(chunk)), chunk, place)
        if isinstance(chunk, list | tuple):
            raise WeaverError(f"{place}: a chunk is a list; {hints.for_chunk(chunk)}")
        name = _name(given := fields.label(chunk, place, "--chunks-field"))
        if name not in self._lengths and fields.is_text(name):
            if name != given:  # an excerpt's offsets are in the text as it was written
                self._keep(name, given)
            return given, name, self._measure(name)
        return given, name, self._look_up(given, name, place)

    def text(self, name: str) -> str | None:
        """Return the text of a chunk that was read, if texts are kept."""
        return self._whole.get(name, name if fields.is_text(name) else None)

    def _keep(self, name: str, text: object) -> None:
        if self.text_room > 0 and isinstance(text, str):
            self.text_room -= len(text) * (name not in self._whole)
            self._whole[name] = text

    def _object(self, row: Fields, written: Any, place: str) -> Known:
        given, text = self._id(row), fields.text(row)
        if given in (None, "") and not isinstance(text, str):
            told = f'a chunk needs an "id" or a "text"; {hints.for_chunk(written)}'
            raise WeaverError(f"{place}: {told}")
        given = text if given in (None, "") else fields.label(given, place, "--chunk-id-field")
        self._keep(name := _name(given), text)
        if given is not text and isinstance(text, str):
            if self._texts.get(name, hash(text)) != hash(text):
                self._notes.add(
                    "texts",
                    f"{place}: an id came back with another text. Chunks are known by id, so if"
                    " the ids name whole documents, the saving is overstated;"
                    " --chunk-id-field names another id",
                )
            self._texts[name] = hash(text)
        tokens = first(row, fields.TOKENS)
        if tokens is None and self._closed and name in self._lengths:
            return given, name, self._lengths[name]
        if (tokens := self._length(row, place)) is None:
            if fields.is_text(name) and name not in self._lengths:
                return given, name, self._measure(name)
            if not (self.guessed or self._closed):
                self.text_options = hints.for_text(written)
            return given, name, self._look_up(given, name, place)
        if given is not text and not self._closed:
            self._lengths[name] = tokens  # a later request may give the id alone
        return given, name, tokens

    def _id(self, row: Fields) -> Any:
        """A chunk's number may count within its document, so the two go together."""
        given, document = fields.scalar(row, fields.ID), first(row, ("docid", "documentid"))
        if document is None or (self._closed and str(given) in self._lengths and given != document):
            return given
        own = first(row, ("chunkid",)) is not None or given in (document, row.get("segmentid"))
        part = first(row, ("chunkid", "segmentid", *fields.PART)) if own else ""
        return f"{document}#{part}" if str(part).isdigit() else given

    def _length(self, row: Fields, place: str) -> int | None:
        if (tokens := first(row, fields.TOKENS)) is not None and not isinstance(tokens, list):
            return fields.count(tokens, '"tokens"', place)
        text = fields.text(row)
        return self._measure(text) if isinstance(text, str) else None

    def _measure(self, text: str) -> int:
        if (tokens := self._counted.get(hash(text))) is None:
            tokens = self._counted[hash(text)] = self._count(text)
            self.estimated = True
        return tokens

    def _look_up(self, given: object, name: str, place: str) -> int:
        for spelling in (name, name.removesuffix(".0")):  # a data frame's way to write 7
            if spelling in self._lengths:
                return self._lengths[spelling]
        if self._closed:
            raise WeaverError(f"{place}: chunk {given!r:.80} is not in the corpus")
        self.guessed = True
        return self._assumed


def _name(id_: str | int) -> str:
    return unicodedata.normalize("NFC", str(id_))  # macOS decomposes the letters of file names

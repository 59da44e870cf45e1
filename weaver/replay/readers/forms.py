"""Where a trace keeps what, as the options say or as a standard form has it."""

import re
from collections.abc import Mapping
from itertools import product
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError, JMESPathTypeError

from weaver.errors import WeaverError, first_line
from weaver.replay.readers import fields
from weaver.replay.readers.fields import Fields, decoded, plain

_OPERATOR = re.compile(r"[\[\]|*&`{}]|^@$|\w\(")
IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_LONGEST = 1000

ROLES = ("chunks", "id", "chunk_id", "chunk_text", "rank", "time", "session", "scope", "query")
"""Each has an option, such as --chunk-id-field."""

STANDARD: tuple[Mapping[str, str], ...] = (
    {"id": "message_id", "chunk_id": "segment_id"},  # Dify's dataset_retriever_resources
    {"id": "message_id", "rank": "position"},
    {"id": "message_id", "rank": "rank"},
    *(  # Phoenix's retrieved documents
        {"id": span, "rank": "document_position", **text}
        for span, text in product(
            ("context.span_id", "span_id"),
            (*({"chunk_text": name} for name in ("document", "reference", "document.content")), {}),
        )
    ),
)
"""Tables with a row for each hit. The first whose columns are all there is used."""

_REPLACED = {
    "id": fields.REQUEST_ID,
    "rank": fields.RANK,
    "time": fields.TIME,
    "session": fields.SESSION,
    "scope": fields.SCOPE,
    "query": fields.QUESTION,
}
_NAMES_A_CHUNK = {"id", *fields.CHUNK_ID, *fields.DOCUMENT_ID, *fields.PART}


class FieldPath:
    """A place inside a row: a column's name, or a JMESPath expression."""

    def __init__(self, option: str, text: str) -> None:
        self.option = option
        self.text = text
        self.found = False
        if not 0 < len(text) <= _LONGEST:
            raise WeaverError(f"{option} should have from 1 to {_LONGEST:,} characters")
        self.name = None if _OPERATOR.search(text) else plain(text)
        """The column that it may stand for, such as "Chunk ID" or "context.span_id"."""
        self.words = {plain(text), *map(plain, IDENTIFIER.findall(text))}
        try:
            self._search = jmespath.compile(text).search
        except (JMESPathError, RecursionError) as error:
            if self.name is None:
                raise self._wrong(error) from None
            self._search = lambda value, options=None: None

    def __str__(self) -> str:
        return f"{self.option} {self.text}"

    def find(self, row: Any) -> Any:
        value = row.get(self.text) if isinstance(row, dict) else None
        if value is None:
            value = self._inside(row)
        if value is None and self.name and isinstance(row, dict):
            value = next((v for name, v in row.items() if plain(str(name)) == self.name), None)
        self.found = self.found or value is not None
        return value

    def _inside(self, row: Any) -> Any:
        if isinstance(row, dict):  # a table keeps an object as text
            row = {name: decoded(v) if str(name) in self.text else v for name, v in row.items()}
        try:
            return self._search(row)
        except (JMESPathError, TypeError, ValueError, RecursionError) as error:
            if isinstance(error, JMESPathTypeError) and error.current_value is None:
                return None  # a function of a field that this row lacks
            raise self._wrong(error) from None

    def _wrong(self, error: Exception) -> WeaverError:
        # A type error quotes the value, which can be a prompt's text.
        cause = first_line(error).partition(" for value")[0].rstrip(":")
        return WeaverError(f"{self}: not a JMESPath expression that fits the rows ({cause})")


class Form(dict[str, FieldPath]):
    """A path for each role that is described. The others go by the usual names."""

    def __init__(self, paths: Mapping[str, str | None] | None = None) -> None:
        for role, text in (paths or {}).items():
            if text is not None:
                self[role] = FieldPath(f"--{role.replace('_', '-')}-field", text)
        if "chunks" in self and "rank" in self:
            raise WeaverError(
                "--rank-field is for a row for each hit; to sort a list, give --chunks-field"
                " an expression such as 'sort_by(hits, &rank)'"
            )

    @property
    def names_a_chunk(self) -> bool:
        return "chunk_id" in self or "chunk_text" in self

    def of_chunks(self) -> "Form":
        """Return the part that also holds for a corpus."""
        form = Form()
        form.update({role: path for role, path in self.items() if role.startswith("chunk_")})
        return form

    def completed(self, row: Fields) -> "Form":
        """Add what the standard form of `row` says, if it has one."""
        fitting = (paths for paths in STANDARD if all(plain(n) in row for n in paths.values()))
        # A request id of the usual kind holds, but one trace can have several retriever spans.
        named = any(name in row for name in fields.REQUEST_ID) and "documentposition" not in row
        form = Form(None if named else next(fitting, None))
        form.update(self)
        return form

    def request(self, written: Fields) -> Fields:
        """Return a row by plain names, with what is described under its usual name."""
        row = fields.named(written)
        for role, names in _REPLACED.items():
            if role in self:
                for name in names:
                    row.pop(name, None)
                row[names[0]] = self[role].find(written)
        if "id" in self and self["id"].name == "id":  # so it is not a hit's own
            row.pop("id", None)
        return row

    def chunk(self, written: Any, usual: Fields) -> Fields:
        """Return a chunk's fields: those that are described, and else the `usual` ones."""
        if path := self.get("chunk_text"):
            usual = {n: v for n, v in usual.items() if n != path.name and n not in fields.TEXT}
            usual["text"] = path.find(written)
        if path := self.get("chunk_id"):
            usual = {name: value for name, value in usual.items() if name not in _NAMES_A_CHUNK}
            usual["id"] = path.find(written)
        return usual

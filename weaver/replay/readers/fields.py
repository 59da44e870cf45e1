"""The names that people give their fields, and the ways in which they write the values."""

import ast
import csv
import functools
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from weaver.errors import WeaverError

Fields = dict[str, Any]
Row = tuple[str, Fields]
"""A place in a file, for messages, and the fields there."""
Written = tuple[str, Fields, Fields]
"""A place, its fields as they are written, and the same by their `plain` names."""

# In each list, the first name that a row has is used.
REQUEST_ID = (
    *("requestid", "reqid", "queryid", "questionid", "qid"),
    *("searchid", "traceid", "request"),
)
QUESTION = ("query", "question", "userinput", "querytext")
REQUEST = (*REQUEST_ID, *QUESTION)
TRUTHS = (
    *("groundtruths", "groundtruth", "groundtruthanswer", "goldenanswers", "goldanswers"),
    *("goldanswer", "correctanswers", "correctanswer", "referenceanswer", "expectedanswer"),
    *("expectedoutput", "reference"),
)
ANSWERS = (*TRUTHS, "answers", "answer")
"""Beside any of the others, an `answer` is what a model said."""
CHUNKS = (
    *("chunks", "chunkids", "documents", "documentids", "docs", "docids", "passages", "passageids"),
    *("retrieved", "retrievedids", "retrievedchunks", "retrieveddocs", "retrieveddocuments"),
    *("retrievedcontexts", "contexts", "ctxs", "hits", "results", "sources", "texts", "ids"),
    "sourcedocuments",
)
CHUNK_ID = ("chunkid", "passageid", "nodeid")
DOCUMENT_ID = ("segmentid", "docid", "documentid", "chunk", "passage", "doc", "document")
ID = (*CHUNK_ID, "id", *DOCUMENT_ID)
PART = ("chunkindex", "chunkno", "chunknumber")
TEXT = ("text", "content", "pagecontent", "chunktext")
_HOLDERS = ("payload", "source", "metadata", "entity", "properties")
"""Where the vector stores keep a hit's text."""
TOKENS = ("tokens", "tokenlength", "tokencount", "numtokens", "ntokens", "chunktokens")
RANK = ("rank", "position")
SCOPE = ("scope", "tenant", "tenantid")
SESSION = ("session", "sessionid", "conversationid", "conversation", "chatid", "threadid")
TIME = ("time", "timestamp", "createdat", "datetime", "ts")

_TEXT_WORDS = 12
_TEXT_CHARACTERS = 40
"""A bare string is a text, not an id, from this many words, or letters of a script like Chinese."""
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d")
_NOT_PLAIN = re.compile(r"[\W_]+")
_EXPONENT = re.compile(r"\d(\.\d{1,20})?[eE]\+?0?\d", re.ASCII)
_COUNT = re.compile(r"(\d{1,15}|[1-9]\d{0,2}(?:[,. '\xa0\u202f]\d{3}){1,4})(?:[.,]00?)?", re.ASCII)

MAX_COMMAS = 100_000
"""In a list that is not JSON. Python's own parser is slow."""

_QUOTED = r"""'(?:[^'\\]|\\(?s:.)?)*+(?:'|\Z)|"(?:[^"\\]|\\(?s:.)?)*+(?:"|\Z)"""
_ELEMENT_END = re.compile(rf"""({_QUOTED}|}})(\s+(?=['"{{]))?""")


@functools.lru_cache(4096)
def _plain(name: str) -> str:
    return _NOT_PLAIN.sub("", name).lower()


def plain(name: str) -> str:
    """Make "Chunk ID", "chunk_id" and "chunkId" one name. No name that is looked for is long."""
    return _plain(name[:100])


def named(fields: Mapping[Any, Any]) -> Fields:
    return {_plain(str(name)[:100]): value for name, value in fields.items()}


def first(fields: Fields, names: tuple[str, ...]) -> Any:
    for name in names:
        if (value := fields.get(name)) is not None:
            return value
    return None


def scalar(fields: Fields, names: tuple[str, ...]) -> Any:
    """Like `first`, but an object, such as a hit's "doc", is not what is looked for."""
    for name in names:
        if (value := fields.get(name)) is not None and not isinstance(value, dict):
            return value
    return None


def text(chunk: Fields) -> Any:
    if (own := first(chunk, TEXT)) is not None or chunk.keys().isdisjoint(_HOLDERS):
        return own
    held = (first(named(v), TEXT) for name in _HOLDERS if isinstance(v := chunk.get(name), dict))
    return next(filter(None, held), None)


def chunks(fields: Fields) -> Any:
    """Return the row's list of chunks, else whatever has that name, else None."""
    if isinstance(found := fields.get("chunks"), list):
        return found
    if isinstance(parts := fields.get("hashids"), dict):  # RAGPulse
        return named(parts).get("passagesids")
    lists = (value for name in CHUNKS if isinstance(value := fields.get(name), list))
    return next(lists, first(fields, CHUNKS))


def label(value: Any, place: str, option: str) -> str | int:
    """Check an id or a scope."""
    if isinstance(value, float) and value.is_integer():  # a data frame's way to write 7
        return int(value)
    if isinstance(value, bool) or not isinstance(value, str | int):
        found = "nothing" if value is None else f"a {type(value).__name__}"
        raise WeaverError(
            f"{place}: an id or a scope should be a string or a whole number, and here is {found};"
            f" {option} says where it is"
        )
    return value


def count(value: Any, what: str, place: str, remedy: str = "") -> int:
    if type(value) is int and 0 <= value < 10**15:
        return value
    text = str(value).strip()
    if _EXPONENT.fullmatch(text) and (number := Decimal(text)) % 1 == 0:
        return int(number)
    match = _COUNT.fullmatch(text)
    if not match or (text.endswith((".000", ",000")) and len(match[1]) > 6):  # 120, or 120,000?
        told = f"{what} should be a whole number of 0 or more, in plain digits, not {text!r:.30}"
        raise WeaverError(f"{place}: {told}{remedy}")
    return int(re.sub(r"\D", "", match[1]))


def is_pair(chunk: object) -> bool:
    """Tell whether this is a chunk and its score."""
    if not (isinstance(chunk, list | tuple) and len(chunk) == 2):
        return False
    return chunk[1] is None or isinstance(chunk[1], int | float)


def is_text(string: str) -> bool:
    if len(string) < _TEXT_CHARACTERS:
        return False
    wide = (len(string.encode("utf-8", "surrogatepass")) - len(string)) // 2
    return wide >= _TEXT_CHARACTERS or len(string.split(None, _TEXT_WORDS)) >= _TEXT_WORDS


def is_time_of_day(value: object) -> bool:
    return isinstance(value, str) and bool(_TIME_OF_DAY.match(value))


def list_separator(cells: list[str]) -> str | None:
    """Choose one for the file, or an id with a space in it would be split where it stands alone."""
    counts = {mark: sum(mark in cell for cell in cells) for mark in "|;,\t\n"}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def as_list(cell: str, separator: str | None, place: str) -> list[Any]:
    """Read a list that is written as JSON, as Python or PostgreSQL prints one, or bare."""
    brackets = cell[:1] + cell[-1:]
    inside = cell[1:-1].strip()
    if brackets not in ("[]", "()", "{}"):
        if cell.startswith(('["', "['", "[{")):
            raise WeaverError(f"{place}: the list of chunks is not closed")
        return [part.strip() for part in cell.split(separator) if part.strip()]
    if brackets == "{}" and not re.match(rf"(?:{_QUOTED}|\d+)\s*:", inside):
        return [part for part in next(csv.reader([inside], skipinitialspace=True), []) if part]
    source = cell if brackets == "{}" else f"[{inside}]"  # a mapping's keys are the chunks
    try:
        value = json.loads(source)
    except (ValueError, RecursionError):
        if brackets != "{}" and not re.search(r"""['"(\[]""", inside):
            return [part.strip() for part in inside.split("," if "," in inside else separator)]
        try:
            value = _python(source)
        except ValueError as cause:
            raise WeaverError(f"{place}: {cause}") from None
    for name, inner in value.items() if isinstance(value, dict) else ():
        if isinstance(inner, list):
            told = f"the cell is an object with a list; give --chunks-field COLUMN.{name!s:.60}"
            raise WeaverError(f"{place}: {told}")
    return list(value)


def decoded(cell: Any) -> Any:
    """Return the list or the object that a cell spells out, or else the cell."""
    if isinstance(cell, str) and cell[:1] + cell[-1:] in ("[]", "{}"):
        for read in json.loads, _python:
            with suppress(ValueError, RecursionError):
                return read(cell)
    return cell


def _python(source: str) -> Any:
    if source.count(",") + source.count("'") // 2 > MAX_COMMAS:
        raise ValueError("a list this long should be written as JSON")
    source = _ELEMENT_END.sub(lambda end: end[1] + "," * bool(end[2]), source)  # numpy has none
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(source)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        raise ValueError("the list of chunks is neither JSON nor Python") from None

"""The names that people give their fields, and the ways in which they write the values."""

import functools
import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from weaver.errors import WeaverError

Fields = dict[str, Any]
Row = tuple[str, Fields]
"""A place in a file, for messages, and the fields there by their `plain` names."""

# In each list, the first name that a row has is used.
REQUEST_ID = (
    *("requestid", "reqid", "queryid", "questionid", "qid"),
    *("searchid", "traceid", "request"),
)
QUESTION = ("query", "question", "userinput", "querytext")
CHUNKS = (
    *("chunks", "chunkids", "documents", "documentids", "docs", "docids", "passages", "passageids"),
    *("retrieved", "retrievedids", "retrievedchunks", "retrieveddocs", "retrieveddocuments"),
    *("retrievedcontexts", "contexts", "ctxs", "hits", "results", "sources", "texts", "ids"),
    "sourcedocuments",
)
CHUNK_ID = ("chunkid", "passageid", "nodeid")
DOCUMENT_ID = ("docid", "documentid", "chunk", "passage", "doc", "document")
PART = ("chunkindex", "chunkno", "chunknumber")
TEXT = ("text", "content", "pagecontent", "chunktext")
TOKENS = ("tokens", "tokenlength", "tokencount", "numtokens", "ntokens", "chunktokens")
RANK = ("rank", "position")
SCOPE = ("scope", "tenant", "tenantid")
SESSION = ("session", "sessionid", "conversationid", "conversation", "chatid", "threadid")
TIME = ("time", "timestamp", "createdat", "datetime", "ts")

_NOT_PLAIN = re.compile(r"[\W_]+")
_COUNT = re.compile(r"(\d{1,15}|[1-9]\d{0,2}(?:[,. '\xa0\u202f]\d{3}){1,4})(?:[.,]00?)?", re.ASCII)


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


def chunks(fields: Fields) -> Any:
    """Return the row's list of chunks, else whatever has that name, else None."""
    if isinstance(found := fields.get("chunks"), list):
        return found
    if isinstance(parts := fields.get("hashids"), dict):  # RAGPulse
        return named(parts).get("passagesids")
    lists = (value for name in CHUNKS if isinstance(value := fields.get(name), list))
    return next(lists, first(fields, CHUNKS))


def label(value: Any, place: str) -> str | int:
    """Check an id or a scope."""
    if isinstance(value, float) and value.is_integer():  # a data frame's way to write 7
        return int(value)
    if isinstance(value, bool) or not isinstance(value, str | int):
        found = "nothing" if value is None else f"a {type(value).__name__}"
        raise WeaverError(
            f"{place}: an id or a scope should be a string or a whole number, and here is {found}"
        )
    return value


def count(value: Any, what: str, place: str) -> int:
    if type(value) is int and 0 <= value < 10**15:
        return value
    text = str(value).strip()
    match = _COUNT.fullmatch(text)
    if not match or (text.endswith((".000", ",000")) and len(match[1]) > 6):  # 120, or 120,000?
        raise WeaverError(f"{place}: {what} should be a whole number of 0 or more, in plain digits")
    return int(re.sub(r"\D", "", match[1]))


def seconds(value: Any) -> float | None:
    """Read ISO 8601, or a number of seconds, or of smaller units since 1970."""
    try:
        number = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        try:
            moment = datetime.fromisoformat(value.strip().removesuffix(" UTC"))
        except (AttributeError, ValueError):
            return None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if not math.isfinite(number):
        return None
    while abs(number) > 1e11:
        number /= 1000
    return number

"""A request's body, as JSON that can be written again with the same meaning."""

import json
import math
from typing import Any, NamedTuple

from weaver.formats.transcript import Json
from weaver.formats.wire import compact
from weaver.support.nesting import MAX_DEPTH, too_deep

MAX_BYTES = 12 << 20
MAX_VALUES = 150_000
"""No other thread runs while JSON is read or written, so a body past either is not parsed. Values
are counted by their commas and opening brackets, those in strings too.
"""
_MAX_DIGITS = 100
_MAX_FLOATS = 20_000
_IN_PIECES = 1 << 20
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


class Parsed(NamedTuple):
    body: Json
    """It is empty if it could not be read."""
    reason: str = ""
    """Why it cannot be rewritten, if it cannot."""


def parse(raw: bytes) -> Parsed:
    if len(raw) > MAX_BYTES or (len(raw) > MAX_VALUES and sum(map(raw.count, b",[{")) > MAX_VALUES):
        return Parsed({}, "too_large")
    floats: list[float] = []

    def number(text: str) -> float:
        if len(floats) == _MAX_FLOATS:  # each takes long to write
            raise OverflowError
        floats.append(float(text))
        return floats[-1]

    hooks: dict[str, Any] = {"parse_float": number, "parse_constant": number, "parse_int": _integer}
    try:
        body = json.loads(raw.decode(), object_pairs_hook=_unique, **hooks)
    except OverflowError:
        return Parsed({}, "too_large")
    except RecursionError:
        return Parsed({}, "too_deep")
    except ValueError:
        return Parsed({}, "not_json")
    if too_deep(body, MAX_DEPTH + 1):
        return Parsed({}, "too_deep")
    if not isinstance(body, dict):
        return Parsed({}, "shape")
    is_json = all(map(math.isfinite, floats))
    return Parsed(body, "" if is_json else "not_json")


def dumps(body: Json, size: int) -> bytes:
    """A body of great `size` is written piece by piece, so that other threads can run."""
    if size < _IN_PIECES:
        return compact(body)
    return b"".join(piece.encode(errors="backslashreplace") for piece in _ENCODER.iterencode(body))


def with_fields(raw: bytes, fields: Json) -> bytes:
    """Add fields at the end of an object, and keep its other bytes. It need not be parsed."""
    start = raw.rstrip()
    if not (fields and start.endswith(b"}") and raw.lstrip().startswith(b"{")):
        return raw
    end = raw[len(start) :]
    start = start[:-1]
    comma = b"" if start.rstrip().endswith(b"{") else b","
    return start + comma + compact(fields)[1:] + end


def _unique(pairs: list[tuple[str, Any]]) -> Json:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a key stands twice")
    return fields


def _integer(text: str) -> int:
    if len(text) > _MAX_DIGITS:
        raise ValueError("its conversion takes quadratic time")
    return int(text)

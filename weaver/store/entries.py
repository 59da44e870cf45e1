"""The stored form of a change: one line of JSON, with hashes and lengths and no text."""

import json
import time
from typing import Any, NamedTuple

from weaver.core.changes import Cancelled, Change, Recorded, Restarted
from weaver.core.request import Erasure, Request

FORMAT_VERSION = 1
MAX_BYTES = 1 << 20
CHECK = b"check".hex()

_encode = json.JSONEncoder(separators=(",", ":")).encode


class Note(NamedTuple):
    """Numbers and hashes that JSON can hold, which the planner never sees."""

    values: list[Any]


Entry = Change | Note


class NewerFormatError(ValueError):
    """The entry is not damaged, but from a later release."""


def encode(change: Entry) -> str:
    fields: list[Any]
    if isinstance(change, Recorded):
        serial, replica, request, order = change
        fields = [serial, replica, *request.context, request.head, request.tail, request.added]
        fields += map(
            list, (request.keys, request.lengths, request.ids, order, request.breakpoints)
        )
        fields.append(list(request.history))
    else:
        fields = list(change)
    return _encode([FORMAT_VERSION, int(time.time()), _KINDS[type(change)], *fields])


def is_forget(entry: str) -> bool:
    return ',"forget",' in entry[:32]


def decode(entry: bytes | str, max_age: float) -> Entry | None:
    """Return None for a record that is too old to be cached. Raise ValueError for a bad entry."""
    if len(entry) > MAX_BYTES:
        raise ValueError("it is too long")
    try:
        version, *rest = json.loads(entry)
        if version == FORMAT_VERSION:
            return _entry(max_age, *rest)
        # Damage can leave a list of numbers, or join the version to the time.
        newer = version in range(2, 100) and any(type(field) is not int for field in rest)
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
        newer = False
    if newer:
        raise NewerFormatError(f"it has format version {version}; this release reads version 1")
    raise ValueError("it is not an entry of weaver's")


def _entry(max_age: float, written: int, kind: str, *fields: Any) -> Entry | None:
    if kind == "record":
        return _recorded(*fields) if time.time() - written <= max_age else None
    change: Entry = TYPES[kind](*fields)
    if not isinstance(change, Note):
        hash(change)
    elif not isinstance(change.values, list):
        raise TypeError
    return change


def _recorded(serial: int, replica: str | None, scope: Any, prefix: Any, *rest: Any) -> Recorded:
    head, tail, added, keys, lengths, ids, order, marks, history = rest
    history = [(key, length) for key, length in history]
    counts = head, tail, added, *lengths, *order, *marks, *(length for _, length in history)
    hash((serial, replica, scope, prefix, *ids, *history))
    if not (
        all(type(count) is int and 0 <= count < 1 << 63 for count in counts)
        and all(type(key) is int for key in keys)
        and len(keys) == len(lengths) == len(ids) >= added
        and sorted(order) == list(range(len(keys)))
    ):
        raise ValueError
    request = Request((scope, prefix), keys, lengths, ids, (), head, tail, history)
    request.added = added
    request.breakpoints = marks
    return Recorded(serial, replica, request, order)


TYPES: dict[str, Any] = {
    "record": Recorded,
    "cancel": Cancelled,
    "forget": Erasure,
    "restart": Restarted,
    "note": Note,
}
_KINDS = {kind: name for name, kind in TYPES.items()}

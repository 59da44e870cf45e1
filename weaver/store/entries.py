"""The stored form of a change: one line of JSON, with hashes and lengths and no text."""

import json
import time
from typing import Any

from weaver.core.changes import Cancelled, Change, Noted, Recorded, Restarted
from weaver.core.request import Erasure, Request

FORMAT_VERSION = 1
MAX_ENTRY_BYTES = 1 << 20

_encode = json.JSONEncoder(separators=(",", ":")).encode


def encode(change: Change) -> str:
    fields: list[Any]
    if isinstance(change, Recorded):
        serial, replica, request, order = change
        fields = [serial, replica, *request.context, request.head, request.tail, request.added]
        fields += map(list, (request.keys, request.lengths, request.ids, order, request.marks))
        fields.append(list(request.lead))
    else:
        fields = list(change)
    return _encode([FORMAT_VERSION, int(time.time()), _KINDS[type(change)], *fields])


def decode(entry: bytes | str, max_age: float) -> Change | None:
    """Return None for a record that is too old to be cached. Raise ValueError for a bad entry."""
    if len(entry) > MAX_ENTRY_BYTES:
        raise ValueError("it is too long")
    try:
        version, written, kind, *fields = json.loads(entry)
        if version != FORMAT_VERSION:
            raise NewerError(f"it has format version {version!r}; this release reads version 1")
        if kind == "record":
            return _recorded(*fields) if time.time() - written <= max_age else None
        change: Change = _TYPES[kind](*fields)
        hash(None if isinstance(change, Noted) else change)
    except NewerError:
        raise
    except (ValueError, TypeError, LookupError, RecursionError):
        raise ValueError("it is not an entry of weaver's") from None
    return change


class NewerError(ValueError):
    pass


def _recorded(serial: int, replica: str | None, scope: Any, prefix: Any, *rest: Any) -> Recorded:
    head, tail, added, keys, lengths, ids, order, marks, lead = rest
    lead = [(key, length) for key, length in lead]
    counts = head, tail, added, *lengths, *order, *marks, *(length for _, length in lead)
    hash((serial, replica, scope, prefix, *keys, *ids, *lead))
    if not (
        all(type(count) is int and count >= 0 for count in counts)
        and len(keys) == len(lengths) == len(ids) >= added
        and sorted(order) == list(range(len(keys)))
    ):
        raise ValueError
    request = Request((scope, prefix), keys, lengths, ids, (), head, tail, lead)
    request.added, request.marks = added, marks
    return Recorded(serial, replica, request, order)


_TYPES: dict[str, Any] = {
    "record": Recorded,
    "cancel": Cancelled,
    "forget": Erasure,
    "restart": Restarted,
    "note": Noted,
}
_KINDS = {kind: name for name, kind in _TYPES.items()}

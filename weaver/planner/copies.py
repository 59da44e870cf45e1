"""A shortened copy of each item that is cut, for `reorder` and the adapters."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from weaver.core.cuts import MARK_TOKENS, Spans
from weaver.excerpts import render
from weaver.inputs.fields import attribute, getter
from weaver.inputs.items import Reader
from weaver.support.faults import Faults

_DEPTH, _VISITS = 4, 256
"""How far in the text may lie, and how many containers are looked into."""
_LONGEST_ROW = 64
_PLAIN = frozenset([int, float, bool, bytes, type(None)])


class Copying:
    """Only an item's own text is cut, and not what its framework or `text=` puts around that."""

    def __init__(
        self, items: Sequence[Any], texts: Sequence[str | None], reader: Reader, faults: Faults
    ) -> None:
        self._items = items
        self._whole = texts
        self._reader = reader
        self._faults = faults
        self._bodies = [text and _body_of(i, text) for i, text in zip(items, texts, strict=True)]
        self.texts = [body.value if body else None for body in self._bodies]
        self.copies: dict[int, tuple[Any, str]] = {}
        """By rank: a copy and its text."""

    def accept(self, rank: int, spans: Spans) -> bool:
        item = self._items[rank]
        body = self._bodies[rank]
        whole = self._whole[rank]
        assert body
        assert whole
        excerpt = render(body.value, spans)
        try:
            twin = _replaced(item, body.path, excerpt)
            text, _, tokens = self._reader.parts(twin)
            if text is None or text == whole or excerpt.strip() not in text:
                raise TypeError
            if tokens is not None and getter(twin)("tokens") is not None:
                shorter = round(tokens * len(text) / len(whole)) + MARK_TOKENS
                twin = _replaced(twin, ("tokens",), min(shorter, tokens))
        except Exception:
            cause = f"a {type(item).__name__} cannot be copied with another text"
            self._faults.note("sent a chunk whole", cause)
            return False
        self.copies[rank] = twin, text
        return True


class _Body(NamedTuple):
    """The string in an item that its text is made from, perhaps with a title or metadata."""

    value: str
    path: tuple[Any, ...]


def _body_of(item: Any, text: str) -> _Body | None:
    """Return the nearest string that is the text, or else the longest that is most of it."""
    if isinstance(item, str):
        return _Body(item, ()) if item in text else None
    best = None
    queue: list[tuple[Any, tuple[Any, ...]]] = [(item, ())]
    for record, path in queue:
        for key, value in _members(record):
            if not isinstance(value, str):
                if type(value) not in _PLAIN and len(path) < _DEPTH and len(queue) < _VISITS:
                    queue.append((value, (*path, key)))
            elif value == text:
                return _Body(value, (*path, key))
            elif len(value) > (len(best.value) if best else len(text) / 2) and value in text:
                best = _Body(value, (*path, key))
    return best


def _replaced(record: Any, path: tuple[Any, ...], value: object) -> Any:
    """Return a copy with `value` at the end of `path`. Raise if there can be none."""
    if not path:
        if not (isinstance(record, str) and hasattr(record, "__dict__")):
            return value
        text = str.__new__(type(record), value)  # a subclass, which may carry metadata
        vars(text).update(vars(record))
        return text
    key = path[0]
    inner = _replaced(dict(_members(record))[key], path[1:], value)
    if isinstance(record, tuple):
        return tuple.__new__(type(record), (*record[:key], inner, *record[key + 1 :]))
    if (twin := copy.copy(record)) is record:
        raise TypeError
    if isinstance(record, dict):
        dict.__setitem__(twin, key, inner)
    elif isinstance(record, list):
        list.__setitem__(twin, key, inner)
    elif key in (own := attribute(record, "__dict__") or {}):
        if vars(twin) is own:  # its __setstate__ shares the original's
            object.__setattr__(twin, "__dict__", {**own})
        vars(twin)[key] = inner
    elif attribute(record, "__struct_fields__"):
        setattr(twin, key, inner)
    else:
        object.__setattr__(twin, key, inner)
    return twin


def _members(record: Any) -> Iterable[tuple[Any, Any]]:
    """Return what an object really stores, whatever its properties make of that."""
    if isinstance(record, dict):
        return dict.items(record)
    if isinstance(record, list | tuple):
        return enumerate(record) if len(record) <= _LONGEST_ROW else ()
    if isinstance(record, type):
        return ()
    kind = type(record)
    names = attribute(kind, "__dataclass_fields__") or attribute(kind, "__struct_fields__")
    if names:
        return ((name, attribute(record, name)) for name in names)
    own = attribute(record, "__dict__")
    return own.items() if isinstance(own, dict) else ()

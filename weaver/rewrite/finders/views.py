"""A turn's text as a finder reads it. A tool's result may be wrapped in a JSON string."""

import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

STRING = r'"(?:[^"\\]++|\\.)*+"'

_WRAPPED = re.compile(r'\s*+["\[{]')
_STRING = re.compile(rf"(?<!\\){STRING}")
_HOLDS_JSON = re.compile(r'"(?:\\n|\s)*+[\[{](?:\\n|[\s\[{])*+\\"')
_ESCAPE = re.compile(
    r'\\(?:["\\/bfnrt]|u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4})'
)
_MOST_ESCAPES = 100_000
_NEARLY_ALL = 0.8


class View(NamedTuple):
    text: str
    raw: str
    """The turn's own text."""
    escapes: Sequence[int] = ()
    """The offsets in `text` of the characters that `raw` has escaped."""
    shifts: Sequence[int] = (0,)
    """How much further on `raw` is, before the first of those and after each."""

    @classmethod
    def of(cls, text: str) -> "View":
        return cls(text, text)

    @property
    def is_escaped(self) -> bool:
        return self.text is not self.raw

    def offset(self, at: int) -> int:
        """Return the offset in `raw`."""
        return at + self.shifts[bisect_left(self.escapes, at)]


def inner(text: str) -> View | None:
    """Look into a result that is mostly JSON in strings, or nearly all one string."""
    if not (_WRAPPED.match(text) and text.count("\\") <= _MOST_ESCAPES):
        return None
    try:
        value = json.loads(text, parse_int=float)
    except (ValueError, RecursionError):
        return None
    strings = [each.span() for each in _STRING.finditer(text)]
    if not strings:
        return None
    nested = (end - start for start, end in strings if _HOLDS_JSON.match(text, start))
    if not isinstance(value, str) and sum(nested) > len(text) / 2:
        return _unescaped(text, 0, len(text))
    start, end = max(strings, key=lambda span: span[1] - span[0])
    is_alone = end - start > _NEARLY_ALL * len(text) and not _has_several(value)
    return _unescaped(text, start + 1, end - 1) if is_alone else None


def _has_several(value: object, depth: int = 4) -> bool:
    """Tell whether it is or holds a list of hits, of which one may just be long."""
    if isinstance(value, list) and len(value) > 1:
        return True
    if not (depth and isinstance(value, dict | list)):
        return False
    members = value.values() if isinstance(value, dict) else value
    return any(_has_several(each, depth - 1) for each in members)


def _unescaped(raw: str, start: int, end: int) -> View:
    parts: list[str] = []
    escapes: list[int] = []
    shifts = [start]
    for escape in _ESCAPE.finditer(raw, start, end):
        parts += raw[start : escape.start()], json.loads(f'"{escape[0]}"')
        escapes.append(escape.start() - shifts[-1])
        shifts.append(shifts[-1] + len(escape[0]) - 1)
        start = escape.end()
    return View("".join([*parts, raw[start:end]]), raw, escapes, shifts)

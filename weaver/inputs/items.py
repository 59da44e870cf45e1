"""From a caller's item to its identity and length."""

import functools
import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from weaver.core.request import ANYWHERE, BreakpointLimits, Request
from weaver.errors import LoggableError
from weaver.inputs.keys import Keys
from weaver.inputs.tokens import Guess

T = TypeVar("T")

TEXT_FIELDS = ("text", "content", "page_content")
_ONLY_STR = frozenset([str])


@dataclass(frozen=True, slots=True)
class Chunk:
    """A retrieved passage, for callers with no object of their own. Text or id is enough."""

    text: str | None = None
    id: str | int | None = None
    tokens: int | None = None


class Frame(NamedTuple):
    """What stands around a request's chunks."""

    scope: Hashable
    prefix: Hashable
    head: int
    tail: int
    history: Sequence[tuple[int, int]] = ()
    limits: BreakpointLimits = ANYWHERE
    measure: Callable[[str], int] | None = None
    """Gives the length of a chunk's text with what the prompt puts around it."""
    exact: Callable[[], bool] = lambda: False
    """Tells afterwards whether the engine's tokenizer counted it all."""


ASSUMED_TOKENS = 200
"""The length of a chunk that has an id, and neither text nor `tokens`."""


def as_list(items: Iterable[T]) -> list[T]:
    check_container(items)
    return list(items)


def check_container(items: object) -> None:
    """Refuse a container whose iteration would not give the items."""
    one_item = any(isinstance(_attribute(items, field), str) for field in TEXT_FIELDS)
    if (
        isinstance(items, str | bytes | bytearray)
        or not isinstance(items, Iterable)
        or hasattr(items, "keys")  # a mapping or a data frame
        or (one_item and not isinstance(items, list))
    ):
        raise TypeError(f"weaver takes a ranked list of items, not a {type(items).__name__}")


class Reader:
    """Reads items. It remembers the lengths of recent texts, and keeps no text."""

    def __init__(
        self,
        count: Callable[[str], int],
        text: Callable[[Any], str] | None,
        remembered: int,
        keys: Keys,
    ) -> None:
        self.keys, self._count, self.text = keys, count, text
        self.guesses = 0  # so far
        # From a key to a list that holds the length once it is known. Unlike a cachetools cache,
        # this is thread-safe and written in C, and it is asked for every chunk.
        self._cell: Callable[[int], list[int]] = functools.lru_cache(remembered)(lambda _: [])

    def request(self, items: Sequence[Any], frame: Frame) -> Request:
        scope, prefix, head, tail, history, limits, measure, exact = frame
        context = self.keys.context(scope, prefix)
        keys, lengths, ids, names = self._read(items, measure)
        request = Request(context, keys, lengths, ids, names, head, tail, history)
        request.limits, request.exact, request.given = limits, exact(), (scope, prefix)
        return request

    def _read(
        self, items: Sequence[Any], measure: Callable[[str], int] | None
    ) -> tuple[Sequence[int], Sequence[int], Sequence[int | None], Sequence[str]]:
        """Return the keys, lengths, id keys and names (the text, or else the id) of `items`."""
        if self.text is None and measure is None and _ONLY_STR.issuperset(map(type, items)):
            keys = list(map(hash, items))
            cells = enumerate(map(self._cell, keys))
            lengths = [cell[0] if cell else self.count(items[rank]) for rank, cell in cells]
            if self.keys.text is not hash:
                keys = list(map(self.keys.text, items))
            return keys, lengths, [None] * len(keys), items
        keys, lengths, names = [], [], []
        ids: list[int | None] = []
        for item in items:
            text, id_, tokens = self.parts(item)
            if text is None:
                keys.append(key := self.keys.id(id_))
                ids.append(key)
                lengths.append(ASSUMED_TOKENS if tokens is None else tokens)
                names.append(str(id_))
                continue
            if tokens is None:
                tokens = (measure or self.count)(text)
            elif measure is not None:
                tokens += measure("")
            keys.append(self.keys.text(text))
            ids.append(None if id_ is None else self.keys.id(id_))
            lengths.append(tokens)
            names.append(text)
        return keys, lengths, ids, names

    def identify(self, item: Any) -> tuple[int | None, int | None]:
        """Return the keys of an item's text and of its id. It has at least one."""
        text, id_, _ = self.parts(item)
        key = None if text is None else self.keys.text(text)
        return key, None if id_ is None else self.keys.id(id_)

    def known(self, text: str) -> int | None:
        """Return the length of a text that has been counted."""
        return next(iter(self._cell(hash(text))), None)

    def count(self, text: str, count: Callable[[str], int] | None = None) -> int:
        cell = self._cell(hash(text))
        if not cell:
            try:
                length = (count or self._count)(text)
            except Exception as error:
                raise LoggableError(f"the tokenizer raised {type(error).__name__}") from error
            if type(length) is Guess:
                self.guesses += 1
                return int(length)
            cell.append(length)
        return cell[0]

    def parts(self, item: Any) -> tuple[str | None, Any, int | None]:
        """Return an item's text, id and given length. It has a text or an id, or both."""
        if isinstance(item, Chunk):
            text, id_, tokens = item.text, item.id, item.tokens
            if text is not None and not isinstance(text, str):
                raise LoggableError(f"a Chunk's text is of type {type(text).__name__}, not str")
        else:
            text, id_, tokens = _fields(item)
            if self.text is not None:
                text = self._custom_text(self.text, item)
        if text is None and id_ is None:
            raise LoggableError(
                f"an item of type {type(item).__name__} has no text, content, page_content or id;"
                " pass text= to Weaver"
            )
        if tokens is not None and type(tokens) is not int:
            # A field of that name can also be a list of tokens, which says nothing of the model's.
            whole = isinstance(tokens, numbers.Real) and float(tokens).is_integer()
            tokens = int(float(tokens)) if whole else None
        if tokens is not None and tokens < 0:
            raise LoggableError("an item's `tokens` is negative")
        return text, id_, tokens

    @staticmethod
    def _custom_text(function: Callable[[Any], object], item: Any) -> str:
        try:
            text = function(item)
        except Exception as error:
            raise LoggableError(f"the text= function raised {type(error).__name__}") from error
        if not isinstance(text, str):
            raise LoggableError(f"the text= function returned {type(text).__name__}, not str")
        return text


def _fields(item: Any) -> tuple[str | None, Any, Any]:
    if isinstance(item, str):
        return item, None, None
    if isinstance(item, dict) or (not hasattr(item, "page_content") and isinstance(item, Mapping)):
        get = item.get
    elif hasattr(item, "get_content") and hasattr(item, "node_id"):  # LlamaIndex's, with metadata
        return item.get_content(metadata_mode="llm"), item.node_id, None
    else:
        get = functools.partial(_attribute, item)
    for field in TEXT_FIELDS:
        if isinstance(text := get(field), str):
            return text, get("id"), get("tokens")
    id_ = get("id")
    if id_ is None and isinstance(item, tuple | list) and len(item) == 2 and _is_score(item[1]):
        return _fields(item[0])
    return None, id_, get("tokens")


def _attribute(item: object, name: str) -> Any:
    return getattr(item, name, None)


def _is_score(value: object) -> bool:
    return value is None or hasattr(value, "__float__")

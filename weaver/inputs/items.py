"""From a caller's items, in whatever holds them, to their identities and lengths."""

import contextlib
import functools
import numbers
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from weaver.core.request import ANYWHERE, BreakpointLimits, Erasure, Request
from weaver.errors import LoggableError
from weaver.inputs import fields
from weaver.inputs.fields import TEXT_FIELDS, attribute, getter, step
from weaver.inputs.keys import Keys
from weaver.inputs.tokens import Guess
from weaver.support.faults import logger

T = TypeVar("T")

_HOLDERS = ("points", "matches", "objects", "hits", "documents", "result")

_ONLY_STR = frozenset([str])
_NUMBER = int | numbers.Real
_BATCH = "it was given a list of hits for each query, not one list. Write: result[0]"

ASSUMED_TOKENS = 200
"""The length of a chunk that has an id, and neither text nor `tokens`."""


def as_list(items: Iterable[T]) -> list[T]:
    check_container(items)
    listed = list(items)
    # A pydantic model or a struct may iterate over its own fields, with or without their values.
    first = next(iter(listed), None)
    name = first[0] if type(first) is tuple and first else first
    names = attribute(items, "__struct_fields__") or attribute(items, "__dict__") or ()
    if isinstance(name, str) and name in names and not isinstance(items, Sequence):
        raise _refusal(items)
    return listed


def check_container(items: object) -> None:
    """Refuse a container whose iteration would not give the items."""
    one_item = any(isinstance(attribute(items, field), str) for field in TEXT_FIELDS)
    if (
        isinstance(items, str | bytes | bytearray)
        or not isinstance(items, Iterable)
        or (hasattr(items, "keys") and not isinstance(items, Iterator))  # a mapping, a data frame
        or (one_item and not isinstance(items, list))
    ):
        raise _refusal(items)


def _refusal(result: object) -> TypeError:
    advice = f". Write: {line}" if (line := line_for(result)) else ""
    return TypeError(f"weaver takes a ranked list of items, not a {type(result).__name__}{advice}")


def line_for(result: Any) -> str | None:
    """Return the expression that gives a list of the items in a response called `result`."""
    if hasattr(type(result), "iterrows"):
        return 'result.to_dict("records")'
    get = getter(result)
    if isinstance(ids := get("ids"), list) and isinstance(get("documents"), list):  # columns
        query = "[0]" if ids and isinstance(ids[0], list) else ""
        columns = ", ".join(f"result{step(result, name)}{query}" for name in ("ids", "documents"))
        return f'[{{"id": i, "text": t}} for i, t in zip({columns})]'
    return _path(result, "result", depth=2)


def _path(holder: Any, path: str, depth: int) -> str | None:
    if not depth:
        return None
    body = attribute(holder, "body")  # Elasticsearch's response stands in for its body
    holder = body if isinstance(body, Mapping) else holder
    get = getter(holder)
    for name in _HOLDERS:
        inner = get(name)
        further = path + step(holder, name)
        if isinstance(inner, list):
            return further
        if inner is None or isinstance(inner, str):
            continue
        if found := _path(inner, further, depth - 1):
            return found
        if isinstance(inner, Iterable) and not hasattr(inner, "keys"):
            return f"list({further})"
    return None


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


class Reader:
    """Reads items. It remembers the lengths of recent texts, and keeps no text."""

    def __init__(
        self,
        count: Callable[[str], int],
        text: Callable[[Any], str] | None,
        remembered: int,
        keys: Keys,
    ) -> None:
        self.keys = keys
        self._count = count
        self.text = text
        self.guesses = 0  # so far
        self._doubted = False
        # From a key to a list that holds the length once it is known. Unlike a cachetools cache,
        # this is thread-safe and written in C, and it is asked for every chunk.
        self._cell: Callable[[int], list[int]] = functools.lru_cache(remembered)(lambda _: [])

    def request(self, items: Sequence[Any], frame: Frame) -> Request:
        scope, prefix, head, tail, history, limits, measure, exact = frame
        context = self.keys.context(scope, prefix)
        keys, lengths, ids, names = self._read(items, measure)
        request = Request(context, keys, lengths, ids, names, head, tail, history)
        request.limits = limits
        request.exact = exact()
        request.given = scope, prefix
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
        needs_text = measure is not None
        text_key = self.keys.text
        id_key = self.keys.id
        count = measure or self.count
        for item in items:
            text, id_, tokens = self.parts(item, needs_text)
            if text is None:
                keys.append(key := id_key(id_))
                ids.append(key)
                lengths.append(ASSUMED_TOKENS if tokens is None else tokens)
                names.append(str(id_))
                continue
            if tokens is None:
                tokens = count(text)
            elif measure is not None:
                tokens += measure("")
            keys.append(text_key(text))
            ids.append(None if id_ is None else id_key(id_))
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

    def parts(self, item: Any, needs_text: bool = False) -> tuple[str | None, Any, int | None]:
        """Return an item's text, id and given length. It has a text or an id, or both."""
        if type(item) is str and self.text is None:
            return item, None, None
        if isinstance(item, Chunk):
            text = item.text
            id_ = item.id
            tokens = item.tokens
            if text is not None and not isinstance(text, str):
                raise LoggableError(f"a Chunk's text is of type {type(text).__name__}, not str")
            if text is None and (id_ is None or needs_text):
                raise LoggableError("an item of type Chunk has no text to put in the prompt")
        else:
            text, id_, tokens = fields.own_fields(item)
            if text is None:
                text, id_, tokens = self._search(item, id_, tokens, needs_text)
            if self.text is not None:
                text = self._custom_text(self.text, item)
        if tokens is not None and type(tokens) is not int:
            # A field of that name can also be a list of tokens, which says nothing of the model's.
            whole = isinstance(tokens, numbers.Real) and float(tokens).is_integer()
            tokens = int(float(tokens)) if whole else None
        if tokens is not None and tokens < 0:
            raise LoggableError("an item's `tokens` is negative")
        return text, id_, tokens

    def _search(
        self, item: Any, id_: Any, tokens: Any, needs_text: bool
    ) -> tuple[str | None, Any, Any]:
        """Read an item that has no text of its own under a text's name."""
        if id_ is None and (first := fields.unpaired(item)) is not None:
            text, id_, tokens = fields.own_fields(first)
            if text is not None:
                return text, id_, tokens
            return self._search(first, id_, tokens, needs_text)
        if id_ is None:
            id_ = fields.store_id(item)
        elif not needs_text and (
            isinstance(tokens, _NUMBER)
            if tokens is not None
            else type(item) is dict and fields.is_bare_id(item)
        ):
            return None, id_, tokens
        if self.text is not None:
            return None, id_, tokens
        if isinstance(item, list) and _is_batch(item):
            raise LoggableError(_BATCH)
        wrapped = fields.wrappers(item)
        if len(found := fields.possible_texts(item, wrapped)) == 1:
            return found[0].value, id_, tokens
        if id_ is None or needs_text:
            raise LoggableError(_no_text(item, found))
        if not self._doubted and (found or (wrapped and not isinstance(tokens, _NUMBER))):
            self._doubted = True
            cause = _no_text(item, found)
            if not found:
                place = fields.step(item, wrapped[0][0])
                cause += f", as in Weaver(text=lambda hit: hit{place}[...]), or give it `tokens`"
            logger.warning("weaver knows items by id and assumes their length: %s", cause)
        return None, id_, tokens

    @staticmethod
    def _custom_text(function: Callable[[Any], object], item: Any) -> str:
        try:
            text = function(item)
        except Exception as error:
            raise LoggableError(f"the text= function raised {type(error).__name__}") from error
        if not isinstance(text, str):
            raise LoggableError(f"the text= function returned {type(text).__name__}, not str")
        return text


def _no_text(item: Any, found: Sequence[fields.Field]) -> str:
    kind = f"an item of type {type(item).__name__}"
    if found:
        first, *others = (fields.spelled(field) for field in found[:4])
        return (
            f"{kind} has {len(found)} fields that could be its text. Name the one that you send:"
            f" Weaver(text=lambda hit: {first}), or {' or '.join(others)}"
        ) + (". If it is a query's list of hits, write: result[0]" if type(item) is list else "")
    return f"{kind} has no text that weaver can find; pass text= to Weaver"


def _is_batch(item: list[Any]) -> bool:
    """Tell a query's whole list of hits from a row."""
    return not item or isinstance(item[0], Mapping) or fields.own_fields(item[0])[1] is not None


def erasures(reader: Reader, item: Any, id_: Any, scope: Hashable) -> list[Erasure]:
    """Read the arguments of `forget`. An empty list names nothing, not the whole scope."""
    within = reader.keys.context(scope, None)[0]
    items = [] if item is None else _identities(reader, item)
    if id_ is not None and _is_list(id_):
        # Any object can be an id, so the list may be one itself.
        items += [(None, reader.keys.id(each)) for each in (*id_, id_)]
    elif id_ is not None:
        named = reader.keys.id(id_)
        items = [(key, named) for key, _ in items or [(None, None)]]
    elif item is None:
        items = [(None, None)]
    return [Erasure(key, named, within) for key, named in dict.fromkeys(items)]


def _identities(reader: Reader, item: Any) -> list[tuple[int | None, int | None]]:
    """A tuple that can be read as one item, such as `(document, score)`, is one."""
    if not _is_list(item):
        return [reader.identify(item)]
    members = list(item)
    try:
        whole = [reader.identify(item)]
    except LoggableError as error:
        try:
            return [*map(reader.identify, members)]
        except LoggableError as in_member:
            raise (error if isinstance(item, tuple) else in_member) from None
    if not isinstance(item, tuple):
        # `text=str` reads any list as one item. Where both readings hold, both are forgotten.
        with contextlib.suppress(LoggableError):
            return [*whole, *map(reader.identify, members)]
    return whole


def _is_list(value: object) -> bool:
    """A mapping, a data frame and an SQL row with names have `keys`. So has a Series, a list."""
    if isinstance(value, str | bytes | bytearray) or not isinstance(value, Collection | Iterator):
        return False
    if hasattr(value, "keys"):
        return getattr(value, "ndim", None) == 1
    return getattr(value, "ndim", 1) > 0

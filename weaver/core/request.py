"""One request, as the planner sees it."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, NamedTuple

Context = tuple[Hashable, Hashable]
"""A scope and a prefix. Prompts share tokens only within one context."""


class BreakpointLimits(NamedTuple):
    """Where a hosted API's cache breakpoints can go. A place is an index into the prompt's path:
    0 is the head, and then come the history and the chunks.
    """

    free: int = 4  # how many may be added
    given: Sequence[int] = ()  # places that the caller has marked
    barred: Sequence[int] = ()  # places with no block to put one on


ANYWHERE = BreakpointLimits()


class Tie(Enum):
    """How a chunk may move."""

    FREE = "anywhere"
    FOLLOWS = "only with the chunk before it"
    STAYS = "ahead of others only to match the cache"


@dataclass(slots=True)
class Request:
    """The sequences run in the retriever's order, so an index into them is a rank."""

    context: Context
    keys: Sequence[int]
    lengths: Sequence[int]
    ids: Sequence[int | None]
    names: Sequence[Any]  # texts, or else ids: for the `sorted` policy and listeners; never kept
    head: int
    tail: int
    history: Sequence[tuple[int, int]] = ()
    """Keys and lengths of earlier messages, which stand in this order between head and chunks."""
    items: Sequence[Any] = ()
    """The caller's objects, which only bridging keeps."""
    time: float = 0.0
    added: int = 0
    """The last so many chunks were not retrieved, but added by a bridge."""
    exact: bool = False
    """Whether the head and the lengths were counted with the engine's tokenizer."""
    limits: BreakpointLimits = ANYWHERE
    breakpoints: Sequence[int] = ()
    """The places that have a cache marker."""
    given: Context = (None, None)
    """The scope and the prefix before they became keys, for listeners."""
    query: str | None = None
    texts: Sequence[str | None] = ()
    """What excerpts are cut from, where that is wanted. None is a chunk that cannot be cut."""
    shares: Sequence[float] = ()
    """The part of each chunk that is sent unless it is cached. With none, all are sent whole."""
    ties: Sequence[Tie] = ()
    """With none, every chunk is free."""
    uncut: "Request | None" = None
    """If some chunks are excerpts: the request before they were cut."""
    tokens: int = field(init=False)
    """From the end of the head to the end of the last chunk."""

    def __post_init__(self) -> None:
        self.tokens = sum(self.lengths) + (sum(n for _, n in self.history) if self.history else 0)

    @property
    def prompt_tokens(self) -> int:
        return self.head + self.tokens + self.tail

    def given_texts(self) -> list[str | None]:
        """Return the text of each retrieved item. One that has only an id is known by that."""
        named = zip(self.names, self.keys, self.ids, strict=False)
        return [None if key == id_ else name for name, key, id_ in named]

    def flattened(self, order: Sequence[int]) -> "tuple[Request, Sequence[int]]":
        """Return the same prompt, with the history as so many more chunks."""
        size = len(self.keys)
        keys, lengths = zip(*self.history, strict=True)
        flat = replace(
            self,
            keys=[*self.keys, *keys],
            lengths=[*self.lengths, *lengths],
            ids=[*self.ids, *[None] * len(keys)],
            history=(),
        )
        return flat, [*range(size, size + len(keys)), *order]

    def only(self, ranks: Sequence[int]) -> "Request":
        """Return the request with just those chunks, which are given in rising order."""
        retrieved = len(self.keys) - self.added
        return replace(
            self,
            keys=[self.keys[rank] for rank in ranks],
            lengths=[self.lengths[rank] for rank in ranks],
            ids=[self.ids[rank] for rank in ranks],
            names=[self.names[rank] for rank in ranks if rank < len(self.names)],
            items=[self.items[rank] for rank in ranks] if self.items else (),
            added=sum(rank >= retrieved for rank in ranks),
            texts=[self.texts[rank] for rank in ranks if rank < len(self.texts)],
            shares=[self.shares[rank] for rank in ranks if rank < len(self.shares)],
            ties=[self.ties[rank] for rank in ranks] if self.ties else (),
            uncut=self.uncut and self.uncut.only(ranks),
        )


def copies(keys: Iterable[int]) -> Iterator[Hashable]:
    """Name each chunk by its key, and one that is repeated also by how many came before it."""
    seen: dict[int, int] = {}
    for key in keys:
        before = seen[key] = seen.get(key, -1) + 1
        yield (key, before) if before else key


class Erasure(NamedTuple):
    """What to forget: a chunk by key or by id, or with neither, all that is in the scope."""

    key: int | None
    id: int | None
    scope: Hashable  # None stands for every scope

    def covers(self, context: Context) -> bool:
        return self.scope is None or self.scope == context[0]

    @property
    def whole_scope(self) -> bool:
        return self.key is None and self.id is None

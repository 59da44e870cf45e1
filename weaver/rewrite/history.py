"""Finds the runs of chunks in a conversation, and remembers the order in which each was sent."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache

from weaver.errors import PassThroughError
from weaver.formats.content import unmarked
from weaver.formats.turns import Turn
from weaver.rewrite.chunks import Block, Slot, labels
from weaver.rewrite.citations import Citations
from weaver.rewrite.finders import MAX_CHUNKS, Finder, listed
from weaver.store.base import Store
from weaver.store.entries import Note

REMEMBERED = 50_000
"""Chunks in the messages that are remembered, as offsets and an order."""


@dataclass(slots=True)
class Found:
    blocks: dict[int, tuple[Block, Sequence[int] | None]] = field(default_factory=dict)
    """By the index of the turn; with the order, where that is settled."""
    unclear: set[int] = field(default_factory=set)
    name: bytes = b""  # of the last turn with a block, and all before it


class History:
    def __init__(self, store: Store, finders: Sequence[Finder]) -> None:
        self._store, self._finders = store, finders
        self._memory: LRUCache[bytes, tuple[Block, Sequence[int]]]
        self._memory = LRUCache(REMEMBERED, lambda entry: len(entry[0]))

    def find(self, turns: list[Turn], context: bytes, given: Any) -> Found:
        """`given` is the request's own list of its chunks, if it has one."""
        while self._store.notes:  # from other workers
            name, slots, order = self._store.notes.popleft()
            self._memory.setdefault(bytes.fromhex(name), (tuple(map(Slot._make, slots)), order))
        names = [
            context := digest(context, turn.role, unmarked(turn.rest()), text=turn.text)
            for turn in turns
        ]
        finders = self._finders if given is None else [functools.partial(listed, _chunks(given))]
        found, following = Found(), len(turns)
        for index, turn in reversed(list(enumerate(turns))):
            try:
                known = self._memory.get(names[index]) or (_block(turn, finders), None)
            except PassThroughError:
                if not found.blocks:
                    raise
                found.unclear.add(following := index)  # it goes as it did when it was new
                continue
            if (block := known[0]) is None:
                continue
            stays = not turn.instructs and _stays(
                turn, block, known[1], turns[index + 1 : following]
            )
            found.blocks[index] = block, range(len(block)) if stays else known[1]
            found.name, finders, following = found.name or names[index], self._finders, index
        if not found.blocks:
            raise PassThroughError("no_chunks" if given is None else "field")
        return found

    def remember(self, name: bytes, block: Block, order: Sequence[int]) -> None:
        if name not in self._memory:
            self._memory[name] = block, tuple(order)
            self._store.publish(Note([name.hex(), block, order]))


def digest(*values: Any, text: str = "") -> bytes:
    """A long `text` goes in as it is, since its repr would take longer than its hash."""
    data = f"{values!r}\0{text}".encode("utf-8", "surrogatepass")
    return hashlib.blake2b(data, digest_size=16).digest()


def _block(turn: Turn, finders: Sequence[Finder]) -> Block | None:
    some = [block for find in finders if turn.role != "assistant" and (block := find(turn.text))]
    if len(some) > 1:
        raise PassThroughError("ambiguous")
    return some[0] if some else None


def _stays(turn: Turn, block: Block, order: Sequence[int] | None, later: list[Turn]) -> bool:
    """Tell whether ranked chunks must stand as the client has them, since later turns cite them.

    A user's words are never changed, and an answer's only to undo our own change.
    """
    if not (later and (own := labels(turn.text, block))[0]):
        return False
    if order is None:
        return any(each.role == "assistant" for each in later)
    blank = dict.fromkeys(own, "")
    asked = (each.text for each in later if each.role == "user")
    return any(Citations(blank).feed(text, last=True) != text for text in asked)


def _chunks(given: Any) -> list[str]:
    chunks = given.get("chunks") if isinstance(given, dict) and len(given) == 1 else None
    if not (isinstance(chunks, list) and 0 < len(chunks) <= MAX_CHUNKS):
        raise PassThroughError("field")
    if not all(isinstance(chunk, str) and chunk for chunk in chunks):
        raise PassThroughError("field")
    return chunks

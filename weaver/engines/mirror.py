"""The blocks that vLLM holds, from its events, and the nodes of the tree that rest on them."""

import sys
import time
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cachetools import FIFOCache

from weaver.core.tree import Node, Tree
from weaver.engines.events import Event

PENDING = 60.0
"""Seconds after which a prompt that the engine has not reached is taken never to have come."""


@dataclass(slots=True)
class SentPrompt:
    """Where a recorded prompt stands in the tree."""

    head: int
    number: int  # of its insert
    path: Sequence[tuple[Node, int]]  # with the reach of each
    cancelled: bool = False


@dataclass(slots=True)
class _Watch:
    sent: SentPrompt
    since: float
    stored: bool = False

    @property
    def pending(self) -> bool:
        """The prompt is on its way, and will compute again what the engine removes meanwhile."""
        return not (self.stored or self.sent.cancelled) and time.monotonic() < self.since + PENDING


class Mirror:
    """vLLM's own hashes cannot be computed from outside. So each block gets a key of ours, from
    its tokens and the key of the block before, which a prompt's tokens give as well.
    """

    def __init__(self, capacity: int, block: int) -> None:
        self._block = block
        self._most = most = 2 * capacity // block + 1024
        self._keys: OrderedDict[Any, int] = OrderedDict()  # by vLLM's hash
        self._copies: dict[int, int] = {}
        self._watched: FIFOCache[int, tuple[_Watch, int]] = FIFOCache(most)  # with its index
        self._awaited: FIFOCache[int, list[_Watch]] = FIFOCache(most)  # by a prompt's last block
        self._parents: FIFOCache[int, int] = FIFOCache(most)  # of our blocks, by their tokens
        self._cuts: list[tuple[Node, int, int]] = []
        self._deferred: set[int] = set()  # gone, but wanted by a prompt that is pending
        self._expired = 0  # the number of an insert
        self.unconfirmed = 0
        """Prompts in a row whose blocks have not been seen."""

    def watch(self, sent: SentPrompt, tokens: Sequence[int], salt: str | None) -> None:
        """Follow the blocks of a prompt that is on its way to the engine."""
        contents = list(self._contents(tokens))
        keys = list(_chain(0, contents, [(salt,) if salt else ()]))
        if not (keys and sent.path):
            return
        watch = _Watch(sent, time.monotonic())
        for index, key in enumerate(keys[: (sent.head + sent.path[-1][1]) // self._block]):
            self._watched[key] = watch, index
        self._parents.update(zip(contents[1:], keys, strict=False))
        if keys[-1] in self._copies:
            watch.stored = True
        else:
            self._awaited[keys[-1]] = [*self._awaited.get(keys[-1], ())[-63:], watch]
            self.unconfirmed += 1

    def clear(self) -> None:
        """The engine holds nothing. A prompt that it has yet to reach will still be stored."""
        self.lose_track()
        for key in list(self._watched):
            self._gone(key)
        pending = (w.sent.number for some in self._awaited.values() for w in some if w.pending)
        self._expired = min(pending, default=sys.maxsize) - 1

    def review(self) -> bool:
        """Look again at the blocks that a pending prompt was to bring back. Tell if any is gone."""
        deferred, self._deferred = self._deferred, set()
        for key in deferred:
            if key not in self._copies:
                self._gone(key)
        return bool(self._cuts)

    def lose_track(self) -> None:
        """Some events were missed, so no block is known to be there, or to be gone."""
        self._keys.clear()
        self._copies.clear()

    def correct(self, tree: Tree) -> None:
        """Take out of the tree what has gone since the last call."""
        cuts, expired, self._cuts, self._expired = self._cuts, self._expired, [], 0
        if expired:
            tree.expire(expired)
        for cut in cuts:
            tree.cut(*cut)

    def apply(self, event: Event) -> bool:
        """Return whether the event could be followed."""
        try:
            return self._apply(event)
        except (TypeError, LookupError):
            return False

    def _apply(self, event: Event) -> bool:
        if event.get("medium") not in (None, "GPU") or event.get("group_idx"):
            return False  # an offloaded copy, or a hybrid model's other layers
        if event["type"] == "BlockStored":
            return self._store(event)
        if event["type"] == "AllBlocksCleared":
            self.clear()
            return True
        for name in event["block_hashes"] if event["type"] == "BlockRemoved" else ():
            if (key := self._keys.get(name)) is None:
                continue
            if copies := self._copies.pop(key, 1) - 1:
                self._copies[key] = copies
            else:
                del self._keys[name]
                self._gone(key)
        return bool(event["type"] == "BlockRemoved")

    def _store(self, event: Event) -> bool:
        names, tokens = event["block_hashes"], event["token_ids"]
        if event["block_size"] != self._block or len(tokens) != len(names) * self._block:
            return False
        contents, parent = list(self._contents(tokens)), event["parent_block_hash"]
        if (start := 0 if parent is None else self._keys.get(parent)) is None:
            # It was stored before we listened, as a system prompt will have been.
            if (start := self._parents.get(contents[0])) is None or start in self._copies:
                return False
            self._hold(parent, start)
        adapter = event.get("lora_name") or event.get("lora_id")
        extras = event.get("extra_keys") or [(adapter,) if adapter else ()]
        for name, key in zip(names, _chain(start, contents, extras), strict=True):
            self._hold(name, key)
            for watch in self._awaited.pop(key, ()):
                watch.stored, self.unconfirmed = True, 0
        return True

    def _hold(self, name: Any, key: int) -> None:
        if (known := self._keys.get(name, key)) != key:
            self._copies.pop(known, None)
        self._keys[name] = key
        self._copies[key] = self._copies.get(key, 0) + 1
        if len(self._keys) > self._most:
            self._copies.pop(self._keys.popitem(last=False)[1], None)

    def _gone(self, key: int) -> None:
        watch, index = self._watched.get(key, (None, 0))
        if watch is None:
            return
        if watch.pending:
            self._deferred.add(key)
            return
        del self._watched[key]
        sent = watch.sent
        reach = index * self._block - sent.head
        place = bisect_left(sent.path, reach + self._block, key=lambda step: step[1])
        self._cuts.append((sent.path[place][0], reach, sent.number))

    def _contents(self, tokens: Sequence[int]) -> Iterator[int]:
        for end in range(self._block, len(tokens) + 1, self._block):
            yield hash(tuple(tokens[end - self._block : end]))


def _chain(key: int, contents: Iterable[int], extras: Sequence[Any]) -> Iterator[int]:
    """`extras` has what else tells the first blocks apart: a salt, an adapter or an image."""
    for index, content in enumerate(contents):
        extra = extras[index] if index < len(extras) else None
        yield (key := hash((key, content, repr(list(extra)) if extra else "")))

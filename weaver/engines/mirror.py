"""The nodes of the tree that rest on the blocks of one engine, which its events tell of."""

import sys
import time
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cachetools import FIFOCache

from weaver.core.tree import Node, Tree
from weaver.engines.events import Event
from weaver.engines.holdings import Holdings
from weaver.engines.layers import FULL, Group

PENDING = 60.0
"""Seconds after which a prompt that the engine has not reached is taken never to have come."""
_MAX_GROUPS = 256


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


class _Groups:
    """Only a store names its group's kind, so a removal is known by its group's number."""

    def __init__(self, block: int) -> None:
        self._block = block
        self.seen: dict[int, Group] = {}
        self.followed = 0
        """The number of the full-attention group. With older releases, or none such, it is 0."""

    def learn(self, events: Iterable[Event]) -> None:
        seen = dict(self.seen)
        for event in events:
            number, kind = event.get("group_idx"), event.get("kv_cache_spec_kind")
            window, block = event.get("kv_cache_spec_sliding_window"), event.get("block_size")
            if isinstance(kind, str) and type(number) is int and type(block) is int:
                known = seen[number].block if number in seen else 0  # a part of one has an event
                if 0 <= number < _MAX_GROUPS and block > known:
                    seen[number] = Group(kind, window if type(window) is int else None, block)
        full = (n for n, group in seen.items() if group.kind in FULL and group.block == self._block)
        self.seen, self.followed = seen, min(full, default=0)

    def concern(self, event: Event) -> bool:
        """LMCache stores all layers together, and names no group."""
        return event.get("group_idx") in (None, self.followed)


class Mirror:
    def __init__(self, capacity: int, block: int) -> None:
        self._block = block
        self._most = most = 2 * capacity // block + 1024
        self.groups = _Groups(block)
        self.held = Holdings(most, block)
        self._watched: OrderedDict[int, tuple[_Watch, int]] = OrderedDict()  # with its index
        self._awaited: FIFOCache[int, list[_Watch]] = FIFOCache(most)  # by a prompt's last block
        self._cuts: list[tuple[Node, int, int]] = []
        self._deferred: set[int] = set()  # gone, but wanted by a prompt that is pending
        self._expired = 0  # the number of an insert
        self.unconfirmed = 0
        """Prompts in a row whose blocks have not been seen."""

    @property
    def offloaded_tokens(self) -> int:
        return self.held.offloaded * self._block

    def watch(self, sent: SentPrompt, tokens: Sequence[int], salt: str | None) -> None:
        """Follow the blocks of a prompt that is on its way to the engine."""
        if not (sent.path and (keys := self.held.expect(tokens, salt))):
            return
        watch = _Watch(sent, time.monotonic())
        for index, key in enumerate(keys[: (sent.head + sent.path[-1][1]) // self._block]):
            self._watched[key] = watch, index
            self._watched.move_to_end(key)
        while len(self._watched) > self._most + self.held.offloaded:
            self._watched.popitem(last=False)
        if keys[-1] in self.held:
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
        deferred = self._deferred
        self._deferred = set()
        self._check(deferred)
        return bool(self._cuts)

    def lose_track(self) -> None:
        """Some events were missed, so no block is known to be there, or to be gone."""
        self.held.clear()

    def correct(self, tree: Tree) -> None:
        """Take out of the tree what has gone since the last call."""
        cuts = self._cuts
        expired = self._expired
        self._cuts = []
        self._expired = 0
        if expired:
            tree.expire(expired)
        for cut in cuts:
            tree.cut(*cut)

    def apply(self, events: Sequence[Event]) -> list[bool]:
        """Take one message. Return whether each of its events could be followed.

        A block can leave the GPU before the same message tells of its offloaded copy.
        """
        before = self.groups.followed
        followed = []
        self.groups.learn(events)
        if self.groups.followed != before:
            self.lose_track()
        for event in events:
            try:
                followed.append(self.groups.concern(event) and self._apply(event))
            except (TypeError, LookupError):
                followed.append(False)
        self._check(self.held.freed())
        return followed

    def _apply(self, event: Event) -> bool:
        match event["type"]:
            case "BlockStored":
                for key in (keys := self.held.store(event)):
                    for watch in self._awaited.pop(key, ()):
                        watch.stored, self.unconfirmed = True, 0
                return bool(keys)
            case "BlockRemoved":
                self.held.remove(event)
            case "AllBlocksCleared":
                self.clear()
            case _:
                return False
        return True

    def _check(self, keys: set[int]) -> None:
        for key in keys:
            if key not in self.held:
                self._gone(key)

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

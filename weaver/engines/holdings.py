"""The blocks that vLLM holds, on the GPU or offloaded, from its stores and removals."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from cachetools import FIFOCache

from weaver.engines.events import Event

MAX_OFFLOADED = 1 << 18
"""Offloaded blocks that are followed. Past that, the oldest count as gone."""
_GPU, _TIERS = "GPU", ("GPU", "CPU", "STORAGE", "CPU_PINNED", "DISK", "EXTERNAL")
"""The last three are SGLang's."""


@dataclass(slots=True, eq=False)
class Block:
    key: int
    depth: int  # 1 for the first block of a prompt
    content: int | None = None  # this and the next are unknown if it was stored before we listened
    parent: "Block | None" = None

    def lineage(self, count: int) -> "list[Block]":
        """Return it and those before it, `count` at most."""
        blocks = [self]
        while len(blocks) < count and (parent := blocks[-1].parent):
            blocks.append(parent)
        return blocks


@dataclass(slots=True)
class _Stored:
    """What one of the engine's hashes stands for, in one tier."""

    last: Block
    span: int  # blocks; an offloaded chunk can have several
    times: int = 1


class Holdings:
    """vLLM's own hashes cannot be computed from outside. So each block gets a key of ours, from
    its tokens and the key of the block before, which a prompt's tokens give as well.
    """

    def __init__(self, most: int, block: int) -> None:
        self._most = most
        self._block = block
        self._tiers = {tier: OrderedDict[Any, _Stored]() for tier in _TIERS}
        self._copies: dict[int, int] = {}
        self._parents: FIFOCache[int, Block] = FIFOCache(most)  # of our blocks, by their tokens
        self._latest: FIFOCache[int, tuple[Block, ...]] = FIFOCache(most)  # by their tokens
        self._left: dict[Any, Block] = {}  # removed since the last `freed`
        self._freed: set[int] = set()
        self._span = 0
        self.offloaded = 0
        """The blocks outside the GPU."""
        self.tells_removals = False
        """Whether any of those has been removed. LMCache in vLLM's process never says."""

    def __contains__(self, key: int) -> bool:
        return key in self._copies

    def expect(self, tokens: Sequence[int], salt: str | None) -> list[int]:
        """Return the keys of a prompt that is on its way."""
        contents = self._contents(tokens)
        keys = list(_chain(0, contents, [(salt,) if salt else ()]))
        for depth, (content, key) in enumerate(zip(contents[1:], keys, strict=False), 1):
            self._parents[content] = Block(key, depth)
        return keys

    def store(self, event: Event) -> list[int]:
        """Return the keys of the blocks that it names, or none if they cannot be placed."""
        if (tier := _tier(event)) == _GPU:
            return self._computed(event)
        found = self._named(event) or self._recognised(event)
        for name, block, span in found:
            self._hold(tier, name, block, span)
        return [block.key for _, block, _ in found]

    def remove(self, event: Event) -> None:
        entries = self._tiers[tier := _tier(event)]
        self.tells_removals |= tier != _GPU
        for name in event["block_hashes"]:
            if entry := entries.get(name):
                entry.times -= 1
                if not entry.times:
                    self._left[name] = entry.last
                    self._freed.update(self._release(tier, name))

    def freed(self) -> set[int]:
        """Return the keys that have lost their last copy since the last call."""
        freed = self._freed
        self._freed = set()
        self._left = {}
        return freed

    def clear(self) -> None:
        for entries in self._tiers.values():
            entries.clear()
        self._latest.clear()
        self._copies, self._left = {}, {}
        self.offloaded = self._span = 0

    def _computed(self, event: Event) -> list[int]:
        names = event["block_hashes"]
        tokens = event["token_ids"]
        if event["block_size"] != self._block or len(tokens) != len(names) * self._block:
            return []
        contents = self._contents(tokens)
        above = event["parent_block_hash"]
        block = None
        if above is not None and (block := self._find(above)) is None:
            # It was stored before we listened, as a system prompt will have been.
            if (block := self._parents.get(contents[0])) is None or block.key in self:
                return []
            self._hold(_GPU, above, block, 1)
        adapter = event.get("lora_name") or event.get("lora_id")
        salt = event.get("cache_salt") if above is None else None  # SGLang has it in every event
        extras = event.get("extra_keys") or [tuple(filter(None, (adapter, salt)))]
        keys = list(_chain(block.key if block else 0, contents, extras))
        for name, key, content in zip(names, keys, contents, strict=True):
            block = Block(key, block.depth + 1 if block else 1, content, block)
            self._latest[content] = block, *self._latest.get(content, ())[:7]
            self._hold(_GPU, name, block, 1)
        return keys

    def _named(self, event: Event) -> list[tuple[Any, Block, int]]:
        """vLLM offloads under the GPU's hashes. An event with no tokens names only the last block
        of a chunk. Chunks are of one length, which therefore divides the depth of each such block.
        """
        if event["block_size"] not in (0, self._block):
            return []
        found = [(name, block) for name in event["block_hashes"] if (block := self._find(name))]
        if event["block_size"]:
            return [(name, block, 1) for name, block in found]
        self._span = math.gcd(self._span, *(block.depth for _, block in found))
        return [(name, block, self._span) for name, block in found]

    def _recognised(self, event: Event) -> list[tuple[Any, Block, int]]:
        """LMCache has hashes of its own and tells no salt. But it stores what the GPU has just
        computed, so a chunk stands for the latest blocks with its tokens at its depth.
        """
        span, rest = divmod(event["block_size"], self._block)
        if span <= 0 or rest:
            return []
        contents = iter(self._contents(event["token_ids"]))
        found = []
        above = event["parent_block_hash"]
        depth = 0 if above is None else (parent := self._find(above)) and parent.depth
        for name in event["block_hashes"]:
            wanted = [*islice(contents, span)][::-1]
            depth = None if depth is None else depth + span
            if len(wanted) < span:
                break
            for last in self._latest.get(wanted[0], ()):
                pairs = zip(last.lineage(span), wanted, strict=False)
                if depth in (None, last.depth) and all(b.content in (None, c) for b, c in pairs):
                    found.append((name, last, span))
                    break
        return found

    def _find(self, name: Any) -> Block | None:
        for entries in self._tiers.values():
            if entry := entries.get(name):
                return entry.last
        return self._left.get(name)

    def _hold(self, tier: str, name: Any, last: Block, span: int) -> None:
        entries = self._tiers[tier]
        if entry := entries.get(name):
            if entry.last.key == last.key:
                entry.times += 1
                return
            self._release(tier, name)
        blocks = last.lineage(span)
        entries[name] = _Stored(last, len(blocks))
        for block in blocks:
            self._copies[block.key] = self._copies.get(block.key, 0) + 1
        if tier == _GPU:
            if len(entries) > self._most:  # its removal was missed, or it is still there
                self._release(tier, next(iter(entries)))
            return
        self.offloaded += len(blocks)
        while self.offloaded > MAX_OFFLOADED:
            self._freed.update(self._release(tier, next(iter(entries))))

    def _release(self, tier: str, name: Any) -> list[int]:
        """Return the keys of which that was the last copy."""
        entry = self._tiers[tier].pop(name)
        freed = []
        self.offloaded -= entry.span * (tier != _GPU)
        for block in entry.last.lineage(entry.span):
            if copies := self._copies.pop(block.key) - 1:
                self._copies[block.key] = copies
            else:
                freed.append(block.key)
        return freed

    def _contents(self, tokens: Sequence[int]) -> list[int]:
        ends = range(self._block, len(tokens) + 1, self._block)
        return [hash(tuple(tokens[end - self._block : end])) for end in ends]


def _tier(event: Event) -> str:
    """LMCache writes "cpu" as well as "CPU"."""
    return str(event.get("medium") or _GPU).upper()


def _chain(key: int, contents: Iterable[int], extras: Sequence[Any]) -> Iterator[int]:
    """`extras` has what else tells the first blocks apart: a salt, an adapter or an image."""
    for index, content in enumerate(contents):
        extra = extras[index] if index < len(extras) else None
        key = hash((key, content, repr(list(extra)) if extra else ""))
        yield key

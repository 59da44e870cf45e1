"""A bounded prefix cache of KV tensors in full blocks, after vLLM's design."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from itertools import takewhile

import torch
from cachetools import FIFOCache


class BlockCache:
    """KV goes in and out as one tensor: layers, keys and values, heads, tokens, head size.

    A block's key hashes its tokens with the key of the block before, and the first with the salt.
    Eviction takes the least recently used block, and a prompt's end before its start.
    """

    def __init__(self, capacity: int, block: int) -> None:
        self._block = block
        self.blocks: FIFOCache[bytes, torch.Tensor] = FIFOCache(capacity // block)
        """A block counts as new whenever it is stored again, but not when it is only read."""

    def load(self, ids: Sequence[int], salt: str | None) -> torch.Tensor | None:
        """Return the KV of the longest cached start of `ids`."""
        found = self.find(ids, salt)
        return torch.cat(found, dim=-2) if found else None

    def find(self, ids: Sequence[int], salt: str | None) -> list[torch.Tensor]:
        """Return the same as its blocks, which are not copied."""
        keys = takewhile(self.blocks.__contains__, self._keys(ids, salt))
        return [self.blocks[key] for key in keys]

    def store(self, ids: Sequence[int], salt: str | None, kv: torch.Tensor) -> None:
        keys = list(self._keys(ids, salt))[: int(self.blocks.maxsize)]
        held = [self.blocks.pop(key, None) for key in keys]  # so that making room spares these
        for index, (key, block) in reversed(list(enumerate(zip(keys, held, strict=True)))):
            if block is None:  # a copy, since a view would keep the whole prompt's KV alive
                block = kv.narrow(-2, index * self._block, self._block).clone()
            self.blocks[key] = block

    def _keys(self, ids: Sequence[int], salt: str | None) -> Iterator[bytes]:
        key = hashlib.sha256(ascii(salt).encode()).digest()
        for end in range(self._block, len(ids) + 1, self._block):
            key = hashlib.sha256(key + array("q", ids[end - self._block : end]).tobytes()).digest()
            yield key

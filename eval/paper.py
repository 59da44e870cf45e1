"""CacheWeaver's greedy ordering, as its paper gives it (Tan, Gu and Li, arXiv 2606.19667).

A trie holds the sequences of documents that were served. `policy="greedy"` is tested against this.
"""

from collections.abc import Hashable, Sequence

import pygtrie  # type: ignore[import-untyped]


class CacheWeaver:
    def __init__(self) -> None:
        self._served = pygtrie.Trie()

    def reorder(self, retrieved: Sequence[Hashable]) -> list[Hashable]:
        """Take the best-ranked document that continues a served sequence, until none does."""
        prefix: list[Hashable] = []
        remaining = list(retrieved)
        while continuing := [each for each in remaining if self._served.has_node([*prefix, each])]:
            prefix.append(continuing[0])
            remaining.remove(continuing[0])
        return prefix + remaining

    def record(self, served: Sequence[Hashable]) -> None:
        self._served[served] = True

    def cached(self, order: Sequence[Hashable]) -> int:
        """Return how many of the first documents are a served sequence's."""
        ends = range(1, len(order) + 1)
        return sum(bool(self._served.has_node(order[:end])) for end in ends)

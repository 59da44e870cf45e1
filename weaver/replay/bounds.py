"""The fewest tokens that a trace could cost, with a cache that never evicts."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from weaver.core.batch import Numbering, Overlaps
from weaver.core.request import Request


class Recurrence:
    """The cost if a scope computed each chunk once, wherever it stood. Ordering cannot reach it."""

    def __init__(self) -> None:
        self.computed = 0
        self._seen: dict[Hashable, set[int | None]] = {}

    def add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            seen = self._seen.setdefault(request.context[0], set())
            self.computed += request.tail
            chunks = zip(request.keys, request.lengths, strict=True)
            for key, length in ((None, request.head), *request.history, *chunks):
                if key not in seen:
                    seen.add(key)
                    self.computed += length


def spanning_tree(requests: Sequence[Request], block: int) -> int:
    """Return a floor under the tokens computed, for any order of chunks and of requests.

    A prompt reuses no more than it shares with one earlier prompt. Those links make a forest, so
    all reuse together weighs no more than the heaviest spanning tree of the overlaps.
    """
    numbering = Numbering()
    flat = [request.flattened(())[0] if request.history else request for request in requests]
    sets = [numbering(request.context, request.keys, request.lengths) for request in flat]
    overlaps = Overlaps(sets, numbering.weights)
    links, waiting = np.zeros(len(sets)), np.ones(len(sets), bool)
    started, computed = set(), 0
    for _ in sets:  # Prim's algorithm
        this = int(links.argmax())
        request = flat[this]
        computed += request.prompt_tokens
        if request.context in started:
            computed -= (request.head + min(int(links[this]), request.tokens)) // block * block
        started.add(request.context)
        links[this], waiting[this] = -1, False
        np.maximum(links, overlaps.shared(sets[this]), out=links, where=waiting)
    return computed

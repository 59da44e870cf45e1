"""The best order for one request, by trying them all: a check on the oracle's search."""

from itertools import permutations

from weaver.core.caches.model import CacheModel
from weaver.core.policies import Oracle
from weaver.core.request import Request

MOST_PERMUTED = 8
"""Past this many chunks, the search stands in for the permutations."""


class Permuting(Oracle):
    def start(self, cache: CacheModel, request: Request, pin: int) -> list[int]:
        free, pinned = range(pin, len(request.keys)), tuple(reversed(range(pin)))
        if len(free) > MOST_PERMUTED:
            return super().start(cache, request, pin)
        return list(max(permutations(free), key=lambda order: cache.hit(request, order + pinned)))

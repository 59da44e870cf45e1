"""The policies that learn nothing from the traffic."""

from weaver.core.caches.model import CacheModel
from weaver.core.policies.base import Policy
from weaver.core.request import Request
from weaver.core.search import search


class Sorted(Policy):
    """One fixed order for all requests, with no regard to the cache."""

    def start(self, cache: CacheModel, request: Request, pin: int) -> list[int]:
        return sorted(range(pin, len(request.keys)), key=request.names.__getitem__)


class Greedy(Policy):
    """CacheWeaver's: walk down the tree, and take the best-ranked child each time."""

    def start(self, cache: CacheModel, request: Request, pin: int) -> list[int]:
        tree, keys, ranked = cache.tree, request.keys, range(pin, len(request.keys))
        node, rest, first = tree.start(request), list(ranked), []
        while node and (rank := next((r for r in rest if keys[r] in node.children), -1)) >= 0:
            rest.remove(rank)
            first.append(rank)
            node = node.children[keys[rank]]
        return first if tree.match(request, first) > tree.match(request, ranked) else []


class Oracle(Policy):
    """The order with the most cached tokens, whatever the search takes."""

    def start(self, cache: CacheModel, request: Request, pin: int) -> list[int]:
        return search(cache.tree, request, pin, budget=None)

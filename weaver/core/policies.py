"""The `Policy` seam: in what order, given a cache model? A policy holds no cache."""

from typing import Literal

from weaver.core.caches.model import CacheModel
from weaver.core.cooccurrence import Cooccurrence
from weaver.core.request import Erasure, Request
from weaver.core.search import search

PolicyName = Literal["retrieval", "sorted", "greedy", "best", "oracle"]


class Policy:
    """As it stands, this is `retrieval`, which leaves the order alone. Replicas share one."""

    def start(self, cache: CacheModel, request: Request, pin: int) -> list[int]:
        """Choose the ranks that start the prompt, from rank `pin` on."""
        return []

    def finish(
        self, cache: CacheModel, request: Request, first: list[int], rest: list[int]
    ) -> list[int]:
        """Return `first`, and then `rest`, which is given in rank order."""
        return first + rest

    def learn(self, request: Request) -> int:
        """Take note of a recorded request. Return the number that `unlearn` takes."""
        return -1

    def unlearn(self, number: int) -> None: ...

    def forget(self, erasure: Erasure, keys: set[int]) -> None:
        """Forget all that was learned of those keys, or of the erasure's whole scope."""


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


class Best(Policy):
    """The oracle's match for this request, and then an order for the requests to come."""

    def __init__(self) -> None:
        self._counts = Cooccurrence()

    def start(self, cache: CacheModel, request: Request, pin: int) -> list[int]:
        return search(cache.tree, request, pin)

    def finish(
        self, cache: CacheModel, request: Request, first: list[int], rest: list[int]
    ) -> list[int]:
        # No later request gains from chunks that follow a conversation, or never fill a block.
        block = cache.tree.block
        if len(rest) == 1 or request.history or request.head % block + request.tokens < block:
            return first + rest
        return self._counts.arrange(request, first, rest)

    def learn(self, request: Request) -> int:
        return self._counts.add(request)

    def unlearn(self, number: int) -> None:
        self._counts.remove(number)

    def forget(self, erasure: Erasure, keys: set[int]) -> None:
        self._counts.forget(erasure, keys)


POLICIES: dict[PolicyName, type[Policy]] = {
    "retrieval": Policy,
    "sorted": Sorted,
    "greedy": Greedy,
    "best": Best,
    "oracle": Oracle,
}

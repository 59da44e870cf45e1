"""The `Policy` seam: in what order, given a cache model? A policy holds no cache."""

from collections.abc import Iterable

from weaver.core.caches.model import CacheModel
from weaver.core.request import Erasure, Request


class Policy:
    """As it stands, this is `retrieval`, which leaves the order alone. Replicas share one."""

    weighs = False
    """Whether it wants the cheapest path where chunks may be cut, or are spares."""

    def start(self, cache: CacheModel, request: Request, pin: int) -> list[int]:
        """Choose the ranks that start the prompt, from rank `pin` on."""
        return []

    def finish(
        self, cache: CacheModel, request: Request, first: list[int], rest: list[int]
    ) -> list[int]:
        """Return `first`, and then `rest`, which comes in rank order. Both may be used up."""
        return first + rest

    def demand(self, request: Request, ranks: Iterable[int]) -> int:
        """Return how many recent requests are known to have retrieved all of those chunks."""
        return 0

    def learn(self, request: Request) -> int:
        """Take note of a recorded request. Return the number that `unlearn` takes."""
        return -1

    def unlearn(self, number: int) -> None: ...

    def forget(self, erasure: Erasure, keys: set[int]) -> None:
        """Forget all that was learned of those keys, or of the erasure's whole scope."""

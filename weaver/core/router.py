"""The choice between an engine's replicas: the best match among those that are not overloaded."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

SLACK = 1.15
"""A replica that is more than so many times as loaded as the mean gets no request."""
WINDOW = 64
"""Load is counted over the latest so many requests for each replica."""
PRIOR = 8
"""Imaginary requests on each replica, so that the first few real ones are no overload."""


class Router:
    """A load is both a number of requests, for their answers, and of prompt tokens computed."""

    def __init__(self, names: Sequence[str | None]) -> None:
        self.names = names
        self.down: set[int] = set()
        self._turn = 0
        self._level()

    def pick(self, match: Callable[[int], int], avoid: Sequence[str] = ()) -> int:
        if len(up := self._up(avoid)) == 1:
            return up[0]
        loads = dict.fromkeys(up, 0.0)
        for counts in (self._requests, self._tokens):
            total = sum(map(counts.__getitem__, up))
            prior = PRIOR * (total / len(self._recent) if total else 1)
            for index in up:
                loads[index] = max(
                    loads[index], (counts[index] + prior) / (total / len(up) + prior)
                )
        ranked = sorted(up, key=loads.__getitem__)  # so that a tie goes to the least loaded
        return max((i for i in ranked if loads[i] <= SLACK), key=match, default=ranked[0])

    def rotate(self, avoid: Sequence[str]) -> str | None:
        """Name a replica for a request of which nothing is known."""
        self._turn, up = self._turn + 1, self._up(avoid)
        return self.names[up[self._turn % len(up)]]

    def load(self, request: Hashable, index: int, computed: int) -> None:
        self._recent[request] = index, computed
        self._requests[index] += 1
        self._tokens[index] += computed
        if len(self._recent) > WINDOW * len(self.names):
            self.unload(next(iter(self._recent)))

    def unload(self, request: Hashable) -> None:
        if request in self._recent:
            index, computed = self._recent.pop(request)
            self._requests[index] -= 1
            self._tokens[index] -= computed

    def set_up(self, index: int, up: bool) -> None:
        if up == (index in self.down):
            self.down ^= {index}
            self._level()  # else one that comes back would get all requests until it caught up

    def _up(self, avoid: Sequence[str]) -> Sequence[int]:
        """With all of them down, any is worth a try."""
        every = range(len(self.names))
        untried = [index for index in every if self.names[index] not in avoid] or every
        return [index for index in untried if index not in self.down] or untried

    def _level(self) -> None:
        self._recent: OrderedDict[Hashable, tuple[int, int]] = OrderedDict()
        self._requests, self._tokens = [0] * len(self.names), [0] * len(self.names)

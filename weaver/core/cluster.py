"""An engine's replicas, and the choice between them: the best match that is not overloaded."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

from cachetools import FIFOCache

from weaver.core.bridge import LatestKeys
from weaver.core.caches.model import Record
from weaver.core.changes import Cancelled, Change, Recorded, Restarted
from weaver.core.policies import Policy
from weaver.core.replica import Replica
from weaver.core.request import Erasure, Request
from weaver.core.spec import Spec

SLACK = 1.15
"""A replica that is more than so many times as loaded as the mean gets no request."""
WINDOW = 64
"""Load is counted over the latest so many requests for each replica."""
PRIOR = 8
"""Imaginary requests on each replica, so that the first few real ones are no overload."""

_FOREIGN = 4096
"""Other workers' records that they can still cancel."""


class _Router:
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
        self._turn += 1
        up = self._up(avoid)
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


class Cluster:
    """A replica is known by its index. Where there is only one, it need have no name."""

    def __init__(self, spec: Spec, policy: Policy) -> None:
        self.router = _Router(spec.replicas or [None])
        self.versions = LatestKeys(spec.remembered)
        self.replicas = [Replica(spec, policy, self.versions) for _ in self.router.names]
        self.spec = spec
        self._policy = policy
        self._several = len(self.replicas) > 1
        self.shared_names = self.router.names if self._several else [None]
        """The names by which other workers know the replicas."""
        self._token = object()  # a record from before a fresh start is passed over
        self._foreign: FIFOCache[int, tuple[int, Record]] = FIFOCache(_FOREIGN)

    def pick(self, request: Request, order: Sequence[int] | None, avoid: Sequence[str]) -> int:
        """Choose the replica with the best match, in `order` or in any, that has room for more."""
        if not self._several:
            return 0
        # A short head is soon on every replica, and is no reason to choose one.
        least = request.head if request.head < request.tokens else 0
        return self.router.pick(lambda i: max(self.replicas[i].match(request, order), least), avoid)

    def record(self, index: int, request: Request, order: Sequence[int]) -> Record:
        replica = self.replicas[index]
        cached = replica.cache.hit(request, order) if self._several else 0
        record = replica.cache.record(request, order)
        whole = request.uncut or request  # no bridge adds an excerpt, and none is asked for again
        record.issuer = self._token
        record.learned = self._policy.learn(whole)
        if self.spec.bridge:
            replica.candidates.keep(whole)
        if self._several:
            self.router.load(record.end, index, request.prompt_tokens - cached)
        return record

    def cancel(self, index: int, record: Record) -> None:
        if self.owns(record):
            self.replicas[index].cache.cancel(record)
            self._policy.unlearn(record.learned)
            self.router.unload(record.end)

    def owns(self, record: Record) -> bool:
        return record.issuer is self._token

    def apply(self, change: Change, now: float) -> None:
        """Follow a change. One about a replica that is not among these is passed over."""
        names = self.shared_names
        match change:
            case Erasure():
                keys = set[int]().union(*(replica.forget(change) for replica in self.replicas))
                self._policy.forget(change, keys)
            case Restarted(name) if name in names:
                tree = self.replicas[names.index(name)].cache.tree
                tree.expire(tree.inserts)
            case Recorded(serial, name, request, order):
                self.versions.doubt(request.context[0], request.keys, request.ids)
                if name in names:
                    self.replicas[index := names.index(name)].cache.advance(now)
                    self._foreign[serial] = index, self.record(index, request, order)
            case Cancelled(serial) if serial in self._foreign:
                self.cancel(*self._foreign.pop(serial))

"""All that weaver knows of an engine: its replicas, their load, and what the policy has learned."""

from collections.abc import Sequence

from cachetools import FIFOCache

from weaver.core.bridge import Versions
from weaver.core.caches.model import Record
from weaver.core.changes import Cancelled, Change, Recorded, Restarted
from weaver.core.policies.base import Policy
from weaver.core.replica import Replica
from weaver.core.request import Erasure, Request
from weaver.core.router import Router
from weaver.core.spec import Spec

_FOREIGN = 4096
"""Other workers' records that they can still cancel."""


class Cluster:
    """A replica is known by its index. Where there is only one, it need have no name."""

    def __init__(self, spec: Spec, policy: Policy) -> None:
        self.router, self.versions = Router(spec.replicas or [None]), Versions(spec.remembered)
        self.replicas = [Replica(spec, policy, self.versions) for _ in self.router.names]
        self.spec, self._policy, self._several = spec, policy, len(self.replicas) > 1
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
        record.issuer, record.learned = self._token, self._policy.learn(whole)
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

"""Counts what weaver saved, by following each prompt as it came and as it was sent."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from weaver.core.caches import new_cache
from weaver.core.caches.model import CacheModel, Record
from weaver.core.changes import Restarted
from weaver.core.cuts import without_spares
from weaver.core.replica import Replica
from weaver.core.request import Erasure, Request
from weaver.planner.listener import Listener
from weaver.planner.plan import Decision
from weaver.planner.state import State
from weaver.planner.stats import Stats
from weaver.settings import STORE_SCHEMES
from weaver.support.faults import logger
from weaver.telemetry.reports import SEEN, held

_PARTIAL = (
    "weaver counts what it saves from this worker's requests alone, and so understates it if other"
    " workers share the store. A holdout measures the whole saving."
)


class Whole(NamedTuple):
    """A whole prompt before and after it was rewritten, in pieces of estimated length."""

    came: Request
    sent: Request


@dataclass(slots=True)
class Saving:
    baseline: int
    """The tokens that the engine would have computed for the prompt as it came."""
    predicted: int
    """How many fewer it computes for the prompt as it was sent, if the chunks stand as planned."""
    hits: tuple[int, int]  # of the two prompts
    records: tuple[Record, Record]
    saved: int = 0
    """The part of the prediction that the prompt, or the engine's report, bears out."""

    def borne_out(self, cached: int) -> int:
        """What the engine lacked of one prompt, it would have lacked of the other too."""
        before, after = self.hits
        return self.predicted - max(after - cached, 0) + max(before - cached, 0)


def followed(decision: Decision) -> Saving | None:
    return decision.memo.get("baseline")


class Baseline(Listener):
    """Each replica gets two more cache models, which differ only in the prompts that they see.

    The planner's own would not do for the second. It also knows other workers' prompts and the
    engine's evictions, and the first cannot.
    """

    def __init__(self, state: State) -> None:
        self._state = weakref.proxy(state)  # which holds this
        self._replicas: Sequence[Replica] = ()
        self._caches: list[tuple[CacheModel, CacheModel]] = []
        self._token = object()  # a record from before a fresh start is passed over
        self._baseline = self._predicted = self._saved = self._turn = 0
        if state.settings.store.startswith(STORE_SCHEMES) and not state.settings.holdout:
            logger.warning(_PARTIAL)

    def recorded(self, decision: Decision, cache: CacheModel) -> None:
        if "baseline" in decision.memo:  # only its lengths are corrected
            return
        order: Sequence[int]
        if whole := decision.memo.get("whole"):
            came = whole.came
            sent = whole.sent
            order = range(len(whole.sent.keys))
        else:
            is_off = decision.phase.aside or self._state.settings.shadow
            wanted = without_spares(decision.retrieved, self._state.settings.keep)
            came = decision.request if is_off else wanted
            sent, order = decision.request, decision.order
        new = decision.memo["baseline"] = self._follow(decision.replica, came, sent, order)
        if SEEN in decision.memo:
            self._claim(new, new.predicted)

    def passed(self, prompt: Request) -> None:
        """Follow a request that has no plan. It needs the lock. Replicas take those in turn."""
        self._turn += 1
        index = self._turn % len(self._state.cluster.replicas)
        new = self._follow(index, prompt, prompt, range(len(prompt.keys)))
        self._claim(new, new.predicted)

    def answered(self, index: int, whole: Whole) -> None:
        """Take prompts that end with an answer that the replica has cached. It needs the lock."""
        for cache, request in zip(self._caches_of(index), whole, strict=True):
            cache.record(request, range(len(request.keys)))

    def cancelled(self, decision: Decision) -> None:
        if decision.state == "cancelled" and (old := decision.memo.pop("baseline", None)):
            self._baseline -= old.baseline
            self._predicted -= old.predicted
            self._saved -= old.saved
            if old.records[0].issuer is self._token:
                for cache, record in zip(self._caches[decision.replica], old.records, strict=True):
                    cache.cancel(record)

    def observed(self, decision: Decision, cache: CacheModel) -> None:
        old = followed(decision)
        cached = held(decision)
        if old and cached is not None:
            self._claim(old, old.borne_out(cached))
        if old and old.records[0].issuer is self._token:
            for mine, record in zip(self._caches[decision.replica], old.records, strict=True):
                mine.answered(record)

    def forgot(self, change: Erasure | Restarted) -> None:
        """An erasure leaves the engine's cache as it is, and these hold nothing but hashes."""
        names = self._state.cluster.shared_names
        if isinstance(change, Restarted) and change.replica in names:
            for cache in self._caches_of(names.index(change.replica)):
                cache.tree.expire(cache.tree.inserts)

    def add_to(self, stats: Stats) -> None:
        stats.baseline_tokens += self._baseline
        stats.predicted_saved_tokens += self._predicted
        stats.saved_tokens += self._saved

    def _claim(self, request: Saving, tokens: int) -> None:
        request.saved = tokens
        self._saved += tokens

    def _caches_of(self, index: int) -> tuple[CacheModel, CacheModel]:
        cluster = self._state.cluster
        if self._replicas is not cluster.replicas:  # the planner has started afresh
            self._replicas, self._token = cluster.replicas, object()
            self._caches = [
                (new_cache(cluster.spec), new_cache(cluster.spec)) for _ in self._replicas
            ]
        return self._caches[index]

    def _follow(self, index: int, came: Request, sent: Request, order: Sequence[int]) -> Saving:
        before, after = self._caches_of(index)
        ranks = range(len(came.keys))
        replica = self._replicas[index]
        old, first = _serve(before, replica, before.with_breakpoints(came, ranks), ranks)
        new, second = _serve(after, replica, sent, order)
        first.issuer = self._token
        self._baseline += old
        self._predicted += old - new
        hits = came.prompt_tokens - old, sent.prompt_tokens - new
        return Saving(old, old - new, hits, (first, second))


def _serve(
    cache: CacheModel, like: Replica, request: Request, order: Sequence[int]
) -> tuple[int, Record]:
    """Return the tokens that are computed, given what the planner has learned of that replica."""
    tree = cache.tree
    real = like.cache.tree
    tree.capacity, tree.horizon = real.capacity, real.horizon
    cache.advance(request.time)
    cached = 0 if like.feedback.silent else cache.hit(request, order)
    return request.prompt_tokens - cached, cache.record(request, order)

"""The one planning sequence, and the life of a decision: recorded, then observed or cancelled."""

import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar, cast

from weaver.core import cuts
from weaver.core.bridge import Bridge, Candidate
from weaver.core.changes import Restarted
from weaver.core.cuts import Cuts, without_spares
from weaver.core.feedback import SILENT
from weaver.core.replica import Replica
from weaver.core.request import Erasure, Request
from weaver.planner.excerpts import AS_SET, EarlierPlan, Excerpts, Trim
from weaver.planner.plan import Decision, FullPrompt
from weaver.planner.state import State
from weaver.settings import Settings
from weaver.support.faults import Faults, logger

if TYPE_CHECKING:
    from weaver.excerpts.cutter import Cutter

_Permit = Callable[[Candidate], bool]

ATTEMPTS = 4
"""Searches for one request. Each leaves out all that was refused before."""


F = TypeVar("F", bound=Callable[..., None])
AT_ONCE = 200
"""Erasures of a list that hold the lock together, and wait for a store together."""
_SILENT = (
    f"weaver predicts no hits until the engine reports one: {SILENT} in a row were predicted and"
    " reported as 0. Perhaps something that varies, such as the question, stands before the chunks"
    " in your prompt. `weaver doctor` looks for other causes."
)


def _atomic(method: F) -> F:
    """Run one of the planner's methods as one change of its state."""
    return cast("F", lambda self, *a, **k: self.state.change(partial(method, self, *a, **k)))


class Planner:
    """Serving, `plan`, `replay` and the benchmarks all run this. It works on integer keys."""

    def __init__(
        self, settings: Settings, faults: Faults | None = None, cutter: "Cutter | None" = None
    ) -> None:
        faults = faults or Faults()
        self.state = State(settings, faults)
        self.excerpts = Excerpts(settings, faults, cutter) if settings.cuts else None

    def plan(
        self,
        request: Request,
        *,
        record: bool,
        order: Sequence[int] | None = None,
        avoid: Sequence[str] = (),
        permit: _Permit | None = None,
        window: float = math.inf,
        trim: Trim = AS_SET,
    ) -> Decision:
        """Choose a replica that is not in `avoid`, and an order unless one is given; then cut.

        A chosen order may bridge by spares, or by chunks that `permit` accepts, up to `window`
        tokens in all. A given order of n ranks sends the first n chunks.
        """
        spec = self.state.cluster.spec
        retrieved = request
        free = order is None
        earlier = None
        keep = spec.keep and trim.rank(spec.keep)
        count = keep if order is None else len(order)
        proposed = None
        if self.excerpts and trim.given is None:
            whole = max(trim.rank(self.state.settings.never_cut), spec.pin)
            shares, proposed = self.excerpts.propose(request, whole, count)
            request = replace(request, shares=shares)
        full = request
        request = without_spares(full, count)
        if free and self.excerpts and request.shares:
            earlier = self.excerpts.earlier(request)
            order = earlier.order if earlier else None
        bridge = None
        if spec.bridge:
            self.see(full.context[0], full.keys, full.ids)
            if permit and order is None:  # it is asked between searches, while the lock is free
                search = partial(self.state.change, self._bridge, request, avoid, window)
                bridge = _first_permitted(search, permit)
        if request is not full and order is None:
            bridge = self.state.change(self._spare, full, request, bridge, avoid, window)
        if not (request.shares or trim.given):
            return self.state.change(self._decide, retrieved, request, bridge, order, avoid, record)

        draft = self.state.change(self._decide, retrieved, request, bridge, order, avoid, False)
        draft.cuts = trim.given or self._cut(draft, proposed, earlier, trim, free)
        return self.state.change(self._settle, draft, record)

    def see(self, scope: Hashable, keys: Sequence[int], ids: Sequence[int | None]) -> None:
        """Note the text that each id has now, so that no bridge adds an older one."""
        with self.state.guard.lock:
            self.state.cluster.versions.see(scope, keys, ids)

    def any_replica(self, avoid: Sequence[str] = ()) -> str | None:
        """Name a replica for a request that is not planned."""
        with self.state.guard.lock:
            return self.state.cluster.router.rotate(avoid)

    @_atomic
    def record(self, decision: Decision) -> None:
        self._record(decision)

    @_atomic
    def observe(
        self,
        decision: Decision,
        reported: int | None,
        prompt: int | None = None,
        first_token: float | None = None,
    ) -> None:
        if decision.state == "observed":
            return
        self._record(decision)  # a report shows that it was sent
        decision.state = "observed"
        decision.reported = reported
        decision.reported_prompt = prompt
        decision.first_token = first_token
        replica = self.state.cluster.replicas[decision.replica]
        record = decision.record
        if reported is not None and record is not None and self.state.cluster.owns(record):
            was_silent = replica.feedback.silent
            decision.missed = replica.feedback.observe(
                replica.cache, record, decision.predicted, reported, decision.followed()
            )
            if replica.feedback.silent and not was_silent:
                self.state.later.append(partial(logger.warning, _SILENT))
        self.state.tell("observed", decision, replica.cache)

    @_atomic
    def cancel(self, decision: Decision) -> None:
        if decision.state == "recorded":
            decision.state = "cancelled"
            self._take_back(decision)

    @_atomic
    def amend(self, decision: Decision, counted: Request, prompt: FullPrompt | None) -> None:
        """Put a request whose lengths were counted in the place of its recorded estimate."""
        if decision.record is not None and decision.state != "cancelled":
            self._take_back(decision)
            decision.request = counted
            decision.prompt = prompt
            self._insert(decision)

    def forget(self, *changes: Erasure | Restarted) -> None:
        for start in range(0, len(changes), AT_ONCE):
            self.state.change(self._forget, changes[start : start + AT_ONCE])

    def _forget(self, changes: Sequence[Erasure | Restarted]) -> None:
        for change in changes:
            self.state.apply(change)
            self.state.tell("forgot", change)

    def _bridge(
        self, request: Request, avoid: Sequence[str], window: float, refused: set[int]
    ) -> Bridge | None:
        index = self.state.cluster.pick(request, None, avoid)  # as for a mere order
        found = self.state.cluster.replicas[index].bridge(request, window, refused)
        return found and found._replace(replica=index)

    def _spare(
        self,
        full: Request,
        wanted: Request,
        bridge: Bridge | None,
        avoid: Sequence[str],
        window: float,
    ) -> Bridge | None:
        index = bridge.replica if bridge else self.state.cluster.pick(wanted, None, avoid)
        replica = self.state.cluster.replicas[index]
        found = replica.cheaper(replica.spare(full, len(wanted.keys), window), bridge)
        return found and found._replace(replica=index)

    def _cut(
        self,
        draft: Decision,
        proposed: Cuts | None,
        earlier: EarlierPlan | None,
        trim: Trim,
        free: bool,
    ) -> Cuts:
        """What was cut for the same request is cut again, even if it has been cached since."""
        assert self.excerpts is not None
        request = draft.request
        ranks = set(cuts.uncached(request, draft.order, draft.claimed))
        if proposed and free:
            ranks -= self.state.change(self._investments, draft, ranks)
        if earlier:
            ranks.update(earlier.ranks)
        if proposed is None:
            texts = request.texts[: len(request.shares)]
            proposed = self.excerpts.cut(request.query or "", texts, sorted(ranks))
        made = {r: spans for r, spans in proposed.items() if r in ranks and trim.accept(r, spans)}
        if made and free:
            pin = min(self.state.cluster.spec.pin, len(request.shares))
            draft.order = cuts.cut_last(draft.order, made, pin)
            if not request.added:  # else each chunk that it adds must be allowed again
                self.excerpts.remember(request, draft.order, sorted(ranks))
        return made

    def _investments(self, draft: Decision, ranks: set[int]) -> set[int]:
        """No other request gains from a chunk that follows a conversation, or is never cached."""
        replica = self.state.cluster.replicas[draft.replica]
        request = draft.request
        if request.history or replica.feedback.silent or not replica.cache.can_cache(request):
            return set()
        return cuts.investments(request, draft.order, ranks, replica.policy.demand)

    def _settle(self, draft: Decision, record: bool) -> Decision:
        replica = self.state.cluster.replicas[draft.replica]
        if draft.cuts:
            request = cuts.shortened(draft.request, draft.order, draft.cuts)
            draft.request = replica.cache.with_breakpoints(request, draft.order)
        return self._predict(draft, replica, record)

    def _decide(
        self,
        retrieved: Request,
        request: Request,
        bridge: Bridge | None,
        order: Sequence[int] | None,
        avoid: Sequence[str],
        record: bool,
    ) -> Decision:
        cluster = self.state.cluster
        index = bridge.replica if bridge else cluster.pick(request, order, avoid)
        replica = cluster.replicas[index]
        replica.cache.advance(request.time)
        if bridge and replica.bridges.holds(bridge):
            request, order = bridge.request, bridge.order
        order = replica.order(request) if order is None else list(order)
        request = replica.cache.with_breakpoints(request, order)
        decision = Decision(retrieved, request, order, index, self.state.erasures.count)
        return self._predict(decision, replica, record)

    def _predict(self, decision: Decision, replica: Replica, record: bool) -> Decision:
        decision.predicted = replica.cache.hit(decision.request, decision.order)
        decision.claimed = 0 if replica.feedback.silent else decision.predicted
        if record:
            decision.state = "recorded"
            self._insert(decision)
        return decision

    def _record(self, decision: Decision) -> None:
        """Predict again, since other requests may have come since the plan."""
        if decision.state in ("planned", "cancelled"):
            replica = self.state.cluster.replicas[decision.replica]
            replica.cache.advance(time.monotonic())
            self._predict(decision, replica, record=True)

    def _insert(self, decision: Decision) -> None:
        cluster = self.state.cluster
        kept = self.state.erasures.spared(decision.request, decision.order, decision.erasures)
        decision.record = cluster.record(decision.replica, *kept) if kept else None
        self.state.tell("recorded", decision, cluster.replicas[decision.replica].cache)

    def _take_back(self, decision: Decision) -> None:
        if decision.record is not None:
            self.state.cluster.cancel(decision.replica, decision.record)
        self.state.tell("cancelled", decision)


def _first_permitted(search: Callable[[set[int]], Bridge | None], permit: _Permit) -> Bridge | None:
    verdicts: dict[Candidate, bool] = {}
    refused: set[int] = set()
    for _ in range(ATTEMPTS):
        bridge = search(refused)
        if bridge is None:
            break
        for each in bridge.added:
            if each not in verdicts:
                verdicts[each] = permit(each)
        if all(map(verdicts.__getitem__, bridge.added)):
            return bridge
        refused = {each.key for each, verdict in verdicts.items() if not verdict}
    return None

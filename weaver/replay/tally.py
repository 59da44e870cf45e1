"""A trace's requests through the planner that also serves, and the tally of their cost."""

import functools
import math
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from weaver.core.caches.model import Charge
from weaver.core.request import Request
from weaver.excerpts.cutter import Cutter
from weaver.planner.decision import Decision
from weaver.planner.planner import Planner
from weaver.replay.report import Outcome, Spread, share_saved
from weaver.settings import Settings


def planner_for(settings: Settings, **changes: Any) -> Planner:
    """Return a planner for one engine. The default window and age are cautious guesses, so a
    trace obeys only those that are given.
    """
    unset = {"window_tokens", "max_age"} - settings.model_fields_set
    own = settings.but(**{"replicas": (), **dict.fromkeys(unset, math.inf), **changes})
    return Planner(own, cutter=_cutter(own.excerpt, own.scorer) if own.cuts else None)


_cutter = functools.lru_cache(1)(Cutter)
"""Planners that run side by side share one, with its model and its sentences."""


def as_retrieved(settings: Settings) -> Settings:
    """Return the settings that send each prompt as it would be without weaver."""
    return settings.but(policy="retrieval", pin=0, excerpt=1)


def serve(planner: Planner, request: Request, order: Sequence[int] | None = None) -> Decision:
    """Plan and record a trace's request, whose caller is taken to be allowed to read anything."""
    return planner.plan(request, record=True, order=order, permit=lambda _: True)


def charge(planner: Planner, decision: Decision) -> Charge:
    cache = planner.state.cluster.replicas[decision.replica].cache
    return cache.charge(decision.request, decision.order, decision.predicted)


class Histogram(Counter[int]):
    """Exact percentiles of whole numbers, in room that does not grow with their count."""

    def sum(self) -> int:
        return sum(value * times for value, times in self.items())

    def percentile(self, share: float) -> float:
        values = sorted(self)
        ends = list(accumulate(map(self.__getitem__, values)))
        place = share * (ends[-1] - 1)
        low, high = (values[bisect_right(ends, min(int(place) + n, ends[-1] - 1))] for n in (0, 1))
        return low + (high - low) * (place % 1)

    def spread(self) -> Spread:
        figures = self.sum() / self.total(), *map(self.percentile, (0.5, 0.95, 0.99))
        return Spread(*(round(figure, 2) for figure in figures))


class Tally:
    """One planner, with a cache of its own."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self.computed, self._shifts, self.microseconds = Histogram(), Histogram(), Histogram()
        self.prompt, self.cost = 0, 0.0

    def run(self, requests: Iterable[Request]) -> list[int]:
        """Plan and serve `requests`. Return the tokens that each computes."""
        return list(map(self.serve, requests))

    def serve(self, request: Request, order: Sequence[int] | None = None) -> int:
        start = time.perf_counter_ns()
        decision = serve(self._planner, request, order)
        self.microseconds[(time.perf_counter_ns() - start) // 1000] += 1
        computed, cost = charge(self._planner, decision)
        self.computed[computed] += 1
        self._shifts[decision.order.index(0) if decision.order else 0] += 1
        self.prompt += decision.request.prompt_tokens
        self.cost += cost
        return computed

    def hit_rate(self) -> float:
        return share_saved(self.prompt, self.computed.sum())

    def saving(self, baseline: "Tally") -> float:
        return share_saved(baseline.computed.sum(), self.computed.sum())

    def outcome(self, baseline: "Tally") -> Outcome:
        return Outcome(
            self.saving(baseline),
            share_saved(baseline.computed.percentile(0.5), self.computed.percentile(0.5)),
            self.hit_rate(),
            round(self.prompt / baseline.prompt, 3) if baseline.prompt else 1.0,
            share_saved(baseline.cost, self.cost),
            self.computed.spread(),
            round(1 - self._shifts[0] / self._shifts.total(), 4),
            self._shifts.spread(),
            self.microseconds.spread(),
        )

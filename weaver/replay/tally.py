"""What a trace costs, by the planner that also serves, and the least that it could."""

import functools
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, cycle
from time import perf_counter_ns
from typing import Any

import numpy as np

from weaver.core.batch import Numbering, Overlaps
from weaver.core.caches.model import Charge
from weaver.core.request import BreakpointLimits, Request
from weaver.excerpts.cutter import Cutter
from weaver.planner.plan import Decision
from weaver.planner.planner import Planner
from weaver.replay.report import Bill, BillTerms, Moment, Outcome, Routing, Spread, share_saved
from weaver.replay.trace import RESTART, Clock
from weaver.settings import Settings

_POINTS = 64
"""Of a timeline, at most. Then every other one is dropped."""
_cutter = functools.lru_cache(1)(Cutter)
"""Planners that run side by side share one, with its model and its sentences."""


def planner_for(settings: Settings, **changes: Any) -> Planner:
    """Return a planner for one engine. The default window and age are cautious guesses, so a
    trace obeys only those that are given.
    """
    unset = {"window_tokens", "max_age"} - settings.model_fields_set
    own = settings.but(**{"replicas": (), **dict.fromkeys(unset, math.inf), **changes})
    return Planner(own, cutter=_cutter(own.excerpt, own.scorer) if own.cuts else None)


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
        self.computed = Histogram()
        self.microseconds = Histogram()
        self._shifts = Histogram()
        self.prompt = 0
        self.cost = 0.0

    def run(self, requests: Iterable[Request]) -> list[int]:
        """Plan and serve `requests`. Return the tokens that each computes."""
        return list(map(self.serve, requests))

    def serve(self, request: Request, order: Sequence[int] | None = None) -> int:
        start = perf_counter_ns()
        decision = serve(self._planner, request, order)
        self.microseconds[(perf_counter_ns() - start) // 1000] += 1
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


class Timeline:
    """The savings as the trace goes on, and whether its times are in order."""

    def __init__(self) -> None:
        self.requests = self._rises = self._falls = self._restarts = 0
        self._step = 1
        self._totals: dict[str, int] = {}
        self._moments: list[Moment] = []
        self._clock = Clock()
        self._timed = True

    def add(self, times: Sequence[float | None], costs: Mapping[str, Sequence[int]]) -> None:
        start = 0
        for end, time in enumerate(times, 1):
            self._tick(time)
            self.requests += 1
            on_point = self.requests % self._step == 0
            if on_point or end == len(times):
                for name, some in costs.items():
                    self._totals[name] = self._totals.get(name, 0) + sum(some[start:end])
                start = end
            if on_point:
                self._moments.append(self._now())
                if len(self._moments) == _POINTS:
                    self._moments = self._moments[1::2]
                    self._step *= 2

    @property
    def backwards(self) -> bool:
        return self._falls > 2 * self._rises

    @property
    def shuffled(self) -> bool:
        """Files that were joined restart a few times; rows in no order do so all the time."""
        return self._restarts > max(2, self.requests / 20)

    def moments(self) -> list[Moment]:
        moments = self._moments + ([self._now()] if self.requests % self._step else [])
        if self._timed and self._clock.elapsed and not self.backwards:
            return moments
        return [Moment(moment.requests, None, moment.savings) for moment in moments]

    def _now(self) -> Moment:
        before = self._totals["retrieval"]
        savings = {name: share_saved(before, total) for name, total in self._totals.items()}
        return Moment(self.requests, round(self._clock.elapsed, 3), savings)

    def _tick(self, time: float | None) -> None:
        if time is None:
            self._timed = False
            return
        if self._clock.previous is not None:
            self._rises += time > self._clock.previous
            self._falls += time < self._clock.previous
            self._restarts += time < self._clock.previous - RESTART
        self._clock.tick(time)


class _Way:
    """Either one planner chooses among all replicas, or each has a planner and they take turns."""

    def __init__(self, planners: list[Planner], replicas: int) -> None:
        self._turns = cycle(enumerate(planners))
        self.requests = [0] * replicas
        self.computed = [0] * replicas
        self.prompt = 0

    def serve(self, request: Request, order: Sequence[int] | None = None) -> None:
        turn, planner = next(self._turns)
        decision = serve(planner, request, order)
        self.requests[turn + decision.replica] += 1
        self.computed[turn + decision.replica] += charge(planner, decision).computed
        self.prompt += decision.request.prompt_tokens


class Fleet:
    """Where the order is chosen apart from the replica, one planner knows all that was sent. The
    router by prefix knows each replica's cache exactly, and has the joint choice's limit on load.
    """

    def __init__(self, settings: Settings) -> None:
        names = settings.replicas
        blind = as_retrieved(settings)
        each = max(settings.cache_tokens, settings.offload_tokens)
        self._orders = planner_for(settings, cache_tokens=each * len(names))
        planners = {
            way: [planner_for(blind) for _ in names] for way in ("retrieval", "round_robin")
        }
        planners["by_prefix"] = [planner_for(blind, replicas=names)]
        planners["joint"] = [planner_for(settings, replicas=names)]
        self._ways = {way: _Way(some, len(names)) for way, some in planners.items()}

    def run(self, requests: Iterable[Request]) -> None:
        plain, turns, prefix, joint = self._ways.values()
        for request in requests:
            ordered = serve(self._orders, request)
            plain.serve(request)
            turns.serve(ordered.request, ordered.order)
            prefix.serve(ordered.request, ordered.order)
            joint.serve(request)

    def outcomes(self) -> dict[str, Routing]:
        before = sum(next(iter(self._ways.values())).computed)
        return {
            name: Routing(
                share_saved(before, sum(way.computed)),
                share_saved(way.prompt, sum(way.computed)),
                *(round(max(n) * len(n) / (sum(n) or 1), 3) for n in (way.requests, way.computed)),
            )
            for name, way in self._ways.items()
        }


def marked_throughout(request: Request) -> Request:
    """The usual way with a hosted API: cache markers after the head and after the last chunk."""
    places = 0, len(request.history) + len(request.keys)
    return replace(request, limits=BreakpointLimits(free=0, given=places))


def bill_of(settings: Settings, before: Tally, after: Tally, usual: Tally) -> Bill | None:
    if (rules := settings.rules) is None:
        return None

    def money(tokens: float) -> float:
        return round(tokens * settings.input_price / 1e6, 6)

    figures = rules.read, rules.write, rules.minimum, rules.seconds, rules.delay, rules.step
    return Bill(
        settings.engine,
        BillTerms(settings.input_price, *figures),
        no_caching=money(before.prompt),
        mark_all=money(usual.cost) if rules.markers else None,
        retrieval=money(before.cost),
        weaver=money(after.cost),
    )


class RecurrenceBound:
    """The cost if a scope computed each chunk once, wherever it stood. Ordering cannot reach it."""

    def __init__(self) -> None:
        self.computed = 0
        self._seen: dict[Hashable, set[int | None]] = {}

    def add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            seen = self._seen.setdefault(request.context[0], set())
            self.computed += request.tail
            chunks = zip(request.keys, request.lengths, strict=True)
            for key, length in ((None, request.head), *request.history, *chunks):
                if key not in seen:
                    seen.add(key)
                    self.computed += length


def spanning_tree(requests: Sequence[Request], block: int) -> int:
    """Return a floor under the tokens computed, for any order of chunks and of requests.

    Even if the cache never evicts, a prompt reuses no more than it shares with one earlier prompt.
    Those links make a forest, so all reuse weighs no more than the overlaps' heaviest such tree.
    """
    numbering = Numbering()
    flat = [request.flattened(())[0] if request.history else request for request in requests]
    sets = [numbering(request.context, request.keys, request.lengths) for request in flat]
    overlaps = Overlaps(sets, numbering.weights)
    links = np.zeros(len(sets))
    waiting = np.ones(len(sets), bool)
    started = set()
    computed = 0
    for _ in sets:  # Prim's algorithm
        this = int(links.argmax())
        request = flat[this]
        computed += request.prompt_tokens
        if request.context in started:
            computed -= (request.head + min(int(links[this]), request.tokens)) // block * block
        started.add(request.context)
        links[this] = -1
        waiting[this] = False
        np.maximum(links, overlaps.shared(sets[this]), out=links, where=waiting)
    return computed

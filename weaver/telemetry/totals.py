"""Counts requests and tokens, in all and for each arm of a holdout."""

from dataclasses import fields
from functools import partial

from weaver.core.caches.hosted import HostedCache
from weaver.core.caches.model import CacheModel
from weaver.core.feedback import CLOSE
from weaver.planner.aside import WARM_UP
from weaver.planner.listener import Later, Listener
from weaver.planner.plan import Decision
from weaver.planner.stats import Arm, Stats
from weaver.settings import Settings
from weaver.support.faults import logger
from weaver.telemetry.baseline import followed

ENOUGH = 0.25
"""The part of the cache that a warm-up should replace."""
_UNREPORTED = 200
_BLIND = (
    f"weaver's holdout measures no tokens: none of {_UNREPORTED} requests had a report of those"
    " that were cached. Pass each reply to observe; `weaver doctor` checks that the engine reports."
)
_COLD = (
    "weaver's holdout may overstate the saving: a warm-up ended while most of the engine's cache"
    " still held the other arm's prompts. Raise holdout_seconds, unless that hour was a quiet one."
)


class Totals(Listener):
    def __init__(self) -> None:
        self._stats = Stats()

    def recorded(self, decision: Decision, cache: CacheModel | None, sign: int = 1) -> None:
        stats = self._stats
        request = decision.request
        order = decision.order
        stats.requests += sign
        if request.added:
            stats.bridged += sign
            stats.added_tokens += sign * sum(request.lengths[-request.added :])
            order = [rank for rank in order if rank < len(order) - request.added]
        if request.uncut:
            stats.cut += sign
            stats.cut_tokens += sign * max(request.uncut.tokens - request.tokens, 0)
        if decision.phase.aside:
            stats.aside += sign
        if order != sorted(order):
            stats.reordered += sign
        stats.predicted_prompt_tokens += sign * request.prompt_tokens
        stats.predicted_cached_tokens += sign * decision.claimed

    def cancelled(self, decision: Decision) -> None:
        self.recorded(decision, None, sign=-1)
        self._stats.cancelled += decision.state == "cancelled"

    def observed(self, decision: Decision, cache: CacheModel) -> None:
        stats = self._stats
        reported = decision.reported
        if reported is None:
            stats.unknown += 1
            return
        stats.observed += 1
        stats.accurate += abs(reported - decision.claimed) <= max(cache.tree.block, CLOSE)
        stats.missed += decision.missed
        stats.reported_cached_tokens += reported
        stats.predicted_for_observed += decision.claimed

    def add_to(self, stats: Stats) -> None:
        add(stats, self._stats)


def add(total: Stats, part: Stats) -> Stats:
    for each in fields(Stats):
        setattr(total, each.name, getattr(total, each.name) + getattr(part, each.name))
    return total


class Experiment(Listener):
    def __init__(self, settings: Settings) -> None:
        self._woven, self._held_out = Arm(), Arm()
        self._warm_up = WARM_UP * settings.holdout_seconds
        self._requests = self._computed = self._reports = 0
        self._last_woven: dict[int, int] = {}  # the number of that insert, for each replica
        self._warned = False

    def recorded(self, decision: Decision, cache: CacheModel) -> Later:
        self._requests += 1
        self._computed += decision.request.prompt_tokens - decision.predicted
        if not decision.phase.aside:
            self._last_woven[decision.replica] = cache.tree.inserts
        if self._requests == _UNREPORTED and not self._reports:
            return partial(logger.warning, _BLIND)
        if decision.phase == ("holdout", True) and not self._warned:
            since = self._last_woven.pop(decision.replica, None)
            if since is not None and not self._is_warm(cache, cache.tree.inserts - since):
                self._warned = True
                return partial(logger.warning, _COLD)
        return None

    def observed(self, decision: Decision, cache: CacheModel) -> None:
        self._reports += decision.reported is not None
        if not decision.phase.measured or (baseline := followed(decision)) is None:
            return
        arm = self._held_out if decision.phase.aside else self._woven
        if decision.first_token is not None:
            arm.timed += 1
            arm.first_token_seconds += decision.first_token
        if (cached := decision.reported) is not None:
            arm.requests += 1
            arm.prompt_tokens += max(
                decision.reported_prompt or decision.request.prompt_tokens, cached
            )
            arm.cached_tokens += cached
            arm.baseline_tokens += baseline.baseline

    def add_to(self, stats: Stats) -> None:
        stats.woven += self._woven
        stats.held_out += self._held_out

    def _is_warm(self, cache: CacheModel, inserts: int) -> bool:
        """The inserts are those of all workers that share a store."""
        if isinstance(cache, HostedCache):
            return self._warm_up >= cache.rules.seconds
        return inserts * self._computed / self._requests >= ENOUGH * cache.tree.capacity

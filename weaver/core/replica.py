"""One engine, as weaver models it: its cache, and how a request is laid out for that cache."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from itertools import filterfalse

from weaver.core.bridge import Bridge, Bridges, Candidates, LatestKeys
from weaver.core.caches import new_cache
from weaver.core.cuts import bridge_of_spares, without_spares
from weaver.core.feedback import Feedback
from weaver.core.policies import Policy
from weaver.core.request import Erasure, Request, Tie
from weaver.core.search import cheapest_path
from weaver.core.spec import Spec


class Replica:
    def __init__(self, spec: Spec, policy: Policy, versions: LatestKeys) -> None:
        self.cache = new_cache(spec)
        self.policy = policy
        self._pin = spec.pin
        self.feedback = Feedback()
        self._spec = spec
        self.candidates = Candidates(versions)
        self.bridges = Bridges(self.cache, self.candidates, spec)
        if spec.bridge:  # else there are never any candidates, and no object is kept
            self.cache.tree.index = self.candidates

    def order(self, request: Request) -> list[int]:
        """Return every rank once, in prompt order. The pinned ones end it, the best one last."""
        size = len(request.keys)
        pin = self._pin and min(self._pin, size)
        ranks = range(pin, size)
        order = self._start(request) if self.cache.can_cache(request) else [*ranks]
        if request.ties and not pin:
            return self._tied(request, order)
        if len(order) < size - pin:
            rest = [*filterfalse({*order}.__contains__, ranks)] if order else [*ranks]
            order = self.policy.finish(self.cache, request, order, rest)
        if pin:
            order.extend(reversed(range(pin)))
        return order

    def match(self, request: Request, order: Sequence[int] | None) -> int:
        """Return the tokens that the tree has of that order, or else of the one it would choose."""
        if order is None:
            if self.cache.tree.start(request) is None:
                return self.cache.tree.match(request, ())
            order = self._start(request) or range(self._pin, len(request.keys))
        return self.cache.tree.match(request, order)

    def bridge(self, request: Request, window: float, refused: Container[int]) -> Bridge | None:
        """Return the cheapest bridge, if it is expected to cost less than any mere order."""
        if self.feedback.silent:
            return None
        self.cache.advance(request.time)
        found = self.bridges.cheapest(
            request, self._start(request), self.feedback.trust, window, refused
        )
        return found if found and self._pays(found, request) else None

    def spare(self, request: Request, keep: int, window: float) -> Bridge | None:
        """Return a bridge by the chunks past the first `keep`, if one pays."""
        if self.feedback.silent or not self.policy.weighs:
            return None
        self.cache.advance(request.time)
        shares = [*(request.shares or [1] * keep)[:keep], *[0] * (len(request.keys) - keep)]
        pin, window = min(self._pin, keep), min(window, self._spec.window_tokens)
        path = self._path(request, shares, pin, window)
        found = bridge_of_spares(request, keep, path, pin)
        return found if found and self._pays(found, without_spares(request, keep)) else None

    def cheaper(self, one: Bridge | None, other: Bridge | None) -> Bridge | None:
        if one is None or other is None:
            return one or other
        return min(one, other, key=lambda each: self._cost(each.request, each.order))

    def forget(self, erasure: Erasure) -> set[int]:
        """Return the keys that the erasure names."""
        keys = self.candidates.forget(erasure)
        for key in keys:  # as the tree does, where it still knows the id
            self.cache.tree.forget(Erasure(key, None, erasure.scope))
        return keys | self.cache.tree.forget(erasure)

    def _tied(self, request: Request, path: Sequence[int]) -> list[int]:
        """The policy orders each free group by its first chunk. The others follow, as ranked."""
        groups = _groups_of(request.ties)
        start = _allowed_start(path, groups)
        placed = set(start)
        rest = [first for first in groups if first not in placed]
        free = [first for first in rest if request.ties[first] is not Tie.STAYS]
        staying = [first for first in rest if request.ties[first] is Tie.STAYS]
        lengths = [0] * len(request.keys)
        for first, group in groups.items():
            lengths[first] = sum(request.lengths[rank] for rank in group)
        whole = replace(request, lengths=lengths)
        firsts = self.policy.finish(self.cache, whole, [n for n in start if n in groups], free)
        return [rank for first in (*firsts, *staying) for rank in groups[first]]

    def _start(self, request: Request) -> list[int]:
        pin = self._pin and min(self._pin, len(request.keys))
        if request.shares and self.policy.weighs:
            return self._path(request, request.shares, pin, math.inf)
        return self.policy.start(self.cache, request, pin)

    def _path(
        self, request: Request, shares: Sequence[float], pin: int, window: float
    ) -> list[int]:
        cost = self._spec.cost
        trust = self.feedback.trust
        return cheapest_path(self.cache, request, shares, pin, cost, trust, window)

    def _pays(self, bridge: Bridge, request: Request) -> bool:
        """Where a path in the tree need not hit, weigh the bridge against a mere order."""
        if self.cache.holds_every_path:
            return True
        return self._cost(bridge.request, bridge.order) < self._cost(request, self.order(request))

    def _cost(self, request: Request, order: Sequence[int]) -> float:
        request = self.cache.with_breakpoints(request, order)
        return self.cache.charge(request, order, self.cache.hit(request, order)).cost


def _groups_of(ties: Sequence[Tie]) -> dict[int, list[int]]:
    """Return the ranks that stay together, by the first of them."""
    groups: dict[int, list[int]] = {}
    for rank, tie in enumerate(ties):
        if tie is not Tie.FOLLOWS or not groups:
            groups[rank] = []
        groups[next(reversed(groups))].append(rank)
    return groups


def _allowed_start(path: Sequence[int], groups: Mapping[int, list[int]]) -> list[int]:
    """Return as much of a cached path as the groups allow, with its last group completed."""
    start: list[int] = []
    while len(start) < len(path):
        first = path[len(start)]
        if first not in groups:
            break
        start += groups[first]
        if start != list(path[: len(start)]):
            break
    return start

"""A trace over several replicas: the ways to choose an order and a replica."""

from collections.abc import Iterable, Sequence
from itertools import cycle

from weaver.core.request import Request
from weaver.planner.planner import Planner
from weaver.replay.report import Routing, share_saved
from weaver.replay.tally import as_retrieved, charge, planner_for, serve
from weaver.settings import Settings


class _Way:
    """Either one planner chooses among all replicas, or each has a planner and they take turns."""

    def __init__(self, planners: list[Planner], replicas: int) -> None:
        self._turns = cycle(enumerate(planners))
        self.requests, self.computed, self.prompt = [0] * replicas, [0] * replicas, 0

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
        names, blind = settings.replicas, as_retrieved(settings)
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

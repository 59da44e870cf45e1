"""A trace over several replicas: the ways to choose an order and a replica."""

from collections.abc import Iterable, Sequence

from weaver.core.policies import Policy
from weaver.core.replicas import Replicas
from weaver.core.request import Request
from weaver.replay.cache import to_compute
from weaver.replay.report import Routing, share_saved
from weaver.settings import Settings


class _Way:
    def __init__(self, replicas: Replicas) -> None:
        self.replicas = replicas
        self.requests, self.computed = [0] * len(replicas.names), [0] * len(replicas.names)
        self.prompt = 0

    def serve(self, index: int, request: Request, order: Sequence[int]) -> None:
        self.requests[index] += 1
        self.computed[index] += to_compute(self.replicas.policies[index].tree, request, order)
        self.prompt += request.prompt_tokens
        self.replicas.record(index, request, order)


class Fleet:
    """Where the order is chosen apart from the replica, one planner knows all that was sent. The
    router by prefix knows each replica's cache exactly, and has the joint choice's limit on load.
    """

    def __init__(self, settings: Settings) -> None:
        names, size, block = settings.replicas, settings.cache_tokens, settings.block_size
        whole = settings.model_copy(update={"cache_tokens": size * len(names)})
        self._planner = whole.new_policy(True)
        blind = "retrieval", "round_robin", "by_prefix"
        self._ways = {way: _Way(Replicas(lambda: Policy(size, block, 0), names)) for way in blind}
        self._ways["joint"] = _Way(Replicas(lambda: settings.new_policy(True), names))

    def run(self, requests: Iterable[Request]) -> None:
        plain, turns, prefix, joint = self._ways.values()
        for request in requests:
            plain.serve(plain.replicas.rotate(), request, range(len(request.keys)))
            self._planner.record(*(chosen := self._planner.choose(request)))
            turns.serve(turns.replicas.rotate(), *chosen)
            prefix.serve(prefix.replicas.pick(*chosen), *chosen)
            index = joint.replicas.pick(request)
            joint.serve(index, *joint.replicas.policies[index].choose(request))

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

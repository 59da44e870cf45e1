"""Bridging: a cached path may pass through chunks that the request did not retrieve."""

from collections.abc import Container
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from weaver.core.candidates import Candidate, Candidates
from weaver.core.request import Request
from weaver.core.search import BUDGET, rank_masks, take_rank
from weaver.core.spec import Spec
from weaver.core.tree import Node, Tree

STARTS = 128
"""Nodes from which one search starts: the newest of each chunk, in equal shares."""

Walk = tuple[int, int]
"""The extra tokens on the way to a node, and a bit mask of the ranks that are not on it."""


class Bridge(NamedTuple):
    request: Request  # with the added chunks after the retrieved ones
    order: list[int]
    added: list[Candidate]
    replica: int = 0


@dataclass(frozen=True, slots=True)
class Bridges:
    """Finds bridges in one replica's tree."""

    tree: Tree
    candidates: Candidates
    spec: Spec

    def cheapest(
        self, request: Request, cached: int, trust: float, window: float, refused: Container[int]
    ) -> Bridge | None:
        """Return the cheapest bridge, if it should cost less than an order that hits `cached`.

        A path ends at a retrieved chunk. So start from those, and walk up to the root.
        """
        total, head, block = request.prompt_tokens, request.head, self.tree.block
        spec, candidates, ranks = self.spec, self.candidates, rank_masks(request.keys)
        room = min(spec.bridge * sum(request.lengths), min(window, spec.window_tokens) - total)
        if (root := self.tree.start(request)) is None or room < 1:
            return None
        entries, since = candidates.by_key.get(request.context, {}), request.time - spec.max_age
        price, farthest = spec.cost.expected, request.tokens + room
        best, least, gain = None, price(total, cached, trust), cached - head
        walks: dict[Node, Walk | None] = {root: (0, -1 << spec.pin)}
        usable: dict[int, int | None] = {}  # the lengths of those that may be added
        for key in ranks:
            if key not in entries or len(walks) > BUDGET + len(ranks):
                continue
            for end in islice(reversed(entries[key].nodes), STARTS // len(ranks) + 1):
                if not gain < end.reach <= farthest:
                    continue
                path, node = [], end
                while node not in walks and node.parent is not None:
                    path.append(node)
                    node = node.parent
                walk = walks.get(node)  # none, if the path is not below this request's history
                for step in reversed(path):
                    if walk is not None:
                        extra, free = walk
                        if (mask := ranks.get(step.key)) is not None:
                            mask &= free  # else it is pinned, or on the path already
                            walk = (extra, free ^ (mask & -mask)) if mask else None
                        elif (extra := extra + step.reach - node.reach) > room:
                            walk = None
                        else:
                            if step.key not in usable:
                                found = candidates.usable(candidates.by_node[step], since)
                                usable[step.key] = found.length if found else None
                            length = step.reach - node.reach
                            fit = usable[step.key] == length and step.key not in refused
                            walk = (extra, free) if fit else None
                    walks[step], node = walk, step
                if walk is not None and walk[0] and end.reach - walk[0] > gain:
                    cost = price(total + walk[0], (head + end.reach) // block * block, trust)
                    if cost < least:
                        best, least = end, cost
        return None if best is None else self._along(request, best.path_from(root))

    def holds(self, bridge: Bridge) -> bool:
        """Tell whether all that a bridge found earlier adds may still be sent."""
        entries = self.candidates.by_key.get(bridge.request.context, {})
        since = bridge.request.time - self.spec.max_age
        return all(
            each.key in entries and self.candidates.usable(entries[each.key], since) is each
            for each in bridge.added
        )

    def _along(self, request: Request, path: list[Node]) -> Bridge:
        size = len(request.keys)
        ranks = rank_masks(request.keys, pin := min(self.spec.pin, size))
        order, added = [], list[Candidate]()
        for node in path:
            if ranks.get(node.key):
                order.append(take_rank(ranks, node.key))
            elif candidate := self.candidates.by_node[node].candidate:
                order.append(size + len(added))
                added.append(candidate)
        # The rest keeps its rank: a later request can bridge to any of it.
        order += sorted({*range(pin, size)}.difference(order))
        order += reversed(range(pin))
        longer = replace(
            request,
            keys=[*request.keys, *(each.key for each in added)],
            lengths=[*request.lengths, *(each.length for each in added)],
            ids=[*request.ids, *(each.id for each in added)],
            items=[*request.items, *(each.item for each in added)],
            added=len(added),
        )
        return Bridge(longer, order, added)

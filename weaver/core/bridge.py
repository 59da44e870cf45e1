"""Bridging: a cached path may pass through chunks that the request did not retrieve."""

from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

from cachetools import FIFOCache

from weaver.core.caches.model import CacheModel
from weaver.core.request import Context, Erasure, Request
from weaver.core.search import BUDGET, growth, ranks_of
from weaver.core.spec import Spec
from weaver.core.tree import MultiMap, Node

STARTS = 128
"""Nodes from which one search starts: the newest of each chunk, in equal shares."""
LOSS = 0.125
"""What a token that a cut leaves out is charged, since it may hold the answer. So where a bridge
costs about as much as the cuts that it avoids, the chunks go whole."""


@dataclass(slots=True, eq=False)  # one is made for every chunk, and a frozen one is slow to make
class Candidate:
    """A chunk as a retriever last returned it."""

    item: Any
    key: int
    id: int | None
    length: int
    time: float


@dataclass(slots=True, eq=False)
class _Places:
    context: Context
    nodes: dict[Node, None] = field(default_factory=dict)  # oldest first
    candidate: Candidate | None = None


class LatestKeys:
    """The latest text of each id, so that an outdated chunk is never added."""

    def __init__(self, size: int) -> None:
        self._keys: FIFOCache[tuple[Hashable, int], int] = FIFOCache(size)

    def see(self, scope: Hashable, keys: Sequence[int], ids: Sequence[int | None]) -> None:
        for id_, key in zip(ids, keys, strict=True):
            if id_ is not None and id_ != key:
                self._keys[scope, id_] = key

    def doubt(self, scope: Hashable, keys: Sequence[int], ids: Sequence[int | None]) -> None:
        """Take another worker's texts. They may be older than ours, so they can only disqualify."""
        for id_, key in zip(ids, keys, strict=True):
            if id_ is not None and self._keys.get((scope, id_), key) != key:
                del self._keys[scope, id_]

    def latest(self, scope: Hashable, id_: int) -> int | None:
        return self._keys.get((scope, id_))


class Candidates:
    """The chunks that a bridge could add: where each stands in the tree, and the object to send.

    An object is let go with the last node of its chunk and context.
    """

    def __init__(self, versions: LatestKeys) -> None:
        self.by_key: dict[Context, dict[int, _Places]] = {}
        self.by_node: dict[Node, _Places] = {}
        self._versions = versions
        self._by_id = MultiMap[_Places]()

    def keep(self, request: Request) -> None:
        """Hold what a recorded request retrieved. What was added to it gets no younger."""
        entries = self.by_key.get(request.context, {})
        for rank in range(len(request.items) - request.added):
            entry = entries.get(key := request.keys[rank])
            if entry and (entry.candidate is None or entry.candidate.time <= request.time):
                id_ = request.ids[rank]
                length = request.lengths[rank]
                self._hold(entry, Candidate(request.items[rank], key, id_, length, request.time))

    def usable(self, entry: _Places, since: float) -> Candidate | None:
        """Return the object, if it is that recent and its id is known to have no other text."""
        found = entry.candidate
        if found is None or found.time < since:
            return None
        if found.id is None or found.id == found.key:
            return found
        return found if self._versions.latest(entry.context[0], found.id) == found.key else None

    def forget(self, erasure: Erasure) -> set[int]:
        """Let go of the objects with that id, which the tree's nodes may no longer name."""
        entries = [entry for entry in self._by_id[erasure.id] if erasure.covers(entry.context)]
        keys = {entry.candidate.key for entry in entries if entry.candidate}
        for entry in entries:
            self._hold(entry, None)
        return keys

    def release(self) -> None:
        """Let go of every object, until it is retrieved again."""
        self._by_id = MultiMap()
        for entry in self.by_node.values():
            entry.candidate = None

    def add(self, nodes: list[Node]) -> None:
        for node in nodes:
            parent = node.parent
            if parent is None or parent.parent is None:  # a root
                continue
            context = self.by_node[parent].context if parent in self.by_node else parent.key
            entries = self.by_key.setdefault(context, {})
            if (entry := entries.get(node.key)) is None:
                entry = entries[node.key] = _Places(context)
            entry.nodes[node] = None
            self.by_node[node] = entry

    def remove(self, nodes: list[Node]) -> None:
        for node in nodes:
            if (entry := self.by_node.pop(node, None)) is None:
                continue
            del entry.nodes[node]
            if not entry.nodes:
                self._hold(entry, None)
                entries = self.by_key[entry.context]
                del entries[node.key]
                if not entries:
                    del self.by_key[entry.context]

    def _hold(self, entry: _Places, candidate: Candidate | None) -> None:
        old = entry.candidate.id if entry.candidate else None
        new = candidate.id if candidate else None
        entry.candidate = candidate
        if old != new:
            if old is not None:
                self._by_id.remove(old, entry)
            if new is not None:
                self._by_id.add(new, entry)


class Bridge(NamedTuple):
    request: Request  # with the added chunks after the retrieved ones
    order: list[int]
    added: list[Candidate]
    replica: int = 0


@dataclass(frozen=True, slots=True)
class Bridges:
    """Finds bridges in one replica's tree."""

    cache: CacheModel
    candidates: Candidates
    spec: Spec

    def cheapest(
        self,
        request: Request,
        plain: Sequence[int],
        trust: float,
        window: float,
        refused: Container[int],
    ) -> Bridge | None:
        """Return the cheapest bridge, if it should cost less than an order that starts as `plain`.

        A path ends at a retrieved chunk. So start from those, and walk up to the root.
        """
        total: float = request.prompt_tokens
        tree = self.cache.tree
        reach = self.cache.reach
        known = dict[Node, int]()
        head = request.head
        block = tree.block
        spec = self.spec
        candidates = self.candidates
        keys = dict.fromkeys(request.keys)
        room = min(spec.bridge * sum(request.lengths), min(window, spec.window_tokens) - total)
        if (root := tree.start(request)) is None or room < 1:
            return None
        entries = candidates.by_key.get(request.context, {})
        since = request.time - spec.max_age
        price = spec.cost.expected
        farthest = request.tokens + room
        usual = root.follow(request.keys[rank] for rank in plain)
        shares = request.shares and [share + LOSS * (1 - share) for share in request.shares]
        cached = min(tree.match(request, plain), (head + reach(usual, known)) // block * block)
        grown = growth(request, shares, plain) if shares else 0
        if shares:  # with all cut that can be
            total -= growth(request, shares, range(len(shares)))
        best = None
        least = price(total + grown, cached, trust)
        gain = cached - head - grown
        ranks = ranks_of(request, spec.pin)
        walks: dict[Node, float | None] = {root: 0}  # the tokens added on the way, if there is one
        usable: dict[int, int | None] = {}  # the lengths of those that may be added
        for key in keys:
            if key not in entries or len(walks) > BUDGET + len(keys):
                continue
            for end in islice(reversed(entries[key].nodes), STARTS // len(keys) + 1):
                if not gain < end.reach <= farthest:
                    continue
                path = []
                node = end
                while node not in walks and node.parent is not None:
                    path.append(node)
                    node = node.parent
                extra = walks.get(node)  # none, if the path is not below this request's history
                for step in reversed(path):
                    if extra is not None and step.copy not in ranks:
                        extra += (length := step.reach - node.reach)
                        if extra > room or step.key in keys:  # pinned, or on the path already
                            extra = None
                        else:
                            if step.key not in usable:
                                found = candidates.usable(candidates.by_node[step], since)
                                usable[step.key] = found.length if found else None
                            if usable[step.key] != length or step.key in refused:
                                extra = None
                    walks[step] = extra
                    node = step
                if extra and (hit := reach(end, known)) - extra > gain:
                    if shares:
                        own = [ranks[n.copy] for n in end.path_from(root) if n.copy in ranks]
                        extra += growth(request, shares, own)
                    cost = price(total + extra, (head + hit) // block * block, trust)
                    if cost < least:
                        best = end
                        least = cost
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
        ranks = ranks_of(request, pin := min(self.spec.pin, size))
        order = []
        added = list[Candidate]()
        for node in path:
            if node.copy in ranks:
                order.append(ranks[node.copy])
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

"""A plan for many requests known in advance: each one's chunk order, and the serving order."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from weaver.core.overlap import Numbering, Overlaps
from weaver.core.policies import PolicyName
from weaver.core.request import Request

SLICE = 8192
"""Groups that are compared with each other at a time, which keeps a large batch near linear."""


@dataclass(slots=True)
class _Group:
    common: frozenset[int]  # the chunks that all of its requests have, and so their prefix
    first: int  # its earliest request, which for a group of one is the request
    parts: "tuple[_Group, ...]" = ()


def plan_batch(
    requests: Sequence[Request], pin: int, policy: PolicyName = "best"
) -> Iterator[tuple[int, list[int]]]:
    """Yield each request's index and its ranks in prompt order, in the order to serve them.

    The groups are served depth first, so a prefix is reused at once and eviction hardly matters.
    What is not shared keeps the retriever's order, and the order of arrival. Under the
    `retrieval` policy nothing is shared; all other policies are alike here.
    """
    numbering = Numbering()
    chunks = [
        numbering((r.context, *r.history), r.keys[pin:], r.lengths[pin:])  # by rank, less the pin
        for r in requests
    ]
    leaves = [_Group(frozenset(some), index) for index, some in enumerate(chunks)]
    roots = leaves
    if policy != "retrieval":
        # The requests of one context stay together, since they share its head at least.
        contexts = {c: n for n, c in enumerate(dict.fromkeys(r.context for r in requests))}
        roots = _cluster(leaves, numbering.weights)
        roots.sort(key=lambda group: (contexts[requests[group.first].context], group.first))

    stack: list[tuple[_Group, list[int]]] = [(root, []) for root in reversed(roots)]
    while stack:
        group, prefix = stack.pop()
        ranked = chunks[group.first]
        if len(prefix) < len(group.common):
            prefix = [*prefix, *filter(group.common.difference(prefix).__contains__, ranked)]
        if group.parts:
            stack += [(part, prefix) for part in reversed(group.parts)]
        else:
            ranks = {chunk: rank for rank, chunk in enumerate(ranked, pin)}
            pinned = reversed(range(min(pin, len(requests[group.first].keys))))
            yield group.first, [*map(ranks.__getitem__, prefix), *pinned]


def _cluster(groups: list[_Group], weights: Sequence[int]) -> list[_Group]:
    """Merge a large batch in slices of like requests, then merge what the slices leave."""
    while len(groups) > SLICE:
        counts = Counter(chain.from_iterable(group.common for group in groups))
        worth = {chunk: (-(n - 1) * weights[chunk], chunk) for chunk, n in counts.items()}
        groups.sort(key=lambda group: sorted(map(worth.__getitem__, group.common)))
        size = -(-len(groups) // -(-len(groups) // SLICE))
        slices = [groups[start : start + size] for start in range(0, len(groups), size)]
        before, groups = len(groups), [root for some in slices for root in _merge(some, weights)]
        if len(groups) > 0.8 * before:
            return groups
    return _merge(groups, weights)


def _merge(groups: list[_Group], weights: Sequence[int]) -> list[_Group]:
    """Merge the two groups whose common chunks weigh most, until no two have any.

    A merge never brings a group nearer to a third. So two groups that are each other's nearest
    can merge at once, and a chain from nearest to nearest finds them in few steps.
    """
    overlaps = Overlaps([group.common for group in groups], weights)
    live = dict(enumerate(groups))
    roots = []
    for start in range(len(groups)):
        path: list[int] = []
        while start in live:
            path = path or [start]
            this = path[-1]
            group = live[this]
            shared = overlaps.shared(group.common)
            shared[this] = 0
            nearest = int(shared.argmax())
            if not shared[nearest]:
                roots.append(live.pop(path.pop()))
                overlaps.drop(this, group.common)
            elif len(path) > 1 and shared[path[-2]] == shared[nearest]:
                kept, gone = path[-2:]
                del path[-2:]
                early, late = sorted((live[kept], live.pop(gone)), key=lambda part: part.first)
                common = early.common & late.common
                overlaps.drop(gone, group.common)
                overlaps.drop(kept, live[kept].common - common)
                live[kept] = _Group(common, early.first, (early, late))
            else:
                path.append(nearest)
    return roots

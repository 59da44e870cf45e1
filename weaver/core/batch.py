"""Plans for requests that are known in advance: a batch's orders, or packs to preload."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from weaver.core.policies import PolicyName
from weaver.core.request import Request

SLICE = 8192
"""Groups that are compared with each other at a time, which keeps a large batch near linear."""

ROUNDS = 4
"""Times that a pack is made again from the requests that it serves."""
PATIENCE = 50
"""Starts in a row that may give no pack."""
COVERED = 0.3
"""A request counts for a pack that covers at least this share of it, and that no other beats."""


class Numbering:
    """Numbers chunks from 0. A chunk's second copy in one request gets a number of its own."""

    def __init__(self) -> None:
        self.weights: list[int] = []
        self._numbers: dict[Hashable, int] = {}

    def __call__(self, context: Hashable, keys: Iterable[int], lengths: Iterable[int]) -> list[int]:
        copies: Counter[int] = Counter()
        numbers = []
        for key, length in zip(keys, lengths, strict=True):
            copies[key] += 1
            number = self._numbers.setdefault((context, key, copies[key]), len(self.weights))
            if number == len(self.weights):
                self.weights.append(length)
            elif length > self.weights[number]:
                self.weights[number] = length
            numbers.append(number)
        return numbers


class Overlaps:
    """An inverted index from each chunk to the sets that hold it. A set can lose chunks."""

    def __init__(self, sets: Sequence[Iterable[int]], weights: Sequence[int]) -> None:
        holders: dict[int, list[int]] = {}
        self._places: list[dict[int, int]] = []
        for number, chunks in enumerate(sets):
            places = {}
            for chunk in chunks:
                posting = holders.setdefault(chunk, [])
                places[chunk] = len(posting)
                posting.append(number)
            self._places.append(places)
        # A chunk that one set holds alone is never shared.
        self._holders = {c: np.array(some) for c, some in holders.items() if len(some) > 1}
        self._worth = {c: np.full(len(a), float(weights[c])) for c, a in self._holders.items()}

    def shared(self, chunks: Iterable[int]) -> NDArray[np.float64]:
        """Return, for each set, the tokens that it has in common with `chunks`."""
        known = [chunk for chunk in chunks if chunk in self._holders]
        if not known:
            return np.zeros(len(self._places))
        holders = np.concatenate([self._holders[chunk] for chunk in known])
        worth = np.concatenate([self._worth[chunk] for chunk in known])
        return np.bincount(holders, worth, len(self._places)).astype(np.float64, copy=False)

    def drop(self, number: int, chunks: Iterable[int]) -> None:
        """Take `chunks` out of one set."""
        places = self._places[number]
        for chunk in chunks:
            if (worth := self._worth.get(chunk)) is not None:
                worth[places[chunk]] = 0


@dataclass(slots=True)
class _Subtree:
    common: frozenset[int]  # the chunks that all of its requests have, and so their prefix
    first: int  # its earliest request, which for a group of one is the request
    parts: "tuple[_Subtree, ...]" = ()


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
    leaves = [_Subtree(frozenset(some), index) for index, some in enumerate(chunks)]
    roots = leaves
    if policy != "retrieval":
        # The requests of one context stay together, since they share its head at least.
        contexts = {c: n for n, c in enumerate(dict.fromkeys(r.context for r in requests))}
        roots = _cluster(leaves, numbering.weights)
        roots.sort(key=lambda group: (contexts[requests[group.first].context], group.first))

    stack: list[tuple[_Subtree, list[int]]] = [(root, []) for root in reversed(roots)]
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


def _cluster(groups: list[_Subtree], weights: Sequence[int]) -> list[_Subtree]:
    """Merge a large batch in slices of like requests, then merge what the slices leave."""
    while len(groups) > SLICE:
        counts = Counter(chain.from_iterable(group.common for group in groups))
        worth = {chunk: (-(n - 1) * weights[chunk], chunk) for chunk, n in counts.items()}
        groups.sort(key=lambda group: sorted(map(worth.__getitem__, group.common)))
        size = -(-len(groups) // -(-len(groups) // SLICE))
        slices = [groups[start : start + size] for start in range(0, len(groups), size)]
        before = len(groups)
        groups = [root for some in slices for root in _merge(some, weights)]
        if len(groups) > 0.8 * before:
            return groups
    return _merge(groups, weights)


def _merge(groups: list[_Subtree], weights: Sequence[int]) -> list[_Subtree]:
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
                live[kept] = _Subtree(common, early.first, (early, late))
            else:
                path.append(nearest)
    return roots


def popular_packs(
    requests: Sequence[Sequence[int]], lengths: Sequence[int], budget: int, size: int, price: float
) -> list[list[int]]:
    """Return packs of at most `size` tokens each and `budget` in all, the most useful first.

    A pack starts from the requests for the chunk whose demand is least met. It is then made again
    a few times, from the requests that it serves best. A chunk earns its place if two of them
    want it, and more than the share `price`. The most wanted go first, since a request can leave
    a pack early.
    """

    def fill(members: Iterable[int], room: int) -> list[int]:
        wanted = [requests[member] for member in members]
        pack = []
        for chunk, count in Counter(chunk for some in wanted for chunk in some).most_common():
            if count > max(1, price * len(wanted)) and lengths[chunk] <= room:
                pack.append(chunk)
                room -= lengths[chunk]
        return pack

    def tokens(chunks: Iterable[int]) -> int:
        return sum(lengths[chunk] for chunk in chunks)

    def worth(pack: Sequence[int]) -> NDArray[np.float64]:
        shared = overlaps.shared(pack)
        return shared - price * (tokens(pack) - shared) / 2  # it passes about half of the rest

    overlaps = Overlaps(requests, lengths)
    whole = np.array(list(map(tokens, requests)), float)
    flat = np.array([chunk for request in requests for chunk in request], int)
    owner = np.repeat(np.arange(len(requests)), list(map(len, requests)))
    untried = np.bincount(flat, minlength=len(lengths)) > 1
    packs = []
    got = np.zeros(len(requests))
    misses = 0
    while untried.any() and misses < PATIENCE:
        demand = np.bincount(flat, (whole - got)[owner], len(lengths))
        seed = int(np.where(untried, demand, -1).argmax())
        untried[seed] = False
        pack = fill(owner[(flat == seed) & (got < whole)[owner]].tolist(), min(size, budget))
        for _ in range(ROUNDS if pack else 0):
            served = np.flatnonzero(worth(pack) > np.maximum(got, COVERED * whole))
            pack = fill(served.tolist(), min(size, budget))
        misses += 1
        if pack and np.maximum(worth(pack) - got, 0).sum() >= tokens(pack):  # it pays for itself
            misses = 0
            packs.append(pack)
            budget -= tokens(pack)
            got = np.maximum(got, worth(pack))
    return packs

"""The `Policy` seam, and its policies: in what order, given a cache model?"""

from collections.abc import Hashable, Iterable, Iterator
from typing import Literal

from weaver.core.caches.model import CacheModel
from weaver.core.request import Context, Erasure, Request
from weaver.core.search import ranks_of, search

PolicyName = Literal["retrieval", "sorted", "greedy", "best", "oracle"]

WINDOW = 3584
"""Recent requests that `Best` counts; fewer, if they hold more than `ENTRIES` chunks. A mask of
this many bits still fits Python's fast allocator for small objects."""
ENTRIES = 65_536
RANKS = 128
"""Chunks ranked lower than this are neither counted nor moved by the tail."""
LOOKAHEAD = 24
"""Each place goes to one of this many best-ranked chunks that are still unplaced."""

# Imaginary past requests with and without a chunk, so that a few real ones do not decide alone.
WITH, WITHOUT = 2, 6
DISCOUNT = [0.85**rank for rank in range(RANKS)]


class Policy:
    """As it stands, this is `retrieval`, which leaves the order alone. A policy holds no cache, so
    replicas share one.
    """

    weighs = False
    """Whether it wants the cheapest path where chunks may be cut, or are spares."""

    def start(self, cache: CacheModel, request: Request, pin: int) -> list[int]:
        """Choose the ranks that start the prompt, from rank `pin` on."""
        return []

    def finish(
        self, cache: CacheModel, request: Request, first: list[int], rest: list[int]
    ) -> list[int]:
        """Return `first`, and then `rest`, which comes in rank order. Both may be used up."""
        return first + rest

    def demand(self, request: Request, ranks: Iterable[int]) -> int:
        """Return how many recent requests are known to have retrieved all of those chunks."""
        return 0

    def learn(self, request: Request) -> int:
        """Take note of a recorded request. Return the number that `unlearn` takes."""
        return -1

    def unlearn(self, number: int) -> None: ...

    def forget(self, erasure: Erasure, keys: set[int]) -> None:
        """Forget all that was learned of those keys, or of the erasure's whole scope."""


class Sorted(Policy):
    """One fixed order for all requests, with no regard to the cache."""

    def start(self, cache: CacheModel, request: Request, pin: int) -> list[int]:
        return sorted(range(pin, len(request.keys)), key=request.names.__getitem__)


class Greedy(Policy):
    """CacheWeaver's: walk down the tree, and take the best-ranked child each time."""

    def start(self, cache: CacheModel, request: Request, pin: int) -> list[int]:
        tree = cache.tree
        ranks = ranks_of(request, pin)
        ranked = range(pin, len(request.keys))
        node = tree.start(request)
        first = []
        while node:
            children = (node.children[key] for key in node.children.keys() & ranks.keys())
            steps = {ranks[child.copy]: child for child in children if child.copy in ranks}
            if not steps:
                break
            first.append(rank := min(steps))
            node = steps[rank]
        return first if tree.match(request, first) > tree.match(request, ranked) else []


class Oracle(Policy):
    """The order with the most cached tokens, whatever the search takes."""

    def start(self, cache: CacheModel, request: Request, pin: int) -> list[int]:
        return search(cache, request, pin, 0, budget=None)


class Best(Policy):
    """The default: the longest cached path, and then an order for the requests to come.

    It learns which recent requests retrieved each chunk, as one bit a request. A context has a mask
    too. Every count starts from it, so none crosses a scope or a prefix.
    """

    weighs = True

    def __init__(self) -> None:
        self._masks: dict[Hashable, int] = {}
        self._requests: dict[int, tuple[Context, set[Hashable]]] = {}
        self._scopes: dict[Hashable, int] = {}  # the mask of each that has a name
        self._oldest = self._next = 0
        self._entries = 0

    def start(self, cache: CacheModel, request: Request, pin: int) -> list[int]:
        return search(cache, request, pin, cache.promise)

    def finish(
        self, cache: CacheModel, request: Request, first: list[int], rest: list[int]
    ) -> list[int]:
        """A later request reuses a prefix up to the first chunk that it lacks. If it wants each
        chunk with probability p, the expected reuse is greatest in falling order of
        tokens * p / (1 - p). Here p comes from the requests that wanted all that is placed,
        and a rank discount stands for a follow-up question's liking for the top chunks.
        """
        # No later request gains from chunks that follow a conversation, or never fill a block.
        block = cache.tree.block
        if len(rest) == 1 or request.history or request.head % block + request.tokens < block:
            return first + rest
        get = self._masks.get
        keys = request.keys
        lengths = request.lengths
        common = get(request.context, 0)
        for rank in first:
            common &= get(keys[rank], 0)
        total = common.bit_count()
        while total and len(rest) > 1:
            others = total + WITHOUT
            most = total + WITH
            top, choice, chosen, evidence = 0.0, 0, 0, False
            for rank in rest[:LOOKAHEAD]:
                if rank >= RANKS:
                    break
                weight = lengths[rank] * DISCOUNT[rank]
                if evidence and weight * most <= top * WITHOUT:
                    continue  # it would lose even if all of those requests had wanted it
                count = 0
                if shared := common & get(keys[rank], 0):
                    count = total if shared == common else shared.bit_count()
                    evidence = True
                score = weight * (count + WITH) / (others - count)
                if score > top:
                    top = score
                    choice = rank
                    chosen = shared
                    wanted = count
            if not evidence or not top:
                break
            first.append(choice)
            rest.remove(choice)
            common = chosen
            total = wanted
        return first + rest

    def demand(self, request: Request, ranks: Iterable[int]) -> int:
        common = self._masks.get(request.context, 0)
        for rank in ranks:
            common &= self._masks.get(request.keys[rank], 0)
        return common.bit_count()

    def learn(self, request: Request) -> int:
        retrieved = request.keys
        if request.added or len(retrieved) > RANKS:
            retrieved = retrieved[: min(len(retrieved) - request.added, RANKS)]
        members: set[Hashable] = {request.context, *retrieved}
        number = self._next
        self._next += 1
        self._entries += len(members)
        while number - self._oldest >= WINDOW or self._entries > ENTRIES:
            self.unlearn(self._oldest)
            self._oldest += 1
        self._requests[number] = request.context, members
        masks = self._masks
        bit = 1 << number % WINDOW
        for member in members:
            mask = masks.get(member)
            masks[member] = mask | bit if mask else bit
        if (scope := request.context[0]) is not None:
            self._scopes[scope] = self._scopes.get(scope, 0) | bit
        return number

    def unlearn(self, number: int) -> None:
        if entry := self._requests.pop(number, None):
            (scope, _), members = entry
            self._clear(number, members)
            if scope is not None and (mask := self._scopes.pop(scope) ^ 1 << number % WINDOW):
                self._scopes[scope] = mask

    def forget(self, erasure: Erasure, keys: set[int]) -> None:
        within = -1 if erasure.scope is None else self._scopes.get(erasure.scope, 0)
        if erasure.whole_scope:
            for number in [*self._requests] if erasure.scope is None else self._numbers(within):
                self.unlearn(number)
        for key in keys:
            for number in self._numbers(self._masks.get(key, 0) & within):
                self._requests[number][1].remove(key)
                self._clear(number, {key})

    def _numbers(self, mask: int) -> Iterator[int]:
        """Yield the requests whose bits are set."""
        while mask:
            place = mask.bit_length() - 1
            mask ^= 1 << place
            yield self._oldest + (place - self._oldest) % WINDOW

    def _clear(self, number: int, members: set[Hashable]) -> None:
        masks = self._masks
        bit = 1 << number % WINDOW
        self._entries -= len(members)
        for member in members:
            if mask := masks[member] ^ bit:
                masks[member] = mask
            else:
                del masks[member]


POLICIES: dict[PolicyName, type[Policy]] = {
    "retrieval": Policy,
    "sorted": Sorted,
    "greedy": Greedy,
    "best": Best,
    "oracle": Oracle,
}
"""By the names that the `policy` setting takes."""

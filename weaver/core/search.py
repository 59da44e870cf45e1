"""Searches of the tree for a request's cached path: the longest one, or the cheapest."""

from collections.abc import Hashable, Sequence
from itertools import count

from weaver.core.caches.model import CacheModel
from weaver.core.request import Request, copies
from weaver.core.spec import Cost
from weaver.core.tree import Node

BUDGET = 1024
"""Nodes that one search may visit, beyond one for each chunk of the request."""
FEW = 16
"""So many distinct chunks are quicker to try in rank order than to intersect and sort."""


def search(
    cache: CacheModel, request: Request, pin: int, promise: float, budget: int | None = BUDGET
) -> list[int]:
    """Return the ranks along the path with the most whole blocks, leaving out the pinned ones.
    A block that matches but would not hit counts as `promise` of one.

    The walk is depth first with the better rank first, and only a strict gain replaces the best
    so far. So ties go to the order nearest to the ranking, and the first descent is the greedy
    one: a search that runs out of budget is still no worse than greedy.
    """
    tree = cache.tree
    root = tree.start(request)
    if root is None:
        return []
    keys = request.keys
    head = request.head
    block = tree.block
    ranks = ranks_of(request, pin)
    wanted = ranks.keys()
    distinct = len(keys) <= FEW and not request.history and len({*keys}) == len(keys)
    few = keys[pin:][::-1] if distinct else ()
    visits = -1 if budget is None else budget + len(keys)
    everything = request.tokens

    best = root
    enough = (head + root.reach) // block * block + block - head
    known: dict[Node, int] = {}
    most = 0
    stack = [(0, root, len(keys) - pin)]
    last = keys[pin - 1 :: -1] if pin else ()
    while stack and visits:
        visits -= 1
        _, node, left = stack.pop()
        end = node if left else node.follow(last)
        if end.reach >= enough:  # it completes a block more than the best so far is worth
            if promise == 1:
                best = node
                enough = (head + end.reach) // block * block + block - head
            else:
                hit = (head + cache.reach(end, known)) // block * block
                worth = hit + int(promise * ((head + end.reach) // block * block - hit))
                if worth > most:
                    best = node
                    most = worth
                    enough = worth // block * block + block - head
            if enough > everything:
                break
        children = node.children
        if len(children) == 1:  # the usual case, and much cheaper without a set and a sort
            (child,) = children.values()
            if child.copy in ranks:
                stack.append((0, child, left - 1))
        elif children and few:
            for key in few:
                if key in children and (child := children[key]).copy == key:
                    stack.append((0, child, left - 1))
        elif children:
            steps = []
            for key in children.keys() & wanted:
                if (child := children[key]).copy in ranks:
                    steps.append((ranks[child.copy], child, left - 1))
            stack += sorted(steps, reverse=True) if len(steps) > 1 else steps

    return [] if best is root else [ranks[node.copy] for node in best.path_from(root)]


def ranks_of(request: Request, pin: int) -> dict[Hashable, int]:
    """Return the rank, from `pin` on, that a node after the history stands for, by its `copy`.

    Of equal chunks, the better rank comes first in the prompt.
    """
    keys = request.keys[pin:] if pin else request.keys
    ranks: dict[Hashable, int] = dict(zip(keys, count(pin)))
    if len(ranks) == len(keys) and not request.history:
        return ranks
    history = [key for key, _ in request.history]
    return dict(zip(copies([*history, *keys]), count(pin - len(history))))


def cheapest_path(
    cache: CacheModel,
    request: Request,
    shares: Sequence[float],
    pin: int,
    cost: Cost,
    trust: float,
    window: float,
) -> list[int]:
    """Return the ranks along the cheapest path, where chunks may be cut or are spares.

    A chunk on the path is sent whole. Off it, only its share is: all of a top-ranked chunk, a
    part of one that will be cut, and none of a spare. Ties go to the better ranks.
    """
    head = request.head
    block = cache.tree.block
    lengths = request.lengths
    base = request.prompt_tokens - growth(request, shares, range(len(lengths)))
    if (root := cache.tree.start(request)) is None:
        return []
    ranks = ranks_of(request, pin)
    best = root
    least = float("inf")
    stack = [(0, root, base)]
    visits = BUDGET + len(lengths)
    known: dict[Node, int] = {}
    while stack and visits:
        visits -= 1
        rank, node, total = stack.pop()
        if node is root or shares[rank]:  # no path ends in a spare
            hit = cache.reach(node, known)
            worth = hit + int(cache.promise * (node.reach - hit))
            price = cost.expected(total, (head + worth) // block * block, trust)
            if price < least:
                best = node
                least = price
        steps = []
        for key in node.children.keys() & ranks.keys():
            if (child := node.children[key]).copy in ranks:
                rank = ranks[child.copy]
                longer = total + (1 - shares[rank]) * lengths[rank]
                if shares[rank] or longer <= window:
                    steps.append((rank, child, longer))
        stack += sorted(steps, reverse=True)
    return [ranks[node.copy] for node in best.path_from(root)]


def growth(request: Request, shares: Sequence[float], ranks: Sequence[int]) -> float:
    """Return the tokens that a prompt gains if those chunks are sent whole."""
    return sum((1 - shares[rank]) * request.lengths[rank] for rank in ranks)

"""The cached path that is worth most to a request."""

from collections.abc import Sequence

from weaver.core.request import Request
from weaver.core.tree import Node, Tree

BUDGET = 1024
"""Nodes that one search may visit, beyond one for each chunk of the request."""


def search(tree: Tree, request: Request, pin: int, budget: int | None = BUDGET) -> list[int]:
    """Return the ranks along the path with the most whole blocks, leaving out the pinned ones.

    The walk is depth first with the better rank first, and only a strict gain replaces the best
    so far. So ties go to the order nearest to the ranking, and the first descent is the greedy
    one: a search that runs out of budget is still no worse than greedy.
    """
    root = tree.start(request)
    if root is None:
        return []
    keys, head, block = request.keys, request.head, tree.block
    ranks = rank_masks(keys, pin)
    wanted = ranks.keys()
    visits = -1 if budget is None else budget + len(keys)
    everything = request.tokens

    best, enough = root, (head + root.reach) // block * block + block - head
    stack: list[tuple[int, Node, int]] = [(0, root, (1 << len(keys)) - (1 << pin))]
    while stack and visits:
        visits -= 1
        _, node, free = stack.pop()
        reach = node.reach if free or not pin else node.follow(keys[pin - 1 :: -1]).reach
        if reach >= enough:  # it completes a block more than the best so far
            best, enough = node, (head + reach) // block * block + block - head
            if enough > everything:
                break
        children = node.children
        if len(children) == 1:  # the usual case, and much cheaper without a set and a sort
            (key,) = children
            if key in ranks and (mask := ranks[key] & free):
                stack.append((0, children[key], free ^ (mask & -mask)))
        elif children:
            steps = []
            for key in children.keys() & wanted:
                if mask := ranks[key] & free:
                    mask &= -mask
                    steps.append((mask, children[key], free ^ mask))
            stack += sorted(steps, reverse=True) if len(steps) > 1 else steps

    return [] if best is root else [take_rank(ranks, node.key) for node in best.path_from(root)]


def rank_masks(keys: Sequence[int], pin: int = 0) -> dict[int, int]:
    """Return each key's ranks from `pin` on, as a bit mask. Equal texts give a key several."""
    ranks: dict[int, int] = {}
    bit = 1 << pin
    for key in keys[pin:]:
        ranks[key] = ranks[key] | bit if key in ranks else bit
        bit += bit
    return ranks


def take_rank(ranks: dict[int, int], key: int) -> int:
    """Take the key's best rank out of its mask."""
    mask = ranks[key]
    ranks[key] = mask & (mask - 1)
    return (mask & -mask).bit_length() - 1

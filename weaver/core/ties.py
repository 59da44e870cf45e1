"""Orders for chunks that are not all free: some go on from another, and some may not move ahead."""

from collections.abc import Mapping, Sequence

from weaver.core.request import Tie


def groups_of(ties: Sequence[Tie]) -> dict[int, list[int]]:
    """Return the ranks that stay together, by the first of them."""
    groups: dict[int, list[int]] = {}
    for rank, tie in enumerate(ties):
        if tie is not Tie.FOLLOWS or not groups:
            groups[rank] = []
        groups[next(reversed(groups))].append(rank)
    return groups


def allowed_start(path: Sequence[int], groups: Mapping[int, list[int]]) -> list[int]:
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

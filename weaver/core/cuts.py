"""Which chunks of a prompt are cut to excerpts or left out as spares, and what the cache sees."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace

from weaver.core.bridge import Bridge
from weaver.core.request import Request

Spans = tuple[tuple[int, int], ...]
"""What is kept of a text, as rising (start, end) offsets in characters."""
Cuts = Mapping[int, Spans]
"""By rank: the characters that are kept of each chunk that is not sent whole."""

EMPTIED: Spans = ((0, 0),)
"""A chunk of which only a mark is sent. One that has no spans at all is a spare, and left out."""
Demand = Callable[[Request, Iterable[int]], int]
"""Tells how many recent requests retrieved all the chunks of those ranks."""

NEARLY_WHOLE = 0.85
"""Under `auto`, a chunk of which so much would be sent goes whole."""
_RETURNING = 0.5
"""How many later requests are expected to want a path, for each that has."""
_DEEPEST = 16
"""Chunks of a path whose demand is counted."""
MARK_TOKENS = 4
"""What the marks of a cut add to an excerpt."""


def uncached(request: Request, order: Sequence[int], cached: int) -> list[int]:
    """Return the ranks that may be cut, and of which the cache lacks more than their excerpts."""
    at = request.head + request.tokens - sum(request.lengths)
    ranks = []
    for rank in order:
        at += (length := request.lengths[rank])
        share = request.shares[rank] if rank < len(request.shares) else 1
        if share < 1 and at - cached > share * length:
            ranks.append(rank)
    return sorted(ranks)


def investments(
    request: Request, order: Sequence[int], ranks: Container[int], demand: Demand
) -> set[int]:
    """Return those of the uncached `ranks` that should repay being sent whole.

    A whole chunk extends the cached path. It saves its excerpt's tokens for each later request that
    retrieves all of that path, and the recent requests tell how many those may be.
    """
    path: list[int] = []
    for rank in order:
        if rank in ranks:
            sendings = 1 + _RETURNING * demand(request, [*path[:_DEEPEST], rank])
            if request.shares[rank] * sendings < NEARLY_WHOLE:
                continue
        path.append(rank)
    return {rank for rank in path if rank in ranks}


def cut_last(order: Sequence[int], cuts: Cuts, pin: int) -> list[int]:
    """Nothing after an excerpt is reused, so only the pinned chunks follow them."""
    end = len(order) - min(pin, len(order))
    whole = [rank for rank in order[:end] if rank not in cuts]
    return [*whole, *sorted(cuts, key=lambda rank: (cuts[rank] == EMPTIED, rank)), *order[end:]]


def key_of(whole: int, spans: Spans) -> int:
    """An excerpt has a key of its own. Integers hash alike in every process."""
    return hash((whole, spans))


def shortened(request: Request, order: Sequence[int], cuts: Cuts) -> Request:
    """Return the request as it is sent. An excerpt's length is estimated from the chunk's."""
    keys = [*request.keys]
    lengths = [*request.lengths]
    ids = [*request.ids]
    for rank, spans in cuts.items():
        text = len(request.texts[rank] or "")
        around = max(len(request.names[rank]) - text, 0)  # such as a tag, or metadata
        share = (around + sum(end - start for start, end in spans)) / max(around + text, 1)
        lengths[rank] = round(lengths[rank] * share) + MARK_TOKENS if spans else 0
        keys[rank] = key_of(keys[rank], spans)
        ids[rank] = None
    first = next(place for place, rank in enumerate(order) if rank in cuts)
    after = range(len(request.history) + first + 1, len(request.history) + len(order) + 1)
    limits = request.limits._replace(barred=[*request.limits.barred, *after])
    return replace(
        request, keys=keys, lengths=lengths, ids=ids, exact=False, limits=limits, uncut=request
    )


def without_spares(request: Request, keep: int | None) -> Request:
    """Return the request without its spares."""
    return request if keep is None or keep >= len(request.keys) else request.only(range(keep))


def bridge_of_spares(request: Request, keep: int, path: Sequence[int], pin: int) -> Bridge | None:
    """Return a path as a bridge that needs no permission, unless it has no spare."""
    if not (spares := sorted(rank for rank in path if rank >= keep)):
        return None
    longer = request.only([*range(keep), *spares])
    longer.added = len(spares)
    longer.shares = longer.shares[:keep]
    places = {rank: place for place, rank in enumerate(spares, keep)}
    order = [places.get(rank, rank) for rank in path]
    order += sorted({*range(pin, keep)}.difference(order))
    return Bridge(longer, [*order, *reversed(range(pin))], [])

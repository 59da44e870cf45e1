"""Corrects the tree from the cached tokens that the engine reports."""

from collections import deque

from weaver.core.caches.model import CacheModel, Record

SAMPLES = 64
"""Recent hits and misses, from which the horizon is learned."""
MARGIN = 2
"""Past the horizon there are at least this many more misses than hits."""
SILENT = 10
"""Predicted hits in a row that are reported as 0, after which none is predicted."""
CLOSE = 16
"""Tokens that count as one block, for an engine that has smaller ones."""
DRIFT, HEAD_DRIFT = 0.25, 64
"""How far out a length may be where it is estimated: a share of it, and tokens of the head."""
MEMORY = 0.8
"""The weight that earlier reports keep in the trust, at each new one."""


class Feedback:
    """Other traffic shortens the time for which a prompt stays cached. So the capacity that is
    left to us is learned as an age: the tree's horizon, in requests.

    Nothing older is predicted, so it misses no more. Its misses then leave the samples, and the
    horizon lifts until there are new ones.
    """

    def __init__(self) -> None:
        self._samples: deque[tuple[int, bool]] = deque(maxlen=SAMPLES)  # an age; was it a hit?
        self._head_hits = False  # whether a head alone is long enough to be reported
        self._zeros = 0
        self.trust = 1.0
        """The share of a predicted match that the engine has lately held. Bridges heed it."""

    @property
    def silent(self) -> bool:
        """The engine reuses nothing, or does not say so."""
        return self._zeros >= SILENT

    def observe(
        self, cache: CacheModel, record: Record, predicted: int, reported: int, followed: bool
    ) -> bool:
        """Take the report on a record. Return whether a predicted hit was missed.

        If the engine's events are `followed`, they tell each eviction, so no horizon is needed.
        """
        tree = cache.tree
        request = record.request
        order = record.order
        number = record.end.born
        cache.answered(record)
        if (hoped := predicted - request.head - tree.block) > 0:  # a head is always there
            share = min(max(reported - request.head, 0) / hoped, 1)
            self.trust = MEMORY * self.trust + (1 - MEMORY) * share
        old = [node for node in tree.path(request, order) if node.born < number]
        ends = [min(request.head + node.reach, predicted) for node in old]
        slack = max(tree.block, CLOSE) + (0 if request.exact else HEAD_DRIFT)
        drift = 0 if request.exact else DRIFT
        missed = next(
            (place for place, end in enumerate(ends) if reported < end * (1 - drift) - slack), None
        )
        if missed is not None and not reported and self._head_hits:
            missed, self._head_hits = 0, False
        elif ends and ends[-1] <= request.head and predicted:
            self._head_hits = reported > 0
        self._zeros = 0 if reported else self._zeros + (missed is not None)

        hit = [node for node, end in zip(old[:missed], ends, strict=False) if end < predicted]
        if missed is None:
            hit = old[: len(hit) + 1]
        if reported and hit and hit[-1].seen == number:  # else a later request hides its age
            self._samples.append((number - hit[-1].before, True))
        if missed is not None:
            if (used := cache.evicted(record, old[missed])) is not None:
                self._samples.append((number - used, False))
            cache.missed(record, missed)
        elif tree.horizon and reported > predicted * (1 + drift) + slack and request.exact:
            self._samples.append((tree.horizon + 1, True))  # the tree let go of it too soon
        if followed:
            self._samples.clear()
        tree.horizon = self._horizon()
        return missed is not None

    def _horizon(self) -> int | None:
        best = None
        most = MARGIN - 1
        excess = 0
        if all(hit for _, hit in self._samples):
            return None
        younger_hits = sum(hit for _, hit in self._samples)
        for age, hit in sorted(self._samples, reverse=True):
            excess += -1 if hit else 1
            younger_hits -= hit
            if excess > most and younger_hits:
                best = age - 1
                most = excess
        return best or None

"""What one worker tells the others, and what keeps an older plan from undoing an erasure."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, takewhile
from typing import NamedTuple

from weaver.core.request import Erasure, Request

REMEMBERED = 1024
EVERYTHING = Erasure(None, None, None)


class Erasures:
    def __init__(self) -> None:
        self.count = self._missed = 0
        self._latest: deque[Erasure | None] = deque(maxlen=REMEMBERED)

    def add(self, erasure: Erasure) -> None:
        self._latest.appendleft(erasure)
        self.count += 1

    def miss(self) -> None:
        """One may have been lost. Earlier plans are still recorded, but not their objects."""
        self._latest.appendleft(None)
        self._missed = self.count = self.count + 1

    def spared(
        self, request: Request, order: Sequence[int], count: int
    ) -> tuple[Request, Sequence[int]] | None:
        """Return what may be recorded of a request that was planned after so many erasures.

        That is the chunks before the first erased one. The rest still takes up room, as tail.
        """
        if not (since := self.count - count):
            return request, order
        if not 0 < since <= len(self._latest):
            return None
        if count < self._missed:
            request = replace(request, items=(), uncut=None)
        latest = filter(None, islice(self._latest, since))
        relevant = [each for each in latest if each.covers(request.context)]
        if any(erasure.whole_scope for erasure in relevant):
            return None
        keys = {erasure.key for erasure in relevant}
        ids = {erasure.id for erasure in relevant} - {None}
        whole = request.uncut or request
        kept = [*takewhile(lambda r: not (whole.keys[r] in keys or whole.ids[r] in ids), order)]
        places = {rank: place for place, rank in enumerate(sorted(kept))}
        cut = request.only(list(places))
        cut.tail += sum(request.lengths) - sum(cut.lengths)
        return cut, [places[rank] for rank in kept]


class Recorded(NamedTuple):
    serial: int
    replica: str | None  # None where there is only one
    request: Request
    order: Sequence[int]


class Cancelled(NamedTuple):
    serial: int


class Restarted(NamedTuple):
    replica: str | None


Change = Recorded | Cancelled | Restarted | Erasure

"""A hosted API's cache, which holds a prefix for a time, and perhaps only where it is marked."""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from weaver.core.caches.model import CacheModel, Charge, Record
from weaver.core.request import Request
from weaver.core.spec import Spec
from weaver.core.tree import Node

_KINDS = 4
_MEMORY = 512
"""Visits of one kind after which its counts are halved."""


class HostedCache(CacheModel):
    """A write costs more than a plain token, so a place is marked only if it is likely enough to be
    wanted again. Those odds are counted for each kind of place: by how often it has been sent, and
    for a new one, by how far it is from the old ones.
    """

    holds_every_path = False

    def __init__(self, spec: Spec) -> None:
        assert spec.rules is not None
        super().__init__(spec._replace(block_size=spec.rules.step))
        self.rules = spec.rules
        self._now = 0.0
        self._times: deque[tuple[float, int]] = deque()  # by then, so many inserts had been made
        self._visits: Counter[int] = Counter()
        self._returns: Counter[int] = Counter()

    @staticmethod
    def fits(spec: Spec) -> bool:
        return spec.rules is not None

    def advance(self, now: float) -> None:
        self._now = now = max(now, self._now)
        while self._times and self._times[0][0] + self.rules.seconds <= now:
            self.tree.expire(self._times.popleft()[1])

    def can_cache(self, request: Request) -> bool:
        return request.head + request.tokens >= self.rules.minimum

    def with_breakpoints(self, request: Request, order: Sequence[int]) -> Request:
        places = {*request.limits.given, *self._choose(request, order)}  # the caller's, and ours
        return replace(request, breakpoints=sorted(places))

    def _choose(self, request: Request, order: Sequence[int]) -> list[int]:
        rules = self.rules
        free = min(request.limits.free, self.rules.markers)
        if free <= 0:
            return []
        path = self.tree.path(request, order)
        ends = _ends(request, order)
        hit = max(self._held(path), default=-1)
        uses = [node.uses + 1 for node in path] + [1] * (len(ends) - len(path))
        first = max(bisect_left(ends, rules.minimum), hit + 1)
        kinds = _kinds(request, uses)
        taken = {*request.limits.given, *request.limits.barred}
        places = [place for place in range(first, len(ends)) if place not in taken]
        paying = [place for place in places if self._pays(kinds[place])]
        if not paying:
            return [hit] if hit >= 0 else []
        # Only the last marker is paid for. The others go where past requests parted from this one.
        last = paying[-1]
        others = sorted(places[: places.index(last)], key=lambda at: uses[at + 1] - uses[at])
        marks = sorted([*others[: free - 1], last])
        if hit >= 0 and marks[0] - hit > rules.lookback:
            marks = [hit, *sorted([*others[: free - 2], last])] if free > 1 else [hit]
        return marks

    def hit(self, request: Request, order: Sequence[int]) -> int:
        hit = self._hit(request, self.tree.path(request, order))
        step = self.rules.step
        return 0 if hit is None else _ends(request, order)[hit] // step * step

    def charge(self, request: Request, order: Sequence[int], cached: int) -> Charge:
        rules = self.rules
        ends = _ends(request, order)
        total = request.prompt_tokens
        stored = max((ends[place] for place in request.breakpoints), default=0)
        written = max(stored - cached, 0) if stored >= rules.minimum else 0
        cost = total + (rules.read - 1) * cached + (rules.write - 1) * written
        return Charge(total - cached, cost)

    def record(self, request: Request, order: Sequence[int]) -> Record:
        end = self.tree.insert(request, order)
        rules = self.rules
        path = self.tree.path(request, order)
        ends = _ends(request, order)
        if self._times and self._now < self._times[-1][0]:
            self._times[-1] = self._times[-1][0], self.tree.inserts
        else:  # rounded up, so that there are at most a thousand of them
            self._times.append((self._now + rules.seconds / 1000, self.tree.inserts))
        hit = self._hit(request, path)
        expiries = []
        shared = sum(node.uses > 1 for node in path) - 1  # where it parts from all earlier prompts
        # Requests that have no times are taken to come one after another.
        ready = self._now + rules.delay if self._now else 0.0
        kinds = _kinds(request, [node.uses for node in path])
        for place, (node, kind) in enumerate(zip(path, kinds, strict=True)):
            if ends[place] < rules.minimum:
                continue
            if node.kind:
                self._returns[node.kind] += 1
            node.kind = kind
            self._visits[kind] += 1
            if self._visits[kind] > _MEMORY:
                self._visits[kind] //= 2
                self._returns[kind] //= 2
            automatic = place == shared or not rules.whole_units
            if (place in request.breakpoints if rules.markers else automatic) or place == hit:
                expiries.append((node, node.until))
                if node.until <= self._now:
                    node.ready = ready
                node.until = self._now + rules.seconds
        return Record(request, order, end, expiries)

    def cancel(self, record: Record) -> None:
        for node, until in record.undo:
            if node.seen == record.end.born:  # else a later request has used it too
                node.until = until
        super().cancel(record)

    def answered(self, record: Record) -> None:
        for node, _ in record.undo:
            node.ready = 0.0

    def missed(self, record: Record, first: int) -> None:
        """From `first` on, the provider holds only what this request itself has marked."""
        for place, node in enumerate(self.tree.path(record.request, record.order)):
            if self.rules.markers and place >= first and place not in record.request.breakpoints:
                node.until = 0

    def _held(self, path: list[Node]) -> list[int]:
        """This includes writes that may not be readable yet. Marking one risks the premium of a
        second write, and not marking it the whole gain of a read.
        """
        return [place for place, node in enumerate(path) if node.until > self._now]

    def _hit(self, request: Request, path: list[Node]) -> int | None:
        held = [place for place in self._held(path) if path[place].ready <= self._now]
        lookback = self.rules.lookback
        if self.rules.markers:
            held = [
                at for at in held if any(0 <= mark - at <= lookback for mark in request.breakpoints)
            ]
        return max(held, default=None)

    def _pays(self, kind: int) -> bool:
        """If it comes back, it is then read instead of written."""
        odds = (self._returns[kind] + 2) / (self._visits[kind] + 4)
        return odds * (self.rules.write - self.rules.read) > self.rules.write - 1


def _ends(request: Request, order: Sequence[int]) -> list[int]:
    """Return the tokens up to the end of each place."""
    lengths = [*(length for _, length in request.history), *(request.lengths[r] for r in order)]
    return list(accumulate(lengths, initial=request.head))


def _kinds(request: Request, uses: list[int]) -> list[int]:
    old = sum(times > 1 for times in uses)
    return [
        (min(times, _KINDS) if times > 1 else -min(max(place + 1 - old, 1), _KINDS))
        # Heads and histories recur otherwise.
        + (3 * _KINDS if place <= len(request.history) else 0)
        for place, times in enumerate(uses)
    ]

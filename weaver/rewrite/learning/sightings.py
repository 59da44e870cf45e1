"""How often a text has come, and whether it has ever changed places with another."""

from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from cachetools import LRUCache

_MATURE = 5
"""Conversations in which a text must have come, before its rate means anything."""
_SELDOM = 20
"""A text is steady if it has changed places in fewer than one in so many."""
_COMPARED = 8
"""Earlier requests with which one is compared."""
_HALVED_AT = 512
"""So that the counts follow the traffic."""


class Asker(NamedTuple):
    """Hashes of a request's conversation and of its question."""

    conversation: int
    question: int


class _Visit(NamedTuple):
    asker: Asker
    items: "array[int]"


@dataclass(slots=True)
class _Item:
    last: _Visit
    since: int  # its group's count of conversations, before its first
    count: int = 1
    flips: int = 0
    mixes: bool = False  # whether it has come with quite other companions


class Compared(NamedTuple):
    """What a request's items show, beside those of earlier conversations."""

    recur: bool
    flip: bool
    ranked: set[int]
    """Those that have changed places for another question, and that have come in other company."""
    opens: bool
    """Whether an item that came first, then or now, has also stood further on."""
    closes: bool


class Sightings:
    """An item is a hash, which differs from group to group. The caller holds a lock."""

    def __init__(self, size: int) -> None:
        self._items = LRUCache[int, _Item](size)
        self._groups = LRUCache[Hashable, tuple[int, int]](size // 8)  # a count, and the latest

    def is_shared(self, item: int, conversation: int) -> bool:
        """Tell whether another conversation has had it."""
        known = self._items.get(item)
        return known is not None and (known.count > 1 or known.last.asker[0] != conversation)

    def rates(self, group: Hashable, items: Sequence[int]) -> dict[int, tuple[float, bool]]:
        """For those that have come often: their share of the group's conversations, and whether
        they have kept their place.
        """
        now, _ = self._groups.get(group, (0, 0))
        known = ((item, self._items.get(item)) for item in items)
        return {
            item: (
                each.count / max(now - each.since, each.count),
                each.flips * _SELDOM < each.count,
            )
            for item, each in known
            if each and each.count >= _MATURE
        }

    def see(self, group: Hashable, items: Sequence[int], asker: Asker) -> Compared:
        """Take items in their order, each once."""
        now, latest = self._groups.get(group, (0, 0))
        now += latest != asker.conversation
        self._groups[group] = now, asker.conversation
        known = {item: each for item in items if (each := self._items.get(item))}
        others = {n: each for n, each in known.items() if each.last.asker[0] != asker.conversation}
        visits = list({id(each.last): each.last for each in others.values()}.values())
        compared, flipped = _compare(items, asker, visits[:_COMPARED], known)
        visit = _Visit(asker, array("q", items))
        for item in items:
            if item in others:
                _count(others[item], now, item in flipped)
                others[item].last = visit
            elif item not in known:
                self._items[item] = _Item(visit, now - 1)
        return compared


def _count(item: _Item, now: int, has_flipped: bool) -> None:
    item.count += 1
    item.flips += has_flipped
    if item.count == _HALVED_AT:
        item.count //= 2
        item.flips //= 2
        item.since = (item.since + now) // 2


def _compare(
    items: Sequence[int], asker: Asker, visits: list[_Visit], known: dict[int, _Item]
) -> tuple[Compared, set[int]]:
    """Also return all that have changed places."""
    flipped = set[int]()
    for_others = set[int]()
    opens = closes = False
    for visit in visits:
        earlier = visit.items
        places = {item: place for place, item in enumerate(earlier)}
        common = [item for item in items if item in places]
        moved = _out_of_order(common, [places[item] for item in common])
        flipped |= moved
        if visit.asker.question != asker.question:
            for_others |= moved
            opens |= places.get(items[0], 0) > 0 or earlier[0] in items[1:]
            closes |= items[-1] in earlier[:-1] or earlier[-1] in items[:-1]
        if 2 * len(common) <= min(len(items), len(earlier)):
            for item in filter(known.__contains__, common):
                known[item].mixes = True
    ranked = {item for item in for_others if item in known and known[item].mixes}
    return Compared(bool(visits), bool(flipped), ranked, opens, closes), flipped


def _out_of_order(items: list[int], places: list[int]) -> set[int]:
    highest = accumulate(places, max)
    lowest = reversed(list(accumulate(reversed(places), min)))
    rows = zip(items, places, highest, lowest, strict=True)
    return {item for item, place, high, low in rows if not high == place == low}

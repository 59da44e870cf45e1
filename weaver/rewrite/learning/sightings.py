"""How often a text has come, and whether it has ever changed places with another."""

from array import array
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from cachetools import LRUCache

_MATURE = 5
"""Conversations in which a text must have come, before its rate means anything."""
_SELDOM = 20
"""A text is steady if it has changed places in fewer than one in so many."""
_USUAL = 0.5
"""A rarer text, such as a heading in popular documents, must also have come as many times."""
_COMPARED = 8
"""Earlier requests with which one is compared."""
_HALVED_AT = 512
"""So that the counts follow the traffic."""


class Asker(NamedTuple):
    """Hashes of a request's conversation and of its question."""

    conversation: int
    question: int
    is_application: bool = False
    """Whether the text is not the user's to arrange, so that a chat's own turns can be compared."""


class _Visit(NamedTuple):
    asker: Asker
    items: "array[int]"
    stems: "array[int]"


@dataclass(slots=True)
class _Item:
    last: _Visit
    since: int  # its group's count of conversations, before its first
    before: _Visit | None = None
    count: int = 1
    flips: int = 0
    mixes: bool = False  # whether it has come with quite other companions


class _Meeting(NamedTuple):
    """A request beside one earlier request with which it shares items."""

    common: list[int]
    moved: set[int]
    is_asked_anew: bool
    is_mixed: bool
    is_follow_up: bool
    """Whether the application has chosen some other passages for a later turn of one chat."""
    opens: bool
    closes: bool


class Compared(NamedTuple):
    """What a request's items show, beside those of earlier conversations."""

    recur: bool = False
    flip: bool = False
    ranked: frozenset[int] = frozenset()
    """Those that have changed places for another question, and that have come in other company."""
    asked_anew: bool = False
    """Whether any has come for another question."""
    mixed: bool = False
    """And whether that was in quite other company."""
    opens: bool = False
    """Whether an item that came first, then or now, has also stood further on."""
    closes: bool = False


class Sightings:
    """An item is a hash, which differs from group to group. The caller holds a lock."""

    def __init__(self, size: int) -> None:
        self._items = LRUCache[int, _Item](size)
        self._groups = LRUCache[Hashable, tuple[int, int]](size // 8)  # a count, and the latest

    def is_shared(self, item: int, conversation: int) -> bool:
        """Tell whether another conversation has had it."""
        known = self._items.get(item)
        return known is not None and (known.count > 1 or known.last.asker[0] != conversation)

    def has_moved(self, item: int) -> bool:
        known = self._items.get(item)
        return known is not None and known.flips > 0

    def is_unfailing(self, group: Hashable, item: int) -> bool:
        """Tell whether it has been in every conversation since it first came."""
        known = self._items.get(item)
        now, _ = self._groups.get(group, (0, 0))
        return known is not None and known.count >= now - known.since

    def rates(self, group: Hashable, items: Sequence[int]) -> dict[int, tuple[float, bool]]:
        """For those that have come often: their share of the group's conversations, and whether
        they have kept their place.
        """
        now, _ = self._groups.get(group, (0, 0))
        known = ((item, self._items.get(item)) for item in items)
        rates = {}
        for item, each in known:
            if each and each.count >= _MATURE:
                rate = each.count / max(now - each.since, each.count)
                has_had_time = rate >= _USUAL or each.count >= _SELDOM
                rates[item] = rate, has_had_time and each.flips * _SELDOM < each.count
        return rates

    def see(
        self, group: Hashable, items: Sequence[int], asker: Asker, stems: Sequence[int] = ()
    ) -> Compared:
        """Take items in their order, each once. By its stem, an item is known after an edit.

        Items with stems are passages, for which one more visit is kept, so that proof comes sooner.
        """
        now, latest = self._groups.get(group, (0, 0))
        now += latest != asker.conversation
        self._groups[group] = now, asker.conversation
        visit = _Visit(asker, array("q", items), array("q", stems))
        known = {item: self._items[item] for item in items if item in self._items}
        others = {n: each for n, each in known.items() if each.last.asker[0] != asker.conversation}
        compared = known if asker.is_application else others
        meetings = [_meet(visit, earlier) for earlier in _visits(compared.values(), asker)]
        flipped = set[int]().union(*(meeting.moved for meeting in meetings))
        varied = (each for each in meetings if each.is_mixed or each.is_follow_up)
        mixed = set[int]().union(*(meeting.common for meeting in varied))
        for item in items:
            if item not in known:
                self._items[item] = _Item(visit, now - 1)
                continue
            known[item].mixes |= item in mixed
            if item in others:
                _count(known[item], now, item in flipped)
                known[item].before = known[item].last if stems else None
                known[item].last = visit
        return _summed(meetings, {item for item, each in known.items() if each.mixes})


def _visits(items: Collection[_Item], asker: Asker) -> list[_Visit]:
    """Return the latest requests that had those items, and that may be compared."""
    every = [*(item.last for item in items), *(item.before for item in items)]
    visits = (each for each in every if each)
    others = {
        id(each): each
        for each in visits
        if asker.is_application or each.asker.conversation != asker.conversation
    }
    return list(others.values())[:_COMPARED]


def _count(item: _Item, now: int, has_flipped: bool) -> None:
    item.count += 1
    item.flips += has_flipped
    if item.count == _HALVED_AT:
        item.count //= 2
        item.flips //= 2
        item.since = (item.since + now) // 2


def _meet(visit: _Visit, earlier: _Visit) -> _Meeting:
    now = visit.items
    then = earlier.items
    places = {item: place for place, item in enumerate(then)}
    common = [item for item in now if item in places]
    alike = max(len(common), len(set(visit.stems).intersection(earlier.stems)))
    is_one_chat = visit.asker.conversation == earlier.asker.conversation
    return _Meeting(
        common,
        moved=_out_of_order(common, [places[item] for item in common]),
        is_asked_anew=visit.asker.question != earlier.asker.question,
        is_mixed=2 * alike <= min(len(now), len(then)),
        is_follow_up=is_one_chat and alike < min(len(now), len(then)),
        opens=now[0] in then[1:] or then[0] in now[1:],
        closes=now[-1] in then[:-1] or then[-1] in now[:-1],
    )


def _summed(meetings: list[_Meeting], mixing: set[int]) -> Compared:
    anew = [meeting for meeting in meetings if meeting.is_asked_anew]
    moved = frozenset[int]().union(*(meeting.moved for meeting in anew))
    return Compared(
        recur=bool(meetings),
        flip=any(meeting.moved for meeting in meetings),
        ranked=moved & mixing,
        asked_anew=bool(anew),
        mixed=any(meeting.is_mixed for meeting in anew),
        opens=any(meeting.opens for meeting in anew),
        closes=any(meeting.closes for meeting in anew),
    )


def _out_of_order(items: list[int], places: list[int]) -> set[int]:
    highest = accumulate(places, max)
    lowest = reversed(list(accumulate(reversed(places), min)))
    rows = zip(items, places, highest, lowest, strict=True)
    return {item for item, place, high, low in rows if not high == place == low}

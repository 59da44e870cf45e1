"""What an application's traffic has shown of one reading, and when that is proof."""

from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from weaver.rewrite.learning.joins import Break, Stretch, gaps_of, likeliest
from weaver.rewrite.learning.sightings import Compared
from weaver.rewrite.memory import Numbers

WITNESSES = 8
"""Conversations that must each show new passages in another order than an earlier one had."""
_EDGES = 3
"""Times that a first or a last passage must have stood elsewhere too."""
_MIXED = 0.15
_MOVED_ENDS = 0.1
"""Of the requests whose passages have come for another question, the shares in which that must
have been in other company, and in which an end must have moved. Enough traffic of any kind has a
few accidents, so a count alone proves nothing."""
_JOINS = 8
"""Cuts from which the joiner is taken."""
_GAPS = 16
_EXACT = 0.25
"""Documents that were neighbours by chance look like one, but less often than this."""


class Stage(IntEnum):
    """How far the evidence has got."""

    UNUSABLE = 0  # code, or two numbered parts
    SORTED = 1
    NEW = 2  # no passage has come twice
    RECURS = 3
    FLIPS = 4
    RANKED = 5


class Proof(NamedTuple):
    """All that a worker needs to act on a reading."""

    opens: bool
    """Whether its first passage is known to be a document, and not the user's words."""
    closes: bool
    joiner: str = ""
    is_exact: bool = False
    """Whether the joiner seldom stands inside a document."""

    def packed(self) -> Numbers:
        return int(self.opens), int(self.closes), int(self.is_exact), *map(ord, self.joiner)

    @classmethod
    def unpacked(cls, numbers: Numbers) -> "Proof":
        opens, closes, is_exact, *joiner = numbers
        return cls(bool(opens), bool(closes), "".join(map(chr, joiner)), bool(is_exact))


@dataclass
class Evidence:
    requests: int = 0
    stage: Stage = Stage.UNUSABLE
    witnesses: set[int] = field(default_factory=set)
    _passages: set[int] = field(default_factory=set)
    _asked_anew: int = 0
    _mixed: int = 0
    _opens: int = 0
    _closes: int = 0
    _between: Counter[str] = field(default_factory=Counter)  # gaps between documents
    _inside: Counter[str] = field(default_factory=Counter)

    @property
    def _mixes(self) -> bool:
        return self._mixed >= _MIXED * self._asked_anew

    def reach(self, stage: Stage) -> None:
        self.stage = max(self.stage, stage)

    def add(self, compared: Compared, passages: set[int], conversation: int) -> None:
        """Of the items that were compared, only `passages` are long enough to prove a ranking."""
        ranked = compared.ranked & passages
        self._asked_anew += compared.asked_anew
        self._mixed += compared.mixed
        self._opens += compared.opens
        self._closes += compared.closes
        if len(self.witnesses) < WITNESSES and ranked - self._passages:
            if conversation not in self.witnesses:
                self._passages |= ranked
            self.witnesses.add(conversation)
        self.reach(Stage.RECURS if compared.recur else Stage.NEW)
        if compared.flip:
            self.reach(Stage.RANKED if ranked and self._mixes else Stage.FLIPS)

    def add_breaks(self, stretch: Stretch, breaks: dict[int, Break]) -> None:
        self._between = _with(self._between, gaps_of(stretch, breaks, Break.BOUNDARY))
        self._inside = _with(self._inside, gaps_of(stretch, breaks, Break.INSIDE))

    def proof(self, told: Proof | None, needs_joiner: bool) -> Proof | None:
        """What another worker has `told` stands, and this one's evidence adds to it."""
        if told is None and (len(self.witnesses) < WITNESSES or not self._mixes):
            return None
        told = told or Proof(opens=False, closes=False)
        enough = max(_EDGES, _MOVED_ENDS * self._asked_anew)
        opens = told.opens or self._opens >= enough
        closes = told.closes or self._closes >= enough
        proof = told._replace(opens=opens, closes=closes)
        if self._between.total() >= _JOINS:
            joiner = likeliest(self._between)
            inside = sum(count for gap, count in self._inside.items() if joiner in gap)
            proof = proof._replace(joiner=joiner, is_exact=inside < _EXACT * self._between[joiner])
        return None if needs_joiner and not proof.joiner else proof


def _with(counts: Counter[str], gaps: list[str]) -> Counter[str]:
    counts.update(gaps)
    return Counter(dict(counts.most_common(_GAPS))) if len(counts) > _GAPS else counts

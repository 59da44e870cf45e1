"""What is known of each layout, and which pieces of a turn may therefore move."""

from itertools import chain, dropwhile, pairwise
from typing import NamedTuple

from cachetools import LRUCache

from weaver.formats.transcript import Turn
from weaver.rewrite.finders.runs import with_run
from weaver.rewrite.learning.evidence import Evidence, Proof, ReadingTrial, Stage
from weaver.rewrite.learning.joins import Joins, LineBreak, Stretch, paragraphs
from weaver.rewrite.learning.readings import Kind, Subject, rebuilt
from weaver.rewrite.learning.sightings import Asker, Sightings
from weaver.rewrite.memory import Memory, Numbers

_PASSAGES = 32_768
_LAYOUTS = 4096
_FIXED = 0.5
"""A passage that keeps its place in such a share of the requests is the application's own."""


class Portion(NamedTuple):
    """A document, or a paragraph of bare text."""

    start: int
    end: int
    follows: bool = False
    """Whether it may be the rest of the one before."""
    unseen: bool = False
    """Whether no other conversation is known to have had it."""


class Selection(NamedTuple):
    """The pieces from `first` to `stop` may move. The others are left as plain text."""

    kind: Kind
    first: int
    stop: int
    pieces: list[Portion]

    def packed(self) -> Numbers:
        return tuple(map(int, chain((self.kind, self.first, self.stop), *self.pieces)))

    @classmethod
    def unpacked(cls, numbers: Numbers) -> "Selection":
        kind, first, stop, *rest = numbers
        rows = zip(rest[::4], rest[1::4], map(bool, rest[2::4]), map(bool, rest[3::4]), strict=True)
        return cls(Kind(kind), first, stop, [Portion(*row) for row in rows])

    def read(self, subject: Subject, whole: Turn | None = None) -> Turn:
        """Return the turn with its run. `whole` has one of all the pieces, if that is at hand."""
        pieces = self.pieces[self.first : self.stop]
        turn = whole if whole and len(pieces) == len(self.pieces) else self._parsed(subject)
        assert turn.run is not None
        documents = tuple(
            document._replace(unseen=True) if piece.unseen else document
            for document, piece in zip(turn.run.documents, pieces, strict=True)
        )
        return turn._replace(run=turn.run._replace(documents=documents))

    def _parsed(self, subject: Subject) -> Turn:
        spans = [(piece.start, piece.end) for piece in self.pieces]
        found = rebuilt(self.kind, subject.view.text, spans)
        assert found is not None
        extents = tuple(
            extent._replace(follows=True) if piece.follows else extent
            for extent, piece in zip(found.extents, self.pieces, strict=True)
        )
        found = found._replace(extents=extents[self.first : self.stop])
        return with_run(subject.turn, subject.view, found)


class _Unit(NamedTuple):
    """Pieces that move together."""

    ranks: range
    has_moved: bool
    """Whether the application has itself sent it in another place."""


class _Ends(NamedTuple):
    first: bool
    last: bool


class Layouts:
    """Evidence is one worker's, and proofs are shared. The caller holds a lock, but for `proof`."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._passages = Sightings(_PASSAGES)
        self._ends = Sightings(_LAYOUTS)
        self._joins = Joins(2 * _PASSAGES)
        self._evidence = LRUCache[bytes, Evidence](_LAYOUTS)

    def proof(self, layout: bytes) -> Proof | None:
        numbers = self._memory.get(layout)
        return Proof.unpacked(numbers[1:]) if numbers else None

    def publish(self, layout: bytes, proof: Proof, stamp: int) -> None:
        """A note that has not changed is not published, so it begins with a stamp."""
        self._memory.keep(layout, (stamp, *proof.packed()))

    def see(
        self, trial: ReadingTrial, proof: Proof | None, conversation: int, instructs: bool
    ) -> Evidence:
        """Return its layout's evidence, with what it adds."""
        evidence = self._evidence.setdefault(trial.layout, Evidence())
        evidence.requests += 1
        evidence.reach(trial.stage)
        if trial.stage is not Stage.NEW:
            return evidence
        asker = Asker(conversation, trial.question)
        self._ends.see(trial.layout, list(filter(None, trial.reading.ends)), asker)
        needs_only_joins = trial.stretch and proof and proof.opens and proof.closes
        if not needs_only_joins:
            items = list(dict.fromkeys(trial.items))
            own = asker._replace(is_application=instructs)
            compared = self._passages.see(trial.layout, items, own, trial.stems)
            evidence.add(compared, trial.passages, conversation)
        if trial.stretch:
            evidence.add_breaks(trial.stretch, self._joins.breaks(trial.stretch))
            self._joins.see(trial.stretch, conversation)
        return evidence

    def select(self, trial: ReadingTrial, proof: Proof, conversation: int) -> Selection | None:
        if trial.stretch and trial.stage is Stage.UNUSABLE:
            return None
        newcomers = self._newcomers(trial)
        if trial.stretch:
            pieces, units = self._paragraphs(trial, trial.stretch, proof, conversation)
            units = _from_proven_end(units, proof.opens, newcomers.first)
            units = _from_proven_end(units[::-1], proof.closes, newcomers.last)[::-1]
            ranks = range(units[0].ranks.start, units[-1].ranks.stop) if units else range(0)
        else:
            pieces = self._documents(trial, conversation)
            ranks = self._ranked(trial, proof, newcomers)
        if len(ranks) < 2:
            return None
        return Selection(trial.reading.kind, ranks.start, ranks.stop, pieces)

    def _newcomers(self, trial: ReadingTrial) -> _Ends:
        """A line that has always held an end, since it first did, may be new in the template."""
        return _Ends(*(self._ends.is_unfailing(trial.layout, end) for end in trial.reading.ends))

    def _paragraphs(
        self, trial: ReadingTrial, stretch: Stretch, proof: Proof, conversation: int
    ) -> tuple[list[Portion], list[_Unit]]:
        kinds = (LineBreak.BOUNDARY, LineBreak.LIKELY) if proof.is_exact else (LineBreak.BOUNDARY,)
        cuts = {line for line, kind in self._joins.breaks(stretch).items() if kind in kinds}
        pieces = []
        moved = []
        for span, lines in paragraphs(stretch, proof.joiner):
            follows = lines[0] > 0 and lines[0] not in cuts
            is_shared = all(self._joins.is_shared(stretch, n, conversation) for n in lines)
            pieces.append(Portion(*span, follows, unseen=not is_shared))
            moved.append(is_shared and self._passages.has_moved(trial.items[lines[0]]))
        starts = [rank for rank, piece in enumerate(pieces) if not piece.follows]
        spans = pairwise([*starts, len(pieces)])
        return pieces, [_Unit(range(start, stop), all(moved[start:stop])) for start, stop in spans]

    def _documents(self, trial: ReadingTrial, conversation: int) -> list[Portion]:
        found = trial.reading.found
        unseen = [not self._passages.is_shared(item, conversation) for item in trial.items]
        rows = zip(found.extents, unseen * found.copies, strict=True)
        return [Portion(extent.start, extent.end, unseen=flag) for extent, flag in rows]

    def _ranked(self, trial: ReadingTrial, proof: Proof, newcomers: _Ends) -> range:
        """Leave out fixed passages at either end, and one whose own end is not known."""
        kind = trial.reading.kind
        found = trial.reading.found
        if found.copies > 1 or found.echoes:
            return range(len(found.extents))
        rates = self._passages.rates(trial.layout, trial.items)
        fixed = {item for item, (rate, stays) in rates.items() if stays and rate >= _FIXED}
        ranks = [rank for rank, item in enumerate(trial.items) if item not in fixed] or [0]
        doubts_first = kind is Kind.FOOTED and (newcomers.first or not proof.opens)
        doubts_last = kind is Kind.HEADED and (newcomers.last or not proof.closes)
        first = max(ranks[0], int(doubts_first))
        stop = min(ranks[-1] + 1, len(trial.items) - doubts_last)
        return range(first, stop)


def _from_proven_end(units: list[_Unit], is_proven: bool, is_newcomer: bool) -> list[_Unit]:
    """Where the user's words may stand, begin with the first that is known to be ranked."""
    if is_proven:
        return units[1:] if is_newcomer else units
    return list(dropwhile(lambda unit: not unit.has_moved, units[1:]))

"""Which pieces of a turn are its documents, as numbers from which it can be read again."""

from itertools import chain
from typing import NamedTuple

from weaver.formats.transcript import Turn
from weaver.rewrite.finders.runs import with_run
from weaver.rewrite.learning.readings import Kind, rebuilt
from weaver.rewrite.learning.trials import Subject
from weaver.rewrite.memory import Numbers


class Piece(NamedTuple):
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
    pieces: list[Piece]

    def packed(self) -> Numbers:
        return tuple(map(int, chain((self.kind, self.first, self.stop), *self.pieces)))

    @classmethod
    def unpacked(cls, numbers: Numbers) -> "Selection":
        kind, first, stop, *rest = numbers
        rows = zip(rest[::4], rest[1::4], map(bool, rest[2::4]), map(bool, rest[3::4]), strict=True)
        return cls(Kind(kind), first, stop, [Piece(*row) for row in rows])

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

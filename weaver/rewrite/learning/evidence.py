"""What each reading of a turn offers as evidence of its layout, and when that adds up to proof."""

import re
from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from weaver.formats.transcript import Document, Run, Transcript, Turn, words_of
from weaver.rewrite.finders.fields import unscored
from weaver.rewrite.finders.finder import Span
from weaver.rewrite.finders.records import PASSAGE
from weaver.rewrite.finders.runs import with_run
from weaver.rewrite.learning.joins import LineBreak, Stretch, gaps_of, likeliest
from weaver.rewrite.learning.pages import hashed, is_prose
from weaver.rewrite.learning.readings import Kind, Reading, Subject
from weaver.rewrite.learning.sightings import Compared
from weaver.rewrite.memory import Numbers
from weaver.rewrite.text import joined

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
_LINE = 60
"""Characters in a line of bare text that can show a ranking."""
_STEM = 32
"""The characters at its start by which a text is still known after an edit."""
_DECIMAL = re.compile(r"\d\.\d+")


class Stage(IntEnum):
    """How far the evidence has got."""

    UNUSABLE = 0  # code, or two numbered parts
    SORTED = 1
    NEW = 2  # no passage has come twice
    RECURS = 3
    FLIPS = 4
    RANKED = 5


class ReadingTrial(NamedTuple):
    """One reading of one turn."""

    layout: bytes
    reading: Reading
    question: int
    stage: Stage
    """Only one that is `NEW` is compared with others."""
    items: list[int]
    """A hash of each document, or of each line of bare text."""
    stems: list[int]
    passages: set[int]
    """The items that are fit to show a ranking."""
    stretch: Stretch | None = None
    """Its lines, if it is bare text."""
    whole: Turn | None = None
    """Otherwise, the turn with all that the reading has found."""

    @classmethod
    def of(
        cls, came: Transcript, subject: Subject, layout: bytes, reading: Reading
    ) -> "ReadingTrial":
        question = _question_of(came, subject.turn, subject.view.text, reading.span)
        read = _of_lines if reading.kind is Kind.JOINED else _of_documents
        return read(subject, layout, reading, question)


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

    def add_breaks(self, stretch: Stretch, breaks: dict[int, LineBreak]) -> None:
        self._between = _with(self._between, gaps_of(stretch, breaks, LineBreak.BOUNDARY))
        self._inside = _with(self._inside, gaps_of(stretch, breaks, LineBreak.INSIDE))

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


def _question_of(came: Transcript, turn: Turn, text: str, documents: Span) -> int:
    """Return a hash of what a request says besides those documents."""
    start, end = documents
    asked = (each for each in came.turns if each.role == "user" and each is not turn)
    words = [joined(words_of(each.before)) for each in asked]
    arguments = repr(turn.call.arguments) if turn.call else ""
    around = text[:start], text[end:]
    if turn.role == "user" and not (words or all(map(str.strip, around))):
        # With no template on one side, the question may be the line at that end.
        lines = text[start:end].splitlines()
        words += [
            line
            for line, side in zip((lines[0], lines[-1]), around, strict=True)
            if not side.strip()
        ]
    return hash((*words, arguments, *(around if turn.role != "tool" else ())))


def _of_lines(subject: Subject, layout: bytes, reading: Reading, question: int) -> ReadingTrial:
    text = subject.view.text
    stretch = Stretch.of(text, reading.found.extents, subject.group)
    lines = [text[start:end] for start, end in stretch.spans]
    items = [hash((layout, line)) for line in stretch.lines]
    stems = [hash(line[:_STEM]) for line in lines]
    passages = {item for item, line in zip(items, lines, strict=True) if _may_rank(line)}
    stage = Stage.NEW if is_prose(text[slice(*reading.span)]) else Stage.UNUSABLE
    return ReadingTrial(layout, reading, question, stage, items, stems, passages, stretch=stretch)


def _of_documents(subject: Subject, layout: bytes, reading: Reading, question: int) -> ReadingTrial:
    whole = with_run(subject.turn, subject.view, reading.found)
    run = whole.run
    assert run is not None
    documents = run.documents[: len(run.documents) // run.copies]
    items = [hashed(layout, _identity(document)) for document in documents]
    stems = [hash(document.text[:_STEM]) for document in documents]
    passages = {item for item, each in zip(items, documents, strict=True) if _is_passage(each)}
    stage = _stage(run, passages)
    return ReadingTrial(layout, reading, question, stage, items, stems, passages, whole=whole)


def _may_rank(line: str) -> bool:
    """A table's rows are in the order that its reader has asked for."""
    return len(line) >= _LINE and not line.startswith("|")


def _is_passage(document: Document) -> bool:
    return len(document.text) >= PASSAGE and is_prose(document.text)


def _identity(document: Document) -> str:
    """A passage must keep its title, or its reading has parted it from that."""
    markup = "".join(words_of(unscored(document.markup)))
    return _DECIMAL.sub("", markup).strip() + document.text.strip()


def _stage(run: Run, passages: set[int]) -> Stage:
    """Two numbered parts may have a role each, as the answers that a judge compares."""
    if not passages or (run.labelled and len(run.documents) < 3):
        return Stage.UNUSABLE
    return Stage.SORTED if run.pinned else Stage.NEW

"""A turn that is studied, and what one reading of it offers as evidence."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from weaver.formats.transcript import Document, Run, Transcript, Turn, words_of
from weaver.rewrite.finders.fields import unscored
from weaver.rewrite.finders.finder import View, inner_view
from weaver.rewrite.finders.records import PASSAGE
from weaver.rewrite.finders.runs import part_spans, with_run
from weaver.rewrite.learning.conversations import question_of
from weaver.rewrite.learning.evidence import Stage
from weaver.rewrite.learning.joins import Stretch
from weaver.rewrite.learning.pages import hashed, is_prose
from weaver.rewrite.learning.readings import Kind, Reading, structured
from weaver.rewrite.memory import digest

SHORTEST = 2 * PASSAGE
LONGEST = 500_000
"""Characters in a turn that is read."""
_LINE = 60
"""Characters in a line of bare text that can show a ranking."""
_STEM = 32
"""The characters at its start by which a text is still known after an edit."""
_DECIMAL = re.compile(r"\d\.\d+")


@dataclass(frozen=True)
class Subject:
    """A turn that could hold documents."""

    turn: Turn
    text: str
    group: bytes
    """Names its tenant, model, role and tool. Turns are compared only within a group."""
    name: bytes

    @classmethod
    def of(cls, came: Transcript, turn: Turn) -> "Subject | None":
        text = "".join(words_of(turn.before))
        if not SHORTEST <= len(text) <= LONGEST:
            return None
        group = digest(came.context, turn.role, turn.call and turn.call.tool)
        return cls(turn, text, group, digest("learned", group, text=text))

    @cached_property
    def view(self) -> View:
        inner = inner_view(self.text) if self.turn.role == "tool" else None
        return inner or View.of(self.text)

    def listed(self) -> Reading | None:
        """Return the reading that its structure gives, if there is one."""
        has_parts = self.turn.role == "tool" and not self.view.is_escaped
        return structured(self.view.text, part_spans(self.turn) if has_parts else ())

    def is_filled_by(self, listed: Reading | None) -> bool:
        """A tool's result that is mostly a list need not be read as lines."""
        if listed is None or self.turn.role != "tool":
            return False
        start, end = listed.found.outer or listed.span
        return end - start > len(self.view.text) / 2


class Trial(NamedTuple):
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
    def of(cls, came: Transcript, subject: Subject, layout: bytes, reading: Reading) -> "Trial":
        question = question_of(came, subject.turn, subject.view.text, reading.span)
        read = _of_lines if reading.kind is Kind.JOINED else _of_documents
        return read(subject, layout, reading, question)


def _of_lines(subject: Subject, layout: bytes, reading: Reading, question: int) -> Trial:
    text = subject.view.text
    stretch = Stretch.of(text, reading.found.extents, subject.group)
    lines = [text[start:end] for start, end in stretch.spans]
    items = [hash((layout, line)) for line in stretch.lines]
    stems = [hash(line[:_STEM]) for line in lines]
    passages = {item for item, line in zip(items, lines, strict=True) if _may_rank(line)}
    stage = Stage.NEW if is_prose(text[slice(*reading.span)]) else Stage.UNUSABLE
    return Trial(layout, reading, question, stage, items, stems, passages, stretch=stretch)


def _of_documents(subject: Subject, layout: bytes, reading: Reading, question: int) -> Trial:
    whole = with_run(subject.turn, subject.view, reading.found)
    run = whole.run
    assert run is not None
    documents = run.documents[: len(run.documents) // run.copies]
    items = [hashed(layout, _identity(document)) for document in documents]
    stems = [hash(document.text[:_STEM]) for document in documents]
    passages = {item for item, each in zip(items, documents, strict=True) if _is_passage(each)}
    stage = _stage(run, passages)
    return Trial(layout, reading, question, stage, items, stems, passages, whole=whole)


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

"""`--auto`: the step that finds documents where the traffic has shown a ranking.

Each new turn is read in every way that could be right. A reading and the template around it are a
layout, for which evidence gathers until it is proof. `find` only reads what is known, and `learn`
adds to it. All that is kept is hashes and numbers.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cachetools import LRUCache

from weaver.formats.transcript import Transcript, Turn, last_answer
from weaver.rewrite.finders import MAX_ALL_DOCUMENTS
from weaver.rewrite.finders.finder import UnclearError
from weaver.rewrite.learning.evidence import ReadingTrial
from weaver.rewrite.learning.layouts import Layouts, Selection
from weaver.rewrite.learning.pages import Page, TemplateLines
from weaver.rewrite.learning.readings import Reading, Subject, readings
from weaver.rewrite.learning.telling import Teller
from weaver.rewrite.memory import Memory, digest
from weaver.rewrite.text import turn_text
from weaver.support.threads import ForkSafeLock

_MOST_TURNS = 16
"""New turns of one request that are read."""
_BARREN = 4096
"""Texts that are remembered to have had no documents."""
_AGAIN = 256
"""After so many requests such a text is read again, and a layout is published again, since a store
keeps only the latest notes."""
_BRANCHES = 4
"""A user's turn that has been followed by so many others is a fixed example or a greeting."""
_CONVERSATIONS = 16_384
_LONGEST_PREAMBLE = 32


class Lesson(NamedTuple):
    """What one new turn has to teach."""

    subject: Subject
    page: Page | None
    trials: list[ReadingTrial]
    selection: Selection | None = None
    """Its documents, if its layout is proven. That layout's trial is then the only one."""


class Learner:
    """Learns one proxy's layouts. It is safe to share."""

    def __init__(self, memory: Memory, teller: Teller, is_open: Callable[[Turn], bool]) -> None:
        """`is_open` tells whether a turn may be read."""
        self._memory = memory
        self._teller = teller
        self._is_open = is_open
        self._guard = ForkSafeLock()
        self._conversations = _Conversations()
        self._templates = TemplateLines(memory)
        self._layouts = Layouts(memory)
        self._barren = LRUCache[bytes, int](_BARREN)  # the era in which each was read
        self._clock = 0  # it passes with the requests, and leaps at each proof

    def find(self, came: Transcript) -> tuple[Transcript, list[Lesson]]:
        """Give a run to each turn that has none, and whose layout is proven.

        A turn is read as it was the first time, so that a history stays as it was sent.
        """
        turns = {}
        lessons: list[Lesson] = []
        new = _new_turns(came.turns)
        room = MAX_ALL_DOCUMENTS - sum(len(run.documents) for _, run in came.runs())
        for index, turn in enumerate(came.turns):
            subject = Subject.of(came, turn) if self._is_open(turn) else None
            if subject is None:
                continue
            kept = self._memory.get(subject.name)
            with contextlib.suppress(UnclearError):
                if kept is not None:
                    turn = Selection.unpacked(kept).read(subject)
                elif index in new and len(lessons) < _MOST_TURNS and not self._is_barren(subject):
                    turn, lesson = self._study(came, subject)
                    lessons.append(lesson)
            if turn.run and len(turn.run.documents) <= room:
                room -= len(turn.run.documents)
                turns[index] = turn._replace(retrieves=turn.call is not None)
        return came.with_turns(turns), lessons

    def learn(self, came: Transcript, lessons: Sequence[Lesson]) -> None:
        """Take each request once."""
        with self._guard.lock:
            self._clock += 1
            self._teller.saw(came)
            conversation = self._conversations.see(came)
            self._templates.see_opening(came, conversation)
        for lesson in lessons:
            if lesson.selection:
                self._memory.keep(lesson.subject.name, lesson.selection.packed())
            with self._guard.lock:
                if not lesson.selection:
                    self._barren[lesson.subject.name] = self._clock // _AGAIN
                if lesson.page:
                    self._templates.see(lesson.page, conversation)
                for trial in lesson.trials:
                    self._weigh(came, lesson, trial, conversation)

    def _is_barren(self, subject: Subject) -> bool:
        with self._guard.lock:
            return self._barren.get(subject.name) == self._clock // _AGAIN

    def _study(self, came: Transcript, subject: Subject) -> tuple[Turn, Lesson]:
        """Follow the first reading that is proven. With none, they are all on trial."""
        listed = subject.listed()
        page = None if subject.is_filled_by(listed) else Page.of(subject.view.text, subject.group)
        with self._guard.lock:
            page = page and self._templates.marked(page)
            application = self._templates.application(came, subject.turn, page)
        unproven: list[tuple[bytes, Reading]] = []
        for reading in readings(page, listed):
            shape = int(reading.kind), reading.form, reading.frame
            layout = digest("layout", subject.group, application, *shape)
            if proof := self._layouts.proof(layout):
                trial = ReadingTrial.of(came, subject, layout, reading)
                with self._guard.lock:
                    selection = self._layouts.select(trial, proof, self._conversations.of(came))
                turn = selection.read(subject, trial.whole) if selection else subject.turn
                return turn, Lesson(subject, page, [trial], selection)
            unproven.append((layout, reading))
        trials = []
        for layout, reading in unproven:
            with contextlib.suppress(UnclearError):
                trials.append(ReadingTrial.of(came, subject, layout, reading))
        return subject.turn, Lesson(subject, page, trials)

    def _weigh(
        self, came: Transcript, lesson: Lesson, trial: ReadingTrial, conversation: int
    ) -> None:
        turn = lesson.subject.turn
        told = self._layouts.proof(trial.layout)
        evidence = self._layouts.see(trial, told, conversation, turn.instructs)
        proof = evidence.proof(told, needs_joiner=trial.stretch is not None)
        if proof is None:
            if trial is lesson.trials[0]:
                self._teller.waits(turn, trial.reading, evidence)
            return
        if proof != told or evidence.requests % _AGAIN == 0:
            self._templates.publish(came, lesson.page, stamp=evidence.requests)
            self._layouts.publish(trial.layout, proof, stamp=evidence.requests)
        if told is None:
            self._clock += _AGAIN
        self._teller.found(trial.layout, turn, trial.reading, lesson.page, proof)


class _Conversations:
    """A conversation is known by its first turn of the user's own. The caller holds a lock."""

    def __init__(self) -> None:
        self._next = LRUCache[int, set[int]](_CONVERSATIONS)

    def of(self, came: Transcript) -> int:
        return self._first_own(came, _names(came))

    def see(self, came: Transcript) -> int:
        names = _names(came)
        conversation = self._first_own(came, names)
        following = next(names, None)
        if following is not None:
            self._next.setdefault(conversation, set()).add(following)
        return conversation

    def _first_own(self, came: Transcript, names: Iterator[int]) -> int:
        """Take `names` only as far as that turn."""
        name = hash(came.context)
        for name in names:
            if len(self._next.get(name, ())) < _BRANCHES:
                break
        return name


def _names(came: Transcript) -> Iterator[int]:
    """Yield a hash for each of the user's turns, with those before it."""
    name = hash(came.context)
    for turn in came.turns[: 2 * _LONGEST_PREAMBLE]:
        if turn.role == "user":
            name = hash((name, turn_text(turn)))
            yield name


def _new_turns(turns: Sequence[Turn]) -> set[int]:
    """Return those that no earlier call has had. Instructions may be new with each question."""
    new = set(range(last_answer(turns) + 1, len(turns)))
    is_asked = any(turns[index].role == "user" for index in new)
    if is_asked and not any(turn.binds for turn in turns):
        new.update(index for index, turn in enumerate(turns) if turn.instructs)
    return new

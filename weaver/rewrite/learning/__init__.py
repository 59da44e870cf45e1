"""`--auto`: the step that finds documents where the traffic has shown a ranking.

Each new turn is read in every way that could be right. A reading and the template around it are a
layout, for which evidence gathers until it is proof. `find` only reads what is known, and `learn`
adds to it. All that is kept is hashes and numbers.
"""

import contextlib
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from cachetools import LRUCache

from weaver.formats.transcript import Document, Run, Transcript, Turn, words_of
from weaver.rewrite.finders import MAX_ALL_DOCUMENTS, views
from weaver.rewrite.finders.fields import unscored
from weaver.rewrite.finders.finder import Found, UnclearError
from weaver.rewrite.finders.records import PASSAGE
from weaver.rewrite.finders.runs import part_spans, with_run
from weaver.rewrite.finders.views import View
from weaver.rewrite.learning import joins
from weaver.rewrite.learning.conversations import Conversations, new_turns, question_of
from weaver.rewrite.learning.evidence import Evidence, Proof, Stage
from weaver.rewrite.learning.joins import Break, Joins, Stretch
from weaver.rewrite.learning.pages import Page, hashed, is_prose
from weaver.rewrite.learning.readings import Kind, Reading, readings, rebuilt, structured
from weaver.rewrite.learning.sightings import Asker, Sightings
from weaver.rewrite.learning.telling import Teller
from weaver.rewrite.memory import Memory, Numbers, digest
from weaver.support.threads import ForkSafeLock

SHORTEST, LONGEST = 2 * PASSAGE, 500_000
"""Characters in a turn that is read."""
_MOST_TURNS = 16
"""New turns of one request that are read."""
_TEXTS, _LAYOUTS = 32_768, 4096
"""The lines, the passages and half the edges that are remembered; and the layouts."""
_FIXED = 0.5
"""A passage that keeps its place in such a share of the requests is the application's own."""
_LINE = 60
"""Characters in a line of bare text that can show a ranking."""
_RETOLD = 256
"""A layout is published again after so many requests, since a store keeps only the latest notes."""
_TOLD_LINES = 32
_DECIMAL = re.compile(r"\d\.\d+")


class _Trial(NamedTuple):
    """One reading of one turn."""

    layout: bytes
    reading: Reading
    question: int
    items: list[int]
    """Its passages or its lines, if they are fit to be compared."""
    passages: set[int]
    stage: Stage = Stage.NEW
    stretch: Stretch | None = None


class Lesson(NamedTuple):
    """What one new turn has to teach."""

    turn: Turn
    name: bytes
    group: bytes
    page: Page | None
    trials: list[_Trial]
    kept: Numbers = ()
    """How it was read, if documents were found."""


class Learner:
    def __init__(self, memory: Memory, teller: Teller, is_open: Callable[[Turn], bool]) -> None:
        """`is_open` tells whether a turn may be read."""
        self._memory = memory
        self._teller = teller
        self._is_open = is_open
        self._guard = ForkSafeLock()
        self._conversations = Conversations()
        self._lines = Sightings(_TEXTS)
        self._passages = Sightings(_TEXTS)
        self._joins = Joins(2 * _TEXTS)
        self._evidence = LRUCache[bytes, Evidence](_LAYOUTS)
        self._barren = LRUCache[bytes, int](_LAYOUTS)  # texts with no documents, and when
        self._era = 0  # it passes with the requests, and at each proof

    def find(self, came: Transcript) -> tuple[Transcript, list[Lesson]]:
        """Give a run to each turn that has none, and whose layout is proven.

        A turn is read as it was the first time, so that a history stays as it was sent.
        """
        turns = {}
        lessons: list[Lesson] = []
        new = new_turns(came.turns)
        room = MAX_ALL_DOCUMENTS - sum(len(run.documents) for _, run in came.runs())
        for index, turn in enumerate(came.turns):
            text = "".join(words_of(turn.before)) if self._is_open(turn) else ""
            if not SHORTEST <= len(text) <= LONGEST:
                continue
            group = digest(came.context, turn.role, turn.call and turn.call.tool)
            name = digest("learned", group, text=text)
            kept = self._memory.get(name)
            with contextlib.suppress(UnclearError):
                if kept is not None:
                    turn = _as_kept(turn, _view(turn, text), kept)
                elif index in new and len(lessons) < _MOST_TURNS and not self._is_barren(name):
                    lessons.append(self._study(came, turn, _view(turn, text), name, group))
                    turn = lessons[-1].turn
            if turn.run and len(turn.run.documents) <= room:
                room -= len(turn.run.documents)
                turns[index] = turn._replace(retrieves=turn.call is not None)
        return came.with_turns(turns), lessons

    def learn(self, came: Transcript, lessons: Sequence[Lesson]) -> None:
        """Take each request once."""
        with self._guard.lock:
            conversation = self._conversations.see(came)
            if opening := _opening(came):
                self._lines.see(came.context, [opening], Asker(conversation, 0))
            self._era += 1
            self._teller.saw(came)
        for lesson in lessons:
            if lesson.kept:
                self._memory.keep(lesson.name, lesson.kept)
            with self._guard.lock:
                if not lesson.kept:
                    self._barren[lesson.name] = self._era // _RETOLD
                if lesson.page:
                    self._lines.see(lesson.group, lesson.page.items(), Asker(conversation, 0))
                for trial in lesson.trials:
                    self._weigh(trial, lesson, conversation, _opening(came))

    def _is_barren(self, name: bytes) -> bool:
        with self._guard.lock:
            return self._barren.get(name) == self._era // _RETOLD

    def _study(self, came: Transcript, turn: Turn, view: View, name: bytes, group: bytes) -> Lesson:
        """Follow the first reading that is proven. With none, they are all on trial."""
        is_result = turn.role == "tool"
        listed = structured(
            view.text, part_spans(turn) if is_result and not view.is_escaped else ()
        )
        fills = listed is not None and is_result and _fills(listed, view.text)
        page = None if fills else self._page(view.text, group)
        application = self._application(came, turn, page)
        every = []
        for reading in (
            [listed] if listed and page is None else readings(page, listed) if page else ()
        ):
            layout = digest(
                "layout", group, application, int(reading.kind), reading.form, reading.frame
            )
            proof = self._told(layout)
            if proof is None:
                every.append((layout, reading))
                continue
            trial, whole = self._trial(came, turn, view, group, layout, reading)
            found, kept = self._followed(came, turn, whole, view, trial, proof)
            return Lesson(found, name, group, page, [trial], kept)
        trials = []
        for layout, reading in every:
            with contextlib.suppress(UnclearError):
                trials.append(self._trial(came, turn, view, group, layout, reading)[0])
        return Lesson(turn, name, group, page, trials)

    def _page(self, text: str, group: bytes) -> Page:
        page = Page.of(text, group)
        told = [item for item in page.items() if self._memory.get(_line_name(item)) is not None]
        with self._guard.lock:
            return page.with_template(self._lines, group, told)

    def _application(self, came: Transcript, turn: Turn, page: Page | None) -> Hashable:
        """Several may share a key and a model, but their templates begin differently."""
        first = page.mark(0) if page and turn.role != "tool" else 0
        opening = 0 if turn.instructs or turn.role == "tool" else _opening(came)
        with self._guard.lock:
            is_common = bool(self._lines.rates(came.context, [opening]))
        is_told = self._memory.get(_line_name(opening)) is not None
        return first, opening if is_common or is_told else 0

    def _told(self, layout: bytes) -> Proof | None:
        numbers = self._memory.get(layout)
        return Proof.unpacked(numbers[1:]) if numbers else None

    def _trial(
        self,
        came: Transcript,
        turn: Turn,
        view: View,
        group: bytes,
        layout: bytes,
        reading: Reading,
    ) -> tuple[_Trial, Turn]:
        """Also return the turn with all that the reading has found, if that is not bare text."""
        text = view.text
        question = question_of(came, turn, text, reading.span)
        if reading.kind is Kind.JOINED:
            stretch = Stretch.of(text, reading.found.extents, group)
            items = [hash((layout, line)) for line in stretch.lines]
            pairs = zip(items, stretch.spans, strict=True)
            long = {item for item, (start, end) in pairs if end - start >= _LINE}
            stage = Stage.NEW if is_prose(text[slice(*reading.span)]) else Stage.UNUSABLE
            return _Trial(layout, reading, question, items, long, stage, stretch), turn
        whole = with_run(turn, view, reading.found)
        assert whole.run is not None
        documents = whole.run.documents[: len(whole.run.documents) // whole.run.copies]
        items = [hashed(layout, _identity(document)) for document in documents]
        long = {item for item, each in zip(items, documents, strict=True) if _is_passage(each)}
        return _Trial(layout, reading, question, items, long, _stage(whole.run, long)), whole

    def _followed(
        self, came: Transcript, turn: Turn, whole: Turn, view: View, trial: _Trial, proof: Proof
    ) -> tuple[Turn, Numbers]:
        """Return the turn with its run, and the numbers from which that can be read again."""
        with self._guard.lock:
            conversation = self._conversations.of(came)
            if trial.stretch:
                rows, unseen = self._paragraphs(trial.stretch, proof, conversation)
                first, stop = _proven_paragraphs(rows, unseen, proof)
            else:
                rows = [(each.start, each.end, False) for each in trial.reading.found.extents]
                unseen = [not self._passages.is_shared(item, conversation) for item in trial.items]
                first, stop = self._ranked(trial, proof)
        if stop - first < 2 or (trial.stretch and trial.stage is Stage.UNUSABLE):
            return turn, ()
        kind = trial.reading.kind
        kept = int(kind), first, stop, *(() if kind is Kind.LIST else chain(*rows))
        found = whole if whole.run and stop - first == len(rows) else _as_kept(turn, view, kept)
        assert found.run is not None
        flags = (unseen * found.run.copies)[first:stop]
        documents = zip(found.run.documents, flags, strict=True)
        run = found.run._replace(
            documents=tuple(each._replace(unseen=flag) for each, flag in documents)
        )
        return found._replace(run=run), tuple(map(int, kept))

    def _paragraphs(
        self, stretch: Stretch, proof: Proof, conversation: int
    ) -> tuple[list[tuple[int, int, bool]], list[bool]]:
        """Return the span of each and whether it follows on; and whether each is unseen."""
        kinds = (Break.BOUNDARY, Break.LIKELY) if proof.is_exact else (Break.BOUNDARY,)
        cuts = {0, *(line for line, kind in self._joins.breaks(stretch).items() if kind in kinds)}
        pieces = joins.paragraphs(stretch, proof.joiner)
        rows = [(*span, lines[0] not in cuts) for span, lines in pieces]
        shared = [
            self._joins.is_shared(stretch, n, conversation) for n in range(len(stretch.lines))
        ]
        return rows, [not all(shared[n] for n in lines) for _, lines in pieces]

    def _ranked(self, trial: _Trial, proof: Proof) -> tuple[int, int]:
        """Leave out fixed passages at either end, and one whose own end is not known."""
        found = trial.reading.found
        if found.copies > 1 or found.echoes:
            return 0, len(found.extents)
        rates = self._passages.rates(trial.layout, trial.items)
        fixed = {item for item, (rate, stays) in rates.items() if stays and rate >= _FIXED}
        ranks = [rank for rank, item in enumerate(trial.items) if item not in fixed] or [0]
        first = int(trial.reading.kind is Kind.FOOTED and not proof.opens)
        stop = len(trial.items) - (trial.reading.kind is Kind.HEADED and not proof.closes)
        return max(ranks[0], first), min(ranks[-1] + 1, stop)

    def _weigh(self, trial: _Trial, lesson: Lesson, conversation: int, opening: int) -> None:
        evidence = self._evidence.setdefault(trial.layout, Evidence())
        evidence.requests += 1
        evidence.reach(trial.stage)
        told = self._told(trial.layout)
        is_settled = trial.stretch and told and told.opens and told.closes
        if trial.stage is Stage.NEW and not is_settled:
            asker = Asker(conversation, trial.question)
            compared = self._passages.see(trial.layout, list(dict.fromkeys(trial.items)), asker)
            evidence.add(compared, trial.passages, conversation)
        if trial.stage is Stage.NEW and trial.stretch:
            evidence.add_breaks(trial.stretch, self._joins.breaks(trial.stretch))
            self._joins.see(trial.stretch, conversation)
        proof = evidence.proof(told, needs_joiner=trial.stretch is not None)
        if proof is None:
            if trial is lesson.trials[0]:
                self._teller.waits(lesson.turn, trial.reading, evidence)
            return
        if proof != told or evidence.requests % _RETOLD == 0:
            self._publish(trial.layout, proof, evidence.requests, lesson.page, opening)
        if told is None:
            self._era += _RETOLD
        self._teller.found(trial.layout, lesson.turn, trial.reading, lesson.page, proof)

    def _publish(
        self, layout: bytes, proof: Proof, stamp: int, page: Page | None, opening: int
    ) -> None:
        """A note that has not changed is not published, so each begins with a stamp."""
        for item in _template_of(page, opening):
            self._memory.keep(_line_name(item), (stamp,))
        self._memory.keep(layout, (stamp, *proof.packed()))


def _view(turn: Turn, text: str) -> View:
    return (views.inner(text) if turn.role == "tool" else None) or View.of(text)


def _fills(reading: Reading, text: str) -> bool:
    start, end = reading.found.outer or reading.span
    return end - start > len(text) / 2


def _as_kept(turn: Turn, view: View, kept: Numbers) -> Turn:
    kind, first, stop, *numbers = kept
    found = rebuilt(Kind(kind), view.text, list(zip(numbers[::3], numbers[1::3], strict=True)))
    assert found is not None
    extents = list(found.extents)
    for rank, follows in enumerate(numbers[2::3]):
        extents[rank] = extents[rank]._replace(follows=bool(follows))
    return with_run(turn, view, _only(found._replace(extents=tuple(extents)), first, stop))


def _only(found: Found, first: int, stop: int) -> Found:
    return found._replace(extents=found.extents[first:stop])


def _proven_paragraphs(
    rows: list[tuple[int, int, bool]], unseen: list[bool], proof: Proof
) -> tuple[int, int]:
    """At an end where the user's words may stand, begin with the first document that is known."""
    starts = [rank for rank, (_, _, follows) in enumerate(rows) if not follows]
    stops = [*starts[1:], len(rows)]
    known = [pair for pair in zip(starts, stops, strict=True) if not any(unseen[slice(*pair)])]
    first = 0 if proof.opens else next((start for start, _ in known if start), len(rows))
    inner = (stop for _, stop in reversed(known) if stop < len(rows))
    return first, len(rows) if proof.closes else next(inner, 0)


def _identity(document: Document) -> str:
    """A passage must keep its title, or its reading has parted it from that."""
    markup = _DECIMAL.sub("", "".join(words_of(unscored(document.markup))))
    return markup.strip() + document.text.strip()


def _is_passage(document: Document) -> bool:
    return len(document.text) >= PASSAGE and is_prose(document.text)


def _stage(run: Run, passages: set[int]) -> Stage:
    """Two numbered parts may have a role each, as the answers that a judge compares."""
    if not passages or (run.labelled and len(run.documents) < 3):
        return Stage.UNUSABLE
    return Stage.SORTED if run.pinned else Stage.NEW


def _opening(came: Transcript) -> int:
    """Return a hash of the first words of the instructions, if there are any."""
    first = came.turns[0] if came.turns else None
    words = words_of(first.before) if first and first.instructs else []
    line = words[0].lstrip()[:SHORTEST].partition("\n")[0] if words else ""
    return hashed(came.context, line) if line else 0


def _line_name(item: int) -> bytes:
    return b"line" + item.to_bytes(7)


def _template_of(page: Page | None, opening: int) -> Iterator[int]:
    """Of a long template, the lines beside other text are those that tell where documents are."""
    if opening:
        yield opening
    marks = [page.mark(n) for n in range(len(page.lines))] if page else []
    beside = zip([0, *marks], marks, [*marks[1:], 0], strict=False)
    edges = dict.fromkeys(mark for above, mark, below in beside if mark and not (above and below))
    others = dict.fromkeys(filter(None, marks))
    yield from list(edges | others)[:_TOLD_LINES]

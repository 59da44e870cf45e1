"""From a transcript to the planner's request, and from its plan back."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from weaver.core.cuts import Cuts, key_of
from weaver.core.request import Tie
from weaver.formats.transcript import Coding, Hashed, Opaque, Part, Run, Transcript, Turn, words_of
from weaver.inputs.items import Chunk, Frame
from weaver.inputs.tokens import estimate
from weaver.planner.aside import Phase
from weaver.planner.decision import Decision, FullPrompt
from weaver.planner.excerpts import Trim
from weaver.planner.items import ItemPlanner
from weaver.planner.plan import Plan, decision_of
from weaver.rewrite.cutting import cuttable_texts
from weaver.rewrite.memory import number
from weaver.rewrite.references import has_moved
from weaver.rewrite.text import document_strings, ending, joined, shown, tokens, turn_parts
from weaver.support.threads import Worker

CLOSING = 2
"""Tokens that a chat template puts after a message."""
_WAITING = 64
"""Prompts that may wait for the tokenizer. Any more keep their estimates."""


class Segment(NamedTuple):
    """A stretch of a prompt that the cache model matches whole or not at all."""

    key: int
    text: str
    extra: int = 0  # tokens of the chat template


class Segments(NamedTuple):
    """A prompt as the planner sees it."""

    head: list[Segment]
    history: list[Segment]
    chunks: list[str]
    tail: int

    def lengths(self, count: Callable[[str], int]) -> tuple[int, list[tuple[int, int]], list[int]]:
        def length(segment: Segment) -> int:
            return segment.extra + (count(segment.text) if segment.text else 0)

        history = [(segment.key, length(segment)) for segment in self.history]
        return sum(map(length, self.head)), history, list(map(count, self.chunks))


class Planned(NamedTuple):
    plan: Plan[Any]
    segments: Segments
    units: list[list[int]]
    """The ranks of the documents in each of the planner's chunks."""
    guessed: bool
    """Whether a length is an estimate that the engine's tokenizer can improve."""


def planned_turn(prompt: Transcript) -> int:
    """One run is planned: that of an added call if it is new, and else the last."""
    runs = {n: run for n, run in prompt.runs() if not has_moved(prompt.turns[n])}
    added = (n for n, run in runs.items() if prompt.turns[n].added and run.choice.order is None)
    return next(added, max(runs or dict(prompt.runs())))


class Planning:
    """Asks the planner. No request waits for a tokenizer: a new text is estimated, and counted
    in the background once it is sent.
    """

    def __init__(self, items: ItemPlanner, counts_exactly: Callable[[], bool]) -> None:
        self._items = items
        self._counts_exactly = counts_exactly
        self._uncounted = deque[tuple[Decision, Segments, FullPrompt | None]]()
        self._counter = Worker(self._count_all, prepare=self._uncounted.clear)

    def plan(
        self, prompt: Transcript, opening: int, scope: Hashable, avoid: Sequence[str], phase: Phase
    ) -> Planned:
        """A chat template puts `opening` tokens before each message."""
        index = planned_turn(prompt)
        run = prompt.turns[index].run
        assert run is not None
        segments = self._segments(prompt, index, opening)
        guessed: list[str] = []
        head, history, lengths = segments.lengths(lambda text: self._length(text, guessed))
        chunks = [Chunk(text, None, n) for text, n in zip(segments.chunks, lengths, strict=True)]
        tail = segments.tail + self._items.planner.state.settings.answer_tokens
        frame = Frame(scope, tuple(each.key for each in segments.head), head, tail, history)
        units = self._units(run)
        places = {unit[0]: place for place, unit in enumerate(units)}
        order = run.choice.order and [places[rank] for rank in run.choice.order if rank in places]
        if run.choice.cuts is None:
            ranks = run.ranks or range(len(run.documents))
            query, trim = run.query, Trim(ranks=[ranks[rank] for rank in places])
            texts = [text for rank, text in enumerate(cuttable_texts(run)) if rank in places]
        else:
            cuts = {
                places[rank]: spans for rank, spans in run.choice.cuts.items() if rank in places
            }
            query, trim = None, Trim(given=cuts, ranks=[0] * len(units))
            texts = [run.documents[rank].text for rank in places]
        trim = trim._replace(ties=_ties(run, units))
        plan = self._items.plan(
            chunks, frame, order=order, avoid=avoid, query=query, cut=texts, trim=trim, phase=phase
        )
        return Planned(plan, segments, units, bool(guessed))

    def apply(self, prompt: Transcript, planned: Planned) -> Transcript:
        """Give the planned run its order and its cuts. A spare that is not sent has no spans."""
        index = planned_turn(prompt)
        run = prompt.turns[index].run
        assert run is not None
        plan, units = planned.plan, planned.units
        decision = decision_of(plan)
        cuts: Cuts = decision.cuts if decision else {}
        sent = [place for place in plan.order if place is not None]
        unsent = sorted(set(range(len(units))).difference(sent))
        pinned = max(len(sent) - self._items.planner.state.settings.pin, 0)
        places = *sent[:pinned], *unsent, *sent[pinned:]
        cuts = {**cuts, **dict.fromkeys(unsent, ())}
        if run.choice.order is None:
            run = run.choose(order=tuple(rank for place in places for rank in units[place]))
        if run.choice.cuts is None:
            run = run.choose(cuts={r: spans for place, spans in cuts.items() for r in units[place]})
        return prompt.with_runs({index: run})

    def record(self, planned: Planned, prompt: FullPrompt | None) -> None:
        decision = decision_of(planned.plan)
        if decision is None:
            return
        decision.prompt = None if planned.guessed else prompt
        self._items.record(planned.plan)
        if planned.guessed:
            self._counter.wake()
            if len(self._uncounted) < _WAITING:
                self._uncounted.append((decision, planned.segments, prompt))
            self._counter.nudge()

    def close(self) -> None:
        self._counter.stop(wait=None)

    def _units(self, run: Run) -> list[list[int]]:
        """Documents that stay together are one chunk where chunks are counted off, to be pinned,
        cut or dropped. Elsewhere they are tied, so that the first can hit without the others.
        """
        settings = self._items.planner.state.settings
        if settings.pin or settings.cuts or settings.keep:
            return run.groups()
        return [[rank] for rank in range(len(run.documents))]

    def _segments(self, prompt: Transcript, index: int, opening: int) -> Segments:
        head = [Segment(prompt.start, prompt.tools)]
        history: list[Segment] = []
        for turn in prompt.turns[:index]:
            is_head = not history and (turn.instructs or turn.added)
            if turn.run and turn.run.documents:
                (history or head).append(_start(turn, turn.run, opening))
                history += self._documents(turn, turn.run)
            else:
                whole = _segment(turn.role, turn_parts(turn), opening + CLOSING)
                (head if is_head else history).append(whole)
        turn = prompt.turns[index]
        assert turn.run is not None
        (history or head).append(_start(turn, turn.run, opening))
        chunks = [_chunk(turn.run, unit, whole=True) for unit in self._units(turn.run)]
        later = (_end(turn, turn.run), *map(turn_parts, prompt.turns[index + 1 :]))
        return Segments(head, history, chunks, sum(tokens(joined(parts)) for parts in later))

    def _documents(self, turn: Turn, run: Run) -> list[Segment]:
        """These have the keys that the planner gave them when they were new."""
        groups = {unit[0]: unit for unit in self._units(run)}
        cuts = run.choice.cuts or {}
        segments = []
        for rank in filter(groups.__contains__, shown(run)):
            key = self._items.reader.keys.text(_chunk(run, groups[rank], whole=True))
            key = key_of(key, cuts[rank]) if rank in cuts else key
            segments.append(Segment(key, _chunk(run, groups[rank], whole=False)))
        return [*segments, _segment("end", _end(turn, run), CLOSING)]

    def _length(self, text: str, guessed: list[str]) -> int:
        if isinstance(text, Hashed):
            return text.tokens
        if not self._counts_exactly():
            return self._items.reader.count(text, estimate)
        length = self._items.reader.known(text)
        if length is None:
            guessed.append(text)
        return estimate(text) if length is None else length

    def _count_all(self) -> None:
        while self._counter.rest(None):
            while self._uncounted and not self._counter.stopped:
                try:
                    self._count(*self._uncounted.popleft())
                except Exception as error:
                    self._items.faults.note("kept its estimates", error)

    def _count(self, decision: Decision, segments: Segments, prompt: FullPrompt | None) -> None:
        head, history, lengths = segments.lengths(self._items.reader.count)
        whole = dict(zip(decision.retrieved.keys, lengths, strict=True))
        sent = zip(decision.request.keys, decision.request.lengths, strict=True)
        lengths = [whole.get(key, guess) for key, guess in sent]  # an excerpt has its own key
        counted = replace(decision.request, head=head, history=history, lengths=lengths)
        self._items.planner.amend(decision, counted, prompt)


def _ties(run: Run, units: list[list[int]]) -> list[Tie]:
    ties = {}
    for first, *others in run.groups():
        is_unseen = any(run.documents[rank].unseen for rank in (first, *others))
        ties[first] = Tie.STAYS if is_unseen else Tie.FREE
    each = [ties.get(unit[0], Tie.FOLLOWS) for unit in units]
    return [] if set(each) == {Tie.FREE} else each


def _segment(role: str, parts: Sequence[Part], extra: int) -> Segment:
    """What a template makes of a call or an image is not known, so only the words are counted."""
    others = [part.text for part in parts if isinstance(part, Opaque)]
    text = joined(words_of(tuple(parts)))
    return Segment(number(role, others, text=text), text, extra)


def _start(turn: Turn, run: Run, opening: int) -> Segment:
    others = [part.text for part in turn.before if isinstance(part, Opaque)]
    text = joined([*words_of(turn.before), run.opening])
    return Segment(number(turn.role, text, others or None), text, opening)


def _end(turn: Turn, run: Run) -> tuple[Part, ...]:
    return *ending(run), *turn.after


def _chunk(run: Run, group: list[int], whole: bool) -> str:
    """Return documents as they would read in any place, with a separator after each."""
    first_gap = joined(run.gaps[0]) if run.gaps else ""
    gap = (first_gap or "\n") if run.coding is Coding.PLAIN else ","
    strings: list[str] = []
    for rank in group:
        document = run.documents[rank]
        if whole and rank in (run.choice.cuts or ()):
            document = document._replace(short=None)
        strings += *document_strings(document, run), gap
    return joined(strings)

"""From a transcript to the planner's request, and from its plan back."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from weaver.core.cuts import Cuts, key_of
from weaver.core.request import Request, Tie
from weaver.formats.transcript import Coding, Hashed, Opaque, Part, Run, Transcript, Turn, words_of
from weaver.inputs.items import Chunk, Frame
from weaver.inputs.tokens import estimate
from weaver.planner.aside import Phase
from weaver.planner.excerpts import Trim
from weaver.planner.items import ItemPlanner
from weaver.planner.plan import Decision, FullPrompt, Plan, decision_of
from weaver.rewrite import bridging
from weaver.rewrite.cutting import cuttable_texts
from weaver.rewrite.earlier import Versions
from weaver.rewrite.memory import number
from weaver.rewrite.recall import Allowed
from weaver.rewrite.references import has_moved
from weaver.rewrite.simulation import CLOSING, Length, TokenFit
from weaver.rewrite.text import document_strings, ending, joined, shown, tokens, turn_parts
from weaver.support.threads import Worker

MARGIN = 1.25
"""For a length that the engine has not counted."""
_WAITING = 64
"""Prompts that may wait for the tokenizer. Any more keep their estimates."""


Count = Callable[[str, bool], int]
"""Takes a text, and whether it is a turn of a history."""


class Segment(NamedTuple):
    """A stretch of a prompt that the cache model matches whole or not at all."""

    key: int
    text: str
    extra: int = 0  # tokens of the chat template
    is_said: bool = False  # whether it is a whole turn of a history


class Segments(NamedTuple):
    """A prompt as the planner sees it."""

    head: list[Segment]
    history: list[Segment]
    chunks: list[str]
    tail: int

    def lengths(self, count: Count) -> tuple[int, list[tuple[int, int]], list[int]]:
        def length(segment: Segment) -> int:
            return segment.extra + (count(segment.text, segment.is_said) if segment.text else 0)

        history = [(segment.key, length(segment)) for segment in self.history]
        return sum(map(length, self.head)), history, [count(text, False) for text in self.chunks]


class Planned(NamedTuple):
    plan: Plan[Any]
    segments: Segments
    turn: int
    """The index of the one that has the run."""
    run: Run
    units: list[list[int]]
    """The ranks of the documents in each of the planner's chunks."""
    guessed: bool
    """Whether a length is an estimate that the engine's tokenizer can improve."""


class CachedStart(NamedTuple):
    """What the engine has of the start of a prompt."""

    share: float
    trust: float
    """The share of such predictions that has lately come true."""


def planned_turn(prompt: Transcript) -> int:
    """One run is planned: that of an added call if it is new, and else the last."""
    runs = {n: run for n, run in prompt.runs() if not has_moved(prompt.turns[n])}
    added = (n for n, run in runs.items() if prompt.turns[n].added and run.choice.order is None)
    return next(added, max(runs or dict(prompt.runs())))


class Planning:
    """Asks the planner. No request waits for a tokenizer: a new text is estimated, and counted
    in the background once it is sent.
    """

    def __init__(
        self,
        items: ItemPlanner,
        versions: Versions,
        fit: TokenFit,
        counts_exactly: Callable[[], bool],
    ) -> None:
        self._items = items
        self._versions = versions
        self._fit = fit
        self._counts_exactly = counts_exactly
        self._uncounted = deque[Callable[[], None]]()
        self._counter = Worker(self._count_all, prepare=self._uncounted.clear)

    def plan(
        self,
        prompt: Transcript,
        allowed: Allowed,
        opening: int,
        scope: Hashable,
        avoid: Sequence[str],
        phase: Phase,
    ) -> Planned:
        """A chat template puts `opening` tokens before each message."""
        index = planned_turn(prompt)
        run = prompt.turns[index].run
        assert run is not None
        units = self._units(run)
        segments = self._segments(prompt, index, units, opening)
        guessed: list[str] = []
        head, history, lengths = segments.lengths(partial(self._length, guessed))
        chunks = [Chunk(text, None, n) for text, n in zip(segments.chunks, lengths, strict=True)]
        tail = segments.tail + self._items.planner.state.settings.answer_tokens
        frame = Frame(scope, tuple(each.key for each in segments.head), head, tail, history)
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
        gate = None
        if allowed.bridges:
            self._versions.see(prompt.context, run.documents)
            names = self._versions.names(prompt.context, run.documents)
            chunks = bridging.passages(chunks, units, run, names)
            gate = bridging.Gate(prompt, index, self._versions, allowed.has_tools)
        plan = self._items.plan(
            chunks,
            frame,
            allow=gate,
            max_tokens=max(int(allowed.room / MARGIN), 0) if gate else None,
            order=order,
            avoid=avoid,
            query=query,
            cut=texts,
            trim=trim,
            phase=phase,
        )
        return Planned(plan, segments, index, run, units, bool(guessed))

    def apply(self, prompt: Transcript, planned: Planned) -> Transcript:
        """Give the planned run its order and its cuts. A spare that is not sent has no spans."""
        plan = planned.plan
        run, added = bridging.with_added(planned.run, plan.added)
        units = planned.units + added
        decision = decision_of(plan)
        cuts: Cuts = decision.cuts if decision else {}
        bridged = count(len(planned.units))
        sent = [next(bridged) if place is None else place for place in plan.order]
        unsent = sorted(set(range(len(units))).difference(sent))
        pinned = max(len(sent) - self._items.planner.state.settings.pin, 0)
        places = *sent[:pinned], *unsent, *sent[pinned:]
        cuts = {**cuts, **dict.fromkeys(unsent, ())}
        if run.choice.order is None:
            run = run.choose(order=tuple(rank for place in places for rank in units[place]))
        if run.choice.cuts is None:
            run = run.choose(cuts={r: spans for place, spans in cuts.items() for r in units[place]})
        return prompt.with_runs({planned.turn: run})

    def record(self, planned: Planned, prompt: FullPrompt | None) -> None:
        decision = decision_of(planned.plan)
        if decision is None:
            return
        decision.prompt = None if planned.guessed else prompt
        self._items.record(planned.plan)
        if planned.guessed:
            self._later(partial(self._count, decision, planned.segments, prompt))

    def held(self, opening: int, scope: Hashable, prompt: Transcript, stop: int) -> CachedStart:
        """Take the turns before `stop`, and the replica that has most of them."""
        segments = self._leading(prompt.turns[:stop], prompt, opening)
        request = self._request(segments, scope, partial(self._length, []))
        state = self._items.planner.state
        with state.guard.lock:
            replicas = [each for each in state.cluster.replicas if not each.feedback.silent]
            hits = [(each.cache.hit(request, ()), each.feedback.trust) for each in replicas]
        hit, trust = max(hits, default=(0, 1))
        return CachedStart(hit / max(request.prompt_tokens, 1), trust)

    def record_whole(self, prompt: Transcript, opening: int, scope: Hashable, replica: int) -> None:
        """Note that the engine holds these turns to their end, so that the next prompt can match
        them. A plan's question and answer only take up room.
        """
        segments = self._leading(prompt.turns, prompt, opening)
        guessed: list[str] = []
        self._insert(segments, scope, replica, partial(self._length, guessed))
        if guessed:
            self._later(partial(self._insert, segments, scope, replica, self._counted))

    def close(self) -> None:
        self._counter.stop(wait=None)

    def _request(self, segments: Segments, scope: Hashable, count: Count) -> Request:
        head, history, _ = segments.lengths(count)
        frame = Frame(scope, tuple(each.key for each in segments.head), head, 0, history)
        return self._items.reader.request([], frame)

    def _insert(self, segments: Segments, scope: Hashable, replica: int, count: Count) -> None:
        request = self._request(segments, scope, count)
        state = self._items.planner.state
        state.change(lambda: state.cluster.replicas[replica].cache.record(request, ()))

    def _later(self, job: Callable[[], None]) -> None:
        self._counter.wake()
        if len(self._uncounted) < _WAITING:
            self._uncounted.append(job)
        self._counter.nudge()

    def _units(self, run: Run) -> list[list[int]]:
        """Documents that stay together are one chunk where chunks are counted off, to be pinned,
        cut, dropped or added. Elsewhere they are tied, so that the first can hit alone.
        """
        settings = self._items.planner.state.settings
        if settings.pin or settings.cuts or settings.keep or settings.bridge:
            return run.groups()
        return [[rank] for rank in range(len(run.documents))]

    def _leading(self, turns: Sequence[Turn], prompt: Transcript, opening: int) -> Segments:
        """Take the first of a prompt's turns, in which nothing is left to plan."""
        head = [Segment(prompt.start, prompt.tools)]
        history: list[Segment] = []
        for turn in turns:
            is_head = not history and (turn.instructs or turn.added)
            if turn.run and turn.run.documents:
                (history or head).append(_start(turn, turn.run, opening))
                history += self._documents(turn, turn.run)
            else:
                whole = _segment(turn.role, turn_parts(turn), opening + CLOSING)
                (head if is_head else history).append(whole._replace(is_said=not is_head))
        return Segments(head, history, [], 0)

    def _segments(
        self, prompt: Transcript, index: int, units: list[list[int]], opening: int
    ) -> Segments:
        head, history, _, _ = self._leading(prompt.turns[:index], prompt, opening)
        turn = prompt.turns[index]
        assert turn.run is not None
        (history or head).append(_start(turn, turn.run, opening))
        chunks = [_chunk(turn.run, unit, whole=True) for unit in units]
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

    def _length(self, guessed: list[str], text: str, is_said: bool) -> int:
        """A history can be most of a prompt, so its estimate follows the engine's reports. That of
        a chunk stays the same, by which it is known again.
        """
        if isinstance(text, Hashed):
            return text.tokens
        is_exact = self._counts_exactly()
        if not (is_exact or is_said):
            return self._items.reader.count(text, estimate)
        length = self._items.reader.known(text) if is_exact else None
        if length is not None:
            return length
        if is_exact:
            guessed.append(text)
        return round(self._fit.tokens(Length.of(text))) if is_said else estimate(text)

    def _counted(self, text: str, _is_said: bool) -> int:
        return self._items.reader.count(text)

    def _count_all(self) -> None:
        while self._counter.rest(None):
            while self._uncounted and not self._counter.stopped:
                try:
                    self._uncounted.popleft()()
                except Exception as error:
                    self._items.faults.note("kept its estimates", error)

    def _count(self, decision: Decision, segments: Segments, prompt: FullPrompt | None) -> None:
        head, history, lengths = segments.lengths(self._counted)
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

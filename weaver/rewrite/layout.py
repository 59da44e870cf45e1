"""The steps of `chunks_first`. Documents that move keep their role, and so gain no authority."""

import json
import math
import time
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from weaver.formats.transcript import (
    Choice,
    Coding,
    Document,
    Layout,
    Mark,
    Opaque,
    Part,
    Run,
    Transcript,
    Turn,
    words_of,
)
from weaver.formats.turns import CALL_ID
from weaver.inputs.items import Chunk, Frame
from weaver.planner.items import ItemPlanner
from weaver.planner.plan import Decision
from weaver.planner.planner import Planner
from weaver.rewrite.memory import Memory, Recent, digest
from weaver.rewrite.recall import recalled
from weaver.rewrite.references import Pointers, has_moved
from weaver.rewrite.templates import any_words, asks_first
from weaver.rewrite.text import MESSAGE_TOKENS, joined, tokens, turn_parts, turn_text

ASK = "Look up the documents for my question."
TOLD = "Found them."
"""Chat templates want a user's message before a call, and an answer after its result."""
POINTER = "(See above.)"
_OUTGROWN = 1.5
"""A chat's history goes first again once it is so many times the gain. At 1 they are equal, but
the change itself costs a turn with neither cached."""
_LABEL_TOKENS = 12
"""What a label of weaver's adds, beside a pointer and in the key."""
_WINDOW = 128
"""Requests that the mean gain covers, roughly."""


class Gain(NamedTuple):
    """What a run would hit if it came first."""

    tokens: float
    """What these documents hit, or the usual share of them if that is more: documents that miss
    now are the prefix of later requests."""
    least: float
    """The smaller of those two, as a share of the documents; or 0, until the mean is known."""
    context: bytes
    mean: tuple[float, int]  # the usual share, and the requests that it covers, with this one
    planner: Planner
    decision: Decision


class Gains:
    """Predicts gains. It has a cache model of its own, since the real one knows nothing of a layout
    that is not in use. This one records every request's first documents, moved or not.
    """

    def __init__(self, items: ItemPlanner) -> None:
        self._items = items
        self._settings = items.planner.state.settings
        self._planner = self._new_planner()
        self._means = Recent[tuple[float, int]]()

    def predict(self, context: bytes, prefix: bytes, chunks: Sequence[Chunk]) -> Gain:
        planner = self._current_planner()
        rules = self._settings.rules
        head = rules.minimum if rules else 0  # as if the tools and instructions were that long
        request = self._items.reader.request(chunks, Frame(context, prefix, head, 0))
        request.time = time.monotonic()
        decision = planner.plan(request, record=False)
        hit = max(decision.predicted - head, 0)
        mean, count = self._means.get(context) or (1.0, 1)  # with no evidence, it is worth a try
        count = min(count + 1, _WINDOW)
        updated = mean + (hit / max(request.tokens, 1) - mean) / count
        least, most = sorted((hit, mean * request.tokens))
        share = least / max(request.tokens, 1) if count > _WINDOW / 4 else 0
        return Gain(most, share, context, (updated, count), planner, decision)

    def record(self, gain: Gain) -> None:
        gain.planner.record(gain.decision)
        self._means.put(gain.context, gain.mean)

    def _current_planner(self) -> Planner:
        """The settings are replaced when more is known of the engine."""
        if self._settings is not self._items.planner.state.settings:
            self._settings = self._items.planner.state.settings
            self._planner = self._new_planner()
        return self._planner

    def _new_planner(self) -> Planner:
        settings = self._settings.but(replicas=(), bridge=0, excerpt=1, keep=None)
        return Planner(settings, self._items.faults)


class Offer(NamedTuple):
    """A move that is open to a conversation's first documents, and what it would cost."""

    sources: tuple[int, ...]  # the turns that have them
    layout: Layout
    prefix: bytes  # what would precede them
    chunks: list[Chunk]
    cost: float  # tokens
    chat: bytes = b""  # names a chat that keeps to one layout
    history: int = 0  # the tokens of that chat that would be cached if they stayed first


def offer(prompt: Transcript) -> Offer | None:
    """Nothing that is new moves ahead of bound thinking, or of documents that were not read."""
    turns = prompt.turns
    index, run = next(prompt.runs())
    first = _first_question(turns)
    if run.choice.layout is not None or first > index:
        return None
    if any(turn.binds for turn in turns) or any(turn.unclear for turn in turns[:index]):
        return None
    if turns[index].retrieves:
        return _results_offer(prompt, index, first)
    if turns[index].role == "user" and _can_move_text(turns[index], turns[first]):
        return _text_offer(prompt, index, first, run)
    return None


def choose(offer: Offer, gain: float, memory: Memory) -> Layout:
    """A chat keeps to its first choice, until its history outgrows what the move gains."""
    kept = memory.get(offer.chat) if offer.chat else None
    if kept is None:
        return offer.layout if gain > offer.cost else Layout.AS_SENT
    return Layout(kept[0]) if offer.history <= _OUTGROWN * gain else Layout.AS_SENT


def with_layout(prompt: Transcript, sources: Sequence[int], layout: Layout) -> Transcript:
    """Give those runs that layout. Every other that has none stays where it is."""
    runs = {}
    for index, run in prompt.runs():
        if run.choice.layout is None:
            runs[index] = run.choose(layout=layout if index in sources else Layout.AS_SENT)
    return prompt.with_runs(runs)


def arrange(prompt: Transcript, memory: Memory) -> Transcript:
    """Move the documents for which that was chosen."""
    moving = {index: run for index, run in prompt.runs() if run.choice.layout}
    if not moving:
        return prompt
    if prompt.turns[min(moving)].role == "tool":
        return _with_added_call(prompt, moving, memory)
    return _with_text_moved(prompt, min(moving))


def lend(prompt: Transcript) -> Transcript:
    """An excerpt stays in the result that it came in, since moving it would gain nothing."""
    front = next((turn.run for turn in prompt.turns if turn.added and turn.run), None)
    if front is None:
        return prompt
    cut = front.choice.cuts or {}
    cuts = {front.documents[rank].identity: spans for rank, spans in cut.items()}
    runs = {}
    for index, run in prompt.runs():
        if has_moved(prompt.turns[index]):
            own = enumerate(each.identity for each in run.documents)
            runs[index] = run.choose(cuts={rank: cuts[each] for rank, each in own if each in cuts})
    return prompt.with_runs(runs)


def _first_question(turns: Sequence[Turn]) -> int:
    return next((n for n, turn in enumerate(turns) if turn.role == "user"), len(turns))


def _can_move_text(turn: Turn, first: Turn) -> bool:
    """Text moves only within one part of a message, and to the start of another's text."""
    assert turn.run is not None
    in_one_part = _is_plain(turn.before) and not turn.run.spans_parts
    if turn.listed or first.listed:
        return False
    return in_one_part and (first is turn or (bool(first.before) and _is_plain(first.before[:1])))


def _is_plain(parts: tuple[Part, ...]) -> bool:
    return len(words_of(parts)) == len(parts)


def _text_offer(prompt: Transcript, index: int, first: int, run: Run) -> Offer | None:
    history = prompt.turns[first:index]
    if any(turn.run for turn in history):
        return None
    answers = [turn for turn in history if turn.role == "assistant"]
    # A chat's history is computed again at every turn, and the next has one more exchange.
    cost = tokens(POINTER) + _length(history) * (1 + 1 / max(len(answers), 1))
    cost += _LABEL_TOKENS * len(run.documents) * run.labelled
    return Offer(
        (index,),
        Layout.FIRST_WITH_TEMPLATE if run.after_template else Layout.FIRST,
        _prefix(prompt, index),
        [_chunk(each.text, each) for each in run.documents],
        cost if history or _follows_own_words(prompt.turns[index], run) else math.inf,
        digest("layout", answers[0].name) if answers else b"",
        _length(history[:-2]),  # the last exchange is never cached
    )


def _follows_own_words(turn: Turn, run: Run) -> bool:
    """The question may stand on both sides. Then only the traffic shows that the start varies."""
    starts_anew = any_words(turn.before) and not (run.shared or run.after_template)
    return starts_anew or asks_first(turn, run)


def _with_text_moved(prompt: Transcript, index: int) -> Transcript:
    """Put a user's documents at the start of the first of the user's turns."""
    turn = prompt.turns[index]
    assert turn.run is not None
    with_template = turn.run.choice.layout == Layout.FIRST_WITH_TEMPLATE
    template, stays = (turn.before, ()) if with_template else ((), turn.before)
    left = turn._replace(before=(*stays, POINTER, *turn.after), run=None, after=())
    first = _first_question(prompt.turns)
    target = left if first == index else prompt.turns[first]
    run = turn.run._replace(key=turn.run.key.rstrip())
    target = target._replace(before=template, run=run, after=("\n\n", *target.before))
    return prompt.with_turns({index: left} | {first: target})


def _results_offer(prompt: Transcript, index: int, first: int) -> Offer | None:
    turns = prompt.turns
    if any(turn.call and turn.call.id == CALL_ID for turn in turns):
        return None
    round_ = takewhile(lambda pair: pair[1].role == "tool", enumerate(turns[index:], index))
    sources = {n: turn.run for n, turn in round_ if turn.run and _is_like(turn, turns[index])}
    front, pointers = _front(list(sources.values()))
    if index not in sources or not front.documents:
        return None
    added = [*pointers, *(joined(each.markup) for each in front.documents), TOLD]
    cost = sum(map(tokens, added)) + _LABEL_TOKENS * len(pointers) * front.labelled
    cost += _length(turn for turn in turns[first : index - 1] if not turn.run)  # cached till now
    cost -= sum(tokens(each.text) for each in front.documents) * (sources[index].copies - 1)
    chunks = [_chunk(joined([*each.markup, each.text]), each) for each in front.documents]
    return Offer(tuple(sources), Layout.FIRST, _prefix(prompt, first), chunks, cost)


def _is_like(turn: Turn, first: Turn) -> bool:
    """Tell whether a result may move with the first one."""
    assert turn.run is not None
    assert first.run is not None
    tools = {each.call.tool if each.call else "" for each in (turn, first)}
    is_open = turn.run.choice.layout is None and bool(turn.run.documents)
    return turn.retrieves and len(tools) == 1 and is_open and turn.run.coding is first.run.coding


def _front(sources: list[Run]) -> tuple[Run, list[str]]:
    """Join the results' documents, with each search's best first. Also return the pointers that
    take their places. A document stays where it is unless a pointer can name it.
    """
    coding = sources[0].coding
    named = Pointers()
    named.add(each.text for run in sources for each in run.documents)
    groups = [(group, run) for run in sources for group in run.groups()]
    documents: dict[tuple[str, str], Document] = {}
    ranks: list[int] = []
    pointers: list[str] = []
    for group, run in sorted(groups, key=lambda pair: pair[0][0]):
        members = [run.documents[rank] for rank in group]
        own = [named.to(each.text, brief=True) for each in members]
        is_new = [each.identity not in documents for each in members]
        is_named = any(own) if run.guessed else all(own)  # a heading has no need of a pointer
        if not is_named or any(is_new) != all(is_new):
            continue
        pointers += filter(None, own)
        documents |= {each.identity: _bare(each, run) for each in members if all(is_new)}
        ranks += [group[0]] * (len(documents) - len(ranks))
    opening, gap, closing = ("", _separator(sources[0]), "") if coding is Coding.PLAIN else "[,]"
    gaps = ((gap,),) * max(len(documents) - 1, 0)
    front = Run(tuple(documents.values()), gaps, opening, closing, coding, ranks=tuple(ranks))
    return front, pointers


def _bare(document: Document, run: Run) -> Document:
    written = _unescaped(document.written) if run.escaped else document.written
    return document._replace(written=written, markup=document.bare)


def _separator(run: Run) -> str:
    """Documents with no markup after their text need what the client puts between them."""
    gap = joined(run.gaps[0]) if run.gaps else ""
    gap = _unescaped(gap) if run.escaped else gap
    if run.documents[0].bare[-1] is not Mark.TEXT:
        return "\n"
    return gap if "\n" in gap else "\n\n"


def _unescaped(text: str) -> str:
    return str(json.loads(f'"{text}"'))


def _with_added_call(prompt: Transcript, sources: dict[int, Run], memory: Memory) -> Transcript:
    """Start the conversation with a constant call, whose result has the documents of its first real
    calls. Their other fields, which change between requests, stay where they were.
    """
    runs = list(sources.values())
    front, _ = _front(runs)
    if not front.documents:
        return prompt
    is_new = runs[0].choice.order is None
    may_cut = all(run.choice.cuts is None for run in runs)
    query = " ".join(dict.fromkeys(run.query for run in runs))
    front = front._replace(name=digest("front", *(run.name for run in runs)), query=query)
    free = Choice(None, None if may_cut else {}, Layout.AS_SENT, False, False)
    front = front._replace(choice=free if is_new else recalled(front, memory) or free)

    in_place = {}
    for index, run in sources.items():  # its key goes into the added answer, so JSON stays JSON
        in_place[index] = run._replace(key="").in_order().choose(cuts={})
    ask, prompt = _take_template(prompt.with_runs(in_place))
    call = prompt.turns[min(sources)].call
    added = (
        Turn("user", ask, added=True),
        Turn("assistant", (Opaque(f"function\n{call.tool if call else ''}\n{{}}"),), added=True),
        Turn("tool", (), front, call=call, added=True),
        Turn("assistant", (TOLD, *(run.key.rstrip() for run in runs)), added=True),
    )
    start = next(n for n, turn in enumerate(prompt.turns) if not turn.instructs)
    return prompt._replace(turns=(*prompt.turns[:start], *added, *prompt.turns[start:]))


def _template(turn: Turn) -> tuple[Part, ...]:
    """Return what an application has put before a question, if that has only empty sources."""
    is_template = turn.run is not None and turn.run.after_template and any_words(turn.after)
    return turn.before if is_template and _is_plain(turn.before) and any_words(turn.before) else ()


def _take_template(prompt: Transcript) -> tuple[tuple[Part, ...], Transcript]:
    """A template would miss the cache after the documents, so it asks for them."""
    first = _first_question(prompt.turns)
    template = _template(prompt.turns[first])
    if not template:
        return (ASK,), prompt
    rest = prompt.with_turns({first: prompt.turns[first]._replace(before=())})
    return (joined(template).rstrip(),), rest


def _prefix(prompt: Transcript, index: int) -> bytes:
    """The turn at `index` has any template that would stand before the documents."""
    instructions = list(takewhile(lambda turn: turn.instructs, prompt.turns))
    template = _template(prompt.turns[index])
    # A turn's name leaves out its empty sources, which the engine does see.
    sent = [part for turn in instructions for part in turn_parts(turn)]
    return digest(instructions[-1].name if instructions else b"", text=joined([*sent, *template]))


def _chunk(identity: str, document: Document) -> Chunk:
    return Chunk(identity, None, tokens(document.text))


def _length(turns: Iterable[Turn]) -> int:
    return sum(MESSAGE_TOKENS + tokens(turn_text(turn)) for turn in turns)

"""All the steps, in their order. The proxy, the hooks and `weaver replay` run these same ones."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import NamedTuple

from weaver.formats.transcript import Coding, Layout, Run, Transcript, Turn
from weaver.formats.usage import Counts
from weaver.planner.aside import WEAVING, Phase
from weaver.planner.items import ItemPlanner
from weaver.planner.plan import FullPrompt, decision_of
from weaver.rewrite import cutting, layout
from weaver.rewrite.chats import Chats, Thread
from weaver.rewrite.earlier import Versions
from weaver.rewrite.kept import Kept
from weaver.rewrite.labels import relabel
from weaver.rewrite.layout import Gain, Gains
from weaver.rewrite.memory import Memory, Numbers
from weaver.rewrite.planning import Planned, Planning, planned_turn
from weaver.rewrite.recall import Allowed, choices, named, recall, restore
from weaver.rewrite.references import shorten
from weaver.rewrite.scores import has_scores, part_scores
from weaver.rewrite.simulation import TokenFit
from weaver.rewrite.templates import Question, Templates


class Rewritten(NamedTuple):
    """What the steps made of a request. Nothing knows of it until it is recorded."""

    came: Transcript
    """As the steps took it, with what is known of its turns and runs."""
    question: Question
    allowed: Allowed
    prompt: Transcript
    planned: Planned
    gain: Callable[[], Gain] | None
    choices: dict[bytes, Numbers]
    thread: Thread | None


class Steps:
    """What the steps learn from traffic. `rewrite` only reads that, and `record` adds to it."""

    def __init__(
        self,
        items: ItemPlanner,
        memory: Memory,
        fit: TokenFit,
        counts_exactly: Callable[[], bool] = bool,
    ) -> None:
        self._items = items
        self._memory = memory
        self._templates = Templates()
        self._gains = Gains(items)
        versions = Versions()
        self._planning = Planning(items, versions, fit, counts_exactly)
        self.kept = Kept(items, memory)
        self.chats = Chats(items, self.kept, versions, fit)

    def rewrite(
        self,
        came: Transcript,
        allowed: Allowed,
        scope: Hashable,
        opening: int,
        avoid: Sequence[str] = (),
        phase: Phase = WEAVING,
    ) -> Rewritten:
        """Take a transcript that has documents. `opening` is the wire format's `opening_tokens`."""
        memory = self._memory
        if allowed.bridges:
            self.kept.watch()
        came = self._templates.recognise(named(came))
        question = self._templates.question(came)
        if question.names_one and not allowed.labels_stay:
            allowed = allowed._replace(labels_stay="named")
        thread = self.chats.find(came, allowed)
        if thread and thread.chat.question:  # its documents have changed turns
            came = self._templates.recognise(thread.chat.prompt)
        came = recall(came, memory, allowed)
        prompt = cutting.ask(came, question, memory, self._items.planner.state.settings)
        prompt = _with_lasting_labels(prompt, thread)
        afresh, gain, chat_layout = self._choose_layout(prompt, allowed)
        longer = None
        if thread:
            held = partial(self._planning.held, opening, scope)
            first = gain().least if gain else 0
            thread, longer = self.chats.extend(thread, prompt, allowed, first, held)
        prompt = layout.with_layout(longer, (), Layout.AS_SENT) if longer else afresh
        prompt = _choose_labels(prompt, allowed.scores_stay)
        prompt = relabel(prompt)
        prompt = part_scores(prompt)
        prompt = restore(prompt, memory)
        prompt = layout.arrange(prompt, memory)
        prompt = self._settle_unplanned(prompt)
        prompt = shorten(layout.lend(prompt))
        planned = self._planning.plan(prompt, allowed, opening, scope, avoid, phase)
        prompt = self._planning.apply(prompt, planned)
        if planned.plan.added or any(run.choice.cuts or run.guessed for _, run in prompt.runs()):
            prompt = shorten(layout.lend(prompt))  # again, since it depends on the plan
        chosen = choices(prompt) | chat_layout | cutting.first_questions(prompt, memory)
        return Rewritten(came, question, allowed, prompt, planned, gain, chosen, thread)

    def record(self, rewritten: Rewritten, tokens: FullPrompt | None = None) -> None:
        """Note that it is being sent. `tokens` is for following the engine's KV events."""
        self._planning.record(rewritten.planned, tokens)
        self._templates.learn(rewritten.came, rewritten.question)
        if rewritten.gain:
            self._gains.record(rewritten.gain())
        for name, numbers in rewritten.choices.items():
            self._memory.keep(name, numbers)

    def answered(
        self, rewritten: Rewritten, theirs: str, own: str, scope: Hashable, opening: int
    ) -> Transcript | None:
        """Keep a chat's prompt for its next turn, given the answer as the client has it and as the
        model wrote it. Return what the engine then holds.
        """
        decision = decision_of(rewritten.planned.plan)
        if rewritten.thread is None or decision is None:
            return None
        held = self.chats.keep(rewritten.thread, rewritten.prompt, theirs, own)
        self._planning.record_whole(held, opening, scope, decision.replica)
        return held

    def observe(self, rewritten: Rewritten, usage: Counts) -> None:
        if rewritten.thread:
            self.chats.observe(rewritten.thread, usage)

    def take_back(self, rewritten: Rewritten) -> None:
        """The client's own request went in its place, and later calls must repeat that."""
        runs = {index: run.as_it_came() for index, run in rewritten.came.runs()}
        for name, numbers in choices(rewritten.came.with_runs(runs)).items():
            self._memory.keep(name, numbers)

    def close(self) -> None:
        self._planning.close()
        self.kept.close()

    def _choose_layout(
        self, prompt: Transcript, allowed: Allowed
    ) -> tuple[Transcript, Callable[[], Gain] | None, dict[bytes, Numbers]]:
        """Also return a move's gain, which is predicted once it is needed, and the layout to which
        a chat is to keep.
        """
        offer = layout.offer(prompt) if allowed.chunks_first else None
        if offer is None:
            return layout.with_layout(prompt, (), Layout.AS_SENT), None, {}
        gain = cache(partial(self._gains.predict, prompt.context, offer.prefix, offer.chunks))
        may_pay = offer.cost < math.inf
        chosen = layout.choose(offer, gain().tokens, self._memory) if may_pay else Layout.AS_SENT
        kept = {offer.chat: (int(chosen),)} if offer.chat else {}
        return layout.with_layout(prompt, offer.sources, chosen), gain, dict(kept)

    def _settle_unplanned(self, prompt: Transcript) -> Transcript:
        """A run that the planner does not order keeps its order, and is cut in its place."""
        planner = self._items.planner
        planned = planned_turn(prompt)
        runs = {}
        for index, run in prompt.runs():
            if (index != planned or run.copies > 1) and run.choice.order is None:
                run = run.in_order()
            if run.choice.order is not None and run.choice.cuts is None:
                cuts = cutting.cut_in_place(run, planner.excerpts, planner.state.settings)
                run = run.choose(cuts=cuts)
            runs[index] = run
        return prompt.with_runs(runs)


def _with_lasting_labels(prompt: Transcript, thread: Thread | None) -> Transcript:
    """In a later turn the client's labels would mean other documents."""
    if thread is None or not thread.chat.run.labelled:
        return prompt
    chat = thread.chat._replace(prompt=prompt)
    return prompt.with_runs({chat.asked: chat.run.choose(relabelled=True)})


def _choose_labels(prompt: Transcript, scores_stay: bool) -> Transcript:
    """Labelled documents change their order only under weaver's labels. Those cost tokens, so a
    run gets them only where its order can reach the cache.
    """
    runs = dict(prompt.runs())
    last = max(runs)
    for index, run in runs.items():
        if run.choice.relabelled is None:
            turn = prompt.turns[index]
            may_change = not scores_stay if has_scores(turn, run) else run.labelled
            relabelled = may_change and _can_hit(turn, run, index == last)
            run = run.choose(relabelled=relabelled)
            if run.labelled and not relabelled:
                run = run.in_order()
            runs[index] = run
    return prompt.with_runs(runs)


def _can_hit(turn: Turn, run: Run, is_last: bool) -> bool:
    """JSON that must stay JSON has no room for the key."""
    is_json = run.escaped or (turn.role == "tool" and run.coding is not Coding.PLAIN)
    return bool(run.choice.layout) or (is_last and run.shared and not (is_json or turn.listed))

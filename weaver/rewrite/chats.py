"""Decides, for `append_only`, whether a prompt extends its chat's last one or starts afresh."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import NamedTuple

from weaver.formats.transcript import Transcript, Turn
from weaver.formats.usage import Counts
from weaver.planner.items import ItemPlanner
from weaver.rewrite import appending
from weaver.rewrite.appending import ChatRequest, Conversation
from weaver.rewrite.earlier import GROWTH, Versions
from weaver.rewrite.kept import Kept, KeptChat, Lease
from weaver.rewrite.memory import Recent, digest
from weaver.rewrite.planning import MARGIN, CachedStart
from weaver.rewrite.recall import Allowed, named
from weaver.rewrite.references import shorten
from weaver.rewrite.simulation import Length, TokenFit
from weaver.rewrite.text import MESSAGE_TOKENS, characters, turn_text

_MOST_CHARACTERS = 4.5
"""In a token, whatever the engine has counted, since some leave out what was cached."""
_ANSWERS = 16
"""How many of a history's latest answers are looked up."""
_PRIOR = 1000.0, 150.0
"""Until chats show otherwise, a kept document comes back often enough to be worth a try."""
_MEMORY = 0.98
"""The weight that earlier chats keep, in the running means."""


class Thread(NamedTuple):
    """A request's place in a chat."""

    chat: ChatRequest
    reader: Hashable
    lease: Lease
    kept: Conversation | None = None
    """The last prompt, if this one may extend it."""
    verdict: str = "new"
    """`extended`, or else why it is not."""

    @property
    def name(self) -> bytes:
        """Stands for the prompt that is sent."""
        return digest(self.chat.prompt.turns[self.chat.asked].name, self.kept and self.kept.name)


class Chats:
    """It is safe to share."""

    def __init__(self, items: ItemPlanner, kept: Kept, versions: Versions, fit: TokenFit) -> None:
        self._state = items.planner.state
        self._kept = kept
        self._versions = versions
        self._fit = fit
        self._reported = Recent[int](16_384)  # a kept prompt's length, as the engine counted it
        self._holds_answers = Recent[bool]()  # by model and options
        self._evicted = 0.0  # the share of chats, between their turns
        self._lacked, self._returned = _PRIOR  # tokens of kept documents

    def find(self, came: Transcript, allowed: Allowed) -> Thread | None:
        """Return None for a request whose documents stay as the other steps would have them."""
        chat = None if allowed.reader is None or allowed.off else appending.chat_of(came)
        if chat is None or (chat.run.labelled and allowed.bar_on_kept_labels):
            return None
        if chat.question is not None and not allowed.relocates:
            return None
        for _, run in came.runs():
            self._versions.see(came.context, run.documents)
        if chat.question:
            chat = chat._replace(prompt=named(chat.prompt))
        thread = Thread(chat, allowed.reader, self._kept.lease())
        entry = self._latest(thread)
        if entry is None:
            return thread
        return thread._replace(kept=entry.conversation, lease=entry.lease)

    def extend(
        self,
        thread: Thread,
        prompt: Transcript,
        allowed: Allowed,
        gain: float,
        held_of: Callable[[Transcript, int], CachedStart],
    ) -> tuple[Thread, Transcript | None]:
        """Take the thread's prompt with its choices. `gain` is the share of its documents that
        would hit if they came first, and `held_of` tells what the engine has before a turn.
        """
        kept = thread.kept
        if kept is None:
            return thread, None
        chat = thread.chat._replace(prompt=prompt)
        longer = appending.extended(chat, kept)
        verdict = self._why_not_right(chat, kept, allowed)
        if not verdict:
            sent = shorten(longer)
            held = held_of(sent, chat.asked)
            verdict = self._why_not_worth(chat, kept, sent, allowed.room, gain, held)
        if verdict:
            return thread._replace(kept=None, lease=self._kept.lease(), verdict=verdict), None
        return thread._replace(verdict="extended"), longer

    def keep(self, thread: Thread, sent: Transcript, theirs: str, own: str) -> Transcript:
        """Take an answer as the client has it, and as the model wrote it. Return all that the
        engine is expected to hold for the next turn.
        """
        answer = appending.said(theirs), appending.said(own)
        conversation = appending.conversation_of(thread.name, thread.chat, sent)
        if conversation and answer[0]:
            name = _name(thread, thread.chat.asked, answer[0])
            self._kept.put(name, conversation._replace(answer=answer), thread.lease)
        if not self._holds_answers.get(sent.start) or "</think>" in own:
            return sent
        return sent._replace(turns=(*sent.turns, Turn("assistant", (own,))))

    def not_kept(self, came: Transcript, reader: Hashable) -> None:
        """Take a request of which nothing is kept. If several people share the reader's name, its
        next turn must not be taken for that of another, who asked the same and had documents.
        """
        users = appending.user_turns(came.turns)
        if not users:
            return
        turn = came.turns[users[-1]]
        around = appending.endings(appending.around_documents(turn)) if turn.run else ()
        for question in around or [appending.last_line(turn)]:
            self._kept.mark(_rival(came, users[-1], reader, question))

    def observe(self, thread: Thread, usage: Counts) -> None:
        """Learn whether an answer stays cached. It does not if the chat template drops the model's
        reasoning from a history, nor on an API that caches only prompts.
        """
        chat, kept = thread.chat, thread.kept
        if usage.prompt:
            self._reported.put(thread.name, usage.prompt)
        last = kept and self._reported.get(kept.name)
        if not (kept and last) or usage.cached is None:
            return
        block = self._state.settings.block_size
        is_telling = self._tokens(kept.answer[1]) > 3 * block and usage.cached > last - 2 * block
        if is_telling:
            self._holds_answers.put(chat.prompt.start, usage.cached > last + block)

    def _latest(self, thread: Thread) -> KeptChat | None:
        """After an edit, a branch or a turn in another worker, an earlier answer may still fit."""
        chat = thread.chat
        answers = appending.answers(chat.prompt, chat.asked)
        for _, (asked, answer) in zip(range(_ANSWERS), answers, strict=False):
            entry = self._kept.get(_name(thread, asked, answer))
            if entry and appending.fits(entry.conversation, chat):
                question = appending.last_line(chat.prompt.turns[asked])
                rival = _rival(chat.prompt, asked, thread.reader, question)
                return None if self._kept.is_marked(rival) else entry
        return None

    def _why_not_right(self, chat: ChatRequest, kept: Conversation, allowed: Allowed) -> str:
        is_labelled = any(each.label for each in kept.earlier.documents)
        if (is_labelled and allowed.bar_on_kept_labels) or appending.has_label_of(
            kept, chat.prompt
        ):
            return "labels"
        retrievals = [run.documents for _, run in chat.prompt.runs()]
        if self._versions.outdate(chat.prompt.context, kept.earlier, retrievals):
            return "version"
        return ""

    def _why_not_worth(
        self,
        chat: ChatRequest,
        kept: Conversation,
        sent: Transcript,
        room: int,
        gain: float,
        held: CachedStart,
    ) -> str:
        texts = list(map(turn_text, sent.turns))
        lengths = self._lengths(texts)
        own = self._lengths(map(turn_text, chat.prompt.turns))
        tools = self._tokens(sent.tools)
        total = tools + sum(lengths)
        counted = self._reported.get(kept.name)
        uncounted = sum(lengths[kept.asked + 1 :]) if counted else total
        least = sum(map(characters, texts)) / _MOST_CHARACTERS
        if max((counted or 0) + MARGIN * uncounted, least) > room:
            return "window"
        if any(turn.binds for turn in chat.prompt.turns[: chat.asked]):
            return ""  # it would lose its thinking otherwise
        if total > GROWTH * (tools + sum(own)):
            return "length"
        cached = held.share * (tools + sum(lengths[: chat.asked]))
        is_evicted = cached < (tools + sum(lengths[: kept.asked + 1])) / 2
        self._evicted = _MEMORY * self._evicted + (1 - _MEMORY) * is_evicted
        if self._holds_answers.get(sent.start) is None and not is_evicted:  # only a try can tell
            cached += self._tokens(kept.answer[1])
        lacked, returned = kept.earlier.returning(chat.run.documents)
        self._lacked = _MEMORY * self._lacked + lacked
        self._returned = _MEMORY * self._returned + returned

        # A kept document may be wanted again. But where chats are evicted, it takes another's room.
        added = max(sum(lengths) - sum(own), 0)
        settings = self._state.settings
        answer = max(settings.answer_tokens, self._tokens(kept.answer[1]))
        price = replace(settings.cost, answer=settings.decode_price * answer).expected
        cost = price(total, cached, held.trust)
        absent = kept.earlier.absent_from(chat.run.documents)
        return_rate = self._returned / max(self._lacked, 1e-9)
        cost += added * self._evicted - min(absent, added) * return_rate
        users = appending.user_turns(sent.turns[: chat.asked])
        history_first = sum(own[: users[-1]]) * (not is_evicted)
        documents_first = sum(own[: users[0]]) + gain * own[chat.asked]
        otherwise = tools + max(history_first, documents_first)
        return "" if cost < price(tools + sum(own), otherwise, held.trust) else "cost"

    def _lengths(self, turns: Iterable[str]) -> list[float]:
        return [MESSAGE_TOKENS + self._tokens(text) for text in turns]

    def _tokens(self, text: str) -> float:
        return self._fit.tokens(Length.of(text))


def _name(thread: Thread, asked: int, answer: str) -> bytes:
    """It leaves out the question's own turn, which the client sends in another form later."""
    prompt = thread.chat.prompt
    before = prompt.turns[asked - 1].name if asked else prompt.context
    return digest("kept", thread.reader, before, text=answer)


def _rival(prompt: Transcript, asked: int, reader: Hashable, question: str) -> bytes:
    """Name a question by its last line, and by the answer before it."""
    before = appending.answer_before(prompt, asked) or ""
    return digest("not kept", prompt.context, reader, question, text=before)

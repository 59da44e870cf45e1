"""Says once, in the log, why requests are left alone and which option would help."""

import re
import secrets
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from weaver.core.spec import Cost
from weaver.excerpts import is_json
from weaver.formats.transcript import Coding, Transcript, Turn, words_of
from weaver.planner.plan import Decision
from weaver.rewrite.appending import answer_before, chat_of, endings, last_line, user_turns
from weaver.rewrite.finders import is_overlooked
from weaver.rewrite.labels import has_lasting_numbers
from weaver.rewrite.memory import Recent, Tally
from weaver.rewrite.references import has_repeats
from weaver.rewrite.templates import is_preceded
from weaver.rewrite.text import tokens
from weaver.settings import ProxySettings, Settings, as_arguments, as_flags
from weaver.support.faults import logger
from weaver.support.threads import ForkSafeLock

LAYOUT, REFERENCES, TOOL = "--layout chunks_first", "--references", "--tool"
_APPEND = "--layout append_only"
_OPTIONS = {
    LAYOUT: "the chunks come after a question or a history, so no order of them can hit the cache",
    REFERENCES: "a conversation holds the same chunk more than once",
    TOOL: "a tool's result looks like a list of documents, and that tool was not named",
}
REASONS = {
    "no_chunks": "none had chunks that it knows. Use --auto, or else --tag, --split or --tool",
    "ambiguous": "their chunks' boundaries can be read in several ways. Try --tag OUTER/NAME",
    "labels": "their chunks' ranks do not count up. For ids, leave @ATTRIBUTE out of --tag",
    "field": "their `weaver` field does not match the prompt",
    "held": "the server holds their history. Have the client send it, with store=false",
    "too_many": "they have more messages or chunks than the limit",
    "too_large": "they are larger than the limit",
}
"""Why a request passes through."""
LABELS_STAY = {
    "structured": "they ask for structured output, audio or logprobs, in which no label is mapped",
    "stored": "the server may store their replies. Have the client send store=false",
    "short": "their replies may have only a few tokens, too few for one of weaver's labels",
    "tools": "a tool could refuse one of weaver's labels, or the server runs it",
    "named": "the user names one of them by its number or its place",
    "miscited": "their model has lately miscopied weaver's labels",
    "harm": "the checks of `verify` have shown that answers suffer under weaver's labels",
    "cached": "a semantic cache may answer them with the reply to other documents",
    "setting": "to reorder them takes --relabel or --auto",
}
"""Why labelled documents keep the client's labels and order."""
_NOT_KEPT = {
    "reader": "they name no reader. Have the client send `user`, `safety_identifier` or"
    " `metadata.user_id`, or use --public-documents if each key may read every document",
    "labels": "their documents have numbers that must stay, and would mean others in a later turn",
    "tools": "they offer tools, to which the number of a kept document could be passed",
}
"""Why `append_only` does not act."""
_UNCUT = (
    "weaver sends `search_result` blocks whole, and all of them: a citation holds their indexes."
)
_NOT_MOVED = (
    "weaver leaves documents that have numbers of their own behind the question, since a small"
    " model cites them worse once they move. If your answers cite none, use %s."
)
_UNREAD = {
    True: ("JSON with no list of passages", "Have it return a list of objects or strings"),
    False: (
        "text with no tags or list",
        "Say where each document starts with --split, or use --auto",
    ),
}
_SEVERAL_PASSAGES = 400
"""Characters."""
_OFTEN = 20
"""A reason is logged when it has come so many times."""
TURNS = 50
"""Follow-ups that one estimate covers."""
_POINTER_TOKENS = 12
_WORTH = 0.9
"""The share of today's cost under which it is worth telling."""


class _ChatSoFar(NamedTuple):
    name: bytes
    lengths: dict[int, int]
    """Of each document that it has had, by its hash."""


class _Saving(NamedTuple):
    share: float
    growth: float


class _Outlook:
    """What `append_only` would save. It takes the engine to cache answers, and to evict no chat."""

    def __init__(self) -> None:
        self._chats = Recent[_ChatSoFar](32_768)
        self._guard = ForkSafeLock()
        self._rows: list[tuple[float, float, float, float]] = []

    def see(self, came: Transcript) -> tuple[bytes, int, int]:
        """Return a name for the request's chat. For a follow-up, also return the tokens that
        `append_only` would compute, and those that it would add to the prompt.
        """
        chat = chat_of(came)
        if chat is None:
            return b"", 0, 0
        turns = chat.prompt.turns
        users = user_turns(turns[: chat.asked])
        last = None
        if users:
            line = last_line(turns[users[-1]])
            last = self._chats.get((_before(chat.prompt, users[-1]), hash(line)))
        lengths = {hash(each.text): tokens(each.text) for each in chat.run.documents}
        known = last.lengths if last else {}
        followed = _ChatSoFar(last.name if last else secrets.token_bytes(8), known | lengths)
        before = _before(chat.prompt, chat.asked)
        for line in endings(chat.words()):
            self._chats.put((before, hash(line)), followed)
        if last is None:
            return followed.name, 0, 0
        new = sum(_POINTER_TOKENS if key in known else n for key, n in lengths.items())
        added = sum(known.values()) + new - sum(lengths.values())
        return followed.name, new + tokens(chat.words()), added

    def estimate(self, total: int, cached: int, new: int, added: int, cost: Cost) -> _Saving | None:
        """Take a follow-up as it was sent, and the figures of `see`. Every so many, return the
        estimate for them, if `append_only` would cost less.
        """
        with self._guard.lock:
            self._rows.append((total, total - cached, total + added, new))
            if len(self._rows) < TURNS:
                return None
            rows, self._rows = self._rows, []
        length, computed, longer, fewer = (
            sum(column) / TURNS for column in zip(*rows, strict=True)
        )
        if cost(longer, longer - fewer) > _WORTH * cost(length, length - computed):
            return None
        return _Saving(1 - fewer / computed, longer / length)


def _before(prompt: Transcript, asked: int) -> int:
    """Stands for the chat as far as that turn."""
    return hash((prompt.context, answer_before(prompt, asked)))


class Advice:
    def __init__(self, settings: ProxySettings) -> None:
        self.options = Tally(*_OPTIONS)
        """How many requests each option would have helped."""
        self._settings = settings
        self._reasons = Tally()
        self._not_kept = Tally()
        self._unread = Tally()  # results, by their form
        self._outlook = _Outlook()
        self._found = False

    def spell(self, options: Mapping[str, Any]) -> str:
        """Write settings as the proxy's flags, or as arguments where weaver runs in process."""
        return " ".join(as_flags(options)) if self._settings.upstream else as_arguments(options)

    def consider(self, came: Transcript) -> None:
        """Look for an option that would help a request."""
        last = came.turns[-1] if came.turns else None
        if last and last.call and not self._settings.auto:
            if is_overlooked(last):
                self._would_help(TOOL, last.call.tool)
            elif last.retrieves and not (last.run or last.unclear or last.for_code):
                self._cannot_read(last)
        runs = dict(came.runs())
        if not runs:
            return
        self._found = True  # so other requests, such as those for a chat's title, need have none
        index, run = next(came.runs())
        turn = came.turns[index]
        if len(runs) == 1 and not run.shared and is_preceded(came.turns, index, run):
            if not self._settings.moves:
                self._would_help(LAYOUT)
            elif not self._settings.names_layout and has_lasting_numbers(came):
                self._not_moved()
            if turn.call and not turn.retrieves:
                self._would_help(TOOL, turn.call.tool)
        if not self._settings.shortens and has_repeats(runs.values()):
            self._would_help(REFERENCES)
        cuts = self._settings.cuts or self._settings.keep is not None
        if cuts and run.coding is Coding.BLOCKS and self._reasons.add("uncut") == 1:
            logger.warning(_UNCUT)

    def left_alone(self, reason: str) -> None:
        times = self._reasons.add(reason)
        is_explained = self._found or self._unread or self._settings.auto
        if times != _OFTEN or (reason == "no_chunks" and is_explained):
            return
        if reason in REASONS:
            why = self._worded(REASONS[reason])
            logger.warning("weaver has left %d requests alone: %s.", _OFTEN, why)
        elif reason in LABELS_STAY:
            told = "weaver has left the labelled documents of %d requests in their order: %s."
            logger.warning(told, _OFTEN, self._worded(LABELS_STAY[reason]))

    def not_kept(self, came: Transcript, reader: Hashable, bar_on_labels: str) -> None:
        """Take a request on which `append_only` has not acted."""
        chat = chat_of(came)
        if chat is None or not (reader is None or (chat.run.labelled and bar_on_labels)):
            return
        reason = "reader" if reader is None else bar_on_labels
        if self._not_kept.add(reason) == _OFTEN:
            told = "weaver has not kept the documents of %d requests: %s."
            logger.warning(told, _OFTEN, self._worded(_NOT_KEPT[reason]))

    def follow(self, came: Transcript, decision: Decision | None, settings: Settings) -> bytes:
        """Return a name for the request's chat, and say if `append_only` would help."""
        chat, new, added = self._outlook.see(came)
        if not (new and decision) or self._settings.appends:
            return chat
        total = decision.request.prompt_tokens - settings.answer_tokens
        saving = self._outlook.estimate(total, decision.claimed, new, added, settings.cost)
        if saving and self.options.add(_APPEND, TURNS) == TURNS:
            logger.warning(
                "weaver could save more: these chats drop their old documents. With %s, their"
                " follow-ups would compute an estimated"
                " %.0f%% fewer tokens, in prompts %.1f times as long. That needs a `user` in each"
                " request, or %s.",
                *(self.spell({"layout": "append_only"}), 100 * saving.share, saving.growth),
                self.spell({"public_documents": True}),
            )
        return chat

    def _would_help(self, option: str, name: str = "") -> None:
        if self.options.add(option) == 1:
            value = {LAYOUT: "chunks_first", REFERENCES: True}.get(option, _fit_to_log(name) or ...)
            spelled = self.spell({option.split()[0].removeprefix("--"): value})
            logger.warning("weaver could save more: %s. Use %s.", _OPTIONS[option], spelled)

    def _not_moved(self) -> None:
        if self.options.add(LAYOUT) == 1:
            logger.warning(_NOT_MOVED, self.spell({"layout": "chunks_first"}))

    def _cannot_read(self, result: Turn) -> None:
        """Name the form of a named tool's result, once, if that is long enough for documents."""
        assert result.call is not None
        text = "".join(words_of(result.before))
        form, remedy = _UNREAD[is_json(text)]
        if len(text) >= _SEVERAL_PASSAGES and self._unread.add(form) == 1:
            tool = _fit_to_log(result.call.tool) or "that was named"
            told = "weaver cannot read the result of the tool %s: it is %s. %s."
            logger.warning(told, tool, form, self._worded(remedy))

    def _worded(self, sentence: str) -> str:
        """Take a sentence that names flags."""
        if self._settings.upstream:
            return sentence
        sentence = sentence.replace("--public-documents", "--public_documents")
        return re.sub(r"--(\w+)", r"the argument `\1`", sentence)


def _fit_to_log(name: str) -> str:
    return name if re.fullmatch(r"[\w.-]{1,64}", name) else ""

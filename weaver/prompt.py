"""From retrieved items and a question to chat messages, and from citations back to ranks."""

import contextlib
import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, Generic, Literal, TypeVar, get_args

from weaver.api import Weaver, runtime_of
from weaver.errors import LoggableError, SettingsError, check_count
from weaver.excerpts import MARK
from weaver.formats import providers
from weaver.formats.transcript import Document
from weaver.formats.turns import Message, blocks, tagged, text_of, unmarked
from weaver.inputs import tokens
from weaver.inputs.items import Frame, as_list
from weaver.inputs.keys import spell
from weaver.planner.excerpts import Trim, of_questions
from weaver.planner.plan import FullPrompt, Plan, decision_of
from weaver.rewrite.earlier import Earlier, Versions
from weaver.rewrite.labels import Labels, new_label, numbers_in
from weaver.telemetry.reports import SEEN

__all__ = ["Prompt", "PromptBuilder"]

T = TypeVar("T")
Content = str | list[Any]
Layout = Literal["history_first", "chunks_first", "append_only"]

INSTRUCTIONS = (
    "Answer the question from the sources. Each source starts with its label in square brackets."
    " Cite the sources that you use by those labels. If they do not hold the answer, say so."
)
_OPENING = "Sources:\n\n"
_RANKING = "Most relevant first: "
_ASKING = "Question: "
_ANY_LABEL = "123456"
_SPEAKERS = "user", "assistant", "model"
_MESSAGE_TOKENS = 5
"""What a chat template puts around a message: 5 tokens in ChatML and in Llama 3."""

_SOURCE = re.compile(r"^\[(\d{6})\] ", re.MULTILINE)
_AFTER_SOURCE = re.compile(rf"\n\n(?=\[\d{{6}}\] |{_RANKING}|{_ASKING})")
_ENDS_TRIED = 16
_RANKING_LINE = re.compile(rf"^{_RANKING}.*", re.MULTILINE)
_LETTERS = re.compile(r"\b[b-df-hj-np-tv-xz]{5}\b")
"""A label as earlier releases wrote it. A stored history may still have chunks under those."""


def _key(message: Message) -> int:
    """The same in every process, since it reaches the trace file."""
    spelled = repr(unmarked(message)).encode("utf-8", "surrogatepass")
    return int.from_bytes(hashlib.sha256(spelled).digest()[:8])


def render(text: str, label: str | None = None) -> str:
    # The label comes from the text, not the rank, so a chunk reads the same wherever it stands.
    # A chunk ends with its own separator and what follows starts with a visible character, so
    # no token spans two chunks.
    return f"[{label or new_label(text, '', ())}] {text}\n\n"


def _sources_in(message: str) -> tuple[list[Document], int]:
    """Return the chunks that `append_only` has kept in a user's message, and where they end."""
    documents = []
    at = len(_OPENING) if message.startswith(_OPENING) else len(message)
    while source := _SOURCE.match(message, at):
        ends = islice(_AFTER_SOURCE.finditer(message, source.end()), _ENDS_TRIED)
        texts = [message[source.end() : end.start()] for end in ends]
        if not texts:
            break
        # A chunk may itself hold what looks like its end. Its label tells, as it is a hash.
        text = next((each for each in texts if new_label(each, "", ()) == source[1]), texts[0])
        documents.append(Document(text, text, (), (), own_label=source[1]))
        at = source.end() + len(text) + len("\n\n")
    return documents, at


def _without_sources(message: Message) -> Message:
    text = text_of(message)
    documents, end = _sources_in(text)
    if message.get("role") != "user" or not documents:
        return message
    question = text[end:].partition(_ASKING)[2] or text[end:]
    parts = message["content"] if isinstance(message.get("content"), list) else ()
    others = [part for part in parts if "text" not in part]
    return message | {"content": _joined(question, others) if others else question}


def _is_from(sent: str, text: str) -> bool:
    """Tell whether what was sent is that text, or an excerpt of it."""
    if MARK not in sent:
        return sent == text
    return all(piece.strip() in text for piece in sent.split(MARK))


def _is_cut_from(excerpt: str, texts: Sequence[str]) -> bool:
    return MARK in excerpt and any(_is_from(excerpt, text) for text in texts)


def _users_texts(history: Sequence[Message]) -> list[str]:
    return [text_of(message) for message in history if message.get("role") == "user"]


class _Labeller:
    """Gives labels that mean nothing else in a request.

    `sent` has the history's user messages, in which `append_only` keeps chunks with their labels.
    """

    def __init__(self, sent: Sequence[str], others: Iterable[str]) -> None:
        self._sent = "\n".join(sent)
        self._kept = {each.own_label: each.text for text in sent for each in _sources_in(text)[0]}
        words = _RANKING_LINE.sub("", _SOURCE.sub(self._unless_kept, self._sent))
        self._taken = numbers_in([words, *others])

    def _unless_kept(self, source: re.Match[str]) -> str:
        return "" if source[1] in self._kept else source[0]

    def standing(self, texts: Sequence[str]) -> dict[int, str]:
        """Return the labels of the chunks that the history has, by rank and in its order.

        Each must be whole, so that a trimmed or edited history never loses a document.
        """
        ranks = defaultdict[str, deque[int]](deque)
        for rank, text in enumerate(texts):
            ranks[text].append(rank)
        free = (pair for pair in self._kept.items() if pair[0] not in self._taken)
        return {ranks[text].popleft(): label for label, text in free if ranks[text]}

    def labels(self, texts: Sequence[str], kept: dict[int, str], order: list[int]) -> list[str]:
        """Return the labels by rank. They are given in the prompt's `order`, so that a twin which
        comes later, or is left out, cannot take the label of a cached chunk.
        """
        labels = dict(kept)
        taken = self._taken | numbers_in([*texts, *kept.values()])
        for rank in (*order, *range(len(texts))):
            while rank not in labels:
                text = texts[rank]
                label = new_label(text, "", taken)
                taken.add(label)
                if _is_from(self._kept.get(label, text), text):  # else another chunk has it
                    labels[rank] = label
        return [labels[rank] for rank in range(len(texts))]

    def former(self, texts: Mapping[str, str]) -> dict[str, str]:
        """Take texts by their labels. Return those labels by the letters that the history has."""
        return {
            letters: label
            for letters in set(_LETTERS.findall(self._sent))
            for label, text in reversed([*texts.items()])  # of twins, the first
            if render(text, letters) in self._sent
        }


@dataclass(frozen=True, slots=True)
class Prompt(Generic[T]):
    """One request's messages, with the way back from the answer to the retriever's ranks."""

    messages: list[Message] = field(repr=False)
    plan: Plan[T]
    """For `record`, `observe` and `cancel`. It covers the chunks that this turn adds."""
    sources: list[T] = field(repr=False)
    """The retrieved items in the retriever's order, then any that a bridge added."""
    labels: list[str]
    """The label under which the model sees each of them."""
    _labels: Labels = field(repr=False)
    _former: Mapping[str, str] = field(repr=False)
    _turns: list[Message] = field(repr=False)
    _request: Callable[[], dict[str, Any]] = field(repr=False)

    @property
    def request(self) -> dict[str, Any]:
        """Keyword arguments for the engine's SDK: the messages, the tools and the scope's salt."""
        return self._request()

    def cited(self, answer: str) -> list[int]:
        """Return the indexes of the sources that `answer` cites, by first mention."""
        return [int(number) - 1 for number in self._labels.cited(self._in_digits(answer))]

    def renumber(self, answer: str) -> str:
        """Rewrite the labels that `answer` cites as the retriever's ranks, counted from 1."""
        return self._labels.mapped(self._in_digits(answer))

    def history(self, answer: str) -> list[Message]:
        """Return the history to pass for the next turn, given the model's unaltered answer."""
        return [*self._turns, {"role": "assistant", "content": answer}]

    def _in_digits(self, answer: str) -> str:
        return _LETTERS.sub(lambda found: self._former.get(found[0], found[0]), answer)


class PromptBuilder:
    """Builds prompts that keep the cache warm: instructions, chunks, and the question last.

    Args:
        instructions: The system prompt, as text or content blocks. Keep dates and names out of it.
        layout: Where chat history goes. "chunks_first" puts it after the chunks, which all
            conversations can then share; "history_first" puts it before them; "append_only"
            keeps earlier turns as they were sent, and adds only the chunks not yet there.
        ranking: Whether a line after the last chunk gives the retriever's ranking.
        answer_tokens: The expected length of an answer, which takes up room in the cache. By
            default it is the Weaver's setting.
    """

    def __init__(
        self,
        weaver: Weaver,
        *,
        instructions: str | list[dict[str, Any]] = INSTRUCTIONS,
        layout: Layout = "chunks_first",
        ranking: bool = False,
        answer_tokens: int | None = None,
    ) -> None:
        if layout not in get_args(Layout):
            raise SettingsError(f"layout: it should be one of {', '.join(get_args(Layout))}")
        self._runtime = runtime_of(weaver)
        self._instructions = instructions
        self._instructions_text = text_of({"content": instructions})
        self._layout = layout
        self._versions = Versions()
        self._ranking = ranking
        if answer_tokens is None:
            answer_tokens = self._runtime.settings.answer_tokens
        self._answer_tokens = check_count("answer_tokens", answer_tokens)

    def build(
        self,
        items: Iterable[T],
        question: str,
        *,
        history: Sequence[Mapping[str, Any]] = (),
        tools: Sequence[Any] = (),
        scope: Hashable = None,
        prefix: Hashable = None,
        max_tokens: int | None = None,
        allow: Callable[[T], bool] | bool | None = None,
    ) -> Prompt[T]:
        """Plan the order of `items` and write the messages. Record the plan when you send them.

        `prefix` stands for anything else that precedes the chunks, such as the model or adapter.
        `max_tokens` and `allow` are those of `Weaver.plan`.
        """
        runtime = self._runtime
        kind = runtime.engine_kind
        guesses = runtime.reader.guesses
        retrieved = as_list(items)
        texts = [self._text(item) for item in retrieved]
        past = [dict(message) for message in history]
        if self._layout == "append_only" and self._starts_afresh(past, texts, question, scope):
            past = list(map(_without_sources, past))
        tools = list(tools)
        sent = _users_texts(past)
        # An answer in the history has the sources' labels by right.
        others = [message for message in past if message.get("role") not in _SPEAKERS]
        fixed = [self._instructions_text, json.dumps(tools, default=repr)]
        labeller = _Labeller(sent, [*fixed, *map(text_of, others), question, *texts])
        there = labeller.standing(texts) if self._layout == "append_only" else {}
        new = [rank for rank in range(len(texts)) if rank not in there]

        asking = self._asking(question, [_ANY_LABEL] * len(texts))
        opening = _OPENING if new else ""
        system = [{"role": "system", "content": self._instructions}] if self._instructions else []
        if scope is not None and kind not in providers.SALTED:
            empty = [{"role": "system", "content": ""}]
            system = tagged(system or empty, runtime.cache_salt(scope))
        before, after = ([], past) if self._layout == "chunks_first" else (past, [])
        spelled = [json.dumps(unmarked(tools), default=repr)] if tools else []
        frame = Frame(
            scope,
            (prefix, self._instructions_text, *spelled),
            # Less the bracket, and the two tokens that close a message, which come later.
            self._count([*spelled, *map(text_of, system)]) + self._count([opening + "["]) - 3,
            self._count([*map(text_of, after), asking]) + self._answer_tokens,
            history=[(_key(message), self._count([text_of(message)])) for message in before],
            limits=providers.limits(kind, tools, system, before, after),
            measure=self._measure,
            exact=lambda: runtime.counts_exactly and runtime.reader.guesses == guesses,
        )
        query = of_questions([*(text.rpartition(_ASKING)[2] for text in sent[-1:]), question])
        plan = runtime.items.plan(
            [retrieved[rank] for rank in new],
            frame,
            allow=allow,
            max_tokens=max_tokens,
            query=query,
            trim=self._trim(new),
        )

        bridged = count(len(retrieved))
        ranks = [next(bridged) if i is None else new[i] for i in plan.order]
        texts += map(self._text, plan.added)
        labels = labeller.labels(texts, there, ranks)
        shown = [*there, *ranks]
        ranking = [labels[rank] for rank in sorted(shown) if rank < len(retrieved)]
        asking = self._asking(question, ranking)
        excerpts = zip(ranks, plan.texts, strict=True)
        pieces = [render(excerpt or texts[rank], labels[rank]) for rank, excerpt in excerpts]
        pieces[:1] = [opening + piece for piece in pieces[:1]]
        sources: Content = "".join(pieces)
        if kind in providers.MARKERS and pieces:
            sources = [{"type": "text", "text": piece} for piece in pieces]
        kept = _joined(sources, asking) if self._layout == "append_only" else question
        if (decision := decision_of(plan)) and (places := decision.request.breakpoints):
            system, before, sources = _marked(kind, places, system, before, sources)
        user = {"role": "user", "content": asking if after else _joined(sources, asking)}
        messages = [*system, *before, *_with_sources(sources, after), user]
        if decision:
            decision.memo[SEEN] = True
        if decision and runtime.settings.kv_events:
            with contextlib.suppress(TypeError):  # a scope that has no salt
                decision.prompt = FullPrompt(messages, tools, runtime.cache_salt(scope))

        def request() -> dict[str, Any]:
            salt = runtime.cache_salt(scope)
            # With no engine named, the server may be one that passes over a `cache_salt`.
            marked = messages if runtime.given.engine or not salt else tagged(messages, salt)
            return providers.request(kind, marked, salt, tools)

        return Prompt(
            messages=messages,
            plan=plan,
            sources=retrieved + plan.added,
            labels=labels,
            _labels=Labels({labels[rank]: str(rank + 1) for rank in shown}),
            _former=labeller.former({labels[rank]: texts[rank] for rank in shown}),
            _turns=[*past, {"role": "user", "content": kept}],
            _request=request,
        )

    def _starts_afresh(
        self, past: list[Message], texts: list[str], question: str, scope: Hashable
    ) -> bool:
        """Tell whether the history must lose its chunks: for a new version, or for its length."""
        kept = [_sources_in(text)[0] for text in _users_texts(past)]
        if not any(kept):
            return False
        documents = [Document(text, text, (), ()) for text in texts]
        earlier = Earlier(
            [old for old in olds if not _is_cut_from(old.text, texts)] for olds in kept
        )
        context = spell(scope, strict=False).encode()
        self._versions.see(context, documents)
        if self._versions.outdate(context, earlier, [documents]):
            return True
        settings = self._runtime.settings
        if "window_tokens" not in settings.model_fields_set:
            return False
        new = [each.text for each in documents if not earlier.has(each)]
        contents = [self._instructions_text, *map(text_of, past), *new, question]
        return self._count(contents) + self._answer_tokens > settings.window_tokens

    def _trim(self, ranks: Sequence[int]) -> Trim:
        return Trim(ranks=ranks)

    def _asking(self, question: str, labels: Sequence[str]) -> str:
        if not (self._ranking and labels):
            return _ASKING + question
        ranking = " ".join(f"[{label}]" for label in labels)
        return f"{_RANKING}{ranking}\n\n{_ASKING}{question}"

    def _text(self, item: object) -> str:
        text = self._runtime.reader.parts(item, needs_text=True)[0]
        assert text is not None
        return text

    def _measure(self, text: str) -> int:
        # With the next chunk's bracket, since a blank line can be split otherwise at the very end.
        return max(self._runtime.reader.count(render(text) + "[") - 1, 0)

    def _count(self, contents: Iterable[str]) -> int:
        total = 0
        for content in contents:
            try:
                total += _MESSAGE_TOKENS + self._runtime.reader.count(content)
            except LoggableError:  # a broken tokenizer is reported when the chunks are planned
                total += _MESSAGE_TOKENS + tokens.estimate(content)
        return total


def _with_sources(sources: Content, messages: list[Message]) -> list[Message]:
    """Start `messages` with the sources. They are untrusted, so they go in as the user's words."""
    if not (sources and messages):
        return messages
    first, *rest = messages
    if first.get("role") != "user" or "parts" in first:
        return [{"role": "user", "content": sources}, *messages]
    content = _joined(_joined(sources, _ASKING), first.get("content") or "")
    return [{**first, "content": content}, *rest]


def _joined(first: Content, second: Content) -> Content:
    if isinstance(first, str) and isinstance(second, str):
        return first + second
    return blocks(first) + blocks(second)


def _marked(
    kind: str, places: Sequence[int], system: list[Message], before: list[Message], sources: Content
) -> tuple[list[Message], list[Message], Content]:
    """Put a cache marker at each place: 0 is the head, and then come the history and the chunks."""

    def each(messages: list[Message], first: int) -> list[Message]:
        return [
            {**message, "content": providers.marked(kind, message["content"])}
            if place in places and message.get("content")
            else message
            for place, message in enumerate(messages, first)
        ]

    chunks = [
        providers.marked(kind, [block])[0] if place in places else block
        for place, block in enumerate(blocks(sources), len(before) + 1)
    ]
    return each(system, 0), each(before, 1), chunks or ""

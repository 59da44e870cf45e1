"""A trace that has no layouts, as the transcripts of several kinds of application."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from weaver.formats.transcript import (
    Call,
    Coding,
    Document,
    Hashed,
    Mark,
    Opaque,
    Run,
    Transcript,
    Turn,
)
from weaver.replay.rehearsal import Sent
from weaver.replay.trace import TraceRequest
from weaver.rewrite.memory import digest

TURN_TOKENS = 250
"""What a question and its answer add to the history."""
SHAPES = {
    "question_first": "the question before the chunks",
    "chat": "a chat's history before the chunks",
    "agent": "the chunks in a tool's result",
}
_CALL_TOKENS = 24
_FIELDS_TOKENS = 24
"""The source and the score beside each document of an agent's result."""

Turns = tuple[Turn, ...]


class _Exchange(NamedTuple):
    prompts: list[Turns]
    """The turns after the instructions, for each call to the model."""
    kept: Turns
    """What the application adds to its history, before the answer."""


def has_conversations(rows: Sequence[TraceRequest]) -> bool:
    sessions = [(row.request.context[0], row.session) for row in rows if row.session is not None]
    return len(set(sessions)) < len(sessions)


def requests(
    rows: Sequence[TraceRequest], shape: str, turn_tokens: int, window: int
) -> Iterator[Sent]:
    """A conversation that outgrows the `window` starts afresh."""
    histories: dict[Hashable, tuple[Turns, int]] = {}
    for number, row in enumerate(rows):
        request = row.request
        scope, prefix = request.context
        session = scope, row.session if shape != "question_first" else None
        past, length = histories.get(session, ((), 0))
        if length + request.prompt_tokens > window:
            past, length = (), 0
        head = Turn("system", (_text(f"head {prefix}", request.head),))
        texts = list(map(_text, map(str, request.keys), request.lengths))
        exchange = _WRITERS[shape](past, _text(f"asked {number}", request.tail), texts)
        for turns in exchange.prompts:
            chat = b"" if session[1] is None else digest(session)
            came = Transcript(0, "", (head, *turns), digest(scope), chat=chat)
            yield Sent(came, str(scope), salted=True)
        if session[1] is not None:
            answer = Turn("assistant", (_text(f"said {number}", turn_tokens - request.tail),))
            length += turn_tokens + sum(request.lengths) * any(turn.run for turn in exchange.kept)
            histories[session] = (*past, *exchange.kept, answer), length


def _text(name: str, tokens: int) -> str:
    return Hashed(name, 4 * tokens, tokens) if tokens > 0 else ""


def _run(texts: list[str], coding: Coding = Coding.PLAIN, fields: str = "") -> Run:
    documents = tuple(Document(text, text, (Mark.TEXT, fields), (Mark.TEXT,)) for text in texts)
    return Run(documents, (("",),) * (len(texts) - 1), coding=coding)


def _question_first(past: Turns, asked: str, texts: list[str]) -> _Exchange:
    return _Exchange([(Turn("user", (asked,), _run(texts)),)], ())


def _chat(past: Turns, asked: str, texts: list[str]) -> _Exchange:
    return _Exchange([(*past, Turn("user", (), _run(texts), (asked,)))], (Turn("user", (asked,)),))


def _chunks_first(past: Turns, asked: str, texts: list[str]) -> _Exchange:
    question = Turn("user", (asked,))
    first, *rest = *past, question
    return _Exchange([(Turn("user", (), _run(texts), first.before), *rest)], (question,))


def _append_only(past: Turns, asked: str, texts: list[str]) -> _Exchange:
    there = {each.text for turn in past if turn.run for each in turn.run.documents}
    question = Turn("user", (), _run([text for text in texts if text not in there]), (asked,))
    return _Exchange([(*past, question)], (question,))


def _agent(past: Turns, asked: str, texts: list[str]) -> _Exchange:
    question = Turn("user", (asked,))
    call = Turn("assistant", (Opaque(_text(f"call {asked}", _CALL_TOKENS)),))
    run = _run(texts, Coding.JSON, _text(f"scores {asked}", _FIELDS_TOKENS))
    result = Turn("tool", (), run, call=Call("search"), retrieves=True)
    turns = question, call, result
    return _Exchange([(*past, question), (*past, *turns)], turns)


_WRITERS: dict[str, Callable[[Turns, str, list[str]], _Exchange]] = {
    "question_first": _question_first,
    "chat": _chat,
    "agent": _agent,
    "history_first": _chat,
    "chunks_first": _chunks_first,
    "append_only": _append_only,
}
"""The last three are the prompt builder's layouts."""

"""Real requests, from a file, taken through the proxy's own steps."""

import json
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from cachetools import LRUCache
from pydantic import ValidationError

from weaver.adapters.hosting import new_rewriter
from weaver.errors import WeaverError
from weaver.formats import FORMATS, format_at
from weaver.formats.transcript import Json, Transcript, words_of
from weaver.formats.wire import WireFormat, compact, objects, reader_of
from weaver.inputs.tokens import estimate
from weaver.quality.prompts import Case, Sample, correct_answers
from weaver.replay.readers import Notes, fields, written_rows
from weaver.replay.readers.forms import Form
from weaver.replay.recording import recorded_settings
from weaver.replay.report import share_saved
from weaver.replay.trace import TraceRequest
from weaver.rewrite.advice import REASONS
from weaver.rewrite.exchange import Exchange
from weaver.rewrite.tenants import Caller
from weaver.settings import ProxySettings

_WIRES = {wire.name: wire for wire in FORMATS}
_HOLDERS = "body", "params", "request"
"""Of a body: in OpenAI's batches and weaver's trace, in Anthropic's batches, and in logs."""
_BESIDE = (*fields.ANSWERS, "id", "customid", "url", "caller")
"""What a row that is itself a body may have that is no part of the request."""
_ANTHROPIC = "tool_use", "tool_result", "document", "search_result", "thinking"
_GLANCE = 100
"""Rows that tell whether a file has requests."""
_OFFLINE: dict[str, Any] = {
    **dict.fromkeys(("store", "kv_events", "kv_replay"), ""),
    **dict.fromkeys(("trace", "off_file"), None),
    **dict.fromkeys(("shadow", "strict_tenants", "holdout", "verify"), False),
    "replicas": (),
    "baseline": True,
}
"""A run must not touch a live service, nor stand aside with it."""
_TURNS = 8
"""In a chat that is made of a file's questions."""


class LoggedRequest(NamedTuple):
    id: Any
    wire: WireFormat
    body: Json
    caller: str = ""
    correct: tuple[str, ...] = ()


def served_with(path: Path) -> ProxySettings | None:
    """Return the settings with which a file's requests were recorded, or None if it has none.

    One that cannot be read is left to the reader of questions, which knows more forms.
    """
    try:
        rows = (row for _, row in islice(written_rows(path, Notes(), Form()), _GLANCE))
        row = next(filter(_body, rows))
    except (WeaverError, StopIteration):
        return None
    served = row.get("served") if "weaver_format" in row else None
    try:
        return recorded_settings(served if isinstance(served, dict) else {})
    except ValidationError:
        raise WeaverError("the settings that the trace has recorded are damaged") from None


def read(path: Path, notes: Notes) -> Iterator[LoggedRequest]:
    for number, (place, row) in enumerate(written_rows(path, notes, Form()), 1):
        body = _body(row)
        if body is None and "weaver_format" not in row:
            raise WeaverError(f"{place}: it has no request with `messages`, `input` or `prompt`")
        if body is None:
            notes.add("bare", f"{place} was recorded without its request, and is left out")
            continue
        url = row.get("url")
        wire = format_at(url.partition("?")[0]) if isinstance(url, str) else _wire_of(body, row)
        if wire is None:
            notes.add("route", f"{place} is for a route that weaver does not rewrite")
            continue
        id_ = row.get("custom_id", row.get("id", number))
        truths = fields.first(fields.named(row), (*fields.TRUTHS, "answers"))
        if body is row:
            body = {name: row[name] for name in row if fields.plain(name) not in _BESIDE}
        yield LoggedRequest(
            id_, wire, body, str(row.get("caller", "")), correct_answers(truths, id_)
        )


def made_of(
    rows: Iterable[TraceRequest], instructions: str, keeps: bool
) -> Iterator[LoggedRequest]:
    """Write questions as a chat application would, with each one before its `<doc>` chunks.

    A session's earlier turns are the history, which `keeps` their chunks or drops them.
    """
    histories = LRUCache[object, list[Json]](10_000)
    for number, row in enumerate(rows):
        query = row.request.query
        texts = row.request.texts
        correct = correct_answers(row.answers, row.id)
        session = row.request.context, row.session or number
        history = histories.get(session, [])
        asking = "\n".join([f"{query}\n", *(f"<doc>{text}</doc>" for text in texts)])
        messages = [_said("system", instructions), *history, _said("user", asking)]
        answer = _said("assistant", correct[0] if correct else f"(Answer {number}.)")
        longer = [*history, _said("user", asking if keeps else query), answer]
        histories[session] = longer if len(longer) < 2 * _TURNS else []
        body = {"messages": messages, "user": str(session[1])}
        yield LoggedRequest(row.id, _WIRES["chat"], body, repr(row.request.context), correct)


def rewritten(
    rows: Iterable[LoggedRequest], settings: ProxySettings, last: int, notes: Notes
) -> Sample:
    """All rows warm the cache model and teach `auto`. The `last` ones are to be checked."""
    # Lengths that a server counts in the background would make each run plan otherwise.
    own = settings.but(**_OFFLINE, tokenizer=settings.tokenizer or estimate)
    latest = deque[tuple[LoggedRequest, Exchange]](maxlen=last)
    chats = _Chats()
    with closing(new_rewriter(own)) as rewriter:
        for row in rows:
            raw = compact(row.body)
            caller = Caller(row.caller)
            if own.appends:
                chats.answer(row, rewriter.read(rewriter.admit(row.wire, raw, caller)).came)
            exchange = Exchange(rewriter, row.wire, raw, caller)
            exchange.sending()
            exchange.falls_back(200, b"")
            chats.add(row, exchange)
            latest.append((row, exchange))
        stats = rewriter.stats()
    cases = []
    for row, exchange in reversed(latest):
        check = exchange.check()
        if check:
            cases.append(Case(row.id, check, row.correct))
        elif exchange.is_changed:
            notes.add("acts", f"Request {row.id!r:.80} acts when it is sent, so is not sent again")
        elif exchange.reason == "no_chunks" and own.auto:
            notes.add(exchange.reason, "--auto found no documents in some requests, or not yet")
        elif exchange.reason:
            cause = REASONS.get(exchange.reason, "it could not read them")
            notes.add(exchange.reason, f"Weaver would leave requests alone: {cause}")
    computed = stats.baseline_tokens - stats.saved_tokens
    return Sample(cases, len(latest), share_saved(stats.baseline_tokens, computed))


class _Chats:
    """`append_only` keeps a prompt under its answer, which a file has in the next request."""

    def __init__(self) -> None:
        self._open = defaultdict[object, deque[Exchange]](lambda: deque(maxlen=256))

    def add(self, row: LoggedRequest, exchange: Exchange) -> None:
        if exchange.outgoing and exchange.outgoing.keeps and exchange.came:
            self._open[_chat(row, _words(exchange.came, "assistant"))].append(exchange)

    def answer(self, row: LoggedRequest, came: Transcript | None) -> None:
        answers = _words(came, "assistant") if came else []
        questions = _words(came, "user")[:-1] if came else []
        if not (answers and questions):
            return
        chat = _chat(row, answers[:-1])
        waiting = self._open.pop(chat, deque(maxlen=256))
        for exchange in reversed(waiting):
            if exchange.came and questions[-1] in _words(exchange.came, "user")[-1]:
                exchange.answered(answers[-1])
                waiting.remove(exchange)
                break
        if waiting:
            self._open[chat] = waiting


def _chat(row: LoggedRequest, answers: list[str]) -> object:
    return row.caller, reader_of(row.body), *answers


def _words(came: Transcript, role: str) -> list[str]:
    turns = (turn for turn in came.turns if turn.role == role)
    return [*filter(None, ("".join(words_of((*t.before, *t.after))).strip() for t in turns))]


def _said(role: str, content: str | None) -> Json:
    return {"role": role, "content": content}


def _body(row: Json) -> Json | None:
    """A row that lists its chunks is a row of questions, unless weaver has recorded it whole."""
    if "weaver_format" not in row and fields.named(row).keys() & {"chunks", "contexts"}:
        return None
    for name in _HOLDERS:
        held = _parsed(row.get(name))
        if isinstance(held, dict) and held.keys() & {"messages", "input", "prompt"}:
            return held
    if fields.first(fields.named(row), fields.QUESTION) is not None:
        return None
    is_body = isinstance(row.get("messages"), list) or (
        "model" in row and row.keys() & {"input", "prompt"}
    )
    return row if is_body else None


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def _wire_of(body: Json, row: Json) -> WireFormat:
    """Tell the format of a body whose row has no `url`."""
    if "messages" not in body:
        return _WIRES["responses" if "input" in body else "completions"]
    contents = (message.get("content") for message in objects(body["messages"]))
    parts = (part for each in contents for part in objects(each))
    if "params" in row or "system" in body or any(p.get("type") in _ANTHROPIC for p in parts):
        return _WIRES["messages"]
    return _WIRES["ollama" if body.keys() & {"options", "keep_alive"} else "chat"]

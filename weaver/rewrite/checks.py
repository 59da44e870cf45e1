"""One request, sent as it came and as weaver would send it. `verify` and `weaver quality` both
run this.
"""

from collections.abc import Callable
from typing import NamedTuple

from weaver.formats.transcript import Json, Run, Transcript
from weaver.formats.wire import WireFormat, has_server_tools
from weaver.rewrite import rendering
from weaver.rewrite.judging import Hearing, Judge, Said
from weaver.rewrite.labels import Labels
from weaver.rewrite.memory import number
from weaver.rewrite.references import has_moved
from weaver.rewrite.steps import Rewritten
from weaver.rewrite.templates import own_words
from weaver.rewrite.text import joined, run_parts

STEPS = "excerpts", "bridges", "append_only", "references", "chunks_first", "labels", "order"
"""The riskiest first. The first includes spares that are not sent."""
MARGIN = 0.02
"""Harm is an excess of worse answers over better ones, past this share of the checks."""

Send = Callable[[Json], Json]
"""Posts a body to the request's own route, as the same caller. It raises unless that succeeds."""

_ACTING = (
    *("background", "conversation", "container", "web_search_options"),
    *("search_parameters", "plugins", "data_sources", "tool_ids", "chat_id", "kv_transfer_params"),
)
"""Fields that have a server run something, or add to what it keeps."""
_OF_ONE_CALL = "stream_options", "n", "best_of", "request_id", "rid"
_FOR_THE_JUDGE = (
    *("model", "cache_salt", "user", "safety_identifier", "store", "stream", "max_tokens"),
    *("max_completion_tokens", "max_output_tokens", "chat_template_kwargs", "think", "options"),
)
_LONGEST_QUESTION = 8000
"""Characters."""


class Check(NamedTuple):
    wire: WireFormat
    question: str
    documents: str
    steps: tuple[str, ...]
    """Those that changed the request, the riskiest first."""
    came: Json
    sent: Json
    control: Json
    """As it came, with two neighbouring documents swapped."""
    labels: Labels

    @property
    def has_control(self) -> bool:
        """A change of order cannot be held against another."""
        return self.steps[0] not in ("labels", "order")


class Scores(NamedTuple):
    """Whether an answer passed, without weaver and with it. None is for a judge that failed."""

    before: bool | None
    after: bool | None

    @property
    def loss(self) -> int | None:
        return None if self.before is None or self.after is None else self.before - self.after


class Trial:
    """Runs one check. It has the answers from the start."""

    def __init__(self, check: Check, send: Send, judge: Judge) -> None:
        self._check = check
        self._send = send
        self._model = judge.model
        self.hearing = Hearing(judge, check.question, self._ask)
        self.original = Said.of(check.wire, send(check.came))
        self.rewritten = Said.of(check.wire, send(check.sent), check.labels)

    def scores(self) -> Scores:
        """An answer passes if it agrees with the original's. Where only the order has changed,
        the worse of two that disagree fails.
        """
        check, original, hearing = self._check, self.original, self.hearing
        if not str(original):
            hearing.failure = "an answer was empty"
            return Scores(None, None)
        agrees = hearing.agree(original, self.rewritten)
        if agrees is None:
            return Scores(None, None)
        if check.has_control:
            control = Said.of(check.wire, self._send(check.control))
            return Scores(hearing.agree(original, control), agrees)
        if agrees:
            return Scores(True, True)
        is_worse = hearing.prefers(check.documents, original, self.rewritten)
        return Scores(None, None) if is_worse is None else Scores(is_worse, not is_worse)

    def _ask(self, text: str) -> str:
        came, wire = self._check.came, self._check.wire
        body = {name: came[name] for name in _FOR_THE_JUDGE if name in came}
        if self._model:
            body["model"] = self._model
        elif "temperature" in came:  # else the model may refuse one
            body["temperature"] = 0
        if "messages" in came:
            body["messages"] = [{"role": "user", "content": text}]
        else:
            body["input" if "input" in came else "prompt"] = text
        return Said.of(wire, self._send(body)).text


def acts(wire: WireFormat, body: Json) -> bool:
    """Tell whether sending it again could do more than get an answer."""
    asked = any(body.get(name) not in (None, False, [], "") for name in _ACTING)
    return has_server_tools(body) or asked or wire.is_held(body)


def check_of(
    wire: WireFormat, body: Json, came: Transcript, sent: Json, rewritten: Rewritten
) -> Check:
    """Take the client's request, as a body and as a transcript, and then weaver's."""
    index, run = list(came.runs())[-1]
    control, _ = rendering.render(wire, body, came.with_runs({index: _swapped(run)}))
    return Check(
        wire,
        _question(rewritten.came),
        "\n".join(joined(run_parts(run)) for _, run in came.runs()),
        _steps(rewritten),
        _for_one_answer(wire, body),
        _for_one_answer(wire, sent),
        _for_one_answer(wire, control),
        Labels.of(rewritten.prompt),
    )


def _steps(rewritten: Rewritten) -> tuple[str, ...]:
    prompt, thread = rewritten.prompt, rewritten.thread
    runs = [run for _, run in prompt.runs()]
    in_place = (run for index, run in prompt.runs() if not has_moved(prompt.turns[index]))
    taken = {
        "excerpts": any(run.choice.cuts for run in runs),
        "bridges": rewritten.planned.plan.added,
        "append_only": thread and (thread.verdict == "extended" or thread.chat.question),
        "references": any(map(_points, in_place)),
        "chunks_first": any(run.choice.layout for run in runs),
        "labels": any(each.own_label for run in runs for each in run.documents),
        "order": True,
    }
    return tuple(filter(taken.get, STEPS))


def _points(run: Run) -> bool:
    cuts = run.choice.cuts or {}
    return any(each.short and rank not in cuts for rank, each in enumerate(run.documents))


def _swapped(run: Run) -> Run:
    """Each document keeps its label. Where the order has a meaning, it stays."""
    groups = run.groups()
    if len(groups) < 2 or run.pinned or run.copies > 1:
        return run
    at = number(text=run.documents[0].text) % (len(groups) - 1)
    groups[at : at + 2] = groups[at + 1], groups[at]
    return run.choose(order=tuple(rank for group in groups for rank in group))


def _question(came: Transcript) -> str:
    asked = (own_words(turn).strip() for turn in reversed(came.turns) if turn.role == "user")
    return next(filter(None, asked), "")[-_LONGEST_QUESTION:]


def _for_one_answer(wire: WireFormat, body: Json) -> Json:
    """It comes whole, and is not stored. OpenAI takes `metadata` only for a chat that is."""
    dropped = (*_OF_ONE_CALL, "metadata") if body.get("store") else _OF_ONE_CALL
    unstored = {"store": False} if wire.is_stored(body) else {}
    return {name: body[name] for name in body if name not in dropped} | unstored | {"stream": False}

"""Transcripts through the steps that also serve, and then through a model of the engine's cache."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from weaver.errors import WeaverError
from weaver.formats.transcript import Transcript, Turn
from weaver.formats.usage import Counts
from weaver.formats.wire import WireFormat
from weaver.planner.plan import Decision
from weaver.replay.tally import as_retrieved, charge, planner_for, serve
from weaver.rewrite import appending
from weaver.rewrite.limits import ASSUMED
from weaver.rewrite.memory import Memory
from weaver.rewrite.outline import ENGINE
from weaver.rewrite.recall import Allowed
from weaver.rewrite.simulation import TokenFit, simulated
from weaver.rewrite.steps import Steps
from weaver.rewrite.text import characters
from weaver.runtime import Runtime
from weaver.settings import ProxySettings, Settings

_CARRIED = *ENGINE, "policy", "pin", "whole", "scorer", "window_tokens", "cached_price"
"""No other setting reaches a rehearsal, so it opens no store, trace file or connection."""
_OPENING = WireFormat.opening_tokens


class Sent(NamedTuple):
    """One request of a client's."""

    came: Transcript
    caller: str = ""
    salted: bool = False  # whether the engine keeps this caller's cache apart
    labels_stay: str = ""
    passes: bool = False  # whether it would go as it came, whatever the options


class Tokens(NamedTuple):
    """Over all requests."""

    computed: int
    prompt: int


class Rehearsal:
    def __init__(
        self,
        requests: Sequence[Sent],
        settings: Settings,
        advance: Callable[[int], object],
        fit: TokenFit | None = None,
    ) -> None:
        self._requests = requests
        self._advance = advance
        self._fit = fit or TokenFit()
        is_told = "window_tokens" in settings.model_fields_set
        self._room = settings.window_tokens if is_told else ASSUMED
        self._settings = ProxySettings().but(**{name: getattr(settings, name) for name in _CARRIED})

    def as_sent(self) -> Tokens:
        engine = _Engine(self._settings, self._fit)
        for request in self._requests:
            engine.serve(request.came, request)
            self._advance(1)
        return engine.tokens

    def woven(self, **options: Any) -> Tokens:
        """For `append_only`, each request is taken to name its reader."""
        own = self._settings.but(**options)
        runtime = Runtime(own)
        runtime.state.listeners.clear()  # whose totals and hints are for real traffic
        steps = Steps(runtime.items, Memory(runtime.store), self._fit)
        allowed = Allowed(references=own.references, chunks_first=own.layout != "as_sent")
        answers = answers_to(self._requests) if own.appends else {}
        engine = _Engine(self._settings, self._fit)
        with contextlib.closing(runtime), contextlib.closing(steps):
            for index, request in enumerate(self._requests):
                self._advance(1)
                if request.passes or not any(request.came.runs()):
                    engine.serve(request.came, request)
                    continue
                reader = request.came.chat or None if answers else None
                its = allowed._replace(labels_stay=request.labels_stay, reader=reader)
                its = its._replace(room=self._room, has_tools=bool(characters(request.came.tools)))
                result = steps.rewrite(request.came, its, request.caller, _OPENING)
                steps.record(result)
                steps.observe(result, engine.serve(result.prompt, request))
                if answer := answers.get(index):
                    steps.answered(result, answer, answer, request.caller, _OPENING)
                    engine.answer(result.prompt, request, answer)
        if runtime.faults.total > len(self._requests) / 2:
            raise WeaverError("no forecast can be made, since weaver failed on most requests")
        return engine.tokens


def answers_to(requests: Sequence[Sent]) -> dict[int, str]:
    """Return the answer to each request that its chat's next one shows, by the request's index."""
    answers = {}
    latest: dict[bytes, int] = {}
    for index, request in enumerate(requests):
        came = request.came
        chat = appending.chat_of(came) if came.chat else None
        if chat is None:
            continue
        last = next(appending.answers(chat.prompt, chat.asked), None)
        if last and came.chat in latest:
            _, answers[latest[came.chat]] = last
        latest[came.chat] = index
    return answers


class _Engine:
    def __init__(self, settings: Settings, fit: TokenFit) -> None:
        self.tokens = Tokens(0, 0)
        self._planner = planner_for(as_retrieved(settings))
        self._fit = fit

    def serve(self, prompt: Transcript, sent: Sent) -> Counts:
        decision = self._cache(prompt, sent)
        computed = charge(self._planner, decision).computed
        length = decision.request.prompt_tokens
        self.tokens = Tokens(self.tokens.computed + computed, self.tokens.prompt + length)
        return Counts(length, decision.predicted)

    def answer(self, prompt: Transcript, sent: Sent, text: str) -> None:
        self._cache(prompt._replace(turns=(*prompt.turns, Turn("assistant", (text,)))), sent)

    def _cache(self, prompt: Transcript, sent: Sent) -> Decision:
        salt = sent.caller if sent.salted else None
        request = simulated(prompt, salt, _OPENING, self._fit).request
        return serve(self._planner, request, range(len(request.keys)))

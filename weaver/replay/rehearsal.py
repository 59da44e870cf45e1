"""Transcripts through the steps that also serve, and then through a model of the engine's cache."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from weaver.errors import WeaverError
from weaver.formats.transcript import Transcript
from weaver.formats.wire import WireFormat
from weaver.replay.tally import Tally, as_retrieved, planner_for
from weaver.rewrite.memory import Memory
from weaver.rewrite.outline import ENGINE
from weaver.rewrite.recall import Allowed
from weaver.rewrite.simulation import TokenFit, simulated
from weaver.rewrite.steps import Steps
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
        self._settings = ProxySettings().but(**{name: getattr(settings, name) for name in _CARRIED})

    def as_sent(self) -> Tokens:
        return self._serve(lambda request: request.came)

    def woven(self, **options: Any) -> Tokens:
        own = self._settings.but(**options)
        runtime = Runtime(own)
        runtime.state.listeners.clear()  # whose totals and hints are for real traffic
        steps = Steps(runtime.items, Memory(runtime.store), self._fit)
        allowed = Allowed(references=own.references, chunks_first=own.layout == "chunks_first")

        def rewritten(request: Sent) -> Transcript:
            if request.passes or not any(request.came.runs()):
                return request.came
            its = allowed._replace(labels_stay=request.labels_stay)
            result = steps.rewrite(request.came, its, request.caller, _OPENING)
            steps.record(result)
            return result.prompt

        with contextlib.closing(runtime):
            tokens = self._serve(rewritten)
        if runtime.faults.total > len(self._requests) / 2:
            raise WeaverError("no forecast can be made, since weaver failed on most requests")
        return tokens

    def _serve(self, prompt_of: Callable[[Sent], Transcript]) -> Tokens:
        engine = Tally(planner_for(as_retrieved(self._settings)))
        for each in self._requests:
            salt = each.caller if each.salted else None
            request = simulated(prompt_of(each), salt, _OPENING, self._fit).request
            engine.serve(request, range(len(request.keys)))
            self._advance(1)
        return Tokens(engine.computed.sum(), engine.prompt)

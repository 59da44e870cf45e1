"""Adds a request's figures to the current OpenTelemetry span."""

import sys
from functools import partial
from typing import Any

from weaver.core.caches.model import CacheModel
from weaver.planner.listener import Later, Listener
from weaver.planner.plan import Decision
from weaver.telemetry.baseline import followed
from weaver.telemetry.reports import SEEN

_API = "opentelemetry.trace"
"""A program that has not imported it has no span, so weaver never imports it."""


class Spans(Listener):
    def recorded(self, decision: Decision, cache: CacheModel) -> Later:
        if _API not in sys.modules or (span := _current()) is None:
            return None
        decision.memo["spans"] = span.get_span_context().trace_id
        return partial(
            span.set_attributes, {f"weaver.{k}": v for k, v in _figures(decision).items()}
        )

    def observed(self, decision: Decision, cache: CacheModel) -> Later:
        """A stream that was dropped is settled during the next request, in another trace."""
        if decision.reported is None or "spans" not in decision.memo or not (span := _current()):
            return None
        if span.get_span_context().trace_id != decision.memo["spans"]:
            return None
        return partial(span.set_attribute, "weaver.reported_cached_tokens", decision.reported)


def _figures(decision: Decision) -> dict[str, int | str]:
    """Return what a span says of a recorded request."""
    told: dict[str, int | str] = {
        "chunks": len(decision.retrieved.keys),
        "prompt_tokens": decision.request.prompt_tokens,
        "cached_tokens": decision.claimed,
    }
    if baseline := followed(decision):
        name = "saved_tokens" if SEEN in decision.memo else "predicted_saved_tokens"
        told[name] = baseline.predicted
    if decision.phase.aside:
        told["aside"] = decision.phase.aside
    return told


def _current() -> Any:
    span = sys.modules[_API].get_current_span()
    return span if span.is_recording() else None

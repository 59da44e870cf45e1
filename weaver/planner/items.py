"""The planner, for the caller's own items. A fault here never fails a request."""

import contextlib
import inspect
import math
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

from weaver.core.bridge import Candidate
from weaver.errors import LoggableError, check_count
from weaver.excerpts import render
from weaver.formats import read_usage, usage
from weaver.inputs.items import Frame, Reader, as_list
from weaver.planner.aside import Phase, Schedule
from weaver.planner.copies import Copying
from weaver.planner.excerpts import AS_SET, Trim
from weaver.planner.plan import Decision, Plan, decision_of
from weaver.planner.planner import Planner
from weaver.support.faults import Faults

T = TypeVar("T")
Allow = Callable[[Any], object] | bool | None
"""As the caller gives it."""
_NO_USAGE = "cached_tokens is not a number of 0 or more, or a reply with its usage"


@dataclass(frozen=True, slots=True)
class ItemPlanner:
    planner: Planner
    reader: Reader
    faults: Faults
    may_bridge: Callable[[], bool]
    """False while another worker's `forget` may not have arrived."""
    schedule: Schedule | None = None

    def plan(
        self,
        items: Iterable[T],
        frame: Frame,
        *,
        record: bool = False,
        allow: Allow = None,
        max_tokens: int | None = None,
        order: Sequence[int] | None = None,
        avoid: Sequence[str] = (),
        query: object = None,
        cut: Literal["texts", "copies"] | Sequence[str | None] = "texts",
        trim: Trim = AS_SET,
        phase: Phase | None = None,
    ) -> Plan[T]:
        """`cut` says what becomes of a cut item: its text is given, or a copy is made. Or it lists
        the part of each item that may be cut.
        """
        ranked = items.copy() if type(items) is list else as_list(items)
        window = math.inf if max_tokens is None else check_count("max_tokens", max_tokens)
        if query is not None and not isinstance(query, str):
            raise TypeError(f"query should be a str, not a {type(query).__name__}")
        try:
            if phase is None and self.schedule:
                phase = self.schedule.phase()
            if self.is_off(phase):
                order = range(self._wanted(ranked, trim))
                trim = trim._replace(given={})
                cut = "texts"
            request = self.reader.request(ranked, frame)
            request.items = ranked
            request.time = time.monotonic()
            request.query = query
            request.ties = trim.ties
            copying = None
            if self.planner.excerpts or trim.given:
                request.texts = request.given_texts() if isinstance(cut, str) else cut
                if cut == "copies" and query is not None:
                    copying = Copying(ranked, request.texts, self.reader, self.faults)
                    request.texts = copying.texts
                    trim = trim._replace(accept=copying.accept)
            permit = None if allow is None or allow is False else partial(self._permits, allow)
            aside = phase and phase.aside
            decision = self.planner.plan(
                request,
                record=record and not aside,
                order=order,
                avoid=avoid,
                permit=permit,
                window=window,
                trim=trim,
            )
            if phase:
                decision.phase = phase
            if not record:
                self._tell_planned()
            elif aside:  # now that the listeners can see why
                self.planner.record(decision)
            return self.as_plan(decision, ranked, copying.copies if copying else None)
        except Exception as error:
            self.see(ranked, frame.scope)
            return self.fall_back(ranked, error, trim)

    def is_off(self, phase: Phase | None) -> bool:
        """Tell whether a request goes as it came: its first `keep` items, in order and uncut."""
        return self.planner.state.settings.shadow or (phase is not None and bool(phase.aside))

    def as_plan(
        self,
        decision: Decision,
        ranked: Sequence[T],
        copies: Mapping[int, tuple[T, str]] | None = None,
    ) -> Plan[T]:
        name = self.planner.state.cluster.router.names[decision.replica]
        request = decision.request
        if not (decision.cuts or request.added):
            chunks = [ranked[rank] for rank in decision.order]
            ranks: list[int | None] = [*decision.order]
            return Plan(chunks, ranks, decision.claimed, replica=name, _decision=decision)
        places = decision.sent()
        chunks = [request.items[at] if rank is None else ranked[rank] for at, rank in places]
        ranks = [rank for _, rank in places]
        whole = decision.retrieved.given_texts()
        sent: list[tuple[T, str | None]] = []
        for item, (at, rank) in zip(chunks, places, strict=True):
            if at not in decision.cuts:
                sent.append((item, self._text(item) if rank is None else whole[rank]))
            elif copies and at in copies:
                sent.append(copies[at])
            else:
                sent.append((item, render(request.texts[at] or "", decision.cuts[at])))
        return Plan(chunks, ranks, decision.claimed, replica=name, _decision=decision, _sent=sent)

    def fall_back(self, ranked: list[T], error: Exception | str, trim: Trim = AS_SET) -> Plan[T]:
        self.faults.note("kept the retriever's order", error)
        chunks = ranked[: self._wanted(ranked, trim)]
        sent = [(item, self._text(item)) for item in chunks]
        replica = self.planner.any_replica()
        return Plan(chunks, list(range(len(chunks))), 0, replica=replica, _sent=sent)

    def _wanted(self, ranked: Sequence[object], trim: Trim) -> int:
        """Return how many of the items are not spares."""
        keep = self.planner.state.settings.keep
        return len(ranked) if keep is None else min(trim.rank(keep), len(ranked))

    def _text(self, item: object) -> str | None:
        try:
            return self.reader.parts(item)[0]
        except Exception:  # the request has been counted as a fault
            return None

    def see(self, items: Sequence[Any], scope: Hashable) -> None:
        """Show bridging a request that it does not plan, since an id may have a new text."""
        if not self.planner.state.cluster.spec.bridge:
            return
        for item in items:
            with contextlib.suppress(Exception):  # the request has been counted as a fault
                key, id_ = self.reader.identify(item)
                if key is not None:
                    self.planner.see(self.reader.keys.context(scope, None)[0], [key], [id_])

    def record(self, plan: Plan[Any]) -> None:
        self._settle(plan, self.planner.record)

    def observe(self, plan: Plan[Any], reply: Any, first_token: float | None = None) -> None:
        prompt = None
        cached = usage.count(reply)
        try:
            if cached is None and reply is not None:
                prompt, cached = read_usage(reply)
                if prompt is None and cached is None:
                    raise LoggableError(_NO_USAGE)
        except Exception as error:
            self.faults.note("counted a report as unknown", error)
        self.report(plan, cached, prompt, first_token)

    def report(
        self, plan: Plan[Any], cached: int | None, prompt: int | None, first_token: float | None
    ) -> None:
        self._settle(plan, self.planner.observe, cached, prompt, first_token)

    def cancel(self, plan: Plan[Any]) -> None:
        self._settle(plan, self.planner.cancel)

    def _settle(self, plan: Plan[Any], step: Callable[..., None], *arguments: Any) -> None:
        if (decision := decision_of(plan)) is not None:  # else it was counted as a fault
            try:
                step(decision, *arguments)
            except Exception as error:
                self.faults.note("started afresh", error)

    def _tell_planned(self) -> None:
        for listener in self.planner.state.listeners:
            try:
                listener.planned()
            except Exception as error:
                self.faults.note("went on after a listener failed", error)

    def _permits(self, allow: Allow, candidate: Candidate) -> bool:
        try:
            key, id_ = self.reader.identify(candidate.item)  # it may have been edited since
            unchanged = (id_ if key is None else key, id_) == (candidate.key, candidate.id)
            return unchanged and self.may_bridge() and _asks(allow, candidate.item)
        except Exception as error:
            self.faults.note("did not add a chunk", error)
            return False


def _asks(allow: Allow, item: object) -> bool:
    if allow is True:
        return True
    if not callable(allow):
        raise LoggableError("allow is neither a function nor True")
    try:
        answer = allow(item)
    except Exception as error:
        raise LoggableError(f"allow raised {type(error).__name__}") from error
    if inspect.iscoroutine(answer):
        answer.close()
    # A coroutine, a response or "no" would all count as true.
    if answer is not None and type(answer).__name__ not in ("bool", "bool_"):
        raise LoggableError(f"allow returned {type(answer).__name__}, not bool")
    return bool(answer)

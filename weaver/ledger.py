"""The life of a plan once it is made: recorded, and then observed or cancelled."""

import dataclasses
import secrets
import time
from collections.abc import Callable, Hashable, Sequence
from itertools import islice
from typing import Any

from weaver.core.changes import Cancelled, Recorded
from weaver.core.feedback import CLOSE, SILENT
from weaver.core.request import Request
from weaver.errors import LoggableError
from weaver.formats import usage
from weaver.hooks import Sent, Whole
from weaver.planner.plan import Plan, Ticket
from weaver.state import State
from weaver.support.faults import logger


class Ledger(State):
    def record(self, plan: Plan[Any]) -> None:
        """Note that the plan's prompt is being sent. A second call changes nothing."""
        self._settle(plan, self._record)

    def observe(self, plan: Plan[Any], cached_tokens: Any) -> None:
        """Correct the cache model from the cached tokens that the engine reported for a plan.

        Give their number, None for unknown, or the engine's reply, which is searched for it.
        """
        feedback = self._replicas.policies[plan._ticket.replica if plan._ticket else 0].feedback
        reported, silent = usage.count(cached_tokens), feedback.silent
        try:
            if reported is None and cached_tokens is not None:
                prompt, reported = usage.read(cached_tokens)
                if prompt is None and reported is None:
                    raise LoggableError(
                        "cached_tokens is not a number of 0 or more, or a reply with its usage"
                    )
        except Exception as error:
            self._faults.note("counted a report as unknown", error)
        self._settle(plan, lambda ticket: self._observe(ticket, reported))
        if feedback.silent and not silent:
            logger.warning(
                "weaver predicts no hits until the engine reports one: %d in a row were predicted"
                " and reported as 0. `weaver doctor` looks for the cause.",
                SILENT,
            )

    def cancel(self, plan: Plan[Any]) -> None:
        """Take back a recorded plan whose prompt never reached the engine."""
        self._settle(plan, self._cancel)

    def _settle(self, plan: Plan[Any], step: Callable[[Ticket], None]) -> None:
        ticket = plan._ticket
        if ticket is None:  # the request fell back, and was counted as an error
            return
        try:
            if self._store is not None:
                self._store.wake()
            with self._changing():
                before = ticket.sent
                step(ticket)
                sent = None if ticket.sent is before else ticket.sent
            if sent and ticket.whole and self._feed:
                self._feed.send(ticket.whole, sent)
        except Exception as error:
            self._faults.note("started afresh", error)
        self._append(ticket)

    def _describe(self, request: Request, scope: Hashable, prefix: Hashable) -> str | None:
        if self._recorder is None:
            return None
        try:
            return self._recorder.describe(request, scope, prefix)
        except Exception as error:
            self._faults.note("left a request out of the trace", error)
            return None

    def _append(self, ticket: Ticket) -> None:
        """Add a request to the trace, the first time that it is recorded."""
        if self._recorder is None or ticket.state == "planned":
            return
        entry, ticket.entry = ticket.entry, None
        try:
            if entry is not None:
                self._recorder.append(entry)
        except Exception as error:
            self._faults.note("left a request out of the trace", error)

    def _record(self, ticket: Ticket, cached: int | None = None) -> None:
        if ticket.state not in ("planned", "cancelled"):
            return
        policy = self._replicas.policies[ticket.replica]
        if cached is None:  # other requests may have come since the plan
            if policy.marks is not None:
                policy.marks.advance(time.monotonic())
            cached = policy.predict(ticket.request, ticket.order)
        ticket.state, ticket.predicted, ticket.receipt = "recorded", cached, None
        ticket.claimed = 0 if policy.feedback.silent else cached
        self._insert(ticket)
        self._tally(ticket, 1)

    def _insert(self, ticket: Ticket) -> None:
        kept: tuple[Request, Sequence[int]] | None = ticket.request, ticket.order
        if ticket.erasures != self._erased:
            kept = self._unforgotten(ticket)
        if kept is None:
            return
        request, order = kept
        ticket.receipt = self._replicas.record(ticket.replica, request, order)
        if self._store is not None:
            ticket.serial, name = secrets.randbits(48), self._replicas.shared_name(ticket.replica)
            self._store.publish(Recorded(ticket.serial, name, request, order))
        if ticket.whole is not None and self._settings.kv_events:
            path = [(node, node.reach) for node in self._policy.tree.path(request, order)]
            ticket.sent = Sent(request.head, ticket.receipt.end.born, path)

    def _take_back(self, ticket: Ticket) -> None:
        if ticket.receipt is not None:
            self._replicas.cancel(ticket.replica, ticket.receipt)
            if self._store is not None:
                self._store.publish(Cancelled(ticket.serial))
        self._tally(ticket, -1)

    def _amend(
        self,
        plan: Plan[Any],
        head: int,
        lead: Sequence[tuple[int, int]],
        lengths: Sequence[int],
        whole: Whole | None,
    ) -> None:
        """Put counted lengths in the place of a recorded plan's estimates."""

        def step(ticket: Ticket) -> None:
            if ticket.receipt is None or ticket.state == "cancelled":
                return
            self._take_back(ticket)
            request = dataclasses.replace(ticket.request, head=head, lead=lead, lengths=lengths)
            ticket.request, ticket.whole, ticket.receipt = request, whole, None
            self._insert(ticket)
            self._tally(ticket, 1)

        self._settle(plan, step)

    def _observe(self, ticket: Ticket, cached_tokens: int | None) -> None:
        if ticket.state == "observed":
            return
        self._record(ticket)  # a report shows that it was sent
        ticket.state = "observed"
        if cached_tokens is None:
            self._stats.unknown += 1
        else:
            stats, policy = self._stats, self._replicas.policies[ticket.replica]
            if ticket.receipt is not None:
                policy.feedback.followed = bool(ticket.sent and self._feed and self._feed.live)
                stats.missed += policy.observe(ticket.receipt, ticket.predicted, cached_tokens)
            stats.observed += 1
            stats.accurate += abs(cached_tokens - ticket.claimed) <= max(policy.tree.block, CLOSE)
            stats.reported_cached_tokens += cached_tokens
            stats.predicted_for_observed += ticket.claimed

    def _cancel(self, ticket: Ticket) -> None:
        if ticket.state != "recorded":
            return
        ticket.state = "cancelled"
        if ticket.sent is not None:
            ticket.sent.cancelled = True
        self._take_back(ticket)
        self._stats.cancelled += 1

    def _tally(self, ticket: Ticket, sign: int) -> None:
        stats, request = self._stats, ticket.request
        stats.requests += sign
        order = ticket.order
        if request.added:
            stats.bridged += sign
            stats.added_tokens += sign * sum(request.lengths[-request.added :])
            order = [rank for rank in order if rank < len(order) - request.added]
        if order != sorted(order):
            stats.reordered += sign
        stats.predicted_prompt_tokens += sign * request.prompt_tokens
        stats.predicted_cached_tokens += sign * ticket.claimed

    def _unforgotten(self, ticket: Ticket) -> tuple[Request, Sequence[int]] | None:
        """Cut a plan short before the first chunk that was forgotten since it was made."""
        since = self._erased - ticket.erasures
        if not 0 <= since <= len(self._erasures):
            return None
        return ticket.request.without(ticket.order, islice(self._erasures, since))

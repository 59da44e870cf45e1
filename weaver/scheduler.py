"""Plans requests: from the caller's items to a replica, an order and perhaps a bridge."""

import contextlib
import numbers
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar, cast

from weaver.core.bridge import Bridge, Bridging
from weaver.core.request import Request, Room
from weaver.errors import SettingsError
from weaver.inputs.items import as_list
from weaver.ledger import Ledger
from weaver.planner.permission import Allow, permitted
from weaver.planner.plan import Plan, Ticket

T = TypeVar("T")


class Scheduler(Ledger):
    def plan(
        self,
        items: Iterable[T],
        *,
        scope: Hashable = None,
        prefix: Hashable = None,
        head_tokens: int | None = None,
        tail_tokens: int | None = None,
        max_tokens: int | None = None,
        allow: Callable[[T], bool] | bool | None = None,
    ) -> Plan[T]:
        """Choose an order for `items`, given best first. Nothing is recorded.

        Prompts share tokens only within one `scope`, a trust boundary, and one `prefix`, which
        stands for all that precedes the chunks. With `bridge` set, weaver may add cached chunks
        for which `allow` returns True, while the whole prompt stays within `max_tokens`.
        `allow=True` says that all in the scope may read everything.
        """
        return self._plan(
            items, scope, prefix, head_tokens, tail_tokens, max_tokens, allow, record=False
        )

    def reorder(
        self,
        items: Iterable[T],
        *,
        scope: Hashable = None,
        prefix: Hashable = None,
        head_tokens: int | None = None,
        tail_tokens: int | None = None,
        max_tokens: int | None = None,
        allow: Callable[[T], bool] | bool | None = None,
    ) -> list[T]:
        """Plan and record in one atomic step, and return the items in prompt order."""
        return self._plan(
            items, scope, prefix, head_tokens, tail_tokens, max_tokens, allow, record=True
        ).chunks

    def _plan(
        self,
        items: Iterable[T],
        scope: Hashable,
        prefix: Hashable,
        head: int | None = None,
        tail: int | None = None,
        window: int | None = None,
        allow: Allow = None,
        *,
        record: bool,
        measure: Callable[[str], int] | None = None,
        lead: Sequence[tuple[int, int]] = (),
        room: Room | None = None,
        guesses: int = 0,
        fixed: Sequence[int] | None = None,
        avoid: Sequence[str] = (),
    ) -> Plan[T]:
        ranked = items if type(items) is list else as_list(items)
        head, tail = self._ends(head, tail)
        window = None if window is None else check_count("max_tokens", window)
        try:
            request = Request(
                self._reader.keys.context(scope, prefix),
                *self._reader.read(ranked, measure),
                head,
                tail,
                lead,
            )
            if room is not None:  # from the builder, which has counted the head too
                request.room, request.exact = room, self._exact and self._reader.guesses == guesses
            if self._feed is not None:
                self._feed.wake()
            if self._store is not None:
                self._store.wake()
            entry = self._describe(request, scope, prefix)
            index, bridge = 0, None
            if isinstance(self._replicas.policies[0], Bridging):
                request.items, request.time = list(ranked), time.monotonic()
                index, bridge = self._bridge(request, window, allow)
            with self._guard.lock:  # as `_changing`, which would add a twentieth to the time
                try:
                    replicas = self._replicas
                    if replicas.names and bridge is None:
                        index = replicas.pick(request, fixed, avoid)
                    if (policy := replicas.policies[index]).marks is not None:
                        policy.marks.advance(time.monotonic())
                    if bridge and isinstance(policy, Bridging) and policy.holds(bridge):
                        request, order = bridge.request, bridge.order
                    else:
                        order = policy.order(request) if fixed is None else list(fixed)
                    request = policy.marked(request, order)
                    cached = policy.predict(request, order)
                    ticket = Ticket(request, order, self._erased, entry, index)
                    if record:
                        self._record(ticket, cached)
                    if policy.feedback.silent:
                        cached = 0
                except BaseException:
                    self._start_afresh()
                    raise
            if entry:
                self._append(ticket)
            name = replicas.names[index] if replicas.names else None
            if request.added:
                ranks = [rank if rank < len(ranked) else None for rank in order]
                chunks = [request.items[rank] for rank in order]
            else:
                ranks, chunks = list(order), [ranked[rank] for rank in order]
            return Plan(chunks, ranks, cached, replica=name, _ticket=ticket)
        except Exception as error:
            self._see(ranked, scope)
            return self._fall_back(ranked, error)

    def _ends(self, head: int | None, tail: int | None) -> tuple[int, int]:
        return (
            self._settings.head_tokens if head is None else check_count("head_tokens", head),
            self._settings.tail_tokens if tail is None else check_count("tail_tokens", tail),
        )

    def _see(self, items: Sequence[Any], scope: Hashable) -> None:
        """Show bridging a request that it does not plan, since an id may have a new text."""
        for item in items if isinstance(self._policy, Bridging) else ():
            with contextlib.suppress(Exception):  # the request has been counted as a fault
                context = self._reader.keys.context(scope, None)
                key, id_ = self._reader.identify(item)
                with self._guard.lock:
                    if key is not None and isinstance(self._policy, Bridging):
                        self._policy.shelf.see(context[0], [key], [id_])

    def _bridge(
        self, request: Request, window: int | None, allow: Allow
    ) -> tuple[int, Bridge | None]:
        """Return the replica, which is chosen as for a mere order, and a bridge on it."""

        def search(refused: set[int]) -> Bridge | None:
            with self._guard.lock:
                return policy.bridge(request, window, refused)

        with self._guard.lock:
            index = self._replicas.pick(request) if self._replicas.names else 0
            policy = cast("Bridging", self._replicas.policies[index])
            policy.shelf.see(request.context[0], request.keys, request.ids)
        if allow is None or allow is False or (self._store and not self._store.current):
            return index, None
        return index, permitted(search, allow, self._reader, self._faults.note)

    def _fall_back(self, ranked: list[T], error: Exception) -> Plan[T]:
        self._faults.note("kept the retriever's order", error)
        return Plan(list(ranked), list(range(len(ranked))), 0, replica=self._any_replica())


def check_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 0:
        raise SettingsError(f"{name} should be a whole number of 0 or more, not {value!r}")
    return int(value)

"""Joins a planner to a store, in both directions."""

import secrets
import weakref
from collections.abc import Iterable

from weaver.core.caches.model import CacheModel
from weaver.core.changes import Cancelled, Recorded, Restarted
from weaver.core.request import Erasure
from weaver.planner.listener import Later, Listener
from weaver.planner.plan import Decision
from weaver.planner.state import State
from weaver.store.base import Store
from weaver.store.entries import CHECK, Entry, Note


class Sharing(Listener):
    def __init__(self, store: Store, state: State) -> None:
        self._store = store
        self._state = weakref.ref(state)  # the store's threads must not keep it alive
        store.start(self._receive)

    def wake(self) -> None:
        self._store.wake()

    def recorded(self, decision: Decision, cache: CacheModel) -> None:
        if (record := decision.record) is not None and (state := self._state()) is not None:
            serial = decision.memo["serial"] = secrets.randbits(48)
            name = state.cluster.shared_names[decision.replica]
            self._store.publish(Recorded(serial, name, record.request, record.order))

    def cancelled(self, decision: Decision) -> None:
        if decision.record is not None:
            self._store.publish(Cancelled(decision.memo["serial"]))

    def forgot(self, change: Erasure | Restarted) -> Later:
        self._store.publish(change)
        return self._store.flush if isinstance(change, Erasure) else None

    def close(self, wait: bool) -> None:
        self._store.close(wait)

    def _receive(self, entries: Iterable[Entry], gap: bool) -> None:
        if (state := self._state()) is None:
            return
        for entry in entries:
            if isinstance(entry, Note):
                is_check = entry.values[:1] == [CHECK]
                (self._store.checks if is_check else self._store.notes).append(entry.values)
            else:  # one at a time, so that no request waits for many
                state.change(state.apply, entry)
        if gap:
            with state.guard.lock:
                state.miss_forgets()

"""State that workers share, or that outlives one: opens its store, and joins a planner to that."""

import math
import secrets
import weakref
from collections.abc import Iterable

from weaver.core.caches.model import CacheModel
from weaver.core.changes import Cancelled, Recorded, Restarted
from weaver.core.request import Erasure
from weaver.planner.listener import Later, Listener
from weaver.planner.plan import Decision
from weaver.planner.state import State
from weaver.settings import STORE_SCHEMES, Settings
from weaver.store.base import Store
from weaver.store.entries import CHECK, Entry, Note
from weaver.store.file import FileStore
from weaver.store.valkey import ValkeyStore
from weaver.support.faults import Faults


def open_store(settings: Settings, faults: Faults) -> Store:
    """It keeps enough entries to fill the trees again, and the counts that `best` learns from."""
    if not settings.store:
        return Store()
    tokens = settings.cache_tokens * max(len(settings.replicas), 1)
    length = min(max(10_000, tokens // 200), 500_000)
    max_age = settings.rules.seconds if settings.rules else math.inf
    kind = ValkeyStore if settings.store.startswith(STORE_SCHEMES) else FileStore
    return kind(settings, length, max_age, faults)


class Sharing(Listener):
    """Publishes a planner's changes, and applies those of other workers."""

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

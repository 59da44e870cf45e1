"""What a Weaver knows, under one lock, and the changes that come with no request."""

import dataclasses
import secrets
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from weaver.core.bridge import Bridging
from weaver.core.changes import Change, Noted, Recorded, Restarted
from weaver.core.policies import Policy
from weaver.core.replicas import Replicas
from weaver.core.request import Erasure
from weaver.core.tree import Tree
from weaver.errors import SettingsError
from weaver.hooks import Feed, Recorder, Store
from weaver.inputs.items import Reader
from weaver.inputs.scopes import salt
from weaver.inputs.tokens import estimate
from weaver.planner.plan import Stats
from weaver.settings import Settings
from weaver.support.faults import Faults, logger
from weaver.support.locking import ForkSafe

_ERASURES = 1024
"""`forget` calls that are remembered, for the plans made before them and recorded after."""
_NOTES = 5000


class State:
    """The caller's functions never run while the lock is held."""

    def __init__(
        self, settings: Settings, reader: Reader, recorder: Recorder | None, faults: Faults
    ) -> None:
        self._settings = settings
        self._recorder = recorder
        self._feed: Feed | None = None
        # Of the engine, which decides the form of a built prompt.
        self._kind = "server" if settings.url else settings.engine or "vllm"
        self._salt_key = settings.key or secrets.token_bytes(32)
        self._lone_salt = bool(settings.store) and not settings.key  # until that has been logged
        self._exact = settings.tokenizer not in (None, estimate)  # whether lengths are counted
        self._replicas = Replicas(settings.new_policy, settings.replicas)
        self._store: Store | None = None
        self._notes: deque[list[Any]] = deque(maxlen=_NOTES)  # from other workers, for the proxy
        self._reader = reader
        self._guard = ForkSafe()
        self._faults = faults
        self._stats = Stats()
        self._erased = 0
        self._erasures: deque[Erasure] = deque(maxlen=_ERASURES)

    @property
    def _policy(self) -> Policy:
        """The first replica's."""
        return self._replicas.policies[0]

    def forget(self, item: Any = None, *, id: object = None, scope: Hashable = None) -> None:
        """Forget an edited or withdrawn item, and every text served under its id or under `id`.

        `scope` narrows that to one scope, and alone forgets all of that scope.
        """
        if item is None and id is None and scope is None:
            raise TypeError("forget needs an item, id= or scope=")
        key, label = (None, None) if item is None else self._reader.identify(item)
        erasure = Erasure(
            key,
            label if id is None else self._reader.keys.id(id),
            self._reader.keys.context(scope, None)[0],
        )
        self._announce(erasure)
        if self._store is not None:
            self._store.flush()

    def set_replica(self, name: str, *, up: bool = True, restarted: bool = False) -> None:
        """Say whether a replica takes requests, and whether it has lost its cache."""
        if name not in (names := self._replicas.names):
            raise SettingsError(f"{name!r} is not one of the replicas")
        with self._guard.lock:
            self._replicas.set_up(names.index(name), up)
        if restarted:
            self._announce(Restarted(self._replicas.shared_name(names.index(name))))

    def cache_salt(self, scope: Hashable) -> str | None:
        """Return the `cache_salt` to send with a scope's prompts, or None for no scope.

        Without it, the engine shares its cache between scopes, and one tenant can tell from
        response times what another has sent.
        """
        if scope is not None and self._lone_salt:
            self._lone_salt = False
            logger.warning(
                "weaver has a store but no salt_key, so the engine shares no scope's cache between"
                " workers or across a restart. Give them all one WEAVER_SALT_KEY."
            )
        return None if scope is None else salt(self._salt_key, scope)

    def stats(self) -> Stats:
        """Return the totals so far."""
        with self._guard.lock:
            used = sum(policy.tree.used for policy in self._replicas.policies)
            return dataclasses.replace(self._stats, errors=self._faults.total, resident_tokens=used)

    def _any_replica(self, avoid: Sequence[str] = ()) -> str | None:
        with self._guard.lock:
            names = self._replicas.names
            return names[self._replicas.rotate(avoid)] if names else None

    def _start_afresh(self) -> None:
        self._replicas = self._replicas.emptied(self._settings.new_policy)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Hold the lock. A fault may leave the trees half updated, so it empties them."""
        with self._guard.lock:
            try:
                yield
            except BaseException:
                self._start_afresh()
                raise

    def _announce(self, change: Change) -> None:
        """Make a change here, and in the other workers."""
        if self._store is not None:
            self._store.wake()
        with self._guard.lock:
            if not isinstance(change, Noted):
                self._apply(change)
            if self._store is not None:
                self._store.publish(change)

    def _merge(self, changes: Sequence[Change], doubt: bool) -> None:
        for change in changes:
            with self._changing():  # for one at a time, so that no request waits for many
                self._apply(change)
        with self._guard.lock:
            for policy in self._replicas.policies if doubt else ():
                if isinstance(policy, Bridging):
                    policy.shelf.release()

    def _apply(self, change: Change) -> None:
        if isinstance(change, Erasure):
            self._erasures.appendleft(change)
            self._erased += 1
        elif isinstance(change, Noted):
            self._notes.append(change.values)
        elif isinstance(change, Recorded):
            if (marks := self._policy.marks) is not None:
                marks.advance(time.monotonic())
            if isinstance(policy := self._policy, Bridging):
                policy.shelf.doubt(
                    change.request.context[0], change.request.keys, change.request.ids
                )
        self._replicas.apply(change)

    def _correct(self, change: Callable[[Tree], None], events: int, skipped: int) -> None:
        """Let an engine's feed change the tree."""
        with self._changing():
            self._stats.events += events
            self._stats.skipped_events += skipped
            change(self._policy.tree)

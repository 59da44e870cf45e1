"""All that the planner knows, under its one lock."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeVar

from weaver.core.changes import Change, Erasures
from weaver.core.cluster import Cluster
from weaver.core.policies import POLICIES
from weaver.core.request import Erasure
from weaver.core.spec import Spec
from weaver.planner.listener import Listener
from weaver.planner.stats import Stats
from weaver.settings import Settings
from weaver.support.faults import Faults
from weaver.support.threads import ForkSafeLock

T = TypeVar("T")
_FAILED = "went on after a listener failed"


class State:
    """The caller's functions never run while `guard.lock` is held."""

    def __init__(self, settings: Settings, faults: Faults) -> None:
        self.settings = settings
        self.cluster = _new_cluster(settings)
        self._faults = faults
        self.erasures = Erasures()
        self.listeners: list[Listener] = []
        self.later: list[Callable[[], object]] = []
        """Work for when the lock is released."""
        self.guard = ForkSafeLock()

    def change(self, step: Callable[..., T], *arguments: Any) -> T:
        """Wake the listeners, take a step under the lock, and then do what was left for `later`.

        This is no context manager, since Ctrl-C in one would leave the lock held.
        """
        for listener in self.listeners:
            listener.wake()
        with self.guard.lock:
            try:
                result = step(*arguments)
            except BaseException:  # the trees may be half updated
                self.start_afresh(self.settings)
                raise
            later = self.later
            if not later:
                return result
            self.later = []
        for job in later:
            try:
                job()
            except Exception as error:
                self._faults.note(_FAILED, error)
        return result

    def stats(self) -> Stats:
        with self.guard.lock:
            used = sum(replica.cache.tree.used for replica in self.cluster.replicas)
            stats = Stats(errors=self._faults.total, resident_tokens=used)
            for listener in self.listeners:
                listener.add_to(stats)
            return stats

    # The rest needs the lock to be held.

    def tell(self, event: Literal["recorded", "cancelled", "observed", "forgot"], *of: Any) -> None:
        for listener in self.listeners:
            try:
                if job := getattr(listener, event)(*of):
                    self.later.append(job)
            except Exception as error:
                self.later.append(partial(self._faults.note, _FAILED, error))

    def apply(self, change: Change) -> None:
        if isinstance(change, Erasure):
            self.erasures.add(change)
        self.cluster.apply(change, time.monotonic())

    def miss_forgets(self) -> None:
        """A `forget` may have been lost, so bridge by nothing that was retrieved until now."""
        self.erasures.miss()
        for replica in self.cluster.replicas:
            replica.candidates.release()

    def start_afresh(self, settings: Settings) -> None:
        down = self.cluster.router.down
        self.settings, self.cluster = settings, _new_cluster(settings)
        self.cluster.router.down = down


def _new_cluster(settings: Settings) -> Cluster:
    spec = Spec(*(getattr(settings, name) for name in Spec._fields))
    spec = spec if settings.policy == "best" else spec._replace(bridge=0)  # only it can bridge
    return Cluster(spec, POLICIES[settings.policy]())

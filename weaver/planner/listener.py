"""The `Listener` seam: it is told of each record, report, cancel and forget."""

from collections.abc import Callable

from weaver.core.caches.model import CacheModel
from weaver.core.changes import Restarted
from weaver.core.request import Erasure
from weaver.planner.plan import Decision
from weaver.planner.stats import Stats

Later = Callable[[], object] | None
"""Work that is done once the lock is released, before the caller's call returns."""


class Listener:
    """A listener overrides what it needs. If it raises, that is logged and the request goes on.

    All but `wake`, `planned` and `close` run under the planner's lock, in the order in which things
    happen. So they must not wait, log or call the planner. They return such work, for later.
    """

    def wake(self) -> None:
        """Start any thread that is needed in this process, which may be a fork."""

    def planned(self) -> None:
        """A plan was made for the caller to record."""

    def recorded(self, decision: Decision, cache: CacheModel) -> Later:
        """The prompt is being sent to the replica that has that cache."""

    def cancelled(self, decision: Decision) -> Later:
        """Its record was taken back. Unless its state is "cancelled", a corrected one follows."""

    def observed(self, decision: Decision, cache: CacheModel) -> Later:
        """The engine replied, with `decision.reported` cached tokens."""

    def forgot(self, change: Erasure | Restarted) -> Later:
        """This worker was told to forget some chunks, or all that a replica held."""

    def add_to(self, stats: Stats) -> None:
        """Add this listener's figures to a snapshot."""

    def close(self, wait: bool) -> None:
        """End. Without `wait` a finalizer is calling, perhaps in one of the listener's threads."""

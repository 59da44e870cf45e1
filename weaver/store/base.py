"""The `Store` seam: it carries changes between workers, or to a later one."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from weaver.store.entries import Entry

Receiver = Callable[[Iterable[Entry], bool], None]
"""Takes other workers' entries, and whether some before them may have been missed."""


class Store:
    """As it stands, this is the store of a Weaver that has none."""

    def __init__(self) -> None:
        self.notes: deque[list[Any]] = deque(maxlen=5000)
        """Other workers' notes, which wait for the proxy to take them."""
        self.checks: deque[list[Any]] = deque(maxlen=20_000)
        """Those among them that tell the result of a check, and are named `CHECK`."""

    @property
    def current(self) -> bool:
        """Whether every change that others have published is likely to have come."""
        return True

    @property
    def has_sent_forgets(self) -> bool:
        """Whether none is still waiting for the store to take it."""
        return True

    def start(self, receive: Receiver) -> None:
        """Pass on what is stored, and from then on what others publish."""

    def wake(self) -> None:
        """Make sure that it runs in this process, which may be a fork."""

    def publish(self, entry: Entry) -> None:
        """This does not wait. Entries keep their order, but a forget may follow later records."""

    def flush(self) -> None:
        """Wait briefly until other workers can see every `forget`, in case the process ends now."""

    def rewind(self) -> None:
        """Pass everything on again, since the receiver has started afresh."""

    def close(self, wait: bool = True) -> None:
        """Store what is waiting, and end. Without `wait` a finalizer is calling: take no lock."""

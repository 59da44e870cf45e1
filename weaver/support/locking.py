"""A lock that survives a fork."""

import os
import threading
import weakref


class ForkSafe:
    """Holds `lock`. A fork waits for it, so the child gets whole state and a free lock."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        with _registry.lock:
            _registry.members.add(self)


class _Registry:
    """Fork handlers belong to the process and cannot be removed, so one set serves all locks."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.members: weakref.WeakSet[ForkSafe] = weakref.WeakSet()
        self._held: list[ForkSafe] = []

    def before(self) -> None:
        self.lock.acquire()
        for member in list(self.members):
            member.lock.acquire()
            self._held.append(member)

    def in_parent(self) -> None:
        while self._held:
            self._held.pop().lock.release()
        self.lock.release()

    def in_child(self) -> None:
        # New locks, since the old ones may have waiters that do not exist in this process.
        while self._held:
            self._held.pop().lock = threading.Lock()
        self.lock = threading.Lock()


_registry = _Registry()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_registry.before,
        after_in_parent=_registry.in_parent,
        after_in_child=_registry.in_child,
    )

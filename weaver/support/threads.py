"""A lock and a background thread that survive a fork, and work that is kept off an event loop."""

import asyncio
import contextlib
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

_GLANCE = 0.25

T = TypeVar("T")

LIGHT = 16 << 10
"""Bytes. Whatever a text of this size holds, the work on it takes milliseconds."""
_LARGE = 1 << 20
"""Larger texts have threads of their own, and few, since each takes much memory."""


def _nothing() -> None: ...


class ForkSafeLock:
    """Holds `lock`. A fork waits for it, so the child gets whole state and a free lock.

    `before_fork` runs once the fork has every such lock, so it takes none. Nor does a finalizer,
    since the garbage collector may call it in a thread that has one.
    """

    def __init__(self, before_fork: Callable[[], None] = _nothing) -> None:
        self.lock = threading.Lock()
        self.before_fork = before_fork
        with _registry.lock:
            _registry.members.add(self)


class Worker:
    """A daemon thread, which each process that calls `wake` starts for itself.

    `prepare` runs just before that, with a lock held. `run` returns once `rest` gives False.
    """

    def __init__(
        self,
        run: Callable[[], None],
        prepare: Callable[[], None] = _nothing,
        before_fork: Callable[[], None] = _nothing,
    ) -> None:
        self._run = run
        self._prepare = prepare
        self._guard = ForkSafeLock(before_fork)
        self._process: int | None = None
        self.stopped = False

    @property
    def started(self) -> bool:
        return self._process == os.getpid()

    def wake(self) -> bool:
        """Return whether this call started the thread."""
        if self.started or self.stopped:
            return False
        with self._guard.lock:
            if self.started:
                return False
            self._prepare()
            self._nudges = queue.SimpleQueue[None]()  # unlike an Event, safe in a finalizer
            self._thread = threading.Thread(target=self._run, name="weaver", daemon=True)
            self._thread.start()
            self._process = os.getpid()
            return True

    def rest(self, seconds: float | None) -> bool:
        """Wait that long, or for a nudge. Return whether to go on."""
        with contextlib.suppress(queue.Empty):
            self._nudges.get(not self.stopped, seconds)
        return not self.stopped

    def nudge(self) -> None:
        if self.started and self._nudges.empty():
            self._nudges.put(None)

    def stop(self, wait: float | None = 0) -> None:
        """Tell the thread to end, and wait so many seconds for it, or with None until it has.

        A limited wait gives way to a fork, which may be waiting for the caller while it holds
        up the thread.
        """
        self.stopped = True
        self.nudge()
        if not self.started or wait == 0 or threading.current_thread() is self._thread:
            return
        if wait is None:
            self._thread.join()
            return
        deadline = time.monotonic() + wait
        while self._thread.is_alive() and time.monotonic() < deadline:
            self._thread.join(_GLANCE)
            if _registry.forking:
                return


class _Registry:
    """Fork handlers belong to the process and cannot be removed, so one set serves all locks."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.members: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()
        self._held: list[ForkSafeLock] = []
        self.forking = False

    def before(self) -> None:
        self.lock.acquire()
        self.forking = True
        for member in list(self.members):
            member.lock.acquire()
            self._held.append(member)
        for member in self._held:
            member.before_fork()

    def in_parent(self) -> None:
        while self._held:
            self._held.pop().lock.release()
        self.forking = False
        self.lock.release()

    def in_child(self) -> None:
        # New locks, since the old ones may have waiters that do not exist in this process.
        while self._held:
            self._held.pop().lock = threading.Lock()
        self.lock = threading.Lock()
        self.forking = False


_registry = _Registry()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_registry.before,
        after_in_parent=_registry.in_parent,
        after_in_child=_registry.in_child,
    )


async def off_loop(size: int, function: Callable[..., T], *arguments: object) -> T:
    if size <= LIGHT:
        return function(*arguments)
    pool = _pool(os.getpid(), 4 if size > _LARGE else 8)
    return await asyncio.get_running_loop().run_in_executor(pool, function, *arguments)


@cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """A fork has none of its parent's threads. The loop's own pool is left for name lookups."""
    return ThreadPoolExecutor(threads, "weaver")

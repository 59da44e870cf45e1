"""The same entries in a file, for one worker that should start warm."""

import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

from weaver.core.changes import Change
from weaver.errors import LoggableError, SettingsError, WeaverError
from weaver.hooks import Member
from weaver.store import entries
from weaver.support.encoding import read_text
from weaver.support.faults import Faults
from weaver.support.locking import ForkSafe

if sys.platform != "win32":
    import fcntl

PERIOD = 30.0
"""Seconds between saves, while there is something new."""
MAX_FILE_BYTES = 1 << 30


class Snapshot:
    """The Weaver that holds the lock file beside it saves it. Any other only loads it."""

    def __init__(self, path: str, length: int, max_age: float, faults: Faults) -> None:
        self._path = Path(path).expanduser().absolute()
        self._max_age, self._faults = max_age, faults
        self._entries: deque[str] = deque(self._load(), maxlen=length)
        self._member: Callable[[], Member | None] = lambda: None
        self._guard = ForkSafe()
        self._process: int | None = None
        self._changed = self._closed = self.current = False
        self._lock: TextIO | None = None

    def join(self, member: Callable[[], Member | None]) -> None:
        self._member = member
        self.wake()
        self.rewind()

    def wake(self) -> None:
        if self._process != os.getpid():
            self._process, self._stop = os.getpid(), threading.Event()
            self.current = self._locked()  # with no other worker, no `forget` can be missed
            threading.Thread(
                target=self._run, args=[self._stop], name="weaver", daemon=True
            ).start()

    def publish(self, change: Change) -> None:
        if not self._closed and len(entry := entries.encode(change)) <= entries.MAX_ENTRY_BYTES:
            self._entries.append(entry)
            self._changed = True

    def flush(self) -> None:
        """No other worker waits for it, and the objects that a bridge adds are never saved."""

    def rewind(self) -> None:
        changes = (entries.decode(entry, self._max_age) for entry in self._entries.copy())
        if (member := self._member()) is not None:
            member._merge([change for change in changes if change], doubt=False)

    def close(self) -> None:
        self._closed = True
        if self._process == os.getpid():
            self._stop.set()
            self._save()
        if sys.platform != "win32" and self._lock is not None and not self._lock.closed:
            if self._process == os.getpid():  # else a forked child's copy would keep it locked
                fcntl.flock(self._lock, fcntl.LOCK_UN)
            self._lock.close()

    def _locked(self) -> bool:
        if sys.platform == "win32":
            return True
        try:
            self._lock = self._path.with_name(f"{self._path.name}.lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            cause = f"another Weaver has {self._path}; workers need a Valkey or Redis to share"
            self._faults.note("neither saves its state nor bridges", LoggableError(cause))
            return False
        return True

    def _load(self) -> list[str]:
        if not os.access(self._path.parent, os.W_OK) or not self._path.parent.is_dir():
            raise SettingsError(f"store: cannot write in {self._path.parent}")
        try:
            text = read_text(self._path, MAX_FILE_BYTES) if self._path.exists() else ""
        except WeaverError as error:
            raise SettingsError(f"store: {error}") from None
        lines = [(n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
        for number, line in lines:
            try:
                entries.decode(line, math.inf)
            except ValueError as error:  # it may be someone's other file, so it is not replaced
                raise SettingsError(f"store: {self._path}, line {number}: {error}") from None
        return [line for _, line in lines]

    def _run(self, stop: threading.Event) -> None:
        while not stop.wait(PERIOD):
            self._save()

    def _save(self) -> None:
        draft, failure = self._path.with_name(f"{self._path.name}.{os.getpid()}.tmp"), None
        with self._guard.lock:
            if not (self._changed and self.current):
                return
            self._changed = False
            try:
                draft.touch(0o600)
                with draft.open("w", encoding="utf-8") as file:
                    file.writelines(f"{entry}\n" for entry in self._entries.copy())
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(self._path)
            except OSError as error:
                self._changed, failure = True, f"cannot write {self._path}: {error.strerror}"
        if failure:
            self._faults.note("kept the state that was saved before", LoggableError(failure))

"""The same entries in a file, for one worker that should start warm."""

import math
import os
from collections import deque
from pathlib import Path
from typing import Any

from weaver.errors import SettingsError, WeaverError
from weaver.settings import Settings
from weaver.store import entries
from weaver.store.base import Receiver, Store
from weaver.support.encoding import read_text
from weaver.support.faults import Faults
from weaver.support.threads import ForkSafeLock, Worker

PERIOD = 30.0
"""Seconds between saves, while there is something new."""
MAX_FILE_BYTES = 1 << 30


class FileStore(Store):
    """The Weaver that holds the lock file beside it saves it. Any other only loads it."""

    def __init__(self, settings: Settings, length: int, max_age: float, faults: Faults) -> None:
        super().__init__()
        self._path = Path(settings.store).expanduser().absolute()
        self._max_age, self._faults = max_age, faults
        self._entries: deque[str] = deque(self._load(), maxlen=length)
        self._worker, self._saving = Worker(self._run), ForkSafeLock()
        self._lock: Any = None
        self._changed = False

    @property
    def current(self) -> bool:
        """With no other worker, no `forget` can be missed. A forked child inherits no lock."""
        return self._lock is not None and self._lock.is_locked

    def start(self, receive: Receiver) -> None:
        self._receive = receive
        self.wake()
        self.rewind()

    def wake(self) -> None:
        if self._worker.wake():
            from filelock import FileLock  # here, since it takes 40 ms to import

            self._lock = FileLock(f"{self._path}.lock", thread_local=False)
            try:
                self._lock.acquire(blocking=False)
            except OSError:
                cause = f"another Weaver has {self._path}; workers need a Valkey or Redis to share"
                self._faults.note("neither saves its state nor bridges", cause)

    def publish(self, entry: entries.Entry) -> None:
        if not self._worker.stopped and len(line := entries.encode(entry)) <= entries.MAX_BYTES:
            self._entries.append(line)
            self._changed = True

    def rewind(self) -> None:
        stored = (entries.decode(line, self._max_age) for line in self._entries.copy())
        self._receive([entry for entry in stored if entry], False)

    def close(self) -> None:
        self._worker.stop()
        if self.current:
            self._save()
            self._lock.release()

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

    def _run(self) -> None:
        while self._worker.rest(PERIOD):
            self._save()

    def _save(self) -> None:
        draft, failure = self._path.with_name(f"{self._path.name}.{os.getpid()}.tmp"), None
        with self._saving.lock:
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
            self._faults.note("kept the state that was saved before", failure)

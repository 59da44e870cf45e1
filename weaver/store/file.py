"""The same entries in a file, for one worker that should start warm.

Damage costs the entries that it touches, and another file is refused.
"""

import contextlib
import json
import math
import os
import re
import shutil
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from weaver.errors import SettingsError
from weaver.settings import Settings
from weaver.store import entries
from weaver.store.base import Receiver, Store
from weaver.support.encoding import declared_encoding
from weaver.support.faults import Faults
from weaver.support.threads import Worker

MAX_FILE_BYTES = 1 << 30
PATIENCE = 20_000
"""Lines with no sign of an entry, after which a file is refused without reading on."""

_START = re.compile(rf'\[1,\d+,"(?:{"|".join(entries.TYPES)})"')
_CUT_SHORT = re.compile(r'\[1,\d*(?:,(?:"[a-z]*)?)?|\[1?|')
_NOT_TEXT = re.compile("[\0-\x08\x0e-\x1f\ufffd]")
_first_value = json.JSONDecoder().raw_decode

PERIOD = 30.0
"""Seconds between saves, while there is something new."""
FORGETS = 100_000
"""So many are kept beyond the length, so that a long list does not push out every record."""
_LAST_SAVE = 30.0
"""Seconds for which a finalizer waits."""
_WAITS = "neither saves its state nor bridges for now"


class _Contents(NamedTuple):
    lines: list[str]  # each a whole entry
    damaged: int  # lines
    first: int  # the number of the first of those


def read(path: Path) -> _Contents:
    """Raise SettingsError for a file that must not be replaced."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise SettingsError(f"store: {path} is larger than {MAX_FILE_BYTES >> 20} MiB")
        with path.open("rb") as start:
            encoding = declared_encoding(start.read(4))
        try:
            return _sort(path, encoding)
        except SettingsError:
            if not encoding.startswith("utf-8"):  # damage can look like a byte order mark
                with contextlib.suppress(SettingsError):
                    return _sort(path, "utf-8")
            raise
    except FileNotFoundError:
        return _Contents([], 0, 0)
    except OSError as error:
        raise SettingsError(f"store: cannot read {path}: {error.strerror}") from None


def _sort(path: Path, encoding: str) -> _Contents:
    """A state file starts with an entry, or has as many entries as lines of other text.

    A later version is damage if only one line has it, the rest of that line is an entry of today's,
    and another entry is whole.
    """
    good: list[str] = []
    damaged = first = ours = foreign = text = 0
    opens_well = False
    later: dict[str, SettingsError] = {}  # by the version that a line claims
    for number, line in _lines(path, encoding):
        try:
            whole = _is_entry(line)
            good += [line] if whole else filter(_is_entry, _pieces(line))
        except entries.NewerFormatError as error:
            refusal = SettingsError(f"store: {path}, line {number}: {error}")
            if later.setdefault(str(error), refusal) is not refusal or not _ends_well(line):
                raise later[str(error)] from None
            whole = False
        if not whole:
            damaged += 1
            first = first or number
        if whole or _START.search(line) or _ends_well(line):
            opens_well |= not (ours or foreign)
            ours += 1
        # A first line that a crash cut short is not foreign.
        elif ours or foreign or not _CUT_SHORT.fullmatch(line.strip("\0")):
            foreign += 1
            text += not _NOT_TEXT.search(line)
            if foreign > PATIENCE and not ours:
                break
    if later and not good:
        raise next(iter(later.values()))
    if foreign and not (opens_well or ours >= max(text, 1)):
        raise SettingsError(f"store: {path}, line {first}: it is not an entry of weaver's")
    return _Contents(good, damaged, first)


def _lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Yield those that are not blank. One that is too long for an entry comes in parts."""
    with path.open(encoding=encoding, errors="replace") as file:
        number = 1
        for part in iter(partial(file.readline, 2 * entries.MAX_BYTES), ""):
            if line := part.strip():
                yield number, line
            number += part.endswith("\n")


def _pieces(line: str) -> Iterator[str]:
    """Damage that takes a line's end joins it to whole entries."""
    starts = (match.start() for match in _START.finditer(line))
    for start, end in pairwise([*starts, len(line)]):
        with contextlib.suppress(ValueError, RecursionError):
            yield line[start : start + _first_value(line[start:end])[1]]


def _ends_well(line: str) -> bool:
    """Tell whether it is an entry from its kind on, whatever became of its version and time."""
    return _is_entry('[1,0,"' + line.partition('"')[2])


def _is_entry(line: str) -> bool:
    try:
        entries.decode(line, math.inf)
    except entries.NewerFormatError:
        raise
    except ValueError:
        return False
    return "\ufffd" not in line  # which stands for bytes that were not text


class FileStore(Store):
    """The Weaver that holds the lock file beside it saves it. Any other waits for its turn.

    A parent that forks and is idle gives the lock up, for the first process that plans. Whoever
    takes the lock first reads what was saved meanwhile, so no save replaces another's entries.
    """

    def __init__(self, settings: Settings, length: int, max_age: float, faults: Faults) -> None:
        super().__init__()
        self._path = Path(settings.store).expanduser().absolute()
        self._length = length
        self._max_age = max_age
        self._faults = faults
        if not os.access(self._path.parent, os.W_OK) or not self._path.parent.is_dir():
            raise SettingsError(f"store: cannot write in {self._path.parent}")
        self._load()
        self._unsaved: deque[str] = deque(maxlen=length + FORGETS)
        self._worker = Worker(self._run, self._prepare, self._before_fork)
        self._prepare()

    @property
    def current(self) -> bool:
        """With no other worker, no `forget` can be missed. A forked child inherits no lock."""
        return self._lock is not None and self._worker.started

    def start(self, receive: Receiver) -> None:
        self._receive = receive
        self.rewind()
        self.wake()

    def wake(self) -> None:
        self._worker.wake()
        if not (self._wanted or self._worker.stopped):
            self._claim()

    def publish(self, entry: entries.Entry) -> None:
        if not self._worker.stopped and len(line := entries.encode(entry)) <= entries.MAX_BYTES:
            self._unsaved.append(line)
            self._published = time.monotonic()

    def rewind(self) -> None:
        self._worker.wake()
        with self._turn:
            lines = [*self._entries, *self._unsaved.copy()]
        self._receive(self._decode(lines), False)

    def close(self, wait: bool = True) -> None:
        """The thread saves, since a finalizer may be called with any lock held."""
        self._worker.stop(None if wait else _LAST_SAVE)

    def _prepare(self) -> None:
        """Start a process's own part. What a parent has yet to save is the parent's to save."""
        self._turn = threading.RLock()  # for the file and its lock; a fork never waits for it
        self._lock: Any = None
        self._wanted = self._forked = self._changed = False
        self._published = -math.inf
        self._gather()

    def _run(self) -> None:
        going = True
        while going:
            going = self._worker.rest(PERIOD)
            if self._unsaved or (going and self._wanted):
                self._claim()
            with self._turn:
                if self._lock is not None:
                    self._save()
                    if not going or (self._forked and self._idle):
                        self._let_go()

    @property
    def _idle(self) -> bool:
        return not (self._unsaved or self._changed) and time.monotonic() > self._published + PERIOD

    def _before_fork(self) -> None:
        self._forked = True
        if self.current and self._turn.acquire(blocking=False):
            try:
                if self._lock is not None and self._idle:
                    self._let_go()
            finally:
                self._turn.release()

    def _claim(self) -> None:
        """Take the lock if it is free, and catch up with the file."""
        from filelock import FileLock  # here, since it takes 40 ms to import

        with self._turn:
            if self._lock is not None:
                return
            told = self._wanted
            self._wanted = True
            lock = FileLock(f"{self._path}.lock", thread_local=False)
            try:
                lock.acquire(blocking=False)
                self._catch_up()
                self._lock = lock
            except OSError:
                cause = f"another Weaver has {self._path}; workers need a Valkey or Redis to share"
                if not told:
                    self._faults.note(_WAITS, cause)
            except SettingsError as error:
                lock.release()
                self._faults.note(_WAITS, str(error))

    def _catch_up(self) -> None:
        """Whoever had the lock meanwhile may have ended without saving a `forget`."""
        news = []
        if self._version() != self._known:
            had = set(self._entries)
            self._load()
            news = [line for line in self._entries if line not in had]
        if not self._worker.stopped:
            self._receive(self._decode(news), True)

    def _let_go(self) -> None:
        lock = self._lock
        self._lock = None
        self._wanted = self._forked = False
        with contextlib.suppress(OSError):
            lock.release()

    def _version(self) -> tuple[int, ...] | None:
        try:
            found = self._path.stat()
        except OSError:
            return None
        return found.st_ino, found.st_mtime_ns, found.st_size

    def _load(self) -> None:
        version = self._version()
        lines, self._damaged, first = read(self._path)
        self._entries = self._latest(lines)
        self._known = version
        if self._damaged:
            self._faults.note(
                f"loaded {len(lines):,} entries of its state",
                f"{self._path} has damaged lines: {self._damaged:,}, from line {first:,} on."
                f" The next save leaves them out, and keeps this file as {self._path.name}.damaged",
            )

    def _decode(self, lines: Iterable[str]) -> Iterator[entries.Entry]:
        return filter(None, (entries.decode(line, self._max_age) for line in lines))

    def _gather(self) -> bool:
        """Move the unsaved entries to the others. Return whether there were any."""
        if fresh := [self._unsaved.popleft() for _ in range(len(self._unsaved))]:
            self._entries = self._latest(self._entries + fresh)
        return bool(fresh)

    def _latest(self, lines: list[str]) -> list[str]:
        room = self._length
        forgets = FORGETS
        start = len(lines)
        while start and room:
            start -= 1
            if forgets and entries.is_forget(lines[start]):
                forgets -= 1
            else:
                room -= 1
        return lines[start:]

    def _save(self) -> None:
        self._changed |= self._gather()
        if not self._changed:
            return
        draft = self._path.with_name(f"{self._path.name}.{os.getpid()}.tmp")
        try:
            if self._damaged and self._path.exists():
                shutil.copy(self._path, f"{self._path}.damaged")
            draft.touch(0o600)
            with draft.open("w", encoding="utf-8") as file:
                file.writelines(f"{entry}\n" for entry in self._entries)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
            self._known = self._version()
            self._changed = False
            self._damaged = 0
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            cause = f"cannot write {self._path}: {error.strerror}"
            self._faults.note("kept the state that was saved before", cause)

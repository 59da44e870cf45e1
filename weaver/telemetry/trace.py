"""Appends each request to a trace file, which `weaver replay` reads."""

import contextlib
import hashlib
import json
import os
import time
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from weaver.core.caches.model import CacheModel
from weaver.core.request import Request
from weaver.errors import LoggableError, SettingsError
from weaver.inputs.items import ASSUMED_TOKENS
from weaver.inputs.keys import spell
from weaver.planner.listener import Later, Listener
from weaver.planner.plan import Decision
from weaver.settings import Settings
from weaver.support.faults import Faults

FORMAT_VERSION = 1
MAX_CHUNKS = 10_000
"""In one request of a trace."""
LINE_START, LINE_END = f'{{"weaver_format":{FORMAT_VERSION},"time":', "]}"
"""By these a reader tells a line that a crash cut short from one that is wrong."""
WRITTEN = "trace"
"""In a decision's `memo` once it needs no line: the id of that line, if it has one."""

_REPORTS = 64
"""The engine's counts of earlier prompts that wait for the next line."""
_FLAGS = os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
_encode = json.JSONEncoder(separators=(",", ":")).encode


class TraceFile(Listener):
    """One write a request, with no buffer and no lock: the system keeps appends whole.

    The file is opened for each write, so it can be rotated, and a fork shares nothing.
    """

    def __init__(self, settings: Settings, faults: Faults) -> None:
        path = settings.trace
        counted = settings.tokenizer is not None or settings.url
        assert path is not None
        self._remarks = {} if counted else {"tokenizer": False}
        self._with_text = settings.trace_text
        self._shadow = settings.shadow
        self._faults = faults
        self._reported = deque[tuple[str, int]](maxlen=_REPORTS)
        self._hasher = hashlib.blake2b(digest_size=8, key=hashlib.blake2b(settings.key).digest())
        try:
            self._path = path.expanduser().absolute()
            os.close(self._open())
        except (OSError, ValueError, RuntimeError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise SettingsError(f"trace: cannot write to {path}: {cause}") from None

    def recorded(self, decision: Decision, cache: CacheModel) -> Later:
        if WRITTEN in decision.memo:  # a retry is the same request
            return None
        decision.memo[WRITTEN] = None
        return partial(self.write, decision.retrieved, {})

    def observed(self, decision: Decision, cache: CacheModel) -> Later:
        """Only in shadow mode has the engine counted the prompt that the line describes."""
        if self._shadow and (id_ := decision.memo.get(WRITTEN)) and decision.reported_prompt:
            self._reported.append((id_, decision.reported_prompt))
        return None

    def write(self, request: Request | None, outline: Mapping[str, Any]) -> None:
        """A request that was not planned has only its outline."""
        try:
            row = {"planned": False, "chunks": []} if request is None else self._describe(request)
            reported = {"reported": dict(self._reports())} if self._reported else {}
            self._append(_encode({**outline, **reported, **row})[1:])
        except Exception as error:
            self._faults.note("left a request out of the trace", error)

    def _reports(self) -> Iterator[tuple[str, int]]:
        with contextlib.suppress(IndexError):  # other threads take them too
            while True:
                yield self._reported.popleft()

    def _describe(self, request: Request) -> dict[str, Any]:
        if len(request.keys) > MAX_CHUNKS:
            raise LoggableError(f"it has more than {MAX_CHUNKS:,} chunks")
        row: dict[str, Any] = {"head_tokens": request.head, "tail_tokens": request.tail}
        row |= self._remarks
        for field, value in zip(("scope", "prefix"), request.given, strict=True):
            if value is not None:
                row[field] = self.digest(spell(value, strict=False))
        if request.history:
            row["lead"] = [{"id": self.digest(str(k)), "tokens": n} for k, n in request.history]
        if self._with_text and request.query is not None:
            row["query"] = request.query
        row["chunks"] = chunks = []
        for rank, (name, tokens) in enumerate(zip(request.names, request.lengths, strict=True)):
            has_text = request.keys[rank] != request.ids[rank]
            chunk = {"id": self.digest(name if has_text else f"\0{name}"), "tokens": tokens}
            if not has_text and tokens == ASSUMED_TOKENS:  # so that a replay says it is a guess
                del chunk["tokens"]
            chunks.append({**chunk, "text": name} if has_text and self._with_text else chunk)
        return row

    def _append(self, entry: str) -> None:
        line = f"{LINE_START}{time.time():.3f},{entry}\n".encode()
        try:
            file = self._open()
            try:
                if _is_torn(file):
                    line = b"\n" + line
                written = os.write(file, line)
            finally:
                os.close(file)
        except OSError as error:
            raise LoggableError(f"cannot write to {self._path}: {error.strerror}") from None
        if written < len(line):
            raise LoggableError(f"{self._path} took only part of a line; is the disk full?")

    def _open(self) -> int:
        return os.open(self._path, _FLAGS, 0o600)

    def digest(self, text: str) -> str:
        hasher = self._hasher.copy()
        hasher.update(text.encode("utf-8", "surrogatepass"))
        return hasher.hexdigest()


def _is_torn(file: int) -> bool:
    """Tell whether a crash left the last line open, which would spoil the next one too."""
    if not (size := os.fstat(file).st_size):
        return False
    os.lseek(file, size - 1, os.SEEK_SET)
    if os.read(file, 1) == b"\n":
        return False
    time.sleep(0.005)  # or another process is in the middle of its write
    return os.fstat(file).st_size == size

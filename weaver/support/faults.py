"""Counts and logs the faults that a request survives."""

import logging
import traceback
from pathlib import Path

from cachetools import LRUCache

from weaver.errors import LoggableError
from weaver.support.threads import ForkSafeLock

logger = logging.getLogger("weaver")


class Faults:
    """A cause is logged the 1st, 2nd, 4th, 8th... time, so a steady fault cannot flood a log."""

    def __init__(self) -> None:
        self.total = 0
        self._seen: LRUCache[str, int] = LRUCache(64)
        self._guard = ForkSafeLock()

    def note(self, outcome: str, error: Exception | str) -> None:
        """A cause that is given in words must hold no text of the user's."""
        message = f"{outcome}: {_cause(error)}"
        with self._guard.lock:
            self.total += 1
            times = self._seen[message] = self._seen.get(message, 0) + 1
        if times.bit_count() == 1:
            logger.warning("weaver %s%s", message, f" ({times} times)" if times > 1 else "")


def _cause(error: Exception | str) -> str:
    if isinstance(error, LoggableError | str):
        return str(error)
    # Anyone else's message may quote a prompt, so it is named by its type and place.
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{place}"

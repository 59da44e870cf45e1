"""Counts and logs the faults that a request survives."""

import logging
import traceback
from collections import Counter
from pathlib import Path

from weaver.errors import LoggableError
from weaver.support.locking import ForkSafe

logger = logging.getLogger("weaver")

_CAUSES = 64


class Faults:
    """A cause is logged the 1st, 2nd, 4th, 8th... time, so a steady fault cannot flood a log."""

    def __init__(self) -> None:
        self.total = 0
        self._seen: Counter[str] = Counter()
        self._guard = ForkSafe()

    def note(self, outcome: str, error: Exception) -> None:
        message = f"{outcome}: {_cause(error)}"
        with self._guard.lock:
            self.total += 1
            if len(self._seen) >= _CAUSES and message not in self._seen:
                self._seen.clear()
            self._seen[message] += 1
            times = self._seen[message]
        if times.bit_count() == 1:
            logger.warning("weaver %s%s", message, f" ({times} times)" if times > 1 else "")


def _cause(error: Exception) -> str:
    if isinstance(error, LoggableError):
        return str(error)
    # Anyone else's message may quote a prompt, so it is named by its type and place.
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{place}"

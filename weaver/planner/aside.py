"""When weaver stands aside: while `off_file` exists, and in the windows of a holdout."""

import os
import time
from pathlib import Path
from typing import Literal, NamedTuple

from weaver.errors import SettingsError
from weaver.settings import Settings
from weaver.support.faults import logger

GLANCE = 1.0
"""Seconds between looks at the file."""
WARM_UP = 0.5
"""The part of a window after a change in which the cache still holds the other arm's prompts."""
_GOLDEN = 0x9E3779B97F4A7C15
"""Its multiples spread evenly, yet keep step with no hour or day."""


class Phase(NamedTuple):
    aside: Literal["", "holdout", "off_file", "off", "paused"] = ""
    """Why the prompt goes as it came, if it does."""
    measured: bool = False
    """Whether the request counts for its arm of the experiment."""


WEAVING = Phase()


def is_held_out(window: int, share: float) -> bool:
    """It depends on the clock alone, so that workers agree without a word."""
    return window * _GOLDEN % 2**64 < share * 2**64


class Schedule:
    """Any thread may ask it. A race only makes it look at the file once more."""

    def __init__(self, settings: Settings) -> None:
        self._share, self._seconds = settings.holdout, settings.holdout_seconds
        self._path = settings.off_file.expanduser().absolute() if settings.off_file else None
        self._off, self._looked = False, 0.0
        self._since = time.time()  # of the start, or of the file's removal
        if self._path and not os.access(self._path.parent, os.X_OK):
            raise SettingsError(f"off_file: the folder {self._path.parent} is missing or closed")

    def phase(self) -> Phase:
        now = time.time()
        if self._path and self._is_off(self._path, now):
            return Phase("off_file")
        if not self._share:
            return WEAVING
        warming = now - WARM_UP * self._seconds
        held = is_held_out(int(now // self._seconds), self._share)
        was_held = is_held_out(int(warming // self._seconds), self._share)
        return Phase("holdout" if held else "", held == was_held and warming >= self._since)

    def _is_off(self, path: Path, now: float) -> bool:
        if abs(now - self._looked) >= GLANCE:
            self._looked = now
            off = os.access(path, os.F_OK)
            if off != self._off:
                self._off = off
                self._since = now
                said = "stands aside while %s exists" if off else "is at work again: %s is gone"
                logger.warning(f"weaver {said}.", path)
        return self._off

"""What weaver stops doing for a while, for one caller and model, after it has gone wrong."""

import time
from collections.abc import Hashable
from typing import Literal

from weaver.planner.listener import Listener
from weaver.planner.stats import Stats
from weaver.rewrite.memory import Recent, Tally
from weaver.support.faults import logger

Change = Literal["rewriting", "relabelling", "asking for usage"]

PAUSES: dict[Change, float] = {"rewriting": 600, "relabelling": 3600, "asking for usage": 3600}
"""Seconds."""
WINDOW = 50
TOO_MANY = 5
"""Relabelling stops once so many of the latest replies that cite have miscited."""


class Setbacks(Listener):
    """A `subject` stands for a caller and a model."""

    def __init__(self) -> None:
        self._until = Recent[float]()
        self._miscited = Recent[tuple[bool, ...]]()
        self.counts = Tally()

    def is_paused(self, change: Change, subject: Hashable) -> bool:
        return time.monotonic() < (self._until.get((change, subject)) or 0)

    def pause(self, change: Change, subject: Hashable, cause: str) -> None:
        if not self.is_paused(change, subject):
            told = "weaver stops %s for one caller and model, for %d minutes: %s."
            logger.warning(told, change, PAUSES[change] // 60, cause)
        self._until.put((change, subject), time.monotonic() + PAUSES[change])

    def cited(self, subject: Hashable, wrongly: bool) -> None:
        self.counts.add("miscited", wrongly)
        latest = (*(self._miscited.get(subject) or ()), wrongly)[-WINDOW:]
        if sum(latest) >= TOO_MANY:
            cause = f"{TOO_MANY} of its last {len(latest)} replies that cite had a wrong label"
            self.pause("relabelling", subject, cause)
            latest = ()
        self._miscited.put(subject, latest)

    def add_to(self, stats: Stats) -> None:
        stats.fallbacks += self.counts["fallbacks"]
        stats.miscited += self.counts["miscited"]

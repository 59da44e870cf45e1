"""What one worker tells the others. An `Erasure` is such a change too."""

from collections.abc import Sequence
from typing import NamedTuple

from weaver.core.request import Erasure, Request


class Recorded(NamedTuple):
    serial: int
    replica: str | None  # None where there is only one
    request: Request
    order: Sequence[int]


class Cancelled(NamedTuple):
    serial: int


class Restarted(NamedTuple):
    replica: str | None


Change = Recorded | Cancelled | Restarted | Erasure

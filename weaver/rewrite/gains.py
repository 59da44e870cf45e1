"""Predicts what documents would hit if they always stood first."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from weaver.inputs.items import Chunk, Frame
from weaver.planner.decision import Decision
from weaver.planner.items import ItemPlanner
from weaver.planner.planner import Planner
from weaver.rewrite.memory import Recent

_WINDOW = 128
"""Requests that the mean covers, roughly."""


class Gain(NamedTuple):
    tokens: float
    """What these documents hit, or the usual share of them if that is more: documents that miss
    now are the prefix of later requests."""
    least: float
    """The smaller of those two, as a share of the documents; or 0, until the mean is known."""
    context: bytes
    mean: tuple[float, int]  # the usual share, and the requests that it covers, with this one
    planner: Planner
    decision: Decision


class Gains:
    """It has a cache model of its own, since the real one knows nothing of a layout that is not
    in use. That one records every request's first documents, whether or not they move.
    """

    def __init__(self, items: ItemPlanner) -> None:
        self._items = items
        self._settings = items.planner.state.settings
        self._planner = self._new_planner()
        self._means = Recent[tuple[float, int]]()

    def predict(self, context: bytes, prefix: bytes, chunks: Sequence[Chunk]) -> Gain:
        planner = self._current_planner()
        rules = self._settings.rules
        head = rules.minimum if rules else 0  # as if the tools and instructions were that long
        request = self._items.reader.request(chunks, Frame(context, prefix, head, 0))
        request.time = time.monotonic()
        decision = planner.plan(request, record=False)
        hit = max(decision.predicted - head, 0)
        mean, count = self._means.get(context) or (1.0, 1)  # with no evidence, it is worth a try
        count = min(count + 1, _WINDOW)
        updated = mean + (hit / max(request.tokens, 1) - mean) / count
        least, most = sorted((hit, mean * request.tokens))
        share = least / max(request.tokens, 1) if count > _WINDOW / 4 else 0
        return Gain(most, share, context, (updated, count), planner, decision)

    def record(self, gain: Gain) -> None:
        gain.planner.record(gain.decision)
        self._means.put(gain.context, gain.mean)

    def _current_planner(self) -> Planner:
        """The settings are replaced when more is known of the engine."""
        if self._settings is not self._items.planner.state.settings:
            self._settings = self._items.planner.state.settings
            self._planner = self._new_planner()
        return self._planner

    def _new_planner(self) -> Planner:
        settings = self._settings.but(replicas=(), bridge=0, excerpt=1, keep=None)
        return Planner(settings, self._items.faults)

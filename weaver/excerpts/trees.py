"""Boosted trees, stored as plain numbers. `python -m eval.train` makes them."""

import json
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from weaver.excerpts.features import Array

_ROWS = 512
"""Sentences that go down the trees together, which bounds the memory."""


class Trees:
    """Each tree is complete, and stored level by level. A value over a threshold goes right."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self._names: list[str] = stored["names"]
        self._depth: int = stored["depth"]
        unused = np.zeros((len(stored["leaves"]), 1), np.intp)
        # With its root at 1, node n has the children 2n and 2n + 1.
        self._features = np.hstack([unused, stored["features"]]).ravel()
        self._thresholds = np.hstack([unused, stored["thresholds"]]).ravel()
        self._leaves = np.array(stored["leaves"]).ravel()
        self._starts = np.arange(len(unused)) << self._depth

    def chances(self, columns: Mapping[str, Array]) -> Array:
        rows = np.array([columns[name] for name in self._names]).T
        odds = [self._log_odds(rows[at : at + _ROWS]) for at in range(0, len(rows), _ROWS)]
        chances: Array = 1 / (1 + np.exp(-np.concatenate(odds)))
        return chances

    def _log_odds(self, rows: Array) -> Array:
        values = rows.ravel()
        row_starts = np.arange(0, rows.size, rows.shape[1])[:, None]
        nodes: Array = np.ones(1, np.intp)
        for _ in range(self._depth):
            places = self._starts + nodes
            value = values.take(row_starts + self._features.take(places))
            nodes = 2 * nodes + (value > self._thresholds.take(places))
        total: Array = self._leaves.take(nodes + (self._starts - (1 << self._depth))).sum(axis=1)
        return total


@cache
def shipped() -> Trees:
    return Trees(json.loads(files("weaver.excerpts").joinpath("trees.json").read_bytes()))

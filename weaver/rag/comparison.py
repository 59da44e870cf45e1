"""The same requests in retrieval order and in weaver's, on one engine."""

import math
import os
import secrets
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from weaver.engines.protocol import Engine
from weaver.rag.answer import Answer, Answerer

UNAFFECTED: dict[str, Any] = {
    "pin": 0,
    "bridge": 0,
    "keep": 10**15,  # more than any request has; None would let the variable through
    "excerpt": 1,
    "scorer": "",
    "shadow": False,
    "holdout": 0,
    "off_file": "",
    "trace": os.devnull,
    "engine": "",
    "kv_events": "",
    "store": "",
    "replicas": (),
}
"""A service's WEAVER_* variables must not change an experiment, nor that add to its trace."""

FEWEST = 8
"""Pairs. First-token times are skewed, so an interval from fewer cannot be trusted."""


class Change(NamedTuple):
    """A change in a mean, as a share of it, and half the width of its 95% interval."""

    share: float
    margin: float

    def __str__(self) -> str:
        return f"{self.share:+.0%} ± {self.margin:.0%}"


def paired_change(new: Sequence[float], old: Sequence[float]) -> Change | None:
    """Compare the times of the same requests. None means that they are too few."""
    if (pairs := len(old)) < FEWEST:
        return None
    ratio = sum(new) / sum(old)
    spread = statistics.stdev(a - ratio * b for a, b in zip(new, old, strict=True))
    student = 1.96 + 2.4 / (pairs - 1) + 3 / (pairs - 1) ** 2  # within 0.01 of Student's t
    return Change(ratio - 1, student * spread / math.sqrt(pairs) / statistics.fmean(old))


class Comparison:
    """The arms take turns, so both meet the same load. A salt each keeps their caches apart."""

    def __init__(
        self, engine: Engine, max_tokens: int = 1, more: Mapping[str, dict[str, Any]] | None = None
    ) -> None:
        """`more` gives the settings of further arms."""
        self._engine = engine
        self._run = secrets.token_hex(8)
        arms = {"retrieval": {"policy": "retrieval"}, "best": {"policy": "best"}, **(more or {})}
        share = {"cache_tokens": engine.cache_tokens and engine.cache_tokens // len(arms)}
        self._arms = {
            arm: Answerer(engine, max_tokens, **UNAFFECTED | share | own)
            for arm, own in arms.items()
        }
        self.results: dict[str, list[Answer]] = {arm: [] for arm in arms}
        self.seconds: dict[str, list[float]] = {arm: [] for arm in arms}
        """To each first token, with the time that planning took."""
        # A first call is slow.
        Answerer(engine, 1, **UNAFFECTED).answer([], "Ready?", scope=self._run)

    def serve(self, question: str, items: Sequence[Any]) -> None:
        """Time one request's first token in each arm."""
        arms = list(self._arms)
        turn = len(self.results["best"]) % len(arms)
        for arm in arms[turn:] + arms[:turn]:
            start = time.perf_counter()
            answer = self._arms[arm].answer(items, question, scope=self._run + arm)
            planning = time.perf_counter() - start - answer.seconds
            self.results[arm].append(answer)
            self.seconds[arm].append(planning + answer.usage.first_token_seconds)

    def finish(self, arm: str, number: int, max_tokens: int) -> str:
        """Send a request's prompt again, and return the whole answer."""
        prompt = self.results[arm][number].prompt
        salt = self._arms[arm].weaver.cache_salt(self._run + arm)
        events = self._engine.stream(prompt.messages, max_tokens=max_tokens, cache_salt=salt)
        return prompt.renumber("".join(event for event in events if isinstance(event, str)))

    def figures(self, arm: str) -> dict[str, float | None]:
        """Return what was measured. None is a figure that the engine did not report."""
        usages = [answer.usage for answer in self.results[arm]]
        times = [1000 * seconds for seconds in self.seconds[arm]]
        prompt = _total([usage.prompt_tokens for usage in usages])
        cached = _total([usage.cached_tokens for usage in usages])
        return {
            "first token, mean (ms)": statistics.mean(times),
            "first token, median (ms)": statistics.median(times),
            "prompt tokens": prompt,
            "cached tokens": cached,
            "computed tokens": None if prompt is None or cached is None else prompt - cached,
        }


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))

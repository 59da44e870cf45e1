"""The cost model's prices, from a few timed requests to an engine."""

import random
import secrets
import time
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

from weaver.engines.protocol import Engine, EngineError, Usage

REPEATS, ANSWER_TOKENS = 3, 12
LONG, LONGEST = 1536, 8192
"""Tokens in the long prompt; the second where the first is computed too quickly to time."""

PRICES = "attention_tokens", "cached_price", "decode_price"
"""The settings that it finds."""

WORDS = ("time", "year", "people", "way", "day", "man", "thing", "world", "life", "hand", "part")


@dataclass(frozen=True, slots=True)
class Prices:
    attention_tokens: int | None
    cached_price: float
    decode_price: float
    token_seconds: float  # one computed token with nothing before it: the unit of the prices
    step_seconds: float  # one token of an answer, after no prompt

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in PRICES}


class _Timing(NamedTuple):
    cached: float  # tokens
    computed: float
    first: float  # seconds to the answer's first token
    step: float  # and to each other one


def probe(engine: Engine) -> Prices:
    """Time a few new tokens and many, each after a short cached prefix and after a long one."""
    salt = secrets.token_hex(16)
    rng = random.Random()

    def words(count: int) -> str:
        return " ".join(rng.choices(WORDS, k=count)) + "\n"

    def send(prefix: str, new: int, answer: int = 1) -> _Timing:
        messages = [{"role": "user", "content": f"{prefix}{words(new)}Count from one to fifty."}]
        stamps = []
        for event in engine.stream(messages, max_tokens=answer, cache_salt=salt):
            if isinstance(event, Usage):
                usage = event
            else:
                stamps.append(time.perf_counter())
        if usage.cached_tokens is None or usage.prompt_tokens is None:
            raise EngineError("cached tokens are unknown; `weaver doctor` names the flag")
        step = (stamps[-1] - stamps[0]) / (len(stamps) - 1) if len(stamps) > 1 else 0
        cached = usage.cached_tokens
        return _Timing(cached, usage.prompt_tokens - cached, usage.first_token_seconds, step)

    most = int(0.6 * min(engine.window or LONGEST, engine.cache_tokens or LONGEST))
    length = min(LONG, most)
    short = words(32)
    long = words(length)
    send(short, 0)
    if send(long, 0).first < 0.25 and most > length:
        length = min(LONGEST, most)
        long = words(length)
        send(long, 0)
    sizes = (8, ANSWER_TOKENS), (length // 6, 1)
    rounds = [
        [send(start, *size) for start in (short, long) for size in sizes] for _ in range(REPEATS)
    ]
    few, many, few_late, many_late = (
        _Timing(*map(median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)
    )
    distance = few_late.cached - few.cached
    if distance < length / 2:
        raise EngineError("the engine did not reuse a prefix; turn its prefix caching on")

    # The time of one more token grows in a line with its place in the prompt.
    early, early_place = _one_more_token(few, many)
    late, late_place = _one_more_token(few_late, many_late)
    slope = max(late - early, 0) / (late_place - early_place)
    unit = early - slope * early_place
    if unit <= 0:
        raise EngineError("the timings are too noisy to use; try again when the engine is idle")

    def loading(run: _Timing) -> float:
        return run.first - run.computed * (unit + slope * run.cached)

    cached = max(loading(few_late) - loading(few), 0) / distance
    reading = max(few_late.step - few.step, 0) / distance if few.step else 0
    return Prices(
        round(unit / slope) if slope else None,
        round(min(cached / unit, 1), 4),
        round(reading / unit, 6),
        unit,
        max(few.step - reading * few.cached, 0),
    )


def _one_more_token(few: _Timing, many: _Timing) -> tuple[float, float]:
    """Return its seconds, and the place in the prompt for which those hold."""
    seconds = (many.first - few.first) / (many.computed - few.computed)
    return seconds, (few.cached + few.computed + many.cached + many.computed) / 2

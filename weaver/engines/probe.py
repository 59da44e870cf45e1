"""The cost model's prices, from a few timed requests to an engine."""

import random
import secrets
import time
from dataclasses import dataclass
from statistics import median
from typing import Any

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


def probe(engine: Engine) -> Prices:
    """Time a few new tokens and many, each after a short cached prefix and after a long one."""
    salt = secrets.token_hex(16)
    rng = random.Random()

    def words(count: int) -> str:
        return " ".join(rng.choices(WORDS, k=count)) + "\n"

    def send(prefix: str, new: int, answer: int = 1) -> tuple[int, int, float, float]:
        """Return the tokens cached and computed, and the seconds to the first and to each other."""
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
        return cached, usage.prompt_tokens - cached, usage.first_token_seconds, step

    most = int(0.6 * min(engine.window or LONGEST, engine.cache_tokens or LONGEST))
    short, long = words(32), words(length := min(LONG, most))
    send(short, 0)
    if send(long, 0)[2] < 0.25 and most > length:
        send(long := words(length := min(LONGEST, most)), 0)
    sizes = (8, ANSWER_TOKENS), (length // 6, 1)
    rounds = [
        [send(start, *size) for start in (short, long) for size in sizes] for _ in range(REPEATS)
    ]
    few, many, few_late, many_late = (
        [median(column) for column in zip(*runs, strict=True)] for runs in zip(*rounds, strict=True)
    )
    if (distance := few_late[0] - few[0]) < length / 2:
        raise EngineError("the engine did not reuse a prefix; turn its prefix caching on")

    # The time of one more token grows in a line with its place in the prompt.
    (early, at), (late, later) = (
        ((b[2] - a[2]) / (b[1] - a[1]), (a[0] + a[1] + b[0] + b[1]) / 2)
        for a, b in ((few, many), (few_late, many_late))
    )
    slope = max(late - early, 0) / (later - at)
    if (unit := early - slope * at) <= 0:
        raise EngineError("the timings are too noisy to use; try again when the engine is idle")
    attending = few_late[1] * (unit + slope * few_late[0]) - few[1] * (unit + slope * few[0])
    reading = max(few_late[3] - few[3], 0) / distance if few[3] else 0
    return Prices(
        round(unit / slope) if slope else None,
        round(min(max(few_late[2] - few[2] - attending, 0) / distance / unit, 1), 4),
        round(reading / unit, 6),
        unit,
        max(few[3] - reading * few[0], 0),
    )

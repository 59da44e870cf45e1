"""What the settings say of the engine, of what a prompt costs there, and of how to plan for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Cost:
    attention: float = 0.0
    """What a computed token pays for each token before it."""
    cached: float = 0.1
    """The price of a token that comes from the cache."""
    answer: float = 0.0
    """What the whole answer pays for each token of the prompt."""

    def __call__(self, total: float, cached: float) -> float:
        computed = total - cached
        attending = self.attention * computed * (cached + computed / 2)
        return computed + attending + self.cached * cached + self.answer * total

    def expected(self, total: float, cached: float, trust: float) -> float:
        """The cost if the engine holds what is predicted with probability `trust`, else nothing."""
        warm = self(total, cached)
        return warm if trust == 1 else trust * warm + (1 - trust) * self(total, 0)


@dataclass(frozen=True, slots=True)
class Rules:
    """How a hosted API caches, and what it charges for that."""

    minimum: int  # tokens in the shortest prefix that is cached
    seconds: float  # for which it is held after its last use
    read: float  # the price of a cached token, where a plain one costs 1
    write: float = 1.0
    markers: int = 0  # that a request may have; 0 if the provider caches by itself
    lookback: int = 0  # places before a marker at which an earlier write is still found
    delay: float = 0.0  # seconds from a request to the start of its reply, if a write waits for it
    whole_units: bool = False  # it stores only what two requests share, and no part of that hits
    step: int = 1  # hits come in multiples of it


class Spec(NamedTuple):
    """The fields are named as the settings are."""

    cache_tokens: int
    block_size: int
    layers: str
    sliding_window: int
    layer_ratio: int
    retention: int | str
    offload_tokens: int
    cost: Cost
    rules: Rules | None  # of a hosted API
    replicas: Sequence[str]
    remembered: int
    pin: int
    bridge: float
    keep: int | None
    window_tokens: float
    max_age: float

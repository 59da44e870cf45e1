"""What the settings say of the engine, and of how to plan for it."""

from collections.abc import Sequence
from typing import NamedTuple

from weaver.core.cost import Cost, Rules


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

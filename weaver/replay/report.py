"""What a replay finds. `--json` prints these fields: see docs/reference/replay.md."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Spread:
    mean: float
    p50: float
    p95: float
    p99: float


@dataclass(frozen=True, slots=True)
class Outcome:
    """One policy over the whole trace. Savings are against the retriever's order."""

    saving: float
    median_saving: float
    hit_rate: float
    prompt_growth: float
    cost_saving: float
    computed_tokens: Spread
    top_chunk_moved: float
    top_chunk_shift: Spread
    planner_microseconds: Spread


@dataclass(frozen=True, slots=True)
class Ceilings:
    oracle: float
    spanning_tree: float
    recurrence: float


@dataclass(frozen=True, slots=True)
class Size:
    cache_tokens: int
    saving: float
    hit_rate: float
    hit_rate_before: float
    prompt_growth: float
    cost_saving: float


@dataclass(frozen=True, slots=True)
class LayoutCost:
    """Mean tokens a request."""

    computed_before: float
    computed: float
    prompt: float


@dataclass(frozen=True, slots=True)
class Moment:
    """The end of a stretch of the trace, with each policy's saving up to there."""

    requests: int
    seconds: float | None
    savings: dict[str, float]


@dataclass(frozen=True, slots=True)
class BillTerms:
    input_price: float
    cached_price: float
    write_price: float
    min_cached_tokens: int
    cache_seconds: float
    write_seconds: float
    block_size: int


@dataclass(frozen=True, slots=True)
class Bill:
    """A hosted API's charge for all of the prompts, in the currency of `input_price`."""

    provider: str
    terms: BillTerms
    no_caching: float
    mark_all: float | None
    retrieval: float
    weaver: float

    @property
    def alone(self) -> float:
        """The cheapest that can be had without weaver."""
        return min(self.no_caching, self.mark_all) if self.mark_all else self.retrieval


@dataclass(frozen=True, slots=True)
class Routing:
    """Savings are against the retriever's order and round robin."""

    saving: float
    hit_rate: float
    request_imbalance: float  # the busiest replica's, over the mean
    token_imbalance: float


@dataclass(slots=True)
class Assumed:
    """The settings of the simulation. The head and the tail are the trace's means."""

    cache_tokens: int
    block_size: int
    layers: str
    retention: int | str
    offload_tokens: int
    head_tokens: int
    tail_tokens: int
    pin: int
    replicas: int
    turn_tokens: int
    window_tokens: int
    bridge: float
    cache_from: str = "default"  # or given, or engine


@dataclass(frozen=True, slots=True)
class Step:
    """One way to set weaver up, against the prompts as they are sent today."""

    options: dict[str, Any]
    saving: float
    computed: float  # mean tokens a request
    prompt_growth: float


@dataclass(frozen=True, slots=True)
class Forecast:
    recorded: bool  # whether the trace has its prompts' layouts
    requests: int
    computed_before: float
    steps: dict[str, Step]
    chosen: str
    saving: float
    fitted: bool = False  # whether lengths follow the engine's own counts
    other_layouts: dict[str, dict[str, Step]] = field(default_factory=dict)


@dataclass(slots=True)
class Report:
    policy: str
    """The one that the sweep, the layouts and the recommendation are about."""
    settings: Assumed
    requests: int
    sampled_requests: int
    """The first so many give the spanning-tree bound and the layouts."""
    policies: dict[str, Outcome]
    ceilings: Ceilings
    sweep: list[Size]
    layouts: dict[str, LayoutCost]
    warm_up: list[Moment]
    notes: list[str] = field(default_factory=list)
    bill: Bill | None = None
    replicas: dict[str, Routing] = field(default_factory=dict)
    flags: dict[str, float] = field(default_factory=dict)
    verdict: str = ""
    recommendation: list[str] = field(default_factory=list)
    forecast: Forecast | None = None
    assumptions: list[str] = field(default_factory=list)
    worth: list[str] = field(default_factory=list)
    next_step: str = ""
    paste: list[str] = field(default_factory=list)

    @property
    def saving(self) -> float:
        """The one that the verdict is about."""
        if self.bill is not None:
            return 1 - self.bill.weaver / self.bill.alone if self.bill.alone else 0
        if self.forecast is not None and self.forecast.recorded:
            return self.forecast.saving
        return self.policies[self.policy].saving


def share_saved(before: float, after: float) -> float:
    return round(1 - after / before, 4) + 0.0 if before else 0.0  # + 0.0 turns -0.0 into 0.0

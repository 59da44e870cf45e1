"""Figures for Prometheus."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector
from pydantic import TypeAdapter

from weaver.planner.stats import Stats

_COUNTERS = {
    name: field.get("description", "")
    for name, field in TypeAdapter(Stats).json_schema()["properties"].items()
    if field.get("type") == "integer" and name != "resident_tokens"  # which is no total
}
_ARMS = {
    "requests": "With a holdout: each arm's requests for which the engine reported.",
    "prompt_tokens": "Measured by the engine: the tokens in their prompts.",
    "cached_tokens": "Measured by the engine: those that it had cached.",
    "baseline_tokens": "Predicted: what it would have computed for them without weaver.",
}
_COMPUTED = "Predicted: the baseline's tokens less those saved. It shows a loss too."
_WAITED = "Measured: the time to the first token of each arm's streamed requests."
_STOPPED = "It is 1 for each step that was stopped because answers suffered."
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class StatsCollector(Collector):
    """What the library and the proxy both offer."""

    def __init__(self, stats: Callable[[], Stats]) -> None:
        self._stats = stats
        self._highest = dict[str, int]()

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        for name, meaning in _COUNTERS.items():
            yield self._counter(name, meaning, getattr(stats, name))
        yield self._counter(
            "computed_tokens", _COMPUTED, stats.baseline_tokens - stats.saved_tokens
        )
        arms = {"woven": stats.woven, "held_out": stats.held_out}
        for name, meaning in _ARMS.items():
            family = CounterMetricFamily(f"weaver_arm_{name}", meaning, labels=["arm"])
            for label, arm in arms.items():
                family.add_metric([label], getattr(arm, name))
            yield family
        waited = SummaryMetricFamily("weaver_arm_first_token_seconds", _WAITED, labels=["arm"])
        for label, arm in arms.items():
            waited.add_metric([label], arm.timed, arm.first_token_seconds)
        yield waited
        stopped = GaugeMetricFamily("weaver_step_stopped", _STOPPED, labels=["step"])
        for step in dict.fromkeys(stats.stopped):
            stopped.add_metric([step], 1)
        yield stopped

    def _counter(self, name: str, meaning: str, value: int) -> Metric:
        """A cancelled request lowers a total, and Prometheus would take that for a restart."""
        self._highest[name] = value = max(self._highest.get(name, 0), value)
        return CounterMetricFamily(f"weaver_{name}", meaning, value)


class Metrics(Collector):
    """The proxy's."""

    def __init__(self, stats: Callable[[], Stats], options: Mapping[str, int]) -> None:
        self._options = options
        self.registry = registry = CollectorRegistry()
        self.passed = Counter(
            "weaver_passed_through", "Requests sent as they came.", ["reason"], registry=registry
        )
        self.kept = Counter(
            "weaver_labels_kept",
            "Requests whose ranked chunks kept their order, so that citations stay right.",
            ["reason"],
            registry=registry,
        )
        self.refused = Counter(
            "weaver_refused", "Error replies from the proxy itself.", ["status"], registry=registry
        )
        self.retries = Counter("weaver_retries", "Tries at another upstream.", registry=registry)
        self.down = Gauge("weaver_upstreams_down", "Upstreams that are dropped.", registry=registry)
        self.after_history = Counter(
            "weaver_after_history",
            "Requests whose chunks follow chat history. That makes their prefix unique, so"
            " reordering saves them little.",
            registry=registry,
        )
        self.first_token = Histogram(
            "weaver_first_token_seconds",
            "Measured, from a streamed request with chunks to its first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        ProcessCollector(registry=registry)
        registry.register(self)
        registry.register(StatsCollector(stats))

    def collect(self) -> Iterator[CounterMetricFamily]:
        meaning = "Requests that would have gained from an option that is off."
        helped = CounterMetricFamily("weaver_option_would_help", meaning, labels=["option"])
        for option, count in self._options.items():
            helped.add_metric([option], count)
        yield helped

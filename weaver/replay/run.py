"""All of `weaver replay`: one pass over a trace, with every policy and cache size side by side."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from weaver.core.batch import plan_batch
from weaver.core.cuts import without_spares
from weaver.core.policies import POLICIES, PolicyName
from weaver.core.request import Request
from weaver.engines.layers import other_flags
from weaver.errors import WeaverError
from weaver.replay import forecast, shapes, verdict
from weaver.replay.readers import Notes
from weaver.replay.recording import Recording, completed
from weaver.replay.report import Assumed, Ceilings, Forecast, Report, Size, share_saved
from weaver.replay.tally import (
    Fleet,
    Histogram,
    RecurrenceBound,
    Tally,
    Timeline,
    as_retrieved,
    bill_of,
    marked_throughout,
    planner_for,
    spanning_tree,
)
from weaver.replay.trace import Trace, TraceRequest
from weaver.rewrite.outline import ENGINE
from weaver.settings import Settings

SAMPLE_REQUESTS = 20_000
SAMPLE_CHUNKS = 200_000
"""The start of the trace that is held in memory, for the figures that need all of it at once."""
_SWEEP = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8)
_STRETCH = 500
"""Requests that one tally serves before the next does, which keeps its tree in the CPU's cache."""
_BYTES_A_CHUNK = 150
_STRETCH_BYTES = 16 << 20
"""Large requests end a stretch sooner."""


def replay(
    trace: Iterable[TraceRequest],
    settings: Settings,
    *,
    notes: Notes | None = None,
    policies: Iterable[PolicyName] = POLICIES,
    batch: bool = False,
    sweep: bool = False,
    turn_tokens: int = shapes.TURN_TOKENS,
    advance: Callable[[int], object] = lambda _: None,
    foresee: Callable[[int], Forecast | None] = lambda _: None,
) -> Report:
    """`foresee` is called with the number of requests, once they have all been read."""
    notes = notes or Notes()
    chosen = "best" if settings.policy == "retrieval" else settings.policy
    settings = settings.but(policy=chosen)
    if (rules := settings.rules) is not None:  # its cache has a time limit, and no size to sweep
        if batch:
            raise WeaverError("--batch is for an engine of your own, not a hosted API")
        sweep = False
        settings = settings.but(block_size=rules.step, replicas=())
    usual = _tally("retrieval", settings.cache_tokens, settings)
    fleet = Fleet(settings) if len(settings.replicas) > 1 else None
    capacity = settings.cache_tokens
    tallies = _by_policy(settings, policies)
    baseline = tallies["retrieval"]
    sizes = {max(round(capacity * factor), 1) for factor in _SWEEP} - {capacity} if sweep else ()
    others = {n: (_tally("retrieval", n, settings), _tally(chosen, n, settings)) for n in sizes}
    flagged = {f: _tally(chosen, capacity, s) for f, s in other_flags(settings).items()}

    timeline = Timeline()
    recurrence = RecurrenceBound()
    sample: list[TraceRequest] = []
    everything: list[Request] = []
    room = SAMPLE_CHUNKS
    sample_cost = 0
    for stretch in _stretches(trace):
        requests = [row.request for row in stretch]
        costs = {name: tally.run(requests) for name, tally in tallies.items()}
        if rules is not None and rules.markers:
            usual.run(map(marked_throughout, requests))
        if fleet is not None:
            fleet.run(requests)
        for tally in chain(*others.values(), flagged.values()):
            tally.run(requests)
        timeline.add([row.time for row in stretch], costs)
        recurrence.add([without_spares(request, settings.keep) for request in requests])
        for row, cost in zip(stretch, costs["retrieval"], strict=True):
            if room <= 0 or len(sample) == SAMPLE_REQUESTS:
                break
            sample.append(row.without_texts(settings.keep))
            room -= len(row.chunks) + len(row.request.history)
            sample_cost += cost
        if batch:
            everything += (row.without_texts(settings.keep).request for row in stretch)
        advance(len(stretch))

    if batch:
        tallies["batch"] = _batch(everything, settings)
    if sweep:
        others[capacity] = baseline, tallies[chosen]
    if timeline.backwards:
        notes.add("backwards", "The trace's times run backwards; it was replayed as it stands")
    elif timeline.shuffled:
        told = "The trace is not in order of time, and was replayed as it stands; sort it first"
        notes.add("shuffled", told)
    sampled = [row.request for row in sample]
    floor = spanning_tree(sampled, settings.block_size)
    foreseen = foresee(timeline.requests)
    layouts = {}
    if rules is None and not (foreseen and foreseen.recorded):  # how a history is laid out
        layouts = forecast.builder_layouts(sample, settings, turn_tokens, advance)
    report = Report(
        policy=chosen,
        settings=_assumed(settings, sample, turn_tokens),
        requests=timeline.requests,
        sampled_requests=len(sample),
        policies={name: tally.outcome(baseline) for name, tally in tallies.items()},
        ceilings=Ceilings(
            oracle=tallies["oracle"].saving(baseline),
            spanning_tree=share_saved(sample_cost, floor),
            recurrence=share_saved(baseline.computed.sum(), recurrence.computed),
        ),
        sweep=[_size(size, *pair) for size, pair in sorted(others.items())],
        layouts=layouts,
        warm_up=timeline.moments(),
        notes=list(notes),
        replicas=fleet.outcomes() if fleet else {},
        flags={flag: tally.saving(tallies[chosen]) for flag, tally in flagged.items()},
        bill=bill_of(settings, baseline, tallies[chosen], usual),
        forecast=foreseen,
    )
    verdict.conclude(report, sampled)
    return report


def _stretches(trace: Iterable[TraceRequest]) -> Iterator[list[TraceRequest]]:
    stretch = []
    size = 0
    for row in trace:
        stretch.append(row)
        size += sum(map(sys.getsizeof, row.request.texts))
        size += sum(map(sys.getsizeof, row.request.names)) + _BYTES_A_CHUNK * len(row.chunks)
        if len(stretch) == _STRETCH or size > _STRETCH_BYTES:
            yield stretch
            stretch = []
            size = 0
    if stretch:
        yield stretch


def _assumed(settings: Settings, sample: list[TraceRequest], turn_tokens: int) -> Assumed:
    return Assumed(
        cache_tokens=settings.cache_tokens,
        block_size=settings.block_size,
        layers=settings.layers,
        retention=settings.retention,
        offload_tokens=settings.offload_tokens,
        head_tokens=round(sum(row.request.head for row in sample) / len(sample)),
        tail_tokens=round(sum(row.request.tail for row in sample) / len(sample)),
        pin=settings.pin,
        replicas=len(settings.replicas) or 1,
        turn_tokens=turn_tokens,
        window_tokens=settings.window_tokens,
        bridge=settings.bridge if settings.policy == "best" else 0,
    )


def _by_policy(settings: Settings, others: Iterable[PolicyName]) -> dict[str, Tally]:
    """Where the settings bridge or cut, there is also a tally without that step."""
    capacity = settings.cache_tokens
    wanted = {"retrieval", settings.policy, "oracle", *others}
    tallies: dict[str, Tally] = {n: _tally(n, capacity, settings) for n in POLICIES if n in wanted}
    if settings.bridge and "best" in tallies:
        tallies["unbridged"] = _tally("best", capacity, settings.but(bridge=0))
    if settings.cuts:
        tallies["uncut"] = _tally(settings.policy, capacity, settings.but(excerpt=1))
    return tallies


def _tally(name: PolicyName, capacity: int, settings: Settings) -> Tally:
    settings = as_retrieved(settings) if name == "retrieval" else settings
    return Tally(planner_for(settings, policy=name, cache_tokens=capacity))


def _batch(requests: list[Request], settings: Settings) -> Tally:
    tally = _tally("retrieval", settings.cache_tokens, settings)
    start = time.perf_counter()
    plan = list(plan_batch(requests, settings.pin))
    each = round(1e6 * (time.perf_counter() - start) / len(plan))
    for index, order in plan:
        tally.serve(requests[index], order)
    tally.microseconds = Histogram([each])
    return tally


def _size(capacity: int, before: Tally, tally: Tally) -> Size:
    its = tally.outcome(before)
    return Size(
        capacity, its.saving, its.hit_rate, before.hit_rate(), its.prompt_growth, its.cost_saving
    )


def assess(
    trace: Trace, turn_tokens: int, advance: Callable[[int], object], **options: Any
) -> Report:
    """Replay a file, with a forecast and the next step. The `options` are those of `replay`."""
    recording = Recording()
    sample = forecast.TraceStart()
    given = trace.settings
    trace.outlined = recording.add
    trace.texts_for = forecast.SAMPLE_REQUESTS
    rows = iter(trace)
    first = next(rows)  # which may tell how the engine and weaver were set up
    carried = (*ENGINE, "policy", "pin", "whole") if given.rules is None else ()
    own = completed(given, recording.served, *carried)
    own = own.but(policy="best") if own.policy == "retrieval" else own
    settings = completed(own, recording.told, *carried)

    def foresee(requests: int) -> Forecast | None:
        if settings.rules is not None:
            return None
        if recording.sizes and recording.requests > requests / 2:
            asked = completed(settings, recording.served, "keep", "excerpt")
            return forecast.recorded(recording, asked, advance)
        return forecast.assumed(sample, settings, turn_tokens, advance) if sample else None

    report = replay(
        sample.taken_from(chain([first], rows)),
        settings,
        notes=trace.notes,
        turn_tokens=turn_tokens,
        advance=advance,
        foresee=foresee,
        **options,
    )
    has_layouts = report.forecast.recorded if report.forecast else bool(recording.sizes)
    known = recording if has_layouts else None
    if "cache_tokens" in settings.model_fields_set:
        report.settings.cache_from = "given" if "cache_tokens" in own.model_fields_set else "engine"
    report.assumptions = [*verdict.assumptions(report, known)]
    report.worth = verdict.worth(report, settings.input_price)
    report.next_step, report.paste = verdict.next_step(report, own, known)
    return report

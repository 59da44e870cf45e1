"""What each of weaver's steps would save, and which of them to turn on."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, get_args

from weaver.core.cuts import without_spares
from weaver.prompt import Layout
from weaver.replay import shapes
from weaver.replay.recording import Recording
from weaver.replay.rehearsal import Rehearsal, Tokens, answers_to
from weaver.replay.report import Forecast, LayoutCost, Step, share_saved
from weaver.replay.tally import Tally, as_retrieved, planner_for
from weaver.replay.trace import TraceRequest
from weaver.rewrite.finders.finder import MAX_DOCUMENTS
from weaver.settings import Settings

Options = dict[str, Any]
Advance = Callable[[int], object]

_KEPT = 0.6
"""The share of the chunks that is tried where `keep` is not set."""
_MARGIN = 0.01
"""A step that changes prompts more must save so much more."""
SAMPLE_REQUESTS = 1500
_SAMPLE_TOKENS = 6_000_000
_SAMPLE_CHUNKS = 40_000
"""Of a trace that has no layouts."""

_EXACT: dict[str, Options] = {
    "order": {},
    "references": {"references": True},
    "layout": {"layout": "chunks_first"},
    "layout_references": {"layout": "chunks_first", "references": True},
}
_APPENDING: Options = {"layout": "append_only", "references": True}
"""It sends documents again, so it is recommended only to those who have set it."""


class TraceStart(list[TraceRequest]):
    """The start of a trace, with its texts."""

    def taken_from(self, rows: Iterable[TraceRequest]) -> Iterator[TraceRequest]:
        tokens = chunks = 0
        for row in rows:
            tokens += row.request.prompt_tokens
            chunks += len(row.chunks)
            fits = tokens <= _SAMPLE_TOKENS and chunks <= _SAMPLE_CHUNKS
            if fits and len(self) < SAMPLE_REQUESTS and len(row.chunks) <= MAX_DOCUMENTS:
                self.append(row)
            yield row


def recorded(recording: Recording, settings: Settings, advance: Advance) -> Forecast:
    """`settings` has the `keep` and `excerpt` that the user has asked for."""
    fit = recording.fit if recording.is_fitted else None
    rehearsal = Rehearsal(recording.sample, settings, advance, fit)
    served = recording.served
    before = rehearsal.as_sent()
    count = len(recording.sample)

    def step(options: Options) -> Step:
        return _step(options, before, rehearsal.woven(**options), count)

    steps = {
        name: step(options)
        for name, options in _EXACT.items()
        if (recording.repeats or "references" not in options)
        and (recording.preceded or "layout" not in options)
    }
    own = {"layout": "chunks_first" if served.moves else "as_sent", "references": served.shortens}
    as_set = next(name for name in reversed(steps) if _EXACT[name].items() <= own.items())
    chosen = _acting(steps, as_set) if served.auto else _simplest(steps, first=as_set)
    if answers_to(recording.sample):
        steps["append_only"] = step(_APPENDING)
        chosen = "append_only" if served.appends else chosen
    exact = steps[chosen].options
    for name, (options, asked) in _lossy(settings, recording.sizes, recording.has_text).items():
        steps[name] = step(exact | options)
        chosen = name if asked else chosen
    return _forecast(True, count, before, steps, chosen, fitted=recording.is_fitted)


def assumed(sample: TraceStart, settings: Settings, turn_tokens: int, advance: Advance) -> Forecast:
    """The chunks are taken to come first. Items past `keep` are not sent today."""
    requests = [row.request for row in sample]

    def cost(own: Settings, keep: int | None = None) -> Tokens:
        tally = Tally(planner_for(own))
        tally.run(without_spares(request, keep) for request in requests)
        advance(len(requests))
        return Tokens(tally.computed.sum(), tally.prompt)

    plain = settings.but(keep=None, excerpt=1)
    before = cost(as_retrieved(plain), settings.keep)
    count = len(sample)
    chosen = "order"
    steps = {chosen: _step({}, before, cost(plain, settings.keep), count)}
    sizes = Counter(len(request.keys) for request in requests)
    has_text = sum(bool(each.query) and all(each.texts) for each in requests) > count / 2
    for name, (options, asked) in _lossy(settings, sizes, has_text).items():
        steps[name] = _step(options, before, cost(plain.but(**options)), count)
        chosen = name if asked else chosen
    wanted = [replace(row, request=without_spares(row.request, settings.keep)) for row in sample]
    names = [name for name in shapes.SHAPES if name != "chat" or shapes.has_conversations(sample)]
    others = {name: _shape(wanted, name, settings, turn_tokens, advance) for name in names}
    return _forecast(False, count, before, steps, chosen, other_layouts=others)


def _shape(
    rows: list[TraceRequest], shape: str, settings: Settings, turn_tokens: int, advance: Advance
) -> dict[str, Step]:
    calls = [*shapes.requests(rows, shape, turn_tokens, settings.window_tokens)]
    rehearsal = Rehearsal(calls, settings, advance)
    before = rehearsal.as_sent()
    moved = "layout_references" if shape == "agent" else "layout"
    # Only a chat has prompts in which no new question precedes the chunks.
    costs = {"order": rehearsal.woven() if shape == "chat" else before}
    costs[moved] = rehearsal.woven(**_EXACT[moved])
    steps = {name: _step(_EXACT[name], before, cost, len(calls)) for name, cost in costs.items()}
    if shape == "chat":
        steps["append_only"] = _step(_APPENDING, before, rehearsal.woven(**_APPENDING), len(calls))
    return steps


def builder_layouts(
    rows: list[TraceRequest], settings: Settings, turn_tokens: int, advance: Advance
) -> dict[str, LayoutCost]:
    """Return what each of the prompt builder's layouts would cost, if there are conversations."""
    rows = rows[:SAMPLE_REQUESTS]
    if not shapes.has_conversations(rows):
        return {}
    layouts = {}
    for name in get_args(Layout):
        requests = [*shapes.requests(rows, name, turn_tokens, settings.window_tokens)]
        rehearsal = Rehearsal(requests, settings, advance)
        totals = rehearsal.as_sent().computed, *rehearsal.woven()
        layouts[name] = LayoutCost(*(round(total / len(rows), 1) for total in totals))
    return layouts


def _lossy(
    settings: Settings, sizes: Counter[int], has_text: bool
) -> dict[str, tuple[Options, bool]]:
    """Return the steps that leave text out, and whether the user has asked for each."""
    usual = sizes.most_common(1)[0][0] if sizes else 0
    steps: dict[str, tuple[Options, bool]] = {}
    kept: Options = {} if settings.keep is None else {"keep": settings.keep}
    if kept or usual > 2:
        steps["spares"] = kept or {"keep": math.ceil(_KEPT * usual)}, bool(kept)
    if has_text and sizes:
        asked = settings.cuts
        steps["excerpts"] = kept | {"excerpt": settings.excerpt if asked else "auto"}, asked
    return steps


def _simplest(steps: dict[str, Step], first: str) -> str:
    """The steps run from the fewest changes to the most. What is set already goes `first`."""
    enough = max(step.saving for step in steps.values()) - _MARGIN
    return next(name for name in (first, *steps) if steps[name].saving > enough)


def _acting(steps: dict[str, Step], as_set: str) -> str:
    """`auto` takes a step only where that pays, so credit the fewest that give its saving."""
    taken = steps[as_set]
    allowed = (name for name in steps if steps[name].options.items() <= taken.options.items())
    return next(name for name in allowed if abs(steps[name].saving - taken.saving) < _MARGIN)


def _step(options: Options, before: Tokens, after: Tokens, count: int) -> Step:
    growth = round(after.prompt / before.prompt, 3) if before.prompt else 1.0
    computed = round(after.computed / count, 1)
    return Step(options, share_saved(before.computed, after.computed), computed, growth)


def _forecast(
    recorded: bool, count: int, before: Tokens, steps: dict[str, Step], chosen: str, **more: Any
) -> Forecast:
    computed = round(before.computed / count, 1)
    return Forecast(recorded, count, computed, steps, chosen, steps[chosen].saving, **more)

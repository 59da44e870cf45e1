"""A report's figures, put as a recommendation: what it rests on, its worth, and the next step."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from weaver.core.request import Request
from weaver.engines.layers import best_flag
from weaver.replay.recording import OBSTACLES, Recording
from weaver.replay.report import Bill, Forecast, Report, Step
from weaver.replay.shapes import SHAPES
from weaver.rewrite.outline import ENGINE
from weaver.settings import Settings, as_arguments, as_flags

_WORTHWHILE = 0.10
_SLIGHT = 0.03
"""Shares of the computed tokens."""
_ENOUGH_REQUESTS = 200
_ID_TOKENS = 32
"""A mean length below this is that of ids, not of passages. A UUID has about 22 tokens."""
_GPUS = 10
_FINDERS = {"auto", "preset", "tag", "split", "tool", "relabel", "public_documents"}
_PLANNING = {"policy", "pin", "whole", "keep", "excerpt"}


def conclude(report: Report, sample: Sequence[Request]) -> None:
    """Add the verdict and its sentences to the figures."""
    contexts = len({request.context for request in sample})
    report.verdict, report.recommendation = _recommend(report, contexts)
    if report.verdict != "yes":  # the cause may be how the trace names its chunks
        if doubt := _ids_as_texts(sample):
            report.recommendation.insert(0, f"Do not rely on these figures yet. {doubt}")
        report.notes += filter(None, (doubt, _unstable_ids(sample)))


def _recommend(report: Report, contexts: int) -> tuple[str, list[str]]:
    """`contexts` counts the sample's scopes and prefixes."""
    outcome = report.policies[report.policy]
    bill = report.bill
    forecast = report.forecast
    recorded = forecast if forecast and forecast.recorded else None
    verdict, headline = _headline(report, recorded)
    lines = [headline]
    if report.settings.bridge and not recorded:
        plain = report.policies["unbridged"]
        pays = "pays" if outcome.cost_saving >= plain.cost_saving + _SLIGHT else "is not worth it"
        lines.append(
            f"Bridging {pays} at these prices: it makes prompts {outcome.prompt_growth:.2f} times"
            f" as long, and under the cost model saves {outcome.cost_saving:.0%}, against"
            f" {plain.cost_saving:.0%} without it."
        )
    uncut = report.policies.get("uncut")
    if not recorded and uncut and uncut.saving != outcome.saving:  # or else nothing was cut
        lines.append(
            f"That is with excerpts. With every chunk whole, the saving is {uncut.saving:.0%}. A"
            " replay cannot tell whether cuts change your answers, so run `weaver quality` first."
        )
    moves = (
        recorded is not None
        and recorded.steps["order"].saving < _SLIGHT
        and "layout" in recorded.steps
    )
    if verdict != "yes" and moves:
        lines.append(
            "A question or a history comes before the chunks, so their order cannot reach the"
            " cache. Moving them ahead gains little here: it pays where chunks come back together,"
            " and the history that is then computed again is short."
        )
    elif verdict != "yes":
        lines.append(_cause(report, contexts) if bill is None else _hosted_cause(bill))
    lines += _dear_writes(bill) if bill else ()
    lines += _steps(forecast) if forecast else ()
    if report.requests < _ENOUGH_REQUESTS:
        lines.append(
            f"The trace is short, at {report.requests:,} of the few thousand requests that a cache"
            " needs to warm up. Record more before you rely on this."
        )
    if verdict != "no" and not report.settings.pin and outcome.top_chunk_moved >= 0.2:
        lines.append(
            f"The top-ranked chunk moves in {outcome.top_chunk_moved:.0%} of requests. If your"
            " model minds its place, see what --pin 1 would cost."
        )
    if recorded and recorded.chosen != "order":  # the rest is about the order alone
        return verdict, [*lines, *filter(None, [best_flag(report.flags)])]
    return verdict, [*lines, *_further(report)]


def _headline(report: Report, recorded: Forecast | None) -> tuple[str, str]:
    saving = report.saving
    means = f"the {report.policy} policy"
    if recorded and (options := recorded.steps[recorded.chosen].options):
        means = f"`{' '.join(as_flags(options))}`"
    if report.bill is None:
        change = f"{saving:.0%} fewer" if saving >= 0 else f"{-saving:.0%} more"
        effect = f"with {means}, the engine would compute {change} prompt tokens"
    else:
        change = f"{saving:.1%} less" if saving >= 0 else f"{-saving:.1%} more"
        effect = f"with {means}, the prompts would cost {change}"
    condition = " if your chunks come first" if report.forecast and not recorded else ""
    if saving >= _WORTHWHILE:
        return "yes", f"Turn weaver on{condition}: {effect}."
    if saving >= _SLIGHT:
        only = "It is worth having only if prefill is dear to you."
        return "slight", f"The gain is slight{condition}: {effect}. {only}"
    return "no", f"This will not help you: {effect}."


def _steps(forecast: Forecast) -> Iterator[str]:
    steps = forecast.steps
    lossy = "spares", "excerpts"
    if forecast.recorded and forecast.chosen != "order":
        yield f"The order alone saves {max(steps['order'].saving, 0):.0%}."
    if forecast.recorded and forecast.chosen in lossy:
        exact = max(step.saving for name, step in steps.items() if name not in lossy)
        yield f"That leaves text out. With every chunk sent whole, the saving is {exact:.0%}."
    if forecast.chosen != "append_only":
        yield from _appending(steps, forecast.saving)
    cut = steps.get("excerpts")
    if cut and forecast.chosen != "excerpts" and cut.saving >= forecast.saving + _SLIGHT:
        yield (
            f"With `--excerpt {cut.options['excerpt']}` too, the saving would be"
            f" {cut.saving:.0%}. Excerpts leave text out, and a replay cannot tell whether that"
            " changes your answers."
        )
    elif not cut:
        way = "record with WEAVER_TRACE_TEXT=1"
        way += "" if forecast.recorded else ", or give --corpus and --query-field"
        yield f"Excerpts were not tried, since they need the questions and the chunks' text: {way}."


def _appending(steps: Mapping[str, Step], otherwise: float) -> Iterator[str]:
    step = steps.get("append_only")
    if step and step.saving >= otherwise + _SLIGHT:
        yield (
            f"With `--layout append_only`, the saving would be {step.saving:.0%}, in prompts"
            f" {step.prompt_growth:.1f} times as long. That sends a chat's earlier documents again,"
            " so each request must name its `user`, or else it needs --public-documents."
        )


def _ids_as_texts(sample: Sequence[Request]) -> str | None:
    lengths = [length for request in sample for length in request.lengths]
    if not lengths or (mean := sum(lengths) / len(lengths)) >= _ID_TOKENS:
        return None
    return (
        f"The chunks have {mean:.0f} tokens on average. They look like ids that were taken for"
        " texts, and if so the saving is understated. Record the texts, or Chunk(id=...,"
        " tokens=...). For a recorded trace, --chunks-field 'chunks[].id' reads the ids alone, and"
        " --chunk-tokens gives their length."
    )


def _unstable_ids(sample: Sequence[Request]) -> str | None:
    keys = [key for request in sample for key in request.keys]
    if len(sample) < 2 or len(set(keys)) <= 0.99 * len(keys):
        return None
    return (
        "Hardly any chunk comes back. If a chunk's id holds a score or is a row's number,"
        " --chunk-id-field names what stays the same."
    )


def _cause(report: Report, contexts: int) -> str:
    before = report.policies["retrieval"].hit_rate
    ceilings = report.ceilings
    if contexts > max(report.sampled_requests / 2, 1):
        return (
            "Most requests have a scope or a prefix of their own, so they cannot share. Look for a"
            " clock or a user's name before the chunks."
        )
    if ceilings.recurrence < 0.3:
        return (
            f"There is little more to reuse. Today {before:.0%} of the prompts' tokens come from"
            " the cache, and to compute each chunk just once would save"
            f" {ceilings.recurrence:.0%} of the rest."
        )
    if report.settings.pin:
        return "Pinned chunks cannot move. See what a lower --pin would give."
    if ceilings.spanning_tree < 2 * _WORTHWHILE:
        return (
            "Chunks come back, but seldom together: no order could save more than"
            f" {ceilings.spanning_tree:.0%}."
        )
    return (
        "Requests overlap, but little of that is in the cache when it is wanted. See what a larger"
        " one would give (--sweep), or planning offline work as a whole (--batch)."
    )


def _hosted_cause(bill: Bill) -> str:
    return (
        f"A hit needs a prefix of {bill.terms.min_cached_tokens:,.0f} tokens or more that comes"
        f" back within {bill.terms.cache_seconds:,.0f} seconds."
    )


def _dear_writes(bill: Bill) -> Iterator[str]:
    for amount, what in (
        (bill.weaver, "even where weaver places them. Leave `engine` unset and send no markers"),
        (bill.mark_all or 0, "if you marked the head and last chunk of every prompt"),
    ):
        if amount > bill.no_caching:
            more = amount / bill.no_caching - 1
            yield (
                f"Cache writes would cost more than they save, by {more:.1%} of the bill, {what}."
            )


def _further(report: Report) -> Iterator[str]:
    saving = report.policies[report.policy].saving
    if (best_ := report.policies.get("best")) and best_.saving >= saving + _SLIGHT:
        yield f"The best policy would save {best_.saving:.0%}."
    if flag := best_flag(report.flags):
        yield flag
    if ways := report.replicas:
        yield (
            f"That is for one engine. Over {report.settings.replicas} replicas, letting weaver"
            f" choose the replica saves {ways['joint'].saving:.0%}, against"
            f" {ways['round_robin'].saving:.0%} behind round robin."
        )
    larger = [size for size in report.sweep if size.cache_tokens > report.settings.cache_tokens]
    if size := next((size for size in larger if size.saving >= saving + 0.05), None):
        yield f"With a cache of {size.cache_tokens:,} tokens the saving would be {size.saving:.0%}."
    if (batch := report.policies.get("batch")) and batch.saving >= saving + _SLIGHT:
        yield f"If the requests are known in advance, plan_batch saves {batch.saving:.0%}."
    if report.layouts:
        name, best = min(report.layouts.items(), key=lambda pair: pair[1].computed)
        usual = report.layouts["history_first"]
        line = "The saving above is for prompts with no chat history."
        if best.computed > (1 - _SLIGHT) * usual.computed:
            yield f"{line} With history, no layout does much better than history_first."
        else:
            longer = best.prompt / usual.prompt
            yield (
                f"{line} With history, use the {name} layout. It takes the tokens computed for a"
                f" request from history_first's {usual.computed_before:,.0f} to"
                f" {best.computed_before:,.0f}, and ordering takes them to {best.computed:,.0f}."
                + (f" Its prompts are {longer:.1f} times as long." if longer > 1.05 else "")
            )


def assumptions(report: Report, recording: Recording | None) -> Iterator[str]:
    """There is a `recording` if the trace has its prompts' layouts."""
    forecast = report.forecast
    yield from _assumed(report) if recording is None else _recorded(recording, forecast)
    if report.bill is not None:
        yield "The bill is for the order of the chunks alone, in the place where they stand."
    elif recording and recording.hosted:
        yield (
            "These requests went to a hosted API, but the cache here is vLLM's. Give --engine"
            " API:MODEL for that API's terms and bill."
        )
    else:
        size = f"{report.settings.cache_tokens:,} tokens"
        yield {
            "given": f"The cache holds {size}, by your settings or --engine.",
            "engine": f"The cache holds {size}, as the engine reported during the recording.",
            "default": f"The cache is assumed to hold {size}, which is only a default. Give"
            " --engine URL or --cache-tokens for the real size.",
        }[report.settings.cache_from]


def _assumed(report: Report) -> Iterator[str]:
    yield (
        "The trace does not record how its prompts are laid out. This assumes that the chunks come"
        f" before the question, and after {report.settings.head_tokens:,} tokens that prompts"
        " share. A trace of `weaver serve --shadow --trace` records the real layout."
    )
    if report.forecast is None:
        yield "If the question comes first, no order of the chunks saves anything."
        return
    for name, steps in report.forecast.other_layouts.items():
        order, moved, *_ = steps.values()
        yield (
            f"If a prompt has {SHAPES[name]}, the order saves {_share(order.saving)}, and the"
            f" proxy's `{' '.join(as_flags(moved.options))}` saves {_share(moved.saving)}."
        )
        yield from _appending(steps, moved.saving)


def _recorded(recording: Recording, forecast: Forecast | None) -> Iterator[str]:
    shape, count = recording.shapes.most_common(1)[0]
    total = recording.shapes.total()
    yield (
        f"The trace records its prompts' layout. Of {len(recording.sample):,} requests,"
        f" {total:,} have chunks, and in {count / total:.0%} of those they stand {shape}."
    )
    if forecast is None:
        return
    if forecast.requests < recording.requests:
        yield f"The forecast is for those first requests, of {recording.requests:,}."
    for reason, count in recording.left.most_common(2):
        yield f"Weaver would leave {count:,} requests alone: {OBSTACLES[reason]}."
    if recording.replicas > 1:
        yield (
            f"The requests went to {recording.replicas} replicas, but the forecast is for one"
            " cache. --replicas shows what the choice of replica adds."
        )
    if not forecast.fitted:
        yield (
            "Lengths are estimated, since the trace has too few of the engine's own counts that"
            " fit them. A tokenizer can move the saving by several points."
        )


def worth(report: Report, price: float) -> list[str]:
    """Return the hardware and the money that the verdict's saving stands for."""
    if report.verdict == "no":
        return []
    if (bill := report.bill) is not None:
        money = (bill.alone - bill.weaver) / report.requests * 1e6
        return [
            f"At ${price:g} for a million prompt tokens, a million such requests cost ${money:,.0f}"
            " less."
        ]
    before = report.policies["retrieval"].computed_tokens.mean
    if report.forecast and report.forecast.recorded:
        before = report.forecast.computed_before
    saved = before * report.saving
    return [
        f"Prefill that keeps {_GPUS} GPUs busy now would keep about"
        f" {_GPUS * (1 - report.saving):.1f} busy. Decoding is not counted.",
        f"A request computes {saved:,.0f} fewer of its {before:,.0f} tokens. At ${price:g} for a"
        f" million computed tokens (--input-price), a million requests cost ${saved * price:,.0f}"
        " less.",
    ]


def _share(saving: float) -> str:
    return f"{round(saving, 2) + 0.0:.0%}"


def next_step(report: Report, own: Settings, recording: Recording | None) -> tuple[str, list[str]]:
    """Return a sentence and its lines. `own` has no setting that weaver finds by itself."""
    if report.verdict == "no":
        unless = ", unless it has one of the other layouts and that saves more"
        others = report.forecast is not None and report.forecast.other_layouts
        return f"Leave weaver off for this traffic{unless if others else ''}.", []
    options = own.model_dump(include=_PLANNING, exclude_defaults=True)
    if isinstance(own.scorer, str):
        options["scorer"] = own.scorer
    if (forecast := report.forecast) is not None:
        options = {name: options[name] for name in options if name not in ("keep", "excerpt")}
        options |= forecast.steps[forecast.chosen].options
    engine = own.model_dump(include={*ENGINE}, exclude_unset=True)
    engine |= {"engine": own.engine} if own.terms else {}
    check = "Check the answers with `weaver quality`."
    if recording is None or (own.rules and own.rules.markers):
        options |= {"bridge": own.bridge} if report.settings.bridge else {}
        return f"{check} Then add these lines:", _library(engine | options, own)
    options = recording.served.model_dump(include=_FINDERS, exclude_unset=True) | options
    if recording.needs_relabel:
        options["relabel"] = True
    if recording.served.auto:
        options = _beside_auto(options, recording.served)
    sentence = f"{check} Then turn shadow mode off, and use this with your other settings:"
    if not recording.proxy:
        call = f"middleware = Middleware({as_arguments(options | engine)})"
        return sentence, ["from weaver.adapters.client import Middleware", "", call]
    variables = [f"WEAVER_{name.upper()}={shlex.quote(str(engine[name]))}" for name in engine]
    command = *variables, 'weaver serve --upstream "$ENGINE_URL"', *as_flags(options)
    return sentence, [" ".join(command)]


def _beside_auto(options: dict[str, Any], served: Settings) -> dict[str, Any]:
    """The forecast is of the proxy as it was set, so only what the operator said of these stays."""
    implied = {"layout", "references"}
    others = {name: value for name, value in options.items() if name not in implied}
    return others | served.model_dump(include=implied, exclude_unset=True)


def _library(options: dict[str, Any], own: Settings) -> list[str]:
    lines = ["from weaver import Weaver"]
    made = ["", f"weaver = Weaver({as_arguments(options)})  # once"]
    allow = ", allow=may_read" * ("bridge" in options)
    if own.rules and own.rules.markers:  # which only the prompt builder writes
        lines.append("from weaver.prompt import PromptBuilder")
        built = f"prompt = PromptBuilder(weaver).build(chunks, question{allow})"
        return [*lines, *made, built, "weaver.record(prompt.plan)  # as you send the prompt"]
    query = ", query=question" * ("excerpt" in options)
    return [*lines, *made, f"chunks = weaver.reorder(chunks{query}{allow})  # for each request"]

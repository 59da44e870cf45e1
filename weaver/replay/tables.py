"""A report as tables of text, for the terminal and the page alike."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from weaver.replay.report import Report
from weaver.replay.shapes import SHAPES
from weaver.settings import as_flags

_WAYS = {
    "retrieval": "retrieval order, round robin",
    "round_robin": "reordered, round robin",
    "by_prefix": "reordered, by prefix",
    "joint": "joint",
}
_STEPS = {
    "layout_references": "layout, references",
    "append_only": "append_only (keeps chunks)",
    "spares": "spares (drops chunks)",
    "excerpts": "excerpts (cuts chunks)",
}


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    chosen: str = ""  # the row that the verdict is about


def explanations(report: Report) -> dict[str, list[str]]:
    """Return, by heading, the sentences that follow the verdict and the lines to paste."""
    parts = {
        "What that is worth": report.worth,
        "Before you decide": report.recommendation[1:],
        "What it rests on": report.assumptions,
    }
    return {heading: lines for heading, lines in parts.items() if lines}


def summary(report: Report) -> str:
    given = report.settings
    pin = f"; pin {given.pin}" if given.pin else ""
    cache = f"a cache of {given.cache_tokens:,} tokens in blocks of {given.block_size}"
    if given.offload_tokens:
        cache += f" and {given.offload_tokens:,} in CPU memory"
    if given.layers != "full":
        cache += f", for {given.layers} layers with retention {given.retention}"
    cache += " (the size is a default)" * (given.cache_from == "default")
    if report.bill is not None:
        terms = ", ".join(f"{name} {value:g}" for name, value in asdict(report.bill.terms).items())
        cache = f"the cache of {report.bill.provider} ({terms})"
    return (
        f"{report.requests:,} requests, simulated on {cache},"
        f" with {given.head_tokens:,} tokens before the chunks"
        f" and {given.tail_tokens:,} after{pin}. A saving is the share of computed prompt tokens"
        " saved, against the retriever's order with prefix caching on."
    ) + " These figures are for the order alone, in the requests that have chunks." * bool(
        report.forecast and report.forecast.recorded
    )


def tables(report: Report) -> list[Table]:
    every = *_bill(report), *_policies(report), _ceilings(report), *_variations(report)
    return [table._replace(chosen=report.policy) for table in every if table.rows]


def forecasts(report: Report) -> Iterator[Table]:
    if (forecast := report.forecast) is None:
        return
    part = _part(forecast.requests, report)
    rows = {_STEPS.get(name, name): step for name, step in forecast.steps.items()}
    given = {
        name: (step, " ".join(as_flags(step.options)) or "none") for name, step in rows.items()
    }
    columns = {"options": "{o[1]}", "saving": "{o[0].saving:.1%}"}
    columns["length"] = "{o[0].prompt_growth:.0%}"
    table = _table(f"What each step would save{part}", "step", given, columns)
    yield table._replace(chosen=_STEPS.get(forecast.chosen, forecast.chosen))
    others = {SHAPES[name]: [*each.values()] for name, each in forecast.other_layouts.items()}
    if others:
        columns = {"order": "{o[0].saving:.1%}", "with the chunks moved": "{o[1].saving:.1%}"}
        yield _table(f"What other layouts would save{part}", "the prompt has", others, columns)


def _table(title: str, first: str, rows: Mapping[str, Any], columns: Mapping[str, str]) -> Table:
    """A column is a format, in which `o` stands for the row's object."""
    cells = [[name, *(form.format(o=o) for form in columns.values())] for name, o in rows.items()]
    return Table(title, [first, *columns], cells)


def _part(covered: int, report: Report) -> str:
    return f" (first {covered:,} requests)" if covered < report.requests else ""


def _bill(report: Report) -> Iterator[Table]:
    if (bill := report.bill) is not None:
        ordered = "retriever's order" + ", weaver's markers" * (bill.mark_all is not None)
        amounts = {
            "no caching": bill.no_caching,
            "retriever's order, every prompt marked": bill.mark_all,
            ordered: bill.retrieval,
            report.policy: bill.weaver,
        }
        rows = {k: (n, n / (bill.no_caching or 1) - 1) for k, n in amounts.items() if n is not None}
        columns = {"bill": "{o[0]:,.4f}", "against no caching": "{o[1]:+.1%}"}
        yield _table("The estimated bill for the prompts", "way", rows, columns)


def _policies(report: Report) -> Iterator[Table]:
    rows = report.policies
    bridge = report.settings.bridge
    columns = {"saving": "{o.saving:.1%}", "median saving": "{o.median_saving:.1%}"}
    columns["hit rate"] = "{o.hit_rate:.1%}"
    columns |= {p: f"{{o.computed_tokens.{p}:,.0f}}" for p in ("p50", "p95", "p99")}
    yield _table("Savings, and tokens computed for a request", "policy", rows, columns)
    title = f"Bridging, with up to {bridge:g} added tokens for each retrieved"
    bridged = {name: rows[name] for name in rows if bridge and name in ("unbridged", "best")}
    columns = {"saving in tokens": "{o.saving:.1%}", "prompt growth": "{o.prompt_growth:.2f}"}
    columns["saving under the cost model"] = "{o.cost_saving:.1%}"
    yield _table(title, "policy", bridged, columns)
    title = "How far the top-ranked chunk moves, and the planner's measured time"
    columns = {"moved": "{o.top_chunk_moved:.0%}", "places, mean": "{o.top_chunk_shift.mean:.1f}"}
    columns["places, p95"] = "{o.top_chunk_shift.p95:.0f}"
    columns |= {f"µs, {p}": f"{{o.planner_microseconds.{p}:,.0f}}" for p in ("p50", "p99")}
    yield _table(title, "policy", rows, columns)


def _ceilings(report: Report) -> Table:
    part = _part(report.sampled_requests, report)
    rows = {
        "oracle: each request's best match (best also plans ahead)": report.ceilings.oracle,
        f"spanning tree: no order saves more{part}": report.ceilings.spanning_tree,
        "recurrence: each chunk computed once": report.ceilings.recurrence,
    }
    title = "Ceilings" + " (the first two hold for ordering alone)" * bool(report.settings.bridge)
    return _table(title, "ceiling", rows, {"saving": "{o:.1%}"})


def _variations(report: Report) -> Iterator[Table]:
    """Of the number of replicas, the size of the cache and the layout of chat history."""
    given = report.settings
    policy = report.policy
    ways = {_WAYS[name]: each for name, each in report.replicas.items()}
    columns = {"saving": "{o.saving:.1%}", "hit rate": "{o.hit_rate:.1%}"}
    columns["most requests"] = "{o.request_imbalance:.2f} of the mean"
    columns["most tokens"] = "{o.token_imbalance:.2f} of the mean"
    title = f"Over {given.replicas} replicas, each with such a cache"
    yield _table(title, "order and replica", ways, columns)
    sizes = {f"{size.cache_tokens:,}": size for size in report.sweep}
    columns = {"hit rate, retrieval": "{o.hit_rate_before:.1%}"}
    columns |= {f"hit rate, {policy}": "{o.hit_rate:.1%}", "saving": "{o.saving:.1%}"}
    yield _table("By cache size", "tokens", sizes, columns)
    columns = {"computed, retrieval": "{o.computed_before:,.0f}"}
    columns |= {f"computed, {policy}": "{o.computed:,.0f}", "prompt": "{o.prompt:,.0f}"}
    title = f"Tokens a request, with {given.turn_tokens:,} of history a turn"
    yield _table(title, "layout", report.layouts, columns)

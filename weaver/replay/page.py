"""A report as one HTML page, which loads nothing else and runs no script. It needs matplotlib."""

import io
import re
from collections.abc import Iterator
from html import escape
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from weaver.replay.report import Report
from weaver.replay.tables import Table, explanations, forecasts, summary, tables

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff;
       max-width: 48rem; margin: 1.5rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem } h2 { font-size: 1.15rem; margin: 1.5rem 0 .4rem }
h3 { font-size: 1rem; margin: 2rem 0 .5rem } p, ul { margin: .5rem 0 } ul { padding-left: 1.2rem }
.verdict { border-left: 5px solid #777; background: #f5f6f7; padding: .3rem 1rem }
.headline { font-size: 1.2rem; font-weight: 600 }
.yes { border-color: #009e73 } .slight { border-color: #e69f00 } .no { border-color: #d55e00 }
.option { white-space: nowrap } code { font-size: .9em }
hr { margin-top: 2.5rem; border: 0; border-top: 1px solid #bbb }
pre { background: #1f2428; color: #f5f6f7; padding: .7rem 1rem; margin: .5rem 0;
      font-size: .85rem; white-space: pre-wrap; user-select: all }
.scroll { overflow-x: auto } svg { width: 100%; min-width: 30rem; height: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums;
        overflow-wrap: normal }
th, td { text-align: right; padding: .3rem .6rem; border-bottom: 1px solid #ddd }
tr > :first-child { text-align: left } .chosen { font-weight: 600 }
"""
_COLOURS = {
    "retrieval": "#777777",
    "sorted": "#cc79a7",
    "greedy": "#e69f00",
    "best": "#0072b2",
    "oracle": "#56b4e9",
    "unbridged": "#332288",
    "uncut": "#882255",
    "batch": "#009e73",
}
_PLOT_STYLE: Any = {
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def page(report: Report, name: str) -> str:
    title = escape(f"What weaver would save on {name}")
    lines = escape("\n".join(report.paste))
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<link rel="icon" href="data:,">',
        f"<title>{title}</title><style>{_STYLE}</style></head><body><h1>{title}</h1>",
        f'<div class="verdict {report.verdict}">',
        f'<p class="headline">{_text(report.recommendation[0])}</p>',
        _each("p", [report.next_step]),
        f"<pre>{lines}</pre></div>" if lines else "</div>",
        *(f"<h2>{name}</h2>{_each('p', texts)}" for name, texts in explanations(report).items()),
        *(_table(table, "h2") for table in forecasts(report)),
        "<hr><h2>The policies in detail</h2>",
        _each("p", [summary(report)]),
        f"<ul>{_each('li', report.notes)}</ul>" if report.notes else "",
    ]
    for heading, svg in _plots(report):
        label = escape(heading)
        parts.append(f'<h3>{label}</h3><div class="scroll" role="img" aria-label="{label}">')
        parts.append(f"{svg}</div>")
    parts += (_table(table, "h3") for table in tables(report))
    return "\n".join([*parts, "</body></html>\n"])


def _table(table: Table, heading: str) -> str:
    rows = "".join(
        ('<tr class="chosen">' if row[0] == table.chosen else "<tr>") + f"{_each('td', row)}</tr>"
        for row in table.rows
    )
    return (
        f'{_each(heading, [table.title])}<div class="scroll"><table>'
        f"<thead><tr>{_each('th', table.header)}</tr></thead><tbody>{rows}</tbody></table></div>"
    )


def _each(tag: str, texts: list[str]) -> str:
    return "".join(f"<{tag}>{_text(text)}</{tag}>" for text in texts)


def _text(text: str) -> str:
    whole = re.sub(r"--[a-z][a-z-]*", r'<span class="option">\g<0></span>', escape(text))
    return re.sub("`([^`]+)`", r"<code>\1</code>", whole)


def _plots(report: Report) -> Iterator[tuple[str, str]]:
    """Yield each plot's title and its SVG element."""
    for title, draw in (
        ("Saving by policy, beside the ceilings", _policies),
        ("Saving by cache size", _sizes),
        ("Warm-up: the saving so far", _warm_up),
    ):
        if draw is _sizes and not report.sweep:  # a hosted API's cache has no size
            continue
        with rc_context(_PLOT_STYLE):
            figure = Figure((7.6, 3.1), layout="constrained")
            draw(figure.subplots(), report)
            text = io.StringIO()
            bare = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            figure.savefig(text, format="svg", metadata=bare)
        yield title, "<svg" + text.getvalue().partition("<svg")[2]


def _policies(axes: Axes, report: Report) -> None:
    savings = {name: each.saving for name, each in report.policies.items() if name != "retrieval"}
    savings["spanning-tree bound"] = report.ceilings.spanning_tree
    savings["each chunk once"] = report.ceilings.recurrence
    colours = [_COLOURS.get(name, "#cccccc") for name in savings]
    bars = axes.barh(list(savings), list(savings.values()), color=colours)
    axes.bar_label(bars, fmt="{:.1%}", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("computed prompt tokens saved")


def _sizes(axes: Axes, report: Report) -> None:
    sizes = [size.cache_tokens for size in report.sweep]
    savings = [size.saving for size in report.sweep]
    axes.plot(sizes, savings, "o-", color=_COLOURS[report.policy], label=report.policy)
    label = "assumed size" if report.settings.cache_from == "default" else "your cache"
    axes.axvline(report.settings.cache_tokens, color="#777777", ls=":", label=label)
    axes.set_xscale("log")
    axes.set_xticks(sizes, map(EngFormatter(sep="").format_eng, sizes))
    axes.minorticks_off()
    _finish(axes, "cache size, tokens")


def _warm_up(axes: Axes, report: Report) -> None:
    moments = report.warm_up
    places: list[float] = [moment.requests for moment in moments]
    unit = "requests"
    if span := moments[-1].seconds:
        units = (("days", 86_400), ("hours", 3600), ("minutes", 60))
        unit, size = next((pair for pair in units if span >= 3 * pair[1]), ("seconds", 1))
        places = [(moment.seconds or 0) / size for moment in moments]
    for name in list(moments[0].savings)[1:]:
        savings = [moment.savings[name] for moment in moments]
        axes.plot([0, *places], [0, *savings], color=_COLOURS[name], label=name)
    _finish(axes, f"{unit} since the start")


def _finish(axes: Axes, label: str) -> None:
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, 0), max(high, 0.05))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel=label, ylabel="saving")
    axes.grid(axis="y", color="#eeeeee")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))

"""`weaver replay`."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from weaver.cli import options
from weaver.cli.output import printable, progress, say, warn
from weaver.core.policies import POLICIES
from weaver.errors import WeaverError, require
from weaver.inputs.items import ASSUMED_TOKENS
from weaver.replay.report import Report
from weaver.replay.run import assess
from weaver.replay.shapes import TURN_TOKENS
from weaver.replay.tables import explanations, forecasts, summary, tables


def replay(
    trace: options.TraceFile,
    corpus: options.Corpus = None,
    as_json: options.Json = False,
    html: Annotated[Path | None, typer.Option(help="Also write a page with plots.")] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="Try other cache sizes too.")] = False,
    batch: Annotated[bool, typer.Option("--batch", help="Try the batch planner too.")] = False,
    policy: Annotated[
        str | None, typer.Option(help="Only this one, beside retrieval and oracle. [all]")
    ] = None,
    engine: Annotated[
        str | None, typer.Option(help="A hosted API:MODEL, for its bill; or a URL, for its cache.")
    ] = None,
    input_price: Annotated[
        float | None, typer.Option(help="What a million computed prompt tokens cost. [1]")
    ] = None,
    replicas: Annotated[int | None, typer.Option(help="Also try this many replicas.")] = None,
    pin: options.Pin = None,
    bridge: options.Bridge = None,
    keep: options.Keep = None,
    excerpt: options.Excerpt = None,
    whole: options.Whole = None,
    scorer: options.Scorer = None,
    window_tokens: options.WindowTokens = None,
    cache_tokens: options.CacheTokens = None,
    block_size: options.BlockSize = None,
    layers: options.Layers = None,
    sliding_window: options.SlidingWindow = None,
    layer_ratio: options.LayerRatio = None,
    retention: options.Retention = None,
    offload_tokens: options.OffloadTokens = None,
    head_tokens: options.HeadTokens = None,
    tail_tokens: options.TailTokens = None,
    chunk_tokens: options.ChunkTokens = ASSUMED_TOKENS,
    turn_tokens: Annotated[
        int, typer.Option(min=0, max=10**9, help="Chat history that one turn adds.")
    ] = TURN_TOKENS,
    config: options.Config = None,
    chunks_field: options.ChunksField = None,
    id_field: options.IdField = None,
    chunk_id_field: options.ChunkIdField = None,
    chunk_text_field: options.ChunkTextField = None,
    rank_field: options.RankField = None,
    session_field: options.SessionField = None,
    scope_field: options.ScopeField = None,
    query_field: options.QueryField = None,
    time_field: options.TimeField = None,
    time_format: options.TimeFormat = None,
) -> None:
    """Say what weaver would save on a trace, from a model of vLLM's prefix cache."""
    opened = options.open_trace(locals())
    hosted = opened.settings.rules is not None
    no_best = policy and opened.settings.policy not in ("best", "retrieval")
    for idle, flag, need in (
        (bridge and no_best, "--bridge", "the policy best"),
        (sweep and hosted, "--sweep", "an engine of your own"),
        (replicas and hosted, "--replicas", "an engine of your own"),
    ):
        if idle:
            warn(f"{flag} has no effect here: it needs {need}")
    if html is not None:  # before the run, which can take minutes
        require("matplotlib", "report")
        _check_writable(html, trace, corpus)
    with progress(transient=True) as bar:
        task = bar.add_task("Replaying", total=None)
        report = assess(
            opened,
            policies=POLICIES if policy is None else (),
            batch=batch,
            sweep=sweep or html is not None,
            turn_tokens=turn_tokens,
            advance=lambda requests: bar.advance(task, requests),
        )
    if as_json:
        print(json.dumps(dataclasses.asdict(report)))
    else:
        _print(report)
    for note in report.notes:
        warn(note)
    if html is not None:
        from weaver.replay.page import page

        name = "standard input" if str(trace) == "-" else trace.resolve().name
        html.write_text(page(report, name), "utf-8", "replace")
        warn(f"Wrote {html}")


def _check_writable(path: Path, *inputs: Path | None) -> None:
    if path.exists() and any(file and file.exists() and path.samefile(file) for file in inputs):
        raise WeaverError(f"--html would overwrite {path}, which is an input")
    if path.is_dir() or not path.parent.is_dir():
        raise WeaverError(f"--html should name a file in a folder that exists, not {path}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise WeaverError(f"cannot write {path}: permission denied")


def _print(report: Report) -> None:
    console = Console(highlight=False, markup=False)
    console.print(report.recommendation[0], style="bold")
    console.print(f"\n{report.next_step}", end="\n\n" if report.paste else "\n")
    for line in report.paste:  # which must not be wrapped
        say(line)
    for title, lines in explanations(report).items():
        console.print(f"\n{title}", style="bold")
        console.print("\n".join(lines))
    console.print(f"\n{summary(report)}")
    for title, header, rows, chosen in (*forecasts(report), *tables(report)):
        table = Table(header[0], box=box.SIMPLE_HEAD, show_edge=False)
        for name in header[1:]:
            table.add_column(printable(name), justify="right")
        for row in rows:
            table.add_row(*row, style="bold" if row[0] == chosen else None)
        console.print(f"\n{title}", style="bold")
        console.print(table)

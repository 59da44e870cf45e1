"""`weaver replay` and `weaver plan`, which take a trace through the planner."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from weaver import engines
from weaver.cli import options
from weaver.cli.options import option
from weaver.cli.output import progress, say, show, show_table, warn
from weaver.core.batch import plan_batch
from weaver.core.cuts import EMPTIED
from weaver.core.policies import POLICIES
from weaver.errors import WeaverError, require
from weaver.inputs.items import ASSUMED_TOKENS
from weaver.planner.plan import Decision
from weaver.replay.readers.source import spool, stored
from weaver.replay.report import Report
from weaver.replay.run import assess
from weaver.replay.shapes import TURN_TOKENS
from weaver.replay.tables import explanations, forecasts, summary, tables
from weaver.replay.tally import as_retrieved, planner_for, serve
from weaver.replay.trace import Trace
from weaver.settings import Settings, load

_TraceFile = Annotated[
    Path, typer.Argument(help="Requests, as JSON, CSV, spans or a TREC run; - is standard input.")
]
_Corpus = Annotated[Path | None, typer.Option(help="The chunks' lengths, as JSON or CSV.")]
_SHARED = (
    *options.PLANNING,
    *options.settings("window_tokens", "cache_tokens", "block_size"),
    *options.LAYERS,
    *options.settings("head_tokens", "tail_tokens"),
    option(
        "chunk_tokens",
        int,
        "The length of a chunk that has none.",
        ASSUMED_TOKENS,
        min=1,
        max=10**9,
    ),
    *options.FIELDS,
    option("time_field", str, "Where a row has its time.", metavar="PATH"),
    option("time_format", str, "dmy, mdy, ymd, seconds, days or a strptime pattern."),
)


def _open_trace(
    path: Path, corpus: Path | None, config: Path | None, given: Mapping[str, Any]
) -> Trace:
    settings = load(Settings, config, given)
    if given.get("engine") and settings.url:
        with closing(engines.connect(settings.url)) as server:
            told = server.cache_tokens, server.block_size, server.window
            settings = settings.informed(*told, **server.layers)
    for name in ("sliding_window", "layer_ratio", "retention"):
        if given[name] is not None and settings.layers == "full":
            warn(f"--{name.replace('_', '-')} has no effect here: it needs --layers")
    sizes = given["chunk_tokens"], given["head_tokens"], given["tail_tokens"]
    paths = options.paths_of(given)
    return Trace(path, corpus, settings, *sizes, paths=paths, time_format=given["time_format"])


@options.takes(*_SHARED)
def replay(
    trace: _TraceFile,
    corpus: _Corpus = None,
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
    turn_tokens: Annotated[
        int, typer.Option(min=0, max=10**9, help="Chat history that one turn adds.")
    ] = TURN_TOKENS,
    config: options.Config = None,
    **shared: Any,
) -> None:
    """Say what weaver would save on a trace, from a model of vLLM's prefix cache."""
    own = {"policy": policy, "engine": engine, "input_price": input_price, "replicas": replicas}
    opened = _open_trace(trace, corpus, config, shared | own)
    hosted = opened.settings.rules is not None
    no_best = policy and opened.settings.policy not in ("best", "retrieval")
    for idle, flag, need in (
        (shared["bridge"] and no_best, "--bridge", "the policy best"),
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
    show(report.recommendation[0], bold=True)
    show(f"\n{report.next_step}")
    if report.paste:  # which must not be wrapped
        say("\n".join(["", *report.paste]))
    for title, lines in explanations(report).items():
        show(f"\n{title}", bold=True)
        show("\n".join(lines))
    show(f"\n{summary(report)}")
    for title, header, rows, chosen in (*forecasts(report), *tables(report)):
        show(f"\n{title}", bold=True)
        show_table(header, rows, chosen)


@options.takes(*_SHARED)
def plan(
    trace: _TraceFile,
    corpus: _Corpus = None,
    batch: Annotated[
        bool, typer.Option("--batch", help="Plan all requests at once, and their serving order.")
    ] = False,
    config: options.Config = None,
    **shared: Any,
) -> None:
    """Print the order of each request of a trace, as JSON Lines."""
    opened = _open_trace(trace, corpus, config, shared)
    if shared["bridge"] and (batch or opened.settings.policy != "best"):
        warn("--bridge has no effect here: it needs the policy best, and no --batch")
        opened.settings = opened.settings.but(bridge=0)
    if batch and opened.settings.cuts:
        warn("--excerpt has no effect here: it needs no --batch")
        opened.settings = opened.settings.but(excerpt=1)
    for id_, chunks, decision in (_at_once if batch else _one_by_one)(opened):
        print(json.dumps({"id": id_, **_described(decision, chunks)}))
    for note in opened.notes:
        warn(note)


def _described(decision: Decision, chunks: Sequence[Any]) -> dict[str, Any]:
    sent = [at for at, _ in decision.sent()]
    row = {"chunks": [chunks[at] for at in sent], "cached_tokens": decision.predicted}
    if decision.cuts:
        cuts = {chunks[at]: decision.cuts[at] for at in sent if at in decision.cuts}
        row["excerpts"] = {id_: () if spans == EMPTIED else spans for id_, spans in cuts.items()}
    return row


def _one_by_one(trace: Trace) -> Iterator[tuple[object, Sequence[Any], Decision]]:
    planner = planner_for(trace.settings)
    for row in trace:
        decision = serve(planner, row.request)
        yield row.id, decision.request.items, decision


def _at_once(trace: Trace) -> Iterator[tuple[object, Sequence[Any], Decision]]:
    """The chunks wait on disk, since they may be whole texts."""
    settings = trace.settings
    requests = []
    planner = planner_for(as_retrieved(settings))
    with spool("CREATE TABLE requests (row)") as database:
        for row in trace:
            database.execute("INSERT INTO requests VALUES (?)", [json.dumps([row.id, row.chunks])])
            requests.append(row.without_texts(settings.keep).request)
        for index, order in plan_batch(requests, settings.pin, settings.policy):
            id_, chunks = stored(database, "row", "requests", index + 1)
            yield id_, chunks, serve(planner, requests[index], order)

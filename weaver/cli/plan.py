"""`weaver plan`."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import typer

from weaver.cli import options
from weaver.cli.output import warn
from weaver.core.batch import plan_batch
from weaver.core.cuts import EMPTIED
from weaver.inputs.items import ASSUMED_TOKENS
from weaver.planner.plan import Decision
from weaver.replay.readers.source import spool, stored
from weaver.replay.tally import as_retrieved, planner_for, serve
from weaver.replay.trace import Trace


def plan(
    trace: options.TraceFile,
    corpus: options.Corpus = None,
    batch: Annotated[
        bool, typer.Option("--batch", help="Plan all requests at once, and their serving order.")
    ] = False,
    policy: options.Policy = None,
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
    """Print the order of each request of a trace, as JSON Lines."""
    opened = options.open_trace(locals())
    if bridge and (batch or opened.settings.policy != "best"):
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
    requests, settings = [], trace.settings
    planner = planner_for(as_retrieved(settings))
    with spool("CREATE TABLE requests (row)") as database:
        for row in trace:
            database.execute("INSERT INTO requests VALUES (?)", [json.dumps([row.id, row.chunks])])
            requests.append(row.without_texts(settings.keep).request)
        for index, order in plan_batch(requests, settings.pin, settings.policy):
            id_, chunks = stored(database, "row", "requests", index + 1)
            yield id_, chunks, serve(planner, requests[index], order)

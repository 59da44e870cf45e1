"""`weaver plan`."""

import json
from collections.abc import Iterator
from typing import Annotated

import typer

from weaver.cli import options
from weaver.cli.output import warn
from weaver.core.batch import plan_batch
from weaver.core.request import Request
from weaver.inputs.items import ASSUMED_TOKENS
from weaver.replay.lane import planner_for, serve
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
    window_tokens: options.WindowTokens = None,
    cache_tokens: options.CacheTokens = None,
    block_size: options.BlockSize = None,
    head_tokens: options.HeadTokens = None,
    tail_tokens: options.TailTokens = None,
    chunk_tokens: options.ChunkTokens = ASSUMED_TOKENS,
    config: options.Config = None,
) -> None:
    """Print the order of each request of a trace, as JSON Lines."""
    opened = options.open_trace(locals())
    if bridge and (batch or opened.settings.policy != "best"):
        warn("--bridge has no effect here: it needs the policy best, and no --batch")
        opened.settings = opened.settings.but(bridge=0)
    for id_, request, order in (_at_once if batch else _one_by_one)(opened):
        print(json.dumps({"id": id_, "chunks": [request.items[rank] for rank in order]}))
    for note in opened.notes:
        warn(note)


def _one_by_one(trace: Trace) -> Iterator[tuple[object, Request, list[int]]]:
    planner = planner_for(trace.settings)
    for row in trace:
        decision = serve(planner, row.request)
        yield row.id, decision.request, decision.order


def _at_once(trace: Trace) -> Iterator[tuple[object, Request, list[int]]]:
    rows, settings = list(trace), trace.settings
    for index, order in plan_batch([row.request for row in rows], settings.pin, settings.policy):
        yield rows[index].id, rows[index].request, order

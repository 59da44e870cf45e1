"""One table of traces and policies, with ContextPilot and the ceilings; then bridging, and
the batch's times.

A trace's corpus is the corpus.jsonl beside it. `make savings` installs the peer and runs this.
"""

import argparse
import contextlib
import importlib
import io
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from weaver import Chunk, Weaver
from weaver.core.request import Request
from weaver.replay.run import replay
from weaver.replay.tally import Tally, planner_for
from weaver.replay.trace import Trace
from weaver.settings import Settings

SETTINGS = Settings()
SMALL = Settings(cache_tokens=40_000)
Served = tuple[Request, Sequence[int]]


def numbered(requests: Iterable[Request]) -> list[Request]:
    """Key the chunks by small integers, which is the peer's cheapest input."""
    numbers: dict[int, int] = {}
    return [
        replace(r, keys=[numbers.setdefault(k, len(numbers)) for k in r.keys]) for r in requests
    ]


def as_ranks(request: Request, keys: Sequence[int]) -> Served:
    if sorted(keys) != sorted(request.keys):
        raise ValueError("ContextPilot changed a request's chunks")
    return request, list(map(request.keys.index, keys))


def peer_online(requests: Sequence[Request]) -> Iterator[Served]:
    """0.5.0 fails once a node of its tree has 1,000 children. It then gets a new instance."""
    new = importlib.import_module("contextpilot").ContextPilot
    peer = new()
    for request in requests:
        try:
            (keys,), _ = peer.reorder(list(request.keys))
        except AttributeError:
            peer = new()
            (keys,), _ = peer.reorder(list(request.keys))
        yield as_ranks(request, keys)


def peer_batch(requests: Sequence[Request]) -> tuple[list[Served], float]:
    peer, lists = importlib.import_module("contextpilot").ContextPilot(), [r.keys for r in requests]
    start = time.perf_counter()
    orders, indexes = peer.reorder(lists)
    seconds = time.perf_counter() - start
    return [as_ranks(requests[i], keys) for i, keys in zip(indexes, orders, strict=True)], seconds


def batch_seconds(requests: Sequence[Request]) -> float:
    """Through the public method, with the reading of the items and the predictions."""
    pairs = (zip(request.keys, request.lengths, strict=True) for request in requests)
    items = [[Chunk(id=key, tokens=length) for key, length in some] for some in pairs]
    start = time.perf_counter()
    Weaver().plan_batch(items)
    return time.perf_counter() - start


def served(plan: Iterable[Served]) -> Tally:
    lane = Tally(planner_for(SETTINGS, policy="retrieval"))
    for request, order in plan:
        lane.serve(request, order)
    return lane


def share(value: float) -> str:
    return f"{value:.3f}".replace("0.", ".", 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    columns = [
        *("trace", "`sorted`", "`greedy`", "`best`", "ContextPilot", "`best`, small cache"),
        *("batch", "ContextPilot, batch", "oracle", "spanning tree", "recurrence"),
    ]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    times = ["| trace | requests | `plan_batch` | ContextPilot | ratio |\n|---|---|---|---|---|"]
    bridged = [
        "| trace | `best`, cost | `--bridge 1`: tokens | growth | cost | `--bridge 4`: tokens"
        " | growth | cost |\n" + "|---" * 8 + "|"
    ]
    for path in parser.parse_args().traces:
        name = path.parent.name + path.stem.removeprefix("trace")
        rows = list(Trace(path, path.with_name("corpus.jsonl")))
        report, small = replay(rows, SETTINGS, batch=True), replay(rows, SMALL, policies=())
        requests = numbered(row.request for row in rows)
        baseline = served((request, range(len(request.keys))) for request in requests)
        with contextlib.redirect_stdout(io.StringIO()):
            online = served(peer_online(requests))
            plan, theirs = peer_batch(requests)
        ours, ceilings = batch_seconds(requests), report.ceilings
        figures = [
            *(report.policies[policy].saving for policy in ("sorted", "greedy", "best")),
            online.saving(baseline),
            small.policies["best"].saving,
            report.policies["batch"].saving,
            served(plan).saving(baseline),
            *(ceilings.oracle, ceilings.spanning_tree, ceilings.recurrence),
        ]
        print(f"| {name} | {' | '.join(map(share, figures))} |", flush=True)
        cells = [share(report.policies["best"].cost_saving)]
        for ratio in (1, 4):
            best = replay(rows, Settings(bridge=ratio), policies=()).policies["best"]
            cells += share(best.saving), f"{best.prompt_growth:.2f}", share(best.cost_saving)
        bridged.append(f"| {name} | {' | '.join(cells)} |")
        times.append(
            f"| {name} | {len(rows):,} | {ours:.2f} s | {theirs:.1f} s | {theirs / ours:.0f} |"
        )
    print("", *bridged, "", *times, sep="\n")


if __name__ == "__main__":
    main()

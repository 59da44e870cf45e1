"""The time of `reorder`, beside ContextPilot's. `make bench` installs the peer and runs this."""

import argparse
import contextlib
import importlib
import io
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from eval.workload import overlapping, text, topical
from weaver import Weaver
from weaver.replay.readers import rows

SAMPLE, TURN = 500, 50


def texts(requests: Iterable[list[int]]) -> Iterator[list[str]]:
    return ([text(chunk) for chunk in request] for request in requests)


def weaver_times(
    requests: Iterable[list[int]], bridge: float = 0, kind: Any = Weaver
) -> Iterator[float]:
    """Yield each request's microseconds."""
    reorder = kind(bridge=bridge).reorder
    return timed(partial(reorder, allow=lambda _: True) if bridge else reorder, texts(requests))


def timed(reorder: Callable[[Any], object], requests: Iterable[Any]) -> Iterator[float]:
    for request in requests:
        start = time.perf_counter()
        reorder(request)
        yield 1e6 * (time.perf_counter() - start)


def in_turns(*streams: Iterator[float]) -> list[list[float]]:
    """Sample each stream in short turns, so that all meet the same changes in machine speed."""
    samples: list[list[float]] = [[] for _ in streams]
    for _ in range(SAMPLE // TURN):
        for sample, stream in zip(samples, streams, strict=True):
            sample += islice(stream, TURN)
    return samples


def after(history: int, times: Iterator[float]) -> Iterator[float]:
    deque(islice(times, history), maxlen=0)
    return times


def beside_peer(name: str, requests: list[list[int]], history: int) -> None:
    """The peer runs on the same texts as weaver, and on integer ids, its cheapest input."""
    peer = importlib.import_module("contextpilot").ContextPilot
    ours = after(history, weaver_times(requests))
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            peers = [after(history, timed(peer().reorder, r)) for r in (requests, texts(requests))]
            our, on_ids, on_texts = map(median, in_turns(ours, *peers))
        cells = [f"{our:.0f}", *(f"{t:,.0f} ({t / our:.0f} times)" for t in (on_texts, on_ids))]
    except AttributeError:  # 0.5.0 fails once a node of its tree has 1,000 children
        cells = [f"{median(islice(ours, SAMPLE)):.0f}", "", "raises AttributeError"]
    print(f"| {name} | {history:,} | {' | '.join(cells)} |", flush=True)


def against_first(title: str, streams: dict[str, Iterator[float]]) -> None:
    print(f"\n| {title} | median, µs | p99, µs | times the first row |\n|---|---|---|---|")
    samples = in_turns(*streams.values())
    for name, sample in zip(streams, samples, strict=True):
        middle, p99 = median(sample), quantiles(sample, n=100)[-1]
        print(f"| {name} | {middle:,.0f} | {p99:,.0f} | {middle / median(samples[0]):.2f} |")


def with_bridges(traffic: dict[str, list[list[int]]]) -> None:
    print("\n| traffic | no bridge, µs | `bridge=1` | `bridge=4` |\n|---|---|---|---|")
    for name, requests in traffic.items():
        streams = (after(1_000, weaver_times(requests, ratio)) for ratio in (0, 1, 4))
        plain, *others = map(median, in_turns(*streams))
        cells = " | ".join(f"{t:.0f} ({t / plain:.1f} times)" for t in others)
        print(f"| {name} | {plain:.0f} | {cells} |", flush=True)


def with_baseline(requests: list[list[int]]) -> None:
    kinds = {"off": Weaver, "on": partial(Weaver, baseline=True)}
    streams = {
        name: after(1_000, weaver_times(requests, kind=kind)) for name, kind in kinds.items()
    }
    against_first("`baseline`", streams)


def with_excerpts(traces: Iterable[Path]) -> None:
    """This needs real sentences, so it takes the traces whose corpus has text."""
    print("\n| traffic | whole, µs | `excerpt=0.3`, µs | `auto`, µs |\n|---|---|---|---|")
    for trace in traces:
        corpus = {row["id"]: row.get("text") for _, row in rows(trace.with_name("corpus.jsonl"))}
        asked: list[Any] = [
            (r.get("query"), [corpus[c] for c in r["chunks"]]) for _, r in rows(trace)
        ]
        if all(query and all(found) for query, found in asked):
            weavers = Weaver(), Weaver(excerpt=0.3), Weaver(excerpt="auto")
            streams = (after(3_000, _asking(weaver, asked)) for weaver in weavers)
            cells = " | ".join(f"{median(times):.0f}" for times in in_turns(*streams))
            print(f"| {trace.parent.name}/{trace.stem} | {cells} |", flush=True)


def _asking(weaver: Weaver, asked: list[tuple[str, list[str]]]) -> Iterator[float]:
    return timed(lambda each: weaver.reorder(each[1], query=each[0]), cycle(asked))


def read(trace: Path) -> list[list[int]]:
    numbers: dict[str, int] = {}
    requests = (row["chunks"] for _, row in rows(trace))
    return [[numbers.setdefault(chunk, len(numbers)) for chunk in each] for each in requests]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path, help="traces of 1,500 requests or more")
    traces = parser.parse_args().traces

    print("| traffic | history | weaver, µs | ContextPilot, µs | ContextPilot on ids, µs |")
    print("|---|---|---|---|---|")
    for trace in traces:
        beside_peer(f"{trace.parent.name}/{trace.stem}", read(trace), 1_000)
    for history in (1_000, 10_000):
        beside_peer("generated", list(islice(topical(5, 10), history + SAMPLE)), history)

    traffic = {f"{trace.parent.name}/{trace.stem}": read(trace) for trace in traces}
    with_bridges(traffic | {"generated": list(islice(topical(5, 10), 1_000 + SAMPLE))})

    with_baseline(list(islice(topical(5, 10), 1_000 + SAMPLE)))

    with_excerpts(traces)

    marks = (10_000, 100_000, 1_000_000)
    against_first("history", {f"{n:,}": after(n, weaver_times(topical(5, 10))) for n in marks})
    cases = {"10": topical(10, 10)}
    cases |= {f"100 of {pool}": overlapping(100, pool) for pool in (100, 101, 105, 120, 200)}
    against_first("chunks", {name: after(4_000, weaver_times(c)) for name, c in cases.items()})


if __name__ == "__main__":
    main()

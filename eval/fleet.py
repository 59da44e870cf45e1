"""Workers over a store, against one process; and the requests a second that each part takes.

With --engines, it instead compares the ways to choose between real replicas.
"""

import argparse
import multiprocessing
import secrets
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from statistics import fmean, median, quantiles
from typing import Any

import redis

from eval.savings import served, share
from eval.workload import by_article, topical
from weaver import Chunk, Weaver
from weaver.api import runtime_of
from weaver.engines.discovery import discover
from weaver.engines.protocol import Usage
from weaver.prompt import PromptBuilder
from weaver.rag.comparison import UNAFFECTED
from weaver.replay.readers import rows
from weaver.replay.trace import Trace
from weaver.store import entries

Items = list[Chunk]


def fresh(store: str, **settings: Any) -> Weaver:
    settings["store"] = store
    return Weaver(**UNAFFECTED | settings)


def work(store: str, turns: list[tuple[float, Items]]) -> list[list[Any]]:
    """Plan each request at its time."""
    orders = []
    with closing(fresh(store)) as weaver:
        for due, items in turns:
            time.sleep(max(due - time.time(), 0))
            weaver.record(plan := weaver.plan(items))
            orders.append(plan.order)
    return orders


def savings(path: Path, store: str, workers: int, rate: float) -> None:
    requests = [row.request for row in Trace(path, path.with_name("corpus.jsonl"))]
    items = [[Chunk(None, *pair) for pair in zip(r.keys, r.lengths, strict=True)] for r in requests]
    baseline = served((request, range(len(request.keys))) for request in requests)
    print(f"| at {rate:g} requests a second | saving | of one process's |\n|---|---|---|")
    cases = {
        "one process": (1, ""),
        f"{workers} workers and a store": (workers, f"{store}?name={secrets.token_hex(4)}"),
        f"{workers} workers alone": (workers, ""),
    }
    figures = []
    for name, (count, url) in cases.items():
        start = time.time() + 10  # by when they have all started
        turns = [(start + n / rate if url else 0, some) for n, some in enumerate(items)]
        with multiprocessing.get_context("spawn").Pool(count) as pool:
            parts = pool.starmap(work, [(url, turns[n::count]) for n in range(count)], 1)
        orders = (parts[n % count][n // count] for n in range(len(requests)))
        figures.append(served(zip(requests, orders, strict=True)).saving(baseline))
        print(f"| {name} | {share(figures[-1])} | {figures[-1] / figures[0]:.1%} |", flush=True)


def rates(store: str, size: int = 10_000) -> None:
    requests = [[Chunk(id=n) for n in some] for some in islice(topical(5, 10), size)]
    url, seconds = f"{store}?name={(name := secrets.token_hex(4))}", {}
    for title, weaver in (
        ("a worker plans, alone", fresh("")),
        ("a worker plans, alone, over 64 replicas", fresh("", replicas=64)),
        ("a worker plans and publishes", fresh(url)),
    ):
        start = time.perf_counter()
        for items in requests:
            weaver.reorder(items)
        weaver.close()
        seconds[title] = time.perf_counter() - start
    start, weaver = time.perf_counter(), fresh(url)
    while not runtime_of(weaver).store.current:
        time.sleep(0.01)
    seconds["a worker reads and applies others' records"] = time.perf_counter() - start

    delays = []
    with closing(weaver), closing(fresh(url)) as other:
        for number in range(300):
            time.sleep(0.01)
            items, start = [Chunk(id=f"new {number}")], time.perf_counter()
            weaver.reorder(items)
            while other.plan(items).cached_tokens < 200:
                time.sleep(0.0001)
            delays.append(1000 * (time.perf_counter() - start))

    client: Any = redis.Redis.from_url(store)
    key = f"weaver:{entries.FORMAT_VERSION}:{name}"
    stored, before = client.xrange(key, count=size), client.info("cpu")
    for _, fields in stored:  # one at a time, as from many workers
        client.xadd(key, fields, maxlen=size)
    after = client.info("cpu")
    used = sum(after[n] - before[n] for n in ("used_cpu_sys", "used_cpu_user"))
    seconds["the store takes records, on one core"] = used * size / len(stored)
    print("\n| | requests a second |\n|---|---|")
    for title, taken in seconds.items():
        print(f"| {title} | {size / taken:,.0f} |")
    slow = quantiles(delays, n=100)[-1]
    print(f"\nTo another worker: median {median(delays):.1f} ms, p99 {slow:.1f} ms")
    print(f"The stream takes {client.memory_usage(key, 0) / 1e6:.1f} MB")


def real(path: Path, urls: Sequence[str], count: int) -> None:
    texts = {row["id"]: row["text"] for _, row in rows(path.with_name("corpus.jsonl"))}
    asked = [row for article in by_article(path) for row in article][:count]
    ways = {
        "retrieval, round robin": fresh("", engine=urls[0], policy="retrieval"),
        "round robin": fresh("", engine=urls[0]),
        "joint": fresh("", engine=urls[0], replicas=urls),
    }
    results: dict[str, list[tuple[str, Usage]]] = {name: [] for name in ways}
    with ExitStack() as stack:
        engines = {url: stack.enter_context(closing(discover(url))) for url in urls}
        for number, row in enumerate(asked):
            found = [texts[chunk] for chunk in row["chunks"][:3]]
            for name, weaver in ways.items():
                prompt = PromptBuilder(weaver).build(found, row["query"], scope=name)
                weaver.record(prompt.plan)
                url, salt = prompt.plan.replica or urls[number % len(urls)], weaver.cache_salt(name)
                events = engines[url].stream(prompt.messages, max_tokens=1, cache_salt=salt)
                results[name] += ((url, each) for each in events if isinstance(each, Usage))
    print("| way | tokens computed | mean first token, s | requests a replica |\n|---|---|---|---|")
    for name, pairs in results.items():
        computed = sum((u.prompt_tokens or 0) - (u.cached_tokens or 0) for _, u in pairs)
        loads = " and ".join(str(sum(url == each for each, _ in pairs)) for url in urls)
        seconds = fmean(usage.first_token_seconds for _, usage in pairs)
        print(f"| {name} | {computed:,} | {seconds:.2f} | {loads} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="with its corpus.jsonl beside it")
    parser.add_argument("--store", default="redis://127.0.0.1:6379", help="a server of your own")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--rate", type=float, default=200, help="requests a second, in all")
    parser.add_argument("--engines", nargs="+", metavar="URL")
    parser.add_argument("--requests", type=int, default=60, help="for those, from a SQuAD trace")
    args = parser.parse_args()
    if args.engines:
        real(args.trace, args.engines, args.requests)
    else:
        savings(args.trace, args.store, args.workers, args.rate)
        rates(args.store)


if __name__ == "__main__":
    main()

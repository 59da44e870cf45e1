"""The share of the oracle's gain that each policy reaches, on a trace or CacheWeaver's workload.

The tokens are simulated. With --engine, the requests also go to a vLLM server that was started
with --enable-prompt-tokens-details, and the times to the first token are measured.
"""

import argparse
import random
import secrets
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from statistics import mean, median

from eval import arguments
from eval.permutations import MOST_PERMUTED, Permuting
from weaver.core.request import Request
from weaver.engines.discovery import VllmServer, discover
from weaver.engines.protocol import Usage
from weaver.errors import WeaverError
from weaver.formats import read_usage
from weaver.planner.planner import Planner
from weaver.replay.tally import Histogram, Tally, charge, planner_for, serve
from weaver.replay.trace import Trace
from weaver.settings import Settings, load

UNCACHED = "uncached"
ARMS = (UNCACHED, "sorted", "retrieval", "greedy", "best", "oracle")


def planner_of(arm: str, settings: Settings) -> Planner:
    policy = "retrieval" if arm == UNCACHED else arm
    planner = planner_for(
        settings, policy=policy, bridge=0, pin=settings.pin * (arm != "retrieval")
    )
    if arm == "oracle":
        planner.state.cluster.replicas[0].policy = Permuting()
    return planner


def papers_workload(seed: int, k: int, head: int, tail: int) -> Iterator[Request]:
    """Yield bursts of 10 queries, each burst in one of 50 regions of 2k documents of 200 tokens.

    A query opens with the first three fifths of the one before it, and draws the rest from the
    region. The paper has k = 5.
    """
    rng = random.Random(seed)
    while True:
        start, keys = 2 * k * rng.randrange(50), list[int]()
        for _ in range(10):
            keys = keys[: 3 * k // 5]
            others = [key for key in range(start, start + 2 * k) if key not in keys]
            keys += rng.sample(others, k - len(keys))
            yield Request((None, None), keys, [200] * k, [None] * k, keys, head, tail)


def simulate(requests: Sequence[Request], arm: str, settings: Settings) -> list[int]:
    """Return the tokens that each request computes."""
    if arm == UNCACHED:
        return [request.prompt_tokens for request in requests]
    return Tally(planner_of(arm, settings)).run(requests)


@dataclass
class Measured:
    milliseconds: list[float] = field(default_factory=list)
    computed: list[int] = field(default_factory=list)  # by the engine's report
    simulated: list[int] = field(default_factory=list)


def token_ids(request: Request, order: Sequence[int], number: int) -> list[int]:
    """Make a prompt of just the request's lengths. Which tokens they are does not affect time."""
    chunks = ((request.keys[rank], request.lengths[rank]) for rank in order)
    parts = [("head", request.head), *request.history, *chunks, (f"tail {number}", request.tail)]
    vocabulary = range(1000, 20_000)
    return [id_ for key, n in parts for id_ in random.Random(str(key)).choices(vocabulary, k=n)]


def prefill(engine: VllmServer, ids: list[int], salt: str) -> Usage:
    """Time the first token of a prompt that is given in tokens, with no chat template."""
    body = {"model": engine.model, "prompt": ids, "max_tokens": 1, "cache_salt": salt}
    start = time.perf_counter()
    reply = engine.http.post("v1/completions", body)
    return Usage(*read_usage(reply), time.perf_counter() - start)


def measure(
    engine: VllmServer, requests: Sequence[Request], arms: Sequence[str], settings: Settings
) -> dict[str, Measured]:
    """Send each request in each arm. Salts keep the arms apart, in the one cache that they share.

    They take turns, in a rotating order, so that all meet the same changes in machine speed.
    """
    told = {"cache_tokens": engine.cache_tokens, "block_size": engine.block_size}
    settings = settings.but(**{name: value for name, value in told.items() if value})
    planners = {arm: planner_of(arm, settings) for arm in arms}
    first, *others = (planner.state.cluster.replicas[0] for planner in planners.values())
    for replica in others:
        replica.cache = first.cache
    run, results = secrets.token_hex(8), {arm: Measured() for arm in arms}
    prefill(engine, token_ids(requests[0], (), -1), run)  # a first call is slow
    for number, original in enumerate(requests):
        turn = number % len(arms)
        for arm in (*arms[turn:], *arms[:turn]):
            if arm == UNCACHED and number % 5:  # it is the dearest arm, and varies least
                continue
            salt = f"{run} {arm} {number if arm == UNCACHED else hash(original.context)}"
            request = replace(original, context=(salt, None))
            decision = serve(planners[arm], request)
            results[arm].simulated.append(charge(planners[arm], decision).computed)
            usage = prefill(engine, token_ids(request, decision.order, number), salt)
            if usage.cached_tokens is None:
                raise WeaverError("no cached tokens reported: add --enable-prompt-tokens-details")
            results[arm].computed.append(request.prompt_tokens - usage.cached_tokens)
            results[arm].milliseconds.append(1000 * usage.first_token_seconds)
        print(f"\r{number + 1} of {len(requests)}", end="", file=sys.stderr, flush=True)
    print(file=sys.stderr)
    return results


def gap_table(title: str, costs: Mapping[str, Sequence[float]]) -> str:
    """A policy's share is its gain on retrieval order, over the oracle's. It can pass 100%."""
    lines = [
        f"| {title} | mean | median | p95 | share of the oracle's gain, mean | median |",
        "|---|---|---|---|---|---|",
    ]
    for arm, values in costs.items():
        p95 = Histogram(map(round, values)).percentile(0.95)
        cells = [f"{figure:,.0f}" for figure in (mean(values), median(values), p95)]
        for middle in (mean, median):
            before, after = (middle(costs.get(name, [0])) for name in ("retrieval", "oracle"))
            known = after and before > after and arm != UNCACHED
            cells.append(f"{(before - middle(values)) / (before - after):.1%}" if known else "")
        lines.append(f"| {arm} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def agreement(results: Mapping[str, Measured]) -> str:
    pairs = [p for arm in results.values() for p in zip(arm.simulated, arm.computed, strict=True)]
    simulated, reported = map(sum, zip(*pairs, strict=True))
    return (
        f"The cache model gave the engine's own figure for {sum(a == b for a, b in pairs):,} of"
        f" {len(pairs):,} requests: in all, {simulated:,} tokens computed against {reported:,}."
    )


def run(args: argparse.Namespace) -> None:
    names = ("cache_tokens", "block_size", "head_tokens", "tail_tokens", "pin")
    settings = load(Settings, None, {name: getattr(args, name) for name in names})
    if args.trace:
        trace = Trace(
            args.trace, args.corpus, settings, head=args.head_tokens, tail=args.tail_tokens
        )
        requests = [row.request for row in islice(trace, args.requests)]
        print(*trace.notes, sep="\n", file=sys.stderr)
    else:
        stream = papers_workload(args.seed, args.k, settings.head_tokens, settings.tail_tokens)
        requests = list(islice(stream, args.requests or 200))
    searched = sum(len(request.keys) - settings.pin > MOST_PERMUTED for request in requests)
    how = "The oracle tried every permutation"
    if searched:
        how = f"Past {MOST_PERMUTED} chunks permutations are too many, so for {searched:,} requests"
        how += " the oracle used the exact search"
    print(f"{len(requests):,} requests. {how}.\n")
    arms = list(dict.fromkeys(args.policy or ARMS))
    offline = [arm for arm in ARMS if arm in (*arms, "retrieval", "oracle")]
    print(
        gap_table(
            "tokens computed, simulated", {a: simulate(requests, a, settings) for a in offline}
        )
    )
    if args.engine:
        start = time.monotonic()
        with closing(discover(args.engine)) as engine:
            if not isinstance(engine, VllmServer):
                raise WeaverError("--engine should be the URL of a vLLM server")
            results = measure(engine, requests, arms, settings)
        print(
            f"{engine.model}; blocks of {engine.block_size}; {engine.cache_tokens} tokens of cache,"
            f" shared by the arms; {(time.monotonic() - start) / 60:.0f} minutes.\n"
        )
        print(
            gap_table("first token, ms, measured", {a: r.milliseconds for a, r in results.items()})
        )
        print(gap_table("tokens computed, reported", {a: r.computed for a, r in results.items()}))
        print(agreement(results))


def main(given: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", nargs="?", type=Path, help="without one, the paper's workload")
    parser.add_argument("--corpus", type=Path)
    parser.add_argument("--engine", metavar="URL")
    parser.add_argument(
        "--policy", action="append", choices=ARMS, help="measure only these; repeat it"
    )
    parser.add_argument(
        "--requests", type=arguments.positive, help="the whole trace, or the paper's 200"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the paper's workload")
    parser.add_argument("-k", type=arguments.positive, default=5, help="its documents a query")
    for name in ("cache-tokens", "block-size", "head-tokens", "tail-tokens", "pin"):
        parser.add_argument(f"--{name}", type=int)
    arguments.run(parser, run, given)


if __name__ == "__main__":
    main()

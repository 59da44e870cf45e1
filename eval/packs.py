"""What packs add to bridging, simulated. A trace's corpus is the corpus.jsonl beside it.

Each cell has the saving on the requests, the saving once the packs' own tokens are paid for, the
growth of the prompts, and the saving under the default cost model, with the packs paid for.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from eval.savings import share
from weaver import Chunk, Weaver
from weaver.core.spec import Cost
from weaver.rag.comparison import UNAFFECTED
from weaver.replay.trace import Trace

Requests = Sequence[list[Chunk]]
REFRESH = 100
"""Requests after which the packs are sent again, which keeps them cached at almost no cost."""
USUAL: dict[str, Any] = {"policy": "best", "bridge": 4}
VAST: dict[str, Any] = USUAL | {"bridge": 256, "window_tokens": 400_000, "cached_price": 0}


def serve(
    requests: Requests, settings: dict[str, Any], past: Requests = (), tokens: int = 0, at: int = 0
) -> tuple[int, int, int, float]:
    """Return the requests' tokens computed and sent, the packs' computed, and the whole cost."""
    weaver, price = Weaver(**UNAFFECTED | settings), Cost()
    packs = weaver.choose_packs(past, tokens=tokens)[::-1]
    totals, cost = {True: [0, 0], False: [0, 0]}, 0.0
    for number, request in enumerate(requests):
        due = number >= at and (number - at) % REFRESH == 0
        for items in (*(packs if due else ()), request):
            plan = weaver.plan(items, allow=items is request)
            weaver.record(plan)
            sent = 64 + sum(chunk.tokens or 0 for chunk in plan.chunks) + 48
            totals[items is request][0] += sent - plan.cached_tokens
            totals[items is request][1] += sent
            cost += price(sent, plan.cached_tokens)
    return totals[True][0], totals[True][1], totals[False][0], cost


def cases(requests: Requests) -> dict[str, tuple[Any, ...]]:
    start, half = len(requests) // 6, len(requests) // 2
    restarted = requests[half : half + 300]
    return {
        "no packs": (requests, USUAL),
        "packs from the first sixth, warmed then": (
            requests,
            USUAL,
            requests[:start],
            100_000,
            start,
        ),
        "packs from the whole trace, with hindsight": (requests, USUAL, requests, 200_000),
        "300 requests after a restart, no packs": (restarted, USUAL),
        "the same, with packs from before it": (restarted, USUAL, requests[:half], 200_000),
        "vast prompts, no packs": (requests, VAST),
        "vast prompts, packs from the first sixth": (
            requests,
            VAST,
            requests[:start],
            300_000,
            start,
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    paths = parser.parse_args().traces
    table: dict[str, list[str]] = {}
    for path in paths:
        rows = (row.request for row in Trace(path, path.with_name("corpus.jsonl")))
        requests = [
            [Chunk(id=k, tokens=n) for k, n in zip(r.keys, r.lengths, strict=True)] for r in rows
        ]
        for name, case in cases(requests).items():
            before, plain, _, price = serve(case[0], {"policy": "retrieval"})
            computed, sent, warming, cost = serve(*case)
            figures = (share(1 - n / before) for n in (computed, computed + warming))
            cell = f"{', '.join(figures)}; {sent / plain:.1f} times; {share(1 - cost / price)}"
            table.setdefault(name, []).append(cell)
    print(f"| | {' | '.join(path.parent.name for path in paths)} |\n{'|---' * (len(paths) + 1)}|")
    for name, cells in table.items():
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

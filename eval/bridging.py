"""Retrieval order, `best` and bridging on a real engine, beside the cost model's predictions.

The engine is timed first, and the `bridge` arm uses those prices. The arms take turns.

For docs/results/benchmarks.md, vLLM ran in float32 with blocks of 32, and answers had 12 tokens.
"""

import math
from collections.abc import Sequence
from contextlib import closing
from statistics import fmean, stdev

from eval import arguments
from eval.workload import by_article
from weaver.engines import connect
from weaver.engines.probe import Prices, probe
from weaver.rag.answer import Answer
from weaver.rag.comparison import Comparison
from weaver.replay.readers import rows
from weaver.settings import Settings


def predicted(answer: Answer, prices: Prices, steps: int) -> float:
    """Seconds to the token after `steps` more, from the prompt's length and weaver's prediction."""
    cost = Settings(**prices.settings, answer_tokens=steps).cost
    units = cost(answer.usage.prompt_tokens or 0, answer.prompt.plan.cached_tokens)
    return prices.token_seconds * units + steps * prices.step_seconds


def difference(new: Sequence[float], old: Sequence[float]) -> str:
    """The change in the mean, with a 95% interval from the paired differences."""
    each = [(a - b) / fmean(old) for a, b in zip(new, old, strict=True)]
    return f"{fmean(each):+.1%} ± {1.96 * stdev(each) / math.sqrt(len(each)):.1%}"


def main() -> None:
    parser = arguments.with_texts(__doc__, engine="http://127.0.0.1:8000")
    parser.add_argument("--requests", type=int, default=60, help="taken article by article")
    parser.add_argument("--bridge", type=float, default=1)
    parser.add_argument("--max-tokens", type=int, default=12)
    args = parser.parse_args()
    texts = {row["id"]: row["text"] for _, row in rows(args.corpus)}
    asked = [row for article in by_article(args.trace) for row in article][: args.requests]
    with closing(connect(args.engine)) as engine:
        prices = probe(engine)
        print(f"{engine.model}: {prices}", flush=True)
        own = {"policy": "best", "bridge": args.bridge, "answer_tokens": args.max_tokens}
        comparison = Comparison(engine, args.max_tokens, {"bridge": own | prices.settings})
        for row in asked:
            comparison.serve(row["query"], [texts[chunk] for chunk in row["chunks"]])
        steps = {
            arm: [max(engine.count(answer.text) - 1, 0) for answer in answers]
            for arm, answers in comparison.results.items()
        }

    print(
        "| arm | bridged | prompt tokens | computed | first token, s | predicted"
        " | whole answer, s | predicted |\n|---|---|---|---|---|---|---|---|"
    )
    times = {}
    for arm, answers in comparison.results.items():
        first, whole = times[arm] = (
            [answer.usage.first_token_seconds for answer in answers],
            [answer.seconds for answer in answers],
        )
        figures = comparison.figures(arm)
        seconds = (
            fmean(first),
            fmean(predicted(answer, prices, 0) for answer in answers),
            fmean(whole),
            fmean(predicted(a, prices, n) for a, n in zip(answers, steps[arm], strict=True)),
        )
        cells = [
            f"{sum(bool(answer.prompt.plan.added) for answer in answers)} of {len(answers)}",
            *(f"{figures[name]:,}" for name in ("prompt tokens", "computed tokens")),
            *(f"{value:.2f}" for value in seconds),
        ]
        print(f"| {arm} | {' | '.join(cells)} |")
    for new, old in (("best", "retrieval"), ("bridge", "best")):
        first_change, whole_change = map(difference, times[new], times[old])
        print(f"{new} against {old}: first token {first_change}; whole answer {whole_change}")


if __name__ == "__main__":
    main()

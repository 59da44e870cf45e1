"""What order, bridges, spares and excerpts do to the answers: `weaver quality`, with more arms.

Each row of the trace has a `query`, its `answers` and five or more `chunks`. Those past the fifth
are used only as spares.

The readers run in float32, greedily, on the prompt builder's whole prompt. Labels are left out,
since flan-t5 may give one of six digits as its answer. Intervals are by Bonett and Price's method.
For the answers under excerpts in docs/results/quality.md, with each set left out of training:

    python -m eval.train DATA --left-out models
    python -m eval.quality TRACE CORPUS --model google/flan-t5-small --arm excerpt=auto
        --trees models/SET.json --questions N
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import torch

from eval import arguments
from eval.arms import Answers, Result, summarise
from eval.reader import Reader
from weaver.cli.output import quiet_models
from weaver.excerpts.features import Trees, shipped
from weaver.quality.prompts import AS_RETRIEVED, Treatment, build
from weaver.quality.scoring import Paired
from weaver.replay.trace import Trace

FIRST, SMALLER = "retrieval order", "top 3"
ARMS = {
    FIRST: Treatment(AS_RETRIEVED, 5),
    "`best`": Treatment({}, 5),
    "`bridge=1`": Treatment({"bridge": 1}, 5),
    "`keep=5`": Treatment({"keep": 5}),
    "`excerpt=auto`": Treatment({"excerpt": "auto"}, 5),
    "`excerpt=0.3`": Treatment({"excerpt": 0.3}, 5),
    "`excerpt=auto, bridge=1`": Treatment({"excerpt": "auto", "bridge": 1}, 5),
    SMALLER: Treatment({}, 3),
}


def table(results: Sequence[Result], first: str, arms: Sequence[str]) -> str:
    def cell(score: Paired | None, arm: str) -> str:
        if score is None:
            return ""
        return f"{100 * score.before:.1f}" if arm == first else score.difference()

    lines = [
        "| arm | saving | prompts changed | F1 | adjusted F1 | exact match |",
        "|---" * 6 + "|",
    ]
    for arm in first, *(arm for arm in arms if arm != first):
        s = summarise(results, first, arm)
        scores = " | ".join(cell(score, arm) for score in (s.f1, s.adjusted_f1, s.exact_match))
        lines.append(f"| {arm} | {s.predicted_saving:z.0%} | {s.prompts_changed} | {scores} |")
    return "\n".join(lines)


def run(args: argparse.Namespace) -> None:
    names = [arm for arm in ARMS if arm == FIRST or not args.arm or arm.strip("`") in args.arm]
    trees = Trees(json.loads(args.trees.read_bytes())) if args.trees else shipped()
    with mock.patch("weaver.excerpts.cutter.shipped", return_value=trees):
        trace = Trace(args.trace, args.corpus, with_texts=True)
        asked = build(trace, {arm: ARMS[arm] for arm in names}, args.questions)
    quiet_models()
    answers = Answers(Reader(args.model).answer, args.model, args.resume)
    results: list[Result] = []
    try:
        for result in answers.to_all(asked, args.parallel):
            results.append(result)
            print(f"\r{len(results)} of {len(asked)}", end="", file=sys.stderr, flush=True)
    finally:  # an interrupted run still reports what it has
        if results:
            print(f"\n{len(results)} questions, {args.model}\n\n{table(results, FIRST, names)}")
        if results and SMALLER in names:
            print(f"\n{table(results, SMALLER, [arm for arm in names if 'excerpt' in arm])}")


def main(given: Sequence[str] | None = None) -> None:
    parser, positive = arguments.with_texts(__doc__), arguments.positive
    parser.add_argument("--model", default="google/flan-t5-base", help="one of the T5 family")
    parser.add_argument("--questions", type=positive, default=500, help="the trace's last so many")
    arms = [arm.strip("`") for arm in ARMS]
    parser.add_argument("--arm", action="append", choices=arms, help="by default, all")
    parser.add_argument("--trees", type=Path, help="a model from eval.train, for the excerpts")
    parser.add_argument("--resume", type=Path, help="keeps the answers, so none is asked twice")
    parser.add_argument("--parallel", type=positive, default=1, help="questions at once")
    arguments.run(parser, run, given)


if __name__ == "__main__":
    torch.set_num_threads(1)  # a core for each of --parallel is faster than all for one prompt
    main()

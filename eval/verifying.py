"""`verify` with a real model as reader and judge: on a harsh cut, and on a change of order.

The questions are those of `eval.steps`. One in five has its answer below the top passage.
"""

import argparse
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import httpx

from eval import arguments, steps
from eval.applications.engine import CHAT, Json, listening
from weaver.adapters.client import Middleware
from weaver.planner.stats import Stats

ARMS: dict[str, Mapping[str, Any]] = {"keep=1": {"keep": 1, "cache_tokens": 1}, "order": {}}
"""With no cache, no spare is ever sent."""


def checked(
    engine: steps.Engine, asked: Sequence[steps.Question], count: int, settings: Mapping[str, Any]
) -> Stats:
    """Go on until a step is stopped, or for `count` checks."""
    application = steps.single(steps.FIRST, ranked=False)
    weaver = Middleware(**steps.BY_ID, **settings, verify=1)
    live: list[Json] = []

    def answer(route: str, body: Json) -> Json:
        """Only a check's calls have `stream`. The client's own reply is not read."""
        if "stream" in body:
            return engine(route, body)
        live.append(body)
        return {"choices": [{"index": 0, "message": steps.said("assistant", "Yes.")}]}

    with listening(answer) as url, closing(weaver), weaver.wrap(httpx.Client(timeout=600)) as http:
        for place, question in enumerate(asked):
            body = application(question, question)[0].body(place)
            if place < steps.WARM_UP or question.gold is None:
                http.post(url + CHAT, json=body | {"background": True})  # so it is not checked
                continue
            before = ended(weaver.stats())
            http.post(url + CHAT, json=body).raise_for_status()
            while live[-1] != body and ended(weaver.stats()) == before:
                time.sleep(0.1)
            if weaver.stats().stopped or ended(weaver.stats()) == count:
                break
        return weaver.stats()


def ended(stats: Stats) -> int:
    return stats.checks + stats.checks_unjudged


def run(args: argparse.Namespace) -> None:
    asked = steps.questions(args.trace, args.corpus)
    engine = steps.Engine(args.engine, args.log)
    print("| arm | checks | worse | better | unjudged | planted, seen | stopped |")
    print("|---" * 7 + "|")
    for name in args.arm or ARMS:
        found = checked(engine, asked, args.checks, {**ARMS[name], "judge": args.judge})
        counts = found.checks, found.checks_worse, found.checks_better, found.checks_unjudged
        planted = f"{found.planted}, {found.planted_seen}"
        cells = name, *map(str, counts), planted, " ".join(found.stopped) or "nothing"
        print(f"| {' | '.join(cells)} |", flush=True)


def main(given: Sequence[str] | None = None) -> None:
    parser = arguments.with_texts(__doc__, "http://127.0.0.1:8080")
    parser.add_argument("--arm", action="append", choices=ARMS, help="by default, both")
    parser.add_argument("--checks", type=arguments.positive, default=150, help="at most")
    parser.add_argument("--judge", help="MODULE:FUNCTION; by default the model")
    parser.add_argument("--log", type=Path, help="keeps one model's replies, to resume a run")
    arguments.run(parser, run, given)


if __name__ == "__main__":
    main()

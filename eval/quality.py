"""Does the order, a bridge, a preloaded corpus or approximate KV change the answers?

Each row of the trace has a `query`, its `answers` and the retrieved `chunks`, and the corpus has
their `text`. Every question is put in every arm. The figures are paired differences from the
retriever's order, with 95% intervals.
"""

import argparse
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from eval import arguments, report, scoring
from eval.likelihood import likelihood
from eval.questions import Built, Question, prompts, read
from weaver.cli.output import quiet_models
from weaver.engines import DEFAULT_MODEL, connect
from weaver.engines.protocol import Engine
from weaver.errors import WeaverError

Judge = Callable[[Question, Mapping[str, Built]], report.Result]


def ask(
    engine: Engine, max_tokens: int, question: Question, built: Mapping[str, Built]
) -> report.Result:
    seen: dict[str, dict[str, Any]] = {}
    for each in built.values():
        messages = each.prompt.messages
        if repr(messages) not in seen:  # equal prompts give equal answers
            events = engine.stream(messages, max_tokens=max_tokens)
            answer = "".join(event for event in events if isinstance(event, str))
            score = likelihood(engine, messages, question.answers[0])
            seen[repr(messages)] = scoring.scores(answer, question.answers, score)
    return {
        arm: seen[repr(each.prompt.messages)] | {"changed": each.changed}
        for arm, each in built.items()
    }


def comparing(engine: Engine, args: argparse.Namespace) -> Judge:
    from eval.comparison import Comparison
    from weaver.engines.embedded import EmbeddedEngine

    assert isinstance(engine, EmbeddedEngine)
    return Comparison(engine, args.auxiliary, args.cache_tokens, args.max_tokens).judge


def run(args: argparse.Namespace) -> None:
    if args.baselines and args.engine != "embedded":
        raise WeaverError("--baselines works on the model's tensors, so it needs --engine embedded")
    asked, texts = read(args.trace, args.corpus, args.k)
    if not (asked := [q for q in asked if not args.document or q.document in args.document]):
        raise WeaverError("no question has its gold chunk in those documents")
    settings = {}
    if args.baselines:  # weaver's tree and the real caches start cold together
        asked, settings = asked[-args.questions :], {"cache_tokens": args.cache_tokens}
    quiet_models()
    results: list[report.Result] = []
    with closing(connect(args.engine, args.model)) as engine:
        judge = comparing(engine, args) if args.baselines else partial(ask, engine, args.max_tokens)
        try:
            for question, built in prompts(engine, asked, texts, args.questions, **settings):
                results.append(judge(question, built))
                if args.answers:
                    row = {"query": question.query, "arms": results[-1]}
                    print(json.dumps(row), file=args.answers, flush=True)
                print(f"\r{len(results)} questions", end="", file=sys.stderr, flush=True)
        finally:  # an interrupted run still reports what it has
            if results:
                print(f"\n{engine.model}\n\n{report.tables(results)}", flush=True)


def main(given: Sequence[str] | None = None) -> None:
    parser, positive = arguments.with_texts(__doc__, engine="embedded"), arguments.positive
    parser.add_argument("--model")
    parser.add_argument("--questions", type=positive, default=200, help="the trace's last so many")
    parser.add_argument("--document", action="append", help="only questions whose gold is DOC#N")
    parser.add_argument("-k", type=positive, help="only the top so many chunks")
    parser.add_argument("--max-tokens", type=positive, default=16)
    parser.add_argument("--answers", type=argparse.FileType("w"), help="gets every score")
    parser.add_argument(
        "--baselines", action="store_true", help="add the approximate methods, and time every arm"
    )
    parser.add_argument("--auxiliary", default=DEFAULT_MODEL, help="CacheClip's small model")
    parser.add_argument("--cache-tokens", type=positive, default=16_384, help="for each baseline")
    arguments.run(parser, run, given)


if __name__ == "__main__":
    main()

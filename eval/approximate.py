"""Weaver beside the methods that reuse approximate KV, on one small model's tensors.

Each row of the trace has a `query`, its `answers` and the retrieved `chunks`, and the corpus has
their `text`. Every question is put in every arm. The figures are paired differences from full
prefill, with 95% intervals.

For docs/results/comparison.md, run this with the `rag` and `report` extras for each of the articles
1973_oil_crisis and Harvard_University. The prompt was chosen on a third.

    python -m eval.approximate SQUAD_TRACE SQUAD_CORPUS --document ARTICLE -k 3 --max-tokens 12
        --model HuggingFaceTB/SmolLM2-360M-Instruct --answers ARTICLE.jsonl
    python -m eval.report ARTICLE.jsonl... --plot docs/results/comparison.svg

Each article starts with a cold cache of 16,384 tokens, and takes about 40 minutes and 13 GB in
float32. Times include encoding the chunks that are not yet cached. The report has more arms than
the page, and also each one's log likelihood.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import closing

from eval import arguments, report
from eval.comparison import Comparison
from eval.questions import prompts, read
from weaver.cli.output import quiet_models
from weaver.engines import DEFAULT_MODEL
from weaver.engines.embedded import EmbeddedEngine
from weaver.errors import WeaverError


def run(args: argparse.Namespace) -> None:
    asked, texts = read(args.trace, args.corpus, args.k)
    if not (asked := [q for q in asked if not args.document or q.document in args.document]):
        raise WeaverError("no question has its gold chunk in those documents")
    asked = asked[-args.questions :]  # weaver's tree and the real caches start cold together
    quiet_models()
    results: list[report.Result] = []
    with closing(EmbeddedEngine(args.model)) as engine:
        judge = Comparison(engine, args.auxiliary, args.cache_tokens, args.max_tokens).judge
        try:
            for question, built in prompts(engine, asked, texts, args.cache_tokens):
                results.append(judge(question, built))
                if args.answers:
                    row = {"query": question.query, "arms": results[-1]}
                    print(json.dumps(row), file=args.answers, flush=True)
                print(f"\r{len(results)} questions", end="", file=sys.stderr, flush=True)
        finally:  # an interrupted run still reports what it has
            if results:
                print(f"\n{engine.model}\n\n{report.tables(results)}", flush=True)


def main(given: Sequence[str] | None = None) -> None:
    parser, positive = arguments.with_texts(__doc__), arguments.positive
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--questions", type=positive, default=200, help="the trace's last so many")
    parser.add_argument("--document", action="append", help="only questions whose gold is DOC#N")
    parser.add_argument("-k", type=positive, help="only the top so many chunks")
    parser.add_argument("--max-tokens", type=positive, default=16)
    parser.add_argument("--answers", type=argparse.FileType("w"), help="gets every score")
    parser.add_argument("--auxiliary", default=DEFAULT_MODEL, help="CacheClip's small model")
    parser.add_argument("--cache-tokens", type=positive, default=16_384, help="for each baseline")
    arguments.run(parser, run, given)


if __name__ == "__main__":
    main()

"""What `weaver serve --auto` saves real applications, unchanged but for their base URL.

    python -m eval.applications TRACE CORPUS [--engine URL] [-- OPTIONS OF weaver serve]

The retriever is a stand-in, which returns the trace's first five passages. Each application gets a
new proxy, so the saving includes the time spent learning. Each of its requests also goes directly
to the engine, under another `cache_salt`. By default the model is scripted and the prefix cache is
simulated. With `--engine`, the counts are that engine's own.
"""

import argparse
import sys
from collections.abc import Sequence

from eval import arguments
from eval.applications import data
from eval.applications.engine import DIRECT, PROXIED
from eval.applications.frameworks import APPLICATIONS
from eval.applications.measure import OPTIONS, Result, measure

TOP = 5
HEADER = (
    "application",
    "prompt tokens",
    "cached",
    "computed",
    "saved",
    "learned at question (request)",
    "passages whole",
    "citations right",
)


def cells(result: Result) -> list[str]:
    counts = result.counts
    return [
        f"{result.tokens[DIRECT]:,} → {result.tokens[PROXIED]:,}",
        f"{result.cached[DIRECT]:,} → {result.cached[PROXIED]:,}",
        f"{result.computed(DIRECT):,} → {result.computed(PROXIED):,}",
        f"{result.saving:.1%}",
        "{} ({})".format(*result.learned) if result.learned else "never",
        f"{counts['whole']:,} of {counts['passages']:,}" if counts["passages"] else "",
        f"{counts['right']:,} of {counts['citations']:,}" if counts["citations"] else "",
    ]


def run(args: argparse.Namespace) -> None:
    given = data.load(args.trace, args.corpus, args.questions, args.files).top(TOP)
    engine = args.engine and args.engine.rstrip("/").removesuffix("/v1")
    source = "the engine's own" if engine else "from a simulated prefix cache"
    print(f"{len(given.questions)} questions. The counts are {source}.")
    print(f"Arrows go from direct to `weaver serve {' '.join(args.options)}`.\n")
    print(f"| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|", flush=True)
    for name in args.application or APPLICATIONS:
        result = measure(APPLICATIONS[name], given, engine, args.options, args.answer_tokens)
        print(f"| {name} | {' | '.join(cells(result))} |", flush=True)
        if args.log:
            print(result.log, file=sys.stderr)


def main(given: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if given is None else given)
    cut = words.index("--") if "--" in words else len(words)
    parser = arguments.with_texts(__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.set_defaults(options=words[cut + 1 :] or OPTIONS)
    add = parser.add_argument
    add("--application", choices=APPLICATIONS, action="append", help="by default, all")
    add("--questions", type=arguments.positive, default=500, help="at most; by default, 500")
    add("--files", type=arguments.positive, help="ask only about this many of the corpus's files")
    add("--engine", metavar="URL", help="a server that takes `cache_salt`, such as vLLM")
    add("--answer-tokens", type=arguments.positive, help="cut the engine's answers to this length")
    add("--log", action="store_true", help="show each proxy's log")
    arguments.run(parser, run, words[:cut])


if __name__ == "__main__":
    main()

"""Preloading a whole corpus (CAG) against retrieving from it, cold and warm, as it grows."""

import argparse
import secrets
import tempfile
import time
from contextlib import closing
from itertools import accumulate
from pathlib import Path
from statistics import fmean

from weaver.cli.output import quiet_models
from weaver.engines import connect
from weaver.rag import samples
from weaver.rag.answer import Answerer, Preloaded
from weaver.rag.comparison import UNAFFECTED
from weaver.rag.index import Index

QUESTIONS, TOP_K, MAX_TOKENS = 6, 5, 12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="http://127.0.0.1:8000")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 2000, 4000, 6500])
    args = parser.parse_args()
    quiet_models()
    print(
        "| corpus, tokens | first token, cold: RAG | CAG | first token, warm: RAG | CAG"
        " | whole answer, warm: RAG | CAG |\n|---|---|---|---|---|---|---|"
    )
    with closing(connect(args.engine)) as engine, tempfile.TemporaryDirectory() as folder:
        index, everything = Index(Path(folder) / "index"), samples.python_reference()[:400]
        ends = list(accumulate(engine.count(passage.text) for passage in everything))
        Answerer(engine, 1, **UNAFFECTED).answer([], "Ready?")  # a first call is slow
        for size in args.sizes:
            passages = everything[: sum(end <= size for end in ends)]
            index.sync(passages)
            spread = passages[:: max(len(passages) // QUESTIONS, 1)][:QUESTIONS]
            asked = [f"What is said of: {' '.join(p.text.split()[:10])}?" for p in spread]
            rag = Answerer(engine, MAX_TOKENS, **UNAFFECTED)
            cag = Preloaded(engine, MAX_TOKENS, **UNAFFECTED)
            scope, start = secrets.token_hex(), time.perf_counter()
            cag.load(passages, scope)
            loading = time.perf_counter() - start
            pairs = [
                (
                    rag.answer(index.search(question, TOP_K), question, scope=scope + "rag"),
                    cag.answer(passages, question, scope=scope),
                )
                for question in asked
            ]
            cold, arms = pairs[0], list(zip(*pairs[1:], strict=True))
            seconds = (
                cold[0].usage.first_token_seconds,
                cold[1].usage.first_token_seconds + loading,
                *(fmean(answer.usage.first_token_seconds for answer in arm) for arm in arms),
                *(fmean(answer.seconds for answer in arm) for arm in arms),
            )
            cells = " | ".join(f"{value:.2f} s" for value in seconds)
            print(f"| {ends[len(passages) - 1]:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()

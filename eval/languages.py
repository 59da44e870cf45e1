"""How often do excerpts keep the answer, in each language? Takes files in SQuAD's format.

A question's own paragraph and two others of its article are cut together, its own in each place
in turn. With --questions-from, the questions come from a translation of the file, and nothing
should be cut.
"""

import argparse
import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from eval import arguments
from weaver.errors import NothingToGoOn
from weaver.excerpts.cutter import Cutter
from weaver.settings import Settings, load


def _questions(path: Path) -> Iterator[tuple[dict[str, Any], str, list[str]]]:
    for article in json.loads(path.read_text("utf-8"))["data"]:
        texts = {paragraph["context"]: None for paragraph in article["paragraphs"]}
        for paragraph in article["paragraphs"] if len(texts) >= 3 else ():
            others = [text for text in texts if text != paragraph["context"]]
            yield from ((each, paragraph["context"], others) for each in paragraph["qas"])


def measure(path: Path, excerpt: Any, most: int, translation: Path | None) -> str:
    rng, cutter, asked = random.Random(0), Cutter(excerpt, None), [*_questions(path)]
    other = {q["id"]: q["question"] for q, _, _ in _questions(translation)} if translation else {}
    asked = rng.sample(asked, min(most, len(asked)))
    uncut = held = sent = total = 0
    for number, (question, own, others) in enumerate(asked):
        texts = rng.sample(others, 2)
        texts.insert(place := number % 3, own)
        try:
            cuts = cutter.cut(other.get(question["id"], question["question"]), texts, range(3))
        except NothingToGoOn:
            cuts, uncut = {}, uncut + 1
        kept = [cuts.get(rank, ((0, len(text)),)) for rank, text in enumerate(texts)]
        start = question["answers"][0]["answer_start"]
        held += any(first <= start < past for first, past in kept[place])
        sent += sum(past - first for spans in kept for first, past in spans)
        total += sum(map(len, texts))
    shares = (f"{part:.0%}" for part in (held / len(asked), sent / total, uncut / len(asked)))
    return f"| {path.stem} | {len(asked):,} | {' | '.join(shares)} |"


def run(args: argparse.Namespace) -> None:
    print("| file | questions | answer kept | text kept | left whole |\n|---|---|---|---|---|")
    excerpt = load(Settings, None, {"excerpt": args.excerpt}).excerpt
    for path in args.files:
        print(measure(path, excerpt, args.questions, args.questions_from), flush=True)


def main(given: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--excerpt", default="auto", help="auto, or a share")
    parser.add_argument("--questions", type=arguments.positive, default=1000)
    parser.add_argument("--questions-from", type=Path)
    arguments.run(parser, run, given)


if __name__ == "__main__":
    main()

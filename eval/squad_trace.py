"""Build a trace and its corpus from a SQuAD file, such as the public dev-v2.0.json.

Each paragraph is a chunk. Each question that has an answer is a request, in a shuffled order, and
retrieves its nearest paragraphs. The data stays under SQuAD's licence, CC BY-SA 4.0.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from eval import arguments
from weaver.cli.output import embedding_bar, progress, quiet_models
from weaver.engines import DEFAULT_MODEL
from weaver.errors import WeaverError
from weaver.inputs import tokens
from weaver.rag.index import Index
from weaver.rag.passages import Passage
from weaver.support.encoding import read_text

MAX_BYTES = 256 << 20
Row = dict[str, Any]


def read_squad(path: Path) -> tuple[list[Passage], list[Row]]:
    passages, questions = [], []
    try:
        for article in json.loads(read_text(path, MAX_BYTES))["data"]:
            for number, paragraph in enumerate(article["paragraphs"]):
                name = f"{article['title']}#{number}"
                passages.append(Passage(text=paragraph["context"].strip(), source=name, line=1))
                for asked in paragraph["qas"]:
                    if answers := list(dict.fromkeys(each["text"] for each in asked["answers"])):
                        query = asked["question"].strip()
                        questions.append({"query": query, "answers": answers, "gold": [name]})
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise WeaverError(f"{path} is not a SQuAD file ({type(error).__name__}: {error})") from None
    if not questions:
        raise WeaverError(f"{path} has no question with an answer")
    return passages, questions


def write(path: Path, rows: Iterable[Row]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def build(args: argparse.Namespace) -> None:
    passages, questions = read_squad(args.squad)
    random.Random(args.seed).shuffle(questions)
    args.folder.mkdir(parents=True, exist_ok=True)
    quiet_models()
    count = tokens.counter(DEFAULT_MODEL)
    with tempfile.TemporaryDirectory() as scratch, progress() as bar:
        index = Index(Path(scratch) / "index")
        index.sync(passages, embedding_bar)
        trace = [
            {
                "id": f"r{number}",
                **row,
                "chunks": [p.source for p in index.search(row["query"], args.k)],
            }
            for number, row in enumerate(
                bar.track(questions[: args.requests], description="Searching")
            )
        ]
    write(args.folder / "trace.jsonl", trace)
    write(
        args.folder / "corpus.jsonl",
        ({"id": p.source, "tokens": count(p.text + "\n\n"), "text": p.text} for p in passages),
    )


def main(given: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("squad", type=Path)
    parser.add_argument("folder", type=Path, help="gets trace.jsonl and corpus.jsonl")
    parser.add_argument("-k", type=arguments.positive, default=5, help="chunks a request")
    parser.add_argument("--requests", type=arguments.positive, help="all of them by default")
    parser.add_argument("--seed", type=int, default=0)
    arguments.run(parser, build, given)


if __name__ == "__main__":
    main()

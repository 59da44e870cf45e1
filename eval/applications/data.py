"""Questions, and the passages that the stand-in retriever returns for them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from weaver.errors import WeaverError


class Passage(TypedDict):
    source: str
    text: str
    score: float


@dataclass(frozen=True)
class Data:
    questions: list[str]
    found: dict[str, list[Passage]]

    def search(self, query: str) -> list[Passage]:
        return self.found.get(query, [])

    def top(self, count: int) -> "Data":
        return Data(self.questions, {query: hits[:count] for query, hits in self.found.items()})


def load(trace: Path, corpus: Path, count: int, files: int | None = None) -> Data:
    """Take the first questions, perhaps only on the first few files.

    Chunks `a#0` and `a#1` are of the file `a.md`.
    """
    try:
        texts = {row["id"]: row["text"] for row in map(json.loads, _lines(corpus))}
        rows = list(map(json.loads, _lines(trace)))
        if files:
            kept = list(dict.fromkeys(_file(row["gold"][0]) for row in rows))[:files]
            rows = [row for row in rows if _file(row["gold"][0]) in kept]
        questions = [row["query"].strip() for row in rows[:count]]
        found = {
            question: [
                Passage(source=_file(chunk), text=texts[chunk], score=_score(question, rank))
                for rank, chunk in enumerate(row["chunks"])
            ]
            for question, row in zip(questions, rows, strict=False)
        }
    except (ValueError, LookupError, TypeError) as error:
        raise WeaverError(f"cannot read {trace} with {corpus}: {error!r}") from error
    if not questions:
        raise WeaverError(f"{trace} has no questions")
    return Data(questions, found)


def _lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines()


def _file(chunk: str) -> str:
    return f"{chunk.partition('#')[0]}.md"


def _score(question: str, rank: int) -> float:
    """Like a real one, it falls with the rank and differs between questions."""
    return round(0.9 - rank / 20 - len(question) / 1e4, 4)

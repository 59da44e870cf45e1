"""Questions whose evidence is known, and whether what is sent still holds it.

A set is a folder with `corpus.jsonl`, whose rows have `id` and `text`, and `trace.jsonl`, whose
rows have `query`, `chunks` and `answers`. A row may name its `gold` chunks, or mark its `evidence`
as [chunk, start, end].
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from weaver.core.cuts import Cuts
from weaver.planner.excerpts import of_questions
from weaver.replay.readers import rows

FAMILIES = {
    "SQuAD": ("squad",),
    "doc2dial": ("doc2dial",),
    "CLAP NQ": ("clapnq",),
    "MuSiQue": ("musique",),
    "HotpotQA": ("hotpotqa-hops", "hotpotqa"),
}
"""The sets' folders, by their source. Those of one source are left out of training together."""
MULTI_HOP = "MuSiQue", "HotpotQA"
_ENOUGH = 0.8
"""The share of a marked sentence that must be sent."""
_SENTENCE = re.compile(r"\S.*?(?:[.!?](?=\s)|$)", re.MULTILINE)


class Place(NamedTuple):
    rank: int
    start: int
    end: int


class Question(NamedTuple):
    query: str
    texts: list[str]
    needs: list[list[Place]]
    """It can be answered if one place of each of these is sent."""

    def is_answerable(self, cuts: Cuts) -> bool:
        def is_sent(place: Place) -> bool:
            spans = cuts.get(place.rank, [(place.start, place.end)])
            sent = sum(
                max(min(end, place.end) - max(start, place.start), 0) for start, end in spans
            )
            return sent >= _ENOUGH * (place.end - place.start)

        return all(any(map(is_sent, places)) for places in self.needs)


def corpus_of(folder: Path) -> dict[str, str]:
    return {row["id"]: row["text"] for _, row in rows(folder / "corpus.jsonl")}


def questions(folder: Path) -> Iterator[Question]:
    """Yield each request, with a place missing where the retriever did not find it."""
    corpus = corpus_of(folder)
    earlier: dict[Any, list[str]] = {}
    for _, row in rows(folder / "trace.jsonl"):
        asked = earlier.setdefault(row["session"], []) if "session" in row else []
        asked.append(row["query"])
        texts = {chunk: corpus[chunk] for chunk in row["chunks"]}
        yield Question(of_questions(asked), list(texts.values()), _needs(row, texts))


def _needs(row: Mapping[str, Any], texts: Mapping[str, str]) -> list[list[Place]]:
    ranks = {chunk: rank for rank, chunk in enumerate(texts)}
    if "evidence" in row:
        return [
            [Place(ranks[chunk], start, end)] if chunk in ranks else []
            for chunk, start, end in row["evidence"]
        ]
    sources = [chunk for chunk in row.get("gold", texts) if chunk in ranks]
    places = [
        Place(ranks[chunk], *found.span())
        for chunk in sources
        for answer in row["answers"]
        for found in re.finditer(re.escape(answer), texts[chunk], re.IGNORECASE)
    ]
    if places or "gold" not in row or not sources:
        return [places]
    return [[Place(ranks[sources[0]], *_nearest(texts[sources[0]], row["answers"][0]))]]


def _nearest(text: str, answer: str) -> Sequence[int]:
    """Return the span of the sentence that has the most of an answer's words."""
    wanted = set(answer.lower().split())
    found = _SENTENCE.finditer(text)
    return max(found, key=lambda each: len(wanted.intersection(each[0].lower().split()))).span()

"""Retrieval traffic for the benchmarks: generated from a seed, or a trace's by article."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from weaver.replay.readers import rows

_FILLER = " the quick brown fox jumps over a lazy dog" * 22  # about 200 tokens


def text(number: object) -> str:
    """Return a new string each time, as a database does, so that its hash is not at hand."""
    return f"{number}{_FILLER}"


def topical(least: int, most: int, seed: int = 0) -> Iterator[list[int]]:
    """Yield requests over 500 topics of 20 chunks, in which some topics and chunks are popular."""
    rng = random.Random(seed)
    while True:
        topic = int(500 ** rng.random())  # Zipf's law
        ranked = sorted(range(20), key=lambda chunk: chunk + rng.gauss(0, 6))
        yield [topic * 20 + chunk for chunk in ranked[: rng.randint(least, most)]]


def overlapping(size: int, pool: int, seed: int = 0) -> Iterator[list[int]]:
    """Yield `size` of the same `pool` chunks in any order: the search's hard case."""
    rng = random.Random(seed)
    while True:
        yield rng.sample(range(pool), size)


def by_article(trace: Path) -> list[list[dict[str, Any]]]:
    """Group the questions by article, in order of appearance, so that a short run has repeats."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for place, (_, row) in enumerate(rows(trace)):
        groups.setdefault(row["gold"][0].partition("#")[0], []).append(row | {"place": place})
    return list(groups.values())

"""Trains the model that estimates the chance that a sentence is evidence.

DATA has a folder for each set that `eval.evidence` names. The model goes into the package.
"""

import argparse
import json
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import lightgbm
import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer  # type: ignore[import-untyped]

import weaver.excerpts
from eval import arguments
from eval.evidence import FAMILIES, MULTI_HOP, Place, Question, corpus_of, questions
from weaver.errors import NothingToGoOn
from weaver.excerpts.chunks import AnalyzedChunk, ChunkCache
from weaver.excerpts.features import Array, features, read_query

TREES, DEPTH = 100, 5
VARIANTS = 3000
"""Requests made of each source's questions. A small source is used several times over."""
_MULTI_HOP_WEIGHT = 3
"""Evidence of several hops counts so many times, since other sets hide theirs in other ways."""
_UNMATCHED = "zzzzz"
"""Stands for a word that the evidence has only a synonym of."""
_SAMPLED = 0.3
"""The share of the sentences that are no evidence on which the trees are trained."""


class Examples(NamedTuple):
    columns: dict[str, Array]
    labels: Array
    weights: Array


def examples(data: Path, family: str) -> Examples:
    rng = random.Random(0)
    cache = ChunkCache()
    asked = [each for name in FAMILIES[family] for each in _with_spares(data / name)]
    rng.shuffle(asked)
    weight = _MULTI_HOP_WEIGHT if family in MULTI_HOP else 1
    found = []
    for number in range(VARIANTS):
        original, spares = asked[number % len(asked)]
        question = _varied(original, spares, rng)
        if len(question.texts) <= 5 and rng.random() < 0.2:
            question = _longer(question, spares, rng)
        if family in MULTI_HOP and rng.random() < 0.3:
            question = _terser(question, rng)
        chunks = [cache.get(text) for text in question.texts]
        try:
            columns = features(read_query(question.query, chunks), chunks)
        except NothingToGoOn:
            continue
        found.append(_sample(columns, _labels(question, chunks), weight, rng))
    return _joined(found)


def _with_spares(folder: Path) -> Iterator[tuple[Question, list[str]]]:
    """Yield each question that has some evidence, with more chunks that share its words."""
    texts = list(corpus_of(folder).values())
    asked = [each for each in questions(folder) if any(each.needs)]
    vectorizer = TfidfVectorizer(sublinear_tf=True)
    documents = vectorizer.fit_transform(texts)
    scores = vectorizer.transform([each.query for each in asked]) @ documents.T
    for question, row in zip(asked, scores.toarray(), strict=True):
        nearest = (texts[number] for number in np.argsort(-row, kind="stable")[:40])
        yield question, [text for text in nearest if text not in question.texts]


def _varied(question: Question, spares: list[str], rng: random.Random) -> Question:
    """Other retrievers return fewer chunks or more, rank them worse, and give no titles."""
    texts = [*question.texts, *spares]
    lowest = max(places[0].rank for places in question.needs if places)
    count = max(rng.choice((2, 3, 5, 5, 5, 5, 10, 20)), lowest + 1)
    order = list(range(min(count, len(texts))))
    if rng.random() < 0.25:
        order.sort(key=lambda rank: rank + rng.uniform(0, len(order)))
    is_untitled = rng.random() < 0.25
    skipped = {rank: (texts[rank].strip().find("\n", 0, 100) + 1) * is_untitled for rank in order}
    needs = [
        [
            Place(order.index(rank), start - skipped[rank], end - skipped[rank])
            for rank, start, end in places
            if rank in skipped
        ]
        for places in question.needs
    ]
    return Question(question.query, [texts[rank][skipped[rank] :] for rank in order], needs)


def _longer(question: Question, spares: list[str], rng: random.Random) -> Question:
    """Many applications have chunks of several paragraphs."""
    unused = [text.split("\n", 1)[-1].strip() for text in spares[5:]]
    most = rng.randint(1, 3)
    texts = []
    shifts = []
    for text in question.texts:
        before = "".join(f"{each}\n\n" for each in _some(unused, most, rng))
        after = "".join(f"\n\n{each}" for each in _some(unused, most, rng))
        texts.append(before + text + after)
        shifts.append(len(before))
    needs = [
        [Place(rank, start + shifts[rank], end + shifts[rank]) for rank, start, end in places]
        for places in question.needs
    ]
    return Question(question.query, texts, needs)


def _some(texts: list[str], most: int, rng: random.Random) -> list[str]:
    """Take them out of `texts`."""
    return [texts.pop() for _ in range(min(rng.randint(0, most), len(texts)))]


def _terser(question: Question, rng: random.Random) -> Question:
    """A question of several hops need not be long, or share any word with its last hop."""
    last = question.texts[max(places[0].rank for places in question.needs if places)].lower()

    def chance(word: str) -> float:
        if word.istitle():
            return 0.9
        return 0.1 if word.strip("?,")[:5] in last else 0.6

    kept = (word for word in question.query.split() if rng.random() < chance(word))
    return question._replace(query=" ".join([*kept, _UNMATCHED]))


def _labels(question: Question, chunks: Sequence[AnalyzedChunk]) -> Array:
    """Where any of several places will do, they share one label."""
    sentences = [Place(rank, *span) for rank, chunk in enumerate(chunks) for span in chunk.spans]
    labels = np.zeros(len(sentences))
    for places in question.needs:
        held = [{n for n, each in enumerate(sentences) if _holds(each, place)} for place in places]
        distinct = {frozenset(numbers) for numbers in held if numbers}
        for numbers in distinct:
            labels[list(numbers)] += 1 / len(distinct)
    return np.minimum(labels, 1)


def _holds(sentence: Place, place: Place) -> bool:
    shared = min(sentence.end, place.end) - max(sentence.start, place.start)
    shorter = min(sentence.end - sentence.start, place.end - place.start)
    return sentence.rank == place.rank and shared > shorter / 2


def _sample(
    columns: dict[str, Array], labels: Array, weight: float, rng: random.Random
) -> Examples:
    rows = [row for row, label in enumerate(labels) if label or rng.random() < _SAMPLED]
    weights = np.where(labels[rows], weight, 1 / _SAMPLED)
    return Examples({name: each[rows] for name, each in columns.items()}, labels[rows], weights)


def _joined(parts: Sequence[Examples]) -> Examples:
    names = parts[0].columns
    columns = {name: np.concatenate([each.columns[name] for each in parts]) for name in names}
    labels = np.concatenate([each.labels for each in parts])
    return Examples(columns, labels, np.concatenate([each.weights for each in parts]))


def train(parts: Sequence[Examples]) -> dict[str, Any]:
    """Return the model in the form that `Trees` takes."""
    columns, labels, weights = _joined(parts)
    options = {
        "objective": "cross_entropy",
        "learning_rate": 0.13,
        "max_depth": DEPTH,
        "num_leaves": 2**DEPTH,
        "min_data_in_leaf": 100,
        "lambda_l2": 20,
        "feature_fraction": 0.5,
        "max_bin": 63,
        "num_threads": 1,
        "deterministic": True,
        "verbose": -1,
    }
    rows = np.array(list(columns.values()), np.float32).T
    booster = lightgbm.train(options, lightgbm.Dataset(rows, labels, weight=weights), TREES)
    trees = [_complete(each["tree_structure"]) for each in booster.dump_model()["tree_info"]]
    stored = {key: [tree[key] for tree in trees] for key in trees[0]}
    return {"names": list(columns), "depth": DEPTH, **stored}


def _complete(root: Mapping[str, Any]) -> dict[str, list[float]]:
    """A leaf that comes early stands for both of its children."""
    inner = []
    level = [root]
    for _ in range(DEPTH):
        inner += level
        level = [node.get(side, node) for node in level for side in ("left_child", "right_child")]
    return {
        "features": [node.get("split_feature", 0) for node in inner],
        "thresholds": [round(node.get("threshold", 0), 5) for node in inner],
        "leaves": [round(node["leaf_value"], 3) for node in level],
    }


def _write(model: Mapping[str, Any], path: Path) -> None:
    path.write_text(json.dumps(model, separators=(",", ":")) + "\n")


def run(args: argparse.Namespace) -> None:
    parts = {family: examples(args.data, family) for family in FAMILIES}
    _write(train(list(parts.values())), args.out)
    if args.left_out:
        args.left_out.mkdir(exist_ok=True)
        for family, folders in FAMILIES.items():
            others = [each for name, each in parts.items() if name != family]
            _write(train(others), args.left_out / f"{folders[0]}.json")


def main(given: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    shipped = Path(weaver.excerpts.__file__).with_name("trees.json")
    parser.add_argument("--out", type=Path, default=shipped, help="another file for the model")
    parser.add_argument("--left-out", type=Path, help="a folder for a model without each set")
    arguments.run(parser, run, given)


if __name__ == "__main__":
    main()

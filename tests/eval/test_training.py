"""The training of the excerpts' model, and the measure of evidence that it rests on."""

import json

import lightgbm
import numpy as np
import pytest

from eval import evidence, train
from tests.towns import NAMES, harbour, town
from weaver.excerpts.cutter import Cutter
from weaver.excerpts.features import Trees

pytestmark = pytest.mark.slow


def write_set(folder, **labels):
    folder.mkdir()
    corpus = [{"id": name, "text": town(name)} for name in NAMES]
    trace = [
        {"query": f"When did the harbour of {name} open?", "chunks": NAMES[:5], "gold": [name]}
        | {"answers": ["1850"]}
        | labels
        for name in NAMES
    ]
    for name, rows in ("corpus", corpus), ("trace", trace):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_the_stored_trees_give_the_librarys_own_chances(monkeypatch):
    rng = np.random.default_rng(0)
    columns = {name: rng.integers(0, 9, 3000) / 8 for name in "abc"}
    labels = (columns["a"] * columns["b"] > rng.random(3000)) * 1.0
    boosters = []
    real = lightgbm.train
    monkeypatch.setattr(lightgbm, "train", lambda *a: boosters.append(real(*a)) or boosters[0])
    stored = train.train([train.Examples(columns, labels, np.ones(3000))])
    expected = boosters[0].predict(np.array([*columns.values()]).T)
    assert Trees(stored).chances(columns) == pytest.approx(expected, abs=0.005)


def test_one_command_trains_a_model_that_finds_the_evidence(tmp_path, monkeypatch):
    for names in evidence.FAMILIES.values():
        for name in names:
            write_set(tmp_path / name)
    monkeypatch.setattr(train, "VARIANTS", 60)
    train.main([str(tmp_path), f"--out={tmp_path / 'all.json'}", f"--left-out={tmp_path / 'less'}"])
    assert len(list((tmp_path / "less").iterdir())) == len(evidence.FAMILIES)
    cutter = Cutter(0.15, None, Trees(json.loads((tmp_path / "all.json").read_text())))
    text = town("Hull")
    ((start, end),) = cutter.cut("When did the harbour of Hull open?", [text], [0])[0]
    assert text[start:end] == harbour("Hull")


def test_a_question_needs_every_sentence_that_is_marked(tmp_path):
    write_set(tmp_path / "set", evidence=[["Avon", 0, 50], ["Cadiz", 100, 150]])
    question = next(evidence.questions(tmp_path / "set"))
    assert question.is_answerable({1: (), 2: ((105, 160),)})
    assert not question.is_answerable({2: ((120, 160),)})
    assert not question.is_answerable({0: ()})

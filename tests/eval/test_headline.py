import json
import random
import sys

import pytest

from eval.headline import table
from eval.headline.__main__ import main
from eval.headline.clients import Run, Timing
from eval.headline.traffic import TURNS, Source
from eval.webui.app import serving
from tests.learning.prose import paragraph, question
from tests.support import VLLM_URL, needs_vllm


def folder(path, turns=1, articles=20):
    """Each article has eight passages, and twelve requests for four of them."""
    rng = random.Random(0)
    names = {a: [f"a{a}#{n}" for n in range(8)] for a in range(articles)}
    corpus = [{"id": name, "text": paragraph(rng, 4)} for each in names.values() for name in each]
    trace = [
        {"query": question(rng), "gold": chunks[:1], "chunks": rng.sample(chunks, 4)}
        | ({"session": f"{a}-{n // turns}"} if turns > 1 else {})
        for a, chunks in names.items()
        for n in range(12)
    ]
    for name, rows in ("trace", trace), ("corpus", corpus):
        (path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize(
    ("points", "rate"),
    [
        ([(1, 0.5), (2, 0.5), (4, 2)], 3),
        ([(1, 0.5), (3, 2), (5, 0.9)], 2),  # the first crossing counts
        ([(1, 0.5), (3, 0.9)], 3),
        ([(1, 1.5)], None),
    ],
)
def test_the_rate_that_is_sustained(points, rate):
    assert table.sustained(points, limit=1) == pytest.approx(rate)


def test_a_ratio_is_to_the_direct_run_of_the_same_seed():
    def runs(*seconds):
        return [Run(each, [Timing(1, each / 8, 100, 80)] * 4, {}) for each in seconds]

    *_, row = table.at_one_load({table.DIRECT: runs(4, 8), "other": runs(2, 2)})
    ratio = "3.00 (2.00 to 4.00)"
    assert row == f"| other | 2.00 | {ratio} | 250.0 | {ratio} | 250.0 | 100 | 80 |"


@pytest.mark.parametrize("turns", [1, TURNS])
def test_no_timed_passage_is_in_a_lesson(tmp_path, turns):
    traffic = Source(folder(tmp_path, turns), passages=4).traffic(12, articles=1, seed=1)
    assert [len(each) for each in traffic.timed] == [turns] * (12 // turns)
    name = traffic.timed[0][0].context.partition("\n")[0]
    assert traffic.lessons
    assert not any(name in turn.context for each in traffic.lessons for turn in each)


def computed(engine, path, capsys):
    """Return the tokens that are computed directly, through weaver, and with all cached."""
    small = "--requests=5", "--answer-tokens=2", "--seeds=1", "--clients=1", "--limit=600"
    main([str(folder(path)), f"--engine={engine}", "--arm=--auto", *small])
    lines = capsys.readouterr().out.splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.count("|") == 9]
    return [int(row[-1]) for row in rows[2:]]


@needs_vllm
def test_it_runs_on_real_vllm(tmp_path, capsys):
    direct, woven, cached = computed(VLLM_URL, tmp_path, capsys)
    assert cached < woven < 0.9 * direct


@pytest.mark.slow
def test_it_runs_on_the_embedded_engine_with_random_weights(tmp_path, capsys):
    shape = json.dumps({"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64})
    with serving([sys.executable, "-m", "eval.headline.embedded", f"--shape={shape}"]) as url:
        direct, woven, cached = computed(url, tmp_path, capsys)
    assert cached < woven < 0.9 * direct

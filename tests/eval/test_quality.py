import json

import pytest

from eval import quality, questions, report, scoring
from tests.support import json_lines


def test_the_scores():
    assert scoring.exact_match("The Paris. [bcdfg]", ["Rome", "paris"]) == 1
    assert scoring.exact_match("in Paris", ["Paris"]) == 0
    assert scoring.f1("It is in Paris", ["Rome", "Paris, France"]) == pytest.approx(1 / 3)
    middle, low, high = scoring.interval([0, 1] * 50)
    assert (middle, low, high) == pytest.approx((0.5, 0.4, 0.6), abs=0.015)


def test_adjusted_f1_leaves_out_what_the_baseline_cannot_answer():
    def score(f1):
        return {"exact match": 0, "F1": f1, "log likelihood": -1, "changed": True}

    pairs = [(0.8, 0.4), (0, 0.4)]
    rows = report.tables([{"retrieval": score(old), "best": score(new)} for old, new in pairs])
    assert "| +0.00 (-0.40 to +0.40) | -0.40 (-0.40 to -0.40) |" in rows


@pytest.mark.slow
def test_a_users_own_questions_run_in_every_arm(tmp_path, capsys):
    cities = {"France": "Paris", "Italy": "Rome", "Peru": "Lima"}
    corpus = [{"id": k, "text": f"The capital of {k} is {v}. " * 2} for k, v in cities.items()]
    trace = [
        {"query": "Which?", "answer": "none", "chunks": list(cities)},
        {
            "query": "What is the capital of Peru?",
            "answers": ["Lima"],
            "chunks": ["Peru", "France"],
        },
    ]
    paths = [tmp_path / name for name in ("trace.json", "corpus.json", "answers.jsonl")]
    paths[0].write_text(json.dumps(trace)), paths[1].write_text(json.dumps(corpus))
    quality.main([*map(str, paths[:2]), "--questions=1", "--max-tokens=8", f"--answers={paths[2]}"])
    (result,) = (row["arms"] for row in json_lines(paths[2].read_text()))
    likelihoods = {arm: scores["log likelihood"] for arm, scores in result.items()}
    assert list(likelihoods) == list(questions.ARMS)
    # Each arm's own prompt reached the model, which then found the right answer likely.
    assert len({likelihoods[arm] for arm in ("retrieval", "ranking line", "bridge=1", "CAG")}) >= 3
    assert {arm for arm in result if result[arm]["changed"]} == {
        arm for arm in result if likelihoods[arm] != likelihoods["retrieval"]
    }
    assert min(likelihoods.values()) > -4
    assert result["retrieval"]["F1"] > 0
    assert result["bridge=1"]["changed"]
    assert "| CAG | 1 | 1 |" in capsys.readouterr().out

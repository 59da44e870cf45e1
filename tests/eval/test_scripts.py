import json
from itertools import islice, pairwise

import pytest

from eval import oracle_gap, squad_trace
from tests.support import FIXTURES, VLLM_URL, json_lines, needs_vllm


def workload(seed):
    return [request.keys for request in islice(oracle_gap.papers_workload(seed, 5, 64, 48), 200)]


def test_the_generator_makes_the_papers_workload():
    queries = workload(0)
    assert queries == workload(0) != workload(1)
    for burst in (queries[start : start + 10] for start in range(0, 200, 10)):
        assert len({key // 10 for query in burst for key in query}) == 1
        assert all(a[:3] == b[:3] and len(set(b)) == 5 for a, b in pairwise(burst))


def test_the_share_of_the_oracles_gain():
    table = oracle_gap.gap_table("x", {"retrieval": [60], "greedy": [45], "oracle": [40]})
    assert "| greedy | 45 | 45 | 45 | 75.0% | 75.0% |" in table
    assert "%" not in oracle_gap.gap_table("x", {"retrieval": [60], "oracle": [60]})


@pytest.mark.parametrize(
    ("arguments", "how"),
    [([str(FIXTURES / "trace-v1.jsonl")], "every permutation"), (["-k9"], "the exact search")],
)
def test_it_says_which_oracle_it_used(capsys, arguments, how):
    oracle_gap.main(arguments)
    assert how in capsys.readouterr().out


@needs_vllm
def test_it_measures_a_real_engine(capsys):
    oracle_gap.main(["--engine", VLLM_URL, "-k1", "--requests=3", "--head-tokens=32"])
    out = capsys.readouterr().out
    assert "first token, ms, measured" in out
    assert "16 of 16 requests" in out


@pytest.mark.slow
def test_a_squad_file_becomes_a_trace(cli, tmp_path):
    facts = {
        "Cats purr when they are content.": "Why do cats purr?",
        "Paris is in France.": "Where is Paris?",
    }
    paragraphs = [
        {
            "context": text,
            "qas": [
                {"question": asked, "answers": [{"text": "x"}]},
                {"question": "?", "answers": []},
            ],
        }
        for text, asked in facts.items()
    ]
    (tmp_path / "squad.json").write_text(
        json.dumps({"data": [{"title": "T", "paragraphs": paragraphs}]})
    )
    squad_trace.main([str(tmp_path / "squad.json"), str(tmp_path), "-k2"])
    rows = json_lines((tmp_path / "trace.jsonl").read_text())
    assert sorted(row["chunks"] for row in rows) == [["T#0", "T#1"], ["T#1", "T#0"]]
    assert all(row["gold"] == row["chunks"][:1] for row in rows)
    assert (
        cli("replay", tmp_path / "trace.jsonl", "--corpus", tmp_path / "corpus.jsonl").status == 0
    )

"""`weaver quality` on files of questions, against a scripted reader."""

import itertools
import json
import re

import pytest

from tests.quality import vaults
from tests.quality.vaults import FILLER
from tests.support import FIXTURES
from weaver.quality.asking import Saved, key_of

NO_HARM, HARM, TOO_FEW = 0, 3, 4


def row(n, **more):
    """In every fourth row, an excerpt loses the answer."""
    chunks = [{"text": text} for text in vaults.texts(n, hidden=n % 4 == 0)]
    return {"id": n, "query": vaults.question(n), "chunks": chunks, **more}


def read(prompt):
    return (re.findall(r"K\d+", prompt) or ["unknown"])[0]


def answered(count):
    return [row(n, answers=[f"K{n}"]) for n in range(count)]


@pytest.fixture(autouse=True)
def short_answers(server):
    server.read = read


def test_a_loss_is_found_and_its_cases_are_listed(quality):
    rows = [*answered(36), *(row(n, answer="other") for n in range(36, 40))]
    found = json.loads(quality(rows, "--excerpt=0.3", "--json", "--parallel=4").out)
    assert (found["f1"]["before"], found["f1"]["after"]) == (36 / 40, 27 / 40)
    assert (found["verdict"], found["passed"]) == ("harm", found["exact_match"])
    assert 1 > found["predicted_saving"] > 0
    assert [case["id"] for case in found["worst"]] == [32, 28, 24, 20, 16]
    result = quality(rows, "--excerpt=0.3")
    assert (result.status, result.out[:6]) == (HARM, "Harm: ")
    assert re.search(r"Correct: K32\n as it came +with excerpts.*\n.*\n K32 +unknown", result.out)
    assert result.err.startswith("Checking 40 changed requests takes 80 calls for answers")
    assert "40/40" in result.err


@pytest.mark.parametrize("known", [False, True])
def test_a_long_answer_whose_key_fact_is_turned_is_harm(quality, server, known):
    server.read = vaults.read
    rows = [row(n, **{"reference": vaults.read(f"K{n}")} if known else {}) for n in range(40)]
    result = quality(rows, "--excerpt=0.3")
    assert result.status == HARM
    assert re.search(r"(?s)K36\..*unknown\.", result.out)


def test_change_is_held_against_the_control(quality, server):
    numbers = itertools.count()
    server.read = lambda _: f"K{next(numbers)}"
    result = quality([*map(row, range(60))], "--excerpt=0.3")
    assert result.status == TOO_FEW
    assert result.out.startswith("Cannot tell: only 0% of the answers pass without weaver")
    assert len(server.asked()) == 180


def test_too_few_says_how_many_more_and_that_many_are_enough(quality):
    rows = [row(4 * n + 1, answers=[f"K{4 * n + 1}"]) for n in range(100)]
    result = quality(rows[:12], "--excerpt=0.3")
    more = int(re.match(r"Too few to tell: send about (\d+) more", result.out)[1])
    assert result.status == quality(rows[: 2 + more], "--excerpt=0.3").status == TOO_FEW
    result = quality(rows[: 13 + more], "--excerpt=0.3")
    assert (result.status, result.out[:16]) == (NO_HARM, "No harm above 4.")


def test_equal_prompts_are_not_asked_and_prove_nothing(quality, server):
    result = quality(answered(3))
    assert (result.status, server.asked()) == (TOO_FEW, [])
    assert "changed none of the prompts" in result.out


@pytest.mark.parametrize("rows", [answered(60), [*map(row, range(60))]], ids=["known", "unknown"])
def test_empty_answers_prove_nothing(quality, server, rows):
    server.read = lambda _: " "
    assert quality(rows, "--excerpt=0.3").status == TOO_FEW


@pytest.mark.parametrize(
    ("setting", "step", "sign"),
    [
        ('layout = "chunks_first"', "chunks_first", "(See above.)"),
        ("references = true", "references", "Given in full earlier"),
        ('layout = "append_only"', "append_only", "Rule 0."),
    ],
)
def test_a_layout_and_references_are_tried(quality, server, tmp_path, setting, step, sign):
    (config := tmp_path / "weaver.toml").write_text(setting)
    rules = [{"text": f"Rule {n}. {FILLER * 6}"} for n in range(4)]
    session = "one" if step != "chunks_first" else None
    rows = [{"query": f"Why {n}?", "chunks": rules[n : n + 3], "session": session} for n in (0, 1)]
    found = json.loads(quality(rows, "--config", config, "--json").out)
    assert step in found["steps"]
    came, sent, *_ = map(json.dumps, server.asked())
    assert (sign in came, sign in sent) == (False, True)


def test_earlier_rows_warm_the_cache_within_their_scope(quality, server):
    a, b, c = ({"text": f"{name} {FILLER * 4}"} for name in ("Alpha.", "Beta.", "Gamma."))
    first = {"query": "Why?", "chunks": [a, b], "scope": "x"}
    for scope, bridged in ("x", True), ("y", False):
        server.seen.clear()
        last = {"query": "How?", "chunks": [c, b], "scope": scope, "answer": 7}
        quality([first, last], "--bridge=1", "--questions=1", "--instructions=Be brief.")
        sent = [json.dumps(body) for body in server.asked()]
        assert ["Alpha." in body for body in sent] == ([False, True] if bridged else [])
        assert all("Be brief." in body and "Why?" not in body for body in sent)


def test_a_services_settings_change_one_arm_and_none_of_its_files(quality, tmp_path, monkeypatch):
    (config := tmp_path / "weaver.toml").write_text("excerpt = 0.3\nshadow = true")
    monkeypatch.setenv("WEAVER_TRACE", str(live := tmp_path / "live.jsonl"))
    assert "changed 4 of 4 prompts" in quality(answered(4), "--config", config).out
    assert not live.exists()


def test_spares_are_not_sent_without_weaver(quality, server):
    quality([row(0), row(0)], "--keep=2", "--excerpt=0.3", "--whole=0", "--pin=1")
    assert server.asked()
    assert "K0" not in json.dumps(server.asked())


def test_a_run_that_fails_reports_what_it_has_and_goes_on_later(quality, server, tmp_path):
    options = "--excerpt=0.3", "--resume", (file := tmp_path / "answers.jsonl")
    server.read = lambda prompt: 500 if "vault 1?" in prompt else read(prompt)
    stopped = quality(answered(5), *options)
    assert (stopped.status, "3 were checked" in stopped.out) == (2, True)
    file.write_bytes(file.read_bytes() + b'{"torn')
    server.read = read
    server.seen.clear()
    assert quality(answered(5), *options).out == quality(answered(5), *options).out
    assert len(server.asked()) == 4
    quality(answered(1), *options, "--max-tokens=9")
    assert len(server.asked()) == 6


def test_a_refused_question_is_left_out_unless_all_are(quality, server):
    server.read = lambda prompt: 400 if "vault 2?" in prompt else read(prompt)
    result = quality(answered(3), "--excerpt=0.3")
    assert "Request 2 is left out" in result.err
    assert (result.status, "2 were checked" in result.out) == (TOO_FEW, True)
    server.read = lambda _: 400
    result = quality(answered(30), "--excerpt=0.3")
    assert (result.status, result.out, result.err.count("Not this one")) == (2, "", 5)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"query": "Why?", "chunks": ["a"]}], 'the "text" of each chunk'),
        ([{"weaver_format": 1, "chunks": [{"id": "a", "tokens": 90}]}], "WEAVER_TRACE_TEXT=1"),
        ([row(0, query=None)], 'needs its "query"'),
        ([row(0, chunks=[])], "has any chunks"),
        ([row(0, answers=[{"value": 1}])], "should be a text or a number"),
    ],
)
def test_a_bad_row_is_named_before_anything_is_asked(quality, server, rows, cause):
    result = quality(rows)
    assert (result.status, server.asked()) == (2, [])
    assert cause in result.err


@pytest.mark.parametrize(
    "content",
    [
        """query,answers,chunks\nWhich?,"['K2', 'K1']",['{}']""",
        "qid,query,answer,text,rank\n1,Which?,K1,{},1",
        '{"question": "Which?", "answer": "generated", "ground_truth": "K1", "contexts": ["{}"]}',
        '{"question": "Which?", "answer": "made", "ground_truths": ["K1"], "contexts": ["{}"]}',
        '{"query": "Which?", "answers": {"text": ["K1"]}, "chunks": ["{}"]}',
    ],
)
def test_the_correct_answers_are_found_in_other_forms(cli, server, content):
    trace = content.replace("{}", f"{FILLER} The code is K1. {FILLER}")
    trace = trace.replace("Which?", "Which code?").encode()
    options = "--engine", server.url, "--json", "--excerpt=0.3", "--whole=0"
    found = json.loads(cli("quality", "-", *options, stdin=trace).out)
    assert found["exact_match"]["before"] == 1


@pytest.mark.parametrize("content", ['{"query": "Mine"}', '{"weaver_answers": 1}\n[1]\n'])
def test_another_file_is_not_written_to(quality, tmp_path, content):
    (file := tmp_path / "other.jsonl").write_text(content)
    assert "other.jsonl" in quality(answered(1), "--resume", file).err
    assert file.read_text() == content


def test_answers_of_the_first_format_are_read(tmp_path):
    (file := tmp_path / "answers.jsonl").write_bytes((FIXTURES / "answers-v1.jsonl").read_bytes())
    assert Saved(file).known == {key_of("m 128", ["Be brief.", "Why?"]): "So."}

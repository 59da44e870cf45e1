"""Shadow mode, and the trace file that it is used with."""

import json
import subprocess
import sys
import time

import pytest

from tests.support import FIXTURES, chunks, json_lines, names, passage
from weaver import Chunk, Weaver, weave
from weaver.prompt import PromptBuilder


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.jsonl"


def test_shadow_mode_leaves_every_way_in_alone(monkeypatch, path):
    from langchain_core.documents import Document
    from langchain_core.runnables import RunnableLambda

    from weaver.adapters.langchain import WeaverRetriever

    for name, value in {"SHADOW": "True", "TRACE": path, "PIN": 1, "POLICY": "sorted"}.items():
        monkeypatch.setenv(f"WEAVER_{name}", str(value))
    weaver, texts = Weaver(), [passage(name) for name in "bac"]
    base = RunnableLambda(lambda _: [Document(text) for text in texts])
    assert weaver.reorder(texts) == weave(lambda: texts)() == texts
    found = WeaverRetriever(retriever=base, weaver=weaver).invoke("?")
    assert [document.page_content for document in found] == texts
    assert PromptBuilder(weaver).build(texts, "?").plan.order == [0, 1, 2]
    batch = weaver.plan_batch([texts, ["x"], [object()], texts[::-1]])
    assert [(key, plan.order[0]) for key, plan in batch.items()] == [(n, 0) for n in range(4)]
    assert len(json_lines(path.read_text())) == 3


def test_a_line_holds_hashes_lengths_scope_and_time_but_no_text(path):
    weaver, start = Weaver(trace=path), time.time()
    weaver.reorder([Chunk("secret a", tokens=90), Chunk(id="secret b")], scope="secret tenant")
    weaver.reorder([Chunk("secret b", tokens=70), Chunk("secret a", tokens=90)], prefix="secret")
    one, two = json_lines(path.read_text())
    assert "secret" not in path.read_text()
    assert [chunk.get("tokens") for chunk in one["chunks"] + two["chunks"]] == [90, None, 70, 90]
    assert one["chunks"][0]["id"] == two["chunks"][1]["id"]
    assert one["chunks"][1]["id"] != two["chunks"][0]["id"]  # an id is not a text
    assert ("scope" in one, "scope" in two, "prefix" in two) == (True, False, True)
    assert start - 1 < one["time"] <= two["time"] < time.time() + 1
    assert path.stat().st_mode & 0o077 == 0


def test_text_is_written_when_asked_for_and_in_the_retrievers_order(path):
    weaver, texts = Weaver(trace=path, trace_text=True), [passage("서울\n\ud800"), passage("b")]
    weaver.reorder(texts)
    assert weaver.reorder(texts[::-1]) == texts
    assert [c["text"] for c in json_lines(path.read_text())[1]["chunks"]] == texts[::-1]


def test_the_salt_key_keys_the_hashes(path):
    for key in (None, None, "x" * 16, "x" * 16, "y" * 16):
        Weaver(trace=path, salt_key=key).reorder(["a"])
    ids = [row["chunks"][0]["id"] for row in json_lines(path.read_text())]
    assert list(map(ids.index, ids)) == [0, 0, 2, 2, 4]


def test_a_request_is_written_once_and_only_when_it_is_sent(path):
    weaver = Weaver(trace=path)
    plan = weaver.plan(chunks("ab"))
    weaver.cancel(plan)
    assert path.read_text() == ""
    weaver.record(plan), weaver.cancel(plan), weaver.record(plan), weaver.observe(plan, 0)
    assert len(json_lines(path.read_text())) == 1


def test_replay_tells_what_a_weaver_would_have_predicted(cli, path):
    def serve(weaver):
        builder, history = PromptBuilder(weaver, layout="history_first"), []
        for number, order in enumerate(["abc", "cba", "bcd", "dab", "cab", "bad"] * 3):
            found, scope = [passage(name) for name in order], "xxy"[number % 3]
            prompt = builder.build(found, "Why?", history=history, scope=scope)
            history = prompt.history("Because.") if number % 6 == 4 else []
            weaver.record(prompt.plan)
        stats = weaver.stats()
        return stats.predicted_cached_tokens / stats.predicted_prompt_tokens

    before, after = serve(Weaver(shadow=True, trace=path)), serve(Weaver())
    policies = json.loads(cli("replay", path, "--json").out)["policies"]
    assert policies["retrieval"]["hit_rate"] == pytest.approx(before, abs=1e-4)
    assert policies["best"]["hit_rate"] == pytest.approx(after, abs=1e-4)
    assert after > before


def test_processes_share_the_file_and_agree_on_its_hashes(path):
    script = """if True:
        import sys, weaver
        own = weaver.Weaver(trace=sys.argv[1], trace_text=True)
        for n in range(300):
            own.reorder(["a", "x" * 31 * n], scope=("t", 1), prefix=(frozenset("abcdef"), 0.5))
    """
    writers = [subprocess.Popen([sys.executable, "-c", script, path]) for _ in range(4)]
    assert [writer.wait() for writer in writers] == [0] * 4
    rows = json_lines(path.read_text().replace("\n\n", "\n"))
    assert len(rows) == 1200
    assert len({(row["scope"], row["prefix"], row["chunks"][0]["id"]) for row in rows}) == 1


def test_a_crash_at_any_byte_loses_only_that_line(cli, path):
    weaver = Weaver(trace=path)
    weaver.reorder(chunks("ab"))
    line = path.read_bytes()
    for cut in range(1, len(line) - 1, 5):
        path.write_bytes(line + line[:cut])
        for whole in (1, 2):  # as the crash left it, and after the service has gone on
            result = cli("plan", path)
            assert (result.status, len(json_lines(result.out))) == (0, whole)
            assert f"{path}, line 2 is cut short" in result.err
            weaver.reorder(chunks("ab"))


@pytest.mark.parametrize("start", [b"{", b'{"weaver_format":1,', b"\0" * 9, b'{"weaver_\0\0'])
def test_a_crash_in_the_first_line_is_survived_too(cli, path, start):
    path.write_bytes(start)
    Weaver(trace=path).reorder([Chunk(id="a"), "b"])
    result = cli("plan", path)
    assert len(json_lines(result.out)) == 1
    assert all(told in result.err for told in ("cut short", "200 tokens", "may be estimates"))


def test_the_file_can_be_rotated_and_a_failed_write_does_not_fail_the_request(path, caplog):
    weaver = Weaver(trace=path)
    weaver.reorder(chunks("ab"))
    path.rename(path.with_suffix(".1"))
    weaver.reorder(chunks("ab"))
    assert len(json_lines(path.read_text())) == 1
    path.unlink(), path.mkdir()
    assert names(weaver.reorder(chunks("ba"))) == "ab"
    assert weaver.stats().errors == 1
    assert f"cannot write to {path}: Is a directory" in caplog.text


def test_the_commands_that_read_a_trace_neither_write_nor_shadow(cli, monkeypatch, path):
    plain = cli("plan", FIXTURES / "trace-v1.jsonl").out
    monkeypatch.setenv("WEAVER_TRACE", str(path))
    monkeypatch.setenv("WEAVER_SHADOW", "1")
    assert cli("plan", FIXTURES / "trace-v1.jsonl").out == plain
    assert cli("replay", FIXTURES / "trace-v1.jsonl").status == 0
    assert not path.exists()


def test_a_recorded_trace_of_format_1_opens_whole(cli):
    result = cli("replay", FIXTURES / "recorded-v1.jsonl", "--json", "--policy=greedy")
    policies = json.loads(result.out)["policies"]
    # Four prompts of 32 + 160 + 16 tokens, the last with 48 of history. Only it and the third
    # share the first's head, and only the third can match its chunks.
    assert policies["retrieval"]["computed_tokens"]["mean"] == (4 * 208 + 48 - 2 * 32) / 4
    assert policies["greedy"]["computed_tokens"]["mean"] == (4 * 208 + 48 - 2 * 32 - 160) / 4
    assert result.err == ""

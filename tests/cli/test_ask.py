import io
import os
import re
import socket
import sys

import pytest

from tests.support import VLLM_URL, needs_vllm
from weaver.cli.output import printable
from weaver.engines.protocol import EngineError


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "town.md").write_text(
        "# Town\n\nThe mayor of Elmford is Alice. She lives by the mill."
    )
    (tmp_path / "[red]river.txt").write_text("The river Wend runs through the valley to the sea.")
    return tmp_path


def cached(err):
    return [int(n) for n in re.findall(r"(\d+) of \d+ prompt tokens were cached", err)]


@pytest.mark.parametrize(
    "engine", ["embedded", pytest.param(VLLM_URL, marks=needs_vllm, id="vllm")]
)
@pytest.mark.slow
def test_it_answers_with_its_sources(cli, docs, engine):
    options = "--docs", docs, "--engine", engine, "--max-tokens", 16, "--scope", "acme"
    result = cli("ask", "Who is the mayor of Elmford?", *options)
    answer, sources = result.out.split("Sources, best match first:")
    assert result.status == 0
    assert "Alice" in answer
    assert re.findall(r"\] (\S+):1", sources) == ["town.md", "[red]river.txt"]
    assert cached(result.err) == [0]


class Typist(io.RawIOBase):
    """Standard input that runs a generator, which can act between two questions."""

    def __init__(self, lines):
        self.lines = lines

    def readable(self):
        return True

    def readinto(self, buffer):
        line = next(self.lines, b"")
        buffer[: len(line)] = line
        return len(line)


@pytest.mark.slow
def test_it_keeps_asking_with_a_warm_cache_and_follows_edits(cli, docs):
    def session():
        yield b"Who is the mayor of Elmford?\r\n"
        yield b"\n"
        yield b"Where does the river Wend run?\n"
        yield b"\xff\n"
        town = docs / "town.md"
        before = town.stat()
        town.write_text(town.read_text().replace("Alice", "Bruno"))
        os.utime(town, ns=(before.st_atime_ns, before.st_mtime_ns))
        yield b"Who is the mayor of Elmford?\n"

    stdin = io.BufferedReader(Typist(session()))
    result = cli("ask", "--docs", docs, "--max-tokens", 16, stdin=stdin)
    first, _, last, _ = result.out.split("Sources, best match first:")
    cold, warm, edited = cached(result.err)
    assert ("Alice" in first, "Bruno" in last) == (True, True)
    assert cold < edited < warm
    assert (result.status, "not UTF-8" in result.err) == (2, True)


@pytest.mark.slow
def test_cag_preloads_once_keeps_its_kv_and_follows_edits(cli, docs, tmp_path_factory):
    def session():
        yield b"Who is the mayor of Elmford?\n"
        (docs / "town.md").write_text((docs / "town.md").read_text().replace("Alice", "Bruno"))
        yield b"Who is the mayor of Elmford?\n"

    file = tmp_path_factory.mktemp("kv") / "notes.kv"
    options = "ask", "--docs", docs, "--mode=cag", "--max-tokens=16", "--kv-file", file
    result = cli(*options, stdin=io.BufferedReader(Typist(session())))
    first, second, _ = result.out.split("Sources: all 2 passages")
    assert (result.status, "Alice" in first, "Bruno" in second) == (0, True, True)
    assert min(cached(result.err)) > 80
    stale = cli(*options, "Why?")
    assert (stale.status, "another text" in stale.err) == (2, True)


@pytest.mark.parametrize("past", [False, True])
@pytest.mark.slow
def test_hybrid_starts_its_first_question_from_a_pack(cli, docs, monkeypatch, past):
    monkeypatch.setenv("WEAVER_CACHED_PRICE", "0.1")  # so that nothing depends on a timing
    (docs / "past.csv").write_text("Who?\nWhere?\n")
    options = ["--past-questions", docs / "past.csv"] * past
    result = cli("ask", "Who?", "--docs", docs, "--mode=hybrid", "--max-tokens=1", *options)
    assert "Preloading 2 passages in 1 packs" in result.err
    assert cached(result.err)[0] > 80


@pytest.mark.slow
def test_it_bridges_and_marks_what_it_added(cli, docs, monkeypatch):
    monkeypatch.setenv("WEAVER_CACHED_PRICE", "0")
    (docs / "pay.md").write_text("Wages are paid by the bank on the last Friday of each month.")
    asked = b"Is the mayor Alice of Elmford by the river?\nAre wages paid at the river Wend?\n"
    result = cli("ask", "--docs", docs, "-k2", "--bridge=2", "--max-tokens=1", stdin=asked)
    assert re.search(r"3\. \S+ town.md:1 \(added from the cache\)", result.out)


@pytest.mark.slow
def test_it_goes_on_if_the_engine_cannot_be_timed_and_keeps_a_lower_window(cli, docs, monkeypatch):
    def noisy(engine):
        raise EngineError("the timings are too noisy")

    monkeypatch.setattr(sys.modules["weaver.cli.ask"], "probe", noisy)
    monkeypatch.setenv("WEAVER_WINDOW_TOKENS", "100")
    (docs / "pay.md").write_text("Wages are paid by the bank on the last Friday of each month.")
    asked = b"Is the mayor Alice of Elmford by the river?\nAre wages paid at the river Wend?\n"
    result = cli("ask", "--docs", docs, "-k2", "--bridge=2", "--max-tokens=1", stdin=asked)
    assert (result.status, "default prices: the timings" in result.err) == (0, True)
    assert "added from the cache" not in result.out


def test_an_engine_that_is_down_is_one_line(mistake, docs):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        assert "cannot reach the engine" in mistake("ask", "Why?", "--docs", docs, "--engine", url)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([" "], "question is empty"),
        (["Why?", "--docs", "nowhere"], "not a folder"),
        (["Why?", "--policy", "fastest"], "policy"),
        (["Why?", "--kv-file", "notes.kv"], "needs --mode cag"),
        (["Why?", "--past-questions", "past.txt"], "needs --mode hybrid"),
        (["Why?", "--pack-tokens", 9], "needs --mode hybrid"),
        (["Why?", "--mode=cag", "--pin=1"], "retrieves nothing"),
        (["Why?", "--mode=hybrid", "--bridge=0"], "a bridge of more than 0"),
        (["Why?", "--mode=hybrid", "--policy=greedy"], "the policy best"),
        (["Why?", "-k", 0], "--top-k"),
        (["Why?", "--vllm-options", "{"], "JSON object"),
        (["Why?", "--vllm-options", '{"seed": 1}'], "only to --engine vllm"),
    ],
)
def test_a_mistake_is_one_line(mistake, docs, arguments, cause):
    assert cause in mistake("ask", "--docs", docs, *arguments)


def test_text_cannot_drive_the_terminal():
    assert printable("a\x1b]0;title\x07\tb\r\n\x9b") == "a]0;title\tb\n"

import gzip
import json
import random
import re
from contextlib import closing
from html.parser import HTMLParser

import pytest

from eval import oracle_gap
from tests.support import FIXTURES, ROOT, VLLM_URL, needs_vllm
from weaver.engines.discovery import discover
from weaver.replay.trace import Trace

TRACE = FIXTURES / "trace-v1.jsonl"
CHAT = b"session,chunks\n1,a b\n1,b a\n2,c a b\n"


def test_it_opens_with_the_verdict_and_the_lines_to_paste_and_prints_every_part(cli):
    result = cli("replay", "-", "--sweep", "--batch", stdin=gzip.compress(CHAT))
    advice, figures = result.out.split("What it rests on")
    assert advice.startswith("Turn weaver on if your chunks come first")
    assert "weaver.reorder(chunks)" in "".join(advice.splitlines()[:12])
    for part in ("simulated", "sorted", "batch", "spanning tree", "3,200,000", "append_only"):
        assert part in figures
    assert "The trace is short" in advice
    assert "200 tokens" in result.err


def test_a_bridge_is_shown_with_its_growth_and_its_cost(cli, monkeypatch):
    arguments = "replay", "-", "--bridge=1", "--chunk-tokens=96"
    trace = b"chunks\na|b|c\nc|a\n"
    best = json.loads(cli(*arguments, "--json", stdin=trace).out)["policies"]["best"]
    assert (best["saving"], best["prompt_growth"]) == (0.3, round(800 / 704, 3))
    assert best["cost_saving"] == round(1 - (448 + 35.2) / (640 + 6.4), 4)
    assert "Bridging pays" in cli(*arguments, stdin=trace).out
    monkeypatch.setenv("WEAVER_CACHED_PRICE", "0.48")
    assert "Bridging is not worth it" in cli(*arguments, stdin=trace).out


def test_json_is_one_object_whose_every_field_is_described(cli):
    report = json.loads(cli("replay", "-", "--json", "--sweep", stdin=CHAT).out)
    assert list(report["policies"]) == ["retrieval", "sorted", "greedy", "best", "oracle"]
    parts = report, report["policies"]["best"], report["ceilings"], report["sweep"][0]
    parts += report["layouts"]["append_only"], report["warm_up"][0]
    parts += report["forecast"], report["forecast"]["steps"]["order"]
    docs = (ROOT / "docs" / "reference" / "replay.md").read_text("utf-8")
    assert [name for part in parts for name in part if f"`{name}`" not in docs] == []


def test_the_options_reach_the_simulation(cli):
    def mean(*options, policy="retrieval"):
        report = json.loads(cli("replay", "-", "--json", *options, stdin=b'["a"]\n["a"]\n').out)
        return report["policies"][policy]["computed_tokens"]["mean"]

    assert mean() == (312 + 56) / 2
    assert mean("--head-tokens=0", "--tail-tokens=1", "--chunk-tokens=32") == (33 + 1) / 2
    assert mean("--block-size=100") == (312 + 112) / 2
    assert mean("--cache-tokens=1") == 312
    narrowed = json.loads(cli("replay", TRACE, "--json", "--policy=Greedy", "--pin=1").out)
    assert list(narrowed["policies"]) == ["retrieval", "greedy", "oracle"]
    assert [each["top_chunk_moved"] > 0 for each in narrowed["policies"].values()] == [0, 1, 1]


@pytest.mark.parametrize("content", [CHAT + b'3,"<i>', b'{"chunks": []}'])
def test_the_page_stands_alone_and_keeps_names_as_text(cli, tmp_path, content):
    trace, page = tmp_path / "<script>&.csv", tmp_path / "page.html"
    trace.write_bytes(content)
    assert json.loads(cli("replay", trace, "--html", page, "--json").out)["sweep"]
    tags, parser, text = [], HTMLParser(), page.read_text("utf-8")
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.feed(text)
    assert (tags.count("svg"), tags.count("script")) == (3, 0)
    assert "&lt;script&gt;&amp;.csv" in text
    assert set(re.findall(r'(?:href="|src="|url\()(#|data:|.)', text)) == {"#", "data:"}


def test_a_page_that_cannot_be_written_is_refused_before_the_run(mistake, tmp_path):
    (trace := tmp_path / "trace.csv").write_bytes(CHAT)
    assert "an input" in mistake("replay", trace, "--html", trace)
    assert "folder that exists" in mistake("replay", trace, "--html", tmp_path / "no" / "page.html")
    assert trace.read_bytes() == CHAT


@needs_vllm
def test_it_agrees_with_vllm_under_eviction(cli, tmp_path):
    rng, path = random.Random(0), tmp_path / "trace.json"
    pool = [{"id": n, "tokens": rng.randint(20, 110)} for n in range(8)]
    path.write_text(json.dumps([rng.sample(pool, 3) for _ in range(40)]))
    trace = Trace(path, head=40, tail=25)
    with closing(discover(VLLM_URL)) as engine:
        measured = oracle_gap.measure(
            engine, [row.request for row in trace], ["best"], trace.settings
        )

    def simulated(capacity):
        shape = f"--cache-tokens={capacity}", f"--block-size={engine.block_size}"
        result = cli("replay", path, "--json", "--head-tokens=40", "--tail-tokens=25", *shape)
        return 40 * json.loads(result.out)["policies"]["best"]["computed_tokens"]["mean"]

    reported = sum(measured["best"].computed)
    assert simulated(engine.cache_tokens) == pytest.approx(reported, abs=engine.block_size + 1)
    if simulated(10**6) == simulated(engine.cache_tokens):
        pytest.skip("the server's cache is too large to evict in this test")

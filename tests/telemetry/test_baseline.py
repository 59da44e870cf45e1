"""What weaver says it saved, against what was saved."""

import random
import subprocess
import sys

import pytest
from opentelemetry.sdk.trace import TracerProvider
from prometheus_client import CollectorRegistry

from tests.support import SHARED, chunks, free_port, needs_shared, passage
from weaver import Chunk, Weaver
from weaver.prompt import PromptBuilder
from weaver.rewrite.simulation import Length, TokenFit


def counted(weaver):
    return weaver.stats().baseline_tokens, weaver.stats().predicted_saved_tokens


def test_an_order_saves_and_a_cancel_takes_that_back():
    weaver = Weaver(baseline=True, head_tokens=0, tail_tokens=0)
    weaver.reorder(chunks("ab"))
    weaver.record(plan := weaver.plan(chunks("ba")))
    assert counted(weaver) == (384, 192)
    weaver.cancel(plan)
    assert counted(weaver) == (192, 0)
    weaver.record(plan)  # the baseline has not kept the prompt that was never sent
    weaver.reorder(chunks("ba"))  # but it would have had this one too
    assert counted(weaver) == (384, 192)


@pytest.mark.parametrize("settings", [{}, {"baseline": True, "shadow": True}])
def test_nothing_is_claimed_without_a_baseline_or_in_shadow_mode(settings):
    weaver = Weaver(**settings)
    for names in ("ab", "ba", "ab"):
        weaver.reorder(chunks(names))
    assert (weaver.stats().predicted_saved_tokens, weaver.stats().measured_saving) == (0, None)


def test_a_restart_or_an_engine_that_caches_nothing_saves_nothing():
    weaver = Weaver(baseline=True, replicas=["only"])
    weaver.reorder(chunks("ab"))
    weaver.set_replica("only", restarted=True)
    weaver.reorder(chunks("ba"))
    assert weaver.stats().predicted_saved_tokens == 0
    draw, saved = random.Random(0), []
    for _ in range(60):
        weaver.observe(weaver.plan(chunks(draw.sample("abcdef", 6))), 0)
        saved.append(weaver.stats().predicted_saved_tokens)
    assert saved[30] == saved[-1]


@pytest.mark.parametrize(
    "settings", [{"layers": "sliding"}, {"layers": "mamba"}, {"engine": "deepseek"}], ids=str
)
def test_the_baseline_is_what_the_retrievers_order_computes_in_any_cache(settings):
    draw = random.Random(0)
    weaver, plain = Weaver(baseline=True, **settings), Weaver(shadow=True, **settings)
    for _ in range(100):
        items = chunks(draw.sample("abcdef", 3), 400)
        for each in (weaver, plain):
            each.observe(each.plan(items), None)
    old, new = (
        s.predicted_prompt_tokens - s.predicted_cached_tokens
        for s in (plain.stats(), weaver.stats())
    )
    assert counted(weaver) == (old, old - new)


@needs_shared
@pytest.mark.parametrize(
    ("data", "trace", "settings"),
    [
        ("ragpulse", "trace", {}),
        ("mtrag", "trace", {"bridge": 1, "cache_tokens": 50_000}),
        ("squad", "trace-top10", {"keep": 5}),
        ("doc2dial", "trace", {"excerpt": 0.3, "bridge": 1, "cache_tokens": 100_000}),
    ],
)
def test_it_agrees_with_the_independent_scorer(tool, data, trace, settings):
    folder, score = SHARED / "data" / data, tool("score")
    corpus = {row["id"]: row for row in score.read(folder / "corpus.jsonl")}
    weaver, came, sent, tokens = Weaver(baseline=True, **settings), [], [], {}

    def named(chunk, text):
        """An engine knows a chunk by its text. An excerpt's marks stand for two tokens more."""
        whole = text == chunk.text
        length = chunk.tokens if whole else round(chunk.tokens * len(text) / len(chunk.text)) + 2
        tokens[text or chunk.id] = length
        return text or chunk.id

    for row in score.read(folder / f"{trace}.jsonl")[:1000]:
        items = [Chunk(corpus[n].get("text"), n, corpus[n]["tokens"]) for n in row["chunks"]]
        weaver.record(plan := weaver.plan(items, allow=True, query=row.get("query")))
        came.append([named(chunk, chunk.text) for chunk in items[: settings.get("keep")]])
        sent.append([*map(named, plan.chunks, plan.texts)])
    size = settings.get("cache_tokens", score.CACHE)
    old, new = (sum(n for n, _ in score.prefill(each, tokens, size)) for each in (came, sent))
    assert counted(weaver) == pytest.approx((old, old - new), abs=0.01 * new)


@pytest.mark.parametrize("count", [lambda s: 1.3 * s.by_kind, lambda s: 0.9 * s.by_characters])
def test_the_fit_learns_a_tokenizer_and_passes_over_a_template_and_an_image(count):
    draw, fit = random.Random(0), TokenFit()
    for _ in range(200):
        size = Length.of("word " * draw.randint(200, 900) + "1,2;" * draw.randint(0, 150))
        fit.learn(size, round(count(size)) + 300)
        fit.learn(size, 50_000)
    for text in ("word " * 100, "1,2;" * 100):
        assert fit.tokens(Length.of(text)) == pytest.approx(count(Length.of(text)), rel=0.03)


def test_a_loss_shows_in_the_metrics_though_no_counter_falls():
    weaver, registry = Weaver(baseline=True, head_tokens=0, policy="sorted"), CollectorRegistry()
    registry.register(weaver.collector())
    for names in ("x", "x", "za", "zb", "zc"):  # sorting takes the shared chunk from the front
        weaver.observe(plan := weaver.plan(chunks(names)), plan.cached_tokens)
    saved, baseline, computed = (
        registry.get_sample_value(f"weaver_{name}_tokens_total")
        for name in ("saved", "baseline", "computed")
    )
    assert (weaver.stats().saved_tokens, saved, computed - baseline) == (-192, 0, 192)


def test_the_current_span_gets_the_figures_of_its_own_request_alone():
    weaver = Weaver(baseline=True, head_tokens=0, tail_tokens=8)
    tracer = TracerProvider().get_tracer("test")
    with tracer.start_as_current_span("first"):
        weaver.record(late := weaver.plan(chunks("ab")))
    with tracer.start_as_current_span("second") as span:
        weaver.observe(weaver.plan(chunks("ba")), 176)
        weaver.observe(late, 0)
    told = {"chunks": 2, "prompt_tokens": 200, "cached_tokens": 192}
    told |= {"predicted_saved_tokens": 192, "reported_cached_tokens": 176}
    assert dict(span.attributes) == {f"weaver.{name}": value for name, value in told.items()}


def test_neither_library_is_imported_unasked():
    code = "import sys, weaver; weaver.Weaver(baseline=True).reorder(['a']); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"opentelemetry", "prometheus_client"}.isdisjoint(loaded)


def test_a_worker_that_may_see_only_part_of_the_traffic_says_so(caplog, tmp_path):
    Weaver(baseline=True, store=tmp_path / "state").close()
    assert "understates" not in caplog.text
    Weaver(baseline=True, store=f"redis://127.0.0.1:{free_port()}").close()
    assert "understates" in caplog.text


def served(weaver, head, comes_first, whole_reply, requests=150):
    """Return the tokens that an engine computes, whose prompts have a head of that length."""
    draw, prefixes, computed = random.Random(0), set(), 0
    for number in range(requests):
        plan = weaver.plan(chunks(draw.sample("abcdefghijklmnopqrst", 3)))
        parts = [f"question {number}"] * (not comes_first) + [each.text for each in plan.chunks]
        starts = [tuple(parts[:n]) for n in range(len(parts) + 1)]
        hits = len(prefixes.intersection(starts))
        prefixes.update(starts)
        prompt, cached = head + 3 * 96 + 48, hits and head + 96 * (hits - 1)
        usage = {"prompt_tokens": prompt, "prompt_tokens_details": {"cached_tokens": cached}}
        weaver.observe(plan, {"usage": usage} if whole_reply else cached)
        computed += prompt - cached
    return computed


@pytest.mark.parametrize("whole_reply", [False, True])
@pytest.mark.parametrize("head", [0, 16, 64, 1024])
def test_a_saving_counts_as_far_as_the_reports_bear_it_out(head, whole_reply, caplog):
    weaver = Weaver(baseline=True)
    served(weaver, head, False, whole_reply)
    assert weaver.stats().saved_tokens == 0
    assert caplog.text.count("stands before the chunks in your prompt") == 1
    caplog.clear()
    weaver = Weaver(baseline=True)
    real = served(Weaver(shadow=True), head, True, False) - served(weaver, head, True, whole_reply)
    assert real > 5000
    assert 0.4 * real < weaver.stats().saved_tokens <= real
    if head:  # else no report shows that the assumed one is too long
        assert weaver.stats().saved_tokens > 0.95 * real
        assert caplog.text == ""


def test_with_no_report_a_saving_counts_only_if_weaver_built_the_prompt():
    blind, seeing = Weaver(baseline=True), Weaver(baseline=True)
    for names in ("ab", "ba"):
        blind.observe(blind.plan(list(map(passage, names))), None)
        seeing.record(PromptBuilder(seeing).build(list(map(passage, names)), "Why?").plan)
    assert blind.stats().predicted_saved_tokens > blind.stats().saved_tokens == 0
    assert seeing.stats().predicted_saved_tokens == seeing.stats().saved_tokens > 0


def test_each_total_of_the_stats_is_a_described_counter():
    weaver = Weaver()
    weaver.record(plan := weaver.plan(["a", "b"]))
    weaver.cancel(plan)
    families = {each.name: each for each in weaver.collector().collect()}
    cancelled = families["weaver_cancelled"]
    assert (cancelled.type, cancelled.samples[0].value) == ("counter", 1)
    assert cancelled.documentation == "Requests whose record was taken back."
    assert all(each.documentation for each in families.values())
    assert "weaver_resident_tokens" not in families  # it falls, so it is no counter

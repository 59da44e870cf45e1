import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eval.oracle_gap import planner_of
from weaver.core.request import Request
from weaver.replay import run
from weaver.replay.report import LayoutCost
from weaver.replay.tally import Histogram, planner_for, serve
from weaver.replay.trace import TraceRequest
from weaver.settings import Settings


def row(keys, session=None, prefix=None, tail=48, time=None):
    keys = [ord(key) if isinstance(key, str) else key for key in keys]
    request = Request((None, prefix), keys, [96] * len(keys), [None] * len(keys), keys, 64, tail)
    request.items = keys
    return TraceRequest(0, request, session, time)


def test_the_figures_of_a_trace_worked_by_hand():
    report = run.replay([row("ab"), row("cba"), row("cb")], Settings(), batch=True)
    # Retrieval order computes 304 + 336 + 48. Greedy sends the second as "abc": 304 + 144 + 240.
    assert report.policies["retrieval"].computed_tokens.mean == pytest.approx(688 / 3, abs=0.01)
    greedy = report.policies["greedy"]
    assert (greedy.saving, greedy.median_saving) == (0, round(1 - 240 / 304, 4))
    assert greedy.hit_rate == round(1 - 688 / 1008, 4)
    assert (greedy.top_chunk_moved, greedy.top_chunk_shift.mean) == (0.3333, 0.67)
    assert report.policies["batch"].saving == round(1 - (304 + 144 + 144) / 688, 4)
    assert report.ceilings.spanning_tree == round(1 - (1008 - 2 * 256) / 688, 4)
    assert report.ceilings.recurrence == round(1 - (64 + 3 * 96 + 3 * 48) / 688, 4)
    assert (report.layouts, report.sweep) == ({}, [])


def test_a_prompt_that_is_cached_whole_still_computes_its_last_block():
    report = run.replay([row("a", tail=0)] * 3, Settings())
    assert report.policies["best"].computed_tokens.p50 == 16


def test_the_three_layouts_worked_by_hand():
    trace = [row("ab", "chat"), row("ba", "chat"), row("ac", "chat")]
    layouts = run.replay(trace, Settings(), turn_tokens=80).layouts

    def layout(before, after, prompt):
        return LayoutCost(*(round(sum(each) / 3, 1) for each in (before, after, prompt)))

    # A message adds 5 tokens to the head's 64, a chunk's 96, a question's 48 or an answer's 32.
    assert layouts == {
        "history_first": layout([314, 340, 334], [314, 340, 334], [314, 404, 494]),
        "chunks_first": layout([314, 340, 334], [314, 100, 334], [314, 404, 494]),
        "append_only": layout([314, 100, 190], [314, 100, 190], [314, 404, 590]),
    }
    narrow = run.replay(trace, Settings(window_tokens=400), turn_tokens=80).layouts
    # The third prompt would not fit, so its conversation starts afresh.
    assert narrow["history_first"] == layout([314, 340, 154], [314, 340, 154], [314, 404, 314])


def test_each_size_of_the_sweep_is_a_replay_at_that_size():
    trace = [row([n % 7, n % 5 + 10, n % 3 + 20][:: n % 2 or -1]) for n in range(700)]
    sweep = run.replay(trace, Settings(cache_tokens=8000), sweep=True).sweep
    assert [size.cache_tokens for size in sweep] == [500 << n for n in range(8)]
    assert len({size.saving for size in sweep}) > 4
    for size in sweep:
        best = run.replay(trace, Settings(cache_tokens=size.cache_tokens), policies=()).policies[
            "best"
        ]
        assert (size.saving, size.hit_rate) == (best.saving, best.hit_rate)


def test_a_long_trace_is_sampled_and_its_warm_up_has_few_points(monkeypatch):
    monkeypatch.setattr(run, "SAMPLE_REQUESTS", 600)
    trace = [row([n % 9, n % 4 + 10][:: n % 5 % 2 or -1], time=n) for n in range(1301)]
    report, start = run.replay(trace, Settings()), run.replay(trace[:600], Settings())
    assert (report.requests, report.sampled_requests) == (1301, 600)
    assert report.ceilings.spanning_tree == start.ceilings.spanning_tree
    assert 32 <= len(report.warm_up) <= 64
    for moment in report.warm_up[5], report.warm_up[-1]:
        then = run.replay(trace[: moment.requests], Settings())
        assert moment.savings == {name: each.saving for name, each in then.policies.items()}
        assert moment.seconds == moment.requests - 1
    assert "backwards" in run.replay(trace[::-1], Settings()).notes[0]


@pytest.mark.parametrize(
    ("make", "capacity", "verdict", "cause"),
    [
        (lambda n: row([n // 2 * 2, n // 2 * 2 + 1][:: n % 2 or -1]), 9000, "yes", "pin 1"),
        (lambda n: row([2 * n, 2 * n + 1]), 9000, "no", "little more to reuse"),
        (lambda n: row("abc"), 9000, "no", "Today 88%"),
        (lambda n: row("abc", prefix=n), 9000, "no", "a clock"),
        (lambda n: row(range(n % 100 * 3, n % 100 * 3 + 3)), 9000, "no", "--sweep"),
        (
            lambda n: row([-1 - n // 2, *range(n * 9, n * 9 + 6)][:: -(n % 2) or 1]),
            9000,
            "slight",
            "little",
        ),
    ],
)
def test_the_recommendation_names_the_cause(make, capacity, verdict, cause):
    report = run.replay(map(make, range(400)), Settings(cache_tokens=capacity))
    assert report.verdict == verdict
    assert ("This will not help you" in report.recommendation[0]) == (verdict == "no")
    assert cause in report.recommendation[1]


@given(st.lists(st.integers(0, 50), min_size=2))
def test_percentiles_are_exact(values):
    spread = Histogram(values).spread()
    cuts = statistics.quantiles(values, n=100, method="inclusive")
    assert [spread.p50, spread.p95, spread.p99] == pytest.approx(
        [cuts[n] for n in (49, 94, 98)], abs=0.01
    )


@given(st.lists(st.lists(st.integers(0, 5), max_size=5), max_size=20), st.integers(0, 2))
def test_replays_oracle_picks_the_orders_that_the_permutations_do(asked, pin):
    settings = Settings(policy="oracle", cache_tokens=1500, block_size=64, pin=pin)
    permuting = planner_of("oracle", settings)
    searching = planner_for(settings)
    for keys in asked:
        request = row(keys).request
        assert serve(searching, request).order == serve(permuting, request).order

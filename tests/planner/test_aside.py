"""Shadow mode, the holdout and the off file, in the library."""

import random

import pytest

from eval import holdout
from tests.support import SHARED, chunks, json_lines, names, needs_shared, passage
from weaver import Weaver
from weaver.api import runtime_of
from weaver.errors import SettingsError
from weaver.planner.aside import is_held_out
from weaver.planner.excerpts import Trim

HOUR = 3600
HELD = next(n for n in range(5, 99) if is_held_out(n, 0.1))


@pytest.mark.parametrize("share", [0.1, 0.5, 1 / 24])
def test_windows_are_held_out_in_their_share_at_every_hour_of_the_day(share):
    for hour in range(24):
        held = [is_held_out(490_000 + 24 * day + hour, share) for day in range(365)]
        assert sum(held) / 365 == pytest.approx(share, abs=0.02)


def test_workers_agree_whenever_they_start(clock):
    workers = []
    for window in range(HELD - 3, HELD + 3):
        clock.now = window * HOUR + 7
        workers.append(Weaver(holdout=0.1, policy="sorted"))
        orders = {names(each.reorder(chunks("ba"))) for each in workers}
        assert orders == {"ba" if window == HELD else "ab"}


def test_each_arm_keeps_the_engines_figures_less_its_warm_up(clock):
    clock.now = (HELD - 2) * HOUR
    weaver = Weaver(holdout=0.1, head_tokens=0, tail_tokens=0)
    for number, hours in enumerate([-1.9, -1.1, -0.9, 0.4, 0.6, 1.4, 1.6]):
        clock.now = (HELD + hours) * HOUR
        reply = {
            "usage": {"prompt_tokens": 200, "prompt_tokens_details": {"cached_tokens": 2**number}}
        }
        plan = weaver.plan(chunks([f"a{number}", f"b{number}"]))
        weaver.observe(plan, reply, first_token_seconds=number)
    stats = weaver.stats()
    assert (stats.woven.cached_tokens, stats.held_out.cached_tokens) == (2 + 4 + 64, 16)
    assert (stats.woven.first_token_seconds, stats.woven.timed, stats.aside) == (9, 3, 2)
    assert stats.measured_saving == pytest.approx(1 - (600 - 70) / 3 / (200 - 16))


def test_the_off_file_undoes_every_step_and_the_cache_model_stays_true(clock, tmp_path, caplog):
    off, texts = tmp_path / "off", [*map(passage, "ABCDE")]
    weaver = Weaver(off_file=off, pin=1, keep=4, excerpt=0.3, whole=1, bridge=1)
    asked = {"query": "Where is the mill?", "allow": True}
    assert weaver.reorder(texts, **asked) != texts[:4]
    off.touch()
    clock.now += 1
    assert weaver.reorder(texts[::-1], **asked) == texts[:0:-1]
    assert weaver.plan(texts[::-1], **asked).cached_tokens > 250
    batch = weaver.plan_batch([texts[:3], texts[2::-1]])
    assert [plan.order for plan in batch.values()] == [[0, 1, 2]] * 2
    off.unlink()
    clock.now += 1
    assert weaver.reorder(texts, **asked) != texts[:4]
    assert (weaver.stats().aside, weaver.stats().errors) == (1, 0)
    assert [caplog.text.count(said) for said in ("stands aside", "at work again")] == [1, 1]


@pytest.fixture(params=["shadow", "off_file"])
def switched_off(request, tmp_path):
    """A Weaver with every step set, which is off in one of the two ways."""
    (tmp_path / "off").touch()
    switch = {"shadow": True} if request.param == "shadow" else {"off_file": tmp_path / "off"}
    steps = {"keep": 3, "pin": 1, "excerpt": 0.3, "whole": 1, "bridge": 1}
    return Weaver(trace=tmp_path / "trace", baseline=True, **steps, **switch)


def test_off_gives_the_first_kept_items_in_the_retrievers_order_and_uncut(switched_off):
    texts = [*map(passage, "ABCDEFGH")]
    asked = {"query": "Where is the mill?", "allow": True}
    for ranked in (texts, texts[1:] + texts[:1], texts[2::-1] + texts[3:], texts[:2], []):
        assert switched_off.reorder(ranked, **asked) == ranked[:3]
        assert switched_off.plan(ranked, **asked).texts == ranked[:3]
    batch = switched_off.plan_batch([texts, texts[3:], texts[2::-1] + texts[3:]])
    assert [(key, plan.order) for key, plan in batch.items()] == [(n, [0, 1, 2]) for n in range(3)]
    stats = switched_off.stats()
    assert (stats.reordered, stats.cut, stats.saved_tokens, stats.errors) == (0, 0, 0, 0)


def test_off_traces_all_that_was_retrieved_and_caches_what_was_sent(switched_off, tmp_path):
    switched_off.reorder(chunks("abcdefgh"))
    (line,) = json_lines((tmp_path / "trace").read_text())
    assert len(line["chunks"]) == 8
    plain = Weaver()
    plain.reorder(chunks("abc"))
    assert switched_off.stats().resident_tokens == plain.stats().resident_tokens


def test_off_sends_every_item_of_a_way_in_that_has_no_spares(switched_off):
    runtime = runtime_of(switched_off)
    every = Trim(given={}, ranks=[0] * 8)
    frame = runtime.frame(None, None)
    plan = runtime.items.plan(chunks("abcdefgh"), frame, order=range(8), trim=every)
    assert names(plan.chunks) == "abcdefgh"


@pytest.mark.parametrize(("cache", "warnings"), [(400_000, 1), (4_000, 0)])
def test_a_warm_up_that_is_too_short_is_warned_of(clock, caplog, cache, warnings):
    weaver, draw = Weaver(holdout=0.1, cache_tokens=cache), random.Random(0)
    for minute in range(0, 20 * 60, 2):
        clock.now = minute * 60 + HOUR
        weaver.observe(plan := weaver.plan(chunks(draw.sample("abcdefgh", 4))), plan.cached_tokens)
    assert caplog.text.count("Raise holdout_seconds") == warnings


def test_a_holdout_with_no_reports_is_warned_of(caplog):
    weaver = Weaver(holdout=0.1)
    for _ in range(400):
        weaver.reorder(chunks("ab"))
    assert caplog.text.count("holdout measures no tokens") == 1


def test_mistakes_are_named(tmp_path):
    for name, value in [("holdout", 1), ("holdout_seconds", 0), ("off_file", tmp_path / "no/off")]:
        with pytest.raises(SettingsError, match=f"^{name}: "):
            Weaver(**{name: value})
    with pytest.raises(SettingsError, match=r"^first_token_seconds"):
        (weaver := Weaver()).observe(weaver.plan(["a"]), 0, first_token_seconds="1")


@needs_shared
def test_the_estimate_is_near_the_truth_on_ragpulse():
    trace = holdout.read(SHARED / "data" / "ragpulse")
    _, stats = holdout.run(trace, 400_000, holdout=0.1)[-1]
    assert stats.measured_saving == pytest.approx(0.277, abs=0.03)  # as the scorer has it

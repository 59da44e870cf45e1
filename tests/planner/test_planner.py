from multiprocessing.reduction import ForkingPickler

import pytest

from tests.support import chunks, names
from weaver import Chunk, Stats, Weaver
from weaver.core import changes
from weaver.core.policies import Best
from weaver.core.tree import Tree

HEAD = 64


def cached(weaver, items, **context):
    return weaver.plan(chunks(items) if isinstance(items, str) else items, **context).cached_tokens


def test_the_contracts_own_example():
    weaver = Weaver(
        cache_tokens=400_000,
        block_size=16,
        head_tokens=64,
        tail_tokens=48,
        policy="best",
        bridge=0.0,
    )
    weaver.reorder(chunks("abc"), scope="acme", max_tokens=8000, allow=lambda item: True)
    plan = weaver.plan(chunks("xba"), scope="acme", max_tokens=8000, allow=lambda item: True)
    assert (names(plan.chunks), plan.order, plan.cached_tokens) == ("abx", [2, 1, 0], 256)
    weaver.record(plan)
    weaver.observe(plan, 240)
    assert weaver.stats() == Stats(
        requests=2,
        reordered=1,
        predicted_prompt_tokens=800,
        predicted_cached_tokens=256,
        observed=1,
        accurate=1,
        reported_cached_tokens=240,
        predicted_for_observed=256,
        resident_tokens=544,
    )


def test_plan_changes_nothing():
    weaver, items = Weaver(), chunks("abc")
    weaver.plan(items)
    assert weaver.stats() == Stats()
    assert names(weaver.plan(chunks("xba")).chunks) == "xba"
    assert weaver.reorder(items) is not items


def test_a_plan_is_recorded_once_and_as_it_was_made():
    weaver = Weaver()
    plan = weaver.plan(chunks("ab"))
    plan.chunks.clear()
    plan.order.reverse()
    weaver.record(plan)
    weaver.record(plan)
    assert weaver.stats().requests == 1
    assert names(weaver.reorder(chunks("ba"))) == "ab"


def test_observe_tells_unknown_from_zero(caplog):
    weaver = Weaver()
    for reported in (None, 0, "many", -1, float("nan")):
        plan = weaver.plan(chunks("a"))
        weaver.observe(plan, reported)
        weaver.observe(plan, reported if reported == 0 else None)
    stats = weaver.stats()
    assert (stats.requests, stats.observed, stats.unknown, stats.errors) == (5, 1, 4, 3)
    assert "cached_tokens is not a number" in caplog.text


class TestCancel:
    def test_leaves_no_trace(self):
        weaver = Weaver()
        plan = weaver.plan(chunks("abc"))
        weaver.record(plan)
        weaver.cancel(plan)
        weaver.cancel(plan)
        assert weaver.stats() == Stats(cancelled=1)
        assert names(weaver.reorder(chunks("xba"))) == "xba"

    @pytest.mark.parametrize("which", [0, 1])
    def test_keeps_what_another_request_sent(self, which):
        weaver = Weaver()
        plans = [weaver.plan(chunks(order)) for order in ("abx", "aby")]
        for plan in plans:
            weaver.record(plan)
        weaver.cancel(plans[which])
        assert cached(weaver, plans[which].chunks) == HEAD + 192
        assert cached(weaver, plans[1 - which].chunks) == HEAD + 288

    def test_keeps_a_path_that_was_evicted_and_sent_again(self):
        weaver = Weaver(cache_tokens=400)
        plan = weaver.plan(chunks("ab"))
        weaver.record(plan)
        weaver.reorder(chunks("wxyz"))
        weaver.reorder(chunks("ab"))
        weaver.cancel(plan)
        assert cached(weaver, "ab") == HEAD + 192

    def test_does_nothing_to_a_plan_that_was_not_recorded_or_was_answered(self):
        weaver = Weaver()
        answered = weaver.plan(chunks("ab"))
        weaver.observe(answered, 0)
        weaver.cancel(answered)
        weaver.cancel(weaver.plan(chunks("ab")))
        assert cached(weaver, "ab") == HEAD + 192

    @pytest.mark.parametrize("policy", ["best", "greedy"])
    @pytest.mark.parametrize("tokens", [0, 16, 200, 10_000])
    def test_gives_back_what_a_refused_prompt_evicted_or_refilled(self, policy, tokens):
        weaver = Weaver(cache_tokens=480, policy=policy)
        for order in ("ab", "cde"):
            weaver.reorder(chunks(order))
        before = cached(weaver, "ba"), cached(weaver, "edc"), weaver.stats().resident_tokens
        assert before == (144, 352, 480)
        plan = weaver.plan([*chunks("ab"), Chunk("long", tokens=tokens)])
        weaver.record(plan)
        weaver.cancel(plan)
        assert (
            cached(weaver, "ba"),
            cached(weaver, "edc"),
            weaver.stats().resident_tokens,
        ) == before

    def test_a_retry_can_record_again(self):
        weaver = Weaver()
        plan = weaver.plan(chunks("ab"))
        for step in (weaver.record, weaver.cancel, weaver.record):
            step(plan)
        assert cached(weaver, "ab") == HEAD + 192


class TestForget:
    items = (Chunk("a", id=1, tokens=96), Chunk("b", id=2, tokens=96), Chunk("c", id=3, tokens=96))

    @pytest.mark.parametrize(
        ("arguments", "left_in_x", "left_in_y"),
        [
            ({"item": "b"}, 160, 160),
            ({"item": Chunk(id=2)}, 160, 160),
            ({"id": "2"}, 160, 160),
            ({"id": 2, "scope": "x"}, 160, 352),
            ({"item": {"text": "a"}, "scope": "y"}, 352, 64),
            ({"scope": "x"}, 0, 352),
            ({"item": "2"}, 352, 352),
        ],
    )
    @pytest.mark.parametrize("in_flight", [False, True])
    def test_drops_the_chunk_and_what_follows(self, arguments, left_in_x, left_in_y, in_flight):
        weaver = Weaver()
        plans = [weaver.plan(self.items, scope=scope) for scope in "xy"]
        if in_flight:
            weaver.forget(**arguments)
        for plan in plans:
            weaver.record(plan)
        if not in_flight:
            weaver.forget(**arguments)
        assert [cached(weaver, self.items, scope=scope) for scope in "xy"] == [left_in_x, left_in_y]

    def test_an_id_covers_all_its_texts_and_a_text_all_its_places(self):
        weaver = Weaver()
        weaver.reorder([Chunk("a", id=0, tokens=96)])
        weaver.reorder([Chunk("a", id=5, tokens=96)])
        weaver.reorder([Chunk("b", id=0, tokens=96)])
        weaver.reorder(chunks("a"), prefix="other")
        weaver.forget(id=0)
        assert cached(weaver, "ab") == cached(weaver, "a", prefix="other") == HEAD

    def test_drops_the_counts_too(self):
        weaver = Weaver()
        weaver.reorder([Chunk("x", tokens=96), Chunk("a", tokens=96)])
        assert names(weaver.plan(chunks("qa")).chunks) == "aq"
        weaver.forget("a")
        assert names(weaver.plan(chunks("qa")).chunks) == "qa"

    def test_a_plan_older_than_the_remembered_calls_is_not_recorded(self, monkeypatch):
        monkeypatch.setattr(changes, "REMEMBERED", 2)
        weaver = Weaver()
        plan = weaver.plan(chunks("ab"))
        for text in "axy":
            weaver.forget(text)
        weaver.record(plan)
        assert cached(weaver, "ab") == 0

    def test_needs_something_that_it_can_read(self):
        with pytest.raises(TypeError, match="needs an item"):
            Weaver().forget()
        with pytest.raises(ValueError, match="has no text"):
            Weaver().forget(object())
        with pytest.raises(ValueError, match="not hashable"):
            Weaver().forget(scope=["a"])


class TestScopes:
    def test_two_salts_an_adapter_and_neither_are_four(self):
        weaver = Weaver()
        contexts = [{"scope": "x"}, {"scope": "y"}, {"prefix": "x"}, {}]
        orders = ["abc", "cab", "bca", "cba"]
        for context, order in zip(contexts, orders, strict=True):
            assert names(weaver.reorder(chunks(order), **context)) == order
        for context, order in zip(contexts, orders, strict=True):
            assert names(weaver.reorder(chunks("bac"), **context)) == order

    @pytest.mark.parametrize(
        ("one", "other"),
        [(None, ""), (-1, -2), (1, "1"), ("x" * 99, "x" * 99 + "y"), ("x" * 99, b"x" * 99)],
    )
    def test_near_misses_stay_apart(self, one, other):
        weaver = Weaver()
        weaver.reorder(chunks("ab"), scope=one)
        assert cached(weaver, "ab", scope=other) == 0
        assert cached(weaver, "ab", scope=one) == HEAD + 192
        weaver.reorder(chunks("ab"), prefix=(one,))
        assert cached(weaver, "ab", prefix=(other,)) == 0
        assert weaver.cache_salt(one) != weaver.cache_salt(other)

    def test_counts_do_not_cross(self):
        weaver = Weaver()
        weaver.reorder(chunks("z"), scope="y")
        for first in "stuv":
            weaver.reorder(chunks(first + "ab"), scope="x")
        assert names(weaver.reorder(chunks("qab"), scope="y")) == "qab"

    def test_all_share_one_capacity(self):
        weaver = Weaver(cache_tokens=400)
        weaver.reorder(chunks("ab"), scope="x")
        weaver.reorder(chunks("abc"), scope="y")
        assert cached(weaver, "ab", scope="x") == 0

    def test_a_salt_is_keyed_and_the_same_wherever_the_key_is(self):
        one, other = (Weaver(salt_key="sixteen letters!") for _ in range(2))
        assert one.cache_salt(("acme", 7)) == other.cache_salt(("acme", 7))
        assert Weaver().cache_salt("acme") != Weaver().cache_salt("acme")
        assert one.cache_salt(None) is None
        with pytest.raises(TypeError, match="has no cache salt"):
            one.cache_salt(object())


class TestNeverFails:
    @pytest.mark.parametrize(
        ("settings", "bad", "context", "cause"),
        [
            ({}, object(), {}, "type object has no text"),
            ({}, None, {}, "type NoneType has no text"),
            ({}, Chunk(), {}, "type Chunk has no text"),
            ({}, Chunk(b"secret"), {}, "of type bytes"),
            ({}, Chunk("secret", tokens=-1), {}, "negative"),
            ({"text": int}, "secret", {}, "text= function raised ValueError"),
            ({"text": len}, "secret", {}, "text= function returned int"),
            ({"tokenizer": int}, "secret", {}, "tokenizer raised ValueError"),
            ({}, "secret", {"prefix": ["secret"]}, "not hashable"),
        ],
    )
    def test_what_cannot_be_read_keeps_its_order(self, caplog, settings, bad, context, cause):
        weaver = Weaver(**settings)
        weaver.reorder(chunks("ab"))
        items = [*chunks("ba"), bad]
        plan = weaver.plan(items, **context)
        for step in (weaver.record, weaver.cancel, lambda plan: weaver.observe(plan, 5)):
            step(plan)
        assert (plan.chunks, plan.order, plan.cached_tokens) == (items, [0, 1, 2], 0)
        assert weaver.stats().errors == 1
        assert cause in caplog.text
        assert "secret" not in caplog.text + repr(plan)
        assert names(weaver.reorder(chunks("ba"))) == "ab"

    @pytest.mark.parametrize(("owner", "method"), [(Tree, "_evict"), (Best, "learn")])
    @pytest.mark.parametrize("atomic", [False, True])
    def test_a_fault_in_the_planner_is_survived(self, monkeypatch, caplog, owner, method, atomic):
        weaver = Weaver(cache_tokens=400)
        weaver.reorder(chunks("ab"))
        with monkeypatch.context() as patch:
            patch.setattr(owner, method, lambda *_: {}["secret"])
            if atomic:
                assert names(weaver.reorder(chunks("xyzba"))) == "xyzba"
            else:
                weaver.record(weaver.plan(chunks("xyzba")))
        assert "KeyError at test_planner.py" in caplog.text
        assert "secret" not in caplog.text
        weaver.reorder(chunks("cd"))
        assert names(weaver.reorder(chunks("dc"))) == "cd"
        assert weaver.stats().errors == 1

    def test_a_steady_fault_does_not_flood_the_log(self, caplog):
        weaver = Weaver()
        for _ in range(1000):
            weaver.reorder([object()])
        assert (weaver.stats().errors, len(caplog.records)) == (1000, 10)

    @pytest.mark.parametrize("items", ["text", b"text", {"text": "a"}, None, 5, Chunk("a")])
    def test_a_wrong_container_raises(self, items):
        with pytest.raises(TypeError, match="ranked list"):
            Weaver().reorder(items)

    @pytest.mark.parametrize("value", [-1, 1.5, "64", True])
    def test_a_bad_setting_raises(self, value):
        with pytest.raises(ValueError, match="head_tokens"):
            Weaver().reorder(["a"], head_tokens=value)


def test_a_plan_can_be_sent_to_another_process():
    weaver = Weaver()
    weaver.record(plan := weaver.plan(chunks("ab")))
    assert ForkingPickler.loads(ForkingPickler.dumps(plan)).chunks == plan.chunks

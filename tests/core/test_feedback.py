"""Reports correct the tree. The engine here is another tree, which has other clients too."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import POLICIES, chunks, replica
from weaver import Chunk, Weaver


def served(weaver, names, reported=None, **options):
    plan = weaver.plan(chunks(names, 320), **options)
    weaver.observe(plan, plan.cached_tokens if reported is None else reported)
    return plan.cached_tokens


def predicted(weaver, names, **options):
    return weaver.plan(chunks(names, 320), **options).cached_tokens


def test_a_miss_drops_the_branches_below_it_and_keeps_the_prompt_that_was_just_computed():
    weaver = Weaver(policy="retrieval")
    for names in ("abc", "abd", "ae", "f"):
        served(weaver, names)
    served(weaver, "abg", reported=384)  # b was gone, and so were c and d
    assert [predicted(weaver, names) for names in ("abc", "abd", "abg", "ae", "f")] == [
        *(704, 704, 1024, 704, 384)
    ]
    stats = weaver.stats()
    assert (stats.observed, stats.accurate, stats.missed) == (5, 4, 1)


def test_a_length_that_is_a_little_out_is_no_miss():
    weaver = Weaver(policy="retrieval")
    served(weaver, "abc")
    served(weaver, "d", reported=0)  # the real head is shorter than a block
    served(weaver, "abd", reported=512)
    assert (weaver.stats().missed, predicted(weaver, "abc")) == (0, 1024)


def test_a_head_that_used_to_hit_and_now_misses_means_a_restart():
    weaver = Weaver(policy="retrieval")
    for names in ("ab", "cd", "ef"):
        served(weaver, names)
    served(weaver, "ab", reported=0)
    assert [predicted(weaver, names) for names in ("ab", "cd", "ef")] == [704, 64, 64]


def test_twenty_predicted_hits_reported_as_0_give_a_warning_and_no_claim(caplog):
    weaver = Weaver(bridge=1)
    claims = [served(weaver, "abc", reported=0) for _ in range(21)]
    assert claims[1] == 1024
    assert claims[11:] == [0] * 10
    assert [record.getMessage()[:23] for record in caplog.records] == ["weaver predicts no hits"]
    assert weaver.stats().predicted_cached_tokens == sum(claims)
    assert not weaver.plan(chunks("ac", 320), allow=True).added
    served(weaver, "abc", reported=1024)
    assert predicted(weaver, "abc") == 1024


def accuracy(feedback, others):
    """Return, for each stretch of 400 requests, the share that was predicted within a block."""
    rng, shares = random.Random(0), []
    weaver, engine = Weaver(cache_tokens=60_000), Weaver(cache_tokens=60_000, policy="retrieval")
    for other in others:
        close = 0
        for _ in range(400):
            topic = rng.randrange(30)
            found = [Chunk(id=f"{topic} {n}", tokens=320) for n in rng.sample(range(4), 3)]
            weaver.record(plan := weaver.plan(found))
            engine.record(real := engine.plan(plan.chunks))
            close += abs(real.cached_tokens - plan.cached_tokens) <= 16
            weaver.observe(plan, real.cached_tokens if feedback else None)
            if other:
                engine.reorder([Chunk(id=rng.random(), tokens=other)], scope="other")
        shares.append(close / 400)
    return shares


def test_capacity_shrinks_among_other_traffic_and_grows_back():
    alone, shared, _, again = accuracy(True, (0, 2000, 0, 0))
    assert (alone, again) == (1, 1)
    assert shared > 0.85 > 0.6 > accuracy(False, (0, 2000))[1]


@pytest.mark.parametrize("settings", [*({"policy": p} for p in POLICIES), {"bridge": 2}])
@pytest.mark.parametrize("engine", ["", "anthropic", "deepseek"])
@given(
    st.lists(
        st.tuples(
            st.text("abcde", max_size=4), st.integers(0, 3), st.sampled_from([None, -1, 0, 64, 400])
        ),
        max_size=25,
    )
)
def test_any_reports_in_any_order_leave_the_tree_whole(settings, engine, steps):
    weaver, waiting = Weaver(cache_tokens=4000, engine=engine, **settings), []
    for names, which, reported in steps:
        waiting.append(plan := weaver.plan(chunks(names, 600), allow=True))
        weaver.record(plan)
        if which < len(waiting):
            plan = waiting.pop(which)
            weaver.cancel(plan) if reported == -1 else weaver.observe(plan, reported)
        tree = replica(weaver).cache.tree
        assert tree.used == sum(node.held for node in tree._recency) <= 4000
        assert all(child in tree._recency for n in tree._recency for child in n.children.values())
    assert weaver.stats().errors == 0

from itertools import permutations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import chunks, names
from weaver import Chunk, Weaver
from weaver.core import batch
from weaver.core.request import Request
from weaver.core.tree import Tree
from weaver.replay.tally import spanning_tree

LENGTHS = dict(zip("abcdefg", (0, 7, 16, 40, 96, 130, 200), strict=True))
REQUESTS = st.lists(st.text("abcdefg", max_size=6), max_size=25)


def items(letters):
    return [Chunk(letter, tokens=LENGTHS[letter]) for letter in letters]


def test_it_chooses_both_orders_and_keeps_each_result_with_its_request():
    weaver = Weaver()
    asked = {"q1": "cab", "q2": "xy", "q3": "dba", "q4": "zyx", "q5": "bca"}
    plans = weaver.plan_batch({key: chunks(letters) for key, letters in asked.items()})
    assert [(key, names(plan.chunks), plan.cached_tokens) for key, plan in plans.items()] == [
        ("q1", "abc", 0),
        ("q5", "abc", 64 + 3 * 96),
        ("q3", "abd", 64 + 2 * 96),
        ("q2", "xy", 64),
        ("q4", "xyz", 64 + 2 * 96),
    ]
    assert weaver.stats().requests == 0
    weaver.record(plans["q3"])
    assert names(weaver.reorder(chunks("dab"))) == "abd"


def test_requests_with_nothing_in_common_stay_as_they_came():
    plans = Weaver().plan_batch(chunks(letters) for letters in ("ba", "", "dc"))
    assert [(key, names(plan.chunks)) for key, plan in plans.items()] == [
        (0, "ba"),
        (1, ""),
        (2, "dc"),
    ]


@given(REQUESTS, st.integers(0, 2), st.sampled_from([2, 5, batch.SLICE]))
def test_every_item_comes_back_once_and_the_predictions_hold(asked, pin, size):
    requests, weaver = list(map(items, asked)), Weaver(pin=pin, cache_tokens=900)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batch, "SLICE", size)
        plans = weaver.plan_batch(requests)
    assert sorted(plans) == list(range(len(requests)))
    for index, plan in plans.items():
        assert sorted(plan.order) == list(range(len(requests[index])))
        assert all(c is requests[index][i] for c, i in zip(plan.chunks, plan.order, strict=True))
        assert plan.order[::-1][:pin] == list(range(len(plan.order)))[:pin]
        weaver.record(plan)
    stats = weaver.stats()
    assert stats.errors == 0
    assert stats.predicted_cached_tokens == sum(plan.cached_tokens for plan in plans.values())


@settings(max_examples=60)
@given(st.lists(st.text("bcdeg", max_size=3), min_size=1, max_size=3))
def test_no_order_of_chunks_and_requests_beats_the_spanning_tree_bound(asked):
    requests = [
        Request((None, None), list(map(ord, t)), [LENGTHS[c] for c in t], [None] * len(t), t, 20, 5)
        for t in asked
    ]

    def cost(served, orders):
        tree, total = Tree(10**6, 16), 0
        for request, order in zip(served, orders, strict=True):
            total += 25 + request.tokens - tree.match(request, order)
            tree.insert(request, order)
        return total

    least = min(
        cost(served, orders)
        for served in permutations(requests)
        for orders in product(*(permutations(range(len(r.keys))) for r in served))
    )
    assert spanning_tree(requests, 16) <= least
    if len(requests) <= 2:
        assert spanning_tree(requests, 16) == least


def test_an_unreadable_request_or_a_broken_planner_loses_nothing(monkeypatch):
    weaver, odd = Weaver(), [object(), "a"]
    plans = weaver.plan_batch([chunks("ab"), odd, chunks("ba")])
    assert (plans[1].chunks, names(plans[2].chunks), weaver.stats().errors) == (odd, "ab", 1)
    monkeypatch.setattr(batch, "_cluster", None)
    plans = weaver.plan_batch([chunks("ab"), chunks("ba")])
    assert [names(plan.chunks) for plan in plans.values()] == ["ab", "ba"]


@pytest.mark.parametrize("wrong", ["ab", ["a text", "another"], {"q": "a text"}, [{"text": "a"}]])
def test_a_wrong_container_raises(wrong):
    with pytest.raises(TypeError, match="ranked list"):
        Weaver().plan_batch(wrong)


def test_the_command_shares_nothing_across_scopes(cli):
    trace = b"id,scope,chunks\n1,x,a b\n2,y,b a\n3,x,c b a\n"
    assert cli("plan", "-", "--batch", stdin=trace).out.splitlines() == [
        '{"id": "1", "chunks": ["a", "b"], "cached_tokens": 0}',
        '{"id": "3", "chunks": ["a", "b", "c"], "cached_tokens": 464}',
        '{"id": "2", "chunks": ["b", "a"], "cached_tokens": 0}',
    ]

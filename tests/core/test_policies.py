import random
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eval.permutations import Permuting
from tests.support import POLICIES, chunks, names, replica
from weaver import Chunk, Weaver
from weaver.core import policies
from weaver.core import search as search_module
from weaver.core.policies import Oracle
from weaver.core.request import Request
from weaver.core.search import search

keys = st.lists(st.integers(0, 6), max_size=6)
lengths = st.lists(st.integers(0, 60), min_size=7, max_size=7)


def request(keys, lengths, head=5):
    return Request((0, 0), keys, [lengths[k] for k in keys], [None] * len(keys), keys, head, 3)


def holding(*orders, **settings):
    """A Weaver whose engine was sent exactly `orders`."""
    weaver = Weaver(**settings)
    for order in orders:
        weaver.record(Weaver(policy="retrieval").plan(chunks(order)))
    return weaver


@pytest.mark.parametrize("policy", POLICIES)
@given(
    steps=st.lists(
        st.tuples(st.sampled_from("rrrrpcfis"), st.integers(0, 2), keys), min_size=10, max_size=30
    ),
    lengths=lengths,
    capacity=st.integers(1, 600),
    block=st.sampled_from([1, 4, 16]),
    pin=st.integers(0, 2),
)
def test_every_policy_permutes_and_stays_in_bounds(policy, steps, lengths, capacity, block, pin):
    weaver = Weaver(policy=policy, cache_tokens=capacity, block_size=block, head_tokens=5, pin=pin)
    plans = []
    for action, scope, wanted in steps:
        items = [Chunk(f"text {k}", id=k % 4, tokens=lengths[k]) for k in wanted]
        plan = weaver.plan(items, scope=scope)
        plans.append(plan)
        assert sorted(plan.order) == list(range(len(items)))
        assert all(chunk is items[i] for chunk, i in zip(plan.chunks, plan.order, strict=True))
        assert plan.order[::-1][:pin] == list(range(min(pin, len(items))))
        earlier = plans[sum(wanted) % len(plans)]
        match action:
            case "r":
                weaver.record(plan)
            case "p":
                weaver.record(earlier)
            case "c":
                weaver.cancel(earlier)
            case "f":
                weaver.forget(f"text {len(wanted)}", scope=scope)
            case "i":
                weaver.forget(id=scope)
            case "s":
                weaver.forget(scope=scope)
        tree = replica(weaver).cache.tree
        assert sum(node.held for node in tree._recency) == tree.used <= capacity
        assert len(tree._recency) <= capacity
    assert weaver.stats().errors == 0


@given(st.lists(keys, min_size=5), keys, lengths, st.integers(0, 2), st.integers(40, 900))
def test_the_search_matches_as_much_as_every_permutation(served, wanted, lengths, pin, capacity):
    tree = (cache := replica(Weaver(cache_tokens=capacity, block_size=8)).cache).tree
    for order in [*served, wanted[::-1][: len(served) % 7]]:
        tree.insert(request(order, lengths), range(len(order)))
    asked, pin = request(wanted, lengths), min(pin, len(wanted))
    pinned = list(range(pin))[::-1]
    first = search(cache, asked, pin, 1)
    found = first + [rank for rank in range(pin, len(wanted)) if rank not in first]
    orders = permutations(range(pin, len(wanted)))
    assert tree.match(asked, found + pinned) == max(
        tree.match(asked, [*o, *pinned]) for o in orders
    )
    assert found == Permuting().start(cache, asked, pin)  # so ties, too, go to the ranking


def test_out_of_budget_the_search_is_greedy_and_the_oracle_is_still_exact():
    sizes = [16] * 9 + [1600]
    tree = (cache := replica(Weaver(cache_tokens=10**7)).cache).tree
    for order in permutations(range(7)):
        tree.insert(request(order, sizes), range(7))
    tree.insert(request([9], sizes), [0])
    asked = request(list(range(10)), sizes)
    assert search_module.BUDGET < 5040
    assert search(cache, asked, 0, 1) == list(range(7))
    assert Oracle().start(cache, asked, 0) == [9]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("retrieval", "daebc"),
        ("sorted", "abcde"),
        ("greedy", "adebc"),  # the best-ranked child, which leads nowhere
        ("oracle", "bcdae"),
        ("best", "bcdae"),
    ],
)
def test_each_policy_on_one_tree(policy, expected):
    assert names(holding("ax", "bc", policy=policy).reorder(chunks("daebc"))) == expected


@pytest.mark.parametrize("policy", ["greedy", "best", "oracle"])
class TestNoChangeWithoutGain:
    def test_with_nothing_known(self, policy):
        weaver = holding("xyz", policy=policy)
        items = [
            Chunk(name, tokens=tokens) for name, tokens in zip("cab", (5, 900, 70), strict=True)
        ]
        assert weaver.reorder(items) == items

    def test_inside_the_first_block(self, policy):
        weaver = Weaver(policy=policy)
        weaver.reorder(chunks("ab", 3))
        assert names(weaver.reorder(chunks("xba", 3))) == "xba"

    def test_when_the_ranking_ties(self, policy):
        assert names(holding("ab", "ba", policy=policy).reorder(chunks("bax"))) == "bax"


def test_the_tail_puts_first_what_is_often_retrieved_together():
    history = ("xab", "yab", "zab")
    assert names(holding(*history).reorder(chunks("qab"))) == "abq"
    assert names(holding(*history, policy="oracle").reorder(chunks("qab"))) == "qab"


def test_the_tail_prefers_the_longer_of_equally_likely_chunks():
    items = [Chunk("a", tokens=30), Chunk("b", tokens=300)]
    assert names(holding("xab").reorder(items)) == "ba"


def test_the_counts_are_bounded_and_expire(monkeypatch):
    monkeypatch.setattr(policies, "WINDOW", 8)
    monkeypatch.setattr(policies, "ENTRIES", 40)
    weaver = holding("xab", "yab", "zab")
    masks = replica(weaver).policy._masks
    for number in range(50):
        weaver.reorder([f"{number}.{i}" for i in range(1 + number % 12)], scope=number)
        assert len(masks) <= 40
    assert names(weaver.reorder(chunks("qab"))) == "qab"


@pytest.mark.parametrize("policy", POLICIES)
class TestSizes:
    @pytest.mark.parametrize("items", [[], ["one"], ["same", "same", "other", "same"]])
    def test_few(self, policy, items):
        weaver = Weaver(policy=policy, block_size=1)
        for _ in range(2):
            assert sorted(weaver.reorder(items)) == sorted(items)
        assert weaver.stats().errors == 0

    def test_a_thousand_chunks(self, policy):
        weaver = Weaver(policy=policy)
        items = [Chunk(id=number, tokens=32) for number in range(1000)]
        first = weaver.reorder(items)
        plan = weaver.plan(random.Random(0).sample(items, 1000))
        assert (plan.chunks == first) == (policy != "retrieval")
        assert plan.cached_tokens == (64 if policy == "retrieval" else 32_064)
        weaver.forget(first[0])
        assert weaver.plan(first).cached_tokens == 64
        assert weaver.stats().errors == 0

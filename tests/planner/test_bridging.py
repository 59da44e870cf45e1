"""Bridging through the library, and its safeguards as properties."""

import asyncio
import functools
from collections import Counter, deque
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import chunks, names, passage, replica
from weaver import Chunk, Weaver, weave
from weaver.api import runtime_of
from weaver.planner import items
from weaver.prompt import PromptBuilder
from weaver.settings import Settings


@pytest.fixture
def warm():
    def make(**options):
        weaver = Weaver(**{"bridge": 1} | options)
        weaver.reorder(chunks("abcd"))
        return weaver

    return make


def test_it_passes_through_a_cached_chunk_and_says_so(warm):
    weaver, asked = warm(), chunks("edca")
    plan = weaver.plan(asked, allow=True)
    assert (names(plan.chunks), plan.order, names(plan.added)) == ("abcde", [3, None, 2, 1, 0], "b")
    assert plan.cached_tokens == 64 + 4 * 96
    weaver.record(plan)
    stats = weaver.stats()
    assert (stats.bridged, stats.added_tokens, stats.reordered) == (1, 96, 1)
    weaver.cancel(plan)
    assert (weaver.stats().bridged, weaver.stats().added_tokens) == (0, 0)


def test_a_bridge_need_not_start_at_a_retrieved_chunk(warm):
    assert names(warm().reorder(chunks("cb"), allow=True)) == "abc"


@pytest.mark.parametrize(
    ("options", "keywords"),
    [
        ({"bridge": 0}, {}),
        ({"shadow": True}, {}),
        ({"policy": "greedy"}, {}),
        ({}, {"allow": None}),
        ({}, {"allow": False}),
        ({}, {"allow": lambda item: item.text != "b"}),
        ({}, {"scope": "other"}),
        ({}, {"prefix": "other"}),
        ({"bridge": 0.24}, {}),
        ({"window_tokens": 591}, {"max_tokens": 9000}),
        ({}, {"max_tokens": 591}),
        ({}, {"max_tokens": 0}),
        ({"cached_price": 0.7}, {}),
        ({"decode_price": 0.01, "answer_tokens": 200}, {}),
    ],
    ids=lambda given: " ".join(given),
)
def test_each_of_these_prevents_it(warm, options, keywords):
    assert warm(bridge=0.25, window_tokens=592).plan(chunks("edca"), allow=True).added
    assert not warm(**options).plan(chunks("edca"), **{"allow": True} | keywords).added


def test_attention_makes_a_bridge_before_many_new_tokens_too_dear(warm):
    asked = [*chunks("ac"), Chunk("e", tokens=3000)]
    assert warm(cached_price=0, attention_tokens=27_000).plan(asked, allow=True).added
    assert not warm(cached_price=0, attention_tokens=1250).plan(asked, allow=True).added


def test_the_cost_is_the_sum_of_its_parts():
    given = Settings(attention_tokens=1000, cached_price=0.1, decode_price=0.002, answer_tokens=50)
    assert given.cost(500, 300) == pytest.approx(200 * (1 + 400 / 1000) + 30 + 50)
    assert given.cost.expected(500, 300, 0.5) == pytest.approx((360 + 625 + 50) / 2)


async def _later(item):
    return True


@pytest.mark.parametrize("allow", [lambda item: 1 / 0, _later, lambda item: "no", "yes"])
def test_an_allow_that_fails_has_refused(warm, allow, caplog):
    weaver = warm()
    assert names(weaver.reorder(chunks("edca"), allow=allow)) == "adce"
    assert weaver.stats().errors == 1
    assert "did not add a chunk: allow " in caplog.text


def test_after_a_refusal_it_takes_another_way(warm):
    weaver = warm()
    weaver.reorder(chunks("x")), weaver.reorder(chunks("xcd"))
    assert (
        names(weaver.reorder(chunks("dca"), allow=lambda item: np.bool_(item.text != "b")))[0]
        == "x"
    )


def test_allow_may_call_the_weaver_and_what_it_forgets_is_not_sent(warm):
    weaver = warm()
    plan = weaver.plan(chunks("edca"), allow=lambda item: weaver.forget(item) or True)
    assert not plan.added


def test_an_object_that_was_edited_in_place_is_not_sent():
    weaver, found = Weaver(bridge=1), [{"text": passage(name)} for name in "abc"]
    weaver.reorder(found)
    assert weaver.plan([found[0], found[2]], allow=True).added[0] is found[1]
    found[1]["text"] = "Something else."
    assert not weaver.plan([found[0], found[2]], allow=True).added


@pytest.mark.parametrize(
    "meet",
    [
        lambda weaver, new: weaver.plan([new]),
        lambda weaver, new: weaver.plan([object(), new]),
        lambda weaver, new: weaver.plan_batch([[new]]),
        lambda weaver, new: weaver.forget(new),
    ],
)
def test_the_old_text_of_an_id_is_not_sent_however_the_new_one_was_met(meet):
    weaver, (a, b, c) = Weaver(bridge=1), (Chunk(name, name, 96) for name in "abc")
    weaver.reorder([a, b, c])
    assert weaver.plan([a, c], allow=True).added == [b]
    meet(weaver, Chunk("new", "b"))
    assert not weaver.plan([a, c], allow=True).added


def test_an_object_longer_than_its_place_in_the_cache_is_not_sent(warm):
    weaver = warm()
    weaver.reorder([Chunk("b", tokens=5000)])
    assert not weaver.plan(chunks("edca"), allow=True).added


def test_a_cancel_that_undoes_an_eviction_leaves_the_index_whole(warm):
    weaver = warm(cache_tokens=1000)
    weaver.record(large := weaver.plan([Chunk("large", tokens=880)]))
    weaver.cancel(large)
    assert len(replica(weaver).candidates.by_key) == 1
    weaver.reorder(chunks("abcd"))
    assert names(weaver.plan(chunks("edca"), allow=True).added) == "b"


def test_the_defaults_of_an_allow_are_not_replaced_by_the_query(warm):
    def allow(item, readable="xyz"):
        return item.text in readable

    for each in (allow, functools.partial(allow, readable="q")):
        weaver = warm()
        assert names(weave(weaver, allow=each)(lambda query: chunks("dca"))("b")) == "adc"
        assert weaver.stats().errors == 0


def test_it_backs_off_while_the_engine_misses_and_comes_back(warm):
    weaver = warm()

    def report(cached, times):
        for _ in range(times):
            weaver.observe(weaver.plan(chunks("abcd")), cached)
        return bool(weaver.plan(chunks("edca"), allow=True).added)

    assert [report(None, 9), report(416, 9), report(64, 9), report(448, 9)] == [1, 1, 0, 1]


STEP = st.tuples(
    st.sampled_from(
        ["serve"] * 8 + ["plan", "record", "cancel", "edit", "text", "id", "scope", "wait"]
    ),
    st.lists(st.integers(0, 5), min_size=1, max_size=4),
    st.sampled_from("xxxy"),
    st.one_of(st.none(), st.sets(st.integers(0, 5), max_size=1)),
)


def test_the_safeguards_hold_whatever_happens(monkeypatch):
    clock, bridges = SimpleNamespace(now=0), Counter()
    monkeypatch.setattr(items, "time", SimpleNamespace(monotonic=lambda: clock.now))

    @settings(max_examples=250)
    @given(
        st.lists(STEP, min_size=15, max_size=50), st.integers(0, 1), st.sampled_from([900, 9000])
    )
    def run(steps, pin, capacity):
        weaver = Weaver(bridge=1.5, pin=pin, max_age=10, cache_tokens=capacity, window_tokens=600)
        versions, pending = Counter(), []
        fit = {}  # by scope and id: the objects that may be added, each with its time

        def item(n):
            return Chunk(f"{n} v{versions[n]}", id=n, tokens=60 + 12 * n)

        for what, ids, scope, denied in steps:
            if what in ("serve", "plan"):
                found = list(map(item, ids))
                allow = None if denied is None else lambda chunk, d=denied: chunk.id not in d
                for chunk in found:
                    same = [p for p in fit.get((scope, chunk.id), []) if p[0].text == chunk.text]
                    fit[scope, chunk.id] = [*same, (chunk, clock.now)]
                pending.append(plan := weaver.plan(found, scope=scope, allow=allow))
                if what == "serve":
                    weaver.record(plan)
                ranks = [rank for rank in plan.order if rank is not None]
                assert sorted(ranks) == list(range(len(found)))
                assert not pin or plan.order[-1] == 0
                for chunk in plan.added:
                    assert allow(chunk)
                    assert chunk.id not in ids
                    assert any(c is chunk and clock.now - t <= 10 for c, t in fit[scope, chunk.id])
                    extra, own = (sum(c.tokens for c in some) for some in (plan.added, found))
                    assert extra <= min(1.5 * own, 600 - 64 - 48 - own)
                    bridges[pin] += 1
            elif what in ("record", "cancel") and pending:
                getattr(weaver, what)(pending[-1 - ids[0] % len(pending)])
            elif what == "edit":
                versions[ids[0]] += 1
            elif what == "text":
                weaver.forget(gone := item(ids[0]))
                fit = {key: [p for p in old if p[0].text != gone.text] for key, old in fit.items()}
            elif what == "id":
                weaver.forget(id=ids[0], scope=scope)
                fit[scope, ids[0]] = []
            elif what == "scope":
                weaver.forget(scope=scope)
                fit = {key: [] if key[0] == scope else old for key, old in fit.items()}
            elif what == "wait":
                clock.now += 6
            index, tree = replica(weaver).candidates, replica(weaver).cache.tree
            held = {
                node for each in index.by_key.values() for p in each.values() for node in p.nodes
            }
            assert held == set(index.by_node) <= set(tree._recency)
        assert weaver.stats().errors == 0

    run()
    assert min(bridges[0], bridges[1]) > 50


def test_being_bridged_does_not_keep_a_chunk_alive(warm, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(items, "time", SimpleNamespace(monotonic=lambda: clock.now))
    weaver, sent = warm(max_age=10), []
    for clock.now in (4, 8, 12):
        sent.append(names(weaver.reorder(chunks("acd"), allow=True)))
    assert sent == ["abcd", "abcd", "acd"]


def test_an_object_is_let_go_with_its_place_in_the_cache():
    import weakref

    class Item(SimpleNamespace):
        pass

    weaver, item = Weaver(bridge=1, cache_tokens=1000), Item(text="a", tokens=96)
    weaver.reorder([item])
    watch = weakref.ref(item)
    del item
    assert watch() is not None
    weaver.reorder([Chunk("large", tokens=1000)])
    assert watch() is None


@pytest.mark.parametrize(
    ("kind", "sent"),
    [
        (list, "abcd"),
        (tuple, "abcd"),
        (iter, "abcd"),
        (lambda x: deque(x, 3), "adc"),
        (np.array, "adc"),
    ],
)
def test_the_decorator_bridges_where_the_container_can_grow(warm, kind, sent):
    @weave(warm(), allow=lambda item, letters, user: item.text in user)
    def retrieve(letters, user):
        return kind(chunks(letters))

    assert names(retrieve("dca", user="b")) == sent
    assert len(list(retrieve("dca", "nothing"))) == 3


def test_the_langchain_retriever_bridges_for_those_who_may_read():
    from langchain_core.documents import Document
    from langchain_core.runnables import RunnableLambda

    from weaver.adapters.langchain import WeaverRetriever

    base = RunnableLambda(lambda q: [Document(passage(c), metadata={"n": c}) for c in q])
    shared = {"retriever": base, "weaver": Weaver(bridge=1)}
    own = WeaverRetriever(**shared, allow=lambda d, config: config["configurable"]["boss"])

    def ask(query, retriever=own, boss=False):
        found = asyncio.run(retriever.ainvoke(query, {"configurable": {"boss": boss}}))
        return "".join(document.metadata["n"] for document in found)

    assert [ask("abcd"), ask("dca", boss=True), len(ask("dca"))] == ["abcd", "abcd", 3]
    assert ask("db", WeaverRetriever(**shared, allow=lambda document: True)) == "abcd"
    for wrong in (_later, "yes"):
        with pytest.raises(ValueError, match="allow"):
            WeaverRetriever(**shared, allow=wrong)


def test_the_builder_writes_an_added_chunk_and_its_citation_leads_to_it():
    weaver, (a, b, c) = Weaver(bridge=1), map(passage, "abc")
    builder = PromptBuilder(weaver, ranking=True)
    weaver.record((first := builder.build([a, b, c], "Why?")).plan)
    prompt = builder.build([c, a], "Why?", allow=True)
    sources, ranking = prompt.messages[-1]["content"].split("Most relevant")
    assert first.messages[-1]["content"].startswith(sources)
    assert prompt.labels[2] not in ranking
    assert [prompt.sources[index] for index in prompt.cited(f"[{prompt.labels[2]}]")] == [b]


def test_packs_hold_what_is_popular_and_related_and_requests_start_from_them():
    weaver = Weaver(bridge=4)
    past = [chunks(each) for each in ["abc", "abd", "acd", "bca", "xyz", "zyw", "xyw", "q"]]
    packs = weaver.choose_packs([*past, [object()], []], tokens=2000)
    assert ["".join(sorted(names(pack))) for pack in packs] == ["abcd", "wxyz"]
    assert [len(pack) for pack in weaver.choose_packs(past, tokens=400)] == [4]
    assert weaver.choose_packs([], tokens=400) == weaver.choose_packs(past, tokens=0) == []
    for pack in packs:
        weaver.reorder(pack)
    assert weaver.plan(chunks("wze"), allow=True).cached_tokens == 64 + 4 * 96


def test_a_bridge_heeds_a_given_order_and_the_replicas_to_avoid():
    runtime = runtime_of(weaver := Weaver(bridge=1, replicas=2))
    weaver.record(first := weaver.plan(chunks("abcd")))

    def plan(**options):
        return runtime.items.plan(chunks("dca"), runtime.frame(None, None), allow=True, **options)

    assert (plan().replica, names(plan().chunks)) == (first.replica, "abcd")
    assert plan(order=[1, 0, 2]).order == [1, 0, 2]
    assert plan(avoid=[first.replica]).replica != first.replica

"""`policy="greedy"` against the paper's algorithm."""

from hypothesis import example, given
from hypothesis import strategies as st

from eval.paper import CacheWeaver
from tests.support import chunks, names
from weaver import Weaver

TRACES = st.lists(st.lists(st.sampled_from("abcdefgh"), max_size=6, unique=True), max_size=40)


@given(TRACES)
@example([[*"abc"], [*"dbea"]])
def test_greedy_is_the_papers_order_whenever_that_gains(trace):
    """Where it gains nothing, the paper's walk moves no document either."""
    weaver, paper = Weaver(policy="greedy"), CacheWeaver()
    for retrieved in trace:
        wanted = paper.reorder(retrieved)
        plan = weaver.plan(chunks(retrieved))
        assert names(plan.chunks) == "".join(wanted)
        if paper.cached(wanted):
            assert plan.cached_tokens == 64 + 96 * paper.cached(wanted)
        weaver.record(plan)
        paper.record(wanted)

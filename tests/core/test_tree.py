"""The tree, against a cache that holds real blocks of made-up tokens."""

from hypothesis import given
from hypothesis import strategies as st

from tests.support import chunks, replica
from weaver import Chunk, Weaver


class Blocks:
    def __init__(self, capacity, block):
        self.room, self.block, self.oldest_first = capacity // block, block, []

    def serve(self, tokens):
        ends = range(self.block, len(tokens) + self.block, self.block)
        keys = [tuple(tokens[:end]) for end in ends]
        hits = next(i for i, key in enumerate(keys) if key not in self.oldest_first)
        kept = [key for key in self.oldest_first if key not in keys] + keys[::-1]
        self.oldest_first = kept[-self.room :]
        return hits * self.block


@given(
    lengths=st.lists(st.integers(4, 19), min_size=6, max_size=6),
    requests=st.lists(
        st.tuples(st.booleans(), st.lists(st.integers(0, 5), max_size=4)), min_size=8
    ),
    blocks=st.integers(1, 40),
    head=st.integers(4, 13),
    tail=st.integers(1, 9),
)
def test_predictions_equal_a_block_caches_hits(lengths, requests, blocks, head, tail):
    weaver = Weaver(cache_tokens=4 * blocks, block_size=4, head_tokens=head, tail_tokens=tail)
    engine = Blocks(4 * blocks, 4)
    for number, (scope, request) in enumerate(requests):
        plan = weaver.plan([Chunk(id=c, tokens=lengths[c]) for c in request], scope=scope)
        weaver.record(plan)
        tokens = [("head", scope)] * head
        tokens += [chunk.id for chunk in plan.chunks for _ in range(chunk.tokens)]
        assert plan.cached_tokens == engine.serve(tokens + [("tail", number)] * tail)


def test_a_match_counts_in_whole_blocks_with_the_head():
    weaver = Weaver(head_tokens=10)
    assert weaver.plan(chunks("ab", 20)).cached_tokens == 0
    weaver.reorder(chunks("ab", 20))
    assert weaver.plan(chunks("ab", 20)).cached_tokens == 48
    assert weaver.plan(chunks("ax", 20)).cached_tokens == 16
    assert weaver.plan(chunks("x", 20)).cached_tokens == 0
    assert weaver.plan(chunks("ab", 20), head_tokens=40).cached_tokens == 80


def test_the_end_of_the_oldest_prompt_is_evicted_first():
    weaver = Weaver(cache_tokens=336, head_tokens=16, tail_tokens=0)
    weaver.reorder(chunks("ab"))
    weaver.reorder(chunks("c", 160))
    assert weaver.plan(chunks("ab")).cached_tokens == 176
    assert weaver.plan(chunks("c", 160)).cached_tokens == 176


def test_a_chunk_larger_than_the_cache_is_partly_resident():
    weaver = Weaver(cache_tokens=160)
    items = [Chunk("big", tokens=10**12), Chunk("small", tokens=5)]
    assert weaver.reorder(items) == items
    assert weaver.plan(items[::-1]).chunks == items
    assert weaver.plan(items).cached_tokens == weaver.stats().resident_tokens == 160


def test_empty_chunks_still_take_room():
    weaver = Weaver(cache_tokens=50, head_tokens=0, tail_tokens=0)
    for number in range(500):
        weaver.reorder([Chunk(id=number, tokens=0)])
    assert len(replica(weaver).cache.tree._recency) == 50

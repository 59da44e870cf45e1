import gc
import weakref
from collections import namedtuple
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest

from eval.memory import size
from tests.support import passage
from weaver import Chunk, Weaver

Hit = namedtuple("Hit", "text score")
A, B = passage("a"), passage("b")


@pytest.mark.parametrize(
    "wrap",
    [
        Chunk,
        np.str_,
        lambda text: {"text": text},
        lambda text: {"content": text, "id": text[8]},
        lambda text: MappingProxyType({"page_content": text}),
        lambda text: SimpleNamespace(text=None, content=text, tokens=["not", "a", "count"]),
        lambda text: Hit(text, 0.5),
        lambda text: (text, 0.5),
        lambda text: [SimpleNamespace(page_content=text), np.float32(0.5)],
        lambda text: (Chunk(text), None),
    ],
)
def test_every_kind_of_item_is_known_by_its_text(wrap):
    weaver = Weaver()
    weaver.reorder([A, B])
    b, a = wrap(B), wrap(A)
    first, second = weaver.reorder(item for item in (b, a))
    assert first is a
    assert second is b


def test_pairs_keep_their_scores():
    weaver = Weaver()
    weaver.reorder([(A, 0.9), (B, 0.8)])
    assert weaver.reorder([(B, 0.7), (A, 0.1)]) == [(A, 0.1), (B, 0.7)]


def test_text_reads_anything_else():
    weaver = Weaver(text=lambda row: row[1])
    weaver.reorder([(1, A), (2, B)])
    assert weaver.reorder([(2, B), (1, A)]) == [(1, A), (2, B)]


def test_three_texts_under_one_id_are_three_chunks():
    weaver = Weaver()
    items = [Chunk(text, id="doc", tokens=96) for text in "abc"]
    assert weaver.reorder(items) == items
    assert weaver.reorder(items[::-1]) == items
    assert weaver.plan([Chunk("edited", id="doc", tokens=96)]).cached_tokens == 64


def test_an_id_stands_in_only_without_text():
    weaver = Weaver()
    weaver.reorder([Chunk(id=7, tokens=96)])
    assert weaver.plan([{"id": "7", "tokens": np.int64(96)}]).cached_tokens == 160
    assert weaver.plan([namedtuple("Hit", "id score")(7, 0.5)]).cached_tokens == 160
    assert weaver.plan([Chunk("7", tokens=96)]).cached_tokens == 64


def test_a_length_is_given_or_else_counted_once():
    counted = []
    weaver = Weaver(tokenizer=lambda text: counted.append(text) or 32)
    for _ in range(3):
        weaver.reorder([Chunk("given", tokens=0), "a", {"text": "b"}])
        weaver.reorder(["a", "b"])
    assert counted == ["a", "b"]
    assert weaver.plan([Chunk("given", tokens=0), "a", "b"]).cached_tokens == 128


def test_text_that_is_not_valid_unicode_is_read():
    weaver = Weaver()
    weaver.reorder([A + "\ud800", B], prefix=A + "\ud800")
    assert weaver.reorder([B, A + "\ud800"], prefix=A + "\ud800")[1] == B


def test_no_item_text_or_prefix_is_kept():
    class Item:
        text = id = "x" * 1_000_000

    weaver, item = Weaver(cache_tokens=10**6), Item()
    weaver.reorder([item], scope="s" * 1_000_000, prefix=("model", frozenset(["p" * 1_000_000])))
    weaver.reorder(["y" * 1_000_000])
    kept = weakref.ref(item)
    del item
    gc.collect()
    assert kept() is None
    assert size(weaver) < 100_000

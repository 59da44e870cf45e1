"""Each method against an identity that must hold, on the first layers of the real model."""

import copy
from dataclasses import replace

import pytest
import torch
from sentence_transformers import SentenceTransformer
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from eval.baselines import answers
from eval.baselines.attention import Dense, merge, partial
from eval.baselines.cacheblend import CacheBlend, select
from eval.baselines.cacheclip import CacheClip, group
from eval.baselines.cag import Preloaded
from eval.baselines.coinrag import CoinRag, nuggets
from eval.baselines.daf import DecoupledFusion
from eval.baselines.hybrid import Hybrid
from eval.baselines.lazy import LazyAttention
from eval.baselines.method import Request, cut
from eval.baselines.model import Model
from eval.baselines.modular import Modular
from eval.baselines.prefix import Prefix
from eval.baselines.store import Store
from weaver.engines import DEFAULT_MODEL
from weaver.errors import WeaverError
from weaver.prompt import render
from weaver.rag.index import DEFAULT_EMBEDDER

pytestmark = pytest.mark.slow

DEPTH, ROOM = 6, 1000
HEAD = "<|im_start|>user\nRead these sources with care, and then answer the question below.\n\n"
PERU = "Peru lies in South America. Its capital is Lima. Llamas graze on its high plains."
BEES = "Bees make honey from nectar. They store it in wax combs. A hive has one queen."
RAIN = "Rain falls when clouds cool. Deserts get little of it. Rivers carry it to the sea."


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def model():
    """Six layers show all that thirty would, in a fifth of the time."""
    return Model(
        AutoModelForCausalLM.from_pretrained(
            DEFAULT_MODEL, dtype=torch.float32, num_hidden_layers=DEPTH
        )
    )


@pytest.fixture(scope="module")
def embedder():
    return SentenceTransformer(DEFAULT_EMBEDDER)


@pytest.fixture
def ask(tokenizer):
    def ask(*texts, question="What is the capital of Peru?", head=HEAD):
        chunks = list(map(render, texts))
        prompt = f"{head}{''.join(chunks)}Question: {question}"
        first, *middle, last = cut(tokenizer, prompt, chunks)
        request = Request(first, middle, last, question, 4)
        assert request.ids == tokenizer.encode(prompt, add_special_tokens=False)
        assert [tokenizer.decode(chunk.ids) for chunk in middle] == chunks
        return request

    return ask


def full(model, request):
    """The logits of transformers' own forward pass."""
    return model.network(torch.tensor([request.ids]), logits_to_keep=1).logits[0, -1]


def gap(prefill, logits):
    return float((prefill.logits - logits).abs().max())


def same(prefill, logits):
    return gap(prefill, logits) < 2e-3


def work(model, method, request):
    """The tokens that a hit computes."""
    for store in method.stores:
        store.fill(request)
    before = model.computed
    method.prefill(request)
    return model.computed - before


REPAIRS = {
    "CacheBlend": lambda m, ratio: CacheBlend(Store(m, ROOM), ratio),
    "CacheClip": lambda m, ratio: CacheClip(
        Store(m, ROOM, sink=True), Store(Model(m.network), ROOM, sink=True), ratio
    ),
    "DAF": lambda m, ratio: DecoupledFusion(Store(m, ROOM), ratio),
    "hybrid": lambda m, ratio: Hybrid(Prefix(m, ROOM), CacheBlend(Store(m, ROOM), ratio)),
}


@pytest.mark.parametrize("make", REPAIRS.values(), ids=REPAIRS)
def test_recomputing_every_token_equals_full_prefill(model, ask, make):
    request = ask(BEES, PERU, RAIN)
    logits = full(model, request)
    assert same(make(model, 1).prefill(request), logits)
    assert gap(make(model, 0.1).prefill(request), logits) > 0.05


def test_one_chunk_in_first_place_equals_full_prefill(model, ask, embedder):
    request = ask(PERU, head="")
    for method in (
        Modular(Store(model, ROOM)),
        Modular(Store(model, ROOM), rotate=False),
        LazyAttention(model, ROOM),
        CacheBlend(Store(model, ROOM), 0),
        DecoupledFusion(Store(model, ROOM), 0),
    ):
        assert same(method.prefill(request), full(model, request))
    request, sunk = ask(PERU), Store(model, ROOM, sink=True)
    for method in Modular(sunk), CacheClip(sunk, sunk, 0), CoinRag(sunk, embedder, ROOM, 1):
        assert same(method.prefill(request), full(model, request))


@pytest.mark.parametrize("sink", [False, True])
def test_joined_kv_equals_a_prefill_in_which_chunks_do_not_see_each_other(model, ask, sink):
    request = ask(BEES, PERU)
    pieces = request.head, *request.chunks, request.tail
    owner = torch.tensor([n for n, piece in enumerate(pieces) for _ in piece.ids])
    store = Store(model, ROOM, sink=sink)
    if sink:  # a moved chunk met the head from another distance, so only its first layer is exact
        joined = store.join(request, Dense(model, request.room))
        exact = Prefix(model, 0).prefill(request).context
        assert_close(*(c.kv[0, ..., : joined.held, :] for c in (joined, exact)), atol=1e-3, rtol=0)
        return
    seen = ((owner[:, None] == owner) | (owner[:, None] == len(pieces) - 1)).tril()
    logits = model.network(torch.tensor([request.ids]), attention_mask=seen[None, None]).logits
    assert same(Modular(store).prefill(request), logits[0, -1])
    assert gap(Modular(store, rotate=False).prefill(request), logits[0, -1]) > 0.05


def test_rotating_inside_attention_equals_rotating_before(model, ask):
    lazy, before = LazyAttention(model, ROOM), Modular(Store(model, ROOM))
    for request in ask(BEES, PERU, RAIN), ask(RAIN, BEES, PERU):
        pair = [lazy.prefill(request), before.prefill(request)]
        assert same(pair[0], pair[1].logits)
        assert answers.likelihoods(model, pair, [5, 6, 7]) == pytest.approx(
            answers.likelihoods(model, pair[::-1], [5, 6, 7]), abs=1e-3
        )
    # One copy served both orders, and a request holds only its question and answer.
    assert lazy.nbytes == model.new_kv(len(request.ids) - len(request.tail.ids)).nbytes
    assert pair[0].context.nbytes == model.new_kv(len(request.tail.ids) + 4).nbytes


def test_merged_partial_attention_equals_whole_attention():
    torch.manual_seed(0)
    queries, (keys, values) = torch.randn(6, 5, 8) * 9, torch.randn(2, 2, 20, 8)
    whole = scaled_dot_product_attention(
        queries, keys, values, torch.ones(5, 20, dtype=torch.bool).tril(15), enable_gqa=True
    )
    parts = slice(0, 1), slice(1, 12), slice(12, 20)
    states = [partial(queries, keys[:, p], values[:, p], causal=p.stop == 20) for p in parts]
    assert_close(merge(states), whole)


def test_the_methods_skip_what_they_claim_to(model, ask):
    """The count is of the rows that pass through the layers' weights."""
    request = ask(BEES, PERU, RAIN)
    chunks, tail = sum(len(chunk.ids) for chunk in request.chunks), len(request.tail.ids)
    some, store, rows = round(0.25 * chunks), Store(model, ROOM), []
    assert work(model, Modular(store), request) == pytest.approx(tail)
    assert work(model, LazyAttention(model, ROOM), request) == pytest.approx(tail)
    assert work(model, DecoupledFusion(store, 0.25), request) == pytest.approx(
        tail + (3 * chunks + 3 * some) / DEPTH
    )
    assert tail < work(model, REPAIRS["CacheClip"](model, 0.5), request) < tail + chunks
    hooks = [
        layer.mlp.register_forward_hook(lambda _, given, __: rows.append(len(given[0])))
        for layer in model.network.model.layers
    ]
    counted = work(model, CacheBlend(store, 0.25), request)
    for hook in hooks:
        hook.remove()
    assert rows == [chunks + tail] + [some + tail] * (DEPTH - 1)
    assert counted == pytest.approx(sum(rows) / DEPTH)


def test_cacheblend_picks_the_tokens_that_deviate_most(model, ask):
    request = ask(BEES, PERU)
    context = Store(model, ROOM).join(request, Dense(model, request.room))
    start, exact = len(request.head.ids), Prefix(model, 0).prefill(request).context
    errors = (exact.kv - context.kv)[1, 1, :, start : context.held].norm(dim=(0, 2))
    _, positions = select(context, request.ids, start, 0, 0.2, layers=2)
    worst = errors.topk(round(0.2 * len(errors))).indices + start
    assert positions.tolist() == [*sorted(worst.tolist()), *range(context.held, len(request.ids))]


def test_cacheclip_reads_the_last_layers_attention(model, ask):
    request, eager = ask(PERU), copy.deepcopy(model.network)
    eager.set_attn_implementation("eager")
    last = eager(torch.tensor([request.ids]), output_attentions=True).attentions[-1][0]
    expected = last[:, -len(request.tail.ids) :].mean((0, 1))
    assert_close(REPAIRS["CacheClip"](model, 0.2)._attention(request), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("picked", "kept"),
    [("x.xx.xx....x..", "xxxxxxxx......"), ("x..x..x..x", ".........."), ("xxx", "xxx")],
)
def test_cacheclip_keeps_dense_windows_whole(picked, kept):
    assert group(torch.tensor([c == "x" for c in picked])).tolist() == [c == "x" for c in kept]


def test_coinrag_keeps_the_nearest_slice_at_its_new_place(model, ask, embedder, tokenizer):
    request, store = (
        ask(BEES, PERU, question="Which city is the capital?"),
        Store(model, ROOM, sink=True),
    )
    text, span = nuggets(request.chunks[1])[1]
    assert text == tokenizer.decode(request.chunks[1].ids[span]) == " Its capital is Lima."
    prefill = CoinRag(store, embedder, ROOM, 0.01).prefill(request)
    chunk = request.chunks[1]
    short = replace(request, chunks=[chunk._replace(ids=chunk.ids[span] + chunk.ids[-2:])])
    assert "\n\n Its capital is Lima.\n\nQuestion" in tokenizer.decode(short.ids)
    assert prefill.length == len(short.ids)
    exact = Prefix(model, 0).prefill(short)
    ours, theirs = (each.context.kv[..., : prefill.length, :] for each in (prefill, exact))
    assert_close(ours[0], theirs[0], atol=1e-3, rtol=0)  # the first layer knows no context
    values = store.get(request, chunk)[:, 1, :, span]
    assert_close(ours[:, 1].narrow(2, len(request.head.ids), values.shape[2]), values)


def test_dafs_paths_equal_one_attention_under_a_mask(model, ask):
    request, store = ask(BEES, PERU, RAIN), Store(model, ROOM)
    head, ids = len(request.head.ids), request.ids

    class Masked(Dense):
        def attend(self, layer, positions, queries):
            if layer < 4:
                return super().attend(layer, positions, queries)
            every = torch.arange(len(ids))
            repaired = torch.isin(every, positions) | (every < head)
            seen = (every <= positions[:, None]) & (repaired | (positions[:, None] >= self.held))
            keys, values = self.kv[layer]
            queries = model.rotate(queries, positions)
            return scaled_dot_product_attention(queries, keys, values, seen, enable_gqa=True)

    def last_layers_values(context):
        hidden, positions = select(store.join(request, context), ids, head, head, 0.3, layers=4)
        model.run(hidden, [(context, positions)], first=4)
        return context.kv[-1, 1]

    ours = DecoupledFusion(store, 0.3).prefill(request).context.kv[-1, 1, :, : len(ids)]
    assert_close(ours, last_layers_values(Masked(model, len(ids))), atol=1e-3, rtol=0)
    assert (ours - last_layers_values(Dense(model, len(ids)))).abs().max() > 0.01


def test_the_exact_methods_are_exact_on_a_hit(model, ask):
    first, second = ask(BEES, PERU), ask(BEES, PERU, question="And what is it that bees make?")
    for method in Prefix(model, ROOM), Preloaded(model):
        method.keep(first, miss := method.prefill(first))
        answers.decode(model, [miss], 4, ())
        hit = method.prefill(second)
        assert (miss.hit, hit.hit) == (False, True)
        assert same(hit, full(model, second))
        assert not method.prefill(ask(RAIN, PERU)).hit


def test_the_hybrid_caches_only_exact_kv(model, ask):
    prefix, request = Prefix(model, ROOM), ask(BEES, PERU, RAIN)
    hybrid = Hybrid(prefix, CacheBlend(Store(model, ROOM), 0.1))
    hybrid.keep(request, hybrid.prefill(request))
    assert prefix.load(request).held <= len(request.head.ids)
    again = replace(request, matched=64)
    second = work(model, hybrid, again)
    hybrid.keep(again, hybrid.prefill(again))
    assert prefix.load(request).held == 64
    assert work(model, hybrid, again) < second
    assert same(prefix.prefill(request), full(model, request))


def test_a_batch_answers_as_the_model_does(model, ask):
    requests = [ask(BEES), ask(PERU, RAIN)]
    prefills = [Prefix(model, 0).prefill(request) for request in requests]
    likely, made = (
        answers.likelihoods(model, prefills, [9, 8]),
        answers.decode(model, prefills, 4, ()),
    )
    for request, likelihood, answer in zip(requests, likely, made, strict=True):
        logits = model.network(torch.tensor([request.ids + answer[:-1]]), logits_to_keep=4).logits
        assert logits[0].argmax(-1).tolist() == answer
        logits = model.network(torch.tensor([[*request.ids, 9]]), logits_to_keep=2).logits[0]
        expected = float(logits.log_softmax(-1)[[0, 1], [9, 8]].mean())
        assert likelihood == pytest.approx(expected, abs=1e-3)


def test_kv_is_keyed_by_text_tokens_and_weights(model, ask):
    request, store = ask(PERU), Store(model, ROOM, sink=True)
    (chunk,) = request.chunks
    assert [store.fill(request), store.fill(ask(PERU, question="Why?"))] == [False, True]
    assert not store.fill(replace(request, chunks=[chunk._replace(text="other")]))
    assert not store.fill(replace(request, chunks=[chunk._replace(ids=chunk.ids[::-1])]))
    other = ask(PERU, head="Another head.\n\n")
    assert not torch.equal(store.get(other, other.chunks[0]), store.get(request, chunk))
    tuned = copy.deepcopy(model.network)
    tuned.model.layers[0].self_attn.k_proj.weight[0, 0] += 1
    store.model = Model(tuned)
    assert not store.fill(request)


def test_a_store_too_small_for_a_request_stays_bounded_and_right(model, ask):
    request, small = ask(BEES, PERU, RAIN), Store(model, 40)
    assert same(
        Modular(small).prefill(request), Modular(Store(model, ROOM)).prefill(request).logits
    )
    assert 0 < small.nbytes <= model.new_kv(40).nbytes


def test_a_model_without_rotary_positions_is_refused():
    with pytest.raises(WeaverError, match="Llama-style model, not gpt2"):
        Model(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))

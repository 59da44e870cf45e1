"""What every engine must do. Those that can run here have the real model."""

import random
import secrets
from contextlib import ExitStack, closing

import pytest

from tests import standin
from tests.support import LLAMACPP_URL, VLLM_URL, needs_llamacpp, needs_vllm, passage
from weaver.engines import DEFAULT_MODEL, connect
from weaver.engines.protocol import EngineError, Usage
from weaver.formats.terms import PROVIDERS
from weaver.prompt import PromptBuilder
from weaver.rag.answer import Answerer, Preloaded, warm

REAL = [
    pytest.param("embedded", marks=pytest.mark.slow),
    pytest.param("vllm", marks=needs_vllm),
    pytest.param("llama.cpp", marks=needs_llamacpp),
]
STAND_INS = ["sglang", "anthropic", "openai", "openai-auto", "gemini", "deepseek"]


@pytest.fixture(scope="module", params=[*REAL, *STAND_INS])
def any_engine(request):
    from weaver.engines.embedded import EmbeddedEngine

    kind = request.param
    with ExitStack() as stack:
        if kind == "embedded":
            opened = EmbeddedEngine(DEFAULT_MODEL, cache_tokens=1600)
        elif kind in ("vllm", "llama.cpp"):
            opened = connect(f"{VLLM_URL}/v1/" if kind == "vllm" else LLAMACPP_URL)
        elif kind == "sglang":
            opened = connect(stack.enter_context(standin.serving(standin.sglang())).url)
        else:
            server = stack.enter_context(standin.serving(standin.hosted(kind)))
            standin.point_at(stack.enter_context(pytest.MonkeyPatch.context()), kind, server.url)
            opened = connect(kind, "m")
        assert opened.kind == kind
        yield stack.enter_context(closing(opened))


@pytest.fixture
def engine(any_engine):
    if any_engine.kind in STAND_INS:
        pytest.skip("it needs a real model")
    return any_engine


def ask(engine, content, salt=None, max_tokens=1):
    messages = [{"role": "user", "content": content}]
    *pieces, usage = engine.stream(messages, max_tokens=max_tokens, cache_salt=salt)
    return pieces, usage


def test_it_streams_an_answer_and_then_its_usage(any_engine):
    pieces, usage = ask(any_engine, "What is the capital of France?", max_tokens=12)
    assert len(pieces) > 1
    assert "Paris" in "".join(pieces)
    assert isinstance(usage, Usage)
    assert usage.first_token_seconds > 0
    assert usage.prompt_tokens > 0


def test_a_scope_gains_as_predicted_and_another_gains_nothing(any_engine):
    engine, scope = any_engine, secrets.token_hex()
    hosted = engine.kind in PROVIDERS
    answerer = Answerer(engine, 1, min_cached_tokens=1024 if engine.kind == "gemini" else None)
    found = [passage(name) * (7 if hosted else 1) for name in "abc"]
    *_, warm = (answerer.answer(found[n:] + found[:n], f"{n}?", scope=scope) for n in range(3))
    predicted, cached = warm.prompt.plan.cached_tokens, warm.usage.cached_tokens
    assert cached > 0.75 * warm.usage.prompt_tokens
    assert abs(predicted - cached) <= max(engine.block_size, 16) + 0.02 * cached * hosted
    other = answerer.answer(found, "0?", scope=scope + "other")
    assert other.prompt.plan.cached_tokens == 0
    assert (other.usage.cached_tokens or 0) < 16  # a template's opening may come before a tag
    assert answerer.weaver.stats().missed == 0


def test_it_counts_tokens_as_the_model_does(engine, tokenizer):
    question = "What is the capital of France?"
    assert ask(engine, question)[1].prompt_tokens == len(
        tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_dict=False
        )
    )
    assert engine.count(question) == len(tokenizer.encode(question))


def test_a_prompt_is_cached_under_its_salt_alone(engine):
    x, y = secrets.token_hex(), secrets.token_hex()
    cold, warm, other = (ask(engine, passage("a"), salt, 4) for salt in (x, x, y))
    block = engine.block_size
    # llama.cpp has no salts. Its tag follows the template's own system prompt.
    assert max(cold[1].cached_tokens, other[1].cached_tokens) <= 32 * (engine.kind == "llama.cpp")
    assert warm[1].cached_tokens == (warm[1].prompt_tokens - 1) // block * block
    assert warm[0] == cold[0]


def test_a_preloaded_corpus_and_a_bridge_are_cached_as_predicted(engine):
    corpus, scope = [passage(name) for name in "abc"], secrets.token_hex()
    cag, rag = Preloaded(engine, 1), Answerer(engine, 1, bridge=1)
    cag.load(corpus, scope)
    warm(rag, [corpus], scope + "rag")
    whole, bridged = (
        cag.answer(corpus, "Why?", scope=scope),
        rag.answer(corpus[:0:-1], "Why?", scope=scope + "rag"),
    )
    assert bridged.prompt.plan.added == corpus[:1]
    for answer in (whole, bridged):
        assert answer.usage.cached_tokens > 200
        assert abs(answer.usage.cached_tokens - answer.prompt.plan.cached_tokens) <= max(
            engine.block_size, 16
        )


def test_a_reader_that_leaves_does_not_spoil_the_next_request(any_engine):
    engine = any_engine
    events = engine.stream([{"role": "user", "content": "Count to fifty."}], max_tokens=200)
    next(events)
    events.close()
    assert "Paris" in "".join(ask(engine, "What is the capital of France?", max_tokens=12)[0])


def test_a_refused_prompt_is_one_line_and_is_not_taken_for_cached(any_engine):
    answerer = Answerer(any_engine, 1)
    with pytest.raises(EngineError, match=r"^[^\n]*tokens[^\n]*$"):
        answerer.answer(["word " * 9000], "Why?")
    assert answerer.weaver.stats().resident_tokens == 0


def test_weaver_gains_and_predicts_what_the_engine_reports_under_eviction(engine):
    if engine.kind == "llama.cpp":
        pytest.skip("it keeps whole prompts, not blocks")
    if engine.cache_tokens > 6400:
        pytest.skip("the server's cache is too large to evict in this test")
    rng, times = random.Random(0), -(-engine.cache_tokens // 1600)  # long enough to fill it
    requests = [[passage(name) * times for name in rng.sample("abcdefghi", 3)] for _ in range(24)]
    computed, evicted = {}, 0
    for policy in ("retrieval", "best"):
        answerer = Answerer(engine, 1, policy=policy)
        answers = [answerer.answer(items, f"{n}?", scope="x") for n, items in enumerate(requests)]
        roomy = Answerer(engine, 1, policy="retrieval", cache_tokens=10**6).weaver
        for each in answers:  # what the same prompts would hit if nothing were evicted
            roomy.record(plan := PromptBuilder(roomy).build(each.prompt.plan.chunks, "?").plan)
            evicted += plan.cached_tokens - each.usage.cached_tokens > 2 * engine.block_size
        misses = [
            abs(each.prompt.plan.cached_tokens - each.usage.cached_tokens) for each in answers
        ]
        assert sum(miss > engine.block_size for miss in misses) <= 1
        computed[policy] = sum(
            each.usage.prompt_tokens - each.usage.cached_tokens for each in answers
        )
    assert computed["best"] < 0.9 * computed["retrieval"]
    assert evicted > 2  # more than the misses that are allowed

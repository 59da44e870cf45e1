import pytest
import torch

from tests.support import passage
from weaver.engines import DEFAULT_MODEL
from weaver.engines.embedded import BlockCache, EmbeddedEngine
from weaver.engines.protocol import EngineError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def engine():
    return EmbeddedEngine(DEFAULT_MODEL)


def user(content):
    return [{"role": "user", "content": content}]


def test_cached_and_uncached_runs_give_the_same_logits(engine):
    list(engine.stream(user(passage("a") + passage("b")), max_tokens=3))
    list(engine.stream(user(passage("a") + passage("c")), max_tokens=3))
    # Its blocks come from two earlier requests, the second of which itself began from the cache.
    ids = engine.tokenize(user(passage("a") + passage("c") + "What runs past the mill?"))
    logits, _, cached = engine.prefill(ids)
    with torch.no_grad():
        plain = engine.network(torch.tensor([ids], device=logits.device)).logits[0, -1]
    assert cached >= 128
    tolerance = 1e-3 if logits.dtype == torch.float32 else 0.5
    torch.testing.assert_close(logits, plain, atol=tolerance, rtol=0)


@pytest.mark.parametrize("question", ["Name a colour.", "Repeat this: 서울 날씨 🌧"])
def test_the_answer_is_that_of_transformers_own_greedy_decoding(engine, tokenizer, question):
    ids = torch.tensor([engine.tokenize(user(question))], device=engine.network.device)
    made = engine.network.generate(ids, max_new_tokens=20, do_sample=False)[0, ids.shape[1] :]
    *pieces, _ = engine.stream(user(question), max_tokens=20)
    assert "".join(pieces) == tokenizer.decode(made, skip_special_tokens=True).rstrip("\ufffd")


def test_a_model_that_cannot_serve_is_refused_in_one_line(tmp_path):
    with pytest.raises(EngineError, match=r"^cannot load the model[^\n]*$"):
        EmbeddedEngine(str(tmp_path))
    with pytest.raises(EngineError, match="no chat template"):
        EmbeddedEngine("distilbert/distilgpt2")


def kv(ids):
    return torch.tensor(ids).view(1, 1, 1, -1, 1)


def held(cache, ids):
    found = cache.load(ids, None)
    return [] if found is None else found.flatten().tolist()


def test_blocks_are_bounded_and_evicted_from_the_end():
    cache = BlockCache(8, 2)
    for ids in ([1, 2, 3, 4, 5, 6, 7], [8, 9, 3, 4]):
        cache.store(ids, None, kv(ids))
    assert held(cache, [1, 2, 3, 4, 5, 6]) == [1, 2, 3, 4]
    assert held(cache, [3, 4]) == []
    long = [1, 2, *range(20, 40)]
    cache.store(long, None, kv(long))
    assert held(cache, long) == long[:8]
    assert sum(block.untyped_storage().nbytes() for block in cache.blocks.values()) == 8 * 8

"""CAG on the embedded engine, and its KV file."""

import pytest
import torch

from tests.support import FIXTURES, passage
from weaver.engines import DEFAULT_MODEL, kvfile
from weaver.engines.embedded import EmbeddedEngine
from weaver.engines.protocol import EngineError
from weaver.rag.answer import Preloaded

pytestmark = pytest.mark.slow

CORPUS = [passage("a"), "The capital of France is Paris."]


@pytest.fixture(scope="module")
def engine():
    return EmbeddedEngine(DEFAULT_MODEL)


@pytest.fixture
def saved(engine, tmp_path):
    Preloaded(engine, 8).load(CORPUS, file=tmp_path / "kv")
    return tmp_path / "kv"


def test_kv_from_disk_is_exact_and_each_question_is_cut_back(engine, saved, monkeypatch):
    cag = Preloaded(engine, 8)
    with monkeypatch.context() as patch:
        patch.setattr(engine, "forward", None)  # loading computes nothing
        cag.load(CORPUS, file=saved)
    first, again = (cag.answer(CORPUS, "What is the capital of France?") for _ in range(2))
    assert "Paris" in first.text
    assert first.usage.cached_tokens == again.usage.cached_tokens
    assert 8 < first.usage.prompt_tokens - first.usage.cached_tokens < 16
    ids = engine.tokenize(first.prompt.messages)
    (warm, _, cached), (cold, _, none) = engine.prefill(ids), engine.prefill(ids, "another salt")
    assert (cached, none) == (first.usage.cached_tokens, 0)
    torch.testing.assert_close(warm, cold, atol=1e-3, rtol=0)


def test_a_file_for_another_text_tokenizer_or_model_is_refused_and_kept(engine, saved, monkeypatch):
    def refused(corpus, what):
        with pytest.raises(EngineError, match=f"another {what}"):
            Preloaded(engine, 8).load(corpus, file=saved)

    before = saved.read_bytes()
    refused(CORPUS[::-1], "text")
    with monkeypatch.context() as patch:
        patch.setattr(engine.tokenizer, "chat_template", "x" + engine.tokenizer.chat_template)
        refused(CORPUS, "tokenizer")
    with monkeypatch.context() as patch:
        norm = engine.network.model.norm
        patch.setattr(norm, "weight", torch.nn.Parameter(norm.weight + 0.001))
        refused(CORPUS, "model")
    assert saved.read_bytes() == before
    saved.write_bytes(before[:-9])
    with pytest.raises(EngineError, match="cannot read the KV file"):
        Preloaded(engine, 8).load(CORPUS, file=saved)


def test_a_corpus_past_the_window_is_refused_with_the_remedy(engine):
    with pytest.raises(EngineError, match=r"window of 8,192; use --mode hybrid"):
        Preloaded(engine, 8).load(["word " * 9000])


def test_format_1_opens_whole_and_a_later_one_is_refused(tmp_path, monkeypatch):
    origin = kvfile.Origin("m", "x", "t")
    kv = kvfile.read(FIXTURES / "kv-v1.safetensors", origin)
    assert torch.equal(kv, torch.arange(12.0).reshape(1, 2, 1, 3, 2))
    with monkeypatch.context() as patch:
        patch.setattr(kvfile, "FORMAT_VERSION", "2")
        kvfile.write(tmp_path / "kv", origin, kv)
    with pytest.raises(EngineError, match="but of version '2'"):
        kvfile.read(tmp_path / "kv", origin)

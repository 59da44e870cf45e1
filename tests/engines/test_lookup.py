"""A Weaver that is given a server's URL."""

import gc
import os
import socket
import threading
from contextlib import closing

import pytest

from tests import standin
from tests.support import LLAMACPP_URL, VLLM_URL, needs_llamacpp, needs_vllm, passage, until
from weaver import Weaver
from weaver.api import runtime_of
from weaver.engines import lookup, server
from weaver.prompt import PromptBuilder

TEXT = "word " * 100


def shape(weaver):
    settings = runtime_of(weaver).settings
    return settings.block_size, settings.cache_tokens, settings.window_tokens


def length(weaver, text):
    before = weaver.stats().predicted_prompt_tokens
    weaver.reorder([text], head_tokens=0, tail_tokens=0)
    return weaver.stats().predicted_prompt_tokens - before


@pytest.mark.parametrize(
    ("url", "block", "salted"),
    [
        pytest.param(VLLM_URL, 32, True, marks=needs_vllm),
        pytest.param(LLAMACPP_URL, 1, False, marks=needs_llamacpp),
    ],
)
def test_a_real_server_tells_its_shape_and_counts_the_tokens(url, block, salted, tokenizer):
    with closing(Weaver(engine=url)) as weaver:
        assert shape(weaver)[0] == block
        assert 1000 < shape(weaver)[2] <= shape(weaver)[1] < 400_000
        text = passage("서울 12345")
        assert length(weaver, text) == len(tokenizer.encode(text))
        request = PromptBuilder(weaver).build([text], "Why?", scope="acme").request
        assert ("extra_body" in request, "Cache key" in str(request)) == (salted, not salted)


def test_sglang_tells_its_shape_and_a_setting_beats_it():
    with standin.serving(standin.sglang()) as engine:
        assert shape(Weaver(engine=engine.url)) == (1, 50_000, 8192)
        given = Weaver(engine=engine.url, cache_tokens=900, window_tokens=99_999)
        assert shape(given) == (1, 900, 8192)


def test_an_engine_that_is_down_fails_nothing_and_is_found_later(monkeypatch, caplog):
    monkeypatch.setattr(lookup, "RETRY", 0.05)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
        weaver = Weaver(engine=f"http://user:sesame@127.0.0.1:{port}")
        assert length(weaver, "a b c d e f g h i j") == 4  # an estimate
    assert "cannot reach the engine" in caplog.text
    assert "sesame" not in caplog.text
    with standin.serving(standin.vllm(block=32), port), closing(weaver):
        until(lambda: shape(weaver) == (32, 100_000, 4096))
        assert length(weaver, "a b c d e f g h i j") == 10


def test_a_tokenizer_that_fails_is_left_alone_for_a_while(monkeypatch):
    with standin.serving(standin.vllm()) as engine, closing(Weaver(engine=engine.url)) as weaver:
        working, engine.routes["/tokenize"] = engine.routes["/tokenize"], (503, b"")
        assert (length(weaver, "a b c"), length(weaver, "d e f"), len(engine.seen)) == (1, 1, 1)
        engine.routes["/tokenize"] = working
        later = server.time.monotonic() + server.PAUSE
        monkeypatch.setattr(server.time, "monotonic", lambda: later)
        assert (length(weaver, "a b c"), length(weaver, "a b c"), len(engine.seen)) == (3, 3, 2)


def test_the_thread_ends_with_its_weaver(tmp_path):
    with standin.serving(standin.vllm()) as engine:
        before = set(threading.enumerate())
        weaver = Weaver(engine=engine.url, kv_events=f"ipc://{tmp_path}/e")
        (thread,) = (t for t in set(threading.enumerate()) - before if t.name == "weaver")
        del weaver
        gc.collect()
        until(lambda: not thread.is_alive())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_fork_gets_its_own_connection_and_thread(tmp_path):
    with standin.serving(standin.vllm()) as engine:
        weaver = Weaver(engine=engine.url, kv_events=f"ipc://{tmp_path}/e")
        if not (child := os.fork()):
            counted = length(weaver, TEXT) == 100
            os._exit(not (counted and any(t.name == "weaver" for t in threading.enumerate())))
        assert os.waitpid(child, 0)[1] == 0
        weaver.close()
        assert weaver.reorder([TEXT]) == [TEXT]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"engine": "localhost:8000"}, "a server's URL, or one of anthropic"),
        ({"kv_events": "tcp://127.0.0.1:5557"}, "needs the URL"),
        ({"engine": "openai", "kv_events": "tcp://*:5557"}, "an address such as"),
        ({"cache_seconds": 0}, "cache_seconds"),
    ],
)
def test_a_bad_setting_raises(settings, cause):
    with pytest.raises(ValueError, match=cause):
        Weaver(**settings)


@pytest.mark.parametrize("status", [404, 503])
def test_estimated_lengths_are_told_and_make_no_false_miss(status, caplog):
    with standin.serving(standin.vllm() | {"/tokenize": (status, b"")}) as engine:
        weaver = Weaver(engine=engine.url)
        for question in ("Why?", "How?"):
            plan = PromptBuilder(weaver).build([TEXT * 5], question).plan
            weaver.observe(plan, plan.cached_tokens * 4 // 5)
    assert (weaver.stats().missed, weaver.stats().errors) == (0, 1)
    assert (
        f"estimates lengths: the engine did not tokenize a text; it replied {status}" in caplog.text
    )


def test_sizes_that_the_engine_keeps_to_itself_are_asked_for(caplog):
    with standin.serving(standin.vllm() | {"/metrics": (403, b"")}) as engine:
        Weaver(engine=engine.url, cache_tokens=900)
    assert "vLLM did not tell its block_size; set that" in caplog.text


def test_no_key_reaches_the_log(caplog):
    caplog.set_level("INFO")
    with standin.serving({"*": (401, {"error": "Wrong key: sesame"})}) as engine:
        Weaver(engine=engine.url.replace("//", "//bob:sesame@"))
    assert "not accepted" in caplog.text
    assert "sesame" not in caplog.text


def test_no_thread_waits_for_a_server_that_refused_the_key(tmp_path):
    before = set(threading.enumerate())
    with standin.serving({"*": (401, {})}) as engine:
        weaver = Weaver(engine=engine.url, kv_events=f"ipc://{tmp_path}/e")
    until(lambda: not [t for t in set(threading.enumerate()) - before if t.name == "weaver"])
    assert weaver.reorder([TEXT]) == [TEXT]

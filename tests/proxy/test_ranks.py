"""Data-parallel ranks behind the proxy: of a stand-in, and of real vLLM where there is one."""

import os
import secrets
import time
from contextlib import ExitStack, closing

import httpx
import pytest
from starlette.testclient import TestClient

from tests import standin
from tests.proxy.shapes import chat, tagged
from tests.support import free_port, passage, until
from weaver import Weaver
from weaver.engines import DEFAULT_MODEL, connect, lookup
from weaver.engines.server import RANK_HEADER
from weaver.proxy import create_app, health
from weaver.rag.answer import Answerer

CHAT = "/v1/chat/completions"
URL, EVENTS, REPLAY = (
    os.environ.get(f"WEAVER_TEST_RANKS_{name}") for name in ("URL", "EVENTS", "REPLAY")
)


@pytest.fixture
def stack(monkeypatch):
    for module, name in ((lookup, "RETRY"), (health, "RANKS_RETRY"), (health, "RANKS_PERIOD")):
        monkeypatch.setattr(module, name, 0.05)
    with ExitStack() as stack:
        yield stack


def engine(stack, count, port=0):
    routes = standin.vllm(ranks=count) | {
        CHAT: standin.openai(standin.Automatic(), standin.details)
    }
    return stack.enter_context(standin.serving(routes, port))


def proxy(stack, *urls, **options):
    return stack.enter_context(TestClient(create_app(urls, tag="doc", **options)))


def ask(client, names, **headers):
    body = chat(
        tagged(map(passage, names)) if names else "Hello", model=DEFAULT_MODEL, max_tokens=1
    )
    return client.post(CHAT, json=body, headers=headers).raise_for_status()


def named(server):
    """Return the rank in each chat request."""
    return [headers[RANK_HEADER] for headers, body in server.seen if "max_tokens" in body]


def test_sglangs_ranks_are_replicas_too(stack, caplog):
    routes = standin.sglang()
    routes["/server_info"][1]["dp_size"] = 2
    client = proxy(stack, (server := stack.enter_context(standin.serving(routes))).url)
    for names in ("ab", "cd", "dc", "ba"):
        ask(client, names)
    assert named(server) in ([*"0110"], [*"1001"])
    client.post("/v1/responses", json={"input": tagged(map(passage, "ab"))})
    assert "ignores" not in caplog.text


def test_a_request_goes_to_the_rank_that_has_its_chunks(stack):
    client = proxy(stack, (server := engine(stack, 2)).url)
    for names in ("ab", "cd", "dc", "dce", "ba", ""):
        ask(client, names)
    assert named(server) == ["0", "1", "1", "1", "0", None]


def test_the_clients_own_rank_stands_and_is_recorded(stack):
    client = proxy(stack, (server := engine(stack, 2)).url)
    ask(client, "ab", **{RANK_HEADER: "1"})
    ask(client, "ba")
    ask(client, "cd", **{RANK_HEADER: "7"})
    assert named(server) == ["1", "1", "7"]


@pytest.mark.parametrize(("count", "options"), [(1, {}), (2, {"shadow": True})])
def test_no_rank_is_named_with_only_one_or_in_shadow_mode(stack, count, options, caplog):
    ask(proxy(stack, (server := engine(stack, count)).url, **options), "ab")
    assert (named(server), "2 data-parallel ranks" in caplog.text) == ([None], count == 2)


def test_the_ranks_of_several_servers_are_all_used_and_fail_together(stack):
    first = engine(stack, 2)
    with ExitStack() as own:
        client = proxy(stack, first.url, (second := engine(own, 2)).url)
        for names in ("ab", "cd", "ef", "gh"):
            ask(client, names)
    assert named(first) == named(second) == ["0", "1"]
    for names in ("hg", "fe"):
        ask(client, names)
    assert len(named(first)) == 4


@pytest.mark.parametrize("count", [1, 3])
def test_vllm_chooses_once_it_has_another_number_of_ranks(stack, count, caplog):
    client = proxy(stack, (server := engine(stack, 2)).url)
    server.routes |= standin.vllm(ranks=count)
    until(lambda: f"shows {count}, not 2" in caplog.text)
    ask(client, "ab")
    assert named(server) == [None]
    server.routes |= standin.vllm(ranks=2)
    until(lambda: ask(client, "ab") and named(server)[-1])


def test_an_engine_that_starts_later_is_split_too_and_its_state_is_saved(stack, tmp_path):
    port, store = free_port(), tmp_path / "state.jsonl"
    with ExitStack() as own:
        client = proxy(own, f"http://127.0.0.1:{port}", store=store)
        server = engine(stack, 2, port)
        until(lambda: ask(client, secrets.token_hex(2)) and named(server)[-1] == "0")
        ask(client, "xy", **{RANK_HEADER: "1"})
    ask(proxy(stack, server.url, store=store), "yx")
    assert named(server)[-1] == "1"


def test_responses_names_its_rank_too(stack, caplog):
    routes = standin.vllm(ranks=2) | {
        "/version": (200, {"version": "0.36.0"}),
        "/v1/responses": (200, {"output": []}),
    }
    client = proxy(stack, (server := stack.enter_context(standin.serving(routes))).url)
    for names in ("ab", "cd", "dc", "ba"):
        client.post("/v1/responses", json={"model": "m", "input": tagged(map(passage, names))})
    assert [headers[RANK_HEADER] for headers, body in server.seen if "input" in body] == [*"0110"]
    assert "ignores" not in caplog.text


def test_the_route_on_which_vllm_ignores_the_rank_is_told_once(stack, caplog):
    client = proxy(stack, engine(stack, 2).url)
    for _ in range(2):
        client.post("/v1/responses", json={"model": "m", "input": tagged(map(passage, "ab"))})
    assert caplog.text.count("ignores that on /v1/responses") == 1


def test_the_library_says_that_it_does_not_route_unless_it_is_told_to(stack, caplog):
    server = engine(stack, 2)
    assert Weaver(engine=server.url, replicas=2).plan(["a"]).replica == "0"
    assert not caplog.text
    assert Weaver(engine=server.url).plan(["a"]).replica is None
    assert "with replicas=2" in caplog.text


def test_the_commands_keep_to_one_rank(stack):
    with closing(connect((server := engine(stack, 2)).url)) as opened:
        Answerer(opened, 1).answer([passage("a")], "Why?")
        assert (named(server), opened.cache_tokens) == (["0"], 100_000)


@pytest.mark.skipif(not URL, reason="WEAVER_TEST_RANKS_URL is not set")
def test_real_ranks_are_followed_while_another_client_fills_one_of_them(stack):
    def metric(name):
        lines = client.get("/metrics").text.splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(f"weaver_{name} "))

    def cached(names, **headers):
        usage = ask(client, names, **headers, **tenant).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    client = proxy(stack, URL, kv_events=EVENTS, kv_replay=REPLAY)
    tenant, capacity = {"X-Tenant-ID": secrets.token_hex(4)}, connect(URL).cache_tokens
    for names, rank in (("abc", "0"), ("def", "1")):
        assert cached(names, **{RANK_HEADER: rank}) == 0
    assert min(map(cached, ("cba", "fed", "efd", "bca"))) > 150
    for _ in range(capacity // 1500 + 1):
        words = secrets.token_hex(4) + " word" * 1500
        body = chat(words, model=DEFAULT_MODEL, max_tokens=1)
        httpx.post(
            URL + CHAT, json=body, headers={RANK_HEADER: "1"}, timeout=120
        ).raise_for_status()
    time.sleep(1)
    accurate = metric("accurate_total")
    assert (cached("cab") > 150, cached("dfe") <= 32) == (True, True)
    assert (metric("accurate_total") - accurate, metric("errors_total")) == (2, 0)

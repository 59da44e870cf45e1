"""Salts, the warning where there is none, and strict mode: in the proxy and in process."""

import asyncio
import gzip
import json
import uuid
from contextlib import closing

import httpx
import openai
import pytest
from starlette.testclient import TestClient

from tests import standin
from tests.proxy.shapes import A, B, chat, webui, woven
from tests.rewrite.driver import conversation, hits
from tests.support import VLLM_URL, free_port, needs_vllm, until
from weaver.adapters.client import Middleware
from weaver.engines import DEFAULT_MODEL, lookup
from weaver.errors import SettingsError
from weaver.proxy import create_app
from weaver.rewrite import body as bodies
from weaver.rewrite.rewriter import Rewriter

CHAT, ACME = "/v1/chat/completions", {"X-Tenant-ID": "acme"}
WOVEN, PLAIN = chat(webui([A, B])), chat("Hello")
OTHER = {"/v1/models": (200, {"data": [{"id": "m"}]}), "*": (200, {})}


def arrived(server):
    """Return the bodies of the test's own requests, and not those of weaver's."""
    return [body for headers, body in server.seen if "X-Test" in headers]


def salt(client, server, body, headers=ACME, path=CHAT):
    client.post(path, json=body, headers=[*httpx.Headers(headers).raw, ("X-Test", "1")])
    return arrived(server)[-1].get("cache_salt")


def test_an_engine_that_is_not_recognised_is_warned_of_once(connect, caplog):
    with standin.serving(OTHER) as server:
        client = connect(server.url)
        assert salt(client, server, WOVEN, {}) is None
        assert salt(client, server, WOVEN | {"cache_salt": "own"}) == "own"
        assert "cache_salt" not in caplog.text
        assert [salt(client, server, body) for body in (WOVEN, PLAIN)] == [None, None]
    assert caplog.text.count("not recognised the engine") == 1
    assert "acme" not in caplog.text


def test_so_is_a_route_that_takes_no_salt(connect, engine, caplog):
    assert salt(connect(engine.url), engine, WOVEN, path="/api/chat") is None
    assert "/api/chat takes none" in caplog.text


@pytest.mark.parametrize(
    ("routes", "headers", "settings", "is_moved"),
    [
        (OTHER, ACME, {}, False),
        (OTHER, ACME, {"layout": "chunks_first"}, True),
        (OTHER, {}, {}, True),
        (standin.vllm() | {"*": (200, {})}, ACME, {}, True),
    ],
)
def test_documents_stay_behind_what_hides_them_from_other_tenants(
    connect, routes, headers, settings, is_moved
):
    scored = "\n\n".join(f"Hit (score: 0.{9 - n}1)\n{text}" for n, text in enumerate([A, B]))
    bodies = conversation("chat", ["Why?", [hits([A, B])]]), chat(f"{scored}\n\nQuestion: Why?")
    described = {"tool": "search", "split": r"^Hit .*\n|(?P<end>^Question:)"}
    with standin.serving(routes) as server:
        client = connect(server.url, auto=True, **described, **settings)
        for body in bodies:
            salt(client, server, body, headers)
            assert (arrived(server)[-1]["messages"] != body["messages"]) == is_moved


@pytest.mark.parametrize("shadow", [False, True])
def test_strict_mode_salts_every_request(connect, engine, shadow, monkeypatch, caplog):
    client = connect(engine.url, strict_tenants=True, shadow=shadow)
    own = salt(client, engine, WOVEN)
    assert len(own) == 64
    turned = chat(webui([B, A]))
    ordered = chat(woven([B, A], [A, B]))
    salt(client, engine, turned)
    assert arrived(engine)[-1] == (turned if shadow else ordered) | {"cache_salt": own}
    for path, body in {
        CHAT: PLAIN | {"cache_salt": None},
        "/v1/messages": PLAIN,
        "/v1/completions": {"prompt": [1, 2]},
        "/v1/responses": {"input": "And?", "previous_response_id": "r1"},
    }.items():
        assert salt(client, engine, body, path=path) == own
    monkeypatch.setattr(Rewriter, "rewrite", lambda *_: 1 / 0)
    assert salt(client, engine, WOVEN) == own
    assert len(arrived(engine)) == 7
    assert "no cache_salt" not in caplog.text


def test_no_two_callers_have_one_salt(connect, engine):
    client = connect(engine.url, strict_tenants=True)
    salts = [own := salt(client, engine, PLAIN)]
    for headers in ({"X-Tenant-ID": "globex"}, {}, ACME):
        salts.append(salt(client, engine, PLAIN | {"cache_salt": own}, headers))
    salts.append(salt(client, engine, PLAIN, [*ACME.items(), ("X-Tenant-ID", "globex")]))
    assert len({*salts} - {None}) == 5


@pytest.mark.parametrize(
    ("path", "content", "headers", "status", "cause"),
    [
        (CHAT, WOVEN, {}, 400, "needs the header X-Tenant-ID"),
        (CHAT, PLAIN | {"cache_salt": ""}, {"X-Tenant-ID": ""}, 400, "needs the header"),
        (CHAT, PLAIN | {"cache_salt": 7}, ACME, 400, "should be a string"),
        (CHAT, gzip.compress(b"{}"), ACME, 400, "not compressed"),
        (CHAT, b'{"a":' + b"[" * 200 + b"]" * 200 + b"}", ACME, 400, "too deep"),
        (CHAT, chat("," * (bodies.MAX_VALUES + 1)), ACME, 413, "too large"),
        ("/api/chat", WOVEN, ACME, 400, "this route"),
        ("/generate", {"text": "Hello"}, ACME, 400, "this route"),
    ],
    ids=range(8),
)
def test_what_cannot_be_salted_is_refused(connect, engine, path, content, headers, status, cause):
    raw = content if isinstance(content, bytes) else json.dumps(content)
    client = connect(engine.url, strict_tenants=True)
    reply = client.post(path, content=raw, headers=headers | {"X-Test": "1"})
    assert (reply.status_code, arrived(engine)) == (status, [])
    assert cause in reply.json()["error"]["message"]


def test_what_does_not_use_the_cache_passes(connect, engine):
    client = connect(engine.url, strict_tenants=True)
    assert client.get("/v1/models").json()["data"]
    assert client.post("/tokenize", json={"prompt": "Hello"}).json()["tokens"]


def test_nothing_is_sent_until_the_engine_is_recognised(connect, monkeypatch):
    monkeypatch.setattr(lookup, "RETRY", 0.02)
    with standin.serving({"/v1/models": (500, {}), "*": (200, {})}) as server:
        client = connect(server.url, strict_tenants=True)
        assert client.post(CHAT, json=PLAIN, headers=ACME).status_code == 503
        assert not server.seen
        server.routes |= standin.vllm()
        until(lambda: client.post(CHAT, json=PLAIN, headers=ACME).status_code == 200)
        assert salt(client, server, PLAIN)


def test_strict_mode_does_not_start_where_it_cannot_salt(connect, mistake):
    with standin.serving(OTHER) as server:
        with pytest.raises(SettingsError, match="not vLLM or SGLang"):
            connect(server.url, strict_tenants=True)
        options = f"--upstream={server.url}", f"--port={free_port()}", "--strict-tenants"
        assert "not vLLM or SGLang" in mistake("serve", *options)
    with pytest.raises(SettingsError, match="needs the URL"):
        Middleware(strict_tenants=True)


def test_an_sdk_raises_the_refusal_and_another_server_gets_nothing(engine):
    async def ask(url, **headers):
        http = middleware.wrap(openai.DefaultAsyncHttpxClient())
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="k", http_client=http) as sdk:
            await sdk.chat.completions.create(**PLAIN, extra_headers=headers | {"X-Test": "1"})

    with (
        closing(Middleware(engine=engine.url, strict_tenants=True)) as middleware,
        standin.serving(OTHER) as other,
    ):
        with pytest.raises(openai.BadRequestError, match="needs the header"):
            asyncio.run(ask(engine.url))
        with pytest.raises(openai.BadRequestError, match="that `engine` names"):
            asyncio.run(ask(other.url, **ACME))
        asyncio.run(ask(engine.url, **ACME))
    assert (other.seen, ["cache_salt" in body for body in arrived(engine)]) == ([], [True])


@needs_vllm
@pytest.mark.parametrize("strict", [False, True])
def test_real_vllm_keeps_a_request_that_passes_through_from_other_tenants(strict):
    body = chat(f"{uuid.uuid4()} {'Hello there. ' * 30}", model=DEFAULT_MODEL, max_tokens=1)
    with TestClient(create_app(VLLM_URL, strict_tenants=strict)) as client:
        replies = [client.post(CHAT, json=body, headers={"X-Tenant-ID": name}) for name in "aba"]
    cached = [each.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for each in replies]
    assert [tokens > 64 for tokens in cached] == [False, False, True]

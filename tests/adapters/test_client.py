"""The real SDKs, with a wrapped HTTP client, against a scripted model."""

import asyncio
import contextlib
import gc
import gzip
import inspect
import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import httpx2
import openai
import pytest

from tests import standin
from tests.adapters import scripted
from tests.adapters.scripted import CACHED, ask, first, is_rewritten, messages, order
from tests.support import ROOT, free_port
from weaver.adapters import client as module
from weaver.adapters.client import Middleware
from weaver.errors import SettingsError
from weaver.rewrite.replies import Reply
from weaver.rewrite.rewriter import Rewriter

pytestmark = pytest.mark.slow

THIRD = "See [3] and ["
"""The answer for a client that has passage A third."""
REFUSED = 400, {"type": "error", "error": {"type": "invalid_request_error", "message": "too long"}}


@pytest.fixture
def server():
    with standin.serving({"*": scripted.model}) as server:
        yield server


@pytest.fixture
def middleware():
    with contextlib.closing(Middleware(tag="doc@id")) as middleware:
        yield middleware


def connect(middleware, url, api="chat", is_async=False, http=None, **options):
    sdk, name = (anthropic, "Anthropic") if api == "messages" else (openai, "OpenAI")
    kind = "Async" * is_async
    http = middleware.wrap(http or getattr(sdk, f"Default{kind}HttpxClient")())
    options = {"api_key": "k", "max_retries": 0} | options
    return getattr(sdk, kind + name)(
        base_url=url + "/v1" * (sdk is openai), http_client=http, **options
    )


async def settled(value):
    return await value if inspect.isawaitable(value) else value


async def answer(client, api, names, stream=False, **options):
    """As `ask`, for either kind of client."""
    reply = await settled(scripted.create(client, api, names, stream, **options))
    return await text_in(reply, stream)


async def text_in(reply, stream):
    if hasattr(reply, "__aiter__"):
        return "".join([scripted.text_of(each) async for each in reply])
    return "".join(map(scripted.text_of, reply if stream else [reply]))


def sent(server):
    return [order(body) for _, body in server.seen]


def rewritten(server):
    return [is_rewritten(body) for _, body in server.seen]


def totals(middleware):
    stats = middleware.stats()
    return stats.requests, stats.observed, stats.cancelled, stats.errors


both = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
streams = pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
apis = pytest.mark.parametrize("api", ["chat", "responses", "messages"])


@both
@streams
@apis
async def test_it_reorders_maps_and_observes(middleware, server, api, stream, is_async):
    client = connect(middleware, server.url, api, is_async)
    assert await answer(client, api, "ABC", stream) == "See [1] and ["
    assert await answer(client, api, "CBA", stream) == THIRD
    assert sent(server) == ["ABC", "ABC"]
    assert totals(middleware) == (2, 2, 0, 0)
    assert middleware.stats().reported_cached_tokens == 2 * CACHED


@both
@streams
async def test_a_client_of_the_older_httpx(middleware, server, stream, is_async):
    http = httpx.AsyncClient() if is_async else httpx.Client()
    client = connect(middleware, server.url, is_async=is_async, http=http)
    await answer(client, "chat", "ABC", stream)
    assert await answer(client, "chat", "CBA", stream) == THIRD
    assert sent(server) == ["ABC", "ABC"]


def test_azure(middleware, server):
    http = middleware.wrap(openai.DefaultHttpxClient())
    client = openai.AzureOpenAI(
        azure_endpoint=server.url, api_key="k", api_version="2024-10-21", http_client=http
    )
    ask(client, "chat", "ABC")
    assert ask(client, "chat", "CBA") == THIRD
    assert sent(server) == ["ABC", "ABC"]
    assert server.last[0] == "/openai/deployments/m/chat/completions?api-version=2024-10-21"


def test_the_clients_own_settings_hold(middleware, server):
    hooked = []
    hooks = {"request": [hooked.append], "response": [httpx2.Response.read]}
    http = httpx2.Client(proxy=server.url, headers={"X-Own": "1"}, event_hooks=hooks)
    url = f"http://127.0.0.1:{free_port()}"  # which only the proxy answers for
    client = connect(middleware, url, http=http, api_key="sesame").with_options(timeout=7)
    ask(client, "chat", "ABC")
    assert ask(client, "chat", "CBA", stream=True) == THIRD
    headers, body = server.seen[-1]
    assert (headers["X-Own"], headers["Authorization"], order(body)) == (
        "1",
        "Bearer sesame",
        "ABC",
    )
    assert server.last[0] == f"{url}/v1/chat/completions"
    assert hooked[-1].extensions["timeout"]["read"] == 7


@both
@streams
async def test_a_compressed_reply(middleware, server, stream, is_async):
    def reply(handler, status, body):
        data = gzip.compress(body if stream else json.dumps(body).encode())
        handler.send_response(status)
        handler.send_header("Content-Type", "text/event-stream" if stream else "application/json")
        handler.send_header("Content-Encoding", "gzip")
        handler.send_header("Content-Length", str(len(data)))
        handler.end_headers()
        handler.wfile.write(data)

    server.RequestHandlerClass = type("Zipping", (standin.Handler,), {"reply": reply})
    http = middleware.wrap(httpx2.AsyncClient() if is_async else httpx2.Client())
    for names in ("ABC", "CBA"):
        body = {"messages": messages(names), "stream": stream}
        response = await settled(http.post(f"{server.url}/v1/chat/completions", json=body))
    assert "[3" in response.text
    assert scripted.label(server.seen[-1][1])[3:] + "]" not in response.text
    assert "content-encoding" not in response.headers
    assert response.headers.get("content-length") == (
        None if stream else str(len(response.content))
    )
    assert response.elapsed.total_seconds() > 0
    assert totals(middleware) == (2, 2, 0, 0)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/embeddings", json.dumps({"messages": messages("CBA")}, indent=1)),
        ("/v1/chat/completions", '{"messages":  [{"role": "user", "content": "\\u00e9?"}]}'),
        ("/v1/chat/completions", '{"messages": [], "x": ' + "[" * 150 + "]" * 150 + "}"),
        ("/v1/chat/completions", "[1,  2]"),
    ],
    ids=["route", "no chunks", "deep", "shape"],
)
def test_what_is_not_understood_goes_byte_for_byte(middleware, server, path, body):
    server.routes["*"] = 200, {"fine": "[1]"}
    response = middleware.wrap(httpx2.Client()).post(server.url + path, content=body)
    assert (server.last, response.content) == ((path, body.encode()), b'{"fine": "[1]"}')
    assert totals(middleware) == (0, 0, 0, 0)


def test_a_signed_body_is_not_changed(middleware, server, caplog):
    signed = {"Authorization": "AWS4-HMAC-SHA256 Signature=0"}
    client = connect(middleware, server.url, default_headers=signed)
    for names in ("ABC", "CBA"):
        ask(client, "chat", names)
    assert sent(server) == ["ABC", "CBA"]
    assert "its body is signed" in caplog.text


def test_it_says_that_it_cannot_help_on_vertex(middleware, server, caplog):
    server.routes["*"] = scripted.anthropic
    http = middleware.wrap(anthropic.DefaultHttpxClient())
    client = anthropic.AnthropicVertex(
        region="r", project_id="p", access_token="t", base_url=server.url, http_client=http
    )
    assert ask(client, "messages", "CBA") == THIRD
    assert "routes of Bedrock and Vertex" in caplog.text


@both
@apis
@pytest.mark.parametrize("refusal", ["whole", "stream", "event"])
async def test_a_refused_rewrite_gives_way_to_the_clients_own_request(
    middleware, server, api, refusal, is_async
):
    reply = scripted.error_event(api) if refusal == "event" else REFUSED
    server.routes["*"] = scripted.refusing(reply)
    client = connect(middleware, server.url, api, is_async)
    for _ in range(2):  # the second is not rewritten
        assert await answer(client, api, "CBA", refusal != "whole") == THIRD
    assert rewritten(server) == [True, False, False]
    own = server.seen[1][1]
    assert own.get("messages", own.get("input")) == messages("CBA")
    assert "stream_options" not in own
    assert (middleware.stats().fallbacks, middleware.stats().errors) == (1, 0)


@both
@streams
async def test_a_fallback_has_the_clients_bytes_and_says_so(middleware, server, stream, is_async):
    server.routes["*"] = scripted.refusing(REFUSED)
    http = middleware.wrap(httpx2.AsyncClient() if is_async else httpx2.Client())
    body = json.dumps({"messages": messages("CBA"), "stream": stream}, indent=1).encode()
    response = await settled(http.post(f"{server.url}/v1/chat/completions", content=body))
    assert (response.status_code, response.headers["X-Weaver"]) == (200, "fallback")
    assert server.last[1] == body


@both
@streams
@pytest.mark.parametrize("api", ["chat", "messages"])
@pytest.mark.parametrize("status", [401, 429])
async def test_a_refusal_that_is_not_about_the_body_is_not_repeated(
    middleware, server, status, api, stream, is_async
):
    server.routes["*"] = status, REFUSED[1]
    with pytest.raises((openai.APIStatusError, anthropic.APIStatusError)) as raised:
        await answer(connect(middleware, server.url, api, is_async), api, "CBA", stream)
    assert (raised.value.status_code, rewritten(server)) == (status, [True])
    assert (totals(middleware), middleware.stats().fallbacks) == ((0, 0, 1, 0), 0)


@both
@streams
async def test_bound_thinking_gets_the_remedy_on_the_last_try(middleware, server, stream, is_async):
    client = connect(middleware, server.url, "messages", is_async)
    await answer(client, "messages", "CBA")
    server.routes["*"] = scripted.thinking
    server.seen.clear()
    options = scripted.after_thinking("CBA") | {"extra_headers": {"anthropic-beta": "own"}}
    reply = await settled(client.messages.create(model="m", stream=stream, **options))
    assert await text_in(reply, stream) == THIRD
    assert rewritten(server) == [True, False, False]
    assert ["block_binding" in body["thinking"] for _, body in server.seen] == [False, False, True]
    assert server.seen[-1][0]["anthropic-beta"].startswith("own,thinking-binding-controls")


@both
@streams
@pytest.mark.parametrize("api", ["chat", "messages"])
@pytest.mark.parametrize("names", ["CBA", ""], ids=["changed", "unchanged"])
async def test_a_digest_goes_only_with_its_own_bytes(
    middleware, server, names, api, stream, is_async
):
    digest = {"Content-Digest": "sha-256=:AAAA:"}
    described = digest | {"ETag": '"1"'}
    server.routes["*"] = lambda body, path: (*scripted.model(body, path), 0, described)
    client = connect(middleware, server.url, api, is_async, default_headers=digest)
    raw = await settled(scripted.create(client.with_raw_response, api, names, stream))
    kept = [name in raw.headers for name in described]
    assert [*kept, "Content-Digest" in server.seen[0][0]] == [not names] * 3
    await settled(raw.http_response.aclose() if is_async else raw.http_response.close())


@both
@apis
@pytest.mark.parametrize("body", [b"", b": ping\n\n"], ids=["empty", "comment"])
async def test_a_stream_with_no_token_takes_the_record_back(
    middleware, server, body, api, is_async
):
    server.routes["*"] = 200, body
    assert await answer(connect(middleware, server.url, api, is_async), api, "CBA", True) == ""
    assert (rewritten(server), totals(middleware)) == ([True], (0, 0, 1, 0))


@streams
def test_a_request_that_no_step_changes_keeps_its_bytes(server, stream):
    text = messages("ABC")[0]["content"]
    turns = [{"role": "user", "content": re.sub(r' id="\d"', "", text)}]
    body = json.dumps({"messages": turns, "stream": stream}, indent=1).encode()
    with contextlib.closing(Middleware(tag="doc")) as middleware:
        middleware.wrap(httpx2.Client()).post(f"{server.url}/v1/chat/completions", content=body)
        assert (server.last[1], middleware.stats().requests) == (body, 1)


@both
@streams
async def test_an_error_takes_the_record_back(middleware, server, stream, is_async):
    server.routes["*"] = first(REFUSED, times=2)
    client = connect(middleware, server.url, is_async=is_async)
    with pytest.raises(openai.BadRequestError, match="too long"):
        await answer(client, "chat", "ABC", stream)
    await answer(client, "chat", "CBA", stream)
    assert (sent(server), rewritten(server)) == (["ABC", "ABC", "CBA"], [True, False, True])
    assert totals(middleware) == (1, 1, 1, 0)


@both
async def test_so_do_no_connection_and_a_timeout(middleware, server, is_async):
    server.routes["*"] = 200, {}, 1
    for url in (f"http://127.0.0.1:{free_port()}", server.url):
        client = connect(middleware, url, is_async=is_async, timeout=0.05)
        with pytest.raises(openai.APIConnectionError):
            await answer(client, "chat", "ABC")
    assert totals(middleware) == (0, 0, 2, 0)


async def test_so_does_a_cancelled_task(middleware, server):
    server.routes["*"] = 200, {}, 1
    task = asyncio.create_task(answer(connect(middleware, server.url, is_async=True), "chat", "AB"))
    while not server.seen:
        await asyncio.sleep(0.01)
    task.cancel()
    await asyncio.wait([task])
    assert totals(middleware) == (0, 0, 1, 0)


def test_so_does_an_error_event_before_any_token(middleware, server):
    server.routes["*"] = 200, standin.event(error={"message": "overloaded", "code": 503})
    with pytest.raises(openai.APIError, match="overloaded"):
        ask(connect(middleware, server.url), "chat", "ABC", stream=True)
    assert (rewritten(server), totals(middleware)) == ([True], (0, 0, 1, 0))


@both
@pytest.mark.parametrize(("read", "kept"), [(0, 0), (2, 1)])
async def test_a_closed_stream_stays_recorded_only_after_a_token(
    middleware, server, is_async, read, kept
):
    client = connect(middleware, server.url, is_async=is_async)
    stream = await settled(scripted.create(client, "chat", "ABC", stream=True))
    for _ in range(read):
        await settled(anext(stream) if is_async else next(stream))
    await settled(stream.close())
    stats = middleware.stats()
    assert (stats.requests, stats.cancelled) == (kept, 1 - kept)


def test_a_dropped_stream_can_be_collected_under_the_planners_lock(middleware, server):
    stream = scripted.create(connect(middleware, server.url), "chat", "ABC", stream=True)
    next(stream), next(stream)
    with middleware._first._runtime.state.guard.lock:
        del stream
        (collector := threading.Thread(target=gc.collect)).start()
        collector.join(20)
        assert not collector.is_alive()
    stats = middleware.stats()
    assert (stats.requests, stats.observed + stats.unknown) == (1, 1)


@both
@pytest.mark.parametrize("api", ["chat", "messages"])
async def test_the_sdks_retry_sends_the_same_prompt(middleware, server, api, is_async):
    client = connect(middleware, server.url, api, is_async, max_retries=1)
    await answer(client, api, "ABC")
    server.routes["*"] = first((503, {}, 0, {"retry-after-ms": "1"}))
    assert await answer(client, api, "CBA") == THIRD
    assert server.seen[1][1] == server.seen[2][1]
    assert (sent(server), totals(middleware)) == (["ABC"] * 3, (2, 2, 1, 0))


def test_a_client_that_asks_for_usage_gets_it(middleware, server):
    client, options = connect(middleware, server.url), {"include_usage": True}
    *_, last = scripted.create(client, "chat", "ABC", stream=True, stream_options=options)
    assert last.usage.prompt_tokens_details.cached_tokens == CACHED


@both
async def test_an_upstream_that_refuses_stream_options_is_asked_once(middleware, server, is_async):
    refusal = 422, {"error": "stream_options: extra inputs are not permitted"}
    server.routes["*"] = lambda body, _: (
        refusal if "stream_options" in body else scripted.chat(body)
    )
    client = connect(middleware, server.url, is_async=is_async)
    await answer(client, "chat", "ABC", stream=True)
    assert await answer(client, "chat", "CBA", stream=True) == THIRD
    assert ["stream_options" in body for _, body in server.seen] == [True, False, False]
    assert rewritten(server) == [True, False, True]
    assert (sent(server), totals(middleware)) == (["ABC", "ABC", "CBA"], (1, 0, 1, 0))


@both
@pytest.mark.parametrize(
    ("owner", "name", "stream", "is_mapped"),
    [
        (Rewriter, "rewrite", False, True),
        (Rewriter, "record", False, True),
        (Rewriter, "observe", True, True),
        (Reply, "whole", False, False),
        (Reply, "_map", True, False),
    ],
)
async def test_a_fault_of_weaver_fails_no_request(
    middleware, server, monkeypatch, caplog, owner, name, stream, is_mapped, is_async
):
    client = connect(middleware, server.url, is_async=is_async)
    await answer(client, "chat", "ABC")
    monkeypatch.setattr(owner, name, lambda *_: {}["secret"])
    text = await answer(client, "chat", "CBA", stream)
    assert text == (THIRD if is_mapped else f"See [{scripted.label(server.seen[-1][1])}] and [")
    assert middleware.stats().errors == 1
    assert "KeyError" in caplog.text
    assert "secret" not in caplog.text


def test_a_stream_that_weaver_cannot_read_at_all_loses_no_byte(middleware, server, monkeypatch):
    monkeypatch.setattr(Reply, "_read", lambda *_: 1 / 0)
    body = {"messages": messages("ABC"), "stream": True}
    server.routes["*"] = reply = scripted.chat(body)
    http = middleware.wrap(httpx2.Client())
    assert http.post(f"{server.url}/v1/chat/completions", json=body).content == reply[1]


def test_base_urls_keys_and_tenants_do_not_affect_each_other(middleware, server):
    ask(connect(middleware, server.url), "chat", "ABC")
    ask(connect(middleware, f"{server.url}/other"), "chat", "CBA")
    ask(connect(middleware, server.url, api_key="other"), "chat", "CBA")
    ask(connect(middleware, server.url), "chat", "CBA", extra_headers={"X-Tenant-ID": "t"})
    assert "cache_salt" not in server.seen[-1][1]  # a hosted API would refuse it
    ask(connect(middleware, server.url), "chat", "CBA")
    assert sent(server) == ["ABC", "CBA", "CBA", "CBA", "ABC"]
    assert totals(middleware) == (5, 5, 0, 0)


def test_one_base_url_does_not_evict_anothers_chunks(server):
    middleware = Middleware(tag="doc@id", cache_tokens=600)
    one, other = connect(middleware, server.url), connect(middleware, f"{server.url}/other")
    ask(one, "chat", "ABC")
    for names in ("DEF", "GHI", "JKL", "MNO"):
        ask(other, "chat", names)
    ask(one, "chat", "CBA")
    assert sent(server)[-1] == "ABC"


def test_past_the_limit_a_base_url_is_left_alone(middleware, server, monkeypatch, caplog):
    monkeypatch.setattr(module, "MAX_BASE_URLS", 1)
    for path, names in [("", "ABC"), ("/other", "ABC"), ("/other", "CBA")]:
        ask(connect(middleware, server.url + path), "chat", names)
    assert sent(server) == ["ABC", "ABC", "CBA"]
    assert "at most 1 base URLs" in caplog.text


def test_only_the_named_engine_gets_a_salt(server, caplog):
    with (
        standin.serving(standin.vllm() | {"*": scripted.model}) as engine,
        contextlib.closing(Middleware(tag="doc", engine=engine.url, tenant_header="X-Org")) as own,
    ):
        for each in (server, engine):
            ask(connect(own, each.url), "chat", "ABC", extra_headers={"X-Org": "t"})
            (body,) = (body for headers, body in each.seen if "X-Org" in headers)
            assert ("cache_salt" in body) == (each is engine)
    assert f"not {server.url}" in caplog.text


def test_threads_get_their_own_citations(middleware, server):
    client, orders = connect(middleware, server.url), ["ABC", "BAC", "CBA"] * 8
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda names: ask(client, "chat", names, stream=True), orders))
    assert answers == [f"See [{names.index('A') + 1}] and [" for names in orders]
    assert totals(middleware) == (24, 24, 0, 0)


async def test_a_large_request_is_rewritten_off_the_event_loop(middleware, server, monkeypatch):
    threads, rewrite = [], Rewriter.rewrite
    monkeypatch.setattr(
        Rewriter, "rewrite", lambda *given: threads.append(threading.get_ident()) or rewrite(*given)
    )
    client = connect(middleware, server.url, is_async=True)
    for _ in range(2):  # the first to a base URL may load a tokenizer
        await answer(client, "chat", "ABC")
    assert await answer(client, "chat", "CBA", question="Why? " * 200_000) == THIRD
    assert [each == threading.get_ident() for each in threads] == [False, True, False]


@pytest.mark.parametrize("source", ["variable", "file"])
def test_options_come_from_variables_and_the_file(server, monkeypatch, tmp_path, source):
    (file := tmp_path / "weaver.toml").write_text('tag = "doc@id"\nreplicas = 2\nbridge = 1')
    if source == "variable":
        monkeypatch.setenv("WEAVER_TAG", "doc@id")
    client = connect(Middleware(config=file if source == "file" else None), server.url)
    for names in ("ABC", "CBA"):
        ask(client, "chat", names)
    assert sent(server) == ["ABC", "ABC"]


@pytest.mark.parametrize(
    "options",
    [{"tools": "x"}, {"upstream": "x"}, {"layout": "x"}, {"preset": "x"}, {"engine": "anthropic"}],
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(SettingsError, match=next(iter(options))):
        Middleware(**options)


def test_wrap_takes_an_http_client_once(middleware):
    with pytest.raises(TypeError, match="not OpenAI"):
        middleware.wrap(openai.OpenAI(api_key="k"))
    with pytest.raises(ValueError, match="already"):
        Middleware().wrap(middleware.wrap(httpx2.Client()))


def test_it_needs_no_extra():
    code = "import sys, weaver.adapters.client as c; c.Middleware(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT).split()
    assert not {"aiohttp", "starlette", "prometheus_client", "openai", "httpx2"} & {*loaded}

"""What becomes of a request's bytes, its headers and its reply: in the proxy and in process."""

import json

import pytest
from starlette.testclient import TestClient

from tests import standin
from tests.proxy import scripted
from tests.proxy.scripted import ACME, CHAT, RESPONSES, ask, heard, label_on, said, unsalted
from tests.proxy.shapes import A, B, chat, tagged, webui
from tests.standin import DONE, event, words
from weaver.proxy import create_app
from weaver.rewrite import body as bodies
from weaver.rewrite import setbacks
from weaver.rewrite.labels import Labels
from weaver.rewrite.rewriter import Rewriter

DIGESTS = {"Content-Digest": "sha-256=:old:", "Repr-Digest": "sha-256=:old:", "ETag": '"old"'}
TOO_LARGE = "," * (bodies.MAX_VALUES + 1)
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def cite_a(tried):
    return said(tried, f"So [{label_on('A', tried.body)}].")


@either_way
@pytest.mark.parametrize("content", ["서울?", tagged([A, B])], ids=["plain", "documents"])
def test_a_request_that_no_step_changes_keeps_its_bytes(connect, upstream, content, stream):
    client = connect(upstream.url, tag="doc")
    text = json.dumps(chat(content, stream=stream, top_p=0.5), indent=3).replace("0.5", "0.50e0")
    raw = f" {text}".encode()
    (plain,) = ask(client, upstream, raw, {}).tries
    (salted,) = ask(client, upstream, raw).tries
    salt = f',"cache_salt":"{salted.body["cache_salt"]}"'.encode()
    assert plain.raw == raw
    assert salted.raw.replace(salt, b"") == raw


def test_and_the_white_space_after_them(connect, upstream):
    raw = json.dumps(chat("Hello")).encode() + b"\r\n"
    assert ask(connect(upstream.url), upstream, raw).tries[0].raw.endswith(b"}\r\n")


def test_a_tenant_has_one_salt_whatever_becomes_of_its_request(connect, upstream, monkeypatch):
    def salt(client, body, headers=ACME):
        (tried,) = ask(client, upstream, body, headers).tries
        return tried.body["cache_salt"]

    key = {"salt_key": "a key that both of these weavers have"}
    client = connect(upstream.url, **key)
    woven = chat(webui([B, A]))
    own = salt(client, woven)
    assert own != salt(client, woven, {"X-Tenant-ID": "globex"})
    assert salt(client, chat("Hello")) == own
    assert salt(client, chat("Hello", cache_salt=None)) == own
    assert salt(client, {"messages": 7}) == own
    assert salt(client, chat("Hello", top_p=float("nan"))) == own
    assert salt(connect(upstream.url, shadow=True, **key), woven) == own
    assert salt(client, chat(TOO_LARGE)) == own
    assert salt(client, chat(TOO_LARGE, cache_salt=None)) == own
    assert salt(client, chat(TOO_LARGE, "So.", "cache_salt")) == own
    assert salt(client, chat(TOO_LARGE, cache_salt="theirs")) == "theirs"
    for step in ("rewrite", "read"):
        monkeypatch.setattr(Rewriter, step, lambda *_: 1 / 0)
        assert salt(client, woven) == own
    assert client.counted("errors") == 2


def test_a_stored_response_has_the_clients_labels(connect, upstream):
    def respond(tried):
        part = {"type": "output_text", "text": f"See doc_1.pdf [{label_on('A', tried.body)}]."}
        stored = {"id": "r1", "output": [{"type": "message", "content": [part]}]}
        upstream.routes[f"{RESPONSES}/r1"] = 200, stored
        return 200, stored

    client = connect(upstream.url)
    upstream.answer = respond
    ask(client, upstream, {"model": "m", "input": webui([A, B]), "store": False}, path=RESPONSES)
    body = {"model": "m", "input": webui([B, A])}
    reply = ask(client, upstream, body, path=RESPONSES)
    assert unsalted(reply.tries[0].body) == body
    assert reply.headers["X-Weaver"].endswith("kept=stored")
    assert "See doc_1.pdf [2]." in reply.text
    assert client.get(f"{RESPONSES}/r1").content == reply.content
    follow_up = {"model": "m", "input": "doc_1.pdf? " + webui([B, A]), "previous_response_id": "r1"}
    for each in (client, connect(upstream.url)):
        (tried,) = ask(each, upstream, follow_up, path=RESPONSES).tries
        assert unsalted(tried.body) == follow_up
        assert tried.body["cache_salt"]


@pytest.mark.parametrize("holder", range(3))
def test_a_stored_response_is_fetched_from_the_upstream_that_has_it(holder):
    with scripted.upstream() as one, scripted.upstream() as two, scripted.upstream() as three:
        servers = one, two, three
        servers[holder].routes[f"{RESPONSES}/r1"] = 200, {"id": "r1"}
        servers[holder].routes[f"{RESPONSES}/r1/input_items"] = 200, {"id": "r1"}
        with TestClient(create_app([each.url for each in servers])) as client:
            for path in ("r1", "r1", "r1?include=x", "r1/input_items"):
                assert client.get(f"{RESPONSES}/{path}").json() == {"id": "r1"}
            assert client.get(f"{RESPONSES}/r2").status_code == 404


@either_way
def test_a_body_that_has_changed_loses_its_digests(connect, upstream, stream):
    client = connect(upstream.url)
    upstream.answer = lambda tried: (*cite_a(tried), 0, DIGESTS)
    reply = ask(client, upstream, chat(webui([B, A]), stream=stream), DIGESTS)
    assert heard(reply) == "So [2]."
    assert [name for name in DIGESTS if name in reply.headers] == []
    assert [name for name in DIGESTS if name in reply.tries[0].headers] == []


def test_so_does_one_that_is_only_salted_and_any_other_keeps_them(connect, upstream):
    client = connect(upstream.url, tag="doc")
    upstream.answer = lambda tried: (*said(tried, "Yes"), 0, DIGESTS)
    for body in (chat("Hello"), chat(tagged([A, B]))):
        reply = ask(client, upstream, body, DIGESTS)
        assert {name: reply.headers[name] for name in DIGESTS} == DIGESTS
        assert {name: reply.tries[0].headers[name] for name in DIGESTS} == DIGESTS
        (salted,) = ask(client, upstream, body, DIGESTS | ACME).tries
        assert "Content-Digest" not in salted.headers


@pytest.mark.parametrize(
    ("base", "location", "given"),
    [
        ("", "{url}/v1/responses/r1?a=%20", "/v1/responses/r1?a=%20"),
        ("/v1", "{url}/v1/files/f#part", "/v1/files/f#part"),
        ("/gateway", "{url}/gateway/v1/responses/r1", "/v1/responses/r1"),
        ("/gateway", "/gateway/v1/responses/r1", "/v1/responses/r1"),
        ("/api/paas/v4", "{url}/api/paas/v4/files/f", "/v1/files/f"),
        ("", "https://files.example/f", "https://files.example/f"),
        ("", "r1", "r1"),
    ],
)
def test_a_location_leads_through_the_proxy(base, location, given):
    with standin.serving({}) as server, TestClient(create_app(server.url + base)) as client:
        headers = dict.fromkeys(["Location", "Content-Location"], location.format(url=server.url))
        server.routes["*"] = 307, {}, 0, headers
        for path in (CHAT, "/v1/files"):
            reply = client.post(path, json=chat(webui([A, B])), follow_redirects=False)
            assert [reply.headers[name] for name in headers] == [given, given]


@either_way
def test_after_a_fault_in_mapping_the_reply_goes_on_as_it_came(
    connect, upstream, monkeypatch, stream
):
    client = connect(upstream.url)
    upstream.answer = cite_a
    monkeypatch.setattr(Labels, "edits", lambda _, text, *_start: 1 / 0 if "]" in text else [])
    reply = ask(client, upstream, chat(webui([B, A]), stream=stream))
    label = label_on("A", reply.tries[0].body)
    assert (reply.status_code, heard(reply)) == (200, f"So [{label}].")
    assert reply.content.endswith(DONE) == stream
    assert [client.counted(name) for name in ("errors", "requests")] == [1, 1]


@pytest.mark.parametrize(
    "stream",
    [b"", DONE, b": wait\n\n", event(choices=[{"delta": {"role": "assistant"}}]), words("Hi")[:20]],
    ids=["empty", "done", "comment", "role", "cut"],
)
def test_a_stream_with_no_token_is_passed_on_and_counts_for_nothing(connect, upstream, stream):
    client = connect(upstream.url)
    upstream.answer = lambda _: (200, stream)
    reply = ask(client, upstream, chat(webui([B, A]), stream=True))
    assert (reply.status_code, reply.content, len(reply.tries)) == (200, stream, 1)
    assert [client.counted(name) for name in ("errors", "requests")] == [0, 0]


@either_way
@pytest.mark.parametrize("slip", [lambda label: label[:-1], lambda _: "1"], ids=["short", "rank"])
def test_miscited_replies_are_counted_and_stop_the_relabelling(connect, upstream, slip, stream):
    client = connect(upstream.url)
    body = chat(webui([B, A]), stream=stream)
    upstream.answer = cite_a
    for _ in range(setbacks.TOO_MANY):
        assert heard(ask(client, upstream, body)) == "So [2]."
    assert client.counted("miscited") == 0
    upstream.answer = lambda tried: said(tried, f"So [{slip(label_on('A', tried.body))}].")
    for _ in range(setbacks.TOO_MANY):
        assert "kept" not in ask(client, upstream, body).headers["X-Weaver"]
    reply = ask(client, upstream, body)
    assert reply.headers["X-Weaver"].endswith("kept=miscited")
    assert unsalted(reply.tries[0].body) == body
    assert client.counted("miscited") == setbacks.TOO_MANY
    assert "kept" not in ask(client, upstream, body | {"model": "other"}).headers["X-Weaver"]
    assert "kept" not in ask(client, upstream, body, {"X-Tenant-ID": "b"}).headers["X-Weaver"]

"""A request never fails because of weaver: in the proxy and in process."""

import json
import re
import time
from itertools import count
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.proxy.scripted import ACME, ask, heard, label_on, said, unsalted
from tests.proxy.shapes import A, B, C, D, chat, instructed, tagged, webui
from tests.rewrite import driver
from tests.standin import DONE, event, words
from weaver.rewrite import setbacks
from weaver.rewrite.rewriter import Rewriter

REFUSAL = {"error": {"message": "No.", "type": "invalid_request_error"}}
REFUSALS = {
    "whole": (False, (400, REFUSAL)),
    "too large": (False, (413, REFUSAL)),
    "invalid": (False, (422, REFUSAL)),
    "by a template": (False, (500, REFUSAL)),
    "streamed": (True, (400, REFUSAL)),
    "first event": (True, (200, event(**REFUSAL) + DONE)),
    "after a comment": (True, (200, b": wait\n\n" + event(error={"code": 400}) + DONE)),
    "with no blank line": (True, (200, event(**REFUSAL).rstrip())),
    "a provider's own code": (True, (200, event(error={"code": 20015}))),
}
NOT_THE_BODY = {
    "401": (401, REFUSAL),
    "429": (429, REFUSAL),
    "503": (503, REFUSAL),
    "429 as an event": (200, event(error={"code": 429}) + DONE),
    "429 as a string": (200, event(error={"code": "429", "type": "throttling_error"}) + DONE),
    "overloaded": (200, event("error", error={"type": "overloaded_error"})),
}
each_refusal = pytest.mark.parametrize(("stream", "refusal"), REFUSALS.values(), ids=REFUSALS)


def is_relabelled(tried):
    return len(label_on("A", tried.body)) == 6


def picky(refusal, own=None):
    """Refuse weaver's labels. Else cite A, or give the `own` route."""

    def answer(tried):
        if is_relabelled(tried):
            return refusal
        return own or said(tried, f"So [{label_on('A', tried.body)}].")

    return answer


def bytes_of(route):
    return route[1] if isinstance(route[1], bytes) else json.dumps(route[1]).encode()


@each_refusal
def test_a_refusal_is_followed_by_the_clients_own_request(connect, upstream, stream, refusal):
    client = connect(upstream.url)
    upstream.answer = picky(refusal)
    body = chat(webui([B, A]), stream=stream)
    reply = ask(client, upstream, body)
    first, own = reply.tries
    assert (reply.status_code, heard(reply)) == (200, "So [2].")
    assert reply.headers["X-Weaver"] == "fallback"
    assert unsalted(own.body) == body
    assert own.body["cache_salt"] == first.body["cache_salt"]
    assert [client.counted(name) for name in ("fallbacks", "errors")] == [1, 0]


def test_it_pauses_only_that_tenant_and_model_and_only_for_a_while(connect, upstream, monkeypatch):
    client = connect(upstream.url)
    upstream.answer = picky((400, REFUSAL))
    body = chat(webui([B, A]))
    ask(client, upstream, body)
    upstream.answer = lambda tried: said(tried, "Yes")
    paused = ask(client, upstream, body)
    (tried,) = paused.tries
    assert (paused.headers["X-Weaver"], unsalted(tried.body)) == ("paused", body)
    assert tried.body["cache_salt"]
    assert is_relabelled(*ask(client, upstream, body, {"X-Tenant-ID": "globex"}).tries)
    assert is_relabelled(*ask(client, upstream, body, ACME | {"Authorization": "bob"}).tries)
    assert is_relabelled(*ask(client, upstream, body | {"model": "other"}).tries)
    later = time.monotonic() + setbacks.PAUSES["rewriting"]
    monkeypatch.setattr(setbacks, "time", SimpleNamespace(monotonic=lambda: later))
    assert is_relabelled(*ask(client, upstream, body).tries)


FAILURES = {name: route for name, (_, route) in REFUSALS.items()} | NOT_THE_BODY
FAILURES["an empty stream"] = 200, b""


@pytest.mark.parametrize("failure", FAILURES.values(), ids=FAILURES)
def test_nothing_is_paused_unless_the_own_request_succeeds(connect, upstream, failure):
    client = connect(upstream.url)
    upstream.answer = picky((400, {"error": "the first"}), own=failure)
    body = chat(webui([B, A]), stream=True)
    reply = ask(client, upstream, body)
    assert (reply.status_code, reply.content) == (failure[0], bytes_of(failure))
    assert len(reply.tries) == 2
    upstream.answer = lambda tried: said(tried, "Yes")
    (tried,) = ask(client, upstream, body).tries
    assert (is_relabelled(tried), "stream_options" in tried.body) == (True, True)


@pytest.mark.parametrize("failure", NOT_THE_BODY.values(), ids=NOT_THE_BODY)
def test_a_refusal_that_is_not_about_the_body_is_not_repeated(connect, upstream, failure):
    client = connect(upstream.url)
    upstream.answer = lambda _: failure
    reply = ask(client, upstream, chat(webui([B, A]), stream=True))
    assert (reply.status_code, reply.content) == (failure[0], bytes_of(failure))
    assert is_relabelled(*reply.tries)
    assert [client.counted(name) for name in ("fallbacks", "requests")] == [0, 0]


@each_refusal
def test_nor_is_a_request_that_weaver_has_not_changed(connect, upstream, stream, refusal):
    client = connect(upstream.url, tag="doc")
    upstream.answer = lambda _: refusal
    for content in ("Hello", tagged([A, B])):
        reply = ask(client, upstream, chat(content, stream=stream))
        assert (reply.content, len(reply.tries)) == (bytes_of(refusal), 1)


def test_nor_is_one_whose_answer_has_begun(connect, upstream):
    stream = words("So") + event(**REFUSAL)
    upstream.answer = lambda _: (200, stream)
    reply = ask(connect(upstream.url), upstream, chat(webui([B, A]), stream=True))
    assert (reply.content, len(reply.tries)) == (stream, 1)


def test_the_refused_order_is_not_taken_for_cached(connect, upstream):
    client = connect(upstream.url, tag="doc")
    ask(client, upstream, chat(tagged([A, B])))
    own = chat(tagged([B, A], "How?"))
    upstream.answer = lambda tried: said(tried, "So.") if unsalted(tried.body) == own else (400, {})
    assert len(ask(client, upstream, own).tries) == 2
    assert client.counted("requests") == 1


@pytest.mark.parametrize("step", ["read", "rewrite", "record", "observe", "cancel", "take_back"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_fault_at_any_step_fails_no_request(connect, upstream, monkeypatch, step, stream):
    client = connect(upstream.url)
    monkeypatch.setattr(Rewriter, step, lambda *_: 1 / 0)
    body = chat(webui([B, A]), stream=stream)
    upstream.answer = lambda tried: said(tried, f"So [{label_on('A', tried.body)}].")
    accepted = ask(client, upstream, body)
    upstream.answer = picky((400, REFUSAL))
    for reply in (accepted, ask(client, upstream, body)):
        assert (reply.status_code, heard(reply)) == (200, "So [2].")
        assert all(tried.body["cache_salt"] for tried in reply.tries)
    assert client.counted("errors")


RULES = {
    "no unknown field": lambda body: "stream_options" not in body,
    "no long number": lambda body: not re.search(r"\d{6}", str(body)),
    "few messages": lambda body: len(body.get("messages") or body["input"]) < 6,
    "A never before B": lambda body: str(body).find("Passage A") >= str(body).find("Passage B"),
    "an even length": lambda body: len(json.dumps(body)) % 2 == 0,
    "its calls are its own": lambda body: "weaver" not in str(body).lower(),
}
_documents = st.lists(st.sampled_from([A, B, C, D]), min_size=1, max_size=4, unique=True)


@st.composite
def requests(draw):
    route = draw(st.sampled_from(["chat", "messages", "responses"]))
    question = draw(st.sampled_from(["Why?", "And [2]?", "How so?"]))
    shape = draw(st.sampled_from([webui, tagged, driver.hits]))
    first, second = shape(draw(_documents)), shape(draw(_documents))
    if shape is driver.hits:
        turns = [question, [first], ("assistant", "So."), "And?", [second]]
        turns = turns[: draw(st.sampled_from([2, 5]))]
    else:
        turns = [first + question, ("assistant", "So [1]."), second]
        turns = turns[: draw(st.sampled_from([1, 3]))]
    body = driver.conversation(route, turns)
    if route == "chat" and shape is not driver.hits and draw(st.booleans()):
        body = instructed(first, question)
    path = driver.WIRES[route].path.removeprefix("/v1")
    return f"/v1{path}", body | {"stream": draw(st.booleans())}


def test_whatever_the_upstream_accepts_directly_it_accepts_through_weaver(connect, upstream):
    client = connect(upstream.url, tag="doc", **driver.ALL_ON)
    tenants = count()

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(
        st.lists(requests(), min_size=2, max_size=4),
        st.sets(st.sampled_from(list(RULES)), min_size=1, max_size=2),
        st.sampled_from(list(REFUSALS.values())),
    )
    def check(sent, rules, refusal):
        def accepts(body):
            return all(RULES[name](unsalted(body)) for name in rules)

        def answer(tried):
            if accepts(tried.body):
                return good(tried.body)
            return refusal[1] if tried.body["stream"] or not refusal[0] else (400, REFUSAL)

        def good(body):
            return 200, words("Yes") + DONE if body["stream"] else {"id": "good"}

        upstream.answer = answer
        tenant = {"X-Tenant-ID": str(next(tenants))}
        for path, body in sent:
            reply = ask(client, upstream, body, tenant, path)
            if accepts(body):
                assert (reply.status_code, reply.content) == (200, bytes_of(good(body)))
            assert len(reply.tries) <= 2
            assert len({tried.body["cache_salt"] for tried in reply.tries}) == 1

    check()
    assert client.counted("fallbacks") > 20
    assert client.counted("errors") == 0

"""The application in this process, where a test needs a proxy of its own."""

import re
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from starlette.testclient import TestClient

from tests import standin
from tests.proxy import scripted
from tests.proxy.shapes import A, B, chat, tagged, webui, woven
from tests.standin import DONE, words
from tests.support import chunks
from weaver import Weaver
from weaver.api import runtime_of
from weaver.planner.plan import decision_of
from weaver.proxy import create_app, relay
from weaver.rewrite import body as bodies
from weaver.support.threads import LIGHT

CHAT = "/v1/chat/completions"
REFUSAL = 400, {"error": "unknown field: stream_options"}


@pytest.fixture
def served():
    with (
        standin.serving({}) as upstream,
        TestClient(create_app(upstream.url, relabel=True)) as client,
    ):
        yield upstream, client


def stream(served, **fields):
    """Return the status, and whether each try at the upstream asked for the usage."""
    upstream, client = served
    upstream.seen.clear()
    status = client.post(CHAT, json=chat(webui([A, B]), stream=True, **fields)).status_code
    return status, ["stream_options" in body for _, body in upstream.seen if "stream" in body]


def test_an_upstream_that_refuses_to_report_usage_is_asked_no_more(served):
    answer = 200, words("Yes") + DONE
    served[0].routes[CHAT] = lambda body, _: REFUSAL if "stream_options" in body else answer
    assert [stream(served), stream(served)] == [(200, [True, False]), (200, [False])]
    assert served[0].seen[-1][1]["messages"] == chat(woven([A, B], [A, B]))["messages"]


def test_one_clients_bad_request_does_not_stop_the_reports_for_all(served):
    answer = 200, words("Yes") + DONE
    served[0].routes[CHAT] = lambda body, _: REFUSAL if "bad" in body else answer
    assert [stream(served, bad=1), stream(served)] == [(400, [True, False]), (200, [True])]


def test_no_counter_falls_when_a_request_is_taken_back(served):
    upstream, client = served

    def requests():
        return float(
            re.search(r"^weaver_requests_total (.+)", client.get("/metrics").text, re.M)[1]
        )

    during = []
    upstream.routes[CHAT] = lambda *_: during.append(requests()) or (500, {})
    assert client.post(CHAT, json=chat(webui([A, B]))).status_code == 500
    assert [*during, requests()] == [1, 1, 1]  # the second try is the client's own request


def test_a_setting_that_would_be_ignored_is_refused(monkeypatch):
    with standin.serving({}) as upstream:
        with pytest.raises(ValueError, match=r"^engine: "):
            create_app(upstream.url, engine="anthropic")
        monkeypatch.setenv("WEAVER_REFERENCES", "ture")
        with pytest.raises(ValueError, match=r"^WEAVER_REFERENCES: "):
            create_app(upstream.url)


def test_counting_a_prompt_late_does_not_bring_back_what_was_forgotten():
    weaver, (a, b) = Weaver(head_tokens=0), chunks("ab", 160)
    weaver.record(plan := weaver.plan([a, b]))
    weaver.forget(b)
    decision = decision_of(plan)
    runtime_of(weaver).planner.amend(decision, decision.request, None)
    assert weaver.plan([a, b]).cached_tokens == 160


@pytest.mark.parametrize(
    ("base", "path"),
    [
        ("/api/paas/v4", "/api/paas/v4"),
        ("/v1beta/openai/", "/v1beta/openai"),
        ("/gateway", "/gateway/v1"),
        ("/v2/v1", "/v2/v1"),
    ],
)
def test_a_base_with_a_version_of_its_own_gets_no_other(base, path):
    routes = {f"{path}/models": (200, {"data": [{"id": "m"}]}), "*": (404, {})}
    with standin.serving(routes) as upstream, TestClient(create_app(upstream.url + base)) as client:
        client.post(CHAT, json=chat(webui([A, B])))
        assert upstream.last[0] == f"{path}/chat/completions"
        assert "weaver_errors_total 0.0" in client.get("/metrics").text  # so it found the models


def test_a_stream_is_observed_in_shadow_mode_and_the_client_gets_no_more_of_it():
    def answer(body, _path):
        usage = {"prompt_tokens": 99, "prompt_tokens_details": {"cached_tokens": 64}}
        asked = standin.event(choices=[], usage=usage) if "stream_options" in body else b""
        return 200, words("Yes") + asked + DONE

    with (
        standin.serving({CHAT: answer}) as up,
        TestClient(create_app(up.url, shadow=True)) as client,
    ):
        assert (
            client.post(CHAT, json=chat(webui([A, B]), stream=True)).content == words("Yes") + DONE
        )
        assert "weaver_reported_cached_tokens_total 64.0" in client.get("/metrics").text


def test_a_large_request_is_rewritten_while_others_are_served(served, monkeypatch):
    (upstream, client), read, begun, served_other = served, bodies.parse, Event(), Event()
    upstream.routes[CHAT] = 200, {}

    def slow(raw):
        if len(raw) > LIGHT:
            begun.set()
            assert served_other.wait(30)
        return read(raw)

    monkeypatch.setattr(bodies, "parse", slow)
    with ThreadPoolExecutor() as pool:
        large = pool.submit(client.post, CHAT, json=chat(webui([B, A]), user="x" * LIGHT))
        begun.wait(30)
        client.post(CHAT, json=chat(webui([A, B], question="How?")))
        served_other.set()
    assert (large.result().status_code, upstream.seen[-1][1]["messages"]) == (
        200,
        chat(woven([B, A], [A, B]))["messages"],
    )


def test_the_metrics_say_why_labels_stayed_and_which_option_would_help(served):
    upstream, client = served
    upstream.routes[CHAT] = 200, {}
    client.post(CHAT, json=chat("Why?", "So.", webui([A, B]), store=True))
    metrics = client.get("/metrics").text
    assert 'weaver_labels_kept_total{reason="stored"} 1.0' in metrics
    assert 'weaver_option_would_help_total{option="--layout chunks_first"} 1.0' in metrics


def test_a_stored_response_is_continued_on_the_replica_that_has_it():
    with (
        standin.serving({"/v1/responses": (200, {"id": "r2"})}) as holder,
        standin.serving({}) as other,
        TestClient(create_app([other.url, holder.url])) as client,
    ):
        body = {"input": "And?", "previous_response_id": "r1"}
        assert [client.post("/v1/responses", json=body).status_code for _ in "abc"] == [200] * 3


def test_a_request_is_recorded_after_it_has_left_but_before_the_next_is_planned(monkeypatch):
    monkeypatch.setattr(relay, "_RECORD_WITHIN", 3600)
    with scripted.upstream() as upstream:
        application = create_app(upstream.url, tag="doc")
        recorded = []

        def answer(tried):
            recorded.append(application.state.runtime.state.stats().requests)
            if len(recorded) == 1:
                client.post(CHAT, json=chat(tagged([B, A], "How?")))
            return scripted.said(tried, "Yes")

        upstream.answer = answer
        with TestClient(application) as client:
            client.post(CHAT, json=chat(tagged([A, B])))
            assert application.state.runtime.state.stats().requests == 2
    assert recorded == [0, 1]
    assert upstream.tries[1].body == chat(tagged([A, B], "How?"))

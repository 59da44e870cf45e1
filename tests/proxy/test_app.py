"""The application in this process, where a test needs a proxy of its own."""

import re

import pytest
from starlette.testclient import TestClient

from tests import standin
from tests.proxy.shapes import A, B, chat, webui
from tests.standin import DONE, words
from tests.support import chunks
from weaver import Weaver
from weaver.api import runtime_of
from weaver.planner.plan import decision_of
from weaver.proxy import create_app

CHAT = "/v1/chat/completions"
REFUSAL = 400, {"error": "unknown field: stream_options"}


@pytest.fixture
def served():
    with standin.serving({}) as upstream, TestClient(create_app(upstream.url)) as client:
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
    assert [*during, requests()] == [1, 1]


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

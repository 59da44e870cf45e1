"""What applications' traffic saves: by the independent scorer, and on real vLLM."""

import json
from contextlib import closing
from http.client import HTTPConnection

import httpx
import pytest

from tests.proxy.shapes import A, B, C
from tests.proxy.test_serve import metric, running
from tests.rewrite.driver import conversation, hits
from tests.support import SHARED, VLLM_URL, needs_shared, needs_vllm
from weaver.engines import DEFAULT_MODEL
from weaver.formats import read_usage

OPTIONS = "--tag=doc", "--tool=search", "--references", "--layout=chunks_first"


@pytest.fixture
def score(tool):
    """The scorer's own run, after which the proxy's counter must agree with it."""
    traffic = tool("traffic")

    def run(data, shape, wire, *options):
        shape, _, answer_tokens = shape.partition(" --answer-tokens=")
        made = traffic.calls(SHARED / "data" / data, shape, 1500, int(answer_tokens or 0))
        sent = ((traffic.body(wire, turns, shape == "agent"), texts) for turns, texts in made)
        with (
            traffic.listen(engine := traffic.Engine()) as server,
            running(f"http://127.0.0.1:{server.server_port}", *OPTIONS, *options) as proxy,
            closing(HTTPConnection(proxy.url.removeprefix("http://"), timeout=60)) as client,
        ):

            def send(body):
                client.request("POST", traffic.ROUTES[wire], json.dumps(body))
                (reply := client.getresponse()).read()
                assert reply.status == 200

            scored = traffic.score(sent, engine, send)
            counted = metric(proxy, "saved_tokens_total") / metric(proxy, "baseline_tokens_total")
            server.shutdown()
        print(f"{data} {shape} {wire}: saved {scored['saving']:.3f}, and counted {counted:.3f}")
        assert counted == pytest.approx(scored["saving"], abs=0.03)
        return scored

    return run


@needs_shared
@pytest.mark.parametrize(
    ("data", "shape", "wire", "floor"),
    [
        ("squad", "tagged", "ollama", 0.28),
        ("squad", "question-first", "responses", 0.32),
        ("squad", "agent", "messages", 0.17),
        ("doc2dial", "agent", "responses", 0.41),
        ("doc2dial", "chat", "chat", 0.37),
        ("doc2dial", "chat --answer-tokens=800", "chat", 0),
    ],
)
def test_the_saving_by_the_independent_scorer(score, data, shape, wire, floor):
    scored = score(data, shape, wire)
    assert (scored["saving"] >= floor, scored["texts_not_whole"]) == (True, 0), scored


@needs_shared
@pytest.mark.parametrize(
    ("data", "shape", "floor"), [("squad", "agent", 0.465), ("doc2dial", "chat", 0.5)]
)
def test_excerpts_save_about_half(score, data, shape, floor):
    assert score(data, shape, "chat", "--excerpt=0.3")["saving"] >= floor


@needs_vllm
@pytest.mark.parametrize("route", ["chat", "responses"])
def test_real_vllm_reports_more_cached_tokens_for_an_agent(route):
    path = {"chat": "/v1/chat/completions", "responses": "/v1/responses"}[route]
    limit = {"chat": "max_tokens", "responses": "max_output_tokens"}[route]

    def counts(url):
        """Return the prompts' tokens, and those that vLLM had cached."""
        total = cached = 0
        for n, found in enumerate(([A, B, C], [C, B, A], [B, C, A], [C, A, B])):
            body = conversation(route, [f"Why {n}?", [hits([t * 2 for t in found], n / 10)]])
            body |= {"model": DEFAULT_MODEL, limit: 2, "cache_salt": str(hash(url + route))}
            reply = httpx.post(url + path, json=body, timeout=120).raise_for_status()
            prompt, hit = read_usage(reply.json())
            total, cached = total + prompt, cached + hit
        return total, cached

    with running(VLLM_URL, *OPTIONS) as proxy:
        (old_total, old), (new_total, new) = map(counts, (VLLM_URL, proxy.url))
        print(f"cached {old} of {old_total} directly, and {new} of {new_total} through the proxy")
        assert new > old + 1000
        assert new_total - new < 0.7 * (old_total - old)
        assert metric(proxy, "reported_cached_tokens_total") == new

"""`verify` on live traffic, in the proxy and in process, against a scripted reader."""

import asyncio
import json
import re
import threading
from contextlib import ExitStack, closing

import httpx
import pytest
from starlette.testclient import TestClient

from eval.alarm import checks_until_alarm
from tests.quality import vaults
from tests.quality.vaults import CHAT, RESPONSES, ROUTES, body, prompt, text_of
from tests.support import until
from weaver.adapters.client import Middleware
from weaver.proxy import create_app
from weaver.rewrite.verifying import AT_ONCE, HORIZON, WAITING

CUT = {"tag": "doc", "excerpt": 0.3}


@pytest.fixture(params=["proxy", "middleware"])
def connect(request, server):
    """Makes a client whose `count` gives one of the metrics, and whose `ask` awaits its check."""
    with ExitStack() as stack:

        def client(**settings):
            settings = {"verify": 1, **settings}
            if request.param == "proxy":
                http = stack.enter_context(TestClient(create_app(server.url, **settings)))
                http.metrics = lambda: http.get("/metrics").text
            else:
                weaver = stack.enter_context(closing(Middleware(engine=server.url, **settings)))
                http = stack.enter_context(weaver.wrap(httpx.Client(base_url=server.url)))
                http.metrics = lambda: exposed(weaver)
            http.count = lambda *names: counted(http.metrics(), *names)
            http.ask = lambda *call, **options: asked(http, server, *call, **options)
            return http

        yield client


def exposed(weaver):
    samples = (each for family in weaver.collector().collect() for each in family.samples)
    return "\n".join(f"{s.name}{json.dumps(s.labels) * bool(s.labels)} {s.value}" for s in samples)


def counted(metrics, *names):
    return sum(float(re.search(rf"^weaver_{n}_total (.+)", metrics, re.M)[1]) for n in names)


def stopped(client):
    return re.findall(r"^weaver_step_stopped\W+step\W+(\w+)", client.metrics(), re.MULTILINE)


def asked(client, server, sent, route=CHAT, **options):
    """Return the text that the engine got for the client's own call."""
    ended = "checks", "checks_unjudged", "checks_skipped"
    before, calls = client.count(*ended), len(server.calls())
    client.post(route, json={"stream": False} | sent, **options).raise_for_status()
    got = text_of(server.calls()[calls][1])
    if got != text_of(sent):
        until(lambda: client.count(*ended) > before)
    return got


def test_harm_stops_the_riskiest_step_and_the_rest_are_still_checked(connect, server, caplog):
    client = connect(**CUT)
    for n in range(60):
        client.ask(body(prompt(n, hidden=n % 2)))
        if stopped(client):
            break
    assert stopped(client) == ["excerpts"]
    assert caplog.text.count("weaver stops excerpts, since answers suffer") == 1
    assert "K1" not in caplog.text
    assert client.ask(body(prompt(99, hidden=True))) == prompt(99, hidden=True)
    checks = client.count("checks")
    *documents, question = prompt(99, hidden=True).splitlines()
    client.ask(body("\n".join([*reversed(documents), question])))
    assert client.count("checks") == checks + 1
    assert stopped(client) == ["excerpts"]


def test_a_harmful_order_is_stopped_by_which_answer_the_judge_prefers(connect, server):
    """This reader sees only the first document, which the retriever ranks rightly."""
    server.read = lambda text: vaults.read(text.partition("</doc>")[0])
    client, common = connect(tag="doc"), f"<doc>{vaults.FILLER * 3}</doc>"
    client.ask(body(f"{common}\n<doc>Nothing.</doc>\nWhy?"))
    prompts = (f"<doc>It is K{n}.</doc>\n{common}\nWhich is {n}?" for n in range(30))
    assert [client.ask(body(each)) == each for each in prompts][::29] == [False, True]
    assert stopped(client) == ["order"]


@pytest.mark.parametrize("route", ROUTES)
def test_a_check_stays_in_its_tenant_stores_nothing_and_saves_nothing(connect, server, route):
    sent = body(prompt(1, hidden=True), route, max_tokens=99, stream=False)
    headers = {"Authorization": "Bearer k", "X-Tenant-ID": "acme", "Idempotency-Key": "once"}
    plain = connect(**CUT, baseline=True, verify=0)
    plain.post(route, json=sent, headers=headers)
    server.seen.clear()
    client = connect(**CUT, baseline=True)
    client.ask(sent, route, headers=headers)
    (_, own), *calls = server.calls()
    assert client.count("checks_worse", "planted_seen") == 2
    assert len(calls) == client.count("check_calls") == 5  # three answers, the judge and its test
    for headers, call in calls:
        assert (headers["Authorization"], headers["Idempotency-Key"]) == ("Bearer k", None)
        assert call.get("cache_salt") == own.get("cache_salt")
        assert call.get("store") is (False if route == RESPONSES else None)
    assert own.get("cache_salt") or route == vaults.OLLAMA
    assert client.count("check_prompt_tokens") == 500
    assert client.count("check_answer_tokens") == 35
    for name in "requests", "saved_tokens", "baseline_tokens":
        assert client.count(name) == plain.count(name) > 0


def test_the_control_swaps_two_neighbours_and_what_it_also_changes_is_no_harm(connect, server):
    server.read = lambda text: vaults.read(f"K{abs(hash(text))}")
    client = connect(**CUT)
    client.ask(body(prompt(1), stream=True, stream_options={"include_usage": True}, n=1))
    _, came, _, control = (text_of(each).splitlines() for each in server.asked())
    assert came == prompt(1).splitlines()
    assert control in ([came[1], came[0], *came[2:]], [came[0], came[2], came[1], came[3]])
    assert all(each.keys() == {"model", "messages", "stream"} for each in server.asked()[1:])
    assert (client.count("checks"), client.count("checks_worse")) == (1, 0)


@pytest.mark.parametrize(
    "acting",
    [
        {"tools": [{"type": "mcp", "server_label": "mail"}]},
        {"tools": [{"type": "code_execution_20250825", "name": "run"}]},
        {"mcp_servers": [{"name": "mail"}]},
        {"web_search_options": {}},
        {"background": True},
    ],
    ids=str,
)
def test_a_request_that_acts_is_never_sent_again(connect, server, acting):
    client = connect(**CUT)
    client.ask(body(prompt(1), stream=False, **acting))
    assert (client.count("checks_skipped"), len(server.calls())) == (1, 1)


def test_no_reply_waits_for_a_check_and_few_run_at_once(connect, server):
    gate, entered = threading.Event(), []

    def judge(*texts):
        entered.append(texts)
        return gate.wait()

    client = connect(**CUT, judge=judge)
    for n in range(WAITING + 10):
        reply = client.post(CHAT, json=body(prompt(n, hidden=True)))
        assert reply.json()["choices"][0]["message"]["content"].endswith("unknown.")
        until(lambda n=n: len(entered) >= min(n + 1, AT_ONCE))
    assert len(entered) == AT_ONCE
    assert client.count("checks_skipped") == 10 - AT_ONCE
    assert "vault 0" in entered[0][0]
    gate.set()


@pytest.mark.parametrize("verdict", ["Perhaps", 500])
def test_a_judge_that_fails_counts_as_neither(connect, server, verdict, caplog):
    server.judge = lambda text: vaults.judged(text) and verdict
    client = connect(**CUT, judge="llama3:8b")
    client.ask(body(prompt(1, hidden=True), stream=False))
    assert (client.count("checks"), client.count("checks_unjudged")) == (0, 1)
    assert "could not check an answer" in caplog.text
    assert server.calls()[-1][1]["model"] == "llama3:8b"


def test_only_the_share_is_checked_and_an_async_client_is_too(server):
    async def run(weaver):
        async with weaver.wrap(httpx.AsyncClient(base_url=server.url)) as client:
            for n in range(80):
                await client.post(CHAT, json=body(prompt(n)))
            await asyncio.to_thread(until, lambda: weaver.stats().checks >= 3)

    with closing(Middleware(**CUT, verify=0.25)) as weaver:
        asyncio.run(run(weaver))
        assert weaver.stats().checks + weaver.stats().checks_skipped < 45


@pytest.mark.parametrize("seed", range(20))
def test_harm_to_a_fifth_is_found_within_300_checks(seed):
    assert checks_until_alarm(seed, 0.2, noise=0.1, most=300)


def test_harm_to_a_twentieth_is_found_and_so_is_one_that_begins_late():
    assert all(checks_until_alarm(seed, 0.05, noise=0.1) for seed in range(10))
    assert all(checks_until_alarm(seed, 0.2, 0.1, harmless=5000, most=600) for seed in range(5))


def test_with_no_harm_at_most_one_run_in_twenty_rings():
    alarms = [checks_until_alarm(seed, 0, noise=0.2, most=HORIZON) for seed in range(40)]
    assert alarms.count(None) >= 38


def test_workers_that_share_a_store_pool_their_results_and_all_stop(server, valkey):
    """It takes about ten such checks to show harm, so neither worker would alone."""
    settings = {**CUT, "verify": 1, "store": valkey.url, "salt_key": "k" * 16}
    with closing(Middleware(**settings)) as one, closing(Middleware(**settings)) as other:
        for weaver in one, other:
            with weaver.wrap(httpx.Client(base_url=server.url)) as client:
                for n in range(6):
                    client.post(CHAT, json=body(prompt(n, hidden=True)))
                    until(lambda w=weaver, n=n: w.stats().checks > n or w.stats().stopped)
            assert weaver is other or one.stats().stopped == ()
        until(lambda: one.stats().stopped == other.stats().stopped == ("excerpts",))
        for changed, stopped in ({}, ("excerpts",)), ({"excerpt": 0.5}, ()):
            with closing(Middleware(**settings | changed)) as later:
                assert later.stats().stopped == stopped

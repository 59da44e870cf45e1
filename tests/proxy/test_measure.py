"""The X-Weaver header, standing aside, and the dashboard: in the proxy and in process."""

import json
import math
import re
import shutil
import subprocess
from contextlib import closing

import httpx
import pytest
from prometheus_client import CollectorRegistry
from starlette.testclient import TestClient

from tests import standin
from tests.planner.test_aside import HELD, HOUR
from tests.proxy.shapes import A, B, C, chat, webui, woven
from tests.proxy.test_serve import metric, running
from tests.proxy.test_tenants import ACME, CHAT, arrived, salt
from tests.rewrite import driver
from tests.support import ROOT, free_port, until
from weaver.adapters.client import Middleware
from weaver.proxy import create_app

OFF = {"X-Weaver": "off"}


def told(client, body, **headers):
    return client.post(CHAT, json=body, headers={"X-Test": "1", **headers}).headers["X-Weaver"]


def test_the_header_gives_the_figures_or_the_reason(connect, engine):
    client = connect(engine.url, baseline=True)
    first = told(client, chat(webui([A, B])))
    assert first == "woven; chunks=2"
    assert client.counted("baseline_tokens") > client.counted("saved_tokens") <= 0
    told(client, chat(webui([B, A])))
    assert client.counted("saved_tokens") == client.counted("predicted_saved_tokens") > 60
    assert told(client, chat(webui([A, B]), store=True)).endswith("kept=stored")
    assert told(client, chat("Hello")) == "no_chunks"
    assert told(connect(engine.url, shadow=True), chat(webui([A, B]))) == "shadow"


def test_the_header_tells_no_reader_what_another_has_sent(connect, engine):
    client, body = connect(engine.url, baseline=True), chat(webui([A, B]))
    ann, bob = (told(client, body | {"user": name}, Authorization="k") for name in ("ann", "bob"))
    assert ann == bob


def test_off_leaves_one_request_alone(connect, engine):
    client, raw = connect(engine.url), json.dumps(chat(webui([B, A]), stream=True), indent=1)
    told(client, chat(webui([A, B])))
    reply = client.post(CHAT, content=raw, headers={"X-Weaver": "Off", "X-Test": "1"})
    assert (reply.headers["X-Weaver"], arrived(engine)[-1]) == ("off", json.loads(raw))
    told(client, chat(webui([B, A]), weaver={"chunks": [B, A]}), **OFF)
    assert arrived(engine)[-1] == chat(webui([B, A]))
    told(client, chat(webui([B, A])))
    assert arrived(engine)[-1] == chat(woven([B, A], [A, B]))


@pytest.mark.parametrize("strict", [False, True])
def test_no_way_out_skips_a_tenants_salt(connect, engine, clock, tmp_path, strict):
    off, body = tmp_path / "off", chat(webui([A, B]))
    clock.now = (HELD - 1) * HOUR
    client = connect(engine.url, strict_tenants=strict, holdout=0.1, off_file=off)
    salts = [salt(client, engine, body), salt(client, engine, body, ACME | OFF)]
    clock.now += HOUR
    salts.append(salt(client, engine, body))
    assert told(client, body, **ACME) == "holdout"
    off.touch()
    clock.now += HOUR
    salts.append(salt(client, engine, body))
    assert told(client, body, **ACME) == "off_file"
    assert salts[0]
    assert salts == salts[:1] * 4


@pytest.mark.parametrize("route", driver.AGENTS)
def test_a_conversation_goes_as_it_came_while_aside_and_stays_so(route, clock, tmp_path):
    send = driver.proxy(off_file=(off := tmp_path / "off"), excerpt=0.3, keep=2, **driver.ALL_ON)
    turns = ["Why?", [driver.hits([A, B, C])], ("assistant", "So."), "And?", [driver.hits([C, A])]]
    for question in ("How?", "When?", "Why?"):
        send(driver.conversation(route, [question, turns[1]]), route)
    body = driver.conversation(route, turns)
    assert send(body, route) != body
    off.touch()
    clock.now += 1
    assert send(body, route) == body
    off.unlink()
    clock.now += 1
    later = driver.conversation(route, [*turns, ("assistant", "So."), "Or?", turns[1]])
    history = driver.turns_of(route, body)
    sent = driver.turns_of(route, send(later, route))
    assert sent[: len(history)] == history
    assert sent != driver.turns_of(route, later)


def test_a_signed_history_goes_as_it_went_even_while_aside(clock, tmp_path):
    send = driver.proxy(off_file=tmp_path / "off")
    send(chat(webui([A, B])), "messages")
    first = send(chat(webui([B, A], question="How?")), "messages")
    (tmp_path / "off").touch()
    clock.now += 1
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    later = send(chat(webui([B, A], question="How?"), [thought], "And?"), "messages")
    assert later["messages"][0] == first["messages"][0]
    assert first == chat(woven([B, A], [A, B], question="How?"))


def test_a_request_that_the_engine_refuses_counts_for_nothing(engine):
    def baseline():
        return float(re.search(r"^weaver_baseline_\S+ (.+)", client.get("/metrics").text, re.M)[1])

    with TestClient(create_app(engine.url)) as client:
        engine.routes[CHAT] = 401, {}
        for body in (chat(webui([A, B])), chat(A)):
            told(client, body)
        assert baseline() == 0
        engine.routes[CHAT] = 200, {}
        told(client, chat(A))
        assert baseline() > 50


def test_the_middleware_times_each_arm_and_offers_the_metrics(clock):
    clock.now, registry = (HELD - 2) * HOUR, CollectorRegistry()
    with (
        standin.serving(standin.sglang()) as server,
        closing(Middleware(holdout=0.1, relabel=True)) as weaver,
    ):
        registry.register(weaver.collector())
        with weaver.wrap(httpx.Client(base_url=server.url)) as client:
            for hours, documents in [(-2, [A, B, C]), (-1, [B, A, C]), (0.9, [C, B, A])]:
                clock.now = (HELD + hours) * HOUR
                told(client, chat(webui(documents), stream=True))
        assert weaver.stats().measured_saving > 0.8
    for arm in ("woven", "held_out"):
        assert registry.get_sample_value("weaver_arm_requests_total", {"arm": arm}) == 1
        assert registry.get_sample_value("weaver_arm_first_token_seconds_sum", {"arm": arm}) > 0


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("prometheus"), reason="prometheus is not on the PATH")
def test_each_query_of_the_dashboard_has_an_answer_from_real_prometheus(tmp_path):
    panels = json.loads((ROOT / "configs" / "grafana.json").read_text())["panels"]
    waiting = {target["expr"]: panel["title"] for panel in panels for target in panel["targets"]}
    address, answers, numbers = f"127.0.0.1:{free_port()}", {}, iter(range(10**6))

    def ask(expr):
        query = re.sub(r"\$__(range|rate_interval)", "1m", expr)
        reply = httpx.get(f"http://{address}/api/v1/query", params={"query": query})
        assert reply.status_code in (200, 503), reply.text
        found = reply.json()["data"]["result"] if reply.is_success else []
        return [value for each in found if math.isfinite(value := float(each["value"][1]))]

    def all_answered():
        a, b, c = (f"{next(numbers)} {text}" for text in (A, B, C))
        for content in (webui([a, b, c]), webui([c, b, a]), "Hi"):
            told(proxy.client, chat(content, stream=True))
        told(proxy.client, chat(webui([a, b]), stream=True, store=True))
        try:
            while waiting and (values := ask(expr := next(iter(waiting)))):
                answers[waiting.pop(expr)] = values
        except httpx.ConnectError:
            assert process.poll() is None
        return not waiting

    usage = {"prompt_tokens": 300, "prompt_tokens_details": {"cached_tokens": 96}}
    reply = 200, standin.words("Yes") + standin.event(choices=[], usage=usage) + standin.DONE
    with (
        standin.serving({CHAT: reply}) as engine,
        running(engine.url, "--holdout=0.5", "--holdout-seconds=1") as proxy,
    ):
        job = {"job_name": "weaver", "static_configs": [{"targets": [proxy.url[7:]]}]}
        config = {"global": {"scrape_interval": "250ms"}, "scrape_configs": [job]}
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
        command = ["prometheus", f"--web.listen-address={address}", "--log.level=error"]
        with subprocess.Popen(command, cwd=tmp_path) as process:
            try:
                until(all_answered, 90)
                until(lambda: all_answered() and 0 < ask(panels[0]["targets"][0]["expr"])[0] < 1)
            finally:
                process.kill()
        assert metric(proxy, "saved_tokens_total") > 0
    assert answers.keys() == {panel["title"] for panel in panels}

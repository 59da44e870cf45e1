"""The proxy over stand-in replicas: alone, in uvicorn, behind vllm-router and on Ray Serve."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import aiohttp
import httpx
import pytest
import redis
from starlette.testclient import TestClient

from eval.proxy import requests
from tests import standin
from tests.proxy.shapes import A, B, C, D, chat, webui, woven
from tests.proxy.test_serve import CHAT, metric, running
from tests.support import ROOT, free_port, until
from weaver.proxy import create_app, health
from weaver.proxy import upstream as upstream_module

BIN = Path(sys.executable).parent


@contextmanager
def process(command, ready, **variables):
    """Start a command in a process group of its own, and wait for that URL."""
    options = {"cwd": ROOT, "env": os.environ | variables, "start_new_session": True}
    with subprocess.Popen(list(map(str, command)), **options) as started:
        try:
            until(lambda: started.poll() is not None or answers(ready), 180)
            assert started.poll() is None
            yield started
        finally:
            with suppress(ProcessLookupError):
                os.killpg(started.pid, signal.SIGKILL)


def answers(url):
    with suppress(httpx.HTTPError):
        return httpx.get(url).is_success


def replica(port=0):
    reply = standin.openai(standin.Automatic(step=16), standin.details)
    return standin.serving({"/health": (200, {}), CHAT: reply}, port)


def ask(url, *contents):
    return httpx.post(url + CHAT, json=chat(*contents), timeout=30).raise_for_status().json()


def cached(url, documents, question="Why?"):
    return ask(url, webui(documents, None, question))["usage"]["prompt_tokens_details"][
        "cached_tokens"
    ]


def test_a_request_goes_where_its_chunks_are_and_around_a_replica_that_is_unwell():
    with ExitStack() as stack:
        one, other = (stack.enter_context(replica()) for _ in "xy")
        proxy = stack.enter_context(running(one.url, "--upstream", other.url))
        hits = [cached(proxy.url, found) for found in ([A, B], [C, D], [D, C], [B, A])]
        assert (min(hits[2:]) > 150, len(one.seen), len(other.seen)) == (True, 2, 2)

        well, one.routes = one.routes, {"/health": (200, {}), CHAT: (503, {})}
        for number in range(4):
            cached(proxy.url, [A, B], str(number))
        assert metric(proxy, "retries_total") >= 1
        assert metric(proxy, "upstreams_down") == 0  # the fault may have been the request's
        one.routes = {"*": (503, {})}
        until(lambda: metric(proxy, "upstreams_down") == 1)
        other.routes[CHAT] = (503, {"error": "full"})
        reply = proxy.client.post(CHAT, json=chat(webui([A])))
        assert (reply.status_code, reply.json()) == (503, {})  # the last one that was tried
        one.routes = well
        until(lambda: metric(proxy, "upstreams_down") == 0)


def test_the_tree_of_a_replica_that_restarted_is_cleared():
    port = free_port()
    with replica() as other, ExitStack() as first:
        url = first.enter_context(replica(port)).url
        with running(url, "--upstream", other.url) as proxy:
            assert [cached(proxy.url, found) > 150 for found in ([A, B], [C, D])] == [False] * 2
            first.close()
            until(lambda: metric(proxy, "upstreams_down") == 1)
            with replica(port) as again:
                until(lambda: metric(proxy, "upstreams_down") == 0)
                cached(proxy.url, [B, A])
                assert metric(proxy, "predicted_cached_tokens_total") < 64
                assert len(again.seen + other.seen) == 2


def test_a_request_leaves_a_replica_that_hangs(monkeypatch):
    monkeypatch.setattr(health, "PERIOD", 0.01)
    monkeypatch.setattr(upstream_module, "CHECK", aiohttp.ClientTimeout(total=0.3))
    with (
        replica() as one,
        replica() as other,
        TestClient(create_app([one.url, other.url], relabel=True)) as client,
    ):
        client.post(CHAT, json=chat(webui([A, B])))
        (one if one.seen else other).routes = {"*": (200, {"hung": True}, 8)}
        assert "choices" in client.post(CHAT, json=chat(webui([B, A]))).json()
        assert len(one.seen + other.seen) == 3


def test_a_history_is_rewritten_alike_by_every_worker(valkey):
    with ExitStack() as stack:
        upstream = stack.enter_context(replica())
        one = stack.enter_context(running(upstream.url, "--store", valkey.url))
        for found in ([A, B], [B, A]):
            ask(one.url, webui(found))
        other = stack.enter_context(running(upstream.url, "--store", valkey.url))
        ask(other.url, webui([B, A]), "So [1].", "And?")
    assert upstream.seen[-1][1] == chat(woven([B, A], [A, B]), "So [1].", "And?")


@pytest.mark.slow
def test_behind_vllm_router_the_header_keeps_a_topic_on_one_replica():
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with ExitStack() as stack:
        replicas = [stack.enter_context(replica()) for _ in "xy"]
        command = [BIN / "vllm-router", "--host=127.0.0.1", f"--port={port}", "--log-level=error"]
        command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
        command += ["--policy=consistent_hash", "--worker-urls", *(each.url for each in replicas)]
        stack.enter_context(process(command, f"{url}/health"))
        proxy = stack.enter_context(running(url, "--route-header=X-Session-ID", "--replicas=16"))
        topics = [[f"Topic {topic}. {text}" for text in (A, B)] for topic in range(16)]
        assert max(cached(proxy.url, found) for found in topics) < 64
        assert min(cached(proxy.url, found[::-1], "How?") for found in topics) > 150
        assert all(each.seen for each in replicas)


def test_ray_serve_replicas_share_what_they_know(valkey):
    port = free_port()
    script = (
        "import time, ray, ray_serve\n"
        "ray.init(address='local', num_cpus=2, include_dashboard=False, object_store_memory=10**8,"
        " _node_ip_address='127.0.0.1')\n"
        f"ray.serve.start(http_options={{'host': '127.0.0.1', 'port': {port}}})\n"
        "ray.serve.run(ray_serve.app)\n"
        "time.sleep(600)"
    )
    url = f"http://127.0.0.1:{port}"
    with replica() as upstream:
        variables = {"WEAVER_UPSTREAM": upstream.url, "WEAVER_STORE": valkey.url}
        variables |= {"PYTHONPATH": f"{ROOT}:{ROOT / 'configs'}", "RAY_USAGE_STATS_ENABLED": "0"}
        variables["WEAVER_RELABEL"] = "1"
        with process([sys.executable, "-c", script], f"{url}/healthz", **variables):
            cached(url, [A, B, C])
            store = redis.Redis.from_url(valkey.url)
            until(lambda: store.xlen("weaver:1:default"))

            def writers():
                assert cached(url, [C, B, A], str(len(upstream.seen))) > 200
                return {name for _, row in store.xrange("weaver:1:default") for name in row}

            until(lambda: len(writers()) == 2, 60)
            body = chat(webui([B, C, A]), stream=True)
            assert httpx.post(url + CHAT, json=body).text.endswith("data: [DONE]\n\n")


def test_under_load_no_request_is_lost_or_crossed_as_each_part_restarts(valkey):
    ports, outcomes, stop = [free_port() for _ in range(3)], Counter(), threading.Event()
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    traffic, lock = requests(0.02), threading.Lock()

    def engine(index):
        script = (
            "import socket, eval.proxy as p; p.stand_in(socket.create_server(('127.0.0.1', %d)))"
        )
        return process([sys.executable, "-c", script % ports[index]], f"{urls[index]}/health")

    def client():
        session = httpx.Client(limits=httpx.Limits(max_keepalive_connections=0), timeout=60)
        while not stop.is_set():
            with lock:
                body, right = next(traffic)
            try:
                reply = session.post(urls[2] + CHAT, content=body).raise_for_status()
                events = map(json.loads, re.findall(r"data: (\{.*)", reply.text))
                answer = "".join(event["choices"][0]["delta"]["content"] for event in events)
                outcome = "right" if answer == right else "wrong"
            except httpx.HTTPError as error:
                outcome = type(error).__name__
            with lock:
                outcomes[outcome] += 1

    def goes_on():
        until(lambda done=outcomes["right"]: outcomes["right"] > done + 40)

    def workers():
        children = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()
        return [int(n) for n in children if "spawn_main" in Path(f"/proc/{n}/cmdline").read_text()]

    if sys.platform != "linux":
        pytest.skip("it finds uvicorn's workers in /proc")
    command = [BIN / "uvicorn", "--factory", "weaver.proxy:create_app", "--workers=2"]
    command += [f"--port={ports[2]}", "--log-level=error"]
    variables = {"WEAVER_UPSTREAM": ",".join(urls[:2]), "WEAVER_STORE": valkey.url}
    variables["WEAVER_RELABEL"] = "1"
    with ExitStack() as stack, ThreadPoolExecutor(6) as pool:
        victim, _ = (stack.enter_context(engine(index)) for index in (0, 1))
        parent = stack.enter_context(process(command, f"{urls[2]}/healthz", **variables))
        jobs = [pool.submit(client) for _ in range(6)]
        try:
            for step in (lambda: None, valkey.stop, valkey.start):
                step()
                goes_on()
            assert outcomes.keys() == {"right"}
            os.kill(dead := workers()[0], signal.SIGKILL)
            until(lambda: len({*workers()} - {dead}) == 2)
            goes_on()
            victim.kill()
            goes_on()
            stack.enter_context(engine(0))
            goes_on()
        finally:
            stop.set()
        assert [job.result() for job in jobs] == [None] * 6
    # Each of the two processes that died took at most the six requests that were under way.
    assert outcomes.keys() <= {"right", "RemoteProtocolError", "ReadError"}
    assert outcomes.total() - outcomes["right"] <= 12

"""The real command, with real clients: against real vLLM, and against stand-ins for faults."""

import gzip
import json
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests import standin
from tests.proxy.shapes import A, B, C, D, chat, ragflow, tagged, webui, woven
from tests.standin import DONE, event, words
from tests.support import VLLM_URL, json_lines, needs_vllm, until
from weaver.engines import DEFAULT_MODEL
from weaver.rewrite.labels import key_line, new_label

CHAT = "/v1/chat/completions"


@contextmanager
def running(upstream, *options):
    command = [
        sys.executable,
        "-m",
        "weaver",
        "serve",
        "--upstream",
        upstream,
        "--port=0",
        "--relabel",
        *options,
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(
                m[1] for line in process.stderr if (m := re.match(r"Serving (\S+)/v1", line))
            )
            with httpx.Client(base_url=url, timeout=120) as client:
                yield SimpleNamespace(url=url, process=process, client=client)
        finally:
            process.kill()


def metric(proxy, name, **labels):
    families = text_string_to_metric_families(proxy.client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(
        s.value
        for s in samples
        if s.name == f"weaver_{name}" and labels.items() <= s.labels.items()
    )


@pytest.fixture(scope="module")
def _proxy():
    with standin.serving({}) as upstream, running(f"{upstream.url}/v1/", "--tag=doc") as proxy:
        proxy.upstream = upstream
        yield proxy


@pytest.fixture
def proxy(_proxy, request):
    """Each test has its own key, and so its own scope."""
    _proxy.key = str(hash(request.node.name))
    _proxy.client.headers["Authorization"] = f"Bearer {_proxy.key}"
    _proxy.routes = _proxy.upstream.routes = {"*": (200, {})}
    return _proxy


def citing(pattern, form):
    """An upstream that cites the label that it sees on C, cut across events."""

    def reply(body, path):
        text = json.dumps([body.get("system"), body["messages"]], ensure_ascii=False)
        answer = f"서울 {form.format(re.search(pattern + 'Passage C', text)[1])}."
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(standin, "ANSWER", [answer[:-4], answer[-4:]])
            return standin.hosted("anthropic" if "messages" in path else "openai")["*"](body, path)

    return reply


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_client_gets_open_webuis_own_labels(proxy, stream):
    proxy.routes["*"] = citing(r'id=\\"(\d+)\\" name=\\"notes.md\\">', "[{}]")
    client = openai.OpenAI(base_url=f"{proxy.url}/v1", api_key=proxy.key)
    client.chat.completions.create(**chat(webui([C, D])))
    reply = client.chat.completions.create(**chat(webui([A, B, C], [1, 1, 2])), stream=stream)
    if stream:  # so it is not sent the usage event, which has no choices
        assert "".join(each.choices[0].delta.content for each in reply) == "서울 [2]."
    else:
        assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("서울 [2].", 2)
    headers, body = proxy.upstream.seen[-1]
    assert body["messages"][0]["content"] == woven([A, B, C], [C, A, B], [1, 1, 2])
    assert (headers["Authorization"], "stream_options" in body) == (f"Bearer {proxy.key}", stream)


@pytest.mark.parametrize("stream", [False, True])
def test_the_anthropic_client_gets_ragflows_own_labels(proxy, stream):
    proxy.routes["*"] = citing(r"ID: (\d+)\\n├── Title: notes.md\\n└── Content:\\n", "[ID:{}]")
    client, observed = (
        anthropic.Anthropic(base_url=proxy.url, api_key=proxy.key),
        metric(proxy, "observed_total"),
    )
    client.messages.create(**chat("Why?", max_tokens=99, system=ragflow([C, A, B])))
    request = chat("How?", max_tokens=99, system=ragflow([A, C, D]))
    if stream:
        with client.messages.stream(**request) as events:
            reply = events.get_final_message()
    else:
        reply = client.messages.create(**request)
    assert reply.content[0].text == "서울 [ID:1]."
    own = [new_label(text, "notes.md", ()) for text in (A, C)]
    expected = (
        ragflow([C, A, D]).replace("ID: 0", f"ID: {own[1]}").replace("ID: 1\n", f"ID: {own[0]}\n")
    )
    key = key_line({own[0]: "0", own[1]: "1"})
    assert proxy.upstream.seen[-1][1]["system"].replace(f"\n{key}", "", 1) == expected
    assert metric(proxy, "observed_total") == observed + 2


def test_a_client_that_asks_for_usage_gets_the_stream_as_it_was(proxy):
    stream = words("서울 날씨 🌧") + event(choices=[], usage={"prompt_tokens": 9}) + DONE
    proxy.routes["*"], timed = (200, stream), metric(proxy, "first_token_seconds_count")
    body = chat(tagged([A, B]), stream=True, stream_options={"include_usage": True})
    assert proxy.client.post(CHAT, json=body).content == stream
    assert metric(proxy, "first_token_seconds_count") == timed + 1


def test_a_429_comes_back_whole_and_its_chunks_are_not_taken_for_cached(proxy):
    proxy.routes["*"] = (429, {"error": "slow"}, 0, {"Retry-After": "7"})
    reply = proxy.client.post(CHAT, json=chat(tagged([A, B]), stream=True))
    assert (reply.status_code, reply.headers["Retry-After"]) == (429, "7")
    assert reply.content == b'{"error": "slow"}'
    proxy.client.post(CHAT, json=chat(tagged([B, A])))
    assert proxy.upstream.seen[-1][1] == chat(tagged([B, A]))


def test_all_else_passes_byte_for_byte_and_no_cookie_is_kept(proxy):
    packed = gzip.compress(b"hello")
    proxy.routes["*"] = (418, packed, 0, {"Content-Encoding": "gzip", "Set-Cookie": "who=ann"})
    before = metric(proxy, "passed_through_total")
    for path, raw in ((CHAT, b'{ "messages" : [] ,"n":1.10}'), ("/v1/a%2Fb?x=%20&y", b"[ 1 ]")):
        reply = httpx.post(proxy.url + path, content=raw, headers={"X-Novel": "yes"})
        assert (reply.status_code, reply.text, reply.cookies["who"]) == (418, "hello", "ann")
        headers = proxy.upstream.seen[-1][0]
        assert (proxy.upstream.last, headers["X-Novel"], headers["Cookie"]) == (
            (path, raw),
            "yes",
            None,
        )
    assert metric(proxy, "passed_through_total") == before + 2
    assert metric(proxy, "passed_through_total", reason="route")
    assert proxy.client.get("/healthz").json() == {"status": "ok"}


def test_a_body_past_the_limits_is_refused(proxy):
    for depth in (102, 100_000):
        reply = proxy.client.post(CHAT, content=b"[" * depth + b"]" * depth)
        assert (reply.status_code, "nests more than 100" in reply.text) == (400, True)
    with socket.create_connection(("127.0.0.1", httpx.URL(proxy.url).port)) as client:
        client.sendall(b"POST /v1/files HTTP/1.1\r\nHost: x\r\nContent-Length: 999999999\r\n\r\n")
        assert client.recv(12) == b"HTTP/1.1 413"


@pytest.fixture
def bare():
    """A proxy, and the socket of an upstream that says only what the test makes it say."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        with running(f"http://127.0.0.1:{listener.getsockname()[1]}", "--tag=doc") as proxy:
            proxy.listener = listener
            yield proxy


def call(proxy, stream, begin):
    """Return the client's socket and the upstream's. With `begin`, one event has come through."""
    proxy.listener.listen()
    raw = json.dumps(chat(tagged([A, B]), stream=stream)).encode()
    client = socket.create_connection(("127.0.0.1", httpx.URL(proxy.url).port), timeout=30)
    client.sendall(
        b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b"
        % (CHAT.encode(), len(raw), raw)
    )
    while not (seen := (upstream := proxy.listener.accept()[0]).recv(65536)).startswith(b"POST"):
        upstream.close()  # weaver, asking what kind of server this is
    upstream.settimeout(30)
    while not seen.endswith(b"}"):
        seen += upstream.recv(65536)
    if begin:
        head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
        head += b"Transfer-Encoding: chunked\r\n\r\n"
        upstream.sendall(head + b"%x\r\n%b\r\n" % (len(words("Hi")), words("Hi")))
        while b"Hi" not in client.recv(65536):
            pass
    return client, upstream


def rest(connection):
    return b"".join(iter(lambda: connection.recv(65536), b""))


def test_faults_on_either_side_reach_the_other_and_shutdown_drains(bare):
    reply = bare.client.post(CHAT, json=chat(tagged([A, B])))  # nothing listens yet
    assert (reply.status_code, metric(bare, "requests_total")) == (502, 0)
    assert reply.json()["error"]["message"].startswith("weaver: the upstream gave no reply")

    for stream, begin in ((True, False), (True, True), (False, False)):
        client, upstream = call(bare, stream, begin)
        client.close()
        assert upstream.recv(1) == b""
    assert metric(bare, "unknown_total") == 1  # the one that had begun, and so was computed

    client, upstream = call(bare, stream=True, begin=True)
    upstream.close()
    assert b"0\r\n\r\n" not in rest(client)

    client, upstream = call(bare, stream=True, begin=True)
    bare.process.send_signal(signal.SIGTERM)
    until(lambda: socket.socket().connect_ex(client.getpeername()))
    upstream.sendall(b"%x\r\n%b\r\n0\r\n\r\n" % (len(DONE), DONE))
    assert rest(client).endswith(DONE + b"\r\n0\r\n\r\n")
    bare.process.wait(30)
    assert "Passage" not in bare.process.stderr.read()


def test_concurrent_replies_are_not_crossed(proxy):
    def echo(body, _path):
        text = body["messages"][0]["content"]
        label = re.search(r'"(\d+)" name="notes.md">Passage C', text)[1]
        return 200, words(text[-3:] + " [") + words(label + "]") + DONE, 0.05

    def ask(number):
        documents = [A, B, D]
        documents.insert(number % 4, C)
        body = chat(webui(documents, question=f"{number:03}"), stream=True)
        lines = proxy.client.post(CHAT, json=body).text.split("\n\n")[:2]
        return "".join(json.loads(line[5:])["choices"][0]["delta"]["content"] for line in lines)

    proxy.routes["*"] = echo
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(40))) == [f"{n:03} [{n % 4 + 1}]" for n in range(40)]


def test_shadow_mode_writes_a_trace_that_replays(tmp_path, cli):
    usage = {"prompt_tokens": 300}
    trace = tmp_path / "trace.jsonl"
    with (
        standin.serving({"*": (200, {"usage": usage})}) as upstream,
        running(upstream.url, "--shadow", "--trace", trace) as proxy,
    ):
        for id_, documents in (("one", [A, B]), ("two", [B, A])):
            body = chat(webui(documents))
            proxy.client.post(CHAT, json=body, headers={"X-Request-ID": id_})
            assert upstream.seen[-1][1] == body
    assert (len(json_lines(trace.read_text())), "Passage" in trace.read_text()) == (2, False)
    second = json_lines(trace.read_text())[1]
    assert (second["id"], second["reported"]) == ("two", {"one": 300})
    report = json.loads(cli("replay", trace, "--json").out)
    assert min(report["policies"]["best"]["saving"], report["forecast"]["saving"]) > 0.2
    assert report["paste"] == ['weaver serve --upstream "$ENGINE_URL" --relabel']


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--upstream=localhost:8000"], "a URL such as"),
        (["--upstream=http://a:b@127.0.0.1:1"], "no password"),
        (["--upstream=http://127.0.0.1:1", "--preset=dify"], "not dify"),
        (["--upstream=http://127.0.0.1:1", "--tag=a b"], "--tag should look like"),
    ],
)
def test_a_mistake_is_one_line(options, cause, mistake):
    assert cause in mistake("serve", *options)


def test_a_port_that_is_taken_is_one_line(mistake):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "in use" in mistake("serve", "--upstream=http://127.0.0.1:1", f"--port={port}")


@needs_vllm
def test_real_vllm_reports_more_cached_tokens_through_it_as_predicted():
    orders = [A, B, C], [C, B, A], [B, C, A], [C, A, B]

    def cached(url, tenant):
        client = openai.OpenAI(
            base_url=f"{url}/v1", api_key="k", default_headers={"X-Tenant-ID": tenant}
        )
        for number, documents in enumerate(orders):
            messages = [
                {"role": "system", "content": tenant},
                *chat(webui(documents, None, f"{number}?"))["messages"],
            ]
            request = {"model": DEFAULT_MODEL, "messages": messages, "max_tokens": 16}
            if number % 2:
                *_, reply = client.chat.completions.create(
                    **request, stream=True, stream_options={"include_usage": True}
                )
            else:
                reply = client.chat.completions.create(**request)
            yield reply.usage.prompt_tokens_details.cached_tokens

    with running(VLLM_URL) as proxy:
        direct, through = (sum(cached(url, url)) for url in (VLLM_URL, proxy.url))
        assert through > 2 * direct
        assert metric(proxy, "reported_cached_tokens_total") == through
        assert metric(proxy, "accurate_total") >= 3
        client = anthropic.Anthropic(base_url=proxy.url, api_key="k")
        with client.messages.stream(
            **chat(webui([A]), model=DEFAULT_MODEL, max_tokens=3)
        ) as events:
            assert events.get_final_text()


def test_an_upstream_that_refuses_unknown_fields_fails_no_request():
    def strict(body, _path):
        unknown = sorted(body.keys() - {"model", "messages", "stream"})
        return (400, {"error": f"unknown: {unknown}"}) if unknown else (200, words("Hi") + DONE)

    with standin.serving({CHAT: strict}) as upstream, running(upstream.url) as proxy:
        for body in (chat(webui([A, B]), stream=True), chat("Hi", weaver={"chunks": []})) * 2:
            assert proxy.client.post(CHAT, json=body).content == words("Hi") + DONE
    assert len(upstream.seen) == 5

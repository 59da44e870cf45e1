"""LiteLLM's real proxy, set up as in docs/guides/litellm.md, in front of a scripted model."""

import contextlib
import json
import os
import shlex
import subprocess
import uuid
from operator import attrgetter
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pytest
import yaml

from tests import standin
from tests.adapters import scripted
from tests.adapters.scripted import CACHED, ask, first, is_rewritten, order
from tests.docs.pages import DOCS
from tests.proxy.shapes import chat, webui
from tests.support import ROOT, blocks, free_port, passage, until

pytestmark = pytest.mark.slow

LITELLM = os.environ.get("WEAVER_TEST_LITELLM")
PAGE = DOCS / "guides" / "litellm.md"
THIRD = "See [3] and ["
REFUSED = 400, {"type": "error", "error": {"type": "invalid_request_error", "message": "no"}}
BUSY = 503, {"error": {"message": "busy"}}, 0, {"retry-after": "0"}


def configuration(url):
    (sample,) = blocks(PAGE, "yaml")
    config = yaml.safe_load(sample.replace("http://127.0.0.1:8000", url))
    others = {"claude": ("anthropic/m", url), "gpt": ("openai/m", f"{url}/v1")}
    others |= {"main": ("hosted_vllm/main", f"{url}/v1")}
    others |= {"down": ("hosted_vllm/m", f"http://127.0.0.1:{free_port()}/v1")}
    others |= {"text": ("text-completion-openai/m", f"{url}/v1")}
    for name, (model, base) in others.items():
        settings = {"model": model, "api_base": base, "api_key": "k", "max_retries": 0}
        config["model_list"].append({"model_name": name, "litellm_params": settings})
    cache = {"cache": True, "cache_params": {"type": "local", "mode": "default_off"}}
    config["litellm_settings"] |= cache | {"telemetry": False}
    config["litellm_settings"]["callbacks"].append("tests.adapters.litellm_site.mask")
    router = {"num_retries": 1, "disable_cooldowns": True, "fallbacks": [{"main": ["assistant"]}]}
    general = {
        "custom_auth": "tests.adapters.litellm_site.authenticate",
        "master_key": "sk-" + "x9" * 16,
    }
    return config | {"router_settings": router, "general_settings": general}


@contextlib.contextmanager
def started(folder, server, config, variables):
    """Yield the URL of LiteLLM, which runs in that folder."""
    if not LITELLM:
        pytest.skip("WEAVER_TEST_LITELLM is not set")
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    _, _, *arguments = shlex.split(*blocks(PAGE, "sh"))
    environment = {"PYTHONPATH": str(ROOT), "HOME": str(folder), "PATH": os.environ["PATH"]}
    environment |= variables | {"WEAVER_ENGINE": server.url}
    fetched = "MODEL_COST_MAP ANTHROPIC_BETA_HEADERS AUTOROUTER_PRESETS BLOG_POSTS POLICY_TEMPLATES"
    for name in fetched.split():  # it has a copy of each
        environment[f"LITELLM_LOCAL_{name}"] = "True"

    def is_up():
        assert process.poll() is None, (folder / "log").read_text()[-3000:]
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/health/liveliness").is_success

    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    with (folder / "log").open("w") as log:
        command = [LITELLM, *arguments, "--port", str(port), "--telemetry", "False"]
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        try:
            until(is_up, 180)
            yield url
        finally:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("litellm")
    (folder / "weaver.toml").write_text(*blocks(PAGE, "toml"))
    variable, *_ = shlex.split(*blocks(PAGE, "sh"))
    variables = dict([variable.split("=")]) | {"WEAVER_TAG": "doc@id", "WEAVER_TOOL": "search"}
    variables["WEAVER_LAYOUT"] = "append_only"  # as `chunks_first`, unless a reader is named
    variables["WEAVER_CACHED_PRICE"] = "0"  # so that it pays to keep even a short chat
    with (
        standin.serving(standin.vllm()) as server,
        started(folder, server, configuration(server.url), variables) as url,
    ):
        yield server, url


@pytest.fixture
def proxy(running):
    """Each test has a key of its own, and so a cache model that is empty."""
    server, url = running
    server.routes["*"], own = scripted.model, f"sk-{uuid.uuid4()}"
    server.seen.clear()
    before = httpx.get(f"{url}/weaver-stats").json()

    def client(api="chat", key=own):
        kind, base = (
            (anthropic.Anthropic, url) if api == "messages" else (openai.OpenAI, f"{url}/v1")
        )
        return kind(base_url=base, api_key=key, max_retries=0)

    def totals(*names):
        now = httpx.get(f"{url}/weaver-stats").json()
        names = names or ("requests", "observed", "cancelled", "errors")
        return tuple(now[name] - before[name] for name in names)

    def bodies():  # less weaver's own calls to /tokenize
        return [body for headers, body in server.seen if "httpx" not in headers["User-Agent"]]

    def sent():
        return [*map(order, bodies())]

    return SimpleNamespace(server=server, client=client, totals=totals, bodies=bodies, sent=sent)


streams = pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
routes = pytest.mark.parametrize(
    ("api", "model"),
    [
        *(("chat", model) for model in ("assistant", "gpt", "claude")),
        *(("messages", model) for model in ("assistant", "claude")),
        *(("responses", model) for model in ("gpt", "claude")),
    ],
)


@streams
@pytest.mark.parametrize(
    ("api", "model"), [("chat", "assistant"), ("messages", "claude"), ("responses", "gpt")]
)
def test_a_named_readers_chat_keeps_its_documents(proxy, api, model, stream, monkeypatch):
    """It comes first, since the other tests' model reports misses, after which nothing is kept."""
    monkeypatch.setattr(scripted, "CACHED", 290)
    client = proxy.client(api)
    resource = {"chat": "chat.completions", "messages": "messages", "responses": "responses"}[api]

    def turn(reader, history, names):
        turns = [*history, *scripted.messages(names)]
        options = {
            "chat": {"messages": turns, "user": reader},
            "messages": {"messages": turns, "metadata": {"user_id": reader}, "max_tokens": 99},
            "responses": {"input": turns, "safety_identifier": reader, "store": False},
        }[api]
        reply = attrgetter(resource)(client).create(model=model, stream=stream, **options)
        return "".join(map(scripted.text_of, reply if stream else [reply]))

    answer = turn("ann", [], "ABC")
    history = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": answer}]
    assert turn("ann", history, "CDA") == THIRD
    turn("bob", history, "CDA")
    assert [sorted(each) for each in proxy.sent()] == [[*"ABC"], [*"ABCD"], [*"ACD"]]


def test_it_runs_the_code_of_this_checkout(running):
    assert httpx.get(f"{running[1]}/weaver-source").json() == str(ROOT / "weaver" / "__init__.py")


@streams
@routes
def test_it_reorders_maps_and_observes(proxy, api, model, stream):
    assert ask(proxy.client(api), api, "ABC", stream, model) == "See [1] and ["
    assert ask(proxy.client(api), api, "CBA", stream, model) == THIRD
    assert proxy.sent() == ["ABC", "ABC"]
    until(lambda: proxy.totals("observed", "unknown") != (1, 0))
    assert proxy.totals() == (2, 2, 0, 0)
    assert proxy.totals("reported_cached_tokens") == (2 * CACHED,)


@streams
def test_ranked_chunks_keep_their_labels_in_a_stored_response(proxy, stream):
    ask(proxy.client(), "responses", "ABC", stream, "gpt", store=True)
    assert ask(proxy.client(), "responses", "CBA", stream, "gpt", store=True) == THIRD
    assert proxy.sent() == ["ABC", "CBA"]


def test_so_they_do_with_a_semantic_cache(proxy, running):
    httpx.get(f"{running[1]}/weaver-cache?kind=redis-semantic").raise_for_status()
    try:
        for names in ("ABC", "CBA"):
            ask(proxy.client(), "chat", names, model="assistant")
    finally:
        httpx.get(f"{running[1]}/weaver-cache?kind=local")
    assert proxy.sent() == ["ABC", "CBA"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@streams
@pytest.mark.parametrize(("ranked", "answer"), [(True, "See 3"), (False, "See ")])
def test_a_text_completion_is_reordered_and_mapped(proxy, ranked, answer, stream):
    def model(body, _path):
        choice = {"index": 0, "text": f"See {scripted.label(body)}", "finish_reason": "stop"}
        reply = {"id": "c", "object": "text_completion", "choices": [choice]}
        return 200, standin.event(**reply) + standin.DONE if stream else reply

    proxy.server.routes["*"] = model
    create = proxy.client().completions.create
    for names in ("ABC", "CBA"):
        chunks = [*map(passage, names)]
        prompt = scripted.prompt(names) if ranked else "\n\n".join([*chunks, "Why?"])
        field = {} if ranked else {"weaver": {"chunks": chunks}}
        reply = create(model="text", prompt=prompt, stream=stream, max_tokens=99, extra_body=field)
        texts = [each.choices[0].text or "" for each in (reply if stream else [reply])]
    assert (proxy.sent(), "".join(texts)) == (["ABC", "ABC"], answer)


@streams
def test_labels_are_mapped_in_reasoning_and_in_a_calls_arguments(proxy, stream):
    def model(body, _path):
        cited = scripted.label(body)
        function = {"name": "delete", "arguments": f'{{"id": {cited}}}'}
        call = {"index": 0, "id": "c", "type": "function", "function": function}
        deltas = [{"role": "assistant", "reasoning_content": f"{cited}."}, {"tool_calls": [call]}]
        end = {"index": 0, "finish_reason": "tool_calls"}
        if not stream:
            return 200, {"id": "c", "choices": [end | {"message": deltas[0] | deltas[1]}]}
        choices = [*({"index": 0, "delta": delta} for delta in deltas), end | {"delta": {}}]
        return 200, b"".join(standin.event(id="c", choices=[each]) for each in choices)

    proxy.server.routes["*"] = model
    reply = scripted.create(proxy.client(), "chat", "CBA", stream, "assistant")
    parts = [each.choices[0].delta for each in reply] if stream else [reply.choices[0].message]
    calls = [call for part in parts for call in part.tool_calls or ()]
    assert is_rewritten(proxy.bodies()[0])
    assert "".join(getattr(part, "reasoning_content", "") for part in parts) == "3."
    assert "".join(call.function.arguments for call in calls) == '{"id": 3}'


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_two_conversations_of_an_agent_start_with_the_same_documents(proxy, api):
    client, tool = proxy.client(), {"name": "search", "parameters": {"type": "object"}}
    for names in ("ABC", "CAB"):
        turns = [{"role": "user", "content": f"Who wrote {names}?"}]
        result = json.dumps(scripted.documents(names))
        if api == "chat":
            options = {"model": "assistant", "tools": [{"type": "function", "function": tool}]}
            message = client.chat.completions.create(messages=turns, **options).choices[0].message
            call = message.tool_calls[0].id
            turns += [message, {"role": "tool", "tool_call_id": call, "content": result}]
            client.chat.completions.create(messages=turns, **options)
        else:
            options = {"model": "gpt", "tools": [{"type": "function", **tool}]}
            (call,) = client.responses.create(input=turns, **options).output
            turns += [
                call,
                {"type": "function_call_output", "call_id": call.call_id, "output": result},
            ]
            client.responses.create(input=turns, **options)
    prompts = [json.dumps(body.get("messages") or body["input"]) for body in proxy.bodies()[1::2]]
    shared = os.path.commonprefix(prompts)  # noqa: RUF071
    assert all(document["text"] in shared for document in scripted.documents("ABC"))
    assert proxy.totals() == (2, 2, 0, 0)


def test_the_tenant_is_the_team_or_else_the_key(proxy):
    keys = ["sk-ann@red", "sk-bob@red", "sk-cy@blue", "sk-dee", "sk-eve", "sk-dee"]
    for key, names in zip(keys, ["ABC", "CBA", "CBA", "BAC", "CAB", "CBA"], strict=True):
        ask(proxy.client(key=key), "chat", names, model="assistant")
    assert proxy.sent() == ["ABC", "ABC", "CBA", "BAC", "CAB", "BAC"]
    salts = [body["cache_salt"] for body in proxy.bodies()]
    assert [salts.index(salt) for salt in salts] == [0, 0, 2, 3, 4, 3]


@routes
@pytest.mark.parametrize("names", ["ABC", ""], ids=["documents", "none"])
def test_every_request_has_the_tenants_salt(proxy, api, model, names):
    ask(proxy.client(api), api, names, model=model)
    is_dropped = (api, model) == ("messages", "claude")  # by LiteLLM, as the guide says
    assert bool(proxy.bodies()[0].get("cache_salt")) != is_dropped


@streams
@routes
def test_a_refused_rewrite_gives_way_to_the_clients_own_request(proxy, api, model, stream):
    proxy.server.routes["*"] = scripted.refusing(REFUSED)
    for _ in range(2):  # the second is not rewritten
        assert ask(proxy.client(api), api, "CBA", stream, model) == THIRD
    assert [*map(is_rewritten, proxy.bodies())] == [True, False, False]
    assert len({body.get("cache_salt") for body in proxy.bodies()}) == 1
    assert proxy.totals("fallbacks", "errors") == (1, 0)


@routes
def test_so_does_one_whose_stream_starts_with_an_error(proxy, api, model):
    upstream = {"claude": "messages", "assistant": "chat"}.get(model, api)
    proxy.server.routes["*"] = scripted.refusing(scripted.error_event(upstream))
    assert ask(proxy.client(api), api, "CBA", True, model) == THIRD
    assert not is_rewritten(proxy.bodies()[-1])
    assert proxy.totals("fallbacks", "errors") == (1, 0)


@streams
@pytest.mark.parametrize("status", [400, 500])
def test_the_clients_own_comes_before_retries_and_other_models(proxy, status, stream):
    proxy.server.routes["*"] = scripted.refusing((status, REFUSED[1]))
    create = proxy.client().chat.completions.with_raw_response.create
    reply = create(model="main", messages=scripted.messages("CBA"), stream=stream)
    list(reply.parse())
    assert reply.headers["X-Weaver"] == "fallback"
    tries = [(body["model"], is_rewritten(body)) for body in proxy.bodies()]
    assert tries == [("main", True), ("main", False)]


def test_each_try_has_the_edits_of_a_later_guardrail(proxy):
    proxy.server.routes["*"] = scripted.refusing(REFUSED)
    ask(proxy.client(), "chat", "CBA", model="assistant", question="Is it hunter2?")
    assert ["Is it ***?" in json.dumps(body) for body in proxy.bodies()] == [True, True]


@streams
@pytest.mark.parametrize("status", [401, 429])
def test_a_refusal_that_is_not_about_the_body_has_only_litellms_retries(proxy, status, stream):
    proxy.server.routes["*"] = status, *BUSY[1:]
    with pytest.raises(openai.APIStatusError) as raised:
        ask(proxy.client(), "chat", "CBA", stream, "assistant")
    assert raised.value.status_code == status
    assert [*map(is_rewritten, proxy.bodies())] == [True] * (2 if status == 429 else 1)
    assert proxy.totals("requests", "fallbacks") == (0, 0)


@streams
def test_an_upstream_that_is_down_has_refused_nothing(proxy, stream):
    with pytest.raises(openai.InternalServerError):
        ask(proxy.client(), "chat", "CBA", stream, "down")
    assert proxy.totals("requests", "fallbacks") == (0, 0)


@streams
def test_bound_thinking_gets_the_remedy_on_the_last_try(proxy, stream):
    ask(proxy.client("messages"), "messages", "CBA", model="claude")
    proxy.server.routes["*"] = scripted.thinking
    proxy.server.seen.clear()
    beta = {"anthropic-beta": "context-1m-2025-08-07"}
    options = scripted.after_thinking("CBA") | {"extra_headers": beta}
    reply = proxy.client("messages").messages.create(model="claude", stream=stream, **options)
    assert "".join(map(scripted.text_of, reply if stream else [reply])) == THIRD
    assert [*map(is_rewritten, proxy.bodies())] == [True, False, False]
    assert ["block_binding" in body["thinking"] for body in proxy.bodies()] == [False, False, True]
    betas = proxy.server.seen[-1][0]["anthropic-beta"]
    assert "thinking-binding-controls" in betas
    assert "context-1m" in betas


@streams
def test_a_failure_takes_the_record_back(proxy, stream):
    proxy.server.routes["*"] = first(REFUSED, times=2)
    with pytest.raises(openai.BadRequestError):
        ask(proxy.client(), "chat", "ABC", stream, "assistant")
    assert proxy.totals() == (0, 0, 1, 0)
    ask(proxy.client(), "chat", "CBA", stream, "assistant")
    assert proxy.sent() == ["ABC", "ABC", "CBA"]
    assert [*map(is_rewritten, proxy.bodies())] == [True, False, True]


@streams
@pytest.mark.parametrize(("failures", "last", "kept"), [(1, "main", 2), (2, "my-model", 1)])
def test_a_retry_and_a_fallback_send_the_same_prompt(proxy, failures, last, kept, stream):
    ask(proxy.client(), "chat", "ABC", model="main")
    proxy.server.routes["*"] = first(BUSY, times=failures)
    assert ask(proxy.client(), "chat", "CBA", stream, "main") == THIRD
    assert proxy.sent() == ["ABC"] * (2 + failures)
    assert proxy.bodies()[-1]["model"] == last
    assert proxy.totals() == (kept, kept, failures, 0)


@streams
def test_a_cached_response_gets_each_clients_own_labels(proxy, stream):
    """The key line tells the clients' orders apart."""
    cached = {"extra_body": {"cache": {"use-cache": True}}, "question": f"{uuid.uuid4()}?"}
    ask(proxy.client(), "chat", "ABC", model="assistant")
    for names in ("CBA", "BAC", "CBA", "BAC"):
        answer = ask(proxy.client(), "chat", names, stream, "assistant", **cached)
        assert answer == f"See [{names.index('A') + 1}] and ["
        proxy.totals()  # LiteLLM writes its cache after the reply, and before this one
    assert proxy.sent() == ["ABC"] * 3
    assert proxy.totals() == (3, 3, 2, 0)


def test_a_prompt_with_no_chunks_is_unchanged_and_weavers_field_is_removed(proxy):
    turns, field = [{"role": "user", "content": "Why [1]?"}], {"weaver": {"chunks": ["absent"]}}
    proxy.client().chat.completions.create(model="assistant", messages=turns, extra_body=field)
    (body,) = proxy.bodies()
    assert (body["messages"], body.keys() & {"weaver", "cache_salt"}) == (turns, {"cache_salt"})
    assert proxy.totals() == (0, 0, 0, 0)


@streams
def test_the_header_tells_what_was_done_and_turns_weaver_off(proxy, stream):
    def told(names, **headers):
        create = proxy.client().chat.completions.with_raw_response.create
        body = {"model": "assistant", "messages": scripted.messages(names), "stream": stream}
        reply = create(**body, extra_headers=headers)
        list(reply.parse())
        return reply.headers["X-Weaver"].partition(";")[0]

    assert [told("ABC"), told("CBA", **{"X-Weaver": "off"}), told("CBA")] == [
        "woven",
        "off",
        "woven",
    ]
    assert proxy.sent() == ["ABC", "CBA", "ABC"]
    (salt,) = {body["cache_salt"] for body in proxy.bodies()}
    assert salt


def test_a_callback_module_of_ones_own_gives_the_hook_its_settings(tmp_path):
    """Open WebUI's sources are reordered only if a setting asks for that, as `auto` does."""
    source = "from weaver.adapters.litellm import Hook\n\nhook = Hook(auto=True)\n"
    (tmp_path / "own_callbacks.py").write_text(source)
    with standin.serving(standin.vllm() | {"*": scripted.model}) as server:
        config = configuration(server.url)
        config["litellm_settings"]["callbacks"] = ["own_callbacks.hook"]
        del config["general_settings"]["custom_auth"]
        with started(tmp_path, server, config, {}) as url:
            key = config["general_settings"]["master_key"]
            client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
            for names in ("ABC", "CBA"):
                body = chat(webui(list(map(passage, names))), model="assistant")
                client.chat.completions.create(**body)
    bodies = [body for headers, body in server.seen if "httpx" not in headers["User-Agent"]]
    assert list(map(order, bodies)) == ["ABC", "ABC"]

"""Agents whose model signs its reasoning, with real clients. The stand-ins check what the
providers' docs say that they check: OpenAI, that a reasoning item is whole and precedes its call;
and Claude, that nothing before a thinking block has changed.
"""

import hashlib
import json
from contextlib import closing

import anthropic
import openai
import pytest

from tests import standin
from tests.adapters.scripted import responses
from tests.chats.talking import DOCS, Chat
from tests.proxy.test_thinking import claude, signature, stale_blocks
from tests.rewrite.driver import ALL_ON, conversation, hits, proxy, turns_of
from tests.support import VLLM_URL, needs_vllm
from weaver.adapters.client import Middleware
from weaver.engines import DEFAULT_MODEL

FOUND = {"one": "ABC", "two": "CBA", "three": "BDA"}
TOOL = {"name": "search", "description": "Search.", "input_schema": {"type": "object"}}


def found(query):
    return json.dumps([{"content": DOCS[name], "source": name} for name in FOUND[query]])


def sealed(id_):
    return hashlib.sha256(id_.encode()).hexdigest()


def openai_that_reasons(body, _path):
    items = body["input"]
    for item, following in zip(items, [*items[1:], {}], strict=True):
        if item.get("type") == "reasoning":
            if item["encrypted_content"] != sealed(item["id"]):
                return 400, {"error": {"message": "The encrypted content could not be verified."}}
            if item["id"] != f"rs_{following.get('id')}":
                return 400, {"error": {"message": "It came without its required following item."}}
    status, reply = responses(body)
    id_ = f"rs_{reply['output'][0]['id']}"
    thought = {"type": "reasoning", "id": id_, "summary": [], "encrypted_content": sealed(id_)}
    return status, reply | {"output": [thought, *reply["output"]]}


@pytest.mark.slow
async def test_the_agents_sdk_on_responses_has_its_documents_first():
    import agents

    @agents.function_tool
    def search(query: str) -> str:
        """Search."""
        return found(query)

    with (
        standin.serving({"*": openai_that_reasons}) as server,
        closing(Middleware(**ALL_ON)) as middleware,
    ):
        http = middleware.wrap(openai.DefaultAsyncHttpxClient())
        client = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="k", http_client=http)
        settings = agents.ModelSettings(store=False, reasoning={"effort": "low"})
        model = agents.OpenAIResponsesModel("gpt", client)
        agent = agents.Agent("a", "Help.", model=model, tools=[search], model_settings=settings)
        config = agents.RunConfig(tracing_disabled=True)
        await agents.Runner.run(agent, "one", run_config=config)
        result = await agents.Runner.run(agent, "two", run_config=config)
        more = [*result.to_input_list(), {"role": "user", "content": "three"}]
        await agents.Runner.run(agent, more, run_config=config)
        assert (middleware.stats().fallbacks, middleware.stats().errors) == (0, 0)
    _, first, _, second, _, third = (body["input"] for _, body in server.seen)
    assert first[:4] == second[:4]
    assert third[: len(second)] == second
    assert [json.dumps(third).count(DOCS[name]) for name in "ABCD"] == [1, 1, 1, 1]


def claude_that_searches(body, _path):
    status, reply = claude(type("Try", (), {"body": body | {"stream": False}, "headers": BETA}))
    last = body["messages"][-1]["content"]
    if status == 200 and isinstance(last, str):
        id_ = f"toolu_{len(body['messages'])}"
        call = {"type": "tool_use", "id": id_, "name": "search", "input": {"query": last}}
        reply["content"][1] = call
    return status, {"type": "message", "role": "assistant", **reply}


BETA = {"anthropic-beta": "thinking-binding-controls-2026-08-01"}


def converse(middleware, url, messages, question):
    http = middleware.wrap(anthropic.DefaultHttpxClient())
    client = anthropic.Anthropic(base_url=url, api_key="k", http_client=http, max_retries=0)
    messages.append({"role": "user", "content": question})
    while True:
        options = {"max_tokens": 2000, "thinking": {"type": "adaptive"}, "tools": [TOOL]}
        reply = client.messages.create(model="claude-fable-5-1", messages=messages, **options)
        blocks = [block.model_dump(exclude_none=True) for block in reply.content]
        messages.append({"role": "assistant", "content": blocks})
        if blocks[-1]["type"] != "tool_use":
            return
        result = {
            "type": "tool_result",
            "tool_use_id": blocks[-1]["id"],
            "content": found(question),
        }
        messages.append({"role": "user", "content": [result]})


def test_the_anthropic_client_has_repeats_shortened_and_keeps_its_thinking():
    messages = []
    with standin.serving({"*": claude_that_searches}) as server:
        with closing(Middleware(**ALL_ON)) as middleware:
            for question in FOUND:
                converse(middleware, server.url, messages, question)
        bodies = [body for _, body in server.seen]
        assert (len(bodies), list(map(stale_blocks, bodies))) == (6, [[]] * 6)
        assert [json.dumps(bodies[-1]).count(DOCS[name]) for name in "ABCD"] == [1, 1, 1, 1]
        with closing(Middleware(**ALL_ON)) as restarted:
            converse(restarted, server.url, messages, "one")
    assert messages[-1]["content"][-1]["text"] == "So."
    assert "block_binding" in server.seen[-1][1]["thinking"]


@pytest.mark.parametrize("layout", ["system", "own message"])
def test_no_documents_change_their_message_before_thinking_that_is_bound(worker, model, layout):
    chat = Chat(worker, layout, "messages", model="claude-fable-5-1")
    chat.ask("ABC")
    assert [DOCS["A"] in text for _, text in model.prompts[-1]] == [
        DOCS["A"] in text for _, text in turns_of("messages", chat.body)
    ]


def test_a_kept_chat_leaves_bound_thinking_valid_whatever_it_costs(start):
    worker = start(cached_price=1)
    chat = Chat(worker, "user", "messages", model="claude-fable-5-1")
    for names in ("ABC", "DEF", "GHI"):
        answer = chat.ask(names)
        sent = worker.model.bodies[-1]
        assert stale_blocks(sent) == []
        thought = {
            "type": "thinking",
            "thinking": "",
            "signature": signature(sent, sent["messages"]),
        }
        chat.history[-1] = "assistant", [thought, {"type": "text", "text": answer}]


GEMINI = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
GATEWAY = {"thinking_blocks": [{"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}]}


@pytest.mark.parametrize(
    ("model", "signed", "moves"),
    [("gemini-3", GEMINI, True), ("claude-fable", GEMINI, False), ("alias", GATEWAY, False)],
)
def test_documents_move_only_ahead_of_a_signature_that_is_not_bound(model, signed, moves):
    body = conversation("chat", ["Why?", [hits([DOCS["A"], DOCS["B"]])]]) | {"model": model}
    call = body["messages"][2]
    (call["tool_calls"][0] if signed is GEMINI else call).update(signed)
    sent = proxy(**ALL_ON)(body)["messages"]
    assert (sent[-3:-1], len(sent) > 4) == (body["messages"][1:3], moves)


def test_a_signature_that_turns_out_to_be_bound_is_refused_once():
    def bound(body, path):
        if body["input"][0]["content"] not in FOUND:
            return 400, {"error": {"message": "The block is bound to a different conversation."}}
        return responses(body, path)

    with standin.serving({"*": bound}) as server, closing(Middleware(**ALL_ON)) as middleware:
        client = middleware.wrap(openai.DefaultHttpxClient())
        for question in FOUND:
            body = conversation("responses", [question, [found(question)]])
            body["input"].insert(1, {"type": "reasoning", "encrypted_content": "e"})
            assert client.post(f"{server.url}/v1/responses", json=body).status_code == 200
        assert middleware.stats().fallbacks == 1


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("messages", {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}),
        ("responses", {"truncation": "auto"}),
        ("responses", {}),
    ],
)
def test_no_pointer_leads_to_a_turn_that_the_server_may_drop(route, fields):
    body = conversation(route, ["Why?", [found("one")], [found("two")]]) | fields
    if not fields:
        body["input"].insert(3, {"type": "compaction", "encrypted_content": "e"})
    assert json.dumps(proxy(**ALL_ON)(body)).count(DOCS["A"]) == 2


@needs_vllm
@pytest.mark.parametrize("route", ["responses", "messages"])
def test_real_vllm_takes_documents_ahead_of_reasoning(route):
    """Its small model calls no tool, so the reasoning and the call are written for it."""
    with closing(Middleware(engine=VLLM_URL, **ALL_ON)) as middleware:
        sdk = openai if route == "responses" else anthropic
        http = middleware.wrap(sdk.DefaultHttpxClient())
        for question in ("one", "two"):
            body = conversation(route, [question, [found(question)]])
            body |= {"model": DEFAULT_MODEL, "extra_body": {"cache_salt": f"reasons on {route}"}}
            if route == "responses":
                content = [{"type": "reasoning_text", "text": "Hm."}]
                thought = {"type": "reasoning", "id": "rs_1", "summary": [], "content": content}
                body["input"].insert(1, thought)
                client = openai.OpenAI(base_url=f"{VLLM_URL}/v1", api_key="k", http_client=http)
                reply = client.responses.create(max_output_tokens=2, **body)
                cached = reply.usage.input_tokens_details.cached_tokens
            else:
                thought = {"type": "thinking", "thinking": "Hm.", "signature": sealed(question)}
                body["messages"][1]["content"].insert(0, thought)
                client = anthropic.Anthropic(base_url=VLLM_URL, api_key="k", http_client=http)
                cached = client.messages.create(max_tokens=2, **body).usage.cache_read_input_tokens
        assert (cached > 500, middleware.stats().fallbacks) == (True, 0)

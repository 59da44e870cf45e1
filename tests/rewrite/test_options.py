"""The options of a request that reach the chat template."""

import httpx
import pytest

from tests.rewrite.driver import conversation, proxy, texts
from tests.support import VLLM_URL, needs_vllm, passage
from weaver.engines import connect
from weaver.planner.plan import FullPrompt
from weaver.rewrite.rendering import for_tokenize

TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {}}}]


def documents(names):
    return "".join(f"<doc>{passage(name)}</doc>\n" for name in names) + "Why?"


def hit_after(first, second, route="chat"):
    send = proxy()
    for options in (first, second):
        send(conversation(route, [documents("abc")]) | options, route)
    return send.last.plan.cached_tokens > 0


@pytest.mark.parametrize(
    ("route", "first", "second"),
    [
        ("chat", {"reasoning_effort": "low"}, {"reasoning_effort": "high"}),
        ("chat", {}, {"thinking": {"type": "disabled"}}),
        ("chat", {}, {"response_format": {"type": "json_object"}}),
        ("chat", {"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "none"}),
        ("responses", {}, {"reasoning": {"effort": "low"}}),
        ("messages", {}, {"output_config": {"effort": "low"}}),
        ("messages", {}, {"thinking": {"type": "adaptive"}}),
        ("ollama", {}, {"think": False}),
    ],
)
def test_an_option_that_can_change_the_start_is_in_the_prefix(route, first, second):
    assert (hit_after(first, second, route), hit_after(second, second, route)) == (False, True)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1, "reasoning_effort": None},
        {"tool_choice": "none", "response_format": {"type": "text"}},
        {"add_generation_prompt": False},
    ],
)
def test_any_other_option_is_not(options):
    assert hit_after({}, options)
    assert hit_after({"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "auto"})


def test_a_history_is_written_as_before_when_the_effort_changes():
    send = proxy()
    send(conversation("chat", [documents("abc")]))
    first = send(conversation("chat", turns := [documents("cba")]))
    later = conversation("chat", [*turns, ("assistant", "So."), documents("de")])
    assert texts(send(later | {"reasoning_effort": "high"}))[1] == texts(first)[1] != turns[0]


@needs_vllm
@pytest.mark.parametrize(
    "options",
    [
        {"reasoning_effort": "high"},
        {"reasoning_effort": "none", "chat_template_kwargs": {"reasoning_effort": "low"}},
        {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
        {"documents": [{"title": "Mills", "text": "Old."}], "add_generation_prompt": False},
    ],
)
def test_real_vllm_tokenizes_a_prompt_as_its_chat_route_does(options):
    template = (
        "{{ reasoning_effort }} {{ enable_thinking }} {{ documents }} {{ add_generation_prompt }}"
        "{% for message in messages %}{{ message.content }}{% endfor %}"
    )
    send, engine = proxy(), connect(VLLM_URL)
    fields = {"model": engine.model, "chat_template": template, "return_token_ids": True}
    body = send(conversation("chat", [documents("ab")]) | fields | options | {"max_tokens": 1})
    reply = httpx.post(f"{VLLM_URL}/v1/chat/completions", json=body, timeout=120)
    prompt = FullPrompt(body["messages"], (), None, for_tokenize(body))
    served = reply.raise_for_status().json()["prompt_token_ids"]
    assert engine.tokens(prompt.messages, prompt.tools, prompt.options) == served
    assert engine.tokens(prompt.messages, (), {"chat_template": template}) != served
    engine.close()

"""Rewritten conversations, under models' own chat templates."""

import copy
import json
import os
from pathlib import Path

import pytest

from tests.proxy.shapes import A, B, C, tagged
from tests.rewrite.driver import ALL_ON, conversation, hits, proxy

pytestmark = pytest.mark.slow

FOLDER = os.environ.get("WEAVER_TEST_TEMPLATES")
MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
    "ibm-granite/granite-3.3-2b-instruct",
]
FILES = "qwen2_5", "qwen3", "llama3_1", "mistral_large_4", "gemma4", "gptoss", "glm5", "deepseekv3"
needs_files = pytest.mark.skipif(not FOLDER, reason="WEAVER_TEST_TEMPLATES is not set")

ANSWER = "assistant", "So."
TALKS = {
    "one call": ["Why?", [hits([A, B, C])]],
    "parallel calls": ["Why?", [hits([A, B]), hits([B, C])]],
    "two rounds": ["Why?", [hits([A, B])], [hits([B, C])]],
    "two turns": ["Why?", [hits([A, B])], ANSWER, "And?", [hits([B, C])]],
    "chat": ["Why?", ANSWER, tagged([A, B, C], "And?")],
}
SCHEMA = {"type": "object", "properties": {"query": {"type": "string", "description": "Words."}}}
TOOL = {"name": "search", "description": "Search.", "parameters": SCHEMA}


@pytest.fixture(
    scope="module", params=[*MODELS, *(pytest.param(n, marks=needs_files) for n in FILES)]
)
def template(request):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(
        MODELS[0] if request.param in FILES else request.param
    )
    if request.param in FILES:
        tokenizer.chat_template = Path(FOLDER, f"{request.param}.jinja").read_text("utf-8")

    def rendered(body):
        """Engines parse a call's arguments before they render it, except for DeepSeek's."""
        messages = copy.deepcopy(body["messages"])
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            if request.param != "deepseekv3":
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        tools = [{"type": "function", "function": TOOL}]
        return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)

    return request.param, rendered


@pytest.mark.parametrize("talk", TALKS)
def test_each_document_is_rendered_once_and_before_the_question(template, talk):
    (name, rendered), body = template, conversation("chat", TALKS[talk])
    if (name, talk) == ("llama3_1", "parallel calls"):
        pytest.skip("this template refuses parallel calls, with or without weaver")
    send = proxy(**ALL_ON)
    send(conversation("chat", TALKS[talk][:2]))  # its earlier call
    text = rendered(send(body))
    assert [text.count(document) for document in (A, B, C)] == [1, 1, 1]
    assert text.index(A) < text.index("Why?")

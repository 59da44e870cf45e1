"""Chats on real vLLM, under models' own templates, and by the independent scorer."""

import argparse
import json
import uuid
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import httpx
import pytest

from tests.chats.talking import PATHS, Chat
from tests.rewrite.test_chat_templates import FOLDER, needs_files
from tests.support import SHARED, VLLM_URL, needs_shared, needs_vllm
from tests.towns import NAMES, town
from weaver.adapters.client import Middleware
from weaver.engines import DEFAULT_MODEL

pytestmark = pytest.mark.slow

BLOCK, ANSWER = 32, 110


@needs_vllm
@pytest.mark.parametrize(
    ("template", "answers", "holds_answers"),
    [
        (None, [ANSWER, 1, ANSWER, 1], True),
        pytest.param("qwen3", [ANSWER, 1], False, marks=needs_files),
    ],
)
def test_real_vllm_holds_each_prompt_and_weaver_predicts_how_far(template, answers, holds_answers):
    """Qwen3's template drops the reasoning from a history, even if it is empty."""
    fields = {"model": DEFAULT_MODEL, "user": "ann", "cache_salt": uuid.uuid4().hex}
    if template:
        fields["chat_template"] = Path(FOLDER, f"{template}.jinja").read_text("utf-8")
        fields["chat_template_kwargs"] = {"enable_thinking": False}
    history, usages = [], []
    with closing(Middleware(engine=VLLM_URL, tag="doc", layout="append_only")) as middleware:
        client = middleware.wrap(httpx.Client(base_url=VLLM_URL, timeout=300))
        for turn, length in enumerate(answers):
            found = "\n".join(f"<doc>{town(name)}</doc>" for name in NAMES[turn : turn + 3])
            history.append({"role": "user", "content": f"Tell me about {NAMES[turn]}."})
            body = fields | {"messages": [{"role": "system", "content": found}, *history]}
            body |= {"min_tokens": length, "max_tokens": length, "temperature": 0}
            before = middleware.stats().predicted_cached_tokens
            reply = client.post(PATHS["chat"], json=body).json()
            predicted = middleware.stats().predicted_cached_tokens - before
            usages.append(reply["usage"])
            history.append(
                {"role": "assistant", "content": reply["choices"][0]["message"]["content"]}
            )
    for last, usage in pairwise(usages):
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        held = last["prompt_tokens"] + last["completion_tokens"] * holds_answers
        assert held - BLOCK - 16 <= cached <= held
    assert predicted == pytest.approx(cached, abs=2 * BLOCK)


@needs_vllm
@pytest.mark.parametrize(("wire", "limit"), [("responses", "max_output"), ("messages", "max")])
def test_and_on_its_other_routes(wire, limit):
    fields = {"model": DEFAULT_MODEL, "cache_salt": uuid.uuid4().hex, f"{limit}_tokens": 8}
    with closing(Middleware(engine=VLLM_URL, tag="doc", layout="append_only")) as middleware:
        middleware.client = middleware.wrap(httpx.Client(base_url=VLLM_URL, timeout=300))
        chat = Chat(middleware, "system", wire, user=None, metadata={"user_id": "ann"}, **fields)
        del chat.fields["user"]
        chat.ask(list(map(town, NAMES[:3])))
        chat.ask(list(map(town, NAMES[1:4])))
        assert middleware.stats().reported_cached_tokens > 3 * len(town("Avon")) / 4.5


@needs_shared
@pytest.mark.parametrize(
    ("data", "layout", "answer", "settings", "floor"),
    [
        ("doc2dial", "langchain_chain", 800, {"layout": "append_only"}, 0.74),
        ("doc2dial", "numbered", 300, {"layout": "append_only"}, 0.48),
        ("squad", "llamaindex_query", 0, {"public_documents": True, "bridge": 1}, 0.43),
    ],
)
def test_the_saving_by_the_independent_scorer(tool, data, layout, answer, settings, floor):
    apps, layouts = tool("apps"), tool("layouts")
    engine = apps.Engine()

    def serve(request):
        text, length, cached = engine.serve(json.loads(request.content))
        usage = {"prompt_tokens": length, "prompt_tokens_details": {"cached_tokens": cached}}
        raw = json.dumps({"choices": [{"message": {"content": text}}], "usage": usage}).encode()
        return httpx.Response(200, stream=httpx.ByteStream(raw))

    class Padded(str):
        """The scorer pads an answer to one length, whatever the length of its label."""

        def __ne__(self, other):
            return self.rstrip(".") != other.rstrip(".")

    with closing(Middleware(auto=True, **settings)) as middleware:
        client = middleware.wrap(httpx.Client(transport=httpx.MockTransport(serve)))

        def send(body):
            reply = client.post(f"http://engine{PATHS['chat']}", json=body).json()
            return Padded(reply["choices"][0]["message"]["content"])

        given = {"data": SHARED / "data" / data, "requests": 1500, "answer_tokens": answer}
        args = argparse.Namespace(**given, chat=data == "doc2dial")
        scored = apps.score(
            args, getattr(layouts, layout), layouts.LABELS.get(layout), engine, send
        )
    assert scored["saving"] >= floor, scored
    assert (scored["misnamed"], scored["miscited"], scored["frame_lost"]) == (0, 0, 0)
    assert scored["torn"] <= (0.005 if layout == "langchain_chain" else 0)

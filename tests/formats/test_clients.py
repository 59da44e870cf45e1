"""The makers' own clients, through the real command, against stand-in upstreams."""

import json
import re

import anthropic
import ollama
import openai
import pytest

from tests import standin
from tests.formats import talks, upstreams
from tests.formats.talks import Round
from tests.proxy.test_serve import metric, running

EXPECTED = "서울\u2028[{}], or [1"
"""httpx ends a line at U+2028, and the last digit may be held until the stream ends."""


def prompt(*names):
    docs = (
        f'<doc id="{n}">Passage {name}. {f"It tells of {name} at length. " * 40}</doc>'
        for n, name in enumerate(names, 1)
    )
    return "\n".join(docs) + "\n\nWhich?"


def answer(body):
    """Cite the label that the model sees on passage C, a letter at a time."""
    label = re.search(r'id=\\"(\d+)\\">Passage C', json.dumps(body))[1]
    return list(EXPECTED.format(label))


def responses(body, _path):
    if body.get("stream"):
        return 200, upstreams.responses_stream(answer(body))
    return 200, upstreams.response("".join(answer(body)))


def chat(body, _path):
    if body["stream"]:
        return 200, upstreams.ollama_stream(answer(body))
    return 200, upstreams.ollama("".join(answer(body)))


def messages(body, _path):
    usage = {"input_tokens": 52, "cache_read_input_tokens": 448, "output_tokens": 1}
    message = {"id": "m", "type": "message", "role": "assistant", "content": [], "usage": usage}
    deltas = ({"type": "text_delta", "text": text} for text in answer(body))
    events = [
        standin.event("message_start", message=message),
        standin.event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        *(standin.event("content_block_delta", index=0, delta=delta) for delta in deltas),
        standin.event("content_block_stop", index=0),
        standin.event("message_stop"),
    ]
    return 200, b"".join(events)


class Handler(standin.Handler):
    def send_header(self, name, value):
        lines = self.path == "/api/chat" and value == "text/event-stream"
        super().send_header(name, "application/x-ndjson" if lines else value)


@pytest.fixture(scope="module")
def proxy():
    routes = {"/v1/responses": responses, "/api/chat": chat, "/v1/messages": messages}
    with standin.serving(routes) as upstream:
        upstream.RequestHandlerClass = Handler
        with running(upstream.url, "--tag=doc@id") as proxy:
            proxy.upstream = upstream
            yield proxy


def openai_whole(url, key, text):
    with openai.OpenAI(base_url=f"{url}/v1", api_key=key) as client:
        reply = client.responses.create(model="m", instructions="Cite.", input=text, store=False)
    assert reply.output[0].content[0].text == "Try [1]."
    return reply.output_text


def openai_events(url, key, text):
    with openai.OpenAI(base_url=f"{url}/v1", api_key=key) as client:
        parts = [talks.said("user", [{"type": "input_text", "text": text}])]
        events = list(client.responses.create(model="m", input=parts, stream=True, store=False))
    assert [each.sequence_number for each in events] == list(range(len(events)))
    said = "".join(each.delta for each in events if each.type == "response.output_text.delta")
    assert events[-1].response.output_text == said
    return said


def openai_helper(url, key, text):
    with (
        openai.OpenAI(base_url=f"{url}/v1", api_key=key) as client,
        client.responses.stream(model="m", input=text, store=False) as stream,
    ):
        last = {each.type: each for each in stream}
        reply = stream.get_final_response()
    assert last["response.output_text.delta"].snapshot == reply.output_text
    assert last["response.output_text.done"].text == reply.output_text
    assert reply.output[2].arguments == upstreams.CALL["arguments"]
    return reply.output_text


def ollama_whole(url, key, text):
    with ollama.Client(url, headers={"Authorization": key}) as client:
        return client.chat("m", [talks.said("user", text)]).message.content


def ollama_lines(url, key, text):
    with ollama.Client(url, headers={"Authorization": key}) as client:
        lines = list(client.chat("m", [talks.said("user", text)], stream=True))
    assert (lines[0].message.thinking, lines[-1].prompt_eval_count) == ("Try [1].", 500)
    return "".join(each.message.content for each in lines)


def anthropic_after_a_call(url, key, text):
    body = talks.body("messages", "When?", Round([("a", "clock")], [("a", "Noon.")]))
    body["max_tokens"] = 99
    body["messages"][-1]["content"].append({"type": "text", "text": text})
    with (
        anthropic.Anthropic(base_url=url, api_key=key) as client,
        client.messages.stream(**body) as stream,
    ):
        return stream.get_final_text()


@pytest.mark.parametrize(
    "ask",
    [
        openai_whole,
        openai_events,
        openai_helper,
        ollama_whole,
        ollama_lines,
        anthropic_after_a_call,
    ],
)
def test_a_client_gets_its_own_labels_and_the_usage_is_counted(proxy, ask):
    ask(proxy.url, ask.__name__, prompt("Cx", "Y"))  # labels need a prefix that is seen to recur
    before = metric(proxy, "reported_cached_tokens_total")
    assert ask(proxy.url, ask.__name__, prompt(*"ABC")) == EXPECTED.format(3)
    assert ask(proxy.url, ask.__name__, prompt(*"CAB")) == EXPECTED.format(1)
    sent = json.dumps(proxy.upstream.seen[-1][1])
    assert re.findall(r'id=\\"\d{6}\\">Passage (.)', sent) == list("ABC")
    assert metric(proxy, "reported_cached_tokens_total") - before == 2 * 448

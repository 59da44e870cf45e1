"""A stand-in for Claude, which binds each thinking block to all that precedes it."""

import hashlib
import json

import pytest

from tests.proxy.scripted import MESSAGES, ask
from tests.proxy.shapes import A, B, chat, webui
from tests.standin import event
from weaver.rewrite import rendering
from weaver.rewrite.rewriter import Rewriter

BETA = "thinking-binding-controls-2026-08-01"
ANN = {"X-Api-Key": "ann", "anthropic-beta": "the-clients-own"}
STALE = (
    "messages.1.content.0: Invalid `signature` in `thinking` block. The block is bound to a"
    " different conversation. Remove the block, or set"
    ' `thinking.block_binding.prefix_mismatch_behavior` to "drop_block".'
)


def signature(body, messages):
    prefix = json.dumps([body.get("system"), body.get("tools"), messages], sort_keys=True)
    return hashlib.sha256(prefix.encode()).hexdigest()


def stale_blocks(body):
    return [
        block
        for index, message in enumerate(body["messages"])
        if isinstance(message["content"], list)
        for block in message["content"]
        if block.get("signature") not in (None, signature(body, body["messages"][:index]))
    ]


def refusal(message):
    return 400, {"type": "error", "error": {"type": "invalid_request_error", "message": message}}


def claude(tried):
    body = tried.body
    binding = body["thinking"].get("block_binding")
    betas = tried.headers.get("anthropic-beta", "").split(",")
    if binding and (BETA not in betas or body["thinking"]["type"] == "disabled"):
        return refusal("thinking.block_binding: Extra inputs are not permitted")
    if stale_blocks(body) and binding != {"prefix_mismatch_behavior": "drop_block"}:
        return refusal(STALE)
    signed = signature(body, body["messages"])
    content = [{"type": "thinking", "thinking": "Hm.", "signature": signed}]
    content.append({"type": "text", "text": "So."})
    if not body["stream"]:
        return 200, {"content": content}
    starts = (event("content_block_start", index=n, content_block=content[n]) for n in (0, 1))
    return 200, b"".join([event("message_start", message={}), *starts, event("message_stop")])


class Conversation:
    """Its first turn is rewritten, and then signed."""

    def __init__(self, client, upstream, stream):
        upstream.answer = claude
        self.client = client
        self.upstream = upstream
        self.headers = ANN
        self.body = chat(max_tokens=999, thinking={"type": "adaptive"}, stream=stream)
        self.say(webui([A, B]))
        self.body["messages"] = []
        (tried,) = self.say(webui([B, A], question="How?"))
        assert tried.body["messages"][0] != self.body["messages"][0]

    def say(self, text):
        """Return the tries that it took."""
        messages = self.body["messages"]
        messages.append({"role": "user", "content": text})
        reply = ask(self.client, self.upstream, self.body, self.headers, MESSAGES)
        assert reply.status_code == 200, reply.text
        if self.body["stream"]:
            lines = [line for line in reply.text.splitlines() if "content_block_start" in line]
            content = [json.loads(line[5:])["content_block"] for line in lines[1::2]]
        else:
            content = reply.json()["content"]
        messages.append({"role": "assistant", "content": content})
        return reply.tries


@pytest.fixture(params=["whole", "streamed"])
def talk(request, connect, upstream, tmp_path, clock):
    client = connect(upstream.url, off_file=tmp_path / "off")
    return Conversation(client, upstream, stream=request.param == "streamed")


def keeps_its_thinking(tries):
    (tried,) = tries
    return not stale_blocks(tried.body) and "block_binding" not in tried.body["thinking"]


@pytest.mark.parametrize("text", ["And?", "What does [2] say?", webui([A, B], question="[1]?")])
def test_the_history_is_repeated_whatever_the_user_says(talk, text):
    assert keeps_its_thinking(talk.say(text))
    assert keeps_its_thinking(talk.say("And then?"))


@pytest.mark.parametrize("switch", ["header", "file"])
def test_and_while_weaver_is_off_and_after_that(talk, switch, tmp_path, clock):
    if switch == "header":
        talk.headers = ANN | {"X-Weaver": "off"}
    else:
        (tmp_path / "off").touch()
    clock.now += 1
    tries = talk.say(webui([B, A], question="When?"))
    assert keeps_its_thinking(tries)
    assert tries[0].body["messages"][2] == talk.body["messages"][2]
    talk.headers = ANN
    (tmp_path / "off").unlink(missing_ok=True)
    clock.now += 1
    assert keeps_its_thinking(talk.say(webui([A, B], question="Where?")))


@pytest.mark.parametrize("change", ["key", "model", "restart", "shadow", "limit", "schema"])
def test_a_rewrite_that_cannot_be_repeated_gets_the_remedy(talk, connect, change):
    if change == "key":
        talk.headers = ANN | {"X-Api-Key": "rotated"}
    elif change == "model":
        talk.body["model"] = "other"
    elif change == "limit":
        talk.body["max_tokens"] = 5
    elif change == "schema":
        talk.body["output_config"] = {"format": {"type": "json_schema"}}
    else:
        talk.client = connect(talk.upstream.url, shadow=change == "shadow")
    last = talk.say("And?")[-1]
    assert last.headers["anthropic-beta"] == f"the-clients-own,{BETA}"
    assert last.body["messages"] == talk.body["messages"][:-1]
    (later,) = talk.say(webui([B, A], question="When?"))
    assert later.body["thinking"] == last.body["thinking"]
    assert talk.client.counted("errors") == 0


def test_the_remedy_pauses_no_other_conversation(talk, connect):
    talk.client = connect(talk.upstream.url)
    talk.say(webui([B, A], question="When?"))
    Conversation(talk.client, talk.upstream, stream=False)


def test_with_thinking_disabled_the_stale_blocks_are_dropped_whole(talk, connect):
    talk.client = connect(talk.upstream.url)
    talk.body["thinking"] = {"type": "disabled"}
    answer = talk.say("And?")[-1].body["messages"][1]
    assert answer["content"] == [{"type": "text", "text": "So."}]


@pytest.mark.parametrize("cause", ["too many turns", "a fault in reading", "a fault in a step"])
def test_a_history_that_weaver_can_no_longer_read_gets_it_too(talk, monkeypatch, cause):
    if cause == "too many turns":
        monkeypatch.setattr(rendering, "MAX_TURNS", 2)
    else:
        step = "read" if cause == "a fault in reading" else "rewrite"
        monkeypatch.setattr(Rewriter, step, lambda *_: 1 / 0)
    talk.say("And?")
    talk.say("And then?")


def test_a_refusal_for_another_cause_gets_no_remedy(talk):
    talk.upstream.answer = lambda _: refusal("prompt is too long")
    talk.body["messages"].append({"role": "user", "content": "And?"})
    reply = ask(talk.client, talk.upstream, talk.body, ANN, MESSAGES)
    assert (reply.status_code, "too long" in reply.text) == (400, True)
    assert [tried.body["thinking"] for tried in reply.tries] == [{"type": "adaptive"}] * 2

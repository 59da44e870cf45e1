"""An upstream that answers as a test says, and keeps each try that a client's request led to."""

import json
import re
from contextlib import contextmanager
from types import SimpleNamespace

from tests import standin
from tests.standin import DONE, event, words

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
ACME = {"X-Tenant-ID": "acme"}


class Handler(standin.Handler):
    def do_POST(self):
        if self.path == "/tokenize":
            super().do_POST()
            return
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        tried = SimpleNamespace(raw=raw, body=json.loads(raw), headers=self.headers)
        self.server.tries.append(tried)
        self.reply(*self.server.answer(tried))


@contextmanager
def upstream():
    """It passes for vLLM, and so takes a salt. Its `answer` takes a try, and returns a route."""
    with standin.serving(standin.vllm() | {"/health": (200, {})}) as server:
        server.RequestHandlerClass = Handler
        server.tries = []
        server.answer = lambda tried: said(tried, "Yes")
        yield server


def ask(client, server, body, headers=ACME, path=CHAT):
    """Return the reply. Its `tries` are what the upstream got for it."""
    server.tries.clear()
    raw = body if isinstance(body, bytes) else json.dumps(body).encode()
    reply = client.post(path, content=raw, headers=headers)
    reply.tries = server.tries.copy()
    return reply


def said(tried, text):
    """Answer a chat request. A stream has an event for every three characters."""
    if not tried.body.get("stream"):
        return 200, {"choices": [{"index": 0, "message": {"content": text}}]}
    events = [words(text[at : at + 3]) for at in range(0, len(text), 3)]
    if "stream_options" in tried.body:
        events.append(event(choices=[], usage={"prompt_tokens": 300}))
    return 200, b"".join(events) + DONE


def heard(reply):
    if reply.headers["Content-Type"] == "application/json":
        return reply.json()["choices"][0]["message"]["content"]
    events = map(json.loads, re.findall(r"^data: (\{.*)", reply.text, re.MULTILINE))
    return "".join(each["choices"][0]["delta"]["content"] for each in events)


def label_on(name, body):
    """Return the label that the model sees on one of `webui`'s passages."""
    return re.search(rf'id=\\"(\d+)\\" name=\\"notes.md\\">Passage {name}', json.dumps(body))[1]


def unsalted(body):
    return {name: value for name, value in body.items() if name != "cache_salt"}

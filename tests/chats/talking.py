"""Chat applications that drop their old documents, and a scripted model on four wire formats."""

import json
import random
import re
from itertools import count

import httpx

from tests.learning.prose import paragraph
from tests.rewrite.driver import WIRES, turns_of
from tests.standin import DONE, event
from weaver.adapters.client import Middleware

PATHS = {
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
    "ollama": "/api/chat",
}
RULES = "Answer from the documents."
_rng = random.Random(7)
DOCS = {name: f"{name}{name}{name} {paragraph(_rng, 8)}" for name in "ABCDEFGHIJKLMNOP"}
_numbers = count()


def plain(texts):
    return "\n".join(f"<doc>{text}</doc>" for text in texts)


def numbered(texts):
    rows = (f'<src n="{n}" name="{text[0]}.md">{text}</src>' for n, text in enumerate(texts, 1))
    return "\n".join(rows)


LAYOUTS = {
    "system": lambda found, asked: (f"{RULES}\n{found}\nBe brief.", [("user", asked)]),
    "user": lambda found, asked: (RULES, [("user", f"Context:\n{found}\nQuestion: {asked}")]),
    "question first": lambda found, asked: (RULES, [("user", f"{asked}\n\n{found}")]),
    "asked twice": lambda found, asked: (RULES, [("user", f"Q: {asked}\n{found}\nQ: {asked}")]),
    "own message": lambda found, asked: (RULES, [("user", f"Found:\n{found}"), ("user", asked)]),
}


def body_of(wire, system, turns):
    messages = [{"role": role, "content": text} for role, text in turns]
    if wire == "responses":
        return {"model": "m", "instructions": system, "input": messages, "store": False}
    if wire == "messages":
        return {"model": "m", "system": system, "messages": messages, "max_tokens": 200}
    return {"model": "m", "messages": [{"role": "system", "content": system}, *messages]}


def reply_of(wire, text, stream, usage=(None, None)):
    """Return a reply's content type and its bytes. A stream has an event for three characters."""
    pieces = [text[at : at + 3] for at in range(0, len(text), 3)]
    counts = {"prompt_tokens": usage[0], "prompt_tokens_details": {"cached_tokens": usage[1]}}
    whole = {
        "chat": {"choices": [{"index": 0, "message": {"content": text}}], "usage": counts},
        "responses": {
            "output": [{"type": "message", "content": [{"type": "output_text", "text": text}]}]
        },
        "messages": {"content": [{"type": "text", "text": text}]},
        "ollama": {"message": {"content": text}, "done": True},
    }[wire]
    if not stream:
        return "application/json", json.dumps(whole).encode()
    if wire == "ollama":
        rows = [*({"message": {"content": each}} for each in pieces), {"done": True}]
        return "application/x-ndjson", "".join(f"{json.dumps(row)}\n" for row in rows).encode()
    place = {"output_index": 0, "content_index": 0}
    events = {
        "chat": [*(event(choices=[{"index": 0, "delta": {"content": p}}]) for p in pieces), DONE],
        "responses": [
            *(event("response.output_text.delta", delta=each, **place) for each in pieces),
            event("response.completed", response=whole),
        ],
        "messages": [
            *(event("content_block_delta", index=0, delta={"text": each}) for each in pieces),
            event("message_stop"),
        ],
    }[wire]
    return "text/event-stream", b"".join(events)


def heard(wire, response):
    if response.headers["content-type"] == "application/json":
        pieces = WIRES[wire].pieces(response.json())
    else:
        events = map(json.loads, re.findall(r"^(?:data: )?(\{.*)", response.text, re.MULTILINE))
        pieces = [piece for each in events for piece in WIRES[wire].event(each).pieces]
    return "".join(piece.holder[piece.field] for piece in pieces)


class Model:
    """`prompts` has what it was sent, as roles and texts. `says` takes the last, joined."""

    def __init__(self):
        self.bodies, self.prompts, self.answers = [], [], []
        self.says = lambda _: f"Answer {next(_numbers)}. " + "So it is said. " * 30
        self.refuses = lambda _: False
        self.usage = lambda: (None, None)

    @property
    def prompt(self):
        return "\n".join(text for _, text in self.prompts[-1])

    def has(self, names):
        """Return those of the documents that the last prompt has whole, each as often as it has."""
        return "".join(name * self.prompt.count(DOCS[name]) for name in names)

    def extends(self):
        last = [*self.prompts[-2], ("assistant", self.answers[-2])]
        return self.prompts[-1][: len(last)] == last

    def __call__(self, request):
        wire = next(name for name, path in PATHS.items() if request.url.path == path)
        status, kind, raw = self.reply(wire, json.loads(request.content))
        return httpx.Response(status, headers={"content-type": kind}, stream=httpx.ByteStream(raw))

    def reply(self, wire, body):
        self.bodies.append(body)
        self.prompts.append(turns_of(wire, body))
        if self.refuses(self.prompt):
            return 400, "application/json", b'{"error": {"message": "too long"}}'
        self.answers.append(self.says(self.prompt))
        return 200, *reply_of(wire, self.answers[-1], body.get("stream"), self.usage())

    def label(self, name):
        return re.search(rf'n="(\d+)"[^>]*>{name * 3} ', self.prompt)[1]


class Worker:
    """A `Middleware` before a model, with no socket between them."""

    def __init__(self, model=None, **settings):
        self.model = model or Model()
        settings = {"tag": ["doc", "src@n"], "layout": "append_only", **settings}
        self.middleware = Middleware(**settings)
        transport = httpx.MockTransport(self.model)
        self.client = self.middleware.wrap(httpx.Client(base_url="http://m", transport=transport))

    def close(self):
        errors = self.middleware.stats().errors
        self.middleware.close()
        assert errors == 0


class Chat:
    """`history` has the bare questions and their answers."""

    def __init__(self, worker, layout="user", wire="chat", write=plain, headers=None, **fields):
        self.worker, self.wire, self.headers = worker, wire, headers or {}
        self.layout, self.write = LAYOUTS[layout], write
        self.fields = {"user": "ann", **fields}
        self.history = []

    def ask(self, names, question=None):
        """Take the documents' names, or their texts."""
        question = question or f"What of {len(self.history) // 2}?"
        system, turns = self.layout(self.write([DOCS.get(n, n) for n in names]), question)
        self.body = body_of(self.wire, system, [*self.history, *turns]) | self.fields
        response = self.worker.client.post(PATHS[self.wire], json=self.body, headers=self.headers)
        assert response.status_code == 200
        self.verdict = response.headers["x-weaver"].partition("chat=")[2].partition(";")[0]
        answer = heard(self.wire, response)
        self.history += ("user", question), ("assistant", answer)
        return answer

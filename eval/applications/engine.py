"""A scripted model with a simulated prefix cache, and a tap that counts what an engine reports.

Four characters count as a token. Full blocks of 16 tokens are cached, those of the reply too, and
the least recently used are evicted.
"""

import contextlib
import json
import re
import threading
import uuid
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate, takewhile
from typing import Any

import httpx

Json = dict[str, Any]
CHARS, BLOCK, CAPACITY = 4, 16, 400_000
DIRECT, PROXIED = "direct", "proxied"
CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
OPENING = 80
"""Characters by which the model knows the passage that it is to cite."""


class Scripted:
    """It searches for `question`, or repeats it when asked to reword it. Then it cites `cites`."""

    def __init__(self) -> None:
        self.question = ""
        self.cites = ""
        self.prompts = {DIRECT: "", PROXIED: ""}
        self._caches = {arm: OrderedDict[int, None]() for arm in self.prompts}

    def __call__(self, route: str, body: Json) -> Json:
        arm = body["cache_salt"].partition("-")[0]
        messages = body["messages"] if route == CHAT else _messages(body)
        prompt = json.dumps(body.get("tools", [])) + "".join(map(_rendered, messages))
        self.prompts[arm] = prompt
        message = self._reply(body, prompt)
        cached = _serve(self._caches[arm], prompt, _rendered(message))
        write = _completion if route == CHAT else _response
        reply = write(message, len(prompt) // CHARS, cached)
        return {"id": "scripted", "model": body["model"], **reply}

    def _reply(self, body: Json, prompt: str) -> Json:
        if body.get("tools") and not any(m["role"] == "tool" for m in body["messages"]):
            name = body["tools"][0]["function"]["name"]
            function = {"name": name, "arguments": json.dumps({"query": self.question})}
            call = {"id": f"call_{uuid.uuid4().hex[:12]}", "type": "function", "function": function}
            return {"role": "assistant", "content": None, "tool_calls": [call]}
        return {"role": "assistant", "content": self._answer(prompt)}

    def _answer(self, prompt: str) -> str:
        if prompt.rstrip().endswith("Standalone question:"):
            return self.question
        fields = re.findall(r"<(\w+)>\n\{", prompt.partition("Output format")[2])
        if fields:  # DSPy wants each of these
            return "".join(f"<{name}>\nIt says so.\n</{name}>\n" for name in dict.fromkeys(fields))
        before, found, _ = prompt.partition(self.cites[:OPENING])
        labels = re.findall(r"Source (\w+):\n", before)
        return f"It says so [{labels[-1]}]." if found and labels else "It says so."


def _messages(body: Json) -> list[Json]:
    """Of a request to the Responses API, whose items are all messages."""
    rules = [{"role": "system", "content": body["instructions"]}] if "instructions" in body else []
    return [*rules, *body["input"]]


def _completion(message: Json, tokens: int, cached: int) -> Json:
    reason = "tool_calls" if "tool_calls" in message else "stop"
    usage = {"prompt_tokens": tokens, "completion_tokens": 1, "total_tokens": tokens + 1}
    return {
        "object": "chat.completion",
        "created": 0,
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": {**usage, "prompt_tokens_details": {"cached_tokens": cached}},
    }


def _response(message: Json, tokens: int, cached: int) -> Json:
    content = [{"type": "output_text", "text": message["content"], "annotations": []}]
    usage = {"input_tokens": tokens, "output_tokens": 1, "total_tokens": tokens + 1}
    return {
        "object": "response",
        "status": "completed",
        "output": [{"type": "message", "role": "assistant", "content": content}],
        "usage": {**usage, "input_tokens_details": {"cached_tokens": cached}},
    }


def _rendered(message: Json) -> str:
    content = message.get("content") or ""
    text = content if isinstance(content, str) else "\n".join(part["text"] for part in content)
    calls = "".join(json.dumps(call["function"]) for call in message.get("tool_calls") or ())
    return f"<{message['role']}>{text}{calls}\n"


def _blocks(text: str) -> list[int]:
    size = CHARS * BLOCK
    parts = (text[end - size : end] for end in range(size, len(text) + 1, size))
    return list(accumulate(parts, lambda key, part: hash((key, part)), initial=0))[1:]


def _serve(cache: OrderedDict[int, None], prompt: str, reply: str) -> int:
    """Return the prompt's cached tokens."""
    hits = len(list(takewhile(cache.__contains__, _blocks(prompt))))
    for key in reversed(_blocks(prompt + reply)):
        cache[key] = None
        cache.move_to_end(key)
    while len(cache) > CAPACITY // BLOCK:
        cache.popitem(last=False)
    return hits * BLOCK


def model_of(client: httpx.Client, engine: str) -> str:
    return str(client.get(f"{engine}/v1/models").raise_for_status().json()["data"][0]["id"])


class Tap:
    """Sends each request to the engine and to the proxy, and returns the proxy's reply.

    A `cache_salt` for each arm keeps their caches apart, and apart from earlier runs'.
    Answers are cut to `limit` tokens.
    """

    def __init__(self, client: httpx.Client, engine: str, proxy: str, limit: int | None) -> None:
        self.requests = 0
        self.tokens = Counter[str]()
        self.cached = Counter[str]()
        self._client = client
        self._urls = {DIRECT: engine, PROXIED: proxy}
        self._limit = limit
        self._run = uuid.uuid4().hex

    def __call__(self, route: str, body: Json) -> Json:
        self.requests += 1
        if self._limit:
            body = body | {"max_tokens" if route == CHAT else "max_output_tokens": self._limit}
        self._send(DIRECT, route, body)
        return self._send(PROXIED, route, body)

    def _send(self, arm: str, route: str, body: Json) -> Json:
        salted = body | {"cache_salt": f"{arm}-{self._run}"}
        response = self._client.post(self._urls[arm] + route, json=salted)
        reply: Json = response.raise_for_status().json()
        name = "prompt_tokens" if route == CHAT else "input_tokens"
        details = reply["usage"].get(f"{name}_details") or {}
        self.tokens[arm] += reply["usage"][name]
        self.cached[arm] += details.get("cached_tokens") or 0
        return reply


@contextlib.contextmanager
def listening(answer: Callable[[str, Json], Json]) -> Iterator[str]:
    """Serve on loopback until the block ends, and give the URL."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            self.send_error(404)

        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path not in (CHAT, RESPONSES):
                self.send_error(404)
                return
            reply = json.dumps(answer(self.path, json.loads(body))).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, format: str, *args: Any) -> None:
            """Keep the output for the results."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()

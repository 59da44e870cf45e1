"""Times each turn of ten-turn chats on a real vLLM, directly and with `--layout append_only`.

    python -m eval.chats TRACE CORPUS --engine URL

The applications are LlamaIndex's context chat engine, and Open WebUI with a knowledge base. The
clock stands between the application and the proxy or the engine. It makes every answer as long as
asked, and answers Open WebUI's requests for titles and queries itself.
"""

import argparse
import contextlib
import json
import statistics
import sys
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from eval import arguments
from eval.applications.data import Data, load
from eval.applications.engine import CHAT, listening, model_of
from eval.applications.frameworks import Setup, llamaindex_model, llamaindex_retriever
from eval.headline.clients import Stream
from eval.webui import app
from eval.webui.model import SIDE_REPLY
from weaver.formats.usage import Counts

TURNS = 10
MODEL = "chat"
Json = dict[str, Any]
Talk = Callable[[Sequence[str]], None]


class Timed(NamedTuple):
    first_token: float
    whole: float
    usage: Counts
    verdict: str


class Clock:
    """Passes an application's chat requests on to `url`."""

    def __init__(self, client: httpx.Client, engine: str, answer_tokens: int) -> None:
        self.url = engine
        self.salt = ""
        self.turns: list[Timed] = []
        self._client = client
        model = model_of(client, engine)
        self._fields = {"model": model, "temperature": 0, "stream": True}
        self._fields |= {"min_tokens": answer_tokens, "max_tokens": answer_tokens}
        self._fields |= {"stream_options": {"include_usage": True}}

    def __call__(self, _path: str, body: Json) -> Json:
        is_side = body["messages"][-1]["content"].startswith("### Task:") and not body["stream"]
        text = json.dumps(SIDE_REPLY) if is_side else self._timed(body)
        choice = {"index": 0, "message": {"role": "assistant", "content": text}}
        head = {"id": "chat", "object": "chat.completion", "created": 0, "model": MODEL}
        return head | {"choices": [choice | {"finish_reason": "stop"}]}

    def _timed(self, body: Json) -> str:
        body = body | self._fields | {"cache_salt": self.salt}
        stream = Stream()
        with self._client.stream("POST", self.url + CHAT, json=body) as response:
            for line in response.raise_for_status().iter_lines():
                stream.feed(line)
        verdict = response.headers.get("x-weaver", "").partition("chat=")[2]
        self.turns.append(Timed(stream.times[0], stream.times[-1], stream.usage, verdict))
        return stream.text


@contextlib.contextmanager
def llamaindex(url: str, data: Data) -> Iterator[Talk]:
    """It has each turn's three passages in the system prompt."""
    from llama_index.core.chat_engine import ContextChatEngine

    setup = Setup(f"{url}/v1", MODEL, data.top(3))
    model = llamaindex_model(setup)
    model.timeout = 600
    model.additional_kwargs = {"user": "reader"}

    def talk(questions: Sequence[str]) -> None:
        engine = ContextChatEngine.from_defaults(llamaindex_retriever(setup), llm=model)
        for question in questions:
            engine.chat(question)

    yield talk


@contextlib.contextmanager
def open_webui(url: str, data: Data) -> Iterator[Talk]:
    """A small model calls no tool, so its function calling is `legacy`: it searches by itself."""
    texts: dict[str, dict[str, None]] = defaultdict(dict)
    for question in data.questions:
        for passage in data.search(question):
            texts[passage["source"]][passage["text"]] = None
    with app.started(url) as webui:
        files = {name: "\n\n".join(each) for name, each in texts.items()}
        webui.add_knowledge(files, [MODEL], {"function_calling": "legacy"})
        webui.connect(url, [MODEL])

        def talk(questions: Sequence[str]) -> None:
            reply = None
            for question in questions:
                reply = webui.ask(MODEL, question, [], reply)

        yield talk


APPLICATIONS = {
    "llamaindex": (llamaindex, ["--split", r"^file_path:|(?P<end>^-{20}$)"]),
    "open-webui": (open_webui, ["--public-documents"]),
}


def chats_of(trace: Path, count: int) -> list[list[str]]:
    """Join the trace's dialogues about one file, until each chat is long enough."""
    sessions: dict[str, list[Json]] = defaultdict(list)
    for row in map(json.loads, trace.read_bytes().splitlines()):
        sessions[row["session"]].append(row)
    by_file: dict[str, list[str]] = defaultdict(list)
    for rows in sessions.values():
        by_file[rows[0]["gold"][0].partition("#")[0]] += (row["query"].strip() for row in rows)
    return [each[:TURNS] for each in by_file.values() if len(each) >= TURNS][:count]


def table(arms: dict[str, list[Timed]]) -> Iterator[str]:
    columns = "first token, s", "whole answer, s", "prompt's tokens", "computed"
    yield f"| turn | {' | '.join(columns)} |\n{'|---' * 5}|"
    for turn in [*range(TURNS), None]:
        rows = [_means(each if turn is None else each[turn::TURNS]) for each in arms.values()]
        cells = (" → ".join(column) for column in zip(*rows, strict=True))
        yield f"| {'mean' if turn is None else turn + 1} | {' | '.join(cells)} |"


def _means(turns: Sequence[Timed]) -> list[str]:
    lengths = [each.usage.prompt or 0 for each in turns]
    cached = [each.usage.cached or 0 for each in turns]
    return [
        f"{statistics.mean(each.first_token for each in turns):.2f}",
        f"{statistics.mean(each.whole for each in turns):.1f}",
        f"{statistics.mean(lengths):.0f}",
        f"{statistics.mean(lengths) - statistics.mean(cached):.0f}",
    ]


def run(args: argparse.Namespace) -> None:
    chats = chats_of(args.trace, args.chats)
    found = load(args.trace, args.corpus, sys.maxsize).found
    data = Data([question for chat in chats for question in chat], found)
    for name in args.application or APPLICATIONS:
        application, options = APPLICATIONS[name]
        weaver = [sys.executable, "-m", "weaver", "serve", f"--upstream={args.engine}", *options]
        with contextlib.ExitStack() as stack:
            clock = Clock(stack.enter_context(httpx.Client(timeout=600)), args.engine, args.tokens)
            proxy = stack.enter_context(app.serving([*weaver, "--layout=append_only"]))
            talk = stack.enter_context(application(stack.enter_context(listening(clock)), data))
            arms: dict[str, list[Timed]] = {args.engine: [], proxy: []}
            salts = {url: uuid.uuid4().hex for url in arms}
            for chat in chats:
                for url, turns in arms.items():
                    clock.url, clock.salt, clock.turns = url, salts[url], turns
                    talk(chat)
        print(f"\n{name}: the mean of {len(chats)} chat(s), direct → through weaver\n")
        print("\n".join(table(arms)))
        print("\nWeaver's turns:", *(each.verdict or "-" for each in arms[proxy]), flush=True)


def main(given: Sequence[str] | None = None) -> None:
    parser = arguments.with_texts(__doc__, "http://127.0.0.1:8000")
    parser.add_argument("--chats", type=arguments.positive, default=1, help="by default, 1")
    parser.add_argument("--tokens", type=arguments.positive, default=200, help="in each answer")
    parser.add_argument("--application", choices=APPLICATIONS, action="append")
    arguments.run(parser, run, given)


if __name__ == "__main__":
    main()

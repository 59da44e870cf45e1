"""Writes what weaver does with some traces into a folder, one file for each case.

`eval.regression` runs this script on two revisions. So it uses only the public interface, and
imports nothing from `eval`.
"""

import contextlib
import dataclasses
import io
import json
import logging
import random
import re
import sys
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import product
from pathlib import Path
from typing import Any

from starlette.testclient import TestClient

from weaver import Chunk, Weaver
from weaver.cli import main
from weaver.prompt import PromptBuilder
from weaver.proxy import create_app

Cases = Iterator[tuple[str, object]]
Rows = list[dict[str, Any]]

POLICIES = "retrieval", "sorted", "greedy", "best", "oracle"
BOTH = [f"--policy {policy} --bridge {ratio}" for policy in POLICIES for ratio in (0, 1)]
BOTH += "--bridge 4 --window-tokens 4000", "--batch", "--pin 1 --bridge 1 --cache-tokens 40000"
REPLAYS = "--sweep --policy best", "--replicas 3 --bridge 1 --policy best"
HOSTED = "--engine anthropic --bridge 1", "--engine openai", "--engine deepseek --policy best"
KEY = "a key that both revisions have"
REQUESTS = 300
"""For the library, the builder and the proxy."""


def command(*arguments: str) -> str:
    sys.argv = ["weaver", *arguments]
    out = io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(io.StringIO()):
        try:
            main()
        except SystemExit as stop:
            if stop.code:
                raise
    return out.getvalue()


def commands(trace: Path) -> Cases:
    files = str(trace), "--corpus", str(trace.with_name("corpus.jsonl"))
    for options in BOTH:
        yield f"plan {options}", command("plan", *files, *options.split())
    for options in (*BOTH, *REPLAYS, *HOSTED):
        report = json.loads(command("replay", *files, "--json", *options.split()))
        for outcome in report["policies"].values():
            del outcome["planner_microseconds"]  # the one figure that is a time
        yield f"replay {options}", report


def library(rows: Rows) -> Cases:
    """Plan, and then record, observe, cancel and forget at random."""
    for engine, bridge, replicas in product(("", "anthropic", "gemini"), (0, 2), (1, 3)):
        weaver = Weaver(engine=engine, bridge=bridge, replicas=replicas, cache_tokens=60_000)
        rng, plans, seen = random.Random(0), [], []
        for row in rows:
            items = [Chunk(f"{c} {rng.random() < 0.02}", c, 400) for c in row["chunks"]]
            plans.append(plan := weaver.plan(items, scope=rng.random() < 0.1, allow=True))
            seen.append((plan.order, plan.cached_tokens, plan.replica, plan.breakpoints))
            weaver.record(plan)
            earlier, chance = rng.choice(plans[-4:]), rng.random()
            if chance < 0.1:
                weaver.cancel(earlier)
            elif chance < 0.15:
                weaver.forget(id=rng.choice(row["chunks"]))
            elif chance < 0.6:
                weaver.observe(earlier, earlier.cached_tokens * (chance < 0.55))
        batch = weaver.plan_batch([Chunk(id=c) for c in row["chunks"]] for row in rows)
        seen += [([key, *p.order], p.cached_tokens, p.replica, []) for key, p in batch.items()]
        yield f"library {engine} {bridge} {replicas}", [seen, dataclasses.asdict(weaver.stats())]


def builder(rows: Rows) -> Cases:
    layouts: Any = "chunks_first", "history_first", "append_only"
    for engine, layout in product(("", "anthropic", "openai", "gemini"), layouts):
        weaver = Weaver(engine=engine, bridge=1, salt_key=KEY, min_cached_tokens=256)
        build, histories, sent = PromptBuilder(weaver, layout=layout).build, dict[str, Any](), []
        for row in rows:
            past = histories.get(row["session"], [])[-6:]
            prompt = build(row["texts"], row["query"], history=past, scope="acme", allow=True)
            weaver.record(prompt.plan)
            histories[row["session"]] = prompt.history("So.")
            sent.append((prompt.request, prompt.plan.cached_tokens))
        yield f"builder {engine} {layout}", sent


class Upstream(BaseHTTPRequestHandler):
    """Keeps the body, and cites the last label that it sees, among numbers that are no labels."""

    body = ""

    def do_GET(self) -> None:
        self.send_error(404)

    def do_POST(self) -> None:
        Upstream.body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        stream = json.loads(self.body)["stream"]
        label = ["1", *re.findall(r'(?:id=\\"|ID: )(\d+)', self.body)][-1]
        texts = [f"So [{label[:3]}", f"{label[3:]}], `2` and 1.25 V"]
        events: Rows
        if self.path.endswith("messages"):
            usage = {"input_tokens": 9, "cache_read_input_tokens": 64}
            whole: dict[str, Any] = {"content": [{"type": "text", "text": "".join(texts)}]}
            events = [{"type": "message_start", "message": {"usage": usage}}]
            events += [
                {"type": "content_block_delta", "index": 0, "delta": {"text": t}} for t in texts
            ]
            events += [{"type": "message_stop"}]
        else:
            chat = self.path.endswith("chat/completions")
            usage = {"prompt_tokens": 900, "prompt_cache_hit_tokens": 64}
            said = "".join(texts)
            whole = {"choices": [{"message": {"content": said}} if chat else {"text": said}]}
            events = [
                {"choices": [{"delta": {"content": t}} if chat else {"text": t}]} for t in texts
            ]
            events += [{"choices": [], "usage": usage}]
        lines = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if stream else "application/json")
        self.end_headers()
        self.wfile.write((lines if stream else json.dumps(whole | {"usage": usage})).encode())

    def log_message(self, *_: Any) -> None: ...


def shaped(shape: str, texts: list[str]) -> str:
    if shape == "open-webui":
        sources = (f'<source id="{n}">{text}</source>' for n, text in enumerate(texts, 1))
        return f"<context>{''.join(sources)}</context>"
    if shape == "ragflow":
        return "\n------\n".join(f"ID: {n}\n└── Content:\n{text}" for n, text in enumerate(texts))
    return "\n".join(f"<doc>{text}</doc>" if shape == "tagged" else text for text in texts)


def proxy(rows: Rows, url: str) -> Cases:
    routes = "chat/completions", "completions", "messages"
    shapes = "tagged", "open-webui", "ragflow", "listed"
    for route, shape, references in product(routes, shapes, (False, True)):
        seen, histories = list[str](), dict[str, Rows]()
        application = create_app(url, tag="doc", references=references, relabel=True, salt_key=KEY)
        with TestClient(application) as client:
            for number, row in enumerate(rows):
                turns = histories.setdefault(row["session"], [])
                text = f"{shaped(shape, row['texts'])}\n\n{row['query']}"
                turns.append({"role": "user", "content": text})
                body = {"prompt": text} if route == "completions" else {"messages": turns[-5:]}
                own = {"weaver": {"chunks": row["texts"]}} if shape == "listed" else {}
                tenant = {"X-Tenant-ID": "acme"} if number % 5 == 0 else {}
                sent = {"model": "m", "stream": number % 2 == 0, **body, **own}
                reply = client.post(f"/v1/{route}", json=sent, headers=tenant)
                seen += Upstream.body, reply.text
                turns.append({"role": "assistant", "content": "So [1]."})
            figures = client.get("/metrics").text.splitlines()
        seen += (line for line in figures if line.startswith("weaver_") and "_total" in line)
        yield f"proxy {route.replace('/', ' ')} {shape} {references}", seen


def cases(trace: Path, url: str) -> Cases:
    rows, corpus = (
        [json.loads(line) for line in path.read_text("utf-8").splitlines()]
        for path in (trace, trace.with_name("corpus.jsonl"))
    )
    yield from library(rows[: 4 * REQUESTS])
    if "text" in corpus[0]:
        texts = {chunk["id"]: chunk["text"] for chunk in corpus}
        some = [
            {"session": row["id"], **row, "texts": [texts[chunk] for chunk in row["chunks"]]}
            for row in rows[:REQUESTS]
        ]
        yield from builder(some)
        yield from proxy(some, url)
    yield from commands(trace)


if __name__ == "__main__":
    logging.disable()
    folder, *traces = map(Path, sys.argv[1:])
    with HTTPServer(("127.0.0.1", 0), Upstream) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for trace in traces:
            for name, output in cases(trace, f"http://127.0.0.1:{server.server_port}"):
                file = folder / f"{trace.parent.name} {trace.stem} {name}"
                file.write_text(json.dumps(output, indent=0), "utf-8")

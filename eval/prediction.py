"""Predicted against reported cached tokens: with KV events, with feedback alone, and with neither.

It starts vLLM itself, since it also resets its cache and restarts it. The three arms take turns,
each under a salt of its own, while a second client sends other prompts at random times.

For docs/results/benchmarks.md, each arm sent 200 SQuAD requests to a cache of 23,296 tokens.
"""

import contextlib
import json
import random
import secrets
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import httpx

from eval import arguments
from eval.workload import by_article
from weaver import Weaver
from weaver.engines.discovery import discover
from weaver.engines.protocol import EngineError, Usage
from weaver.engines.server import Server
from weaver.prompt import PromptBuilder
from weaver.rag.comparison import UNAFFECTED
from weaver.replay.readers import rows

ARMS = ("events", "feedback", "neither")
AFTER = 10
"""Requests after a reset or a restart that are counted apart too."""


@contextlib.contextmanager
def running(command: Sequence[str], url: str) -> Iterator[None]:
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdout=quiet, stderr=quiet) as process:
        try:
            while not healthy(url):
                if process.poll() is not None:
                    sys.exit(f"The server ended: {shlex.join(command)}")
                time.sleep(1)
            yield
        finally:
            process.terminate()


def healthy(url: str) -> bool:
    with contextlib.suppress(httpx.HTTPError):
        return httpx.get(f"{url}/health").is_success
    return False


def second_client(engine: Server, texts: list[str], pause: float, stop: threading.Event) -> None:
    rng = random.Random(0)
    while not stop.wait(rng.expovariate(1 / pause)):
        content = "\n".join([secrets.token_hex(4), *rng.sample(texts, rng.randint(1, 5))])
        with contextlib.suppress(EngineError):
            list(engine.stream([{"role": "user", "content": content}], max_tokens=1))


class Arm:
    def __init__(self, name: str, engine: Server, **settings: str) -> None:
        self.name, self._engine = name, engine
        own: dict[str, Any] = {"engine": engine.url, **settings}
        self.weaver = Weaver(**UNAFFECTED | own)
        self._builder = PromptBuilder(self.weaver, answer_tokens=1)
        self.errors: list[int] = []  # predicted less reported
        self.cached = self.sent = self.failed = 0

    def serve(self, question: str, found: list[str]) -> None:
        prompt = self._builder.build(found, question, scope=self.name)
        self.weaver.record(prompt.plan)
        try:
            salt = self.weaver.cache_salt(self.name)
            *_, usage = self._engine.stream(prompt.messages, max_tokens=1, cache_salt=salt)
        except EngineError:
            self.weaver.cancel(prompt.plan)
            self.failed += 1
            return
        if not isinstance(usage, Usage) or usage.cached_tokens is None:
            sys.exit("The server reported no cached tokens: add --enable-prompt-tokens-details.")
        if self.name != "neither":
            self.weaver.observe(prompt.plan, usage.cached_tokens)
        self.errors.append(prompt.plan.cached_tokens - usage.cached_tokens)
        self.cached += usage.cached_tokens
        self.sent += usage.prompt_tokens or 0


def table(arms: Sequence[Arm], block: int, breaks: Sequence[int]) -> str:
    lines = [
        "| arm | within a block | too high | too low | hit rate"
        f" | of {AFTER} after the reset | of {AFTER} after the restart | failed |",
        "|---" * 8 + "|",
    ]
    for arm in arms:
        close = [abs(error) <= block for error in arm.errors]
        high, low = (sum(sign * error > block for error in arm.errors) for sign in (1, -1))
        cells = [f"{fmean(close):.1%}", high, low, f"{arm.cached / arm.sent:.1%}"]
        cells += [*(sum(close[at : at + AFTER]) for at in breaks), arm.failed]
        lines.append(f"| {arm.name} | {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def main() -> None:
    parser = arguments.with_texts(__doc__)
    parser.add_argument("--serve", required=True, help="starts vLLM, with VLLM_SERVER_DEV_MODE=1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--requests", type=int, default=200, help="in each arm")
    parser.add_argument("-k", type=int, default=3)
    parser.add_argument("--pause", type=float, default=3, help="the second client's, in seconds")
    args = parser.parse_args()
    texts = {row["id"]: row["text"] for _, row in rows(args.corpus)}
    asked = [row for article in by_article(args.trace) for row in article][: args.requests]
    random.Random(0).shuffle(asked)
    reset, restart = len(asked) // 3, 2 * len(asked) // 3
    url, stop = f"http://127.0.0.1:{args.port}", threading.Event()

    def serve(some: Sequence[dict[str, str]]) -> None:
        for row in some:
            for arm in random.sample(arms, len(arms)):
                arm.serve(row["query"], [texts[chunk] for chunk in row["chunks"][: args.k]])
            print(f"\r{len(arms[0].errors)} requests", end="", file=sys.stderr, flush=True)

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback(stop.set)
        feed = {"kv_events": f"ipc://{folder}/events", "kv_replay": f"ipc://{folder}/replay"}
        config = {"enable_kv_cache_events": True, "publisher": "zmq"}
        config |= {"endpoint": feed["kv_events"], "replay_endpoint": feed["kv_replay"]}
        command = [*shlex.split(args.serve), f"--port={args.port}"]
        command += ["--kv-events-config", json.dumps(config)]
        with running(command, url):
            engine = stack.enter_context(contextlib.closing(discover(url)))
            arms = [Arm(name, engine, **(feed if name == "events" else {})) for name in ARMS]
            other = engine, list(texts.values()), args.pause, stop
            threading.Thread(target=second_client, args=other, daemon=True).start()
            serve(asked[:reset])
            # vLLM refuses a reset while a request runs, unless it may start that one again.
            httpx.post(f"{url}/reset_prefix_cache?reset_running_requests=true", timeout=300)
            serve(asked[reset:restart])
        serve(asked[:1])  # the engine is down
        with running(command, url):
            serve(asked[restart:])
    print(f"\n{engine.model}; {engine.cache_tokens} tokens in blocks of {engine.block_size}\n")
    print(table(arms, engine.block_size or 16, (reset, restart)))
    print(arms[0].weaver.stats())


if __name__ == "__main__":
    main()

"""The arms of the speed benchmarks, and the client that times their requests on a vLLM server."""

import asyncio
import contextlib
import importlib
import io
import json
import os
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import aiohttp

from weaver import Weaver
from weaver.api import runtime_of
from weaver.engines.discovery import discover
from weaver.engines.http import TIMEOUT, split_base
from weaver.engines.protocol import EngineError
from weaver.engines.server import Server
from weaver.errors import WeaverError, first_line
from weaver.formats import read_usage
from weaver.formats.chat import Chat
from weaver.formats.usage import Counts
from weaver.formats.wire import EventStream
from weaver.inputs import tokens
from weaver.prompt import Prompt, PromptBuilder
from weaver.rag.comparison import UNAFFECTED

UNCACHED, BASELINE, PEER = "uncached", "retrieval", "contextpilot"
_UNPLANNED = {"policy": "retrieval", "tokenizer": tokens.estimate}  # so it pays for no tokenizer
ARMS: dict[str, dict[str, Any]] = {
    UNCACHED: _UNPLANNED,
    BASELINE: _UNPLANNED,
    PEER: _UNPLANNED,
    "best": {},
    "bridge": {"bridge": 1},
    "excerpt": {"excerpt": 0.3},
    "excerpt+bridge": {"excerpt": 0.3, "bridge": 1},
    "excerpt+bridge4": {"excerpt": 0.3, "bridge": 4},
}


class Question(NamedTuple):
    query: str
    texts: list[str]


class Timing(NamedTuple):
    seconds: float  # from the request's arrival to its first token
    planning: float  # the part of that before it was sent
    prompt: int
    cached: int
    predicted: int


@dataclass(frozen=True)
class Target:
    """The server, and what all arms ask of it."""

    engine: Server
    count: Callable[[str], int]
    max_tokens: int = 1


def target(url: str, tokenizer: str | None, arms: Sequence[str], max_tokens: int = 1) -> Target:
    """Tokens are counted in this process, since asking the server would add to its load."""
    if PEER in arms:
        Peer()  # if it is missing, fail before the first measurement
    with contextlib.closing(discover(url)) as engine:
        if engine.kind != "vllm" or engine.caching is False:
            raise WeaverError(f"{engine.http.name} is not a vLLM with prefix caching on")
        return Target(engine, tokens.counter(tokenizer or engine.model), max_tokens)


class Peer:
    """ContextPilot on integer ids, its cheapest input."""

    def __init__(self) -> None:
        try:
            self._new = importlib.import_module("contextpilot").ContextPilot
        except ImportError:
            raise WeaverError(
                "ContextPilot is missing: run `make .peer` and set PYTHONPATH=.peer"
            ) from None
        self._pilot = self._new()
        self._ids: dict[str, int] = {}

    def reorder(self, texts: list[str]) -> list[str]:
        ids = [self._ids.setdefault(text, len(self._ids)) for text in texts]
        with contextlib.redirect_stdout(io.StringIO()):
            try:
                (order,), _ = self._pilot.reorder(list(ids))
            except AttributeError:  # 0.5.0 fails once a node of its tree has 1,000 children
                self._pilot = self._new()
                (order,), _ = self._pilot.reorder(list(ids))
        if sorted(order) != sorted(ids):
            raise WeaverError("ContextPilot changed a request's chunks")
        return [texts[ids.index(number)] for number in order]


class Arm:
    """One way to write the prompts. A salt of its own starts it on an empty cache."""

    def __init__(self, name: str, to: Target) -> None:
        engine = to.engine
        known: dict[str, Any] = {
            "policy": "best",
            "tokenizer": to.count,
            "cache_tokens": engine.cache_tokens,
            "block_size": engine.block_size,
            "window_tokens": engine.window,
        }
        self.weaver = Weaver(**UNAFFECTED | known | ARMS[name])
        runtime_of(self.weaver).engine_kind = engine.kind
        self._builder = PromptBuilder(self.weaver, answer_tokens=to.max_tokens)
        self._peer = Peer() if name == PEER else None
        self._salt = None if name == UNCACHED else secrets.token_hex(16)

    def write(self, question: Question) -> tuple[Prompt[str], str]:
        """Return the prompt, which is recorded as sent, and its salt."""
        texts = self._peer.reorder(question.texts) if self._peer else question.texts
        prompt = self._builder.build(texts, question.query, allow=True)
        self.weaver.record(prompt.plan)
        return prompt, self._salt or secrets.token_hex(16)


class Client:
    """One thread plans the requests in order of arrival, so planning never delays a reading."""

    def __init__(
        self, arm: Arm, to: Target, http: aiohttp.ClientSession, planner: ThreadPoolExecutor
    ) -> None:
        self._arm, self._to, self._http, self._planner = arm, to, http, planner

    async def closed_loop(self, questions: Iterable[Question], at_once: int) -> list[Timing]:
        """Send the next request whenever fewer than `at_once` are in flight."""
        room = asyncio.Semaphore(at_once)

        async def send(question: Question) -> Timing:
            async with room:
                return await self._send(question, time.perf_counter())

        return await asyncio.gather(*map(send, questions))

    async def open_loop(
        self, questions: Iterable[Question], times: Sequence[float]
    ) -> list[Timing]:
        """Each request arrives at its time, whatever has become of the earlier ones."""
        start = time.perf_counter()

        async def send(question: Question, offset: float) -> Timing:
            await asyncio.sleep(start + offset - time.perf_counter())
            return await self._send(question, start + offset)

        return await asyncio.gather(*map(send, questions, times))

    async def _send(self, question: Question, arrival: float) -> Timing:
        loop, name = asyncio.get_running_loop(), self._to.engine.http.name
        prompt, salt = await loop.run_in_executor(self._planner, self._arm.write, question)
        sent, first, counts = time.perf_counter(), None, Counts()
        try:
            async for fields in self._events(prompt, salt):
                event = Chat().event(fields)
                if first is None and (event.token or event.last):
                    first = time.perf_counter()
                if fields.get("usage"):
                    counts = read_usage(fields)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise EngineError(f"{name} did not answer: {first_line(error)}") from error
        if first is None or counts.prompt is None:
            raise EngineError(f"{name} cut its reply short")
        if counts.cached is None:
            raise EngineError(f"{name} needs --enable-prompt-tokens-details")
        plan = prompt.plan
        self._arm.weaver.observe(plan, counts.cached)
        return Timing(
            first - arrival, sent - arrival, counts.prompt, counts.cached, plan.cached_tokens
        )

    async def _events(self, prompt: Prompt[str], salt: str) -> AsyncIterator[dict[str, Any]]:
        engine = self._to.engine
        body = {
            "model": engine.model,
            "messages": prompt.messages,
            "cache_salt": salt,
            "max_tokens": self._to.max_tokens,
            "ignore_eos": True,  # so every arm decodes as much
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        url = f"{split_base(engine.http.url)[0].rstrip('/')}{engine.http.api}/chat/completions"
        async with self._http.post(url, json=body) as reply:
            if not reply.ok:
                cause = first_line(await reply.text())
                raise EngineError(f"{engine.http.name} failed ({reply.status}): {cause}")
            stream = EventStream()
            async for piece in reply.content.iter_any():
                for data in filter(None, map(stream.data, stream.feed(piece))):
                    if data.strip() != stream.done:
                        yield json.loads(data)


@contextlib.asynccontextmanager
async def client(name: str, to: Target) -> AsyncIterator[Client]:
    """Start an arm afresh: its planner has seen no request, and none of its prompts is cached."""
    arm, key = Arm(name, to), os.environ.get("WEAVER_API_KEY", "").strip()
    # vLLM closes a connection that has been idle for five seconds.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    async with aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(sock_read=TIMEOUT.read),
        headers={"Authorization": f"Bearer {key}"} if key else None,
    ) as http:
        with contextlib.closing(arm.weaver), ThreadPoolExecutor(1) as planner:
            yield Client(arm, to, http, planner)

"""Clients that each send their next request as soon as they have an answer, and time it."""

import asyncio
import json
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import aiohttp

from eval.applications.engine import CHAT
from eval.headline.traffic import Conversation, Json, Traffic
from weaver.errors import WeaverError, first_line
from weaver.formats import read_usage
from weaver.formats.usage import Counts


class Timing(NamedTuple):
    turn: int  # from 1
    first_token: float
    prompt: int
    computed: int


class Run(NamedTuple):
    seconds: float
    timings: list[Timing]
    answers: dict[str, str]  # by the request's messages


class Stream:
    """A streamed chat completion, with the seconds after which each of its pieces came."""

    def __init__(self) -> None:
        self.text = ""
        self.times: list[float] = []
        self.usage = Counts()
        self._start = time.perf_counter()

    def feed(self, line: str) -> None:
        if not line.startswith("data: {"):
            return
        event = json.loads(line.removeprefix("data: "))
        if event.get("usage"):
            self.usage = read_usage(event)
        for choice in event.get("choices", ()):
            piece = choice["delta"].get("content") or ""
            if piece or choice.get("finish_reason"):
                self.text += piece
                self.times.append(time.perf_counter() - self._start)


class Clients:
    """`fields` go into each body. A request that is in `known` takes that answer into its history,
    so that a run can repeat another one's prompts.
    """

    def __init__(self, url: str, fields: Json, traffic: Traffic, known: dict[str, str]) -> None:
        self._url = url + CHAT
        self._fields = fields | {"stream": True, "stream_options": {"include_usage": True}}
        self._write = traffic.write
        self._conversations: Iterator[tuple[int, Conversation]] = enumerate(traffic.timed)
        self._answers = dict(known)
        self._timings: list[Timing] = []

    async def run(self, count: int) -> Run:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)  # vLLM's is 5 seconds
        timeout = aiohttp.ClientTimeout(sock_read=600)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            start = time.perf_counter()
            await asyncio.gather(*(self._client(session) for _ in range(count)))
            return Run(time.perf_counter() - start, self._timings, self._answers)

    async def _client(self, session: aiohttp.ClientSession) -> None:
        for reader, conversation in self._conversations:
            history: list[Json] = []
            for number, turn in enumerate(conversation, 1):
                messages = self._write(turn, history)
                body = self._fields | {"messages": messages, "user": f"reader {reader}"}
                answer = await self._send(session, body, number)
                answer = self._answers.setdefault(json.dumps(messages), answer)
                history += said(turn.question, answer)

    async def _send(self, session: aiohttp.ClientSession, body: Json, turn: int) -> str:
        stream = Stream()
        try:
            async with session.post(self._url, json=body, raise_for_status=True) as reply:
                async for line in reply.content:
                    stream.feed(line.decode())
        except (aiohttp.ClientError, TimeoutError) as error:
            raise WeaverError(f"{self._url}: {first_line(error)}") from error
        usage = stream.usage
        if not stream.times or usage.prompt is None or usage.cached is None:
            raise WeaverError("a reply lacks its counts: use --enable-prompt-tokens-details")
        computed = usage.prompt - usage.cached
        self._timings.append(Timing(turn, stream.times[0], usage.prompt, computed))
        return stream.text


def said(question: str, answer: str) -> Sequence[Json]:
    return {"role": "user", "content": question}, {"role": "assistant", "content": answer}

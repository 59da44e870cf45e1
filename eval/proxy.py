"""What the proxy adds to the time to the first token; then many streams for a long time.

The upstream is a stand-in, in a process of its own. It cites the label that it sees on the source
that the question names, so a wrong or crossed reply shows. Linux only, for the memory.
"""

import argparse
import asyncio
import contextlib
import functools
import json
import multiprocessing
import random
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from statistics import median, quantiles
from typing import Any

import aiohttp
from aiohttp import web

from eval.workload import topical

FILLER = "The river runs past the old mill and the town. " * 18  # about 200 tokens


@functools.lru_cache(10_000)
def passage(chunk: object) -> str:
    """Each has its words in another order, or `--auto` would take them for drafts of one text."""
    words = FILLER.split()
    random.Random(str(chunk)).shuffle(words)
    return " ".join(words)


def stand_in(listener: socket.socket) -> None:
    async def chat(request: web.Request) -> web.StreamResponse:
        body = await request.json()
        text = body["messages"][-1]["content"]
        number, chunk = text.rsplit(maxsplit=2)[1:]
        end = text.index(f'" name="notes.md">Source {chunk}.')
        label = text[text.rindex('"', 0, end) + 1 : end]
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for piece in (number, " [", label, "]", " 서울", " 🌧", ".", "."):
            event = {"choices": [{"index": 0, "delta": {"content": piece}}]}
            await response.write(f"data: {json.dumps(event)}\n\n".encode())
            await asyncio.sleep(body["pause"])
        await response.write(b'data: {"choices": [], "usage": {"prompt_tokens": 9}}\n\n')
        await response.write(b"data: [DONE]\n\n")
        return response

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    application = web.Application()
    application.router.add_get("/health", health)
    application.router.add_post("/v1/chat/completions", chat)
    web.run_app(application, sock=listener, print=None)


def requests(pause: float) -> Iterator[tuple[bytes, str]]:
    """Yield requests in Open WebUI's shape, with 5 to 10 sources, and the answer to each."""
    for number, chunks in enumerate(topical(5, 10)):
        sources = "\n".join(
            f'<source id="{rank}" name="notes.md">Source {chunk}. {passage(chunk)}</source>'
            for rank, chunk in enumerate(chunks, 1)
        )
        wanted = number % len(chunks)
        content = f"Cite as [1].\n<context>\n{sources}\n</context>\n{number} {chunks[wanted]}"
        body: dict[str, Any] = {"messages": [{"role": "user", "content": content}], "stream": True}
        body |= {"stream_options": {"include_usage": False}, "pause": pause}
        yield json.dumps(body).encode(), f"{number} [{wanted + 1}] 서울 🌧.."


async def ask(session: aiohttp.ClientSession, url: str, body: bytes) -> tuple[float, str]:
    start, first, answer = time.perf_counter(), 0.0, ""
    async with session.post(f"{url}/chat/completions", data=body) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                first = first or time.perf_counter() - start
                answer += "".join(c["delta"]["content"] for c in json.loads(line[5:])["choices"])
    return first, answer


async def latency(session: aiohttp.ClientSession, direct: str, proxy: str) -> None:
    times: dict[str, list[float]] = {direct: [], proxy: []}
    for _, (body, _) in zip(range(1000), requests(0.0001), strict=False):
        for url, some in times.items():
            some.append(1000 * (await ask(session, url, body))[0])
    async with session.get(proxy.removesuffix("/v1") + "/metrics") as response:
        (reordered,) = re.findall(r"\nweaver_reordered_total (\d+)", await response.text())
    print(f"The proxy reordered {reordered} of {len(times[proxy])} requests.\n")
    print("| first token, ms | direct | through the proxy | added |\n|---|---|---|---|")
    for name, figure in (("median", median), ("p99", lambda some: quantiles(some, n=100)[-1])):
        old, new = (figure(some[200:]) for some in times.values())
        print(f"| {name} | {old:.2f} | {new:.2f} | {new - old:.2f} |", flush=True)


async def soak(session: aiohttp.ClientSession, proxy: str, streams: int, minutes: int) -> None:
    traffic, counts, start = requests(0.25), {True: 0, False: 0}, time.monotonic()

    async def client() -> None:
        while time.monotonic() < start + 60 * minutes:
            body, right = next(traffic)
            try:
                counts[(await ask(session, proxy, body))[1] == right] += 1
            except aiohttp.ClientError:
                counts[False] += 1

    clients = asyncio.gather(*(client() for _ in range(streams)))
    print("\n| minute | right replies | wrong or failed | the proxy's MB |\n|---|---|---|---|")
    for minute in range(1, minutes + 1):
        await asyncio.sleep(start + 60 * minute - time.monotonic())
        async with session.get(proxy.removesuffix("/v1") + "/metrics") as response:
            (size,) = re.findall(r"\nprocess_resident_memory_bytes (\S+)", await response.text())
        print(
            f"| {minute} | {counts[True]:,} | {counts[False]} | {float(size) / 1e6:.1f} |",
            flush=True,
        )
    await clients


async def measure(direct: str, proxy: str, args: argparse.Namespace) -> None:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await latency(session, direct, proxy)
        if args.minutes:
            await soak(session, proxy, args.streams, args.minutes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=200)
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("--auto", action="store_true", help="learn the layout, with no preset")
    args = parser.parse_args()
    with (
        socket.create_server(("127.0.0.1", 0), backlog=2048) as listener,
        contextlib.ExitStack() as stack,
    ):
        direct = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        multiprocessing.Process(target=stand_in, args=[listener], daemon=True).start()
        command = [sys.executable, "-m", "weaver", "serve", "--upstream", direct, "--port=0"]
        command += ["--auto", "--preset=none"] if args.auto else ["--relabel"]
        process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        stack.callback(process.terminate)
        proxy = next(line.split()[1] for line in process.stderr or () if line.startswith("Serving"))
        asyncio.run(measure(direct, proxy, args))


if __name__ == "__main__":
    main()

"""How long the worst requests that the proxy accepts delay the others.

A small streamed request is sent over and over while one heavy request passes. The proxy runs under
a cap on memory, and the upstream is a stand-in that reads a body without parsing it. Linux only.
"""

import argparse
import asyncio
import json
import multiprocessing
import re
import resource
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import islice, product
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web

from weaver.proxy.app import MAX_BODY_BYTES
from weaver.rewrite.body import MAX_BYTES, MAX_VALUES
from weaver.rewrite.finders import MAX_ALL_DOCUMENTS
from weaver.rewrite.rendering import MAX_CHARACTERS
from weaver.support.threads import LIGHT

MEMORY = 1 << 30
OPTIONS = "--tag=doc", "--tag=ref@id", "--tool=search", "--references", "--layout=chunks_first"
CHAT = "/v1/chat/completions"
ROOM = MAX_CHARACTERS - 10_000
ECHO = "wants numbers"
"""A request that ends with this gets a reply that is full of them."""
FILLER = "The river runs past the old mill and the town. "


def chat(*texts: Any, **fields: Any) -> dict[str, Any]:
    roles = ("user", "assistant") * len(texts)
    pairs = zip(roles, texts, strict=False)
    return {"messages": [{"role": role, "content": text} for role, text in pairs], **fields}


def docs(count: int, size: int, name: str = "") -> str:
    return "".join(f"<doc>{name}{n} {FILLER * (size // 47)}</doc>" for n in range(count))


def cited(answer: str, question: str = "And?") -> list[Any]:
    """Return a conversation in which the documents have weaver's labels, and then an `answer`."""
    one, other = (
        "".join(f'<ref id="{n}">{name} {FILLER * 9}</ref>' for n, name in enumerate(names, 1))
        for names in ("AB", "BA")
    )
    return [chat(one + "Why?"), chat(other + "How?"), chat(other + "How?", answer, question)]


def refs(texts: list[str], attributes: Callable[[int], str] = lambda _: "") -> str:
    return "".join(f'<ref id="{n}"{attributes(n)}>{text}</ref>' for n, text in enumerate(texts, 1))


def dates(n: int) -> str:
    """Return attributes, by none of which the documents are sorted."""
    return "".join(
        f' d{k}="{1 + n * 7 % 12}/{1 + k % 28}/{1100 + n * 37 % 900}"' for k in range(32)
    )


def numbers(count: int) -> str:
    return " ".join(str(100_000 + n) for n in range(count))


def casings(name: str, count: int) -> list[str]:
    return list(islice(map("".join, product(*(sorted({c, c.upper()}) for c in name))), count))


def agent(*results: Any) -> list[Any]:
    turns = chat("Why?")["messages"]
    for n, result in enumerate(results):
        call = {"id": f"c{n}", "function": {"name": "search", "arguments": "{}"}}
        turns.append({"role": "assistant", "tool_calls": [call]})
        turns.append({"role": "tool", "tool_call_id": f"c{n}", "content": json.dumps(result)})
    return [{"messages": turns}]


def wide_first(first: dict[str, Any]) -> list[Any]:
    """Return a result of 1,000 hits, of which only the first has those fields."""
    return agent([{"text": FILLER} | first, *({"text": f"{n} {FILLER}"} for n in range(999))])


def listed(chunks: list[str]) -> list[Any]:
    return [chat("\n\n".join(chunks), weaver={"chunks": chunks})]


def image(size: int) -> Any:
    return [{"type": "text", "text": docs(5, 900, "서울")}, {"type": "image", "data": "A" * size}]


def thousands(runs: int, size: int) -> list[Any]:
    return [chat(*(text for n in range(runs) for text in (docs(1000, size, f"{n}."), "So.")))]


CASES: dict[str, Callable[[], list[Any]]] = {
    "none": lambda: [],
    "500 messages of 1,000 tiny chunks": lambda: [chat(*[docs(1000, 0), "So."] * 250)],
    "30 MB of `{}`": lambda: [chat("Hi", junk=[{}] * 10_000_000)],
    "64 MiB, not parsed": lambda: [chat("A" * (MAX_BODY_BYTES - 99))],
    "a 12 MiB image": lambda: [chat(image(MAX_BYTES - 9999), stream=True)],
    "150,000 values": lambda: [
        chat(docs(2, 99), stream=True, x=[1 / 3] * 20_000 + [10**99] * (MAX_VALUES - 21_000))
    ],
    "5,000 tiny chunks": lambda: thousands(MAX_ALL_DOCUMENTS // 1000, 0),
    "5,000 chunks, 4M characters": lambda: thousands(MAX_ALL_DOCUMENTS // 1000, 760),
    "2,000 messages": lambda: [
        chat(*(t for n in range(1000) for t in (docs(5, 700, f"{n}."), ".")))
    ],
    "1,000 listed chunks": lambda: listed([f"{n}: {FILLER * 83}." for n in range(1000)]),
    "a result of 1,000 hits": lambda: agent([{"text": f"{n} {FILLER * 83}"} for n in range(1000)]),
    "a result of 70,000 fields": lambda: agent({f"k{n}": "v" for n in range(70_000)}),
    "4M characters of `<doc`": lambda: [chat("<doc" * (MAX_CHARACTERS // 4))],
    "1,000 labelled chunks": lambda: [chat(refs([f"{n} {FILLER * 80}" for n in range(1000)]))],
    "1,000 labelled twins": lambda: [chat(refs([FILLER * 80] * 1000))],
    "1,000 labelled turns": lambda: [
        chat(*(t for n in range(1000) for t in (refs([f"{n}a", f"{n}b"]), "So [1].")))
    ],
    "999 rounds of a tool": lambda: agent(
        *([{"text": f"{(n + k) % 99} {FILLER * 9}"} for k in range(5)] for n in range(999))
    ),
    "5,000 chunks of 32 dates": lambda: [
        chat(*(t for n in range(5) for t in (refs([f"{n}"] * 1000, dates), "So.")))
    ],
    "a first hit of 70,000 fields": lambda: wide_first({f"k{n}": n for n in range(70_000)}),
    "a first hit of 16,000 labels": lambda: wide_first(
        dict.fromkeys(casings("document_number", 16_000), 7)
    ),
    "a question of 500,000 numbers": lambda: cited("So.", numbers(500_000)),
    "an answer of 500,000 numbers": lambda: cited(numbers(500_000)),
    "a question of 4M digits": lambda: cited("So.", "1" * ROOM),
    "a reply of 20,000 numbers": lambda: [chat(refs(["a", "b"]) + "9" * ROOM, user=ECHO)],
    "16 KiB of digits, on the loop": lambda: cited("So.", "1 " * (LIGHT // 2 - 700)),
}


def stand_in(listener: socket.socket) -> None:
    async def answer(request: web.Request) -> web.Response:
        end = b""
        async for data in request.content.iter_any():
            end = (end + data)[-99:]
        text = numbers(20_000) if ECHO.encode() in end else "So [1]."
        event = json.dumps({"choices": [{"index": 0, "delta": {"content": text}}]})
        return web.Response(text=f"data: {event}\n\n", content_type="text/event-stream")

    application = web.Application()
    application.router.add_post(CHAT, answer)
    web.run_app(application, sock=listener, print=None)


def send(url: str, case: str, ready: Any, took: Any) -> None:
    """This has a process of its own, so that it does not delay the one that measures."""

    async def post() -> None:
        bodies = [json.dumps(body, separators=(",", ":")).encode() for body in CASES[case]()]
        ready.set()
        await asyncio.sleep(0.3)
        async with aiohttp.ClientSession() as session:
            for body in bodies:
                start = time.perf_counter()
                async with session.post(url, data=aiohttp.BytesPayload(body)) as response:
                    response.raise_for_status()
                    await response.read()
                took.value = time.perf_counter() - start

    asyncio.run(post())


async def measure(url: str, case: str) -> tuple[float, float, str]:
    """Return the slowest small request, the heavy one's time, and why that passed through."""
    ready, took = multiprocessing.Event(), multiprocessing.Value("d", 0.0)
    heavy = multiprocessing.Process(target=send, args=(url + CHAT, case, ready, took))
    heavy.start()
    ready.wait()
    small, times = json.dumps(chat(docs(5, 900) + "Why?", stream=True)), []
    async with aiohttp.ClientSession() as session:
        while heavy.is_alive():
            start = time.perf_counter()
            async with session.post(url + CHAT, data=small) as response:
                await response.read()
            times.append(time.perf_counter() - start)
            await asyncio.sleep(0.005)
        async with session.get(f"{url}/metrics") as response:
            reasons = re.findall(r'passed_through_total\{reason="(\w+)"', await response.text())
    return max(times[1:]), took.value, "failed" if heavy.exitcode else ", ".join(reasons)


def run(upstream: str, case: str) -> None:
    command = [sys.executable, "-m", "weaver", "serve", f"--upstream={upstream}", "--port=0"]
    with subprocess.Popen([*command, *OPTIONS], stderr=subprocess.PIPE, text=True) as proxy:
        try:
            url = next(line.split()[1] for line in proxy.stderr or () if line.startswith("Serving"))
            resource.prlimit(proxy.pid, resource.RLIMIT_DATA, (MEMORY, MEMORY))
            slowest, took, passed = asyncio.run(measure(url.removesuffix("/v1"), case))
            (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{proxy.pid}/status").read_text())
        finally:
            proxy.kill()
    cells = case, f"{1000 * slowest:.0f}", f"{took:.2f}", int(peak) >> 10, passed
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    only = parser.parse_args().only
    print("| heavy request | slowest other, ms | its own time, s | peak MB | passed through |")
    print("|---|---|---|---|---|")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        multiprocessing.Process(target=stand_in, args=[listener], daemon=True).start()
        for case in CASES:
            if only in case:
                run(f"http://127.0.0.1:{listener.getsockname()[1]}", case)


if __name__ == "__main__":
    main()

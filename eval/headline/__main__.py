"""Requests a second and first-token time on a real vLLM, directly and through each proxy.

    python -m eval.headline FOLDER... --engine URL

Each folder has a trace and its corpus. Use an idle server with no key, started with
--enable-prompt-tokens-details. docs/results/headline.md has the method.
"""

import argparse
import asyncio
import contextlib
import secrets
import shlex
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import httpx

from eval import arguments
from eval.applications.engine import CHAT, listening, model_of
from eval.headline.clients import Clients, Run, said
from eval.headline.table import DIRECT, at_one_load, at_the_limit, rate
from eval.headline.traffic import Json, Source, Traffic
from eval.webui.app import serving
from weaver.errors import WeaverError, first_line

LIMIT = "every prompt cached"
QUESTION_ARMS = (
    "--auto",
    "--auto --excerpt auto",
    "--auto --excerpt auto --public-documents --bridge 1",
)
CHAT_ARMS = (
    "--auto",
    "--auto --excerpt auto",
    "--auto --layout append_only",
    "--auto --layout append_only --excerpt auto",
)


def weaver(upstream: str, options: str, store: Path) -> contextlib.AbstractContextManager[str]:
    command = [sys.executable, "-m", "weaver", "serve", f"--upstream={upstream}"]
    return serving([*command, f"--store={store}", *shlex.split(options)])


@contextlib.contextmanager
def taught(engine: str, options: str, fields: Json, traffic: Traffic) -> Iterator[str]:
    """Give a proxy that knows the layout and none of the timed passages.

    An earlier proxy learns it in front of a stand-in, which spares the engine those requests.
    """
    answer = {"choices": [{"index": 0, "message": {"role": "assistant", "content": "Yes."}}]}
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "state.jsonl")
        with (
            listening(lambda _route, _body: answer) as stand_in,
            weaver(stand_in, "--auto", store) as url,
            httpx.Client(base_url=url) as client,
        ):
            for conversation in traffic.lessons:
                history: list[Json] = []
                for turn in conversation:
                    body = fields | {"messages": traffic.write(turn, history)}
                    client.post(CHAT, json=body).raise_for_status()
                    history += said(turn.question, "Yes.")
        with weaver(engine, options, store) as url:
            yield url


def runs(
    args: argparse.Namespace, fields: Json, traffic: Traffic, arms: Sequence[str], clients: int
) -> Iterator[tuple[str, Run]]:
    """Each arm has a `cache_salt` of its own, and so starts on an empty cache."""
    for arm in arms:
        own = fields | {"cache_salt": secrets.token_hex(16)}
        proxy: contextlib.AbstractContextManager[str]
        if arm == DIRECT:
            proxy = contextlib.nullcontext(args.engine)
        elif arm in args.peers:
            proxy = serving(shlex.split(args.peers[arm].format(engine=args.engine)))
        else:
            proxy = taught(args.engine, arm, own, traffic)
        with proxy as url:
            run = asyncio.run(Clients(url, own, traffic, {}).run(clients))
        yield arm, run
        if arm == DIRECT:
            yield LIMIT, asyncio.run(Clients(args.engine, own, traffic, run.answers).run(clients))


def _model(engine: str) -> str:
    try:
        with httpx.Client() as client:
            return model_of(client, engine)
    except httpx.HTTPError as error:
        raise WeaverError(f"{engine}: {first_line(error)}") from error


def measure(args: argparse.Namespace) -> None:
    args.peers = dict(args.peer)
    fields = {"model": _model(args.engine), "temperature": 0}
    fields |= {"min_tokens": args.answer_tokens, "max_tokens": args.answer_tokens}
    for folder in args.folder:
        source = Source(folder, args.passages)
        arms = [
            DIRECT,
            *args.peers,
            *(args.arm or (CHAT_ARMS if source.has_chats else QUESTION_ARMS)),
        ]
        loads = []
        for clients in sorted(args.clients):
            found: dict[str, list[Run]] = defaultdict(list)
            for seed in range(args.seeds):
                traffic = source.traffic(args.requests, args.articles, seed)
                ordered = arms[::-1] if seed % 2 else arms  # against a drift in speed
                for arm, run in runs(args, fields, traffic, ordered, clients):
                    found[arm].append(run)
                    print(f"seed {seed}, {arm}: {rate([run]):.3f} a second", file=sys.stderr)
            loads.append({arm: found[arm] for arm in (*arms, LIMIT)})
            print(
                f"\n{folder.name}, {clients} at once\n",
                *at_one_load(loads[-1]),
                sep="\n",
                flush=True,
            )
        if args.limit:
            print(f"\n{folder.name}\n", *at_the_limit(loads, args.limit), sep="\n", flush=True)


def main(given: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    whole = arguments.positive
    add("folder", type=Path, nargs="+", help="with trace.jsonl and corpus.jsonl")
    add("--engine", default="http://127.0.0.1:8000", help="by default, %(default)s")
    add("--clients", type=whole, nargs="+", default=[4], help="at once; give several for --limit")
    add("--limit", type=float, metavar="SECONDS", help="on the first token's 95th percentile")
    add("--requests", type=whole, default=24, help="in each run")
    add("--articles", type=whole, default=1, help="that a run asks about")
    add("--passages", type=whole, default=4, help="in each request")
    add("--answer-tokens", type=whole, default=64)
    add("--seeds", type=whole, default=3)
    add("--arm", action="append", help="options of `weaver serve`, as in --arm='--auto --pin 1'")
    add(
        "--peer",
        action="append",
        default=[],
        nargs=2,
        metavar=("NAME", "COMMAND"),
        help="another proxy; its command has {engine} for the URL, and is given --host and --port",
    )
    arguments.run(parser, measure, given)


if __name__ == "__main__":
    main()

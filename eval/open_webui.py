"""What the proxy saves behind real Open WebUI on its default settings, and where citations lead.

    python -m eval.open_webui [--corpus FILE --trace FILE] [-- OPTIONS OF weaver serve]

The first run installs Open WebUI from PyPI under ~/.cache/weaver, and needs Python 3.11 or 3.12.
Each scenario runs directly and then through a new proxy. The model is scripted and the prefix cache
is simulated. A citation is right if Open WebUI links it to a file that holds the quoted sentence.
"""

import argparse
import contextlib
import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from eval import arguments
from eval.webui import app, capture, data, model
from eval.webui.engine import Engine, listening
from weaver.errors import WeaverError

OPTIONS = ["--references", "--layout", "chunks_first"]


@dataclass(frozen=True)
class Scenario:
    model: str = "one-search"
    turns: int = 1
    attach: bool = False


SCENARIOS = {
    "knowledge": Scenario(),
    "attached": Scenario(attach=True),
    "chat": Scenario(turns=data.TURNS),
    "rounds": Scenario(model="three-searches"),
}


@dataclass
class Result:
    counts: Counter[str] = field(default_factory=Counter)
    answers: list[str] = field(default_factory=list)
    rows: list[model.Json] = field(default_factory=list)


def play(webui: app.OpenWebUI, name: str, given: data.Data, proxy: list[str] | None) -> Result:
    """Run a scenario against an empty cache, through the command `proxy` if there is one."""
    scenario, engine, result = SCENARIOS[name], Engine(), Result()
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(listening(engine))
        if proxy:
            url = stack.enter_context(app.serving([*proxy, f"--upstream={url}/v1"]))
        webui.connect(url)
        names = list(given.files)
        for number, questions in enumerate(given.conversations):
            reply = None
            for turn, question in enumerate(questions[: scenario.turns], 1):
                pair = sorted({question.file, names[names.index(question.file) - 1]})
                reply = webui.ask(
                    scenario.model, question.text, pair if scenario.attach else [], reply
                )
                answer = app.text_of(reply)
                cited = re.fullmatch(r"(.+) \[(\d+)\]", answer, re.DOTALL)
                file = app.linked_files(reply).get(int(cited[2]), "") if cited else ""
                result.answers.append(answer)
                result.counts["right"] += bool(cited and cited[1] in given.files.get(file, ""))
                result.counts["gold"] += file == question.file
                place = {"scenario": name, "conversation": number, "turn": turn}
                for call in engine.take_calls():
                    kind = "side" if model.is_side_request(call.body) else "chat"
                    result.counts[kind] += call.tokens - call.cached
                    result.rows.append({**place, "body": call.body, "reply": call.reply})
    return result


HEADER = (
    "scenario",
    "answers",
    "computed tokens of chat calls",
    "saved",
    "saved, counting side requests",
    "citations to the quoted file",
    "citations to the gold file",
    "unchanged answers",
)


def cells(direct: Result, proxied: Result) -> list[str]:
    old, new = direct.counts, proxied.counts
    return [
        str(len(direct.answers)),
        f"{old['chat']:,} → {new['chat']:,}",
        f"{1 - new['chat'] / old['chat']:.1%}",
        f"{1 - (new['chat'] + new['side']) / (old['chat'] + old['side']):.1%}",
        f"{old['right']} → {new['right']}",
        f"{old['gold']} → {new['gold']}",
        str(sum(a == b for a, b in zip(direct.answers, proxied.answers, strict=True))),
    ]


def run(args: argparse.Namespace) -> None:
    if bool(args.corpus) != bool(args.trace):
        raise WeaverError("give both --corpus and --trace, or neither")
    count = args.conversations
    given = data.load(args.corpus, args.trace, count) if args.trace else data.handbook(count)
    if args.capture:
        args.capture.mkdir(parents=True, exist_ok=True)
    proxy = [sys.executable, "-m", "weaver", "serve", "--relabel", *args.options]
    rows: list[model.Json] = []
    with listening(Engine()) as url:
        with app.serving([*proxy, f"--upstream={url}/v1"]):
            pass  # A wrong option shows now, and not after minutes of indexing.
        with app.started(url) as webui:
            webui.add_knowledge(given.files, list(model.ROUNDS))
            print(f"Open WebUI {app.VERSION} with {len(given.files)} files.")
            print("The model is scripted, and the prefix cache is simulated.")
            print(f"Arrows go from direct to `{' '.join(proxy[2:])}`.\n")
            print(f"| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|", flush=True)
            for name in args.scenario or SCENARIOS:
                direct = play(webui, name, given, None)
                if args.capture:
                    rows += direct.rows
                    capture.write(args.capture / "open-webui.jsonl", rows, args.reword)
                proxied = play(webui, name, given, proxy)
                print(f"| {name} | {' | '.join(cells(direct, proxied))} |", flush=True)


def main(given: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--corpus", type=Path, help="rows with id and text; by default, a small handbook")
    add("--trace", type=Path, help="rows with query, gold and perhaps session")
    add("--conversations", type=arguments.positive, default=40, help="at most; by default, 40")
    add("--scenario", choices=SCENARIOS, action="append", help="by default, all")
    add("--capture", type=Path, metavar="DIR", help="write the direct runs' requests here")
    add("--reword", action="store_true", help="leave Open WebUI's own prose out of the capture")
    add("options", nargs="*", default=OPTIONS, help=f"by default, {' '.join(OPTIONS)}")
    arguments.run(parser, run, given)


if __name__ == "__main__":
    main()

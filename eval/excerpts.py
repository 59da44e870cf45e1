"""How the time to cut a chunk grows with its length, on texts that are made to be slow."""

import contextlib
import time

from weaver.errors import NothingToGoOn
from weaver.excerpts.cutter import Cutter

_ODD = (
    *". \n|`\ta漢",
    *("A. ", "1.", '?"', ".[1]", "漢。", "ก ", "\u0301\u0316", "\u0f73", "sum a", "fass "),
    *("a|b\n", "```\n", "- a\n", "- a\n\nb\n", "<table>\n", "    a\nB\n", "Word " * 12 + "\n"),
    *(
        "(",
        "(a) ",
        '"a ',
        "Head\n\n",
        "# A\n",
        "It is. ",
        "Ann: Not so.\n",
        "Why? ",
        "a-\n",
        "a,b\n",
    ),
)


def seconds(piece: str, size: int) -> float:
    text, start = f"river x{piece * (size // len(piece))}y river", time.process_time()
    with contextlib.suppress(NothingToGoOn):
        Cutter("auto", None).cut(text, [text, "The river runs. It is long."], [0, 1])
    return time.process_time() - start


def main() -> None:
    print("| repeated | 100,000 characters, s | times as long as 10,000 |\n|---|---|---|")
    for piece in _ODD:
        short, long = seconds(piece, 10_000), seconds(piece, 100_000)
        print(f"| {piece[:12]!a} | {long:.2f} | {long / short:.0f} |", flush=True)


if __name__ == "__main__":
    main()

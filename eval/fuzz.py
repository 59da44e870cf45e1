"""Fuzzes the finders and the mapping of labels, for their results and for their time.

For time, a random piece is repeated in a short text and in one eight times as long: linear work
takes about 8 times as long, and quadratic work 64.
"""

import argparse
import contextlib
import json
import random
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from weaver.formats.transcript import Turn
from weaver.rewrite.finders import PRESETS, fields, lists
from weaver.rewrite.finders.finder import Finder, UnclearError
from weaver.rewrite.finders.runs import with_run
from weaver.rewrite.finders.split import Split
from weaver.rewrite.finders.tags import Tags
from weaver.rewrite.finders.views import View
from weaver.rewrite.labels import Labels, numbers_in
from weaver.rewrite.text import joined, turn_parts

CHUNKS = [
    *("<doc>", "</doc>", "<doc", '<doc id="', "<context>", "</context>", '<source id="1">', "a="),
    *("</source>", "<source id=2>", "\nID: 0\n", "\nID: 1\n", "├── T\n", "└── Content:\n", "text"),
    *("\n------\n", "[CONTEXT 0]:\n", "\n[END CONTEXT 0]", "[CONTEXT 1]:\n", "\n[END CONTEXT 1]"),
    *("<doc>x</doc>", '{"a":"b"},', '"x",', '"a":', *"\n \"'<>=[]{},\\"),
]
FIELDS = [
    *("score", "Score: ", " rank=", "page", "id", "date", "2024-01-", "1 May 2024", "May 1, "),
    *("0.9", "12:30", "年", "%", "e", "a", "A", "1", *"\n\t \"'=:,.-_/{}|"),
]
DIGITS = ["123456", "654321", "12345", "1", "\u0662", "\\u", "\\u0031", *"-~ [],.a"]
SPLITS = [r"\n-+\n", *(each for preset in PRESETS.values() for each in preset.splits)]
FINDERS: list[Finder] = [
    *(Split(each, fill) for each in SPLITS for fill in (False, True)),
    *map(Tags, ("doc", "doc@id", *PRESETS["open-webui"].tags)),
    lists.any_list,
    lambda text: lists.listed([line for line in text.split("\n")[:1000] if line] or ["x"], text),
]
LABELS = Labels({"123456": "2", "654321": "1"})


def turns_with_runs(piece: str) -> Iterator[tuple[str, Turn]]:
    """Yield what each finder makes of a piece, alone and in a JSON list, with that text."""
    for text in (piece, f'[{piece}"x"]'):
        for find in FINDERS:
            with contextlib.suppress(UnclearError):
                if found := find(text):
                    yield text, with_run(Turn("user", (text,)), View.of(text), found)


def loses_text(chance: random.Random) -> str | None:
    """Return a random text if it is not written as it came, or loses something when reversed."""
    piece = "".join(chance.choices(CHUNKS, k=chance.randint(1, 12)))
    for text, turn in turns_with_runs(piece):
        if joined(turn_parts(turn)) != text:
            return text
        if turn.run is None:
            continue
        documents = turn.run.documents
        run = turn.run.choose(order=tuple(reversed(range(len(documents)))))
        new = joined(turn_parts(turn._replace(run=run)))
        if sorted(new) != sorted(text) or not all(each.written in new for each in documents):
            return text
    return None


def read_fields(markup: str) -> object:
    values = [fields.in_markup(markup), fields.in_markup(markup.replace("1", "2"))]
    names = chain(map(fields.is_naming, values[0]), [fields.is_label(markup)])
    is_sorted = fields.is_sorted([markup, markup], values)
    return is_sorted, list(names), fields.without_scores(markup), fields.overlap(markup, markup)


def read_labels(text: str) -> object:
    mapped = LABELS.mapped(text)
    return mapped, LABELS.settled(text, 0), LABELS.is_miscited(text, text), numbers_in([text])


RESULTS = (loses_text,)
TIMED: dict[str, tuple[Sequence[str], Callable[[str], object]]] = {
    "the finders": (CHUNKS, lambda text: list(turns_with_runs(text))),
    "a document's fields": (FIELDS, read_fields),
    "the labels": (DIGITS, read_labels),
}


def pumped(chance: random.Random, parts: Sequence[str], size: int) -> Iterator[str]:
    start, unit, end = ("".join(chance.choices(parts, k=chance.randint(n, 3))) for n in (0, 1, 0))
    return (start + unit * (n // len(unit)) + end for n in (size, 8 * size))


def seconds(call: Callable[[str], object], text: str) -> float:
    start = time.thread_time()
    call(text)
    return time.thread_time() - start


def growth(call: Callable[[str], object], short: str, long: str) -> float:
    """A bad run is repeated, since a collection or the clock's grain may be the cause."""
    ratios: list[float] = []
    while len(ratios) < 3 and min(ratios, default=99) > 12:
        ratios.append(seconds(call, long) / max(seconds(call, short), 2e-4))
    return min(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=13)
    parser.add_argument("--texts", type=int, default=200_000, help="for each check of results")
    parser.add_argument("--timed", type=int, default=1000, help="for each check of time")
    args = parser.parse_args()
    chance = random.Random(args.seed)
    for check in RESULTS:
        wrong = sorted(filter(None, (check(chance) for _ in range(args.texts))), key=len)
        print(f"{check.__name__}: {len(wrong)} of {args.texts:,}", *map(json.dumps, wrong[:3]))
    for name, (parts, call) in TIMED.items():
        cases = ([*pumped(chance, parts, 1500)] for _ in range(args.timed))
        ratio, text = max((growth(call, *case), case[0]) for case in cases)
        print(f"{name}: at most {ratio:.1f} times as long, on {json.dumps(text[:40])}", flush=True)


if __name__ == "__main__":
    main()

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

from weaver.excerpts import is_json
from weaver.formats.transcript import Call, Mark, Transcript, Turn
from weaver.rewrite.finders import PRESETS, Finders, fields, lists
from weaver.rewrite.finders.finder import Finder, UnclearError, View
from weaver.rewrite.finders.runs import with_run
from weaver.rewrite.finders.split import Split
from weaver.rewrite.finders.tags import Tags
from weaver.rewrite.labels import Labels, numbers_in
from weaver.rewrite.text import joined, turn_parts
from weaver.settings import ProxySettings

CHUNKS = [
    *("<doc>", "</doc>", "<doc", '<doc id="', "<context>", "</context>", '<source id="1">', "a="),
    *("</source>", "<source id=2>", "\nID: 0\n", "\nID: 1\n", "├── T\n", "└── Content:\n", "text"),
    *("\n------\n", "[CONTEXT 0]:\n", "\n[END CONTEXT 0]", "[CONTEXT 1]:\n", "\n[END CONTEXT 1]"),
    *("<doc>x</doc>", '{"a":"b"},', '"x",', '"a":', *"\n \"'<>=[]{},\\"),
]
STRUCTURES = [
    *('{"a":"b"}', '{"id":1,"t":"b"}', '{"id":2,"t":"c"}', '"},{"text":"', '[{"text":"', '"}]'),
    *(
        "['a', ",
        "'b']",
        '["it\'s", ',
        "[D(t='a'), ",
        "{'t': 'b'}",
        "\\n",
        "\ud83d",
        "```",
        "\n---\n",
    ),
    *("[1] a\n", "[2] b\n", "[3] ", "Score: 0.5\n", "Title: t\n", "END", "\n\n", "<doc>x</doc>"),
    *"\n \"'[]{},\\-",
]
FIELDS = [
    *("score", "Score: ", " rank=", "page", "id", "date", "2024-01-", "1 May 2024", "May 1, "),
    *("0.9", "12:30", "年", "%", "e", "a", "A", "1", *"\n\t \"'=:,.-_/{}|"),
]
DIGITS = ["123456", "654321", "12345", "1", "\u0662", "\\u", "\\u0031", *"-~ [],.a"]
OWN_SPLITS = [
    *(r"\n-+\n", r"^\[(?P<label>\d+)\] |(?P<end>END)", r"^(?=\[(?P<label>\d+))", r"^Title: "),
    *(r"\n\n|(?P<end>END)", r"^(?P<text>\[(?P<label>\d)\].*)", r"Title: (?=(?P<text>.*))"),
]
SPLITS = [*OWN_SPLITS, *(each for preset in PRESETS.values() for each in preset.splits)]
NAMED = [
    Finders(ProxySettings(tool=("search",), tag=("doc",), split=tuple(splits)))
    for splits in ([], OWN_SPLITS[:1], OWN_SPLITS[1:2])
]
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


def results_with_runs(texts: Sequence[str]) -> Iterator[Turn]:
    """Yield what is found in a named tool's result, which has those text parts."""
    parts = tuple(part for text in texts for part in (Mark.BREAK, text))[1:]
    prompt = Transcript(0, "", (Turn("tool", parts, call=Call("search")),))
    return (finders.find(prompt, {})[0].turns[0] for finders in NAMED)


def wrapped(piece: str) -> list[str]:
    return [json.dumps(value) for value in (piece, {"r": piece}, [{"text": piece}] * 2)]


def breaks_json(chance: random.Random) -> str | None:
    """Return a result in JSON that is JSON no more, once it is reversed and shortened."""
    piece = "".join(chance.choices(STRUCTURES, k=chance.randint(1, 8)))
    for text in wrapped(piece):
        for turn in results_with_runs([text]):
            if turn.run is None or not (turn.run.escaped or is_json(text)):
                continue
            documents = tuple(each._replace(short='"\\\n') for each in turn.run.documents)
            run = turn.run.choose(order=tuple(reversed(range(len(documents)))))
            try:
                json.loads(joined(turn_parts(turn._replace(run=run._replace(documents=documents)))))
            except ValueError:
                return text
    return None


def loses_parts(chance: random.Random) -> str | None:
    """Return a result's parts if they are not written as they came."""
    texts = ["".join(chance.choices(STRUCTURES, k=chance.randint(0, 3))) for _ in range(4)]
    for turn in results_with_runs(texts):
        written = (each if isinstance(each, str) else "\0" for each in turn_parts(turn))
        if "".join(written).split("\0") != texts:
            return "\0".join(texts)
    return None


def read_structures(text: str) -> object:
    results = (turn for each in (text, *wrapped(text)) for turn in results_with_runs([each]))
    return list(turns_with_runs(text)), list(results)


def loses_text(chance: random.Random) -> str | None:
    """Return a random text if it is not written as it came, or loses something when reversed."""
    piece = "".join(chance.choices(chance.choice((CHUNKS, STRUCTURES)), k=chance.randint(1, 12)))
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
    scores = fields.scores((markup,)), fields.unscored((markup,))
    return is_sorted, list(names), scores, fields.overlap(markup, markup)


def read_labels(text: str) -> object:
    mapped = LABELS.mapped(text)
    return mapped, LABELS.settled(text, 0), LABELS.is_miscited(text, text), numbers_in([text])


RESULTS = loses_text, loses_parts, breaks_json
TIMED: dict[str, tuple[Sequence[str], Callable[[str], object]]] = {
    "the finders": (CHUNKS, lambda text: list(turns_with_runs(text))),
    "the structures": (STRUCTURES, read_structures),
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

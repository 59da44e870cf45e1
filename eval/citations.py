"""How often a model cites the right document, with the client's labels and with weaver's."""

import argparse
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from eval import arguments
from weaver import Weaver
from weaver.rewrite.labels import key_line, new_label

SYSTEM = (
    "Answer the question from the documents. "
    "After the answer, cite the document that supports it by its number in square brackets."
)
DOCUMENTS = 4
ORDINALS = "first", "second", "third", "fourth"
WORDS = range(8, 23)  # in a sentence that can stand for a document
CLIENT = "client's prompt"
NO_KEY = "labels, no key"
KEY = "labels and key"


class Question(NamedTuple):
    query: str
    answer: str
    texts: list[str]  # in the retriever's order
    gold: int
    order: list[int]  # in which weaver sends them


class Layout(NamedTuple):
    context: str
    labels: list[str]  # in the retriever's order


def rows(path: Path) -> Iterator[Any]:
    with path.open(encoding="utf-8") as lines:
        yield from (json.loads(line) for line in lines if line.strip())


def words(text: str) -> set[str]:
    return set(re.findall(r"\w{4,}", text.casefold()))


def sentences(text: str, query: str) -> list[str]:
    """Return whole sentences without brackets, those with most of the query's words first."""
    pieces = re.split(r"(?<=[a-z0-9)]{2}[.?!])\s+(?=[A-Z])", text)
    plain = [piece for piece in pieces if "[" not in piece]
    return sorted(plain, key=lambda piece: -len(words(piece) & words(query)))


def shortened(row: Mapping[str, Any], corpus: Mapping[str, str], weaver: Weaver) -> Question | None:
    """Cut each document to a short sentence, so that only the gold one holds an answer."""
    chunks = row["chunks"][:DOCUMENTS]
    plan = weaver.plan([corpus[chunk] for chunk in chunks])
    weaver.record(plan)
    if len(chunks) < DOCUMENTS or row["gold"][0] not in chunks:
        return None
    gold = chunks.index(row["gold"][0])
    answer = min(row["answers"], key=len)
    texts = []
    for rank, chunk in enumerate(chunks):
        found = sentences(corpus[chunk], row["query"])
        if rank == gold:
            found = [text for text in found if answer in text][:1]
        else:
            found = [text for text in found if answer.casefold() not in text.casefold()]
        short = [text for text in found if len(text.split()) in WORDS]
        if not short:
            return None
        texts.append(short[0])
    if len(set(texts)) < DOCUMENTS:
        return None
    order = [rank for rank in plan.order if rank is not None]
    return Question(row["query"].strip(), answer, texts, gold, order)


def layouts(question: Question) -> dict[str, Layout]:
    """Arms that share a prefix come together, for the engine's cache."""
    numbers = [str(rank + 1) for rank in range(DOCUMENTS)]
    numbered = "\n".join(f"[{n}] {text}" for n, text in zip(numbers, question.texts, strict=True))
    labels = [new_label(text, "", ()) for text in question.texts]
    labelled = "\n".join(f"[{labels[rank]}] {question.texts[rank]}" for rank in question.order)
    key = key_line(dict(zip(labels, numbers, strict=True)))
    return {
        CLIENT: Layout(numbered, numbers),
        NO_KEY: Layout(labelled, labels),
        KEY: Layout(f"{labelled}\n{key}", labels),
    }


class Model:
    """An engine that continues the assistant's message, as llama.cpp does."""

    def __init__(self, url: str, log: Path | None) -> None:
        self.url = url.rstrip("/")
        self.log = log
        earlier = rows(log) if log and log.exists() else ()
        self.replies: dict[str, str] = {json.dumps(row["body"]): row["reply"] for row in earlier}

    def reply(self, context: str, query: str, start: str) -> str:
        messages = [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": f"{context}\n\nQuestion: {query}"},
            {"role": "assistant", "content": start},
        ]
        body = {"messages": messages, "temperature": 0, "max_tokens": 8, "stop": ["]"]}
        if json.dumps(body) in self.replies:
            return self.replies[json.dumps(body)]
        try:
            response = httpx.post(f"{self.url}/v1/chat/completions", json=body, timeout=600)
            response.raise_for_status()
        except httpx.HTTPError as error:
            raise OSError(f"{self.url}: {error}") from error
        content: str = response.json()["choices"][0]["message"]["content"]
        reply = content.removeprefix(start)
        if self.log:
            with self.log.open("a", encoding="utf-8") as file:
                print(json.dumps({"body": body, "reply": reply}), file=file)
        return reply


def cited(model: Model, question: Question, layout: Layout) -> str:
    """Judge the first run of digits in the citation."""
    reply = model.reply(layout.context, question.query, f"{question.answer} [")
    number = re.search(r"\d+", reply)
    if not number:
        return "no number"
    if number[0] == layout.labels[question.gold]:
        return "right"
    if number[0] in layout.labels:
        return "another document"
    return "small number" if len(number[0]) <= 2 else "miscopy"


def looked_up(model: Model, question: Question, layout: Layout, rank: int) -> bool:
    """Ask for a document by its place for the client, and see whose opening the model quotes."""
    source = f"the {ORDINALS[rank]} source"
    reply = model.reply(layout.context, f"What does {source} say?", f'Quoting {source}: "')
    quoted = reply.strip()[:20]
    return bool(quoted) and question.texts[rank].startswith(quoted)


def difference(before: Sequence[bool], after: Sequence[bool]) -> list[str]:
    """Return gains and losses, Bonett and Price's 95% interval, and McNemar's exact p."""
    pairs = Counter(zip(before, after, strict=True))
    gained = pairs[False, True]
    lost = pairs[True, False]
    size = len(before) + 2
    middle = (gained - lost) / size
    half = 1.96 * math.sqrt(((gained + lost + 2) / size - middle**2) / size)
    low = 100 * max(middle - half, -1)
    high = 100 * min(middle + half, 1)
    points = 100 * (gained - lost) / len(before)
    tail = sum(math.comb(gained + lost, k) for k in range(min(gained, lost) + 1))
    p = min(1, 2 * tail / 2 ** (gained + lost))
    return [f"{gained} / {lost}", f"{points:+.1f} ({low:+.1f} to {high:+.1f})", f"{p:.2g}"]


def table(head: Sequence[str], body: Sequence[Sequence[object]]) -> str:
    lines = [head, ["---"] * len(head), *body]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def report(asked: Sequence[Question], outcomes: Mapping[str, Sequence[str]]) -> str:
    right = {arm: [kind == "right" for kind in kinds] for arm, kinds in outcomes.items()}
    first = [question.gold == 0 for question in asked]
    errors = ["another document", "miscopy", "small number", "no number"]
    scores = []
    details = []
    for arm, hits in right.items():
        change = [""] * 3 if arm == CLIENT else difference(right[CLIENT], hits)
        scores.append([arm, f"{sum(hits)} ({sum(hits) / len(hits):.0%})", *change])
        on_top = sum(hit and top for hit, top in zip(hits, first, strict=True))
        details.append([arm, on_top, sum(hits) - on_top, *map(outcomes[arm].count, errors)])
    head = ["arm", f"right, of {len(asked)}", "gained / lost", "points (95% interval)", "p"]
    ranks = [f"right, of {sum(first)} ranked first", f"right, of {first.count(False)} lower"]
    return table(head, scores) + "\n" + table(["arm", *ranks, *errors], details)


def run(args: argparse.Namespace) -> None:
    corpus = {row["id"]: row["text"] for row in rows(args.corpus)}
    weaver = Weaver()
    usable = filter(None, (shortened(row, corpus, weaver) for row in rows(args.trace)))
    asked = list(islice(usable, args.skip, args.skip + args.questions))
    if not asked:
        raise OSError(f"{args.trace}: no usable question")
    model = Model(args.engine, args.log)
    outcomes: dict[str, list[str]] = {}
    found = Counter[str]()
    for index, question in enumerate(asked):
        for arm, layout in layouts(question).items():
            outcomes.setdefault(arm, []).append(cited(model, question, layout))
            if index < args.lookups:
                found[arm] += looked_up(model, question, layout, index % DOCUMENTS)
    moved = sum(question.order != sorted(question.order) for question in asked)
    print(f"Weaver changes the order for {moved} of {len(asked)} questions.\n")
    print(report(asked, outcomes))
    if found:
        head = ["arm", f"quotes the source asked for, of {min(args.lookups, len(asked))}"]
        print(table(head, list(found.items())))


def main(given: Sequence[str] | None = None) -> None:
    parser = arguments.with_texts(__doc__, "http://127.0.0.1:8080")
    parser.add_argument("--questions", type=arguments.positive, default=120)
    parser.add_argument("--skip", type=arguments.positive, default=0, help="usable questions")
    parser.add_argument(
        "--lookups", type=arguments.positive, default=0, help="times to ask for a source by place"
    )
    parser.add_argument("--log", type=Path, help="keeps one model's replies, to resume a run")
    arguments.run(parser, run, given)


if __name__ == "__main__":
    main()

"""What each of the proxy's steps does to a real model's answers and citations.

The engine is llama.cpp, whose grammar holds the model to the form `The answer is "words" [number]`.
Or else `--engine` names a model of the T5 family, which answers and cannot cite.
"""

import argparse
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from starlette.testclient import TestClient

from eval import arguments
from eval.applications.engine import CHAT, Json, listening
from weaver.proxy import create_app
from weaver.quality.scoring import f1, paired
from weaver.replay.readers import rows

OPENING = "The answer is "
SYSTEM = f"""\
Answer the question from the documents, in as few words as you can, and cite the document that has \
the answer. For example:

Documents:
[7] The river froze in the winter of 1740.
[8] The bridge was built by Anna Roth in 1822.

Question: Who built the bridge?

{OPENING}"Anna Roth" [8]"""
GRAMMAR = rf'root ::= "{OPENING}\"" [^\n\["]{{1,48}} "\" [" [0-9]{{1,7}} "]"'
DOCUMENTS = 3
WORDS = range(10, 21)
"""In a sentence that can stand for a paragraph."""
WARM_UP = 1000
"""Requests that go through the proxy first, and that the model never gets."""


class Passage(NamedTuple):
    id: int
    text: str


class Question(NamedTuple):
    query: str
    answers: list[str]
    passages: list[Passage]  # in the retriever's order
    gold: int | None  # the rank of the one that has the answer

    @property
    def needed(self) -> Passage:
        return self.passages[self.gold or 0]


class Call(NamedTuple):
    """An application's request, and how it would cite the right passage."""

    messages: list[Json]
    right: str

    def body(self, reader: int) -> Json:
        messages = [said("system", SYSTEM), *self.messages]
        return {"model": "m", "messages": messages, "user": f"reader {reader}"}


Application = Callable[[Question, Question], list[Call]]
"""Takes a question and one that could come before it, and gives a conversation's requests."""


def sentences(text: str) -> list[str]:
    pieces = re.split(r"(?<=[a-z0-9)]{2}[.?!])\s+(?=[A-Z])", text)
    return [each for each in pieces if len(each.split()) in WORDS and not set(each) & set('["\n')]


def has_answer(text: str, answers: Sequence[str]) -> bool:
    return any(answer in text for answer in answers)


def questions(trace: Path, corpus: Path) -> list[Question]:
    """Each paragraph is cut, once for all, to the sentence that answers most of its questions."""
    asked = [row for _, row in rows(trace)]
    answers_in = defaultdict(list)
    for row in asked:
        answers_in[row["gold"][0]].append(row["answers"])
    passages: dict[str, Passage] = {}
    for number, (_, row) in enumerate(rows(corpus)):
        votes = {
            text: sum(has_answer(text, answers) for answers in answers_in[row["id"]])
            for text in sentences(row["text"])
        }
        if votes:
            passages[row["id"]] = Passage(10 + number % 90, max(votes, key=votes.__getitem__))
    found = []
    for row in asked:
        names = [name for name in row["chunks"] if name in passages][:DOCUMENTS]
        having = [name for name in names if has_answer(passages[name].text, row["answers"])]
        gold = names.index(having[0]) if having == row["gold"][:1] else None
        shown = [passages[name] for name in names]
        if len({passage.id for passage in shown}) == DOCUMENTS:
            found.append(Question(row["query"].strip(), row["answers"], shown, gold))
    return found


def numbers(question: Question, ranked: bool) -> list[str]:
    return [str(rank if ranked else each.id) for rank, each in enumerate(question.passages, 1)]


def right(question: Question, ranked: bool) -> str:
    return numbers(question, ranked)[question.gold or 0]


def listed(question: Question, ranked: bool) -> str:
    pairs = zip(numbers(question, ranked), question.passages, strict=True)
    return "\n".join(f"[{number}] {passage.text}" for number, passage in pairs)


def said(role: str, content: str, **more: Any) -> Json:
    return {"role": role, "content": content, **more}


def answered(question: Question) -> str:
    return f'{OPENING}"{min(question.answers, key=len)}" [{right(question, False)}]'


def single(form: str, ranked: bool) -> Application:
    def calls(question: Question, _: Question) -> list[Call]:
        content = form.format(documents=listed(question, ranked), query=question.query)
        return [Call([said("user", content)], right(question, ranked))]

    return calls


def chat(question: Question, earlier: Question) -> list[Call]:
    """The history has the earlier question and its answer, and not its documents."""
    (first,) = single(FIRST, False)(earlier, earlier)
    (second,) = single(FIRST, False)(question, earlier)
    history = [said("user", earlier.query), said("assistant", answered(earlier))]
    return [first, second._replace(messages=history + second.messages)]


def agent(question: Question, earlier: Question) -> list[Call]:
    """The history keeps the earlier search's results."""

    def searched(each: Question, id_: str) -> list[Json]:
        call = {"id": id_, "type": "function", "function": {"name": "search", "arguments": "{}"}}
        hits = json.dumps([{"id": one.id, "text": one.text} for one in each.passages])
        asking = said("assistant", "", tool_calls=[call])
        return [said("user", each.query), asking, said("tool", hits, tool_call_id=id_)]

    first = searched(earlier, "call00001")
    second = [*first, said("assistant", answered(earlier)), *searched(question, "call00002")]
    return [Call(first, right(earlier, False)), Call(second, right(question, False))]


FIRST = "Documents:\n{documents}\n\nQuestion: {query}"
LAST = "Question: {query}\n\nDocuments:\n{documents}"
BY_ID: dict[str, Any] = {"split": r"^\[\d\d\]|(?P<end>^Question:|\Z)"}
BY_RANK = {"split": r"^\[(?P<label>[1-6])\]|(?P<end>^Question:)"}
"""Neither takes the example in the instructions for documents."""
STEPS: dict[str, tuple[Application, Mapping[str, Any]]] = {
    "labels": (single(FIRST, True), BY_RANK),
    "chunks_first": (single(LAST, False), BY_ID | {"layout": "chunks_first"}),
    "references": (agent, {"tool": "search", "references": True}),
    "append_only": (chat, BY_ID | {"layout": "append_only"}),
    "auto": (single(FIRST, True), {"auto": True}),
}


def served(url: str, messages: list[Json]) -> str:
    is_judging = messages[0]["role"] != "system"
    form = {"max_tokens": 3} if is_judging else {"max_tokens": 40, "grammar": GRAMMAR}
    body = {"messages": messages, "temperature": 0, **form}
    response = httpx.post(url.rstrip("/") + CHAT, json=body, timeout=600).raise_for_status()
    return str(response.json()["choices"][0]["message"]["content"])


def in_process(name: str) -> Callable[[list[Json]], str]:
    """It gets the messages' texts, and instructions that have no example."""
    from eval.reader import Reader

    reader = Reader(name)
    brief = said("system", "Answer the last question from the documents.")

    def answer(messages: list[Json]) -> str:
        return reader.answer([[brief if m["role"] == "system" else m for m in messages]])[0]

    return answer


class Engine:
    """Stands in front of the model, and asks it only while it has no `script`, and only once."""

    def __init__(self, engine: str, log: Path | None) -> None:
        self.script = ""
        self.unchanged = ""  # a prompt that needs no answer
        self.prompt = ""  # the latest
        self._model = partial(served, engine) if "://" in engine else in_process(engine)
        self._log = log
        earlier = rows(log) if log and log.exists() else ()
        self._replies = {row["prompt"]: row["reply"] for _, row in earlier}

    def __call__(self, route: str, body: Json) -> Json:
        self.prompt = json.dumps(body["messages"])
        script = self.script or "Yes." * (self.prompt == self.unchanged)
        if not script and self.prompt not in self._replies:
            self._ask(body["messages"])
        message = said("assistant", script or self._replies[self.prompt])
        return {"choices": [{"index": 0, "message": message}]}

    def _ask(self, messages: list[Json]) -> None:
        reply = self._replies[self.prompt] = self._model(messages)
        if self._log:
            with self._log.open("a", encoding="utf-8") as file:
                print(json.dumps({"prompt": self.prompt, "reply": reply}), file=file)


class Score(NamedTuple):
    f1: float
    cites: bool


class Pair(NamedTuple):
    before: Score
    after: Score
    is_reordered: bool


def is_reordered(question: Question, prompt: str) -> bool:
    """Tell whether a prompt, as JSON, has the passages in another order than the retriever's."""
    places = [prompt.find(json.dumps(each.text)[1:-1]) for each in question.passages]
    return places != sorted(places)


def scores(engine: Engine, step: str, asked: Sequence[Question]) -> Iterator[Pair]:
    """Yield the scores without weaver and with it, for each question whose prompt it changes."""
    application, settings = STEPS[step]
    having = by_passage(asked)

    def score(reply: Json, question: Question, call: Call) -> Score:
        content = reply["choices"][0]["message"]["content"]
        answer, _, cited = content.removeprefix(OPENING).partition(" [")
        return Score(f1(answer, question.answers), cited == f"{call.right}]")

    with listening(engine) as url, TestClient(create_app(url, **settings)) as proxy:
        for place, question in enumerate(asked):
            earlier = having.get(question.needed, asked[0])
            *history, call = application(question, earlier)
            is_measured = place >= WARM_UP and question.gold is not None
            if history and not (is_measured and question.needed in having):
                continue
            engine.script = answered(earlier)
            for each in history:
                proxy.post(CHAT, json=each.body(place))
            engine.script = "" if is_measured else "Yes."
            body = call.body(place)
            engine.unchanged = json.dumps(body["messages"])
            reply = proxy.post(CHAT, json=body).raise_for_status().json()
            if is_measured and engine.prompt != engine.unchanged:
                woven = score(reply, question, call)
                reordered = is_reordered(question, engine.prompt)
                engine.unchanged = ""
                yield Pair(score(engine(CHAT, body), question, call), woven, reordered)


def by_passage(asked: Sequence[Question]) -> dict[Passage, Question]:
    """Return, for a passage, a question that retrieved it and has its answer in another one."""
    answerable = (each for each in asked if each.gold is not None)
    return {one: each for each in answerable for one in each.passages if one != each.needed}


def line(step: str, pairs: Sequence[Pair]) -> str:
    cells = [step, str(len(pairs))]
    for name in "f1", "cites":
        score = paired([(getattr(old, name), getattr(new, name)) for old, new, _ in pairs])
        cells += [f"{100 * score.before:.0f}", score.difference()] if score else ["", ""]
    return f"| {' | '.join(cells)} |"


def run(args: argparse.Namespace) -> None:
    asked = questions(args.trace, args.corpus)
    engine = Engine(args.engine, args.log)
    print("| step | questions | F1 | with the step | right citations | with the step |")
    print("|---" * 6 + "|")
    for step in args.step or STEPS:
        pairs = list(islice(scores(engine, step, asked), args.questions))
        print(line(step, pairs))
        print(line("of those, in order", [each for each in pairs if not each.is_reordered]))
        print(line("reordered", [each for each in pairs if each.is_reordered]), flush=True)


def main(given: Sequence[str] | None = None) -> None:
    parser = arguments.with_texts(__doc__, "http://127.0.0.1:8080")
    parser.add_argument("--step", action="append", choices=STEPS, help="by default, all")
    parser.add_argument("--questions", type=arguments.positive, default=100)
    parser.add_argument("--log", type=Path, help="keeps one model's replies, to resume a run")
    arguments.run(parser, run, given)


if __name__ == "__main__":
    main()

"""Traffic whose order is no ranking arrives byte for byte."""

import datetime
import difflib
import functools
import json
import random
from pathlib import Path

import pytest

from tests.learning import applications
from tests.learning.prose import (
    agent,
    chat,
    paragraph,
    pool,
    question,
    retrieved,
    searches,
    sentence,
)
from tests.rewrite.driver import proxy

REQUESTS = 120
"""About three times what a ranking of the same passages takes to prove."""
POOL = pool()
CASES = []


def case(make):
    """It takes a generator of random numbers and the request's number, and returns a body."""
    CASES.append(pytest.param(make, id=make.__name__))
    return make


def cases(**forms):
    def add(make):
        for name, form in forms.items():
            CASES.append(pytest.param(functools.partial(make, form), id=f"{make.__name__}-{name}"))
        return make

    return add


def drawn(rng, count):
    """Return passages as a search would, so that only their layout shows they are no ranking."""
    return [doc["text"] for doc in retrieved(rng, count=count)]


@functools.cache
def files():
    paths = sorted((Path(__file__).parents[2] / "weaver" / "core").glob("*.py"))
    texts = {path.name: path.read_text("utf-8")[:2500] for path in paths}
    return [(name, text) for name, text in texts.items() if len(text) > 1000][:8]


@case
def read_file(rng, _number):
    _, text = rng.choice(files())
    lines = list(enumerate(text.splitlines(), 1))[rng.randrange(20) :]
    return agent(question(rng), "\n".join(f"{n:6}\t{line}" for n, line in lines), "read_file")


@case
def grep(rng, _):
    hits = (
        f"{name}:{n}:{line}"
        for name, text in rng.sample(files(), 3)
        for n, line in enumerate(text.splitlines(), 1)
        if len(line) > 70
    )
    return agent(question(rng), "\n".join(hits), "grep")


@case
def diffs(rng, _):
    lines = []
    for name, text in rng.sample(files(), 3):
        old = text.splitlines()[:25]
        lines += difflib.unified_diff(old, old[::2], name, name, lineterm="")
    return agent(question(rng), "\n".join(lines), "bash")


@cases(
    tags='<file path="{}">\n{}\n</file>',
    headers="File: {}\n```python\n{}\n```",
    bare="# {}\n{}",
)
def open_files(form, rng, _):
    shown = "\n\n".join(form.format(*each) for each in rng.sample(files(), 3))
    return chat(f"These files are open.\n{shown}\n\nTask: {question(rng)}")


def _edited(rng, text):
    return text if rng.random() < 0.7 else f"{text} {sentence(rng)}"


@case
def one_draft(rng, _):
    draft = "\n\n".join(rng.sample(POOL[:6], 6))
    return chat(f"{question(rng)}\n\nMy draft:\n{draft}")


@case
def one_draft_edited(rng, _):
    draft = "\n\n".join(_edited(rng, text) for text in rng.sample(POOL[:6], 6))
    return chat(f"{question(rng)}\n\nMy draft:\n{draft}")


@case
def one_draft_cut(rng, _):
    draft = "\n\n".join(rng.sample(POOL[:6], rng.randint(4, 6)))
    return chat(f"{question(rng)}\n\nMy draft:\n{draft}")


def _reworded(rng, text):
    words = text.split()
    words[rng.randrange(len(words))] = sentence(rng, 2)
    return text if rng.random() < 0.5 else " ".join(words)


@cases(kept=lambda rng, text: text, edited=_edited, reworded=_reworded)
def many_drafts(edit, rng, _):
    own = pool(seed=rng.randrange(1, 25), size=5)
    draft = "\n\n".join(edit(rng, text) for text in rng.sample(own, 5))
    return chat(f"{question(rng)}\n\nMy draft:\n{draft}")


@case
def transcripts(rng, _):
    start = rng.randrange(10)
    said = enumerate(POOL[start : start + rng.randint(4, 6)], start)
    lines = "\n".join(f"{('Ann', 'Bob')[n % 2]}: {text}" for n, text in said)
    return chat(f"The call:\n{lines}\n\nQuestion: {question(rng)}")


@case
def scripted_calls(rng, _):
    """An operator's stock answers come in any order, each after what the caller said."""
    turns = (f"Caller: {paragraph(rng, 2)}\nOperator: {text}" for text in drawn(rng, 4))
    return chat("Sum up this call.\n" + "\n".join(turns) + "\nSummary:")


@case
def stock_paragraphs(rng, _):
    """Letters have a few, among the writer's own."""
    parts = [*drawn(rng, 2), *(paragraph(rng) for _ in range(4))]
    return chat("Proofread this letter.\n\n" + "\n\n".join(rng.sample(parts, 6)) + "\n\nThanks.")


@case
def fixed_examples(rng, _):
    shown = "\n\n".join(f"Example {n}:\n{text}" for n, text in enumerate(POOL[:4], 1))
    return chat(f"{shown}\n\nInput: {paragraph(rng)}")


@cases(
    letters=("Answer A:\n{}", "Answer B:\n{}"),
    numbers=("Response 1:\n{}", "Response 2:\n{}"),
    three=("Answer A: {}", "Answer B: {}", "Answer C: {}"),
    brackets=("[Start of A]\n{}\n[End of A]", "[Start of B]\n{}\n[End of B]"),
    tags=("<first>{}</first>", "<second>{}</second>"),
    attributes=tuple(f'<answer id="{letter}">{{}}</answer>' for letter in "ABC"),
    options=("A. {}", "B. {}", "C. {}", "D. {}"),
    parentheses=("(a) {}", "(b) {}", "(c) {}", "(d) {}"),
    headings=("### Answer A\n{}", "### Answer B\n{}", "### Answer C\n{}"),
    roles=("Premise: {}", "Hypothesis: {}"),
)
def judge(forms, rng, _):
    answers = drawn(rng, len(forms))
    shown = "\n\n".join(map(str.format, forms, answers))
    return chat(f"Question: {question(rng)}\n\n{shown}\n\nWhich is best?")


def _dated(rng, form, is_descending):
    """Items are updated, so the same ones come in other orders."""
    days = sorted(rng.sample(range(300), 4), reverse=is_descending)
    dates = [str(datetime.date(2025, 1, 1) + datetime.timedelta(day)) for day in days]
    rows = [{"date": d, "text": t} for d, t in zip(dates, drawn(rng, 4), strict=True)]
    shown = "\n\n".join(form.format(**row) for row in rows) if form else json.dumps(rows)
    return agent(question(rng), shown, "list_notes")


DATED = {"json": "", "headers": "Date: {date}\n{text}", "lines": "{date} {text}"}


@cases(**DATED, above="{date}\n{text}")
def oldest_first(form, rng, _):
    return _dated(rng, form, is_descending=False)


@cases(**DATED)
def newest_first(form, rng, _):
    return _dated(rng, form, is_descending=True)


@cases(steps="Step {}: {}", numbers="{}. {}")
def recipes(form, rng, _):
    steps = sorted(rng.sample(range(len(POOL)), 5))
    shown = "\n".join(form.format(n, POOL[step]) for n, step in enumerate(steps, 1))
    return chat(f"The recipe:\n{shown}\n\nQuestion: {question(rng)}")


@case
def mail_threads(rng, _):
    """One client puts the newest first, and another the oldest."""
    thread = pool(seed=rng.randrange(1, 9), size=6)[: rng.randint(3, 6)]
    mails = [f"From: p{n % 2}@example.com\nSubject: Plans\n\n{t}" for n, t in enumerate(thread)]
    shown = "\n\n".join(mails[:: rng.choice((1, -1))])
    return chat(f"The thread:\n{shown}\n\nTask: {question(rng)}")


@case
def sliding_windows(rng, n):
    shown = "\n\n".join(POOL[n % 12 : n % 12 + 5])
    return chat(f"Translate this.\n\n{shown}\n\nNote: {question(rng)}")


@case
def logs(rng, n):
    lines = (f"12:{n % 60:02}:{10 + k} WARN {text}" for k, text in enumerate(drawn(rng, 5)))
    return agent(question(rng), "\n".join(lines), "tail")


@case
def tables(rng, _):
    rows = "\n".join(f"| {POOL.index(text)} | {text} |" for text in drawn(rng, 5))
    return chat(f"The table:\n| id | note |\n|---|---|\n{rows}\n\nQuestion: {question(rng)}")


def is_untouched(send, body):
    raw = json.dumps(body).encode()
    send(raw)
    return send.last.body == raw


@pytest.mark.parametrize("make", CASES)
def test_it_arrives_byte_for_byte(make):
    send, rng = proxy(tag=(), auto=True), random.Random(0)
    assert [n for n in range(REQUESTS) if not is_untouched(send, make(rng, n))] == []


def test_a_ranking_of_the_same_passages_does_not():
    send, rng = proxy(tag=(), auto=True), random.Random(0)
    bodies = (agent(question(rng), "\n".join(drawn(rng, 4))) for _ in range(REQUESTS // 2))
    assert not all(is_untouched(send, body) for body in bodies)


@pytest.mark.parametrize("layout", [applications.question_last, applications.numbered])
def test_a_proof_is_not_lent_to_another_application_with_the_same_key(layout):
    send, rng = proxy(tag=(), auto=True), random.Random(0)
    moved = 0
    for asked, docs in searches(120):
        moved += not is_untouched(send, layout(asked, docs))
        draft = "\n\n".join(rng.sample(POOL[:5], 5))
        assert is_untouched(send, chat(f"{draft}\n\n{question(rng)}", "You edit drafts."))
    assert moved > 30

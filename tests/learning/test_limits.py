"""Any text is safe, at a cost that its size bounds."""

import functools
import random
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eval.memory import size
from tests.learning import applications
from tests.learning.prose import chat, paragraph, pool, question, searches, text_of
from tests.rewrite.driver import proxy, unlabelled
from tests.work import lines
from weaver.rewrite.learning import layouts, pages

PROVEN = applications.joined, applications.numbered, applications.footers, applications.bedrock
MARKUP = [
    *("\n", "\n\n", "\r\n", " ", "[1] ", "[2] ", "[3] ", "\nSource: ", "Question: ", "\n---\n"),
    *("<content>", "</content>", "</search_result>", '{"text": "', '"}', "[", "]", "\\", "```"),
]
TEXTS = st.lists(st.sampled_from(MARKUP + pool()[:6]) | st.text(max_size=8), max_size=5)


@functools.cache
def taught(layout):
    send = proxy(tag=(), auto=True)
    for each in searches(45):
        send(layout(*each))
    assert send.last.plan
    return send


@pytest.mark.parametrize("layout", PROVEN)
@settings(max_examples=40)
@given(st.lists(TEXTS.map("".join), min_size=1, max_size=6))
def test_any_text_in_a_proven_layout_keeps_its_words(layout, texts):
    send = taught(layout)
    asked, *found = texts
    body = layout(asked, [{"title": "a.md", "text": text} for text in (*found, *pool()[:3])])
    came, sent = text_of(body), text_of(send(body))
    sent = unlabelled(send, sent) if send.last.plan else sent
    assert set(re.findall(r"\w+", came)) <= set(re.findall(r"\w+", sent))
    assert Counter(text in sent for text in pool() if text in came)[False] == 0


def _name(n):
    return "".join(chr(ord("a") + int(digit)) for digit in str(n))


HOSTILE = {
    "leads": lambda n: "".join(f"{_name(k)}: words\n" for k in range(n // 2)) * 2,
    "headers": lambda n: "".join(f"[{k}] {pool()[k % 30][:110]}\n" for k in range(n)),
    "lines": lambda n: "".join(f"{_name(k)}.\n" for k in range(n)),
    "tags": lambda n: "".join(f"<t{k % 7}>words and more words</t{k % 7}>" for k in range(n)),
}


@pytest.mark.parametrize("shape", HOSTILE)
def test_ten_times_the_text_takes_about_ten_times_the_work(shape):
    def work(count):
        send, rng = proxy(tag=(), auto=True), random.Random(0)
        *before, last = (chat(HOSTILE[shape](count) + question(rng)) for _ in range(7))
        for body in before:  # from which its lines become a template
            send(body)
        return lines(lambda: send(last))

    assert work(600) < 15 * work(60)


def test_memory_and_work_stay_flat_on_requests_that_all_differ(monkeypatch):
    monkeypatch.setattr("weaver.rewrite.learning._BARREN", 32)
    monkeypatch.setattr("weaver.rewrite.learning._CONVERSATIONS", 32)
    monkeypatch.setattr(pages, "_REMEMBERED", 128)
    monkeypatch.setattr(layouts, "_PASSAGES", 128)
    monkeypatch.setattr(layouts, "_LAYOUTS", 64)
    send, rng = proxy(tag=(), auto=True), random.Random(0)

    def another():
        send(chat("\n\n".join(paragraph(rng, 3) for _ in range(3))))

    def measured():
        for _ in range(100):
            another()
        learner = send.rewriter._learner
        return size(learner) - size(learner._memory) - size(learner._teller), lines(another)

    (memory, work), _, (later_memory, later_work) = measured(), measured(), measured()
    assert later_memory < 1.1 * memory
    assert later_work < 1.1 * work

"""Layouts are learned with no fault, and what is no document keeps its place in them."""

import random
import re

import pytest

from tests.learning import applications
from tests.learning.prose import (
    RULES,
    bare,
    chat,
    corpus,
    paragraph,
    pool,
    question,
    searches,
    text_of,
)
from tests.rewrite.driver import answered, proxy

BEHIND_THE_QUESTION = (applications.autogen,)
"""Their documents cannot be moved ahead of it, so that no order would be cached."""
TITLE = re.compile(r"f\d+x\.md")


def order(text, docs):
    return sorted(range(len(docs)), key=lambda rank: text.index(docs[rank]["text"]))


def nearest(pattern, text, doc, is_above):
    above, _, below = text.partition(doc["text"])
    return (re.findall(pattern, above)[-1:] if is_above else re.findall(pattern, below)[:1]) or None


def check(send, layout, asked, docs):
    """Send one request, look for faults, and tell whether its documents were reordered."""
    body = layout(asked, docs)
    came, sent = text_of(body), text_of(send(body))
    docs = [doc for doc in docs if doc["text"] in came]
    assert [sent.count(doc["text"]) for doc in docs] == [1] * len(docs)
    assert (sent.count(asked), sent.count(RULES)) == (came.count(asked), came.count(RULES))
    is_above = nearest(TITLE, came, docs[0], is_above=True) is not None
    for doc in docs if TITLE.search(came) else ():
        assert nearest(TITLE, sent, doc, is_above) == [doc["title"]]
    if pattern := applications.LABELS.get(layout.__name__):
        cited = (nearest(pattern, text, docs[-1], is_above=True) for text in (came, sent))
        theirs, ours = (f"See [{label}]." for (label,) in cited)
        assert answered(send, ours) == theirs
    return order(sent, docs) != order(came, docs)


@pytest.mark.parametrize("layout", applications.LAYOUTS)
def test_it_is_learned_with_no_fault(layout):
    send = proxy(tag=(), auto=True)
    traffic = searches(60)
    moved, found = zip(
        *((check(send, layout, *each), send.last.plan) for each in traffic), strict=True
    )
    assert not any(found[:8])
    assert sum(plan is not None for plan in found[-20:]) >= 15
    assert any(moved) or layout in BEHIND_THE_QUESTION


def test_two_documents_are_enough():
    send, rng, moved = proxy(tag=(), auto=True), random.Random(0), []
    for _ in range(200):
        start = rng.randrange(78)
        docs = rng.sample(corpus(size=80)[start : start + 3], 2)
        moved.append(check(send, applications.joined, question(rng), docs))
    assert any(moved)


@pytest.mark.parametrize("joiner", ["\n", "\n\n"])
def test_a_title_with_no_lead_stays_above_its_text(joiner):
    def titled(asked, docs):
        found = joiner.join(f"{doc['title']}{joiner}{doc['text']}" for doc in docs)
        return chat(asked, f"{RULES}\n\n{found}")

    send = proxy(tag=(), auto=True)
    for n, (asked, docs) in enumerate(searches(120)):
        docs = [doc | {"title": f"f{int(doc['id'][1:]) // 3}x.md"} for doc in docs]
        if n % 3 == 0:
            docs[n % 4] |= {"text": paragraph(random.Random(n))}
        check(send, titled, asked, docs)


def test_a_score_is_never_beside_another_text():
    send = proxy(tag=(), auto=True)
    for asked, docs in searches(90):
        sent = text_of(send(applications.scored(asked, docs)))
        for doc in docs:
            header = sent.partition(doc["text"])[0].splitlines()[-1]
            assert re.findall(r"\d\.\d+", header) in ([], [str(doc["score"])])
            assert str(doc["score"]) in sent


@pytest.mark.parametrize("users", [4, 40])
@pytest.mark.parametrize("side", ["above", "below"])
def test_a_users_words_beside_bare_documents_stay_whole_at_their_end(side, users):
    send, rng = proxy(tag=(), auto=True), random.Random(1)
    for asked, docs in searches(140):
        profile = rng.choice(pool(seed=9, size=users))
        if side == "above":
            own = f"{paragraph(rng)}\n\n{profile}\n\n"
            sent = send(chat(asked, own + bare(docs)))
            assert own in text_of(sent)
            assert text_of(sent).index(own) < min(text_of(sent).index(d["text"]) for d in docs)
        else:
            own = f"\n\n{profile}\n\n{asked}"
            assert text_of(send(chat(bare(docs) + own))).endswith(own)


@pytest.mark.parametrize("form", ["{text}", "Title: {title}\nText: {text}"])
@pytest.mark.parametrize("length", [1, 5])
def test_a_changed_template_is_learned_again_and_its_new_lines_keep_their_place(form, length):
    """Its first request cannot be told from one with new documents."""
    send, rng = proxy(tag=(), auto=True), random.Random(1)
    above, below = (f"\n\n{paragraph(rng, length)}\n\n" for _ in range(2))
    moved = []
    for n, (asked, docs) in enumerate(searches(150)):
        found = "\n\n".join(form.format(**doc) for doc in docs)
        head, tail = (above, below) if n >= 60 else ("\n\n", "\n\n")
        sent = text_of(send(chat(f"Notes follow.{head}{found}{tail}Question: {asked}")))
        moved.append(order(sent, docs) != [0, 1, 2, 3])
        if n != 60:
            assert f"Notes follow.{head}" in sent
            assert sent.endswith(f"{tail}Question: {asked}")
    assert any(moved[:60])
    assert sum(moved[-30:]) >= 5

"""Generated conversations of several users at once, in every wire format."""

import json
import re
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.proxy.shapes import tagged, webui
from tests.rewrite.driver import AGENTS, ALL_ON, conversation, hits, proxy, turns_of
from tests.rewrite.test_reply_promises import whole
from tests.towns import HARBOUR, NAMES, SCHOOL, town
from weaver.formats.turns import blocks
from weaver.rewrite import layout
from weaver.rewrite.labels import key_line

USERS = "Ann", "Bob"
DOCUMENTS = [town(name) for name in NAMES[:5]]
FIXED = " ".join(
    [
        *(layout.ASK, layout.TOLD, layout.POINTER, "Above content"),
        *(key_line({"": "0"}), key_line({"1": "0", "2": "1"})),
        "Given in full earlier in this conversation. It begins",
    ]
)
LABELLED = re.compile(
    r'(?:id="|"document": ?)(\d+)(?:" name="notes.md">|, ?"content": ?")(\w+) lies'
)


def numbered(found):
    return json.dumps([{"document": n, "content": text} for n, text in enumerate(found, 1)])


SHAPES = {
    "tags": lambda found, asked: [tagged(found, asked)],
    "question first": lambda found, asked: [f"{asked}\n{tagged(found, '')}"],
    "sources": lambda found, asked: [webui(found, question=asked)],
    "hits": lambda found, asked: [asked, [hits(found)]],
    "numbered": lambda found, asked: [asked, [numbered(found)]],
    "parallel": lambda found, asked: [asked, [numbered(found), numbered(found[::-1])]],
    "more hits": lambda found, asked: [[hits(found)]],
    "more numbered": lambda found, asked: [[numbered(found)]],
    "no search": lambda found, asked: [asked],
}
STEP = st.tuples(
    st.sampled_from(USERS),
    st.sampled_from([*SHAPES]),
    st.lists(st.sampled_from(DOCUMENTS), min_size=2, max_size=4, unique=True),
    st.sampled_from([HARBOUR, SCHOOL]),
    st.sampled_from(["next"] * 5 + ["retry", "new chat", "restart", "off"]),
    st.sampled_from([False, False, True]),  # whether the model signs its turn
)
OPTIONS = st.sampled_from(
    [{"tool": "search"}, ALL_ON, ALL_ON, ALL_ON | {"excerpt": 0.3}, ALL_ON | {"keep": 2, "pin": 1}]
)


@dataclass
class Conversation:
    turns: list = field(default_factory=list)
    signed: set = field(default_factory=set)  # the indexes of some of those
    answer: str = ""
    is_signed: bool = False  # the model's next turn
    before: list = field(default_factory=list)  # the last call, as it was sent
    bound: list = field(default_factory=list)  # the last that the model has signed

    def add(self, turns):
        """The model has either answered or called a tool again."""
        if self.turns and self.is_signed:
            self.signed.add(len(self.turns))
            self.bound = self.before
        if self.turns and not isinstance(turns[0], list):
            self.turns.append(("assistant", self.answer))
        self.turns += turns

    def body(self, route, system):
        name = "input" if route == "responses" else "messages"
        body = conversation(route, [("system", system)] * (route in ("chat", "ollama")))
        body |= {"messages": {"system": system}, "responses": {"instructions": system}}.get(
            route, {}
        )
        start = len(conversation(route, [])[name])
        for n in range(len(self.turns)):
            items = conversation(route, self.turns[: n + 1])[name][start:]
            start += len(items)
            body[name] += signed(route, *items) if n in self.signed else items
        return body


def signed(route, first, *rest):
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    if route == "responses":
        return {"type": "reasoning", "summary": [], "encrypted_content": "e"}, first, *rest
    if route == "messages":
        return first | {"content": [thought, *blocks(first["content"])]}, *rest
    return first | {"thinking_blocks": [thought]}, *rest


def cite(send, route, label):
    """Return the label that the client gets, if the model writes that one."""
    raw = json.dumps(whole(route, "", f"So [{label}].", "{}")).encode()
    return re.search(r"So \[(\d+)\]", send.last.exchange.whole(raw).decode())[1]


def words(text):
    return set(re.findall(r"[^\W\d]+", text))


def check_texts_and_labels(send, route, body, sent):
    theirs, ours = (" ".join(text for _, text in turns_of(route, each)) for each in (body, sent))
    ours = re.sub(r'\(Above: .*?\)|It begins: ".*?"', "", ours)  # which may quote half a word
    assert words(ours) <= words(theirs) | words(FIXED)
    given = set(LABELLED.findall(theirs))
    for label, name in LABELLED.findall(ours):
        assert (send.last.labels.get(label, label), name) in given
    assert set(re.findall(r"\d{6}", ours)) == set(send.last.labels)


@pytest.mark.parametrize("route", AGENTS)
@settings(max_examples=50)
@given(OPTIONS, st.lists(STEP, min_size=3, max_size=9), st.sampled_from([0, 0, 0, 3]))
def test_each_call_has_its_own_texts_and_labels_and_begins_as_the_one_before(
    route, options, steps, in_system
):
    send = proxy(**options)
    talks = {user: Conversation() for user in USERS}
    for number, (user, shape, found, question, event, signs) in enumerate(steps):
        if event == "restart":
            send = proxy(**options)
            for talk in talks.values():
                talk.before = talk.bound = []
        talk = talks[user] = Conversation() if event == "new chat" else talks[user]
        if shape.startswith("more") and not talk.turns:
            continue
        if event == "retry" and talk.turns:  # the last call had no answer, and is planned afresh
            talk.before = []
        else:
            talk.add(SHAPES[shape](found, f"I am {user}, at {number}. {question}"))
        own_documents = DOCUMENTS[USERS.index(user) :][:in_system]
        body = talk.body(route, webui(own_documents, question="") if in_system else "Be kind.")
        sent = send(body, route, off=event == "off")
        check_texts_and_labels(send, route, body, sent)

        now = turns_of(route, sent)
        assert now[: len(talk.bound)] == talk.bound
        # A conversation's first documents may go ahead of all, and instructions are for a question.
        is_first_search = "layout" in options and " lies " not in str(talk.before)
        if event != "off" and not is_first_search and not in_system:
            assert now[: len(talk.before)] == talk.before
        talk.answer = f"So [{cite(send, route, next(iter(send.last.labels), '1'))}]."
        talk.before = now
        talk.is_signed = signs


@settings(max_examples=30)
@given(OPTIONS, st.lists(STEP, min_size=2, max_size=5))
def test_each_completion_has_its_own_texts_and_labels(options, steps):
    send = proxy(**options)
    for user, shape, found, question, *_ in steps:
        write = SHAPES["sources" if shape in ("sources", "numbered", "hits") else "question first"]
        body = {"prompt": write(found, f"I am {user}. {question}")[0]}
        check_texts_and_labels(send, "completions", body, send(body, "completions"))

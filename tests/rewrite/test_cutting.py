"""Excerpts and spares in the proxy."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.proxy.shapes import chat, instructed, tagged, webui
from tests.rewrite.driver import (
    AGENTS,
    ALL_ON,
    answered,
    conversation,
    hits,
    own,
    proxy,
    texts,
    turns_of,
    unlabelled,
)
from tests.towns import HARBOUR, SCHOOL, A, B, C, D, E, F, G, harbour, school
from weaver.excerpts import MARK
from weaver.rewrite import memory

ANSWER = "assistant", "So."
IN_PLACE = {"tool": "search", "references": True}
every_wire = pytest.mark.parametrize("route", AGENTS)


def agent(send, route, *turns):
    return turns_of(route, send(conversation(route, turns), route))


def contents(turn):
    return [row["content"] for row in json.loads(turn[1])]


def documents(text):
    return re.findall(r"<doc>(.*?)</doc>", text, re.S)


def asking(route, body, *queries):
    """Give the calls of a conversation their arguments, in order."""
    text = json.dumps(body)
    empty = {"messages": '"input": {}', "ollama": '"arguments": {}'}.get(route, '"arguments": "{}"')
    for query in queries:
        arguments = json.dumps({"mode": "school", "query": query})
        value = json.dumps(arguments) if empty.endswith('"') else arguments
        text = text.replace(empty, f"{empty.partition(' ')[0]} {value}", 1)
    return json.loads(text)


def test_tagged_chunks_are_cut_for_the_question():
    send = proxy(excerpt=0.3)
    (text,) = texts(send(chat(tagged([A, B, C, D], HARBOUR))))
    a, b, c, d = documents(text)
    assert (a, b, text.endswith(HARBOUR)) == (A, B, True)
    assert (harbour("Cadiz") in c, MARK in c, school("Dover") in d) == (True, True, False)
    assert texts(send(chat(tagged([A, B, C, D], HARBOUR)))) == [text]
    assert send.weaver.stats().cut == 2


def test_a_follow_up_is_cut_for_the_question_before_it_too():
    sent = proxy(excerpt=0.3)(chat(HARBOUR, "In 1850.", tagged([A, B, C], "And there?")))
    assert harbour("Cadiz") in documents(texts(sent)[-1])[2] != C


@every_wire
@pytest.mark.parametrize("options", [IN_PLACE, ALL_ON])
def test_each_result_is_cut_for_its_own_call(route, options):
    turns = ["Tell me more.", [hits([A, B, C])], [hits([D, E, F]), hits([E, D, G])]]
    send = proxy(excerpt=0.2, **options)
    send(asking(route, conversation(route, turns[:2]), HARBOUR), route)
    body = asking(route, conversation(route, turns), HARBOUR, SCHOOL, HARBOUR)
    sent = "".join(text for _, text in turns_of(route, send(body, route)))
    assert all(text in sent for text in (A, B, D, E))
    assert all(each in sent for each in (harbour("Cadiz"), school("Faro"), harbour("Genoa")))
    assert not any(each in sent for each in (school("Cadiz"), harbour("Faro"), school("Genoa")))


@every_wire
def test_an_excerpt_stays_in_its_result_when_the_rest_move(route):
    sent = agent(proxy(excerpt=0.3, **ALL_ON), route, HARBOUR, [hits([A, B, C])])
    front, result = (turn for turn in sent if turn[0] == "tool")
    assert sorted(contents(front)) == [A, B]
    assert harbour("Cadiz") in contents(result)[2] != C
    assert [row["score"] for row in json.loads(result[1])] == [0.9] * 3


def test_the_best_of_each_parallel_search_are_whole_and_are_no_spares():
    send = proxy(excerpt=0.3, keep=2, whole=1, **ALL_ON)
    sent = agent(send, "chat", HARBOUR, [hits([A, B, C]), hits([D, E, F])])
    front, *results = (contents(turn) for turn in sent if turn[0] == "tool")
    assert sorted(front) == [A, D]
    assert [len(each) for each in results] == [2, 2]
    assert (harbour("Brest") in results[0][1], harbour("Elba") in results[1][1]) == (True, True)


@pytest.mark.parametrize("options", [IN_PLACE, ALL_ON])
def test_a_reference_never_points_to_an_excerpt(options):
    send, first = proxy(excerpt=0.3, **options), [HARBOUR, [hits([A, B, C])]]
    agent(send, "chat", *first)
    c, a = contents(agent(send, "chat", *first, ANSWER, SCHOOL, [hits([C, A])])[-1])
    assert (c, a.startswith("(Above")) == (C, True)


@pytest.mark.parametrize("excerpt", [0.1, "auto"])
@pytest.mark.parametrize("options", [IN_PLACE, ALL_ON])
def test_a_list_keeps_its_items(excerpt, options):
    found = [A, B, C, "Glaciers carved the valleys and the lakes long ago, " * 6]
    result = json.dumps({"total": 4, "hits": [{"id": f"t{t[0]}", "content": t} for t in found]})
    sent = agent(proxy(excerpt=excerpt, **options), "chat", HARBOUR, [result])
    items = json.loads(sent[-1][1])["hits"]
    assert [item["id"] for item in items] == ["tA", "tB", "tC", "tG"]
    assert items[3]["content"] == MARK


@pytest.mark.parametrize("excerpt", [0.3, "auto"])
def test_json_inside_a_string_stays_json(excerpt):
    rows = [
        {"pageContent": text, "metadata": {"source": f"{text[0]}.pdf"}} for text in (A, B, C, D)
    ]
    result = json.dumps([{"type": "text", "text": json.dumps(row)} for row in rows])
    sent = agent(proxy(excerpt=excerpt, **IN_PLACE), "chat", HARBOUR, [result])
    last = [json.loads(part["text"]) for part in json.loads(sent[-1][1])][-1]
    assert last["metadata"] == {"source": "D.pdf"}
    assert harbour("Dover") in last["pageContent"] != D


@pytest.mark.parametrize("excerpt", [0.3, "auto"])
@pytest.mark.parametrize("words", ["Summarise the handbook", "List all towns. How many are there?"])
def test_the_user_may_want_everything_though_the_search_does_not_say_so(words, excerpt):
    body = asking("chat", conversation("chat", [words, [hits([A, B, C, D])]]), HARBOUR)
    assert proxy(excerpt=excerpt, **IN_PLACE)(body) == body


def test_a_spare_is_left_out_unless_it_is_on_a_cached_path():
    send = proxy(keep=3)
    assert texts(send(chat(tagged([A, B, C, D])))) == [tagged([A, B, C])]
    assert texts(send(chat(tagged([A, C, E, F, B])))) == [tagged([A, B, C, E])]


def test_a_ranked_chunk_keeps_its_label_and_its_citation():
    send = proxy(excerpt=0.3, keep=4)
    send(chat(webui([D, A], question=SCHOOL)))
    (text,) = texts(send(chat(webui([A, B, C, D, E], question=HARBOUR))))
    sources = dict(
        re.findall(r'<source id="(\d)" name="notes.md">(.*?)</source>', unlabelled(send, text))
    )
    assert [*sources] == list("41235")
    assert [sources[n] for n in "4125"] == [D, A, B, MARK]
    assert harbour("Cadiz") in sources["3"] != C
    assert answered(send, "In 1850 [{3}], and [{0}].".format(*own(send))) == "In 1850 [3], and [4]."


@pytest.mark.parametrize(
    "words", ["See [3].", "Quelle 3", "文档\uff13", "المصدر \u0663", "Nr. 03", "The third source"]
)
def test_a_chunk_that_the_user_names_is_not_cut(words):
    send, text = proxy(excerpt=0.3), webui([A, B, C], question=f"{HARBOUR} {words}")
    assert unlabelled(send, texts(send(chat(text)))[0]) == text


def test_instructions_that_come_again_with_another_question_go_whole():
    send = proxy(excerpt=0.3)

    def sent(question):
        return documents(texts(send(instructed(tagged([A, B, C], ""), question)))[0])

    assert harbour("Cadiz") in (first := sent(HARBOUR))[2] != C
    assert (sent(SCHOOL), sent(HARBOUR)) == ([A, B, C], first)


def test_instructions_are_cut_as_they_were_when_the_model_signed_its_answer():
    send, system = proxy(excerpt=0.3), {"system": tagged([A, B, C], "")}
    first = send(conversation("messages", [HARBOUR]) | system, "messages")["system"]
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    turns = [HARBOUR, ("assistant", [thought, {"type": "text", "text": "So."}]), SCHOOL]
    assert send(conversation("messages", turns) | system, "messages")["system"] == first
    assert C not in first


def test_cuts_take_little_of_the_memory_of_histories(monkeypatch):
    monkeypatch.setattr(memory, "REMEMBERED", 600)
    send = proxy(excerpt=0.3)
    asked = [tagged([f"{n}. {each}" for each in (A, B, C, D, E, F, G)], HARBOUR) for n in range(10)]
    first, *_ = (texts(send(chat(each)))[0] for each in asked)
    assert texts(send(chat(asked[0], "So.", SCHOOL)))[0] == first != asked[0]


def test_a_history_that_was_answered_elsewhere_is_not_cut():
    turns = [HARBOUR, [hits([A, B, C, D])], ANSWER, SCHOOL]
    sent = agent(proxy(excerpt=0.3, keep=3, **ALL_ON), "chat", *turns)
    assert sorted(contents(sent[3])) == [A, B, C, D]


def test_search_results_stay_whole_and_the_log_says_why(caplog):
    blocks = [
        {"type": "search_result", "source": "s", "title": "t", "content": [part]}
        for part in ({"type": "text", "text": text} for text in (A, B, C, D))
    ]
    body = conversation("messages", [HARBOUR, [blocks]])
    assert proxy(excerpt=0.3, keep=3, **IN_PLACE)(body, "messages") == body
    assert "`search_result` blocks whole" in caplog.text


def test_chunks_in_parts_of_their_own_keep_those_parts():
    parts = [{"type": "text", "text": f"<doc>{text}</doc>"} for text in (A, B, C, D)]
    body = chat([*parts, {"type": "text", "text": HARBOUR}])
    *sent, question = (part["text"] for part in texts(proxy(excerpt=0.3, keep=3)(body))[0])
    assert (sent[3], question) == (f"<doc>{MARK}</doc>", HARBOUR)
    assert harbour("Cadiz") in sent[2]


def test_shadow_mode_cuts_nothing():
    body = chat(tagged([A, B, C, D], HARBOUR))
    assert proxy(excerpt=0.3, keep=3, shadow=True)(body) == body


def test_another_worker_cuts_the_history_alike(tmp_path):
    options = {"excerpt": 0.3, "store": str(tmp_path / "state"), "salt_key": "k" * 32, **ALL_ON}
    first = [HARBOUR, [hits([A, B, C, D])]]
    before = agent(one := proxy(**options), "chat", *first)
    one.weaver.close()
    after = agent(other := proxy(**options), "chat", *first, ANSWER, SCHOOL)
    other.weaver.close()
    assert (after[: len(before)], C in str(after)) == (before, False)


RESULT = st.lists(st.sampled_from([A, B, C, D, E, F, G]), min_size=1, max_size=5, unique=True)
TURN = st.tuples(st.sampled_from([HARBOUR, SCHOOL]), st.lists(RESULT, min_size=1, max_size=2))


@settings(max_examples=80)
@given(
    st.lists(st.lists(TURN, min_size=1, max_size=3), min_size=1, max_size=3),
    st.sampled_from(AGENTS),
    st.sampled_from([IN_PLACE, ALL_ON]),
    st.fixed_dictionaries({"keep": st.sampled_from([None, 3]), "pin": st.integers(0, 1)}),
    st.sampled_from([0.3, "auto"]),
)
def test_each_call_begins_with_the_one_before(talks, route, layout, options, excerpt):
    send = proxy(excerpt=excerpt, whole=2, **layout, **options)
    for talk in talks:
        turns, before = [], []
        for question, results in talk:
            turns += question, [hits(each) for each in results]
            sent = agent(send, route, *turns)
            assert sent[: len(before)] == before
            shown = [text for turn in sent if turn[0] == "tool" for text in contents(turn)]
            assert all(text in shown for each in results for text in each[:2])
            turns.append(ANSWER)
            before = sent
    assert send.weaver.stats().errors == 0

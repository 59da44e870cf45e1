"""Agents and chat: references, and documents first."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.formats.talks import others_of, text_of, tool_of
from tests.proxy.shapes import A, B, C, D, chat, instructed, ragflow_agent, tagged, webui
from tests.rewrite.driver import (
    AGENTS,
    ALL_ON,
    WIRES,
    answered,
    conversation,
    hits,
    own,
    proxy,
    texts,
    turns_of,
)
from tests.support import passage
from weaver.formats.turns import CALL_ID
from weaver.rewrite import advice, layout

ANSWER = "assistant", "So."
every_wire = pytest.mark.parametrize("route", AGENTS)


def agent(send, route, *turns):
    return turns_of(route, send(conversation(route, turns), route))


@every_wire
def test_two_conversations_share_their_first_results(route):
    send = proxy(**ALL_ON)
    first = agent(send, route, "Why?", [hits([A, B, C])])
    second = agent(send, route, "How?", [hits([C, A, B], 0.7)])
    roles = "system user assistant tool assistant user assistant tool"
    assert " ".join(role for role, _ in second) == roles
    assert (second[:5], send.last.plan.cached_tokens > 200) == (first[:5], True)
    assert json.loads(second[3][1])[0] == {"content": A, "source": "A.md"}
    pointer = {"content": "(Above: Passage C says this. The…)", "source": "C.md", "score": 0.7}
    assert json.loads(second[-1][1])[0] == pointer


@every_wire
def test_later_calls_begin_as_the_earlier_ones_were_sent(route):
    send = proxy(**ALL_ON)
    agent(send, route, "Why?", [hits([C, B, A])])
    turns = ["How?", [hits([A, B]), hits([B, C])], [hits([C, D])], ANSWER, "And?", [hits([D, A])]]
    sent = []
    for count in (2, 2, 3, 5, 6):
        agent(send, route, f"What of {count}?", [hits([A, B, C, D])])  # other traffic
        now = agent(send, route, *turns[:count])
        assert now[: len(sent)] == sent
        sent = now
    assert [str(sent).count(text) for text in (A, B, C, D)] == [1, 1, 1, 1]


@every_wire
@pytest.mark.parametrize(
    ("upstream", "named"),
    [
        ("http://engine", ["--layout chunks_first.", "--references.", "--tool lookup."]),
        ((), ["layout='chunks_first'.", "references=True.", "tool='lookup'."]),
    ],
)
def test_as_sent_changes_nothing_and_names_what_would_help(route, caplog, upstream, named):
    send = proxy(tool="search", upstream=upstream)
    for n, found in enumerate(([A, B], [B, A], [B, A])):
        turns = [f"Why {n}?", [hits(found)], ANSWER, "And?", [hits(found)]]
        for body in (conversation(route, turns[:2]), conversation(route, turns)):
            assert send(body, route) == body
    send(conversation(route, ["Why?", [hits([A, B])]], "lookup"), route)
    assert send.rewriter.advice.options == {advice.LAYOUT: 3, advice.REFERENCES: 3, advice.TOOL: 1}
    options = [record.message.rpartition("Use ")[2] for record in caplog.records]
    assert options == named


def test_a_steady_reason_is_logged_once_but_not_for_an_applications_side_requests(caplog):
    blind, seeing = proxy(upstream="http://engine"), proxy()
    seeing(chat(tagged([A, B])))
    for send in (blind, seeing) * 50:
        send(chat("Give this chat a title."))
    (record,) = caplog.records
    assert "Use --auto, or else --tag, --split or --tool" in record.message


def test_documents_that_never_recur_stop_moving_and_start_again_when_they_do():
    send = proxy(**ALL_ON)

    def moved(names):
        return len(agent(send, "chat", f"{names}?", [hits(map(passage, names))])) > 4

    assert [moved([f"{n}a", f"{n}b"]) for n in range(30)][10:] == [False] * 20
    assert moved(["29b", "29a", "new"])


def test_results_stay_behind_a_long_question_that_is_cached():
    send = proxy(**ALL_ON)
    body = conversation("chat", ["Check this draft. " * 200, [hits([A, B])]])
    assert send(body) == body


def test_one_conversations_choice_is_not_anothers_with_the_same_result():
    send = proxy(**ALL_ON)
    assert len(agent(send, "chat", "Why?", [hits([A, B])])) == 8
    assert len(agent(send, "chat", "Check this draft. " * 200, [hits([A, B])])) == 4


def test_nothing_moves_where_only_markers_are_cached_or_the_engine_reports_no_hits():
    send, body = proxy(**ALL_ON), conversation("messages", ["Why?", [hits([A, B])]])
    body["messages"][-1]["content"][-1]["cache_control"] = {"type": "ephemeral"}
    assert send(body, "messages") == body
    lengths = []
    for n in range(14):
        lengths.append(len(agent(send, "chat", f"Why {n}?", [hits([A, B])])))
        send.weaver.observe(send.last.plan, 0)
    assert (lengths[0], lengths[-1]) == (8, 4)


def test_results_stop_moving_behind_instructions_that_always_change():
    send = proxy(**ALL_ON)
    for n in range(12):
        markers = "system", webui(["", ""], [1, n])
        sent = send(body := conversation("chat", [markers, f"Why {n}?", [hits([A, B])]]))
    assert sent == body


def test_the_added_messages_have_reasoning_where_the_api_wants_it_back():
    body = conversation("chat", ["Why?", [hits([A, B])]])
    body["messages"][2]["reasoning_content"] = "I will search."
    said = [m for m in proxy(**ALL_ON)(body)["messages"] if m["role"] == "assistant"]
    assert [m["reasoning_content"] for m in said] == [" ", " ", "I will search."]


def test_only_one_tools_results_move_and_ragflows_keep_their_ids():
    body = conversation("chat", ["Why?", [hits([A, B]), hits([C, D])]])
    body["messages"][2]["tool_calls"][1]["function"] = {"name": "web", "arguments": "{}"}
    sent = texts(proxy(**ALL_ON | {"tool": "search,web"})(body))
    assert (C in sent[3], sent[-1]) == (False, hits([C, D]))
    body = conversation("chat", ["Why?", [ragflow_agent([A, B])]], "search_my_dateset_0")
    assert texts(proxy(**ALL_ON)(body))[3].split() == ragflow_agent([A, B]).split()


def test_a_pointer_does_not_fit_another_document_of_its_own_result():
    one, other = (f"Employee Handbook 2025, part {n}. {A} That was part {n}." for n in "12")
    send = proxy(tool="search", references=True)
    _, last = agent(send, "chat", "Why?", [hits([one])], [hits([other, one])])[-1]
    assert json.loads(last)[1]["content"].endswith("That was part 1.)")


def test_a_document_that_no_pointer_could_name_stays_where_it_is():
    twins = [f"The same header on each. {middle} And the same footer on each." for middle in (A, B)]
    sent = agent(proxy(**ALL_ON), "chat", "Why?", [hits([*twins, "It is too short.", C, D])])
    assert [hit["content"] for hit in json.loads(sent[3][1])] == [C, D]
    assert [hit["content"] for hit in json.loads(sent[-1][1])][:3] == [*twins, "It is too short."]


@pytest.mark.parametrize("arranged", ["as_sent", "chunks_first"])
def test_a_text_under_two_titles_is_whole_under_each(arranged):
    def found(*titles):
        return json.dumps([{"content": A, "source": title} for title in titles])

    send = proxy(**ALL_ON | {"layout": arranged})
    sent = agent(send, "chat", "Why?", [found("a.md", "b.md")], [found("c.md", "b.md")])
    every = [hit for role, text in sent if role == "tool" for hit in json.loads(text)]
    assert sorted(hit["source"] for hit in every if hit["content"] == A) == ["a.md", "b.md", "c.md"]


def test_a_question_before_its_chunks_changes_places_with_them():
    send = proxy(**ALL_ON)
    for question, found in (("Why?", [A, B]), ("How?", [B, A])):
        sent = send(chat(f"{question}\n{tagged(found, '')}"))
        assert texts(sent) == [f"{tagged([A, B], '')}\n{question}\n{layout.POINTER}\n"]
    for question in ("Why?", "How?"):  # these are first already
        assert send(body := chat("Use these:\n" + tagged([A, B], question))) == body


def test_a_chats_chunks_and_template_go_ahead_of_its_history_and_citations_follow():
    send = proxy(**ALL_ON)
    (first,) = texts(send(chat(webui([A, B]))))
    sent = texts(send(chat("Why?", "So [1].", webui([B, A], question="How?"))))
    assert sent[0].partition("</context>")[0] == first.partition("</context>")[0]
    assert sent[0].endswith("\n\nWhy?")
    assert sent[1:] == ["So [1].", f"{layout.POINTER}\n\nHow?"]
    assert answered(send, f"[{own(send)[0]}]") == "[2]"


@pytest.mark.parametrize(("first", "moved"), [("So.", True), ("So. " * 200, False)])
def test_a_chats_layout_is_chosen_by_its_cost_and_then_kept(first, moved):
    send, history = proxy(**ALL_ON), []
    for n, answer in enumerate([first, "Yes. " * 40, "No.", "No."]):
        found = [A, B, C] if n < 2 else [*map(passage, (f"{n}a", f"{n}b", f"{n}c"))]
        sent = texts(send(chat(*history, tagged(found, f"Why {n}?"))))
        assert sent[0].startswith("<doc>") == (moved or not n)
        history += f"Why {n}?", answer
    history += "Tell all.", "All. " * 900, "Sure?", "Yes."
    assert send(body := chat(*history, tagged([A, B, C]))) == body  # which has outgrown its chunks


def test_nothing_moves_in_shadow_mode_in_a_raw_prompt_or_past_an_image():
    body = conversation("chat", ["Why?", [hits([A, B])], [hits([A])]])
    assert proxy(**ALL_ON, shadow=True)(body) == body
    assert proxy(**ALL_ON)(body := {"prompt": "Why?" + tagged([A, B], "")}, "completions") == body
    body = chat([{"type": "image"}, {"type": "text", "text": "Why?"}], "So.", tagged([A, B]))
    assert proxy(**ALL_ON)(body) == body
    assert proxy(**ALL_ON)(body := instructed(tagged([A, B]), "Why?", "So.", "How?")) == body


def test_what_cannot_be_read_in_a_later_turn_does_not_undo_the_earlier_ones():
    send, turns = proxy(**ALL_ON), ["Why?", [hits([A, B])]]
    first = agent(send, "chat", *turns)
    assert agent(send, "chat", *turns, ["<doc>a</doc> by <doc>b</doc>"])[: len(first)] == first


def test_a_signed_history_is_sent_as_it_was_and_a_new_result_may_be_shortened():
    send, turns = proxy(**ALL_ON), ["Why?", [hits([A, B])], [hits([B, A])]]
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    early, late = conversation("messages", turns), conversation("messages", turns)
    early["messages"][1]["content"].insert(0, thought)
    assert send(early, "messages")["messages"][:3] == early["messages"][:3]
    first = send(conversation("messages", turns[:2]), "messages")["messages"]
    late["messages"][3]["content"].insert(0, thought)
    *sent, result = send(late, "messages")["messages"]
    assert (sent, A in str(result)) == ([*first, late["messages"][3]], False)


@every_wire
def test_no_call_is_added_if_its_id_is_taken(route):
    text = json.dumps(conversation(route, ["Why?", [hits([A, B])]]))
    body = json.loads(text.replace("call_1_0", CALL_ID))
    assert proxy(**ALL_ON)(body, route) == body


def test_a_cache_marker_keeps_its_place_among_search_results():
    send, marker = proxy(tool="search"), {"cache_control": {"type": "ephemeral"}}
    bodies = []
    for first, second in (results([A, B]), results([B, A])):
        bodies.append(conversation("messages", ["Why?", [[first, second | marker]]]))
    assert [send(body, "messages") for body in bodies] == [bodies[0]] * 2


def results(found):
    return [
        {"type": "search_result", "source": text[8], "title": "T", "content": [block(text)]}
        for text in found
    ]


def block(text, *indexes):
    cited = [{"type": "search_result_location", "search_result_index": n} for n in indexes]
    return {"type": "text", "text": text} | ({"citations": cited} if cited else {})


def search_results(body):
    parts = [p for m in body["messages"] if isinstance(m["content"], list) for p in m["content"]]
    inner = (e for p in parts for e in (p["content"] if p["type"] == "tool_result" else [p]))
    return [each["content"][0]["text"] for each in inner if each["type"] == "search_result"]


@pytest.mark.parametrize("arranged", ["as_sent", "chunks_first"])
def test_an_index_names_the_same_whole_search_result_to_the_model_and_the_client(arranged):
    send = proxy(**ALL_ON | {"layout": arranged})
    asked = "user", [*results([D]), block("Why?")]
    send(conversation("messages", [asked, [results([A, B, C])]]), "messages")
    turns = [
        asked,
        [results([C, B, A])],
        [results([A, D])],
        ("assistant", [block("So.", 1, 4)]),
        "?",
    ]
    for count in (2, 3, 5):
        sent = send(body := conversation("messages", turns[:count]), "messages")
        theirs, ours = search_results(body), search_results(sent)
        assert [text for text in ours if text in (A, B, C)] == [A, B, C]
        whole = [n for n, text in enumerate(ours) if text in theirs]
        reply = send.last.exchange.whole(json.dumps({"content": [block("So.", *whole)]}).encode())
        cited = json.loads(reply)["content"][0]["citations"]
        assert [theirs[each["search_result_index"]] for each in cited] == [ours[n] for n in whole]
    assert [ours[n] for n in WIRES["messages"].citations(sent).values()] == [C, A]


DOCUMENTS = [A, B, C, D, A[:-9] + " or not.", 'It says "서울",\n\\ and ' * 9, "Too short to name."]
FOUND = st.lists(st.sampled_from(DOCUMENTS), min_size=1, max_size=4)
RESULT = FOUND.map(hits) | FOUND.map(lambda found: tagged(found, "")) | st.just("No hits.")
TURN = st.one_of(
    st.lists(RESULT, min_size=1, max_size=2),
    st.sampled_from([ANSWER, "And?"]),
    FOUND.map(tagged),
    FOUND.map(lambda found: "Who?\n" + tagged(found, "")),
    FOUND.map(webui),
)
EVENT = st.sampled_from(["next"] * 4 + ["retry", "edit", "trim", "restart"])
POINTER = re.compile(r'\(Above: (.*?)…(.*?)\)|It begins: "(.*?)"\)')


def read(text):
    """Return a turn's text with any JSON decoded."""
    is_json = text.startswith("[{")
    return "\n".join(hit["content"] for hit in json.loads(text)) if is_json else text


def pairs(route, body):
    """Return each result's id and tool, and all of its text but the documents."""
    turns = [turn for turn in WIRES[route].turns(body) if turn.role == "tool"]
    fields = (sorted(re.findall(r'"source": "(.+?)"|(<doc>)', text_of(turn))) for turn in turns)
    return [
        (tool_of(turn), others_of(turn), some) for turn, some in zip(turns, fields, strict=True)
    ]


@every_wire
@settings(max_examples=60)
@given(st.lists(st.tuples(TURN, EVENT), min_size=1, max_size=7))
def test_whatever_the_conversation_each_document_is_whole_and_gains_no_authority(route, steps):
    send, turns = proxy(**ALL_ON), ["Why?"]
    agent(send, route, "Who?", [hits([D, C, B, A])])
    for turn, event in steps:
        send = proxy(**ALL_ON) if event == "restart" else send
        turns = {"retry": turns, "edit": [*turns[:-1], turn], "trim": [*turns[2:], turn]}.get(
            event, [*turns, turn]
        )
        sent = send(body := conversation(route, turns), route)
        theirs, ours = ([(r, read(t)) for r, t in turns_of(route, each)] for each in (body, sent))
        assert [t for r, t in ours if r == "system"] == ["Help."]
        for text in DOCUMENTS:
            before, after = ({r for r, t in each if text in t} for each in (theirs, ours))
            assert bool(before) == bool(after)
            assert after <= before
        for index, (_, said) in enumerate(ours):  # a pointer fits a whole text that is above it
            above = [text for text in DOCUMENTS if any(text in t for _, t in ours[:index])]
            for start, end, prose in POINTER.findall(said):
                lines = (" ".join(text.split()) for text in above)
                assert any(t.startswith(start or prose) and t.endswith(end) for t in lines)
        old, new = pairs(route, body), pairs(route, sent)
        assert new[len(new) - len(old) :] == old
        assert [tool for tool, *_ in new[: len(new) - len(old)]] in ([], ["search"])


@pytest.mark.parametrize(
    ("attribute", "settings", "is_moved"),
    [
        ('id="{}"', {}, False),
        ('name="[{}]"', {}, False),
        ('name="Source {}"', {}, False),
        ('id="{}"', {"layout": "chunks_first"}, True),
        ('id="{}-a"', {}, True),
        ('source="{} report.md"', {}, True),
    ],
)
def test_auto_alone_moves_no_documents_with_lasting_numbers(attribute, settings, is_moved, caplog):
    send = proxy(auto=True, **settings)
    numbered = {44: A, 9: B, 130: C}
    documents = (f"<doc {attribute.format(n)}>{text}</doc>" for n, text in numbered.items())
    body = chat("\n".join(["Why?", *documents]))
    assert (send(body) != body) == is_moved
    assert ("numbers of their own" in caplog.text) != is_moved

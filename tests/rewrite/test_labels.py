"""Every label names the same document to the model and to the client."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.proxy.shapes import A, B, C, D, anything, chat, instructed, ragflow, webui
from tests.rewrite.driver import answered, key, own, proxy, texts, unlabelled
from weaver.rewrite.labels import Labels, key_line


def ranked(documents, before="", after="Why?"):
    elements = (f'<doc id="{n}">{text}</doc>' for n, text in enumerate(documents, 1))
    return before + "\n".join(elements) + "\n" + after


@pytest.mark.parametrize(
    "words",
    [
        *("More on [2].", "Compare [1, 2]", "and 【2】?", "What does source 2 say?"),
        *("Is #1 right?", "¿Y la fuente 2?", "출처 2를 요약해", "on `[2]`", r"on \[2\]"),
        *("Explain (2)", "Source no. 2", "第2个来源", "Quelle 2", "the 2nd one"),
        *("Summarise the second document.", "And the last one?", "Die zweite Quelle"),
        *("두 번째 문서", "Второй источник?", "第二个文档", "La deuxième source", "2番目の資料"),
        "مصدر \u0662",
    ],
)
def test_a_user_who_names_a_document_gets_the_clients_labels_and_order(words):
    send = proxy()
    send(chat(webui([A, B])))
    for documents in [B, A], [A, B], [B, A]:  # to ask it again makes it no template
        body = chat(webui(documents, question=words))
        assert send(body) == body
        assert send.last.exchange.outgoing.labels_stay == "named"


@pytest.mark.parametrize("words", ["In 2 days?", "Who was first (1973)?", "The second, please."])
def test_the_users_words_stay_and_the_key_has_the_clients_order(words):
    send = proxy()
    send(chat(webui([A, B])))
    (sent,) = texts(send(chat(webui([B, A], question=words))))
    a, b = own(send)
    assert key(send) == f"Most relevant first: [{b}] [{a}]"
    assert sent == webui([A, B], [a, b], words).replace("</context>", f"</context>\n{key(send)}")


def test_the_key_says_where_the_clients_numbers_start():
    assert key_line({"111111": "0", "222222": "1", "333333": "1"}) == (
        "Most relevant first, from source 0: [111111] [222222]/[333333]"
    )


def test_a_question_before_the_documents_may_name_one():
    send = proxy("doc@id", layout="chunks_first")
    for question in "Why?", "How?", "What is in [2]?":
        sent = send(body := chat(ranked([B, A], f"{question}\n", "Answer:")))
    assert (sent, send.last.exchange.outgoing.labels_stay) == (body, "named")


@pytest.mark.parametrize(
    "application",
    [
        lambda asked: chat(ranked([A, B], after=f"Cite as [1].\n{asked}")),
        lambda asked: chat(ranked([A, B], after=f"Answer this, and cite as [1]: {asked}")),
        lambda asked: {
            "messages": [
                {"role": "user", "content": ranked([A, B], after=asked)},
                {"role": "user", "content": "Remember to cite as [1]."},
            ]
        },
    ],
    ids=["line", "lead", "reminder"],
)
def test_a_templates_example_of_citing_names_nothing(application):
    send = proxy("doc@id")

    def reason(question):
        send(application(question))
        return send.last.exchange.outgoing.labels_stay

    asked = "Why?", "How?", "Why?", "And [2]?", "And [2]?"
    assert list(map(reason, asked)) == ["named", "", "", "named", "named"]


def test_a_sentence_that_users_wrote_long_ago_is_no_template():
    send = proxy("doc@id")
    others = [f"Why {letter}?" for letter in "abcdefgh"]
    for question in "Hello. And [2]?", "Thanks. And [2]?", *others, "Well. And [2]?":
        send(chat(ranked([A, B], after=question)))
    assert send.last.reason == "named"


@pytest.mark.parametrize("after", ["", "Answer:"])
def test_documents_behind_ever_new_questions_keep_the_clients_labels(after):
    send = proxy("doc@id")
    for n in range(20):
        body = chat(ranked([[A, B], [B, A]][n % 2], f"What of {n}?\n", after))
        sent = send(body)
    assert sent == body


@pytest.mark.parametrize(
    "text",
    [
        *("Set Vref 1.25 V", "doc_1.pdf", "/document_1/view", "Ann (ID: 1)", "[1, 10] mg", "[1]"),
        *("Dosis: 1,5 mg", "第1章", "a.b[2]", "1. Eins\n2. Zwei", "{0}7", "7{0}", "\u0667{0}"),
    ],
)
def test_no_other_number_is_changed(text):
    send = swapped()
    text = text.format(*own(send))
    assert answered(send, text) == text


@pytest.mark.parametrize("zero", "0\uff10\u0660\u06f0\u0966\u0e50")
@pytest.mark.parametrize(
    "form",
    ["Quelle {}", "文档{}", "\uff3b{}\uff3d", "<sup>{}</sup>", "출처 {}번", "[^{}]", "`s_{}`"],
)
def test_a_citation_is_right_in_any_form_and_script(form, zero):
    send = swapped()
    label = "".join(chr(ord(zero) + int(digit)) for digit in own(send)[0])
    assert answered(send, form.format(label)) == form.format(2)


def swapped():
    """Return a proxy that has served A, B and has then been sent B, A."""
    send = proxy()
    send(chat(webui([A, B])))
    send(chat(webui([B, A], question="How?")))
    return send


def test_a_call_has_the_id_that_the_text_names():
    send = swapped()

    def reply(label):
        call = {"function": {"name": "delete", "arguments": f'{{"id": {label}, "copies": 1}}'}}
        said = {"content": f"[{label}]", "reasoning": f"{label} is old.", "tool_calls": [call]}
        return {"choices": [{"message": said}]}

    raw = json.dumps(reply(own(send)[0])).encode()
    assert json.loads(send.last.exchange.whole(raw)) == reply(2)


@pytest.mark.parametrize(
    ("text", "mapped"),
    [
        ("[541723-100200]", "[3, 1, 2]"),
        ("100200 \u2013 777000", "2, 1"),
        (r"541723\u2013100200", "3, 1, 2"),
        ("541723-999999", "3-999999"),
        (r"\u6587541723\n777000", r"\u65873\n1"),
        (r"\u541723", r"\u541723"),
        (r"\uff17\uff17\uff17\uff10\uff10\uff10", "1"),
        (r"\uff17777000", r"\uff17777000"),
    ],
)
def test_a_range_means_what_was_shown_and_an_escape_is_one_character(text, mapped):
    assert Labels({"541723": "3", "777000": "1", "100200": "2"}).mapped(text) == mapped


def test_twins_get_different_labels():
    send = proxy()
    send(chat(webui([A, A])))
    assert list(send.last.labels.values()) == ["1", "2"]


@pytest.mark.parametrize("place", ["question", "document", "tool"])
def test_a_number_that_the_request_has_is_no_label(place):
    send = swapped()
    taken = own(send)[0]
    given = dict.fromkeys(["question", "document", "tool"], "") | {place: f"\n{taken}"}
    tools = [{"name": "f", "description": "文" + given["tool"]}]
    send(chat(webui([A, B + given["document"]], question="Why?" + given["question"]), tools=tools))
    assert (len(own(send)), answered(send, taken)) == (2, taken)


@pytest.mark.parametrize("wrong", ["[1]", "[{}9]"])
def test_relabelling_stops_for_a_model_that_miscites(wrong):
    send = proxy()
    for n in range(5):
        send(chat(webui([A, B], question=f"Why {n}?")))
        answered(send, wrong.format(own(send)[0]))
    body = chat(webui([B, A]))
    assert (send(body), send.last.reason) == (body, "miscited")
    assert send(body | {"model": "other"})["messages"] != body["messages"]


@pytest.mark.parametrize(
    ("first", "later"),
    [(webui([A, B]), ["So.", webui([C, D])]), (webui([A, B, ""], [1, 2, 1]), [])],
)
def test_a_clients_label_that_the_model_is_shown_is_no_wrong_citation(first, later):
    send = proxy()
    send(chat(first))
    send(chat(first, *later))
    assert (len(own(send)), answered(send, "So [1].")) == (2, "So [1].")
    assert send.weaver.stats().miscited == 0


@pytest.mark.parametrize("change", ["off", "miscited"])
def test_labels_before_a_signature_stay_when_weaver_stands_aside(change):
    send, asked = proxy(), webui([A, B])
    (first,) = texts(send(chat(asked), "messages"))
    for _ in range(5 if change == "miscited" else 0):
        send(chat(webui([C, D])), "messages")
        send.last.exchange.whole(b'{"content": [{"type": "text", "text": "[1]"}]}')
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    body = chat(asked, [thought], webui([D, C]))
    assert texts(send(body, "messages", off=change == "off")) == [first, *texts(body)[1:]]


def test_a_later_runs_labels_do_not_change_an_answer_before_a_signature():
    send, asked = proxy(), webui([A, B])
    send(chat(asked), "messages")
    said = {"content": [{"type": "text", "text": f"So [{own(send)[0]}]."}]}
    assert b"So [1]." in send.last.exchange.whole(json.dumps(said).encode())
    history = [asked, "So [1].", "And?"]
    send(chat(*history), "messages", off=True)
    history.append([{"type": "thinking", "thinking": "Hm.", "signature": "s"}])
    for found in ([C, D], [A, C]):
        assert texts(send(chat(*history, webui(found)), "messages"))[:4] == history
    assert own(send)


def test_an_answer_after_a_system_prompts_chunks_gets_the_models_labels_again():
    send = proxy()
    send(instructed(webui([A, B]), "Why?"))
    system, _ = texts(send(instructed(webui([B, A]), "Why?")))
    said = f"So [{own(send)[0]}]."
    sent = send(instructed(webui([B, A]), "Why?", answered(send, said), "Go on."))
    assert sent == instructed(system, "Why?", said, "Go on.")
    assert unlabelled(send, system) == webui([A, B], [2, 1])


def test_stored_responses_keep_the_clients_labels_and_held_histories_pass_through():
    send = proxy()
    send({"input": webui([A, B]), "store": False}, "responses")
    for fields, reason in [
        ({"input": webui([B, A])}, "stored"),
        ({"input": "More on [2] and doc_1.pdf.", "previous_response_id": "r"}, "held"),
        ({"input": webui([B, A]), "previous_response_id": "r", "store": False}, "held"),
    ]:
        assert (send(fields, "responses"), send.last.reason) == (fields, reason)
    sent = send({"input": webui([B, A]), "store": False}, "responses")
    assert unlabelled(send, sent["input"]) == webui([A, B], [2, 1])


APPLICATIONS = {
    "open-webui": (lambda found, asked: webui(found, question=asked), "[{}]"),
    "ragflow": (lambda found, asked: ragflow(found), "[ID:{}]"),
    "anythingllm": (lambda found, asked: anything(found), "(Context {})"),
    "tags": (lambda found, asked: ranked(found, "Cite as [1].\n", asked), "【{}†p】"),
}
LABELLED = re.compile(r'(?:id="|ID: |CONTEXT )(\d+)(?:"[^>]*>|\]:\n|\n├.*\n└.*\n).*?Passage (\w)')
CITED = re.compile(r"says (?:\[(?:ID:)?|\(Context |【)(\d+)")


def meanings(contents):
    """Return the document that each label of the latest run names."""
    runs = [dict(LABELLED.findall(text)) for text in contents]
    return next(filter(None, reversed(runs)), {})


STEPS = st.lists(
    st.tuples(
        st.permutations([A, B, C, D]).map(lambda found: found[:3]),
        st.sampled_from(["new"] * 4 + ["no search", "again", "trim", "restart", "new chat"]),
        st.sampled_from([None, None, None, 1, 2]),
        st.integers(0, 2),
    ),
    min_size=2,
    max_size=7,
)


@pytest.mark.parametrize("options", [{}, {"references": True, "layout": "chunks_first"}])
@pytest.mark.parametrize("place", ["system", "kept in the history", "dropped from the history"])
@settings(max_examples=60)
@given(st.sampled_from([*APPLICATIONS]), STEPS)
def test_whole_conversations_with_a_scripted_model(options, place, application, steps):
    (write, form), send, history = APPLICATIONS[application], proxy("doc@id", **options), []
    in_system = place == "system" or application in ("ragflow", "anythingllm")
    for number, (found, step, asked, pick) in enumerate(steps):
        send = proxy("doc@id", **options) if step == "restart" else send
        history = {"again": history[:-2], "trim": history[2:], "new chat": []}.get(step, history)
        question = f"Tell me about {form.format(asked)}." if asked else f"What of x{number}?"
        said = question if in_system or step == "no search" else write(found, question)
        body = instructed(write(found, "") if in_system else "Help.", *history, said)

        sent = send(body)
        client, model = meanings(texts(body)), meanings(texts(sent))
        assert sorted(client.values()) == sorted(model.values())
        for theirs, ours in zip(body["messages"], sent["messages"], strict=True):
            if theirs["role"] == "assistant":
                assert Labels(send.last.labels).mapped(ours["content"]) == theirs["content"]
        assert texts(sent)[-1].endswith(question)
        label = [*model][pick] if model else "9"
        answer = answered(send, f"It says {form.format(label)}.")
        assert client.get(CITED.search(answer)[1]) == model.get(label)
        history = [*history, said if place == "kept in the history" else question, answer]

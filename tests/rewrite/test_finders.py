import json

import pytest

from tests.proxy.shapes import A, B, C, anything, chat, instructed, ragflow_agent, tagged, webui
from tests.rewrite.driver import answered, conversation, key, own, proxy, texts, unlabelled
from weaver.rewrite import body as bodies


@pytest.mark.parametrize(
    "opening",
    [
        *("<doc id={}>", "<doc id = '{}' >", '<doc title=My file.md id="{}" new>'),
        *('<doc name="a > b" id="{}">', '<doc\n  name="a "b".md" id="{}">', '<doc x="id=7" id={}>'),
    ],
)
def test_tags_are_read_as_applications_write_them(opening):
    def prompt(found, labels=(1, 2)):
        pairs = zip(labels, found, strict=True)
        elements = (f"{opening.format(n)}{text}</doc >" for n, text in pairs)
        return chat(
            f'Mind the <doc> tags.\n<docs count=2 kind="a b">{"".join(elements)}</docs>Why?'
        )

    send = proxy("docs/doc@id")
    send(prompt([A, B]))
    (sent,) = texts(send(prompt([B, A])))
    assert [sent.replace(f"\n{key(send)}\n", "")] == texts(prompt([A, B], own(send)))
    assert answered(send, f"[{own(send)[0]}]") == "[2]"


def test_anythingllms_marks_get_the_label_at_both_ends():
    send = proxy()
    send(instructed(anything([A, B]), "Why?"))
    sent = texts(send(instructed(anything([C, B, A]), "How?")))[0]
    pairs = zip(own(send), [A, B, C], strict=True)
    assert "\n\n".join(f"[CONTEXT {n}]:\n{text}\n[END CONTEXT {n}]" for n, text in pairs) in sent
    assert answered(send, f"Context {own(send)[0]} says so.") == "Context 2 says so."


def test_the_ids_of_a_ragflow_agent_go_with_their_chunks():
    send = proxy()
    for found in ([A, B, C], [C, B, A]):  # in a tool's result, the last chunk ends with the text
        body = conversation("chat", ["Why?", [ragflow_agent(found)]], "search_my_dateset_0")
        assert texts(send(body))[-1] == ragflow_agent([A, B, C])
    for found in ([A, B, C], [B, A, C]):
        assert texts(send(chat(f"Read:{ragflow_agent(found)}\nWhy?"))) == [
            f"Read:{ragflow_agent([A, B, C])}\nWhy?"
        ]
    assert not send.last.labels


def test_open_webuis_empty_sources_stay_last_with_the_clients_labels():
    send = proxy()
    send(chat(webui([A, B])))
    (sent,) = texts(send(chat(webui([B, A, "", ""], [1, 2, 3, 1], "How?"))))
    assert unlabelled(send, sent) == webui([A, B, "", ""], [2, 1, 3, 1], "How?")
    assert answered(send, "[{}][{}][3]".format(*own(send))) == "[2][1][3]"


RESULTS = {
    "strings": json.dumps,
    "indented": lambda found: json.dumps([{"n": 1.5, "body": text} for text in found], indent=2),
    "in an object": lambda found: json.dumps(
        {"took": 3, "tags": ["a"], "hits": {"hits": [{"_source": {"t": text}} for text in found]}}
    ),
    "tags": lambda found: tagged(found, ""),
}


@pytest.mark.parametrize("write", RESULTS.values(), ids=RESULTS)
def test_a_named_tools_result_keeps_its_form_in_another_order(write):
    send = proxy(tool="search")
    for found in ([A, B], [B, A]):
        assert texts(send(conversation("chat", ["Why?", [write(found)]])))[-1] == write([A, B])
    for found in ([A, B], [B, A]):
        assert send(body := conversation("chat", ["Why?", [write(found)]], "plan")) == body


def test_the_columns_of_a_table_keep_their_order_and_can_still_be_shortened():
    send = proxy(tool="search", references=True)
    results = [json.dumps({"texts": found, "scores": [2, 1]}) for found in ([A, B], [B, A])]
    for result in results:
        assert send(body := conversation("chat", ["Why?", [result]])) == body
    assert A not in texts(send(conversation("chat", ["Why?", results])))[-1]


@pytest.mark.parametrize(
    "result",
    [
        {"error": "no index"},
        [[A], [B]],
        [{"n": 1}, {"n": 2}],
        [],
    ],
)
def test_other_results_pass_through(result):
    send, body = proxy(tool="search"), conversation("chat", ["Why?", [json.dumps(result)]])
    assert (send(body), send.last.reason) == (body, "no_chunks")


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda: chat(*[tagged("a" * 1000), "So."] * 6), "too_many"),
        (lambda: chat(tagged([A, B]), junk=[{}] * 80_000), "too_large"),
        (lambda: chat(tagged([A, B]), junk=[0.5] * 20_001), "too_large"),
        (lambda: chat(tagged([A, "b" * 4_000_000])), "too_large"),
        (lambda: chat(tagged([A, B]), junk="b" * bodies.MAX_BYTES), "too_large"),
        (lambda: chat(tagged([A, B]), seed=10**101), "not_json"),
    ],
)
def test_a_request_past_a_limit_passes_through(body, reason):
    send, raw = proxy(), json.dumps(body()).encode()
    send(raw)
    assert (send.last.reason, send.last.body == raw) == (reason, True)


@pytest.mark.parametrize("padding", ["", "x" * 2**20], ids=["small", "large"])
def test_a_rewritten_body_stays_utf8(padding):
    send, one, other = proxy(), "年假为二十五天。" * 9, "发薪日是二十八号。\ud83d" * 9
    send(chat(tagged([one, other])))
    assert texts(send(chat(tagged([other, one]), user=padding))) == [tagged([one, other])]
    assert one.encode() in send.last.body


def test_the_weaver_field_never_reaches_the_upstream():
    field = {"weaver": {"chunks": [A, B]}}
    assert proxy()({"input": f"{A}\n{B}", **field}, "responses") == {"input": f"{A}\n{B}"}
    for odd in (float("nan"), float("inf")):
        send = proxy()
        send(chat("Hi", x=odd, **field))
        assert send.last.reason == "not_json"
        assert send.last.body == json.dumps(chat("Hi", x=odd), separators=",:").encode()


def test_a_thousand_listed_chunks_are_found_though_some_hold_others():
    found = [f"Rule {n}" for n in range(1000, 0, -1)]
    sent = proxy(policy="retrieval", pin=1)(chat("\n".join(found), weaver={"chunks": found}))
    assert texts(sent) == ["\n".join([*found[1:], found[0]])]

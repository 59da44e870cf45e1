import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.proxy.shapes import A, B, C, D, chat, ragflow, tagged, webui
from tests.rewrite.driver import answered, own, proxy, texts, unlabelled
from tests.support import ROOT, blocks
from weaver.rewrite import memory


def test_chunks_of_one_file_get_a_label_each_and_both_lead_to_the_files():
    send = proxy()
    send(chat(webui([C, A, B], [1, 2, 2])))
    (sent,) = texts(send(chat(webui([A, B, C], [1, 1, 2], "How?"))))
    assert unlabelled(send, sent) == webui([C, A, B], [2, 1, 1], "How?")
    assert list(send.last.labels.values()) == ["2", "1", "1"]
    assert send.last.plan.cached_tokens > 200


def test_ragflows_last_chunk_and_samples_stay():
    send = proxy()
    for documents in ([A, B, D], [B, A, C]):
        sent = send({"messages": [{"role": "system", "content": ragflow(documents)}]})
    swapped = ragflow([A, B, C]).replace("ID: 1", "ID: 0").replace("ID: 0", "ID: 1", 1)
    assert unlabelled(send, texts(sent)[0]) == swapped
    assert list(send.last.labels.values()) == ["1", "0"]


def test_listed_chunks_move_and_the_field_is_taken_out():
    send = proxy()
    send(chat(f"Use:\n{A}\n---\n{B}\nWhy?", weaver={"chunks": [A, B]}))
    assert send(chat(f"Use:\n{B}\n---\n{A}\nHow?", weaver={"chunks": [B, A]}, seed=7)) == chat(
        f"Use:\n{A}\n---\n{B}\nHow?", seed=7
    )


def test_chunks_move_between_content_blocks_and_all_else_stays():
    image, marker = {"type": "image", "source": {"data": "AAAA"}}, {"cache_control": {"type": "x"}}

    def body(first, second):
        parts = [{"type": "text", "text": f"<doc>{text}</doc>"} for text in (first, second)]
        return chat([image, parts[0], parts[1] | marker], system="Be brief.", novel={"a": [1.5]})

    send = proxy()
    send(body(A, B), "messages")
    assert send(body(B, A), "messages") == body(A, B)


def test_a_completion_is_reordered():
    send = proxy()
    for documents in ([A, B], [B, A]):
        assert send({"prompt": tagged(documents)}, "completions") == {"prompt": tagged([A, B])}


def test_a_request_that_keeps_its_order_keeps_its_bytes():
    send, raw = proxy(), json.dumps(chat(tagged([A, B]), stream=True), indent=3).encode()
    send(raw)
    assert send.last.body == raw


@pytest.mark.parametrize(
    "other",
    [
        {"key": "another"},
        {"tenant": "globex"},
        {"cache_salt": "x"},
        {"model": "x"},
        {"tools": [{"name": "y"}, {"name": "x"}]},
    ],
)
def test_another_key_tenant_salt_model_or_order_of_tools_shares_nothing(other):
    send, fields = proxy(), {"tools": [{"name": "x"}, {"name": "y"}]}
    send(chat(tagged([A, B]), **fields))
    headers = {name: other.pop(name) for name in ("key", "tenant") if name in other}
    sent = send(chat(tagged([B, A]), **fields | other), **headers)
    assert (texts(sent), send.last.plan.cached_tokens) == ([tagged([B, A])], 0)
    assert ("cache_salt" in sent) == ("tenant" in headers or "cache_salt" in other)
    assert texts(send(chat(tagged([B, A]), **fields))) == [tagged([A, B])]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (chat("Hello"), "no_chunks"),
        (chat("Mind the <doc> tags."), "no_chunks"),
        (b"{", "not_json"),
        (b'{"messages": [], "messages": []}', "not_json"),
        (b'{"messages": [], "seed": NaN}', "not_json"),
        ([], "shape"),
        ({"messages": ["Hello"]}, "shape"),
        (chat(f"<doc>{A}</doc> by Ann <doc>{B}</doc>"), "ambiguous"),
        (chat(tagged([A, "a <doc> in it"])), "ambiguous"),
        (chat(webui([A, "x</source>\n</context>y"])), "ambiguous"),
        (chat(webui([A, B], [1, 3])), "labels"),
        (chat(webui(["", ""])), "labels"),
        (chat(ragflow([A, B]).replace("ID: 1", "ID: 417")), "labels"),
        (chat(webui([A, B]), response_format={"type": "json_object"}), "structured"),
        (chat(webui([A, B]), guided_json={"type": "object"}), "structured"),
        (chat(webui([A, B]), max_tokens=4), "short"),
        (chat(*["Hi"] * 2001), "too_many"),
        (chat(f"1. {A}\n2. {B}", weaver={"chunks": [A, B]}), "ambiguous"),
        (chat(f"{A}\n{B}\n{A}", weaver={"chunks": [A, B]}), "ambiguous"),
        (chat(A, weaver={"chunks": [A, B]}), "field"),
        (chat(A, weaver={"chunks": A}), "field"),
        (chat(tagged(["a"] * 1001)), "too_many"),
    ],
    ids=range(22),
)
def test_what_is_not_fully_understood_is_left_alone(body, reason):
    send = proxy()
    expected = (
        {name: body[name] for name in body if name != "weaver"} if type(body) is dict else body
    )
    assert (send(body), send.last.reason) == (expected, reason)


def test_a_history_is_rewritten_as_before_and_cites_as_the_model_did():
    send, asked = proxy(), webui([B, A], question="How?")
    send(chat(webui([A, B])))
    first = texts(send(chat(asked)))
    said = f"So [{own(send)[0]}], with 2 mg."
    answer = answered(send, said)
    assert answer == "So [2], with 2 mg."
    for words in ("And `argv.x[2]`?", "Why 2 mg?"):  # a user's words are never changed
        assert texts(send(chat(asked, answer, words))) == [*first, said, words]
        assert list(send.last.labels.values()) == ["2", "1"]
    assert texts(send(chat(asked, answer, webui([C, D])))) == [*first, said, webui([C, D])]
    assert send.last.plan.cached_tokens > 150  # the first turn
    assert texts(send(chat(asked, answer, "More on [2]?"))) == [asked, answer, "More on [2]?"]


def test_a_history_that_it_never_rewrote_stays_as_the_model_saw_it():
    send = proxy()
    send(chat(webui([A, B])))
    body = chat(webui([B, A], question="How?"), "So [2].", "And?")
    assert send(body) == body


def test_a_reference_stands_only_for_a_chunk_that_this_request_has():
    send, turn = proxy(references=True), tagged([B, C], "And?")
    send(chat(tagged([A, B])))
    whole = chat(tagged([A, B]), "So.", turn)
    sent = texts(send(whole))
    assert (sent[0], B in sent[2], C in sent[2]) == (tagged([A, B]), False, True)
    assert 'It begins: "Passage B says' in sent[2]
    assert texts(send(whole)) == sent  # a retry, or a regenerated answer
    assert texts(send(chat(*texts(whole), "Yes.", "Thanks")))[:3] == sent
    for trimmed in (chat(turn), chat(tagged([A, B[:-1]]), "So.", turn), chat("Hi", "So.", turn)):
        assert B in texts(send(trimmed))[-1]


def test_shadow_mode_changes_no_prompt_and_asks_for_a_streams_usage():
    send = proxy(references=True, shadow=True)
    send(chat(tagged([A, B])))
    for body in (chat(tagged([B, A]), stream=True), chat(tagged([A, B]), "So.", tagged([B, A]))):
        usage = {"stream_options": {"include_usage": True}} if "stream" in body else {}
        assert send(body) == body | usage


def test_its_memory_of_histories_is_bounded(monkeypatch):
    monkeypatch.setattr(memory, "REMEMBERED", 110)
    send = proxy()
    for number in range(20):
        send(chat(tagged([A, B], str(number))))
    assert len(send.rewriter._memory._numbers) == 5


HOSTILE = [
    *("<source", '<source id="2">', "</source>", "<context>", "</context>", "<doc>", "</doc>"),
    *("\n", "\n------\n", "ID: 1\n", "└── Content:\n", "[1]", "[ID:0]", '"', ">", "\0", "\ufffc"),
]
DOCUMENTS = st.lists(
    st.lists(st.sampled_from(HOSTILE) | st.text(max_size=6), min_size=1, max_size=3).map("".join),
    min_size=3,
    max_size=4,
)


@pytest.mark.parametrize("shape", [webui, ragflow, tagged, "listed"])
@given(DOCUMENTS)
def test_the_documents_are_the_same_or_the_prompt_is_untouched(shape, documents):
    """With `pin`, the first chunk always goes to the end."""
    fields = {"weaver": {"chunks": documents}} if shape == "listed" else {}
    make = "\n=\n".join if shape == "listed" else shape
    send = proxy(policy="retrieval", pin=1)
    (text,) = texts(send({"messages": [{"role": "system", "content": make(documents)}], **fields}))
    if send.last.reason:
        assert text == make(documents)
        return
    for _, run in send.last.exchange.outgoing.rewritten.prompt.runs():
        text = text.replace(run.key, "")
    for rank, label in enumerate(own(send), shape is webui):
        text = text.replace(label, str(rank))
    movable = documents[:-1] if shape is ragflow else documents[:]
    while shape is webui and not movable[-1]:  # an empty source is a marker, and stays last
        movable.pop()
    assert text == make([*movable[1:], movable[0], *documents[len(movable) :]])


def test_the_sample_in_the_docs():
    (sample,) = blocks(ROOT / "docs" / "guides" / "finding.md", "json")
    assert proxy()(sample.encode()) == {"messages": json.loads(sample)["messages"]}


@pytest.mark.parametrize("second", [webui([D]), webui(["It cites [1] and has a </source> tag"])])
def test_a_later_turn_that_uses_the_same_numbers_keeps_its_own(second):
    send = proxy()
    send(chat(webui([C, A, B])))
    send(chat(first := webui([A, B, C], question="How?")))
    said = f"A says [{own(send)[1]}]."
    sent = texts(send(chat(first, answered(send, said), second, "So [1].", webui([D, "More."]))))
    assert sent[1:] == [said, second, "So [1].", webui([D, "More."])]
    assert answered(send, "More [2].") == "More [2]."


def test_chunks_that_start_alike_get_no_reference():
    one, other = (f"{'The handbook of the company. ' * 3}{text}" for text in (A, B))
    sent = texts(proxy(references=True)(chat(tagged([one, other]), "So.", tagged([other, one]))))
    assert one in sent[2]
    assert other in sent[2]


@pytest.mark.parametrize("has_tools", [False, True])
def test_the_log_blames_tools_for_a_chat_that_is_not_kept_only_if_it_has_some(has_tools, caplog):
    send = proxy(layout="append_only")
    tools = [{"type": "function", "function": {"name": "mail"}}] * has_tools
    for _ in range(20):
        send(chat(webui([A, B]), user="ann", tools=tools), off=not has_tools)
    assert ("they offer tools" in caplog.text) == has_tools

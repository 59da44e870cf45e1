"""What is particular to one format. tests/seams/test_wire_format.py has what they share."""

import copy
import json

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.formats import talks, upstreams
from tests.formats.talks import Round, others_of, said, text_of, tool_of
from tests.standin import event
from weaver.formats import FORMATS
from weaver.formats.transcript import Call, Mark
from weaver.formats.wire import AddedCall, EventStream
from weaver.rewrite.labels import Labels
from weaver.rewrite.replies import Reply

WIRES = {wire.name: wire for wire in FORMATS}
CHAT, MESSAGES, RESPONSES, OLLAMA = map(WIRES.get, ["chat", "messages", "responses", "ollama"])
MARKER = {"cache_control": {"type": "ephemeral"}}
LABELS = Labels({"481516": "10", "234200": "1"})


def events(raw):
    stream = EventStream()
    return [json.loads(stream.data(each)) for each in stream.feed(raw)]


def test_a_turn_has_what_a_template_renders_and_no_id_or_marker():
    image, other = {"type": "image_url", "id": "i", **MARKER}, {"type": "input_text", "text": "b"}
    parts = [{"type": "text", "text": "a"}, image, other, {"type": "text", "text": "c"}]
    for wire in (CHAT, MESSAGES):
        [turn] = wire.turns({"messages": [said("user", parts, name="n", **MARKER)]})
        assert (turn.role, text_of(turn), turn.before.count(Mark.BREAK)) == ("user", "ac", 1)
        assert others_of(turn) == ["image_url", "input_text\nb", "n"]


def test_chats_legacy_results_and_custom_tools_are_named():
    custom = {"id": "a", "type": "custom", "custom": {"name": "grep", "input": "x"}}
    messages = [
        said("function", "one", name="search"),
        said("assistant", None, tool_calls=[custom]),
        said("tool", [{"type": "text", "text": "two"}], tool_call_id="a"),
    ]
    assert [(t.role, tool_of(t), text_of(t)) for t in CHAT.turns({"messages": messages})] == [
        ("tool", "search", "one"),
        ("assistant", "", ""),
        ("tool", "grep", "two"),
    ]


@pytest.mark.parametrize(
    ("called", "told", "tools"),
    [
        ("ab", [None, None], ["a", "b"]),
        ("ab", ["a", None], ["a", "b"]),
        ("ab", ["b", "a"], ["b", "a"]),
        ("ab", ["b", None], ["b", ""]),
        ("ab", [None], [""]),
        ("aa", [None], ["a"]),
        ("a", [None, None], ["", ""]),
        ("", ["a", None], ["a", ""]),
    ],
)
def test_ollamas_results_are_named_or_else_paired_by_a_place_that_is_certain(called, told, tools):
    calls = [{"function": {"name": name, "arguments": {}}} for name in called]
    results = [said("tool", "x", tool_name=name) for name in told]
    turns = OLLAMA.turns({"messages": [said("assistant", "", tool_calls=calls), *results]})
    assert [tool_of(each) for each in turns][1:] == tools


def calling(**fields):
    call = {"id": "a", "function": {"name": "f", "arguments": {"signature": "s"}}, **fields}
    return said("assistant", "", tool_calls=[call])


def having(**block):
    return said("assistant", [block])


GEMINI = {"google": {"thought_signature": "s"}}


@pytest.mark.parametrize(
    ("wire", "message", "signed"),
    [
        (MESSAGES, having(type="thinking", thinking="t", signature="s"), True),
        (MESSAGES, having(type="thinking", thinking="t", signature=""), False),
        (MESSAGES, having(type="redacted_thinking", data="d"), True),
        (MESSAGES, having(type="compaction", content="c"), True),
        (MESSAGES, having(type="tool_use", id="a", name="f", input={"signature": "s"}), False),
        (RESPONSES, upstreams.THOUGHT | {"encrypted_content": "e"}, True),
        (RESPONSES, upstreams.THOUGHT | {"encrypted_content": None}, False),
        (RESPONSES, {"type": "compaction", "encrypted_content": "e"}, True),
        (CHAT, calling(extra_content=GEMINI), True),
        (CHAT, calling(provider_specific_fields={"thought_signature": "s"}), True),
        (CHAT, calling(), False),
        (CHAT, said("assistant", "a", extra_content=GEMINI), True),
        (
            CHAT,
            said("assistant", "a", thinking_blocks=[{"type": "thinking", "signature": "s"}]),
            True,
        ),
        (CHAT, said("assistant", "a", thinking_blocks=[], reasoning_content="t"), False),
        (CHAT, said("assistant", "a", reasoning_details=[{"type": "reasoning.encrypted"}]), True),
        (CHAT, said("assistant", "a", reasoning_details=[{"text": "t", "signature": "s"}]), True),
        (CHAT, said("assistant", "a", reasoning_details=[{"text": "t", "signature": None}]), False),
        (OLLAMA, said("assistant", "a", thinking="t"), False),
    ],
)
def test_a_signed_or_encrypted_turn_is_known(wire, message, signed):
    turns = list(wire.turns(talks.body(wire.name, "Why?", message)))
    assert [each.signed for each in turns] == [False, False, signed]
    assert turns[-1].role == "assistant"


def taking(**schema):
    parameters = {"type": "object", "properties": {"id": schema}}
    return {"tools": [{"type": "function", "function": {"name": "f", "parameters": parameters}}]}


@pytest.mark.parametrize(
    ("wire", "fields", "reason"),
    [
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "structured"),
        (RESPONSES, {"text": {"format": {"type": "text"}, "verbosity": "low"}}, ""),
        (RESPONSES, {"tool_choice": "required"}, ""),  # a call's arguments are mapped
        (RESPONSES, {"background": True}, "stored"),
        (RESPONSES, {"store": None}, "stored"),
        (RESPONSES, {"background": False, "tool_choice": "auto"}, ""),
        (RESPONSES, {"max_output_tokens": 8}, "short"),
        (RESPONSES, {"tools": [{"type": "code_interpreter"}]}, "tools"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "structured"),
        (CHAT, {"store": True}, "stored"),
        (CHAT, {"logprobs": True}, "structured"),
        (CHAT, {"logprobs": False, "response_format": {"type": "text"}}, ""),
        (CHAT, {"guided_choice": ["1", "2"]}, "structured"),
        (CHAT, {"max_tokens": 1}, "short"),
        (CHAT, {"max_tokens": -1}, ""),
        (CHAT, taking(type="integer"), ""),
        (CHAT, taking(type="string", enum=["fast", "slow"]), ""),
        (CHAT, taking(type="integer", maximum=10), "tools"),
        (CHAT, taking(type="array", items={"enum": [1, 2]}), "tools"),
        (CHAT, taking(type="string", pattern="^[0-9]$"), "tools"),
        (WIRES["completions"], {"logprobs": 0}, "structured"),
        (MESSAGES, {"output_config": {"effort": "low"}}, ""),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema"}}}, "structured"),
        (MESSAGES, {"mcp_servers": [{"name": "files"}]}, "tools"),
        (OLLAMA, {"format": "json"}, "structured"),
        (OLLAMA, {"format": {"type": "object"}}, "structured"),
        (OLLAMA, {"format": ""}, ""),
        (OLLAMA, {"options": {"num_predict": 4}}, "short"),
        (CHAT, {"options": {}, "max_tokens": 4}, "short"),
    ],
)
def test_labels_stay_where_weavers_could_be_refused_or_left_unmapped(wire, fields, reason):
    assert wire.why_labels_stay({"store": False} | fields) == reason


def hit(name, **fields):
    content = [{"type": "text", "text": f"서울 {name}"}]
    return {"type": "search_result", "source": name, "title": name, "content": content, **fields}


def citation(index):
    place = {"search_result_index": index, "start_block_index": 0, "end_block_index": 1}
    return {"type": "search_result_location", "source": "s", "cited_text": "t", **place}


def test_an_anthropic_message_is_its_results_and_then_its_other_blocks():
    body = talks.body("messages", "Why?", Round([("a", "search")], [("a", "one")]))
    body["messages"][-1]["content"] += [{"type": "text", "text": "more"}, {"type": "image"}]
    *_, result, words = MESSAGES.turns(body)
    assert (result.role, words.role, text_of(words)) == ("tool", "user", "more")
    assert others_of(words) == ["image"]
    assert talks.in_capitals(body, [words])["messages"][-1]["content"][1]["text"] == "MORE"


def test_search_results_are_counted_over_the_request():
    mixed, whole = [hit("b"), {"type": "text", "text": "note"}], [hit("c"), hit("d", **MARKER)]
    step = Round([(id_, "search") for id_ in "xyz"], [("x", mixed), ("y", []), ("z", whole)])
    body = talks.body("messages", said("user", [hit("a")]), step)
    *others, turn = MESSAGES.turns(body)
    assert {each.first_result for each in others} == {None}
    assert (turn.first_result, tool_of(turn), MESSAGES.result_count(body)) == (2, "search", 4)
    assert text_of(turn) == json.dumps(
        [hit("c"), hit("d")], ensure_ascii=False, separators=(",", ":")
    )
    assert others_of(turn) == []


def test_search_results_can_be_the_added_calls_result():
    added = AddedCall("Look.", Call("search"), [hit("a")], "Yes.")
    body = MESSAGES.with_call(talks.body("messages", "Why?"), added)
    talks.validate("messages", body)
    assert list(MESSAGES.turns(body))[3].first_result == 0


def test_a_historys_citations_are_found_in_its_answers():
    block = {"type": "text", "text": "a", "citations": [citation(1), {"document_index": 0}]}
    body = talks.body("messages", said("user", [copy.deepcopy(block)]), said("assistant", [block]))
    path = "messages", 1, "content", 0, "citations"
    indexes = {(*path, 0, "search_result_index"): 1, (*path, 1, "document_index"): 0}
    assert MESSAGES.citations(body) == indexes


def test_a_replys_indexes_are_mapped_unless_they_are_out_of_range():
    def whole(*indexes):
        return {"content": [{"type": "text", "text": "a", "citations": [*map(citation, indexes)]}]}

    def stream(first, second):
        delta = {"type": "citations_delta", "citation": citation(second)}
        start = event("content_block_start", index=0, content_block=whole(first)["content"][0])
        return start + event("content_block_delta", index=0, delta=delta)

    reply = Reply(MESSAGES, Labels({}), {"search_result_index": {0: 2, 1: 0, 2: 1}}, False)
    assert json.loads(reply.whole(json.dumps(whole(0, 2, 3, -1)).encode())) == whole(2, 1, 3, -1)
    assert events(reply.feed(stream(0, 1))) == events(stream(2, 0))
    assert reply.feed(stream(3, 4)) == stream(3, 4)


def test_responses_takes_a_string():
    [turn] = RESPONSES.turns(body := {"input": "Why?"})
    assert (turn.role, talks.in_capitals(body, [turn])) == ("user", {"input": "WHY?"})


def test_responses_items_are_turns_of_which_only_messages_and_results_have_text():
    parts = [{"type": "input_text", "text": "found"}, {"type": "input_image", "file_id": "f"}]
    items = [
        said("developer", "Obey."),
        *upstreams.response("So.")["output"],
        {"type": "function_call_output", "call_id": "c", "output": parts},
        {"type": "shell_call_output", "call_id": "s", "output": [{"stdout": "x"}]},
    ]
    assert [
        (each.role, tool_of(each), text_of(each)) for each in RESPONSES.turns({"input": items})
    ] == [
        ("developer", "", "Obey."),
        ("assistant", "", ""),
        ("assistant", "", "So."),
        ("assistant", "", ""),
        ("tool", "f", "found"),
        ("tool", "", ""),
    ]


@pytest.mark.parametrize(
    ("fields", "held"),
    [
        ({"previous_response_id": "resp"}, True),
        ({"previous_response_id": "resp", "input": None}, True),
        ({"previous_response_id": None, "conversation": None}, False),
        ({"previous_response_id": "resp", "input": [{"id": "msg"}]}, True),
        ({"conversation": {"id": "conv"}}, True),
        ({"prompt": {"id": "pmpt"}}, True),
        ({"input": [{"type": "item_reference", "id": "msg"}]}, True),
        ({"input": [upstreams.said("a")]}, False),
    ],
)
def test_a_history_that_the_server_holds_is_known(fields, held):
    assert RESPONSES.is_held(body := {"input": "Why?"} | fields) == held
    assert len(list(RESPONSES.turns(body))) == bool(body["input"])
    assert RESPONSES.is_stored(body)
    assert not RESPONSES.is_stored(body | {"store": False})


def link(text, words):
    span = {"start_index": text.index(words), "end_index": text.index(words) + len(words)}
    return {"type": "url_citation", "url": "u", "title": "t", **span}


OLD, NEW = (
    "See [481516] and [481516, 234200] at this site [481516]; or [2",
    "See [10] and [10, 1] at this site [10]; or [2",
)
BEFORE, AFTER = ([link(text, "See"), link(text, "this site")] for text in (OLD, NEW))


@pytest.mark.parametrize("size", [1, 4, 100])
def test_a_responses_stream_is_as_if_the_model_had_written_the_clients_labels(size):
    reply = Reply(RESPONSES, LABELS, {}, False)
    pieces = [OLD[at : at + size] for at in range(0, len(OLD), size)]
    out = events(reply.feed(upstreams.responses_stream(pieces, BEFORE), last=True))
    TypeAdapter(list[ResponseStreamEvent]).validate_python(out)
    assert [each.pop("sequence_number") for each in out] == list(range(len(out)))
    deltas = [each for each in out if each["type"] == "response.output_text.delta"]
    assert "".join(each["delta"] for each in deltas) == NEW
    given = events(upstreams.responses_stream(pieces, BEFORE))
    assert [each["type"] for each in out] == [each["type"] for each in given]
    assert all(upstreams.PLACE.items() <= each.items() for each in deltas)
    whole = events(upstreams.responses_stream([NEW], AFTER))
    others = [each for each in out if each not in deltas]
    for each in whole:
        del each["sequence_number"]
    assert others == [each for each in whole if each["type"] != "response.output_text.delta"]


def test_annotations_stay_on_their_words_in_a_whole_reply():
    def chat(text, notes):
        notes = [{"type": "url_citation", "url_citation": note} for note in notes]
        return {"choices": [{"message": said("assistant", text, annotations=notes)}]}

    for wire, whole in [(RESPONSES, upstreams.response), (CHAT, chat)]:
        out = Reply(wire, LABELS, {}, False).whole(json.dumps(whole(OLD, BEFORE)).encode())
        assert json.loads(out) == whole(NEW, AFTER)


@pytest.mark.parametrize("kind", ["error", "response.failed"])
def test_a_response_that_fails_before_a_token_is_a_failure(kind):
    reply = Reply(RESPONSES, LABELS, {}, False)
    raw = event("response.created", response={"error": None}) + event(kind, message="full")
    assert (reply.feed(raw), reply.failed, reply.started) == (raw, True, False)

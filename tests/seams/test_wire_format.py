"""What every format in `FORMATS` promises, and the one parser of server-sent events."""

import copy
import json
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import pytest

from tests.formats import talks, upstreams
from tests.formats.talks import Round, others_of, text_of, tool_of
from tests.formats.upstreams import line
from tests.standin import DONE, event
from weaver.formats import FORMATS, format_at, read_usage
from weaver.formats.turns import CALL_ID, ShapeError
from weaver.formats.wire import AddedCall, EventStream
from weaver.rewrite.labels import Labels
from weaver.rewrite.rendering import MAX_TURNS, parse
from weaver.rewrite.replies import Reply

PROMPT, CACHED = 100, 64
OPENAI = {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 64}}
ANTHROPIC = {"input_tokens": 30, "cache_read_input_tokens": 64, "cache_creation_input_tokens": 6}
RESPONSES = {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 64}}
OLLAMA = {"prompt_eval_count": 100, "prompt_eval_cached_count": 64}
IMAGE = {"type": "image", "source": "x"}


class Sample(NamedTuple):
    route: str
    roles: list[str]
    body: Callable  # from a text for each role
    bad: list[dict]
    usage: dict
    whole: Callable  # a reply, from its answer
    piece: Callable  # an event, from a piece of the answer
    said: Callable  # the reverse, from an event's data, as a client would read it
    opening: bytes
    closing: bytes


def turn(role, text, kind="text"):
    return {"role": role, "content": [IMAGE, {"type": kind, "text": text, "x": 1}], "name": "n"}


def choice(**fields):
    return {"id": "r", "choices": [{"index": 0, **fields}]}


SAMPLES = {
    "chat": Sample(
        "/v1/chat/completions",
        ["system", "user"],
        lambda a, b: {"messages": [{"role": "system", "content": a}, turn("user", b)], "n": 2},
        [
            {"messages": "a"},
            {"messages": ["a"]},
            {"messages": [{"role": "user", "content": 1}]},
            {"messages": [{"role": "assistant", "tool_calls": ["a"]}]},
        ],
        OPENAI,
        lambda text: choice(message={"content": text}) | {"usage": OPENAI},
        lambda text: event(**choice(delta={"content": text})),
        lambda data: "".join(each["delta"].get("content", "") for each in data["choices"]),
        event(**choice(delta={"role": "assistant"})),
        event(**choice(delta={}, finish_reason="stop")) + event(choices=[], usage=OPENAI) + DONE,
    ),
    "completions": Sample(
        "/v1/completions",
        ["user"],
        lambda a: {"prompt": a, "n": 2},
        [{"prompt": [1, 2]}, {"prompt": "a", "echo": True}],
        OPENAI,
        lambda text: choice(text=text) | {"usage": OPENAI},
        lambda text: event(**choice(text=text)),
        lambda data: "".join(each["text"] for each in data["choices"]),
        b"",
        event(**choice(text="", finish_reason="stop")) + event(choices=[], usage=OPENAI) + DONE,
    ),
    "messages": Sample(
        "/v1/messages",
        ["system", "user"],
        lambda a, b: {"messages": [turn("user", b)], "system": a, "max_tokens": 2},
        [{"messages": ["a"]}, {"messages": [], "system": 1}],
        ANTHROPIC,
        lambda text: {"id": "r", "content": [{"type": "text", "text": text}], "usage": ANTHROPIC},
        lambda text: event(
            "content_block_delta", index=0, delta={"type": "text_delta", "text": text}
        ),
        lambda data: data["delta"]["text"] if data["type"] == "content_block_delta" else "",
        event("message_start", message={"id": "r", "usage": ANTHROPIC}),
        event("content_block_stop", index=0)
        + event("message_delta", usage={"output_tokens": 2})
        + event("message_stop"),
    ),
    "responses": Sample(
        "/v1/responses",
        ["system", "user"],
        lambda a, b: {"input": [turn("user", b, "input_text")], "instructions": a, "top_p": 1},
        [{"input": ["a"]}, {"input": 1}, {"input": "a", "instructions": [1]}, {"input": [{}]}],
        RESPONSES,
        lambda text: {"id": "r", "output": [upstreams.said(text)], "usage": RESPONSES},
        lambda text: event("response.output_text.delta", **upstreams.PLACE, delta=text),
        lambda data: data.get("delta", ""),
        event("response.created", response={"id": "r", "usage": None}),
        event("response.completed", response={"id": "r", "output": [], "usage": RESPONSES}),
    ),
    "ollama": Sample(
        "/api/chat",
        ["system", "user"],
        lambda a, b: {"messages": [talks.said("system", a), talks.said("user", b, images=["x"])]},
        [{"messages": ["a"]}, {"messages": [turn("user", "a")]}],
        OLLAMA,
        lambda text: {"message": talks.said("assistant", text), "done": True, **OLLAMA},
        lambda text: line(message=talks.said("assistant", text), done=False),
        lambda data: data["message"]["content"],
        b"",
        line(message=talks.said("assistant", ""), done=True, **OLLAMA),
    ),
}
LABELS = {"481516": "2", "234200": "10"}
ANSWER, MAPPED = (
    "서울 [481516] and [234200, 481516], not [1] or [23",
    "서울 [2] and [10, 2], not [1] or [23",
)


@pytest.fixture(params=FORMATS, ids=lambda wire: wire.name)
def wire(request):
    return request.param


@pytest.fixture
def sample(wire):
    assert wire.name in SAMPLES, "add a request and a reply in this format to SAMPLES"
    return SAMPLES[wire.name]


def cut(whole, size):
    return [whole[at : at + size] for at in range(0, len(whole), size)]


def streamed(sample, pieces):
    return sample.opening + b"".join(map(sample.piece, pieces)) + sample.closing


def relayed(wire, parts, labels=LABELS):
    reply = Reply(wire, Labels(labels), {}, hide_usage=False)
    return reply, b"".join(map(reply.feed, parts)) + reply.feed(b"", last=True)


def parsed(wire, raw):
    """Return what stands before each event's data, such as its name, and that data."""
    stream = wire.stream()
    found = [(each, stream.data(each)) for each in stream.feed(raw)]
    assert not stream.pending
    return [(each.partition(d)[0], json.loads(d)) for each, d in found if d != stream.done]


def test_its_route_is_found_under_any_root(wire, sample):
    assert format_at(sample.route) is format_at(f"/gateway{sample.route}") is wire
    assert format_at(f"{sample.route}/count_tokens") is None
    assert [each.name for each in FORMATS].count(wire.name) == 1


def test_turns_are_found_in_order_and_written_back_with_all_else_unchanged(wire, sample):
    texts = [f"old {n}" for n in range(len(sample.roles))]
    body = sample.body(*texts)
    turns = list(wire.turns(body))
    assert body == sample.body(*texts)
    assert [each.role for each in turns] == sample.roles
    written = talks.in_capitals(body, turns)
    assert json.dumps(written) == json.dumps(sample.body(*map(str.upper, texts)))
    assert body == sample.body(*texts)


def test_a_bad_shape_is_passed_through(wire, sample):
    for body in ({}, *sample.bad):
        with pytest.raises(ShapeError):
            list(wire.turns(body))


def test_usage_is_read_and_no_other_format_misreads_it(wire, sample):
    assert wire.usage(sample.usage) == read_usage(sample.whole("")) == (PROMPT, CACHED)
    for other in FORMATS:
        assert other.usage(sample.usage) in product((PROMPT, None), (CACHED, None))


def test_a_whole_reply_is_mapped_or_keeps_its_bytes(wire, sample):
    reply, raw = (
        Reply(wire, Labels(LABELS), {}, False),
        json.dumps(sample.whole("[3]"), indent=1).encode(),
    )
    assert (reply.whole(raw), reply.usage.cached) == (raw, CACHED)
    assert json.loads(reply.whole(json.dumps(sample.whole(ANSWER)).encode())) == sample.whole(
        MAPPED
    )


@pytest.mark.parametrize("labels", [{}, LABELS])
def test_a_stream_with_nothing_to_map_keeps_its_bytes_and_gives_its_usage(wire, sample, labels):
    raw = streamed(sample, ["서울 [3]", " it is."])
    for size in (1, 7, len(raw)):
        reply, out = relayed(wire, cut(raw, size), labels)
        assert (out, reply.usage.cached, reply.started) == (raw, CACHED, True)
    assert not relayed(wire, [sample.opening], labels)[0].started


def test_citations_are_mapped_however_a_stream_is_cut(wire, sample):
    for letters, size in product(range(1, len(ANSWER) + 1), (5, 10_000)):
        _, out = relayed(wire, cut(streamed(sample, cut(ANSWER, letters)), size))
        events = [data for _, data in parsed(wire, out)]
        assert "".join(map(sample.said, events)) == MAPPED
        closing = len(parsed(wire, sample.closing))
        assert not any(map(sample.said, events[len(events) - closing + 1 :]))  # none is too late
        assert sum(wire.event(data).last for data in events) == 1


def test_held_text_comes_in_an_ordinary_event_if_the_stream_breaks_off(wire, sample):
    _, out = relayed(wire, [sample.opening, sample.piece("See [48")])
    expected = sample.opening + sample.piece("See [48")
    assert parsed(wire, out) == parsed(wire, expected)


def test_held_text_is_not_lost_if_the_last_event_is_unfinished(wire, sample):
    piece = sample.piece("See [48")
    _, out = relayed(wire, [sample.opening, piece.rstrip()])
    assert out == sample.opening + piece.rstrip()
    _, out = relayed(wire, [sample.opening, sample.piece("See [481516").rstrip()])
    assert "".join(sample.said(data) for _, data in parsed(wire, out + wire.stream.end)) == "See [2"
    _, out = relayed(wire, [sample.opening, piece, piece[:30]])
    assert out.endswith(piece[:30])
    assert "".join(sample.said(data) for _, data in parsed(wire, out[:-30])) == "See [48"


def test_an_error_is_a_failure_only_before_a_token_and_follows_held_text(wire, sample):
    error = line(error="full") if wire.name == "ollama" else event(error={"message": "full"})
    assert relayed(wire, [sample.opening, error])[0].failed
    reply, out = relayed(wire, [sample.opening, sample.piece("[48"), error])
    assert not reply.failed
    assert parsed(wire, out)[-2:] == parsed(wire, sample.piece("[48") + error)


def test_a_plain_request_is_text_with_its_whole_history(wire, sample):
    body = sample.body(*sample.roles)
    assert not wire.why_labels_stay(body | {"store": False, "max_tokens": 99})
    assert (wire.is_held(body), wire.result_count(body), wire.citations(body)) == (False, 0, {})
    assert wire.is_stored(body) == (wire.name == "responses")
    assert wire.salted == (wire.name != "ollama")
    for each in wire.turns(body):
        assert (each.call, each.signed, each.first_result) == (None, False, None)


@pytest.fixture(params=[w for w in FORMATS if w.name != "completions"], ids=lambda wire: wire.name)
def agent(request):
    """A format that has tools."""
    return request.param


def results(wire, *steps):
    turns = wire.turns(talks.body(wire.name, "Why?", *steps))
    return [(tool_of(each), text_of(each)) for each in turns if each.role == "tool"]


def test_each_result_is_a_turn_that_names_its_tool_and_can_be_written(agent):
    def body(case):
        first = Round([("a", "search"), ("b", "clock")], [("a", case("one")), ("b", case("two"))])
        again = Round([("a", "web")], [("a", case("three"))])  # the id is used again
        return talks.body(agent.name, "Why?", first, again)

    made = body(str)
    turns = list(agent.turns(made))
    assert made == body(str)
    assert [
        (each.role, tool_of(each), text_of(each)) for each in turns if each.role != "assistant"
    ] == [
        ("system", "", talks.SYSTEM),
        ("user", "", "Why?"),
        ("tool", "search", "one"),
        ("tool", "clock", "two"),
        ("tool", "web", "three"),
    ]
    assert turns[2].role == turns[-2].role == "assistant"
    answers = [each for each in turns if each.role == "tool"]
    assert not any(map(others_of, answers))
    assert json.dumps(talks.in_capitals(made, answers)) == json.dumps(body(str.upper))


@pytest.mark.parametrize(
    ("rounds", "tools"),
    [
        ([Round([("a", "search"), ("b", "clock")], [("b", "1"), ("a", "2")])], ["clock", "search"]),
        ([Round([("a", "search"), ("a", "clock")], [("a", "1"), ("a", "2")])], ["", ""]),
        ([Round([("a", "search"), ("a", "search")], [("a", "1"), ("a", "2")])], ["search"] * 2),
        ([Round([], [("a", "1")])], [""]),
        ([Round([("a", "search")], [("b", "1")])], [""]),
        ([Round([("a", "search")], [("a", "1")]), "And?", Round([], [("a", "2")])], ["search", ""]),
        ([Round([("a", "search")], []), "And?", Round([("a", "web")], [("a", "1")])], ["web"]),
    ],
    ids=["swapped", "same id", "same id and tool", "trimmed", "other id", "trimmed later", "left"],
)
def test_a_result_is_never_paired_with_the_wrong_call(agent, rounds, tools):
    assert [tool for tool, _ in results(agent, *rounds)] == tools


def test_what_is_rendered_has_no_ids_but_has_the_call(agent):
    def turns(id_, name="search", arguments=None):
        step = Round([(id_, name)], [(id_, "one")], arguments or {"id": 1})
        return agent.turns(talks.body(agent.name, "Why?", step))

    def rendered(*given):
        return [each.before for each in turns(*given)]

    assert rendered("a") == rendered("b")
    assert rendered("a") != rendered("a", "clock")
    assert rendered("a") != rendered("a", "search", {"id": 2})


def last_result(agent, **fields):
    body = talks.body(agent.name, "Why?", Round([("a", "search")], [("a", "one")]))
    result = body.get("messages", body.get("input"))[-1]
    (result["content"][-1] if agent.name == "messages" else result).update(fields)
    return list(agent.turns(body))[-1]


def test_a_marker_on_a_result_changes_no_key(agent):
    assert last_result(agent, cache_control={"type": "ephemeral"}) == last_result(agent)


def test_a_result_that_is_an_error_names_no_tool(agent):
    assert last_result(agent, is_error=True).call is None


def test_a_role_id_or_name_that_is_no_string_is_a_bad_shape(agent):
    plain = json.dumps(talks.body(agent.name, "Why?", Round([("ID", "NAME")], [("ID", "one")])))
    for old, new in product(['"user"', '"ID"', '"NAME"'], ["[1]", "7", '{"a": 1}']):
        with pytest.raises(ShapeError):
            list(agent.turns(json.loads(plain.replace(old, new))))


def test_the_limit_is_on_turns(agent):
    def body(count):
        ids = list(map(str, range(count)))
        return talks.body(agent.name, "Why?", Round([("0", "search")], [(n, "x") for n in ids]))

    assert len(parse(agent, body(MAX_TURNS - 3), None).turns) == MAX_TURNS
    assert parse(agent, body(MAX_TURNS - 2), None) == "too_many"


def test_a_round_is_prepended_after_the_instructions_in_the_sdks_own_types(agent):
    body = talks.body(agent.name, "Why?", Round([("a", "search")], [("a", "one")]), "And?")
    before = [
        (each.role, tool_of(each), text_of(each), others_of(each)) for each in agent.turns(body)
    ]
    call = next(each.call for each in agent.turns(body) if each.call)
    given, untouched = body, copy.deepcopy(body)
    body = agent.with_call(given, AddedCall("Look.", call, "the documents", "Ready."))
    assert given == untouched
    after = [
        (each.role, tool_of(each), text_of(each), others_of(each)) for each in agent.turns(body)
    ]
    assert after[:1] + after[5:] == before
    assert [each[:2] for each in after[1:5]] == [
        ("user", ""),
        ("assistant", ""),
        ("tool", "search"),
        ("assistant", ""),
    ]
    assert [after[n][2] for n in (1, 3, 4)] == ["Look.", "the documents", "Ready."]
    talks.validate(agent.name, body)
    assert (len(CALL_ID), CALL_ID.isalnum()) == (9, True)


ENDS = b"\n", b"\r\n", b"\r"
MIXES = [pair for pair in product(ENDS, ENDS) if pair != (b"\r", b"\n")]  # which is one end


@pytest.mark.parametrize(("end", "blank"), MIXES)
@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_events_are_found_with_any_line_ends_and_cuts(end, blank, mark):
    lines = [b"data: 1"], [b": data: no"], [b"event: x", b"data:2", b"id: 3", b"data:  4"]
    events = [end.join(each) + end + blank for each in lines]
    events[0] = mark + events[0]
    raw = b"".join(events) + b"data: unfinished"
    halves = ([raw[:at], raw[at:]] for at in range(len(raw)))
    for parts in (cut(raw, 1), cut(raw, 2), cut(raw, 3), *halves):
        stream = EventStream()
        found = [each for part in parts for each in stream.feed(part)]
        assert list(map(stream.data, found)) == [b"1", b"", b"2\n 4"]
        assert b"".join(found) + stream.pending == raw
        assert found == events or (end, blank) == (b"\r", b"\r\n")  # whose LF may start the next
    assert stream.with_data(events[0], b"new") == events[0].replace(b"1", b"new")
    assert stream.data(stream.with_data(events[2], b"new")) == b"new"


@pytest.mark.parametrize("end", ENDS)
def test_a_whole_event_does_not_wait_for_the_next(end):
    assert EventStream().feed(whole := b"data: 1" + end + end) == [whole]

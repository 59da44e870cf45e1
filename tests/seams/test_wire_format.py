"""What every format in `FORMATS` promises, and the one parser of server-sent events."""

import json
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import pytest

from tests.standin import DONE, event
from weaver.errors import PassThroughError
from weaver.formats import FORMATS, format_at, read_usage
from weaver.formats.sse import EventStream
from weaver.rewrite.replies import Reply

PROMPT, CACHED = 100, 64
OPENAI = {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 64}}
ANTHROPIC = {"input_tokens": 30, "cache_read_input_tokens": 64, "cache_creation_input_tokens": 6}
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


def turn(role, text):
    return {"role": role, "content": [IMAGE, {"type": "text", "text": text, "x": 1}], "name": "n"}


def choice(**fields):
    return {"id": "r", "choices": [{"index": 0, **fields}]}


SAMPLES = {
    "chat": Sample(
        "/v1/chat/completions",
        ["system", "user"],
        lambda a, b: {"messages": [{"role": "system", "content": a}, turn("user", b)], "n": 2},
        [{"messages": "a"}, {"messages": ["a"]}, {"messages": [{"content": 1}]}],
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
        lambda text: {"content": [{"type": "text", "text": text}], "usage": ANTHROPIC},
        lambda text: event(
            "content_block_delta", index=0, delta={"type": "text_delta", "text": text}
        ),
        lambda data: data["delta"]["text"] if data["type"] == "content_block_delta" else "",
        event("message_start", message={"usage": ANTHROPIC}),
        event("content_block_stop", index=0)
        + event("message_delta", usage={"output_tokens": 2})
        + event("message_stop"),
    ),
}
LABELS = {"1": "2", "2": "10"}
ANSWER, MAPPED = "서울 [1] and [2, 1], not [3] or [2", "서울 [2] and [10, 2], not [3] or [2"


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
    reply = Reply(wire, labels, (), hide_usage=False)
    return reply, b"".join(map(reply.feed, parts)) + reply.finish()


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
    turns = wire.turns(body := sample.body(*texts))
    assert body == sample.body(*texts)
    assert [each.role for each in turns] == sample.roles
    for each, text in zip(turns, texts, strict=True):
        each.write(each.text.replace(text, text.upper()))
    assert json.dumps(body) == json.dumps(sample.body(*map(str.upper, texts)))


def test_a_bad_shape_is_passed_through(wire, sample):
    for body in ({}, *sample.bad):
        with pytest.raises(PassThroughError, match=r"^shape$"):
            wire.turns(body)


def test_usage_is_read_and_no_other_format_misreads_it(wire, sample):
    assert wire.usage(sample.usage) == read_usage(sample.whole("")) == (PROMPT, CACHED)
    for other in FORMATS:
        assert other.usage(sample.usage) in product((PROMPT, None), (CACHED, None))


def test_a_whole_reply_is_mapped_or_keeps_its_bytes(wire, sample):
    reply, raw = Reply(wire, LABELS, (), False), json.dumps(sample.whole("[3]"), indent=1).encode()
    assert (reply.whole(raw), reply.cached) == (raw, CACHED)
    assert json.loads(reply.whole(json.dumps(sample.whole(ANSWER)).encode())) == sample.whole(
        MAPPED
    )


@pytest.mark.parametrize("labels", [{}, LABELS])
def test_a_stream_with_nothing_to_map_keeps_its_bytes_and_gives_its_usage(wire, sample, labels):
    raw = streamed(sample, ["서울 [3]", " it is."])
    for size in (1, 7, len(raw)):
        reply, out = relayed(wire, cut(raw, size), labels)
        assert (out, reply.cached, reply.started) == (raw, CACHED, True)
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
    _, out = relayed(wire, [sample.opening, sample.piece("See [1")])
    expected = sample.opening + sample.piece("See ") + sample.piece("[1")
    assert parsed(wire, out) == parsed(wire, expected)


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

"""Generated replies in every wire format, whole and under any split into events and bytes."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.rewrite.driver import WIRES
from weaver.rewrite.labels import Labels
from weaver.rewrite.replies import Reply

LABELS = {"481516": "3", "481523": "10", "234200": "1"}
every_wire = pytest.mark.parametrize("route", WIRES)


def script(digits, zero):
    return "".join(chr(ord(zero) + int(digit)) for digit in digits)


PLAIN = ["1", "[2]", "48151", "4815160", "0234200", "481517", "1.25 V", script("48152", "\u0660")]
CITING = [
    *LABELS.items(),
    *((script("481523", zero), "10") for zero in "\uff10\u0660\u0966"),
    *((f"481516{dash}234200", "3, 10, 1") for dash in ("-", " \u2013 ", "\uff5e")),
    ("234200-481523", "1, 10"),
    ("481516-48152", "3-48152"),
    ("481516-481523-234200", "3, 10-1"),
]
GAPS = st.sampled_from([", ", "文档", "][", "\n", '"', "\\", "é", "\u2028", "😀", " - x", "\0"])
"""None is a digit, and none joins two labels into a range."""


def sayings(words):
    """Return a strategy for the model's text, with the one that the client should get."""
    parts = st.lists(st.tuples(st.sampled_from(words), GAPS), min_size=1, max_size=4)

    def both(parts, ends_in_gap):
        end = None if ends_in_gap else -1
        return ["".join([s for w, gap in parts for s in (w[n], gap)][:end]) for n in (0, 1)]

    return st.builds(both, parts, st.booleans())


UNCITING = [(word, word) for word in PLAIN]
CUTS = st.lists(st.integers(0, 2000), max_size=12) | st.just(range(2000))


def split(whole, cuts):
    at = sorted({0, len(whole), *(cut % (len(whole) + 1) for cut in cuts)})
    return [whole[start:end] for start, end in pairwise(at)]


def whole(route, thought, text, arguments, signature=None):
    if route == "completions":
        return {"choices": [{"text": text}]}
    if route == "messages":
        signed = {"signature": signature} if signature else {}
        blocks = [
            {"type": "thinking", "thinking": thought, **signed},
            {"type": "text", "text": text},
            {"type": "tool_use", "input": json.loads(arguments)},
        ]
        return {"content": blocks}
    if route == "responses":
        items = [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": thought}]},
            {"type": "message", "content": [{"type": "output_text", "text": text}]},
            {"type": "function_call", "arguments": arguments},
        ]
        return {"output": items}
    call = {"function": {"arguments": arguments if route == "chat" else json.loads(arguments)}}
    said = {"thinking": thought, "content": text, "tool_calls": [call]}
    return {"choices": [{"message": said}]} if route == "chat" else {"message": said}


def delta(route, n, piece):
    """Return the event with a piece of the reasoning, the answer or the arguments."""
    if route == "completions":
        return {"choices": [{"text": piece}]}
    if route == "messages":
        name = ["thinking", "text", "partial_json"][n]
        return {"type": "content_block_delta", "index": n, "delta": {name: piece}}
    if route == "responses":
        name = ["reasoning_summary_text", "output_text", "function_call_arguments"][n]
        return {"type": f"response.{name}.delta", "output_index": n, "delta": piece}
    calls = [{"index": 0, "function": {"arguments": piece}}]
    said = [{"thinking": piece}, {"content": piece}, {"tool_calls": calls}][n]
    return {"choices": [{"delta": said}]} if route == "chat" else {"message": said}


def events(route, said, cuts, signature=None):
    """Yield each event, with the number of the text of which it has a piece."""
    for n, text in enumerate(said):
        if route == "messages" and n == 0:
            block = {"type": "thinking", "thinking": ""}
            yield None, {"type": "content_block_start", "index": 0, "content_block": block}
        if route == "ollama" and n == 2:
            yield n, delta(route, n, json.loads(text))
        elif route != "completions" or n == 1:
            yield from ((n, delta(route, n, piece)) for piece in split(text, cuts))
        if signature and n == 0:
            yield None, {"type": "content_block_delta", "index": 0, "delta": {"signature": "s"}}
        if route == "messages":
            yield None, {"type": "content_block_stop", "index": n}
    if route == "responses":
        yield None, {"type": "response.completed", "response": whole(route, *said)}
    elif route != "messages":
        yield (
            None,
            {"done": True} if route == "ollama" else {"choices": [{"finish_reason": "stop"}]},
        )


def written(route, stream, escapes):
    form = "{}\n" if route == "ollama" else "data: {}\r\n\r\n"
    return "".join(form.format(json.dumps(e, ensure_ascii=escapes)) for _, e in stream).encode()


def reply(route):
    return Reply(WIRES[route], Labels(LABELS), {}, hide_usage=False)


def relayed(route, raw, cuts):
    """A stream that ends as it should holds nothing back until the connection closes."""
    return b"".join(map(reply(route).feed, split(raw, cuts)))


def piece_of(event):
    """A delta's piece is its last value."""
    while isinstance(event, dict | list):
        event = [*(event.values() if isinstance(event, dict) else event)][-1]
    return event


def with_arguments(said, escapes):
    thought, text, words = said
    return thought, text, json.dumps({"why": words}, ensure_ascii=escapes)


def three(words):
    return st.lists(sayings(words), min_size=3, max_size=3)


@every_wire
@settings(max_examples=40)
@given(three(UNCITING), CUTS, CUTS, st.booleans())
def test_a_reply_with_no_label_keeps_its_bytes(route, pairs, cuts, byte_cuts, escapes):
    said = with_arguments([ours for ours, _ in pairs], escapes)
    raw = json.dumps(whole(route, *said), indent=1, ensure_ascii=escapes).encode()
    assert reply(route).whole(raw) == raw
    raw = written(route, events(route, said, cuts), escapes)
    assert relayed(route, raw, byte_cuts) == raw


@every_wire
@settings(max_examples=80)
@given(three(CITING + UNCITING), CUTS, CUTS, st.booleans(), st.booleans())
def test_labels_are_mapped_alike_under_any_split(route, pairs, cuts, byte_cuts, escapes, signs):
    said, expected = (list(with_arguments(each, escapes)) for each in zip(*pairs, strict=True))
    signature = "s" if signs and route == "messages" else None
    if signature:  # a signed block is never edited
        expected[0] = said[0]
    raw = json.dumps(whole(route, *said, signature)).encode()
    assert json.loads(reply(route).whole(raw)) == whole(route, *expected, signature)

    stream = list(events(route, said, cuts, signature))
    reader = WIRES[route].stream()
    out = reader.feed(relayed(route, written(route, stream, escapes), byte_cuts))
    got = {}
    for (n, _), event in zip(stream, out, strict=True):
        fields = json.loads(reader.data(event))
        if n is not None:
            got[n] = got.get(n, "") + piece_of(fields)
    if route == "responses":
        assert fields["response"] == whole(route, *expected)
    if route == "ollama":
        expected[2] = json.loads(expected[2])["why"]
    assert got == {n: expected[n] for n in ([1] if route == "completions" else range(3))}

"""Numbered documents keep the client's labels and order, unless the operator asks."""

import json

import pytest

from tests import standin
from tests.proxy.shapes import A, B, C, anything, instructed, ragflow, webui
from tests.proxy.test_serve import CHAT, running

each_application = pytest.mark.parametrize("shape", [webui, ragflow, anything])


def last_of_two(client, shape):
    """Return the bytes of a request that could hit the cache in another order, and the reply."""
    for found in ([A, B, C], [B, A, C]):
        raw = json.dumps(instructed(shape(found), "Why?"), indent=1).encode()
        reply = client.post(CHAT, content=raw, headers={"Content-Type": "application/json"})
    return raw, reply


def is_reordered(body):
    system = body["messages"][0]["content"]
    return system.index(A) < system.index(B)


@each_application
def test_with_no_option_a_prompt_arrives_byte_for_byte(connect, upstream, shape):
    raw, reply = last_of_two(connect(upstream.url, relabel=None), shape)
    assert upstream.tries[-1].raw == raw
    assert reply.headers["X-Weaver"].endswith("kept=setting")


@pytest.mark.parametrize(
    ("options", "reorders"),
    [
        ({"relabel": True}, True),
        ({"auto": True}, True),
        ({"layout": "chunks_first"}, True),
        ({"tag": "doc@id"}, True),
        ({"split": r"^Hit (?P<label>\d+):"}, True),
        ({"preset": "open-webui", "tag": "doc", "split": "^Hit:", "references": True}, False),
        ({"auto": True, "relabel": False}, False),
        ({"layout": "chunks_first", "tag": "doc@id", "relabel": False}, False),
    ],
)
def test_each_way_of_asking_turns_it_on(connect, upstream, options, reorders):
    last_of_two(connect(upstream.url, **{"relabel": None, **options}), webui)
    assert is_reordered(upstream.tries[-1].body) == reorders


def test_the_flag_that_turns_it_off_beats_auto():
    with (
        standin.serving({CHAT: (200, {})}) as upstream,
        running(upstream.url, "--auto", "--no-relabel") as served,
    ):
        _, reply = last_of_two(served.client, webui)
    assert reply.headers["X-Weaver"].endswith("kept=setting")
    assert not is_reordered(upstream.seen[-1][1])

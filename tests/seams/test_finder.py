"""What every `Finder` promises."""

import json
from contextlib import suppress
from functools import partial
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.proxy.shapes import A, B, C, anything, ragflow, ragflow_agent, tagged, webui
from weaver.formats.transcript import Turn
from weaver.rewrite.finders import PRESETS, lists
from weaver.rewrite.finders.finder import MAX_DOCUMENTS, UnclearError, View
from weaver.rewrite.finders.runs import with_run
from weaver.rewrite.finders.split import Split
from weaver.rewrite.finders.tags import Tags
from weaver.rewrite.text import joined, turn_parts

SPLITS = {name: preset.splits for name, preset in PRESETS.items()}


def numbered(texts):
    return json.dumps({"hits": [{"id": n, "text": text} for n, text in enumerate(texts, 1)]})


SAMPLES = {
    "open-webui": (Tags(*PRESETS["open-webui"].tags), webui),
    "ragflow": (Split(SPLITS["ragflow"][0]), lambda texts: ragflow([*texts, "It has no end."])),
    "ragflow's agent": (Split(SPLITS["ragflow"][1], fill=True), ragflow_agent),
    "anythingllm": (Split(*SPLITS["anythingllm"]), anything),
    "rules": (Split(r"\n---\n", fill=True), "\n---\n".join),
    "python": (lists.python_list, repr),
    "json lines": (lists.json_list, lambda texts: "\n".join(json.dumps({"t": t}) for t in texts)),
    "tags": (Tags("doc"), tagged),
    "strings": (lists.json_list, partial(json.dumps, indent=1)),
    "objects": (lists.json_list, numbered),
}
"""A finder, and a function that writes texts in its shape."""
each_finder = pytest.mark.parametrize(("finder", "write"), SAMPLES.values(), ids=SAMPLES)
MARKUP = [
    *("<doc>", "</doc>", '<source id="2">', "</source>", "</context>", "\n", "\n------\n", '"'),
    *("ID: 1\n", "└── Content:\n", "[CONTEXT 1]:\n", "\n[END CONTEXT 0]", "\\", "]", "}", "\0"),
]


def turn_of(text, found):
    return with_run(Turn("user", (text,)), View.of(text), found)


def test_every_preset_has_a_sample():
    assert PRESETS.keys() <= SAMPLES.keys()


@each_finder
def test_it_finds_each_text_whole_and_any_labels_count_up(finder, write):
    texts = [A, 'Nul \0 and \ufffc, 서울 "quoted".', B, C]
    text = write(texts)
    documents = turn_of(text, finder(text)).run.documents
    assert [each.text for each in documents] == texts
    assert "".join(each.label for each in documents) in ("", "0123", "1234")
    assert finder(text) == finder(text)


@each_finder
def test_it_finds_nothing_in_prose(finder, write):
    for text in ("", "Why?", A, "Mind the <doc> and <source> tags, and ID: 1.", "[1]"):
        assert finder(text) is None


@each_finder
def test_it_refuses_too_many(finder, write):
    text = write([A] * (MAX_DOCUMENTS + 2))
    with pytest.raises(UnclearError):
        finder(text)


@each_finder
@settings(max_examples=60)
@given(st.integers(0, 999), st.integers(0, 30), st.lists(st.sampled_from(MARKUP), max_size=3))
def test_whatever_the_text_its_offsets_are_in_order_and_lose_nothing(finder, write, at, cut, put):
    whole = write([A[:40], B[:40], C[:40]])
    at %= len(whole)
    text = whole[:at] + "".join(put) + whole[at + cut :]
    with suppress(UnclearError):
        found = finder(text)
        if found is None:
            return
        start, end = found.outer or (0, len(text))
        offsets = [0, start, *(n for extent in found.extents for n in extent[:4]), end, len(text)]
        assert all(one <= other for one, other in pairwise(offsets))
        for extent in found.extents:
            for start, end in extent.labels:
                assert extent.start <= start < end <= extent.end
                assert end <= extent.text or extent.text_end <= start
        assert joined(turn_parts(turn_of(text, found))) == text

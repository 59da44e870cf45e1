"""Bridges in the rewriter."""

import json

import pytest

from tests.chats.talking import DOCS, PATHS, Chat, numbered, plain
from tests.rewrite.driver import conversation
from weaver.adapters.client import Middleware
from weaver.errors import SettingsError

TOOLS = [{"type": "function", "function": {"name": "delete"}}]


@pytest.fixture
def worker(start):
    return start(layout="as_sent", public_documents=True, bridge=1)


def ask(worker, names, **options):
    chat = Chat(worker, **{"user": None, **options})
    return chat.ask(names, f"What of {len(worker.model.prompts)}?")


@pytest.mark.parametrize("write", [plain, numbered])
@pytest.mark.parametrize("layout", ["system", "user"])
@pytest.mark.parametrize("wire", PATHS)
def test_a_cached_document_fills_the_gap(worker, model, wire, layout, write):
    ask(worker, "ABCD", wire=wire, layout=layout, write=write)
    first = model.prompt
    ask(worker, "DACE", wire=wire, layout=layout, write=write)
    assert model.has("ABCDE") == "ABCDE"
    assert model.prompt.startswith(first[: first.index(DOCS["D"])])


@pytest.mark.parametrize("stream", [False, True])
def test_its_citation_is_its_title_and_the_key_leaves_it_out(worker, model, stream):
    ask(worker, "ABCD", write=numbered)
    model.says = lambda _: "See [{}], [{}] and [{}-{}].".format(*map(model.label, "BDAC"))
    answer = ask(worker, "DACE", write=numbered, stream=stream)
    assert answer == "See [B.md], [1] and [2, B.md, 3]."
    assert model.prompt.count(model.label("B")) == 1


@pytest.mark.parametrize("header", ["authorization", "x-tenant-id"])
def test_none_comes_from_another_key_or_tenant(worker, model, header):
    ask(worker, "ABCD", headers={header: "one"})
    ask(worker, "DACE", headers={header: "other"})
    assert model.has("B") == ""


@pytest.mark.parametrize(("write", "added"), [(plain, "B"), (numbered, "")])
def test_beside_tools_none_with_a_label_is_added(worker, model, write, added):
    ask(worker, "ABCD", write=write, tools=TOOLS)
    ask(worker, "DACE", write=write, tools=TOOLS)
    assert model.has("B") == added


def test_none_is_added_whose_label_the_user_has_written(worker, model):
    ask(worker, "ABCD", write=numbered)
    Chat(worker, write=numbered).ask("DACE", f"Where is order {model.label('B')}?")
    assert model.has("B") == ""


def test_none_stands_beside_its_newer_version(worker, model):
    ask(worker, "ABCD")
    ask(worker, ["D", "A", "C", DOCS["B"].replace(" ", " not ", 1)])
    assert model.has("B") == ""


def test_none_is_added_once_its_title_has_had_another_text(worker, model):
    ask(worker, "ABCD", write=numbered)
    ask(worker, ["B" + DOCS["P"], "F"], write=numbered)
    ask(worker, "DACE", write=numbered)
    assert model.has("B") == ""


def test_none_takes_a_prompt_past_the_window(start):
    worker = start(layout="as_sent", public_documents=True, bridge=1, window_tokens=4000)
    ask(worker, "ABCD")
    ask(worker, "DACE", max_tokens=3500)
    assert worker.model.has("B") == ""


def test_none_precedes_thinking_that_would_be_bound_to_it(worker, model):
    for names in ("ABCD", "DACE"):
        ask(worker, names, wire="messages", thinking={"type": "adaptive"})
    assert model.has("B") == ""


def test_an_agents_moved_documents_bridge_in_each_of_its_calls(start):
    worker = start(layout="chunks_first", tool="search", public_documents=True, bridge=1)

    def send(*turns):
        worker.client.post(PATHS["chat"], json=conversation("chat", turns))
        return worker.model.prompts[-1]

    def hits(names):
        return [json.dumps([{"content": DOCS[name], "source": name} for name in names])]

    send("Why?", hits("ABCD"))
    first = send("How?", hits("DACE"))
    assert worker.model.has("ABCDE") == "ABCDE"
    assert [each["source"] for each in json.loads(first[-1][1])] == list("DACE")
    assert send("How?", hits("DACE"), hits("FG"))[: len(first)] == first


def test_it_takes_public_documents(start, monkeypatch, caplog):
    with pytest.raises(SettingsError, match="public_documents"):
        Middleware(bridge=1)
    monkeypatch.setenv("WEAVER_BRIDGE", "1")
    worker = start(layout="as_sent")
    ask(worker, "ABCD")
    ask(worker, "DACE")
    assert (worker.model.has("B"), "does not bridge" in caplog.text) == ("", True)

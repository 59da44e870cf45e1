"""The samples of docs/guides/in-process.md, with the real frameworks and a scripted model."""

import json
import os
import re

import pytest
from langchain_core.documents import Document

from tests import standin
from tests.adapters import scripted
from tests.docs.pages import DOCS
from tests.docs.test_samples import run
from tests.support import blocks

pytestmark = pytest.mark.slow

PAGE = DOCS / "guides" / "in-process.md"
CLIENT, START, *SAMPLES = blocks(PAGE, "python")
FRAMEWORKS = dict(zip(["LangChain", "Agents SDK", "Pydantic AI"], SAMPLES, strict=True))
QUESTION = "When is pay day?"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    with standin.serving({"*": scripted.model}) as server:
        standin.point_at(monkeypatch, "openai", f"{server.url}/v1")
        yield server


def turns(body):
    return body.get("messages") or body["input"]


def results(body):
    found = (t for t in turns(body) if t.get("role") == "tool" or "output" in t)
    return [turn.get("output", turn.get("content")) for turn in found]


def converse(sample, namespace, retrieved, question=QUESTION):
    namespace["retrieve"] = lambda _: retrieved
    run(sample.replace(QUESTION, question), namespace)


def test_the_clients_sample(server, capsys, caplog):
    run(CLIENT, {})
    assert capsys.readouterr().out == "The 28th. 1\n"
    assert "weaver" not in {record.name for record in caplog.records}


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_frameworks_sample(name, server, capsys, caplog):
    run(START, namespace := {})
    assert run(FRAMEWORKS[name], namespace) == []
    assert capsys.readouterr().out.endswith("The 28th.\n")
    stats = namespace["middleware"].stats()
    assert (stats.requests, stats.observed, stats.errors) == (1, 1, 0)
    assert "weaver" not in {record.name for record in caplog.records}


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_second_conversation_starts_with_the_firsts_documents(name, server):
    run(START, namespace := {})
    prompts = []
    for names, question in [("ABC", "Who is paid?"), ("CAB", "Where is the mill?")]:
        converse(FRAMEWORKS[name], namespace, scripted.documents(names), question)
        prompts.append(prompt := json.dumps(turns(server.seen[-1][1])))
        assert question in prompt
        for document in scripted.documents(names):
            assert document["source"] in prompt
            assert prompt.count(document["text"]) == 1
    shared = os.path.commonprefix(prompts)  # noqa: RUF071
    assert all(document["text"] in shared for document in scripted.documents("ABC"))
    assert len(server.seen) == 4


DOCUMENTS = scripted.documents("AB")
RETURNED = {
    "`json.dumps(...)` of a list": [json.dumps(DOCUMENTS)],
    "a list of dicts, or a dict that holds one": [DOCUMENTS, {"hits": DOCUMENTS}],
    "a list of strings": [[each["text"] for each in DOCUMENTS]],
    "a list of `Document`s, or other Pydantic models": [[Document(d["text"]) for d in DOCUMENTS]],
}


@pytest.mark.parametrize("row", RETURNED)
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_whatever_the_tool_returns_is_read(name, row, server):
    sample = re.sub(r"return .*retrieve.*", "return retrieve(query)", FRAMEWORKS[name])
    for returned in RETURNED[row]:
        run(START, namespace := {})
        converse(sample, namespace, returned)
        assert namespace["middleware"].stats().requests == 1
        sent = "".join(results(server.seen[-1][1]))
        assert [sent.count(each["text"]) for each in DOCUMENTS] == [1, 1]

"""The state file of the proxy of commit 4788c90, which is never written anew.

That proxy, with `--tag doc --references`, served the requests below, labelled ones, a chat and a
request that was refused. So the file has notes in that release's form, and a cancellation.
"""

import shutil

import pytest
from starlette.testclient import TestClient

from tests import standin
from tests.proxy.shapes import A, B, C, D, chat, instructed, tagged, webui
from tests.support import FIXTURES
from weaver.proxy import create_app
from weaver.store import entries

CHAT = "/v1/chat/completions"
STATE = FIXTURES / "proxy-state-v1.jsonl"
OPTIONS = {"tag": "doc", "references": True, "relabel": True}
ANN = {"Authorization": "Bearer ann", "X-Tenant-ID": "acme"}


@pytest.fixture
def sent(tmp_path):
    """Return what the upstream gets for a request, from a proxy that has opened that file."""
    store = shutil.copy(STATE, tmp_path / "state")
    with (
        standin.serving({CHAT: (200, {})}) as upstream,
        TestClient(create_app(upstream.url, store=store, **OPTIONS)) as client,
    ):
        errors = errors_of(client)

        def send(body, headers=None):
            client.post(CHAT, json=body, headers=headers).raise_for_status()
            assert errors_of(client) == errors
            return upstream.seen[-1][1]

        yield send


def errors_of(client):
    lines = client.get("/metrics").text.splitlines()
    return [line for line in lines if line.startswith("weaver_errors_total")]


def test_it_opens_whole(sent, caplog):
    kinds = {type(entries.decode(line, float("inf"))) for line in STATE.read_text().splitlines()}
    assert kinds == {entries.TYPES[kind] for kind in ("record", "note", "cancel")}
    sent(chat(webui([B, A], question="How?"), "So [2].", webui([C, A], question="And?")))
    logged = [each.getMessage() for when in ("setup", "call") for each in caplog.get_records(when)]
    assert [line for line in logged if "keeps its settings" not in line] == []


def test_it_still_orders_documents_that_have_no_labels(sent):
    assert sent(chat(tagged([B, A, C], "When?"))) == chat(tagged([A, B, C], "When?"))
    assert sent(chat(f"{D}\n\n{A}", weaver={"chunks": [D, A]})) == chat(f"{A}\n\n{D}")


def test_it_keeps_callers_apart(sent):
    body = instructed("Help.", tagged([C, D]))
    assert sent(body) == body
    assert sent(body, ANN) == instructed("Help.", tagged([D, C]))


def test_what_was_refused_is_still_not_cached(sent):
    assert sent(chat(tagged([B, D]))) == chat(tagged([B, D]))

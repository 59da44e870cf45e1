"""Who shares what is learned, what is kept of it, and what a conversation's history keeps."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from tests.learning import applications
from tests.learning.prose import RULES, bare, corpus, question, searches, strings_in, text_of
from tests.rewrite.driver import WIRES, conversation, proxy
from weaver.adapters.client import Middleware
from weaver.rewrite.exchange import Exchange
from weaver.rewrite.tenants import Caller
from weaver.store.entries import Note

TRAFFIC = searches(60)
LEARNING, (LAST,) = TRAFFIC[:-1], TRAFFIC[-1:]


def taught(layout=applications.numbered, **options):
    send = proxy(tag=(), auto=True, **options)
    for each in LEARNING:
        send(layout(*each))
    return send


def finds(send, body, **caller):
    send(body, **caller)
    return send.last.plan is not None


def test_several_applications_share_a_proxy():
    layouts = applications.numbered, applications.bedrock, applications.brave, applications.hub
    send = proxy(tag=(), auto=True)
    found = [[finds(send, layout(*each)) for layout in layouts] for each in TRAFFIC]
    assert all(sum(column[-20:]) >= 10 for column in zip(*found, strict=True))


@pytest.mark.parametrize("caller", [{"tenant": "other"}, {"key": "other"}], ids=str)
def test_tenants_learn_apart(caller):
    send = taught()
    assert not finds(send, applications.numbered(*LAST), **caller)
    assert finds(send, applications.numbered(*LAST))


@pytest.mark.parametrize("layout", [applications.joined, applications.brave])
def test_neither_the_learner_nor_the_store_holds_words(layout, tmp_path):
    send = taught(layout, store=tmp_path / "state")
    assert finds(send, layout(*LAST))
    kept = "\n".join(strings_in(send.rewriter._learner, without=send.rewriter._runtime.store))
    send.weaver.close()
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir() if path.is_file())
    assert stored
    texts = {RULES, *(asked for asked, _ in TRAFFIC), *(d["text"] for _, ds in TRAFFIC for d in ds)}
    assert [text for text in texts if text[:20] in kept or text[:20].encode() in stored] == []


@pytest.mark.parametrize("layout", [applications.numbered, applications.joined, applications.brave])
def test_a_layout_survives_a_restart(layout, tmp_path):
    taught(layout, store=tmp_path / "state").weaver.close()
    send = proxy(tag=(), auto=True, store=tmp_path / "state")
    with closing(send.weaver):
        assert finds(send, layout(*LAST))


@pytest.mark.parametrize("layout", [applications.numbered, applications.joined])
def test_a_layout_reaches_a_second_worker(layout):
    first, second = proxy(tag=(), auto=True), proxy(tag=(), auto=True)

    def carry(entry):
        if isinstance(entry, Note):
            second.rewriter._runtime.store.notes.append(json.loads(json.dumps(entry.values)))

    first.rewriter._runtime.store.publish = carry
    assert not finds(second, layout(*TRAFFIC[0]))
    for each in LEARNING:
        first(layout(*each))
    assert finds(second, layout(*LAST))


def _long(docs):
    """Each is worth a pointer."""
    return bare({"text": f"{doc['text']} {doc['text'].upper()}"} for doc in docs)


@pytest.mark.parametrize("is_signed", [False, True])
@pytest.mark.parametrize("start", [0, 40])
def test_a_history_goes_as_it_went_while_knowledge_grows(start, is_signed):
    """It begins before the proof, or after it."""
    send, rng = proxy(tag=(), auto=True, references=True), random.Random(1)
    turns, before = [], []
    for n, (asked, docs) in enumerate(searches(start + 50)):
        send(conversation("messages", [asked, [_long(docs)]]), "messages")
        if n < start or n % 10:
            continue
        turns += question(rng), [_long(rng.sample(corpus()[:6], 4))]
        body = conversation("messages", turns)
        for k, message in enumerate(body["messages"]):
            if is_signed and message["role"] == "assistant" and message["content"] != "Done.":
                thought = {"type": "thinking", "thinking": "Search.", "signature": f"s{k}"}
                message["content"].insert(0, thought)
        sent = send(body, "messages")["messages"]
        assert sent[: len(before)] == before
        before = sent
        turns.append(("assistant", "Done."))
    assert before != body["messages"]


def test_middleware_learns():
    sent = []

    def upstream(request):
        sent.append(json.loads(request.content))
        return httpx.Response(200, json={"choices": [{"message": {"content": "Yes."}}]})

    bodies = [applications.joined(*each) for each in TRAFFIC]
    with closing(Middleware(auto=True)) as middleware:
        client = middleware.wrap(httpx.Client(transport=httpx.MockTransport(upstream)))
        for body in bodies:
            client.post("http://engine.test/v1/chat/completions", json=body).raise_for_status()
    came, went = ([text_of(body) for body in each] for each in (bodies, sent))
    assert came != went
    assert list(map(sorted, came)) == list(map(sorted, went))


def test_threads_learn_together():
    send = proxy(tag=(), auto=True)

    def through(search):
        body = applications.joined(*search)
        exchange = Exchange(send.rewriter, WIRES["chat"], json.dumps(body).encode(), Caller())
        exchange.sending()
        sent = text_of(json.loads(exchange.body))
        assert sorted(sent.splitlines()) == sorted(text_of(body).splitlines())
        return sent != text_of(body)

    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(through, searches(120))) > 10
    assert send.weaver.stats().errors == 0


@pytest.mark.parametrize("references", [None, True])
def test_a_repeat_is_shortened_only_for_those_who_ask(references):
    given = {"references": references} if references else {}
    send = proxy(tag=(), tool="search", auto=True, layout="as_sent", **given)
    found = [json.dumps([{"text": doc["text"] * 3} for doc in corpus()[:3]])]
    body = conversation("chat", ["Why?", found, ("assistant", "So."), "How?", found])
    assert ("(Above: " in str(send(body))) is bool(references)

"""No one is sent a document that was not theirs, and what is kept can be removed."""

import signal
import time
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import standin
from tests.chats.talking import DOCS, LAYOUTS, PATHS, Chat, Model, Worker, numbered, plain
from tests.learning.prose import strings_in
from tests.proxy.test_serve import running
from tests.support import until
from weaver.rewrite import kept

PEOPLE = [(key, tenant, user) for key in "kl" for tenant in "xy" for user in ("ann", "bob", None)]
_turns = st.tuples(
    st.sampled_from(PEOPLE),
    st.lists(st.sampled_from("ABCDEF"), min_size=2, max_size=3, unique=True),
    st.none() | st.sampled_from(PEOPLE),  # whose history it takes as its own
)


@settings(max_examples=40)
@given(
    st.lists(_turns, min_size=8, max_size=24),
    st.sampled_from(list(LAYOUTS)),
    st.sampled_from(list(PATHS)),
    st.sampled_from([plain, numbered]),
    st.booleans(),
)
def test_no_document_crosses_between_readers_or_tenants(turns, layout, wire, write, is_public):
    """Everyone asks the same and is told the same, so that all histories are alike."""
    worker = Worker(public_documents=is_public, bridge=2 * is_public or None, cached_price=0)
    worker.model.says = lambda _: "Yes."
    histories, theirs = {}, {}
    for person, names, copied in turns:
        key, tenant, user = person
        headers = {"authorization": key, "x-tenant-id": tenant}
        chat = Chat(worker, layout, wire, write, headers, user=user)
        chat.history = histories.get(copied or person, []).copy()
        chat.ask(names)
        histories[person] = chat.history
        allowed = theirs.setdefault((key, tenant) if is_public else person, set())
        allowed.update(names)
        shown = set(worker.model.has("ABCDEF"))
        assert set(names) <= shown <= (allowed if user or is_public else set(names))
        quoted = {name for name in "ABCDEF" if DOCS[name][:12] in worker.model.prompt}
        assert quoted == shown
    worker.close()


@pytest.mark.parametrize(
    "reader", [{"user": "a"}, {"safety_identifier": "a"}, {"metadata": {"user_id": "a"}}]
)
def test_a_reader_is_named_in_any_of_three_ways(worker, model, reader):
    chat = Chat(worker, **{"user": None, **reader})
    chat.ask("ABC")
    chat.ask("CAD")
    assert model.extends()


@pytest.mark.parametrize("user", [None, "", " ", True, {"id": "a"}])
def test_with_no_reader_nothing_is_kept_and_the_log_says_why(worker, model, user, caplog):
    chat = Chat(worker, "system", headers={"x-tenant-id": "acme"}, user=user)
    for _ in range(10):
        chat.history.clear()
        chat.ask("ABC")
        chat.ask("CAD")
    assert model.has("ABCD") == "ACD"
    assert caplog.text.count("they name no reader") == 1


def test_public_documents_need_no_reader(start):
    chat = Chat(start(public_documents=True), user=None)
    chat.ask("ABC")
    chat.ask("CAD")
    assert chat.worker.model.extends()


def _two_people_with_one_name(first, second):
    one, other = Chat(first, user="everyone"), Chat(second, user="everyone")
    first.model.says = lambda _: "Yes."
    one.ask("ABC")
    other.ask("ABD")
    return one, other


def test_a_history_that_fits_two_conversations_restores_nothing(worker, model):
    for chat in _two_people_with_one_name(worker, worker):
        chat.ask("ABE")
        assert model.has("CD") == ""


@pytest.mark.parametrize("layout", ["system", "user"])
@pytest.mark.parametrize("cause", ["no documents", "off"])
def test_nor_if_nothing_was_kept_of_the_other(worker, model, layout, cause):
    one, other = (Chat(worker, layout, user="everyone") for _ in range(2))
    model.says = lambda _: "Hello."
    if cause == "no documents":
        other.layout = lambda _, asked: ("Answer.", [("user", asked)])
    one.ask("ABC", "Hi")
    other.headers = {"x-weaver": "off"} if cause == "off" else {}
    other.ask("DCA", "Hi")
    other.layout, other.headers = one.layout, {}
    other.ask("ACE")
    assert model.has("B") == ""


def test_nor_if_the_other_was_in_another_worker(valkey, start):
    first = start(store=valkey.url)
    _, other = _two_people_with_one_name(first, start(first.model, store=valkey.url))
    until(lambda: first.middleware._first._runtime.store.notes)
    time.sleep(0.3)
    other.worker = first
    other.ask("ABE")
    assert first.model.has("CD") == ""


def _holds(worker, name):
    return any(DOCS[name][4:60] in text for text in strings_in(worker.middleware, [worker.model]))


def test_text_is_kept_for_minutes_however_long_the_chat_goes_on(start, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(kept, "time", clock)
    chat = Chat(worker := start())
    for clock.now, names in ((0, "ABC"), (500, "ABD"), (899, "ABE")):
        chat.ask(names)
    assert (worker.model.has("C"), _holds(worker, "C")) == ("C", True)
    clock.now = 901
    until(lambda: not _holds(worker, "C"))
    chat.ask("ABF")
    assert worker.model.has("ABCDEF") == "ABF"


def test_it_is_bounded_in_size(start, monkeypatch):
    monkeypatch.setattr(kept, "MAX_CHARACTERS", 12_000)
    worker = start()
    chats = [Chat(worker, user=names) for names in ("ABC", "DEF", "GHI", "JKL")]
    for chat in chats:
        chat.ask(chat.fields["user"])
    assert (_holds(worker, "A"), _holds(worker, "L")) == (False, True)


@pytest.mark.parametrize("way", ["forget", "off file"])
def test_an_operator_removes_it(start, tmp_path, way, caplog):
    worker = start(off_file=tmp_path / "off", public_documents=True, bridge=1)
    chat = Chat(worker)
    chat.ask("ABC")
    assert _holds(worker, "B")
    if way == "forget":
        worker.middleware.forget()
    else:
        (tmp_path / "off").touch()
        until(lambda: "has removed" in caplog.text)
        (tmp_path / "off").unlink()
        until(lambda: "at work again" in caplog.text)
    assert not _holds(worker, "B")
    chat.ask("ACD")
    assert worker.model.has("B") == ""


def test_a_reply_that_was_under_way_brings_nothing_back(worker, model):
    model.says = lambda _: worker.middleware.forget() or "Yes."
    chat = Chat(worker)
    chat.ask("ABC")
    model.says = lambda _: "No."
    chat.ask("ACD")
    assert model.has("B") == ""


def test_the_command_reaches_every_worker_and_no_text_reaches_the_store(
    valkey, start, cli, tmp_path, caplog
):
    import redis

    trace = tmp_path / "trace.jsonl"
    workers = [start(store=valkey.url, trace=trace, trace_text=True), start(store=valkey.url)]
    for worker in workers:
        chat = Chat(worker)
        chat.ask("ABC")
        chat.ask("ACD")
        assert worker.model.extends()
    assert cli("forget", "--store", valkey.url).status == 0
    until(lambda: not any(_holds(worker, "B") for worker in workers))
    stored = repr(redis.Redis(port=valkey.port).xrange("weaver:1:default"))
    assert ("record" in stored, DOCS["B"][4:30] in stored + caplog.text) == (True, False)
    first, second = trace.read_text().splitlines()[-2:]
    assert (DOCS["B"] in first, DOCS["B"][4:30] in second) == (True, False)


def test_nothing_is_restored_while_a_forget_could_be_missed(valkey):
    chat = Chat(worker := Worker(store=valkey.url))
    chat.ask("ABC")
    valkey.stop()
    until(lambda: not worker.middleware._first._runtime.store.current)
    chat.ask("ACD")
    assert worker.model.has("B") == ""
    worker.middleware.close()


def test_the_command_says_when_it_has_told_no_one(mistake, cli, valkey):
    assert "SIGUSR1" in mistake("forget")
    valkey.stop()
    result = cli("forget", "--store", valkey.url)
    assert (result.status, "did not take" in result.err) == (2, True)


def test_the_proxy_forgets_at_a_signal():
    model = Model()
    routes = {PATHS["chat"]: lambda body, _: (200, {"choices": _choices(model, body)})}
    with (
        standin.serving(routes) as upstream,
        running(upstream.url, "--tag=doc", "--layout=append_only") as proxy,
    ):
        chat = Chat(proxy)
        chat.ask("ABC")
        chat.ask("ACD")
        assert model.extends()
        proxy.process.send_signal(signal.SIGUSR1)
        assert any("has removed" in line for line in proxy.process.stderr)
        chat.ask("ACE")
        assert model.has("ABCDE") == "ACE"


def _choices(model, body):
    model.reply("chat", body)
    return [{"index": 0, "message": {"content": model.answers[-1]}}]

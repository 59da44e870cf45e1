"""KV events over real ZeroMQ sockets: from a publisher that makes faults, and from real vLLM."""

import random
import secrets
import socket
import tempfile
import threading
import time
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import httpx
import msgpack
import pytest
import zmq
from starlette.testclient import TestClient

from tests import standin
from tests.support import VLLM_EVENTS, VLLM_REPLAY, VLLM_URL, free_port, passage, until
from weaver import Weaver
from weaver.api import runtime_of
from weaver.engines import connect, events, holdings, kv_listener, lookup
from weaver.planner.plan import decision_of
from weaver.prompt import PromptBuilder
from weaver.proxy import create_app
from weaver.rag.answer import Answerer

BLOCK = 16


class Publisher:
    """As vLLM's: numbered messages, which it also replays."""

    def __init__(self, events, replay):
        self.context, self.sent, self.running = zmq.Context(), [], True
        self.context.setsockopt(zmq.LINGER, 0)
        self.socket, self.router = self.context.socket(zmq.XPUB), self.context.socket(zmq.ROUTER)
        self.socket.bind(events)
        self.router.bind(replay)
        self.thread = threading.Thread(target=self.replay)
        self.thread.start()

    def publish(self, *batch, lost=False):
        message = [b"", len(self.sent).to_bytes(8), msgpack.packb([time.time(), batch, 0])]
        self.sent.append(message)
        if not lost:
            self.socket.send_multipart(message)

    def replay(self):
        while self.running:
            if self.router.poll(10):
                client, _, first = self.router.recv_multipart()
                for message in [*self.sent[int.from_bytes(first) :], [b"", b"\xff" * 8, b""]]:
                    self.router.send_multipart([client, b"", *message])

    def stop(self):
        self.running = False
        self.thread.join()


def prompt_of(builder, names, scope=None):
    return builder.build([f"{name} " * 63 for name in names], "Why? " * 20, scope=scope)


def event_of(prompt, salt=None, name=lambda key: key):
    tokens = standin.tokens_of(prompt.messages)
    ends = range(BLOCK, len(tokens) + 1, BLOCK)
    return {
        "type": "BlockStored",
        "block_hashes": [name(hash((salt, *tokens[:end])) % 2**64) for end in ends],
        "parent_block_hash": None,
        "token_ids": tokens[: ends[-1]],
        "block_size": BLOCK,
        "medium": "GPU",
        "extra_keys": [[salt] if salt else None] + [None] * (len(ends) - 1),
    }


@pytest.fixture
def rig(request, monkeypatch):
    monkeypatch.setattr(events, "HEARTBEAT", 0.5)
    with tempfile.TemporaryDirectory() as folder, standin.serving(standin.vllm(BLOCK)) as server:
        engine = Publisher(f"ipc://{folder}/events", f"ipc://{folder}/replay")
        given = {"kv_events": f"ipc://{folder}/events", "kv_replay": f"ipc://{folder}/replay"}
        settings = given | getattr(request, "param", {})
        weaver = Weaver(engine=server.url, policy="retrieval", **settings)
        assert engine.socket.poll(30_000)  # the subscription
        builder = PromptBuilder(weaver)

        def build(names, scope=None):
            return prompt_of(builder, names, scope)

        def send(names, scope=None, name=lambda key: key):
            """Record a prompt. Return the event that stores it."""
            weaver.record((prompt := build(names, scope)).plan)
            rig.plans.append(prompt.plan)
            return event_of(prompt, weaver.cache_salt(scope), name)

        def publish(*batch):
            engine.publish(*batch)
            settle()

        def settle():
            total = sum(len(msgpack.unpackb(message[2])[1]) for message in engine.sent) + rig.past
            until(lambda: (stats := weaver.stats()).events + stats.skipped_events >= total)

        rig = SimpleNamespace(engine=engine, weaver=weaver, past=0, send=send, publish=publish)
        rig.plans = []
        rig.settle, rig.blocks = settle, lambda *a: build(*a).plan.cached_tokens // BLOCK
        yield rig
        weaver.close()
        engine.stop()
        engine.context.destroy()


def removed(stored, first):
    return {"type": "BlockRemoved", "block_hashes": stored["block_hashes"][: first - 1 : -1]}


def later_part(stored, first):
    return stored | {
        "block_hashes": stored["block_hashes"][first:],
        "parent_block_hash": stored["block_hashes"][first - 1],
        "token_ids": stored["token_ids"][first * BLOCK :],
        "extra_keys": None,
    }


@pytest.mark.parametrize("name", [int, lambda key: key.to_bytes(32)], ids=["integers", "bytes"])
@pytest.mark.parametrize("arrays", [False, True], ids=["maps", "arrays"])
def test_removed_blocks_leave_the_prediction(rig, name, arrays):
    def form(event):
        return list(event.values())[:5] if arrays else event

    rig.publish(form(stored := rig.send("abc", name=name)))
    assert rig.blocks("abc") == 14
    for left in (13, 10, 7, 6, 1):
        rig.publish(form(removed(stored, left)))
        assert rig.blocks("abc") == left
    assert (rig.weaver.stats().events, rig.weaver.stats().errors) == (6, 0)


def test_a_block_stored_twice_and_removed_once_is_still_cached(rig):
    stored = rig.send("abc")
    rig.publish(stored, later_part(stored, 9), removed(stored, 9))
    assert rig.blocks("abc") == 14
    rig.publish(removed(stored, 9))
    assert rig.blocks("abc") == 9


def test_an_event_that_cannot_be_used_is_skipped_and_counted(rig):
    stored = rig.send("abc")
    odd = [stored | {"token_ids": [*stored["token_ids"], *[1] * BLOCK]}, 7, {"type": "New"}, []]
    rig.publish(stored, *odd, removed(stored, 2) | {"medium": "TAPE"}, {"type": "BlockRemoved"})
    stats = rig.weaver.stats()
    assert (stats.events, stats.skipped_events, stats.errors, rig.blocks("abc")) == (1, 6, 0, 14)


def test_scopes_with_the_same_text_have_their_own_blocks(rig):
    acme, globex = rig.send("abc", "acme"), rig.send("abc", "globex")
    rig.publish(acme, globex, removed(acme, 3))
    assert (rig.blocks("abc", "acme"), rig.blocks("abc", "globex")) == (3, 14)


def test_a_prompt_is_followed_though_its_head_was_stored_before_weaver_listened(rig):
    rig.publish(later_part(stored := rig.send("abc"), 2), removed(stored, 8))
    assert rig.blocks("abc") == 8


def test_what_is_removed_just_before_a_prompt_computes_it_again_stays(rig):
    rig.publish(old := rig.send("abc"))
    new = rig.send("abd")
    rig.publish(removed(old, 3), later_part(new, 3))
    assert (rig.blocks("abd"), rig.blocks("abc")) == (14, 10)


def test_a_reset_keeps_only_the_prompt_that_comes_with_it(rig):
    rig.publish(rig.send("abc"))
    rig.publish({"type": "AllBlocksCleared"}, rig.send("def"))
    assert (rig.blocks("abc"), rig.blocks("def")) == (2, 14)


@pytest.mark.parametrize("then", [[{"type": "BlockRemoved", "block_hashes": []}], None])
def test_a_missed_message_is_replayed_whether_or_not_another_follows(rig, then):
    rig.publish(stored := rig.send("abc"))
    rig.engine.publish(removed(stored, 5), lost=True)
    rig.publish(*then) if then else rig.settle()
    assert rig.blocks("abc") == 5


def test_a_restart_is_noticed_while_the_engine_is_idle(rig):
    rig.publish(rig.send("abc"))
    rig.engine.sent, rig.past = [], 1
    until(lambda: rig.blocks("abc") == 0)
    rig.publish(stored := rig.send("def"), removed(stored, 4))
    assert rig.blocks("def") == 4


@pytest.mark.parametrize("rig", [{"kv_replay": ""}], indirect=True)
def test_with_no_replay_a_gap_is_left_to_the_model_and_a_restart_still_shows(rig):
    rig.publish(stored := rig.send("abc"))
    rig.engine.publish(lost=True)
    rig.publish(new := rig.send("def"), removed(new, 6), removed(stored, 6))
    assert (rig.blocks("abc"), rig.blocks("def")) == (14, 6)
    rig.engine.sent, rig.past = [], 4
    rig.publish(rig.send("ghi"))
    assert (rig.blocks("abc"), rig.blocks("ghi")) == (2, 14)


def test_a_dead_feed_is_told_and_the_model_goes_on(rig, caplog, monkeypatch):
    monkeypatch.setattr(kv_listener, "PATIENCE", 0)
    rig.publish(rig.send("abc"))
    rig.engine.stop()
    for name in "defghijk":
        rig.send(name * 2)
    until(lambda: "no KV events come from" in caplog.text and "names a prompt" in caplog.text)
    assert (
        rig.blocks("abc"),
        rig.blocks("kk"),
        runtime_of(rig.weaver).planner.state.listeners[-1].feeds[0].live,
    ) == (14, 10, False)
    assert "Why?" not in caplog.text


@pytest.mark.skipif(not VLLM_EVENTS, reason="WEAVER_TEST_VLLM_EVENTS is not set")
def test_real_vllm_is_followed_among_another_clients_traffic_and_through_a_reset():
    rng, close = random.Random(0), []
    with closing(connect(VLLM_URL)) as engine:
        if engine.cache_tokens > 8000:
            pytest.skip("the server's cache is too large to evict in this test")
        answerer = Answerer(engine, 1, kv_events=VLLM_EVENTS, kv_replay=VLLM_REPLAY)
        weaver, blind = answerer.weaver, Weaver(engine=VLLM_URL, policy="retrieval")
        for number in range(16):
            found = [passage(name) for name in rng.sample("abcde", 2)]
            answer = answerer.answer(found, f"Is it {number}?", scope="x")
            guess = PromptBuilder(blind).build(answer.prompt.plan.chunks, "Why?").plan
            blind.record(guess)
            misses = (
                p.cached_tokens - answer.usage.cached_tokens for p in (answer.prompt.plan, guess)
            )
            close.append([abs(miss) <= engine.block_size for miss in misses])
            if number == 11:
                httpx.post(f"{VLLM_URL}/reset_prefix_cache").raise_for_status()
            seen, other = weaver.stats().events, secrets.token_hex(4) + " word" * 600
            list(engine.stream([{"role": "user", "content": other}], max_tokens=1))
            until(lambda: weaver.stats().events > seen)  # noqa: B023
            time.sleep(0.2)
        weaver.close()
    followed, guessed = map(sum, zip(*close, strict=True))
    assert guessed < 15 <= followed
    assert weaver.stats().errors == 0


def test_a_removal_counts_once_the_prompt_that_would_undo_it_is_cancelled(rig):
    rig.publish(stored := rig.send("abc"))
    rig.send("abcd")
    rig.publish(removed(stored, 3))
    assert rig.blocks("abc") == 14
    rig.weaver.cancel(rig.plans[-1])
    until(lambda: rig.blocks("abc") == 3)


def test_a_reset_also_drops_what_the_decorator_recorded(rig):
    rig.weaver.reorder([passage("a")])
    rig.publish({"type": "AllBlocksCleared"})
    assert rig.weaver.stats().resident_tokens == 0


def of_group(event, number, kind=None, window=None):
    named = {"kv_cache_spec_kind": kind, "kv_cache_spec_sliding_window": window} if kind else {}
    return event | {"group_idx": number} | named


@pytest.mark.parametrize("kind", ["full_attention", "mla_attention"])
@pytest.mark.parametrize("rig", [{"layers": "full", "layer_ratio": 1}], indirect=True)
def test_the_full_attention_group_is_found_by_its_kind(rig, kind):
    stored = rig.send("abc")
    others = of_group(stored, 0, "sliding_window", 128), of_group(stored, 1, "mamba")
    rig.publish(*others, of_group(stored, 2, kind), of_group(stored, 3, kind))
    rig.publish(of_group(removed(stored, 2), 0), of_group(removed(stored, 2), 1))
    assert rig.blocks("abc") == 14
    rig.publish(of_group(removed(stored, 6), 2))
    assert rig.blocks("abc") == 6
    assert list(runtime_of(rig.weaver).state.listeners[-1].feeds[0].groups.values())[:3] == [
        ("sliding_window", 128, BLOCK),
        ("mamba", None, BLOCK),
        (kind, None, BLOCK),
    ]


def test_sliding_windows_are_found_from_the_events_alone(rig):
    stored = rig.send("abc")
    rig.publish(of_group(stored, 0, "sliding_window", 48), of_group(stored, 1, "full_attention"))
    found = runtime_of(rig.weaver).settings
    assert (found.layers, found.sliding_window) == ("sliding", 48)
    rig.send("abc")
    assert rig.blocks("abd") == 0
    rig.send("abd")
    assert rig.blocks("abe") == 10


def offloaded(stored, form, span=4):
    """Return the events with which each kind of second tier stores a prompt, a chunk in each."""
    names, tokens, found = stored["block_hashes"], stored["token_ids"], []
    for end in range(span, len(names) + 1, span):
        own, first = names[end - span : end], (end - span) * BLOCK
        fields = {
            "bare": (own[-1:], [], 0, "CPU"),
            "described": (own, tokens[first : end * BLOCK], BLOCK, "CPU"),
            "lmcache": ([own[-1] ^ 1], tokens[first : end * BLOCK], span * BLOCK, "CPU"),
            "in-process": ([own[-1] ^ 1], tokens[first : end * BLOCK + 1], span * BLOCK, "cpu"),
        }[form]
        event = dict(
            zip(("block_hashes", "token_ids", "block_size", "medium"), fields, strict=True)
        )
        above = found[-1]["block_hashes"][-1] if found else stored["parent_block_hash"]
        found.append(event | {"type": "BlockStored", "parent_block_hash": above})
    return found


def dropped(event):
    return {"type": "BlockRemoved", "block_hashes": event["block_hashes"], "medium": "CPU"}


@pytest.mark.parametrize("span", [1, 4])
@pytest.mark.parametrize("form", ["bare", "described", "lmcache", "in-process"])
def test_an_offloaded_block_is_a_hit_until_its_last_copy_goes(rig, form, span):
    rig.publish(other := rig.send("abc", "globex"), stored := rig.send("abc", "acme"))
    rig.publish(*(copies := offloaded(stored, form, span)[: 12 // span]))
    rig.publish(dropped(copies[4 // span]), copies[4 // span])
    rig.publish(removed(stored, 1), removed(other, 1))
    assert (rig.blocks("abc", "acme"), rig.blocks("abc", "globex")) == (12, 1)
    rig.publish(*map(dropped, copies[8 // span :]))
    assert (rig.blocks("abc", "acme"), rig.weaver.stats().skipped_events) == (8, 0)


def test_a_block_that_leaves_the_second_tier_is_still_on_the_gpu(rig):
    rig.publish(stored := rig.send("abc"), *(copies := offloaded(stored, "bare")))
    rig.publish(*map(dropped, copies))
    assert rig.blocks("abc") == 14


def test_a_block_can_leave_the_gpu_just_before_its_copy_is_told(rig):
    rig.publish(stored := rig.send("abc"))
    rig.publish(removed(stored, 1), *offloaded(stored, "bare")[:3])
    assert rig.blocks("abc") == 12


@pytest.mark.parametrize("rig", [{"cache_tokens": 640}], indirect=True)
def test_the_second_tier_needs_no_size_and_what_is_followed_of_it_is_bounded(rig, monkeypatch):
    monkeypatch.setattr(holdings, "MAX_OFFLOADED", 100)
    for name in "abcdefgh":
        stored = rig.send(name * 3)
        rig.publish(stored, *offloaded(later_part(stored, 3), "described", 1), removed(stored, 3))
    assert [rig.blocks(name * 3) for name in "acdh"] == [3, 14, 14, 14]


def test_feedback_still_learns_from_a_tier_that_tells_no_removals(rig):
    rig.publish(stored := rig.send("abc"), *(copies := offloaded(stored, "in-process")))
    followed = decision_of(rig.plans[-1]).followed
    assert not followed()
    rig.publish(dropped(copies[-1]))
    assert followed()


@pytest.mark.parametrize("ranks", [1, 2], ids=["servers", "ranks"])
def test_each_replica_is_corrected_by_its_own_events(ranks):
    with ExitStack() as stack:
        server = stack.enter_context(standin.serving(standin.vllm(BLOCK, ranks=ranks)))
        ports = zip(neighbours(), neighbours(), strict=True)
        feeds = [[f"tcp://127.0.0.1:{port}" for port in pair] for pair in ports]
        engines = [Publisher(*pair) for pair in feeds]
        for engine in engines:
            stack.callback(engine.context.destroy)
            stack.callback(engine.stop)
        given, replays = zip(*feeds[: 2 // ranks], strict=True)
        settings = {"kv_events": given, "kv_replay": ", ".join(replays), "policy": "retrieval"}
        weaver = stack.enter_context(closing(Weaver(engine=server.url, replicas=2, **settings)))
        assert all(engine.socket.poll(30_000) for engine in engines)

        def on(replica):
            for name in "01":
                weaver.set_replica(name, up=name == replica)
            return prompt_of(PromptBuilder(weaver), "abc")

        for name, engine, left in zip("01", engines, (9, 4), strict=True):
            weaver.record((prompt := on(name)).plan)
            engine.publish(stored := event_of(prompt))
            engine.publish(removed(stored, left), lost=True)
            engine.publish()
        until(lambda: weaver.stats().events == 4)
        assert [on(name).plan.cached_tokens // BLOCK for name in "01"] == [9, 4]


def neighbours():
    """Return two free ports in a row."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", (port := free_port()) + 1)):
            return port, port + 1


@pytest.mark.parametrize(
    ("ranks", "settings", "cause"),
    [
        (1, {"kv_events": "ipc://a", "replicas": 2}, "it has 1, and `replicas` has 2"),
        (1, {"kv_events": "ipc://a,ipc://b"}, "it has 2, and `replicas` has 1"),
        (2, {"kv_events": "ipc://a", "replicas": 2}, "only on tcp://"),
        (1, {"kv_events": "ipc://a,ipc://b", "kv_replay": "ipc://c"}, "as many endpoints"),
        (1, {"kv_events": "auto", "kv_replay": "ipc://c"}, "the engine tells that"),
        (1, {"kv_events": "ipc://a", "kv_replay": "auto"}, "only kv_events"),
        (1, {"kv_events": "ipc://a,ipc://a", "replicas": 2}, "stands twice"),
        (1, {"kv_events": "tcp://127.0.0.1:1,127.0.0.1:2"}, "an address such as"),
    ],
)
def test_endpoints_that_do_not_fit_the_replicas_are_refused(ranks, settings, cause):
    routes = standin.vllm(ranks=ranks)
    with standin.serving(routes) as server, pytest.raises(ValueError, match=cause):
        Weaver(engine=server.url, **settings)


@pytest.fixture
def stack(monkeypatch):
    """Each Weaver has `kv_events="auto"`."""
    monkeypatch.setenv("WEAVER_KV_EVENTS", "auto")
    monkeypatch.setattr(lookup, "RETRY", 0.02)
    with ExitStack() as stack:
        yield stack


def publishing(stack, host="*", ports=None):
    """Return a publisher, and what vLLM's /kv_event_sources says of it."""
    ports = ports or neighbours()
    engine = Publisher(*(f"tcp://127.0.0.1:{port}" for port in ports))
    stack.callback(engine.context.destroy)
    stack.callback(engine.stop)
    endpoint, replay = (f"tcp://{host}:{port}" for port in ports)
    config = {"enable_kv_cache_events": True, "publisher": "zmq", "topic": ""}
    return engine, config | {"endpoint": endpoint, "replay_endpoint": replay}


def listing(stack, *sources):
    told = {"/kv_event_sources": (200, {str(rank): each for rank, each in enumerate(sources)})}
    return stack.enter_context(standin.serving(standin.vllm(BLOCK, ranks=len(sources)) | told))


def following(stack, server, **settings):
    return stack.enter_context(closing(Weaver(engine=server.url, policy="retrieval", **settings)))


@pytest.mark.parametrize("host", ["*", "0.0.0.0", "[::]", "127.0.0.1"])
def test_auto_follows_the_endpoints_that_vllm_lists_for_each_rank(stack, host):
    engines, sources = zip(publishing(stack, host), publishing(stack, host), strict=True)
    weaver = following(stack, listing(stack, *sources), replicas=2)
    assert all(engine.socket.poll(30_000) for engine in engines)
    weaver.set_replica("0", up=False)
    weaver.record((prompt := prompt_of(PromptBuilder(weaver), "abc")).plan)
    engines[1].publish(stored := event_of(prompt))
    engines[1].publish(removed(stored, 4), lost=True)
    engines[1].publish()
    until(lambda: weaver.stats().events == 2)
    assert prompt_of(PromptBuilder(weaver), "abc").plan.cached_tokens == 4 * BLOCK
    assert weaver.stats().errors == 0


def test_auto_adds_the_rank_to_the_port_that_sglang_lists(stack):
    first, second = neighbours()
    engine, _ = publishing(stack, ports=(second, free_port()))
    routes = standin.sglang()
    source = {"publisher": "zmq", "endpoint_host": "*", "endpoint_port_base": first, "topic": ""}
    routes["/server_info"][1].update(dp_size=2, kv_events=source | {"dp_size": 2})
    following(stack, stack.enter_context(standin.serving(routes)), replicas=2)
    assert engine.socket.poll(30_000)


def test_with_auto_the_proxy_asks_each_upstream(stack):
    engines, sources = zip(*(publishing(stack) for _ in range(4)), strict=True)
    urls = [listing(stack, *sources[:2]).url, listing(stack, *sources[2:]).url]
    stack.enter_context(TestClient(create_app(urls)))
    assert all(engine.socket.poll(30_000) for engine in engines)


def test_auto_finds_the_new_port_of_an_engine_that_started_again(stack, monkeypatch):
    monkeypatch.setattr(kv_listener, "PATIENCE", 0)
    (old, before), (new, after) = publishing(stack), publishing(stack)
    weaver = following(stack, server := listing(stack, before))
    assert old.socket.poll(30_000)
    server.routes["/kv_event_sources"] = 200, {"0": after}
    for name in "abcdefgh":
        weaver.record(prompt_of(PromptBuilder(weaver), name).plan)
    assert new.socket.poll(30_000)


@pytest.mark.parametrize("field", ["endpoint", "replay_endpoint"])
@pytest.mark.parametrize("address", ["tcp://127.0.0.2:{port}", "ipc://{folder}/events"])
def test_auto_connects_to_nothing_but_the_engines_host(stack, tmp_path, caplog, field, address):
    engine, source = publishing(stack)
    other = stack.enter_context(engine.context.socket(zmq.XPUB))
    other.bind(address := address.format(port=free_port(), folder=tmp_path))
    following(stack, listing(stack, source | {field: address}))
    until(lambda: "which is not on that host" in caplog.text)
    assert not other.poll(0)
    assert not engine.socket.poll(0)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((404, {}), "tells of no KV events"),
        ((200, {}), "tells of no KV events"),
        ((200, {"0": {"endpoint": 7}}), "does not reply as"),
        ((200, ["tcp://*:1"]), "does not reply as"),
    ],
)
def test_auto_says_why_it_has_no_events_and_plans_on(stack, caplog, reply, cause):
    routes = standin.vllm() | {"/kv_event_sources": reply}
    weaver = following(stack, stack.enter_context(standin.serving(routes)))
    until(lambda: cause in caplog.text)
    assert weaver.reorder(["a", "b"]) == ["a", "b"]


def test_auto_refuses_replicas_that_it_cannot_ask(stack):
    with pytest.raises(ValueError, match="list an endpoint for each"):
        following(stack, listing(stack, {}), replicas=2)


def test_listed_endpoints_are_not_followed_unasked():
    with ExitStack() as stack:
        engine, source = publishing(stack)
        following(stack, listing(stack, source)).reorder(["a", "b"])
        assert not engine.socket.poll(200)

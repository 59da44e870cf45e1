"""Requests that an earlier release got wrong. test_labels.py and test_order.py have more."""

import json
import multiprocessing
import re

import pytest

from tests import standin, towns
from tests.proxy.shapes import A, B, C, chat, instructed, tagged, webui
from tests.rewrite.driver import AGENTS, ALL_ON, WIRES, answered, conversation, hits, proxy, texts
from tests.support import passage, until
from tests.towns import HARBOUR
from weaver.rewrite.exchange import Exchange, for_another_body
from weaver.rewrite.replies import Reply
from weaver.rewrite.tenants import Caller

TOWNS = [towns.town(f"Town{letter}") for letter in "abcdefgh"]


@pytest.mark.parametrize("route", AGENTS)
def test_one_users_words_before_the_sources_never_open_anothers_prompt(route):
    send, sources = proxy(**ALL_ON), webui(["", ""])
    for details in ("I am Ann, born in May. ", "Ich bin Bob. ", ""):
        turns = [details + sources, [hits([A, B])]]
        sent = json.dumps(send(conversation(route, turns), route))
        assert re.findall("I am Ann, born in May. |Ich bin Bob. ", sent) == [details] * bool(
            details
        )
    later = conversation(route, ["Why?", [hits([A, B])], ("assistant", "So."), "And?"])
    assert not re.search("Ann|Bob|Cite as", json.dumps(send(later, route)))


@pytest.mark.parametrize("options", [{}, {"shadow": True}])
def test_a_tenants_request_is_salted_whatever_else_happens_to_it(options):
    with standin.serving(standin.vllm()) as engine:
        send = proxy(engine=engine.url, **options)
        until(lambda: "cache_salt" in send(chat("Hi"), tenant="acme"))
        bodies = chat("Hi"), chat(tagged([A, B])), chat("<doc>a</doc> by <doc>b</doc>"), {"a": 1}
        salts = {send(b, tenant="acme", off=off)["cache_salt"] for b in bodies for off in (0, 1)}
        assert len(salts) == 1
        assert send(chat("Hi"), tenant="globex")["cache_salt"] not in salts
        send.weaver.close()


@pytest.mark.parametrize("route", AGENTS)
@pytest.mark.parametrize("options", [{"excerpt": 0.3}, {"keep": 3}, {"excerpt": 0.3, "keep": 3}])
def test_the_result_of_a_tool_that_was_not_named_is_never_cut(route, options):
    body = conversation(route, [HARBOUR, [f"<all>\n{tagged(TOWNS[:5], '</all>')}"]], "read_file")
    assert proxy(**options)(body, route) == body


@pytest.mark.parametrize("write", [hits, tagged])
@pytest.mark.parametrize("route", ["messages", "responses"])
@pytest.mark.parametrize("kind", ["code_execution_20260120", "program", "direct"])
def test_a_result_that_goes_to_the_models_code_is_untouched(kind, route, write):
    send = proxy(excerpt=0.3, keep=2, **ALL_ON)
    body = conversation(route, [HARBOUR, [write(TOWNS[:4])], [write(TOWNS[3::-1])]])
    called = '"name": "search"'
    body = json.loads(json.dumps(body).replace(called, f'{called}, "caller": {{"type": "{kind}"}}'))
    assert (send(body, route) == body) == (kind != "direct")


def onyx(found, question, name="document"):
    rows = [{name: n, "title": text[8], "content": text} for n, text in enumerate(found, 1)]
    result = json.dumps({"results": rows}, indent=2)
    return conversation("chat", [question, [result], "<system-reminder>Cite.</system-reminder>"])


@pytest.mark.parametrize("name", ["document", "citation_id", "source", "ref"])
def test_a_result_that_moves_keeps_the_number_by_which_it_is_cited(name):
    send = proxy(**ALL_ON)
    for question, found in (("Why?", [A, B, C]), ("How?", [C, A, B])):
        sent = texts(send(onyx(found, question, name)))
        front = json.loads(sent[3])
        assert sorted(row["content"] for row in front) == [A, B, C]
        for row in front:
            assert answered(send, f"[{row[name]}]") == f"[{found.index(row['content']) + 1}]"
        for n, row in enumerate(json.loads(sent[-2])["results"], 1):
            assert answered(send, str(row[name])) == str(n)


@pytest.mark.parametrize("name", ["Quelle", "编号", "index"])
def test_a_number_that_may_be_a_label_or_a_place_holds_its_result(name):
    send = proxy(**ALL_ON)
    for body in (onyx([A, B, C], "Why?", name), onyx([C, A, B], "How?", name)):
        assert send(body) == body


def test_the_added_call_on_responses_has_the_namespace_and_the_reasoning_items():
    body = conversation("responses", ["Why?", [hits([A, B])]])
    body["input"][1]["namespace"] = "files"
    plain = proxy(**ALL_ON)(body, "responses")["input"]
    assert (plain[1]["namespace"], len(plain)) == ("files", 7)
    thought = [{"type": "reasoning_text", "text": "I will search."}]
    body["input"].insert(1, {"type": "reasoning", "id": "rs", "summary": [], "content": thought})
    sent = proxy(**ALL_ON)(body, "responses")["input"]
    kinds = " ".join(item.get("role") or item["type"] for item in sent[:7])
    assert kinds == "user reasoning function_call function_call_output reasoning assistant user"


def tries(send, body, route, *replies):
    """Return each body that is sent, while the upstream gives those statuses and words."""
    exchange = Exchange(send.rewriter, WIRES[route], json.dumps(body).encode(), Caller())
    sent = []
    for reply in replies:
        exchange.sending()
        sent.append(json.loads(exchange.body))
        if not exchange.falls_back(*reply):
            break
    return sent


@pytest.mark.parametrize("route", AGENTS)
def test_a_refusal_of_the_body_falls_back_and_no_other_does(route):
    body = conversation(route, ["Why?", [hits([A, B])]])
    for status in (401, 403, 429, 503):
        assert len(tries(proxy(**ALL_ON), body, route, (status, b""), (200, b""))) == 1
    send = proxy(**ALL_ON)
    first, second = tries(send, body, route, (400, b"{}"), (200, b""))
    assert first != second == body == send(body, route)
    assert send.weaver.stats().fallbacks == 1


def test_thinking_that_is_bound_to_a_forgotten_rewrite_gets_the_providers_remedy():
    send, thought = proxy(), {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    body = chat(webui([B, A]), [thought], "More on [2].")
    refusal = 400, b"The block is bound to a different conversation"
    first, second = tries(send, body, "messages", refusal, (200, b""))
    assert (first, second["messages"]) == (body, body["messages"])
    assert second["thinking"]["block_binding"] == {"prefix_mismatch_behavior": "drop_block"}
    later = chat(*texts(body), "So.", "And?")
    assert send(later, "messages")["thinking"] == second["thinking"]


def test_chunks_in_a_system_prompt_are_planned_afresh_for_a_new_question():
    send = proxy(cache_tokens=400)
    others = [passage(n) for n in range(6)]
    for n, found in enumerate([[B, A], others, [A, B, C], [B, A]]):
        sent = send(instructed(tagged(found, ""), f"Why {n}?"))
    assert texts(sent)[0] == tagged([A, B], "")


@pytest.mark.parametrize("odd", ["\0", "\ufffc", "\0\ufffc\0"])
def test_no_character_is_a_marker(odd):
    send, agent = proxy(**ALL_ON), proxy(**ALL_ON)
    one, other = A + odd, odd + B
    for question, found in ((f"Why{odd}?", [one, other]), ("How?", [other, one])):
        (moved,) = texts(send(chat(f"{question}\n{tagged(found, '')}")))
        assert moved.startswith(tagged([one, other], f"\n{question}"))
        front = texts(agent(conversation("chat", [question, [hits(found)]])))[3]
        assert [row["content"] for row in json.loads(front)] == [one, other]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_fault_while_a_reply_is_mapped_loses_none_of_it(is_streamed, monkeypatch):
    send = proxy()
    send(chat(webui([A, B])))
    exchange, raw = send.last.exchange, standin.words("So.") + standin.DONE
    assert isinstance(exchange.reply, Reply)
    monkeypatch.setattr(exchange.reply, "_map", None)
    monkeypatch.setattr(exchange.reply, "_map_wholes", None)
    assert exchange.feed(raw, last=True) == raw if is_streamed else exchange.whole(b"{}") == b"{}"
    assert send.weaver.stats().errors == 1


def test_a_stream_with_no_token_leaves_nothing_cached():
    send = proxy()
    send(chat(tagged([A, B])))
    send.last.exchange.feed(standin.DONE, last=True)
    send.last.exchange.settle()
    assert texts(send(chat(tagged([B, A])))) == [tagged([B, A])]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_counts_tokens_after_its_parent_has():
    counted = []
    send = proxy(tokenizer=lambda text: counted.append(text) or text.split())

    def serve(text):
        send(chat(tagged([text, A])))
        until(lambda: any(text in each for each in counted), 10)

    serve(B)
    child = multiprocessing.get_context("fork").Process(target=serve, args=[C])
    child.start()
    child.join()
    send.rewriter.close()
    assert child.exitcode == 0


@pytest.mark.parametrize("options", [{"keep": 3}, {"excerpt": 0.3}, {"keep": 3, "excerpt": 0.3}])
def test_off_has_one_meaning(options, tmp_path, clock):
    clock.now = 60  # in a window that is held out
    (tmp_path / "off").touch()
    ways = {"shadow": True}, {"off_file": tmp_path / "off"}, {"holdout": 0.99}, {}
    for body in (chat(webui(TOWNS, None, HARBOUR)), conversation("chat", [HARBOUR, [hits(TOWNS)]])):
        for way in ways:
            assert proxy(**ALL_ON, **options, **way)(body, off=not way) == body


def test_a_rewritten_body_has_no_header_of_the_old_one():
    theirs = [(b"Content-Digest", b"a"), (b"ETag", b"b"), (b"accept", b"c")]
    send = proxy()
    send(chat(tagged([A, B])))
    assert send.last.exchange.headers(theirs) == theirs
    send(chat(tagged([B, A])))
    assert send.last.exchange.headers(theirs) == for_another_body(theirs) == theirs[2:]


@pytest.mark.parametrize("route", ["messages", "chat"])
def test_a_billing_block_is_no_part_of_the_prefix_and_keeps_its_place(route):
    def body(nonce, found):
        blocks = f"x-anthropic-billing-header: cch={nonce};", "Help."
        system = [{"type": "text", "text": text} for text in blocks]
        asked = tagged(found)
        return chat(asked, system=system) if route == "messages" else instructed(system, asked)

    send = proxy()
    send(body("a1", [A, B]), route)
    assert send(body("b2", [B, A]), route) == body("b2", [A, B])

"""The rewriter with no HTTP, and conversations in each wire format."""

import json
from types import SimpleNamespace

from weaver import Weaver
from weaver.api import runtime_of
from weaver.formats import FORMATS
from weaver.formats.transcript import words_of
from weaver.rewrite.exchange import Exchange
from weaver.rewrite.labels import key_line
from weaver.rewrite.rewriter import Rewriter
from weaver.rewrite.tenants import Caller
from weaver.settings import ProxySettings

WIRES = {wire.name: wire for wire in FORMATS}
AGENTS = [name for name in WIRES if name != "completions"]
ALL_ON = {"tool": "search", "references": True, "layout": "chunks_first"}


def proxy(tag="doc", relabel=True, **options):
    """Return a function from a client's body to the upstream's, which accepts it.

    Its `last` has that request's `exchange`, its `plan`, its `labels` and the `reason` why it
    passed through or kept its labels. A fault of weaver's fails the test.
    With `relabel=None` that setting keeps its default.
    """
    asked = {} if relabel is None else {"relabel": relabel}
    own = ProxySettings(tag=tag, **asked, **options)
    shared = {name: options[name] for name in options if name in Weaver.__init__.__annotations__}
    weaver = Weaver(**shared)
    rewriter = Rewriter(runtime_of(weaver), own)

    def send(body, route="chat", key="", tenant=None, off=False):
        raw = body if isinstance(body, bytes) else json.dumps(body).encode()
        exchange = Exchange(rewriter, WIRES[route], raw, Caller(key, tenant, off=off))
        exchange.sending()
        assert not exchange.falls_back(200, b"")
        outgoing = exchange.outgoing
        send.last = SimpleNamespace(
            exchange=exchange,
            body=exchange.body,
            plan=outgoing and outgoing.rewritten.planned.plan,
            labels=outgoing.labels.theirs if outgoing else {},
            reason=exchange.reason or outgoing.labels_stay,
        )
        assert weaver.stats().errors == 0
        return body if isinstance(body, bytes) and exchange.reason else json.loads(exchange.body)

    send.rewriter, send.weaver = rewriter, weaver
    return send


def answered(send, text):
    """Return the model's answer to the last chat request, as the client gets it."""
    raw = json.dumps({"choices": [{"message": {"content": text}}]}).encode()
    return json.loads(send.last.exchange.whole(raw))["choices"][0]["message"]["content"]


def own(send):
    """Return weaver's labels of the last request, in the order in which the model sees them."""
    return list(send.last.labels)


def key(send):
    """Return the key line of the last request's only run. No two documents may share a label."""
    by_rank = sorted(send.last.labels.items(), key=lambda pair: int(pair[1]))
    return key_line(dict(by_rank))


def unlabelled(send, text):
    """Return a text of the last request with no key, and with the client's labels for weaver's."""
    outgoing = send.last.exchange.outgoing
    for _, run in outgoing.rewritten.prompt.runs():
        text = text.replace(run.key, "")
    return outgoing.labels.mapped(text)


def texts(body):
    return [message["content"] for message in body["messages"]]


def hits(documents, score=0.9):
    rows = [{"content": text, "source": f"{text[8]}.md", "score": score} for text in documents]
    return json.dumps(rows, ensure_ascii=False)


def conversation(route, turns, tool="search"):
    """A turn is a user's text, ("assistant", text), or a list of the results of parallel calls."""
    items = []
    for n, turn in enumerate(turns):
        if isinstance(turn, list):
            items += _round(route, {f"call_{n}_{k}": each for k, each in enumerate(turn)}, tool)
        else:
            role, text = turn if isinstance(turn, tuple) else ("user", turn)
            items.append({"role": role, "content": text})
    if route == "responses":
        return {"model": "m", "instructions": "Help.", "input": items, "store": False}
    if route == "messages":
        return {"model": "m", "system": "Help.", "messages": items}
    return {"model": "m", "messages": [{"role": "system", "content": "Help."}, *items]}


def _round(route, results, tool):
    if route == "responses":
        calls = [{"call_id": id_, "name": tool, "arguments": "{}"} for id_ in results]
        outputs = [{"call_id": id_, "output": text} for id_, text in results.items()]
        return [
            *({"type": "function_call", **each} for each in calls),
            *({"type": "function_call_output", **each} for each in outputs),
        ]
    if route == "messages":
        calls = [{"type": "tool_use", "id": id_, "name": tool, "input": {}} for id_ in results]
        outputs = [{"tool_use_id": id_, "content": text} for id_, text in results.items()]
        outputs = [{"type": "tool_result", **each} for each in outputs]
        return [{"role": "assistant", "content": calls}, {"role": "user", "content": outputs}]
    function = {"name": tool, "arguments": "{}" if route == "chat" else {}}
    calls = [{"id": id_, "type": "function", "function": function} for id_ in results]
    outputs = [{"tool_call_id": id_, "content": text} for id_, text in results.items()]
    outputs = [{"role": "tool", **each} for each in outputs]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *outputs]


def turns_of(route, body):
    """Return each turn's role and text, as the upstream would read them."""
    return [(turn.role, "".join(words_of(turn.before))) for turn in WIRES[route].turns(body)]

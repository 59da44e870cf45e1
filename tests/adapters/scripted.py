"""A scripted model behind the three APIs. It searches if it has a tool, and then cites pay day."""

import json
import re
from itertools import count

from tests.standin import DONE, event
from tests.support import passage

CACHED = 48
_ids = count()


def documents(names):
    return [{"source": f"{name}.md", "text": passage(name) * 4} for name in names]


def prompt(names, question="Why?"):
    docs = (f'<doc id="{n}">{passage(name)}</doc>' for n, name in enumerate(names, 1))
    return "\n".join([*docs, question])


def messages(names, question="Why?"):
    return [{"role": "user", "content": prompt(names, question)}]


def order(body):
    return "".join(dict.fromkeys(re.findall(r"Passage (\w) says", json.dumps(body))))


def label(body):
    """Return the one under which the model sees passage A."""
    found = re.search(r'<doc id=\\"(\d+)\\">Passage A', json.dumps(body))
    return found[1] if found else ""


def is_rewritten(body):
    return len(label(body)) == 6


def _answer(body):
    """It cites passage A, in pieces that cut the label, and ends as if another began."""
    cited = label(body)
    return [f"See [{cited[:3]}", f"{cited[3:]}] and", " ["] if cited else ["The ", "28th."]


def _query(body, turns):
    """Return the arguments of a call, unless the last turn is a result."""
    done = turns[-1].get("role") == "tool" or turns[-1].get("type") == "function_call_output"
    return json.dumps({"query": turns[-1]["content"]}) if body.get("tools") and not done else None


def chat(body, _path=None):
    usage = {"prompt_tokens": 300, "completion_tokens": 3, "total_tokens": 303}
    usage["prompt_tokens_details"] = {"cached_tokens": CACHED}
    head = {"id": f"c{next(_ids)}", "created": 1, "model": body.get("model", "m")}
    message, finish = {"role": "assistant", "content": "".join(_answer(body))}, "stop"
    if query := _query(body, body["messages"]):
        function = {"name": "search", "arguments": query}
        call = {"id": f"call_{next(_ids)}", "type": "function", "function": function}
        message, finish = message | {"content": None, "tool_calls": [call]}, "tool_calls"
    if not body.get("stream"):
        choice = {"index": 0, "message": message, "finish_reason": finish}
        return 200, head | {"object": "chat.completion", "choices": [choice], "usage": usage}
    head["object"] = "chat.completion.chunk"
    deltas = [{"role": "assistant"}, *({"content": text} for text in _answer(body))]
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": "stop"}]
    events = [event(**head, choices=[{"index": 0, **choice}]) for choice in choices]
    if body.get("stream_options", {}).get("include_usage"):
        events.append(event(**head, choices=[], usage=usage))
    return 200, b"".join([*events, DONE])


def responses(body, _path=None):
    usage = {"input_tokens": 300, "output_tokens": 3, "total_tokens": 303}
    usage["input_tokens_details"] = {"cached_tokens": CACHED}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    part = {"type": "output_text", "text": "".join(_answer(body)), "annotations": []}
    item = {"type": "message", "role": "assistant", "content": [part]}
    if query := _query(body, body["input"]):
        item = {"type": "function_call", "name": "search", "arguments": query}
        item["call_id"] = f"call_{next(_ids)}"
    item |= {"id": f"item_{next(_ids)}", "status": "completed"}
    reply = {"id": f"resp_{next(_ids)}", "object": "response", "created_at": 1, "model": "m"}
    whole = reply | {"status": "completed", "output": [item], "usage": usage}
    if not body.get("stream"):
        return 200, whole
    place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
    events = [
        ("created", {"response": reply | {"status": "in_progress", "output": []}}),
        *(("output_text.delta", place | {"delta": text}) for text in _answer(body)),
        ("output_text.done", place | {"text": part["text"]}),
        ("completed", {"response": whole}),
    ]
    return 200, b"".join(
        event(f"response.{kind}", sequence_number=n, **fields)
        for n, (kind, fields) in enumerate(events)
    )


def anthropic(body, _path=None):
    usage = {"input_tokens": 252, "cache_read_input_tokens": CACHED, "output_tokens": 3}
    message = {"id": "m", "type": "message", "role": "assistant", "model": "m", "usage": usage}
    if not body.get("stream"):
        content = [{"type": "text", "text": "".join(_answer(body))}]
        return 200, message | {"content": content, "stop_reason": "end_turn"}
    deltas = ({"type": "text_delta", "text": text} for text in _answer(body))
    return 200, b"".join(
        [
            event("message_start", message=message | {"content": []}),
            event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
            *(event("content_block_delta", index=0, delta=delta) for delta in deltas),
            event("content_block_stop", index=0),
            event("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": 3}),
            event("message_stop"),
        ]
    )


def model(body, path):
    api = {"completions": chat, "responses": responses, "messages": anthropic}
    return api.get(path.rpartition("/")[2], lambda _: (404, {"error": "no such route"}))(body)


def refusing(reply):
    """Return a route that gives `reply` to any request with weaver's labels."""
    return lambda body, path: reply if is_rewritten(body) else model(body, path)


def error_event(api, kind="invalid_request_error", code=400):
    """Return a stream that has only an error."""
    if api == "messages":
        return 200, event("error", error={"type": kind, "message": "no"})
    if api == "responses":
        error = {"type": kind, "code": kind, "message": "no", "param": None}
        return 200, event("error", error=error, sequence_number=0)
    return 200, event(error={"type": kind, "message": "no", "code": code})


def thinking(body, _path=None):
    """Claude, for whom the history's thinking is bound to a prompt that is now forgotten."""
    if body["thinking"].get("block_binding") == {"prefix_mismatch_behavior": "drop_block"}:
        return anthropic(body)
    told = (
        "The block does not match its prefix. See thinking.block_binding.prefix_mismatch_behavior"
    )
    return 400, {"type": "error", "error": {"type": "invalid_request_error", "message": told}}


def after_thinking(names):
    """Return the arguments of the next turn, after an answer with a signed block."""
    block = {"type": "thinking", "thinking": "Hm.", "signature": "c2lnbmVk"}
    said = {"role": "assistant", "content": [block, {"type": "text", "text": "Hello."}]}
    turns = [*messages(names), said, {"role": "user", "content": "Sure?"}]
    budget = {"type": "enabled", "budget_tokens": 1024}
    return {"messages": turns, "max_tokens": 2000, "thinking": budget}


def first(reply, then=model, times=1):
    """Return a route that gives `reply` so many times."""
    replies = [reply] * times
    return lambda body, path: replies.pop() if replies else then(body, path)


def ask(client, api, names, stream=False, model="m", **options):
    """Return the answer's text, by a sync client of the SDK for that API."""
    reply = create(client, api, names, stream, model, **options)
    return "".join(map(text_of, reply)) if stream else text_of(reply)


def create(client, api, names, stream=False, model="m", question="Why?", **options):
    turns, options = messages(names, question), options | {"model": model, "stream": stream}
    if api == "responses":
        return client.responses.create(input=turns, **{"store": False} | options)
    if api == "messages":
        return client.messages.create(messages=turns, max_tokens=99, **options)
    return client.chat.completions.create(messages=turns, **options)


def text_of(reply):
    """An event with no choices raises, as it would for a client that did not ask for usage."""
    if hasattr(reply, "choices"):
        choice = reply.choices[0]
        return (getattr(choice, "delta", None) or choice.message).content or ""
    if hasattr(reply, "output"):
        return reply.output_text
    if reply.type == "message":
        return reply.content[0].text
    if reply.type == "content_block_delta":
        return reply.delta.text
    return reply.delta if reply.type == "response.output_text.delta" else ""

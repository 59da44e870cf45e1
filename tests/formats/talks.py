"""An agent's conversation in each wire format."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from pydantic import TypeAdapter

from weaver.formats.transcript import Opaque, words_of
from weaver.formats.wire import with_values

SYSTEM = "Be brief."
TOOL = {"name": "search", "description": "Search the documents."}
SCHEMA = {"type": "object", "properties": {"query": {"type": "string", "description": "Words."}}}


class Round(NamedTuple):
    calls: list[tuple[str, str]]  # an id and a tool
    results: list[tuple[str, str]]  # an id and a text
    arguments: dict = {"query": "leave"}  # noqa: RUF012


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def tool_of(turn):
    return turn.call.tool if turn.call else ""


def text_of(turn):
    return "".join(words_of(turn.before))


def others_of(turn):
    return [part.text for part in turn.before if isinstance(part, Opaque)]


def in_capitals(request, turns):
    """Write each text of those turns back at its path."""
    pairs = (pair for turn in turns for pair in zip(turn.paths, words_of(turn.before), strict=True))
    return with_values(request, {path: text.upper() for path, text in pairs})


def _chat(step, arguments):
    calls = [
        {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
        for id_, name in step.calls
    ]
    yield from [said("assistant", "", tool_calls=calls)] if calls else ()
    yield from (said("tool", text, tool_call_id=id_) for id_, text in step.results)


def _responses(step):
    arguments = json.dumps(step.arguments)
    for id_, name in step.calls:
        yield {"type": "function_call", "call_id": id_, "name": name, "arguments": arguments}
    for id_, text in step.results:
        yield {"type": "function_call_output", "call_id": id_, "output": text}


def _messages(step):
    calls = [
        {"type": "tool_use", "id": i, "name": n, "input": step.arguments} for i, n in step.calls
    ]
    results = [{"type": "tool_result", "tool_use_id": i, "content": t} for i, t in step.results]
    return [said(role, parts) for role, parts in [("assistant", calls), ("user", results)] if parts]


_ROUNDS = {
    "chat": lambda step: _chat(step, json.dumps(step.arguments)),
    "ollama": lambda step: _chat(step, step.arguments),
    "responses": _responses,
    "messages": _messages,
}


def body(wire, *steps):
    """A step is a user's words, a whole message or a round of calls."""
    messages = []
    for step in steps:
        if isinstance(step, Round):
            messages += _ROUNDS[wire](step)
        else:
            messages.append(said("user", step) if isinstance(step, str) else step)
    if wire == "responses":
        tools = [{"type": "function", **TOOL, "parameters": SCHEMA, "strict": False}]
        return {"model": "m", "tools": tools, "instructions": SYSTEM, "input": messages}
    if wire == "messages":
        tools = [{**TOOL, "input_schema": SCHEMA}]
        return {
            "model": "m",
            "max_tokens": 9,
            "tools": tools,
            "system": SYSTEM,
            "messages": messages,
        }
    tools = [{"type": "function", "function": {**TOOL, "parameters": SCHEMA}}]
    return {"model": "m", "tools": tools, "messages": [said("system", SYSTEM), *messages]}


def validate(wire, request):
    """Check the messages against the SDK's own types."""
    if wire == "ollama":
        from ollama import Message as Kind
    elif wire == "messages":
        from anthropic.types import MessageParam as Kind
    elif wire == "responses":
        from openai.types.responses import ResponseInputItemParam as Kind
    else:
        from openai.types.chat import ChatCompletionMessageParam as Kind
    messages, adapter = request.get("messages", request.get("input")), TypeAdapter(list[Kind])
    checked = _drained(adapter.validate_python(messages))
    assert wire == "ollama" or checked == messages  # no field is unknown


def _drained(value):
    """Pydantic checks an `Iterable` only as it is read."""
    if isinstance(value, dict):
        return {key: _drained(each) for key, each in value.items()}
    return list(map(_drained, value)) if isinstance(value, list | Iterator) else value

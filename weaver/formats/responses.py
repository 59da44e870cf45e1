"""OpenAI's Responses, as vLLM, llama.cpp, Ollama and DeepSeek serve it too."""

from collections.abc import Iterator
from typing import Any

from weaver.formats.transcript import Json, Path, Turn
from weaver.formats.turns import (
    CALL_ID,
    Calls,
    content_turn,
    is_signed,
    listed,
    message_turn,
    opaque,
    string,
)
from weaver.formats.usage import Counts, figure, get
from weaver.formats.wire import AddedCall, Event, Piece, WireFormat, inserted, objects

_TEXTS = "input_text", "output_text"
_CALLS = "function_call", "custom_tool_call"
_RESULTS = "function_call_output", "custom_tool_call_output"
_WHOLE = "response.completed", "response.incomplete"
_FAILED = "response.failed", "error"
_STREAMED = {
    "response.output_text": "text",
    "response.refusal": "refusal",
    "response.reasoning_text": "text",
    "response.reasoning_summary_text": "text",
    "response.function_call_arguments": "arguments",
    "response.custom_tool_call_input": "input",
}
"""How the types start of the events that bring a text, and the field in which it ends whole."""


class Responses(WireFormat):
    name = "responses"
    path = "/responses"
    prefix_fields = "model", "tools", "reasoning", "text", "prompt", "chat_template_kwargs"

    def turns(self, body: Json) -> Iterator[Turn]:
        if string(body.get("instructions")):
            yield content_turn("system", body["instructions"], ("instructions",))
        items = body.get("input")
        if isinstance(items, str):
            yield content_turn("user", items, ("input",))
        elif items is not None or not self.is_held(body):
            calls = Calls()
            for index, item in enumerate(listed(items)):
                turn = _turn(item, ("input", index), calls)
                if turn.role != "assistant":
                    calls.begin()
                yield turn

    def with_call(self, body: Json, added: AddedCall) -> Json:
        real = added.like.item or {}
        kind = real.get("type", "function_call")
        call = {"type": kind, "call_id": CALL_ID, "name": added.like.tool}
        call |= {"arguments": "{}"} if kind == "function_call" else {"input": ""}
        if real.get("namespace"):
            call["namespace"] = real["namespace"]
        output = {"type": f"{kind}_output", "call_id": CALL_ID, "output": added.result}
        items = inserted(body["input"], added, call, output)
        if any(item.get("type") == "reasoning" and item.get("content") for item in items):
            at = items.index(call)  # DeepSeek then wants such an item in each of the model's turns
            items.insert(at + 2, _thought(2))
            items.insert(at, _thought(1))
        return body | {"input": items}

    def is_held(self, body: Json) -> bool:
        names = "previous_response_id", "conversation", "prompt"
        return any(map(body.get, names)) or any(map(_is_reference, objects(body.get("input"))))

    def is_stored(self, body: Json) -> bool:
        return body.get("store") is not False or bool(body.get("background"))

    def why_labels_stay(self, body: Json) -> str:
        structured = get(body, "text.format.type") not in (None, "text")
        structured |= "output_text.logprobs" in str(body.get("include"))
        return "structured" if structured else super().why_labels_stay(body)

    @staticmethod
    def usage(usage: Any) -> Counts:
        cached = figure(usage, "input_tokens_details.cached_tokens")
        # Without that, `input_tokens` may be Anthropic's, which leaves out the cached ones.
        return Counts() if cached is None else Counts(figure(usage, "input_tokens"), cached)

    def pieces(self, reply: Json) -> list[Piece]:
        pieces = [piece for item in objects(reply.get("output")) for piece in _in_item(item)]
        # Some servers add the whole answer, which the SDK works out for itself.
        return pieces + _in(reply, "output_text")

    def event(self, event: Json) -> Event:
        kind = str(event.get("type"))
        start, _, end = kind.rpartition(".")
        item = str(event.get("output_index"))
        part = str(event.get("content_index", event.get("summary_index")))
        if start in _STREAMED and end == "delta":
            piece = Piece((item, start, part), event, "delta", start == "response.output_text")
            return Event([piece] if event.get("delta") else [], token=True)
        if start in _STREAMED:
            return Event(closes=[(item, start, part)], wholes=_in(event, _STREAMED[start]))
        if kind == "response.output_text.annotation.added":
            channel = item, "response.output_text", part
            return Event(notes=[(channel, each) for each in objects([event.get("annotation")])])
        if kind in (*_WHOLE, *_FAILED):
            replies = objects([event.get("response")])
            wholes = [piece for reply in replies for piece in self.pieces(reply)]
            last = kind in _WHOLE
            return Event(token=last, closes=[()], last=last, failed=not last, wholes=wholes)
        wholes = _in_part(event.get("part")) + _in_item(event.get("item"))
        closes = [(item,)] if kind == "response.output_item.done" else []
        return Event(token=end == "delta", closes=closes, wholes=wholes)


def _turn(item: Json, path: Path, calls: Calls) -> Turn:
    kind = string(item.get("type"))
    if kind in ("", "message") and not _is_reference(item):
        said = {name: value for name, value in item.items() if name not in ("type", "status")}
        return message_turn(said, path, _TEXTS)
    if kind in _RESULTS:
        turn = content_turn("tool", item.get("output"), (*path, "output"), _TEXTS)
        turn = turn._replace(signed=is_signed(item))
        return calls.answered(turn, item.get("call_id"), item)
    if kind in _CALLS:
        arguments = item.get("arguments", item.get("input"))
        calls.add(item.get("call_id"), item.get("name"), arguments, item)
    role = string(item.get("role")) or ("tool" if kind.endswith("_output") else "assistant")
    return Turn(role, opaque(item), signed=is_signed(item))


def _is_reference(item: Json) -> bool:
    """Its type may be left out."""
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and "id" in item and "role" not in item)


def _thought(number: int) -> Json:
    content = [{"type": "reasoning_text", "text": " "}]
    return {"type": "reasoning", "id": f"rs_{CALL_ID}{number}", "summary": [], "content": content}


def _in(holder: Json, *fields: str) -> list[Piece]:
    return [Piece((), holder, name) for name in fields if holder.get(name)]


def _in_item(item: Any) -> list[Piece]:
    """What is signed of a thought is its `encrypted_content`, and not the summary beside that."""
    if not isinstance(item, dict):
        return []
    parts = objects(item.get("content")) + objects(item.get("summary"))
    return [piece for part in parts for piece in _in_part(part)] + _in(item, "arguments", "input")


def _in_part(part: Any) -> list[Piece]:
    if get(part, "type") == "output_text" and part.get("text"):
        return [Piece((), part, "text", True, objects(part.get("annotations")))]
    return _in(part, "text", "refusal") if isinstance(part, dict) else []

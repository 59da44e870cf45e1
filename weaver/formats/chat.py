"""OpenAI's Chat Completions and Completions, as vLLM, SGLang and llama.cpp serve them too."""

import re
from collections.abc import Hashable, Iterator
from typing import Any

from weaver.formats.transcript import INSTRUCTING, Call, Json, Opaque, Turn
from weaver.formats.turns import (
    CALL_ID,
    Calls,
    ShapeError,
    content_turn,
    failed,
    listed,
    message_turn,
    string,
)
from weaver.formats.usage import Counts, figure, get
from weaver.formats.wire import (
    AddedCall,
    Channel,
    Event,
    Piece,
    WireFormat,
    as_json,
    inserted,
    objects,
)

_REASONING = "reasoning", "reasoning_content", "thinking"
_GATEWAYS_THOUGHTS = "thinking_blocks", "reasoning_details"
"""Where a gateway keeps Claude's signed thinking."""
_CITES = re.compile(r"(?i)citation|(?:\b|(?<=\\[nrt]))cit(?:e|ing)|cohere|command-?[ar]")
"""It reads JSON, with its escapes. Cohere's templates ask for citations of their own accord."""


class Chat(WireFormat):
    name = "chat"
    path = "/chat/completions"

    def turns(self, body: Json) -> Iterator[Turn]:
        calls = Calls()
        documents = _documents(body)
        for index, message in enumerate(listed(body.get("messages"))):
            turn = message_turn(message, ("messages", index))
            if documents and not turn.instructs:
                yield documents
                documents = None
            if turn.role == "tool":
                turn = calls.answered(turn, message.get("tool_call_id"), message)
            elif turn.role == "function":
                call = None if failed(message) else Call(string(message.get("name")))
                turn = turn._replace(role="tool", call=call)
            add_calls(message, calls)
            yield turn

    def with_call(self, body: Json, added: AddedCall) -> Json:
        call, result = self._round(added)
        messages = inserted(body["messages"], added, call, result)
        if any("reasoning_content" in message for message in messages):
            # DeepSeek and Kimi then refuse an assistant's message that has none, or an empty one.
            at = messages.index(call)
            for own in messages[at], messages[at + 2]:
                own["reasoning_content"] = " "
        return body | {"messages": messages}

    def _round(self, added: AddedCall) -> tuple[Json, Json]:
        function = {"name": added.like.tool, "arguments": "{}"}
        call = {"id": CALL_ID, "type": "function", "function": function}
        return (  # some templates refuse a content of null
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": CALL_ID, "content": added.result},
        )

    def binds(self, body: Json) -> bool:
        messages = objects(body.get("messages"))
        return any(message.get(name) for message in messages for name in _GATEWAYS_THOUGHTS)

    def unbound(self, body: Json) -> tuple[Json, dict[str, str]] | None:
        """A gateway may not pass the provider's remedy on, so the stale blocks are dropped here."""
        messages = [
            {name: value for name, value in message.items() if name not in _GATEWAYS_THOUGHTS}
            for message in objects(body.get("messages"))
        ]
        return (body | {"messages": messages}, {}) if messages != body.get("messages") else None

    def chat_messages(self, body: Json) -> list[Json] | None:
        return body.get("messages")

    def ask_for_usage(self, body: Json) -> Json:
        options = body.get("stream_options") or {}
        streams = body.get("stream") is True and isinstance(options, dict)
        if not streams or options.get("include_usage"):
            return {}
        return {"stream_options": options | {"include_usage": True}}

    @staticmethod
    def usage(usage: Any) -> Counts:
        hit, computed = figure(usage, "cache_n"), figure(usage, "prompt_n")  # llama.cpp's timings
        if hit is not None and computed is not None:
            return Counts(hit + computed, hit)
        cached = "prompt_tokens_details.cached_tokens", "prompt_cache_hit_tokens", "cached_tokens"
        return Counts(figure(usage, "prompt_tokens"), figure(usage, *cached))

    def pieces(self, reply: Json) -> list[Piece]:
        return [piece for choice in objects(reply.get("choices")) for piece in _pieces(choice)]

    def event(self, event: Json) -> Event:
        choices = objects(event.get("choices"))
        pieces = self.pieces(event)
        finished = [(_index(choice),) for choice in choices if choice.get("finish_reason")]
        return Event(
            pieces,
            token=bool(finished) or any(map(_says, choices)),
            closes=[*finished, *overtaken(pieces)],
            last=bool(finished),
            usage_only=bool(event.get("usage")) and not choices,
        )


class Completions(Chat):
    """One text as the prompt, and a reply with choices as in a chat."""

    name = "completions"
    path = "/completions"
    opening_tokens = 0

    def turns(self, body: Json) -> Iterator[Turn]:
        if not isinstance(body.get("prompt"), str) or body.get("echo"):
            raise ShapeError
        yield content_turn("user", body["prompt"], ("prompt",))

    def chat_messages(self, body: Json) -> None:
        return None


def _documents(body: Json) -> Turn | None:
    """A chat template puts the `documents` field with the instructions. It may number them, and
    then a citation would depend on their order.
    """
    if not body.get("documents"):
        return None
    text = as_json(body["documents"])
    asking = *INSTRUCTING, "user"
    messages = (each for each in objects(body.get("messages")) if each.get("role") in asking)
    options = {name: body[name] for name in body if name not in ("messages", "documents", "tools")}
    if _CITES.search(as_json([options, *messages])):
        return Turn("system", (Opaque(text),))
    return Turn("system", (text,), paths=(("documents",),), listed=True)


def add_calls(message: Json, calls: Calls) -> list[Json]:
    """Return an assistant's calls, and add them to `calls` as a round."""
    made = listed(message.get("tool_calls") or []) if message.get("role") == "assistant" else []
    calls.begin()
    for call in made:
        calls.add(call.get("id"), tool_of(call), arguments_of(call), call)
    return made


def arguments_of(call: Json) -> Any:
    return get(call, "function.arguments") or get(call, "custom.input")


def tool_of(call: Json) -> str:
    return string(get(call, "function.name") or get(call, "custom.name"))


def message_pieces(choice: Hashable, message: Json) -> list[Piece]:
    """Find the texts of a whole message, or of a delta."""
    citations = [note.get("url_citation") for note in objects(message.get("annotations"))]
    pieces = [Piece((choice, "reasoning", name), message, name) for name in _REASONING]
    pieces.append(Piece((choice, "content"), message, "content", True, objects(citations)))
    pieces.append(Piece((choice, "refusal"), message, "refusal"))
    for place, call in enumerate(objects(message.get("tool_calls"))):
        channel = choice, "call", _index(call, place)
        pieces += (Piece(channel, each, "arguments") for each in objects([call.get("function")]))
        pieces += (Piece(channel, each, "input") for each in objects([call.get("custom")]))
    for call in objects([message.get("function_call")]):
        pieces.append(Piece((choice, "call"), call, "arguments"))
    return [piece for piece in pieces if piece.holder.get(piece.field)]


def overtaken(pieces: list[Piece]) -> list[Channel]:
    """No event ends a model's reasoning or its text, but what it goes on to shows that."""
    earlier = {"content": ["reasoning"], "call": ["reasoning", "content"]}
    channels = (piece.channel for piece in pieces)
    return [(choice, name) for choice, kind, *_ in channels for name in earlier.get(str(kind), ())]


def _pieces(choice: Json) -> list[Piece]:
    message = choice.get("delta", choice.get("message"))
    if isinstance(message, dict):
        return message_pieces(_index(choice), message)
    return [Piece((_index(choice), "content"), choice, "text", True)] if choice.get("text") else []


def _index(holder: Json, default: int = 0) -> int:
    index = holder.get("index")
    return index if isinstance(index, int) else default


def _says(choice: Json) -> bool:
    """A thought or a tool call is a token too. The first event holds only the role."""
    delta = choice.get("delta")
    if isinstance(delta, dict):
        return any(value for name, value in delta.items() if name != "role")
    return bool(choice.get("text"))

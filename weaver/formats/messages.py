"""Anthropic's Messages."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from weaver.formats.transcript import Json, Path, Turn
from weaver.formats.turns import (
    CALL_ID,
    Calls,
    content_turn,
    listed,
    message_turn,
    parts_turn,
    unmarked,
)
from weaver.formats.usage import Counts, figure, get
from weaver.formats.wire import (
    DOCUMENT_INDEX,
    RESULT_INDEX,
    AddedCall,
    Event,
    Piece,
    WireFormat,
    as_json,
    inserted,
    objects,
)

_THOUGHTS = "thinking", "redacted_thinking"
_BINDING_BETA = "thinking-binding-controls-2026-08-01"


class Messages(WireFormat):
    name = "messages"
    path = "/v1/messages"

    def turns(self, body: Json) -> Iterator[Turn]:
        system = content_turn("system", body.get("system"), ("system",))
        if system.before:
            yield system
        calls = Calls()
        count = documents = 0
        for index, message in enumerate(listed(body.get("messages"))):
            role = message.get("role")
            blocks = _blocks(message)
            path = "messages", index, "content"
            results = {n for n, block in blocks if role == "user" and _is(block, "tool_result")}
            calls.begin()
            for place, block in blocks:
                if role == "assistant" and _is(block, "tool_use"):
                    calls.add(block.get("id"), block.get("name"), block.get("input"), block)
                elif place in results:
                    turn = _result(block, (*path, place, "content"), count)
                    yield calls.answered(turn, block.get("tool_use_id"), block)
                count += _count(block)
            if not results and role == "user" and sum(_is_passage(b) for _, b in blocks) > 1:
                yield from _around_documents(blocks, path, documents)
            elif not results:
                yield message_turn(message, ("messages", index))
            elif len(results) < len(blocks):
                yield parts_turn("user", [pair for pair in blocks if pair[0] not in results], path)
            documents += sum(_count(block, "document") for _, block in blocks)

    def with_call(self, body: Json, added: AddedCall) -> Json:
        use = {"type": "tool_use", "id": CALL_ID, "name": added.like.tool, "input": {}}
        output = {"type": "tool_result", "tool_use_id": CALL_ID, "content": added.result}
        call = {"role": "assistant", "content": [use]}
        result = {"role": "user", "content": [output]}
        return body | {"messages": inserted(body["messages"], added, call, result)}

    def result_count(self, body: Json) -> int:
        messages = objects(body.get("messages"))
        return sum(_count(block) for message in messages for _, block in _blocks(message))

    def citations(self, body: Json) -> dict[Path, int]:
        messages: list[tuple[Path, Any]] = [((), body), (("message",), body.get("message"))]
        for index, message in enumerate(objects(body.get("messages"))):
            if message.get("role") == "assistant":
                messages.append((("messages", index), message))
        blocks: list[tuple[Path, Any]] = [(("content_block",), body.get("content_block"))]
        for path, message in messages:
            blocks += (((*path, "content", place), block) for place, block in _blocks(message))
        found: list[tuple[Path, Any]] = [(("delta", "citation"), get(body, "delta.citation"))]
        for path, block in blocks:
            found += (((*path, "citations", n), each) for n, each in _numbered(block, "citations"))
        names = RESULT_INDEX, DOCUMENT_INDEX
        indexes = {(*path, name): get(each, name) for path, each in found for name in names}
        return {path: index for path, index in indexes.items() if type(index) is int}

    def binds(self, body: Json) -> bool:
        blocks = (block for each in objects(body.get("messages")) for _, block in _blocks(each))
        has_thought = any(get(block, "type") in _THOUGHTS for block in blocks)
        return has_thought or get(body, "thinking.type") not in (None, "disabled")

    def unbound(self, body: Json) -> tuple[Json, dict[str, str]] | None:
        thinking = body.get("thinking") or {"type": "adaptive"}
        if not isinstance(thinking, dict):
            return None
        if thinking.get("type") == "disabled":  # which takes no `block_binding`
            return body | {"messages": list(map(_unthinking, body["messages"]))}, {}
        binding = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}
        return body | {"thinking": thinking | binding}, {"anthropic-beta": _BINDING_BETA}

    @staticmethod
    def usage(usage: Any) -> Counts:
        """The tokens that were read from the cache, or written to it, are counted apart."""
        if figure(usage, "prompt_tokens") is not None:  # a gateway has added them up
            return Counts()
        plain, hit = figure(usage, "input_tokens"), figure(usage, "cache_read_input_tokens")
        apart = (hit or 0) + (figure(usage, "cache_creation_input_tokens") or 0)
        return Counts(None if plain is None else plain + apart, hit)

    def pieces(self, reply: Json) -> list[Piece]:
        blocks = [pair for pair in _blocks(reply) if not get(pair[1], "signature")]
        return [piece for place, block in blocks for piece in _pieces(place, block)]

    def event(self, event: Json) -> Event:
        kind = event.get("type")
        place = str(event.get("index"))
        if kind == "content_block_start":
            block = event.get("content_block")
            pieces = _pieces(place, block)
            thinks = _is(block, "thinking")
            to_be_signed = thinks and get(block, "signature") is not None
            return Event(
                [piece for piece in pieces if piece.field != "input"],
                wholes=[piece for piece in pieces if piece.field == "input"],
                may_sign=(place,) if thinks else None,
                signs=(place,) if to_be_signed else None,
            )
        if kind == "content_block_delta":
            delta = event.get("delta")
            signs = (place,) if get(delta, "signature") else None
            return Event(_pieces(place, delta), token=True, signs=signs)
        if kind == "content_block_stop":
            return Event(closes=[(place,)])
        if kind in ("message_delta", "message_stop"):
            return Event(closes=[()], last=kind == "message_stop")
        return Event()


def _is(block: Any, kind: str) -> bool:
    return isinstance(block, dict) and block.get("type") == kind


def _numbered(holder: Any, field: str) -> list[tuple[int, Any]]:
    values = get(holder, field)
    return list(enumerate(values)) if isinstance(values, list) else []


def _blocks(message: Any) -> list[tuple[int, Any]]:
    return _numbered(message, "content")


def _count(block: Any, kind: str = "search_result") -> int:
    """Count the blocks of that kind that a block is or holds."""
    blocks = objects(block.get("content")) if _is(block, "tool_result") else [block]
    return sum(_is(each, kind) for each in blocks)


def _is_passage(block: Any) -> bool:
    return _is(block, "document") and get(block, "source.type") in ("text", "content")


def _around_documents(blocks: list[tuple[int, Any]], path: Path, first: int) -> Iterator[Turn]:
    """Make a turn of each row of `document` blocks that hold text, and of the blocks between."""
    for are_passages, group in groupby(blocks, lambda pair: _is_passage(pair[1])):
        row = list(group)
        if are_passages:
            text = as_json(unmarked([block for _, block in row]))
            paths = tuple((*path, place) for place, _ in row)
            yield Turn("user", (text,), paths=paths, listed=True, first_document=first)
        else:
            yield parts_turn("user", row, path)
        first += sum(_count(block, "document") for _, block in row)


def _result(block: Json, path: Path, first: int) -> Turn:
    content = block.get("content")
    if content and isinstance(content, list) and _count(block) == len(content):
        return Turn("tool", (as_json(unmarked(content)),), paths=(path,), first_result=first)
    return content_turn("tool", content, path)


def _pieces(place: int | str, block: Any) -> list[Piece]:
    if not isinstance(block, dict):
        return []
    fields = "text", "thinking", "partial_json", "input"
    return [Piece((place,), block, name, name == "text") for name in fields if block.get(name)]


def _unthinking(message: Json) -> Json:
    if not isinstance(message.get("content"), list):
        return message
    blocks = [block for block in message["content"] if get(block, "type") not in _THOUGHTS]
    return message | {"content": blocks}

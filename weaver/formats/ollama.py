"""Ollama's own chat route."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from weaver.formats.chat import Chat, add_calls, arguments_of, message_pieces, overtaken, tool_of
from weaver.formats.transcript import Call, Json, Turn
from weaver.formats.turns import CALL_ID, Calls, failed, listed, message_turn, string
from weaver.formats.usage import Counts, figure
from weaver.formats.wire import AddedCall, Event, LineStream, Piece, objects


class Ollama(Chat):
    name = "ollama"
    path = "/api/chat"
    stream = LineStream
    salted = False
    prefix_fields = "model", "tools", "think"
    usage_marks = (b'"prompt_eval_',)

    def turns(self, body: Json) -> Iterator[Turn]:
        calls = Calls()
        asked: list[Json] = []
        numbered = enumerate(listed(body.get("messages")))
        for are_results, group in groupby(numbered, lambda pair: pair[1].get("role") == "tool"):
            messages = dict(group)
            turns = [_turn(index, message) for index, message in messages.items()]
            if are_results:
                turns = _answering(turns, list(messages.values()), asked, calls)
            for message in messages.values():
                asked = add_calls(message, calls)
            yield from turns

    def window(self, body: Json) -> int | None:
        return figure(body, "options.num_ctx")

    def chat_messages(self, body: Json) -> None:
        return None

    def ask_for_usage(self, body: Json) -> Json:
        return {}

    def _round(self, added: AddedCall) -> tuple[Json, Json]:
        tool = added.like.tool
        call = {"id": CALL_ID, "function": {"name": tool, "arguments": {}}}
        return (
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": CALL_ID, "tool_name": tool, "content": added.result},
        )

    @staticmethod
    def usage(usage: Any) -> Counts:
        return Counts(figure(usage, "prompt_eval_count"), figure(usage, "prompt_eval_cached_count"))

    def pieces(self, reply: Json) -> list[Piece]:
        messages = objects([reply.get("message")])
        return [piece for message in messages for piece in message_pieces(0, message)]

    def event(self, event: Json) -> Event:
        pieces = self.pieces(event)
        done = bool(event.get("done"))
        calls = any(message.get("tool_calls") for message in objects([event.get("message")]))
        return Event(
            [piece for piece in pieces if piece.field != "arguments"],
            token=bool(pieces) or calls or done,
            closes=[()] if done else overtaken(pieces),
            last=done,
            wholes=[piece for piece in pieces if piece.field == "arguments"],
        )


def _turn(index: int, message: Json) -> Turn:
    string(message.get("content"))
    return message_turn(message, ("messages", index))


def _answering(
    turns: list[Turn], results: list[Json], asked: list[Json], calls: Calls
) -> list[Turn]:
    """Give a run of results their calls. `asked` has the calls of the message before them."""
    called = [Call(tool_of(each), string(each.get("id")), arguments_of(each)) for each in asked]
    has_ids = any(call.id for call in called)
    told = [
        _told(turn, each, calls if has_ids else None)
        for turn, each in zip(turns, results, strict=True)
    ]
    # A result's place tells its call only if none is missing or out of place, or all are alike.
    agree = all(
        own is None or own.tool == call.tool for own, call in zip(told, called, strict=False)
    )
    if agree and len(results) == len(called):
        told = [own if own and own.id else call for own, call in zip(told, called, strict=True)]
    elif agree and len(results) < len(called) and len({call.tool for call in called}) == 1:
        told = [own or Call(called[0].tool) for own in told]
    return [
        turn._replace(call=call if call and call.tool and not failed(result) else None)
        for turn, result, call in zip(turns, results, told, strict=True)
    ]


def _told(turn: Turn, result: Json, calls: Calls | None) -> Call | None:
    """Return the call that a result itself names, by its tool or by its id."""
    tool = string(result.get("tool_name"))
    id_ = result.get("tool_call_id")
    if calls is None or not id_:
        return Call(tool) if tool else None
    call = calls.answered(turn, id_, result).call or Call("")
    return call._replace(tool=tool or call.tool)

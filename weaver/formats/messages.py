"""Anthropic's Messages."""

from typing import Any

from weaver.formats.turns import Turn, turn_at, turns_of
from weaver.formats.usage import Counts, figure
from weaver.formats.wire import Event, Json, Text, WireFormat, compact, objects

_DELTA = "content_block_delta"


class Messages(WireFormat):
    name, path = "messages", "/v1/messages"

    def turns(self, body: Json) -> list[Turn]:
        turns = turns_of(body.get("messages"))
        return [turn_at("system", body, "system"), *turns] if body.get("system") else turns

    @staticmethod
    def usage(usage: Any) -> Counts:
        """The tokens that were read from the cache, or written to it, are counted apart."""
        if figure(usage, "prompt_tokens") is not None:  # a gateway has added them up
            return Counts()
        plain, hit = figure(usage, "input_tokens"), figure(usage, "cache_read_input_tokens")
        apart = (hit or 0) + (figure(usage, "cache_creation_input_tokens") or 0)
        return Counts(None if plain is None else plain + apart, hit)

    def texts(self, reply: Json) -> list[Text]:
        return [Text(n, block, "text") for n, block in enumerate(objects(reply.get("content")))]

    def event(self, event: Json) -> Event:
        if (kind := event.get("type")) == _DELTA:
            deltas = objects([event.get("delta")])
            return Event([Text(event.get("index"), delta, "text") for delta in deltas], token=True)
        closes = kind in ("content_block_stop", "message_delta", "message_stop")
        return Event(closes=closes, last=kind == "message_stop")

    def text_event(self, like: Json, answer: Any, text: str) -> bytes:
        event = like | {"index": answer, "delta": {"type": "text_delta", "text": text}}
        return f"event: {_DELTA}\ndata: ".encode() + compact(event) + b"\n\n"

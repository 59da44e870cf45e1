"""OpenAI's Chat Completions, as vLLM, SGLang, llama.cpp and DeepSeek serve it too."""

from typing import Any

from weaver.formats.turns import Turn, turns_of
from weaver.formats.usage import Counts, figure
from weaver.formats.wire import Event, Json, Text, WireFormat, compact, objects


class Chat(WireFormat):
    name, path = "chat", "/chat/completions"

    def turns(self, body: Json) -> list[Turn]:
        return turns_of(body.get("messages"))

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

    def texts(self, reply: Json) -> list[Text]:
        return [_text(choice) for choice in objects(reply.get("choices"))]

    def event(self, event: Json) -> Event:
        texts = self.texts(event)
        last = any(text.last for text in texts)
        usage_only = bool(event.get("usage")) and not event.get("choices")
        return Event(texts, last or any(map(_says, texts)), last=last, usage_only=usage_only)

    def text_event(self, like: Json, answer: Any, text: str) -> bytes:
        said = {"delta": {"content": text}} if "delta" in like["choices"][0] else {"text": text}
        event = {name: value for name, value in like.items() if name != "usage"}
        return b"data: " + compact(event | {"choices": [{"index": answer, **said}]}) + b"\n\n"


def _text(choice: Json) -> Text:
    answer, last = choice.get("index", 0), bool(choice.get("finish_reason"))
    if not isinstance(holder := choice.get("delta", choice.get("message")), dict):
        if "text" in choice:
            return Text(answer, choice, "text", last)
        choice["delta"] = holder = {}  # a last event may have none, and must bring what was held
    return Text(answer, holder, "content", last)


def _says(text: Text) -> bool:
    """A thought or a tool call is a token too. The first event holds only the role."""
    names = text.holder.keys() - {"role"} if text.field == "content" else [text.field]
    return any(map(text.holder.get, names))

"""OpenAI's Completions: one text as the prompt, and a reply with choices as in a chat."""

from weaver.errors import PassThroughError
from weaver.formats.chat import Chat
from weaver.formats.turns import Turn, turn_at
from weaver.formats.wire import Json


class Completions(Chat):
    name, path, opening_tokens = "completions", "/completions", 0

    def turns(self, body: Json) -> list[Turn]:
        if not isinstance(body.get("prompt"), str) or body.get("echo"):
            raise PassThroughError("shape")
        return [turn_at("user", body, "prompt")]

    def chat_messages(self, body: Json) -> None:
        return None

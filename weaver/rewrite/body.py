"""A request's body, and its prompt as a row of texts that can be written back."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from weaver.rewrite.chunks import PassThroughError

MAX_DEPTH, MAX_MESSAGES = 100, 2000

Route = Literal["chat", "completions", "messages"]
_PART, _OTHER = "\0", "\ufffc"
"""In a turn's text: what stands between two parts, and for a part that is not text."""


class TooDeepError(Exception):
    pass


@dataclass(slots=True)
class Turn:
    role: str
    holder: dict[str, Any]
    field: str
    text: str

    @property
    def instructs(self) -> bool:
        return self.role in ("system", "developer")

    def write(self, text: str) -> None:
        if isinstance(content := self.holder[self.field], str):
            self.holder[self.field] = text
        else:
            for part, piece in zip(content, text.split(_PART), strict=True):
                if _is_text(part):
                    part["text"] = piece
        self.text = text

    def rest(self) -> list[Any]:
        """Return all but the text that puts tokens in the prompt: images, names and tool calls."""
        content = self.holder.get(self.field)
        parts = [p for p in content if not _is_text(p)] if isinstance(content, list) else []
        fields = self.holder.items() if self.field == "content" else ()
        return [*parts, *(pair for pair in fields if pair[0] not in ("role", "content"))]


def route_of(method: str, path: str) -> Route | None:
    ends: dict[str, Route] = {
        "/chat/completions": "chat",
        "/completions": "completions",
        "/v1/messages": "messages",
    }
    return next(
        (route for end, route in ends.items() if method == "POST" and path.endswith(end)), None
    )


def parse(raw: bytes) -> dict[str, Any]:
    """Take only JSON that can be written again with the same meaning."""
    try:
        body = json.loads(raw.decode(), object_pairs_hook=_unique, parse_constant=_refuse)
    except RecursionError:
        raise TooDeepError from None
    except ValueError:
        raise PassThroughError("not_json") from None
    level = [body]
    for _ in range(MAX_DEPTH + 1):
        inner = (each.values() if type(each) is dict else each for each in level if _nests(each))
        if not (level := [value for values in inner for value in values if _nests(value)]):
            break
    else:
        raise TooDeepError
    if not isinstance(body, dict):
        raise PassThroughError("shape")
    return body


def turns(route: Route, body: dict[str, Any]) -> list[Turn]:
    if route == "completions":
        if not isinstance(body.get("prompt"), str) or body.get("echo"):
            raise PassThroughError("shape")
        return [_turn("user", body, "prompt")]
    messages = body.get("messages")
    if not (isinstance(messages, list) and all(isinstance(each, dict) for each in messages)):
        raise PassThroughError("shape")
    if len(messages) > MAX_MESSAGES:
        raise PassThroughError("too_many")
    system = [_turn("system", body, "system")] if route == "messages" and body.get("system") else []
    return system + [_turn(str(each.get("role")), each, "content") for each in messages]


def _turn(role: str, holder: dict[str, Any], field: str) -> Turn:
    content = holder.get(field) or ""
    if isinstance(content, list):
        texts = [part["text"] if _is_text(part) else _OTHER for part in content]
    elif isinstance(content, str):
        texts = [content]
    else:
        raise PassThroughError("shape")
    if any(_PART in text for text in texts):
        raise PassThroughError("shape")
    return Turn(role, holder, field, _PART.join(texts))


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str


def _nests(value: Any) -> bool:
    return type(value) in (dict, list)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a key stands twice")
    return fields


def _refuse(constant: str) -> None:
    raise ValueError(constant)

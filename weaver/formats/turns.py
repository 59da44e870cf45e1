"""A request's prompt, as a row of texts that can be written back."""

from dataclasses import dataclass
from typing import Any

from weaver.errors import PassThroughError

MAX_MESSAGES = 2000

_PART, _OTHER = "\0", "\ufffc"
"""In a turn's text: what stands between two parts, and for a part that is not text."""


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


def turns_of(messages: Any) -> list[Turn]:
    if not (isinstance(messages, list) and all(isinstance(each, dict) for each in messages)):
        raise PassThroughError("shape")
    if len(messages) > MAX_MESSAGES:
        raise PassThroughError("too_many")
    return [turn_at(str(each.get("role")), each, "content") for each in messages]


def turn_at(role: str, holder: dict[str, Any], field: str) -> Turn:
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

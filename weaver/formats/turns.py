"""Messages: their blocks and cache markers, and how every wire format reads them as turns."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from weaver.formats.transcript import Blob, Call, Json, Mark, Opaque, Part, Path, Turn

Message = dict[str, Any]

MARKER_KEYS = "cache_control", "prompt_cache_breakpoint"
CALL_ID = "weaver001"
"""Of the call that weaver adds. Mistral takes only nine letters and digits."""

_NOT_RENDERED = frozenset(("id", "call_id", "tool_call_id", "tool_use_id", "role", *MARKER_KEYS))
"""Most chat templates leave these out, and clients move a cache marker from turn to turn."""
_BLOB = 2000
"""A longer value with no space is an image or the like."""
_BLOB_LENGTH = 4000, 800
"""The characters and the tokens for which one counts."""
_BILLING = "x-anthropic-billing-header"
"""Starts a system block that changes with each request, and that engines leave out."""

_SIGNED_TYPES = "redacted_thinking", "compaction", "reasoning.encrypted"
_SIGNATURES = frozenset(
    ("signature", "encrypted_content", "thought_signature", "thought_signatures", "thinking_blocks")
)
_SIGNATURE_HOLDERS = frozenset(
    (
        *("content", "output", "tool_calls", "reasoning_details"),
        *("extra_content", "google", "provider_specific_fields"),
    )
)
"""A call's arguments are not among these, so one that is named `signature` is no signature."""


def blocks(content: Any) -> list[Any]:
    """Return a message's content as a list of blocks."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return list(content or ())


def text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content", message.get("parts"))  # the second is Gemini's
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content if isinstance(part, Mapping))
    return content if isinstance(content, str) else ""


def markers_in(things: Any) -> Iterator[Mapping[str, Any]]:
    """Yield the cache markers on tools, messages and their blocks."""
    if not isinstance(things, list | tuple):
        return
    for thing in things:
        if isinstance(thing, Mapping):
            yield from (thing[key] for key in MARKER_KEYS if thing.get(key))
            yield from markers_in(thing.get("content"))


def unmarked(things: Any) -> Any:
    """Return tools, messages or blocks without their markers, which change no token."""
    if isinstance(things, list | tuple):
        return list(map(unmarked, things))
    if not isinstance(things, Mapping):
        return things
    return {
        key: unmarked(value) if key == "content" else value
        for key, value in things.items()
        if key not in MARKER_KEYS
    }


def tag(salt: str | None) -> str:
    return f"(Cache key {salt[:16]})\n" if salt else ""


def tagged(messages: Sequence[Mapping[str, Any]], salt: str | None) -> list[Message]:
    """Start the prompt with the salt's tag, unless it does, so that no other scope shares it."""
    first, *rest = map(dict, messages)
    if not text_of(first).startswith(tag(salt)):
        content = first.get("content")
        start = tag(salt)
        first["content"] = (
            start + content if isinstance(content, str) else blocks(start) + blocks(content)
        )
    return [first, *rest]


class ShapeError(Exception):
    """A body is not in the form of its wire format."""


def listed(value: Any) -> list[Json]:
    """Return what must be a list of objects."""
    if not (isinstance(value, list) and all(isinstance(each, dict) for each in value)):
        raise ShapeError
    return value


def string(value: Any) -> str:
    """Return an id or a name, which may be missing."""
    if not isinstance(value, str | None):
        raise ShapeError
    return value or ""


def message_turn(message: Json, path: Path, kinds: tuple[str, ...] = ("text",)) -> Turn:
    """`kinds` are the types of the parts that are text."""
    role = message.get("role")
    if not isinstance(role, str):
        raise ShapeError
    turn = content_turn(role, message.get("content"), (*path, "content"), kinds)
    others = opaque({name: value for name, value in message.items() if name != "content"})
    return turn._replace(before=turn.before + others, signed=is_signed(message))


def content_turn(role: str, content: Any, path: Path, kinds: tuple[str, ...] = ("text",)) -> Turn:
    """Read a string, or a list of parts."""
    if not content:
        return Turn(role, ())
    if isinstance(content, str):
        return Turn(role, (content,), paths=(path,))
    if not isinstance(content, list):
        raise ShapeError
    return parts_turn(role, list(enumerate(content)), path, kinds)


def parts_turn(
    role: str, content: list[tuple[int, Any]], path: Path, kinds: tuple[str, ...] = ("text",)
) -> Turn:
    """Read parts, each with its index in the list at `path`."""
    parts: list[Part] = []
    paths: list[Path] = []
    for index, part in content:
        if not _is_text(part, kinds):
            parts += opaque(part)
        elif not (role == "system" and part["text"].startswith(_BILLING)):
            parts += (Mark.BREAK, part["text"]) if paths else (part["text"],)
            paths.append((*path, index, "text"))
    return Turn(role, tuple(parts), paths=tuple(paths))


def opaque(value: Any) -> tuple[Opaque, ...]:
    """Return what a chat template would render of a value that is not text."""
    values = list(_values(value, top=True))
    blobs = [Opaque(each) for each in values if isinstance(each, Blob)]
    text = "\n".join(each for each in values if not isinstance(each, Blob))
    return (Opaque(text), *blobs) if text else tuple(blobs)


def _values(value: Any, top: bool) -> Iterator[str]:
    """An id further in, as among a call's arguments, is rendered."""
    if isinstance(value, dict):
        for name, each in value.items():
            if not (top and name in _NOT_RENDERED):
                yield from _values(each, top=top and name == "tool_calls")
    elif isinstance(value, list):
        for each in value:
            yield from _values(each, top)
    elif isinstance(value, str) and len(value) > _BLOB and " " not in value:
        digest = hashlib.blake2b(value.encode(errors="surrogatepass"), digest_size=8)
        yield Blob(digest.hexdigest(), *_BLOB_LENGTH)
    elif value is not None and value != "":
        yield str(value)


def _is_text(part: Any, kinds: tuple[str, ...]) -> bool:
    return isinstance(part, dict) and part.get("type") in kinds and type(part.get("text")) is str


def is_signed(value: Any) -> bool:
    """Tell whether a message, an item or a part holds what a model signed or encrypted."""
    if isinstance(value, list):
        return any(map(is_signed, value))
    if not isinstance(value, dict):
        return False
    return value.get("type") in _SIGNED_TYPES or any(
        each if key in _SIGNATURES else key in _SIGNATURE_HOLDERS and is_signed(each)
        for key, each in value.items()
    )


def failed(result: Json) -> bool:
    return bool(result.get("is_error")) or result.get("status") == "failed"


def _is_for_code(item: Json | None) -> bool:
    caller = (item or {}).get("caller")
    return bool(caller) and caller != {"type": "direct"}


class Calls:
    """Pairs the results in a conversation with their calls. It takes both in prompt order."""

    def __init__(self) -> None:
        self._calls: dict[str, Call] = {}
        self._open = Counter[str]()  # calls that have no result yet
        self._round = set[str]()

    def begin(self) -> None:
        """Start a round, whose calls replace any earlier ones with the same ids."""
        self._round = set()

    def add(self, id_: Any, tool: Any, arguments: Any, item: Json) -> None:
        call = Call(string(tool), string(id_), arguments, item)
        if not call.id:
            return
        if call.id in self._round:  # of calls that share an id, only what they agree on is certain
            same = self._calls[call.id].tool == call.tool
            call = call._replace(tool=call.tool if same else "", arguments=None)
        else:
            self._round.add(call.id)
            self._open[call.id] = 0
        self._open[call.id] += 1
        self._calls[call.id] = call

    def answered(self, turn: Turn, id_: Any, result: Json) -> Turn:
        """A call has one result: a second is of a call that was trimmed."""
        id_ = string(id_)
        call = self._calls[id_] if self._open[id_] else None
        if call:
            self._open[id_] -= 1
        for_code = _is_for_code(result) or _is_for_code(call and call.item)
        certain = call is not None and call.tool and not failed(result)
        return turn._replace(call=call if certain else None, for_code=for_code)

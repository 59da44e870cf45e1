"""The hosted APIs: how each caches, and the form in which its SDK takes a prompt."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from weaver.core.marks import Rules
from weaver.core.request import Room

Message = dict[str, Any]

PROVIDERS = {
    "anthropic": Rules(1024, 300, 0.1, write=1.25, markers=4, lookback=19),
    "anthropic-1h": Rules(1024, 3600, 0.1, write=2, markers=4, lookback=19),
    "openai": Rules(1024, 1800, 0.1, write=1.25, markers=4),
    "openai-auto": Rules(1024, 300, 0.1, step=128),
    "gemini": Rules(4096, 300, 0.1),
    "deepseek": Rules(64, 3600, 0.1, sightings=2, step=64),
}
"""docs/hosted.md says where these come from. Settings replace the first four figures."""

MARKERS = {
    "anthropic": {"cache_control": {"type": "ephemeral"}},
    "anthropic-1h": {"cache_control": {"type": "ephemeral", "ttl": "1h"}},
    "openai": {"prompt_cache_breakpoint": {"mode": "explicit"}},
}
_MARKER_KEYS = "cache_control", "prompt_cache_breakpoint"
SALTED = "vllm", "sglang", "embedded"
"""The engines that take a `cache_salt`. For the others, a tag starts the prompt."""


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
    for thing in things if isinstance(things, list | tuple) else ():
        if isinstance(thing, Mapping):
            yield from (thing[key] for key in _MARKER_KEYS if thing.get(key))
            yield from markers_in(thing.get("content"))


def room(
    kind: str, tools: list[Any], system: list[Any], before: list[Any], after: list[Any]
) -> Room:
    """Say what the caller's markers leave to weaver. The chunks stand between the last two."""
    if kind not in MARKERS:
        return Room(0)
    ends = [blocks(message.get("content"))[-1:] for message in [*(system or [{}]), *before]]
    given = [place for place, end in enumerate(ends) if any(markers_in(end))]
    barred = [place for place, end in enumerate(ends) if not end]
    # Anthropic refuses a marker of an hour after a shorter one.
    earlier, later = markers_in(tools + system + before), markers_in(before + after)
    if kind == "anthropic-1h" and any(marker.get("ttl") != "1h" for marker in earlier):
        return Room(0, given)
    if kind == "anthropic" and any(marker.get("ttl") == "1h" for marker in later):
        return Room(0, given)
    used = sum(1 for _ in markers_in(tools + system + before + after))
    return Room(PROVIDERS[kind].markers - used, given, barred)


def marked(kind: str, content: Any) -> list[Any]:
    """Return `content` with a marker on its last block, unless that has one."""
    *others, last = blocks(content)
    if isinstance(last, Mapping) and not any(markers_in([last])):
        last = {**last, **copy.deepcopy(MARKERS[kind])}
    return [*others, last]


def unmarked(things: Any) -> Any:
    """Return tools, messages or blocks without their markers, which change no token."""
    if isinstance(things, list | tuple):
        return list(map(unmarked, things))
    if not isinstance(things, Mapping):
        return things
    return {
        key: unmarked(value) if key == "content" else value
        for key, value in things.items()
        if key not in _MARKER_KEYS
    }


def tag(salt: str | None) -> str:
    return f"(Cache key {salt[:16]})\n" if salt else ""


def tagged(messages: Sequence[Mapping[str, Any]], salt: str | None) -> list[Message]:
    """Start the prompt with the salt's tag, unless it does, so that no other scope shares it."""
    first, *rest = map(dict, messages)
    if not text_of(first).startswith(tag(salt)):
        content, start = first.get("content"), tag(salt)
        first["content"] = (
            start + content if isinstance(content, str) else blocks(start) + blocks(content)
        )
    return [first, *rest]


def request(
    kind: str, messages: Sequence[Mapping[str, Any]], salt: str | None, tools: Sequence[Any] = ()
) -> dict[str, Any]:
    """Return the keyword arguments for the SDK of that kind of engine, less model and limits."""
    sent = [dict(message) for message in messages] if kind in SALTED else tagged(messages, salt)
    given: dict[str, Any] = {"tools": list(tools)} if tools else {}
    system = [part for m in sent if m.get("role") == "system" for part in blocks(m.get("content"))]
    turns = [message for message in sent if message.get("role") != "system"]
    if kind.startswith("anthropic"):
        return {"messages": turns, **given} | ({"system": system} if system else {})
    if kind == "gemini":
        if system:
            given["system_instruction"] = text_of({"content": system})
        return {"contents": list(map(_gemini_turn, turns)), "config": given}
    if kind == "openai":  # else it would also write, and charge for, the question
        given["prompt_cache_options"] = {"mode": "explicit"}
    if salt and kind.startswith("openai"):
        given["prompt_cache_key"] = salt
    elif salt and kind in SALTED:
        given["extra_body"] = {"cache_salt": salt}
    return {"messages": sent, **given}


def _gemini_turn(message: Message) -> Message:
    if "parts" in message:  # in Gemini's form already
        return message
    parts = [
        {"text": part["text"]} if isinstance(part, Mapping) and "text" in part else part
        for part in blocks(message.get("content"))
    ]
    return {"role": "model" if message.get("role") == "assistant" else "user", "parts": parts}

"""The form in which each hosted API's SDK takes a prompt, and its cache markers."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from weaver.core.request import BreakpointLimits
from weaver.formats.terms import PROVIDERS
from weaver.formats.turns import Message, blocks, markers_in, tagged, text_of

MARKERS = {
    "anthropic": {"cache_control": {"type": "ephemeral"}},
    "anthropic-1h": {"cache_control": {"type": "ephemeral", "ttl": "1h"}},
    "openai": {"prompt_cache_breakpoint": {"mode": "explicit"}},
}
SALTED = "vllm", "sglang", "embedded"
"""The engines that take a `cache_salt`. For the others, a tag starts the prompt."""


def limits(
    kind: str, tools: list[Any], system: list[Any], before: list[Any], after: list[Any]
) -> BreakpointLimits:
    """Say what the caller's markers leave to weaver. The chunks stand between the last two."""
    if kind not in MARKERS:
        return BreakpointLimits(0)
    ends = [blocks(message.get("content"))[-1:] for message in [*(system or [{}]), *before]]
    given = [place for place, end in enumerate(ends) if any(markers_in(end))]
    barred = [place for place, end in enumerate(ends) if not end]
    # Anthropic refuses a marker of an hour after a shorter one.
    earlier, later = markers_in(tools + system + before), markers_in(before + after)
    if kind == "anthropic-1h" and any(marker.get("ttl") != "1h" for marker in earlier):
        return BreakpointLimits(0, given)
    if kind == "anthropic" and any(marker.get("ttl") == "1h" for marker in later):
        return BreakpointLimits(0, given)
    used = sum(1 for _ in markers_in(tools + system + before + after))
    return BreakpointLimits(PROVIDERS[kind].markers - used, given, barred)


def marked(kind: str, content: Any) -> list[Any]:
    """Return `content` with a marker on its last block, unless that has one."""
    *others, last = blocks(content)
    if isinstance(last, Mapping) and not any(markers_in([last])):
        last = {**last, **copy.deepcopy(MARKERS[kind])}
    return [*others, last]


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

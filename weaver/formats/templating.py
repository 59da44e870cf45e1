"""The options of a request that reach the chat template, beside its tools and its turns."""

from collections.abc import Mapping
from typing import Any

_AT_THE_START = (
    *("reasoning_effort", "reasoning", "thinking", "think", "verbosity", "output_config"),
    *("response_format", "tool_choice", "add_special_tokens", "lora", "lora_path"),
    *("mm_processor_kwargs", "media_io_kwargs"),
)
"""Of all wire formats. Some template or API puts each before the turns, or keys its cache by it."""
_PLAIN = {"tool_choice": ("auto", {"type": "auto"}), "response_format": ({"type": "text"},)}
_TOKENIZED = (
    *("model", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("add_special_tokens", "mm_processor_kwargs", "media_io_kwargs"),
    *("response_format", "reasoning_effort", "documents"),
)


def options(body: Mapping[str, Any]) -> dict[str, Any]:
    """Return those that can change how the prompt starts. A value of false can, too."""
    given = {name: body[name] for name in _AT_THE_START if body.get(name) is not None}
    if not body.get("tools"):
        given.pop("tool_choice", None)
    return {name: value for name, value in given.items() if value not in _PLAIN.get(name, ())}


def for_tokenize(body: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields with which vLLM's /tokenize renders a chat request as its chat route does.

    Before 0.36 it ignores the effort and the documents, unless they are the template's arguments.
    """
    fields = {name: body[name] for name in _TOKENIZED if body.get(name) is not None}
    own = body.get("chat_template_kwargs")
    arguments = dict(own) if isinstance(own, dict) else {}
    if (effort := body.get("reasoning_effort")) is not None:
        arguments = {"enable_thinking": effort != "none", **arguments, "reasoning_effort": effort}
    if body.get("documents") is not None:
        arguments["documents"] = body["documents"]
    return fields | ({"chat_template_kwargs": arguments} if arguments else {})

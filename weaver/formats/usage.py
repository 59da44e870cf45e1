"""The prompt's tokens, and how many were cached, from any engine's reply."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

_HOLDERS = "usage", "usage_metadata", "usageMetadata", "timings", "meta_info"
_PROMPT = "prompt_tokens", "input_tokens", "prompt_token_count", "promptTokenCount"
_CACHED = (
    ("prompt_tokens_details", "cached_tokens"),  # vLLM, SGLang, llama.cpp, OpenAI
    ("input_tokens_details", "cached_tokens"),  # OpenAI's Responses
    ("input_token_details", "cache_read"),  # LangChain
    ("prompt_cache_hit_tokens",),  # DeepSeek
    ("cached_content_token_count",),  # Gemini
    ("cachedContentTokenCount",),
    ("cached_tokens",),  # SGLang's /generate
)


class Counts(NamedTuple):
    """None means that the reply does not say."""

    prompt: int | None = None
    cached: int | None = None


def read(reply: Any) -> Counts:
    """Take a reply, a stream's last event or the usage in either; as a mapping or an object."""
    # Anthropic's first event, and the last of OpenAI's Responses, hold a whole reply.
    reply = next(
        filter(None, (_get(reply, name, "usage") for name in ("message", "response"))), reply
    )
    holders = (reply, *(_get(reply, name) for name in _HOLDERS))
    found = [_counts(each) for each in holders if each is not None]
    known = [each for each in found if each.cached is not None]
    return next(iter(known or (each for each in found if each.prompt is not None)), Counts())


def count(value: Any) -> int | None:
    """Return a number of tokens, or None for anything else."""
    if value is None:
        return None
    fit = isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
    return int(value) if fit else None


def _counts(usage: Any) -> Counts:
    def figure(*path: str) -> int | None:
        return count(_get(usage, *path))

    prompt = next((n for name in _PROMPT if (n := figure(name)) is not None), None)
    # Anthropic and llama.cpp count the cached tokens apart from the others.
    hit, written = figure("cache_read_input_tokens"), figure("cache_creation_input_tokens")
    if (hit is not None or written is not None) and figure("prompt_tokens") is None:
        return Counts(None if prompt is None else prompt + (hit or 0) + (written or 0), hit)
    if (hit := figure("cache_n")) is not None and (computed := figure("prompt_n")) is not None:
        return Counts(hit + computed, hit)
    return Counts(prompt, next((n for path in _CACHED if (n := figure(*path)) is not None), None))


def _get(value: Any, *path: str) -> Any:
    for name in path:
        if value is None:
            break
        value = value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
    return value

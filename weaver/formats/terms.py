"""The hosted APIs' terms, by model. The table in docs/reference/hosted.md is generated from it."""

import re
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, NamedTuple

from weaver.core.spec import Rules

_CLAUDE = Rules(1024, 300, 0.1, write=1.25, markers=4, lookback=19, delay=2)
_HOUR: dict[str, Any] = {"seconds": 3600, "write": 2}
PROVIDERS = {
    "anthropic": _CLAUDE,
    "anthropic-1h": replace(_CLAUDE, **_HOUR),
    "openai": Rules(1024, 1800, 0.1, write=1.25, markers=4),
    "openai-auto": Rules(1024, 300, 0.1, step=128),
    "gemini": Rules(4096, 300, 0.1),
    "deepseek": Rules(64, 3600, 0.033, whole_units=True, step=64),
}
"""Each kind of API, with its usual terms."""
_AT_ONCE = 1e-6
"""With no model to assume a time for, only requests of the same instant miss each other's write."""

HOSTS = {
    "api.anthropic.com": "anthropic",
    "api.openai.com": "openai",
    "generativelanguage.googleapis.com": "gemini",
    "api.deepseek.com": "deepseek",
}
SOURCES = {
    "Anthropic": "https://platform.claude.com/docs/en/build-with-claude/prompt-caching",
    "OpenAI": "https://developers.openai.com/api/docs/guides/prompt-caching",
    "Gemini": "https://ai.google.dev/gemini-api/docs/caching",
    "DeepSeek": "https://api-docs.deepseek.com/guides/kv_cache",
    "DeepSeek's prices": "https://api-docs.deepseek.com/quick_start/pricing",
    "LiteLLM": "https://github.com/BerriAI/litellm/blob/main/model_prices_and_context_window.json",
}


class Row(NamedTuple):
    kind: str
    models: str  # patterns, with spaces between them
    changes: dict[str, Any]  # to the terms of its kind
    sources: tuple[str, ...]
    date: str  # on which they were read

    @property
    def rules(self) -> Rules:
        return replace(PROVIDERS[self.kind], **self.changes)


_ANTHROPIC = ("Anthropic", "LiteLLM"), "2026-12-29"
_OPENAI = ("OpenAI", "LiteLLM"), "2026-12-29"
_DEEPSEEK = ("DeepSeek", "DeepSeek's prices"), "2026-12-29"
_GEMINI = ("Gemini", "LiteLLM"), "2026-12-29"
# fmt: off
TABLE = (
    Row("anthropic", "claude-fable-5-[12] claude-mythos-5-[12]",
        {"minimum": 512, "read": 0.025}, *_ANTHROPIC),
    Row("anthropic", "claude-opus-5-5 claude-sonnet-5-5",
        {"minimum": 512, "read": 0.05}, *_ANTHROPIC),
    Row("anthropic", "claude-opus-5 claude-fable-5 claude-mythos-5 claude-haiku-5-5",
        {"minimum": 512}, *_ANTHROPIC),
    Row("anthropic", "claude-sonnet-5 claude-sonnet-4 claude-sonnet-4-[056] claude-opus-4"
        " claude-opus-4-[018]", {}, *_ANTHROPIC),
    Row("anthropic", "claude-opus-4-7 claude-3-5-haiku", {"minimum": 2048}, *_ANTHROPIC),
    Row("anthropic", "claude-opus-4-[56] claude-haiku-4-5", {"minimum": 4096}, *_ANTHROPIC),
    Row("openai", "gpt-6.[12]-sol* gpt-6.1-terra gpt-6.[23]-astra*", {"read": 0.05}, *_OPENAI),
    Row("openai", "gpt-5.6* gpt-6-*", {}, *_OPENAI),
    Row("openai-auto", "gpt-5.5*", {"minimum": 2048, "step": 2048, "seconds": 1800}, *_OPENAI),
    Row("openai-auto", "gpt-5 gpt-5-codex gpt-5.[124] gpt-5.1-codex* gpt-5.1-chat",
        {"seconds": 1800}, *_OPENAI),
    Row("openai-auto", "gpt-5-* gpt-5.[1-4]*", {}, *_OPENAI),
    Row("openai-auto", "gpt-4.1", {"seconds": 1800, "read": 0.25}, *_OPENAI),
    Row("openai-auto", "gpt-4.1-* o3 o4-mini", {"read": 0.25}, *_OPENAI),
    Row("openai-auto", "gpt-4o gpt-4o-mini o1 o3-mini", {"read": 0.5}, *_OPENAI),
    Row("gemini", "gemini-4-*", {"read": 0.05}, *_GEMINI),
    Row("gemini", "gemini-3.[5-8]-flash gemini-3.1-pro*", {}, *_GEMINI),
    Row("gemini", "gemini-2.5-flash gemini-2.5-pro", {"minimum": 2048}, *_GEMINI),
    Row("deepseek", "deepseek-flash deepseek-v4-flash", {"read": 0.02}, *_DEEPSEEK),
    Row("deepseek", "deepseek-v4-pro", {}, *_DEEPSEEK),
)
"""The first row of a provider's that matches is used."""
# fmt: on

_RELEASE = re.compile(r"-(\d{8}|\d{4}-\d\d-\d\d|latest)$")


class Terms(NamedTuple):
    kind: str  # which decides the form of a request
    rules: Rules
    model: str
    listed: bool  # whether the table has the model


@lru_cache(64)
def terms_of(engine: str) -> Terms | None:
    """Read `PROVIDER` or `PROVIDER:MODEL`. Return None for any other engine."""
    kind, _, model = (part.strip() for part in engine.partition(":"))
    if (kind := kind.lower()) not in PROVIDERS:
        return None
    if not model:
        usual = PROVIDERS[kind]
        return Terms(kind, replace(usual, delay=min(usual.delay, _AT_ONCE)), "", False)
    name = _RELEASE.sub("", model.lower().rpartition("/")[2])
    for row in TABLE:
        patterns = row.models.split() if maker(row.kind) == maker(kind) else ()
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            if kind == "anthropic-1h":
                return Terms(kind, replace(row.rules, **_HOUR), model, True)
            return Terms(row.kind, row.rules, model, True)
    return Terms(kind, PROVIDERS[kind], model, False)


def maker(kind: str) -> str:
    return kind.partition("-")[0]


def shown(model: str) -> str:
    """A client may send anything as its model, and a log must not quote that."""
    return model if re.fullmatch(r"[\w.:/@-]{1,100}", model) else "that model"


def doubt(terms: Terms, rules: Rules) -> str | None:
    """Say so if `rules`, which are in use, may not be the model's."""
    figures = (
        f"a prefix of at least {rules.minimum:,} tokens is held for {rules.seconds:,g} seconds,"
        f" and read at {rules.read:g} of the price"
    )
    if terms.model and not terms.listed:
        return (
            f"weaver does not know the terms of {shown(terms.model)}, and takes the usual ones:"
            f" {figures}. Set min_cached_tokens, cache_seconds and cached_price to the model's"
        )
    if not terms.model and sum(maker(row.kind) == maker(terms.kind) for row in TABLE) > 1:
        return (
            f"weaver assumes that {figures}. That differs by model, so name yours in the engine:"
            f" {terms.kind}:MODEL"
        )
    return None

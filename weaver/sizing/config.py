"""A model's config.json, from a file, a folder or the hub. Its fields are checked when read."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import httpx

from weaver.errors import WeaverError, first_line
from weaver.support.encoding import read_text

MAX_BYTES = 8 << 20
_DEFAULTS = {
    "gemma3_text": {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "vocab_size": 262_208,
        "sliding_window_pattern": 6,
    },
    "gemma4_text": {"global_head_dim": 512, "sliding_window_pattern": 6},
    "gemma2": {"sliding_window_pattern": 2},
    "cohere2": {"sliding_window_pattern": 4},
}
"""Published configs may leave out what equals these."""


class Config:
    def __init__(self, outer: Mapping[str, Any]) -> None:
        inner = next((outer[n] for n in ("text_config", "llm_config") if n in outer), None)
        fields = {**outer, **(inner if isinstance(inner, dict) else {})}
        self.family = str(fields.get("model_type"))
        given = {name: value for name, value in fields.items() if value is not None}
        self.fields: dict[str, Any] = _DEFAULTS.get(self.family, {}) | given

    def but(self, changes: Mapping[str, Any]) -> "Config":
        return Config({"text_config": {**self.fields, **changes}})

    def number(self, *names: str, default: int | None = None) -> int:
        for name in names:
            value = self.fields.get(name)
            if isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < 1e12:
                return max(int(value), 1)
            if value:
                raise WeaverError(f"the config's {name} should be a positive number")
        if default is None:
            raise WeaverError(f"the config has no {names[0]}; is it that of a decoder model?")
        return default

    def table(self, *names: str) -> Mapping[str, Any]:
        return next((found for n in names if isinstance(found := self.fields.get(n), dict)), {})

    def each_layer(self, name: str, layers: int) -> list[str] | None:
        """Return a field that has an entry for each layer. Any more are a draft model's."""
        if not (value := self.fields.get(name)):
            return None
        if not isinstance(value, list | str) or len(value) < layers:
            raise WeaverError(f"the config's {name} should list all {layers} layers")
        return [str(entry) for entry in value[:layers]]


def read_config(model: str) -> dict[str, Any]:
    path = Path(model) / "config.json" if Path(model).is_dir() else Path(model)
    is_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model) and not model.endswith(".json")
    text = _download(model) if is_name and not Path(model).exists() else read_text(path, MAX_BYTES)
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise WeaverError(f"the config of {model} is not valid JSON: {first_line(error)}") from None
    if not isinstance(config, dict):
        raise WeaverError(f"the config of {model} should be a JSON object")
    return config


def _download(model: str) -> bytes:
    """With httpx, since the hub's own client is not in the base install."""
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    token = os.environ.get("HF_TOKEN", "").strip()
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    url = f"{hub}/{model}/resolve/main/config.json"
    remedy = "or give the path of its config.json"
    try:
        with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=30) as reply:
            if not reply.is_success:
                raise WeaverError(
                    f"the hub has no config for {model} ({reply.status_code}): check the name,"
                    f" set HF_TOKEN for a gated model, {remedy}"
                )
            data = b""
            for piece in reply.iter_bytes():
                if len(data := data + piece) > MAX_BYTES:
                    raise WeaverError(f"the config of {model} is larger than {MAX_BYTES >> 20} MiB")
            return data
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, ImportError) as error:
        cause = type(error).__name__  # its message may quote the token
        raise WeaverError(f"cannot reach the hub ({cause}): try again, {remedy}") from None

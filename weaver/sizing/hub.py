"""A model's config.json, from a file, a folder or the Hugging Face hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

import httpx

from weaver.errors import WeaverError, first_line
from weaver.support.encoding import read_text

MAX_BYTES = 8 << 20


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
    url, remedy = f"{hub}/{model}/resolve/main/config.json", "or give the path of its config.json"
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

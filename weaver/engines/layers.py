"""Which layers a model has, from what vLLM tells, and the flags that change what they keep."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from weaver.errors import WeaverError
from weaver.settings import Settings
from weaver.support.encoding import read_text

RETENTION, ROUNDING = "--prefix-cache-retention-interval", "--mamba-ssm-cache-dtype bfloat16"
WORTH = 0.02
"""The share of the computed tokens that a flag must save to be recommended."""
_INTERVAL, _ALIGNMENT = 512, 16

FULL = "full_attention", "mla_attention", "sink_full_attention"
"""The kinds of layer that keep every block of a prompt."""

MAX_CONFIG_BYTES = 8 << 20
MAX_RATIO = 64
_UNREADABLE = OSError, ValueError, TypeError, AttributeError, RuntimeError, WeaverError
_STATES = {"sliding_window": "sliding", "sliding_window_mla": "sliding", "mamba": "mamba"}
"""The kinds of group in KV events that resume only from a saved state."""


def other_flags(settings: Settings) -> dict[str, Settings]:
    """Return the settings that each flag would lead to."""
    if settings.layers == "full" or settings.rules:
        return {}
    block = settings.block_size
    if settings.layers == "mamba":  # a block is as large as a state, which this flag halves
        half = -(-block // (2 * _ALIGNMENT)) * _ALIGNMENT
        return {ROUNDING: settings.but(block_size=half)} if block > 2 * _ALIGNMENT else {}
    values = {"all", -(-_INTERVAL // block) * block, 0} - {settings.retention}
    return {
        f"{RETENTION} {'None' if value == 'all' else value}": settings.but(retention=value)
        for value in sorted(values, key=str, reverse=True)
    }


def best_flag(savings: dict[str, float]) -> str | None:
    """Name the flag that saves most, if any is worth it."""
    flag = max(savings, key=savings.__getitem__, default=None)
    if flag is None or savings[flag] < WORTH:
        return None
    caveat = " That is for a state in float32, which it rounds, so check the answers."
    gain = f"With {flag}, vLLM would compute {savings[flag]:.0%} fewer prompt tokens than without."
    return gain + caveat * (flag == ROUNDING)


class Group(NamedTuple):
    kind: str  # vLLM's name: one of FULL, "sliding_window", "mamba" and others
    window: int | None  # of a sliding window, in tokens
    block: int


def from_engine(
    labels: Mapping[str, str], ranks: int, window: int | None, model: object
) -> dict[str, Any]:
    """`labels` are vLLM's cache config. The model's own config cannot decide the kind, since vLLM
    may be told to cache its layers as if all had full attention.
    """
    effective = _number(labels.get("effective_attention_block_size"))
    block = effective or _number(labels.get("block_size"))
    pool = _number(labels.get("num_gpu_blocks")) / ranks
    longest = window or 0
    fit = _number(labels.get("kv_cache_max_concurrency"))
    if not (block and pool and longest and fit):
        return {}
    # vLLM says how many of the longest requests fit, and so how many blocks one of them takes.
    full = math.ceil(longest / block)
    others = round(pool / fit) - full
    if abs(fit * full - round(fit * full)) < 1e-6 and abs(others) < full / 10:
        others = 0  # some rank has just that many blocks, though their mean is a little more
    found: dict[str, Any]
    is_caching = labels.get("enable_prefix_caching") != "False"
    # From 0.35 on there is only this mode, and no label for it.
    mode = labels.get("mamba_cache_mode", "align" if is_caching else "none")
    if _number(labels.get("mamba_block_size")) and mode == "align":
        found = {"layers": "mamba", "layer_ratio": _ratio(others // 2)} | _from_config(model)
    elif 0 < (everywhere := _number(labels.get("sliding_window"))) < longest:
        found = {"layers": "sliding", "sliding_window": math.ceil(everywhere)}
    elif others > 1 + full / 200 and not _number(labels.get("mamba_block_size")):
        found = {"layers": "sliding"} | _from_config(model)
    else:
        return {"layers": "full"}
    interval = labels.get("prefix_cache_retention_interval", "None")  # as before there was one
    return found | {"retention": "all" if interval == "None" else int(_number(interval))}


def from_groups(groups: Iterable[Group]) -> dict[str, Any]:
    """That no other layers have been seen tells nothing: they may have saved no state yet."""
    seen = [*groups]
    if not (others := [group for group in seen if group.kind in _STATES]):
        return {}
    full = sum(group.kind in FULL for group in seen)
    kind = "mamba" if any(group.kind == "mamba" for group in others) else "sliding"
    found = {"layers": kind, "layer_ratio": _ratio(len(others) / max(full, 1))}
    window = max(group.window or 0 for group in others)
    return found | ({"sliding_window": window} if window > 0 else {})


def _from_config(model: object) -> dict[str, Any]:
    """Read the model's config if it is on this machine, as a folder or in the hub's cache."""
    home = os.environ.get("HF_HOME") or "~/.cache/huggingface"
    try:
        hub = Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub")).expanduser()
        snapshots = (hub / f"models--{model}".replace("/", "--")).glob("snapshots/*/config.json")
        path = next(filter(Path.is_file, [Path(str(model), "config.json"), *snapshots]), None)
        config = json.loads(read_text(path, MAX_CONFIG_BYTES)) if path else {}
        config = config.get("text_config") or config
        kinds = Counter(config.get("layer_types") or ())
    except _UNREADABLE:
        return {}
    full = kinds["full_attention"]
    nth = _number(config.get("sliding_window_pattern"))
    ratio = kinds.total() / full - 1 if full else nth - 1
    found = {"layer_ratio": _ratio(ratio)} if ratio > 0 else {}
    window = math.ceil(_number(config.get("sliding_window")))
    return found | ({"sliding_window": window} if window else {})


def _number(value: Any) -> float:
    """Return 0 for anything but a plausible positive number."""
    try:
        return number if 1e-6 < (number := float(value)) < 1e12 else 0
    except (TypeError, ValueError, OverflowError):
        return 0


def _ratio(value: float) -> int:
    return min(max(round(value), 1), MAX_RATIO)

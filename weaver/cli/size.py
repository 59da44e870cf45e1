"""`weaver size` and `weaver calibrate`: a model's settings, from its shape or by timing it."""

import dataclasses
import json
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from weaver.cli import options
from weaver.cli.output import quiet_models, say, warn
from weaver.engines.probe import probe
from weaver.errors import WeaverError
from weaver.inputs import tokens
from weaver.rag.passages import Folder
from weaver.settings import FORMAT_VERSION, Settings, load
from weaver.sizing.config import read_config
from weaver.sizing.fit import Fit, Shape, fit, read_shape
from weaver.sizing.layers import BYTES, Layer

_GB = 10**9


def size(
    model: Annotated[str, typer.Argument(help="A Hugging Face name, a folder or a config.json.")],
    gpu_gb: Annotated[float | None, typer.Option(help="The memory of all its GPUs.")] = None,
    weights_gb: Annotated[float | None, typer.Option(help="The weights' size. [estimated]")] = None,
    kv_dtype: Annotated[str | None, typer.Option(help=f"{', '.join(BYTES)}. [the model's]")] = None,
    docs: Annotated[Path | None, typer.Option(help="A corpus: text and Markdown.")] = None,
    corpus_tokens: Annotated[
        int | None, typer.Option(min=0, help="Or the corpus's length.")
    ] = None,
    encoding: options.Encoding = None,
    as_json: options.Json = False,
    config: options.Config = None,
) -> None:
    """Say what a model's KV cache takes, what fits a GPU, and how to serve a corpus."""
    if not all(given is None or 0 < given < 1e9 for given in (gpu_gb, weights_gb)):
        raise WeaverError("--gpu-gb and --weights-gb should be more than 0")
    if kv_dtype not in (None, *BYTES):
        raise WeaverError(f"--kv-dtype should be one of {', '.join(BYTES)}")
    if docs is not None:
        if corpus_tokens is not None:
            raise WeaverError("give --docs or --corpus-tokens, not both")
        count = tokens.counter(load(Settings, config, {}).tokenizer)
        corpus_tokens = sum(count(passage.text) for passage in Folder(docs, encoding).passages())
    shape = read_shape(read_config(model))
    dtype = kv_dtype or shape.dtype
    weights = shape.weight_bytes if weights_gb is None else int(weights_gb * _GB)
    found = fit(shape, dtype, weights, None if gpu_gb is None else int(gpu_gb * _GB), corpus_tokens)
    if as_json:
        print(json.dumps(dataclasses.asdict(found)))
    else:
        _print(shape, dtype, found, estimated=weights_gb is None)


def calibrate(
    engine: options.EngineName = "embedded",
    model: options.Model = None,
    vllm_options: options.VllmOptions = None,
) -> None:
    """Time a few requests on an idle engine, and print the cost model's settings as TOML."""
    quiet_models()
    with closing(options.open_engine(engine, model, vllm_options)) as opened:
        warn(f"Timing {opened.model}")
        prices = probe(opened)
    shape = {"cache_tokens": opened.cache_tokens, "block_size": opened.block_size}
    shape["window_tokens"] = opened.window
    say(_as_toml({"version": FORMAT_VERSION, **shape, **prices.settings}))


def _as_toml(numbers: Mapping[str, float | None]) -> str:
    return "\n".join(f"{name} = {value}" for name, value in numbers.items() if value is not None)


def _print(shape: Shape, dtype: str, found: Fit, estimated: bool) -> None:
    layers = Counter(map(_described, shape.layers.elements()))
    say(f"Layers: {'; '.join(f'{n} {kind}' for kind, n in layers.most_common())}")
    each = found.kv_bytes_per_token
    growth = found.kv_growth_per_token
    later = f", and {growth:,} past the sliding window" * (growth != each)
    say(f"KV: {each:,} bytes a token{later} ({shape.attention} attention, {dtype})")
    scaled = f", with {shape.scaling} RoPE scaling" if shape.scaling else ""
    whole = found.window_kv_bytes / _GB
    say(f"Window: {shape.window:,} tokens{scaled}, whose KV takes {whole:,.1f} GB")
    guess = f", estimated from {shape.parameters / 1e9:,.2f} billion parameters" * estimated
    say(f"Weights: {found.weight_bytes / _GB:,.1f} GB{guess}")
    if found.cache_tokens is not None:
        say(f"GPU: room for about {found.cache_tokens:,} tokens of cache beside the weights")
    if found.reason is not None:
        mode = f"use --mode {found.mode}: " if found.mode else ""
        say(f"Corpus: about {found.corpus_tokens:,} tokens; {mode}{found.reason}")
    say("\n# Settings from the model's shape, for a GPU. `weaver calibrate` measures the prices.")
    say(_as_toml(found.settings))


def _described(layer: Layer) -> str:
    if not layer.keeps:
        kinds = {"state": "with a fixed state, which is not counted", "mlp": "with no attention"}
        return kinds.get(layer.kind, "that share another's KV")
    if not (window := layer.keeps[0].window):
        return "with full attention"
    compressed = f" and one entry for every {layer.keeps[-1].every}" * (layer.kind != "sliding")
    return f"that keep the last {window:,} tokens{compressed}"

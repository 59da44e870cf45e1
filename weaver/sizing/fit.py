"""A decoder's KV cache, what fits a GPU, and whether a corpus calls for CAG, hybrid or RAG."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from weaver.sizing.config import Config
from weaver.sizing.layers import BYTES, Layer, read_layers

_USABLE = 0.9
"""The share of a GPU's memory that is left for weights and KV, as vLLM has it by default."""
_FLOPS_A_BYTE = 150
"""About what a data-centre GPU computes in the time that it takes to read one byte."""
_ASKING = 1024
"""Tokens of instructions, question and answer, beside a preloaded corpus."""
_POPULAR = 0.1
"""Hybrid is worth trying if the cache holds this share of the corpus."""
_UNGATED = (
    *("gpt2", "gpt_neox", "gptj", "opt", "falcon", "bloom", "phi"),
    *("gpt_bigcode", "starcoder2", "nemotron_h"),
)


@dataclass(frozen=True, slots=True)
class Shape:
    attention: str
    layers: Counter[Layer]
    dtype: str  # of the KV, unless the engine is told otherwise
    window: int
    scaling: str | None
    parameters: int  # estimated, as are the next two
    active: int  # those that work on each token, less the embeddings
    weight_bytes: int

    def kv_bytes(self, tokens: int, dtype: str) -> int:
        return round(
            sum(n * e.bytes(tokens, dtype) for layer, n in self.layers.items() for e in layer.keeps)
        )

    def growth_bytes(self, dtype: str) -> int:
        """Return what a token adds once every sliding window is full."""
        kept = ((n, entries) for layer, n in self.layers.items() for entries in layer.keeps)
        return round(sum(n * entries.bytes(1, dtype) for n, entries in kept if not entries.window))

    def token_bytes(self, dtype: str) -> int:
        """Return what a token of a short prompt takes. Beside compressed entries, the window is so
        much shorter than a prompt that it counts as a fixed state.
        """
        compressed = self.attention == "compressed"
        return self.growth_bytes(dtype) if compressed else self.kv_bytes(1, dtype)


def read_shape(outer: Mapping[str, Any]) -> Shape:
    config = Config(outer)
    number, get = config.number, config.fields.get
    layers = read_layers(config)
    hidden = number("hidden_size", "n_embd")
    apart = sum(layer.kind == "mlp" for layer in layers)  # else each layer has its own
    always, routed, chosen = _feed_forward(config, apart or len(layers), hidden)
    always += sum(layer.parameters for layer in layers if layer.kind != "mlp")
    tied = get("tie_word_embeddings", True)
    embeddings = number("vocab_size", "padded_vocab_size", default=0) * hidden * (1 if tied else 2)
    each = number("hidden_size_per_layer_input", default=0) * len(layers)
    embeddings += number("vocab_size_per_layer_input", default=0) * each
    dtype = str(get("dtype") or get("torch_dtype"))
    dtype = dtype if dtype in BYTES else "bfloat16"
    bits = _bits(config.table("quantization_config")) or 8 * BYTES[dtype]
    weights = (always * bits + routed * (4 if get("expert_dtype") == "fp4" else bits)) // 8
    attention = layers[-1].attention
    return Shape(
        attention,
        Counter(layers),
        "fp8" if attention == "compressed" else dtype,
        *_window(config),
        always + routed + embeddings,
        always + chosen,
        weights + embeddings * BYTES[dtype],
    )


def _bits(quantized: Mapping[str, Any]) -> int:
    """Return the bits of a quantized weight, or 0."""
    for group in Config(quantized).table("config_groups").values():
        if isinstance(group, dict):
            return Config(Config(group).table("weights")).number("num_bits", default=0)
    method = f"{quantized.get('quant_method')} {quantized.get('quant_algo')}".lower()
    named = (n for n in (4, 8) if quantized.get(f"load_in_{n}bit") or f"fp{n}" in method)
    return Config(quantized).number("bits", default=next(named, 0))


def _window(config: Config) -> tuple[int, str | None]:
    """Some kinds of RoPE scaling are counted in the config's window already, and some not."""
    window = config.number("max_position_embeddings", "n_positions", "seq_length")
    rope = config.table("rope_scaling", "rope_parameters")
    kind = str(rope.get("rope_type") or rope.get("type") or "default")
    factor = rope.get("factor")
    if kind == "default":
        return window, None
    if isinstance(factor, int | float) and 1 < factor < 1e6:
        if kind == "yarn":
            trained = Config(rope).number("original_max_position_embeddings", default=window)
            window = int(trained * factor)
        elif kind in ("linear", "dynamic") and "gemma3" not in config.family:
            window = int(window * factor)
    return window, kind


def _feed_forward(config: Config, layers: int, hidden: int) -> tuple[int, int, int]:
    """Return the parameters that every token uses, the routed experts', and a token's of those."""
    number = config.number
    matrices = hidden * (2 if config.family in _UNGATED else 3)
    inner = number("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", default=4 * hidden)
    dense = number("intermediate_size_mlp", default=inner)
    experts = number("num_local_experts", "num_experts", "n_routed_experts", default=0)
    nth = number("interleave_moe_layer_step", "expert_layer_period", default=1)
    sparse = max(layers // nth - number("first_k_dense_replace", default=0), 0) if experts else 0
    expert = sparse * number("moe_intermediate_size", "expert_intermediate_size", default=inner)
    shared = number("n_shared_experts", default=int("llama4" in config.family))
    beside = config.fields.get("enable_moe_block")  # Gemma 4's experts are beside a dense block
    always = (layers if beside else layers - sparse) * dense + shared * expert
    always += sparse * number("shared_expert_intermediate_size", default=0)
    chosen = number("num_experts_per_tok", "top_k_experts", default=1)
    routed = matrices // hidden * number("moe_latent_size", default=hidden) * expert
    return matrices * always, experts * routed, chosen * routed


@dataclass(frozen=True, slots=True)
class Fit:
    """`weaver size --json` prints these fields. None is a figure that needs another option."""

    kv_bytes_per_token: int
    kv_growth_per_token: int
    window_tokens: int
    window_kv_bytes: int
    weight_bytes: int
    cache_tokens: int | None
    corpus_tokens: int | None
    mode: str | None
    reason: str | None
    settings: dict[str, Any]


def fit(shape: Shape, dtype: str, weights: int, gpu: int | None, corpus: int | None) -> Fit:
    each = shape.token_bytes(dtype)
    cache = None
    longest = shape.window
    if gpu is not None:
        free = max(int(_USABLE * gpu) - weights, 0)
        cache = free // max(each, 1)  # as many short prompts, which every layer holds whole
        lengths = range(1, shape.window + 1)
        longest = bisect_right(lengths, free, key=lambda n: shape.kv_bytes(n, dtype))
    mode, reason = (None, None) if corpus is None else _mode(corpus, shape.window, longest, cache)
    attending = (pair for pair in shape.layers.items() if pair[0].kind not in ("state", "mlp"))
    width = sum(n * layer.width for layer, n in attending) or next(iter(shape.layers)).width
    settings = {
        "window_tokens": shape.window,
        "attention_tokens": max(round(shape.active / (2 * max(width, 1))), 1),
        "cached_price": 0.0,
        "decode_price": round(each * _FLOPS_A_BYTE / (2 * shape.active), 6),
    } | ({"cache_tokens": cache} if cache else {})
    growth = shape.growth_bytes(dtype)
    whole = shape.kv_bytes(shape.window, dtype)
    return Fit(each, growth, shape.window, whole, weights, cache, corpus, mode, reason, settings)


def _mode(corpus: int, window: int, longest: int, cache: int | None) -> tuple[str | None, str]:
    if cache == 0:
        return None, "the weights alone fill the GPU"
    if corpus + _ASKING <= longest:
        return "cag", "it fits in one prompt, so preload all of it"
    cause = "the window" if corpus + _ASKING > window else "the GPU"
    if cache is None:  # then judge by the memory that one whole window needs
        cache = window
    if cache >= _POPULAR * corpus:
        return "hybrid", f"it is too long for {cause}, but its popular part can stay in the cache"
    return "rag", f"it is too long for {cause}, and the cache holds under a tenth of it"

"""The figures of a decoder that decide its KV cache, from its Hugging Face config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from weaver.errors import WeaverError

BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "fp8": 1, "int8": 1}
MAX_LAYERS = 10_000
_UNGATED = (
    *("gpt2", "gpt_neox", "gptj", "opt", "falcon", "bloom", "phi"),
    *("gpt_bigcode", "starcoder2"),
)
_GEMMA3 = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "vocab_size": 262_208,
}
"""Its published configs leave out what equals these defaults."""
_EVERY_NTH_IS_FULL = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4}


@dataclass(frozen=True, slots=True)
class Shape:
    attention: str
    full_layers: int
    local_layers: int  # which keep only the latest `local_window` tokens
    local_window: int
    stateful_layers: int  # linear attention or state space: a fixed state, and no KV
    values: int  # in one layer's KV for one token
    width: int  # of all query heads
    dtype: str
    window: int
    scaling: str | None
    parameters: int  # estimated, as are the next two
    active: int  # those that work on each token, less the embeddings
    weight_bytes: int

    def kv_bytes(self, tokens: int, dtype: str) -> int:
        held = self.full_layers * tokens + self.local_layers * min(tokens, self.local_window)
        return held * self.values * BYTES[dtype]


class _Config:
    def __init__(self, outer: Mapping[str, Any]) -> None:
        inner = next((outer[n] for n in ("text_config", "llm_config") if n in outer), None)
        self.fields = {**outer, **(inner if isinstance(inner, dict) else {})}
        if self.fields.get("model_type") == "gemma3_text":
            self.fields = _GEMMA3 | self.fields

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


def read_shape(outer: Mapping[str, Any]) -> Shape:
    config = _Config(outer)
    number, get = config.number, config.fields.get
    layers = number("num_hidden_layers", "n_layer", "num_layers")
    hidden, heads = number("hidden_size", "n_embd"), number("num_attention_heads", "n_head")
    if layers > MAX_LAYERS:
        raise WeaverError(f"the config has more than the limit of {MAX_LAYERS:,} layers")
    head = number("head_dim", "attention_head_dim", "kv_channels", default=max(hidden // heads, 1))
    single = get("multi_query") and not get("new_decoder_architecture")
    groups = "num_key_value_heads", "num_kv_heads", "multi_query_group_num"
    kv_heads = 1 if single else number(*groups, default=heads)
    if latent := number("kv_lora_rank", default=0):
        rope, plain, value = (number(f"{n}_head_dim") for n in ("qk_rope", "qk_nope", "v"))
        attention, values, width = "latent", latent + rope, heads * (plain + rope + value) // 2
        query, queries = number("q_lora_rank", default=0), heads * (plain + rope)
        mixing = (query * (hidden + queries) or hidden * queries) + hidden * values
        mixing += heads * (latent * (plain + value) + value * hidden)
    else:
        attention = "multi-head" if kv_heads == heads else "grouped"
        values, width = 2 * kv_heads * head, heads * head
        mixing = hidden * (2 * width + values)

    everything, active = _feed_forward(config, layers, hidden)
    tied = get("tie_word_embeddings", True)
    embeddings = number("vocab_size", "padded_vocab_size", default=0) * hidden * (1 if tied else 2)
    parameters = layers * mixing + everything + embeddings
    dtype = str(get("dtype") or get("torch_dtype"))
    dtype = dtype if dtype in BYTES else "bfloat16"
    bits = _bits(config.table("quantization_config")) or 8 * BYTES[dtype]
    return Shape(
        attention,
        *_layers(config, layers),
        values,
        width,
        dtype,
        *_window(config),
        parameters,
        layers * mixing + active,
        (parameters - embeddings) * bits // 8 + embeddings * BYTES[dtype],
    )


def _bits(quantized: Mapping[str, Any]) -> int:
    """Return the bits of a quantized weight, or 0."""
    for group in _Config(quantized).table("config_groups").values():
        if isinstance(group, dict):
            return _Config(_Config(group).table("weights")).number("num_bits", default=0)
    method = f"{quantized.get('quant_method')} {quantized.get('quant_algo')}".lower()
    named = (n for n in (4, 8) if quantized.get(f"load_in_{n}bit") or f"fp{n}" in method)
    return _Config(quantized).number("bits", default=next(named, 0))


def _layers(config: _Config, layers: int) -> tuple[int, int, int, int]:
    number, get = config.number, config.fields.get
    if isinstance(pattern := get("hybrid_override_pattern"), str):
        return pattern.count("*"), 0, 0, pattern.count("M")
    window = number("sliding_window", "attention_chunk_size", default=0)
    if isinstance(kinds := get("layer_types") or get("layers_block_type"), list):
        full = sum(kind in ("full_attention", "attention") for kind in kinds)
        local = sum(kind in ("sliding_attention", "chunked_attention") for kind in kinds)
        stateful = len(kinds) - full - local
        return (full, local, window, stateful) if window else (full + local, 0, 0, stateful)
    if nth := number("full_attention_interval", "attn_layer_period", default=0):
        return layers // nth, 0, 0, layers - layers // nth
    if not window or get("use_sliding_window") is False:
        return layers, 0, 0, 0
    nth = 4 if get("attention_chunk_size") else _EVERY_NTH_IS_FULL.get(str(get("model_type")), 0)
    nth = number("sliding_window_pattern", default=nth)
    full = layers // nth if nth else min(number("max_window_layers", default=0), layers)
    return full, layers - full, window, 0


def _window(config: _Config) -> tuple[int, str | None]:
    """Some kinds of RoPE scaling are counted in the config's window already, and some not."""
    window = config.number("max_position_embeddings", "n_positions", "seq_length")
    rope = config.table("rope_scaling", "rope_parameters")
    kind, factor = str(rope.get("rope_type") or rope.get("type") or "default"), rope.get("factor")
    if kind == "default":
        return window, None
    if isinstance(factor, int | float) and 1 < factor < 1e6:
        if kind == "yarn":
            trained = _Config(rope).number("original_max_position_embeddings", default=window)
            window = int(trained * factor)
        elif kind in ("linear", "dynamic") and "gemma3" not in str(config.fields.get("model_type")):
            window = int(window * factor)
    return window, kind


def _feed_forward(config: _Config, layers: int, hidden: int) -> tuple[int, int]:
    """Return all of those parameters, and the ones that a token uses."""
    number = config.number
    matrices = hidden * (2 if str(config.fields.get("model_type")) in _UNGATED else 3)
    inner = number("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", default=4 * hidden)
    dense = number("intermediate_size_mlp", default=inner)
    experts = number("num_local_experts", "num_experts", "n_routed_experts", default=0)
    nth = number("interleave_moe_layer_step", "expert_layer_period", default=1)
    sparse = max(layers // nth - number("first_k_dense_replace", default=0), 0) if experts else 0
    expert = sparse * number("moe_intermediate_size", default=inner)
    shared = number(
        "n_shared_experts", default=int("llama4" in str(config.fields.get("model_type")))
    )
    always = (layers - sparse) * dense + shared * expert
    always += sparse * number("shared_expert_intermediate_size", default=0)
    chosen = number("num_experts_per_tok", default=1)
    return matrices * (always + experts * expert), matrices * (always + chosen * expert)

"""What each layer keeps in vLLM's cache. A kind that is not known is refused, never guessed."""

import re
from typing import Literal, NamedTuple

from weaver.errors import WeaverError
from weaver.sizing.config import Config

Kind = Literal["full", "indexed", "sliding", "by 4", "by 128", "state", "mlp"]
MAX_LAYERS = 10_000
BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "fp8": 1, "int8": 1}
_RATIOS = {"by 4": 4, "by 128": 128}

_NAMES: dict[str, Kind] = {
    "full_attention": "full",
    "attention": "full",
    "indexed_attention": "indexed",
    "deepseek_sparse_attention": "indexed",
    "sliding_attention": "sliding",
    "chunked_attention": "sliding",
    "compressed_sparse_attention": "by 4",
    "heavily_compressed_attention": "by 128",
    "linear_attention": "state",
    "mamba": "state",
    "conv": "state",
    "mlp": "mlp",
    "moe": "mlp",
}
_LISTS: dict[str, dict[str, Kind]] = {
    "compress_ratios": {"0": "sliding", "4": "by 4", "128": "by 128"},
    "hybrid_override_pattern": {"*": "full", "M": "state", "-": "mlp", "E": "mlp"},
    "attn_type_list": {"1": "full", "0": "state"},
    "layer_types": _NAMES,
    "layers_block_type": _NAMES,
}
"""The fields that list the layers, and what their entries mean."""

_OTHER_FAMILIES = ("mimo_v2_flash",)
"""Their layers differ in a way that the config need not show."""
_OTHER_ATTENTION = re.compile(
    r"index_(?!head_dim|n_heads|topk(_freq|_pattern)?$|skip_topk_offset|share_for_mtp)"
    r"|indexer_(?!types|rope_interleave)|compress_(?!ratios|rates$|rope_theta)"
    r"|swa_|sparse_att|cross_att|kv_source|block_configs|num_layers_per_stack|is_encoder_decoder"
)
"""Fields that change what a layer keeps, in a way that is not counted here."""
_OTHER_LAYOUT = re.compile(
    r"att(entio)?n_(type|method|layers|layer_ind|window)|(full|global|local|linear)_att"
    r"|hybrid_|block_types|mamba_|ssm_|state_size|window_size"
)
"""Fields which show that the layers differ. They do no harm beside a list of the layers."""


class Entries(NamedTuple):
    """One kind of entry in a layer's cache."""

    values: int  # in an entry, each of the cache's dtype
    packed: int = 0  # bytes of an entry in a format of its own, for fp8 or if it has no `values`
    every: int = 1  # tokens that share an entry
    window: int = 0  # only so many of the latest are kept, or all if 0

    def bytes(self, tokens: int, dtype: str) -> float:
        packs = self.packed and (dtype == "fp8" or not self.values)
        each = self.packed if packs else self.values * BYTES[dtype]
        return each * min(tokens, self.window or tokens) / self.every


class Layer(NamedTuple):
    kind: Kind
    attention: str
    keeps: tuple[Entries, ...]
    width: int  # of all query heads
    parameters: int  # of its attention


def read_layers(config: Config) -> list[Layer]:
    kinds = _read_kinds(config)
    window = _window_of(config)
    compressed = any(kind in _RATIOS for kind in kinds)
    latent = config.number("kv_lora_rank", default=0)
    indexes = config.fields.get("index_head_dim")
    if indexes and not (compressed or latent):
        raise _unknown("an indexer ('index_head_dim') beside attention that is not latent")
    if "indexed" in kinds and not indexes:
        raise _unknown("'indexed_attention' without an index_head_dim")
    if any(rate not in _RATIOS.values() for rate in config.table("compress_rates").values()):
        raise _unknown("'compress_rates' other than 4 and 128")
    if compressed:
        return [_compressed(config, kind) for kind in kinds]
    own = len(kinds) - config.number("num_kv_shared_layers", default=0)
    if own < 1:
        raise WeaverError("the config's num_kv_shared_layers should be fewer than its layers")
    layers = []
    indexed = _indexed(config, len(kinds))
    for place, given in enumerate(kinds):
        kind: Kind = "full" if given == "sliding" and not window else given
        layer = _latent(config, kind, indexed[place]) if latent else _plain(config, kind, place)
        if kind in ("state", "mlp") or place >= own:  # the last ones read an earlier layer's KV
            layer = layer._replace(keeps=())
        elif kind == "sliding":
            layer = layer._replace(keeps=tuple(e._replace(window=window) for e in layer.keeps))
        layers.append(layer)
    return layers


def _unknown(what: str) -> WeaverError:
    return WeaverError(f"this model cannot be sized, since weaver does not know {what}")


def _read_kinds(config: Config) -> list[Kind]:
    if config.family in _OTHER_FAMILIES:
        raise _unknown(f"the attention of {config.family!r}")
    _refuse(config, _OTHER_ATTENTION, "attention")
    number, get = config.number, config.fields.get
    listed = next((name for name in _LISTS if get(name)), None)
    entries = get(listed or "")
    default = len(entries) if isinstance(entries, list) else None
    count = number("num_hidden_layers", "n_layer", "num_layers", default=default)
    if count > MAX_LAYERS:
        raise WeaverError(f"the config has more than the limit of {MAX_LAYERS:,} layers")
    if listed:
        names = config.each_layer(listed, count) or []
        if other := next((repr(name) for name in names if name not in _LISTS[listed]), None):
            raise _unknown(f"the kind of layer {other[:80]} in {listed}")
        return [_LISTS[listed][name] for name in names]
    if nth := number("full_attention_interval", "attn_layer_period", default=0):
        return ["state" if place % nth else "full" for place in range(1, count + 1)]
    if config.family != "falcon_h1":  # whose every layer has both attention and a state
        _refuse(config, _OTHER_LAYOUT, "layer")
    if not _window_of(config) or get("use_sliding_window") is False:
        return ["full"] * count
    if nth := number("sliding_window_pattern", default=4 * bool(get("attention_chunk_size"))):
        return ["sliding" if place % nth else "full" for place in range(1, count + 1)]
    full = number("max_window_layers", default=0)
    return ["full" if place < full else "sliding" for place in range(count)]


def _window_of(config: Config) -> int:
    """Return the tokens that a sliding layer keeps, or 0."""
    return config.number("sliding_window", "attention_chunk_size", default=0)


def _refuse(config: Config, fields: re.Pattern[str], what: str) -> None:
    for name, value in config.fields.items():
        if value and fields.match(name):
            raise _unknown(f"the kind of {what} that {name[:80]!r} sets")


def _sizes(config: Config) -> tuple[int, int]:
    return config.number("hidden_size", "n_embd"), config.number("num_attention_heads", "n_head")


def _plain(config: Config, kind: Kind, place: int) -> Layer:
    """Keys and values for each head. Gemma 4's full layers have fewer and wider heads."""
    get = config.fields.get
    if changes := config.table("per_layer_config"):
        spellings = (changes.get(str(place).zfill(digits)) for digits in range(1, 5))
        own = next((found for found in spellings if isinstance(found, dict)), {})
        if other := own.keys() - {"head_dim", "num_key_value_heads", "num_attention_heads"}:
            raise _unknown(f"{min(other)[:80]!r} in per_layer_config")
        config = config.but(own)
    elif kind == "full":
        own = {"head_dim": config.number("global_head_dim", default=0)}
        if get("attention_k_eq_v", True):  # though they share weights, both K and V are kept
            own["num_key_value_heads"] = config.number("num_global_key_value_heads", default=0)
        if any(own.values()):
            config = config.but({name: n for name, n in own.items() if n})
    number = config.number
    hidden, heads = _sizes(config)
    head = number("head_dim", "attention_head_dim", "kv_channels", default=max(hidden // heads, 1))
    single = get("multi_query") and not get("new_decoder_architecture")
    groups = "num_key_value_heads", "num_kv_heads", "multi_query_group_num"
    kv_heads = 1 if single else number(*groups, default=heads)
    values = kv_heads * (head + number("v_head_dim", default=head))
    width = heads * head
    attention = "multi-head" if kv_heads == heads else "grouped"
    return Layer(kind, attention, (Entries(values),), width, hidden * (2 * width + values))


def _latent(config: Config, kind: Kind, indexed: bool) -> Layer:
    """One vector for all heads. With an indexer, fp8 adds scales and leaves RoPE in 16 bits."""
    number = config.number
    hidden, heads = _sizes(config)
    latent, sparse = number("kv_lora_rank"), bool(config.fields.get("index_head_dim"))
    rope, plain, value = (number(f"{n}_head_dim") for n in ("qk_rope", "qk_nope", "v"))
    query, queries = number("q_lora_rank", default=0), heads * (plain + rope)
    parameters = (query * (hidden + queries) or hidden * queries) + hidden * (latent + rope)
    parameters += heads * (latent * (plain + value) + value * hidden)
    keeps = [Entries(latent + rope, (_scaled(latent) + 2 * rope) * sparse)]
    if sparse and indexed:
        keeps.append(Entries(0, _scaled(number("index_head_dim"))))
    width = heads * (plain + rope + value) // 2
    return Layer(kind, "sparse latent" if sparse else "latent", tuple(keeps), width, parameters)


def _compressed(config: Config, kind: Kind) -> Layer:
    """DeepSeek V4 has one vector for K and V: of each recent token, and of each run of tokens."""
    if kind != "sliding" and kind not in _RATIOS:
        raise _unknown(f"a {kind} layer among compressed ones")
    number = config.number
    hidden, heads = _sizes(config)
    head, rope, ratio = number("head_dim"), number("qk_rope_head_dim"), _RATIOS.get(kind, 0)
    packed = head + rope + head // 64  # RoPE stays in 16 bits, and 64 values share a byte's scale
    keeps = [Entries(head, packed, window=number("sliding_window"))]
    if ratio:
        keeps.append(Entries(head, packed, ratio))
    if ratio == 4:
        keeps.append(Entries(0, _scaled(number("index_head_dim")), ratio))
    width, query, out = heads * head, number("q_lora_rank"), number("o_lora_rank")
    parameters = (
        query * (hidden + width) + hidden * head + out * (width + number("o_groups") * hidden)
    )
    return Layer(kind, "compressed", tuple(keeps), width // ratio if ratio else 0, parameters)


def _scaled(values: int) -> int:
    """Return their bytes in fp8, with a 4-byte scale for every 128."""
    return values + values // 128 * 4


def _indexed(config: Config, layers: int) -> list[bool]:
    """Say which layers would have an indexer of their own. The others use an earlier one's."""
    for name, own, shared in (("indexer_types", "full", "shared"), ("index_topk_pattern", *"FS")):
        if entries := config.each_layer(name, layers):
            if other := {*entries} - {own, shared}:
                raise _unknown(f"the kind of indexer {min(other)[:80]!r} in {name}")
            return [entry == own for entry in entries]
    nth = config.number("index_topk_freq", default=1)
    first = config.number("index_skip_topk_offset", default=2)
    return [max(place + 1 - first, 0) % nth == 0 for place in range(layers)]

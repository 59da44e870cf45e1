"""From a URL to the kind of server that is there, and what each kind tells of its cache."""

import json
import re
from contextlib import closing
from typing import Any, ClassVar
from urllib.parse import urlencode

from weaver.engines import layers
from weaver.engines.events import Endpoints
from weaver.engines.http import Connection
from weaver.engines.protocol import EngineError
from weaver.engines.server import Server, size, url_and_rank

_DEFAULT_SLOTS = 4
"""Without --parallel, llama.cpp has so many, and they share one pool of KV."""
_WILDCARDS = "*", "0.0.0.0", "::"


class LlamaCppServer(Server):
    """It keeps whole prompts: one in each slot, and more in host memory."""

    kind, title = "llama.cpp", "llama.cpp"
    remedies: ClassVar[dict[str, str]] = {"caching": "--cache-prompt"}

    def __init__(self, connection: Connection, entry: dict[str, Any]) -> None:
        self._status = _status(entry)
        super().__init__(connection, entry)

    def _describe(self) -> None:
        if self._status:  # a router first loads the model, if it has to
            props = self.http.get(f"props?{urlencode({'model': self.model})}", None)
        else:
            props = json.loads(self.http.find("props") or "{}")
        self.version = props.get("build_info")
        self.block_size = 1
        self.window = size(props.get("default_generation_settings", {}).get("n_ctx"))
        pools = _pools(props.get("total_slots", 1), self._status.get("args", []))
        self.cache_tokens = size((self.window or 0) * pools)

    def encode(self, text: str) -> list[int]:
        return self._tokenize({"content": text}, "?autoload=false" if self._status else "")


def _is_unloaded(entry: dict[str, Any]) -> bool:
    """Tell whether a router lists the model, but is not running it."""
    return bool(_status(entry).get("value", "loaded") != "loaded")


def _status(entry: dict[str, Any]) -> dict[str, Any]:
    """Only a router gives one."""
    status = entry.get("status")
    return status if entry.get("owned_by") == "llamacpp" and isinstance(status, dict) else {}


def _pools(slots: int, flags: list[str]) -> int:
    """/props does not say whether the slots share a pool. A router tells each model's flags."""
    if "--kv-unified" in flags:
        return 1
    chosen = "--parallel" in flags and flags[flags.index("--parallel") + 1] != "-1"
    return slots if chosen or slots != _DEFAULT_SLOTS else 1


class VllmServer(Server):
    kind, title = "vllm", "vLLM"
    remedies: ClassVar[dict[str, str]] = {
        "caching": "--enable-prefix-caching",
        "reports": "--enable-prompt-tokens-details",
        "block": "--block-size",
    }

    @property
    def ignores_rank_on_responses(self) -> bool:
        release = re.match(r"0\.(\d+)", self.version or "0.0")
        return release is not None and int(release[1]) < 36

    @staticmethod
    def count_ranks(connection: Connection) -> int:
        return len(_cache_configs(connection))

    @staticmethod
    def event_source(connection: Connection, rank: int) -> Endpoints | None:
        source = json.loads(connection.find("kv_event_sources") or "{}").get(str(rank))
        return (
            Endpoints(source["endpoint"], source.get("replay_endpoint") or "") if source else None
        )

    def _describe(self) -> None:
        configs = _cache_configs(self.http) or [{}]
        labels = configs[0]
        self.ranks = len(configs)
        sizes = {name: int(value) for name, value in labels.items() if value.isdecimal()}
        # Context parallelism, or a hybrid model's other layers, can make the two differ.
        effective = sizes.get("effective_attention_block_size")
        self.block_size = size(effective or sizes.get("block_size"))
        blocks = sizes.get("num_gpu_blocks", 0) // self.ranks * (self.block_size or 0)
        self.cache_tokens = size(sizes.get("kv_cache_size_tokens") or blocks)
        self.caching = {"True": True, "False": False}.get(labels.get("enable_prefix_caching", ""))
        self.layers = layers.from_engine(labels, self.ranks, self.window, self.source)
        if self.layers.get("layers", "full") != "full":  # their states take the same blocks
            self.cache_tokens = size(blocks)
        self.wide_states = labels.get("mamba_ssm_cache_dtype") == "float32"
        version = re.search(r'"version":\s*"([^"]*)"', self.http.find("version"))
        self.version = version[1] if version else None


def _cache_configs(connection: Connection) -> list[dict[str, str]]:
    """Return what vLLM's metrics say of the cache of each data-parallel rank."""
    lines = re.findall(r"^vllm:cache_config_info\{.*", connection.find("metrics"), re.MULTILINE)
    configs = (dict(re.findall(r'\b(\w++)="([^"]*+)"', line)) for line in lines)
    return list({config.get("engine"): config for config in configs}.values())


class SglangServer(Server):
    """Its radix cache is a block cache with blocks of one page."""

    kind, title = "sglang", "SGLang"
    remedies: ClassVar[dict[str, str]] = {
        "caching": "no --disable-radix-cache",
        "reports": "--enable-cache-report",
        "block": "--page-size",
    }

    @staticmethod
    def count_ranks(connection: Connection) -> int:
        return size(_server_info(connection).get("dp_size")) or 0

    @staticmethod
    def event_source(connection: Connection, rank: int) -> Endpoints | None:
        source = _server_info(connection).get("kv_events")
        if not source:
            return None
        return Endpoints(f"tcp://{source['endpoint_host']}:{source['endpoint_port_base'] + rank}")

    def _describe(self) -> None:
        info = _server_info(self.http)
        self.ranks = size(info.get("dp_size")) or 1
        self.version = info.get("version")
        self.block_size = size(info.get("page_size"))
        self.cache_tokens = size(info.get("max_total_num_tokens"))
        self.window = self.window or size(info.get("context_length"))
        if "disable_radix_cache" in info:
            self.caching = not info["disable_radix_cache"]


def published(server: Server, replica: str) -> Endpoints:
    """Ask for the endpoints of a replica, `URL#RANK`, which is of the same kind as `server`."""
    url, rank = url_and_rank(replica)
    with closing(Connection(url)) as connection, connection.explained():
        told = server.event_source(connection, int(rank or 0))
        if told is None:
            raise EngineError(
                f"{connection.name} tells of no KV events; start it with --kv-events-config, or"
                " give their address in kv_events"
            )
        return Endpoints(
            _on_own_host(connection, told.events),
            told.replay and _on_own_host(connection, told.replay),
        )


def _on_own_host(connection: Connection, endpoint: str) -> str:
    """A reply may choose the port. It must not lead weaver to another host, or to a local file."""
    address = re.fullmatch(r"tcp://(.+):(\d{1,5})", endpoint)
    if not address or address[1].strip("[]") not in (*_WILDCARDS, connection.host):
        raise EngineError(
            f"{connection.name} names {endpoint!r:.80} for its KV events, which is not on that"
            " host; if you trust the address, give it in kv_events"
        )
    return f"tcp://{connection.host}:{address[2]}"


def _server_info(connection: Connection) -> dict[str, Any]:
    with connection.explained():
        told = connection.find("server_info") or connection.find("get_server_info") or "{}"
        return dict(json.loads(told))


_OWNERS = {"vllm": VllmServer, "sglang": SglangServer, "llamacpp": LlamaCppServer}


def discover(url: str, model: str | None = None, load: bool = True) -> Server:
    """Open the server, for `model` or else the first that it has loaded.

    Without `load`, a router is not made to load one, which could push another out.
    """
    connection = Connection(url)
    try:
        with connection.explained():
            listed = connection.get(f"{connection.api}/models")["data"]
            served = {entry["id"]: entry for entry in listed}
            if model and model not in served:
                raise EngineError(f"{connection.name} serves {', '.join(served)}, not {model}")
            if not served:
                raise EngineError(f"{connection.name} serves no model")
            entry = served[model] if model else min(served.values(), key=_is_unloaded)
            if _is_unloaded(entry) and not load:
                raise EngineError(f"{connection.name} has not loaded a model yet")
            return _OWNERS.get(entry.get("owned_by"), Server)(connection, entry)
    except BaseException:
        connection.close()
        raise

"""Serves prompts to SGLang's own radix cache, with no model. It runs in a Python that has torch.

Each line of standard input is a job: a page size, a capacity, and prompts as a salt and runs of
[first token, length]. Each line of the file that the one argument names gets, for each of a job's
prompts, its cached tokens and the batch of events that SGLang would publish for it.
"""

import hashlib
import importlib.abc
import importlib.util
import json
import sys
from array import array
from pathlib import Path
from unittest.mock import MagicMock

import msgspec


class Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for the parts of SGLang that need a GPU or a model, which its cache imports."""

    PARTS = "configs", "layers", "hf_transformers", "arg_groups.model_overrides", "server_args"
    NAMES = (*(f"sglang.srt.{part}" for part in PARTS), "sglang.kernels", "torchvision", "triton")

    def find_spec(self, name, path, target=None):
        if name.startswith(self.NAMES):
            return importlib.util.spec_from_loader(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec, __version__="3.0.0")

    def exec_module(self, module): ...


def page_hashes(tokens, length, width, is_bigram, prior, page):
    """In place of an extension that SGLang compiles. No reader of its events can compute these."""
    hashes = []
    for start in range(0, length, page or length):
        prior = hashlib.sha256((prior or b"") + tokens[start:][: page or length].tobytes()).digest()
        hashes.append(prior.hex())
    return hashes if page else hashes[0]


def served(prompts, block_size, cache_tokens):
    from sglang.srt.disaggregation.kv_events import KVEventBatch
    from sglang.srt.mem_cache.base_prefix_cache import EvictParams, InsertParams, MatchPrefixParams
    from sglang.srt.mem_cache.cpp_utils import native_hash
    from sglang.srt.mem_cache.radix_cache import RadixCache, RadixKey

    native_hash._load_native_hash_module = lambda: MagicMock(get_hash=page_hashes)
    allocator = MagicMock(device="cpu")
    cache = RadixCache.create_simulated(False, allocator, block_size, enable_kv_cache_events=True)
    cache.take_events()
    for salt, runs in prompts:
        tokens = array("q", (n for first, length in runs for n in range(first, first + length)))
        match = cache.match_prefix(MatchPrefixParams(key=RadixKey(tokens[:-1], cache_salt=salt)))
        cached, node = match.device_prefix_len, match.last_device_node
        cache.inc_lock_ref(node)
        lacking = cache.total_size() + len(tokens) - cached - cache_tokens
        cache.evict(EvictParams(num_tokens=max(lacking, 0)))
        cache.insert(InsertParams(key=RadixKey(tokens, cache_salt=salt)))
        cache.dec_lock_ref(node)
        yield cached, msgspec.msgpack.encode(KVEventBatch(0.0, cache.take_events())).hex()


if __name__ == "__main__":
    import torch  # noqa: F401

    sys.meta_path.insert(0, Absent())
    found = (json.dumps([*served(**json.loads(line))]) for line in sys.stdin)
    Path(sys.argv[1]).write_text("\n".join(found))

"""A vLLM server."""

import re
import time
from statistics import fmean
from typing import ClassVar

from weaver.engines.protocol import Messages, Usage
from weaver.engines.server import Server, size
from weaver.formats import usage


class VllmServer(Server):
    kind, title = "vllm", "vLLM"
    remedies: ClassVar[dict[str, str]] = {
        "caching": "--enable-prefix-caching",
        "reports": "--enable-prompt-tokens-details",
        "block": "--block-size",
    }

    def likelihood(self, messages: Messages, answer: str) -> float:
        with self._http.explained():
            gold = self._encode(answer)
            prompt = self.tokens(messages) + gold
            body = {"model": self.model, "prompt": prompt, "max_tokens": 1, "prompt_logprobs": 0}
            reply = self._http.post("v1/completions", body)
            places = reply["choices"][0]["prompt_logprobs"][-len(gold) :]
            return fmean(
                place[str(id_)]["logprob"] for place, id_ in zip(places, gold, strict=True)
            )

    def prefill(self, token_ids: list[int], cache_salt: str) -> Usage:
        """Time the first token of a prompt that is given in tokens, with no chat template."""
        body = {"model": self.model, "prompt": token_ids, "max_tokens": 1, "cache_salt": cache_salt}
        start = time.perf_counter()
        reply = self._http.post("v1/completions", body)
        return Usage(*usage.read(reply), time.perf_counter() - start)

    def _describe(self) -> None:
        line = re.search(r"^vllm:cache_config_info\{.*", self._http.find("metrics"), re.MULTILINE)
        labels = dict(re.findall(r'(\w+)="([^"]*)"', line[0] if line else ""))
        sizes = {name: int(value) for name, value in labels.items() if value.isdecimal()}
        self.block_size = size(sizes.get("block_size"))
        blocks = sizes.get("num_gpu_blocks", 0) * (self.block_size or 0)
        self.cache_tokens = size(sizes.get("kv_cache_size_tokens") or blocks)
        self.caching = {"True": True, "False": False}.get(labels.get("enable_prefix_caching", ""))
        version = re.search(r'"version":\s*"([^"]*)"', self._http.find("version"))
        self.version = version[1] if version else None

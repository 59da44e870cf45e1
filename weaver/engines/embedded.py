"""A transformers model with a block prefix cache, so that weaver runs with no server."""

import hashlib
import inspect
import operator
import time
from array import array
from collections.abc import Generator, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
import transformers
from cachetools import FIFOCache
from transformers.cache_utils import DynamicCache, DynamicLayer

from weaver.engines import kvfile
from weaver.engines.protocol import Engine, EngineError, Messages, Usage
from weaver.errors import first_line


class BlockCache:
    """KV goes in and out as one tensor: layers, keys and values, heads, tokens, head size.

    A block's key hashes its tokens with the key of the block before, and the first with the salt.
    Eviction takes the least recently used block, and a prompt's end before its start.
    """

    def __init__(self, capacity: int, block: int) -> None:
        self._block = block
        self.blocks: FIFOCache[bytes, torch.Tensor] = FIFOCache(capacity // block)
        """A block counts as new whenever it is stored again, but not when it is only read."""

    def load(self, ids: Sequence[int], salt: str | None) -> torch.Tensor | None:
        """Return the KV of the longest cached start of `ids`."""
        found = self.find(ids, salt)
        return torch.cat(found, dim=-2) if found else None

    def find(self, ids: Sequence[int], salt: str | None) -> list[torch.Tensor]:
        """Return the same as its blocks, which are not copied."""
        keys = takewhile(self.blocks.__contains__, self._keys(ids, salt))
        return [self.blocks[key] for key in keys]

    def store(self, ids: Sequence[int], salt: str | None, kv: torch.Tensor) -> None:
        keys = list(self._keys(ids, salt))[: int(self.blocks.maxsize)]
        held = [self.blocks.pop(key, None) for key in keys]  # so that making room spares these
        for index, (key, block) in reversed(list(enumerate(zip(keys, held, strict=True)))):
            if block is None:  # a copy, since a view would keep the whole prompt's KV alive
                block = kv.narrow(-2, index * self._block, self._block).clone()
            self.blocks[key] = block

    def _keys(self, ids: Sequence[int], salt: str | None) -> Iterator[bytes]:
        key = hashlib.sha256(ascii(salt).encode()).digest()
        for end in range(self._block, len(ids) + 1, self._block):
            key = hashlib.sha256(key + array("q", ids[end - self._block : end]).tobytes()).digest()
            yield key


class EmbeddedEngine(Engine):
    """Serves one request at a time, on a GPU if there is one.

    The default capacity takes up to 1.5 GB for SmolLM2-135M on a CPU.
    """

    def __init__(self, model: str, *, cache_tokens: int = 32_768, block_size: int = 16) -> None:
        self.kind = "embedded"
        self.model = model
        self.block_size = block_size
        self.cache_tokens = cache_tokens
        self._blocks = BlockCache(cache_tokens, block_size)
        self._device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        # Half precision is slow on most CPUs.
        dtype = torch.float32 if self._device == "cpu" else "auto"
        try:
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model)
            network: Any = transformers.AutoModelForCausalLM.from_pretrained(
                model, dtype=dtype, use_safetensors=True
            )
        except (OSError, ValueError) as error:
            raise EngineError(f"cannot load the model {model}: {first_line(error)}") from error
        if not self.tokenizer.chat_template:
            raise EngineError(f"{model} has no chat template; choose an instruction-tuned model")
        if {*map(type, DynamicCache(config=network.config).layers)} - {DynamicLayer}:
            raise EngineError(f"{model} has layers without full attention; serve it with vLLM")
        self.network = network.to(self._device).eval()
        renamed = "cache" in inspect.signature(network.forward).parameters  # later in 5.x
        self._kv_argument = "cache" if renamed else "past_key_values"
        self.window = network.config.get_text_config().max_position_embeddings
        self._preloaded: tuple[str | None, list[int], torch.Tensor] | None = None
        ends = network.generation_config.eos_token_id
        self.ends = {self.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}

    def count(self, text: str) -> int:
        return len(self.encode(text))

    def tokenize(self, messages: Messages) -> list[int]:
        return self.encode(self.spell(messages))

    def spell(self, messages: Messages) -> str:
        """Return the prompt as the model reads it."""
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(messages), add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template is a program, and can raise what it likes
            raise EngineError(f"{self.model} refused the prompt: {first_line(error)}") from error
        return text

    def prefill(
        self, ids: Sequence[int], cache_salt: str | None = None
    ) -> tuple[torch.Tensor, DynamicCache, int]:
        """Return the logits of the next token, the prompt's KV and how much of it was cached."""
        kv = DynamicCache(config=self.network.config)
        cached = 0
        # The last token is always computed, since its logits are needed.
        held = self._from_preloaded(ids[:-1], cache_salt)
        if held is not None or (held := self._blocks.load(ids[:-1], cache_salt)) is not None:
            cached = held.shape[-2]
            for layer, (keys, values) in enumerate(held):
                kv.update(keys[None], values[None], layer)
        return self.forward(ids[cached:], kv)[0], kv, cached

    def preload(self, messages: Messages, cache_salt: str | None, file: Path | None = None) -> None:
        """Hold one prompt's KV outside the block cache, where nothing evicts it.

        A prompt that starts like it leaves nothing behind: after each question, the cache is this
        prompt again. The KV is read from `file` if that exists, and else written to it.
        """
        ids = self.tokenize(messages)
        self._preloaded = None
        if file is not None and file.exists():
            whole = kvfile.read(file, self._origin(messages)).to(self._device)
        else:
            whole = _stacked(self.prefill(ids, cache_salt)[1])
            if file is not None:
                kvfile.write(file, self._origin(messages), whole)
        self._preloaded = cache_salt, ids, whole

    def stream(
        self, messages: Messages, *, max_tokens: int, cache_salt: str | None = None
    ) -> Generator[str | Usage, None, None]:
        start = time.perf_counter()
        ids = self.tokenize(messages)
        self.check_window(len(ids), max_tokens)
        logits, kv, cached = self.prefill(ids, cache_salt)
        token = int(logits.argmax())
        usage = Usage(len(ids), cached, time.perf_counter() - start)
        answer: list[int] = []
        sent = 0
        try:
            while token not in self.ends:
                answer.append(token)
                # A character that spans tokens waits for its last one.
                text = self.tokenizer.decode(answer, skip_special_tokens=True).rstrip("\ufffd")
                if len(text) > sent:
                    yield text[sent:]
                    sent = len(text)
                if len(answer) >= max_tokens:
                    break
                token = int(self.forward([token], kv).argmax())
        except GeneratorExit:  # the caller left, and the prompt's KV is as good as ever
            self.keep(ids + answer, cache_salt, kv)
            raise
        self.keep(ids + answer, cache_salt, kv)
        yield usage

    def close(self) -> None:
        self._blocks = BlockCache(0, 1)
        self._preloaded = None

    def check_window(self, prompt: int, answer: int) -> None:
        if self.window and prompt + answer > self.window:
            raise EngineError(
                f"the prompt has {prompt:,} tokens and the answer may take {answer:,},"
                f" but the window of {self.model} is {self.window:,}"
            )

    def _from_preloaded(self, ids: Sequence[int], salt: str | None) -> torch.Tensor | None:
        """Return the preloaded KV that `ids` start with, if that is most of it."""
        if self._preloaded is None or self._preloaded[0] != salt:
            return None
        _, held, whole = self._preloaded
        shared = sum(takewhile(bool, map(operator.eq, held, ids)))
        return whole[..., :shared, :] if 2 * shared > len(held) else None

    def _origin(self, messages: Messages) -> kvfile.Origin:
        text = [dict(message) for message in messages]
        return kvfile.Origin.of(kvfile.weights(self.network), text, self.tokenize(messages))

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids

    @torch.no_grad()
    def forward(self, ids: Sequence[int], kv: DynamicCache, last: int = 1) -> torch.Tensor:
        """Return the logits after each of the `last` tokens."""
        tensor = torch.tensor([ids], device=self._device)
        try:
            output = self.network(
                tensor, use_cache=True, logits_to_keep=last, **{self._kv_argument: kv}
            )
        except torch.OutOfMemoryError as error:
            raise EngineError(f"{self.model} ran out of memory on {self._device}") from error
        logits: torch.Tensor = output.logits[0, -last:]
        return logits

    def keep(self, ids: list[int], salt: str | None, kv: DynamicCache) -> None:
        if self._from_preloaded(ids, salt) is None:
            whole = _stacked(kv)
            self._blocks.store(ids[: whole.shape[-2]], salt, whole)


def _stacked(kv: DynamicCache) -> torch.Tensor:
    layers: list[Any] = kv.layers
    return torch.stack([torch.cat([layer.keys, layer.values]) for layer in layers])

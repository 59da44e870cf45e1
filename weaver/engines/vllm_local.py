"""vLLM in this process."""

import itertools
import os
import time
from collections.abc import Generator, Mapping
from typing import Any

from weaver.engines import layers
from weaver.engines.protocol import Engine, EngineError, Messages, Usage
from weaver.errors import first_line, require


class LocalVllm(Engine):
    """Serves one request at a time. `options` go to `vllm.LLM`."""

    def __init__(self, model: str, options: Mapping[str, Any]) -> None:
        # vLLM logs to stdout, where the answer goes.
        os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        self._vllm = require("vllm", "vllm")
        try:
            self.llm = self._vllm.LLM(**{"model": model, "enable_prefix_caching": True, **options})
        except Exception as error:
            raise EngineError(f"vLLM cannot start with {model}: {first_line(error)}") from error
        self._tokenizer = self.llm.get_tokenizer()
        self._numbers = itertools.count()
        cache = self.llm.llm_engine.vllm_config.cache_config
        self.kind = "vllm"
        self.model = model
        self.block_size = cache.block_size
        self.cache_tokens = (cache.num_gpu_blocks or 0) * cache.block_size or None
        self.window = self.llm.llm_engine.vllm_config.model_config.max_model_len
        self.layers = layers.from_engine(cache.metrics_info(), 1, self.window, model)

    def count(self, text: str) -> int:
        return len(self.encode(text))

    def stream(
        self, messages: Messages, *, max_tokens: int, cache_salt: str | None = None
    ) -> Generator[str | Usage, None, None]:
        engine = self.llm.llm_engine
        request = f"weaver-{next(self._numbers)}"
        start = time.perf_counter()
        first = None
        sent = 0
        try:
            ids = self.tokenize(messages)
            prompt = {"prompt_token_ids": ids} | ({"cache_salt": cache_salt} if cache_salt else {})
            sampling = self._vllm.SamplingParams(temperature=0, max_tokens=max_tokens)
            engine.add_request(request, prompt, sampling)
        except Exception as error:
            raise EngineError(f"vLLM refused the prompt: {first_line(error)}") from error
        try:
            while engine.has_unfinished_requests():
                for output in engine.step():
                    first = first or time.perf_counter() - start
                    answer = output.outputs[0].text
                    if len(answer) > sent:
                        yield answer[sent:]
                        sent = len(answer)
                    if output.finished:
                        yield Usage(len(ids), output.num_cached_tokens, first)
        except Exception as error:
            raise EngineError(f"vLLM failed: {first_line(error)}") from error
        finally:
            if engine.has_unfinished_requests():
                engine.abort_request([request])

    def close(self) -> None:
        self.llm.llm_engine.engine_core.shutdown()

    def tokenize(self, messages: Messages) -> list[int]:
        text = self._tokenizer.apply_chat_template(
            list(messages), add_generation_prompt=True, tokenize=False
        )
        return self.encode(text)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

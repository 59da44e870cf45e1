"""Serves the embedded engine on vLLM's routes, with random weights in the shape of an 8B model.

    python -m eval.headline.embedded --port 8000

With it, `python -m eval.headline --clients 1` times first tokens on a GPU that has neither vLLM nor
weights. Random weights write no text, so each answer is made up of common words, and its KV is
computed in one pass. So only the first token's time means anything, and not the rate.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from aiohttp import web

from eval import arguments
from eval.applications.engine import CHAT, Json
from weaver.engines import DEFAULT_MODEL
from weaver.engines.embedded import EmbeddedEngine

LLAMA_8B = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 131_072,
}
CACHE_TOKENS = 400_000
"""In that shape they take 52 GB, which fit beside the weights on a card of 80."""
_WORDS = ["you", "can", "must", "apply", "for", "the", "form", "office", "if", "and", "by", "mail"]


def random_engine(shape: dict[str, Any], tokenizer: str) -> EmbeddedEngine:
    config = transformers.AutoConfig.for_model("llama", **shape)
    models: Any = transformers.AutoModelForCausalLM
    with tempfile.TemporaryDirectory() as folder:
        with torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu"):
            models.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
        return EmbeddedEngine(folder, cache_tokens=CACHE_TOKENS)


def application(engine: EmbeddedEngine) -> web.Application:
    """The model runs on the event loop, so it takes one request at a time."""

    async def models(_: web.Request) -> web.Response:
        entry = {"id": "random", "owned_by": "vllm", "max_model_len": engine.window}
        return web.json_response({"data": [entry]})

    async def metrics(_: web.Request) -> web.Response:
        sizes = f'block_size="{engine.block_size}",kv_cache_size_tokens="{engine.cache_tokens}"'
        return web.Response(text=f"vllm:cache_config_info{{{sizes}}} 1\n")

    async def tokenize(request: web.Request) -> web.Response:
        body = await request.json()
        return web.json_response({"tokens": engine.encode(body["prompt"])})

    async def chat(request: web.Request) -> web.StreamResponse:
        body = await request.json()
        salt = body.get("cache_salt")
        prompt = engine.tokenize(body["messages"])
        logits, kv, cached = engine.prefill(prompt, salt)
        int(logits.argmax())  # this waits for the GPU
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        text = " ".join(random.Random(len(prompt)).choices(_WORDS, k=body["max_tokens"]))
        await response.write(_event({"choices": [{"index": 0, "delta": {"content": text}}]}))

        answer = engine.encode(text)
        logits = engine.forward(answer, kv)
        engine.keep(prompt + answer, salt, kv)
        int(logits.argmax())  # so that the next request waits for none of this
        usage = {"prompt_tokens": len(prompt), "prompt_tokens_details": {"cached_tokens": cached}}
        end = {"index": 0, "delta": {}, "finish_reason": "stop"}
        await response.write(_event({"choices": [end]}))
        await response.write(_event({"choices": [], "usage": usage}))
        await response.write(b"data: [DONE]\n\n")
        return response

    served = web.Application()
    served.add_routes([web.get("/v1/models", models), web.get("/metrics", metrics)])
    served.add_routes([web.post("/tokenize", tokenize), web.post(CHAT, chat)])
    return served


def _event(fields: Json) -> bytes:
    return f"data: {json.dumps(fields)}\n\n".encode()


def serve(args: argparse.Namespace) -> None:
    engine = random_engine(LLAMA_8B | args.shape, args.tokenizer)
    web.run_app(application(engine), host=args.host, port=args.port)


def main(given: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=arguments.positive, default=8000)
    parser.add_argument("--tokenizer", default=DEFAULT_MODEL, help="by default, %(default)s's")
    parser.add_argument("--shape", type=json.loads, default={}, help="other sizes, as JSON")
    arguments.run(parser, serve, given)


if __name__ == "__main__":
    main()

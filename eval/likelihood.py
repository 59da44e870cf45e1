"""How likely an engine finds an answer. Each kind of engine is asked in its own way."""

from statistics import fmean

from weaver.engines.discovery import LlamaCppServer, SglangServer, VllmServer
from weaver.engines.protocol import Engine, EngineError, Messages
from weaver.engines.vllm_local import LocalVllm
from weaver.errors import first_line, require


def likelihood(engine: Engine, messages: Messages, answer: str) -> float:
    """Return the mean log probability of the tokens of `answer`, as the start of the reply."""
    if isinstance(engine, VllmServer | SglangServer | LlamaCppServer):
        with engine.http.explained():
            gold = engine.encode(answer)
            if isinstance(engine, VllmServer):
                return fmean(_vllm(engine, engine.tokens(messages), gold))
            if isinstance(engine, SglangServer):
                return fmean(_sglang(engine, engine.tokens(messages), gold))
            text = engine.http.post("apply-template", {"messages": list(messages)})["prompt"]
            prompt = engine.http.post("tokenize", {"content": text, "add_special": True})["tokens"]
            return fmean(_llamacpp(engine, prompt + gold[:n], id_) for n, id_ in enumerate(gold))
    if isinstance(engine, LocalVllm):
        return fmean(_local_vllm(engine, engine.tokenize(messages), engine.encode(answer)))
    if engine.kind == "embedded":
        return _embedded(engine, messages, answer)
    raise EngineError(f"an engine of the kind {engine.kind} gives no likelihood for an answer")


def _vllm(engine: VllmServer, prompt: list[int], gold: list[int]) -> list[float]:
    body = {"model": engine.model, "prompt": prompt + gold, "max_tokens": 1, "prompt_logprobs": 0}
    places = engine.http.post("v1/completions", body)["choices"][0]["prompt_logprobs"][-len(gold) :]
    return [place[str(id_)]["logprob"] for place, id_ in zip(places, gold, strict=True)]


def _sglang(engine: SglangServer, prompt: list[int], gold: list[int]) -> list[float]:
    body = {
        "input_ids": prompt + gold,
        "sampling_params": {"max_new_tokens": 1, "temperature": 0},
        "return_logprob": True,
        "logprob_start_len": len(prompt) - 1,
    }
    places = engine.http.post("generate", body)["meta_info"]["input_token_logprobs"]
    return [place[0] for place in places[-len(gold) :]]


def _llamacpp(engine: LlamaCppServer, prompt: list[int], token: int) -> float:
    """It scores no prompt, so it is made to write the token."""
    body = {"prompt": prompt, "n_predict": 1, "n_probs": 1, "temperature": 0}
    reply = engine.http.post("completion", body | {"logit_bias": [[token, 1000]]})
    return float(reply["completion_probabilities"][0]["logprob"])


def _local_vllm(engine: LocalVllm, prompt: list[int], gold: list[int]) -> list[float]:
    sampling = require("vllm", "vllm").SamplingParams(max_tokens=1, prompt_logprobs=0)
    try:
        given = [{"prompt_token_ids": prompt + gold}]
        (output,) = engine.llm.generate(given, sampling, use_tqdm=False)
    except Exception as error:
        raise EngineError(f"vLLM refused the prompt: {first_line(error)}") from error
    places = output.prompt_logprobs[-len(gold) :]
    return [place[id_].logprob for place, id_ in zip(places, gold, strict=True)]


def _embedded(engine: Engine, messages: Messages, answer: str) -> float:
    import torch

    from weaver.engines.embedded import EmbeddedEngine

    assert isinstance(engine, EmbeddedEngine)
    prompt, gold = engine.tokenize(messages), engine.encode(answer)
    engine.check_window(len(prompt), len(gold))
    first, kv, _ = engine.prefill(prompt)
    logits = torch.cat([first[None], engine.forward(gold, kv, len(gold))[:-1]])
    return float(logits.float().log_softmax(-1)[range(len(gold)), gold].mean())

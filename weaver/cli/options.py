"""Options that several commands take, and the files and engines that they name."""

import json
from collections.abc import Callable, Mapping
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from weaver import engines
from weaver.engines.protocol import Engine
from weaver.errors import WeaverError
from weaver.rag.passages import MAX_FILE_BYTES
from weaver.replay.readers.forms import ROLES
from weaver.support.encoding import read_text

Command = Callable[..., None]

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Config = Annotated[Path | None, typer.Option(help="A TOML file of settings.")]
Judge = Annotated[
    str | None, typer.Option(help="MODULE:FUNCTION, or a model. [the request's own model]")
]
EngineName = Annotated[
    str, typer.Option("--engine", help="embedded, vllm, a server's URL or a hosted API's name.")
]
Model = Annotated[
    str | None, typer.Option(help=f"A name or folder. [the server's, or {engines.DEFAULT_MODEL}]")
]
VllmOptions = Annotated[
    str | None, typer.Option(help="For --engine vllm: a JSON object of vllm.LLM's arguments.")
]
Encoding = Annotated[
    str | None, typer.Option(help="The encoding of files that are not UTF-8, such as cp949.")
]
TopK = Annotated[int, typer.Option("--top-k", "-k", min=1, help="Passages to retrieve.")]
MaxTokens = Annotated[int, typer.Option(min=1, help="The longest answer.")]


def option(name: str, kind: Any, about: str, default: Any = None, **more: Any) -> Parameter:
    annotation = Annotated[kind | None, typer.Option(help=about, **more)]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _field(role: str, about: str) -> Parameter:
    return option(f"{role}_field", str, about, metavar="PATH", show_default=False)


PLANNING = (
    option("policy", str, "best, greedy, oracle, sorted or retrieval. [best]"),
    option("pin", int, "Top-ranked chunks to keep last. [0]"),
    option("bridge", float, "Cached tokens that may be added for each retrieved one. [0]"),
    option("keep", int, "Chunks past the first so many are spares."),
    option("excerpt", str, "Cut uncached chunks: auto, by risk; or the share to keep. [1]"),
    option("whole", int, "Top-ranked chunks that are never cut. [2; auto: 0]"),
    option("scorer", str, "A cross-encoder that scores the sentences."),
)
CACHE_TOKENS = option("cache_tokens", int, "KV cache size. [400000]")
LAYERS = (
    option("layers", str, "The model's: full, sliding or mamba. [the engine's, or full]"),
    option("sliding_window", int, "Tokens in a sliding window. [128]"),
    option("layer_ratio", int, "Such layers for each full one. [1]"),
    option("retention", str, "vLLM's retention interval for such layers, or all. [0]"),
    option("offload_tokens", int, "KV cache in CPU memory. [0]"),
)
FIELDS = (
    _field("chunks", "Where a row has its chunks, such as result.hits."),
    _field("id", "Where a row has its request's id."),
    _field("chunk_id", "Where a chunk has its id."),
    _field("chunk_text", "Where a chunk has its text."),
    _field("rank", "Where a row for one hit has its rank."),
    _field("session", "Where a row has its conversation's id."),
    _field("scope", "Where a row has its scope or tenant."),
    _field("query", "Where a row has its query, for excerpts."),
)


def takes(*shared: Parameter) -> Callable[[Command], Command]:
    """Add options to a command, which gets their values as keywords. Its own namesakes stay."""

    def extend(command: Any) -> Any:
        written = signature(command)
        own = [each for each in written.parameters.values() if each.kind != each.VAR_KEYWORD]
        added = [each for each in shared if each.name not in written.parameters]
        command.__signature__ = written.replace(parameters=own + added)
        return command

    return extend


def paths_of(given: Mapping[str, Any]) -> dict[str, str | None]:
    """Return the values of the field options, by their roles."""
    return {role: given.get(f"{role}_field") for role in ROLES}


def read_questions(path: Path, encoding: str | None) -> list[str]:
    lines = (line.strip() for line in read_text(path, MAX_FILE_BYTES, encoding).split("\n"))
    if not (questions := [line for line in lines if line]):
        raise WeaverError(f"{path} has no questions")
    return questions


def open_engine(name: str, model: str | None, vllm_options: str | None) -> Engine:
    try:
        parsed = json.loads(vllm_options or "{}")
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise WeaverError("""--vllm-options should be a JSON object: '{"max_model_len": 8192}'""")
    return engines.connect(name, model, parsed)

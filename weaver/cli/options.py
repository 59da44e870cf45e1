"""Options that several commands take."""

import json
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from weaver import engines
from weaver.cli.output import warn
from weaver.engines.protocol import Engine
from weaver.errors import WeaverError
from weaver.rag.passages import MAX_FILE_BYTES
from weaver.replay.readers.forms import ROLES
from weaver.replay.trace import Trace
from weaver.settings import Settings, load
from weaver.support.encoding import read_text

Policy = Annotated[
    str | None, typer.Option(help="best, greedy, oracle, sorted or retrieval. [best]")
]
Pin = Annotated[int | None, typer.Option(help="Top-ranked chunks to keep last. [0]")]
Bridge = Annotated[
    float | None, typer.Option(help="Cached tokens that may be added for each retrieved one. [0]")
]
Keep = Annotated[int | None, typer.Option(help="Chunks past the first so many are spares.")]
Excerpt = Annotated[
    str | None, typer.Option(help="Cut uncached chunks: auto, by risk; or the share to keep. [1]")
]
Whole = Annotated[
    int | None, typer.Option(help="Top-ranked chunks that are never cut. [2; auto: 0]")
]
Scorer = Annotated[str | None, typer.Option(help="A cross-encoder that scores the sentences.")]
Layers = Annotated[
    str | None, typer.Option(help="The model's: full, sliding or mamba. [the engine's, or full]")
]
SlidingWindow = Annotated[int | None, typer.Option(help="Tokens in a sliding window. [128]")]
LayerRatio = Annotated[int | None, typer.Option(help="Such layers for each full one. [1]")]
Retention = Annotated[
    str | None, typer.Option(help="vLLM's retention interval for such layers, or all. [0]")
]
OffloadTokens = Annotated[int | None, typer.Option(help="KV cache in CPU memory. [0]")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Config = Annotated[Path | None, typer.Option(help="A TOML file of settings.")]

TraceFile = Annotated[
    Path, typer.Argument(help="Requests, as JSON, CSV, spans or a TREC run; - is standard input.")
]
Corpus = Annotated[Path | None, typer.Option(help="The chunks' lengths, as JSON or CSV.")]
CacheTokens = Annotated[int | None, typer.Option(help="KV cache size. [400000]")]
BlockSize = Annotated[int | None, typer.Option(help="Tokens in a block. [16]")]
HeadTokens = Annotated[int | None, typer.Option(help="Tokens before the chunks. [64]")]
TailTokens = Annotated[int | None, typer.Option(help="Tokens after the chunks. [48]")]
WindowTokens = Annotated[int | None, typer.Option(help="The model's context window.")]
ChunkTokens = Annotated[
    int, typer.Option(min=1, max=10**9, help="The length of a chunk that has none.")
]


def _path(about: str) -> Any:
    return typer.Option(metavar="PATH", help=about, show_default=False)


ChunksField = Annotated[str | None, _path("Where a row has its chunks, such as result.hits.")]
IdField = Annotated[str | None, _path("Where a row has its request's id.")]
ChunkIdField = Annotated[str | None, _path("Where a chunk has its id.")]
ChunkTextField = Annotated[str | None, _path("Where a chunk has its text.")]
RankField = Annotated[str | None, _path("Where a row for one hit has its rank.")]
SessionField = Annotated[str | None, _path("Where a row has its conversation's id.")]
ScopeField = Annotated[str | None, _path("Where a row has its scope or tenant.")]
QueryField = Annotated[str | None, _path("Where a row has its query, for excerpts.")]
TimeField = Annotated[str | None, _path("Where a row has its time.")]
TimeFormat = Annotated[
    str | None, typer.Option(help="dmy, mdy, ymd, seconds, days or a strptime pattern.")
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


_SHARED = Settings.model_fields.keys() - {"trace"}


def open_trace(given: Mapping[str, Any]) -> Trace:
    """Take a command's arguments by name: those that `plan` and `replay` both have."""
    settings = load(Settings, given["config"], {name: given.get(name) for name in _SHARED})
    if given.get("engine") and settings.url:
        with closing(engines.connect(settings.url)) as server:
            told = server.cache_tokens, server.block_size, server.window
            settings = settings.informed(*told, **server.layers)
    for name in ("sliding_window", "layer_ratio", "retention"):
        if given[name] is not None and settings.layers == "full":
            warn(f"--{name.replace('_', '-')} has no effect here: it needs --layers")
    sizes = given["chunk_tokens"], given["head_tokens"], given["tail_tokens"]
    paths = {role: given[f"{role}_field"] for role in ROLES}
    files = given["trace"], given["corpus"]
    return Trace(*files, settings, *sizes, paths=paths, time_format=given["time_format"])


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

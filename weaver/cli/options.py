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
from weaver.settings import ProxySettings
from weaver.support.encoding import read_text

Command = Callable[..., None]
_KINDS: dict[object, Any] = {int: int, float: float, bool: bool, tuple[str, ...]: list[str]}
"""A setting of any other type is given as text, which the settings' loader parses."""


def _known_encoding(name: str | None) -> str | None:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, UnicodeError):
        raise WeaverError(f"there is no text encoding named {name!r}") from None
    return name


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
    str | None,
    typer.Option(help="For files that are not UTF-8, such as cp949.", callback=_known_encoding),
]
TopK = Annotated[int, typer.Option("--top-k", "-k", min=1, help="Passages to retrieve.")]
MaxTokens = Annotated[int, typer.Option(min=1, help="The longest answer.")]


def option(name: str, kind: Any, about: str, default: Any = None, **more: Any) -> Parameter:
    annotation = Annotated[kind | None, typer.Option(help=about, **more)]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def settings(*names: str) -> list[Parameter]:
    """Return an option for each of those settings, with its own description and default."""
    parameters = []
    for name in names:
        field = ProxySettings.model_fields[name]
        default = f" [{field.default}]".replace(".0]", "]") if field.default else ""
        kind = _KINDS.get(field.annotation, str)
        shown = "<value>" if kind is str else None
        parameters.append(option(name, kind, f"{field.description}{default}", metavar=shown))
    return parameters


def _field(role: str, about: str) -> Parameter:
    return option(f"{role}_field", str, about, metavar="PATH")


PLANNING = settings("policy", "pin", "bridge", "keep", "excerpt", "whole", "scorer")
LAYERS = settings("layers", "sliding_window", "layer_ratio", "retention", "offload_tokens")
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

"""`weaver serve` and `weaver forget`, which operate the proxy."""

import gc
import json
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from weaver.cli import options
from weaver.cli.output import say, warn
from weaver.core.changes import EVERYTHING
from weaver.errors import WeaverError, require
from weaver.proxy import create_app
from weaver.runtime import Runtime
from weaver.settings import STORE_SCHEMES, ProxySettings, Settings, load, misspelt_variables
from weaver.support.faults import logger

_DRAIN_SECONDS = 300
_SWITCH_SECONDS = 0.0005
"""While a thread rewrites a large request, the event loop waits so long at each system call."""
_GROUPS = {
    "Start with these": "upstream auto port host shadow trace verify config help",
    "Where the documents are, if not by --auto": "preset tag split tool",
    "What weaver may change": "layout references relabel excerpt whole scorer keep"
    " public_documents bridge policy pin",
    "Measuring, and standing aside": "judge baseline holdout holdout_seconds off_file log_format",
    "Tenants and workers": "tenant_header strict_tenants store route_header replicas",
    "The engine's cache, if it does not tell": "layers sliding_window layer_ratio retention"
    " offload_tokens",
}


class Grouped(TyperCommand):
    """Its help has the options that most people need first."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = {param.name: param.get_help_record(ctx) for param in self.get_params(ctx)}
        for title, names in _GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([rows[name] for name in names.split()])


@options.takes(*options.PLANNING, *options.LAYERS)
def serve(
    context: typer.Context,
    upstream: Annotated[
        list[str] | None, typer.Option(help="The engine's URL. Repeat it for each replica.")
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65_535, help="0 takes a free one.")] = 8080,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    log_format: Annotated[str | None, typer.Option(help="text or json. [text]")] = None,
    auto: Annotated[
        bool,
        typer.Option("--auto", help="Learn where the documents are, and move them if it pays."),
    ] = False,
    preset: Annotated[
        list[str] | None, typer.Option(help="open-webui, ragflow, anythingllm or none. [all]")
    ] = None,
    tag: Annotated[
        list[str] | None, typer.Option(help="Your chunks' tag: doc, docs/doc, or doc@id if ranked.")
    ] = None,
    split: Annotated[
        list[str] | None,
        typer.Option(
            help="A regular expression for each chunk's start. Its group `label` is a rank."
        ),
    ] = None,
    tool: Annotated[
        list[str] | None, typer.Option(help="A tool whose results are retrieved documents.")
    ] = None,
    layout: Annotated[
        str | None,
        typer.Option(
            help="chunks_first moves documents ahead of the question. append_only also keeps a"
            " chat's documents in their turns. [as_sent]"
        ),
    ] = None,
    public_documents: Annotated[
        bool,
        typer.Option("--public-documents", help="Each key and tenant may read all its documents."),
    ] = False,
    verify: Annotated[
        float | None, typer.Option(help="The share of rewritten requests to check. [0]")
    ] = None,
    judge: options.Judge = None,
    tenant_header: Annotated[
        str | None, typer.Option(help="The header that names the tenant. [X-Tenant-ID]")
    ] = None,
    strict_tenants: Annotated[
        bool, typer.Option("--strict-tenants", help="Salt every request, or refuse it.")
    ] = False,
    store: Annotated[str | None, typer.Option(help="A Valkey or Redis URL, or a file.")] = None,
    route_header: Annotated[
        str | None, typer.Option(help="The header by which a router upstream pins a request.")
    ] = None,
    replicas: Annotated[
        str | None,
        typer.Option(help="The values of --route-header: a count, or a list with commas."),
    ] = None,
    references: Annotated[
        bool | None,
        typer.Option(
            "--references/--no-references", help="Shorten a chunk that is in the history."
        ),
    ] = None,
    relabel: Annotated[
        bool | None,
        typer.Option("--relabel/--no-relabel", help="Reorder numbered chunks, under new labels."),
    ] = None,
    shadow: Annotated[bool, typer.Option("--shadow", help="Change no prompt.")] = False,
    baseline: Annotated[
        bool | None, typer.Option("--baseline/--no-baseline", help="Count what is saved. [on]")
    ] = None,
    holdout: Annotated[
        float | None, typer.Option(help="The share of the time to stand aside, for comparison. [0]")
    ] = None,
    holdout_seconds: Annotated[
        float | None, typer.Option(help="The length of a holdout's windows. [3600]")
    ] = None,
    off_file: Annotated[
        Path | None, typer.Option(help="Stand aside while a file exists at this path.")
    ] = None,
    trace: Annotated[Path | None, typer.Option(help="A file to append requests to.")] = None,
    config: options.Config = None,
    **shared: Any,
) -> None:
    """Run a proxy that reorders the chunks in the prompts that pass through it."""
    given = _typed(context, locals() | shared)
    uvicorn = require("uvicorn", "proxy")
    for message in misspelt_variables():  # since WEAVER_SHADOW_MODE would run live
        raise WeaverError(message)
    settings = load(ProxySettings, config, given)
    _start_log(as_json=settings.log_format == "json")
    with _listen(settings.host, settings.port) as listener:
        address, port = listener.getsockname()[:2]
        own = f"http://{address}:{port}", f"http://localhost:{port}"
        if any(url.rstrip("/").removesuffix("/v1") in own for url in settings.upstream):
            raise WeaverError("--upstream is the proxy's own address; choose another --port")
        application = create_app(**given)
        quiet = {"log_config": None, "log_level": "warning", "access_log": False}
        quiet |= {"server_header": False, "proxy_headers": False, "ws": "none"}
        server = uvicorn.Config(application, timeout_graceful_shutdown=_DRAIN_SECONDS, **quiet)
        logger.info(_opening(settings, application.state.runtime))
        tell = logger.info if settings.log_format == "json" else warn
        tell(f"Serving http://{f'[{address}]' if ':' in address else address}:{port}/v1")
        _forget_at_signal(application.state.forget)
        gc.freeze()  # else each full collection walks every module, while requests wait
        sys.setswitchinterval(_SWITCH_SECONDS)
        uvicorn.Server(server).run([listener])


def forget(
    store: Annotated[str | None, typer.Option(help="The workers' Valkey or Redis URL.")] = None,
    config: options.Config = None,
) -> None:
    """Remove the documents that any worker keeps, for chats or for bridges."""
    given = load(Settings, config, {"store": store})
    if not given.store.startswith(STORE_SCHEMES):
        raise WeaverError(
            "forget needs the workers' --store, on Valkey or Redis. With none, send SIGUSR1 to each"
            " `weaver serve`, or create the off file"
        )
    runtime = Runtime(Settings(store=given.store, salt_key=given.salt_key))
    with closing(runtime):
        runtime.planner.forget(EVERYTHING)
    if not runtime.store.has_sent_forgets:
        raise WeaverError("the store did not take the forget")
    say("Every worker on that store has been told to forget.")


class _Lines(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = super().format(record)
        if not self._as_json:
            return f"{time} {record.levelname} {message}"
        line = {"time": time, "level": record.levelname, "logger": record.name, "message": message}
        return json.dumps(line)


def _start_log(as_json: bool) -> None:
    """This covers uvicorn's lines and Python's warnings too."""
    for handler in logging.getLogger().handlers:
        if type(handler) is logging.StreamHandler:
            handler.setFormatter(_Lines(as_json))
    logging.captureWarnings(True)
    logger.setLevel(logging.INFO)


def _typed(context: typer.Context, values: dict[str, Any]) -> dict[str, Any]:
    """An option that is not on the command line leaves its variable and the file to count."""
    sources = {name: context.get_parameter_source(name) for name in values}
    names = [name for name, source in sources.items() if source and source.name != "DEFAULT"]
    return {name: values[name] for name in names if values[name] not in ("", [])}


def _opening(settings: ProxySettings, runtime: Runtime) -> str:
    """Say which weaver stands before which engine, and what it will do."""
    server = runtime.lookup.server
    engine = f"{server.title} {server.version or ''}".strip() if server else "an unknown engine"
    steps = {
        "learn where the documents are": settings.auto,
        "reorder documents": True,
        "give them labels of its own": settings.relabels,
        "move them ahead where that pays": settings.moves,
        "keep them in a chat's turns": settings.appends,
        "shorten repeats": settings.shortens,
        "bridge": runtime.settings.bridge > 0,
        "cut excerpts": settings.cuts,
        f"check {100 * settings.verify:g}% of the answers": settings.verify > 0,
    }
    does = "change no prompt" if settings.shadow else ", ".join(filter(steps.get, steps))
    return f"weaver {metadata.version('rag-weaver')}, in front of {engine}. It will {does}."


def _forget_at_signal(action: Callable[[], None]) -> None:
    """A thread does it, since the signal may come while the main one holds a lock."""
    if sys.platform != "win32":
        signal.signal(signal.SIGUSR1, lambda *_: threading.Thread(target=action).start())


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise WeaverError(f"cannot listen on {host}, port {port}: {cause}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener

"""`weaver forget`."""

from contextlib import closing
from typing import Annotated

import typer

from weaver.cli import options
from weaver.cli.output import say
from weaver.core.changes import EVERYTHING
from weaver.errors import WeaverError
from weaver.runtime import Runtime
from weaver.settings import STORE_SCHEMES, Settings, load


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

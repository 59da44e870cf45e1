"""The `weaver` command. A command imports what is heavy only when it runs."""

import logging
import os
import sys
from importlib import metadata
from typing import Annotated

import typer

from weaver.cli.ask import ask
from weaver.cli.demo import demo
from weaver.cli.doctor import doctor
from weaver.cli.output import say, warn
from weaver.cli.quality import quality
from weaver.cli.replay import plan, replay
from weaver.cli.serve import Grouped, forget, serve
from weaver.cli.size import calibrate, size
from weaver.errors import WeaverError

app = typer.Typer(
    help="Order retrieved chunks to match what an LLM engine's prefix cache already holds.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo, ask, replay, quality, serve, forget, plan, size, calibrate, doctor):
    app.command(cls=Grouped if command is serve else None)(command)


def _version(is_asked: bool) -> None:
    if is_asked:
        say(f"weaver {metadata.version('rag-weaver')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run a command. A user's mistake is one line on stderr and exit status 2."""
    logging.basicConfig(format="%(message)s")
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="weaver", standalone_mode=False)
        sys.stdout.flush()
    except WeaverError as error:
        warn(f"weaver: {error}")
        status = 2
    except typer.Abort:
        status = 130
    except BrokenPipeError:  # as with `| head`; the interpreter must not flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except OSError as error:  # such as a full disk
        warn(f"weaver: {error}")
        status = 2
    except Exception as error:
        if not hasattr(error, "format_message"):  # typer does not export its usage errors' base
            raise
        warn(f"weaver: {error.format_message()} (see --help)")
        status = 2
    sys.exit(status)

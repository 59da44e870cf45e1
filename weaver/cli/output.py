"""Writing to a terminal: data on stdout, all else on stderr, and users' text only as text."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Drop control characters, which a terminal would obey, and replace what it cannot show."""
    encoding = sys.stdout.encoding or "utf-8"
    return _CONTROL.sub("", text).encode(encoding, "replace").decode(encoding)


def say(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, flush=True)


def warn(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def show(text: str, bold: bool = False) -> None:
    """Wrap it to the terminal's width, which `say` does not."""
    Console().print(Text(printable(text), "bold" if bold else ""))


def show_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], chosen: str = "", of_texts: bool = False
) -> None:
    """The row named `chosen` is bold. Figures stand to the right, unless it is one `of_texts`."""
    first, *others = (Text(printable(name)) for name in header)
    table = Table(Column(first), box=box.SIMPLE_HEAD, show_edge=False, leading=of_texts)
    for name in others:
        table.add_column(name, justify="left" if of_texts else "right")
    for row in rows:
        cells = (Text(printable(cell)) for cell in row)
        table.add_row(*cells, style="bold" if chosen and row[0] == chosen else None)
    Console().print(table)


def progress(transient: bool = False) -> Progress:
    """A `transient` bar goes when it is done, and shows only on a terminal."""
    return Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
        transient=transient,
        disable=transient and not sys.stderr.isatty(),
    )


def quiet_models() -> None:
    """Turn off the model libraries' own notes and loading bars, unless the user wants them."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def embedding_bar(batches: Sequence[Any]) -> Iterator[Any]:
    with progress() as bar:
        task = bar.add_task("Embedding passages", total=sum(map(len, batches)))
        for batch in batches:
            yield batch
            bar.advance(task, len(batch))

"""From a file of any supported form to rows. docs/reference/traces.md has the forms."""

import re
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

from weaver.errors import WeaverError
from weaver.replay.readers import fields, jsons, table
from weaver.replay.readers.fields import Row
from weaver.replay.readers.forms import Form
from weaver.replay.readers.source import LOOKAHEAD, Line, Notes, Source, cleaned

__all__ = ["Notes", "Row", "rows", "written_rows"]

TITLE_LINES = 50
"""How far down the data may start."""

_JSON = re.compile(r'\0+$|\{\s*(["\'}]|$)|\[\s*([\[\]{"]|-?\d+\s*(,|\]$)|$)')


def rows(path: Path, notes: Notes | None = None) -> Iterator[Row]:
    """Yield a file's rows by plain names, without the fields that have no value."""
    for place, row in written_rows(path, Notes() if notes is None else notes, Form()):
        yield place, {name: value for name, value in fields.named(row).items() if value is not None}


def written_rows(path: Path, notes: Notes, form: Form) -> Iterator[Row]:
    """Yield a file's rows, one at a time. Its content tells its form, and "-" is standard input."""
    source = Source(path, notes)
    with closing(source.lines()) as lines:
        try:
            yield from _reader(source, form, lines)
        except MemoryError:  # tiny JSON values take some 25 times their text's size
            raise WeaverError(
                f"{source.name} has a row for which there is too little memory"
            ) from None


def _reader(source: Source, form: Form, lines: Iterator[Line]) -> Iterator[Row]:
    top = _top(lines)
    starts = (i for i, (_, line) in enumerate(top) if _starts_data(cleaned(line)))
    start = next(starts, None)
    header = table.find_header(top[:start], form)
    if header and (start is None or len(header.names) > 1):  # else it is a one-word title
        return table.rows(source, header, form, chain(iter(top[header.line + 1 :]), lines))
    titles = [(number, source.checked(number, text)) for number, text in top[:start]]
    titles = [(number, text) for number, text in titles if cleaned(text)]
    if start is None and not titles:
        rest = (line for line in lines if cleaned(line[1]))
        if (first := next(rest, None)) is None:
            raise WeaverError(f"{source.name} is empty")
        top = [first]
        start = 0
    for number, text in titles:
        if start is None or "}" in text or "{" in text:
            raise WeaverError(
                f"{source.place(number)}: not valid JSON or a TREC run, and no table's header"
                " follows; a header names a column such as chunks or chunk_id, or one that"
                " --chunks-field or --chunk-id-field gives"
            )
        source.notes.add("title", f"{source.place(number)} was taken for a title")
    top = top[start:]
    data = chain(iter(top), lines)
    opening = cleaned(top[0][1])
    if table.TREC_LINE.match(opening) and not _JSON.match(opening):
        return table.trec_rows(source, data)
    return jsons.rows(source, form, data, jsons.is_lines(top))


def _top(lines: Iterator[Line]) -> list[Line]:
    """Take the lines that tell the form. Two that are not blank are needed, however long."""
    top = []
    size = 0
    filled = 0
    for line in lines:
        top.append(line)
        size += len(line[1])
        filled += not line[1].isspace()
        if len(top) == TITLE_LINES or size > LOOKAHEAD * (1 if filled > 1 else 8):
            break
        if not line[1].endswith("\n"):  # the last line, or the start of a very long one
            break
    return top


def _starts_data(line: str) -> bool:
    return bool(_JSON.match(line) or table.TREC_LINE.match(line))

"""From a file of any supported form to rows. docs/reference/traces.md has the forms."""

import re
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path

from weaver.errors import WeaverError
from weaver.replay.readers import jsons, table
from weaver.replay.readers.fields import Row
from weaver.replay.readers.source import Notes, Source, cleaned

__all__ = ["Notes", "Row", "rows"]

TITLE_LINES = 50
"""How far down the data may start."""

_JSON = re.compile(r'\0+$|\{\s*(["\'}]|$)|\[\s*([\[\]{"]|-?\d+\s*(,|\]$)|$)')


def rows(path: Path, notes: Notes | None = None) -> Iterator[Row]:
    """Yield a file's rows, one at a time. Its content tells its form, and "-" is standard input."""
    source = Source(path, Notes() if notes is None else notes)
    with closing(source.lines()) as lines:
        top = []
        for line in islice(lines, TITLE_LINES):
            top.append(line)
            if not line[1].endswith("\n"):  # the last line, or the start of a very long one
                break
        start = next((i for i, (_, text) in enumerate(top) if _JSON.match(cleaned(text))), None)
        header = table.find_header(top[:start])
        if header and (start is None or len(header.names) > 1):  # else it is a one-word title
            yield from table.rows(source, header, chain(top[header.line + 1 :], lines))
            return
        titles = [(number, source.checked(number, text)) for number, text in top[:start]]
        titles = [(number, text) for number, text in titles if cleaned(text)]
        if start is None and not titles:
            rest = (line for line in lines if cleaned(line[1]))
            if (first := next(rest, None)) is None:
                raise WeaverError(f"{source.name} is empty")
            top, start = [first], 0
        for number, text in titles:
            if start is None or "}" in text or "{" in text:
                raise WeaverError(
                    f"{source.place(number)}: not valid JSON, and no table's header follows;"
                    " a header names a column such as chunks or chunk_id"
                )
            source.notes.add("title", f"{source.place(number)} was taken for a title")
        yield from jsons.rows(source, top[start:], lines)

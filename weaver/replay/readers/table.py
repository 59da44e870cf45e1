"""Tables: CSV and TSV, as spreadsheets, databases and data frames write them, and TREC runs."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from weaver.errors import WeaverError
from weaver.replay.readers import fields, hints
from weaver.replay.readers.forms import STANDARD, Form
from weaver.replay.readers.source import LOOKAHEAD, MAX_LINE, Line, Source, cleaned, is_utf8

# Beside "chunk_ids", a column "chunks" is a count.
_LISTS = sorted(fields.CHUNKS, key=lambda name: "ids" not in name[1:])
_ONE = (*fields.ID, *fields.TEXT)
_KNOWN = {*_LISTS, *_ONE, *fields.REQUEST, *fields.TOKENS, *fields.RANK}
_KNOWN |= {*fields.SCOPE, *fields.SESSION, *fields.TIME, "spanid", "contextspanid", "spankind"}
_KNOWN |= {fields.plain(name) for paths in STANDARD for name in paths.values()}
_KNOWN |= {f"{a}{b}retrievaldocuments" for a in ("", "attributes") for b in ("", "genai")}
_NUMBERED = re.compile(r"(?:chunk|doc|document|passage|hit|rank)(?:id)?(\d{1,5})(?:id)?")
_WHOLE = re.compile(r"(?<=^\d)(\d*)\.0$")  # a data frame's way to write 7, in a column with gaps
_EMPTY = {"", "NULL", "null", "\\N", "nan", "NaN", "NA", "N/A", "None"}
_TOTALS = ("total", "totals", "grandtotal", "sum")
_SAMPLE = 1000

_TREC_COLUMNS = ("qid", "iteration", "docid", "rank", "score", "run")
TREC_LINE = re.compile(
    r"\S++\s++(?:[Qq]0\s++\S++\s++\d++\s|0\s++\S++\s++\d++\s++-?\d*+\.\d\S*+\s++\S)"
)


class Header(NamedTuple):
    line: int  # among the first lines, from 0
    delimiter: str
    names: list[str]  # as they are written


def find_header(top: list[Line], form: Form) -> Header | None:
    """Choose the line and the delimiter that give the most names of fields."""
    best = None
    most = 0
    wanted = _KNOWN.union(*(path.words for path in form.values())) - {""}
    for index, (_, line) in enumerate(top):
        if len(line) >= 1 << 16 or "\0" in line or cleaned(line).startswith("{"):
            continue
        for delimiter in ",\t;|":
            parts = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = list(map(fields.plain, parts))
            # Numbered columns count as one name, since a row's ids can look like them.
            known = len(wanted.intersection(names)) + any(map(_NUMBERED.fullmatch, names))
            if known > most:
                best = Header(index, delimiter, list(map(cleaned, parts)))
                most = known
    return best


def rows(source: Source, header: Header, form: Form, lines: Iterator[Line]) -> Iterator[fields.Row]:
    names = {fields.plain(name): name for name in header.names}
    numbered = sorted((int(m[1]), names[m[0]]) for n in names if (m := _NUMBERED.fullmatch(n)))
    columns = [names[name] for name in _list_columns({*names}, form)]
    column = columns[0] if columns else None
    if "chunks" in form or "rank" in form or form.names_a_chunk:
        numbered = []
    records = _records(source, header, lines, bool(numbered), column)
    if column is None:
        for place, row in records:
            if numbered:
                row["chunks"] = [_WHOLE.sub(r"\1", row[n]) for _, n in numbered if row[n]]
            yield place, row
        return
    sample = _sample(records)
    some = [row[column] or "" for _, row in sample]
    separator = fields.list_separator(some)
    if separator is None and any(" " in cell and cell[0] not in "[({" for cell in some):
        source.notes.add("spaces", f"In {source.name}, the lists of chunks were split at spaces")
    if "chunks" not in form and fields.plain(column) != "chunks":
        columns += [written for name, written in names.items() if hints.is_reranked(name)]
        _check_rivals(source, sample, columns, separator)
    sizes = [names[name] for name in fields.TOKENS if name in names]
    records = chain(iter(sample), records)
    del sample, some
    for place, row in records:
        if row[column] is None and fields.plain(next(iter(row.values())) or "") in _TOTALS:
            source.notes.add("totals", f"{place} is a row of totals, and was left out")
            continue
        for name in (column, *(name for name in sizes if row[name])):
            row[name] = fields.as_list(row[name] or "", separator, place)
        yield place, row


def _list_columns(names: set[str], form: Form) -> list[str]:
    """Return the columns that may hold a list of chunks: none, if a row is one hit."""
    if "chunks" in form:
        return [name for name in names if name == form["chunks"].name]
    own = {form[role].name for role in ("chunk_id", "chunk_text") if role in form} - {"id"}
    ranked = names & {*fields.CHUNK_ID} and names & {*fields.RANK}
    return [] if ranked or "rank" in form or names & own else [n for n in _LISTS if n in names]


def _sample(records: Iterator[fields.Row]) -> list[fields.Row]:
    sample = []
    size = 0
    for place, row in records:
        sample.append((place, row))
        size += sum(map(len, filter(None, row.values())))
        if len(sample) == _SAMPLE or size > 4 * LOOKAHEAD:
            break
    return sample


def _check_rivals(
    source: Source, sample: list[fields.Row], columns: list[str], separator: str | None
) -> None:
    if len(columns) < 2:
        return
    for place, row in sample:
        found: dict[str, Any] = {}
        for name in columns:
            cell = row[name] or ""
            if cell[:1] in ("[", "(", "{") or (separator or " ") in cell:  # not a count, or a flag
                with suppress(WeaverError):
                    found[name] = fields.as_list(cell, separator, place)
        if columns[0] in found:
            hints.check_rivals(columns[0], found, place, source.notes)


def _records(
    source: Source, header: Header, lines: Iterator[Line], ragged: bool, column: str | None
) -> Iterator[fields.Row]:
    """Yield each row's cells by name. An empty cell is None."""
    names = header.names
    start = 0
    end = 0
    size = 0
    closed = True

    def feed() -> Iterator[str]:
        nonlocal start, end, size, closed
        for number, line in lines:
            start = start or number
            end = number
            size += len(line)
            closed = line[-1] == "\n"
            if size > MAX_LINE:
                raise source.too_long(start)
            if not closed and not is_utf8(line[-4:]) and is_utf8(line.rstrip("\0")[:-3]):
                source.torn(number)  # in the middle of a character
                return
            yield source.checked(number, line).lstrip("\ufeff").rstrip("\x1a")

    csv.field_size_limit(MAX_LINE)
    plain = list(map(fields.plain, names))
    needed = (name and (column or name not in _LISTS) for name in plain)
    width = max((i for i, need in enumerate(needed, 1) if need), default=1)
    blank = dict.fromkeys(name for name, usual in zip(names, plain, strict=True) if usual)
    try:
        for raw in csv.reader(
            feed(), delimiter=header.delimiter, skipinitialspace=True, strict=True
        ):
            number = start
            start = 0
            size = 0
            row = list(map(str.strip, raw))
            if not cleaned("".join(row)).strip("-:") or (
                fields.plain(row[0]) == plain[0] and list(map(fields.plain, row)) == plain
            ):
                continue
            if any(row[len(names) :]) and names[-1] == column:  # a list that was not quoted
                row[len(names) - 1 :] = [header.delimiter.join(row[len(names) - 1 :])]
            if any(row[len(names) :]) or (len(row) < width and not ragged):
                if closed or len(row) > width:
                    raise WeaverError(
                        f"{source.place(number)}: {len(row)} fields, where the header has {width}"
                    )
                source.torn(number)
            else:
                pairs = zip(names, row, strict=False)
                filled = {name: cell for name, cell in pairs if name and cell not in _EMPTY}
                yield source.place(number), blank | filled
    except csv.Error as error:
        if closed or end > start or "end of data" not in str(error):
            raise WeaverError(f"{source.place(start)}: a quote is out of place ({error})") from None
        source.torn(start)


def trec_rows(source: Source, lines: Iterator[Line]) -> Iterator[fields.Row]:
    """A TREC run has a line for each hit, and no header."""
    for number, line in lines:
        text = cleaned(source.checked(number, line))
        cells = text.split(None, len(_TREC_COLUMNS) - 1)
        if not cells or (text[0] == "#" and not TREC_LINE.match(text)):
            continue
        if len(cells) >= len(_TREC_COLUMNS) - 1:  # the run's name is not needed
            yield source.place(number), dict(zip(_TREC_COLUMNS, cells, strict=False))
        elif line.endswith("\n"):
            told = f"{len(cells)} fields, where a TREC run has {' '.join(_TREC_COLUMNS)}"
            raise WeaverError(f"{source.place(number)}: {told}")
        else:
            source.torn(number)

"""From a file's rows to one row for each request, with "chunks" and "time" settled."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path

from weaver.errors import WeaverError
from weaver.replay.readers import fields, hints, spans, written_rows
from weaver.replay.readers.fields import Fields, Row, Written, decoded, first, plain
from weaver.replay.readers.forms import Form
from weaver.replay.readers.source import Notes, spool
from weaver.replay.readers.times import Times
from weaver.telemetry.trace import MAX_CHUNKS

_NAMES_A_CHUNK = (*fields.CHUNK_ID, *fields.DOCUMENT_ID, *fields.TEXT)
_OWN = (*_NAMES_A_CHUNK, *fields.PART, *fields.TOKENS)
_SHARED = (
    *fields.QUESTION,
    *fields.ANSWERS,
    *fields.SCOPE,
    *fields.SESSION,
    "time",
    "prefix",
    "headtokens",
    "tailtokens",
)
MAX_TEXT = 80_000_000
"""Characters in the hits of one request."""
_COUNTED = 100_000
"""Requests whose hits are counted as they are read, so that one with too many is refused early."""


class Requests:
    """The options, and else the first row, tell what a row stands for."""

    def __init__(self, path: Path, form: Form, times: Times, notes: Notes) -> None:
        self._path = path
        self._form = form
        self._times = times
        self._notes = notes
        self.remedy = ""
        """The options to try, if the first row was misread."""
        self.time_options: list[str] = []

    def __iter__(self) -> Iterator[Row]:
        rest = written_rows(self._path, self._notes, self._form)
        if (top := next(rest, None)) is None:
            return rest
        place, written = top
        self.remedy = hints.for_row(written)
        self.time_options = hints.for_time(written)
        every = chain(iter([top]), rest)
        form = self._form
        row = fields.named(written)
        if "chunks" in form or (isinstance(fields.chunks(row), list) and "rank" not in form):
            return self._listed(every)
        form = form.completed(row)
        if not (form.names_a_chunk or "rank" in form):
            if spans.is_span(row):
                return spans.requests(every, self._times, self._notes)
            if not _is_hit(row):
                return self._listed(every)
            if first(row, (*fields.CHUNK_ID, *fields.DOCUMENT_ID, *fields.RANK)) is None:
                self._check_text(written, place)
        return gather_hits(self._read(every, form), form, self._notes)

    def _check_text(self, written: Fields, place: str) -> None:
        """A row's only sign of being a hit is a text, which may be a question or an answer."""
        if hints.holds_chunks(written):
            text = next((name for name in written if plain(name) in fields.TEXT), "PATH")
            raise WeaverError(
                f"{place}: this row could be a request or one hit; {self.remedy},"
                f" or {hints.option('chunk-text', text)} if it is a hit"
            )

    def _listed(self, every: Iterator[Row]) -> Iterator[Row]:
        path = self._form.get("chunks")
        for place, written, row in self._read(every, self._form):
            if path is None:
                row["chunks"] = hints.choose_list(written, row, place, self._notes)
            elif (found := decoded(path.find(written))) is None:
                self._notes.add("skipped", f"{place} has nothing at {path}, and was left out")
                continue
            elif isinstance(found, list):
                row["chunks"] = found
            else:
                raise WeaverError(f"{place}: {path} is not a list; {hints.for_row(written)}")
            if "id" in self._form:
                row["id"] = row["requestid"]
            yield place, row

    def _read(self, every: Iterator[Row], form: Form) -> Iterator[Written]:
        for place, written in every:
            row = form.request(written)
            value = first(row, fields.TIME)
            column = ""
            if "time" in form:
                column = form["time"].text
            elif value is not None:
                column = next(
                    n for n, v in written.items() if v is value and plain(n) in fields.TIME
                )
                if isinstance(day := row.get("date"), str) and fields.is_time_of_day(value):
                    value = f"{day} {value}"
            row["time"] = self._times.read(value, column, place)
            yield place, written, row


@dataclass(slots=True)
class Hit:
    """A chunk that has a line of its own."""

    place: str
    fields: Fields


def _is_hit(row: Fields) -> bool:
    ranked = first(row, fields.RANK) is not None and first(row, fields.CHUNK_ID) is not None
    if row.get("chunks") is not None and not ranked:  # else it is a count
        return False
    has_request = first(row, fields.REQUEST) is not None
    return first(row, _NAMES_A_CHUNK) is not None or (has_request and "rank" in row)


def gather_hits(rows: Iterator[Written], form: Form, notes: Notes) -> Iterator[Row]:
    """Make one row for each request from one for each hit.

    A request stands where its first hit does. Its hits go by rank, or else as they stand.
    """
    with spool("CREATE TABLE hits (request, rank, hit)") as database:
        database.executemany("INSERT INTO hits VALUES (?, ?, ?)", _hits(rows, form))
        database.execute(  # the sorter would hold many texts at once, so it gets none
            "CREATE TABLE sorted AS SELECT min(rowid) OVER (PARTITION BY request) AS start,"
            " rowid AS at FROM hits ORDER BY start, rank, rowid"
        )
        ordered = database.execute(
            "SELECT start, rank, hit FROM sorted CROSS JOIN hits ON hits.rowid = at"
            " ORDER BY sorted.rowid"
        )
        for _, group in groupby(ordered, itemgetter(0)):
            chunks = []
            ranks = []
            size = 0
            for _, rank, hit in group:
                ranks += [] if rank is None else [rank]
                place, request, chunk = json.loads(hit)
                chunks += [Hit(place, chunk)] if chunk else []
                size += sum(len(v) for v in (chunk or {}).values() if isinstance(v, str))
                if len(chunks) > MAX_CHUNKS or size > MAX_TEXT:
                    raise _too_large(place)
            if len(set(ranks)) < len(ranks) or (len(ranks) == 1 and ranks[0] > 1):
                told = "a request repeats a rank, or lacks its first; --id-field names the requests"
                notes.add("ranks", f"{place}: {told}")
            elif 0 < len(ranks) < len(chunks):
                notes.add("unranked", f"{place}: a request's hits with no rank were put first")
            elif len(ranks) > len(chunks):
                told = "a request has a rank with no chunk; --chunk-id-field says where that is"
                notes.add("unnamed", f"{place}: {told}")
            yield place, {**request, "chunks": chunks}


def _hits(rows: Iterator[Written], form: Form) -> Iterator[tuple[str, int | None, str]]:
    run = -1
    asked = None
    marks = set[int]()
    id_is_chunks = None
    counts = Counter[int]()
    for place, written, row in rows:
        rank = first(row, fields.RANK)
        if rank is not None:
            rank = fields.count(rank, "the rank", place, "; --rank-field says where it is")
        request = {name: row[name] for name in _SHARED if row.get(name) is not None}
        id_ = first(row, fields.REQUEST_ID)
        question = first(row, fields.QUESTION)
        if id_is_chunks is None:  # a plain "id" is the request's only if nothing else names that
            taken = "id" in form or ("chunk_id" in form and form["chunk_id"].name == "id")
            id_is_chunks = taken or id_ is not None or question is not None
        chunk = {name: row[name] for name in _OWN if row.get(name) is not None}
        if not id_is_chunks:
            id_ = row.get("id")
        elif "id" in row and first(chunk, fields.CHUNK_ID + fields.DOCUMENT_ID) is None:
            chunk["id"] = row["id"]
        chunk = form.chunk(written, chunk)
        naming = first(chunk, ("id", *_NAMES_A_CHUNK))
        if id_ is not None:
            request["id"] = id_ = fields.label(id_, place, "--id-field")
            key = ascii((str(id_), first(row, fields.SCOPE), first(row, fields.SESSION)))
        elif question is not None and "id" not in form:  # it may be asked again, so only runs count
            this = question, first(row, fields.SESSION)
            mark = hash(ascii(chunk)) if rank is None else rank
            if this != asked or mark in marks:
                run += 1
                asked = this
                marks = set()
            marks.add(mark)
            key = str(run)
        else:
            raise WeaverError(
                f"{place}: a row for one hit needs a request_id or a query, or the field that"
                f" --id-field names. {hints.columns(written)}"
            )
        if naming is None and first(chunk, fields.TOKENS):
            raise WeaverError(f"{place}: a row has tokens but no chunk; remove any row of totals")
        if len(counts) > _COUNTED:
            counts.clear()
        counts[hash(key)] += naming is not None
        if counts[hash(key)] > MAX_CHUNKS:
            raise _too_large(place)
        yield key, rank, json.dumps([place, request, None if naming is None else chunk])


def _too_large(place: str) -> WeaverError:
    return WeaverError(
        f"{place}: one request has more than the limit of {MAX_CHUNKS:,} chunks or {MAX_TEXT:,}"
        " characters; if these are several requests, --id-field names what tells them apart"
    )

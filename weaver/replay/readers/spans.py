"""OpenTelemetry spans in OpenInference's form: from OTLP, the SDK's console exporter or Phoenix."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from weaver.errors import WeaverError
from weaver.replay.readers import fields
from weaver.replay.readers.fields import Fields, Row, first
from weaver.replay.readers.source import Notes
from weaver.replay.readers.spool import spool

_MARKS = {"resourcespans", "spanid", "contextspanid", "spankind", "openinferencespankind"}
_KIND = ("attributesopeninferencespankind", "openinferencespankind", "spankind")
_DOCUMENT = re.compile(r"(?:attributes)?retrievaldocuments(\d+)document(id|content)")

# A retriever that another one called, as in an ensemble, is not a request of its own.
_OUTERMOST = """
    CREATE INDEX children ON spans (trace, parent);
    CREATE TABLE inner AS WITH RECURSIVE below (trace, id) AS (
        SELECT child.trace, child.id FROM spans JOIN spans AS child
            ON child.trace = spans.trace AND child.parent = spans.id WHERE spans.row IS NOT NULL
        UNION SELECT spans.trace, spans.id FROM below JOIN spans
            ON spans.trace = below.trace AND spans.parent = below.id
    ) SELECT * FROM below;
    CREATE INDEX known ON inner (trace, id);
    DELETE FROM spans WHERE EXISTS (SELECT 1 FROM inner WHERE trace = spans.trace AND id = spans.id)
"""


def is_span(row: Fields) -> bool:
    if first(row, fields.CHUNKS + fields.CHUNK_ID) is not None:
        return False
    context = row.get("context")
    return (
        not _MARKS.isdisjoint(row)
        or (isinstance(context, dict) and "spanid" in fields.named(context))
        or any(name in _KIND or _DOCUMENT.fullmatch(name) for name in _flat(row))
    )


def requests(rows: Iterator[Row], notes: Notes) -> Iterator[Row]:
    """Yield a row for each outermost retriever span, by start time: exports come in any order."""
    with spool(
        "CREATE TABLE spans (trace, id, parent, start, reranks, session, place, row)"
    ) as database:
        for place, row in rows:
            spans = (_span(_flat(span), place) for span in _unpacked(row, place))
            database.executemany("INSERT INTO spans VALUES (?, ?, ?, ?, ?, ?, ?, ?)", spans)
        database.executescript(_OUTERMOST)
        for (place,) in database.execute("SELECT place FROM spans WHERE reranks"):
            told = "the figures are for the retriever's list, not for this reranker's"
            notes.add("reranker", f"{json.loads(place)}: {told}")
        found = database.execute(
            "SELECT place, row, coalesce(session, (SELECT max(session) FROM spans AS other"
            " WHERE other.trace = spans.trace AND other.trace != '')) FROM spans WHERE row NOT NULL"
            " GROUP BY trace, coalesce(id, rowid) ORDER BY start, min(rowid)"  # sent twice, or not
        )
        empty = True
        for place, row, session in found:
            empty = False
            yield json.loads(place), {**json.loads(row), "session": json.loads(session or "null")}
    if empty:
        raise WeaverError("no span has openinference.span.kind set to RETRIEVER")


def _unpacked(row: Fields, place: str) -> list[Fields]:
    if "resourcespans" not in row:
        return [row]
    level = [row]
    for name in ("resourcespans", "scopespans", "spans"):
        lists = [outer.get(name) or [] for outer in level]
        if not all(isinstance(x, list) and all(isinstance(y, dict) for y in x) for x in lists):
            raise WeaverError(f"{place}: this is not OTLP's JSON form")
        level = [fields.named(inner) for some in lists for inner in some]
    return level


def _flat(span: Fields) -> Fields:
    """Give every value its whole path as a plain name, however the exporter nested it."""
    flat: Fields = {}
    stack: list[tuple[str, Any]] = list(span.items())
    while stack:
        path, value = stack.pop()
        if isinstance(value, str) and path.endswith(("attributes", "retrievaldocuments")):
            with suppress(ValueError, RecursionError):  # a database keeps them as JSON text
                value = json.loads(value)
        if isinstance(value, dict):
            stack += [(path + fields.plain(str(name)), inner) for name, inner in value.items()]
        elif not isinstance(value, list):
            flat[path] = value
        else:
            for index, inner in enumerate(value):
                if isinstance(inner, dict) and isinstance(typed := inner.get("value"), dict):
                    name = fields.plain(str(inner.get("key")))  # OTLP's pairs, with typed values
                    flat[path + name] = next(iter(typed.values()), None)
                else:
                    stack.append((f"{path}{index}", inner))
    return flat


def _span(span: Fields, place: str) -> tuple[Any, ...]:
    documents: dict[int, Fields] = {}
    for name, value in span.items():
        if value not in (None, "") and (match := _DOCUMENT.fullmatch(name)):
            documents.setdefault(int(match[1][:9]), {})[match[2]] = value
    kind = str(first(span, _KIND) or ("retriever" if documents else "")).lower()
    id_ = first(span, ("contextspanid", "spanid"))
    start = fields.seconds(first(span, ("starttimeunixnano", "starttime")))
    row = {"id": id_, "time": start, "chunks": [documents[rank] for rank in sorted(documents)]}
    ids = first(span, ("contexttraceid", "traceid")), id_, first(span, ("parentid", "parentspanid"))
    trace, own, parent = (None if value in (None, "") else ascii(value) for value in ids)
    failed = str(first(span, ("statusstatuscode", "statuscode"))).upper().endswith(("ERROR", "2"))
    kept = json.dumps(row) if kind == "retriever" and not failed else None
    session = first(span, ("attributessessionid", "sessionid"))
    session = None if session is None else json.dumps(session)
    return trace or "", own, parent, start, kind == "reranker", session, json.dumps(place), kept

"""OpenTelemetry spans in OpenInference's or GenAI's terms: from OTLP, the console or Phoenix."""

import json
import re
from collections.abc import Iterator
from typing import Any

from weaver.errors import WeaverError
from weaver.replay.readers import fields
from weaver.replay.readers.fields import Fields, Row, first
from weaver.replay.readers.source import Notes, spool, stored
from weaver.replay.readers.times import Times
from weaver.telemetry.trace import MAX_CHUNKS

_MARKS = ("resourcespans", "spanid", "contextspanid", "spankind", "openinferencespankind")
_KIND = ("attributesopeninferencespankind", "openinferencespankind", "spankind")
_START = ("starttimeunixnano", "starttime")
_SESSION = ("attributessessionid", "sessionid", "attributesgenaiconversationid")
_GEN_AI = "genai"
_DOCUMENT = re.compile(
    r"(?:events\d+)?(?:attributes)?(genai)?retrievaldocuments(?:(\d+)(?:document)?(id|content|text)?)?"
)
_LISTS = ("attributes", "events", "retrievaldocuments")
"""Other lists, such as an embedding, are not opened."""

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
        first(row, _MARKS) is not None
        or (isinstance(context, dict) and "spanid" in fields.named(context))
        or any(name in _KIND or _DOCUMENT.fullmatch(name) for name in _flat(row))
    )


def requests(rows: Iterator[Row], times: Times, notes: Notes) -> Iterator[Row]:
    """Yield a row for each outermost retriever span, by start time: exports come in any order."""
    with spool(
        "CREATE TABLE spans (trace, id, parent, start, reranks, session, place, row)"
    ) as database:
        for place, row in rows:
            spans = (_span(_flat(one), place, times) for one in _unpacked(fields.named(row), place))
            database.executemany("INSERT INTO spans VALUES (?, ?, ?, ?, ?, ?, ?, ?)", spans)
        database.executescript(_OUTERMOST)
        for (place,) in database.execute("SELECT place FROM spans WHERE reranks"):
            told = "the figures are for the retriever's list, not for this reranker's"
            notes.add("reranker", f"{json.loads(place)}: {told}")
        found = database.execute(
            "SELECT place, min(rowid), coalesce(session, (SELECT max(session) FROM spans AS other"
            " WHERE other.trace = spans.trace AND other.trace != '')) FROM spans WHERE row NOT NULL"
            " GROUP BY trace, coalesce(id, rowid) ORDER BY start, min(rowid)"  # sent twice, or not
        )
        empty = True
        for place, rowid, session in found:
            empty = False
            row = stored(database, "row", "spans", rowid)
            yield json.loads(place), {**row, "session": json.loads(session or "null")}
    if empty:
        raise WeaverError(
            "no span has openinference.span.kind set to RETRIEVER, or gen_ai.retrieval.documents;"
            " give --chunks-field PATH for another list of chunks, or --id-field PATH and"
            " --chunk-id-field PATH for a row for each hit"
        )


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
        if path.rstrip("0123456789").endswith(_LISTS):
            value = fields.decoded(value)  # a database keeps them as text
        if isinstance(value, dict):
            stack += [(path + fields.plain(str(name)), inner) for name, inner in value.items()]
        elif not isinstance(value, list):
            flat[path] = value
        elif path.endswith(_LISTS):
            flat[path] = []
            most = MAX_CHUNKS + 1 if path.endswith("documents") else None  # enough to be refused
            for index, inner in enumerate(value[:most]):
                if isinstance(inner, dict) and isinstance(typed := inner.get("value"), dict):
                    stack.append((path + fields.plain(str(inner.get("key"))), _untyped(typed)))
                else:
                    stack.append((f"{path}{index}", inner))
    return flat


def _untyped(typed: Any) -> Any:
    """Return the value inside one of OTLP's, such as {"stringValue": "a"}."""
    match typed:
        case {"arrayValue": {"values": [*values]}} | {"array_value": {"values": [*values]}}:
            return list(map(_untyped, values))
        case {"kvlistValue": {"values": [*pairs]}} | {"kvlist_value": {"values": [*pairs]}}:
            return {str(p.get("key")): _untyped(p.get("value")) for p in pairs if type(p) is dict}
    value = next(iter(typed.values()), None) if isinstance(typed, dict) else None
    return [] if isinstance(value, dict) else value


def _documents(span: Fields, place: str) -> dict[str | None, dict[int, Fields]]:
    """Return a span's documents by their rank, for each convention that it has them in."""
    found: dict[str | None, dict[int, Fields]] = {}
    for name, value in span.items():
        if value not in (None, "") and (match := _DOCUMENT.fullmatch(name)):
            documents = found.setdefault(match[1], {})
            if match[2] is not None:
                documents.setdefault(int(match[2][:9]), {})[match[3] or "id"] = value
            elif value != []:
                told = "its documents are not a whole list; an exporter may have cut them short"
                raise WeaverError(f"{place}: a span is broken: {told}")
    return found


def _span(span: Fields, place: str, times: Times) -> tuple[Any, ...]:
    found = _documents(span, place)
    documents = found.get(None) or found.get(_GEN_AI, {})
    kind = str(first(span, _KIND) or ("retriever" if documents else "")).lower()
    if _GEN_AI in found and kind != "reranker":  # its own kind is CLIENT or INTERNAL
        kind = "retriever"
    id_ = first(span, ("contextspanid", "spanid"))
    start = times.read(first(span, _START), "start_time", place) if kind == "retriever" else None
    row = {"id": id_, "time": start, "chunks": [documents[rank] for rank in sorted(documents)]}
    ids = first(span, ("contexttraceid", "traceid")), id_, first(span, ("parentid", "parentspanid"))
    trace, own, parent = (None if value in (None, "") else ascii(value) for value in ids)
    failed = str(first(span, ("statusstatuscode", "statuscode"))).upper().endswith(("ERROR", "2"))
    kept = json.dumps(row) if kind == "retriever" and not failed else None
    session = first(span, _SESSION)
    session = None if session is None else json.dumps(session)
    return trace or "", own, parent, start, kind == "reranker", session, json.dumps(place), kept

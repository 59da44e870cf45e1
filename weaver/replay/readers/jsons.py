"""JSON Lines, an array of any length, or indented objects one after another."""

import json
import re
from collections.abc import Iterator
from typing import Any

from weaver.errors import WeaverError
from weaver.replay.readers import fields
from weaver.replay.readers.forms import Form
from weaver.replay.readers.source import MAX_LINE, Line, Source, cleaned
from weaver.support.nesting import MAX_DEPTH, too_deep
from weaver.telemetry.trace import FORMAT_VERSION, LINE_END, LINE_START

_WRAPPERS = ("requests", "data", "rows", "records", "items", "spans", "trace", "corpus")
_OWN_ROW = (*fields.REQUEST, *fields.CHUNKS, "spanid", "contextspanid", "context", "attributes")
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")
_ARRAY_OF_ROWS = re.compile(r"\[\s*[\[\]{]")
_SCORED = re.compile(r"\[\s*+\[[^\[\]{},]++,\s*+-?\d++\.0*+[1-9]")  # a score is no id
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # a data frame's NaN is no value


def rows(source: Source, form: Form, lines: Iterator[Line], by_line: bool) -> Iterator[fields.Row]:
    for number, value in (_by_line if by_line else _scanned)(source, lines):
        place = source.place(number)
        written, row = _row(value, place)
        if (wrapped := _wrapped(written, row, form)) is None:
            yield place, written
            continue
        for index, inner in enumerate(wrapped, 1):
            if isinstance(columns := row.get("columns"), list) and isinstance(inner, list):
                inner = dict(zip(map(str, columns), inner, strict=False))  # pandas' "split"
            yield f"{place}, item {index}", _row(inner, f"{place}, item {index}")[0]


def _wrapped(written: fields.Fields, row: fields.Fields, form: Form) -> list[Any] | None:
    """Return the rows that an object holds, unless it is a row itself."""
    if path := form.get("chunks"):
        if path.find(written) is not None:
            return None
        for value in written.values():
            objects = (v for v in value if isinstance(v, dict)) if isinstance(value, list) else ()
            if any(path.find(inner) is not None for inner in objects):
                return list(value)
    wrapped = fields.first(row, _WRAPPERS)
    if not isinstance(wrapped, list) or fields.first(row, fields.CHUNKS + fields.TEXT) is not None:
        return None
    if not wrapped or "columns" in row:
        return wrapped
    top = wrapped[0]
    if not isinstance(top, dict | list):
        return None
    if (form["id"].find(written) if "id" in form else fields.first(row, fields.REQUEST)) is None:
        return wrapped
    # A request's own list of hits may be called "items" or "data" too.
    inner = fields.named(top) if isinstance(top, dict) else {}
    return None if fields.first(inner, _OWN_ROW) is None else wrapped


def is_lines(top: list[Line]) -> bool:
    """`top` holds the file's first few lines, from the one on which the JSON starts."""
    opening, following, *_ = *filter(None, (cleaned(text) for _, text in top)), ""
    if opening.startswith(LINE_START) or following.startswith(LINE_START):
        return True
    if _SCORED.match(opening) and opening[-1] == "]":
        return True
    if _ARRAY_OF_ROWS.match(opening):  # unless each line is one request's list of chunks
        return opening[-1] == "]" and following[:1] == "[" and '"chunks"' not in opening
    return not opening.endswith(("{", "[", ","))


def _row(value: Any, place: str) -> tuple[fields.Fields, fields.Fields]:
    """Return a row as it is written, and by plain names."""
    if isinstance(value, list):
        value = {"chunks": value}
    if not isinstance(value, dict):
        raise WeaverError(f"{place}: a row should be a JSON object, or a list of chunks")
    row = fields.named(value)
    if (version := row.get("weaverformat")) not in (None, FORMAT_VERSION, str(FORMAT_VERSION)):
        raise WeaverError(
            f"{place}: format version {version!r:.40}; this release reads version {FORMAT_VERSION}"
        )
    return value, row


def _by_line(source: Source, lines: Iterator[Line]) -> Iterator[tuple[int, Any]]:
    for number, line in lines:
        if len(line) > MAX_LINE:
            raise source.too_long(number)
        if not (text := cleaned(line)):
            continue
        try:
            value = _DECODER.decode(text)
        except json.JSONDecodeError as error:
            # After a crash, weaver's own writer goes on below the line that was cut short.
            begun = text.strip("\0")[: len(LINE_START)]  # a power cut can leave zeros
            own = LINE_START.startswith(begun) and not text.endswith(LINE_END)
            if own or not line.endswith("\n"):
                source.torn(number)
                continue
            source.checked(number, text)
            raise _invalid(source, number, error, f", column {error.colno}") from None
        except (RecursionError, ValueError):
            raise _too_deep(source, number) from None
        yield number, _checked(source, number, text, value)


def _scanned(source: Source, lines: Iterator[Line]) -> Iterator[tuple[int, Any]]:
    """Yield each value, or each element of an array of rows, and hold little more than one."""
    number, text = next(lines)
    at = 0
    inside = False
    ended = False

    def refill() -> None:
        nonlocal text, at, ended
        pieces = [text[at:]]
        wanted = max(len(text) - at, 1 << 16)
        while wanted > 0 and not ended:
            _, piece = next(lines, (0, ""))
            pieces.append(piece)
            wanted -= len(piece)
            ended = not piece
        text = "".join(pieces)
        at = 0

    def advance(to: int) -> None:
        nonlocal number, at
        number += text.count("\n", at, to)
        at = to

    while True:
        advance(between.end() if (between := _BETWEEN.match(text, at)) else at)
        if len(text) - at < 4096 and not ended:
            refill()
        elif at == len(text):
            break
        elif text[at] == "]" if inside else _ARRAY_OF_ROWS.match(text, at):
            inside = not inside
            at += 1
        else:
            try:
                value, end = _DECODER.raw_decode(text, at)
            except json.JSONDecodeError as error:
                last = error.msg.startswith("Unterminated") or len(text[error.pos :].strip()) < 8
                if last and len(text) - at > MAX_LINE:
                    raise source.too_long(number) from None
                if last and not ended:
                    refill()
                    continue
                closed = text.rstrip().endswith("]" if inside else "}") and text.endswith("\n")
                if closed or not last:
                    line = number + text.count("\n", at, error.pos)
                    raise _invalid(source, line, error) from None
                source.torn(number)
                return
            except (RecursionError, ValueError):
                raise _too_deep(source, number) from None
            yield number, _checked(source, number, text[at:end], value)
            advance(end)
    if inside:
        source.notes.add("unclosed", f"{source.name} ends before its array does")


def _checked(source: Source, number: int, text: str, value: Any) -> Any:
    source.checked(number, text)
    if text.count("[") + text.count("{") > MAX_DEPTH and too_deep(value):
        raise _too_deep(source, number)
    return value


def _invalid(source: Source, line: int, error: json.JSONDecodeError, at: str = "") -> WeaverError:
    return WeaverError(f"{source.place(line)}: not valid JSON ({error.msg.lower()}{at})")


def _too_deep(source: Source, number: int) -> WeaverError:
    return WeaverError(
        f"{source.place(number)}: nested too deeply (the limit is {MAX_DEPTH} levels),"
        " or a number is too long"
    )

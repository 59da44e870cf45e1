"""Where a row's chunks are when no option says, and the options that would read a refused row."""

import json
import shlex
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from weaver.errors import WeaverError
from weaver.replay.readers import fields
from weaver.replay.readers.fields import Fields, plain
from weaver.replay.readers.forms import IDENTIFIER
from weaver.replay.readers.source import Notes

_ASIDES = ("sources", "texts", "ids")
"""Beside a list with a better name, these say something of the same chunks."""

_SEEN = 1000
_SHOWN = 4
_DEEPEST = 8


def choose_list(written: Fields, row: Fields, place: str, notes: Notes) -> list[Any]:
    """Return the list that holds a row's chunks. A row that leaves a doubt is refused."""
    found = fields.chunks(row)
    if not isinstance(found, list):
        told = "no chunks here" if found is None else '"chunks" should be a list, best first'
        raise WeaverError(f"{place}: {told}; {for_row(written)}")
    name = next((name for name, value in written.items() if value is found), None)
    if name is not None and found is not row.get("chunks"):
        check_rivals(name, written, place, notes)
        _check_depth(name, found, place)
    return found


def check_rivals(name: str, written: Mapping[str, Any], place: str, notes: Notes) -> None:
    """Refuse a row in which another list could as well be the chunks as the list `name`."""
    chosen = written[name]
    ours = plain(name)
    for other, rival in written.items():
        theirs = plain(other)
        named_so = theirs in fields.CHUNKS or is_reranked(theirs)
        if not (named_so and isinstance(rival, list) and rival and rival != chosen):
            continue
        if isinstance(rival[0], float):  # scores
            continue
        parallel = len(rival) == len(chosen) and _kind(ours, chosen) != _kind(theirs, rival)
        lesser = theirs in _ASIDES or ("chunk" in ours and "chunk" not in theirs)
        if is_reranked(theirs) or not (parallel or lesser):
            ways = f"{option('chunks', name)}, or {option('chunks', other)}"
            raise WeaverError(f"{place}: two lists could be the chunks; give {ways}")
        told = f"The chunks were read from {name}; {option('chunks', other)} reads the other"
        notes.once("lists", f"{told} list")


def is_reranked(name: str) -> bool:
    return "rerank" in name and "score" not in name


def _kind(name: str, chunks: list[Any]) -> tuple[bool, ...]:
    """Lists of one length and different kinds are the ids and the texts of the same chunks."""
    texts = any(isinstance(chunk, str) and fields.is_text(chunk) for chunk in chunks)
    return name.endswith("ids"), texts, isinstance(chunks[0], dict)


def _check_depth(name: str, chunks: list[Any], place: str) -> None:
    """Refuse a list whose members could be requests, each with a list of chunks."""
    top = chunks[0] if chunks and isinstance(chunks[0], dict) else {}
    for inner, value in top.items():
        if isinstance(value, list) and _suggests_a_request(plain(inner), top):
            raise WeaverError(
                f"{place}: each of {name} has a list of its own; give"
                f" {option('chunks', inner)} if each is a request,"
                f" {option('chunks', name)} if each is a chunk,"
                f" or {option('chunks', f'{name}[].{inner}[]')} to join the lists"
            )


def _suggests_a_request(name: str, member: Fields) -> bool:
    """Tell whether an object that has a list of this name could be a request, and not a chunk."""
    if name not in fields.CHUNKS:
        return False
    row = fields.named(member)
    if name.startswith(("chunk", "retrieved")) or fields.first(row, fields.REQUEST) is not None:
        return True
    return name not in _ASIDES and fields.text(row) is None


def option(role: str, path: str = "PATH") -> str:
    return f"--{role}-field {shlex.quote(path)}"


def for_row(row: Any) -> str:
    lists = dict(islice(_lists(row), _SHOWN))
    if not lists:
        return (
            f"give {option('chunks')} for a list of chunks, or {option('id')} and"
            f" {option('chunk-id')} for a row for each hit. {columns(row)}"
        )
    ids = (path for path, name, _ in _walk(row) if "." in path and name in fields.REQUEST_ID)
    request = [option("id", path) for path in islice(ids, 1)]
    ways = ([option("chunks", path), *request, *_inner(v[0])] for path, v in lists.items())
    return "give " + ", or ".join(map(" ".join, ways))


def for_chunk(chunk: Any) -> str:
    if isinstance(chunk, list | tuple) and not any(isinstance(v, float | dict) for v in chunk):
        whole = f", or {option('chunks', 'PATH[]')} if this is itself a list of chunks"
    else:
        whole = ""
    ways = " ".join(_inner(chunk)) or f"{option('chunk-id')} or {option('chunk-text')}"
    return f"give {ways}{whole}" + (f". {columns(chunk)}" if isinstance(chunk, dict) else "")


def for_text(chunk: Any) -> list[str]:
    texts = (p for p, _, v in _walk(chunk) if isinstance(v, str) and fields.is_text(v))
    return [option("chunk-text", path) for path in islice(texts, 1)]


def for_time(row: Any) -> list[str]:
    endings = ("time", "timestamp", "date", "edat", "created")
    paths = (path for path, name, _ in _walk(row) if name.endswith(endings))
    return [option("time", path) for path in islice(paths, _SHOWN)]


def columns(row: Any) -> str:
    leaves = [path for path, _, value in _walk(row) if not isinstance(value, dict)]
    return f"The fields here are: {', '.join(leaves[:20]) or 'none'}"


def holds_chunks(row: Any) -> bool:
    """Tell whether a row has a list of objects that are known as chunks."""
    some = (fields.named(v[0]) for _, v in _lists(row) if isinstance(v[0], dict))
    return any(fields.first(one, (*fields.ID, *fields.TEXT)) is not None for one in some)


def _walk(value: Any) -> Iterator[tuple[str, str, Any]]:
    return islice(_descend(value), _SEEN)


def _descend(row: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, str, Any]]:
    """Yield the path, the plain name and the value of all that is in a row's objects."""
    if isinstance(row, dict) and depth < _DEEPEST:
        for key, value in row.items():
            name = str(key)
            step = (
                name if IDENTIFIER.fullmatch(name) else json.dumps(name[:100], ensure_ascii=False)
            )
            inner = f"{path}.{step}" if path else step
            if not depth:
                value = fields.decoded(value)
            yield inner, plain(name), value
            yield from _descend(value, inner, depth + 1)
    elif isinstance(row, list | tuple) and not depth:
        for index, value in enumerate(row[:_DEEPEST]):
            yield f"[{index}]", "", value
            yield from _descend(value, f"[{index}]", 1)


def _lists(row: Any) -> Iterator[tuple[str, list[Any]]]:
    for path, name, value in _walk(row):
        if isinstance(value, list) and value and not isinstance(value[0], float | None):
            yield path, value
        elif name in fields.CHUNKS and _is_scores(value):
            yield f"keys({path})", list(value)


def _is_scores(value: Any) -> bool:
    return isinstance(value, dict) and {*map(type, value.values())} == {float}


def _inner(chunk: Any) -> list[str]:
    """Return the options for a chunk's id and text, where the usual names do not give them."""
    usual = fields.named(chunk) if isinstance(chunk, dict) else {}
    if fields.is_pair(chunk):
        return []
    ids = (
        path
        for path, name, value in _walk(chunk)
        if (name.endswith("id") or not name)
        and (type(value) is int or (isinstance(value, str) and not fields.is_text(value)))
    )
    known = fields.scalar(usual, fields.ID) is not None
    options = [] if known else [option("chunk-id", path) for path in islice(ids, 1)]
    return options + (for_text(chunk) if fields.text(usual) is None else [])

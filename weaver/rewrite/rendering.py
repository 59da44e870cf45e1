"""From a request's body to its transcript, and from a changed transcript to a new body."""

import json
from collections.abc import Hashable
from itertools import islice
from typing import Any

from weaver.formats import templating
from weaver.formats.content import MARKER_KEYS
from weaver.formats.transcript import Coding, Json, Mark, Path, Transcript, Turn
from weaver.formats.turns import ShapeError
from weaver.formats.wire import AddedCall, WireFormat, with_values
from weaver.rewrite.memory import digest, number
from weaver.rewrite.text import shown, turn_parts

MAX_TURNS = 2000
MAX_CHARACTERS = 4_000_000
"""In all the turns of a request."""


def parse(wire: WireFormat, body: Json, scope: Hashable) -> Transcript | str:
    """Return the transcript, with no runs yet; or else the reason why there is none."""
    try:
        turns = tuple(islice(wire.turns(body), MAX_TURNS + 1))
    except ShapeError:
        return "shape"
    if len(turns) > MAX_TURNS:
        return "too_many"
    texts = (part for turn in turns for part in turn.before if isinstance(part, str))
    if sum(map(len, texts)) > MAX_CHARACTERS:
        return "too_large"
    setting = wire.setting(body)
    # Options can change within a conversation, which is still remembered by its `setting`.
    start = number(wire.name, setting | templating.options(body))
    tools = json.dumps(setting["tools"]) if "tools" in setting else ""
    return Transcript(start, tools, turns, digest(scope, wire.name, setting))


def render(wire: WireFormat, body: Json, prompt: Transcript) -> tuple[Json, list[int]]:
    """Return the body itself if nothing has changed. Also return the client's
    `search_result_index` for each of the model's, unless they are the same.
    """
    changes: dict[Path, Any] = {}
    for turn in prompt.turns:
        for path, text in zip(turn.paths, _texts(turn), strict=False):
            old = _at(body, path)
            new = text if turn.first_result is None else _blocks(text, old)
            if new != old:
                changes[path] = new
    indexes, cited = _indexes(wire, body, prompt)
    body = with_values(body, changes | cited) if changes or cited else body
    added = [turn for turn in prompt.turns if turn.added]
    return wire.with_call(body, _added_call(*added)) if added else body, indexes


def _texts(turn: Turn) -> list[str]:
    """Return the text of each of a turn's text parts."""
    texts: list[list[str]] = [[]]
    for part in turn_parts(turn):
        if isinstance(part, str):
            texts[-1].append(part)
        elif part is Mark.BREAK:
            texts.append([])
    return list(map("".join, texts))


def _at(value: Any, path: Path) -> Any:
    for step in path:
        value = value[step]
    return value


def _blocks(text: str, old: list[Json]) -> list[Json]:
    """A cache marker stays in its place."""
    markers = ({name: block[name] for name in MARKER_KEYS if name in block} for block in old)
    return [block | marker for block, marker in zip(json.loads(text), markers, strict=True)]


def _added_call(ask: Turn, _call: Turn, result: Turn, told: Turn) -> AddedCall:
    assert result.run is not None
    assert result.call is not None
    (text,) = _texts(result)
    value = json.loads(text) if result.run.coding is Coding.BLOCKS else text
    return AddedCall(_texts(ask)[0], result.call, value, _texts(told)[0])


def _indexes(wire: WireFormat, body: Json, prompt: Transcript) -> tuple[list[int], dict[Path, int]]:
    """Anthropic cites a search result by its index among all those of the request. Return the
    client's for each of the model's, and the model's for each citation in the history.
    """
    runs = [(prompt.turns[n], run) for n, run in prompt.runs() if run.coding is Coding.BLOCKS]
    if not runs:
        return [], {}
    theirs = list(range(wire.result_count(body)))
    same = theirs.copy()
    first_with: dict[tuple[str, ...], int] = {}
    whole: dict[str, int] = {}
    shortened: dict[int, int] = {}  # a citation must lead to the copy that is whole
    for turn, run in runs:
        if turn.first_result is None:
            continue
        order = shown(run)
        theirs[turn.first_result : turn.first_result + len(order)] = (
            turn.first_result + n for n in order
        )
        for index, document in enumerate(run.documents, turn.first_result):
            first_with.setdefault((document.text, *map(str, document.markup)), index)
            whole.setdefault(document.text, index)
            if document.short is not None:
                shortened[index] = whole[document.text]
    moved = [run.documents[rank] for turn, run in runs if turn.added for rank in shown(run)]
    ahead = [first_with[each.text, *map(str, each.markup)] for each in moved]
    in_front = {whole[each.text]: index for each, index in zip(moved, ahead, strict=True)}
    theirs = ahead + theirs
    ours = {index: place for place, index in reversed(list(enumerate(theirs)))}
    cited = {}
    for path, index in wire.citations(body).items():
        copy = in_front.get(shortened[index], shortened[index]) if index in shortened else index
        if ours.get(copy, index) != index:
            cited[path] = ours[copy]
    return [] if theirs == same else theirs, cited

"""From a request's body to its transcript, and from a changed transcript to a new body."""

import json
from collections.abc import Hashable, Mapping
from itertools import islice
from typing import Any

from weaver.formats.transcript import Coding, Json, Mark, Path, Transcript, Turn
from weaver.formats.turns import MARKER_KEYS, ShapeError
from weaver.formats.wire import (
    DOCUMENT_INDEX,
    RESULT_INDEX,
    AddedCall,
    Indexes,
    WireFormat,
    with_values,
)
from weaver.rewrite.memory import digest, number
from weaver.rewrite.text import shown, turn_parts

MAX_TURNS = 2000
MAX_CHARACTERS = 4_000_000
"""In all the turns of a request."""
_AT_THE_START = (
    *("reasoning_effort", "reasoning", "thinking", "think", "verbosity", "output_config"),
    *("response_format", "tool_choice", "add_special_tokens", "lora", "lora_path"),
    *("mm_processor_kwargs", "media_io_kwargs"),
)
"""Of all wire formats. Some template or API puts each before the turns, or keys its cache by it."""
_PLAIN = {"tool_choice": ("auto", {"type": "auto"}), "response_format": ({"type": "text"},)}
_TOKENIZED = (
    *("model", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("add_special_tokens", "mm_processor_kwargs", "media_io_kwargs"),
    *("response_format", "reasoning_effort", "documents"),
)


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
    start = number(wire.name, setting | _template_options(body))
    tools = json.dumps(setting["tools"]) if "tools" in setting else ""
    return Transcript(start, tools, turns, digest(scope, wire.name, setting))


def render(wire: WireFormat, body: Json, prompt: Transcript) -> tuple[Json, Indexes]:
    """Return the body itself if nothing has changed, and how the reply's citations map."""
    changes: dict[Path, Any] = {}
    for turn in prompt.turns:
        olds = [_at(body, path) for path in turn.paths]
        for path, old, new in zip(turn.paths, olds, _values(turn, olds), strict=False):
            if new != old:
                changes[path] = new
    results, cited = _result_indexes(wire, body, prompt)
    documents = _document_indexes(prompt)
    ours = {theirs: own for own, theirs in documents.items()}
    citations = wire.citations(body) if ours else {}
    for path, index in citations.items():
        if path[-1] == DOCUMENT_INDEX and index in ours:
            cited[path] = ours[index]
    body = with_values(body, changes | cited) if changes or cited else body
    if prompt.dropped:
        name, place = prompt.dropped
        body = body | {str(name): [each for n, each in enumerate(body[str(name)]) if n != place]}
    added = [turn for turn in prompt.turns if turn.added]
    indexes = {RESULT_INDEX: dict(enumerate(results)), DOCUMENT_INDEX: documents}
    indexes = {name: each for name, each in indexes.items() if each}
    return wire.with_call(body, _added_call(*added)) if added else body, indexes


def for_tokenize(body: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields with which vLLM's /tokenize renders a chat request as its chat route does.

    Before 0.36 it ignores the effort and the documents, unless they are the template's arguments.
    """
    fields = {name: body[name] for name in _TOKENIZED if body.get(name) is not None}
    own = body.get("chat_template_kwargs")
    arguments = dict(own) if isinstance(own, dict) else {}
    if (effort := body.get("reasoning_effort")) is not None:
        arguments = {"enable_thinking": effort != "none", **arguments, "reasoning_effort": effort}
    if body.get("documents") is not None:
        arguments["documents"] = body["documents"]
    return fields | ({"chat_template_kwargs": arguments} if arguments else {})


def _template_options(body: Mapping[str, Any]) -> dict[str, Any]:
    """Return those that can change how the prompt starts. A value of false can, too."""
    given = {name: body[name] for name in _AT_THE_START if body.get(name) is not None}
    if not body.get("tools"):
        given.pop("tool_choice", None)
    return {name: value for name, value in given.items() if value not in _PLAIN.get(name, ())}


def _values(turn: Turn, olds: list[Any]) -> list[Any]:
    """Return what goes at each of a turn's paths."""
    if (turn.listed or turn.first_result is not None) and turn.run is None:
        return olds
    texts = _texts(turn)
    if turn.first_result is not None:
        return [_blocks(texts[0], olds[0])]
    if turn.first_document is not None:
        return _blocks(texts[0], olds)
    if len(texts) > len(olds) == 1:  # a kept turn, which the history has as one string
        kind = "input_text" if turn.paths[0][0] == "input" else "text"
        return [[{"type": kind, "text": text} for text in texts]]
    return [json.loads(texts[0])] if turn.listed else texts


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


def _document_indexes(prompt: Transcript) -> dict[int, int]:
    """Return the client's index for each `document` block that has another for the model."""
    indexes: dict[int, int] = {}
    for index, run in prompt.runs():
        first = prompt.turns[index].first_document
        if first is not None:
            indexes |= {first + n: first + rank for n, rank in enumerate(shown(run)) if n != rank}
    return indexes


def _result_indexes(
    wire: WireFormat, body: Json, prompt: Transcript
) -> tuple[list[int], dict[Path, int]]:
    """Anthropic cites a search result by its index among all those of the request. Return the
    client's for each of the model's, and the model's for each citation in the history.
    """
    runs = [(prompt.turns[n], run) for n, run in prompt.runs() if run.coding is Coding.BLOCKS]
    if not runs:
        return [], {}
    theirs = list(range(wire.result_count(body)))
    same = theirs.copy()
    whole: dict[tuple[str, str], int] = {}
    shortened: dict[int, int] = {}  # a citation must lead to the copy that is whole
    for turn, run in runs:
        if turn.first_result is None:
            continue
        order = shown(run)
        theirs[turn.first_result : turn.first_result + len(order)] = (
            turn.first_result + n for n in order
        )
        for index, document in enumerate(run.documents, turn.first_result):
            whole.setdefault(document.identity, index)
            if document.short is not None:
                shortened[index] = whole[document.identity]
    moved = [run.documents[rank] for turn, run in runs if turn.added for rank in shown(run)]
    theirs = [whole[each.identity] for each in moved] + theirs
    ours = {index: place for place, index in reversed(list(enumerate(theirs)))}
    cited = {}
    for path, index in wire.citations(body).items():
        if path[-1] != RESULT_INDEX:
            continue
        copy = shortened.get(index, index)
        if ours.get(copy, index) != index:
            cited[path] = ours[copy]
    return [] if theirs == same else theirs, cited

"""The strings of a transcript, and their lengths. Each may be a `Hashed` one from a trace."""

from collections.abc import Iterable, Iterator

from weaver.excerpts import MARK
from weaver.formats.transcript import Coding, Document, Hashed, Mark, Part, Run, Turn
from weaver.formats.wire import as_json
from weaver.inputs.tokens import estimate

MESSAGE_TOKENS = 5
"""What a chat template puts around a message."""


def tokens(text: str) -> int:
    return text.tokens if isinstance(text, Hashed) else estimate(text)


def characters(text: str) -> int:
    return text.characters if isinstance(text, Hashed) else len(text)


def joined(parts: Iterable[Part]) -> str:
    """Join what the model reads of those parts. With a hash among them, the length is kept."""
    strings = [
        each if isinstance(each, str) else each.text for each in parts if not isinstance(each, Mark)
    ]
    if len(strings) == 1:
        return strings[0]
    text = "".join(strings)
    if {*map(type, strings)} <= {str}:
        return text
    return Hashed(text, sum(map(characters, strings)), sum(map(tokens, strings)))


def document_strings(document: Document, run: Run) -> list[str]:
    """Return a document as it is sent, with a string for each item of its markup."""
    text = document.written if document.short is None else _encoded(document.short, run)
    label = document.own_label or document.label
    return [
        each if isinstance(each, str) else text if each is Mark.TEXT else label
        for each in document.markup
    ]


def shown(run: Run) -> list[int]:
    """Return the ranks that are sent, in their order. A spare is left out, unless its label or its
    place must stay. So is an excerpt from a run that joins several, since it stays in its own.
    """
    every = run.choice.order or range(len(run.documents))
    order = [rank for rank in every if run.documents[rank].short != "" or run.spans_parts]
    cuts = run.choice.cuts
    is_own = run.ranks is None
    has_places = is_own and (run.labelled or run.pinned or run.spans_parts or run.copies > 1)
    if has_places or not cuts:
        return order
    left_out = {rank for rank, spans in cuts.items() if not (spans and is_own)}
    return [r for r in order if r not in left_out or run.documents[r].short != MARK] or order[:1]


def run_parts(run: Run) -> Iterator[Part]:
    yield run.opening
    for place, rank in enumerate(shown(run)):
        if place:
            yield from run.gaps[place - 1]
        yield from document_strings(run.documents[rank], run)
    yield from ending(run)


def ending(run: Run) -> tuple[str, str, str]:
    """Return what follows a run's documents: its own closing, their scores, and the key."""
    scores = ""
    if run.scores_apart:
        listed = "; ".join(run.documents[rank].score for rank in shown(run))
        scores = f"\n(In this order: {listed})"
    return _closing(run), scores, run.key


def _closing(run: Run) -> str:
    closing = run.closing
    if not run.echoes:
        return closing
    labels: dict[str, list[str]] = {}
    for document in run.documents:
        if document.own_label:
            labels.setdefault(document.label, []).append(document.own_label)
    for start, end in reversed(run.echoes):
        theirs = closing[start:end]
        closing = closing[:start] + "/".join(labels.get(theirs, [theirs])) + closing[end:]
    return closing


def turn_parts(turn: Turn) -> tuple[Part, ...]:
    """Return a turn as it is sent."""
    return (*turn.before, *run_parts(turn.run), *turn.after) if turn.run else turn.before


def turn_text(turn: Turn) -> str:
    return joined(turn_parts(turn))


def _encoded(text: str, run: Run) -> str:
    if isinstance(text, Hashed):
        return text
    if run.coding is Coding.PYTHON:
        text = repr(text)
    elif run.coding is not Coding.PLAIN:
        text = as_json(text if run.coding is Coding.JSON else [{"type": "text", "text": text}])
    return as_json(text)[1:-1] if run.escaped else text

"""The strings of a transcript, and their lengths. Each may be a `Hashed` one from a trace."""

from collections.abc import Iterable, Iterator

from weaver.excerpts.marks import MARK
from weaver.formats.transcript import Coding, Document, Hashed, Mark, Opaque, Part, Run, Turn
from weaver.formats.wire import as_json
from weaver.inputs.tokens import estimate


def tokens(text: str) -> int:
    return text.tokens if isinstance(text, Hashed) else estimate(text)


def characters(text: str) -> int:
    return text.characters if isinstance(text, Hashed) else len(text)


def joined(parts: Iterable[Part]) -> str:
    """Join what the model reads of those parts. With a hash among them, the length is kept."""
    texts = [each.text if isinstance(each, Opaque) else each for each in parts]
    strings = [each for each in texts if isinstance(each, str)]
    if len(strings) == 1:
        return strings[0]
    text = "".join(strings)
    if not any(isinstance(each, Hashed) for each in strings):
        return text
    return Hashed(text, sum(map(characters, strings)), sum(map(tokens, strings)))


def document_strings(document: Document, coding: Coding) -> list[str]:
    """Return a document as it is sent, with a string for each item of its markup."""
    text = document.written if document.short is None else _encoded(document.short, coding)
    values = {Mark.TEXT: text, Mark.LABEL: document.own_label or document.label}
    return [each if isinstance(each, str) else values[each] for each in document.markup]


def shown(run: Run) -> list[int]:
    """Return the ranks that are sent, in their order. A document of which nothing is kept is left
    out, unless its label or its place must stay.
    """
    order = list(run.choice.order or range(len(run.documents)))
    has_places = run.ranks is None and (run.labelled or run.pinned or run.spans_parts)
    if has_places or not run.choice.cuts:
        return order
    return [rank for rank in order if run.documents[rank].short != MARK] or order[:1]


def run_parts(run: Run) -> Iterator[Part]:
    yield run.opening
    for place, rank in enumerate(shown(run)):
        if place:
            yield from run.gaps[place - 1]
        yield from document_strings(run.documents[rank], run.coding)
    yield run.closing
    yield run.key


def turn_parts(turn: Turn) -> tuple[Part, ...]:
    """Return a turn as it is sent."""
    return (*turn.before, *run_parts(turn.run), *turn.after) if turn.run else turn.before


def _encoded(text: str, coding: Coding) -> str:
    if coding is Coding.PLAIN or isinstance(text, Hashed):
        return text
    return as_json(text if coding is Coding.JSON else [{"type": "text", "text": text}])

"""The step that shortens repeats: a pointer stands for a document that is whole further up."""

from collections import Counter
from collections.abc import Container, Iterable
from itertools import pairwise

from weaver.excerpts import render
from weaver.formats.transcript import Coding, Hashed, Layout, Run, Transcript, Turn
from weaver.rewrite.text import characters, joined, shown, tokens

_QUOTED = 60
_FORMS = (
    ('(Given in full earlier in this conversation. It begins: "{}")', _QUOTED),
    ("(Above: {}…)", 24),
    ("(Above: {}…{})", 24),
)
"""Each has the number of characters by which it names a document."""
_DOCUMENT = 300
"""Characters. A shorter stretch may be a heading or a notice, which many documents share."""


class Pointers:
    """Names documents by their first words, since a number could be taken for a label."""

    def __init__(self) -> None:
        self._forms: dict[str, list[str]] = {}  # by text: the one in prose, and then the brief ones
        self._fitting = Counter[str]()  # how many texts each pointer fits

    def add(self, texts: Iterable[str]) -> None:
        """Take documents that a pointer must not be mistaken for."""
        for text in texts:
            if text not in self._forms:
                self._forms[text] = [_quoting(form, text, length) for form, length in _FORMS]
                self._fitting.update(self._forms[text])

    def to(self, text: str, brief: bool) -> str | None:
        """Return one that fits only this document, and is a good deal shorter."""
        in_prose, *briefly = self._forms[text]
        for pointer in briefly if brief else [in_prose]:
            if self._fitting[pointer] == 1:
                return pointer if characters(text) > 2 * characters(pointer) else None
        return None


def has_moved(turn: Turn) -> bool:
    """Tell whether the turn is a result whose documents stand at the conversation's start."""
    return turn.role == "tool" and turn.run is not None and turn.run.choice.layout == Layout.FIRST


def shorten(prompt: Transcript) -> Transcript:
    """Give each document its excerpt, or a pointer. Both follow from the choices alone, so every
    later call of a conversation gets the same.
    """
    runs = dict(prompt.runs())
    points = any(run.choice.shortened or has_moved(prompt.turns[n]) for n, run in runs.items())
    points &= len(runs) > 1
    if not (points or any(run.choice.cuts for run in runs.values())):
        return prompt
    pointers = Pointers()
    whole = set[tuple[str, str]]()
    neighbours = set[tuple[str, str]]()
    changed = {}
    for index, run in runs.items():
        turn = prompt.turns[index]
        cuts = run.choice.cuts or {}
        if points:
            pointers.add(each.text for each in run.documents)
        may_point = points and (run.choice.shortened or has_moved(turn)) and not turn.listed
        repeats = _repeats(run, whole) if may_point else set()
        brief = has_moved(turn) or run.continues or run.coding is not Coding.PLAIN
        given: dict[int, str] = {}
        if may_point and run.continues and run.guessed:
            given = _for_stretches(run, whole, neighbours, pointers)
        documents = []
        for rank, document in enumerate(run.documents):
            short = given.get(rank)
            if short is None and rank in repeats and cuts.get(rank) != ():
                short = pointers.to(document.text, brief)
            if short is None and rank in cuts:
                short = render(document.text, () if turn.added else cuts[rank])
            documents.append(document._replace(short=short))
        if points and not turn.listed:  # which a chat template may leave out
            whole.update(each.identity for each in documents if each.short is None)
        changed[index] = run._replace(documents=tuple(documents))
        if points and run.guessed:
            sent = (documents[rank] for rank in shown(changed[index]))
            neighbours.update(pairwise(each.text if each.short is None else "" for each in sent))
    return prompt.with_runs(changed)


def _repeats(run: Run, whole: Container[tuple[str, str]]) -> set[int]:
    """Paragraphs that may be one document are shortened only together."""
    ranks = {rank for rank, document in enumerate(run.documents) if document.identity in whole}
    if not run.guessed:
        return ranks
    return {rank for group in run.groups() if ranks.issuperset(group) for rank in group}


def _for_stretches(
    run: Run,
    whole: Container[tuple[str, str]],
    neighbours: Container[tuple[str, str]],
    pointers: Pointers,
) -> dict[int, str]:
    """In a chat, one pointer stands for paragraphs that an earlier turn has in the same row. They
    need not fill their group, which may be several documents whose edges are not yet known.
    """
    texts = [each.text for each in run.documents]
    stretches: list[list[int]] = []
    for rank, document in enumerate(run.documents):
        if document.follows and (texts[rank - 1], document.text) in neighbours and stretches:
            stretches[-1].append(rank)
        else:
            stretches.append([rank])
    given: dict[int, str] = {}
    for first, *rest in stretches:
        text = joined(texts[rank] for rank in (first, *rest))
        if run.documents[first].identity in whole and characters(text) >= _DOCUMENT:
            pointers.add([text])
            if pointer := pointers.to(text, brief=True):
                given |= {first: pointer} | dict.fromkeys(rest, "")
    return given


def has_repeats(runs: Iterable[Run]) -> bool:
    """Tell whether a run has a document of an earlier one, that is worth a pointer."""
    seen = set[tuple[str, str]]()
    for run in runs:
        long = [each.identity for each in run.documents if characters(each.text) > 2 * _QUOTED]
        if not seen.isdisjoint(long):
            return True
        seen.update(long)
    return False


def _quoting(form: str, text: str, length: int) -> str:
    """Fill in a text's opening, and its ending if the form has room for that."""
    if isinstance(text, Hashed):
        quoted = length * form.count("{}")
        frame = form.format("", "")
        share = quoted / max(text.characters, 1)
        return Hashed(form + text, len(frame) + quoted, tokens(frame) + round(share * text.tokens))
    return form.format(" ".join(text[:length].split()), " ".join(text[-length:].split()))

"""The steps that send a conversation's history as it was sent before, so that it stays cached."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from weaver.formats.transcript import Choice, Layout, Part, Run, Transcript, Turn, last_answer
from weaver.rewrite.labels import Edit, edited, shifted
from weaver.rewrite.memory import Memory, Numbers, digest
from weaver.rewrite.text import joined, turn_parts

_STILL_MAPPED = "miscited", "harm", "named", "setting"
"""Reasons to keep the client's labels that only stop new ones, and so yield to a signature."""


class Allowed(NamedTuple):
    """What may be done to one request."""

    off: bool = False
    """No new change is made. Only what a signature vouches for goes as it went before."""
    references: bool = False
    chunks_first: bool = False
    labels_stay: str = ""
    """Why labelled documents must keep the client's labels and order, if they must."""
    scores_stay: bool = False
    """Whether scores must stay in the documents' headers."""
    reader: Hashable = None
    """For `append_only`: whom the request is for. Only they are sent its documents again."""
    relocates: bool = True
    """Whether documents may leave another message for the user's, to be kept there."""
    bridges: bool = False
    has_tools: bool = False
    room: int = 0
    """The tokens that a prompt may have once weaver has added documents to it."""

    @property
    def bar_on_kept_labels(self) -> str:
        """Why no labelled document may be sent in a later turn, if none may."""
        return "labels" if self.labels_stay else "tools" if self.has_tools else ""


def recall(prompt: Transcript, memory: Memory, allowed: Allowed) -> Transcript:
    """Name each run, and settle every choice that is not free for this request."""
    turns = prompt.turns
    askers = _askers(turns)
    last_signed = max((n for n, turn in enumerate(turns) if turn.signed), default=-1)
    last_binding = max((n for n, turn in enumerate(turns) if turn.binds), default=-1)
    answered = last_answer(turns)
    runs = dict(prompt.runs())
    last_run = max(runs, default=-1)
    for index, run in runs.items():
        run = run._replace(name=digest("run", turns[askers[index]].name, index))
        is_bound = index < (last_binding if turns[index].instructs else last_signed)
        is_history = is_bound or askers[index] < answered
        choice = recalled(run, memory) if is_history and (is_bound or not allowed.off) else None
        labels_stay = allowed.labels_stay and not (
            is_bound and allowed.labels_stay in _STILL_MAPPED
        )
        if choice and not (choice.relabelled and labels_stay):
            run = run._replace(choice=choice)
        elif is_bound or allowed.off:
            run = run.as_it_came()
        elif run.labelled and (is_history or allowed.labels_stay):
            run = run.as_it_came().choose(shortened=allowed.references)
        else:
            run = _free(run, is_history, index == last_run).choose(shortened=allowed.references)
        runs[index] = run
    return prompt.with_runs(runs)


def _free(run: Run, is_history: bool, is_last: bool) -> Run:
    """An answer that weaver never saw was given to whole documents, in their place."""
    if run.pinned or (is_history and not is_last):
        return run.as_it_came()
    return run.choose(cuts={}, layout=Layout.AS_SENT) if is_history else run


def recalled(run: Run, memory: Memory) -> Choice | None:
    kept = memory.get(run.name)
    if kept is None or kept[3:4] != (len(run.documents),):
        return None
    numbers = iter(kept)
    layout, relabelled, shortened, count = islice(numbers, 4)
    order = tuple(islice(numbers, count))
    pairs = zip(numbers, numbers, strict=True)
    cuts = {rank: tuple(islice(pairs, spans)) for rank, spans in pairs}
    return Choice(order, cuts, Layout(layout), bool(relabelled), bool(shortened))


def choices(prompt: Transcript) -> dict[bytes, Numbers]:
    """Return what later calls must know of a prompt that is sent. They lack what weaver added."""
    own = (run for _, run in prompt.runs() if not any(each.added for each in run.documents))
    return {run.name: _packed(run.choice) for run in own}


def _packed(choice: Choice) -> Numbers:
    order = choice.order or ()
    flags = (int(each or 0) for each in (choice.layout, choice.relabelled, choice.shortened))
    cuts = ((rank, len(spans), *chain(*spans)) for rank, spans in (choice.cuts or {}).items())
    return (*flags, len(order), *order, *chain(*cuts))


def named(came: Transcript) -> Transcript:
    """Give each turn its name."""
    name = came.context
    turns = []
    for turn in came.turns:
        name = digest(name, turn.role, text=joined(_lasting(turn)).strip())
        turns.append(turn._replace(name=name))
    return came._replace(turns=tuple(turns))


def _lasting(turn: Turn) -> Sequence[Part]:
    """Open WebUI adds empty sources in a turn's later calls, and drops them with their template
    at the next turn. It is still the same turn.
    """
    if turn.run is None:
        return turn.before
    if not turn.run.documents:
        return turn.after
    return turn_parts(turn._replace(run=turn.run._replace(closing="")))


def _askers(turns: Sequence[Turn]) -> list[int]:
    """Return, for each turn, the one that ends its question. Instructions are followed by a whole
    chat, but must stay as they were once the model has bound a turn to them.
    """
    askers = []
    before_answer = before_signature = 0
    for index, turn in reversed(list(enumerate(turns))):
        if turn.binds:
            before_answer = before_signature = 0
        elif turn.role == "assistant":
            before_answer = 0
        elif turn.role == "user":
            before_answer = before_answer or index
            before_signature = before_signature or index
        last = before_signature if turn.instructs else before_answer
        askers.append(index if turn.role == "tool" else max(index, last))
    return askers[::-1]


def questions(turns: Sequence[Turn]) -> Iterator[list[Turn]]:
    """Yield, for each turn, the last two of the user's turns as far as the end of its question."""
    latest: list[list[Turn]] = []
    asked: list[Turn] = []
    for turn in turns:
        asked = [*asked[-1:], turn] if turn.role == "user" else asked
        latest.append(asked)
    return (latest[asker] for asker in _askers(turns))


def offsets(prompt: Transcript, text: str, edits: Sequence[Edit]) -> tuple[bytes, Numbers]:
    """Return a name for the client's copy of an answer, and the offsets of its labels."""
    asked = next((turn.name for turn in reversed(prompt.turns) if turn.role != "assistant"), b"")
    labels = [edit for edit in edits if edit.own]
    starts = shifted((edit.start for edit in labels), edits)
    numbers = ((start, int(edit.own)) for start, edit in zip(starts, labels, strict=True))
    return digest("answer", asked, text=edited(text, edits)), tuple(chain(*numbers))


def restore(prompt: Transcript, memory: Memory) -> Transcript:
    """Give answers the labels that the model wrote, where those still mean the same.

    Only documents that are sent ahead of an answer count, so that no later turn can change it.
    """
    if not any(each.own_label for _, run in prompt.runs() for each in run.documents):
        return prompt
    moved = (run for _, run in prompt.runs() if run.choice.layout)
    labels = {each.own_label: each.label for run in moved for each in run.documents}
    asked = b""
    turns = {}
    for index, turn in enumerate(prompt.turns):
        if turn.run:
            labels |= {each.own_label: each.label for each in turn.run.documents}
        if turn.role != "assistant":
            asked = turn.name
            continue
        parts = (_restored(part, asked, labels, memory) for part in turn.before)
        turns[index] = turn._replace(before=tuple(parts))
    return prompt.with_turns(turns)


def _restored(part: Part, asked: bytes, labels: dict[str, str], memory: Memory) -> Part:
    if not isinstance(part, str):
        return part
    numbers = memory.get(digest("answer", asked, text=part)) or ()
    edits = []
    for start, own in zip(numbers[::2], map(str, numbers[1::2]), strict=True):
        theirs = labels.get(own)
        if theirs and part.startswith(theirs, start):
            edits.append(Edit(start, start + len(theirs), own, own))
    return edited(part, edits) if edits else part

"""Which conversation a request belongs to, what it asks, and which of its turns are new."""

from collections.abc import Iterator, Sequence

from cachetools import LRUCache

from weaver.formats.transcript import Transcript, Turn, words_of
from weaver.rewrite.finders.finder import Span
from weaver.rewrite.text import joined, turn_text

_BRANCHES = 4
"""A user's turn that has been followed by so many others is a fixed example or a greeting."""
_REMEMBERED = 16_384
_LONGEST_PREAMBLE = 32


class Conversations:
    """A conversation is known by its first turn of the user's own. The caller holds a lock."""

    def __init__(self) -> None:
        self._next = LRUCache[int, set[int]](_REMEMBERED)

    def of(self, came: Transcript) -> int:
        return self._first_own(came, _names(came))

    def see(self, came: Transcript) -> int:
        names = _names(came)
        conversation = self._first_own(came, names)
        following = next(names, None)
        if following is not None:
            self._next.setdefault(conversation, set()).add(following)
        return conversation

    def _first_own(self, came: Transcript, names: Iterator[int]) -> int:
        """Take `names` only as far as that turn."""
        name = hash(came.context)
        for name in names:
            if len(self._next.get(name, ())) < _BRANCHES:
                break
        return name


def _names(came: Transcript) -> Iterator[int]:
    """Yield a hash for each of the user's turns, with those before it."""
    name = hash(came.context)
    for turn in came.turns[: 2 * _LONGEST_PREAMBLE]:
        if turn.role == "user":
            name = hash((name, turn_text(turn)))
            yield name


def new_turns(turns: Sequence[Turn]) -> set[int]:
    """Return those that no earlier call has had. Instructions may be new with each question."""
    answered = max((n for n, turn in enumerate(turns[:-1]) if turn.role == "assistant"), default=-1)
    new = set(range(answered + 1, len(turns)))
    is_asked = any(turns[index].role == "user" for index in new)
    if is_asked and not any(turn.binds for turn in turns):
        new.update(index for index, turn in enumerate(turns) if turn.instructs)
    return new


def question_of(came: Transcript, turn: Turn, text: str, documents: Span) -> int:
    """Return a hash of what a request says besides those documents."""
    start, end = documents
    asked = (each for each in came.turns if each.role == "user" and each is not turn)
    words = [joined(words_of(each.before)) for each in asked]
    arguments = repr(turn.call.arguments) if turn.call else ""
    around = text[:start], text[end:]
    if turn.role == "user" and not (words or all(map(str.strip, around))):
        # With no template on one side, the question may be the line at that end.
        lines = text[start:end].splitlines()
        words += [
            line
            for line, side in zip((lines[0], lines[-1]), around, strict=True)
            if not side.strip()
        ]
    return hash((*words, arguments, *(around if turn.role != "tool" else ())))

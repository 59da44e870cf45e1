"""The step that tells an application's own words from its user's, around a run of documents."""

import re
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice, zip_longest
from typing import NamedTuple

from weaver.excerpts.languages import names_by_place
from weaver.formats.transcript import Part, Run, Transcript, Turn, words_of
from weaver.rewrite.finders.finder import has_words
from weaver.rewrite.memory import Recent

_NEVER_SHARED = 16
"""After so many requests in a row that each began in a new way, the next is expected to."""
_LATELY = 8
"""Questions."""
_EXAMPLES = 32
"""A template has no more sentences that name a document."""
_SENTENCE_END = re.compile(r"\n|(?<=[.?!:]) (?!\d)")


class _Sighting(NamedTuple):
    """One text, and what stood beside it."""

    text: Hashable
    beside: int


class _Sightings(NamedTuple):
    before: _Sighting  # in the run's turn, with what comes after the run
    after: _Sighting
    prefix: _Sighting  # the whole prompt as far as the run, with its documents


class _Question(NamedTuple):
    """The hash of a user's words, and those of its sentences that name a document."""

    words: int
    naming: frozenset[int]


class Templates:
    """Text is a template's once it has stayed the same while the text beside it changed."""

    def __init__(self) -> None:
        self._seen = Recent[tuple[int, bool]](12_288)  # the first beside it, and whether others
        self._new_starts = Recent[int]()  # in a row, by context
        self._questions = Recent[tuple[_Question, ...]]()  # the latest, by context

    def recognise(self, prompt: Transcript) -> Transcript:
        """Say of each run what stands around it."""
        runs: dict[int, Run] = {}
        starts_vary = (self._new_starts.get(prompt.context) or 0) >= _NEVER_SHARED
        for index, run, sightings in _sightings(prompt):
            turn = prompt.turns[index]
            is_template = run.after_template or self._is_constant(sightings.before)
            run = run._replace(
                after_template=is_template and any_words(turn.after),
                before_template=self._is_constant(sightings.after),
            )
            is_first = not runs and not is_preceded(prompt.turns, index, run)
            shared = self._is_constant(sightings.prefix) or (is_first and not starts_vary)
            runs[index] = run._replace(shared=shared)
        return prompt.with_runs(runs)

    def learn(self, prompt: Transcript) -> None:
        """Take a prompt whose turns are named, and have not been changed."""
        every = list(_sightings(prompt))
        for index, run, sightings in every[:1]:
            if not is_preceded(prompt.turns, index, run):
                is_new = self._seen.get(sightings.prefix.text) is None
                count = self._new_starts.get(prompt.context) or 0
                self._new_starts.put(prompt.context, count + 1 if is_new else 0)
        for _, _, sightings in every[-1:]:
            for sighting in sightings:
                first, _ = self._seen.get(sighting.text) or (sighting.beside, False)
                self._seen.put(sighting.text, (first, self._is_constant(sighting)))
        if _is_labelled(prompt):
            question = _question(prompt)
            kept = question._replace(naming=frozenset(islice(question.naming, _EXAMPLES)))
            self._questions.put(prompt.context, (*self._others(prompt, question), kept)[-_LATELY:])

    def names_a_document(self, prompt: Transcript) -> bool:
        """Tell whether the user's question names a numbered document, as "source 2" does. A small
        model seldom finds that one by the key to weaver's labels.

        A sentence that has lately come with another question is a template's example of citing.
        """
        if not _is_labelled(prompt):
            return False
        question = _question(self.recognise(prompt))
        examples = (each.naming for each in self._others(prompt, question))
        return bool(question.naming.difference(*examples))

    def _others(self, prompt: Transcript, question: _Question) -> list[_Question]:
        lately = self._questions.get(prompt.context) or ()
        return [each for each in lately if each.words != question.words]

    def _is_constant(self, sighting: _Sighting) -> bool:
        first, varied = self._seen.get(sighting.text) or (sighting.beside, False)
        return varied or first != sighting.beside


def _sightings(prompt: Transcript) -> Iterator[tuple[int, Run, _Sightings]]:
    for index, run in prompt.runs():
        turn = prompt.turns[index]
        before = hash((prompt.context, "before", turn.before))
        after = hash((prompt.context, "after", turn.after))
        prefix = hash((prompt.turns[index - 1].name if index else b"", before))
        documents = hash(tuple(each.text for each in run.documents))
        sightings = _Sighting(before, after), _Sighting(after, before), _Sighting(prefix, documents)
        yield index, run, _Sightings(*sightings)


def _is_labelled(prompt: Transcript) -> bool:
    return any(run.labelled for _, run in prompt.runs())


def _question(prompt: Transcript) -> _Question:
    """Take the user's turns since the last answer. An application may add some, as reminders."""
    asked: list[Turn] = []
    for turn, following in zip_longest(prompt.turns, prompt.turns[1:]):
        if turn.role == "assistant" and following and following.role == "user":
            asked = []
        elif turn.role == "user":
            asked.append(turn)
    sides = (t.after if t.run and not asks_first(t, t.run) else t.before for t in asked)
    text = "\n".join(words for side in sides for words in words_of(side))
    labels = {each.label for _, run in prompt.runs() for each in run.documents}
    naming = (each for each in set(_SENTENCE_END.split(text)) if names_by_place(each, labels))
    return _Question(hash(tuple((t.before, t.after) for t in asked)), frozenset(map(hash, naming)))


def any_words(parts: Sequence[Part]) -> bool:
    return any(map(has_words, words_of(tuple(parts))))


def own_words(turn: Turn) -> str:
    """Return a turn's words, less the documents and what is known as a template."""
    before = () if turn.run and turn.run.after_template else turn.before
    after = () if turn.run and turn.run.before_template else turn.after
    return " ".join(words_of((*before, *after)))


def asks_first(turn: Turn, run: Run) -> bool:
    """Tell whether a user's turn has the question before its documents."""
    ends_alike = run.before_template or not any_words(turn.after)
    return turn.role == "user" and any_words(turn.before) and ends_alike and not run.after_template


def is_preceded(turns: Sequence[Turn], index: int, run: Run) -> bool:
    """Tell whether a user's words come before the run, so that its prefix is theirs alone."""
    if any(turn.role == "user" for turn in turns[:index]):
        return True
    asks_next = any(turn.role == "user" for turn in turns[index + 1 : index + 2])
    return asks_first(turns[index], run) and not asks_next

"""The step that tells an application's own words from its user's, around a run of documents."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from weaver.excerpts.languages import names_by_place
from weaver.formats.transcript import Hashed, Part, Run, Transcript, Turn, words_of
from weaver.rewrite.finders.finder import has_words
from weaver.rewrite.memory import Recent

_NEVER_SHARED = 16
"""After so many requests in a row that each began in a new way, the next is expected to."""
_LATELY = 8
"""Questions. Users write the same sentence too, but seldom so soon after each other."""
_EXAMPLES = 64
"""A template has no more sentences that could mean a document."""
_SENTENCE_END = re.compile(r"\n|(?<=[.?!:]) (?!\d)")
_NUMBER = re.compile(r"(?<!\d)\d{1,9}(?!\d)")


class _Sighting(NamedTuple):
    """The hashes of one text, and of what stood beside it."""

    text: int
    beside: int


class _Sightings(NamedTuple):
    before: _Sighting  # in the run's turn, with what comes after the run
    after: _Sighting
    prefix: _Sighting  # the whole prompt as far as the run, with its documents


class _Seen(NamedTuple):
    """A text's latest sighting. Time is counted in questions."""

    beside: int
    at: int
    varied_at: float
    """When it last stood beside something else."""


class _Traffic(NamedTuple):
    """That of one caller, model and set of tools."""

    new_starts: int = 0  # in a row
    questions: int = 0
    latest_question: int = 0


class Question(NamedTuple):
    """What the user's own words say of the numbered documents."""

    words: int
    """A hash of all that its turns say besides the documents."""
    names_one: bool = False
    """As "source 2" does. A small model seldom finds that one by the key to weaver's labels."""
    may_mean_one: bool = False
    """Whether any words that may be theirs do that, or have a number that is also a label."""
    sentences: Sequence[_Sighting] = ()
    """Those that could mean one, be they the user's or a template's examples of citing."""


class Templates:
    """Text is a template's once it has stayed the same while the text beside it changed."""

    def __init__(self) -> None:
        self._seen = Recent[_Seen](12_288)
        self._traffic = Recent[_Traffic]()  # by context

    def recognise(self, prompt: Transcript) -> Transcript:
        """Take a prompt whose turns are named. Say of each run what stands around it."""
        runs: dict[int, Run] = {}
        starts_vary = self._traffic_of(prompt).new_starts >= _NEVER_SHARED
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

    def question(self, prompt: Transcript) -> Question:
        """Take a prompt that has been recognised."""
        asked = _asked(prompt.turns)
        words = hash(tuple((turn.before, turn.after) for turn in asked))
        labels = {each.label for _, run in prompt.runs() if run.labelled for each in run.documents}
        if not labels:
            return Question(words)
        sightings = {
            sentence: _Sighting(hash((prompt.context, sentence)), words)
            for sentence in _sentences(asked)
            if names_by_place(sentence, labels) or labels & _numbers(sentence)
        }
        lately = self._traffic_of(prompt).questions - _LATELY
        own = [text for text, each in sightings.items() if self._varied_at(each) <= lately]
        likeliest = "\n".join(text for turn in asked for text in words_of(_asking_side(turn)))
        names_one = any(text in likeliest and names_by_place(text, labels) for text in own)
        return Question(words, names_one, bool(own), list(sightings.values())[:_EXAMPLES])

    def learn(self, prompt: Transcript, question: Question) -> None:
        """Take a prompt that has been recognised, and not changed."""
        new_starts, now, latest = self._traffic_of(prompt)
        every = list(_sightings(prompt))
        index, run, first = every[0]
        if not is_preceded(prompt.turns, index, run):
            new_starts = 0 if self._seen.get(first.prefix.text) else new_starts + 1
        _, _, last = every[-1]
        now += question.words != latest
        self._traffic.put(prompt.context, _Traffic(new_starts, now, question.words))
        for sighting in (*last, *question.sentences):
            self._seen.put(sighting.text, _Seen(sighting.beside, now, self._varied_at(sighting)))

    def _traffic_of(self, prompt: Transcript) -> _Traffic:
        return self._traffic.get(prompt.context) or _Traffic()

    def _varied_at(self, sighting: _Sighting) -> float:
        seen = self._seen.get(sighting.text)
        if seen is None:
            return -math.inf
        return seen.varied_at if seen.beside == sighting.beside else seen.at

    def _is_constant(self, sighting: _Sighting) -> bool:
        return self._varied_at(sighting) > -math.inf


def _sightings(prompt: Transcript) -> Iterator[tuple[int, Run, _Sightings]]:
    for index, run in prompt.runs():
        turn = prompt.turns[index]
        before = hash((prompt.context, "before", turn.before))
        after = hash((prompt.context, "after", turn.after))
        prefix = hash((prompt.turns[index - 1].name if index else b"", before))
        documents = hash(tuple(each.text for each in run.documents))
        sightings = _Sighting(before, after), _Sighting(after, before), _Sighting(prefix, documents)
        yield index, run, _Sightings(*sightings)


def _asked(turns: Sequence[Turn]) -> list[Turn]:
    """Return the user's turns since the last answer. An application may add some, as reminders."""
    asked: list[Turn] = []
    for turn, following in zip_longest(turns, turns[1:]):
        if turn.role == "assistant" and following and following.role == "user":
            asked = []
        elif turn.role == "user":
            asked.append(turn)
    return asked


def _asking_side(turn: Turn) -> tuple[Part, ...]:
    return turn.after if turn.run and not asks_first(turn, turn.run) else turn.before


def _sentences(turns: Sequence[Turn]) -> Iterator[str]:
    for turn in turns:
        before = () if turn.run and turn.run.after_template else turn.before
        for text in words_of((*before, *turn.after)):
            if not isinstance(text, Hashed):
                yield from _SENTENCE_END.split(text)


def _numbers(text: str) -> set[str]:
    """Return those that could be a client's label, in whatever script they are written."""
    return {str(int(digits)) for digits in _NUMBER.findall(text)}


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

"""Passages: each sentence together with those that it needs, to mean what it meant in place."""

# ruff: noqa: RUF001

from collections.abc import Iterator, Sequence
from itertools import pairwise

import regex

from weaver.excerpts.languages import Grammar
from weaver.excerpts.sentences import UNMARKED, Sentence

Passage = tuple[int, ...] | range
"""The numbers of some of a chunk's sentences."""
Link = tuple[int, int]
"""A sentence, and one that it needs."""

LONGEST = 32
"""A sentence that needs more than so many others needs its whole chunk."""

_LABEL = regex.compile(
    r"^[-*>\s]{0,8}+(?:[\[(]?\d[\d:.]{3,11}+[\])]?\s)?"  # a time
    r"((?:[^\s:：。，,]{1,24}+ ){0,3}[^\s:：。，,]{1,24}+)(?: ?[(\[][^()\[\]\n]{1,40}+[)\]])?"
    r" ?(?::(?!//|\d)|：)",
    regex.MULTILINE,
)
_ASKS = regex.compile(
    r"[?？؟][\p{Pe}*_]{0,3}\s*+$|^\W{0,8}+(?:q\d{0,3}|questions?|query|frage|pregunta|pergunta"
    r"|domanda|vraag|pytanie|soru|вопрос|问题?|問題?|質問|질문)\W{0,3}[:：.]",
    regex.MULTILINE,
)
_ANNOUNCES = regex.compile(
    r"[:：][*_]{0,3}[ \t]*+$|\b(?:the following|as follows|these are|here are|below|folgende\w?"
    r"|siguientes|suivante?s|seguenti|seguintes|volgende|следующие)\b|以下|如下|下列|下記|다음과",
    regex.MULTILINE,
)
_OPENING = regex.compile(r"^\W*+")
_BLANK_LINE = regex.compile(r"\n[^\S\n]*+\n|\r\r")


def passages(text: str, sentences: Sequence[Sentence], grammar: Grammar) -> list[Passage]:
    """Return each sentence's passage. A heading that is chosen brings what it introduces.

    In an unknown language a sentence brings both its neighbours, since either may govern it.
    """
    said = [text[each.start : each.end].lower() for each in sentences]
    links = (
        *_headings(sentences, said),
        *_answers(text, sentences, said),
        *_records(sentences, said),
        *_neighbours(sentences, said, grammar),
    )
    needs: list[list[int]] = [[] for _ in sentences]
    for number, needed in links:
        needs[number].append(needed)
    reach = int(not grammar.is_known)
    found = []
    for number, sentence in enumerate(sentences):
        last = min(number + sentence.is_heading + reach, len(sentences) - 1)
        found.append(_closure(set(range(max(number - reach, 0), last + 1)), needs))
    return found


def _closure(found: set[int], needs: Sequence[Sequence[int]]) -> Passage:
    waiting = list(found)
    while waiting:
        if len(found) > LONGEST:
            return range(len(needs))
        for needed in needs[waiting.pop()]:
            if needed not in found:
                found.add(needed)
                waiting.append(needed)
    return tuple(sorted(found))


def _headings(sentences: Sequence[Sentence], said: Sequence[str]) -> Iterator[Link]:
    """A sentence needs the headings above it. A question, or "as follows:", is one too."""
    above: list[tuple[int, int]] = []
    for number, sentence in enumerate(sentences):
        level = sentence.level
        while level and above and UNMARKED > level <= above[-1][1]:
            above.pop()
        if above:
            yield number, above[-1][0]
        is_title = number == 0 and level == UNMARKED
        if level or _ANNOUNCES.search(said[number]):
            above.append((number, 0 if is_title else level or UNMARKED))


def _answers(text: str, sentences: Sequence[Sentence], said: Sequence[str]) -> Iterator[Link]:
    """A question and the first paragraph of its answer need each other. The rest needs it too."""
    question = None
    is_first = False
    for number, sentence in enumerate(sentences):
        asks = _ASKS.search(said[number]) is not None
        if question is not None:
            gap = text[sentences[number - 1].end : sentence.start]
            is_next = number == question + 1
            is_first &= is_next or not (asks or _BLANK_LINE.search(gap))
            if is_first and not (asks and _is_answered(said[question])):
                yield number - 1, number
            if not asks:
                yield number, question
        if asks:
            question = number
            is_first = True
        elif sentence.is_heading:
            question = None


def _is_answered(question: str) -> bool:
    return not question.rstrip().endswith(("?", "？", "؟"))


def _records(sentences: Sequence[Sentence], said: Sequence[str]) -> Iterator[Link]:
    """A sentence needs its speaker's or its field's name, and a record's fields need each other.

    A record ends at a marked heading, and wherever the first name comes again.
    """
    opening = None
    field = None
    for number, sentence in enumerate(said):
        names = _LABEL.findall(sentence) if ":" in sentence or "：" in sentence else []
        if (sentences[number].level or UNMARKED) < UNMARKED:
            field = None
        if field is not None and names[:1] != [opening]:
            yield number, field
            if names:
                yield field, number
        if names:
            opening = opening or names[0]
            field = number


def _neighbours(
    sentences: Sequence[Sentence], said: Sequence[str], grammar: Grammar
) -> Iterator[Link]:
    """A sentence needs the one that it points to, and a following one that limits or denies it.

    A limit reaches back along the pointers.
    """
    is_limited = False
    for before, number in reversed(list(pairwise(range(len(said))))):
        if sentences[number].is_heading:
            is_limited = False
            continue
        words = _OPENING.sub("", said[number], 1)
        points = grammar.pointers.search(words) is not None
        limits = grammar.limits.search(words) is not None
        is_limited = limits or (points and is_limited)
        if points:
            yield number, before
        if is_limited and not sentences[before].is_heading:
            yield before, number

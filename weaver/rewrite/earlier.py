"""The documents of a chat's earlier turns, and when the chat must start afresh without them.

The proxy's `append_only` and the prompt builder's both decide by this.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise, repeat

from weaver.formats.transcript import Document, Hashed
from weaver.rewrite.memory import Recent
from weaver.rewrite.text import tokens

GROWTH = 3
"""A prompt is at most so many times as long as it would be without earlier turns' documents."""

_WORD = re.compile(r"[^\s\u0e00-\u9fff]++|\S")
"""In a script that has no spaces, each character counts as a word."""
_ALIKE = 0.5
_HELD = 0.8
"""Two versions of a text share half of the longer one's pairs of words, or most of the other's."""
_NEARER = 0.8
"""They differ by at most this part of what either differs from the others in its retrieval."""
_SHORT = 20
"""A text of fewer pairs, such as a heading, is no version of a longer one that holds it."""
_RETRIEVALS = 16
_COMPARISONS = 16_384
"""With more, weaver cannot be sure in time, and takes a version to have come."""
_WORDS = 400
"""Only so many of a text's first and last words are compared."""

Documents = Sequence[Document]
Pairs = frozenset[int]


class Earlier:
    """Takes the documents of each retrieval that the chat still holds."""

    def __init__(self, retrievals: Iterable[Documents]) -> None:
        self.retrievals = list(retrievals)
        self.documents = [each for documents in self.retrievals for each in documents]
        self._same = {each.identity: each for each in reversed(self.documents)}
        self._texts = {text for text, _ in self._same}

    def has(self, document: Document) -> bool:
        return document.text in self._texts

    def absent_from(self, documents: Documents) -> int:
        """Return the tokens of those that a retrieval lacks."""
        return sum(map(tokens, self._texts.difference(each.text for each in documents)))

    def returning(self, documents: Documents) -> tuple[int, int]:
        """Of those that the last retrieval lacked: the tokens of all, and of those in this one."""
        lacked = self._texts.difference(each.text for each in self.retrievals[-1])
        back = lacked.intersection(each.text for each in documents)
        return sum(map(tokens, lacked)), sum(map(tokens, back))

    def labels(self, documents: Documents) -> list[str]:
        """Return weaver's label for each that the chat has, and else "". Twins share none."""
        unused = dict(self._same)
        found = (unused.pop(each.identity, None) for each in documents)
        return [each.own_label if each else "" for each in found]


class Versions:
    """Tells whether a retrieval has another version of an earlier document. It holds no text.

    A version has the same title or id, if this application has one for each document. Or it has
    much of the same text, and more of it than documents have that were retrieved together. Two
    texts that have been in one retrieval are two documents.
    """

    def __init__(self) -> None:
        self._pairs = Recent[Pairs](1024)
        self._shared = Recent[bool]()  # kinds of name that several documents have had at once
        self._retrievals = Recent[tuple[int, ...]](32_768)  # the latest that had each text
        self._outdated = Recent[bool](32_768)  # until each is retrieved again

    def see(self, context: bytes, documents: Documents) -> None:
        keys = [hash((context, each.text)) for each in documents]
        retrieval = hash(frozenset(keys))
        for key in keys:
            if self._outdated.get(key):
                self._outdated.put(key, False)
            known = self._retrievals.get(key) or ()
            if retrieval not in known:
                self._retrievals.put(key, (*known[1 - _RETRIEVALS :], retrieval))

    def outdate(self, context: bytes, earlier: Earlier, retrievals: Sequence[Documents]) -> bool:
        """Take all of a request's own. `context` stands for the application."""
        present = {each.text for documents in retrievals for each in documents}
        gone = {
            old.text: (old, olds)
            for olds in earlier.retrievals
            for old in olds
            if old.text not in present
        }
        if any(self._outdated.get(hash((context, text))) for text in gone):
            return True
        arrivals = [(new, news) for news in retrievals for new in news if not earlier.has(new)]
        if len(gone) * len(arrivals) > _COMPARISONS:
            return True
        kinds = self._naming(context, [*earlier.retrievals, *retrievals])
        outdated = {
            old.text
            for old, olds in gone.values()
            for new, news in arrivals
            if _share_a_name(old, new, kinds) or self._are_alike(old, olds, new, news)
            if not self._have_met(context, old, new)
        }
        for text in outdated:
            self._outdated.put(hash((context, text)), True)
        return bool(outdated)

    def names(self, context: bytes, documents: Documents) -> list[str | None]:
        """Return the name that stands for each document in all its versions, if there is one."""
        kinds = self._naming(context, [documents])
        return [next(_names(each, kinds), (None, None))[1] for each in documents]

    def _naming(self, context: bytes, retrievals: Sequence[Documents]) -> list[str]:
        """Return the kinds of name that tell documents apart. A file's name seldom does."""
        kinds = []
        for kind in ("title", "heading"):
            if self._shared.get((context, kind)):
                continue
            if any(_has_namesakes(documents, kind) for documents in retrievals):
                self._shared.put((context, kind), True)
            elif kind == "title" or len({d.heading for each in retrievals for d in each}) > 1:
                kinds.append(kind)
        return kinds

    def _have_met(self, context: bytes, one: Document, other: Document) -> bool:
        first, second = (self._retrievals.get(hash((context, each.text))) for each in (one, other))
        return not set(first or ()).isdisjoint(second or ())

    def _are_alike(self, old: Document, olds: Documents, new: Document, news: Documents) -> bool:
        likeness = self._likeness(old, new)
        if likeness < _ALIKE:
            return False
        beside = chain(zip(repeat(old), olds), zip(repeat(new), news))
        others = (pair for pair in beside if pair[0].text != pair[1].text)
        return all(1 - likeness < _NEARER * (1 - self._likeness(*pair)) for pair in others)

    def _likeness(self, one: Document, other: Document) -> float:
        first, second = self._pairs_of(one.text), self._pairs_of(other.text)
        shorter, longer = sorted((len(first), len(second)))
        shared = len(first & second)
        return max(shared / max(longer, 1), shared / max(shorter, _SHORT) * _ALIKE / _HELD)

    def _pairs_of(self, text: str) -> Pairs:
        if isinstance(text, Hashed):
            return Pairs()
        pairs = self._pairs.get(hash(text))
        if pairs is None:
            words = _WORD.findall(text.lower())
            del words[_WORDS // 2 : -_WORDS // 2]
            pairs = Pairs(map(hash, pairwise(["", *words, ""])))
            self._pairs.put(hash(text), pairs)
        return pairs


def _names(document: Document, kinds: Sequence[str]) -> Iterator[tuple[str, str]]:
    for kind in kinds:
        name = document.title if kind == "title" else document.heading
        if re.search(r"\w", name):
            yield kind, name


def _has_namesakes(documents: Documents, kind: str) -> bool:
    names = {each.text: name for each in documents for name in _names(each, [kind])}
    return len(set(names.values())) < len(names)


def _share_a_name(one: Document, other: Document, kinds: Sequence[str]) -> bool:
    return not set(_names(one, kinds)).isdisjoint(_names(other, kinds))

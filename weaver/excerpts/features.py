"""The model of evidence: what it is told of each sentence, and its boosted trees.

Nearly all of it is shares of the query's terms, each weighted by its rarity within the request.
That is why a model that was trained on English serves other languages.
"""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from weaver.errors import NothingToGoOn
from weaver.excerpts.chunks import SHAPES, AnalyzedChunk
from weaver.excerpts.languages import content, grammar, is_fragment, languages, words

Array = NDArray[Any]

_EARLIER = 0.6
"""The weight of a term that is not in the query's last line, as of a chat's previous question."""
_FRAGMENT, _STRAY = 0.25, 0.05
"""The weights of a few characters where a script gives no words, and of those that no chunk has.
Most of the latter only straddle two words."""
_FOUND, _FOUND_IN_DOUBT = 0.2, 0.5
"""The share of the query that the chunks must hold; more, if its language is unknown."""
_MOSTLY = 0.7
"""The share of a title that names its chunk."""
_LEADS = 2
"""The best chunks, whose best sentences may name the next hop."""

_ROWS = 512
"""Sentences that go down the trees together, which bounds the memory."""


class Query(NamedTuple):
    languages: frozenset[str]
    terms: Array
    weights: Array
    """Of each term, if the chunks have it."""
    missing: Array
    """And if they do not."""
    is_follow_up: bool

    def may_match(self, chunk: AnalyzedChunk) -> bool:
        """Tell whether the two may be in the same language."""
        are_known = self.languages and chunk.languages
        return not (are_known and self.languages.isdisjoint(chunk.languages))


def read_query(text: str, chunks: Sequence[AnalyzedChunk]) -> Query:
    spoken = languages(words(text))
    known = grammar(spoken.union(*(chunk.languages for chunk in chunks)))
    asked = content(text, known)
    earlier, _, last = text.strip().rpartition("\n")
    latest = content(last, known) if earlier else asked
    recency = np.array([1 if term in latest else _EARLIER for term in asked])
    fragments = np.array([is_fragment(term) for term in asked.values()], bool)
    strays = fragments & np.array([len(term) > 1 for term in asked.values()], bool)
    weights = recency * np.where(fragments, _FRAGMENT, 1)
    missing = np.where(strays, _STRAY, weights)
    return Query(spoken, np.array([*asked], np.int64), weights, missing, bool(earlier))


class _Postings:
    """A request's postings, with its terms, sentences and chunks each numbered from 0."""

    def __init__(self, chunks: Sequence[AnalyzedChunk], query: Query) -> None:
        hashes, numbers, firsts, subjects, fragments = np.concatenate(
            [c.postings for c in chunks], axis=1
        )
        vocabulary, terms = np.unique(np.concatenate([hashes, query.terms]), return_inverse=True)
        self.terms = len(vocabulary)
        self.asked = terms[len(hashes) :]

        self.chunks = len(chunks)
        sizes = np.array([len(chunk.spans) for chunk in chunks])
        self.starts = sizes.cumsum() - sizes
        self.chunk_of = np.arange(len(chunks)).repeat(sizes)
        """Each sentence's. What follows has an entry for each posting."""

        self.term = terms[: len(hashes)]
        self.chunk = np.arange(len(chunks)).repeat([c.postings.shape[1] for c in chunks])
        self.sentence = numbers + self.starts[self.chunk]
        self.is_first = firsts.astype(bool)
        self.is_subject = subjects.astype(bool)
        self.size = np.where(fragments, _FRAGMENT, 1)
        self.subject_size = np.maximum(self.by_chunk(self.is_subject), 1)

    def by_sentence(self, values: Array) -> Array:
        return np.bincount(self.sentence, values, len(self.chunk_of))

    def by_chunk(self, values: Array) -> Array:
        """Sum them, with each term of a chunk taken once."""
        return np.bincount(self.chunk, values * self.is_first, self.chunks)

    def named_by(self, postings: Array) -> Array:
        """Return the share of each chunk's subject that is among those postings."""
        share: Array = self.by_chunk(postings & self.is_subject) / self.subject_size
        return share

    def shared_with(self, postings: Array) -> Array:
        """Tell for each posting whether one of those has its term."""
        held = np.zeros(self.terms, bool)
        held[self.term[postings]] = True
        return held[self.term]


def features(query: Query, chunks: Sequence[AnalyzedChunk]) -> dict[str, Array]:
    """Return a column for each feature, with a row for each sentence. Every chunk must have one."""
    index = _Postings(chunks, query)
    of = index.chunk_of
    counts = np.bincount(index.term, minlength=index.terms)[index.asked]
    mass = np.where(counts, query.weights, query.missing)
    is_in_doubt = not query.languages and any(chunk.languages for chunk in chunks)
    if mass[counts > 0].sum() <= mass.sum() * (_FOUND_IN_DOUBT if is_in_doubt else _FOUND):
        raise NothingToGoOn("the chunks hold too few of the query's words")

    worth = mass * np.log1p(len(of) / np.maximum(counts, 1))
    weights = np.zeros(index.terms)
    weights[index.asked] = worth / worth.sum()
    matched = weights[index.term]
    own = index.by_sentence(matched)
    whole = index.by_chunk(matched)

    # A sentence is read with its chunk's subject, which it may leave unsaid.
    beyond_subject = index.by_sentence(matched * ~index.is_subject)
    read = beyond_subject + index.by_chunk(matched * index.is_subject)[of]
    best = read.argmax()
    peaks = np.maximum.reduceat(read, index.starts) / read[best]
    in_best = index.shared_with(index.sentence == best)
    in_best_chunk = index.shared_with(index.chunk == of[best])
    named_by_lead, linked, names_other = _links(index, read, peaks, matched > 0)
    shapes = dict(zip(SHAPES, np.concatenate([c.shapes for c in chunks], axis=1), strict=True))
    named_by_lead *= shapes["is_titled"][index.starts]

    of_sentence = {
        "own": own,
        "beyond_subject": beyond_subject,
        "against_best": read / read[best],
        "before": np.concatenate([[0], own[:-1] * (of[1:] == of[:-1])]) / read[best],
        "best_lacks": index.by_sentence(matched * ~in_best),
        "linked": linked,
        "names_other": names_other,
        **shapes,
    }
    of_chunk = {
        "rank": np.arange(len(chunks)),
        "chunk": whole,
        "chunk_against_best": whole / whole.max(),
        "peak_against_best": peaks,
        "best_chunk_lacks": index.by_chunk(matched * ~in_best_chunk),
        "named_by_query": index.named_by(matched > 0),
        "named_by_lead": named_by_lead,
    }
    of_request = {
        "best": read[best],
        "runner_up": np.sort(peaks)[-2:].min(),
        "first_chunk": whole[0],
        "top_chunks": whole[:5].mean(),
        "query_size": mass.sum(),
        "is_follow_up": query.is_follow_up,
        "most_lacked": of_chunk["best_chunk_lacks"].max(),
        "most_named_by_query": of_chunk["named_by_query"].max(),
        "most_named_by_lead": named_by_lead.max(),
    }
    ones = np.ones(len(of))
    return {
        **of_sentence,
        **{name: values[of] for name, values in of_chunk.items()},
        **{name: value * ones for name, value in of_request.items()},
    }


class _Links(NamedTuple):
    named_by_lead: Array
    """By chunk: the strength of the best chunk that names it, if one of the leads does."""
    linked: Array
    """By sentence: the rare terms that it shares with such a chunk's best sentence."""
    names_other: Array
    """By sentence: how much it names of other chunks' subjects."""


def _links(index: _Postings, read: Array, peaks: Array, is_asked: Array) -> _Links:
    """A second hop is about something that the first hop names, and the query does not."""
    holders = np.bincount(index.term, index.is_first, index.terms)[index.term]
    rarity = ~is_asked * index.size**2 / np.maximum(holders - 1, 1)
    named = np.zeros(index.chunks)
    linked = np.zeros(len(read))
    for lead in np.argsort(-peaks, kind="stable")[:_LEADS]:
        inside = index.chunk == lead
        best = np.where(index.chunk_of == lead, read, -1).argmax()
        in_chunk = index.shared_with(inside) & ~inside
        in_sentence = index.shared_with(index.sentence == best) & ~inside
        is_known = is_asked | index.shared_with(inside & index.is_subject)
        is_news = index.named_by(in_chunk & ~is_known) > 0
        is_named = is_news & (index.named_by(in_chunk) > _MOSTLY)
        named = np.maximum(named, is_named * peaks[lead])
        linked = np.maximum(linked, index.by_sentence(in_sentence * rarity) * peaks[lead])
    shares = (index.is_subject & index.is_first) / index.subject_size[index.chunk]
    naming = np.bincount(index.term, shares, index.terms)[index.term]
    return _Links(named, linked, index.by_sentence(naming * rarity * ~index.is_subject))


class Trees:
    """Each tree is complete, and stored level by level. A value over a threshold goes right."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self._names: list[str] = stored["names"]
        self._depth: int = stored["depth"]
        unused = np.zeros((len(stored["leaves"]), 1), np.intp)
        # With its root at 1, node n has the children 2n and 2n + 1.
        self._features = np.hstack([unused, stored["features"]]).ravel()
        self._thresholds = np.hstack([unused, stored["thresholds"]]).ravel()
        self._leaves = np.array(stored["leaves"]).ravel()
        self._starts = np.arange(len(unused)) << self._depth

    def chances(self, columns: Mapping[str, Array]) -> Array:
        rows = np.array([columns[name] for name in self._names]).T
        odds = [self._log_odds(rows[at : at + _ROWS]) for at in range(0, len(rows), _ROWS)]
        chances: Array = 1 / (1 + np.exp(-np.concatenate(odds)))
        return chances

    def _log_odds(self, rows: Array) -> Array:
        values = rows.ravel()
        row_starts = np.arange(0, rows.size, rows.shape[1])[:, None]
        nodes: Array = np.ones(1, np.intp)
        for _ in range(self._depth):
            places = self._starts + nodes
            value = values.take(row_starts + self._features.take(places))
            nodes = 2 * nodes + (value > self._thresholds.take(places))
        total: Array = self._leaves.take(nodes + (self._starts - (1 << self._depth))).sum(axis=1)
        return total


@cache
def shipped() -> Trees:
    return Trees(json.loads(files("weaver.excerpts").joinpath("trees.json").read_bytes()))

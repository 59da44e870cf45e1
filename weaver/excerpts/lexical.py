"""The default scorer, which needs no model.

A sentence scores the query's terms that it holds, each weighted by its rarity within the request.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from weaver.errors import NothingToGoOn
from weaver.excerpts.chunks import AnalyzedChunk, content
from weaver.excerpts.languages import languages
from weaver.excerpts.terms import words

_BEFORE, _AFTER = 0.4, 0.1
"""Of its neighbours' scores. The sentence before may name what this one calls "it"."""
_EARLIER = 0.6
"""The weight of a term that is not in the query's last line, as of a chat's previous question."""
_OPENING = 1.25
"""A chunk's first sentence tends to say what its subject is."""
_NAMED = 0.3
"""Of the whole query's weight, for a chunk whose heading the query or a top chunk mentions."""
_TOP = 2
_LENGTH, _RANK = 0.2, 0.2
_FOUND, _FOUND_IN_DOUBT = 0.2, 0.5
"""The share of the query's terms that the chunks must hold; more, if its language is unknown."""


def score(
    query: str, chunks: Sequence[AnalyzedChunk], ranks: Sequence[int]
) -> dict[int, list[float]]:
    """Score the sentences of those ranks. A chunk that cannot be judged is left out."""
    earlier, _, last = query.strip().rpartition("\n")
    said = [*words(earlier), *(latest := words(last))]
    spoken, written = languages(said), frozenset[str]().union(*(c.languages for c in chunks))
    if spoken:
        ranks = [r for r in ranks if not chunks[r].languages or spoken & chunks[r].languages]
    if not ranks:
        raise NothingToGoOn("the query is in another language than the chunks")
    asked = content(said, spoken | written)
    # Sums must not vary between processes, as hashes do.
    found = [sorted(c.postings.keys() & asked.keys(), key=asked.__getitem__) for c in chunks]
    counts: Counter[int] = Counter()
    for chunk, some in zip(chunks, found, strict=True):
        for term in some:
            counts[term] += len(chunk.postings[term])
    if len(counts) <= len(asked) * (_FOUND_IN_DOUBT if written and not spoken else _FOUND):
        raise NothingToGoOn("the chunks hold too few of the query's words")
    total = sum(len(chunk.spans) for chunk in chunks)
    weights = {term: math.log(1 + total / count) for term, count in counts.items()}
    if earlier:
        for term in weights.keys() - content(latest, spoken | written):
            weights[term] *= _EARLIER
    named, scores = _NAMED * sum(weights.values()), {}
    for rank in ranks:
        chunk = chunks[rank]
        own = [0.0] * len(chunk.spans)
        for term in found[rank]:
            for n in chunk.postings[term]:
                own[n] += weights[term]
        others = [other.postings for other in chunks[:_TOP] if other is not chunk]
        bonus = named * _mentions(chunk, weights, others) if chunk.titled else 0
        scores[rank] = _in_context(chunk, own, bonus, 1 + _RANK * rank)
    return scores


def _mentions(
    chunk: AnalyzedChunk, query: Mapping[int, object], others: Sequence[Mapping[int, object]]
) -> float:
    """The second hop of a question is often a chunk about something that the first hop names."""

    def share(terms: Mapping[int, object]) -> float:
        return sum(term in terms for term in chunk.heading) / max(len(chunk.heading), 1)

    return share(query) ** 2 + max(map(share, others), default=0) ** 2


def _in_context(
    chunk: AnalyzedChunk, own: list[float], bonus: float, discount: float
) -> list[float]:
    """The first sentence gets the chunk's whole bonus, and the others half."""
    near = zip(own, [0.0, *own], [*own[1:], 0.0], strict=False)
    scores = [
        value + _BEFORE * before + _AFTER * after + bonus / 2 for value, before, after in near
    ]
    first = int(chunk.titled)
    scores[first] = _OPENING * (scores[first] + bonus / 2)
    return [
        value / (math.pow(tokens, _LENGTH) * discount)
        for value, tokens in zip(scores, chunk.tokens, strict=True)
    ]

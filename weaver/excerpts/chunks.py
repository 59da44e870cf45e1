"""A chunk's passages and terms, worked out once and kept in a bounded cache.

It holds offsets and hashes, and no text, so `forget` has nothing to take out of it.
"""

import re
from itertools import islice
from operator import attrgetter

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from weaver.excerpts.languages import Grammar, content, grammar, is_fragment, languages, words
from weaver.excerpts.passages import passages
from weaver.excerpts.sentences import Sentence, split
from weaver.inputs.tokens import estimate
from weaver.support.threads import ForkSafeLock

CACHE_BYTES = 64 * 2**20
_SUBJECT = 3
"""A chunk with no title is taken to name its subject in so many terms, at its start."""
_TITLE = re.compile(r"[^\r\n(]{1,100}")
"""A title, less an aside such as "(film)"."""
_YEAR = re.compile(r"(?<!\d)\d{4}(?!\d)")


SHAPES = "tokens", "place", "sentences", "is_heading", "is_titled", "has_year"
"""What is known of a sentence without a query."""


class AnalyzedChunk:
    """A text that is not blank. A "sentence" is any piece that `split` gives, such as a table."""

    __slots__ = "languages", "opening", "passages", "postings", "shapes", "size", "spans", "tokens"

    def __init__(self, text: str) -> None:
        self.languages = languages(words(text))
        known = grammar(self.languages)
        sentences = split(text, self.languages)
        said = [text[each.start : each.end] for each in sentences]
        self.spans = [(each.start, each.end) for each in sentences]
        self.passages = passages(text, sentences, known)
        self.opening = int(sentences[0].is_heading)
        """The number of the first sentence that is no title."""
        self.tokens = list(map(estimate, said))
        self.postings = _postings(sentences[0], said, known)
        self.shapes = _shapes(sentences, said, self.tokens)
        members = sum(len(each) for each in self.passages if isinstance(each, tuple))
        self.size = self.postings.nbytes + 260 * len(said) + 8 * members + 1200  # bytes, at most


def _postings(first: Sentence, said: list[str], known: Grammar) -> NDArray[np.int64]:
    """Return five rows, with an entry for each term of each sentence: its hash, the sentence's
    number, and whether it is new to the chunk, names the chunk's subject, and is a fragment.
    """
    held = [content(each, known) for each in said]
    title = _TITLE.match(said[0]) if first.level else None
    opening = content(title[0], known) if title else held[0]
    names = (key for key, term in opening.items() if len(term) > 1 or not is_fragment(term))
    subject = set(names if title else islice(names, _SUBJECT))
    seen = set[int]()
    postings = []
    for number, some in enumerate(held):
        for key, term in some.items():
            postings.append((key, number, key not in seen, key in subject, is_fragment(term)))
        seen.update(some)
    return np.array(postings, np.int64).reshape(-1, 5).T.copy()


def _shapes(sentences: list[Sentence], said: list[str], tokens: list[int]) -> NDArray[np.float32]:
    """Return a row for each of `SHAPES`."""
    count = len(sentences)
    heading = int(sentences[0].is_heading)
    rows = (
        tokens,
        [max(number - heading, 0) for number in range(count)],
        [count - heading] * count,
        [each.is_heading for each in sentences],
        [sentences[0].level is not None] * count,
        [_YEAR.search(each) is not None for each in said],
    )
    return np.array(rows, np.float32)


class ChunkCache:
    def __init__(self, size: int = CACHE_BYTES) -> None:
        self._chunks: LRUCache[tuple[int, int], AnalyzedChunk] = LRUCache(size, attrgetter("size"))
        self._guard = ForkSafeLock()

    def get(self, text: str) -> AnalyzedChunk:
        key = hash(text), len(text)
        with self._guard.lock:
            chunk = self._chunks.get(key)
        if chunk is None:
            chunk = AnalyzedChunk(text)
            if chunk.size <= self._chunks.maxsize:
                with self._guard.lock:
                    self._chunks[key] = chunk
        return chunk

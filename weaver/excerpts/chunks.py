"""A chunk's sentences and terms, worked out once and kept in a bounded cache.

It holds offsets and hashes, and no text, so `forget` has nothing to take out of it.
"""

from operator import attrgetter

from cachetools import LRUCache

from weaver.excerpts.languages import is_function_word, languages
from weaver.excerpts.sentences import is_heading, split
from weaver.excerpts.terms import terms, words
from weaver.inputs.tokens import estimate
from weaver.support.threads import ForkSafeLock

CACHE_BYTES = 64 * 2**20


class AnalyzedChunk:
    """A "sentence" here is any unit that `split` gives, so it may be a table."""

    __slots__ = "heading", "languages", "postings", "size", "spans", "titled", "tokens"

    def __init__(self, text: str) -> None:
        self.spans = split(text)
        sentences = [text[start:end] for start, end in self.spans]
        self.tokens = [*map(estimate, sentences)]
        self.titled = len(sentences) > 1 and is_heading(text, self.spans[0])
        each = [*map(words, sentences)]
        self.languages = languages([word for some in each for word in some])
        held = [tuple(content(some, self.languages)) for some in each]
        self.heading = held[0] if self.titled else ()
        self.postings: dict[int, list[int]] = {}
        for n, some in enumerate(held):
            for term in some:
                self.postings.setdefault(term, []).append(n)
        entries = 180 * len(self.postings) + 20 * sum(map(len, held)) + 220 * len(each)
        self.size = entries + 1000  # bytes, on the high side


def content(some: list[str], among: frozenset[str]) -> dict[int, str]:
    """Return the terms of those words by their hashes, less those languages' function words."""
    telling = (word for word in some if not is_function_word(word, among))
    return {hash(term): term for word in telling for term in terms(word)}


class ChunkCache:
    def __init__(self, size: int = CACHE_BYTES) -> None:
        self._chunks: LRUCache[tuple[int, int], AnalyzedChunk] = LRUCache(size, attrgetter("size"))
        self._guard = ForkSafeLock()

    def get(self, text: str) -> AnalyzedChunk:
        with self._guard.lock:
            chunk = self._chunks.get(key := (hash(text), len(text)))
        if chunk is None:
            chunk = AnalyzedChunk(text)
            if chunk.size <= self._chunks.maxsize:
                with self._guard.lock:
                    self._chunks[key] = chunk
        return chunk

"""A chunk's passages and terms, worked out once and kept in a bounded cache.

A word is cut to its first letters, which stands in for a stemmer. Chinese, Japanese and Korean
give pairs of characters, and Thai, Lao, Khmer and Burmese give triples.

It holds offsets and hashes, and no text, so `forget` has nothing to take out of it.
"""

import re
import unicodedata
from itertools import islice
from operator import attrgetter

import numpy as np
import regex
from cachetools import LRUCache
from numpy.typing import NDArray

from weaver.excerpts.languages import Grammar, grammar, languages
from weaver.excerpts.passages import passages
from weaver.excerpts.sentences import Sentence, split
from weaver.inputs.tokens import estimate
from weaver.support.threads import ForkSafeLock

_TRIPLED = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(
    rf"(?V1)[\w--[_\p{{Han}}\p{{Hiragana}}\p{{Katakana}}\p{{Hangul}}ー{_TRIPLED}]]+"
    rf"|\p{{Han}}+|\p{{Hiragana}}+|[\p{{Katakana}}ー]+|\p{{Hangul}}+|[{_TRIPLED}]+"
)
_ASCII_WORD = re.compile("[a-z0-9]+")
_SCRIPT = regex.compile(
    r"(?P<han>\p{Han})|(?P<hangul>\p{Hangul})|(?P<kana>[\p{Hiragana}\p{Katakana}ー])"
    rf"|(?P<tripled>[{_TRIPLED}])|(?P<arabic>\p{{Arabic}})"
)
_ARABIC_ARTICLE = regex.compile(r"^[وف]?(?:[بك]?ال|لل)(?=..)|\p{M}")
_MARKS = regex.compile(r"[\p{M}\uff9e\uff9f]{32,}")
"""No language has so many in a row, and normalising them takes quadratic time."""
_BROKEN = regex.compile(r"(?<!\p{L})(\p{L}++)(?:[-\u2010\xad][ \t]*+\r?\n[ \t]*+|\xad)(\p{L}++)")
_STEM = 5


def words(text: str) -> list[str]:
    """Return the words in lower case. With no spaces, a word is a run of one script.

    One that is broken at a line's end counts both whole and in its parts.
    """
    if "\xad" in text or ("\n" in text and ("-" in text or "\u2010" in text)):
        text = _BROKEN.sub(r"\1\2 \1 \2", text)
    if text.isascii():  # the same, only sooner
        return _ASCII_WORD.findall(text.lower())
    normal = unicodedata.normalize("NFKC", _MARKS.sub("", text))
    return _WORD.findall(normal.lower().replace("i̇", "i"))


def terms(word: str) -> list[str]:
    found = None if word.isascii() else _SCRIPT.match(word)
    match found and found.lastgroup:
        case "han":  # many words are one character
            return [*word, *_grams(word, 2)] if len(word) > 1 else [word]
        case "hangul":  # a word of one syllable is mostly followed by a particle
            return [word[0], word] if len(word) == 2 else _grams(word, 2)
        case "kana":
            return _grams(word, 2)
        case "tripled":
            return _grams(word, 3)
        case "arabic":
            return [_ARABIC_ARTICLE.sub("", word)[: _STEM - 1]]
    return [_stem(word)]


def is_fragment(term: str) -> bool:
    """Tell whether a term is a few characters of a script that gives no words."""
    found = None if term.isascii() else _SCRIPT.match(term)
    return found is not None and found.lastgroup != "arabic"


def _grams(word: str, size: int) -> list[str]:
    return [word[at : at + size] for at in range(max(len(word) - size, 0) + 1)]


def _stem(word: str) -> str:
    if not word.isalpha() and word.isascii():  # a number, or a code such as "e1047"
        return word
    for ending in ("ing", "ed", "es", "s", "e"):
        if word.endswith(ending) and len(word) - len(ending) >= 3:
            return word[: -len(ending)][:_STEM]
    return word[:_STEM]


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


def content(text: str, known: Grammar) -> dict[int, str]:
    """Return a text's terms by their hashes, less the function words."""
    function = known.function
    telling = (word for word in words(text) if word not in function)
    return {hash(t): t for word in telling for t in terms(word) if t.isascii() or t not in function}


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

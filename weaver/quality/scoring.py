"""Scores of an answer, as SQuAD defines them, and intervals for their paired differences."""

import math
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import regex

_CITATION = regex.compile(r"\[(?:[\d, ]{1,160}|[b-z]{5}(?:, ?[b-z]{5}){0,20})\]")
_PUNCTUATION = regex.compile(r"[\p{P}\p{S}]")
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


def words(text: str) -> list[str]:
    """Without citations, letter case, punctuation and English articles.

    In Korean and in scripts without spaces, each character counts as a word.
    """
    text = _CITATION.sub(" ", unicodedata.normalize("NFC", text)).casefold()
    found = _WORD.findall(_PUNCTUATION.sub("", text))
    return [word for word in found if word not in ("a", "an", "the")] or found


def exact_match(answer: str, golds: Sequence[str]) -> float:
    return float(words(answer) in map(words, golds))


def f1(answer: str, golds: Sequence[str]) -> float:
    def against(gold: list[str]) -> float:
        shared = (Counter(given) & Counter(gold)).total()
        return 2 * shared / (len(given) + len(gold)) if given or gold else 1.0

    given = words(answer)
    return max(against(words(gold)) for gold in golds)


@dataclass(frozen=True, slots=True)
class Paired:
    """Two means over the same questions, and the 95% interval of their difference."""

    questions: int
    before: float
    after: float
    low: float
    high: float

    def difference(self) -> str:
        """In points, of which a score has 100."""
        middle, low, high = (100 * x for x in (self.after - self.before, self.low, self.high))
        return f"{middle:+z.1f} ({low:+z.1f} to {high:+z.1f})"


def paired(pairs: Sequence[tuple[float, float]]) -> Paired | None:
    """Take scores from 0 to 1, before and after.

    This is Bonett and Price's interval, which adds one full loss and one full gain to the data.
    Unlike a bootstrap, it stays wide when a few questions happen to show no difference.
    """
    if not pairs:
        return None
    differences = [after - before for before, after in pairs]
    size = len(pairs) + 2
    middle = sum(differences) / size
    half = 1.96 * math.sqrt(((sum(d * d for d in differences) + 2) / size - middle**2) / size)
    before, after = map(fmean, zip(*pairs, strict=True))
    return Paired(len(pairs), before, after, max(middle - half, -1), min(middle + half, 1))

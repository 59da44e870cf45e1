"""The terms by which a query and a sentence are matched, in any script and with no dictionary.

A word is cut to its first letters, which stands in for a stemmer. Chinese, Japanese and Korean
give pairs of characters, and Thai, Lao, Khmer and Burmese give triples.
"""

import re
import unicodedata

import regex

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

"""What weaver knows of languages. The words of each are in languages.toml.

A word is cut to its first letters, which stands in for a stemmer. Chinese, Japanese and Korean
give pairs of characters, and Thai, Lao, Khmer and Burmese give triples.
"""

# ruff: noqa: RUF001

import re
import tomllib
import unicodedata
from collections import Counter
from collections.abc import Container, Sequence
from functools import lru_cache
from importlib.resources import files
from typing import NamedTuple

import regex

_KNOWN = tomllib.loads(files("weaver.excerpts").joinpath("languages.toml").read_text("utf-8"))
_LANGUAGES_OF: dict[str, list[str]] = {}
for _language, _entry in _KNOWN.items():
    if _language.islower():  # else it names a script
        for _word in _entry["function"].split():
            _LANGUAGES_OF.setdefault(_word, []).append(_language)

_SCRIPTS = """Hangul Hiragana Han Thai Lao Khmer Myanmar Cyrillic Greek Arabic Hebrew Devanagari
    Bengali Tamil Telugu Georgian Armenian Ethiopic"""
_SCRIPT = regex.compile("|".join(rf"(?P<{name}>\p{{{name}}})" for name in _SCRIPTS.split()))
_CHINESE = regex.compile("[的是了吗嗎呢什哪谁么麼在怎这这为為]")
_SOME = 0.1
"""The share of a text's words or letters below which a language is taken to be quoted."""
_EVERYTHING = regex.compile(
    # A summary, or a translation.
    r"\b(?:summari[sz]|summar(?:y|ies)|sum (?:\w+ )?up|tl;?dr|recap\b|gist\b|overview|translate\b"
    r"|paraphrase\b|proofread\b|(?:main|key) (?:points|ideas|takeaways|themes)|synopsis|rundown"
    r"|zusammenfass|fass\w{0,2} .{0,80}zusammen|überblick|übersetz|résum|tradu[icz]"
    r"|resum(?:a|en|ir|o)\b|res[uú]me(?:me)? (?:est|el |l[oa]|[oa] )|riassu|samenvat"
    r"|vat .{0,80}samen|sammanfatt|opsummer|oppsummer|streść|streszcz|podsumuj|rezum|özet"
    r"|ringkas|rangkum|tóm tắt|резюмир|суммир|перескаж|кратко|переведи|підсум|συνόψισ|περίληψη)"
    r"|요약|번역해|要約|まとめて|翻訳して|总结|總結|概括|概述|摘要|翻译成|สรุป|لخص|تلخيص|सारांश|סכם"
    # All of something, or their number.
    r"|(?<!\b(?:at|after|of|above|that's|that is) )\b(?:all|every(?:thing)?)\b"
    r"(?!-| right| (?:of )?(?:the )?(?:above|context|following|provided|day|week|month|year))"
    r"|(?:^|[.?!:\n] ?|please |you |\b(?:a|full|complete|entire) )(?:list|enumerate|count)\b"
    r"|\bhow many .{0,80}\b(?:are there|do (?:i|we) have|in total|altogether)\b"
    r"|\b(?:alle[ns]?|sämtliche\w?|auflist\w+|liste[rz]?|tou(?:s|tes) les|tod[oa]s l?[oa]s"
    r"|enumera|elenca|tutt[ei]|alla de|samtliga|wszystki\w+|wymień|toate|tüm|bütün|listele\w*"
    r"|semua|tất cả|liệt kê|все|всех|всі|усі|перечисли\w*|όλ(?:α|ες|ους)|جميع|सभी)\b"
    r"|모든|모두|전부|나열|すべて|全て|一覧|列挙|所有(?![权權者])|全部|列出|列举|ทั้งหมด"
)
_SOURCE = (
    r"(?:\b(?:sources?|do[ck]s?|do[ck]ument\w{0,3}|passage[ns]?|references?|citations?|results?"
    r"|excerpts?|chunks?|snippets?|links?|quellen?|fuentes?|font[ei]s?|bron(?:nen)?|käll\w{1,3}"
    r"|kilden?|źródł\w{1,3}|surs[aăe]|kaynak\w{0,3}|sumber|nguồn|источник\w{0,3}|документ\w{0,3}"
    r"|джерел\w{1,3}|πηγή|(?:ال)?مصدر|स्रोत)(?!\p{L})"
    r"|출처|문서|자료|来源|來源|文档|文檔|文献|资料|資料|出典|文書|ソース)"
)
_ORDINAL = (
    r"\b(?:first|second|third|fourth|fifth|sixth|seventh|eighth|ninth|tenth|last"
    r"|(?:erst|zweit|dritt|viert|fünft|letzt)e[mnrs]?|(?:deux|trois|quatr|cinqu)ième"
    r"|(?:prem|dern)i[eè]re?|(?:prim|primei?r|segund|second|tercei?r|terz|[cq]uart|quint|[uú]ltim)[ao]"
    r"|primer|tercer|eerste|tweede|derde|vierde|vijfde|laatste"
    r"|(?:перв|втор|трет|четв[её]рт|пят|последн)\w{2,3})\b"
)
_NUMBER = r"(?<!\d)(?P<number>\d{1,2})(?!\d)"
_BY_PLACE = regex.compile(
    rf"(?<![a-z_\]])[\[(【［（#] ?{_NUMBER}(?: ?[\\\])】］）,]|(?<=#\d+))"
    rf"|{_SOURCE}\W{{0,3}}(?:(?:n[or°º]|number|id)\W{{0,3}})?{_NUMBER}"
    rf"|{_NUMBER}(?:st|nd|rd|th|\.|번째?|番目?の?|[个個篇])\W?(?:{_SOURCE}|one\b)"
    rf"|{_ORDINAL} (?:{_SOURCE}|one\b)"
    rf"|(?:번째|第[一二三四五六七八九十][个個篇]?|番目の) ?{_SOURCE}"
)

_TRIPLED = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(
    rf"(?V1)[\w--[_\p{{Han}}\p{{Hiragana}}\p{{Katakana}}\p{{Hangul}}ー{_TRIPLED}]]+"
    rf"|\p{{Han}}+|\p{{Hiragana}}+|[\p{{Katakana}}ー]+|\p{{Hangul}}+|[{_TRIPLED}]+"
)
_ASCII_WORD = re.compile("[a-z0-9]+")
_TERM_SCRIPT = regex.compile(
    r"(?P<han>\p{Han})|(?P<hangul>\p{Hangul})|(?P<kana>[\p{Hiragana}\p{Katakana}ー])"
    rf"|(?P<tripled>[{_TRIPLED}])|(?P<arabic>\p{{Arabic}})"
)
_ARABIC_ARTICLE = regex.compile(r"^[وف]?(?:[بك]?ال|لل)(?=..)|\p{M}")
_MARKS = regex.compile(r"[\p{M}\uff9e\uff9f]{32,}")
"""No language has so many in a row, and normalising them takes quadratic time."""
_BROKEN = regex.compile(r"(?<!\p{L})(\p{L}++)(?:[-\u2010\xad][ \t]*+\r?\n[ \t]*+|\xad)(\p{L}++)")
_STEM = 5


class Grammar(NamedTuple):
    """The words of some languages, in lower case."""

    function: frozenset[str]
    openers: frozenset[str]
    pointers: "regex.Pattern[str]"
    limits: "regex.Pattern[str]"
    is_known: bool


@lru_cache(256)
def grammar(among: frozenset[str]) -> Grammar:
    entries = [_KNOWN[name] for name in sorted(among) if name in _KNOWN]

    def listed(key: str) -> frozenset[str]:
        return frozenset(word for entry in entries for word in entry.get(key, "").split())

    def pattern(key: str) -> "regex.Pattern[str]":
        each = (
            ("(?:{})" if entry.get("unspaced") else r"\b(?:{})\b").format(
                "|".join(entry[key].split())
            )
            for entry in entries
        )
        return regex.compile("|".join(each) or "(?!)")

    function = listed("function")
    openers = function | listed("openers")
    return Grammar(function, openers, pattern("pointers"), pattern("limits"), bool(entries))


def needs_everything(query: str) -> bool:
    """Tell whether a query asks for something that no choice of passages can serve."""
    return _EVERYTHING.search(query.lower()) is not None


def names_by_place(text: str, labels: Container[str]) -> bool:
    """Tell whether a text may name a source by one of these numbers, or by its place in a list."""
    numbers = (found["number"] or "" for found in _BY_PLACE.finditer(text.lower()))
    return any(not each.isdecimal() or str(int(each)) in labels for each in numbers)


def languages(words: Sequence[str]) -> frozenset[str]:
    """Return the languages that these words may be in, or none if they give no sign.

    Outside the Latin script, the script stands for the language.
    """
    letters: Counter[str] = Counter()
    hits: Counter[str] = Counter()
    for word in words:
        if word in _LANGUAGES_OF and len(word) > 1:
            hits.update(_LANGUAGES_OF[word])
        elif not word.isascii() and (found := _SCRIPT.match(word)):
            letters[str(found.lastgroup)] += len(word)
    if letters["Hiragana"]:  # Japanese, which is not Chinese
        letters["Hiragana"] += letters.pop("Han", 0)
    elif letters["Han"] and not any(map(_CHINESE.search, words)):  # keywords, in either of them
        letters["Hiragana"] = letters["Han"]
    least = _SOME * sum(map(len, words))
    most = max(_SOME / 2 * len(words), 0.7 * max(hits.values(), default=0))
    return frozenset(
        [script for script, count in letters.items() if count > least]
        + [language for language, count in hits.items() if count >= most]
    )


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


def _terms(word: str) -> list[str]:
    found = None if word.isascii() else _TERM_SCRIPT.match(word)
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
    found = None if term.isascii() else _TERM_SCRIPT.match(term)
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


def content(text: str, known: Grammar) -> dict[int, str]:
    """Return a text's terms by their hashes, less the function words."""
    function = known.function
    telling = (word for word in words(text) if word not in function)
    return {
        hash(t): t for word in telling for t in _terms(word) if t.isascii() or t not in function
    }

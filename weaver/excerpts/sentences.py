"""Splits a text where it is certain that one statement has ended, in linear time.

Where a boundary is in doubt, there is none: after what may be an abbreviation, inside quotes or
brackets, and at a line's end that has no full stop. A table, a list or a code block is one piece,
together with the sentence that introduces it. So a "sentence" here may be several.
"""

# ruff: noqa: RUF001

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import regex

from weaver.excerpts.languages import grammar

Span = tuple[int, int]

_LINE = regex.compile(r"[^\r\n]*+(?:\r\n?|\n|\Z)")
_HEADING = regex.compile(r" {0,3}+(#{1,6}+|={2,6}+)\s|\s*+<[hH]([1-6])\b")
_FENCE = regex.compile(r"[ \t>]*+(?:(?:[-*+]|\d{1,3}[.)]) ++)?(`{3,}+(?!.*`)|~{3,}+|\$\$(?=\s*+$))")
_ELEMENT = regex.compile(r"\s*+<(table|pre|ul|ol)\b", regex.IGNORECASE)
_ITEM = regex.compile(r"\s*+(?:(?:[-*+–]|\(?\d{1,3}[.)]|\(?[a-z]\))\s|[•◦▪‣●・①-⑳]|\d{1,3}、)")
_ROW = regex.compile(
    r"\s*+\||[^|]*+\|[^|]*+(?:\||$)|\s*+[^\t]++\t\s*+\S|\s*+\+[-=]{2}"
    r"|[^,;]*+[,;](?!\d{3}\b)\S|.*\S {3,}+\S"
)
_INDENTED = regex.compile(r" {4}|\t")

_CLOSING = r"[\p{Pe}\p{Pf}\p{Pi}\"'*_]*+(?:\[\d{1,3}\])*+"
_STOPS = r"[\p{SB=ATerm}\p{SB=STerm}។།]++"
_END = regex.compile(rf"(?P<stop>{_STOPS}){_CLOSING}(?P<space>\s*+)")
_ENDED = regex.compile(
    r"(?<=[\p{SB=ATerm}\p{SB=STerm}។།][\p{Pe}\p{Pf}\p{Pi}\"'*_]{0,4}(?:\[\d{1,3}\]){0,8})"
)
_GOES_ON = regex.compile(r"[\p{SB=SContinue}\p{SB=STerm}\p{SB=ATerm}]|と(?:[言い、]|の)|って|라고")
_LOWER = regex.compile(r"[^\p{L}.!?]{0,20}+\p{SB=Lower}")
_SPACELESS = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}]")
_WORD_BEFORE = regex.compile(r"(?r)[\p{L}\p{M}\p{N}.]{0,12}")
_WORD_AFTER = regex.compile(r"[\p{Pi}\"'*¿¡]{0,3}+(\p{L}++)(?:(?P<name> \p{Lu})|(?!\.))")
_NEVER_ENDS = regex.compile(
    r"(?:.*\.)?[\p{Lu}\p{Ll}]|Mrs?|Ms|Dra?|Prof|St|Mt|Sra?|Mme|Gen|Col|Lt|Sgt|Capt|Rev|Hon|Gov|Sen"
    r"|Rep|Bros|vs|cf|bzw|vgl"
)
_MAY_BE_SHORTENED = regex.compile(
    r"\p{Lu}\p{L}{1,5}|\d{1,3}|.*\.\p{L}{1,4}|\p{Ll}{2,4}|(?:\p{Lo}\p{M}*+){1,3}|.*\p{Thai}"
    r"|[\p{Lu}\p{Ll}]{4,9}[bcdfghjklpqvwxzбгджзклнпрсфцчшщ]"
)
_ENGLISH_SHORTENINGS = """adj adm admin al alt amb app approx appt art assn assoc asst atty av ave
    bros ca capt chap co col corp dep dept dir dist div ed eg eq esp est etc ex excl exec ext feat
    fig figs gen gov govt ie inc incl insp intl max min misc natl no nos op orig para pres prof ref
    rep rev sec secy sen supt univ ver viz vol"""
_MAY_BE_SHORTENED_IN_ENGLISH = regex.compile(
    r"\p{Lu}\p{L}{1,5}|\d{1,2}|.*\.\p{L}{1,4}|[b-df-hj-np-tv-xz]++|\L<known>",
    known=_ENGLISH_SHORTENINGS.split(),
)
"""English capitalises few words, so the others need not all be in doubt."""
_NAMES = frozenset({"may", "will", "don", "do", "an", "so", "me", "i", "e", "o", "y"})
_PARTICLES = frozenset(
    [
        "a",
        "al",
        "da",
        "das",
        "de",
        "del",
        "della",
        "den",
        "der",
        "des",
        "di",
        "dos",
        "du",
        "el",
        "la",
        "las",
        "le",
        "lo",
        "los",
        "van",
        "von",
        "zu",
    ]
)
"""They open sentences, but also surnames."""

_BRACKET = regex.compile(r"""[][(){}“”„«»「」『』（）]|(?<!\w)["‘](?=\S)|(?<=\S)["’](?!\w)|``|''""")
_OPENED_BY = {
    **{")": "(", "]": "[", "}": "{", "）": "（", "」": "「", "』": "『", "''": "``"},
    **{"”": "“", "“": "„", "»": "«", "«": "»", "’": "‘", '"': '"'},
}
_LONGEST_HEADING = 100
_FULL = 0.8
"""A line that is so near the text's longest may have been wrapped."""
UNMARKED = 7
"""The level of a heading that has none. Only one that has a level ends its section."""


class Sentence(NamedTuple):
    start: int
    end: int
    level: int | None = None
    """If it is a heading, or may begin with one: its depth, from 1."""
    is_heading: bool = False
    """Whether it is nothing but that."""


class _Part(NamedTuple):
    start: int
    end: int
    is_block: bool = False
    level: int | None = None


def split(text: str, languages: frozenset[str]) -> list[Sentence]:
    """Return the sentences in order. Only white space lies between them."""
    lines: list[str] = _LINE.findall(text)
    longest = max(len(line.rstrip()) for line in lines)
    brackets = _Brackets(text)
    sentences: list[Sentence] = []
    is_open = after_prose = False
    for part in _parts(text, lines):
        is_prose = not part.is_block and part.level is None
        if is_prose:
            first, *rest = _prose(text, part, languages, brackets, longest)
        else:
            first = Sentence(part.start, part.end, part.level, not part.is_block)
            rest = []
        goes_on = is_open or (part.is_block and after_prose)
        if sentences and (brackets.enclose(part.start) or (goes_on and part.level is None)):
            before = sentences.pop()
            first = Sentence(before.start, first.end, before.level or first.level)
        sentences += first, *rest
        after_prose = is_prose and not sentences[-1].is_heading
        is_open = after_prose and not _ENDED.match(text, part.end)
    return sentences


def _parts(text: str, lines: list[str]) -> Iterator[_Part]:
    """Yield each block, each marked heading and each paragraph, less the space around it."""
    offsets = list(accumulate(map(len, lines), initial=0))
    at = 0
    while at < len(lines):
        if not lines[at].strip():
            at += 1
            continue
        heading = _HEADING.match(lines[at])
        past = at + 1 if heading else _block(lines, at)
        is_block = past > at and not heading
        if past == at:
            past = next(n for n in range(at + 1, len(lines) + 1) if _ends_prose(lines, n))
        raw = text[offsets[at] : offsets[past]]
        start = offsets[at] + (0 if is_block else len(raw) - len(raw.lstrip()))
        level = int(heading[2] or len(heading[1])) if heading else None
        yield _Part(start, offsets[at] + len(raw.rstrip()), is_block, level)
        at = past


def _ends_prose(lines: list[str], at: int) -> bool:
    if at == len(lines) or not lines[at].strip():
        return True
    starts = _HEADING, _FENCE, _ELEMENT, _ITEM
    return any(each.match(lines[at]) for each in starts) or _is_table(lines, at)


def _is_table(lines: list[str], at: int) -> bool:
    return at + 1 < len(lines) and bool(_ROW.match(lines[at]) and _ROW.match(lines[at + 1]))


def _block(lines: list[str], at: int) -> int:
    """Return the line after the block that starts at line `at`, or `at` if none does."""
    if past := _enclosed(lines, at):
        return past
    if _is_table(lines, at):
        return next((n for n in range(at, len(lines)) if not lines[n].strip()), len(lines))
    if not (_ITEM.match(lines[at]) or _INDENTED.match(lines[at])):
        return at
    past = n = at + 1
    is_list = not _ITEM.match(lines[at])  # one numbered line may be a heading
    while n < len(lines) and not _HEADING.match(lines[n]):
        line = lines[n]
        if not line.strip():
            n += 1
        elif _ITEM.match(line) or line[0] in " \t":
            is_list = True
            past = n = _enclosed(lines, n) or n + 1
        elif n == past:  # an item may be wrapped
            past = n = _enclosed(lines, n) or n + 1
        else:
            break
    return past if is_list else at


def _enclosed(lines: list[str], at: int) -> int:
    """Return the line after a fence or an HTML element, or 0. One left open runs to the end."""
    if fence := _FENCE.match(lines[at]):
        for n in range(at + 1, len(lines)):
            line = lines[n].strip().lstrip("> ")
            if line.startswith(fence[1]) and not line.strip(fence[1][0]):
                return n + 1
    elif element := _ELEMENT.match(lines[at]):
        name = element[1].lower()
        depth = 0
        for n in range(at, len(lines)):
            line = lines[n].lower()
            depth += line.count(f"<{name}") - line.count(f"</{name}")
            if depth <= 0:
                return n + 1
    else:
        return 0
    return len(lines)


class _Brackets:
    """The stretches of a text between quotation marks or brackets that match."""

    def __init__(self, text: str) -> None:
        self._edges: list[int] = []
        opened: dict[str, list[int]] = {}
        for found in _BRACKET.finditer(text):
            mark = found[0]
            starts = opened.get(_OPENED_BY.get(mark, ""))
            if starts:
                self._add(starts.pop(), found.start())
            elif mark != '"' or text[found.end() : found.end() + 1].isalnum():
                opened.setdefault(mark, []).append(found.start())

    def _add(self, start: int, end: int) -> None:
        while self._edges and self._edges[-1] > start:
            self._edges.pop()
            start = min(start, self._edges.pop() - 1)
        self._edges += start + 1, end + 1

    def enclose(self, offset: int) -> bool:
        return bisect_right(self._edges, offset) % 2 == 1


def _prose(
    text: str, part: _Part, languages: frozenset[str], brackets: _Brackets, longest: int
) -> Iterator[Sentence]:
    start = part.start
    for found in _END.finditer(text, part.start, part.end):
        after = found.end()
        if after < part.end and not brackets.enclose(after) and _ends(text, found, languages):
            yield from _headed(text, start, found.start("space"), part, longest)
            start = after
    yield from _headed(text, start, part.end, part, longest)


def _headed(text: str, start: int, end: int, part: _Part, longest: int) -> Iterator[Sentence]:
    """A short line with no full stop is a heading, or else the start of the next line's sentence.

    It is a heading for certain only if it opens a paragraph that is plainly not wrapped.
    """
    lines = text[start:end].splitlines(keepends=True)
    first = lines[0].rstrip()
    opens = start == part.start
    starts_line = opens or text[max(start - 9, 0) : start].rstrip(" \t")[-1:] in "\r\n"
    is_alone = len(lines) == 1 and end == part.end and not _ENDED.match(text, end)
    if not (starts_line and len(first) <= _LONGEST_HEADING and (is_alone or len(lines) > 1)):
        yield Sentence(start, end)
        return
    is_short = len(first) < _FULL * longest - 10
    rest = end - len(text[start + len(first) : end].lstrip())
    following = _LINE.match(text, rest, min(part.end, rest + 2 * _LONGEST_HEADING))
    is_unwrapped = opens and following and len(following[0]) > max(2 * len(first), 90)
    is_certain = is_short and not (first[0].islower() or first[-1] in ",-")
    if is_alone:
        yield Sentence(start, end, UNMARKED, is_certain)
    elif is_certain and is_unwrapped and not text[rest].islower():
        yield Sentence(start, start + len(first), UNMARKED, is_heading=True)
        yield Sentence(rest, end)
    else:
        may_be_heading = is_short or (opens and not text[rest].islower())
        yield Sentence(start, end, UNMARKED if may_be_heading else None)


def _ends(text: str, found: "regex.Match[str]", languages: frozenset[str]) -> bool:
    stop = found["stop"]
    after = found.end()
    if _GOES_ON.match(text, after):
        return False
    if stop[-1] not in ".!?":
        return True
    follows_spaceless = found.start() > 0 and bool(_SPACELESS.match(text, found.start() - 1))
    if not found["space"]:  # as in a number, a file's name or a URL
        return follows_spaceless and bool(_SPACELESS.match(text, after))
    if follows_spaceless:
        return True
    if _LOWER.match(text, after) or stop.startswith(".."):
        return False
    before = _WORD_BEFORE.match(text, 0, found.start())
    word = before[0] if before else ""
    if stop != ".":  # as in "Yahoo! Chairman"
        return not word.istitle() or _opens(text, after, languages)
    if _NEVER_ENDS.fullmatch(word) or _is_numbering(text, found.start() - len(word), word):
        return False
    is_english = word.isascii() and set(filter(str.islower, languages)) == {"en"}
    shortened = _MAY_BE_SHORTENED_IN_ENGLISH if is_english else _MAY_BE_SHORTENED
    return not shortened.fullmatch(word) or _opens(text, after, languages)


def _is_numbering(text: str, start: int, word: str) -> bool:
    before = text[max(start - 8, 0) : start].rstrip(" \t*(")
    return (
        word[:1].isdecimal() and before[-1:] in "\r\n" and not (len(word) == 4 and word.isdecimal())
    )


def _opens(text: str, start: int, languages: frozenset[str]) -> bool:
    """Tell whether a word stands there that has its capital only because it opens a sentence."""
    found = _WORD_AFTER.match(text, start)
    if found is None or (len(found[1]) > 1 and found[1].isupper()):
        return False
    word = found[1].lower()
    is_name = word in _NAMES or (word in _PARTICLES and found["name"])
    return word in grammar(languages).openers and not is_name

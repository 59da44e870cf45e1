"""What the values around a document's text say: its title, its score, and what sorts its list."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from itertools import chain, groupby, pairwise
from operator import ge, le

from dateutil import parser

from weaver.formats.transcript import Markup, words_of

Fields = Mapping[str, str]
"""Values by name, as they are written."""

_LONGEST_MARKUP = 2000
_MOST_FIELDS = 32
_MOST_DATES = 100
_FIELD = re.compile(
    r"""(?<![\w.-])([^\W\d][\w.-]{0,40}+)["']?[ \t]{0,2}+"""
    r"""(?:=[ \t]{0,2}+("[^"\n]*+"|'[^'\n]*+'|[^\s>,)]*+)"""
    r"""|:[ \t]{0,8}+(?:\{|("[^"\n]*+"|'[^'\n]*+'|"""
    r"""(?:[^\W\d]{2,10},\ (?=\d|\w{3,9}\ \d))?"""  # a day of the week
    r"""[^\n,|})\]]*+(?:,\ \d{4}\b)?)))"""
)
"""An attribute, a line such as `Page: 4`, or a member of a mapping."""
_SCORE = r"(?i:[\w-]{0,24}(?:score|similarity|relevance|distance|certainty|confidence|rank))"
_IS_SCORE = re.compile(_SCORE)
_SCORED = (
    rf"""["']?((?:\w{{1,16}} )?{_SCORE})["']?(?:[ \t]?[:=] ?| (?=-?\d\.\d))"""
    r"""["']?(-?\d[-\d.e%]*+)["']?"""
)
_SCORE_FIELD = re.compile(
    rf"(?:(?<=\n)[^\w\n<]{{0,8}}?|\A){_SCORED}\n"  # a line
    rf"|\n[^\w\n<]{{0,8}}?{_SCORED}\Z"
    rf"| ?[(\[]{_SCORED}[)\]]"
    rf"|[,|]\s*+{_SCORED}"  # a member, after another or before one
    rf"|(?<=[{{(])\s*+{_SCORED}(?:, ?)?"
    rf"""|\s({_SCORE})=["']?(-?\d[-\d.e%]*+)["']?"""
    rf"|<({_SCORE})>(-?\d[-\d.e%]*+)</{_SCORE}>"
)
_HAS_SCORE = re.compile("score|similarity|relevance|distance|certainty|confidence|rank")
_LABEL = re.compile(
    r"(?i)(?:doc(?:ument)?|source|ref(?:erence)?|citation|result)(?:[_-]?(?:id|num(?:ber)?|no))?"
    r"|id|label|number|n"
)
_TITLES = "source", "title", "name", "file_name", "filename", "file", "file_path"
_NAMING = re.compile(r"(?i)(?:.*[_-])?(?:id|key|anchor|url|uri|link|path)|.*(?-i:Id|ID)")
_DATE = re.compile(
    r"(?<![\d.])(?:\d{4}[-/.年] ?\d\d?[-/.月] ?\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}"
    r"|\d\d?\.? [A-Z][a-z]{2,8}\.?,? \d{4}|[A-Z][a-z]{2,8}\.? \d\d?,? \d{4}|\d{4}-\d\d(?![-\d]))"
    r"(?:[T ]\d\d?:\d\d(?::\d\d)?)?"
)
_IN_WORDS = re.compile(r"(?:\d\d?\S{0,2} )?(?:[^\s\d]{1,12} ){1,3}((?:19|20)\d\d)(?: \D{1,6})?")
"""A date whose month has a name, in any language. Its group is the year."""
_NUMBER = re.compile(r"(?<![\d.])\d{1,18}(?:\.\d{1,20}|(?::\d\d){1,2})?(?!\d)")
_OPENING = 80
"""The characters at the start of a text in which a date is taken to be the document's own."""
_OVERLAP, _TRIES = 16, 8
"""The fewest characters that show an overlap, and the places that are tried for one."""

_COPY = 0.9
"""Texts that share so much are two versions of one passage, and not neighbours."""

_Key = tuple[float, ...]


def in_markup(markup: str) -> dict[str, str]:
    found = _FIELD.findall(markup[:_LONGEST_MARKUP])
    return {name: attribute or value for name, attribute, value in reversed(found)}


def is_label(name: str) -> bool:
    return _LABEL.fullmatch(name) is not None


def _is_score(name: str) -> bool:
    return _IS_SCORE.fullmatch(name) is not None


def is_naming(name: str) -> bool:
    """Tell whether a model may cite a document by that field, which must then stay with it."""
    name = name[-_OPENING:]
    return name.lower() in _TITLES or is_label(name) or _NAMING.fullmatch(name) is not None


def title_of(fields: Fields) -> str:
    by_name = {name.lower(): value for name, value in fields.items()}
    return next((by_name[name].strip("\"'") for name in _TITLES if name in by_name), "")


def unscored(markup: Markup) -> Markup:
    return tuple(
        _SCORE_FIELD.sub("", part) if isinstance(part, str) and _may_have_scores(part) else part
        for part in markup
    )


def scores(markup: Markup) -> str:
    """Return what `unscored` leaves out: each score after its name."""
    texts = filter(_may_have_scores, words_of(markup))
    found = (groups for text in texts for groups in _SCORE_FIELD.findall(text))
    return ", ".join(" ".join(filter(None, groups)) for groups in found)


def _may_have_scores(markup: str) -> bool:
    return (
        len("rank=1") <= len(markup) <= _LONGEST_MARKUP
        and _HAS_SCORE.search(markup.lower()) is not None
    )


def overlap(one: str, other: str) -> bool:
    """Tell whether a text ends as the other begins, as a splitter leaves neighbours."""
    one = one.rstrip()
    other = other.lstrip()
    opening = other[:_OVERLAP]
    end = len(one)
    for _ in range(_TRIES if len(opening) == _OVERLAP else 0):
        start = one.rfind(opening, 1, end)
        if start < 0:
            break
        if other.startswith(one[start:]):
            return len(one) - start < _COPY * max(len(one), len(other))
        end = start + _OVERLAP - 1
    return False


def is_sorted(texts: Sequence[str], fields: Sequence[Fields]) -> bool:
    """Tell whether a date or a number, such as a page's, orders the list, and no score does."""
    if len(texts) < 2:
        return False
    names = list(fields[0])[:_MOST_FIELDS]
    columns = {name: [each.get(name, "").strip("\"' ") for each in fields] for name in names}
    if any(_is_monotonic(_numbers(columns[name])) for name in filter(_is_score, names)):
        return False
    titles = list(map(title_of, fields))
    varied = {name: column for name, column in columns.items() if len(set(column)) > 1}
    others = (column for name, column in varied.items() if _may_sort(name, column))
    openings = [text[:_OPENING] for text in texts]
    readings = chain(_dates(openings), chain.from_iterable(map(_readings, others)))
    return any(_is_monotonic(keys) or _rises_by_file(keys, titles) for keys in readings)


def _may_sort(name: str, column: list[str]) -> bool:
    """A store's ids say nothing, unless they follow each other as a file's chunks do."""
    if not is_label(name) or not all(map(str.isdecimal, column)):
        return not _is_score(name)
    return all(other[0] - one[0] == 1 for one, other in pairwise(_numbers(column)))


def _readings(column: list[str]) -> Iterator[list[_Key]]:
    """Numbers sort a column if all else in its values is the same, as in `handbook.pdf#4`."""
    column = [value[:_OPENING] for value in column]
    yield from list(_dates(column)) or _years(column)
    if len({_NUMBER.sub("", value) for value in column}) == 1 and not _DATE.search(column[0]):
        yield _numbers(column)


def _numbers(column: list[str]) -> list[_Key]:
    def key(value: str) -> _Key:
        with contextlib.suppress(ValueError):
            return (float(value),)
        numbers = ":".join(_NUMBER.findall(value))
        return tuple(map(float, numbers.split(":"))) if numbers else ()

    keys = list(map(key, column))
    return keys if all(keys) else []


def _dates(column: list[str]) -> Iterator[list[_Key]]:
    """Yield the dates with the day first, and with the month first."""
    written = []
    for value in column:
        found = _DATE.search(value)
        if found is None:
            return
        written.append(re.sub("[年月] ?", "-", found[0]))
    if len(written) > _MOST_DATES:  # which are slow to read, and so are taken to be in order
        yield [(place,) for place in range(len(written))]
        return
    for day_first in (True, False):
        with contextlib.suppress(ValueError, OverflowError):
            yield [_date(each, day_first and not each[:4].isdecimal()) for each in written]


def _years(column: list[str]) -> list[list[_Key]]:
    """Dates whose months cannot be read are taken to be in order, unless their years are not."""
    found = list(map(_IN_WORDS.fullmatch, column))
    years = [int(each[1]) for each in found if each]
    if len(years) < len(column) or len(set(column)) == 1:
        return []
    return [[(year, way * place) for place, year in enumerate(years)] for way in (1, -1)]


def _date(text: str, day_first: bool) -> _Key:
    with contextlib.suppress(ValueError):
        return tuple(datetime.fromisoformat(text).timetuple()[:6])
    date = parser.parse(text, default=datetime(2000, 1, 1), dayfirst=day_first)
    return tuple(date.timetuple()[:6])


def _is_monotonic(keys: list[_Key]) -> bool:
    steps = list(pairwise(keys))
    one_way = any(all(order(one, other) for one, other in steps) for order in (le, ge))
    return one_way and len(set(keys)) > 1


def _rises_by_file(keys: list[_Key], titles: list[str]) -> bool:
    """Tell whether each file's documents stand together, and in their order."""
    pairs = zip(titles, keys, strict=False)
    files = [[key for _, key in group] for _, group in groupby(pairs, lambda pair: pair[0])]
    together = len(files) == len(set(titles)) < len(titles)
    return together and all(one < other for file in files for one, other in pairwise(file))

"""Weaver's own labels: six digits that stay with a document, and the way back to the client's.

A rank changes with each request, and so spoils the prefix. A label of weaver's occurs nowhere else
in the request, so wherever a reply has one, it is a citation.
"""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, count
from typing import NamedTuple

from weaver.formats.transcript import Document, Opaque, Run, Transcript, Turn, words_of
from weaver.rewrite.memory import number
from weaver.rewrite.text import ending, shown

LOOKBEHIND = 6
"""The characters before a label that show whether it starts a run of digits."""

_START = r"(?<!\d)"
_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})")
"""In JSON this is one character, which may be a digit or a dash."""
_UNFINISHED_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{0,3})?\Z")
_DASH = r"[-\u2010-\u2014~\uff0d\uff5e]"
_LABEL = re.compile(r"(\d(?<!\d\d)\d{5})(?!\d)")
_RANGE = re.compile(rf" ?{_DASH} ?(\d{{6}})(?!\d)")
_UNFINISHED = re.compile(rf"{_START}(?:(\d{{1,5}})|(\d{{6}}) ?(?:{_DASH} ?\d{{0,6}})?)\Z")
_LONGEST_UNFINISHED = 15
_NEAR_LABEL = re.compile(r"(?<![\d.,])\d{5,7}(?!\d)")
_BRACKETED = re.compile(r"(?<![\w\]])\[(\d{1,3})\]")
_ID = re.compile(r"(?i)(?:\[|\bid\W{1,3}|\b(?:source|document|doc) )\d++(?!\w|[-#/.:]\w)")


def new_label(text: str, title: str, taken: Container[str], twins: int = 0) -> str:
    """The same document gets the same label in every request, unless that is `taken`.

    Earlier `twins` have taken as many of its choices, which need not be tried again.
    """
    labels = (str(100_000 + number(title, n, text=text) % 900_000) for n in count(twins))
    return next(label for label in labels if label not in taken)


def numbers_in(texts: Iterable[str]) -> set[str]:
    """Return what could be taken for a label, in whatever script it is written."""
    return set(map(_ascii, _LABEL.findall(_ESCAPE.sub(_character, "\n".join(texts)))))


def key_line(labels: Mapping[str, str]) -> str:
    """Take the client's label for each of weaver's, in the client's order.

    The wording is measured: a small model leans on the ranking, which it can no longer see
    otherwise, and it cites any of the client's numbers that the key shows.
    """
    by_rank: dict[str, list[str]] = {}
    for own, theirs in labels.items():
        by_rank.setdefault(theirs, []).append(f"[{own}]")
    first = next(iter(by_rank))
    start = "" if first == "1" else f", from source {first}"
    return f"Most relevant first{start}: {' '.join(map('/'.join, by_rank.values()))}"


def relabel(prompt: Transcript) -> Transcript:
    """Give weaver's labels, and their key, to the runs for which that was chosen.

    A kept run has both already, and so have the documents that come again.
    """
    runs = {n: run for n, run in prompt.runs() if run.choice.relabelled and run.labelled}
    chosen = {n: run for n, run in runs.items() if not run.key}
    if not chosen:
        return prompt
    taken = numbers_in(texts_of(prompt))
    taken.update(each.own_label for run in runs.values() for each in run.documents)
    twins = Counter[tuple[str, str]]()
    for index, run in chosen.items():
        documents = []
        for document in run.documents:
            same = document.text, document.title
            label = document.own_label or new_label(*same, taken, twins[same])
            twins[same] += 1
            taken.add(label)
            documents.append(document._replace(own_label=label))
        key = key_line({each.own_label: each.label for each in documents})
        ends_line = "".join(words_of(prompt.turns[index].after))[:1] in ("", "\n")
        key = f"\n{key}" if ends_line else f"\n{key}\n"
        runs[index] = run._replace(documents=tuple(documents), key=key)
    return prompt.with_runs(runs)


def has_lasting_numbers(came: Transcript) -> bool:
    """Tell whether a user's turn has the first documents, each with a number that is no rank, as
    in `[44]` or `id="44"`. Small models cite those worse once they are moved, even with a key.
    """
    index, run = next(came.runs())
    if came.turns[index].role != "user" or run.labelled or not run.documents:
        return False
    return all(_ID.search(each.heading) for each in run.documents)


def texts_of(prompt: Transcript) -> list[str]:
    """Return all the texts in which a number could be taken for a label."""
    return [prompt.tools, *(text for turn in prompt.turns for text in _texts(turn))]


def _texts(turn: Turn) -> Iterator[str]:
    """What a model has signed is never mapped, and so has weaver's labels by right."""
    for part in (*turn.before, *turn.after):
        if isinstance(part, str):
            yield part
        elif isinstance(part, Opaque) and not turn.signed:
            yield part.text
    if turn.run:
        yield turn.run.opening + turn.run.closing
        for document in turn.run.documents:
            yield document.text
            yield from words_of(document.markup)


class Edit(NamedTuple):
    """A label in a reply, or a range of them, and what the client gets in its place."""

    start: int
    end: int
    theirs: str
    own: str  # empty for a range


class Labels:
    """Maps a reply's labels. It takes the client's for each of weaver's, in the order shown.

    `kept` has those of the client's labels that the model is shown too.
    """

    def __init__(self, theirs: Mapping[str, str], kept: Iterable[str] = ()) -> None:
        self.theirs = theirs
        self._replaced = set(theirs.values()).difference(kept)
        self._shown = list(theirs)
        self._places = {label: place for place, label in enumerate(theirs)}
        self._starts = {label[:length] for label in theirs for length in range(1, 7)}

    @classmethod
    def of(cls, prompt: Transcript) -> "Labels":
        """A document that the client has not sent this time is cited by its title, if at all."""
        documents = [each for _, run in prompt.runs() for each in _relabelled(run)]
        theirs = {each.own_label: each.label for each in documents if not each.added}
        kept = set(_kept(prompt))
        ranks = kept.union(theirs.values())
        again = {each.identity: each.label for each in documents if not each.added}
        titles = {
            each.own_label: again.get(each.identity) or _title(each, ranks) for each in documents
        }
        return cls(titles | theirs, kept)

    def __bool__(self) -> bool:
        return bool(self.theirs)

    def mapped(self, text: str) -> str:
        return edited(text, self.edits(text))

    def edits(self, text: str, start: int = 0) -> list[Edit]:
        plain, offsets = _unescaped(text)
        edits = self._plain_edits(plain, bisect_left(offsets, start))
        return [edit._replace(start=offsets[edit.start], end=offsets[edit.end]) for edit in edits]

    def _plain_edits(self, text: str, start: int) -> list[Edit]:
        edits: list[Edit] = []
        for found in _LABEL.finditer(text, start):
            label = _ascii(found[1])
            if label not in self.theirs or (edits and found.start() < edits[-1].end):
                continue
            upto = _RANGE.match(text, found.end())
            if upto and _ascii(upto[1]) in self.theirs:
                theirs = (self.theirs[each] for each in self._between(label, _ascii(upto[1])))
                edits.append(Edit(found.start(), upto.end(), _listed(theirs), ""))
            else:
                edits.append(Edit(*found.span(), self.theirs[label], label))
        return edits

    def cited(self, text: str) -> list[str]:
        """Return the client's labels that a text cites, by first mention."""
        labels = (each for edit in self.edits(text) for each in edit.theirs.split(", "))
        return list(dict.fromkeys(labels))

    def settled(self, text: str, start: int) -> int:
        """Return the offset up to which no text that follows could change the edits."""
        escape = _UNFINISHED_ESCAPE.search(text, max(len(text) - LOOKBEHIND, 0))
        plain, offsets = _unescaped(text[: escape.start()] if escape else text)
        at = max(bisect_left(offsets, start), len(plain) - _LONGEST_UNFINISHED)
        while found := _UNFINISHED.search(plain, at):
            if _ascii(found[1] or found[2]) in self._starts:
                return offsets[found.start()]
            at = found.start() + 1
        return max(offsets[-1], start)

    def is_miscited(self, text: str, known: Container[str]) -> bool:
        """Tell whether an answer miscopies a label, or has small numbers in the place of all.

        `known` holds the numbers that the prompt has too.
        """
        near = {_ascii(each) for each in _NEAR_LABEL.findall(text)} - self.theirs.keys()
        if near:
            slips = {slip for label in self.theirs for slip in _slips(label)}
            if any(each not in known for each in near if not slips.isdisjoint(_slips(each))):
                return True
        small = not self._replaced.isdisjoint(_BRACKETED.findall(text))
        return small and not self.edits(text)

    def _between(self, first: str, last: str) -> list[str]:
        low, high = sorted((self._places[first], self._places[last]))
        labels = self._shown[low : high + 1]
        return labels if labels[0] == first else labels[::-1]


def edited(text: str, edits: Sequence[Edit]) -> str:
    parts: list[str] = []
    done = 0
    for edit in edits:
        parts += text[done : edit.start], edit.theirs
        done = edit.end
    return "".join([*parts, text[done:]])


def shifted(offsets: Iterable[int], edits: Sequence[Edit]) -> list[int]:
    """Return where offsets lie after the edits. One inside an edit goes to its end."""
    starts = [edit.start for edit in edits]
    growth = [0, *accumulate(len(edit.theirs) - (edit.end - edit.start) for edit in edits)]
    moved = []
    for offset in offsets:
        begun = bisect_right(starts, offset - 1)
        end = edits[begun - 1].end if begun else 0
        moved.append(max(offset, end) + growth[begun])
    return moved


def _listed(labels: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(filter(None, labels)))


def _title(document: Document, ranks: set[str]) -> str:
    """Return nothing for a title that could be read as a citation of another document."""
    if not document.added:
        return ""
    numbers = {_ascii(digits).lstrip("0") or "0" for digits in re.findall(r"\d+", document.title)}
    is_plain = re.search(r"[^\W\d]", document.title) and ranks.isdisjoint(numbers)
    return document.title if is_plain else ""


def _relabelled(run: Run) -> Iterator[Document]:
    documents = (run.documents[rank] for rank in shown(run))
    return (each for each in documents if each.own_label)


def _kept(prompt: Transcript) -> Iterator[str]:
    """Empty sources, which follow a run's documents, have such labels too."""
    for run in (turn.run for turn in prompt.turns if turn.run):
        yield from (each.label for each in run.documents if not each.own_label)
        yield from re.findall(r"\d+", ending(run)[0])


def _unescaped(text: str) -> tuple[str, Sequence[int]]:
    """Also return the offset in `text` of each character, and of the end."""
    if "\\u" not in text:
        return text, range(len(text) + 1)
    offsets: list[int] = []
    done = 0
    for escape in _ESCAPE.finditer(text):
        offsets += range(done, escape.start() + 1)
        done = escape.end()
    offsets += range(done, len(text) + 1)
    return _ESCAPE.sub(_character, text), offsets


def _character(escape: re.Match[str]) -> str:
    return chr(int(escape[1], 16))


def _slips(digits: str) -> set[str]:
    """Two numbers have one of these in common if they differ by a digit, or by two that swapped."""
    return {digits, *(digits[:at] + digits[at + 1 :] for at in range(len(digits)))}


def _ascii(digits: str) -> str:
    return digits if digits.isascii() else "".join(str(int(digit)) for digit in digits)

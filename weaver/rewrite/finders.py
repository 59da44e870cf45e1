"""Finds the chunks in a message. Each finder returns None if its shape is not there at all, and
raises if the text could be read in more than one way.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice, pairwise

from weaver.errors import PassThroughError, SettingsError
from weaver.rewrite.chunks import Block, Slot, labels

MAX_CHUNKS = 1000

Finder = Callable[[str], Block | None]

_NAME = r"[^\W\d][\w.:-]*"
_VALUE = r"""(?:"[^"\n]*"|'[^'\n]*')"""
_RAGFLOW_HEAD = re.compile(r"^ID: (\d{1,9})\n(?:├── [^\n]*\n){0,200}└── Content:\n", re.MULTILINE)
_RAGFLOW_GAP = re.compile(r"\n{1,2}------\n{1,3}\Z")


class Tags:
    """Elements that are named as NAME or OUTER/NAME, with @ATTRIBUTE if that holds their rank."""

    def __init__(self, spec: str) -> None:
        parts = re.fullmatch(rf"(?:({_NAME})/)?({_NAME})(?:@({_NAME}))?", spec.strip(" <>"))
        if parts is None:
            raise SettingsError(f"--tag should look like doc, docs/doc or doc@id, not {spec!r}")
        outer, name = (part and re.escape(part) for part in parts.groups()[:2])
        self._rank, self._start = parts[3], f"<{parts[2]}"
        self._marks = re.compile(rf"<{name}(?=[\s>/])|</{name}\s*>")
        attributes = rf"(?:\s+{_NAME}={_VALUE})*\s*"
        if self._rank:  # once, among any others
            rank = re.escape(self._rank)
            others = rf"(?:\s+(?!{rank}=){_NAME}={_VALUE})*"
            attributes = rf"{others}\s+{rank}=({_VALUE}){others}\s*"
        self._opening = re.compile(rf"<{name}{attributes}>")
        self._outer = outer and (
            re.compile(rf"<{outer}>[\s\0]*(?=<{name}[\s>])"),
            re.compile(rf"</{name}>[\s\0]*</{outer}>"),
        )

    def __call__(self, text: str) -> Block | None:
        if self._start not in text:
            return None
        start, end = 0, len(text)
        if self._outer:
            openings, closings = (list(pattern.finditer(text)) for pattern in self._outer)
            if not openings:
                return None
            if len(openings) > 1 or len(closings) != 1 or closings[0].start() < openings[0].end():
                raise PassThroughError("ambiguous")
            start, end = openings[0].end(), closings[0].end()
        marks = list(islice(self._marks.finditer(text, start, end), 2 * MAX_CHUNKS + 2))
        closes = [mark[0][1] == "/" for mark in marks]
        if not any(closes):  # instructions that only speak of the tag
            return None
        if closes != [False, True] * (len(marks) // 2):
            raise PassThroughError("ambiguous")
        block = tuple(self._slot(text, *pair) for pair in zip(marks[::2], marks[1::2], strict=True))
        return _checked(text, block, blank=True)

    def _slot(self, text: str, opening: re.Match[str], closing: re.Match[str]) -> Slot:
        start = label = label_end = opening.start()
        if (tag := self._opening.match(text, start, closing.start())) is None:
            raise PassThroughError("labels" if self._rank else "ambiguous")
        if self._rank:
            label, label_end = tag.start(1) + 1, tag.end(1) - 1
            if label == label_end or tag.end() == closing.start():  # its text is elsewhere
                raise PassThroughError("labels")
        return Slot(start, label, label_end, tag.end(), closing.start(), closing.end())


def ragflow(text: str) -> Block | None:
    """The last chunk's end is not marked, so it is left out of the block and stays last."""
    if "└── Content:\n" not in text:
        return None
    heads = list(islice(_RAGFLOW_HEAD.finditer(text), MAX_CHUNKS + 2))
    gaps = [_RAGFLOW_GAP.search(text, max(h.start() - 11, 0), h.start()) for h in heads[1:]]
    while gaps and gaps[-1] is None:  # samples, in the rules that follow
        gaps.pop()
    if not gaps:
        return None
    if [head[1] for head in heads[: len(gaps) + 1]] != list(map(str, range(len(gaps) + 1))):
        raise PassThroughError("labels")
    if len({gap and gap[0] for gap in gaps}) > 1:
        raise PassThroughError("ambiguous")
    ends = (max(gap.start(), head.end()) for head, gap in zip(heads, gaps, strict=False) if gap)
    block = tuple(
        Slot(head.start(), *head.span(1), head.end(), end, end)
        for head, end in zip(heads, ends, strict=False)
    )
    return _checked(text, block, blank=False)


PRESETS: dict[str, Finder] = {"open-webui": Tags("context/source@id"), "ragflow": ragflow}


def chosen(presets: Sequence[str], tags: Sequence[str]) -> list[Finder]:
    names = dict.fromkeys(name.lower() for name in presets or PRESETS)
    if unknown := names.keys() - {*PRESETS, "none"}:
        raise SettingsError(f"--preset should be {', '.join(PRESETS)} or none, not {min(unknown)}")
    return [*(PRESETS[name] for name in names if name != "none"), *map(Tags, tags)]


def listed(chunks: Sequence[str], text: str) -> Block | None:
    """Find the chunks that the request itself lists."""
    block, at = [], 0
    for chunk in chunks:
        if (start := text.find(chunk, at)) < 0:
            return None
        block.append(Slot(start, start, start, start, at := start + len(chunk), at))
    if any(text.count(chunk) != times for chunk, times in Counter(chunks).items()):
        raise PassThroughError("ambiguous")
    return _checked(text, tuple(block), blank=False)


def _checked(text: str, block: Block, blank: bool) -> Block:
    if len(block) > MAX_CHUNKS:
        raise PassThroughError("too_many")
    # Words between two chunks belong to one of them, and would not move with it.
    gaps = {text[one.end : other.start] for one, other in pairwise(block)}
    if len(gaps) > 1 and not blank:
        raise PassThroughError("ambiguous")
    if any(re.search(r"[^\s\0]" if blank else r"[^\W_]|\ufffc", gap) for gap in gaps):
        raise PassThroughError("ambiguous")
    if "\0" in text and any("\0" in text[slot.start : slot.end] for slot in block):
        raise PassThroughError("ambiguous")
    if (ranks := list(dict.fromkeys(labels(text, block)))) != [""]:
        first = int(ranks[0]) if re.fullmatch("[0-9]{1,9}", ranks[0]) else -1
        if first < 0 or ranks != [str(first + n) for n in range(len(ranks))]:
            raise PassThroughError("labels")
    return block

"""A whole prompt as an engine's cache sees it, for the baseline and for a forecast."""

import re
import time
from collections.abc import Hashable, Iterator
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

from weaver.core.request import Request
from weaver.formats.transcript import Blob, Hashed, Mark, Opaque, Run, Transcript, Turn
from weaver.rewrite.text import characters, document_strings, ending, joined, shown, tokens
from weaver.support.threads import ForkSafeLock

CLOSING = 2
"""Tokens that a chat template puts after a message."""
_MAX_PIECES = 2000
"""In one prompt. After so many, each text is one piece."""
_PIECE = re.compile(r'(?:[^\n">]{0,47}+[\n">]){1,16}+|[^\n">]++')
"""Two prompts part after a line, a tag or a quotation mark. So a piece is a long stretch with none
of those, or some of the short ones between.
"""

_MEMORY = 0.998
"""The weight that earlier reports keep, at each new one."""
_PRIOR = 50.0**2
"""The estimate counts for as much as one report on a prompt that is 50 tokens unlike the others."""
_ODD = 3
"""A report that is so many times the estimate is of more than text, such as an image."""


class Length(NamedTuple):
    """Two guesses at a text's tokens. Tokenizers differ most in what digits and punctuation cost,
    and so do these.
    """

    by_kind: float = 0
    by_characters: float = 0

    @classmethod
    def of(cls, text: str) -> "Length":
        return cls(tokens(text), characters(text) / 4)


class TokenFit:
    """Learns a text's length in the engine's tokens, from the prompts' lengths that it reports.

    It is a running least-squares fit. Its constant, such as a template's own text, is left out.
    """

    def __init__(self) -> None:
        self.reports = 0
        self._weights = 1.0, 0.0
        self._guard = ForkSafeLock()
        self._count = 0.0
        self._means = [0.0] * 3
        self._products = [0.0] * 5

    def tokens(self, length: Length) -> float:
        by_kind, by_characters = self._weights
        return by_kind * length.by_kind + by_characters * length.by_characters

    def learn(self, length: Length, reported: int) -> None:
        if not length.by_kind / _ODD < reported < length.by_kind * _ODD:
            return
        with self._guard.lock:
            self.reports += 1
            self._count = _MEMORY * self._count + 1
            values = *length, reported - length.by_kind
            x, y, z = off = [a - b for a, b in zip(values, self._means, strict=True)]
            self._means = [a + b / self._count for a, b in zip(self._means, off, strict=True)]
            share = 1 - 1 / self._count
            pairs = zip(self._products, (x * x, x * y, y * y, x * z, y * z), strict=True)
            self._products = [_MEMORY * a + share * b for a, b in pairs]
            self._weights = _solved(*self._products)


def _solved(xx: float, xy: float, yy: float, xz: float, yz: float) -> tuple[float, float]:
    """Neither weight may be negative, or some text would have no length."""
    xx += _PRIOR
    yy += _PRIOR
    divisor = xx * yy - xy * xy
    first = 1 + (yy * xz - xy * yz) / divisor
    second = (xx * yz - xy * xz) / divisor
    total = min(max(first + second, 1 / _ODD), _ODD)
    second = min(max(second, 0), total)
    return total - second, second


class Simulated(NamedTuple):
    request: Request
    """It has a chunk for each piece of the prompt."""
    length: Length | None
    """Of its turns, unless they have more than text."""


def simulated(prompt: Transcript, salt: Hashable, opening: int, fit: TokenFit) -> Simulated:
    """An engine keeps prompts apart by their `salt`, and puts `opening` tokens before a message."""
    keys: list[int] = []
    ends = [0.0]
    by_kind = by_characters = 0.0
    is_text = True
    for turn in prompt.turns:
        keys.append(hash(turn.role))
        ends.append(ends[-1] + opening + CLOSING)
        for text, is_prose in _texts(turn):
            length = Length.of(text)
            by_kind += length.by_kind
            by_characters += length.by_characters
            pieces = _pieces(text, _MAX_PIECES - len(keys)) if is_prose else [text]
            rate = fit.tokens(length) / len(text)
            keys += map(hash, pieces)
            ends[-1:] = accumulate((len(piece) * rate for piece in pieces), initial=ends[-1])
        is_text &= not any(map(_is_attachment, turn.before + turn.after))
    lengths = [round(end) - round(start) for start, end in pairwise(ends)]
    head = round(fit.tokens(Length.of(prompt.tools)))
    context = None, hash((prompt.start, salt))
    request = Request(
        context, keys, lengths, [None] * len(keys), (), head, 0, time=time.monotonic()
    )
    return Simulated(request, Length(by_kind, by_characters) if is_text else None)


def _texts(turn: Turn) -> list[tuple[str, bool]]:
    """Return each text, and whether it is prose, of which another prompt may share the start."""
    texts = [(joined([part]), isinstance(part, str)) for part in turn.before]
    if turn.run:
        texts += ((text, False) for text in _run_texts(turn.run))
    texts += ((joined([part]), isinstance(part, str)) for part in turn.after)
    return [(text, is_prose and not isinstance(text, Hashed)) for text, is_prose in texts if text]


def _run_texts(run: Run) -> Iterator[str]:
    """A document is two pieces, since a score may follow its text."""
    yield run.opening
    for place, rank in enumerate(shown(run)):
        document = run.documents[rank]
        strings = document_strings(document, run)
        end = document.markup.index(Mark.TEXT) + 1
        yield joined([*(run.gaps[place - 1] if place else ()), *strings[:end]])
        yield joined(strings[end:])
    yield from ending(run)


def _pieces(text: str, room: int) -> list[str]:
    pieces = [piece[0] for piece in islice(_PIECE.finditer(text), max(room, 0))]
    rest = text[sum(map(len, pieces)) :]
    return [*pieces, rest] if rest else pieces


def _is_attachment(part: object) -> bool:
    return isinstance(part, Opaque) and type(part.text) is Blob

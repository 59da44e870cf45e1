"""A proxied prompt, as the planner sees it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from weaver.api import Weaver
from weaver.inputs.items import Chunk
from weaver.inputs.tokens import estimate
from weaver.planner.plan import Plan


class Piece(NamedTuple):
    key: int
    text: str
    extra: int = 0  # tokens of the chat template


@dataclass(slots=True)
class Tally:
    """No request waits for a tokenizer. A new text is estimated, and counted once it is sent."""

    weaver: Weaver
    head: list[Piece] = field(default_factory=list)
    lead: list[Piece] = field(default_factory=list)
    chunks: Sequence[str] = ()
    guessed: bool = False

    def plan(
        self, scope: Hashable, tail: int, fixed: Sequence[int] | None, avoid: Sequence[str]
    ) -> Plan[Chunk]:
        head, lead, lengths = self._lengths(self._known)
        items = [Chunk(text, None, n) for text, n in zip(self.chunks, lengths, strict=True)]
        prefix = tuple(piece.key for piece in self.head)
        return self.weaver._plan(
            items, scope, prefix, head, tail, record=False, lead=lead, fixed=fixed, avoid=avoid
        )

    def count(self) -> tuple[int, list[tuple[int, int]], list[int]]:
        """This may wait for the engine."""
        return self._lengths(self.weaver._reader.count)

    def _lengths(self, count: Callable[[str], int]) -> tuple[int, list[tuple[int, int]], list[int]]:
        def length(piece: Piece) -> int:
            return piece.extra + (count(piece.text) if piece.text else 0)

        lead = [(piece.key, length(piece)) for piece in self.lead]
        return sum(map(length, self.head)), lead, list(map(count, self.chunks))

    def _known(self, text: str) -> int:
        if not self.weaver._exact:
            return self.weaver._reader.count(text, estimate)
        length = self.weaver._reader.known(text)
        self.guessed |= length is None
        return estimate(text) if length is None else length

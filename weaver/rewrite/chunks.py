"""A run of chunks inside a message's text, and how it is written in another order."""

from collections.abc import Sequence
from typing import NamedTuple

_QUOTED = 60
"""Characters of a chunk by which a reference names it."""


class Known:
    """The chunks that stand in full earlier in a request, by their first words."""

    def __init__(self) -> None:
        self._bodies: dict[str, str | None] = {}  # None where several start alike

    def add(self, content: str) -> None:
        if self._bodies.setdefault(opening := _opening(content), content) != content:
            self._bodies[opening] = None

    def shortened(self, content: str) -> str:
        if not self._bodies or len(content) <= 4 * _QUOTED:
            return content
        if self._bodies.get(opening := _opening(content)) != content:
            return content
        return f'(Given in full earlier in this conversation. It begins: "{opening}")'


def _opening(content: str) -> str:
    return " ".join(content[:_QUOTED].split())


class Slot(NamedTuple):
    """Offsets of one chunk, and within it of its rank label and of its body. Those may be empty."""

    start: int
    label: int
    label_end: int
    body: int
    body_end: int
    end: int


Block = tuple[Slot, ...]
"""Its chunks stand in order, with only a separator between them."""


def labels(text: str, block: Block) -> list[str]:
    return [text[slot.label : slot.label_end] for slot in block]


def body(text: str, slot: Slot) -> str:
    return text[slot.body : slot.body_end]


def element(text: str, slot: Slot, label: str, known: Known) -> str:
    """Write one chunk. A body that is `known` from earlier in the request becomes a reference."""
    return "".join(
        (
            text[slot.start : slot.label],
            label if slot.label_end > slot.label else "",
            text[slot.label_end : slot.body],
            known.shortened(body(text, slot)),
            text[slot.body_end : slot.end],
        )
    )


def units(text: str, block: Block, known: Known) -> list[str]:
    """Return each chunk as it would read in any place: with one label for all, and a separator."""
    gap = text[block[0].end : block[1].start].replace("\0", "") if len(block) > 1 else ""
    return [element(text, slot, "1", known) + (gap or "\n") for slot in block]


def written(
    text: str, block: Block, order: Sequence[int], known: Known
) -> tuple[str, dict[str, str]]:
    """Return the text with its chunks in `order`, and the client's label for each new one.

    The labels count up in the new order, so that the same chunks first give the same prefix.
    """
    old = labels(text, block)
    new = dict(zip(dict.fromkeys(old[rank] for rank in order), dict.fromkeys(old), strict=True))
    pieces, at = list[str](), 0
    for place, rank in zip(block, order, strict=True):
        pieces += text[at : place.start], element(text, block[rank], new[old[rank]], known)
        at = place.end
    return "".join(pieces) + text[at:], {ours: theirs for theirs, ours in new.items() if ours}

"""vLLM's cache for a model that has sliding-window or Mamba layers beside its full attention."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from weaver.core.caches.model import CacheModel, Record
from weaver.core.request import Request
from weaver.core.spec import Spec
from weaver.core.tree import Node

STEP = 8192
"""The tokens of a prompt that the engine is taken to compute at a time."""


class _Retention:
    """A state is saved at a prompt's last whole block, and at a junction: where full attention
    matched further than the hit. So a shared prefix first hits on its third use.

    A sliding window's state is the blocks of that window, and `retention` adds more such states.
    Mamba's is one block, and exists only where a step ends, which `retention` does not change.
    Places are in tokens from the prompt's start, and room is in tokens of full attention.
    """

    def __init__(self, spec: Spec) -> None:
        self._block, self._ratio = spec.block_size, spec.layer_ratio
        self._sliding = spec.layers == "sliding"
        self._size = self._blocks(spec.sliding_window - 1) if self._sliding else self._block
        interval = spec.retention if isinstance(spec.retention, int) else self._block
        self._interval = self._blocks(interval) if self._sliding else 0
        self._dense = 0 < self._interval <= self._size  # the windows meet

    def stops(self, hit: int, matched: int, tokens: int) -> list[int]:
        """Return the places of a prompt's states, in order. The first is its hit."""
        last = max((tokens - 1) // self._block * self._block, matched)
        stops = {hit, matched, last}
        if (step := self._interval) and not self._dense:
            stops.update(range(hit - hit % step + step, last, step))
        return sorted(stops)

    def room(self, stops: list[int]) -> int:
        if self._dense:
            return self._ratio * (min(self._size, stops[0]) + stops[-1] - stops[0])
        return self._ratio * sum(min(b - a, self._size) for a, b in pairwise([0, *stops]))

    def passing(self, stops: list[int], tokens: int) -> int:
        """Return the further room that a prompt takes only while it is computed."""
        step = min(tokens - stops[0], STEP) + min(self._size, stops[0]) if self._sliding else 0
        return max(self._ratio * step - self.room(stops), 0) + self._block

    def last_state(self, stops: list[int], end: int) -> int:
        """Return the last place up to `end` from which these states let a prompt resume."""
        after = bisect_right(stops, end)
        start = stops[after - 1] if after else 0
        if after == len(stops):
            return start
        joined = stops[after] - start <= self._size or (self._dense and after > 0)
        return end if joined else start

    def _blocks(self, tokens: int) -> int:
        return max(-(-tokens // self._block), 0) * self._block


class _Saved(NamedTuple):
    """What a node holds beside its blocks. A `Node` here is the room that one request's states
    take in the tree, and they are gone once it is evicted.
    """

    user: Node | None = None  # of the last request to use this node
    state: Node | None = None  # which has this node's last state
    reach: int = 0  # tokens from the end of the head to that state
    question: Node | None = None  # which has a state at the end of a question after this node


class _Undo(NamedTuple):
    room: Node
    marks: list[tuple[Node, _Saved]]  # as they were
    resumed: Node | None  # the room of the state that was hit


_UNMARKED = _Saved()


class HybridCache(CacheModel):
    """Such layers resume only from a saved state, so a hit ends at the last state on the path.
    States and blocks are evicted from one queue.
    """

    holds_every_path = False
    promise = 0.25
    whole_blocks = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._retention = _Retention(spec)

    @staticmethod
    def fits(spec: Spec) -> bool:
        return spec.layers != "full"

    def hit(self, request: Request, order: Sequence[int]) -> int:
        return self._resume(request, self.tree.path(request, order))[0]

    def reach(self, node: Node, known: dict[Node, int]) -> int:
        passed = []
        while node not in known and node.parent is not None and not self._has_state(node):
            passed.append(node)
            node = node.parent
        reach = known.get(node, max(node.state.reach, 0) if self._has_state(node) else 0)
        known.update(dict.fromkeys(passed, reach))
        return reach

    def record(self, request: Request, order: Sequence[int]) -> Record:
        tree = self.tree
        head = request.head
        retention = self._retention
        hit, resumed = self._resume(request, tree.path(request, order))
        matched = tree.match(request, order)
        end = tree.insert(request, order)
        stops = retention.stops(hit, matched, request.prompt_tokens)
        room = tree.reserve(retention.room(stops))
        undo = _Undo(room, [], resumed)
        tree.resize(resumed, -retention.room([hit]))  # that state has moved to this request's room

        start = 0
        path = tree.path(request, order)
        for node in path:
            stop = (head + node.reach) // tree.block * tree.block
            mark = node.state or _UNMARKED
            undo.marks.append((node, mark))
            user, state, reach, question = mark
            if (again := min(stop, matched) - max(start, hit)) > 0:
                tree.resize(user, again)  # they are computed again, and the older copy stays too
            at = retention.last_state(stops, stop)
            if at > start and (at - head >= reach or not self._has_state(node)):
                if at == hit and resumed is not None:
                    node.before = resumed.born  # feedback learns from the age of what was hit
                if at != hit or resumed is state:
                    state = room
                    reach = at - head
            node.state = _Saved(room, state, reach, room if node is path[-1] else question)
            start = stop

        spare = max(tree.capacity - room.held - request.prompt_tokens, 0)
        tree.make_room(min(retention.passing(stops, request.prompt_tokens), spare))
        return Record(request, order, end, undo)

    def cancel(self, record: Record) -> None:
        super().cancel(record)
        self.tree.release(record.undo.room)
        for node, mark in record.undo.marks:
            if node.state.user is record.undo.room:  # else a later request has used it too
                node.state = mark

    def evicted(self, record: Record, node: Node) -> int | None:
        """Perhaps only the state had gone, so a branch that was used since may still be there."""
        if (resumed := record.undo.resumed) is None:
            return None
        self.tree.drop_branches(node, resumed.born + 1)
        return int(resumed.born)

    def missed(self, record: Record, first: int) -> None:
        """If the blocks had gone too, the engine saw no junction, and so saved no state there."""
        for node, _ in record.undo.marks[first:]:
            if node.born < record.end.born and node.state.state is record.undo.room:
                node.state = node.state._replace(state=None)

    def _has_state(self, node: Node) -> bool:
        mark = node.state
        return mark is not None and mark.reach <= node.reach and mark.state in self.tree

    def _resume(self, request: Request, path: list[Node]) -> tuple[int, Node | None]:
        """Return the tokens up to the last state on the path, and the room of that state."""
        for place in reversed(range(len(path))):
            node = path[place]
            mark = node.state or _UNMARKED
            if 0 < place < len(request.history) and mark.question in self.tree:
                reach, room = node.reach, mark.question  # a history goes on with that question
            elif self._has_state(node):
                reach, room = mark.reach, mark.state
            else:
                continue
            return max(request.head + reach, 0) // self.tree.block * self.tree.block, room
        return 0, None

"""What the engine holds: a tree of served chunk sequences, evicted as vLLM evicts blocks."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from itertools import takewhile
from typing import Any, Generic, Protocol, TypeVar

from weaver.core.request import Erasure, Request, copies

T = TypeVar("T")

IDS_PER_NODE = 8
"""Equal text can come under any number of ids; a node keeps the latest few."""
SMALL = 4096
"""Nodes that are walked in a few milliseconds. A directory costs every request some time, so a
tree gets one only when it has more, or has to forget."""


class MultiMap(Generic[T]):
    """Most names have one thing, which is held bare, since a set takes 200 bytes."""

    __slots__ = ("_things",)

    def __init__(self) -> None:
        self._things: dict[Hashable, Any] = {}

    def __getitem__(self, name: Hashable) -> list[T]:
        there = self._things.get(name)
        return [] if there is None else [*there] if type(there) is set else [there]

    def add(self, name: Hashable, thing: T) -> None:
        if (there := self._things.setdefault(name, thing)) is not thing:
            if type(there) is set:
                there.add(thing)
            else:
                self._things[name] = {there, thing}

    def remove(self, name: Hashable, thing: T) -> None:
        if (there := self._things.pop(name)) is not thing:
            there.remove(thing)
            self._things[name] = there if len(there) > 1 else there.pop()


class Node:
    """A chunk at one place in a prompt. A root stands for the head of one context."""

    __slots__ = (
        *("before", "born", "children", "copy", "held", "ids", "key", "kind"),
        *("newer", "older", "parent", "reach", "ready", "scope", "seen", "state", "until", "uses"),
    )
    # These three are the directory's own.
    scope: Hashable
    newer: "Node | None"
    older: "Node | None"
    ready: float  # a hosted cache's own, which it sets with `until`

    def __init__(self, parent: "Node | None", key: Any, born: int, held: int, reach: int) -> None:
        self.parent = parent
        self.key = self.copy = key  # the second tells equal chunks on one path apart
        self.children: dict[Any, Node] = {}
        # The numbers of the inserts that made it, that last used it, and that did before that.
        self.born = self.seen = self.before = born
        self.uses = 1  # inserts through it that were not cancelled
        self.held = held  # tokens of the blocks that end inside it, and at least 1
        self.reach = reach  # tokens from the end of the head to its last resident one
        self.ids: tuple[int, ...] = ()
        self.kind = 0  # these three are the cache model's own
        self.until = 0.0
        self.state: Any = None

    def follow(self, keys: Iterable[int]) -> "Node":
        """Return the deepest node that `keys` lead to from here."""
        node = self
        for key in keys:
            child = node.children.get(key)
            if child is None:
                break
            node = child
        return node

    def path_from(self, top: "Node") -> "list[Node]":
        """Return the nodes that lead from `top` down to this one, without `top`."""
        path = []
        node = self
        while node is not top and node.parent is not None:
            path.append(node)
            node = node.parent
        return path[::-1]


class NodeIndex(Protocol):
    """Another view of a tree's nodes, which the tree keeps in step."""

    def add(self, nodes: list[Node]) -> None:
        """Each parent comes before its children."""

    def remove(self, nodes: list[Node]) -> None: ...


class _Directory:
    """Finds a tree's nodes by key, id or scope, so that forgetting need not walk the tree.

    The nodes of one key form a linked list, which unlike a set allocates nothing. In a search, a
    scope of None stands for every scope.
    """

    def __init__(self) -> None:
        self.roots: MultiMap[Node] = MultiMap()  # by scope
        self._newest: dict[int, Node] = {}
        self._by_id: MultiMap[Node] = MultiMap()  # but for an id that is the node's key

    def with_key(self, key: int, scope: Hashable) -> list[Node]:
        nodes = []
        node = self._newest.get(key)
        while node is not None:
            if scope is None or scope == node.scope:
                nodes.append(node)
            node = node.older
        return nodes

    def keys_of(self, id_: int, scope: Hashable) -> set[int]:
        """Return the keys of all that was served under an id."""
        keys = {node.key for node in self._by_id[id_] if scope is None or scope == node.scope}
        return keys | {id_} if self.with_key(id_, scope) else keys

    def add(self, nodes: list[Node]) -> None:
        """Each parent comes before its children."""
        newest = self._newest
        for node in nodes:
            parent, key = node.parent, node.key
            if parent is None or parent.parent is None:
                node.scope = key[0]
                self.roots.add(node.scope, node)
                continue
            node.scope = parent.scope
            node.newer = None
            older = node.older = newest.get(key)
            newest[key] = node
            if older is not None:
                older.newer = node
            if node.ids:
                for id_ in node.ids:
                    if id_ != key:
                        self._by_id.add(id_, node)

    def remove(self, nodes: list[Node]) -> None:
        """Tails are passed over."""
        newest = self._newest
        for node in nodes:
            if (parent := node.parent) is None:
                continue
            if parent.parent is None:
                self.roots.remove(node.scope, node)
                continue
            key = node.key
            newer = node.newer
            older = node.older
            if older is not None:
                older.newer = newer
                node.older = None
            if newer is not None:
                newer.older = older
                node.newer = None
            elif older is not None:
                newest[key] = older
            else:
                del newest[key]
            if node.ids:
                for id_ in node.ids:
                    if id_ != key:
                        self._by_id.remove(id_, node)

    def renamed(self, node: Node, before: tuple[int, ...]) -> None:
        """The node's first id is new, and the last that it had before may have made room."""
        if node.ids[0] != node.key:
            self._by_id.add(node.ids[0], node)
        if len(before) == len(node.ids) and before[-1] != node.key:
            self._by_id.remove(before[-1], node)


class Tree:
    """A model of a block prefix cache, at the grain of chunks.

    A prompt is refreshed from its end to its start, so a node is always more recent than its
    children. Eviction therefore meets only leaves, and only a leaf is ever partly resident.
    """

    def __init__(self, capacity: int, block: int, whole_blocks: bool = False) -> None:
        """With `whole_blocks`, a prompt's last block takes no room unless it is full."""
        self._padding = 0 if whole_blocks else block - 1
        self.index: NodeIndex | None = None
        self.capacity = capacity
        self.block = block
        self.used = 0
        self._top = Node(None, None, 0, 0, 0)  # its children are the roots
        self._directory: _Directory | None = None
        self._recency: OrderedDict[Node, None] = OrderedDict()
        self.inserts = 0
        self.horizon: int | None = None  # a node goes after this many inserts that pass it by
        # What the latest insert evicted and resized, for as long as nothing else has happened.
        self._evicted: list[Node] = []
        self._resized: list[tuple[Node, int, int]] = []

    def start(self, request: Request) -> Node | None:
        """Return the node that the request's first chunk would follow, if it is there."""
        node = self._top.children.get(request.context)
        for key, _ in request.history:
            node = node and node.children.get(key)
        return node

    def match(self, request: Request, order: Sequence[int]) -> int:
        """Return the tokens that the engine would reuse, in whole blocks, head included."""
        node = self._top.children.get(request.context)
        if node is None:
            return 0
        if request.history:
            request, order = request.flattened(order)
        keys = request.keys
        lengths = request.lengths
        matched = 0
        for rank in order:
            child = node.children.get(keys[rank])
            if child is None:
                break
            node = child
            matched += lengths[rank]
        end = request.head + (matched if matched < node.reach else node.reach)
        return end - end % self.block if end > 0 else 0

    def path(self, request: Request, order: Sequence[int]) -> list[Node]:
        """Return the nodes that the prompt starts with: its root, its history and its chunks."""
        nodes = []
        node = self._top
        history = (key for key, _ in request.history)
        for key in (request.context, *history, *(request.keys[rank] for rank in order)):
            if (child := node.children.get(key)) is None:
                break
            nodes.append(node := child)
        return nodes

    def insert(self, request: Request, order: Sequence[int]) -> Node:
        """Note a served prompt. Return the node of its tail, which `cancel` takes."""
        if request.history:
            request, order = request.flattened(order)
        keys = request.keys
        lengths = request.lengths
        ids = request.ids
        head = request.head
        block, used = self.block, self.used
        self.inserts = born = self.inserts + 1
        self._evicted, self._resized = [], []
        node = self._top
        reach = 0
        covered = 0
        old: list[Node] = []
        new: list[Node] = []
        key: Any = request.context
        id_ = None
        for rank in (-1, *order):  # -1 is the head
            if rank >= 0:
                key = keys[rank]
                id_ = ids[rank]
                reach += lengths[rank]
            whole = head + reach
            whole -= whole % block
            held = whole - covered or 1
            covered = whole
            if new or (child := node.children.get(key)) is None:
                child = Node(node, key, born, held, reach)
                node.children[key] = child
                new.append(child)
                used += held
                if id_ is not None:
                    child.ids = (id_,)
            else:
                if child.reach != reach or child.held != held:
                    self._resized.append((child, child.held, child.reach))
                    used += held - child.held
                    child.held = held
                    child.reach = reach
                child.uses += 1
                child.before = child.seen
                child.seen = born
                old.append(child)
                if id_ is not None and id_ not in child.ids:
                    before = child.ids
                    child.ids = (id_, *child.ids[: IDS_PER_NODE - 1])
                    if self._directory is not None:
                        self._directory.renamed(child, before)
            node = child
        if new and len({*keys}) < len(keys):
            named = copies(keys[rank] for rank in order)
            for node, copy in zip((*old, *new)[1:], named, strict=True):
                node.copy = copy

        # The question and the answer are never matched, but they take up room.
        tail = (head + reach + request.tail + self._padding) // block * block - covered
        end = Node(None, None, born, tail, 0)
        recency = self._recency
        if end.held:
            recency[end] = None
        for node in reversed(new):
            recency[node] = None
        for node in reversed(old):
            recency.move_to_end(node)
        if self.index is not None:
            self.index.add(new)
        if self._directory is not None:
            self._directory.add(new)
        elif len(recency) > SMALL:
            self._start_directory()
        self.used = used + end.held
        if self.used > self.capacity:
            self._evict(self.used - self.capacity)
        if self.horizon is not None:
            self._remove(old := self._unseen_after(born - self.horizon))
            self._evicted += old
        return end

    def cancel(self, request: Request, order: Sequence[int], end: Node) -> None:
        """Take back an insert, but keep what another insert has also put there.

        If it is the latest, what it evicted comes back: a refused prompt pushed nothing out.
        """
        if end.born == self.inserts:
            self._restore()
        self._commit()
        self.release(end)
        for node in self.path(request, order):
            if node.born > end.born:  # evicted, and served again since
                return
            node.uses -= 1
            if not node.uses:
                self._prune(node)
                return

    def __contains__(self, node: Node | None) -> bool:
        return node in self._recency

    def reserve(self, tokens: int) -> Node:
        """Add room that is on no path to the latest insert. It is evicted in its turn."""
        room = Node(None, None, self.inserts, max(tokens, 1), 0)
        self._recency[room] = None
        self.used += room.held
        return room

    def resize(self, room: Node | None, tokens: int) -> None:
        """As a part of the latest insert, add tokens to an earlier one's room, or take some."""
        if room is not None and room in self._recency:
            self._resized.append((room, room.held, room.reach))
            self.used += (held := max(room.held + tokens, 1)) - room.held
            room.held = held

    def release(self, room: Node) -> None:
        if room in self._recency:
            self._remove([room])

    def make_room(self, tokens: int) -> None:
        """As a part of the latest insert, evict until so many tokens are free."""
        if (excess := self.used + tokens - self.capacity) > 0:
            self._evict(excess)

    def forget(self, erasure: Erasure) -> set[int]:
        """Drop what `erasure` names and all that follows it. Return the keys that it names."""
        self._commit()
        directory = self._directory or self._start_directory()
        scope = erasure.scope
        keys = set() if erasure.id is None else directory.keys_of(erasure.id, scope)
        if erasure.key is not None:
            keys.add(erasure.key)
        nodes = [node for key in keys for node in directory.with_key(key, scope)]
        if erasure.whole_scope:
            nodes = [*self._top.children.values()] if scope is None else directory.roots[scope]
        for node in nodes:
            if node in self._recency:  # else it followed one that has gone
                self._prune(node)
        return keys

    def expire(self, number: int) -> None:
        """Drop all that no insert after that one has used."""
        self._commit()
        self._remove(self._unseen_after(number))

    def drop_branches(self, node: Node, number: int) -> None:
        """Drop all below `node` that was last used before that insert."""
        self._commit()
        self._remove([each for each in reversed(_descend([node])) if each.seen < number])

    def cut(self, node: Node, reach: int, number: int) -> None:
        """End the path at `reach`, inside `node`, unless an insert after that one has used it."""
        if node not in self._recency or node.seen > number or reach >= node.reach:
            return
        self._commit()
        self._remove(_descend([node])[:0:-1])
        if (part := (node.reach - reach) // self.block * self.block) >= node.held:
            self._remove([node])
        else:
            node.held -= part
            node.reach -= part
            self.used -= part

    def _start_directory(self) -> _Directory:
        self._directory = _Directory()
        self._directory.add(_descend([*self._top.children.values()]))
        return self._directory

    def _unseen_after(self, number: int) -> list[Node]:
        return list(takewhile(lambda node: node.seen <= number, self._recency))

    def _evict(self, excess: int) -> None:
        block = self.block
        victims = []
        for node in self._recency:
            if excess <= node.held - block:
                part = -(-excess // block) * block
                self._resized.append((node, node.held, node.reach))
                node.held -= part
                node.reach -= part
                self.used -= part
                break
            victims.append(node)
            excess -= node.held
            if excess <= 0:
                break
        self._remove(victims)
        self._evicted += victims

    def _commit(self) -> None:
        """From now on, a cancel brings back nothing that the latest insert pushed out."""
        self._evicted = []
        self._resized = []

    def _restore(self) -> None:
        for node in reversed(self._evicted):
            self._recency[node] = None
            self._recency.move_to_end(node, last=False)
            self.used += node.held
            if node.parent is not None:
                node.parent.children[node.key] = node
        for index in (self.index, self._directory):
            if index is not None:
                index.add([node for node in reversed(self._evicted) if node.parent is not None])
        for node, held, reach in reversed(self._resized):
            self.used += held - node.held
            node.held = held
            node.reach = reach

    def _prune(self, node: Node) -> None:
        self._remove(_descend([node])[::-1])

    def _remove(self, nodes: list[Node]) -> None:
        """Remove `nodes`, in which each comes after all of its children."""
        recency = self._recency
        freed = 0
        for node in nodes:
            del recency[node]
            freed += node.held
            if node.parent is not None:
                del node.parent.children[node.key]
        self.used -= freed
        if self._directory is not None:
            if len(nodes) <= SMALL or len(nodes) <= len(recency):
                self._directory.remove(nodes)
            else:  # it is quicker to start another for what is left
                self._directory = None
                for node in (*nodes, *recency):
                    node.newer = node.older = None
        if self.index is not None:
            self.index.remove([node for node in nodes if node.parent is not None])


def _descend(tops: list[Node]) -> list[Node]:
    """Return `tops` and all below them, each parent before its children."""
    nodes = tops.copy()
    for node in nodes:
        nodes.extend(node.children.values())
    return nodes

"""The only place where the rewriter holds documents that a request does not have.

It is one worker's memory. Nothing in it reaches a store, a trace or a log.
"""

import time
from typing import NamedTuple

from cachetools import TLRUCache

from weaver.core.changes import EVERYTHING
from weaver.planner.items import ItemPlanner
from weaver.rewrite.appending import Conversation
from weaver.rewrite.memory import Memory, number
from weaver.rewrite.text import characters, joined, turn_text
from weaver.support.faults import logger
from weaver.support.threads import Worker

MAX_SECONDS = 900
"""From a conversation's first kept turn, unless `max_age` is less."""
MAX_CHARACTERS = 64_000_000
"""Each answer counts with all its conversation, though they share the earlier turns."""
_TURN = 500
"""Characters for which a turn counts, besides its text."""
_SWEEP = 1.0
_SEVERAL = (0,)
"""Stands for a name that different conversations have had."""


class Lease(NamedTuple):
    """For how long some text may be sent again."""

    era: int
    """It ends at any `forget`."""
    until: float


class KeptChat(NamedTuple):
    conversation: Conversation
    lease: Lease
    mark: int
    """Stands for its documents."""


class Kept:
    """Conversations, by a name for their reader, their history and their last answer.

    Any `forget`, here or in a worker that shares the store, removes them all, and with them what
    bridges could add. So does the off file. A document may stand in a prompt in any form, and so
    could not surely be found.
    """

    def __init__(self, items: ItemPlanner, memory: Memory) -> None:
        self._items = items
        self._memory = memory
        self._state = items.planner.state
        self._era = self._state.erasures.count
        self._entries = self._empty()
        self._sweeper = Worker(self._sweep_all)

    def watch(self) -> None:
        """Sweep now, and from now on."""
        self._sweeper.wake()
        self.sweep()

    def lease(self) -> Lease:
        """Return one for the documents of a request that has just come."""
        self.watch()
        return Lease(self._era, time.monotonic() + min(self._state.settings.max_age, MAX_SECONDS))

    def get(self, name: bytes) -> KeptChat | None:
        """Nothing is given out while another worker's `forget` may not have arrived."""
        with self._state.guard.lock:
            entry = self._entries.get(name)
        if entry is None or not self._items.may_bridge():
            return None
        return entry if self._memory.get(name) == (entry.mark,) else None

    def put(self, name: bytes, conversation: Conversation, lease: Lease) -> None:
        """A name that comes with other documents, in any worker, then restores neither."""
        texts = (each.text for each in conversation.earlier.documents)
        entry = KeptChat(conversation, lease, number(text=joined(sorted(texts))))
        is_alone = self._memory.get(name) in (None, (entry.mark,))
        self._memory.keep(name, (entry.mark,) if is_alone else _SEVERAL)
        fits = _size(entry) <= MAX_CHARACTERS
        with self._state.guard.lock:
            self._entries.pop(name, None)
            if is_alone and fits and lease.era == self._state.erasures.count:
                self._entries[name] = entry

    def mark(self, name: bytes) -> None:
        self._memory.keep(name, _SEVERAL)

    def is_marked(self, name: bytes) -> bool:
        return self._memory.get(name) == _SEVERAL

    def forget(self) -> None:
        self._items.planner.forget(EVERYTHING)
        self.sweep()

    def sweep(self) -> None:
        schedule = self._items.schedule
        is_off = schedule is not None and schedule.phase().aside == "off_file"
        with self._state.guard.lock:
            self._entries.expire()
            if self._era == self._state.erasures.count and not is_off:
                return
            removed = len(self._entries)
            self._entries = self._empty()
            self._state.miss_forgets()
            self._era = self._state.erasures.count
        if removed:
            logger.warning("weaver has removed the documents that it kept for %d answers.", removed)

    def close(self) -> None:
        self._sweeper.stop(wait=None)
        with self._state.guard.lock:
            self._entries = self._empty()

    def _empty(self) -> TLRUCache[bytes, KeptChat]:
        return TLRUCache(MAX_CHARACTERS, _until, time.monotonic, _size)

    def _sweep_all(self) -> None:
        while self._sweeper.rest(_SWEEP):
            self.sweep()


def _until(_name: bytes, entry: KeptChat, _now: float) -> float:
    return entry.lease.until


def _size(entry: KeptChat) -> int:
    conversation = entry.conversation
    size = sum(map(len, (conversation.words, *conversation.answer)))
    for turn in conversation.turns.values():
        documents = turn.run.documents if turn.run else ()
        size += _TURN + characters(turn_text(turn))
        size += sum(_TURN + characters(each.text) for each in documents)
    return size

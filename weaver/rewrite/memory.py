"""What was chosen for earlier requests. It holds hashes and numbers, and no text."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any, Generic, TypeVar

from cachetools import LRUCache

from weaver.store.base import Store
from weaver.store.entries import Note
from weaver.support.threads import ForkSafeLock

REMEMBERED = 500_000
"""Numbers, where the name of each entry counts for `_NAME` of them."""
_NAME = 16

V = TypeVar("V")
Numbers = tuple[int, ...]


class Memory:
    """Choices that later calls must repeat. Workers share them through the store."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._guard = ForkSafeLock()
        self._numbers = LRUCache[bytes, Numbers](REMEMBERED, lambda numbers: _NAME + len(numbers))

    def get(self, name: bytes) -> Numbers | None:
        with self._guard.lock:
            self._take_notes()
            return self._numbers.get(name)

    def keep(self, name: bytes, numbers: Iterable[int]) -> None:
        """The latest choice under a name stands, since that is what the engine saw last."""
        numbers = tuple(numbers)
        with self._guard.lock:
            self._take_notes()
            if self._numbers.get(name) == numbers or _NAME + len(numbers) > REMEMBERED:
                return
            self._numbers[name] = numbers
        self._store.publish(Note([name.hex(), [], numbers]))

    def _take_notes(self) -> None:
        """Those are other workers' choices."""
        while self._store.notes:
            name, _, numbers = self._store.notes.popleft()
            self._numbers[bytes.fromhex(name)] = tuple(numbers)


class Recent(Generic[V]):
    """What one worker has lately seen. To lose it makes weaver more careful, and never wrong."""

    def __init__(self, size: int = 4096) -> None:
        self._values = LRUCache[Hashable, V](size)
        self._guard = ForkSafeLock()

    def get(self, key: Hashable) -> V | None:
        with self._guard.lock:
            return self._values.get(key)

    def put(self, key: Hashable, value: V) -> None:
        with self._guard.lock:
            self._values[key] = value


class Tally(Counter[str]):
    """Counts that any thread may add to."""

    def __init__(self, *names: str) -> None:
        super().__init__(dict.fromkeys(names, 0))
        self._guard = ForkSafeLock()

    def add(self, name: str, count: int = 1) -> int:
        """Return the new total."""
        with self._guard.lock:
            self[name] += count
            return self[name]


def digest(*values: Any, text: str = "") -> bytes:
    """A long `text` goes in as it is, since its repr would take longer than its hash."""
    data = f"{values!r}\0{text}".encode("utf-8", "surrogatepass")
    return hashlib.blake2b(data, digest_size=16).digest()


def number(*values: Any, text: str = "") -> int:
    return int.from_bytes(digest(*values, text=text)[:8])

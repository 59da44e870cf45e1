"""The numbers by which the planner knows texts, ids, scopes and prefixes, and a scope's salt."""

import hashlib
import hmac
import numbers
from collections.abc import Callable, Hashable
from enum import Enum
from uuid import UUID

from weaver.core.request import Context
from weaver.errors import LoggableError

_SHORT = 64
"""A digest and its tag are one byte longer, so none equals a value that is kept as given."""


def _fingerprint(prefix: Hashable) -> int:
    """Hash a prefix, so that no system prompt or history is kept."""
    if isinstance(prefix, tuple):
        return hash(tuple(map(_fingerprint, prefix)))
    # Python gives -1 and -2 one hash, and a string that of its bytes.
    return ~hash(repr(prefix)) if type(prefix) in (int, bytes) else hash(prefix)


def _compact(value: Hashable) -> Hashable:
    """Shorten a scope's long strings. As a trust boundary it is compared, not just hashed."""
    if isinstance(value, str):
        if len(value) > _SHORT:
            return b"s" + hashlib.blake2b(value.encode("utf-8", "surrogatepass")).digest()
    elif isinstance(value, bytes):
        if len(value) > _SHORT:
            return b"b" + hashlib.blake2b(value).digest()
    elif isinstance(value, tuple):
        return tuple(map(_compact, value))
    return value


def salt_of(key: bytes, scope: Hashable) -> str:
    """Return a keyed hash of `scope`, which the engine may log and a tenant cannot guess."""
    return hmac.new(key, spell(scope).encode(), "sha256").hexdigest()


def spell(scope: Hashable, strict: bool = True) -> str:
    """Write a scope so that unequal scopes differ, in every process.

    If not `strict`, a value of any other type is taken at its repr, and that promise may fail.
    """
    if isinstance(scope, str):
        return ascii(str.__str__(scope))
    if isinstance(scope, tuple):
        return "(" + "".join(f"{spell(part, strict)}," for part in scope) + ")"
    if isinstance(scope, numbers.Integral):
        return str(int(scope))
    if scope is None or isinstance(scope, bytes | UUID | Enum):
        return ascii(scope)
    if not strict:
        if isinstance(scope, frozenset):  # whose repr has another order in each process
            return "{" + ",".join(sorted(spell(part, strict) for part in scope)) + "}"
        # The default repr holds an address, though the class may define equality.
        return ascii(scope) if type(scope).__repr__ is not object.__repr__ else f"#{hash(scope)}"
    raise TypeError(
        f"a scope of type {type(scope).__name__} has no cache salt:"
        " use a str, int, bytes, UUID or Enum, or a tuple of them"
    )


class Keys:
    """Python's own 64-bit hashes, which are quick, and hold for this process and its forks."""

    text: Callable[[str], int] = hash

    def id(self, id_: object) -> int:
        """Ids are compared as strings, so 7 and "7" name one chunk. No text has an id's key."""
        return ~hash(str(id_))

    def context(self, scope: Hashable, prefix: Hashable) -> Context:
        try:
            hash(kept := None if scope is None else _compact(scope))
            return kept, None if prefix is None else _fingerprint(prefix)
        except TypeError:
            raise LoggableError("the scope or the prefix is not hashable") from None


class SharedKeys(Keys):
    """The same in every process, and showing no text. They are part of the store's format."""

    def __init__(self, secret: bytes) -> None:
        self._hasher = hashlib.blake2b(digest_size=16, key=hashlib.blake2b(secret).digest())
        self.text = lambda text: self._number("text", text)

    def id(self, id_: object) -> int:
        return ~self._number("id", str(id_))

    def context(self, scope: Hashable, prefix: Hashable) -> Context:
        try:
            tenant = None if scope is None else self._digest("scope", spell(scope)).hex()
        except TypeError:
            raise LoggableError(
                "with a store, a scope is a str, int, bytes, UUID or Enum, or a tuple of them"
            ) from None
        return tenant, None if prefix is None else self._number("prefix", spell(prefix, False))

    def _number(self, kind: str, text: str) -> int:
        return int.from_bytes(self._digest(kind, text)[:8]) >> 1

    def _digest(self, kind: str, text: str) -> bytes:
        hasher = self._hasher.copy()
        hasher.update(f"{kind}\0{text}".encode("utf-8", "surrogatepass"))
        return hasher.digest()

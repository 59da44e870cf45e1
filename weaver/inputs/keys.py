"""The numbers by which the planner knows texts, ids, scopes and prefixes."""

import hashlib
from collections.abc import Callable, Hashable

from weaver.core.request import Context
from weaver.errors import LoggableError
from weaver.inputs.scopes import compact, fingerprint, spell


class Keys:
    """Python's own 64-bit hashes, which are quick, and hold for this process and its forks."""

    text: Callable[[str], int] = hash

    def id(self, id_: object) -> int:
        """Ids are compared as strings, so 7 and "7" name one chunk. No text has an id's key."""
        return ~hash(str(id_))

    def context(self, scope: Hashable, prefix: Hashable) -> Context:
        try:
            hash(kept := None if scope is None else compact(scope))
            return kept, None if prefix is None else fingerprint(prefix)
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

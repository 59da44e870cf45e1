"""Keys that are the same in every process, and that show no text. They are part of the format."""

import hashlib
from collections.abc import Hashable

from weaver.core.request import Context
from weaver.errors import LoggableError
from weaver.inputs.keys import Keys
from weaver.inputs.scopes import spell


class SharedKeys(Keys):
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

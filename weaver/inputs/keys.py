"""The numbers by which the planner knows texts, ids, scopes and prefixes."""

from collections.abc import Callable, Hashable

from weaver.core.request import Context
from weaver.errors import LoggableError
from weaver.inputs.scopes import compact, fingerprint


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

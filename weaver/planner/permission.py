"""Finds a bridge that a request may take. The caller's functions run outside the lock."""

import inspect
from collections.abc import Callable
from typing import Any

from weaver.core.bridge import Bridge
from weaver.core.shelf import Kept
from weaver.errors import LoggableError
from weaver.inputs.items import Reader

Allow = Callable[[Any], object] | bool | None

ATTEMPTS = 4
"""Searches for one request. Each leaves out all that was refused before."""


def permitted(
    search: Callable[[set[int]], Bridge | None],
    allow: Allow,
    reader: Reader,
    note: Callable[[str, Exception], None],
) -> Bridge | None:
    verdicts: dict[Kept, bool] = {}
    for _ in range(ATTEMPTS):
        bridge = search({kept.key for kept, verdict in verdicts.items() if not verdict})
        if bridge is None:
            break
        for kept in bridge.added:
            if kept not in verdicts:
                try:
                    verdicts[kept] = _unchanged(kept, reader) and _asks(allow, kept.item)
                except Exception as error:
                    verdicts[kept] = False
                    note("did not add a chunk", error)
        if all(map(verdicts.__getitem__, bridge.added)):
            return bridge
    return None


def _unchanged(kept: Kept, reader: Reader) -> bool:
    """Whoever retrieved the object may have edited it since."""
    key, id_ = reader.identify(kept.item)
    return (id_ if key is None else key, id_) == (kept.key, kept.id)


def _asks(allow: Allow, item: object) -> bool:
    if allow is True:
        return True
    if not callable(allow):
        raise LoggableError("allow is neither a function nor True")
    try:
        answer = allow(item)
    except Exception as error:
        raise LoggableError(f"allow raised {type(error).__name__}") from error
    if inspect.iscoroutine(answer):
        answer.close()
    # A coroutine, a response or "no" would all count as true.
    if answer is not None and type(answer).__name__ not in ("bool", "bool_"):
        raise LoggableError(f"allow returned {type(answer).__name__}, not bool")
    return bool(answer)

"""Which chunks a bridge may add. The caller's functions run outside the planner's lock."""

import inspect
from collections.abc import Callable
from typing import Any

from weaver.core.bridge import Bridge, Candidate
from weaver.errors import LoggableError

Allow = Callable[[Any], object] | bool | None
"""As the caller gives it."""
Permit = Callable[[Candidate], bool]

ATTEMPTS = 4
"""Searches for one request. Each leaves out all that was refused before."""


def first_permitted(search: Callable[[set[int]], Bridge | None], permit: Permit) -> Bridge | None:
    verdicts: dict[Candidate, bool] = {}
    refused: set[int] = set()
    for _ in range(ATTEMPTS):
        bridge = search(refused)
        if bridge is None:
            break
        for each in bridge.added:
            if each not in verdicts:
                verdicts[each] = permit(each)
        if all(map(verdicts.__getitem__, bridge.added)):
            return bridge
        refused = {each.key for each, verdict in verdicts.items() if not verdict}
    return None


def asks(allow: Allow, item: object) -> bool:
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

"""A request's body, as JSON that can be written again with the same meaning."""

import json
from typing import Any

from weaver.errors import PassThroughError
from weaver.support.nesting import MAX_DEPTH, too_deep


class TooDeepError(Exception):
    pass


def parse(raw: bytes) -> dict[str, Any]:
    try:
        body = json.loads(raw.decode(), object_pairs_hook=_unique, parse_constant=_refuse)
    except RecursionError:
        raise TooDeepError from None
    except ValueError:
        raise PassThroughError("not_json") from None
    if too_deep(body, MAX_DEPTH + 1):
        raise TooDeepError
    if not isinstance(body, dict):
        raise PassThroughError("shape")
    return body


def dumps(body: dict[str, Any]) -> bytes:
    return json.dumps(body, allow_nan=False, separators=(",", ":")).encode()


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a key stands twice")
    return fields


def _refuse(constant: str) -> None:
    raise ValueError(constant)

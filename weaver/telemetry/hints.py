"""Says once, in the log, why weaver cannot help with the requests that it gets."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial

from weaver.core.caches.model import CacheModel
from weaver.core.request import Request
from weaver.planner.listener import Later, Listener
from weaver.planner.plan import Decision
from weaver.support.faults import logger

SAMPLE, PAUSE = 200, 20_000
"""So many requests in a row are judged together, and then so many are not looked at."""
_RARE = 0.02
"""What recurs in no more than this share of a sample is taken not to recur."""
_FIRST = 32
"""Of a request's chunks, and of its messages, only so many are looked at."""
_SHORT = 8
"""Tokens. A title is about that long, and a passage is longer."""
_ID = re.compile(r"[!-~]{1,200}")

HINTS = {
    "ids": (
        "the items look like ids or titles, and it takes them for texts of a few tokens. Pass each"
        " chunk's text, or Chunk(id=..., tokens=...), or look the text up with Weaver(text=...)."
    ),
    "single": (
        f"none of {SAMPLE} requests had more than one chunk, so there is nothing to reorder. Give"
        " it the chunks one by one, not joined into one text."
    ),
    "chunks": (
        f"almost no chunk came twice in {SAMPLE} requests. Keep scores, ranks and times out of a"
        " chunk's text. If it has none, these requests share too little for a cache."
    ),
    "scope": (
        f"almost every one of {SAMPLE} requests had a new scope, and scopes share nothing. Make"
        " scope= a tenant, not a request id or a time. Behind the proxy, the scope is the API key,"
        " the tenant header and cache_salt."
    ),
    "prefix": (
        f"almost every one of {SAMPLE} requests had a new prefix, and nothing after it is reused."
        " Keep times and request ids out of prefix= and the instructions. Behind the proxy, the"
        " prefix is the text before the chunks: move what changes, such as the date or the"
        " question, after them."
    ),
    "history": (
        f"almost every one of {SAMPLE} requests had new messages before its chunks, and nothing"
        ' after those is reused. Give the prompt builder layout="chunks_first". Behind the proxy,'
        " use --layout chunks_first."
    ),
    "unrecorded": (
        f"{SAMPLE} plans were made and none was recorded, so it knows of nothing in the cache. Call"
        " record(plan) as you send each prompt."
    ),
}


class _Repeats:
    """How often each part of a prompt recurs in a run of requests. It keeps only hashes."""

    def __init__(self) -> None:
        self.size = 0
        self._seen: set[tuple[str, int]] = set()
        self._counts: Counter[str] = Counter()

    def add(self, request: Request, cut: bool) -> None:
        scope, _ = request.context
        start = hash(request.context)
        starts = [start := hash((start, key)) for key, _ in request.history[:_FIRST]]
        self.size += 1
        self._look("chunks", request.keys[:_FIRST])
        self._look("scope", [hash(scope)])
        self._look("prefix", [hash(request.context)])
        # A conversation that goes on reuses its earlier turns, though each history is new.
        goes_on = not starts or any(("history", start) in self._seen for start in starts)
        self._seen.update(("history", start) for start in starts[-1:])
        self._counts["history"] += goes_on
        self._counts["cut"] += cut
        self._counts["several"] += len(request.keys) > 1
        self._counts["long"] += sum(request.lengths) > _SHORT * len(request.keys)
        self._counts["ids"] += self._counts["ids"] == self.size - 1 and _are_ids(request)

    def _look(self, part: str, keys: Iterable[int]) -> None:
        entries = {(part, key) for key in keys}
        self._counts[part] += not self._seen.isdisjoint(entries)
        self._seen |= entries

    def causes(self) -> Iterator[str]:
        counts = self._counts
        if counts["ids"] == self.size > 1:  # that is plain at once
            yield "ids"
        if self.size < SAMPLE:
            return
        rare = _RARE * SAMPLE
        if counts["cut"] > SAMPLE / 2:  # excerpts help whatever recurs
            return
        if counts["long"] <= rare:
            yield "ids"
        if not counts["several"]:
            yield "single"
        elif counts["chunks"] <= rare < counts["history"]:  # else moving them drops their scores
            yield "chunks"
        yield from [part for part in ("scope", "prefix", "history") if counts[part] <= rare][:1]


def _are_ids(request: Request) -> bool:
    """Tell whether each text is one word that is not all letters, and was given no length."""
    chunks = zip(request.names[:_FIRST], request.lengths, request.keys, request.ids, strict=False)
    return len(request.keys) > 1 and all(
        key != id_ and length <= len(name) and _ID.fullmatch(name) and not name.isalpha()
        for name, length, key, id_ in chunks
    )


class Hints(Listener):
    def __init__(self) -> None:
        self._sample = _Repeats()
        self._pause = 0
        self._plans, self._any_recorded = 0, False
        self._said: dict[str, object] = {}

    def planned(self) -> None:
        if not self._any_recorded:
            self._plans += 1
            if self._plans >= SAMPLE:
                self._say(["unrecorded"])

    def recorded(self, decision: Decision, cache: CacheModel) -> Later:
        if self._pause:
            self._pause -= 1
            return None
        self._any_recorded = True
        if "hints" in decision.memo or not decision.retrieved.keys:  # a retry is the same request
            return None
        decision.memo["hints"] = True
        self._sample.add(decision.retrieved, bool(decision.cuts))
        causes = [cause for cause in self._sample.causes() if cause not in self._said]
        if self._sample.size == SAMPLE:
            self._sample = _Repeats()
            self._pause = PAUSE
        return partial(self._say, causes) if causes else None

    def _say(self, causes: list[str]) -> None:
        for cause in causes:
            if self._said.setdefault(cause, mine := object()) is mine:  # of threads, one wins
                logger.warning("weaver cannot help: %s", HINTS[cause])

"""What the engine's reports show of the chunks, where weaver has not seen the prompt."""

import sys
from functools import partial

from cachetools import LRUCache

from weaver.core.caches.model import CacheModel
from weaver.core.feedback import CLOSE
from weaver.planner.listener import Later, Listener
from weaver.planner.plan import Decision
from weaver.support.faults import logger

SEEN = "seen"
"""In a decision's `memo` if weaver has the whole prompt, and so knows where the chunks stand."""
UNUSED = 10
_NO_HITS = (
    f"weaver saves nothing: {UNUSED} requests in a row should have had their chunks cached, and the"
    " engine reported none of them. Most likely something that varies, such as the question or a"
    " chat's history, stands before the chunks in your prompt. Put the chunks first."
)


def held(decision: Decision) -> int | None:
    """Return the longest hit that the report allows, counting the head as the plan does."""
    return decision.memo.get("held")


class Reports(Listener):
    """The library only guesses the length of what precedes the chunks. A long system prompt is
    cached in any case, and must not pass for a hit on them.
    """

    def __init__(self) -> None:
        self._longer_by = LRUCache[object, int](4096)  # than it is taken to be, for each head
        self._unused = 0
        self._come_first = False  # as the latest report that could tell has shown
        self._warned = False

    def observed(self, decision: Decision, cache: CacheModel) -> Later:
        request, reported = decision.request, decision.reported
        if reported is None or SEEN in decision.memo:
            return None
        context = request.context
        if reported and decision.predicted <= request.head:  # so the report is of the head alone
            extra = reported - decision.predicted
            self._longer_by[context] = min(extra, self._longer_by.get(context, extra))
        unexplained = max((decision.reported_prompt or 0) - request.prompt_tokens, 0)
        shown = max(reported - self._longer_by.get(context, unexplained), 0) if reported else 0

        first_hit = request.head + max(cache.tree.block, CLOSE)
        if decision.predicted > first_hit:
            self._come_first = shown > first_hit
            self._unused = 0 if self._come_first else self._unused + 1
        is_as_planned = self._come_first and shown >= decision.predicted
        decision.memo["held"] = sys.maxsize if is_as_planned else shown
        if self._unused < UNUSED or self._warned or not reported:  # the planner tells of a 0
            return None
        self._warned = True
        return partial(logger.warning, _NO_HITS)

"""The planner's step that cuts chunks. It runs outside the lock, since a scorer may be slow."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from cachetools import LRUCache

from weaver.core.cuts import NEARLY_WHOLE, Cuts, Spans
from weaver.core.request import Request, Tie
from weaver.errors import NothingToGoOn
from weaver.settings import Settings
from weaver.support.faults import Faults, logger
from weaver.support.threads import ForkSafeLock

if TYPE_CHECKING:
    from weaver.excerpts.cutter import Cutter

Accept = Callable[[int, Spans], bool]
"""Is asked before the chunk of that rank is cut to those spans."""

REMEMBERED = 4096
"""Requests whose layout is kept, so that a repeat gets the same prompt."""
_LEAST_SHARE, _LEAST_TOKENS = 0.15, 16
"""Under `auto`, an excerpt is charged at least so much, so that a cached chunk goes whole."""
_OFTEN = 20
NO_QUERY = "it has no query to cut them for"
NO_TEXT = "they have no text that it can replace"
TOO_FEW = "a request had only top-ranked chunks, which are never cut"
_REMEDIES = {
    TOO_FEW: 'If that is usual, set excerpt to "auto" and leave whole unset, or lower whole',
    NO_QUERY: "Pass query= to plan or reorder, or name the query's parameter in @weave(query=...)",
    NO_TEXT: "Pass items with their text, and where they cannot be copied, send plan.texts",
}


def _always(rank: int, spans: Spans) -> bool:
    return True


class Trim(NamedTuple):
    """What a way in knows about the chunks that it may cut or leave out."""

    accept: Accept = _always
    given: Cuts | None = None
    """Cuts that were made before, and stand."""
    ranks: Sequence[int] | None = None
    """Each chunk's rank as retrieved, in rising order. Ranks are missing where a history holds
    some chunks, and repeat where several searches are merged."""
    ties: Sequence[Tie] = ()

    def rank(self, retrieved: int) -> int:
        """Return how many of the first so many retrieved chunks are in the request."""
        return retrieved if self.ranks is None else bisect_left(self.ranks, retrieved)


AS_SET = Trim()


class EarlierPlan(NamedTuple):
    order: list[int]
    ranks: list[int]  # that were offered to the scorer


class Proposal(NamedTuple):
    shares: Sequence[float] = ()
    """The part of each chunk that is sent unless it is cached; none, if all of them is."""
    cuts: Cuts | None = None
    """Cuts by risk do not depend on each other, so they are known before the order is."""


class Excerpts:
    def __init__(self, settings: Settings, faults: Faults, cutter: "Cutter | None") -> None:
        from weaver.excerpts.cutter import Cutter  # here, since it loads numpy

        self._cutter = cutter or Cutter(settings.excerpt, settings.scorer)
        self._excerpt = settings.excerpt
        self._faults = faults
        self._earlier = LRUCache[int, EarlierPlan](REMEMBERED)
        self._guard = ForkSafeLock()
        self._said = set[str]()
        self._in_vain = 0
        self._has_had_enough = False

    def propose(self, request: Request, whole: int, wanted: int | None) -> Proposal:
        """Take the first `wanted` chunks, of which the first `whole` are never cut."""
        texts = request.texts[:wanted]
        if not self.has_enough(len(texts), whole):
            return Proposal()
        if request.query is None or all(text is None for text in texts[whole:]):
            self._cannot(NO_QUERY if request.query is None else NO_TEXT)
            return Proposal()
        ranks = [rank for rank, text in enumerate(texts) if rank >= whole and text]
        if self._excerpt != "auto":
            shares = dict.fromkeys(ranks, self._excerpt)
            return Proposal([shares.get(rank, 1) for rank in range(len(texts))])
        cuts = self.cut(request.query, texts, ranks)
        shares = {rank: _share(request, rank, spans) for rank, spans in cuts.items()}
        return Proposal([shares.get(r, 1) for r in range(len(texts))], cuts) if cuts else Proposal()

    def has_enough(self, chunks: int, whole: int) -> bool:
        """Tell whether a request has a chunk to cut. If none has had one yet, the log says so."""
        if chunks > whole:
            self._has_had_enough = True
        elif chunks and not self._has_had_enough:
            self._cannot(TOO_FEW)
        return chunks > whole

    def cut(self, query: str, texts: Sequence[str | None], ranks: Sequence[int]) -> Cuts:
        if not ranks:
            return {}
        try:
            cuts = self._cutter.cut(query, [text or "" for text in texts], ranks)
        except NothingToGoOn as error:  # that is no fault, unless it is always so
            self._in_vain += 1
            if self._in_vain == _OFTEN:
                self._cannot(f"{error} ({_OFTEN} requests in a row)")
            return {}
        except Exception as error:
            self._faults.note("sent the chunks whole", error)
            return {}
        self._in_vain = 0
        return cuts

    def earlier(self, request: Request) -> EarlierPlan | None:
        with self._guard.lock:
            return self._earlier.get(_name(request))

    def remember(self, request: Request, order: Sequence[int], ranks: list[int]) -> None:
        with self._guard.lock:
            self._earlier[_name(request)] = EarlierPlan([*order], ranks)

    def _cannot(self, cause: str) -> None:
        if cause not in self._said:
            self._said.add(cause)
            remedy = f" {_REMEDIES[cause]}." if cause in _REMEDIES else ""
            logger.warning("weaver sends chunks whole: %s.%s", cause, remedy)


def _share(request: Request, rank: int, spans: Spans) -> float:
    kept = sum(end - start for start, end in spans) / len(request.texts[rank] or " ")
    return min(max(kept, _LEAST_SHARE, _LEAST_TOKENS / max(request.lengths[rank], 1)), NEARLY_WHOLE)


def of_questions(questions: Sequence[str]) -> str:
    """Return a conversation's query, which is its last two questions: a follow-up says little."""
    return "\n".join(" ".join(question.split()) for question in questions[-2:])


def _name(request: Request) -> int:
    return hash((request.context, *request.history, *request.keys, *request.shares, request.query))

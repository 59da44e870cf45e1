"""What the scheduler hands out: a plan for each request, and running totals."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Generic, Literal, TypeVar

from weaver.core.policies import Receipt
from weaver.core.request import Request
from weaver.hooks import Sent, Whole

T = TypeVar("T")


@dataclass(slots=True)
class Ticket:
    """The scheduler's own view of a plan, safe from what the caller does to the plan's lists."""

    request: Request
    order: list[int]
    erasures: int  # how many `forget` calls came before it
    entry: str | None = None  # for the trace file, until it is written
    replica: int = 0
    serial: int = 0  # by which other workers know its record
    receipt: Receipt | None = None
    predicted: int = 0  # as of the record
    claimed: int = 0  # the same, or 0 while the engine reports no hits at all
    whole: Whole | None = None  # this and the next are for an engine's feed
    sent: Sent | None = None
    state: Literal["planned", "recorded", "observed", "cancelled"] = "planned"


@dataclass(slots=True, eq=False)
class Plan(Generic[T]):
    """The order for one request. Its repr holds no text, so it is safe to log."""

    chunks: list[T] = field(repr=False)
    """The caller's own objects, in prompt order."""
    order: list[int | None]
    """Their indexes in the retrieved items. None stands for a chunk that a bridge added."""
    cached_tokens: int
    """Predicted: the tokens that the engine will reuse, in whole blocks, head included."""
    _: KW_ONLY
    replica: str | None = None
    """Where to send the prompt, if the Weaver has `replicas`."""
    _ticket: Ticket | None = field(default=None, repr=False)

    @property
    def breakpoints(self) -> list[int]:
        """For a hosted API: a cache marker belongs after so many of the chunks; 0 is the head."""
        if self._ticket is None:
            return []
        request = self._ticket.request
        return [place - len(request.lead) for place in request.marks if place >= len(request.lead)]

    @property
    def added(self) -> list[T]:
        """The chunks that were not retrieved for this request, in prompt order."""
        return [chunk for chunk, rank in zip(self.chunks, self.order, strict=True) if rank is None]


@dataclass(slots=True, kw_only=True)
class Stats:
    """A snapshot of a Weaver's totals. Cancelled requests are counted in `cancelled` alone."""

    requests: int = 0
    """Requests recorded."""
    reordered: int = 0
    """Those whose order differs from the retriever's."""
    bridged: int = 0
    """Those to which chunks were added."""
    added_tokens: int = 0
    """The length of those chunks, which the predicted totals include."""
    cancelled: int = 0
    errors: int = 0
    """Faults that weaver stepped around, each with a logged cause."""
    predicted_prompt_tokens: int = 0
    """Head, chunks and tail of the recorded requests."""
    predicted_cached_tokens: int = 0
    observed: int = 0
    """Requests for which the engine reported a figure."""
    unknown: int = 0
    """Requests observed without one."""
    reported_cached_tokens: int = 0
    """Measured by the engine, over the `observed` requests."""
    predicted_for_observed: int = 0
    """What was predicted for those same requests."""
    accurate: int = 0
    """Those of them for which the prediction was within one block of the report."""
    missed: int = 0
    """Those for which the report fell so far short that the tree was corrected."""
    events: int = 0
    """KV events that were followed."""
    skipped_events: int = 0
    """KV events that could not be read or placed."""
    resident_tokens: int = 0
    """Predicted: the tokens in the engine's cache now."""

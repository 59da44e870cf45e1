"""What the caller gets for each request."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, TypeVar

from weaver.planner.decision import Decision

T = TypeVar("T")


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
    _decision: Decision | None = field(default=None, repr=False)

    @property
    def breakpoints(self) -> list[int]:
        """For a hosted API: a cache marker belongs after so many of the chunks; 0 is the head."""
        if self._decision is None:
            return []
        request = self._decision.request
        first = len(request.history)
        return [place - first for place in request.breakpoints if place >= first]

    @property
    def added(self) -> list[T]:
        """The chunks that were not retrieved for this request, in prompt order."""
        return [chunk for chunk, rank in zip(self.chunks, self.order, strict=True) if rank is None]


def decision_of(plan: Plan[Any]) -> Decision | None:
    """For weaver's own modules. A request that fell back to the retriever's order has none."""
    return plan._decision  # noqa: SLF001

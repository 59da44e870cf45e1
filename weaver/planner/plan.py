"""What the planner decided for one request, and the plan that the caller gets of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from weaver.core.caches.model import Record
from weaver.core.cuts import Cuts
from weaver.core.request import Request
from weaver.planner.aside import WEAVING, Phase

T = TypeVar("T")


class FullPrompt(NamedTuple):
    """All that makes up a prompt's tokens."""

    messages: Sequence[Any]
    tools: Sequence[Any]
    salt: str | None
    options: Mapping[str, Any] | None = None  # further fields for the engine's /tokenize


@dataclass(slots=True, eq=False)
class Decision:
    """It stands behind a `Plan`, safe from what the caller does to that plan's lists."""

    retrieved: Request
    request: Request  # as it is sent, with any added chunks and breakpoints
    order: list[int]
    replica: int
    erasures: int  # how many `forget` calls came before it
    predicted: int = 0  # cached tokens; as of the record, once there is one
    claimed: int = 0  # the same, or 0 while the engine reports no hits at all
    state: Literal["planned", "recorded", "observed", "cancelled"] = "planned"
    cuts: Cuts = field(default_factory=dict)
    record: Record | None = None
    """What the cache model took, which ends before any chunk that was forgotten meanwhile."""
    reported: int | None = None  # the engine's own figure, if it gave one
    reported_prompt: int | None = None  # and its count of the whole prompt
    first_token: float | None = None  # seconds until then
    phase: Phase = WEAVING
    missed: bool = False  # whether that fell so far short that the cache model was corrected
    prompt: FullPrompt | None = None
    """Set by whoever writes the prompt, for the listeners that need its tokens."""
    followed: Callable[[], bool] = bool  # which gives False, and can be copied with a plan
    """Tells whether the engine's events show this prompt's evictions."""
    memo: dict[str, Any] = field(default_factory=dict)
    """What each listener keeps of it, under a name of its own."""

    def sent(self) -> list[tuple[int, int | None]]:
        """Return each chunk of the prompt: its index in `request`, and its rank in `retrieved` if
        it has one. A spare has a rank, and a chunk of which nothing is kept is left out.
        """
        keys = self.request.keys
        own = len(self.request.keys) - self.request.added
        if own == len(self.retrieved.keys) and not self.cuts:
            return [(at, at if at < own else None) for at in self.order]
        spares: dict[int, list[int]] = {}
        for rank in reversed(range(own, len(self.retrieved.keys))):
            spares.setdefault(self.retrieved.keys[rank], []).append(rank)
        return [
            (at, at if at < own else spares[keys[at]].pop() if spares.get(keys[at]) else None)
            for at in self.order
            if self.cuts.get(at) != ()
        ]


@dataclass(slots=True, eq=False)
class Plan(Generic[T]):
    """The order for one request. Its repr holds no text, so it is safe to log."""

    chunks: list[T] = field(repr=False)
    """The caller's own objects, whole and in prompt order."""
    order: list[int | None]
    """Their indexes in the retrieved items. None stands for a chunk that a bridge added."""
    cached_tokens: int
    """Predicted: the tokens that the engine will reuse, in whole blocks, head included."""
    _: KW_ONLY
    replica: str | None = None
    """Where to send the prompt, if the Weaver has `replicas`."""
    _decision: Decision | None = field(default=None, repr=False)
    _sent: list[tuple[T, str | None]] | None = field(default=None, repr=False)

    @property
    def texts(self) -> list[str | None]:
        """What to send for each chunk: its text or an excerpt, or None if it has only an id."""
        if self._sent is not None or self._decision is None:
            return [text for _, text in self._sent or ()]
        texts = self._decision.retrieved.given_texts()
        return [texts[rank] for rank in self._decision.order]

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


def items_to_send(plan: Plan[T]) -> list[T]:
    """Return the chunks in a new list, with the copies that were made of those that are cut."""
    sent = plan._sent  # noqa: SLF001
    cut = plan._decision is not None and plan._decision.cuts  # noqa: SLF001
    return [item for item, _ in sent] if cut and sent else [*plan.chunks]

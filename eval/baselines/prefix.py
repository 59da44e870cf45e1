"""Exact prefill, whole or after a cached prefix. Weaver's rows are this, on weaver's prompts."""

from eval.baselines.attention import Dense
from eval.baselines.method import Method, Prefill, Request
from eval.baselines.model import Model
from weaver.engines.embedded import BlockCache

BLOCK = 16


class Prefix(Method):
    """The embedded engine's block cache. With no capacity, it is full prefill."""

    def __init__(self, model: Model, capacity: int) -> None:
        self._model, self._blocks = model, BlockCache(capacity, BLOCK)

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self._blocks.blocks.values())

    def load(self, request: Request) -> Dense:
        # The last token is always computed, since its logits are needed.
        held = self._blocks.find(request.ids[:-1], self._model.weights)
        return Dense(self._model, request.room, held)

    def store(self, ids: list[int], prefill: Prefill) -> None:
        assert isinstance(prefill.context, Dense)
        self._blocks.store(ids, self._model.weights, prefill.context.kv)

    def prefill(self, request: Request) -> Prefill:
        ids, context = request.ids, self.load(request)
        hidden = self._model.extend(context, context.held, ids[context.held :])
        # A hit reuses at least one chunk, but for the block in which that ends.
        first = sum(len(piece.ids) for piece in [request.head, *request.chunks[:1]])
        hit = context.held > max(first - BLOCK, len(request.head.ids))
        return Prefill(self._model.logits(hidden[-1]), context, len(ids), hit)

    def keep(self, request: Request, prefill: Prefill) -> None:
        self.store(request.ids, prefill)

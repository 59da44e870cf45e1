"""Chooses the sentences that a request keeps."""

from collections.abc import Sequence

from weaver.core.cuts import MARK_TOKENS, Spans
from weaver.errors import LoggableError, NothingToGoOn
from weaver.excerpts import lexical
from weaver.excerpts.chunks import AnalyzedChunk, ChunkCache
from weaver.excerpts.custom import CustomScorer, ScoreFunction
from weaver.excerpts.languages import needs_everything

MAX_CHARACTERS = 1_000_000
"""A request whose query and chunks are longer than this in all is left whole."""


class Cutter:
    """Cuts chunks, together, to `share` of their tokens. Threads may share one."""

    def __init__(self, share: float, scorer: str | ScoreFunction | None) -> None:
        self._share = share
        self._custom = None if scorer is None else CustomScorer(scorer)
        self._cache = ChunkCache()

    def cut(self, query: str, texts: Sequence[str], ranks: Sequence[int]) -> dict[int, Spans]:
        """Return what to keep of the chunks at `ranks`. A rank that is absent goes whole.

        `texts` are all of the request's chunks, best first. Raises `NothingToGoOn`, or another
        `LoggableError` if the scorer fails or the request is too long.
        """
        ranks = sorted({rank for rank in ranks if texts[rank].strip()})
        if not ranks or self._share >= 1:
            return {}
        if len(query) + sum(map(len, texts)) > MAX_CHARACTERS:
            raise LoggableError(f"the query and chunks are over {MAX_CHARACTERS:,} characters long")
        if not query.strip():
            raise NothingToGoOn("the query is empty")
        if needs_everything(query):
            raise NothingToGoOn("the query asks for a summary or a translation")
        chunks = [self._cache.get(text) for text in texts]
        if self._custom is None:
            scores = lexical.score(query, chunks, ranks)
        else:
            sentences = {r: [texts[r][start:end] for start, end in chunks[r].spans] for r in ranks}
            scores = self._custom(query, sentences)
        kept = _best(chunks, scores, self._share)
        return {
            rank: _merged(chunks[rank], numbers)
            for rank, numbers in kept.items()
            if sum(chunks[rank].tokens) - sum(chunks[rank].tokens[n] for n in numbers) > MARK_TOKENS
        }


def _best(
    chunks: Sequence[AnalyzedChunk], scores: dict[int, list[float]], share: float
) -> dict[int, list[int]]:
    """Fill the share with the best sentences. A chunk's heading comes with the first of them."""
    room = share * sum(sum(chunks[rank].tokens) for rank in scores)
    kept: dict[int, list[int]] = {rank: [] for rank in scores}
    ranked = sorted(
        (-score, rank, n)
        for rank, some in scores.items()
        for n, score in enumerate(some)
        if n or not chunks[rank].titled
    )
    for place, (_, rank, n) in enumerate(ranked):
        chunk = chunks[rank]
        heading = chunk.titled and not kept[rank]
        tokens = chunk.tokens[n] + heading * chunk.tokens[0]
        if tokens <= room or place == 0:  # the best may be a table, and larger than the share
            room -= tokens
            kept[rank] += (0, n) if heading else (n,)
    return kept


def _merged(chunk: AnalyzedChunk, numbers: list[int]) -> Spans:
    spans: list[tuple[int, int]] = []
    last = -2
    for n in sorted(numbers):
        start, end = chunk.spans[n]
        spans.append((spans.pop()[0] if n == last + 1 else start, end))
        last = n
    return tuple(spans)

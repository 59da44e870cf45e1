"""Chooses the passages that a request keeps, by weaver's model or by the user's scorer."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Literal

import numpy as np

from weaver.core.cuts import EMPTIED, MARK_TOKENS, NEARLY_WHOLE, Spans
from weaver.errors import LoggableError, NothingToGoOn, SettingsError, first_line, require
from weaver.excerpts import is_json
from weaver.excerpts.chunks import AnalyzedChunk, ChunkCache
from weaver.excerpts.features import Array, Trees, features, read_query, shipped
from weaver.excerpts.languages import needs_everything
from weaver.excerpts.passages import LONGEST, Passage
from weaver.support.threads import ForkSafeLock

MAX_CHARACTERS = 1_000_000
"""A request whose query and chunks are longer than this in all is left whole."""
PRICE = 0.0008
"""Under `auto`, the chance of being evidence that pays for one token."""
_SHORT = 500
"""In a request of fewer tokens the price is higher, since each is a larger part of it."""
_TOP, _TOP_DISCOUNT = 2, 0.5
"""The best hits pay less, since a retriever sees more in them than the words that they share."""
_MOST_RISK = 0.2
"""The price falls until the chances of all that is cut sum to no more than this."""

ScoreFunction = Callable[[str, list[str]], Sequence[float]]
Chunks = Mapping[int, AnalyzedChunk]
Kept = dict[int, set[int]]
"""By rank: the numbers of the sentences that are kept."""
Scores = Mapping[int, Sequence[float]]
"""By rank: a number for each sentence."""


class Cutter:
    """Cuts chunks by risk, or together to a share of their tokens. Threads may share one."""

    def __init__(
        self,
        excerpt: float | Literal["auto"],
        scorer: str | ScoreFunction | None,
        trees: Trees | None = None,
        price: float = PRICE,
    ) -> None:
        self._excerpt = excerpt
        self._custom = None if scorer is None else _CustomScorer(scorer)
        self._trees = trees or shipped()
        self._price = price
        self._cache = ChunkCache()

    def cut(self, query: str, texts: Sequence[str], ranks: Sequence[int]) -> dict[int, Spans]:
        """Return what to keep of the chunks at `ranks`. A rank that is absent goes whole.

        `texts` are all of the request's chunks, best first. Raises `NothingToGoOn`, or another
        `LoggableError` if the scorer fails or the request is too long.
        """
        if len(query) + sum(map(len, texts)) > MAX_CHARACTERS:
            raise LoggableError(f"the query and chunks are over {MAX_CHARACTERS:,} characters long")
        ranks = sorted({rank for rank in ranks if texts[rank].strip() and not is_json(texts[rank])})
        if not ranks:
            return {}
        if not query.strip():
            raise NothingToGoOn("the query is empty")
        if needs_everything(query):
            raise NothingToGoOn("the query asks for a summary, a translation or all of something")
        chunks = {rank: self._cache.get(text) for rank, text in enumerate(texts) if text.strip()}
        kept = self._choose(query, texts, chunks, ranks)
        most = NEARLY_WHOLE if self._excerpt == "auto" else 1
        return {
            rank: _spans(chunks[rank], numbers)
            for rank, numbers in kept.items()
            if _tokens(chunks[rank], numbers) + MARK_TOKENS < most * sum(chunks[rank].tokens)
        }

    def _choose(self, query: str, texts: Sequence[str], chunks: Chunks, ranks: list[int]) -> Kept:
        """A user's scorer gives no chances. Under `auto` it says what to send, but not how much."""
        if self._excerpt == "auto":
            kept = _by_risk(chunks, self._chances(query, chunks, ranks), self._price)
            if self._custom is None:
                return kept
            room = sum(_tokens(chunks[rank], numbers) for rank, numbers in kept.items())
            return _best(chunks, self._custom(query, _sentences(texts, chunks, kept)), room)
        scores: Scores
        if self._custom is None:
            scores = _for_length(chunks, self._chances(query, chunks, ranks))
        else:
            scores = self._custom(query, _sentences(texts, chunks, ranks))
        return _best(chunks, scores, self._excerpt * sum(sum(chunks[r].tokens) for r in scores))

    def _chances(self, text: str, chunks: Chunks, ranks: list[int]) -> Scores:
        """Return the chance that each sentence is evidence, given that the request has some.

        A chunk in another language than the query cannot be judged, and is left out.
        """
        every = list(chunks.values())
        query = read_query(text, every)
        judged = {rank for rank in ranks if query.may_match(chunks[rank])}
        if not judged:
            raise NothingToGoOn("the query is in another language than the chunks")
        columns = features(query, every)
        chances = np.maximum(self._trees.chances(columns), _least_chances(columns["own"]))
        each = iter((chances / min(chances.sum(), 1)).tolist())
        by_rank = {rank: list(islice(each, len(chunk.spans))) for rank, chunk in chunks.items()}
        return {rank: some for rank, some in by_rank.items() if rank in judged}


def _least_chances(matches: Array) -> Array:
    """The sentences that match the query best are kept, however low their chunks rank."""
    best = matches.max()
    least: Array = 0.2 * best * (matches / best) ** 6
    return least


def _sentences(texts: Sequence[str], chunks: Chunks, ranks: Iterable[int]) -> dict[int, list[str]]:
    return {rank: [texts[rank][start:end] for start, end in chunks[rank].spans] for rank in ranks}


def _by_risk(chunks: Chunks, chances: Scores, price: float) -> Kept:
    tokens = sum(sum(chunk.tokens) for chunk in chunks.values())
    price = min(price * max(_SHORT / tokens, 1), _highest_price(chunks, chances))
    top = min(_TOP, len(chunks) // 2)
    return {
        rank: _worth_it(chunks[rank], some, price * (_TOP_DISCOUNT if rank < top else 1))
        for rank, some in chances.items()
    }


def _highest_price(chunks: Chunks, chances: Scores) -> float:
    """Among many chunks or long ones, every sentence has a small chance, and yet one is needed."""
    sentences = (
        (chance / tokens, chance)
        for rank, some in chances.items()
        for chance, tokens in zip(some, chunks[rank].tokens, strict=True)
    )
    risk = 0.0
    for price, chance in sorted(sentences):
        risk += chance
        if risk > _MOST_RISK:
            return 0.999 * price
    return math.inf


def _worth_it(chunk: AnalyzedChunk, chances: Sequence[float], price: float) -> set[int]:
    """Keep each passage whose chance of being evidence pays for its tokens, the best first."""
    gains = [chance - price * tokens for chance, tokens in zip(chances, chunk.tokens, strict=True)]
    paying = [number for number, gain in enumerate(gains) if gain > 0]
    paying.sort(key=gains.__getitem__, reverse=True)
    kept = set[int]()
    for passage in dict.fromkeys(chunk.passages[number] for number in paying):
        added = _added(chunk, passage, kept)
        if sum(map(gains.__getitem__, added)) > 0:
            kept |= added
    return kept


def _for_length(chunks: Chunks, chances: Scores) -> Scores:
    """Favour short sentences, of which more fit in a share."""
    return {
        rank: [c / math.sqrt(n + 10) for c, n in zip(some, chunks[rank].tokens, strict=True)]
        for rank, some in chances.items()
    }


def _best(chunks: Chunks, scores: Scores, room: float) -> Kept:
    """Fill the room with the best sentences. What the last of them needs may go over it."""
    kept = {rank: set[int]() for rank in scores}
    ranked = sorted(
        (-score, rank, number) for rank, some in scores.items() for number, score in enumerate(some)
    )
    lengths: dict[tuple[int, Passage], int] = {}  # of each passage's best sentence
    for _, rank, number in ranked:
        lengths.setdefault((rank, chunks[rank].passages[number]), chunks[rank].tokens[number])
    for place, ((rank, passage), length) in enumerate(lengths.items()):
        if place and length > room:  # the best may be a table, and larger than the share
            continue
        added = _added(chunks[rank], passage, kept[rank])
        tokens = _tokens(chunks[rank], added)
        if tokens <= 2 * room or place == 0:
            room -= tokens
            kept[rank] |= added
    return kept


def _added(chunk: AnalyzedChunk, passage: Passage, kept: set[int]) -> set[int]:
    """Return what a passage adds to the sentences that are kept.

    A gap of one sentence is closed, since what follows it may be about its subject and not say so.
    """
    added = set(passage) - kept
    if not kept and len(added) < 2:
        return added
    for number in tuple(added):
        for gap, beyond in (number - 1, number - 2), (number + 1, number + 2):
            is_gap = (beyond in kept or beyond in added) and not (gap in kept or gap in added)
            if is_gap and gap > chunk.opening and len(chunk.passages[gap]) <= LONGEST:
                added.update(chunk.passages[gap])
    return added - kept


def _tokens(chunk: AnalyzedChunk, numbers: set[int]) -> int:
    return sum(map(chunk.tokens.__getitem__, numbers))


def _spans(chunk: AnalyzedChunk, numbers: set[int]) -> Spans:
    spans: list[tuple[int, int]] = []
    for number in sorted(numbers):
        start, end = chunk.spans[number]
        if number - 1 in numbers:
            start = spans.pop()[0]
        spans.append((start, end))
    return tuple(spans) or EMPTIED


class _CustomScorer:
    """The user's function, cross-encoder or cross-encoder's name. What it returns is checked, and
    only the order of its scores matters.
    """

    def __init__(self, scorer: object) -> None:
        if isinstance(scorer, str):
            scorer = _load(scorer)
        self._function: ScoreFunction
        if hasattr(scorer, "predict"):  # before `callable`, which a torch module also is
            self._function = _in_pairs(scorer)
        elif callable(scorer):
            self._function = scorer
        else:
            raise SettingsError(
                "scorer should be a function, a cross-encoder or a cross-encoder's name, "
                f"not {type(scorer).__name__}"
            )

    def __call__(self, query: str, by_rank: Mapping[int, list[str]]) -> Scores:
        sentences = [sentence for some in by_rank.values() for sentence in some]
        count = len(sentences)
        # An error's own message may quote the prompt, so only its type is passed on.
        try:
            result = self._function(query, sentences)
        except NothingToGoOn:
            raise NothingToGoOn("the scorer found nothing to go on") from None
        except Exception as error:
            raise LoggableError(f"the scorer raised {type(error).__name__}") from None
        try:
            scores = [float(value) for value in result]
        except Exception:
            raise LoggableError("the scorer did not return a list of numbers") from None
        if len(scores) != count:
            raise LoggableError(f"the scorer returned {len(scores)} scores for {count} sentences")
        if any(map(math.isnan, scores)):
            raise LoggableError("the scorer returned NaN")
        if min(scores) == max(scores):
            raise NothingToGoOn("the scorer gave every sentence the same score")
        each = iter(scores)
        return {rank: [next(each) for _ in some] for rank, some in by_rank.items()}


def _load(name: str) -> object:
    models = require("sentence_transformers", "rag")
    try:
        return models.CrossEncoder(name)
    except Exception as error:
        raise SettingsError(f"cannot load the scorer {name!r}: {first_line(error)}") from error


def _in_pairs(model: Any) -> ScoreFunction:
    guard = ForkSafeLock()  # a fast tokenizer fails when two threads use it at once

    def predict(query: str, sentences: list[str]) -> Any:
        with guard.lock:
            return model.predict([(query, each) for each in sentences], show_progress_bar=False)

    return predict

"""Bridges in the rewriter: which cached documents may join a run, and how they are written."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from weaver.formats.transcript import Coding, Document, Run, Transcript
from weaver.inputs.items import Chunk
from weaver.rewrite.earlier import Earlier, Versions
from weaver.rewrite.labels import numbers_in, texts_of
from weaver.settings import ProxySettings
from weaver.support.faults import logger

_NO_SCORE = "no score"


def allowed_bridge(settings: ProxySettings) -> float:
    """The rewriter cannot know who may read what, unless the operator says that everyone may."""
    if settings.bridge and not settings.public_documents:
        logger.warning("weaver does not bridge without --public-documents (`public_documents`).")
        return 0
    return settings.bridge


@dataclass(frozen=True, slots=True)
class BridgeChunk(Chunk):
    """One of the planner's chunks, with what it takes to write it into another request."""

    documents: tuple[Document, ...] = ()
    form: tuple[Coding, bool] = (Coding.PLAIN, False)


def passages(
    chunks: Sequence[Chunk], units: Sequence[list[int]], run: Run, names: Sequence[str | None]
) -> list[Chunk]:
    """With a name, the planner adds only the latest text that has had it."""
    return [
        BridgeChunk(
            chunk.text,
            names[unit[0]],
            chunk.tokens,
            tuple(run.documents[rank] for rank in unit),
            (run.coding, run.escaped),
        )
        for chunk, unit in zip(chunks, units, strict=True)
    ]


class Gate:
    """Tells whether one request's run, in the turn at `index`, may take a passage."""

    def __init__(self, prompt: Transcript, index: int, versions: Versions, has_tools: bool) -> None:
        self._prompt = prompt
        self._turn = prompt.turns[index]
        self._versions = versions
        self._has_tools = has_tools

    def __call__(self, passage: Chunk) -> bool:
        run = self._turn.run
        assert run is not None
        if not (isinstance(passage, BridgeChunk) and self._may_grow(run)):
            return False
        if passage.form != (run.coding, run.escaped):
            return False
        if not all(self._fits(each, run) for each in passage.documents):
            return False
        cached = Earlier([passage.documents])
        own = [each.documents for _, each in self._prompt.runs()]
        is_repeated = any(map(cached.has, run.documents))
        return not (is_repeated or self._versions.outdate(self._prompt.context, cached, own))

    def _may_grow(self, run: Run) -> bool:
        """Nothing else in the request may count, list or cite the documents by their places."""
        is_counted = self._turn.listed or run.coding is Coding.BLOCKS or run.spans_parts
        is_listed = run.copies > 1 or bool(run.echoes)
        return bool(run.gaps) and not (is_counted or is_listed)

    def _fits(self, document: Document, run: Run) -> bool:
        """What only one conversation has had may be a user's own words. And a label that leads
        nowhere must not reach a tool.
        """
        if document.unseen or bool(document.label) != run.labelled:
            return False
        if not document.label:
            return True
        is_free = bool(document.own_label) and document.own_label not in self._taken
        return is_free and not self._has_tools

    @cached_property
    def _taken(self) -> set[str]:
        own = (each.own_label for _, run in self._prompt.runs() for each in run.documents)
        return numbers_in(texts_of(self._prompt)).union(own)


def with_added(run: Run, added: Sequence[Chunk]) -> tuple[Run, list[list[int]]]:
    """Put them after the run's own documents. Also return the ranks that each has got."""
    documents = list(run.documents)
    units = []
    for passage in added:
        assert isinstance(passage, BridgeChunk)
        units.append(list(range(len(documents), len(documents) + len(passage.documents))))
        documents += (each._replace(added=True, score=_NO_SCORE) for each in passage.documents)
    gaps = run.gaps + run.gaps[:1] * (len(documents) - len(run.documents))
    return run._replace(documents=tuple(documents), gaps=gaps), units

"""The transcripts that the proxy or the in-process client recorded."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from weaver.errors import WeaverError
from weaver.formats.transcript import Hashed, Transcript, Turn
from weaver.replay.readers.fields import Fields
from weaver.replay.rehearsal import Sent
from weaver.rewrite.advice import LABELS_STAY, REASONS
from weaver.rewrite.outline import ENGINE, OPTIONS, Outline, TurnRow
from weaver.rewrite.rendering import MAX_CHARACTERS
from weaver.rewrite.simulation import TokenFit, simulated
from weaver.rewrite.templates import any_words
from weaver.settings import ProxySettings, Settings

_S = TypeVar("_S", bound=Settings)

SAMPLE_REQUESTS = 10_000
SAMPLE_CHARACTERS = 100_000_000
"""The start of the trace that is rehearsed. Each step rewrites all of it."""
ENOUGH_REPORTS = 50
"""Of the engine's counts, for a forecast to follow them."""
_PASSES = {"off": "they have the header `X-Weaver: off`"} | {
    name: REASONS[name] for name in REASONS if name not in ("no_chunks", "labels")
}
"""Reasons to leave a request alone which no option removes, and a transcript does not show."""
OBSTACLES = _PASSES | LABELS_STAY


class Recording:
    """`add` takes a trace's rows as they are read."""

    def __init__(self) -> None:
        self.sample: list[Sent] = []
        self.requests = 0
        self.served = self.told = ProxySettings()
        """As of the first line: the settings that were given, and those that the engine told."""
        self.proxy = False
        self.hosted = ""
        self.replicas = 0
        self.fit = TokenFit()
        self.left = Counter[str]()  # why requests with documents would go as they came
        self.shapes = Counter[str]()
        self.sizes = Counter[int]()  # of the last run of documents
        self.repeats = False  # whether any request has a document twice
        self.preceded = False  # whether any has a user's words before its first documents
        self.has_text = True
        self.needs_relabel = False  # whether the forecast takes that option to be on
        self._by_id: dict[str, Transcript] = {}
        self._room = SAMPLE_CHARACTERS
        self._turns: dict[TurnRow, Turn] = {}

    @property
    def is_fitted(self) -> bool:
        return self.fit.reports >= ENOUGH_REPORTS

    def add(self, place: str, fields: Fields) -> None:
        self.requests += 1
        if self._room <= 0 or len(self.sample) == SAMPLE_REQUESTS:
            return
        row = self._validated(place, fields)
        size = row.size
        if size > 5 * MAX_CHARACTERS:
            raise WeaverError(f"{place}: its layout is longer than any that weaver records")
        self._room -= size
        self._learn_lengths(row)
        came = self._by_id[row.id] = row.read(tuple(map(self._turn, row.turns)))
        left = row.left
        if left == "setting" and "relabel" not in self.served.model_fields_set:
            self.needs_relabel = True
            left = ""
        labels_stay = left if left in LABELS_STAY else ""
        self.sample.append(Sent(came, row.caller, row.salted, labels_stay, left in _PASSES))
        if left in OBSTACLES:
            self.left[left] += 1
        self._count(came)

    def _validated(self, place: str, fields: Fields) -> Outline:
        try:
            row = Outline.model_validate(fields)
            if not self.sample:
                self.served = recorded_settings(row.served)
                self.told = recorded_settings(row.told)
                self.proxy = row.served.get("proxy") is True
                self.hosted = row.hosted
                self.replicas = row.replicas
        except ValidationError as error:
            where = ".".join(str(each) for each in error.errors()[0]["loc"][:4])
            raise WeaverError(f"{place}: its layout is damaged, at {where:.80}") from None
        return row

    def _turn(self, row: TurnRow) -> Turn:
        """A conversation has each turn in many rows."""
        if row not in self._turns:
            self._turns[row] = row.read()
        return self._turns[row]

    def _learn_lengths(self, row: Outline) -> None:
        for id_, reported in row.reported.items():
            came = self._by_id.pop(id_, None)
            length = simulated(came, None, 0, self.fit).length if came else None
            if length:
                self.fit.learn(length, reported)

    def _count(self, came: Transcript) -> None:
        runs = dict(came.runs())
        if not runs:
            return
        first = min(runs)
        last = max(runs)
        texts = [document.text for run in runs.values() for document in run.documents]
        self.repeats |= len(set(texts)) < len(texts)
        self.preceded |= any(turn.role == "user" for turn in came.turns[:first])
        self.preceded |= came.turns[first].role == "user" and any_words(came.turns[first].before)
        self.has_text &= not any(isinstance(text, Hashed) for text in texts)
        self.sizes[len(runs[last].documents)] += 1
        self.shapes[_shape(came.turns, last)] += 1


def _shape(turns: tuple[Turn, ...], index: int) -> str:
    """Say where that turn's documents stand."""
    turn = turns[index]
    if turn.role == "tool":
        return "in a tool's result"
    if any(each.role == "assistant" for each in turns[:index]):
        return "after the chat's history"
    if not (any_words(turn.after) or any(each.role == "user" for each in turns[index + 1 :])):
        return "after the question"
    is_between = turn.role == "user" and any_words(turn.before)
    return "in the middle of the user's message" if is_between else "before the question"


def recorded_settings(values: Mapping[str, Any]) -> ProxySettings:
    """Take only those that weaver records, so that a trace names no store, file or function."""
    return ProxySettings.model_validate({k: v for k, v in values.items() if k in ENGINE + OPTIONS})


def completed(settings: _S, recorded: Settings, *names: str) -> _S:
    """What the user gives now beats what the trace recorded."""
    missing = recorded.model_fields_set.intersection(names) - settings.model_fields_set
    return settings.but(**{name: getattr(recorded, name) for name in missing})

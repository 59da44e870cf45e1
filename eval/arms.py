"""Gets the answers of several arms to the same questions, and holds one arm against another."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from weaver.engines.protocol import Messages
from weaver.quality.asking import Saved, key_of
from weaver.quality.prompts import Question
from weaver.quality.scoring import Paired, exact_match, f1, paired
from weaver.replay.report import share_saved

Ask = Callable[[list[Messages]], list[str]]
"""Answers one question's prompts in a batch."""


class Result(NamedTuple):
    question: Question
    answers: dict[str, str]  # by arm


class Summary(NamedTuple):
    prompts_changed: int
    predicted_saving: float  # of the computed tokens
    f1: Paired | None
    adjusted_f1: Paired | None
    """On the questions where the first arm scores, so it shows losses and hides gains."""
    exact_match: Paired | None


class Answers:
    def __init__(self, ask: Ask, reader: str, path: Path | None = None) -> None:
        self._ask = ask
        self._reader = reader
        self._saved = Saved(path)

    def to_all(self, questions: Sequence[Question], parallel: int = 1) -> Iterator[Result]:
        if parallel == 1:  # in this thread, where Ctrl-C can stop it
            yield from map(self._to, questions)
            return
        with ThreadPoolExecutor(parallel) as pool:
            yield from pool.map(self._to, questions)

    def _to(self, question: Question) -> Result:
        known = self._saved.known
        keys = {arm: key_of(self._reader, built.texts) for arm, built in question.prompts.items()}
        new = {key: question.prompts[arm].messages for arm, key in keys.items() if key not in known}
        if new:
            self._saved.keep(dict(zip(new, self._ask([*new.values()]), strict=True)))
        return Result(question, {arm: known[key] for arm, key in keys.items()})


def summarise(results: Sequence[Result], first: str, arm: str) -> Summary:
    def scores(score: Callable[[str, list[str]], float]) -> list[tuple[float, float]]:
        return [
            (score(answers[first], question.answers), score(answers[arm], question.answers))
            for question, answers in results
            if question.answers
        ]

    def computed(name: str) -> int:
        return sum(each.question.prompts[name].computed for each in results)

    return Summary(
        sum(each.question.differs(first, arm) for each in results),
        share_saved(computed(first), computed(arm)),
        paired(scores(f1)),
        paired([pair for pair in scores(f1) if pair[0]]),
        paired(scores(exact_match)),
    )

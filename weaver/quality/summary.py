"""One arm's answers, held against another's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from weaver.quality.answers import Result
from weaver.quality.scoring import Paired, exact_match, f1, paired
from weaver.replay.report import share_saved


@dataclass(frozen=True, slots=True)
class Case:
    id: Any
    query: str
    correct: list[str]
    before: str
    after: str
    loss: float
    """The fall in F1. With no correct answer, the earlier answer stands in for it."""


@dataclass(frozen=True, slots=True)
class Summary:
    questions: int
    prompts_changed: int
    empty_answers: int  # in either arm
    prompt_growth: float
    predicted_saving: float  # of the computed tokens
    f1: Paired | None
    adjusted_f1: Paired | None
    """On the questions where the first arm scores, so it shows losses and hides gains."""
    exact_match: Paired | None
    answer_changed: Paired | None
    """By itself, and with the settings: where the prompt changed and no correct answer is known."""
    answer_overlap: Paired | None
    """The same questions' F1 against the first answer."""
    worst: list[Case]


def summarise(results: Sequence[Result], first: str, arm: str, worst: int = 0) -> Summary:
    f1s, exact, changed, overlap, cases = [], [], [], [], []
    for question, answers, again in results:
        before, after = answers[first], answers[arm]
        if again is None:
            f1s.append(pair := (f1(before, question.answers), f1(after, question.answers)))
            exact.append(
                (exact_match(before, question.answers), exact_match(after, question.answers))
            )
        elif question.differs(first, arm):
            overlap.append(pair := (f1(again, [before]), f1(after, [before])))
            changed.append((1 - exact_match(again, [before]), 1 - exact_match(after, [before])))
        else:
            continue
        if (loss := pair[0] - pair[1]) > 0:
            cases.append(Case(question.id, question.query, question.answers, before, after, loss))
    old, new = ([each.question.prompts[name] for each in results] for name in (first, arm))
    return Summary(
        len(results),
        sum(each.question.differs(first, arm) for each in results),
        sum(not (each.answers[first].strip() and each.answers[arm].strip()) for each in results),
        1,
        share_saved(sum(built.computed for built in old), sum(built.computed for built in new)),
        paired(f1s),
        paired([pair for pair in f1s if pair[0]]),
        paired(exact),
        paired(changed),
        paired(overlap),
        sorted(cases, key=lambda case: -case.loss)[:worst],
    )

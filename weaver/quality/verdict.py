"""From the results to one of three verdicts."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from weaver.quality.asking import CaseResult
from weaver.quality.prompts import Sample
from weaver.quality.scoring import Paired, exact_match, f1, paired
from weaver.rewrite.checks import MARGIN, Scores
from weaver.rewrite.judging import PLANTS, SEEN_ENOUGH

Name = Literal["no_harm", "harm", "too_few"]
STATUS: dict[Name, int] = {"no_harm": 0, "harm": 3, "too_few": 4}
UNTESTED = 0, 0
"""Stands for a judge that has had no planted differences, and so is not trusted."""
_WEAK = 0.4
"""If fewer answers pass without weaver, a loss cannot show."""


@dataclass(frozen=True, slots=True)
class Worse:
    id: Any
    query: str
    correct: Sequence[str]
    before: str
    after: str
    steps: Sequence[str]


@dataclass(frozen=True, slots=True)
class QualityReport:
    """`--json` prints these fields."""

    verdict: Name
    reason: str
    requests: int
    prompts_changed: int
    checked: int
    unjudged: int
    steps: dict[str, int]
    predicted_saving: float
    planted: tuple[int, int] | None
    """How many planted differences the judge saw, and of how many."""
    passed: Paired | None
    f1: Paired | None
    exact_match: Paired | None
    worst: list[Worse]


def report(
    sample: Sample,
    results: Sequence[CaseResult],
    planted: tuple[int, int] | None,
    margin: float,
    worst: int,
) -> QualityReport:
    scores = [each.scores for each in results]
    judged = [each for each in scores if each.loss is not None]
    if sample.cases:
        name, reason = decide(scores, planted, margin, sample.requests / len(sample.cases))
    else:
        name, reason = "too_few", "Too few to tell: these settings changed none of the prompts."
    return QualityReport(
        name,
        reason,
        sample.requests,
        len(sample.cases),
        len(results),
        len(scores) - len(judged),
        dict(Counter(step for case in sample.cases for step in case.check.steps)),
        sample.saving,
        planted,
        _passed(judged),
        _by_words(results, f1),
        _by_words(results, exact_match),
        _worst(results)[:worst],
    )


def decide(
    scores: Sequence[Scores], planted: tuple[int, int] | None, margin: float, spacing: float = 1
) -> tuple[Name, str]:
    """`margin` is the loss that is accepted, and one request in `spacing` is changed.

    What the judge could not decide is no evidence of harm, and none of its absence either.
    """
    judged = _passed([each for each in scores if each.loss is not None])
    at_worst = _passed([Scores(each.before is not False, each.after is True) for each in scores])
    unjudged = sum(each.loss is None for each in scores)
    if judged is None or at_worst is None:
        return "too_few", "Too few to tell: no answer could be judged."
    least = -judged.high
    most = -at_worst.low
    if least > min(MARGIN, margin) and -judged.low > margin:
        span = f"{100 * least:.0f} to {-100 * judged.low:.0f}"
        return "harm", f"Harm: {span} more answers in 100 fail with these settings."
    is_trusted = planted is None or planted[0] >= SEEN_ENOUGH * max(planted[1], 1)
    if planted and not is_trusted and planted[1] >= PLANTS / 2:
        seen = f"saw only {planted[0]} of {planted[1]} planted differences"
        return "too_few", f"Cannot tell: the judge {seen}. Name a stronger one with --judge."
    if judged.before < _WEAK and judged.questions >= PLANTS:
        weak = f"only {judged.before:.0%} of the answers pass without weaver, which hides a loss"
        return "too_few", f"Cannot tell: {weak}."
    if most <= margin and is_trusted:
        points = max(math.ceil(1000 * most), 0) / 10
        return "no_harm", f"No harm above {points:.1f} points, with 95% confidence."
    if unjudged >= margin * len(scores) and len(scores) >= PLANTS:
        undecided = f"{unjudged:,} of {len(scores):,} answers could not be judged"
        return "too_few", f"Cannot tell: {undecided}. Give correct answers, or another --judge."
    more = spacing * _still_needed(at_worst, margin)
    return "too_few", f"Too few to tell: send about {float(f'{more:.2g}'):,.0f} more requests."


def _still_needed(so_far: Paired, margin: float) -> float:
    """Return the checks that would settle it, if they are like those so far."""
    size = so_far.questions
    loss = so_far.before - so_far.after
    gap = max(margin - loss, loss - MARGIN, 0.005)
    spread = ((so_far.high - so_far.low) / 2) ** 2 * (size + 2) ** 2  # of the sum
    per_check = max(spread - 2 * 1.96**2, 0) / size
    needed = (per_check + math.sqrt(per_check**2 + 8 * (1.96 * gap) ** 2)) / (2 * gap**2)
    return max(needed - size, size / 10, 10)


def _passed(scores: Sequence[Scores]) -> Paired | None:
    return paired([(bool(each.before), bool(each.after)) for each in scores])


def _by_words(
    results: Sequence[CaseResult], score: Callable[[str, Sequence[str]], float]
) -> Paired | None:
    known = [(each, each.case.correct) for each in results if each.case.correct]
    return paired([(score(str(r.before), right), score(str(r.after), right)) for r, right in known])


def _worst(results: Sequence[CaseResult]) -> list[Worse]:
    """Those that failed where the control passed come first, and then the undecided ones."""
    failed = [r for r in results if r.scores.after is not True and r.before != r.after]
    failed = [r for r in failed if r.scores.before is not False]
    failed.sort(key=lambda r: (r.scores.loss is None, f1(str(r.after), [str(r.before)])))
    return [
        Worse(case.id, case.check.question, case.correct, str(before), str(after), case.check.steps)
        for case, before, after, _, _ in failed
    ]

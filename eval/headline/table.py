"""From the runs to a table. Each ratio is to the direct connection's run of the same seed."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import fmean

import numpy as np

from eval.headline.clients import Run, Timing

DIRECT = "direct"
Arms = Mapping[str, Sequence[Run]]
"""Each arm's runs, one for each seed."""


def rate(runs: Sequence[Run]) -> float:
    return sum(len(run.timings) for run in runs) / sum(run.seconds for run in runs)


def first_token(runs: Sequence[Run]) -> float:
    return fmean(each.first_token for each in _timings(runs))


def p95(runs: Sequence[Run]) -> float:
    return float(np.quantile([each.first_token for each in _timings(runs)], 0.95))


def sustained(points: Sequence[tuple[float, float]], limit: float) -> float | None:
    """Take a rate and its p95 for each load, the lightest first. Return the rate at which p95 first
    crosses the limit, or None if the lightest load is past it.
    """
    if points[0][1] > limit:
        return None
    for (low, fast), (high, slow) in pairwise(points):
        if slow > limit:  # latency climbs ever faster, so its logarithm is the straighter
            return low + (high - low) * math.log(limit / fast) / math.log(slow / fast)
    return points[-1][0]


def at_one_load(arms: Arms) -> Iterator[str]:
    direct = arms[DIRECT]
    has_fifth = any(each.turn == 5 for each in _timings(direct))
    head = ["arm", "requests a second", "times direct (range of seeds)"]
    head += ["mean first token, ms", "times sooner", "p95, ms"]
    head += [*["fifth turn's, ms"] * has_fifth, "prompt tokens", "computed"]
    yield _row(head)
    yield _row(["---"] * len(head))
    for name, runs in arms.items():
        timings = _timings(runs)
        cells = [name, f"{rate(runs):.2f}", _ratio(rate, runs, direct)]
        cells += [_ms(first_token(runs)), _ratio(first_token, direct, runs), _ms(p95(runs))]
        if has_fifth:
            cells.append(_ms(fmean(each.first_token for each in timings if each.turn == 5)))
        cells.append(f"{fmean(each.prompt for each in timings):,.0f}")
        cells.append(f"{fmean(each.computed for each in timings):,.0f}")
        yield _row(cells)


def at_the_limit(loads: Sequence[Arms], limit: float) -> Iterator[str]:
    yield _row(["arm", f"requests a second at a p95 of {limit:g} s", "times direct"])
    yield _row(["---"] * 3)
    rates = {
        name: sustained([(rate(arms[name]), p95(arms[name])) for arms in loads], limit)
        for name in loads[0]
    }
    direct = rates[DIRECT]
    for name, own in rates.items():
        ratio = f"{own / direct:.2f}" if own and direct else ""
        yield _row([name, f"{own:.2f}" if own else "past it at the lightest load", ratio])


def _ratio(
    figure: Callable[[Sequence[Run]], float], above: Sequence[Run], below: Sequence[Run]
) -> str:
    if above is below:
        return ""
    by_seed = [figure([one]) / figure([other]) for one, other in zip(above, below, strict=True)]
    return f"{figure(above) / figure(below):.2f} ({min(by_seed):.2f} to {max(by_seed):.2f})"


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.1f}"


def _timings(runs: Iterable[Run]) -> list[Timing]:
    return [each for run in runs for each in run.timings]


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"

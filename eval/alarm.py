"""How soon `verify` finds harm, and how often it rings with none, in seeded simulation."""

import argparse
import random
from collections.abc import Sequence
from statistics import quantiles

from eval import arguments
from weaver.rewrite.checks import MARGIN
from weaver.rewrite.verifying import HORIZON, Alarm

NOISES = 0.0, 0.1, 0.2
"""How often a harmless change makes the judge find that two answers disagree."""


def checks_until_alarm(
    seed: int, harm: float, noise: float, harmless: int = 0, most: int = HORIZON
) -> int | None:
    """The first checks are `harmless`, and not counted. Then a share of the answers is turned.

    The control's noise is independent of the answer's, which is the hardest case.
    """
    draw = random.Random(seed).random
    alarm = Alarm()
    for number in range(1 - harmless, most + 1):
        is_turned = number > 0 and draw() < harm
        alarm.add((is_turned or draw() < noise) - (draw() < noise))
        if alarm.rings:
            return number
    return None


def row(runs: int, harm: float, noise: float, harmless: int = 0) -> str:
    most = 3 * HORIZON if harm > 2 * MARGIN else HORIZON
    found = [checks_until_alarm(seed, harm, noise, harmless, most) for seed in range(runs)]
    counts = [most + 1 if each is None else each for each in found]
    cuts = quantiles(counts, n=20, method="inclusive")
    cells = [f"{harm:.0%}" + f", after {harmless:,} checks" * bool(harmless), f"{noise:.0%}"]
    cells += [f"{sum(n <= limit for n in counts) / runs:.1%}" for limit in (300, HORIZON)]
    cells += [f"{cut:,.0f}" if cut <= most else "" for cut in (cuts[9], cuts[18])]
    return f"| {' | '.join(cells)} |"


def run(args: argparse.Namespace) -> None:
    print("| answers harmed | noise | within 300 | within 10,000 | median | 95th percentile |")
    print("|---" * 6 + "|")
    for harm in 0.2, 0.05, 0:
        for noise in NOISES:
            print(row(args.runs, harm, noise), flush=True)
    print(row(args.runs, MARGIN / (1 - NOISES[1]), NOISES[1]))
    print(row(args.runs, 0.2, NOISES[1], harmless=5000))


def main(given: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=arguments.positive, default=400)
    arguments.run(parser, run, given)


if __name__ == "__main__":
    main()

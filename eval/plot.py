"""Speed against quality: a point for each arm of the comparison."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from eval import scoring

Pairs = Sequence[tuple[Mapping[str, Any], Mapping[str, Any]]]
_MIXED = "#cc79a7"
_FAMILIES = {  # by the start of an arm's name; the rest are exact, but are not weaver
    ("weaver +",): _MIXED,
    ("weaver",): "#0072b2",
    ("modular", "Lazy", "CoinRAG"): "#e69f00",  # recompute nothing
    ("Cache", "Decoupled"): "#009e73",  # recompute a share
}
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "weaver",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def plot(arms: Mapping[str, Pairs], path: Path) -> None:
    """F1 is over all questions in both panels. A bar is the interval of its paired difference."""
    first = [scores for scores, _ in next(iter(arms.values()))]
    seconds, f1 = (fmean(scores[name] for scores in first) for name in ("seconds", "F1"))
    with rc_context(STYLE):
        figure = Figure((9.6, 4.2), layout="constrained")
        every, hits = figure.subplots(1, 2, sharex=True, sharey=True)
        for (arm, pairs), look in zip(arms.items(), _looks(list(arms)), strict=True):
            middle, low, high = scoring.interval([new["F1"] - old["F1"] for new, old in pairs])
            for axes in every, hits:
                if times := [new["seconds"] for new, _ in pairs if new["hit"] or axes is every]:
                    axes.vlines(fmean(times), f1 + low, f1 + high, look["color"], alpha=0.3, lw=1)
                    label = arm if axes is every else None
                    axes.plot(fmean(times), f1 + middle, ls="", label=label, **look)
        for axes, title in (every, "Hits and misses"), (hits, "Hits alone"):
            axes.axvline(seconds, color="#999999", ls=":", lw=1, zorder=0)
            axes.axhline(f1, color="#999999", ls=":", lw=1, zorder=0)
            axes.set(title=title, xlabel="mean time to the first token, s", xlim=(0, None))
        every.set_ylabel("F1")
        figure.legend(loc="outside right center", frameon=False)
        bare = dict.fromkeys(("Creator", "Date")) if path.suffix == ".svg" else None
        figure.savefig(path, metadata=bare, dpi=150)


def _looks(arms: Sequence[str]) -> Iterator[dict[str, Any]]:
    markers: dict[str, Iterator[str]] = defaultdict(lambda: cycle("osD^v"))
    for place, arm in enumerate(arms):  # the first are drawn on top
        colour = next((c for starts, c in _FAMILIES.items() if arm.startswith(starts)), "#444444")
        ring = {"mfc": "none", "ms": 12, "mew": 2} if colour == _MIXED else {"mec": "w", "ms": 9}
        yield {"color": colour, "marker": next(markers[colour]), "zorder": 99 - place, **ring}

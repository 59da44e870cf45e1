"""Saving against evidence kept, for each way to shorten a prompt. It prints a table, and plots it.

The peer must be importable: pip install --no-deps --target .peer headroom-ai==0.42.0
Every arm gets the same questions, from each set that `eval.evidence` names, and no cache. Weaver's
arms use the model from `eval.train --left-out` that has not seen the set.

    python -m eval.train DATA --left-out models
    PYTHONPATH=.peer python -m eval.tradeoff DATA models

The line through `auto` varies its price. `TextCrusher` gets a request's chunks as one text, best
first, though it favours a text's end.
"""

import argparse
import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure

from eval import arguments
from eval.evidence import FAMILIES, MULTI_HOP, Question, questions
from eval.plot import STYLE
from weaver.core.cuts import Cuts
from weaver.errors import NothingToGoOn, require
from weaver.excerpts import render
from weaver.excerpts.cutter import PRICE, Cutter
from weaver.excerpts.features import Trees

AUTO, SHARE, ENCODER = "weaver, auto", "weaver, a share", "weaver, a share by a cross-encoder"
SMALLER, PEER = "a smaller k", "Headroom's TextCrusher"
SHARES = 0.1, 0.3, 0.5, 0.7
PRICES = 0.25, 0.5, 1, 2, 4
"""As multiples of the one that `auto` has."""
_LOOKS = {
    AUTO: ("#0072b2", "o"),
    SHARE: ("#56b4e9", "s"),
    ENCODER: ("#009e73", "D"),
    SMALLER: ("#777777", "v"),
    PEER: ("#d55e00", "^"),
}


class Sent(NamedTuple):
    cuts: Cuts
    characters: int


class Point(NamedTuple):
    saving: float
    evidence: float


Arm = Callable[[Question], Sent]
Curves = dict[str, dict[float, Point]]
"""By an arm's name, and then by its setting."""


def _by_weaver(cutter: Cutter, whole: int, question: Question) -> Sent:
    texts = question.texts
    try:
        cuts = cutter.cut(question.query, texts, range(whole, len(texts)))
    except NothingToGoOn:
        cuts = {}
    sent = (render(text, cuts[rank]) if rank in cuts else text for rank, text in enumerate(texts))
    return Sent(cuts, sum(map(len, sent)))


def _by_rank(k: int, question: Question) -> Sent:
    return Sent(dict.fromkeys(range(k, len(question.texts)), ()), sum(map(len, question.texts[:k])))


def _by_peer(crusher: Any, ratio: float, question: Question) -> Sent:
    """It gets all the chunks as one text, and returns a line for each piece that it keeps."""
    texts = question.texts
    result = crusher.compress("\n\n".join(texts), question.query, ratio).compressed
    cuts: dict[int, list[tuple[int, int]]] = {rank: [] for rank in range(len(texts))}
    rank = end = 0
    for line in filter(None, map(str.strip, result.split("\n"))):
        while (start := texts[rank].find(line, end)) < 0:
            rank += 1
            end = 0
        end = start + len(line)
        cuts[rank].append((start, end + 1))  # with the space that it has trimmed
    return Sent({rank: tuple(spans) for rank, spans in cuts.items()}, len(result))


def _arms(trees: Trees, scorer: Any, crusher: Any) -> dict[str, dict[float, Arm]]:
    def weaver(excerpt: Any, own: Any = None, price: float = PRICE) -> Arm:
        return partial(
            _by_weaver, Cutter(excerpt, own, trees, price), 0 if excerpt == "auto" else 2
        )

    return {
        AUTO: {times: weaver("auto", price=times * PRICE) for times in PRICES},
        SHARE: {share: weaver(share) for share in SHARES},
        ENCODER: {share: weaver(share, scorer) for share in SHARES},
        SMALLER: {k: partial(_by_rank, k) for k in range(1, 5)},
        PEER: {ratio: partial(_by_peer, crusher, ratio) for ratio in (0.3, 0.5, 0.7, 0.8, 0.9)},
    }


def _measure(arm: Arm, asked: Sequence[Question]) -> Point:
    sent = list(map(arm, asked))
    characters = sum(len(text) for question in asked for text in question.texts)
    kept = (question.is_answerable(each.cuts) for question, each in zip(asked, sent, strict=True))
    return Point(1 - sum(each.characters for each in sent) / characters, fmean(kept))


def _scorer(name: str) -> Callable[[str, list[str]], Sequence[float]]:
    """Each share asks for the same scores."""
    model = require("sentence_transformers", "rag").CrossEncoder(name)

    @cache
    def scores(query: str, *sentences: str) -> Any:
        return model.predict([(query, each) for each in sentences], batch_size=4)

    return lambda query, sentences: scores(query, *sentences)


def _mean(sets: Sequence[Curves]) -> Curves:
    def mean(name: str, setting: float) -> Point:
        return Point(*map(fmean, zip(*(each[name][setting] for each in sets), strict=True)))

    return {name: {each: mean(name, each) for each in curve} for name, curve in sets[0].items()}


def plot(panels: Mapping[str, Curves], path: Path) -> None:
    with rc_context(STYLE):
        figure = Figure((9.6, 4), layout="constrained")
        for axes, (title, curves) in zip(figure.subplots(1, 2), panels.items(), strict=True):
            for name, curve in curves.items():
                colour, marker = _LOOKS[name]
                label = None if figure.axes.index(axes) else name
                points = zip(*sorted(curve.values()), strict=True)
                axes.plot(*points, color=colour, marker=marker, ms=4, label=label)
            axes.plot(*curves[AUTO][1], "o", ms=12, mfc="none", color=_LOOKS[AUTO][0])
            axes.set(title=title, xlabel="share of the chunks' text that is saved", xlim=(0, 0.85))
            axes.set(ylabel="share of the questions that keep their evidence", ylim=(0.5, 1.01))
        figure.legend(loc="outside lower center", ncols=len(_LOOKS), frameon=False)
        bare = dict.fromkeys(("Creator", "Date")) if path.suffix == ".svg" else None
        figure.savefig(path, metadata=bare, dpi=150)


def run(args: argparse.Namespace) -> None:
    from headroom._core import TextCrusher  # type: ignore[import-not-found]

    scorer = _scorer(args.scorer)
    results: dict[str, Curves] = {}
    for family, (name, *_) in FAMILIES.items():
        answerable = (each for each in questions(args.data / name) if all(each.needs))
        asked = list(islice(answerable, args.questions))
        trees = Trees(json.loads((args.left_out / f"{name}.json").read_bytes()))
        results[family] = {
            arm: {setting: _measure(each, asked) for setting, each in settings.items()}
            for arm, settings in _arms(trees, scorer, TextCrusher()).items()
        }
    panels = {
        "Single-hop": _mean([each for name, each in results.items() if name not in MULTI_HOP]),
        "Multi-hop": _mean([results[name] for name in MULTI_HOP]),
    }
    columns = results | panels
    print(f"| arm | setting | {' | '.join(columns)} |\n{'|---' * (len(columns) + 2)}|")
    for arm, curve in panels["Multi-hop"].items():
        for setting in curve:
            cells = ("{:.2f}, {:.3f}".format(*each[arm][setting]) for each in columns.values())
            print(f"| {arm} | {setting} | {' | '.join(cells)} |")
    plot(panels, args.plot)


def main(given: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("left_out", type=Path, metavar="MODELS")
    parser.add_argument("--plot", type=Path, default=Path("excerpts.svg"))
    parser.add_argument("--questions", type=arguments.positive, default=50, help="of each set")
    parser.add_argument("--scorer", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    arguments.run(parser, run, given)


if __name__ == "__main__":
    main()

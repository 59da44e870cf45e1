"""`weaver demo`."""

import time
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from weaver.cli import options
from weaver.cli.output import embedding_bar, printable, progress, quiet_models, say, warn
from weaver.rag import samples
from weaver.rag.comparison import FEWEST, Comparison, paired_change
from weaver.rag.index import Index, default_path
from weaver.rag.passages import Folder

_TITLES = {"retrieval": "retrieval order", "best": "weaver's order", "excerpts": "with excerpts"}
_BASELINE, *_WOVEN = _TITLES
_EXCERPTS = {"policy": "best", "excerpt": "auto", "whole": 0, "bridge": 1}
_SHOWN = 2


def demo(
    docs: Annotated[
        Path | None, typer.Option(help="A folder of text and Markdown. [Python's reference]")
    ] = None,
    questions: Annotated[Path | None, typer.Option(help="A file of questions, one a line.")] = None,
    seconds: Annotated[int, typer.Option(min=1, help="Start no question after this long.")] = 60,
    engine: options.EngineName = "embedded",
    model: options.Model = None,
    vllm_options: options.VllmOptions = None,
    top_k: options.TopK = 5,
    max_tokens: options.MaxTokens = 24,
    encoding: options.Encoding = None,
) -> None:
    """Time the same questions in retrieval order, in weaver's order, and with excerpts."""
    asked = [] if questions is None else options.read_questions(questions, encoding)
    passages = samples.python_reference() if docs is None else Folder(docs, encoding).passages()
    quiet_models()
    warn("Loading the models. The first run downloads them.")
    with closing(options.open_engine(engine, model, vllm_options)) as opened:
        index = Index(default_path("pydoc_data.topics" if docs is None else str(docs.resolve())))
        index.sync(passages, embedding_bar)
        if asked:
            origin = f"from {questions}"
        elif docs is None:
            asked, origin = samples.QUESTIONS, "model-written, several on each topic"
        else:
            asked = samples.questions_about(passages, index)
            origin = "made from the first words of similar passages; --questions takes your own"

        comparison = Comparison(opened, more={"excerpts": _EXCERPTS})
        deadline = time.monotonic() + seconds
        with progress() as bar:
            task = bar.add_task("Serving each question three ways", total=len(asked))
            for question in asked:
                comparison.serve(question, index.search(question, top_k))
                bar.advance(task)
                if time.monotonic() > deadline:
                    break

        served = len(comparison.results["best"])
        cut = f" ({served} fitted in --seconds {seconds})" if served < len(asked) else ""
        text = "Python's language reference" if docs is None else docs
        say(f"\nText: {text}, in {len(passages):,} passages; the top {top_k} for each question")
        say(f"Questions: {len(asked)}{cut}, {origin}")
        say(f"Engine: {opened.model} ({'server' if '://' in engine else engine})")
        say(
            "Weaver's order is exact: the same passages, whole. With excerpts"
            f" (excerpt={_EXCERPTS['excerpt']}, bridge={_EXCERPTS['bridge']}), uncached passages"
            " are cut and cached ones may be added.\n"
        )
        console = Console(highlight=False)
        console.print(_figures(comparison))
        say(_verdict(comparison, "--seconds" if cut else "--questions") + "\n")
        console.print(_samples(comparison, asked, max_tokens))


def _figures(comparison: Comparison) -> Table:
    table = Table("measured")
    for title in _TITLES.values():
        table.add_column(title, justify="right")
    figures = {arm: comparison.figures(arm) for arm in _TITLES}
    for name in figures[_BASELINE]:
        values = (own[name] for own in figures.values())
        table.add_row(name, *("not reported" if v is None else f"{v:,.0f}" for v in values))
    table.add_section()
    before, *after = (own["computed tokens"] for own in figures.values())
    if before:
        changes = ("" if tokens is None else f"{tokens / before - 1:+.0%}" for tokens in after)
        table.add_row("change in computed", "", *changes)
    table.add_row("change in mean time", "", *(_time(comparison, arm) for arm in _WOVEN))
    return table


def _time(comparison: Comparison, arm: str) -> str:
    change = paired_change(comparison.seconds[arm], comparison.seconds[_BASELINE])
    if change is None:
        return "too few to say"
    return str(change) if abs(change.share) > change.margin else "within noise"


def _verdict(comparison: Comparison, option: str) -> str:
    """Say what the times can and cannot show. `option` is the one that brings more questions."""
    before = comparison.seconds[_BASELINE]
    lines = []
    more = f"Run more with {option}, on an idle machine."
    for arm in _WOVEN:
        change = paired_change(comparison.seconds[arm], before)
        if change is None:
            return (
                f"Too few questions to compare times: {len(before)}, and it takes {FEWEST}. {more}"
            )
        if abs(change.share) <= change.margin:
            low, high = change.share - change.margin, change.share + change.margin
            lines.append(f'"{_TITLES[arm]}" (between {low:+.0%} and {high:+.0%})')
    if lines:
        unclear = " or ".join(lines)
        return f"{len(before)} questions are too few to show a change for {unclear}. {more}"
    return f"Each ± is a 95% interval, from the same {len(before)} questions in each column."


def _samples(comparison: Comparison, questions: list[str], max_tokens: int) -> Table:
    """Show the last questions for which the two orders differ, whatever their times."""
    table = Table("question", *_TITLES.values(), show_lines=True)
    old, new = (
        [each.prompt.plan.order for each in comparison.results[arm]] for arm in (_BASELINE, "best")
    )
    moved = [number for number, order in enumerate(old) if order != new[number]]
    for number in (moved or range(len(old)))[-_SHOWN:]:
        cells = [Text(printable(questions[number]))]
        for arm in _TITLES:
            usage = comparison.results[arm][number].usage
            seconds = comparison.seconds[arm][number]
            cached = "" if usage.cached_tokens is None else f", {usage.cached_tokens:,} cached"
            answer = Text(printable(comparison.finish(arm, number, max_tokens).strip()))
            cells.append(answer.append(f"\n{1000 * seconds:,.0f} ms{cached}", "dim"))
        table.add_row(*cells)
    return table

"""`weaver demo`."""

import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from weaver.cli import options
from weaver.cli.output import embedding_bar, progress, quiet_models, say, show_table, warn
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
        show_table(["measured", *_TITLES.values()], _figures(comparison))
        more = f"Run more with {'--seconds' if cut else '--questions'}, on an idle machine"
        if served < FEWEST:
            say(f"Too few questions to compare times: {served}, and it takes {FEWEST}. {more}.\n")
        else:
            say(f"Each ± is a 95% interval. {more}, to narrow it.\n")
        answers = _samples(comparison, asked, max_tokens)
        show_table(["question", *_TITLES.values()], answers, of_texts=True)


def _figures(comparison: Comparison) -> Iterator[list[str]]:
    figures = [comparison.figures(arm) for arm in _TITLES]
    for name in figures[0]:
        values = (own[name] for own in figures)
        yield [name, *("not reported" if v is None else f"{v:,.0f}" for v in values)]
    before, *after = (own["computed tokens"] for own in figures)
    if before:
        changes = ("" if tokens is None else f"{tokens / before - 1:+.0%}" for tokens in after)
        yield ["change in computed", "", *changes]
    yield ["change in mean time", "", *(_time(comparison, arm) for arm in _WOVEN)]


def _time(comparison: Comparison, arm: str) -> str:
    change = paired_change(comparison.seconds[arm], comparison.seconds[_BASELINE])
    if change is None:
        return "too few to say"
    return str(change) if abs(change.share) > change.margin else f"noise (± {change.margin:.0%})"


def _samples(comparison: Comparison, questions: list[str], max_tokens: int) -> Iterator[list[str]]:
    """Show the last questions for which the two orders differ, whatever their times."""
    old, new = (
        [each.prompt.plan.order for each in comparison.results[arm]] for arm in (_BASELINE, "best")
    )
    moved = [number for number, order in enumerate(old) if order != new[number]]
    for number in (moved or range(len(old)))[-_SHOWN:]:
        cells = [questions[number]]
        for arm in _TITLES:
            usage = comparison.results[arm][number].usage
            seconds = comparison.seconds[arm][number]
            cached = "" if usage.cached_tokens is None else f", {usage.cached_tokens:,} cached"
            answer = comparison.finish(arm, number, max_tokens).strip()
            cells.append(f"{answer}\n({1000 * seconds:,.0f} ms{cached})")
        yield cells

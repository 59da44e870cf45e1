"""`weaver quality`."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from weaver.cli import options
from weaver.cli.output import progress, quiet_models, say, show, show_table, warn
from weaver.engines.discovery import discover
from weaver.engines.protocol import Engine, EngineError
from weaver.errors import WeaverError
from weaver.formats.providers import SALTED
from weaver.inputs.tokens import estimate
from weaver.quality import prompts, requests
from weaver.quality.asking import Asking, BodySender, CaseResult, ChatSender, Saved, Sender, planted
from weaver.quality.prompts import Case, Sample
from weaver.quality.verdict import STATUS, UNTESTED, QualityReport, Worse, report
from weaver.replay.readers import Notes
from weaver.replay.recording import completed
from weaver.replay.trace import Trace
from weaver.rewrite.bridging import allowed_bridge
from weaver.rewrite.judging import Judge
from weaver.settings import ProxySettings, Settings, load

_T = TypeVar("_T")

_TEMPLATE_TOKENS = 64
_HOPELESS = 5
"""If the engine refuses so many questions before it answers one, the run stops."""
_SHOWN = 600
"""Characters of each text in a worst case."""


@options.takes(
    *options.settings("auto", "preset", "tag", "split", "tool", "layout"),
    *options.settings("references", "relabel", "public_documents"),
    *options.PLANNING,
    *options.settings("cache_tokens"),
    *options.FIELDS,
)
def quality(
    trace: Annotated[
        Path, typer.Argument(help="A shadow run's trace, request bodies, or questions and chunks.")
    ],
    engine: options.EngineName,
    corpus: Annotated[Path | None, typer.Option(help="The chunks' texts, as JSON or CSV.")] = None,
    model: options.Model = None,
    vllm_options: options.VllmOptions = None,
    questions: Annotated[
        int, typer.Option(min=1, max=10**6, help="Check the file's last so many.")
    ] = 500,
    judge: options.Judge = None,
    margin: Annotated[
        float, typer.Option(min=0.1, max=50, help="The loss that you accept, in points of 100.")
    ] = 5,
    instructions: Annotated[
        str | None, typer.Option(help="For questions: the system prompt. [asks for short answers]")
    ] = None,
    max_tokens: Annotated[
        int, typer.Option(min=1, help="For questions: the longest answer.")
    ] = 128,
    parallel: Annotated[
        int, typer.Option(min=1, max=64, help="Requests to check on a server at once.")
    ] = 1,
    resume: Annotated[
        Path | None, typer.Option(help="A file that keeps the answers, so none is asked twice.")
    ] = None,
    worst: Annotated[int, typer.Option(min=0, help="The worst cases to list.")] = 5,
    as_json: options.Json = False,
    config: options.Config = None,
    **shared: Any,
) -> None:
    """Send your requests as they came and as weaver would send them, and judge the answers.

    The exit status is 0 for no harm, 3 for harm, and 4 for too few to tell.
    """
    given = locals() | shared
    namesakes = {"trace": None, "engine": None}
    settings = load(ProxySettings, config, given | namesakes)
    named = Judge.named(settings.judge)
    if parallel > 1 and engine in ("embedded", "vllm"):
        raise WeaverError("--parallel needs a server or a hosted API")
    saved = Saved(resume)
    notes = Notes()
    results: list[CaseResult] = []
    with ExitStack() as stack:
        path = _spooled(stack, trace) if str(trace) == "-" or trace.is_fifo() else trace
        is_described = corpus or any(options.paths_of(given).values())
        served = None if is_described else requests.served_with(path)
        if served is None:
            sender, sample = _of_questions(stack, path, settings, named, notes, given)
        else:
            settings = completed(settings, served, *served.model_fields_set)
            sender, sample = _of_requests(stack, path, settings, notes, given)
        for note in notes:
            warn(note)
        try:
            _ask(Asking(sender, named, saved), sample.cases, parallel, results)
        except BaseException:  # a run that is interrupted still reports what it has
            if results:
                _print(report(sample, results, UNTESTED, margin / 100, worst), as_json)
            raise
        found = report(sample, results, planted(results), margin / 100, worst)
    failures = (each.hearing.failure for each in results if each.scores.loss is None)
    if failure := next(filter(None, failures), None):
        warn(f"Some answers could not be judged: {failure!s:.300}")
    _print(found, as_json)
    raise typer.Exit(STATUS[found.verdict])


def _spooled(stack: ExitStack, pipe: Path) -> Path:
    """A file's start is read twice, and a pipe can be read only once."""
    source = sys.stdin.buffer if str(pipe) == "-" else stack.enter_context(pipe.open("rb"))
    path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "standard input"
    with path.open("wb") as file:
        shutil.copyfileobj(source, file)
    return path


def _of_requests(
    stack: ExitStack, path: Path, settings: ProxySettings, notes: Notes, given: Mapping[str, Any]
) -> tuple[Sender, Sample]:
    url = given["engine"]
    if "://" not in url:
        raise WeaverError("--engine should be a server's URL, since the file has whole requests")
    takes_salt = False
    with suppress(EngineError), closing(discover(url, given["model"])) as server:
        takes_salt = server.kind in SALTED
    sender = stack.enter_context(closing(BodySender(url, takes_salt)))
    model = {"model": given["model"]} if given["model"] else {}
    rows = (row._replace(body=row.body | model) for row in _planning(requests.read(path, notes)))
    own = settings.but(engine=url, bridge=allowed_bridge(settings))
    return sender, requests.rewritten(rows, own, given["questions"], notes)


def _of_questions(
    stack: ExitStack,
    path: Path,
    settings: ProxySettings,
    judge: Judge,
    notes: Notes,
    given: Mapping[str, Any],
) -> tuple[Sender, Sample]:
    paths = options.paths_of(given)
    plain = Settings(tokenizer=estimate)
    rows = _planning(Trace(path, given["corpus"], plain, notes=notes, paths=paths, with_texts=True))
    if settings.tag or settings.split or settings.tool or settings.preset or settings.relabel:
        warn("The file has no whole requests, so the prompts are not your application's.")
    quiet_models()

    def opened(model: str | None) -> Engine:
        engine = options.open_engine(given["engine"], model, given["vllm_options"])
        return stack.enter_context(closing(engine))

    engine = opened(given["model"])
    instructions = prompts.INSTRUCTIONS if given["instructions"] is None else given["instructions"]
    sender = ChatSender(engine, given["max_tokens"], opened(judge.model) if judge.model else engine)
    if settings.moves or settings.shortens:
        keeps = settings.shortens and not settings.appends
        chats = requests.made_of(prompts.with_texts(rows), instructions, keeps)
        sizes = engine.cache_tokens, engine.block_size, engine.window
        own = settings.informed(*sizes, **engine.layers)
        own = own.but(engine="", tag=("doc",), split=(), public_documents=True)
        return sender, requests.rewritten(chats, own, given["questions"], notes)
    room = engine.window and max(engine.window - given["max_tokens"] - _TEMPLATE_TOKENS, 0)
    arms = prompts.with_and_without(settings, engine)
    asked = prompts.build(rows, arms, given["questions"], instructions, room)
    return sender, prompts.sample_of(asked)


def _planning(rows: Iterable[_T]) -> Iterable[_T]:
    with progress(transient=True) as bar:
        yield from bar.track(rows, description="Planning")


def _ask(asking: Asking, cases: Sequence[Case], parallel: int, results: list[CaseResult]) -> None:
    if not cases:
        return
    answers, judged = asking.calls(cases)
    warn(
        f"Checking {len(cases):,} changed requests takes {answers:,} calls for answers, and up to"
        f" {judged:,} to the judge."
    )
    refused = 0
    with progress() as bar, closing(asking.results(cases, parallel)) as outcomes:
        task = bar.add_task("Checking", total=len(cases))
        for done, (case, outcome) in enumerate(zip(cases, outcomes, strict=True), 1):
            if isinstance(outcome, CaseResult):
                results.append(outcome)
            elif not results and refused + 1 == min(_HOPELESS, len(cases)):
                raise outcome
            else:
                refused += 1
                warn(f"Request {case.id!r:.80} is left out: {outcome}")
            bar.advance(task)
            if not bar.console.is_terminal and done % 50 == 0 and done < len(cases):
                warn(f"Checked {done:,} of {len(cases):,}")


def _print(found: QualityReport, as_json: bool) -> None:
    if as_json:
        print(json.dumps(asdict(found)))
        return
    say(found.reason)
    steps = ", ".join(f"{step} {count:,}" for step, count in found.steps.items())
    say(
        f"\nThe settings changed {found.prompts_changed:,} of {found.requests:,} prompts"
        + f" ({steps})" * bool(steps)
        + f", and are predicted to save {found.predicted_saving:z.0%} of the computed tokens."
    )
    say(f"{found.checked:,} were checked, and {found.unjudged:,} of those could not be judged.")
    if found.planted and found.planted != UNTESTED:
        say("The judge saw {} of {} planted differences.".format(*found.planted))
    scores = {"passed": found.passed, "F1": found.f1, "exact match": found.exact_match}
    rows = [
        [name, f"{row.questions:,}", f"{row.before:.1%}", f"{row.after:.1%}", row.difference()]
        for name, row in scores.items()
        if row
    ]
    if rows:
        say("")
        show_table(["", "requests", "without", "with", "points (95% interval)"], rows)
    for case in found.worst:
        _print_worse(case)


def _print_worse(case: Worse) -> None:
    """Long answers are shown from a little before they part."""
    show(f"\n{_short(f'{case.id}: {case.query}')}", bold=True)
    if case.correct:
        show(f"Correct: {_short(' | '.join(dict.fromkeys(case.correct)))}")
    shared = len(os.path.commonprefix([case.before, case.after]))  # noqa: RUF071
    start = max(shared - _SHOWN // 3, 0)
    answers = ["..." * bool(start) + _short(text[start:]) for text in (case.before, case.after)]
    show_table(["as it came", f"with {', '.join(case.steps)}"], [answers], of_texts=True)


def _short(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _SHOWN else f"{line[:_SHOWN]}..."

"""`weaver doctor`."""

from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from weaver.cli.output import say, warn
from weaver.doctor import causes, checks, logs
from weaver.engines.discovery import discover
from weaver.errors import WeaverError


def doctor(
    url: Annotated[str | None, typer.Argument(help="A server to probe.")] = None,
    prompts: Annotated[
        list[Path] | None, typer.Option(help="A prompt, or a log of them. Repeat it for more.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="The model to probe. [the first]")] = None,
) -> None:
    """Say why a prefix cache misses, from probes of a server or from real prompts."""
    if url is None and not prompts:
        raise WeaverError("give a server's URL, or --prompts FILE")
    if url is not None and not url.strip().lower().startswith(("http://", "https://")):
        raise WeaverError("the URL should start with http://; put --prompts before each file")
    problem = _compare(prompts) if prompts else False
    if url is not None:
        with closing(discover(url, model)) as server:
            say(f"{checks.describe(server)}.")
            for finding in checks.examine(server):
                say(f"{finding.verdict:8} {finding.text}")
                problem |= finding.verdict == "problem"
    if problem:
        raise typer.Exit(1)


def _compare(paths: list[Path]) -> bool:
    notes: list[str] = []
    counts = Counter[str]()
    examples: dict[str, causes.Difference] = {}
    pairs = 0
    last = None
    for found in causes.differences(each for path in paths for each in logs.read(path, notes)):
        pairs += 1
        if found is not None:
            last = found
            counts.update(found.causes)
            examples = dict.fromkeys(found.causes, found) | examples
    for note in notes:
        warn(note)
    if not pairs:
        raise WeaverError("--prompts needs two prompts or more, to compare them")
    if last is None:
        say("The prompts are the same.")
    elif not counts:
        _show(last)
        say("No fault: the prompts have little in common after the place where they part.")
    for cause, count in counts.most_common():
        share = f", in {count:,} of {pairs:,} prompts compared" if pairs > 1 else ""
        say(f"Likely cause: {cause}{share}. {causes.ADVICE[cause]}")
        _show(examples[cause])
    return bool(counts.keys() - {causes.ORDER})


def _show(found: causes.Difference) -> None:
    say(
        f"  They first differ in {found.part}, line {found.line}, column {found.column}, after"
        f" {found.shared:,} characters. About {found.wasted:,} more are in both."
    )
    for prompt, excerpt in zip((found.first, found.second), found.excerpts, strict=True):
        say(f"    {prompt.place}: {excerpt}")

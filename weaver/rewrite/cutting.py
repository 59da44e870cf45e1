"""The steps that say which runs may be cut to excerpts or lose their spares, and for what query."""

import json
from typing import Any

from weaver.core.cuts import Cuts
from weaver.excerpts.languages import needs_everything
from weaver.formats.transcript import Coding, Hashed, Run, Transcript, Turn
from weaver.planner.excerpts import Excerpts, of_questions
from weaver.rewrite.memory import Memory, Numbers, digest
from weaver.rewrite.recall import questions
from weaver.rewrite.templates import Question, own_words
from weaver.settings import Settings

_QUERY_NAMES = {"query", "queries", "question", "questions", "q", "search_query"}
_LONGEST_ARGUMENTS = 16_000
"""Longer ones are no query."""


def ask(prompt: Transcript, question: Question, memory: Memory, settings: Settings) -> Transcript:
    """Give each run that may be cut its query. Every other goes whole."""
    runs = {index: run for index, run in prompt.runs() if run.choice.cuts is None}
    if not settings.cuts and settings.keep is None:
        return prompt.with_runs({index: run.choose(cuts={}) for index, run in runs.items()})
    asked = list(questions(prompt.turns))
    for index, run in runs.items():
        turn = prompt.turns[index]
        said = [own_words(each) for each in asked[index] or [turn]]
        # A model's search may leave out that the user wants a summary, or all of something.
        query = of_arguments(turn.call.arguments) if turn.call else ""
        if query and needs_everything(said[-1]):
            query = said[-1]
        run = run._replace(query=query or of_questions(said))
        runs[index] = run if _may_cut(turn, run, question, memory) else run.choose(cuts={})
    return prompt.with_runs(runs)


def _may_cut(turn: Turn, run: Run, question: Question, memory: Memory) -> bool:
    if turn.role == "tool" and not turn.retrieves:  # it may be a file, which has no ranking
        return False
    if run.coding is Coding.BLOCKS or turn.first_document is not None:  # citations hold offsets
        return False
    if run.guessed:  # a paragraph has no rank
        return False
    if run.labelled and question.may_mean_one:
        return False
    name, numbers = _first_question(turn, run)
    return not turn.instructs or memory.get(name) in (None, numbers)


def first_questions(prompt: Transcript, memory: Memory) -> dict[bytes, Numbers]:
    """Return the question with which each run in instructions has now come, if that is its first.

    With another question they go whole, since they are then likely to come yet again.
    """
    cut = ((prompt.turns[index], run) for index, run in prompt.runs() if run.choice.cuts)
    notes = dict(_first_question(turn, run) for turn, run in cut if turn.instructs)
    return {name: numbers for name, numbers in notes.items() if memory.get(name) is None}


def _first_question(turn: Turn, run: Run) -> tuple[bytes, Numbers]:
    return digest("instructions", turn.name), (int.from_bytes(run.name[:6]),)


def cut_in_place(run: Run, excerpts: Excerpts | None, settings: Settings) -> Cuts:
    """Cut a new run that the planner does not order. None of it is cached, since it follows words
    that are new.
    """
    if run.copies > 1:
        size = len(run.documents) // run.copies
        once = run._replace(documents=run.documents[:size], copies=1)
        own = cut_in_place(once, excerpts, settings)
        return {rank: own[rank % size] for rank in range(len(run.documents)) if rank % size in own}
    groups = run.groups()
    keep = settings.keep or len(run.documents)
    wanted = [rank for group in groups if group[0] < keep for rank in group]
    cuts: Cuts = dict.fromkeys(range(len(wanted), len(run.documents)), ())
    whole = max(settings.never_cut, settings.pin)
    if excerpts is None or not excerpts.has_enough(len(wanted), whole):
        return cuts
    texts = cuttable_texts(run)[: len(wanted)]
    ranks = [rank for rank, text in enumerate(texts) if rank >= whole and text]
    return {**cuts, **excerpts.cut(run.query, texts, ranks)}


def cuttable_texts(run: Run) -> list[str]:
    """Return "" for a pointer, for documents that stay together, and where there is no prose."""
    texts = []
    for group in run.groups():
        document = run.documents[group[0]]
        is_whole = len(group) == 1 and document.short is None
        has_text = not isinstance(document.text, Hashed)
        texts += [document.text if is_whole and has_text else ""] * len(group)
    return texts


def of_arguments(arguments: Any) -> str:
    """Return the query in a call's arguments."""
    if isinstance(arguments, str):
        if len(arguments) > _LONGEST_ARGUMENTS:
            return ""
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):  # a custom tool takes plain text
            return str(arguments)
    if not isinstance(arguments, dict):
        return ""
    values = [arguments[name] for name in arguments if name in _QUERY_NAMES] or arguments.values()
    flat = (each for value in values for each in (value if isinstance(value, list) else [value]))
    return " ".join(each for each in flat if isinstance(each, str)).strip()

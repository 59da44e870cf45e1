"""The step that puts scores behind the documents, since they spoil the prefix as a rank does."""

from weaver.formats.transcript import Run, Transcript, Turn
from weaver.rewrite.finders.fields import unscored


def part_scores(prompt: Transcript) -> Transcript:
    runs = {}
    for index, run in prompt.runs():
        if run.choice.relabelled and has_scores(prompt.turns[index], run):
            plain = (each._replace(markup=unscored(each.markup)) for each in run.documents)
            runs[index] = run._replace(documents=tuple(plain), scores_apart=True)
    return prompt.with_runs(runs)


def has_scores(turn: Turn, run: Run) -> bool:
    """In a tool's result they stay, since the copy that moves has none."""
    return turn.role != "tool" and all(each.score for each in run.documents)

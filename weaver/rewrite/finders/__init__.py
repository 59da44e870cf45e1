"""The step that finds each turn's documents, and all that weaver knows of each application."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from weaver.errors import SettingsError
from weaver.formats.transcript import Transcript, Turn, words_of
from weaver.rewrite.finders import lists
from weaver.rewrite.finders.finder import Finder, Found, UnclearError
from weaver.rewrite.finders.lines import Enclosed, Headed
from weaver.rewrite.finders.runs import with_run
from weaver.rewrite.finders.tags import Tags

MAX_ALL_DOCUMENTS = 5000
"""In all the turns of a request."""
_PASSAGE = 200
"""Characters."""


class Preset(NamedTuple):
    finder: Finder
    tools: Sequence[str] = ()
    """The tools that retrieve, where `*` stands for anything."""
    in_results: Finder | None = None
    """The finder for a tool's result, if it differs."""
    template_first: bool = False
    """Whether the text before the documents is always its own, and never the user's."""


_RAGFLOW = Headed(
    sign="└── Content:\n",
    head=re.compile(r"ID: (?<![^\n]ID: )(\d{1,9})\n(?:├── [^\n]*+\n){0,200}+└── Content:\n"),
    ranked=re.compile(r"\n{1,2}------\n{1,3}\Z"),  # in a chat
    named=re.compile(r"\n\n\Z"),  # for an agent
)
PRESETS = {
    "open-webui": Preset(
        Tags("context/source@id"),
        tools=["query_knowledge_files", "query_chat_files"],
        template_first=True,
    ),
    "ragflow": Preset(_RAGFLOW, ["search_my_dateset*"], replace(_RAGFLOW, fill=True)),
    "anythingllm": Preset(
        Enclosed(
            sign="[END CONTEXT ",
            marks=re.compile(r"\[CONTEXT (\d{1,9})\]:\n|\n\[END CONTEXT (\d{1,9})\]"),
        )
    ),
}


class Finders:
    """The finders that the settings name."""

    def __init__(self, presets: Sequence[str], tags: Sequence[str], tools: Sequence[str]) -> None:
        names = dict.fromkeys(name.lower() for name in presets or PRESETS)
        if unknown := names.keys() - {*PRESETS, "none"}:
            known = ", ".join(PRESETS)
            raise SettingsError(f"--preset should be {known} or none, not {min(unknown)}")
        self._presets = [PRESETS[name] for name in names if name != "none"]
        self._presets += (Preset(Tags(tag)) for tag in tags)
        self._tools = [*tools, *(tool for preset in self._presets for tool in preset.tools)]
        self._only_named = bool(tools)

    def find(self, prompt: Transcript, listed: Mapping[int, Found]) -> tuple[Transcript, str]:
        """Give each turn its run. Also return why none has documents, if none has.

        `listed` has the documents that the client has pointed out, by turn.
        """
        turns = []
        reason = "no_chunks"
        count = 0
        for index, turn in enumerate(prompt.turns):
            turn = turn._replace(retrieves=True) if self._retrieves(turn) else turn
            text = "".join(words_of(turn.before))
            try:
                found = listed.get(index) or self._found(turn, text)
                turn = with_run(turn, text, found) if found else turn
            except UnclearError as error:
                turn = turn._replace(unclear=True)
                reason = error.args[0]
            if turn.run and not turn.run.documents:
                reason = "labels"
            count += len(turn.run.documents) if turn.run else 0
            if count > MAX_ALL_DOCUMENTS:
                return prompt, "too_many"
            turns.append(turn)
        return prompt._replace(turns=tuple(turns)), "" if count else reason

    def _retrieves(self, turn: Turn) -> bool:
        call = turn.call
        return call is not None and any(fnmatchcase(call.tool, name) for name in self._tools)

    def _found(self, turn: Turn, text: str) -> Found | None:
        if turn.role == "assistant" or turn.for_code:
            return None
        if turn.first_result is not None:
            return lists.search_results(text) if turn.retrieves else None
        if turn.role == "tool" and self._only_named and not turn.retrieves:
            return None
        if turn.role == "tool" and lists.is_json(text):  # in which tags would be escaped
            return lists.json_list(text) if turn.retrieves else None
        every = []
        for preset in self._presets:
            finder = preset.in_results if turn.retrieves and preset.in_results else preset.finder
            if found := finder(text):
                every.append(found._replace(after_template=preset.template_first))
        if len(every) > 1:
            raise UnclearError("ambiguous")
        return every[0] if every else None


def is_overlooked(turn: Turn) -> bool:
    """Tell whether the turn looks like passages, but is from a tool that was not named."""
    text = "".join(words_of(turn.before))
    if turn.call is None or turn.retrieves or turn.run or not lists.is_json(text):
        return False
    try:
        found = lists.json_list(text)
    except UnclearError:
        return False
    extents = found.extents if found else ()
    return sum(extent.text_end - extent.text > _PASSAGE for extent in extents) > 1

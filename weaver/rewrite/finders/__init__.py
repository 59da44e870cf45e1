"""The step that finds each turn's documents, and all that weaver knows of each application."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from weaver.errors import SettingsError
from weaver.excerpts import is_json
from weaver.formats.transcript import Transcript, Turn, words_of
from weaver.rewrite.finders import lists, records
from weaver.rewrite.finders.finder import (
    Finder,
    Found,
    Span,
    UnclearError,
    View,
    check_count,
    inner_view,
)
from weaver.rewrite.finders.runs import part_spans, with_run
from weaver.rewrite.finders.split import Split
from weaver.rewrite.finders.tags import Tags
from weaver.settings import ProxySettings

MAX_ALL_DOCUMENTS = 5000
"""In all the turns of a request."""
_PASSAGE = 200
"""Characters."""


class Description(NamedTuple):
    """Where an application has its documents, in the terms of --tag, --split and --tool."""

    tags: Sequence[str] = ()
    splits: Sequence[str] = ()
    tools: Sequence[str] = ()
    template_first: bool = False
    """Whether the text before the documents is always its own, and never the user's."""


_UNDER_RULE = r"(?:(?<=------\n\nID: )|(?<=------\n\n\nID: ))"
_RAGFLOW_CHAT = rf"ID: {_UNDER_RULE}(?P<label>\d{{1,9}})\n(?:├── .*+\n){{0,200}}+└── Content:\n"
_RAGFLOW_AGENT = rf"ID: (?<!.ID: )(?!{_UNDER_RULE})\d{{1,9}}\n(?:├── .*+\n){{1,200}}+└── Content:\n"
_ANYTHINGLLM = (
    r"\[CONTEXT (?P<label>\d{1,9})\]:\n"
    r"(?P<text>(?:[^\n\[]++|(?!\[CONTEXT \d|\n\[END CONTEXT \d)[\n\[])*+)"
    r"\n\[END CONTEXT (?P=label)\]"
)
PRESETS = {
    "open-webui": Description(
        tags=["context/source@id"],
        tools=["query_knowledge_files", "query_chat_files"],
        template_first=True,
    ),
    "ragflow": Description(splits=[_RAGFLOW_CHAT, _RAGFLOW_AGENT], tools=["search_my_dateset*"]),
    "anythingllm": Description(splits=[_ANYTHINGLLM]),
}


class _Described(NamedTuple):
    finder: Finder
    in_results: Finder
    """For the result of a tool that retrieves."""
    template_first: bool


def _finders(description: Description) -> Iterator[_Described]:
    """Where tools are named, a separator is for their results. Instructions have paragraphs too."""
    for tags in map(Tags, description.tags):
        yield _Described(tags, tags, description.template_first)
    for pattern in description.splits:
        in_messages = Split(pattern, may_separate=not description.tools)
        yield _Described(in_messages, Split(pattern, fill=True), description.template_first)


class Finders:
    """The finders that the settings name."""

    def __init__(self, settings: ProxySettings) -> None:
        names = dict.fromkeys(name.lower() for name in settings.preset or PRESETS)
        if unknown := names.keys() - {*PRESETS, "none"}:
            known = ", ".join(PRESETS)
            raise SettingsError(f"--preset should be {known} or none, not {min(unknown)}")
        descriptions = [PRESETS[name] for name in names if name != "none"]
        descriptions.append(Description(settings.tag, settings.split, settings.tool))
        self._finders = [finder for each in descriptions for finder in _finders(each)]
        self._tools = [tool for each in descriptions for tool in each.tools]
        self._only_named = bool(settings.tool)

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
                turn = self._with_run(turn, text, listed.get(index))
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

    def is_open(self, turn: Turn) -> bool:
        """Tell whether a turn's text may hold documents that have not been found."""
        if turn.run or turn.unclear or turn.listed or turn.first_result is not None:
            return False
        is_unnamed = turn.role == "tool" and self._only_named and not turn.retrieves
        return not (turn.role == "assistant" or turn.for_code or is_unnamed)

    def _with_run(self, turn: Turn, text: str, found: Found | None) -> Turn:
        view = View.of(text)
        if turn.listed:
            found = lists.json_list(text)
        elif turn.first_result is not None and turn.retrieves and not turn.for_code:
            found = lists.search_results(text)
        elif found is None and self.is_open(turn):
            inner = inner_view(text) if turn.retrieves else None
            if inner and (found := self._found(turn, inner.text, ())):
                view = inner
            else:
                found = self._found(turn, text, part_spans(turn))
        return with_run(turn, view, found) if found else turn

    def _found(self, turn: Turn, text: str, parts: Sequence[Span]) -> Found | None:
        if turn.role == "tool" and is_json(text):  # in which tags would be escaped
            return lists.any_list(text) if turn.retrieves else None
        every = []
        for each in self._finders:
            if found := (each.in_results if turn.retrieves else each.finder)(text):
                every.append(found._replace(after_template=each.template_first))
        if len(every) > 1:
            raise UnclearError("ambiguous")
        if every or not turn.retrieves:
            return every[0] if every else None
        return _by_structure(text, parts)


def _by_structure(text: str, parts: Sequence[Span]) -> Found | None:
    """Read a result that is mostly a list, or that has a text part for each document."""
    found = lists.any_list(text)
    if found and found.outer and found.outer[1] - found.outer[0] > len(text) / 2:
        return found
    check_count(len(parts))
    spans = records.passages([(start, end) for start, end in parts if text[start:end].strip()])
    if len(spans) < 2:
        return None
    return Found(records.with_labels(text, records.records(text, spans)))


def is_overlooked(turn: Turn) -> bool:
    """Tell whether the turn looks like passages, but is from a tool that was not named."""
    text = "".join(words_of(turn.before))
    if turn.call is None or turn.retrieves or turn.run or not is_json(text):
        return False
    try:
        found = lists.json_list(text)
    except UnclearError:
        return False
    extents = found.extents if found else ()
    return sum(extent.text_end - extent.text > _PASSAGE for extent in extents) > 1

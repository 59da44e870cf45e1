"""Single questions and chats, in the default prompts of LlamaIndex's query and chat engines."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from llama_index.core.chat_engine.context import DEFAULT_CONTEXT_TEMPLATE
from llama_index.core.prompts.chat_prompts import CHAT_TEXT_QA_PROMPT
from llama_index.core.schema import MetadataMode, TextNode

from eval.workload import by_article
from weaver.errors import WeaverError
from weaver.replay.readers import rows

Json = dict[str, Any]
TURNS = 6
LESSONS = 600
"""Requests from which `--auto` learns the layout."""


class Turn(NamedTuple):
    question: str
    context: str


Conversation = list[Turn]


class Traffic(NamedTuple):
    write: Callable[[Turn, list[Json]], list[Json]]
    """Takes a turn and the history before it, and gives the messages."""
    timed: list[Conversation]
    lessons: list[Conversation]
    """These share no passage with the timed ones."""


def query(turn: Turn, _history: list[Json]) -> list[Json]:
    prompt = CHAT_TEXT_QA_PROMPT.format_messages(context_str=turn.context, query_str=turn.question)
    return [{"role": each.role.value, "content": each.content} for each in prompt]


def chat(turn: Turn, history: list[Json]) -> list[Json]:
    system = {
        "role": "system",
        "content": DEFAULT_CONTEXT_TEMPLATE.format(context_str=turn.context),
    }
    return [system, *history, {"role": "user", "content": turn.question}]


class Source:
    """A folder with `trace.jsonl` and `corpus.jsonl`. Rows that have a `session` are chats."""

    def __init__(self, folder: Path, passages: int) -> None:
        self._folder = folder
        self._passages = passages
        self._texts = {row["id"]: row["text"] for _, row in rows(folder / "corpus.jsonl")}
        self._articles = by_article(folder / "trace.jsonl")
        self.has_chats = "session" in self._articles[0][0]

    def traffic(self, requests: int, articles: int, seed: int) -> Traffic:
        """The seed picks the articles that are asked about."""
        length = TURNS if self.has_chats else 1
        wanted = max(requests // length, 1)
        shuffled = random.Random(seed).sample(self._articles, len(self._articles))
        grouped = [_conversations(article, length) for article in shuffled]
        usable = [each for each in grouped if len(each) * articles >= wanted][:articles]
        if len(usable) < articles:
            raise WeaverError(f"{self._folder}: too few questions; raise --articles")
        timed = sorted((one for each in usable for one in each), key=_start)[:wanted]
        taken = self._chunks(row for each in timed for row in each)
        others = (one for each in grouped for one in each if taken.isdisjoint(self._chunks(one)))
        lessons = sorted(others, key=_start)[: LESSONS // length]
        write = chat if self.has_chats else query
        return Traffic(write, list(map(self._turns, timed)), list(map(self._turns, lessons)))

    def _chunks(self, asked: Iterable[Json]) -> set[str]:
        return {chunk for row in asked for chunk in row["chunks"][: self._passages]}

    def _turns(self, asked: list[Json]) -> Conversation:
        return [Turn(row["query"].strip(), self._context(row["chunks"])) for row in asked]

    def _context(self, chunks: list[str]) -> str:
        nodes = (
            TextNode(text=self._texts[name], metadata={"file_path": name.partition("#")[0] + ".md"})
            for name in chunks[: self._passages]
        )
        return "\n\n".join(node.get_content(MetadataMode.LLM) for node in nodes)


def _conversations(article: list[Json], length: int) -> list[list[Json]]:
    sessions: dict[object, list[Json]] = defaultdict(list)
    for row in article:
        sessions[row.get("session", row["place"])].append(row)
    return [each[:length] for each in sessions.values() if len(each) >= length]


def _start(conversation: list[Json]) -> int:
    return int(conversation[0]["place"])

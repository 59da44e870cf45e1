"""Follows chats by hashes alone, to tell what `append_only` would save on them."""

import secrets
from typing import NamedTuple

from weaver.core.cost import Cost
from weaver.formats.transcript import Transcript
from weaver.rewrite.appending import answer_before, chat_of, endings, last_line, user_turns
from weaver.rewrite.memory import Recent
from weaver.rewrite.text import tokens
from weaver.support.threads import ForkSafeLock

TURNS = 50
"""Follow-ups that one estimate covers."""
_POINTER_TOKENS = 12
_WORTH = 0.9
"""The share of today's cost under which it is worth telling."""


class Followed(NamedTuple):
    chat: bytes
    lengths: dict[int, int]
    """Of each document that the chat has had, by its hash."""


class Estimate(NamedTuple):
    saving: float
    growth: float


class Outlook:
    """It takes the engine to cache its answers, and never to evict a chat."""

    def __init__(self) -> None:
        self._chats = Recent[Followed](32_768)
        self._guard = ForkSafeLock()
        self._rows: list[tuple[float, float, float, float]] = []

    def see(self, came: Transcript) -> tuple[bytes, int, int]:
        """Return a name for the request's chat. For a follow-up, also return the tokens that
        `append_only` would compute, and those that it would add to the prompt.
        """
        chat = chat_of(came)
        if chat is None:
            return b"", 0, 0
        turns = chat.prompt.turns
        users = user_turns(turns[: chat.asked])
        last = None
        if users:
            line = last_line(turns[users[-1]])
            last = self._chats.get((_before(chat.prompt, users[-1]), hash(line)))
        lengths = {hash(each.text): tokens(each.text) for each in chat.run.documents}
        known = last.lengths if last else {}
        followed = Followed(last.chat if last else secrets.token_bytes(8), known | lengths)
        before = _before(chat.prompt, chat.asked)
        for line in endings(chat.words()):
            self._chats.put((before, hash(line)), followed)
        if last is None:
            return followed.chat, 0, 0
        new = sum(_POINTER_TOKENS if key in known else n for key, n in lengths.items())
        added = sum(known.values()) + new - sum(lengths.values())
        return followed.chat, new + tokens(chat.words()), added

    def estimate(
        self, total: int, cached: int, new: int, added: int, cost: Cost
    ) -> Estimate | None:
        """Take a follow-up as it was sent, and the figures of `see`. Every so many, return the
        estimate for them, if `append_only` would cost less.
        """
        with self._guard.lock:
            self._rows.append((total, total - cached, total + added, new))
            if len(self._rows) < TURNS:
                return None
            rows, self._rows = self._rows, []
        length, computed, longer, fewer = (
            sum(column) / TURNS for column in zip(*rows, strict=True)
        )
        if cost(longer, longer - fewer) > _WORTH * cost(length, length - computed):
            return None
        return Estimate(1 - fewer / computed, longer / length)


def _before(prompt: Transcript, asked: int) -> int:
    """Stands for the chat as far as that turn."""
    return hash((prompt.context, answer_before(prompt, asked)))

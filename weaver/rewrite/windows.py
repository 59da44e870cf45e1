"""How long a prompt may become, by the documents that weaver adds to it."""

import time

from weaver.formats.transcript import Json, Transcript, words_of
from weaver.formats.wire import WireFormat, reply_limits
from weaver.rewrite.memory import Recent
from weaver.rewrite.text import joined, tokens
from weaver.runtime import Runtime
from weaver.support.faults import logger

ASSUMED = 32_768
"""For a prompt, on a server that tells no window. One with less refuses it, and is remembered."""
TRUNCATED = 4096
"""Ollama's least default window. It drops what does not fit, and says nothing."""
_ANSWER = 512
"""The least room for a reply that has no limit."""
_SHORTER = 0.8
_SECONDS = 3600


class Windows:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._refused = Recent[tuple[int, float]]()  # a length, and until when it holds

    def room(self, wire: WireFormat, body: Json, came: Transcript) -> int:
        """Return the tokens that the prompt may have, so that its reply still fits."""
        window = wire.window(body) or self._window(wire)
        room = window - min(_reply(body, came), window) if window else ASSUMED
        refused, until = self._refused.get(came.context) or (0, 0)
        return int(min(room, refused) if time.monotonic() < until else room)

    def refused(self, came: Transcript, length: int) -> None:
        room = int(_SHORTER * length)
        self._refused.put(came.context, (room, time.monotonic() + _SECONDS))
        logger.warning(
            "The upstream refused a prompt to which weaver had added documents. For an hour, weaver"
            " lengthens none past %d tokens for that caller and model. Set window_tokens.",
            room,
        )

    def _window(self, wire: WireFormat) -> int | None:
        settings, server = self._runtime.settings, self._runtime.lookup.server
        if "window_tokens" in settings.model_fields_set:
            return settings.window_tokens
        return TRUNCATED if wire.name == "ollama" or (server and server.truncates) else None


def _reply(body: Json, came: Transcript) -> float:
    answers = (joined(words_of(turn.before)) for turn in came.turns if turn.role == "assistant")
    expected = max(_ANSWER, 1.5 * max(map(tokens, answers), default=0))
    return max(reply_limits(body), default=expected)

"""What the engine or the hosted API behind the rewriter allows, and under which terms it caches."""

import time
from urllib.parse import urlsplit

from weaver.formats.providers import SALTED
from weaver.formats.terms import HOSTS, shown, terms_of
from weaver.formats.transcript import Json, Transcript, words_of
from weaver.formats.turns import markers_in
from weaver.formats.wire import WireFormat, reply_limits
from weaver.rewrite.memory import Recent, Tally
from weaver.rewrite.text import joined, tokens
from weaver.runtime import Runtime
from weaver.support.faults import logger

ASSUMED = 32_768
"""For a prompt, on a server that tells no window. One with less refuses it, and is remembered."""
_TRUNCATED = 4096
"""Ollama's least default window. It drops what does not fit, and says nothing."""
_ANSWER = 512
"""The least room for a reply that has no limit."""
_SHORTER = 0.8
_SECONDS = 3600
_MODELS = 64
"""Names that are remarked on. A client may send any number."""
_MARKERS = (
    "weaver's order cannot help {model}, which caches only at markers or at the end of a message,"
    " and only the prompt builder writes markers. Its predictions do not hold for that model"
)
_SECOND = (
    "weaver plans for {model} with the terms of {engine}, though its own differ. Give each model"
    " a Middleware or a proxy of its own"
)


class Limits:
    """Where documents may stand, and how long a prompt may become. A refusal teaches it more."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._refused = Recent[tuple[int, float]]()  # a length, and until when it holds
        self._binding = Recent[bool]()  # contexts in which a signature has turned out to be bound

    def takes_salt(self) -> bool:
        if self._runtime.given.url:
            self._runtime.lookup.wake()
        return self._runtime.engine_kind in SALTED

    def caches_turns(self, wire: WireFormat) -> bool:
        """Some engines have reported that they cache nothing."""
        replicas = self._runtime.state.cluster.replicas
        return bool(wire.opening_tokens) and not all(each.feedback.silent for each in replicas)

    def may_move(self, wire: WireFormat, body: Json) -> bool:
        """A hosted API that caches at markers has none after moved documents."""
        return self.caches_turns(wire) and (self._is_recognised or not _has_markers(body))

    def binds(self, wire: WireFormat, body: Json, came: Transcript) -> bool:
        """Tell whether the provider may check what precedes a signature, as Claude does."""
        if "claude" in str(body.get("model")).lower() or self._binding.get(came.context):
            return True
        return not self._is_recognised and wire.binds(body)

    def found_binding(self, came: Transcript) -> None:
        self._binding.put(came.context, True)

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

    @property
    def _is_recognised(self) -> bool:
        """Whether the upstream is vLLM, SGLang or llama.cpp."""
        return self._runtime.lookup.server is not None and self._runtime.engine_kind != "server"

    def _window(self, wire: WireFormat) -> int | None:
        settings = self._runtime.settings
        server = self._runtime.lookup.server
        if "window_tokens" in settings.model_fields_set:
            return settings.window_tokens
        return _TRUNCATED if wire.name == "ollama" or (server and server.truncates) else None


class HostedTerms:
    """A cache model has one set of terms: those of the model in `engine`, or else of the first
    that a request names.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._seen = Tally()
        self._provider = runtime.given.terms.kind if runtime.given.terms else None
        self.sent_to(runtime.given.url or "")

    def sent_to(self, url: str) -> None:
        """A provider that `engine` does not name is known by its address."""
        self._provider = self._provider or HOSTS.get(urlsplit(url).hostname or "")

    def see(self, model: object) -> None:
        if self._provider is None or not isinstance(model, str) or not model.strip():
            return
        model = model[:200]
        if len(self._seen) >= _MODELS or self._seen.add(model) > 1:
            return
        if remark := self._follow(model):
            logger.warning("%s.", remark)

    def _follow(self, model: str) -> str | None:
        runtime = self._runtime
        terms = terms_of(f"{self._provider}:{model}")
        if terms is not None and terms.kind == "openai" and not terms.listed:
            terms = terms_of(f"openai-auto:{model}")  # as no markers are written here
        assert terms is not None
        if terms.rules.markers:
            return _MARKERS.format(model=shown(model))
        wanted = runtime.given.but(engine=f"{terms.kind}:{terms.model}")
        if not (runtime.settings.terms and runtime.settings.terms.model):
            runtime.follow(wanted)
        if runtime.settings.rules != wanted.rules:
            return _SECOND.format(model=shown(model), engine=shown(runtime.settings.engine))
        return wanted.doubt


def tells_of_binding(refusal: bytes) -> bool:
    return b"prefix_mismatch_behavior" in refusal or b"bound to a different conversation" in refusal


def _has_markers(body: Json) -> bool:
    return any(any(markers_in(each)) for each in ([body], *body.values()))


def _reply(body: Json, came: Transcript) -> float:
    answers = (joined(words_of(turn.before)) for turn in came.turns if turn.role == "assistant")
    expected = max(_ANSWER, 1.5 * max(map(tokens, answers), default=0))
    return max(reply_limits(body), default=expected)

"""From retrieved or preloaded items to a streamed answer: plan, prompt, engine, report."""

import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weaver.api import Weaver, runtime_of
from weaver.engines.protocol import Engine, EngineError, Usage
from weaver.formats.terms import PROVIDERS
from weaver.inputs.tokens import estimate
from weaver.planner.excerpts import Trim
from weaver.prompt import Prompt, PromptBuilder
from weaver.settings import Settings, endpoints, load

_QUESTION_TOKENS = 128
_READY = "Ready?"


@dataclass(frozen=True, slots=True)
class Answer:
    text: str
    prompt: Prompt[Any]
    usage: Usage
    seconds: float  # to the end of the answer


class _Uncut(PromptBuilder):
    """Sends every item whole, whatever `excerpt` and `keep` say."""

    def _trim(self, ranks: Sequence[int]) -> Trim:
        return Trim(given={}, ranks=[0] * len(ranks))


class Answerer:
    """An engine and the Weaver that follows its cache, whose shape is taken from the engine."""

    def __init__(self, engine: Engine, max_tokens: int, /, **settings: Any) -> None:
        known: dict[str, Any] = {n: getattr(engine, n) for n in ("cache_tokens", "block_size")}
        own = load(Settings, settings.get("config"), settings)
        known |= {n: told for n, told in engine.layers.items() if n not in own.model_fields_set}
        if engine.window:
            known["window_tokens"] = own.informed(None, None, engine.window).window_tokens
        link: dict[str, Any] = {"engine": "", "kv_events": "", "replicas": ()}
        link["tokenizer"] = engine.count
        if engine.kind in PROVIDERS:
            link |= {"engine": f"{engine.kind}:{engine.model}", "tokenizer": estimate}
            del known["block_size"]  # which would replace one that is set
        elif len(endpoints(own.kv_events)) == 1 and engine.url:  # of several, any could be its own
            link |= {"engine": engine.url, "kv_events": own.kv_events, "replicas": 1}
        self.weaver = Weaver(**(known | settings | link))
        runtime_of(self.weaver).engine_kind = engine.kind
        self._engine = engine
        self._max_tokens = max_tokens
        expected = min(max_tokens, 64)
        self._builder = PromptBuilder(self.weaver, answer_tokens=expected)
        self._uncut = _Uncut(self.weaver, answer_tokens=expected)
        # A bridge leaves room for the longest answer, and for a template that is longer than usual.
        self._room = engine.window and max(engine.window - (max_tokens - expected) - 64, 0)

    def answer(
        self,
        items: Iterable[Any],
        question: str,
        *,
        scope: Hashable = None,
        on_text: Callable[[str], object] = lambda _: None,
        max_tokens: int | None = None,
        allow: bool = True,
        whole: bool = False,
    ) -> Answer:
        """Bridge if the settings say so: whoever asks may read all that the scope retrieved."""
        builder = self._uncut if whole else self._builder
        prompt = builder.build(items, question, scope=scope, max_tokens=self._room, allow=allow)
        salt = self.weaver.cache_salt(scope)
        start = time.perf_counter()
        limit = max_tokens or self._max_tokens
        events = self._engine.stream(prompt.messages, max_tokens=limit, cache_salt=salt)
        pieces: list[str] = []
        self.weaver.record(prompt.plan)
        try:
            with closing(events):
                for event in events:
                    if isinstance(event, Usage):
                        usage = event
                    else:
                        pieces.append(event)
                        on_text(event)
        except EngineError:
            if not pieces:  # else the prompt was computed, and is cached
                self.weaver.cancel(prompt.plan)
            raise
        self.weaver.observe(prompt.plan, usage.cached_tokens)
        return Answer("".join(pieces), prompt, usage, time.perf_counter() - start)


class Preloaded(Answerer):
    """Answers every question from all of the passages, which stay in their order."""

    def __init__(self, engine: Engine, max_tokens: int, /, **settings: Any) -> None:
        fixed = {"policy": "retrieval", "pin": 0, "bridge": 0}
        super().__init__(engine, max_tokens, **settings | fixed)
        self._builder = self._uncut

    def load(
        self, passages: Sequence[Any], scope: Hashable = None, file: Path | None = None
    ) -> None:
        """Compute the passages' KV now. Only the embedded engine can keep it in a `file`."""
        engine = self._engine
        prompt = self._builder.build(passages, _READY, scope=scope)
        size = sum(engine.count(message["content"]) for message in prompt.messages)
        preload = getattr(engine, "preload", None)
        limits = {"window": engine.window, "cache": None if preload else engine.cache_tokens}
        for name, limit in limits.items():
            if limit and size + _QUESTION_TOKENS + self._max_tokens > limit:
                raise EngineError(
                    f"the corpus has {size:,} tokens, which leaves no room to ask and answer in the"
                    f" {name} of {limit:,}; use --mode hybrid or rag"
                )
        if preload is not None:
            preload(prompt.messages, self.weaver.cache_salt(scope), file)
            self.weaver.record(prompt.plan)
        else:
            self.answer(passages, _READY, scope=scope, max_tokens=1)


def warm(answerer: Answerer, packs: Sequence[Sequence[Any]], scope: Hashable = None) -> None:
    """Send each pack as a prompt. The most useful goes last, and so is the last to be evicted."""
    for pack in reversed(packs):
        answerer.answer(pack, _READY, scope=scope, max_tokens=1, allow=False, whole=True)

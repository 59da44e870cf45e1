"""Weaver: a scheduler, built from the settings."""

import os
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from weaver.core.policies import PolicyName
from weaver.errors import SettingsError
from weaver.inputs import tokens
from weaver.inputs.items import Reader
from weaver.offline import Offline
from weaver.settings import Settings, load
from weaver.store import open_store
from weaver.store.keys import SharedKeys
from weaver.support.faults import Faults
from weaver.telemetry.trace import TraceFile

if TYPE_CHECKING:
    from weaver.engines.link import Link
    from weaver.engines.server import Server


class Weaver(Offline):
    """Orders retrieved chunks so that a prompt starts with what the engine already holds.

    Make one for each engine and keep it: it learns from the requests that pass through it. It is
    safe to share between threads and tasks. A setting left as None comes from its WEAVER_*
    variable, then from the TOML file `config`, then from the default given below.

    Args:
        engine: A server's URL, which is asked for its tokenizer and the shape of its cache; or
            "anthropic", "anthropic-1h", "openai", "openai-auto", "gemini" or "deepseek".
        kv_events: The ZeroMQ endpoint of that vLLM's KV events. With a leading @ it is bound.
        kv_replay: The endpoint from which it replays them.
        store: A Valkey or Redis URL, through which workers share what they know; or a file's
            path, in which one worker keeps it.
        replicas: The names of the engine's replicas, or their number. Each plan then names one.
        cache_tokens: The size of the engine's KV cache (400,000).
        block_size: The tokens in one of its blocks (16).
        head_tokens: The shared tokens before the chunks (64).
        tail_tokens: The tokens after them, question and answer (48).
        policy: "best", "greedy", "oracle", "sorted" or "retrieval" ("best").
        pin: How many top-ranked chunks stay last, next to the question (0).
        bridge: Tokens of cached chunks that `best` may add for each retrieved token (0).
        window_tokens: The model's context window, which a bridge never takes a prompt past (8,192).
        max_age: The seconds since it was last retrieved for which a chunk may be added (3,600).
        attention_tokens: The length of prompt at which a token costs twice as much to compute.
        cached_price: The cost of a cached token, where a computed one costs 1 (0.1).
        decode_price: What each token of the answer costs for each token of the prompt (0).
        answer_tokens: The expected length of an answer, for that price (32).
        write_price: What a hosted API charges to cache a token, where a plain one costs 1.
        min_cached_tokens: The shortest prefix that it caches.
        cache_seconds: For how long it holds a prefix that is not used.
        tokenizer: A tokenizer's name or path, or a function from a text to its tokens or their
            count. Without one, lengths are estimated.
        text: A function from an item to the text that it puts in the prompt.
        salt_key: The secret behind `cache_salt` (random).
        shadow: Whether to leave every order as the retriever gave it (False).
        trace: A file to which each request is appended, for `weaver replay`.
        trace_text: Whether that file gets the chunks' text, beside their hashes (False).
        config: The path of a TOML file of settings (WEAVER_CONFIG).
    """

    def __init__(
        self,
        *,
        engine: str | None = None,
        kv_events: str | None = None,
        kv_replay: str | None = None,
        store: str | os.PathLike[str] | None = None,
        replicas: Sequence[str] | int | None = None,
        cache_tokens: int | None = None,
        block_size: int | None = None,
        head_tokens: int | None = None,
        tail_tokens: int | None = None,
        policy: PolicyName | None = None,
        pin: int | None = None,
        bridge: float | None = None,
        window_tokens: int | None = None,
        max_age: float | None = None,
        attention_tokens: int | None = None,
        cached_price: float | None = None,
        decode_price: float | None = None,
        answer_tokens: int | None = None,
        write_price: float | None = None,
        min_cached_tokens: int | None = None,
        cache_seconds: float | None = None,
        tokenizer: str | os.PathLike[str] | Callable[[str], Any] | None = None,
        text: Callable[[Any], str] | None = None,
        salt_key: str | None = None,
        shadow: bool | None = None,
        trace: str | os.PathLike[str] | None = None,
        trace_text: bool | None = None,
        config: str | os.PathLike[str] | None = None,
    ) -> None:
        given = locals()
        arguments = {name: given.get(name) for name in Settings.model_fields}
        if text is not None and not callable(text):
            raise SettingsError("text: it should be a function from an item to its text")
        settings = self._given = load(Settings, config, arguments)
        if settings.shadow:
            settings = settings.model_copy(update={"policy": "retrieval", "pin": 0})
        if settings.kv_events and not settings.url:
            raise SettingsError("kv_events: it needs the URL of that vLLM server in `engine`")
        if settings.kv_events and len(settings.replicas) > 1:
            raise SettingsError("kv_events: it follows one engine, not several replicas")
        recorder = None
        if settings.trace is not None:
            counted = settings.tokenizer is not None or settings.url is not None
            recorder = TraceFile(settings.trace, settings.trace_text, settings.key, counted)
        count = tokens.counter(settings.tokenizer)
        faults, remembered = Faults(), settings.remembered
        self._link: Link | None = None
        if settings.url:
            from weaver.engines import link  # here, since it loads httpx

            self._link = link.Link(settings, faults)
            count = count if settings.tokenizer else self._link.count
            if server := self._link.server:
                remembered = settings.informed(server.cache_tokens, None, None).remembered
        reader = Reader(
            count, text, remembered, SharedKeys(settings.key) if settings.store else None
        )
        super().__init__(settings, reader, recorder, faults)
        if self._link is not None:
            if self._link.server is not None:
                self._adopt(self._link.server)
            self._feed, self._link.owner = self._link, weakref.ref(self)
            weakref.finalize(self, self._link.stop)
            self._link.wake()
        if settings.store:
            self._store = open_store(self._settings, faults, reader.keys.text(""))
            weakref.finalize(self, self._store.close)
            self._store.join(weakref.ref(self))

    def close(self) -> None:
        """Let go of the engine's server and of the store, which first gets what is waiting."""
        if self._store is not None:
            self._store.close()
        if self._link is not None:
            self._link.close()

    def _adopt(self, server: "Server") -> None:
        settings = self._settings.informed(server.cache_tokens, server.block_size, server.window)
        with self._guard.lock:
            self._settings, self._kind = settings, server.kind
            self._exact |= server.kind != "server" and settings.tokenizer is None
            self._start_afresh()
        if self._store is not None:
            self._store.rewind()

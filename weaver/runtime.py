"""Builds a Weaver's parts from its settings, and ends their threads."""

import secrets
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from weaver.engines.kv_listener import AUTO, KvEvents
from weaver.engines.lookup import ServerLookup
from weaver.errors import SettingsError, check_count
from weaver.inputs import tokens
from weaver.inputs.items import Frame, Reader
from weaver.inputs.keys import Keys, SharedKeys, salt_of
from weaver.planner.aside import Schedule
from weaver.planner.items import ItemPlanner
from weaver.planner.listener import Listener
from weaver.planner.planner import Planner
from weaver.settings import Settings
from weaver.store import Sharing, open_store
from weaver.support.faults import Faults, logger
from weaver.telemetry.baseline import Baseline
from weaver.telemetry.hints import Hints
from weaver.telemetry.reports import Reports
from weaver.telemetry.spans import Spans
from weaver.telemetry.totals import Experiment, Totals
from weaver.telemetry.trace import TraceFile


class Runtime:
    """What weaver's own modules use of a Weaver. No part refers back to it, so that a Weaver
    which is dropped ends its threads at once.
    """

    engine_kind: str

    def __init__(
        self, given: Settings, text: Callable[[Any], str] | None = None, routes: bool = False
    ) -> None:
        if given.kv_events and not given.url:
            raise SettingsError("kv_events: it needs the URL of that vLLM server in `engine`")
        if given.kv_events == AUTO and given.kv_replay:
            raise SettingsError("kv_replay: with kv_events=auto, the engine tells that")
        count = tokens.counter(given.tokenizer)
        self.given = given
        self.faults = Faults()
        self.lookup = ServerLookup(given, self.faults, self._server_found, routes)
        settings = self._adopt_server()
        if given.url and not given.tokenizer:
            count = self.lookup.count
        keys = SharedKeys(given.key) if given.store else Keys()
        self.reader = Reader(count, text, settings.remembered, keys)
        self.planner = Planner(settings, self.faults)
        self.state = self.planner.state
        self.store = store = open_store(settings, self.faults)
        schedule = Schedule(given) if given.holdout or given.off_file else None
        self.items = ItemPlanner(
            self.planner, self.reader, self.faults, lambda: store.current, schedule
        )
        self.baseline = Baseline(self.state) if given.baseline or given.holdout else None
        self.trace = TraceFile(settings, self.faults) if settings.trace else None
        self._plain_frame = Frame(None, None, given.head_tokens, given.tail_tokens)
        self._salt_key = given.key or secrets.token_bytes(32)
        self._lone_salt = bool(given.store) and not given.key  # until that has been logged
        weakref.finalize(self, _close, self.state.listeners, wait=False)
        self.state.listeners += filter(None, (make(self) for make in LISTENERS))
        for listener in self.state.listeners:
            listener.wake()

    @property
    def settings(self) -> Settings:
        """Those that were given, and what the server has told since."""
        return self.state.settings

    def frame(self, scope: Hashable, prefix: Hashable, head: Any = None, tail: Any = None) -> Frame:
        if scope is prefix is head is tail is None:
            return self._plain_frame
        head = self.given.head_tokens if head is None else check_count("head_tokens", head)
        tail = self.given.tail_tokens if tail is None else check_count("tail_tokens", tail)
        return Frame(scope, prefix, head, tail)

    def cache_salt(self, scope: Hashable) -> str | None:
        if scope is not None and self._lone_salt:
            self._lone_salt = False
            logger.warning(
                "weaver has a store but no salt_key, so the engine shares no scope's cache between"
                " workers or across a restart. Give them all one WEAVER_SALT_KEY."
            )
        return None if scope is None else salt_of(self._salt_key, scope)

    def follow(self, given: Settings) -> None:
        """Start afresh with the terms of the hosted model that `given` names."""
        self.given = given
        kind = self.engine_kind
        self._server_found()
        self.engine_kind = kind

    def close(self) -> None:
        _close(self.state.listeners, wait=True)

    def _adopt_server(self) -> Settings:
        """Take in what is known of the engine. Return the settings to plan with."""
        given = self.given
        server = self.lookup.server
        assumed = "server" if given.url else given.engine.partition(":")[0] or "vllm"
        self.engine_kind = server.kind if server else assumed
        """It decides the form of a prompt."""
        told = server is not None and server.kind != "server" and given.tokenizer is None
        self.counts_exactly = told or given.tokenizer not in (None, tokens.estimate)
        """Whether lengths come from a tokenizer."""
        if server is None:
            return given
        settings = given.but(replicas=self.lookup.replicas)
        sizes = server.cache_tokens, server.block_size, server.window
        return settings.informed(*sizes, **server.layers)

    def _server_found(self) -> None:
        self.state.change(self.state.start_afresh, self._adopt_server())
        self.store.rewind()


LISTENERS: list[Callable[[Runtime], Listener | None]] = [
    lambda run: Totals(),
    lambda run: Hints(),
    lambda run: Reports(),
    lambda run: run.baseline,  # before the two that read its figures
    lambda run: Experiment(run.settings) if run.settings.holdout else None,
    lambda run: Spans(),
    lambda run: run.lookup if run.settings.url else None,
    lambda run: run.trace,
    lambda run: KvEvents(run.lookup, run.state, run.faults) if run.settings.kv_events else None,
    lambda run: Sharing(run.store, run.state) if run.settings.store else None,
]


def _close(listeners: list[Listener], wait: bool) -> None:
    for listener in reversed(listeners):
        listener.close(wait)

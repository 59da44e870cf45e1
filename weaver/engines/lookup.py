"""Finds the server that the `engine` setting names: at once, or in the background."""

import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from weaver.engines import layers
from weaver.engines.layers import Group
from weaver.engines.protocol import EngineError
from weaver.inputs.tokens import Guess, estimate
from weaver.planner.listener import Listener
from weaver.settings import Settings
from weaver.support.faults import Faults
from weaver.support.threads import Worker

if TYPE_CHECKING:
    from weaver.engines.server import Server

RETRY = 3.0
"""Seconds between tries at a server or an endpoint."""


class ServerLookup(Listener):
    """It is a listener only so that it is woken and closed with the others."""

    def __init__(
        self, settings: Settings, faults: Faults, found_later: Callable[[], None], routes: bool
    ) -> None:
        self.settings = settings
        self._faults = faults
        self.routes = routes
        self._found_later = weakref.WeakMethod(found_later)  # the thread must not keep it alive
        self.worker = Worker(self._retry)
        self.server: Server | None = None
        if settings.url:
            self._connect()

    @property
    def routed_ranks(self) -> int:
        """Into how many replicas each server is split. In shadow mode, vLLM goes on choosing."""
        server = self.server
        return server.ranks if server and self.routes and not self.settings.shadow else 1

    @property
    def replicas(self) -> tuple[str, ...]:
        """Name each rank of each server. A server with only one keeps its URL as its name."""
        urls = self.settings.replicas
        ranks = self.routed_ranks
        return tuple(f"{url}#{n}" if ranks > 1 else url for url in urls for n in range(ranks))

    def count(self, text: str) -> int:
        return Guess(estimate(text)) if self.server is None else self.server.count(text)

    def saw(self, groups: Iterable[Group]) -> None:
        """Start afresh if KV events show other layers than were assumed."""
        if (server := self.server) is None:
            return
        assumed = self.settings.informed(None, None, None, **server.layers)
        server.layers = {**server.layers, **layers.from_groups(groups)}
        shown = self.settings.informed(None, None, None, **server.layers)
        if dict(shown) != dict(assumed) and (found_later := self._found_later()) is not None:
            found_later()

    def wake(self) -> None:
        if self.server is None:
            self.worker.wake()

    def close(self, wait: bool) -> None:
        self.worker.stop(None if wait else 0)
        if wait and (server := self.server) is not None:
            self.server = None
            server.close()

    def _retry(self) -> None:
        while self.server is None and self.worker.rest(RETRY):
            self._connect()
        if self.server is not None and (found_later := self._found_later()) is not None:
            found_later()

    def _connect(self) -> None:
        from weaver.engines.discovery import discover  # here, since it loads httpx

        faults = self._faults
        try:
            server = discover(self.settings.engine, load=False)
        except EngineError as error:
            if final := error.status in (401, 403, 404, 405):  # no later try would do better
                self.worker.stop()
            faults.note(
                "keeps its settings" + " until the engine answers" * (not final), str(error)
            )
            return
        server.on_guess = lambda error: faults.note("estimates lengths", untokenized(error))
        told = {"block_size": server.block_size, "cache_tokens": server.cache_tokens}
        unknown = [n for n in told if not (told[n] or n in self.settings.model_fields_set)]
        if unknown and server.kind != "server":
            cause = f"{server.title} did not tell its {' or '.join(unknown)}; set that"
            faults.note("keeps its defaults", cause)
        if server.ranks > 1 and (self.settings.shadow or not self.settings.replicas):
            cause = f"the engine has {server.ranks} data-parallel ranks, each with its own"
            advice = (
                f"; `weaver serve` routes to them, and so can you, with replicas={server.ranks}"
            )
            faults.note("predicts for one cache", cause + advice * (not self.settings.shadow))
        own = self.settings.informed(None, None, None, **server.layers)
        unsure = "sliding_window" not in own.model_fields_set and not own.kv_events
        if own.layers == "sliding" and unsure:
            cause = "set sliding_window and layer_ratio from the model's config, or use kv_events"
            faults.note(f"takes the sliding window to be {own.sliding_window} tokens", cause)
        self.server = server


def untokenized(error: EngineError) -> str:
    """The server's own words may quote the text."""
    cause = f"it replied {error.status}" if error.status else "it gave no reply"
    return f"the engine did not tokenize a text; {cause}"

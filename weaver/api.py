"""`Weaver`: the public face of a runtime."""

import math
import os
from collections.abc import Callable, Hashable, ItemsView, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, TypeVar

from weaver.core.changes import Restarted
from weaver.core.policies import PolicyName
from weaver.errors import SettingsError, check_count
from weaver.inputs.items import as_list, erasures
from weaver.planner.plan import Plan, items_to_send
from weaver.planner.stats import Stats
from weaver.runtime import Runtime
from weaver.settings import Settings, load
from weaver.support.faults import logger
from weaver.telemetry import collector

T = TypeVar("T")


class Weaver:
    """Orders retrieved chunks so that a prompt starts with what the engine already holds.

    Make one for each engine and keep it: it learns from the requests that pass through it. It is
    safe to share between threads and tasks.

    `text` is a function from an item to the text that it puts in the prompt. The other arguments
    are settings, which docs/reference/settings.md describes. One that is left as None comes from
    its WEAVER_* variable, then from the TOML file `config`, then from its default.
    """

    _routes = False  # whether its replicas are servers' URLs, to whose ranks it sends the prompts

    def __init__(
        self,
        *,
        engine: str | None = None,
        kv_events: str | Sequence[str] | None = None,
        kv_replay: str | Sequence[str] | None = None,
        store: str | os.PathLike[str] | None = None,
        replicas: Sequence[str] | int | None = None,
        cache_tokens: int | None = None,
        block_size: int | None = None,
        layers: Literal["full", "sliding", "mamba"] | None = None,
        sliding_window: int | None = None,
        layer_ratio: int | None = None,
        retention: int | Literal["all"] | None = None,
        offload_tokens: int | None = None,
        head_tokens: int | None = None,
        tail_tokens: int | None = None,
        policy: PolicyName | None = None,
        pin: int | None = None,
        bridge: float | None = None,
        keep: int | None = None,
        excerpt: float | Literal["auto"] | None = None,
        whole: int | None = None,
        scorer: str | os.PathLike[str] | Callable[..., Any] | None = None,
        window_tokens: int | None = None,
        max_age: float | None = None,
        attention_tokens: int | None = None,
        cached_price: float | None = None,
        decode_price: float | None = None,
        answer_tokens: int | None = None,
        write_price: float | None = None,
        min_cached_tokens: int | None = None,
        cache_seconds: float | None = None,
        write_seconds: float | None = None,
        tokenizer: str | os.PathLike[str] | Callable[[str], Any] | None = None,
        text: Callable[[Any], str] | None = None,
        salt_key: str | None = None,
        shadow: bool | None = None,
        baseline: bool | None = None,
        holdout: float | None = None,
        holdout_seconds: float | None = None,
        off_file: str | os.PathLike[str] | None = None,
        trace: str | os.PathLike[str] | None = None,
        trace_text: bool | None = None,
        config: str | os.PathLike[str] | None = None,
    ) -> None:
        given = locals()
        if text is not None and not callable(text):
            raise SettingsError("text: it should be a function from an item to its text")
        self._runtime = Runtime(load(Settings, config, given), text, self._routes)
        if doubt := self._runtime.given.doubt:
            logger.warning("%s.", doubt)

    def plan(
        self,
        items: Iterable[T],
        *,
        query: str | None = None,
        scope: Hashable = None,
        prefix: Hashable = None,
        head_tokens: int | None = None,
        tail_tokens: int | None = None,
        max_tokens: int | None = None,
        allow: Callable[[T], bool] | bool | None = None,
    ) -> Plan[T]:
        """Choose an order for `items`, given best first. Nothing is recorded.

        Prompts share tokens only within one `scope`, a trust boundary, and one `prefix`, which
        stands for all that precedes the chunks. With `bridge` set, weaver may add cached chunks
        for which `allow` returns True, while the whole prompt stays within `max_tokens`.
        `allow=True` says that all in the scope may read everything. With `excerpt` set, chunks are
        cut to the passages that suit `query`, and `plan.texts` has what to send.
        """
        frame = self._runtime.frame(scope, prefix, head_tokens, tail_tokens)
        plan = self._runtime.items.plan
        return plan(items, frame, allow=allow, max_tokens=max_tokens, query=query)

    def reorder(
        self,
        items: Iterable[T],
        *,
        query: str | None = None,
        scope: Hashable = None,
        prefix: Hashable = None,
        head_tokens: int | None = None,
        tail_tokens: int | None = None,
        max_tokens: int | None = None,
        allow: Callable[[T], bool] | bool | None = None,
    ) -> list[T]:
        """Plan and record in one step, and return the items in prompt order.

        An item that is cut to an excerpt comes back as a shortened copy.
        """
        frame = self._runtime.frame(scope, prefix, head_tokens, tail_tokens)
        plan = self._runtime.items.plan(
            items, frame, record=True, allow=allow, max_tokens=max_tokens, query=query, cut="copies"
        )
        return items_to_send(plan)

    def record(self, plan: Plan[Any]) -> None:
        """Note that the plan's prompt is being sent. A second call changes nothing."""
        self._runtime.items.record(plan)

    def observe(
        self, plan: Plan[Any], cached_tokens: Any, *, first_token_seconds: float | None = None
    ) -> None:
        """Correct the cache model from the cached tokens that the engine reported for a plan.

        Give their number, None for unknown, or the engine's reply, which is searched for it.
        A holdout also keeps the prompt's length from a reply, and the time to its first token.
        """
        seconds = first_token_seconds
        if not (seconds is None or (isinstance(seconds, Real) and 0 <= seconds < math.inf)):
            raise SettingsError(f"first_token_seconds should be 0 or more, not {seconds!r}")
        self._runtime.items.observe(plan, cached_tokens, seconds)

    def cancel(self, plan: Plan[Any]) -> None:
        """Take back a recorded plan whose prompt never reached the engine."""
        self._runtime.items.cancel(plan)

    def forget(self, item: Any = None, *, id: object = None, scope: Hashable = None) -> None:
        """Forget an edited or withdrawn item, and every text served under its id or under `id`.

        Either can be a list. `scope` narrows that to one scope, and alone forgets all of it.
        """
        if item is None and id is None and scope is None:
            raise TypeError("forget needs an item, id= or scope=")
        self._runtime.planner.forget(*erasures(self._runtime.reader, item, id, scope))

    def plan_batch(
        self,
        requests: Mapping[Any, Iterable[T]] | Iterable[Iterable[T]],
        *,
        scope: Hashable = None,
        prefix: Hashable = None,
        head_tokens: int | None = None,
        tail_tokens: int | None = None,
    ) -> dict[Any, Plan[T]]:
        """Plan many requests that are known in advance, for an engine whose cache starts empty.

        `requests` maps your own keys to ranked items; in a list, the keys are the indexes. The
        result maps the same keys to plans, in the order to serve them. Nothing is recorded.
        """
        from weaver.planner.batch import plan_batch  # here, since it loads numpy

        frame = self._runtime.frame(scope, prefix, head_tokens, tail_tokens)
        requests = dict(requests) if isinstance(requests, ItemsView) else requests
        pairs = requests.items() if isinstance(requests, Mapping) else enumerate(as_list(requests))
        return plan_batch(self._runtime.items, {key: as_list(some) for key, some in pairs}, frame)

    def choose_packs(self, requests: Iterable[Iterable[T]], *, tokens: int) -> list[list[T]]:
        """Choose packs of popular, related items, `tokens` long in all, from one scope's requests.

        Send each pack as a prompt, and later requests can bridge into it. Nothing is recorded.
        """
        from weaver.planner.batch import choose_packs

        budget = check_count("tokens", tokens)
        return choose_packs(self._runtime.items, [*map(as_list, as_list(requests))], budget)

    def set_replica(self, name: str, *, up: bool = True, restarted: bool = False) -> None:
        """Say whether a replica takes requests, and whether it has lost its cache."""
        names = self._runtime.settings.replicas
        planner = self._runtime.planner
        if name not in names:
            raise SettingsError(f"{name!r} is not one of the replicas")
        with planner.state.guard.lock:
            planner.state.cluster.router.set_up(index := names.index(name), up)
        if restarted:
            planner.forget(Restarted(planner.state.cluster.shared_names[index]))

    def cache_salt(self, scope: Hashable) -> str | None:
        """Return the `cache_salt` to send with a scope's prompts, or None for no scope.

        Without it, the engine shares its cache between scopes, and one tenant can tell from
        response times what another has sent.
        """
        return self._runtime.cache_salt(scope)

    def stats(self) -> Stats:
        """Return the totals so far."""
        return self._runtime.state.stats()

    def collector(self) -> Any:
        """Return the totals as metrics, for `prometheus_client.REGISTRY.register`."""
        return collector(self.stats)

    def close(self) -> None:
        """Let go of the engine's server and of the store, which first gets what is waiting."""
        self._runtime.close()


def runtime_of(weaver: Weaver) -> Runtime:
    """For weaver's own modules. It is no method, so that it does not become public."""
    return weaver._runtime  # noqa: SLF001

"""Plans for requests that are known in advance: a whole batch, or packs to preload."""

from collections.abc import Hashable, ItemsView, Iterable, Mapping
from typing import Any, TypeVar, overload

from weaver.core.request import Request
from weaver.inputs.items import as_list
from weaver.planner.plan import Plan, Ticket
from weaver.scheduler import Scheduler, check_count

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class Offline(Scheduler):
    @overload
    def plan_batch(
        self,
        requests: Mapping[K, Iterable[T]],
        *,
        scope: Hashable = None,
        prefix: Hashable = None,
        head_tokens: int | None = None,
        tail_tokens: int | None = None,
    ) -> dict[K, Plan[T]]: ...

    @overload
    def plan_batch(
        self,
        requests: Iterable[Iterable[T]],
        *,
        scope: Hashable = None,
        prefix: Hashable = None,
        head_tokens: int | None = None,
        tail_tokens: int | None = None,
    ) -> dict[int, Plan[T]]: ...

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
        from weaver.core.batch import plan_batch  # here, since it loads numpy

        settings, (head, tail) = self._settings, self._ends(head_tokens, tail_tokens)
        requests = dict(requests) if isinstance(requests, ItemsView) else requests
        pairs = requests.items() if isinstance(requests, Mapping) else enumerate(as_list(requests))
        ranked = {key: as_list(items) for key, items in pairs}
        erased, keys, readable, plans = self._erased, [], [], {}
        for key, items in ranked.items():
            self._see(items, scope)
            try:
                context = self._reader.keys.context(scope, prefix)
                readable.append(Request(context, *self._reader.read(items), head, tail))
                keys.append(key)
            except Exception as error:
                plans[key] = self._fall_back(items, error)
        try:
            names, plain = settings.replicas, settings.model_copy(update={"policy": "retrieval"})
            caches = [plain.new_policy() for _ in range(len(names) or 1)]
            for place, (index, order) in enumerate(
                plan_batch(readable, settings.pin, settings.policy)
            ):
                cache = caches[replica := place * len(caches) // len(readable)]  # equal stretches
                request, items = cache.marked(readable[index], order), ranked[keys[index]]
                ticket = Ticket(
                    request, order, erased, self._describe(request, scope, prefix), replica
                )
                name = names[replica] if names else None
                cached = cache.predict(request, order)
                cache.record(request, order)
                plans[keys[index]] = Plan(
                    [items[r] for r in order], list(order), cached, replica=name, _ticket=ticket
                )
        except Exception as error:
            plans |= {key: self._fall_back(ranked[key], error) for key in keys}
        return {key: plans[key] for key in ranked} if settings.shadow else plans

    def choose_packs(self, requests: Iterable[Iterable[T]], *, tokens: int) -> list[list[T]]:
        """Choose packs of popular, related items, `tokens` long in all, from one scope's requests.

        Send each pack as a prompt, and later requests can bridge into it. Nothing is recorded.
        """
        from weaver.core import overlap, packs  # here, since they load numpy

        settings, budget = self._settings, check_count("tokens", tokens)
        numbering, items, sets = overlap.Numbering(), dict[int, T](), []
        for ranked in map(as_list, as_list(requests)):
            try:
                keys, lengths, *_ = self._reader.read(ranked)
            except Exception as error:
                self._faults.note("left a request out of the packs", error)
                continue
            ranks = {key: rank for rank, key in enumerate(keys)}
            sets.append(numbers := numbering(None, ranks, (lengths[r] for r in ranks.values())))
            items |= zip(numbers, (ranked[rank] for rank in ranks.values()), strict=True)
        usual = sum(numbering.weights[n] for some in sets for n in some) // max(len(sets), 1)
        room = settings.window_tokens - settings.head_tokens - settings.tail_tokens - usual // 2
        size = int(min(room, (settings.bridge + 1) * usual))  # a request can get to its end
        price = settings.cost(size + usual, size + 1) - settings.cost(size + usual - 1, size)
        chosen = packs.choose(sets, numbering.weights, budget, size, price / 2)
        return [[items[number] for number in pack] for pack in chosen]

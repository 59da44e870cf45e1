"""Plans for requests that are known in advance: a whole batch, or packs to preload."""

from typing import Any, TypeVar

from weaver.core import batch
from weaver.core.batch import Numbering, popular_packs
from weaver.inputs.items import Frame
from weaver.planner.items import ItemPlanner
from weaver.planner.plan import Decision, Plan
from weaver.planner.planner import Planner

T = TypeVar("T")


def plan_batch(items: ItemPlanner, ranked: dict[Any, list[T]], frame: Frame) -> dict[Any, Plan[T]]:
    settings = items.planner.state.settings
    erased = items.planner.state.erasures.count
    phase = items.schedule.phase() if items.schedule else None
    # A batch is not recorded, so it belongs to neither arm of a holdout.
    off = items.is_off(phase if phase and phase.aside != "holdout" else None)
    if off:
        settings = settings.but(policy="retrieval", pin=0)
    keys, requests, plans = [], [], {}
    for key, some in ranked.items():
        items.see(some, frame.scope)
        try:
            requests.append(items.reader.request(some[: settings.keep], frame))
            keys.append(key)
        except Exception as error:
            plans[key] = items.fall_back(some, error)
    try:
        # Each replica gets an equal stretch. An empty planner of its own predicts the hits.
        plain = settings.but(policy="retrieval", replicas=(), excerpt=1)
        trials = [Planner(plain) for _ in settings.replicas or [None]]
        served = batch.plan_batch(requests, settings.pin, settings.policy)
        for place, (index, order) in enumerate(served):
            replica = place * len(trials) // len(keys)
            request = requests[index]
            key = keys[index]
            tried = trials[replica].plan(request, record=True, order=order)
            decision = Decision(request, tried.request, order, replica, erased)
            decision.claimed = tried.claimed
            plans[key] = items.as_plan(decision, ranked[key])
    except Exception as error:
        plans |= {key: items.fall_back(ranked[key], error) for key in keys}
    return {key: plans[key] for key in ranked} if off else plans


def choose_packs(items: ItemPlanner, requests: list[list[T]], budget: int) -> list[list[T]]:
    settings = items.planner.state.settings
    numbering = Numbering()
    objects = dict[int, T]()
    sets = []
    for ranked in requests:
        try:
            request = items.reader.request(ranked[: settings.keep], Frame(None, None, 0, 0))
        except Exception as error:
            items.faults.note("left a request out of the packs", error)
            continue
        ranks = {key: rank for rank, key in enumerate(request.keys)}
        sets.append(numbers := numbering(None, ranks, (request.lengths[r] for r in ranks.values())))
        objects |= zip(numbers, (ranked[rank] for rank in ranks.values()), strict=True)
    usual = sum(numbering.weights[n] for some in sets for n in some) // max(len(sets), 1)
    # A request that bridges into a pack is taken to add half of its own chunks after it.
    room = settings.window_tokens - settings.head_tokens - settings.tail_tokens - usual // 2
    size = int(min(room, (settings.bridge + 1) * usual))  # a request can get to its end
    # What one more cached token in the prompt costs.
    price = settings.cost(size + usual, size + 1) - settings.cost(size + usual - 1, size)
    chosen = popular_packs(sets, numbering.weights, budget, size, price / 2)
    return [[objects[number] for number in pack] for pack in chosen]

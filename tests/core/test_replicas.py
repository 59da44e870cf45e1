import json
import random
from collections import Counter

import pytest

from tests.support import SHARED, chunks, needs_shared
from weaver import Chunk, Weaver
from weaver.api import runtime_of


def send(weaver, items, **options):
    weaver.record(plan := weaver.plan(items, **options))
    return plan


def test_the_replica_and_the_order_are_chosen_together():
    weaver = Weaver(replicas=["x", "y", "z"])
    homes = {letters: send(weaver, chunks(letters)).replica for letters in ("ab", "cd", "ef")}
    assert sorted(homes.values()) == ["x", "y", "z"]
    for letters, home in homes.items():
        plan = weaver.plan(chunks("q" + letters[::-1]))
        assert (plan.replica, plan.order, plan.cached_tokens) == (home, [2, 1, 0], 256)
    assert Weaver().plan(chunks("ab")).replica is None


@pytest.mark.parametrize("count", [2, 8])
def test_a_popular_prefix_does_not_swamp_one_replica(count):
    weaver, rng = Weaver(replicas=count), random.Random(0)
    requests = (chunks("ab") if rng.random() < 0.8 else [Chunk(id=n)] for n in range(800))
    loads = Counter(send(weaver, items).replica for items in requests)
    assert max(loads.values()) <= 1.25 * 800 / count


def test_a_replica_that_is_down_gets_nothing_and_one_that_is_back_only_its_share():
    weaver = Weaver(replicas=2)
    send(weaver, chunks("ab"))
    weaver.set_replica("0", up=False)
    plans = [send(weaver, items) for items in (chunks("ab"), [object()], [object()]) * 20]
    assert {plan.replica for plan in plans} == {"1"}
    weaver.set_replica("0", restarted=True)
    plans = [send(weaver, chunks("ab")) for _ in range(20)]
    assert plans[0].replica == "1"
    assert next(plan for plan in plans if plan.replica == "0").cached_tokens == 0
    assert 7 <= Counter(plan.replica for plan in plans)["0"] <= 12
    for name in "01":
        weaver.set_replica(name, up=False)
    assert weaver.plan(chunks("ab")).replica in ("0", "1")


def test_reports_forgets_and_bridges_go_to_the_right_tree():
    weaver = Weaver(replicas=2, bridge=1)
    first, second = (send(weaver, chunks(letters, 320)) for letters in ("abcd", "wxyz"))
    bridged = weaver.plan(chunks("zyw", 320), allow=True)
    assert (bridged.replica, bridged.added) == (second.replica, chunks("x", 320))
    weaver.forget("x")
    assert not weaver.plan(chunks("zyw", 320), allow=True).added
    weaver.observe(weaver.plan(chunks("w", 320)), 0)
    weaver.cancel(first)
    assert (weaver.stats().missed, weaver.plan(chunks("abcd", 320)).cached_tokens) == (1, 0)


@pytest.mark.parametrize("replicas", [0, ["a", "a"], True, 5000])
def test_bad_replicas_raise(replicas):
    with pytest.raises(ValueError, match=r"^replicas: "):
        Weaver(replicas=replicas)


@needs_shared
@pytest.mark.parametrize("count", [2, 8, 64])
def test_the_joint_choice_wins_on_real_traffic_within_the_limit_on_load(count, cli):
    folder = SHARED / "data" / "ragpulse"
    files = folder / "trace.jsonl", "--corpus", folder / "corpus.jsonl"
    ways = json.loads(cli("replay", *files, "--policy=best", "--json", f"--replicas={count}").out)[
        "replicas"
    ]
    joint = ways.pop("joint")
    assert list(ways) == ["retrieval", "round_robin", "by_prefix"]
    assert joint["saving"] > max(way["saving"] for way in ways.values())
    assert max(joint["request_imbalance"], joint["token_imbalance"]) <= 1.25


def test_a_batch_is_spread_in_stretches_that_share():
    plans = Weaver(replicas=2).plan_batch([chunks(some) for some in ("ab", "cd", "ba", "dc")])
    assert plans[0].replica == plans[2].replica != plans[1].replica == plans[3].replica
    assert [plan.cached_tokens for plan in plans.values()] == [0, 256, 0, 256]


def test_a_replica_stays_down_when_a_fault_empties_the_trees(monkeypatch):
    weaver = Weaver(replicas=2)
    weaver.set_replica("0", up=False)
    monkeypatch.setattr(runtime_of(weaver).planner.state.cluster.replicas[1], "order", None)
    assert {send(weaver, chunks(letters)).replica for letters in ("ab", "cd", "ef")} == {"1"}
    assert weaver.stats().errors == 1

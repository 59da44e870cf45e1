"""What every policy in `POLICIES` promises, over every cache model."""

import pickle
from itertools import permutations
from typing import get_args

import pytest
from hypothesis import given, settings

from tests.seams.samples import ENGINES, request, serve, spec_of, traffic
from weaver.core.cluster import Cluster
from weaver.core.policies import POLICIES, PolicyName
from weaver.core.request import Erasure

KEYS = [0x1122334455667700 + n for n in range(4)]
"""They are long enough to be found in a pickle."""

each_policy = pytest.mark.parametrize("policy", POLICIES)
each_engine = pytest.mark.parametrize("engine", ENGINES)


def orders(engine, policy, context=(1, 1)):
    """With only the head cached, these show what the policy itself has learned."""
    (replica,) = Cluster(spec_of(engine), policy).replicas
    serve(replica.cache, [], context=context)
    return [replica.order(request(keys, context)) for keys in permutations(KEYS, 3)]


def taught(policy):
    policy = POLICIES[policy]()
    return policy, [policy.learn(request(KEYS[:2])) for _ in range(20)]


def holds(policy, key):
    return key.to_bytes(8, "little") in pickle.dumps(policy)


def test_the_settings_take_each_policy():
    assert set(get_args(PolicyName)) == set(POLICIES)


@each_policy
@each_engine
@settings(max_examples=5)
@given(prompts=traffic)
def test_an_order_is_a_permutation_with_the_pins_last_and_changes_nothing(policy, engine, prompts):
    for pin in (0, 2):
        cluster = Cluster(spec_of(engine, pin=pin), POLICIES[policy]())
        (replica,) = cluster.replicas
        for keys in [*prompts, [0, 1, 2, 3, 4], [4, 3, 2, 1, 0], [1, 1, 0, 0, 4], []]:
            before = pickle.dumps((replica.cache, replica.policy))
            order = replica.order(asked := request(keys.copy()))
            assert pickle.dumps((replica.cache, replica.policy)) == before
            assert asked == request(keys)
            assert sorted(order) == list(range(len(keys)))
            assert order[::-1][:pin] == list(range(len(keys)))[:pin]
            cluster.record(0, replica.cache.with_breakpoints(asked, order), order)


@each_policy
@each_engine
def test_what_is_learned_stays_in_its_context(policy, engine):
    for other in ((2, 1), (1, 2)):
        assert orders(engine, taught(policy)[0], other) == orders(engine, POLICIES[policy](), other)


@each_policy
@each_engine
def test_unlearning_leaves_no_trace(policy, engine):
    learner, numbers = taught(policy)
    for number in numbers:
        learner.unlearn(number)
    assert orders(engine, learner) == orders(engine, POLICIES[policy]())
    assert not any(holds(learner, key) for key in KEYS)


@each_policy
@pytest.mark.parametrize(
    ("erasure", "named"), [(Erasure(KEYS[0], None, None), {KEYS[0]}), (Erasure(None, None, 1), ())]
)
def test_forgetting_leaves_no_trace(policy, erasure, named):
    learner, numbers = taught(policy)
    learner.forget(erasure, set(named))
    assert not holds(learner, KEYS[0])
    for number in numbers:  # a request can be cancelled after that
        learner.unlearn(number)
    assert orders("blocks", learner) == orders("blocks", POLICIES[policy]())


def test_the_lesson_is_one_that_shows():
    """Else the three tests above could not fail."""
    learner, _ = taught("best")
    assert holds(learner, KEYS[0])
    assert all(orders(engine, learner) != orders(engine, POLICIES["best"]()) for engine in ENGINES)

"""What the planner promises a listener, and what every one in `LISTENERS` promises."""

import random
import tempfile
import threading

import pytest

from tests import standin
from tests.support import chunks, until
from weaver import Weaver, runtime
from weaver.api import runtime_of
from weaver.planner.listener import Listener
from weaver.planner.plan import FullPrompt, decision_of

PRIVATE = "a private passage"


class Spy(Listener):
    """It hands the name of each event, and its first argument, to `hear`."""

    def __init__(self, hear):
        for name in ("recorded", "cancelled", "observed", "forgot"):
            setattr(self, name, lambda subject, *_, name=name: hear(name, subject))


def heard_by(*hearers):
    weaver = Weaver(replicas=["only"], head_tokens=0)
    runtime_of(weaver).state.listeners[:0] = map(Spy, hearers)
    return weaver


def amend(weaver, plan):
    decision, prompt = decision_of(plan), FullPrompt([{"role": "user", "content": "?"}], (), None)
    runtime_of(weaver).planner.amend(decision, decision.request, prompt)


STEPS = {
    "plan": lambda weaver, plan: weaver.plan(plan.chunks),
    "reorder": lambda weaver, plan: weaver.reorder(plan.chunks),
    "record": Weaver.record,
    "cancel": Weaver.cancel,
    "amend": amend,
    "observe": lambda weaver, plan: weaver.observe(plan, plan.cached_tokens),
    "unknown": lambda weaver, plan: weaver.observe(plan, None),
    "miss": lambda weaver, plan: weaver.observe(plan, 0),
    "forget": lambda weaver, plan: weaver.forget(plan.chunks[0]),
    "erase": lambda weaver, _: weaver.forget(scope="acme"),
    "restart": lambda weaver, _: weaver.set_replica("only", restarted=True),
}


@pytest.mark.parametrize(
    ("steps", "events"),
    [
        ("plan cancel amend", ""),
        ("reorder", "recorded"),
        ("record record observe observe cancel", "recorded observed"),
        ("unknown", "recorded observed"),
        ("record cancel cancel amend record", "recorded cancelled recorded"),
        ("record amend observe", "recorded cancelled recorded observed"),
        ("forget erase restart", "forgot forgot forgot"),
    ],
)
def test_a_listener_is_told_once_in_order_under_the_lock_and_works_later_outside_it(steps, events):
    log = []

    def hear(event, _):
        log.append((event, lock.locked()))
        return lambda: log.append((f"after {event}", lock.locked()))

    weaver = heard_by(hear)
    lock, plan = runtime_of(weaver).state.guard.lock, weaver.plan(chunks("ab"))
    for step in steps.split():
        STEPS[step](weaver, plan)
        assert sum(locked for _, locked in log) * 2 == len(log)
    assert [event for event, locked in log if locked] == events.split()
    assert [event for event, locked in log if not locked] == [f"after {e}" for e in events.split()]


def test_a_listener_can_tell_an_amendment_from_a_cancel():
    states = []
    weaver = heard_by(lambda _, decision: states.append(decision.state))
    plan = weaver.plan(chunks("ab"))
    for step in ("record", "amend", "cancel"):
        STEPS[step](weaver, plan)
    assert states == ["recorded", "recorded", "recorded", "cancelled"]


def fail(*_):
    raise RuntimeError(PRIVATE)


@pytest.mark.parametrize("hear", [fail, lambda *_: fail], ids=["at once", "later"])
def test_a_listener_that_raises_harms_nothing(hear, caplog):
    done = []
    weaver = heard_by(hear, lambda event, _: lambda: done.append(event))
    a, b, c = chunks([PRIVATE, "b", "c"])
    weaver.reorder([a, b])
    plan = weaver.plan([c])
    for step in ("record", "cancel", "observe", "forget"):
        STEPS[step](weaver, plan)
    assert weaver.reorder([b, a]) == [a, b]
    assert weaver.stats().errors == len(done) == 7
    assert "a listener failed: RuntimeError" in caplog.text
    assert PRIVATE not in caplog.text


def test_a_listener_hears_of_a_plan_outside_the_lock_and_cannot_spoil_it():
    weaver, locked = heard_by(lambda *_: None), []
    state = runtime_of(weaver).state
    state.listeners[0].planned = lambda: locked.append(state.guard.lock.locked()) or fail()
    weaver.reorder(chunks("ab"))
    assert weaver.plan(chunks("ba")).order == [1, 0]
    assert (locked, weaver.stats().errors) == ([False], 1)


@pytest.fixture(params=range(len(runtime.LISTENERS)))
def rig(request, monkeypatch):
    """Yield an engine, and a maker of Weavers that have one registered listener or none."""
    make = runtime.LISTENERS[request.param]
    with tempfile.TemporaryDirectory() as folder, standin.serving(standin.vllm()) as server:
        everything_on = {
            "engine": server.url,
            "kv_events": f"ipc://{folder}/events",
            "trace": f"{folder}/trace.jsonl",
            "store": f"{folder}/state.jsonl",
            "holdout": 1e-9,
        }

        def new(listening=True):
            monkeypatch.setattr(runtime, "LISTENERS", [make] * listening)
            weaver = Weaver(**everything_on, replicas=["only"], cache_tokens=2000)
            found = runtime_of(weaver).state.listeners
            assert len(found) == listening, "add the setting that it needs to everything_on"
            return weaver

        yield server, new


def test_a_listener_takes_any_events_and_changes_no_plan(rig):
    def run(weaver):
        draw, plans = random.Random(0), [weaver.plan(chunks("ab"), scope="acme")]
        for step in ("erase", "record", "amend", "cancel", "observe"):  # a decision with no record
            STEPS[step](weaver, plans[0])
        for _ in range(150):
            items = chunks(draw.sample("abcdef", draw.randint(1, 4)))
            plans.append(weaver.plan(items, scope=draw.choice([None, "acme"])))
            for step in draw.choices(list(STEPS), k=3):
                STEPS[step](weaver, draw.choice(plans[-3:]))
        weaver.close()
        assert weaver.stats().errors == 0
        return [(plan.order, plan.cached_tokens) for plan in plans]

    _, new = rig
    assert run(new()) == run(new(listening=False))


@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_a_listeners_threads_end_with_the_weaver(rig, ending):
    (server, new), others = rig, set(threading.enumerate())
    server.routes = {"*": (503, {})}  # so that a thread goes on looking for the engine
    weaver = new()
    weaver.reorder(chunks("ab"))
    if ending == "closed":
        errors = weaver.stats().errors
        weaver.close()
        weaver.close()
        assert weaver.reorder(chunks("ba")) == chunks("ab")  # which must start no new thread
        assert weaver.stats().errors == errors
    else:
        del weaver
    until(lambda: set(threading.enumerate()) <= others, seconds=10)

import asyncio
import itertools
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import chunks, names
from weaver import Weaver, weave
from weaver.api import runtime_of


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("eager_switching")
@pytest.mark.parametrize("policy", ["best", "greedy"])
def test_many_threads_use_every_method(policy):
    weaver = Weaver(cache_tokens=2000, policy=policy)

    def work(seed):
        rng = random.Random(seed)
        for _ in range(200):
            items = chunks(rng.sample("abcdefghij", 5))
            assert sorted(names(weaver.reorder(items, scope=seed % 2))) == sorted(names(items))
            plan = weaver.plan(items)
            weaver.record(plan)
            weaver.forget(rng.choice("abcdefghij"))
            weaver.cancel(plan)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    stats = weaver.stats()
    assert (stats.requests, stats.cancelled, stats.errors) == (1600, 1600, 0)


@pytest.mark.usefixtures("eager_switching")
def test_reorder_is_atomic_so_simultaneous_requests_agree():
    weaver = Weaver()

    def work(seed):
        rng = random.Random(seed)
        return [names(weaver.reorder(chunks(rng.sample("abcde", 5)), scope=n)) for n in range(300)]

    with ThreadPoolExecutor(8) as pool:
        first, *others = pool.map(work, range(8))
    assert all(other == first for other in others)


async def test_many_tasks_keep_their_own_items():
    @weave
    async def retrieve(items):
        await asyncio.sleep(0)
        return items

    asked = [chunks(random.Random(seed).sample("abcde", 5)) for seed in range(200)]
    for items, result in zip(asked, await asyncio.gather(*map(retrieve, asked)), strict=True):
        assert names(result) == names(asked[0])
        assert set(map(id, result)) == set(map(id, items))


FORKS = """
import os, signal, threading
from weaver import Chunk, Weaver
from weaver.api import runtime_of

weaver = Weaver()
a, b = Chunk("a", tokens=96), Chunk("b", tokens=96)
weaver.reorder([a, b])

def hammer():
    while True:
        weaver.reorder([b, a])

for _ in range(3):
    threading.Thread(target=hammer, daemon=True).start()
for _ in range(20):
    if (child := os.fork()) == 0:
        signal.alarm(30)
        os._exit(weaver.reorder([b, a]) != [a, b] or weaver.stats().errors)
    print(os.waitpid(child, 0)[1])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_fork_amid_requests_is_warm_and_not_locked():
    result = subprocess.run([sys.executable, "-c", FORKS], capture_output=True, timeout=200)
    assert result.stdout.split() == [b"0"] * 20


def test_an_interrupt_at_any_call_leaves_the_lock_free():
    """A signal's handler can raise as any Python function starts, an `__exit__` too."""
    weaver = Weaver()
    for interrupted in itertools.count():
        calls = itertools.count()

        def interrupt(*_, calls=calls, interrupted=interrupted):
            if next(calls) == interrupted:
                raise KeyboardInterrupt

        sys.settrace(interrupt)
        try:
            weaver.reorder(["a", "b"])
            break
        except KeyboardInterrupt:
            assert not runtime_of(weaver).state.guard.lock.locked()
        finally:
            sys.settrace(None)
    assert interrupted > 20

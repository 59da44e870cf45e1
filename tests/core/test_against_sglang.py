"""Seeded random traffic through weaver and through SGLang's own radix cache and event classes."""

import json
import os
import random
import subprocess
import sys
from itertools import count

import pytest

from tests.support import ROOT, VLLM_PYTHON
from weaver import Chunk, Weaver
from weaver.engines.events import decode
from weaver.engines.mirror import Mirror

SGLANG = os.environ.get("WEAVER_TEST_SGLANG")
pytestmark = pytest.mark.skipif(
    not (SGLANG and VLLM_PYTHON), reason="WEAVER_TEST_SGLANG or WEAVER_TEST_VLLM_PYTHON is not set"
)

ROOMY, TIGHT = 2_000_000, 15_000
CASES = [(page, room) for page in (1, 16) for room in (ROOMY, TIGHT)]
REQUESTS, HEAD = 120, 70


def traffic(page, room):
    """Return the prompts for SGLang, and weaver's predictions."""
    rng, fresh, prompts, predicted = random.Random(page), count(10**6, 100), [], []
    corpus = [Chunk(id=n, tokens=rng.randint(20, 300)) for n in range(40)]
    weaver = Weaver(block_size=page, cache_tokens=room, head_tokens=HEAD)
    for _ in range(REQUESTS):
        topic, salt = 6 * min(rng.randrange(6), rng.randrange(6)), rng.choice([None, "acme"])
        retrieved, tail = rng.sample(corpus[topic : topic + 8], 4), rng.randint(20, 90)
        weaver.record(plan := weaver.plan(retrieved, scope=salt, tail_tokens=tail))
        chunks = [(1000 * (chunk.id + 1), chunk.tokens) for chunk in plan.chunks]
        prompts.append((salt, [(0, HEAD), *chunks, (next(fresh), tail)]))
        predicted.append(plan.cached_tokens)
    return prompts, predicted


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """For each request of each case: the prompt, the prediction, the hit and the events."""
    runs = [traffic(*case) for case in CASES]
    jobs = (
        json.dumps({"block_size": page, "cache_tokens": room, "prompts": prompts})
        for (page, room), (prompts, _) in zip(CASES, runs, strict=True)
    )
    out = tmp_path_factory.mktemp("sglang") / "hits"
    command = [VLLM_PYTHON, ROOT / "tests" / "core" / "sglang_radix.py", out]
    options = {"env": os.environ | {"PYTHONPATH": SGLANG}, "stdout": sys.stderr, "timeout": 600}
    subprocess.run(command, input="\n".join(jobs), text=True, check=True, **options)
    served = map(json.loads, out.read_text().splitlines())
    rows = (
        list(zip(*run, *zip(*true, strict=True), strict=True))
        for run, true in zip(runs, served, strict=True)
    )
    return dict(zip(CASES, rows, strict=True))


@pytest.mark.parametrize(("page", "room"), CASES)
def test_the_hits_are_as_predicted(page, room, results):
    """SGLang evicts a whole leaf at once, and weaver's model only as much as it must."""
    _, predicted, true, _ = zip(*results[page, room], strict=True)
    same = sum(a == b for a, b in zip(predicted, true, strict=True)) / REQUESTS
    print(f"{same:.1%} the same; {sum(predicted)} predicted, and {sum(true)} cached")
    assert sum(hit > HEAD for hit in true) > REQUESTS / 5
    assert same >= (1 if room == ROOMY else 0.92)
    assert sum(predicted) == pytest.approx(sum(true), rel=0.05)


@pytest.mark.parametrize("page", [1, 16])
def test_its_events_show_what_it_holds_for_each_salt(page, results):
    mirror, removals = Mirror(TIGHT, page), 0
    for (salt, runs), _, hit, batch in results[page, TIGHT]:
        tokens = [token for first, length in runs for token in range(first, first + length)]
        keys = mirror.held.expect(tokens, salt)
        assert page * sum(key in mirror.held for key in keys) == hit
        events = decode(bytes.fromhex(batch))
        removals += sum(event["type"] == "BlockRemoved" for event in events)
        assert all(mirror.apply(events))
    assert removals > REQUESTS / 4

import random

import pytest

from weaver.quality.scoring import exact_match, f1, paired


def test_the_scores():
    assert exact_match("The Paris. [bcdfg] [1, 2]", ["Rome", "paris"]) == 1
    assert exact_match("Paris [482913, 730518, 119204]", ["Paris"]) == 1
    assert exact_match("in Paris", ["Paris"]) == exact_match("", ["A"]) == 0
    assert exact_match("[Paris]", ["Paris"]) == 1
    assert f1("It is in Paris", ["Rome", "Paris, France"]) == pytest.approx(1 / 3)
    assert f1("東京です。", ["東京"]) == pytest.approx(2 / 3)
    assert f1("서울에서", ["서울"]) == pytest.approx(2 / 3)


@pytest.mark.parametrize(("size", "loss", "gain"), [(20, 0.05, 0), (100, 0.02, 0), (200, 0.2, 0.1)])
def test_the_interval_holds_the_truth_95_times_in_100(size, loss, gain):
    rng, held = random.Random(0), 0
    for _ in range(500):
        found = paired(rng.choices([(1, 0), (0, 1), (1, 1)], [loss, gain, 1 - loss - gain], k=size))
        held += found.low <= gain - loss <= found.high
    assert held >= 465


def test_the_interval_narrows_with_more_questions():
    assert paired([(1, 1)] * 10).difference() == "+0.0 (-23.1 to +23.1)"
    assert paired([(0, 0), (0, 1)] * 500).difference() == "+50.0 (+46.8 to +53.0)"

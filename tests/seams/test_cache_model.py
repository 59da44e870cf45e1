"""What every model in `MODELS` promises."""

import pickle

import pytest
from hypothesis import given, settings

from tests.seams.samples import ENGINES, HEAD, as_sent, request, serve, spec_of, traffic
from weaver.core.caches import MODELS, new_cache
from weaver.core.request import Erasure

OFTEN = [[0, 1, 2, 3]] * 3
SMALL = 5000

each_engine = pytest.mark.parametrize("engine", ENGINES)
quick = settings(max_examples=20)


def hit(cache, keys, context=(1, 1)):
    return cache.hit(*as_sent(cache, keys, context))


@pytest.fixture(params=ENGINES)
def warm(request):
    cache = new_cache(spec_of(request.param, cache_tokens=SMALL))
    serve(cache, *OFTEN)
    assert hit(cache, OFTEN[0]) > 0
    return cache


@pytest.mark.parametrize("model", MODELS)
def test_some_engine_gets_each_model(model):
    reached = {type(new_cache(spec_of(engine))) for engine in ENGINES}
    assert model in reached, "add its settings to samples.ENGINES, or move it up in MODELS"


@each_engine
@quick
@given(prompts=traffic)
def test_a_hit_is_no_more_than_was_served_and_asking_changes_nothing(engine, prompts):
    cache, served = new_cache(spec_of(engine, cache_tokens=SMALL)), []
    for keys in prompts * 2:
        before = pickle.dumps(cache)
        sent = as_sent(cache, keys)
        cached = cache.hit(*sent)
        cache.can_cache(sent[0])
        cache.charge(*sent, cached)
        assert pickle.dumps(cache) == before
        starts = (keys[:n] for old in served for n in range(len(old) + 1) if keys[:n] == old[:n])
        shared = (HEAD + request(start).tokens for start in starts)
        assert 0 <= cached <= max(shared, default=0)
        cache.record(*sent)
        served.append(keys)
        assert 0 < cache.tree.used <= SMALL


def test_a_prompt_that_is_served_often_hits_almost_whole(warm):
    assert warm.can_cache(whole := request(OFTEN[0]))
    assert hit(warm, OFTEN[0]) > HEAD + whole.tokens - warm.tree.block


@pytest.mark.parametrize("other", [(2, 1), (1, 2), (None, 1), (1, None)])
def test_nothing_crosses_a_context(warm, other):
    assert hit(warm, OFTEN[0], other) == 0


@each_engine
@quick
@given(prompts=traffic)
def test_cancel_undoes_the_latest_record(engine, prompts):
    cache = new_cache(spec_of(engine, cache_tokens=SMALL))
    for keys in prompts * 2:
        probes = [as_sent(cache, each) for each in prompts]
        before = cache.tree.used, [cache.hit(*probe) for probe in probes]
        cache.cancel(*serve(cache, keys))
        assert (cache.tree.used, [cache.hit(*probe) for probe in probes]) == before
        serve(cache, keys)


@each_engine
def test_cancel_keeps_what_later_requests_put_there(engine):
    cache = new_cache(spec_of(engine))
    first, *_ = serve(cache, *OFTEN, *OFTEN)
    before = hit(cache, OFTEN[0])
    cache.cancel(first)
    assert hit(cache, OFTEN[0]) == before > 0


@pytest.mark.parametrize(
    ("erasure", "left"),
    [
        (Erasure(2, None, None), HEAD + request([0, 1]).tokens),
        (Erasure(None, -2, 1), HEAD + request([0, 1]).tokens),
        (Erasure(None, None, 1), 0),
    ],
    ids=["key", "id", "scope"],
)
def test_forgetting_takes_hits_away(warm, erasure, left):
    warm.tree.forget(erasure)
    assert hit(warm, OFTEN[0]) <= left


def test_eviction_takes_hits_away(warm):
    serve(warm, list(range(10, 20)), context=(2, 2))
    assert hit(warm, OFTEN[0]) == 0


def test_a_longer_hit_costs_less_but_never_nothing(warm):
    sent = as_sent(warm, OFTEN[0])
    total, cached = sent[0].prompt_tokens, warm.hit(*sent)
    cold, hot = warm.charge(*sent, 0), warm.charge(*sent, cached)
    assert (cold.computed, hot.computed) == (total, total - cached)
    assert hot.computed <= hot.cost < total <= cold.cost


@each_engine
def test_holds_every_path_is_true_to_its_word(engine):
    cache, agrees = new_cache(spec_of(engine)), []
    for keys in [[4], [4], [4], *OFTEN, [0, 1, 4], [0, 2], [0], []]:
        sent = as_sent(cache, keys)
        agrees.append(cache.hit(*sent) == cache.tree.match(*sent))
        cache.record(*sent)
    assert cache.holds_every_path == all(agrees)

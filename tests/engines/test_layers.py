"""Finding a model's layers: on real vLLM, and from the labels that vLLM 0.32.0 gives."""

import json
import random
import secrets
from contextlib import closing, contextmanager

import pytest

from tests import standin
from tests.support import SLIDING_URL, VLLM_URL, json_lines, needs_vllm
from weaver import Weaver
from weaver.api import runtime_of
from weaver.engines import connect
from weaver.engines.layers import Group, from_engine, from_groups
from weaver.engines.probe import WORDS
from weaver.prompt import PromptBuilder
from weaver.rag.answer import Answerer

needs_sliding = pytest.mark.skipif(not SLIDING_URL, reason="WEAVER_TEST_SLIDING_URL is not set")

FULL = {
    "block_size": "32",
    "num_gpu_blocks": "2048",
    "kv_cache_max_concurrency": "16.0",
    "kv_cache_size_tokens": "65536",
    "enable_prefix_caching": "True",
    "mamba_block_size": "None",
    "mamba_cache_mode": "none",
    "prefix_cache_retention_interval": "0",
    "sliding_window": "None",
}
SLIDING = FULL | {"kv_cache_max_concurrency": "10.395939086294415", "kv_cache_size_tokens": "42581"}
MAMBA = FULL | {
    "block_size": "528",
    "kv_cache_max_concurrency": str(2048 / (8 + 3 * 2)),
    "mamba_block_size": "528",
    "mamba_cache_mode": "align",
    "mamba_ssm_cache_dtype": "float32",
}
NEWER_MAMBA = {name: value for name, value in MAMBA.items() if name != "mamba_cache_mode"}
GEMMA = {"sliding_window": 1024, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}


@contextmanager
def vllm(labels, root="m"):
    """Its replies hit on a prefix's third use, unless all its layers have full attention."""
    listed = {"id": "m", "root": str(root), "owned_by": "vllm", "max_model_len": 4096}
    line = ",".join(f'{name}="{value}"' for name, value in labels.items())
    cache = (
        standin.Automatic(step=32) if labels is FULL else Saved(int(labels.get("block_size", 32)))
    )
    routes = standin.vllm() | {
        "/v1/models": (200, {"data": [listed]}),
        "/metrics": (200, f"vllm:cache_config_info{{{line}}} 1".encode()),
        "/v1/chat/completions": standin.openai(cache, standin.details),
    }
    with standin.serving(routes) as server:
        yield server.url


class Saved:
    """A hit ends where an earlier prompt ended, or where it parted from the ones before."""

    def __init__(self, block):
        self.block, self.blocks, self.states = block, standin.Automatic(step=block), set()

    def __call__(self, body, messages):
        total, matched, _ = self.blocks(body, messages)
        hit = max((state for state in self.states if state <= matched), default=0)
        self.states |= {matched, total - total % self.block}
        return total, hit, 0


def settings_at(url, **given):
    with closing(Weaver(engine=url, **given)) as weaver:
        return runtime_of(weaver).settings


@pytest.mark.parametrize(
    ("labels", "found"),
    [
        (FULL, {"layers": "full"}),
        (FULL | {"sliding_window": "4096"}, {"layers": "full"}),
        (FULL | {"mamba_cache_mode": "align"}, {"layers": "full"}),
        (MAMBA | {"mamba_cache_mode": "all"}, {"layers": "full"}),
        (SLIDING, {"layers": "sliding", "retention": 0}),
        (
            SLIDING | {"prefix_cache_retention_interval": "None"},
            {"layers": "sliding", "retention": "all"},
        ),
        (
            SLIDING | {"sliding_window": "512", "prefix_cache_retention_interval": "1024"},
            {"layers": "sliding", "sliding_window": 512, "retention": 1024},
        ),
        (MAMBA, {"layers": "mamba", "layer_ratio": 3, "retention": 0}),
        (NEWER_MAMBA, {"layers": "mamba", "layer_ratio": 3, "retention": 0}),
        (NEWER_MAMBA | {"enable_prefix_caching": "False"}, {"layers": "full"}),
        *((SLIDING | {"kv_cache_max_concurrency": n}, {}) for n in ("None", "0", "nan", "1e-320")),
        ({}, {}),
    ],
)
def test_the_kind_is_read_from_the_cache_config(labels, found):
    assert from_engine(labels, 1, 4096, "m") == found


@pytest.mark.parametrize(("labels", "kind"), [(FULL, "full"), (SLIDING, "sliding")])
def test_ranks_of_unequal_size_do_not_change_it(labels, kind):
    assert from_engine(labels | {"num_gpu_blocks": "4250"}, 2, 4096, "m")["layers"] == kind


@pytest.mark.parametrize(
    "config",
    [GEMMA, {"text_config": GEMMA}, {"sliding_window": 1024, "sliding_window_pattern": 6}],
)
@pytest.mark.parametrize("place", ["folder", "hub"])
def test_the_window_is_read_from_the_models_config(config, place, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    (folder := tmp_path / "models--maker--m" / "snapshots" / "1").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    with vllm(SLIDING, folder if place == "folder" else "maker/m") as url:
        found = settings_at(url)
    assert (found.layers, found.sliding_window, found.layer_ratio) == ("sliding", 1024, 5)
    assert (found.cache_tokens, caplog.text) == (2048 * 32, "")


@pytest.mark.parametrize(
    "config", [None, "{", "[]", '{"layer_types": 3}', '{"sliding_window": []}']
)
def test_with_no_usable_config_it_says_what_it_assumes(config, tmp_path, caplog):
    if config:
        (tmp_path / "config.json").write_text(config)
    with vllm(SLIDING, tmp_path) as url:
        assert settings_at(url, sliding_window=512).sliding_window == 512
        assert settings_at(url, layers="full").layers == "full"
        assert not caplog.text
        assert settings_at(url).layers == "sliding"
    assert "takes the sliding window to be 128 tokens" in caplog.text


def test_the_groups_of_kv_events_give_the_same_settings():
    full, sliding = Group("full_attention", None, 16), Group("sliding_window", 1024, 16)
    assert from_groups([full]) == from_groups([full, Group("cross_attention", None, 16)]) == {}
    assert from_groups([*[sliding] * 5, full]) == {
        "layers": "sliding",
        "sliding_window": 1024,
        "layer_ratio": 5,
    }
    assert from_groups([full, Group("mamba", None, 16)]) == {"layers": "mamba", "layer_ratio": 1}


@pytest.mark.parametrize(
    ("labels", "said"),
    [
        (FULL, ["All layers are cached as full attention."]),
        (SLIDING, ["sliding-window layers.", "third use", "The window is taken to be 128."]),
        (SLIDING | {"num_gpu_blocks": "40000"}, ["retention-interval None, vLLM would compute"]),
        (MAMBA, ["Mamba layers.", "to fit a Mamba state", "--mamba-ssm-cache-dtype bfloat16"]),
        (MAMBA | {"mamba_ssm_cache_dtype": "auto"}, ["No other --prefix-cache-retention"]),
        ({}, ["only on its third use", "set layers=sliding"]),
    ],
)
def test_doctor_names_the_kind_and_the_flag(labels, said, cli):
    with vllm(labels) as url:
        result = cli("doctor", url)
    assert [text for text in said if text not in result.out] == []
    assert result.status == 0


def test_replay_takes_the_layers_from_the_engine_and_prices_each_flag(cli):
    rows = [{"id": n, "chunks": [f"a{n // 2}", f"b{n}", f"c{n}"]} for n in range(40)]
    trace = "".join(json.dumps(row) + "\n" for row in rows).encode()
    with vllm(SLIDING) as url:
        (report,) = json_lines(cli("replay", "-", "--engine", url, "--json", stdin=trace).out)
    (dense,) = json_lines(
        cli(
            "replay",
            "-",
            "--layers=sliding",
            "--retention=none",
            "--block-size=32",
            "--json",
            stdin=trace,
        ).out
    )
    before, after = (
        each["policies"]["best"]["computed_tokens"]["mean"] for each in (report, dense)
    )
    flag = "--prefix-cache-retention-interval None"
    assert report["settings"]["layers"] == "sliding"
    assert report["flags"][flag] == pytest.approx(1 - after / before, abs=0.001)
    assert any(flag in line for line in report["recommendation"])


@needs_vllm
def test_real_vllm_with_full_attention_is_found_to_have_it():
    with closing(connect(VLLM_URL)) as engine:
        assert engine.layers == {"layers": "full"}


def traffic(requests):
    rng = random.Random(0)
    corpus = [" ".join(rng.choices(WORDS, k=rng.randint(150, 350))) for _ in range(14)]
    for number in range(requests):
        yield rng.sample(corpus[rng.randrange(9) :][:6], 4), f"{number}: {'why and how? ' * 9}"


@needs_sliding
def test_real_vllm_with_sliding_windows_is_predicted_with_no_setting():
    def agreement(**given):
        with closing(Weaver(engine=SLIDING_URL, **given)) as weaver:
            builder, scope, same = PromptBuilder(weaver, answer_tokens=0), secrets.token_hex(), 0
            for chunks, question in traffic(40):
                weaver.record((prompt := builder.build(chunks, question, scope=scope)).plan)
                salt = weaver.cache_salt(scope)
                *_, usage = engine.stream(prompt.messages, max_tokens=1, cache_salt=salt)
                same += abs(usage.cached_tokens - prompt.plan.cached_tokens) <= engine.block_size
            return same

    with closing(connect(SLIDING_URL)) as engine:
        found = runtime_of(Answerer(engine, 1).weaver).settings
        assert (found.layers, found.sliding_window, found.layer_ratio) == ("sliding", 192, 2)
        ours, naive = agreement(), agreement(layers="full")
        assert ours >= 38 > 30 > naive


@needs_sliding
def test_doctor_on_real_vllm_with_sliding_windows(cli):
    out = cli("doctor", SLIDING_URL).out
    assert "sliding-window layers of 192 tokens. A shared prefix hit on its third use." in out

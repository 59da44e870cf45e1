import pytest
from starlette.testclient import TestClient

from tests import standin
from tests.proxy.shapes import chat, tagged
from tests.support import FIXTURES, ROOT, chunks, names
from weaver import Weaver
from weaver.proxy import create_app
from weaver.settings import Settings, as_flags, load


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.toml")), ids=lambda p: p.name)
@pytest.mark.slow
def test_each_example_works(path):
    weaver = Weaver(config=path)
    weaver.reorder(chunks("ab"))
    assert names(weaver.reorder(chunks("ba"))) == "ab"


def test_the_default_example_holds_the_defaults():
    assert load(Settings, ROOT / "configs" / "default.toml", {}) == Settings()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1_opens_whole_however_it_is_saved(tmp_path, encoding):
    path = tmp_path / "weaver.toml"
    path.write_text((FIXTURES / "config-v1.toml").read_text(), encoding, newline="\r\n")
    assert load(Settings, path, {}) == Settings(
        cache_tokens=9000,
        block_size=32,
        head_tokens=0,
        tail_tokens=7,
        policy="greedy",
        pin=2,
        salt_key="a fixture, not a secret",
    )


def test_arguments_beat_variables_which_beat_the_file_and_zero_is_a_value(monkeypatch):
    monkeypatch.setenv("WEAVER_CONFIG", str(FIXTURES / "config-v1.toml"))
    monkeypatch.setenv("WEAVER_PIN", "1")
    monkeypatch.setenv("WEAVER_TAIL_TOKENS", "0")
    monkeypatch.setenv("WEAVER_POLICY", "Sorted")
    monkeypatch.setenv("WEAVER_BLOCK_SIZE", "")
    monkeypatch.setenv("WEAVER_PORT", "tcp://set-by-kubernetes")
    weaver = Weaver(pin=0)
    assert names(weaver.reorder(chunks("cab"))) == "abc"
    assert weaver.stats().predicted_prompt_tokens == 3 * 96


@pytest.mark.parametrize(
    "setting",
    [
        {"cache_tokens": 0},
        {"block_size": 0},
        {"block_size": True},
        {"head_tokens": -1},
        {"pin": 1.5},
        {"policy": "fastest"},
        {"bridge": -1},
        {"bridge": float("nan")},
        {"max_age": 0},
        {"max_age": float("nan")},
        {"window_tokens": 0},
        {"attention_tokens": 0},
        {"cached_price": 1.5},
        {"tokenizer": 5},
        {"text": "body"},
        {"salt_key": "hunter2"},
        {"shadow": "perhaps"},
        {"trace": "no/such/folder/trace.jsonl"},
        {"trace": True},
    ],
    ids=str,
)
def test_a_bad_setting_is_named_in_one_line(setting):
    with pytest.raises(ValueError, match=f"^{next(iter(setting))}: [^\n]*$") as caught:
        Weaver(**setting)
    assert "hunter2" not in str(caught.value)


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("WEAVER_CACHE_TOKENS", "0")
    with pytest.raises(ValueError, match=r"^WEAVER_CACHE_TOKENS: .* equal to 1"):
        Weaver()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("cache_token = 5", "did you mean cache_tokens"),
        ("version = 2", "format version 2"),
        ("pin = = 1", "not valid TOML.*line 1"),
        ("pin = " + "[" * 100_000, "not valid TOML"),
        ("#" * (2 << 20), "larger than the limit"),
        (None, "cannot read"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named(tmp_path, content, cause):
    path = tmp_path / "weaver.toml"
    if content:
        path.write_text(content)
    with pytest.raises(ValueError, match=cause) as caught:
        Weaver(config=path)
    assert str(path) in str(caught.value)


def test_a_replay_endpoint_needs_the_events_unless_they_are_turned_off(monkeypatch):
    monkeypatch.setenv("WEAVER_KV_REPLAY", "tcp://127.0.0.1:5558")
    with pytest.raises(ValueError, match=r"^WEAVER_KV_REPLAY: it needs kv_events$"):
        Weaver()
    assert Weaver(kv_events="").reorder(["a"]) == ["a"]


def test_one_file_serves_the_proxy_and_the_library(tmp_path, monkeypatch):
    path = tmp_path / "weaver.toml"
    with standin.serving({"*": (200, {})}) as upstream:
        path.write_text(f'upstream = "{upstream.url}"\ntag = ["doc"]\nreferences = true\npin = 1')
        with TestClient(create_app(config=path)) as client:
            client.post("/v1/chat/completions", json=chat(tagged("ab")))
    assert upstream.seen[-1][1] == chat(tagged("ba"))
    monkeypatch.setenv("WEAVER_REFERENCES", "only the proxy reads this")
    assert Weaver(config=path).reorder(["a", "b"]) == ["b", "a"]


def test_a_setting_of_two_words_is_written_as_its_flag():
    given = {"public_documents": True, "strict_tenants": False, "cache_tokens": 9}
    assert as_flags(given) == ["--public-documents", "--no-strict-tenants", "--cache-tokens 9"]

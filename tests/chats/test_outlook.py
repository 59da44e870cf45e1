"""What `append_only` would add is told in the log and by `weaver replay`, and then comes true."""

import json
import re

import pytest

from tests.chats.talking import DOCS, Chat


def converse(worker, layout, chats=16):
    worker.model.says = lambda _: f"{len(worker.model.prompts)}: {DOCS['O']} {DOCS['P']}"
    names = "ABCDEFGHIJKLMN" * 2
    for number in range(chats):
        chat = Chat(worker, layout, user=f"reader {number}")
        for turn in range(5):
            found = [f"{number} {DOCS[name][number:]}" for name in names[number % 14 + turn :][:4]]
            chat.ask(found, f"What of {turn}, in chat {number}?")


def computed(model):
    """Count the characters of each prompt that no earlier one had, with its answer."""
    held, total = [""], 0
    for prompt, answer in zip(model.prompts, model.answers, strict=True):
        text = json.dumps(prompt)[:-1]
        total += len(text) - max(_shared(text, each) for each in held[-6:])
        held.append(json.dumps([*prompt, ("assistant", answer)]))
    return total


def _shared(one, other):
    pairs = enumerate(zip(one, other, strict=False))
    return next((n for n, pair in pairs if pair[0] != pair[1]), min(len(one), len(other)))


@pytest.mark.parametrize("layout", ["system", "user"])
def test_the_log_and_the_forecast_say_what_it_would_save(start, cli, tmp_path, caplog, layout):
    trace = tmp_path / "trace.jsonl"
    shadow = start(auto=True, layout=None, shadow=True, trace=trace)
    converse(shadow, layout)
    shadow.middleware.close()
    (told,) = re.findall(r"layout='append_only'.* estimated (\d+)% fewer tokens", caplog.text)
    live = start()
    converse(live, layout)
    saving = 1 - computed(live.model) / computed(shadow.model)
    forecast = json.loads(cli("replay", trace, "--json").out)["forecast"]
    assert forecast["steps"]["append_only"]["saving"] == pytest.approx(saving, abs=0.08)
    assert forecast["chosen"] != "append_only"
    assert 0.4 < saving < int(told) / 100 < saving + 0.2  # which is of the follow-ups alone
    assert "--layout append_only" in cli("replay", trace).out


def test_single_questions_get_no_such_advice(start, caplog):
    worker = start(auto=True, layout=None)
    for number in range(60):
        Chat(worker).ask("ABC", f"Why {number}?")
    assert "append_only" not in caplog.text

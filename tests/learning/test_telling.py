"""What the log says, and what a shadow run forecasts."""

import ast
import json
import random

import pytest

from tests.learning import applications
from tests.learning.prose import RULES, agent, chat, paragraph, pool, question, searches
from tests.replay.test_forecast import run
from tests.rewrite.driver import proxy
from weaver.rewrite.learning.telling import PATIENCE


def said(caplog, opening):
    return [line for line in caplog.messages if line.startswith(opening)]


def documents(send, body):
    send(body)
    ((_, found),) = send.last.exchange.outgoing.rewritten.came.runs()
    return [(each.label, each.text) for each in found.documents]


@pytest.mark.parametrize(
    "name", ["numbered", "joined_result", "smolagents", "lobechat", "brave", "crlf", "autogen"]
)
def test_one_line_says_what_was_found_with_options_that_pin_it(name, caplog):
    layout, send = getattr(applications, name), proxy(tag=(), auto=True)
    *traffic, last = searches(45)
    for each in traffic:
        send(layout(*each))
    (line,) = said(caplog, "weaver found")
    texts = RULES, *(asked for asked, _ in traffic), *pool()
    assert not any(text[:16] in caplog.text for text in texts)
    call = ast.parse(f"pin({line.partition('To pin it: ')[2]})", mode="eval").body
    options = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
    pinned = documents(proxy(**{"tag": (), **options}), layout(*last))
    assert [text for _, text in pinned] == [doc["text"] for doc in last[1]]
    assert pinned == documents(send, layout(*last))


def test_it_says_so_where_no_option_pins_a_layout(caplog):
    send = proxy(tag=(), auto=True)
    for each in searches(45):
        send(applications.joined(*each))
    (line,) = said(caplog, "weaver found documents in the instructions")
    assert "No option describes this layout" in line


def _result(rng, texts):
    best = rng.random()
    rows = [{"text": text, "score": best / rank} for rank, text in enumerate(texts, 1)]
    return agent(question(rng), json.dumps(rows))


def _pages(rng, _):
    rows = [{"page": page, "text": text} for page, text in enumerate(rng.sample(pool(), 3), 7)]
    return agent(question(rng), json.dumps(rows))


def _code(rng, _):
    return _result(rng, (f"f({rng.random()}); " * 9 for _ in range(3)))


def _other_model(rng, n):
    return _result(rng, rng.sample(pool(), 3)) | {"model": f"m{n // 2}"}


CAUSES = {
    "no new message": lambda rng, _: chat(question(rng)),
    "look like code": _code,
    "are sorted by": _pages,
    "no passage has come in two": lambda rng, _: _result(rng, (paragraph(rng) for _ in range(2))),
    "never in another order": lambda rng, n: _result(rng, pool()[n % 9 : n % 9 + 3]),
    "in the same company": lambda rng, _: _result(rng, rng.sample(pool()[:3], 3)),
    "too few conversations": lambda rng, _: _result(rng, rng.sample(pool()[:7], 3)),
    "learns alone": _other_model,
}


@pytest.mark.parametrize("cause", CAUSES)
def test_it_says_why_it_waits_and_why_it_has_found_nothing(cause, caplog):
    send, rng = proxy(tag=(), auto=True), random.Random(0)
    for n in range(PATIENCE + 1):
        send(CAUSES[cause](rng, n))
    (line,) = said(caplog, f"weaver has found no documents in {PATIENCE} requests")
    assert cause in line
    waits = [cause in line for line in said(caplog, "weaver waits with a list in JSON")]
    assert waits == ([] if cause in ("no new message", "learns alone") else [True])


@pytest.mark.parametrize("layout", [applications.joined, applications.hub])
def test_a_shadow_run_forecasts_the_saving(layout, cli, tmp_path):
    bodies = [layout(*each) for each in searches(120)]
    options = {"tag": (), "tool": (), "auto": True}
    direct = run(bodies, shadow=True, trace=tmp_path / "trace.jsonl", **options)
    live = 1 - run(bodies, **options) / direct
    report = json.loads(cli("replay", tmp_path / "trace.jsonl", "--json", "--policy=best").out)
    assert live > 0.1
    assert report["forecast"]["saving"] == pytest.approx(live, abs=0.03)
    assert "auto" in report["paste"][-1]

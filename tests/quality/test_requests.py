"""`weaver quality` on whole requests, from a shadow run or from a file of bodies."""

import json
import re

import pytest
from starlette.testclient import TestClient

from tests.quality.vaults import CHAT, FILLER, MESSAGES, RESPONSES, ROUTES, body, prompt, text_of
from weaver.proxy import create_app

NO_HARM, HARM, TOO_FEW = 0, 3, 4
CUT = "--tag=doc", "--excerpt=0.3"


def batch(count, route=CHAT, harmed=lambda n: n % 2):
    return [
        {"custom_id": f"r{n}", "url": route, "body": body(prompt(n, harmed(n)), route)}
        for n in range(count)
    ]


@pytest.mark.parametrize("route", ROUTES)
def test_harm_is_found_on_each_route_and_the_calls_are_as_announced(quality, server, route):
    result = quality(batch(16, route), *CUT)
    assert (result.status, server.last[0]) == (HARM, route)
    answers, judged = map(int, re.search(r"takes (\d+) calls .* up to (\d+)", result.err).groups())
    assert answers == len(server.asked()) == 48
    assert answers < len(server.calls()) <= answers + judged
    assert "r15: What is the code of vault 15?" in result.out


@pytest.mark.parametrize(
    ("row", "route"),
    [
        (body(prompt(1), answers=["K1"]), CHAT),
        ({"request": json.dumps(body(prompt(1)))}, CHAT),
        ({"custom_id": "a", "params": body(prompt(1), max_tokens=99)}, MESSAGES),
        (body(prompt(1), RESPONSES), RESPONSES),
    ],
)
def test_a_body_needs_no_url(quality, server, row, route):
    assert "changed 1 of 1" in quality([row], *CUT, "--model=other").out
    assert server.last[0] == route
    assert all(each["model"] == "other" and "answers" not in each for each in server.asked())


def test_a_shadow_run_is_sent_again_as_the_proxy_would_send_it(cli, server, tmp_path):
    trace, settings = tmp_path / "trace.jsonl", {"tag": "doc@id", "layout": "chunks_first"}
    rules = [f"Rule {n}. {FILLER * 4}" for n in range(3)]
    bodies = []
    for n in range(6):
        ranked = enumerate(rules[n % 3 :] + rules[: n % 3], 1)
        documents = "".join(f'\n<doc id="{rank}">{text}</doc>' for rank, text in ranked)
        bodies.append(body(f"Why {n}?{documents}", stream=False, api_key="sesame"))
        bodies[-1]["messages"].insert(0, {"role": "system", "content": "Be brief."})
    server.read = lambda text: "See [{}].".format(*re.findall(r'(\d+)">Rule 0', text))
    shadow = {"shadow": True, "trace": trace, "trace_text": True}
    for more in shadow, {}:
        server.seen.clear()
        with TestClient(create_app(server.url, **settings, **more)) as proxy:
            for each in bodies:
                proxy.post(CHAT, json=each, headers={"X-Tenant-ID": "acme"})
    live, salt = [*map(text_of, server.asked())], server.asked()[0]["cache_salt"]
    assert "sesame" not in trace.read_text()
    assert salt not in trace.read_text()
    server.seen.clear()
    found = json.loads(cli("quality", trace, "--engine", server.url, "--json").out)
    assert found["steps"] == {"chunks_first": 6, "labels": 6, "order": 6}
    assert found["passed"]["after"] == 1  # so the labels were mapped
    assert [*map(text_of, server.asked()[-2::-3])] == live
    assert [*map(text_of, server.asked()[-3::-3])] == [*map(text_of, bodies)]
    assert cli("replay", trace).status == 0


@pytest.mark.parametrize(
    ("judge", "harmed", "status"),
    [("agree", 0, NO_HARM), ("blind", 0, TOO_FEW), ("blind", 1, TOO_FEW), ("agree", 1, HARM)],
)
def test_a_judge_that_misses_planted_differences_never_shows_no_harm(
    quality, judge, harmed, status
):
    rows = batch(56, harmed=lambda n: harmed and n % 3 == 0)
    result = quality(rows, *CUT, f"--judge=tests.quality.vaults:{judge}", "--parallel=4")
    assert result.status == status
    assert ("saw only 0 of 20 planted" in result.out) == (judge == "blind")


def test_one_who_has_auto_is_not_told_to_use_it(quality):
    result = quality([*batch(3), body("Hello")], *CUT, "--auto")
    assert "--auto found no documents in some requests" in result.err
    assert "Use --auto" not in result.err


def test_a_run_resumes_and_what_acts_is_left_out(quality, server, tmp_path):
    rows = [*batch(3), body(prompt(9), tools=[{"type": "web_search"}]), body("Hello")]
    options = *CUT, "--resume", tmp_path / "answers.jsonl"
    first = quality(rows, *options)
    assert "Request 4 acts when it is sent" in first.err
    assert "none had chunks that it knows" in first.err
    assert "vault 9" not in json.dumps(server.asked())
    server.seen.clear()
    again = quality(rows, *options)
    assert (again.out, server.calls()) == (first.out, [])
    assert "takes 0 calls" in again.err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--judge=nowhere:agree"], "write model:nowhere:agree"),
        (["--judge=math:pi"], "a plain function"),
        (["--engine=openai"], "a server's URL"),
        ([], "line 2: it has no request"),
    ],
)
def test_a_mistake_is_named_before_anything_is_asked(quality, server, options, cause):
    result = quality([*batch(1), {"note": 1}], *options)
    assert (result.status, server.calls()) == (2, [])
    assert cause in result.err

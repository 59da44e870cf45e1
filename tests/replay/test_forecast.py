"""A shadow run's forecast, against what a live run then saves on an engine of the test's own."""

import json
import random
import shlex

import pytest
import typer

from tests.proxy.shapes import chat, instructed, webui
from tests.rewrite.driver import AGENTS, WIRES, answered, conversation, hits, proxy, turns_of
from tests.support import FIXTURES, json_lines
from tests.towns import HARBOUR, town
from weaver.cli import app
from weaver.replay import recording
from weaver.rewrite.exchange import Exchange
from weaver.rewrite.tenants import Caller

TOWNS = [f"{n:02} {town(f'Port{n}')} {town(f'Cape{n}')}" for n in range(30)]
TEMPLATE = "Answer from these documents, and say so if they do not hold the answer. " * 12


class Engine:
    """Four characters are a token, and blocks of 16 are cached for good."""

    def __init__(self):
        self.blocks, self.computed = set(), 0

    def serve(self, body, route):
        text = "".join(f"<{role}>{text}" for role, text in turns_of(route, body))
        prefixes = {hash(text[:end]) for end in range(64, len(text), 64)}
        cached = 16 * len(prefixes & self.blocks)
        self.blocks |= prefixes
        self.computed += len(text) // 4 - cached
        return {"prompt_tokens": len(text) // 4, "prompt_tokens_details": {"cached_tokens": cached}}


def traffic(shape, count=60, route="chat"):
    rng, history = random.Random(0), []
    for number in range(count):
        if number % 3 == 0:
            history, topic = [], rng.randrange(6) * 5
        found, asked = rng.sample(TOWNS[topic : topic + 5], 4), f"Case {number}. {HARBOUR}"
        tagged = "\n".join(f"<doc>{text}</doc>" for text in found)
        if shape == "agent":
            yield conversation(route, history := [*history, asked])
            yield conversation(route, history := [*history, [hits(found, rng.random())]])
        elif shape == "system":
            yield instructed(f"{TEMPLATE}\n\n{tagged}", asked)
        elif shape.endswith("chat"):
            yield conversation(route, [*history, f"{tagged}\n\n{asked}"])
            history.append(asked)
        else:
            scored = "\n".join(f'<doc score="{rng.random()}">{text}</doc>' for text in found)
            ranked = "\n".join(f'<doc id="{n}">{text}</doc>' for n, text in enumerate(found, 1))
            text = {
                "ranked": f"{ranked}\n\n{asked}",
                "tagged": f"{tagged}\n\n{asked}",
                "scored": f"{scored}\n\n{asked}",
                "template": f"{TEMPLATE}\n\n{tagged}\n\n{asked}",
                "question-first": f"{asked}\n\n{tagged}",
                "template, question": f"{TEMPLATE}{asked}\n\n{tagged}",
            }[shape]
            yield conversation(route, [text])
        history.append(("assistant", "It opened in 1850. " * (200 if shape == "long chat" else 1)))


def run(bodies, route="chat", **options):
    """Return the tokens that the engine computes."""
    engine, send = Engine(), proxy(**{"tool": "search", "relabel": None, **options})
    for body in bodies:
        usage = engine.serve(send(body, route), route)
        if send.last.plan:
            send.weaver.observe(send.last.plan, usage)
    return engine.computed


def run_as_chats(bodies, **options):
    """Each chat has a reader, and weaver and the engine see its answers, as `append_only` needs."""
    engine, send = Engine(), proxy(**{"tool": "search", "relabel": None, **options})
    bodies = [*bodies]
    for number, (body, following) in enumerate(zip(bodies, [*bodies[1:], None], strict=True)):
        sent = send(body | {"user": f"reader {number // 3}"})
        engine.serve(sent, "chat")
        if number % 3 < 2:
            answer = following["messages"][-2]
            answered(send, answer["content"])
            computed = engine.computed
            engine.serve(sent | {"messages": [*sent["messages"], answer]}, "chat")
            engine.computed = computed  # the answer's tokens were generated, and are now cached
    return engine.computed


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.jsonl"


@pytest.fixture
def replay(cli, path):
    def report(*options):
        result = cli("replay", path, "--json", "--policy=best", *options)
        assert (result.status, "weaver c" in result.err) == (0, False), result.err
        return json.loads(result.out)

    return report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "chosen", "verdict"),
    [
        ("tagged", "order", "yes"),
        ("scored", "order", "no"),
        ("question-first", "layout", "yes"),
        ("template, question", "layout", "yes"),
        ("chat", "layout", "yes"),
        ("long chat", "order", "slight"),
        ("agent", "layout_references", "yes"),
    ],
)
def test_every_step_saves_live_what_the_shadow_run_foretold(path, replay, shape, chosen, verdict):
    before = run(traffic(shape), shadow=True, trace=path, trace_text=shape in ("chat", "agent"))
    forecast = (report := replay())["forecast"]
    for name, step in forecast["steps"].items():
        serve = run_as_chats if name == "append_only" else run
        live = 1 - serve(traffic(shape), **step["options"]) / before
        assert step["saving"] == pytest.approx(live, abs=0.03), name
    assert (forecast["recorded"], forecast["fitted"]) == (True, True)
    assert (forecast["chosen"], report["verdict"]) == (chosen, verdict)
    assert ("excerpts" in forecast["steps"]) == (shape in ("chat", "agent"))
    assert bool(report["paste"]) == bool(report["worth"]) == (verdict != "no")


@pytest.mark.parametrize("route", AGENTS)
def test_an_agents_calls_are_recorded_in_every_format_with_no_text(path, replay, route):
    before = run(traffic("agent", 12, route), route, shadow=True, trace=path)
    rows = json_lines(written := path.read_text())
    assert [word for word in ("Case", "Help", "harbour", ".md", "opened") if word in written] == []
    assert [len({row[name] for row in rows}) for name in ("id", "session")] == [24, 4]
    assert [row.get("left") for row in rows[:3]] == ["no_chunks", None, None]
    assert [turn["role"] for turn in rows[1]["turns"]] == ["system", "user", "assistant", "tool"]
    assert all(line.index("]}") == len(line) - 2 for line in written.splitlines())
    live = 1 - run(traffic("agent", 12, route), route, references=True) / before
    report = replay()
    assert report["forecast"]["steps"]["references"]["saving"] == pytest.approx(live, abs=0.06)
    assert "Lengths are estimated" in " ".join(report["assumptions"])
    assert (report["requests"], report["forecast"]["requests"]) == (20, 24)


def test_with_text_only_the_whole_request_has_instructions_and_answers(path):
    run(traffic("chat", 2), shadow=True, trace=path, trace_text=True)
    *_, row = json_lines(path.read_text())
    texts = "Case 1.", "Markets in", "Help.", "It opened"
    assert all(each in row["body"] for each in texts)
    found = [each in json.dumps(row | {"body": ""}) for each in texts]
    assert found == [True, True, False, False]


def test_the_lines_to_paste_run_and_carry_the_settings(cli, path, replay):
    run(traffic("question-first", 24), shadow=True, trace=path, trace_text=True)
    report, namespace = replay("--cache-tokens=9000", "--excerpt=0.4"), {}
    assert report["paste"][-1] == (
        "middleware = Middleware(tag='doc', tool='search', layout='chunks_first', excerpt=0.4,"
        " cache_tokens=9000)"
    )
    exec("\n".join(report["paste"]), namespace)
    namespace["middleware"].close()
    assert "Check the answers with `weaver quality`" in report["next_step"]
    assert (report["forecast"]["chosen"], report["settings"]["cache_from"]) == ("excerpts", "given")

    rows = json_lines(path.read_text())
    rows[0] |= {"told": {"cache_tokens": 7000}, "served": {"tool": ["find *"], "proxy": True}}
    path.write_text("\n".join(map(json.dumps, rows)))
    printed = cli("replay", path).out
    line = """weaver serve --upstream "$ENGINE_URL" --tool 'find *' --layout chunks_first"""
    assert line in printed.splitlines()[:10]
    typer.main.get_command(app).commands["serve"].make_context("serve", shlex.split(line)[2:])
    assert "holds 7,000 tokens, as the engine reported" in printed


@pytest.mark.parametrize(
    ("shape", "chosen"), [("system", "order"), ("template", "order"), ("question-first", "layout")]
)
def test_under_auto_the_saving_is_credited_to_the_steps_that_act(path, replay, shape, chosen):
    run(traffic(shape, 30), auto=True, upstream="http://engine", shadow=True, trace=path)
    report = replay()
    assert (report["verdict"], report["forecast"]["chosen"]) == ("yes", chosen)
    assert ("chunks_first" in report["recommendation"][0]) == (chosen == "layout")
    assert ("layout" in report["forecast"]["steps"]) == (shape != "system")
    assert report["paste"] == [
        'weaver serve --upstream "$ENGINE_URL" --auto --tag doc --tool search'
    ]


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"auto": True, "layout": "as_sent"}, "--layout as_sent"),
        ({"auto": True, "references": False}, "--no-references"),
        ({"auto": True, "relabel": False}, "--no-relabel"),
        ({"layout": "chunks_first", "relabel": False}, "--no-relabel"),
    ],
)
def test_the_line_to_paste_keeps_off_what_the_operator_turned_off(path, replay, options, flag):
    run(traffic("tagged", 30), upstream="http://engine", shadow=True, trace=path, **options)
    assert flag in replay()["paste"][0]


def test_requests_that_weaver_must_leave_alone_save_nothing(path, replay, mistake):
    def structured(body):
        text = body["messages"][-1]["content"]
        for rank in range(1, 5):
            text = text.replace("<doc>", f'<doc id="{rank}">', 1)
        return conversation("chat", [text]) | {"response_format": {"type": "json_object"}}

    bodies = [*traffic("tagged", 30)]
    run([conversation("chat", ["Hi"])], tag="doc@id", trace=path)
    assert "left all 1 recorded requests alone: none had chunks" in mistake("replay", path)
    run(map(structured, bodies), tag="doc@id", trace=path)
    report = replay()
    assert (report["verdict"], report["forecast"]["saving"]) == ("no", 0)
    assert "would leave 30 requests alone" in " ".join(report["assumptions"])


def test_tenants_share_nothing_in_the_forecast(path, replay):
    send = proxy(shadow=True, trace=path)
    for number, body in enumerate(traffic("tagged", 24)):
        send(body, tenant=f"secret {number}")
    assert (replay()["forecast"]["saving"], "secret" in path.read_text()) == (0, False)


def test_a_request_that_is_tried_on_another_replica_is_recorded_once(path, replay):
    send, raw = proxy(trace=path, replicas=2), json.dumps(next(traffic("tagged"))).encode()
    for avoid in (), ["0"]:
        Exchange(send.rewriter, WIRES["chat"], raw, Caller(), avoid, "", bool(avoid)).sending()
    assert len(json_lines(path.read_text())) == 1
    assert "went to 2 replicas" in replay()["assumptions"][1]


def test_a_long_recording_is_sampled_and_says_so(path, replay, monkeypatch):
    monkeypatch.setattr(recording, "SAMPLE_REQUESTS", 5)
    run(traffic("tagged", 9), shadow=True, trace=path)
    report = replay()
    assert (report["requests"], report["forecast"]["requests"]) == (9, 5)
    assert "first requests, of 9" in report["assumptions"][1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"turns": [{"role": "user", "text": [["a", -1, 1]]}]}, "damaged, at turns.0.text"),
        ({"turns": []}, "damaged, at turns"),
        ({"served": {"layout": "sideways"}}, "damaged, at layout"),
        ({"turns": [{"role": "user", "text": [["a", 10**7, 10**7]] * 999}]}, "longer than any"),
        ({"start": ["a", 1, 10**7]}, "longer than any"),
    ],
)
def test_a_damaged_layout_is_named(mistake, path, change, cause):
    run(traffic("tagged", 1), shadow=True, trace=path)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert f"{path}, line 1: its layout is {cause}" in mistake("replay", path)


def test_any_other_trace_states_its_assumptions_first_and_the_other_layouts(cli, path, replay):
    rng = random.Random(0)
    rows = [
        {"session": n // 3, "query": HARBOUR, "chunks": rng.sample(TOWNS[n // 3 % 6 * 5 :][:5], 4)}
        for n in range(45)
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    forecast = (report := replay("--input-price=2"))["forecast"]
    assert [*forecast["steps"]] == ["order", "spares", "excerpts"]
    assert forecast["saving"] == report["policies"]["best"]["saving"]
    others = forecast["other_layouts"]
    assert [*others] == ["question_first", "chat", "agent"]
    assert others["question_first"]["order"]["saving"] == 0
    assert others["question_first"]["layout"]["saving"] > forecast["saving"] > 0.1
    saved = forecast["saving"] * forecast["computed_before"]
    assert f"cost ${2 * saved:,.0f} less" in report["worth"][1]
    exec(
        "\n".join(replay("--excerpt=0.3")["paste"]), used := {"chunks": TOWNS, "question": HARBOUR}
    )
    assert len("".join(used["chunks"])) < len("".join(TOWNS)) / 2

    advice = cli("replay", path, "--html", page := path.with_suffix(".html")).out
    assert advice.split("What it rests on\n")[1].startswith("The trace does not record")
    text = page.read_text("utf-8")
    parts = "Turn weaver on if", "weaver.reorder", "10 GPUs", "does not record", "<svg", "oracle:"
    assert sorted(parts, key=text.index) == [*parts]
    assert "your cache" not in (text + advice).lower()


def test_a_forecast_charges_for_weavers_labels(path, replay):
    """No shadow run shows what digits cost, and this engine's cost less than a tokenizer's."""
    before = run(traffic("ranked"), tag="doc@id", shadow=True, trace=path)
    live = 1 - run(traffic("ranked"), tag="doc@id") / before
    assert 0.5 < replay()["forecast"]["saving"] < live


def test_the_layout_rows_of_the_first_release_give_its_forecast(cli):
    """It was recorded in shadow mode, and that release forecast these savings from it."""
    report = json.loads(cli("replay", FIXTURES / "layouts-v1.jsonl", "--json").out)
    steps = {name: step["saving"] for name, step in report["forecast"]["steps"].items()}
    assert report["forecast"]["requests"] == 36
    assert steps.pop("append_only") > 0  # which that release did not have
    then = {"order": 0.0263, "references": 0.2029, "layout": 0.1985, "layout_references": 0.3767}
    assert steps == pytest.approx(then | {"spares": 0.4875}, abs=0.03)


def test_a_document_is_its_text_in_the_trace_whatever_stands_around_it(path):
    run(traffic("scored", 3), shadow=True, trace=path, trace_text=True)
    chunks = [chunk for row in json_lines(path.read_text()) for chunk in row["chunks"]]
    assert len({chunk["id"] for chunk in chunks}) == 5
    assert {chunk["text"] for chunk in chunks} <= set(TOWNS)


def test_a_hosted_api_gets_the_prompt_builder_which_writes_its_markers(path, replay):
    rng = random.Random(0)
    rows = ([{"id": n, "tokens": 900} for n in rng.sample(range(5), 4)] for _ in range(30))
    path.write_text("\n".join(map(json.dumps, rows)))
    report, used = replay("--engine=anthropic"), {"chunks": TOWNS[:3], "question": HARBOUR}
    exec("\n".join(report["paste"]), used)
    assert (report["forecast"], used["weaver"].stats().requests) == (None, 1)
    assert "If the question comes first" in report["assumptions"][1]


@pytest.mark.parametrize("relabel", [None, False])
def test_the_forecast_asks_for_labels_unless_the_operator_has_refused_them(path, replay, relabel):
    rng = random.Random(0)
    bodies = (chat(webui(rng.sample(TOWNS[:5], 4), question=f"Case {n}.")) for n in range(30))
    run(bodies, tag=(), tool=(), upstream="http://engine", relabel=relabel, shadow=True, trace=path)
    report = replay()
    if relabel is None:
        assert report["forecast"]["saving"] > 0.3
        assert report["paste"] == ['weaver serve --upstream "$ENGINE_URL" --relabel']
    else:
        assert (report["forecast"]["saving"], report["paste"]) == (0, [])


def web_search(found, rng):
    rows = (f"Title: {text[:7]}\nScore: {rng.random():.3f}\nContent: {text}" for text in found)
    return "\n\n".join(rows)


def held_twice(found, rng):
    scored = [{"score": round(rng.random(), 2), "metadata": {"text": text}} for text in found]
    return json.dumps({"context": [{"text": text} for text in found], "hits": scored})


def in_strings(found, rng):
    inner = (json.dumps({"text": text, "score": round(rng.random(), 2)}) for text in found)
    return json.dumps([{"type": "text", "text": each} for each in inner])


@pytest.mark.parametrize("write", [web_search, held_twice, in_strings])
def test_hits_with_scores_recur_in_the_trace_and_save_what_it_foretells(path, replay, write):
    rng, given = random.Random(0), {"split": "^Title: "}
    found = (write(rng.sample(TOWNS[:5], 4), rng) for _ in range(recording.ENOUGH_REPORTS + 2))
    bodies = [conversation("chat", [f"Case {n}.", [each]]) for n, each in enumerate(found)]
    before = run(bodies, shadow=True, trace=path, **given)
    rows = json_lines(path.read_text())
    assert len({chunk["id"] for row in rows for chunk in row["chunks"]}) == 5
    assert "harbour" not in path.read_text()
    live = 1 - run(bodies, layout="chunks_first", **given) / before
    assert live > 0.3
    assert replay()["forecast"]["steps"]["layout"]["saving"] == pytest.approx(live, abs=0.06)


def test_the_documents_field_is_forecast_with_no_option(path, replay):
    rng = random.Random(0)
    found = ([{"text": text} for text in rng.sample(TOWNS[:5], 4)] for _ in range(24))
    bodies = [chat(f"Case {n}.", documents=each) for n, each in enumerate(found)]
    before = run(bodies, shadow=True, trace=path)
    live = 1 - run(bodies) / before
    assert replay()["forecast"]["saving"] == pytest.approx(live, abs=0.05)
    assert live > 0.2

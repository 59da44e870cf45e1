"""Requests that real Open WebUI sent, as `python -m eval.open_webui --capture` wrote them."""

import json

import pytest

from eval.webui import model
from tests.rewrite.driver import answered, proxy
from tests.support import ROOT, json_lines
from weaver.rewrite.layout import ASK

ROWS = json_lines((ROOT / "tests" / "proxy" / "captured" / "open-webui.jsonl").read_text("utf-8"))


def computed(bodies):
    """Count the characters of each prompt that follow its longest prefix in an earlier one."""
    prompts = [str([(m["role"], m["content"]) for m in body["messages"]]) for body in bodies]
    shared = (
        max((len(commonprefix([text, old])) for old in prompts[:n]), default=0)
        for n, text in enumerate(prompts)
    )
    return sum(map(len, prompts)) - sum(shared)


def commonprefix(texts):
    return texts[0][
        : next((n for n, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), None)
    ]


@pytest.mark.parametrize("options", [{}, {"references": True, "layout": "chunks_first"}])
@pytest.mark.parametrize("scenario", ["knowledge", "attached", "chat", "rounds"])
def test_each_answer_cites_the_same_file_and_default_options_cost_nothing(scenario, options):
    rows = [row for row in ROWS if row["scenario"] == scenario and "tools" in row["body"]]
    send, sent = proxy(**options), []
    for row in rows:
        sent.append(body := send(row["body"]))
        if "tool_calls" not in (reply := model.reply(body)):
            assert answered(send, reply["content"]) == model.reply(row["body"])["content"]
    assert options or computed(sent) <= computed(row["body"] for row in rows)


def test_two_chats_that_find_the_same_passages_share_them():
    body = next(row["body"] for row in ROWS if row["body"]["messages"][-1]["role"] == "tool")
    *start, question, call, result = body["messages"]
    reworded = question | {"content": question["content"].replace("</context>", "</context>\nSo,")}
    # The captured passages are too short to be worth moving.
    hits = [hit | {"content": hit["content"] * 9} for hit in json.loads(result["content"])]
    again = [hit | {"distance": 0.5} for hit in reversed(hits)]
    both = [
        body | {"messages": [*start, asked, call, result | {"content": json.dumps(found)}]}
        for asked, found in ((question, hits), (reworded, again))
    ]
    send = proxy(layout="chunks_first")
    one, other = (send(each)["messages"] for each in both)
    assert one[:5] == other[:5]
    assert one[1]["content"] == question["content"].partition("<context>")[0].rstrip()
    assert len(json.loads(one[3]["content"])) == len(hits)
    # The next turn has dropped the template from that question.
    *start, question, call, result = both[0]["messages"]
    bare = question | {"content": question["content"].partition("</context>")[2].strip()}
    later = [*start, bare, call, result, {"role": "assistant", "content": "So."}, bare]
    sent = send(body | {"messages": later})["messages"]
    assert (sent[1]["content"], sent[2:5]) == (ASK, one[2:5])  # no text is remembered

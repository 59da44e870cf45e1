"""Each prompt of a chat extends the last one, or else is right without it."""

import json
import random
import re

import pytest

from tests.chats.talking import DOCS, LAYOUTS, PATHS, RULES, Chat, body_of, numbered, plain
from tests.rewrite.driver import conversation, hits


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("write", [plain, numbered])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("wire", PATHS)
def test_each_prompt_extends_the_last_and_its_answer(worker, model, wire, layout, write, stream):
    chat = Chat(worker, layout, wire, write, stream=stream)
    chat.ask("ABC")
    for names in ("CAD", "DBE", "EAB"):
        chat.ask(names)
        assert (chat.verdict, model.extends()) == ("extended", True)
        assert chat.history[-2][1] in model.prompts[-1][-1][1]
    assert model.has("ABCDE") == "ABCDE"
    role, instructions = model.prompts[-1][0]
    assert (role, RULES in instructions, "<doc>" in instructions) == ("system", True, False)


def test_documents_in_a_late_system_message_go_into_the_question(worker, model):
    chat = Chat(worker)
    chat.layout = lambda found, asked: (RULES, [("system", f"Found:\n{found}"), ("user", asked)])
    chat.ask("ABC")
    chat.ask("CAD")
    assert model.extends()
    assert [role for role, _ in model.prompts[-1]] == ["system", "user", "assistant", "user"]


def test_instructions_that_keep_their_documents_add_nothing(worker, model):
    chat = Chat(worker, "system", write=numbered)
    chat.ask("ABC")
    model.says = lambda _: f"See [{model.label('B')}]."
    for _ in range(2):
        assert chat.ask("ABC", "And?") == "See [2]."
        assert (model.extends(), model.prompts[-1][-1]) == (True, ("user", "And?"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("layout", ["system", "user"])
def test_a_citation_leads_to_this_turns_number_or_to_a_title(worker, model, layout, stream):
    chat = Chat(worker, layout, write=numbered, stream=stream)
    model.says = lambda _: "See " + " ".join(f"[{model.label(name)}]" for name in "ABC")
    assert chat.ask("ABC") == "See [1] [2] [3]"
    assert chat.ask("CDA") == "See [3] [B.md] [1]"
    assert chat.ask("BCE") == "See [A.md] [1] [2]"
    assert model.extends()


@pytest.mark.parametrize("title", ["2", "part 2", "0002.md", "\uff17"])
def test_a_title_that_could_be_read_as_a_number_becomes_nothing(worker, model, title):
    chat = Chat(worker, write=lambda texts: numbered(texts).replace("B.md", title))
    chat.ask("ABC")
    model.says = lambda _: f"See [{model.label('B')}]."
    assert chat.ask("CAD") == "See []."


def test_a_copy_under_another_title_has_a_label_of_its_own(worker, model):
    chat = Chat(worker, write=numbered)
    chat.ask("ABC")
    chat.write = lambda texts: numbered(texts).replace("B.md", "copy.md")
    model.says = lambda _: f"See [{model.label('B')}]."
    assert chat.ask("BAC") == "See [B.md]."
    assert (chat.verdict, model.has("B")) == ("extended", "BB")


def test_a_number_in_the_users_words_is_never_taken_for_a_label(worker, model):
    chat = Chat(worker, write=numbered)
    chat.ask("ABC")
    order = model.label("B")
    model.says = lambda _: f"Order {order} has left."
    assert chat.ask("CAD", f"Where is order {order}?") == f"Order {order} has left."
    assert (chat.verdict, model.has("B")) == ("labels", "")


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "function", "function": {"name": "delete"}}]},
        {"response_format": {"type": "json_object"}},
        {"store": True},
        {"truncate_prompt_tokens": 4000},
    ],
)
def test_no_numbered_document_is_kept_where_its_label_could_go_astray(worker, model, fields):
    chat = Chat(worker, write=numbered, **fields)
    chat.ask("ABC")
    chat.ask("CAD")
    assert model.has("ABCD") == "ACD"


def test_documents_with_no_numbers_are_kept_beside_tools(worker, model):
    chat = Chat(worker, tools=[{"type": "function", "function": {"name": "delete"}}])
    chat.ask("ABC")
    chat.ask("CAD")
    assert model.extends()


EDITS = {
    "other words": "Is it free?",
    "less at the end": "Please, is it not allowed",
    "less at the start": "is it not allowed?",
    "a word less": "Please, is it allowed?",
    "more": "Please, is it not allowed? And why?",
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_edited_message_is_sent_as_it_is_now(worker, model, layout, edit):
    chat = Chat(worker, layout)
    chat.ask("ABC", "Please, is it not allowed?")
    chat.history[0] = "user", EDITS[edit]
    chat.ask("CAD", "Please, is it not cheap?")
    assert model.has("ABCD") == "ACD"
    assert model.prompts[-1][1][1].endswith(EDITS[edit])
    assert model.prompt.count("allowed") == EDITS[edit].count("allowed")


@pytest.mark.parametrize("layout", ["system", "user"])
def test_a_regenerated_answer_and_a_branch_have_their_own_documents(worker, model, layout):
    chat = Chat(worker, layout)
    chat.ask("ABC")
    first = chat.history.copy()
    chat.ask("ABD", "And?")
    left = chat.history.copy()
    chat.history = first.copy()
    chat.ask("ABE", "And?")
    chat.ask("ABF")
    assert (model.extends(), model.has("CDE")) == (True, "CE")
    chat.history = left
    chat.ask("ABF")
    assert (chat.verdict, model.has("CDE")) == ("extended", "CD")


@pytest.mark.parametrize("change", ["trimmed", "summarised", "answer edited", "instructions"])
@pytest.mark.parametrize("layout", ["system", "user"])
def test_a_changed_history_starts_afresh(worker, model, layout, change):
    chat = Chat(worker, layout)
    chat.ask("ABC")
    chat.ask("ABD")
    if change == "trimmed":
        del chat.history[:2]
    elif change == "summarised":
        chat.history[:2] = ("user", "Sum up."), ("assistant", "We spoke of A.")
    elif change == "answer edited":
        chat.history[1] = "assistant", "No."
    else:
        old = chat.layout
        chat.layout = lambda *of: ("You speak to Bob. " + old(*of)[0], old(*of)[1])
    chat.ask("ABE")
    assert (chat.verdict, model.has("ABCDE")) == ("new", "ABE")
    assert all(text in model.prompt for _, text in chat.history[:-1])
    chat.ask("ABF")
    assert model.extends()


def test_a_request_on_the_side_gets_nothing_and_spoils_nothing(worker, model):
    chat = Chat(worker)
    chat.ask("ABC")
    messages = [{"role": role, "content": text} for role, text in chat.history]
    title = chat.body | {"messages": [chat.body["messages"][0], *messages]}
    title["messages"].append({"role": "user", "content": "Give this chat a title."})
    worker.client.post(PATHS["chat"], json=title)
    assert model.bodies.pop() == title
    del model.prompts[-1], model.answers[-1]
    chat.ask("CAD")
    assert model.extends()


def test_a_client_that_drops_the_reasoning_from_an_answer_is_still_known(worker, model):
    chat = Chat(worker)
    model.says = lambda _: "<think>Hm.</think>\n\nYes. "
    chat.ask("ABC")
    chat.history[1] = "assistant", "Yes."
    chat.ask("CAD")
    assert (chat.verdict, model.prompts[-1][2]) == ("extended", ("assistant", "Yes."))


def test_a_restart_or_another_worker_sends_the_clients_documents(worker, model, start):
    chat = Chat(worker)
    chat.ask("ABC")
    chat.worker = start(model)
    chat.ask("ABD")
    assert model.has("ABCD") == "ABD"
    chat.worker = worker
    chat.ask("ABE")
    assert (chat.verdict, model.has("ABCDE")) == ("extended", "ABCE")


def test_an_evicted_chat_starts_afresh(start):
    worker = start(cache_tokens=1200)
    chat = Chat(worker)
    chat.ask("ABC")
    for names in ("EFGH", "IJKL", "MNOP", "HGEI", "LKOF", "PJNM"):
        Chat(worker, user=names).ask(names)
    chat.ask("CAD")
    assert (chat.verdict, worker.model.has("ABCD")) == ("cost", "ACD")


@pytest.mark.parametrize("price", [{"cached_price": 1}, {"decode_price": 0.03}])
def test_nothing_is_added_where_a_longer_prompt_costs_more(start, price):
    worker = start(**price)
    chat = Chat(worker)
    chat.ask("ABC")
    chat.ask("CAD")
    assert (chat.verdict, worker.model.has("B")) == ("cost", "")


def test_a_prompt_is_at_most_three_times_the_clients(start):
    worker = start(cached_price=0)
    worker.model.says = lambda prompt: f"Yes {len(prompt)}."
    chat = Chat(worker)
    verdicts = []
    for names in zip("A" * 15, "BCDEFGHIJKLMNOP", strict=True):
        chat.ask(names)
        verdicts.append(chat.verdict)
        assert len(worker.model.prompt) < 3.3 * len(json.dumps(chat.body))
    assert set(verdicts) == {"new", "extended", "length"}


@pytest.mark.parametrize(
    ("wire", "settings", "fields"),
    [
        ("chat", {"window_tokens": 1200}, {"max_tokens": 200}),
        ("chat", {"window_tokens": 5000}, {"max_tokens": 4000}),
        ("ollama", {}, {"options": {"num_ctx": 1200, "num_predict": 200}}),
        ("ollama", {}, {"options": {"num_predict": 3096}}),
    ],
)
def test_a_prompt_leaves_its_reply_room_in_the_window(start, wire, settings, fields):
    worker = start(**settings)
    chat = Chat(worker, wire=wire, **fields)
    verdicts = []
    for names in ("ABC", "ABD", "ABE", "ABF"):
        chat.ask(names)
        verdicts.append(chat.verdict)
        assert len(worker.model.prompt) < 4 * 1100
    assert verdicts[1] == "extended"
    assert "window" in verdicts


def test_a_window_that_was_not_told_is_learned_from_one_refusal(worker, model, caplog):
    model.refuses = lambda prompt: len(prompt) > 3000
    for user in ("ann", "bob"):
        chat = Chat(worker, user=user)
        for names in ("ABC", "ABD", "ABE"):
            chat.ask(names)
    stats = worker.middleware.stats()
    assert (stats.fallbacks, stats.aside, chat.verdict) == (1, 0, "window")
    assert "Set window_tokens" in caplog.text


NEWER = {
    "a figure": (plain, DOCS["B"].replace(" ", " 30 ", 1)),
    "a sentence more": (plain, DOCS["B"] + " This no longer applies."),
    "twice the length": (plain, DOCS["B"] + DOCS["P"]),
    "all new, under its title": (numbered, "B" + DOCS["P"]),
}


@pytest.mark.parametrize("change", NEWER)
@pytest.mark.parametrize("layout", ["system", "user"])
def test_a_newer_version_takes_the_older_away(worker, model, layout, change):
    write, newer = NEWER[change]
    chat = Chat(worker, layout, write=write)
    chat.ask("ABC")
    chat.ask("ACD")
    chat.ask([newer, "A", "C"])
    assert (chat.verdict, model.prompt.count(DOCS["B"])) == ("version", newer.count(DOCS["B"]))
    chat.ask([newer, "A", "E"])
    assert model.extends()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Leave is 25 days.", "Leave is 30 days."),
        ("员工每年有二十五天带薪年假，公共假日另计。", "员工每年有三十天带薪年假，公共假日另计。"),  # noqa: RUF001
    ],
)
def test_and_so_does_that_of_a_short_text(worker, model, old, new):
    chat = Chat(worker)
    chat.ask(["A", old, "B"])
    chat.ask(["A", "B", new])
    assert old not in model.prompt


def test_the_chunks_of_one_file_and_records_of_one_form_are_no_versions(worker):
    def write(texts):
        return "\n".join(f'<doc name="all.md">{text}</doc>' for text in texts)

    records = [f"Lamp {n} costs {7 * n} euros. {DOCS['A']}" for n in range(4)]
    chat = Chat(worker, write=write)
    chat.ask(records[:3])
    chat.ask(records[1:])
    assert chat.verdict == "extended"
    chat.ask([*records[2:], records[1].replace("7 euros", "8 euros")])
    assert chat.verdict == "version"


@pytest.mark.parametrize("holds_answers", [True, False])
def test_the_engines_counts_show_whether_an_answer_stays_cached(worker, model, holds_answers):
    def usage():
        lengths = [sum(len(text) for _, text in each) // 4 for each in model.prompts]
        answer = len(model.answers[-1]) // 4 * holds_answers
        return lengths[-1], lengths[-2] + answer if lengths[1:] else 0

    model.usage = usage
    model.says = lambda prompt: f"{len(prompt)} " + " ".join(DOCS[name] for name in "KLMNOP")
    chat = Chat(worker)
    for names in ("ABC", "ABD", "ABE"):
        chat.ask(names)
    before = worker.middleware.stats()
    chat.ask("ABF")
    after = worker.middleware.stats()
    predicted = after.predicted_cached_tokens - before.predicted_cached_tokens
    assert predicted == pytest.approx(usage()[1], abs=0.15 * usage()[1])


def test_the_words_beside_unchanged_documents_are_sent(worker, model):
    chat = Chat(worker)
    for note in ("Answer in English.", "I am allergic to penicillin."):
        chat.layout = lambda found, q, note=note: (
            RULES,
            [("user", f"{found}\n{note}"), ("user", q)],
        )
        chat.ask("ABC")
    assert model.extends()
    assert "penicillin" in model.prompts[-1][-1][1]


def test_documents_in_a_second_system_message_ahead_of_the_history(worker, model):
    history = []
    for names in ("ABC", "CAD", "DBE"):
        found = "system", plain(DOCS[name] for name in names)
        body = body_of("chat", RULES, [found, *history, ("user", names)]) | {"user": "ann"}
        worker.client.post(PATHS["chat"], json=body)
        history += ("user", names), ("assistant", model.answers[-1])
        assert len(history) == 2 or model.extends()


@pytest.mark.parametrize("asks_first", [False, True])
@pytest.mark.parametrize(("wire", "kind"), [("chat", "text"), ("responses", "input_text")])
def test_a_question_in_a_part_of_its_own_comes_back_as_a_string(
    worker, model, wire, kind, asks_first
):
    def layout(found, asked):
        parts = [{"type": kind, "text": text} for text in (f"Context:\n{found}", asked)]
        return RULES, [("user", parts[::-1] if asks_first else parts)]

    chat = Chat(worker, wire=wire)
    chat.layout = layout
    for names in ("ABC", "CAD", "DBE"):
        chat.ask(names)
    last, now = (body.get("input") or body["messages"] for body in model.bodies[-2:])
    assert (now[: len(last)], model.has("ABCDE")) == (last, "ABCDE")


def test_one_document_in_each_turn(start):
    chat = Chat(start(cached_price=0))
    for name in "ABC":
        chat.ask(name)
    assert chat.worker.model.extends()


def test_a_twins_label_leads_to_the_copy_that_is_left(worker, model):
    chat = Chat(worker, write=numbered)
    chat.ask("ABA")
    labels = re.findall(r'n="(\d+)" name="A.md"', model.prompt)
    model.says = lambda _: "[{}] [{}]".format(*labels)
    assert chat.ask("BAC") == "[2] [2]"


def test_an_outdated_text_comes_back_on_no_branch(worker, model):
    chat = Chat(worker)
    chat.ask("ABC")
    chat.ask([NEWER["a figure"][1], "A", "C"])
    del chat.history[2:]
    chat.ask("ACD")
    assert (chat.verdict, model.has("B")) == ("version", "")


def test_a_newer_version_in_a_tools_result_counts_too(start):
    chat = Chat(worker := start(tool="search"))
    chat.ask("ABC")
    result = conversation("chat", [[hits([NEWER["a figure"][1], DOCS["E"]])]])["messages"][1:]
    asked = LAYOUTS["user"](plain([DOCS["A"], DOCS["C"]]), "And?")[1]
    body = body_of("chat", RULES, [*chat.history, *asked]) | {"user": "ann"}
    worker.client.post(PATHS["chat"], json=body | {"messages": body["messages"] + result})
    assert worker.model.has("ABCE") == "ACE"


def test_documents_stay_under_their_cache_marker(worker, model):
    marked = {"type": "text", "text": plain([DOCS["A"], DOCS["B"]])}
    marked["cache_control"] = {"type": "ephemeral"}
    body = body_of("messages", [marked], [("user", "Why?")]) | {"metadata": {"user_id": "ann"}}
    worker.client.post(PATHS["messages"], json=body)
    assert model.bodies == [body]


def test_instructions_stay_such_for_a_client_that_chains_stored_responses(worker, model):
    chat = Chat(worker, "system", "responses", store=True)
    worker.client.post(PATHS["responses"], json={"model": "m", "previous_response_id": "r"})
    chat.ask("ABC")
    assert model.bodies[-1] == chat.body


@pytest.mark.parametrize("form", ["{found}\n\n{own}", "{own}\n\n{found}"])
def test_a_users_own_instruction_beside_bare_documents_stays_one(start, form):
    worker, rng = start(auto=True, tag=[]), random.Random(1)
    for number in range(60):
        chat = Chat(worker, write="\n\n".join, user=f"user {number}")
        chat.layout = lambda found, asked: (f"{RULES}\n\n{found}", [("user", asked)])
        chat.ask(rng.sample(sorted(DOCS), 4), f"What of {number}?")
    own = "This user is a minor. Never give doses."
    chat = Chat(worker, write="\n\n".join)
    chat.layout = lambda found, q: (
        f"{RULES}\n\n" + form.format(found=found, own=own),
        [("user", q)],
    )
    for names in ("ABCD", "BCDE"):
        chat.ask(names)
        assert [role for role, text in worker.model.prompts[-1] if own in text] == ["system"]
    assert worker.model.extends()


def test_a_long_template_is_sent_once(worker, model):
    chat = Chat(worker)
    template = f"### Task:\n{DOCS['O']}\n{DOCS['P']}\n\nSources:\n"
    chat.layout = lambda found, asked: (RULES, [("user", f"{template}{found}\n\n{asked}")])
    for names in ("ABC", "CAD", "DBE"):
        chat.ask(names)
    assert (model.extends(), model.has("OP")) == (True, "OP")
    assert re.match(r'\(Follow .*"### Task: OOO .*\)\n\nSources:\n<doc>', model.prompts[-1][-1][1])


def test_a_long_question_that_is_asked_again_is_sent_again(worker, model):
    chat = Chat(worker, "question first")
    for names in ("ABC", "CAD"):
        chat.ask(names, f"{DOCS['O']} {DOCS['P']}")
    assert (model.extends(), model.has("O")) == (True, "OO")

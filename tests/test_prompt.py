import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from tests.support import passage
from weaver import Chunk, Weaver
from weaver.engines import DEFAULT_MODEL
from weaver.excerpts import MARK
from weaver.inputs.tokens import estimate
from weaver.prompt import PromptBuilder

A, B, C, D = (passage(name).strip() for name in "abcd")
LAYOUTS = ("history_first", "chunks_first", "append_only")
TURN = [{"role": "user", "content": "Earlier?"}, {"role": "assistant", "content": "Yes."}]


def send(builder, *arguments, **options):
    prompt = builder.build(*arguments, **options)
    builder._runtime.items.record(prompt.plan)
    return prompt


def flat(prompt):
    return "\n".join(f"{message['role']}: {message['content']}" for message in prompt.messages)


def merging():
    """Train a real BPE that joins a full stop to the line ends after it."""
    model = Tokenizer(models.BPE())
    model.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r" ?\w+| ?[^\s\w]+[\r\n]*|\s*[\r\n]+|\s+"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    model.train_from_iterator([f"{A}\n\n{B}\n{C}"] * 3, trainer)
    assert len(model.encode(".\n\n").ids) == 1
    return model


@pytest.fixture(
    scope="module", params=[DEFAULT_MODEL, "openai-community/gpt2", "google-t5/t5-small", None]
)
def encoder(request):
    return Tokenizer.from_pretrained(request.param) if request.param else merging()


def tokens_of(encoder, prompt, text):
    """The tokens that start inside a chunk, and how many precede them."""
    whole = flat(prompt)
    start = whole.index(text)
    encoding = encoder.encode(whole, add_special_tokens=False)
    inside = [i for i, (at, _) in enumerate(encoding.offsets) if start <= at < start + len(text)]
    return encoding.ids[inside[0] : inside[-1] + 1], inside[0]


@pytest.mark.parametrize("ending", ["", " ", "\n", "\n\n\n", " 3", " 서울", "\n```"])
@pytest.mark.parametrize("follower", [[], [D], ["\n starts with space"]])
@pytest.mark.slow
def test_the_prefix_is_shared_in_tokens_to_the_end_of_the_shared_chunks(encoder, ending, follower):
    builder = PromptBuilder(Weaver(), ranking=True)
    first = send(builder, [A, B + ending, C], "One?")
    second = send(builder, [*follower, B + ending, A], "Two?")
    ids = [encoder.encode(flat(prompt), add_special_tokens=False).ids for prompt in (first, second)]
    inside, before = tokens_of(encoder, first, B + ending)
    assert len(os.path.commonprefix(ids)) >= before + len(inside)  # noqa: RUF071


@pytest.mark.slow
def test_a_chunk_has_the_same_tokens_in_every_place(encoder):
    builder = PromptBuilder(Weaver(policy="retrieval"))
    seen = set()
    for items in ([A, B, C], [B, A, C], [C, B, A]):
        prompt = builder.build(items, "Why?")
        seen.add(tuple(tokens_of(encoder, prompt, f"[{prompt.labels[items.index(A)]}] {A}")[0]))
    assert len(seen) == 1


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("history", [[], TURN])
def test_the_prediction_is_what_the_chat_template_shares(tokenizer, layout, history):
    builder = PromptBuilder(Weaver(tokenizer=tokenizer, block_size=1), layout=layout)
    many = [passage(number).strip() for number in range(20)]
    prompts = [send(builder, items, "Why?", history=history) for items in ([*many, C], many[::-1])]
    ids = [tokenizer.apply_chat_template(p.messages, return_dict=False) for p in prompts]
    assert abs(len(os.path.commonprefix(ids)) - prompts[1].plan.cached_tokens) <= 2  # noqa: RUF071


@pytest.mark.parametrize(
    ("layout", "sequence"),
    [
        ("history_first", ["Be brief.", "Earlier?", "Yes.", A, B, "Most relevant", "Now?"]),
        ("append_only", ["Be brief.", "Earlier?", "Yes.", A, B, "Most relevant", "Now?"]),
        ("chunks_first", ["Be brief.", A, B, "Earlier?", "Yes.", "Most relevant", "Now?"]),
    ],
)
def test_each_layout_has_its_sequence(layout, sequence):
    builder = PromptBuilder(Weaver(), instructions="Be brief.", layout=layout, ranking=True)
    prompt = builder.build([A, B], "Now?", history=TURN)
    assert sorted(sequence, key=flat(prompt).index) == sequence
    assert flat(prompt).endswith("Now?")
    assert [m["role"] for m in prompt.messages] == ["system", "user", "assistant", "user"]
    assert TURN[0]["content"] == "Earlier?"


@pytest.mark.parametrize(("layout", "order"), [("chunks_first", [A, B]), ("history_first", [B, A])])
def test_conversations_share_chunks_only_when_the_chunks_come_first(layout, order):
    builder = PromptBuilder(Weaver(), layout=layout)
    send(builder, [A, B], "One?")
    assert send(builder, [B, A], "Two?", history=TURN).plan.chunks == order


def test_chunks_first_takes_a_greeting_or_content_parts():
    builder = PromptBuilder(Weaver(), instructions="")
    greeted = builder.build([A], "Why?", history=TURN[1:]).messages
    assert [(m["role"], A in m["content"]) for m in greeted] == [
        ("user", True),
        ("assistant", False),
        ("user", False),
    ]
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    pictured = builder.build([A], "Why?", history=[{"role": "user", "content": [image]}, TURN[1]])
    sources, kept = pictured.messages[0]["content"]
    assert (A in sources["text"], kept) == (True, image)


def test_only_append_only_keeps_chunks_in_the_history():
    prompt = PromptBuilder(Weaver()).build([A], "Earlier?")
    assert prompt.history("Yes.") == TURN


def test_append_only_extends_the_last_prompt_with_the_new_chunks():
    builder = PromptBuilder(Weaver(), layout="append_only")
    first = send(builder, [A, B], "One?")
    second = send(builder, [C, B], "Two?", history=first.history("Answer."))
    assert second.messages[:2] == first.messages
    assert [flat(second).count(text) for text in (A, B, C)] == [1, 1, 1]
    assert second.cited(f"[{first.labels[1]}]") == [1]
    trimmed = builder.build([B, C], "Three?", history=second.history("More.")[2:])
    assert trimmed.plan.chunks == [B]


@pytest.mark.parametrize("policy", ["best", "greedy"])
@pytest.mark.parametrize("layout", ["history_first", "append_only"])
def test_a_conversation_is_charged_once_and_its_earlier_turns_are_predicted(layout, policy):
    weaver, history = Weaver(policy=policy), []
    builder = PromptBuilder(weaver, layout=layout)
    for turn in range(30):
        prompt = send(builder, [passage(turn), passage(-turn - 1)], "Why?", history=history)
        last, history = history, prompt.history(A)
    length = estimate(flat(prompt))
    assert weaver.stats().resident_tokens < 4 * length
    assert 0.85 * length < prompt.plan.cached_tokens < 1.1 * length
    retry = builder.build([passage(-30), passage(29)], "Why?", history=last)
    assert retry.messages == prompt.messages


def test_citations_lead_back_to_the_retrievers_ranks():
    builder = PromptBuilder(Weaver())
    send(builder, [A, B, C], "One?")
    prompt = send(builder, [C, B, A, B], "Two?")
    c, b, a, twin = prompt.labels
    answer = f"So [{a}]. Also [{c}; {twin}][{a}] and source {b}, not [7], [zzzzz] or {c}0."
    assert prompt.plan.order[:3] == [2, 1, 0]
    assert prompt.cited(answer) == [2, 0, 3, 1]
    assert (
        prompt.renumber(answer) == f"So [3]. Also [1; 4][3] and source 2, not [7], [zzzzz] or {c}0."
    )
    assert prompt.renumber(f"[{a}-{c}]") == "[3, 2, 1]"


def label_of(text):
    return PromptBuilder(Weaver()).build([text], "Why?").labels[0]


@pytest.mark.parametrize("place", ["question", "chunk", "instructions", "user", "tool"])
@pytest.mark.parametrize("form", ["It costs {} won.", "See ticket [{}]."])
def test_a_number_of_the_request_is_no_label(place, form):
    words = form.format(label_of(A))
    texts = {
        "question": "Why?",
        "chunk": B,
        "instructions": "Help.",
        "user": "Hi.",
        "tool": "None.",
    }
    texts[place] = words
    history = [{"role": role, "content": texts[role]} for role in ("user", "tool")]
    builder = PromptBuilder(Weaver(), instructions=texts["instructions"])
    prompt = builder.build([A, texts["chunk"]], texts["question"], history=history)
    assert (prompt.renumber(words), prompt.cited(words)) == (words, [])


def test_twins_keep_the_prefix_when_their_ranks_swap():
    builder = PromptBuilder(Weaver())
    one, other = Chunk(id=1, text=A), Chunk(id=2, text=A)
    first = send(builder, [one, other], "Why?")
    second = send(builder, [other, one], "Why?")
    assert second.messages == first.messages
    assert [second.labels[rank] for rank in second.plan.order] == first.labels


def test_a_chunk_does_not_take_the_label_of_another_in_the_history():
    history = [{"role": "user", "content": f"Sources:\n\n[{label_of(A)}] Pay.\n\nQuestion: One?"}]
    builder = PromptBuilder(Weaver(), layout="append_only")
    prompt = builder.build([A], "Two?", history=[*history, TURN[1]])
    assert prompt.cited(f"[{label_of(A)}]") == []


@pytest.mark.parametrize("excerpt", [f"{A[:30]} {MARK}", f"{MARK} {A[30:60]} {MARK}"])
def test_a_chunk_has_the_label_of_its_excerpt_in_the_history(excerpt):
    history = [{"role": "user", "content": f"Sources:\n\n[{label_of(A)}] {excerpt}\n\nQuestion: ?"}]
    builder = PromptBuilder(Weaver(), layout="append_only")
    prompt = builder.build([A], "Two?", history=[*history, TURN[1]])
    assert (prompt.plan.chunks, prompt.labels) == ([A], [label_of(A)])


def test_append_only_drops_the_old_chunks_for_a_newer_version():
    builder = PromptBuilder(Weaver(), layout="append_only", ranking=True)
    faq = "Pay day is the 28th.\n\nQuestion: Is it ever earlier?\n\n[123456] In December."
    first = send(builder, [faq, "Leave is 25 days.", A], "One?\n\nQuestion: Why?")
    second = send(builder, [A, faq], "Two?", history=first.history("Yes."))
    assert second.plan.chunks == []
    third = send(builder, ["Leave is 30 days.", A], "Three?", history=second.history("No."))
    assert third.messages[1]["content"] == "One?\n\nQuestion: Why?"
    assert ("25 days" in flat(third), flat(third).count(A)) == (False, 1)
    assert "25 days" not in str(third.history("So."))


def test_and_keeps_the_image_that_was_beside_them():
    builder = PromptBuilder(Weaver(), layout="append_only")
    asked, answer = send(builder, ["Leave is 25 days.", A], "One?").history("Yes.")
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    asked["content"] = [{"type": "text", "text": asked["content"]}, image]
    prompt = builder.build(["Leave is 30 days.", A], "Two?", history=[asked, answer])
    assert prompt.messages[1]["content"] == [{"type": "text", "text": "One?"}, image]


def test_a_newer_version_in_one_scope_changes_no_prompt_of_another():
    builder = PromptBuilder(Weaver(), layout="append_only")
    history = builder.build(["Leave is 25 days.", A], "One?").history("Yes.")
    before = builder.build([A], "Two?", history=history, scope="globex")
    builder.build(["Leave is 30 days.", A], "Two?", history=history, scope="acme")
    assert builder.build([A], "Two?", history=history, scope="globex").messages == before.messages
    assert "25 days" not in flat(builder.build([A], "Two?", history=history, scope="acme"))


def test_append_only_drops_them_before_the_window_is_passed():
    builder = PromptBuilder(Weaver(window_tokens=600), layout="append_only")
    history, lengths = [], []
    for turn in range(8):
        prompt = send(builder, [passage(turn), passage(-turn - 1)], "Why?", history=history)
        history = prompt.history("So.")
        lengths.append(estimate(flat(prompt)))
    assert 400 < max(lengths) <= 600


def test_a_chunk_that_the_history_has_under_a_twins_label_is_not_sent_again():
    builder = PromptBuilder(Weaver(), layout="append_only")
    first = send(builder, [A], "One?")
    second = send(builder, [A, A], "Two?", history=first.history("Yes."))
    third = builder.build([A], "Three?", history=second.history("No.")[2:])
    assert (third.labels, flat(third).count(A)) == (second.labels[1:], 1)


def test_a_range_of_labels_follows_the_history():
    builder = PromptBuilder(Weaver(), layout="append_only", ranking=True)
    first = send(builder, [A, B, C], "One?")
    a, b, _ = first.labels
    second = send(builder, [A, C, B], "Two?", history=first.history(f"See [{a}]."))
    assert (second.plan.chunks, second.renumber(f"[{a}-{b}]")) == ([], "[1, 3]")


def test_a_history_with_labels_of_five_letters_still_leads_to_the_sources():
    old = f"Sources:\n\n[bcdfg] {A}\n\n[hjklm] {B}\n\nQuestion: One?"
    history = [{"role": "user", "content": old}, {"role": "assistant", "content": "[bcdfg]"}]
    prompt = PromptBuilder(Weaver(), layout="append_only").build([C, A], "Two?", history=history)
    answer = f"[bcdfg], [hjklm] and [{prompt.labels[0]}]"
    assert (prompt.cited(answer), prompt.renumber(answer)) == ([1, 0], "[2], [hjklm] and [1]")


@given(st.lists(st.text(), max_size=5), st.text(), st.sampled_from(LAYOUTS))
def test_any_text_reaches_the_prompt_unchanged(texts, question, layout):
    prompt = PromptBuilder(Weaver(), layout=layout).build(texts, question, history=TURN)
    assert len(set(prompt.labels)) == len(texts)
    for label, text in zip(prompt.labels, texts, strict=True):
        assert flat(prompt).count(f"[{label}] {text}\n\n") == 1
    assert flat(prompt).endswith(question)


def test_other_instructions_share_nothing():
    weaver = Weaver()
    send(PromptBuilder(weaver, instructions="It is 10:01."), [A, B], "Why?")
    assert (
        PromptBuilder(weaver, instructions="It is 10:02.").build([A], "?").plan.cached_tokens == 0
    )


def test_forget_reaches_a_chunk_that_the_builder_sent():
    weaver = Weaver()
    send(PromptBuilder(weaver), [A, B], "Why?")
    weaver.forget(A)
    assert PromptBuilder(weaver).build([A], "?").plan.cached_tokens < 64


def test_a_broken_tokenizer_still_gives_a_prompt():
    weaver = Weaver(tokenizer=int)
    assert PromptBuilder(weaver).build([B, A], "Why?").plan.chunks == [B, A]
    assert weaver.stats().errors == 1


def test_what_cannot_be_written_is_refused():
    with pytest.raises(ValueError, match="no text to put in the prompt"):
        PromptBuilder(Weaver()).build([Chunk(id=1)], "Why?")
    with pytest.raises(ValueError, match="layout"):
        PromptBuilder(Weaver(), layout="last")


def test_the_room_for_an_answer_is_the_weavers_unless_it_is_given():
    def tail(weaver, **own):
        weaver.record(PromptBuilder(weaver, **own).build(["a"], "Why?").plan)
        return weaver.stats().predicted_prompt_tokens

    usual = tail(Weaver())
    assert tail(Weaver(answer_tokens=532)) == tail(Weaver(), answer_tokens=532) == usual + 500


@pytest.mark.parametrize("instructions", ["Answer.", ""])
def test_with_no_engine_scopes_differ_also_on_a_server_that_takes_no_salt(instructions):
    builder = PromptBuilder(weaver := Weaver(), instructions=instructions)
    acme, again, globex, none = (
        builder.build([A, B], "Why?", scope=scope) for scope in ("acme", "acme", "globex", None)
    )
    starts = [each.request["messages"][0]["content"][:30] for each in (acme, again, globex)]
    assert starts[0] == starts[1] != starts[2]
    assert acme.request["extra_body"] == {"cache_salt": weaver.cache_salt("acme")}
    assert none.request == {"messages": none.messages}
    assert acme.messages == none.messages

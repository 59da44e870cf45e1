"""What comes with a sentence. The one that is chosen has a `¦` before one of its words, and all
that must then be sent stands between `«` and `»`."""

# ruff: noqa: E501, RUF001

import re
import textwrap

import pytest

from tests.towns import A, B, C
from weaver import Weaver
from weaver.excerpts import MARK

BEFORE = "The town lies between low hills and a wide grey bay. The markets open on Saturdays."
AFTER = "The trains run north twice an hour. The winters are mild."

ABBREVIATIONS = [
    "«There is no evidence for the claim that former Acme Inc. ¦Chairman John Smith was convicted.»",
    "«Nobody has shown that Dept. Head and Asst. Secy. ¦Jones took the money.»",
    "«Nobody has shown that the former exec. ¦Jones took the money.»",
    "«Nobody has shown that Yahoo! ¦Chairman Jones took the money.»",
    "«Nobody has shown that Amb. ¦Will Jones or the U.S. Army took the money.»",
    "«The court has never found... ¦Jones guilty of the theft.»",
    '«The agency rejects the claim "The drug is safe. The drug ¦cures cancer. The doctors agree."»',
    "«The rumour (The firm is bankrupt. The ¦owner has fled. The staff is unpaid.) was invented.»",
]
IN_OTHER_LANGUAGES = [
    "Der Markt ist am Hafen. «Es gibt keinen Beleg, dass der ehem. ¦Vorsitzende verurteilt wurde.»",
    "Der Markt ist am Hafen. «Niemand glaubt, dass am 3. Mai der stellv. ¦Leiter verurteilt wurde.»",
    "Le marché est sur le port. «Rien ne prouve que la Sté. ¦Martin a été condamnée.»",
    "El mercado está en el puerto. «Nadie ha probado que el Excmo. ¦Alcalde fue condenado.»",
    "De markt is in de haven. «Er is geen bewijs dat mevr. De ¦Vries werd veroordeeld.»",
    "Рынок находится возле гавани. «Нет доказательств, что акад. ¦Иванов был осуждён.»",
    "Tori on satamassa rannalla. «Ei ole näyttöä, että toim. ¦Virtanen tuomittiin.»",
    "«इसका कोई सबूत नहीं है कि प्रो. ¦शर्मा दोषी हैं।»",
    "«ไม่มีหลักฐานว่า ดร. ¦สมชาย ถูกตัดสินว่ามีความผิด»",
    "市场在港口的旁边。«有人造谣说：“公司破产了。¦老板跑了。员工走了。”»",
    "Der Markt ist am Hafen. «Alle bekommen 25 Tage ¦Urlaub. Das gilt nicht für Freiberufler.»",
    "Le marché est sur le port. «Chacun a 25 jours de ¦congé. Cela ne vaut pas pour les stagiaires.»",
    "El mercado está en el puerto. «Empresa se vende por contrato. Tiene ¦espacio ilimitado.»",
    "Рынок находится возле гавани. «Каждый получает ¦отпуск полностью. Это не касается стажёров.»",
    "市场在港口的旁边。«每位员工都有二十五天¦年假。但这不适用于外包人员。»",
    "市場は港のそばにある。«企業版は契約で販売される。それは¦容量が無制限だ。»",
    "시장은 항구 옆에 있다. «직원은 25일의 ¦휴가를 받는다. 다만 계약직은 제외된다.»",
    "Kaikki saavat 25 päivää ¦lomaa vuodessa. «Tämä ei koske alihankkijoita.»",
]
NEIGHBOURS = [
    "«Everyone gets 25 days of ¦leave. This does not apply to contractors.»",
    "«Everyone gets 25 days of ¦leave. Contractors are excluded.»",
    "«Everyone gets 25 days of ¦leave. It is paid. However, contractors get 10.»",
    "«Everyone gets 25 days of ¦leave.\n\nContractors don’t.»",
    "Basic is our cheapest plan. «Enterprise is sold by contract. It has unlimited ¦storage.»",
    "«Enterprise is sold by contract. For a small fee each month, any customer in Europe or Asia can"
    " have unlimited ¦storage with it.»",
]
LAYOUTS = [
    "«For a child's safety you must never give\n¦Aspirin to children with fever.»",
    "«For a child's safety you must ¦never give\nAspirin to children with fever.»",
    "«For a child's safety you must never give\r\n\r\n¦Aspirin to children with fever.»",
    "## Allowed\n\nRun the tests.\n\n«## Strictly forbidden»\n\nSmoke here.\n\nEat here.\n\n«¦Delete logs.»",
    "«# Forbidden»\n\n## Office\n\nSmoke here.\n\n«## Lab\n\n¦Wear sandals.»",
    "«STRICTLY FORBIDDEN»\n\nSmoke here.\n\n«Page 4»\n\nEat here.\n\n«¦Delete logs.»",
    "«**Strictly forbidden**\nSmoke in the building.»\nEat at a desk.\nSing at a desk.\n«¦Delete logs.»",
    "«3. Strictly forbidden»\n\nSmoke here.\n\nEat here.\n\n«¦Delete the logs.»",
    "«The following claims are myths.» The moon is cheese. The sun is cold. «The earth is ¦flat.»",
    "plan,price\nBasic,5\nPro,9\n\n«region,limit\nEurope,Small. Slow.\n¦Asia,Large. Fast.»",
    "«region; limit\nEurope; 10\n¦Asia; 20»",
    "«question: How long is the ¦refund window? answer: Thirty days. Then a credit note.»",
    "«question: ¦refund window\nanswer: Thirty days. A credit note follows.»",
    "«Q: Is ¦parking free?\n\nA: Yes. The gate closes at six.»",
    "«Is parking free on the weekend? The east lot is. The ¦west lot costs 5.»",
    "«Name: Aspirin.\nDose: 100 mg.»\nName: Codeine.\nDose: 30 mg.".replace("100", "¦100"),
    "Ann: The plan is ready.\nBob: Fine.\n«Ann: The budget is late.\nBob: The board met today.»"
    " The vote was close. The lunch was cold. «The ¦merger is off.»",
    '«The reply was {"status": "Late. The ¦parcel is lost. We are sorry.", "id": 4}.»',
    "«Never do the following:\n\n- Smoke.\n- Open the ¦valve. Then run.»",
]


def excerpt(marked, before="", after=""):
    """Cut the text to the least that holds the chosen sentence."""
    word = re.search(r"¦(\w+)", marked)[1]
    text = before + re.sub("[«»¦]", "", marked) + after

    def scorer(_, sentences):
        return [word in sentence for sentence in sentences]

    return Weaver(excerpt=0.001, whole=0, scorer=scorer).reorder([text], query="Why?")[0]


def needed(marked):
    return re.findall("«(.*?)»", marked.replace("¦", ""), re.S)


@pytest.mark.parametrize("marked", [*ABBREVIATIONS, *NEIGHBOURS, *LAYOUTS])
def test_a_sentence_comes_with_all_that_governs_it(marked):
    sent = excerpt(marked, f"{BEFORE}\n\n", f"\n\n{AFTER}")
    assert [part for part in needed(marked) if part not in sent] == []
    assert ("grey bay" in sent, "winters" in sent) == (False, False)


@pytest.mark.parametrize("marked", IN_OTHER_LANGUAGES)
def test_so_it_does_in_other_languages(marked):
    sent = excerpt(marked)
    assert [part for part in needed(marked) if part not in sent] == []


@pytest.mark.parametrize(
    ("marked", "unsent"),
    [
        (NEIGHBOURS[4], "Basic"),
        (LAYOUTS[3], "Allowed"),
        (LAYOUTS[4], "Office"),
        (LAYOUTS[9], "Pro"),
    ],
)
def test_what_governs_another_sentence_is_not_sent(marked, unsent):
    assert unsent not in excerpt(marked, after=f"\n\n{AFTER}")


@pytest.mark.parametrize("width", [*range(12, 60, 4), 80, 133, 200])
def test_a_lines_end_is_no_sentences_end_at_any_width(width):
    warning = (
        "Doctors In Every Country Say That You Must Never Give Aspirin To Children With Fever."
    )
    text = textwrap.fill(f"{BEFORE} {warning} {AFTER}", width).replace("Aspirin", "¦Aspirin")
    sent = " ".join(excerpt(text).split())
    assert (warning in sent, MARK in sent) == (True, True)


def test_a_gap_of_one_sentence_is_closed():
    text = f"Basic is cheapest. Enterprise is sold by contract. The plan has no limit. {AFTER}"

    def scorer(_, sentences):
        return [sentence.startswith(("Basic", "The plan")) for sentence in sentences]

    (sent,) = Weaver(excerpt=0.6, whole=0, scorer=scorer).reorder([text], query="Which?")
    assert sent.startswith(text.removesuffix(AFTER))


THIRD_HITS = [
    ("Was Chairman John Smith convicted of fraud?", ABBREVIATIONS[0]),
    ("Can I give aspirin to children with fever?", LAYOUTS[0]),
    ("How many days of leave does everyone get?", NEIGHBOURS[0]),
    ("Which has unlimited storage?", NEIGHBOURS[4]),
    ("May I delete logs?", LAYOUTS[3]),
    ("What is the limit in Asia?", LAYOUTS[9]),
    ("How long is the refund window?", LAYOUTS[11]),
    ("When is reimbursement paid?", "«We pay out the reim-\nbursement within ten days.»"),
    ("What does the valve do?", f"«{'so um here you see the valve which lets steam out ' * 9}ok»"),
    ("Where is the valve?", "«Figure 2 The valve under the boiler»"),
]


@pytest.mark.parametrize("setting", [0.3, "auto"])
@pytest.mark.parametrize(("query", "marked"), THIRD_HITS)
def test_the_default_scorer_finds_each_in_a_third_hit(query, marked, setting):
    third = f"{BEFORE}\n\n{re.sub('[«»¦]', '', marked)}\n\n{AFTER}"
    hits = [A, B, third, C]
    sent = Weaver(excerpt=setting).reorder(hits, query=query)
    assert sent != hits
    assert [part for part in needed(marked) if part not in "".join(sent)] == []


@pytest.mark.parametrize("setting", [0.3, "auto"])
def test_json_stays_json(setting):
    record = f'{{"text": "{BEFORE} {AFTER}", "source": "a.pdf"}}'
    hits = [f"{AFTER} A", f"{AFTER} B", record, f"{BEFORE} {AFTER}"]
    assert record in Weaver(excerpt=setting).reorder(hits, query="When do the trains run north?")

"""The options that would find a learned layout's documents with no learning."""

import re

from weaver.rewrite.learning.evidence import Proof
from weaver.rewrite.learning.pages import Page
from weaver.rewrite.learning.readings import Kind, Reading

_ATTRIBUTE = re.compile(r"""<[^<>]*\s([\w.:-]+)=["']?""")

Settings = dict[str, str]


def settings(reading: Reading, page: Page | None, proof: Proof, is_result: bool) -> Settings | None:
    """Return None if no option describes it. `is_result` tells whether a named tool gave it."""
    if page is None or reading.kind in (Kind.LIST, Kind.PARTS):
        return {} if is_result else None
    if reading.kind is Kind.ELEMENTS:
        return _tag(reading, page)
    if reading.kind is Kind.HEADED:
        return _header(reading, page, proof, is_result)
    if reading.kind is Kind.JOINED and is_result:
        return _separator(reading, page, proof)
    return None


def _tag(reading: Reading, page: Page) -> Settings | None:
    labels = reading.found.extents[0].labels
    if not labels:
        return {"tag": reading.form}
    attribute = _ATTRIBUTE.fullmatch(page.text, reading.span[0], labels[0][0])
    return {"tag": f"{reading.form}@{attribute[1]}"} if attribute and len(labels) == 1 else None


def _header(reading: Reading, page: Page, proof: Proof, is_result: bool) -> Settings | None:
    """With no `end`, the last document of a message stays last, and that of a result fills it."""
    number = r"(?P<label>\d+)" if reading.found.extents[0].labels else r"\d+"
    pattern = _lead(reading.form, number)
    below = page.line_at(reading.span[1])
    is_last = below == len(page.lines)
    if is_result and is_last and proof.closes:
        return {"split": pattern}
    if proof.closes and is_last:
        return {"split": rf"{pattern}|(?P<end>\Z)"}
    if proof.closes and not is_last and page.leads[below] in page.template:
        end = _lead(page.lines[below].lead, r"\d+")
        return {"split": f"{pattern}|(?P<end>{end})"}
    return None if is_result else {"split": pattern}


def _separator(reading: Reading, page: Page, proof: Proof) -> Settings | None:
    """It would also split a document's paragraphs, and take any other words for a document."""
    start, end = reading.span
    is_alone = not (page.text[:start].strip() or page.text[end:].strip())
    if not (is_alone and proof.is_exact and proof.opens and proof.closes):
        return None
    return {"split": re.escape(proof.joiner).replace("\\\n", r"\n").replace("\\\r", r"\r")}


def _lead(lead: str, number: str) -> str:
    return "^ *" + re.escape(lead).replace("\\ ", " ").replace("0", number)

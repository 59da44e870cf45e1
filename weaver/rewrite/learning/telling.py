"""Says in the log what `--auto` has found, or why it waits. It quotes markup, and no other text."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from weaver.formats.transcript import Coding, Transcript, Turn
from weaver.rewrite.learning.evidence import WITNESSES, Evidence, Proof, Stage
from weaver.rewrite.learning.pages import Page
from weaver.rewrite.learning.readings import Kind, Reading
from weaver.support.faults import logger

PATIENCE = 200
"""Requests after which weaver says why it has found nothing."""
_WAITED = 100
"""And those of one layout, after which it says why that waits."""
_MOST_LINES = 100
_NAME = re.compile(r"[\w.-]{1,64}")
_WHY = {
    Stage.UNUSABLE: "the texts look like code or data, or are two numbered parts with a role each",
    Stage.SORTED: "the lists are sorted by a date, a page or another number, and not by relevance",
    Stage.NEW: "no passage has come in two conversations",
    Stage.RECURS: "passages come again, but never in another order, so their order may be meant",
    Stage.FLIPS: "passages change places only for the same question, or mostly in the same company",
    Stage.RANKED: "too few conversations have had the same passages in another order",
}
_FOUND_NONE = (
    "weaver has found no documents in %d requests: %s. To say where they are, use %s, %s or %s."
)
_NOTHING = "no new message or tool's result has had several passages"
_APART = "each API key, tenant, model and set of tools learns alone, and none has had many requests"
_ATTRIBUTE = re.compile(r"""<[^<>]*\s([\w.:-]+)=["']?""")

_Options = dict[str, str]


class Teller:
    """Writes those lines. `spell` gives settings as flags or arguments. The caller holds a lock."""

    def __init__(self, spell: Callable[[Mapping[str, Any]], str], does: str) -> None:
        self._spell = spell
        self._does = does
        self._requests = 0
        self._contexts = set[bytes]()
        self._best: Stage | None = None
        self._has_found = False
        self._layouts = set[bytes]()
        self._lines = set[str]()

    def saw(self, came: Transcript) -> None:
        """Take each request, with the documents that were found in any way."""
        self._requests += 1
        self._has_found |= any(came.runs())
        if self._requests > PATIENCE or self._has_found:
            return
        self._contexts.add(came.context)
        if self._requests == PATIENCE:
            options = (self._spell({name: ...}) for name in ("tag", "split", "tool"))
            logger.warning(_FOUND_NONE, PATIENCE, self._cause(), *options)

    def _cause(self) -> str:
        if self._best is None:
            return _NOTHING
        is_scattered = len(self._contexts) > PATIENCE / 10 and self._best >= Stage.NEW
        return _APART if is_scattered else _WHY[self._best]

    def waits(self, turn: Turn, reading: Reading, evidence: Evidence) -> None:
        self._best = max(self._best or evidence.stage, evidence.stage)
        if evidence.requests == _WAITED:
            why = _WHY[evidence.stage]
            if evidence.stage is Stage.RANKED:
                why += f" ({len(evidence.witnesses)} of {WITNESSES})"
            self._say(f"weaver waits with {_shape(reading)} in {_place(turn)}: {why}.")

    def found(
        self, layout: bytes, turn: Turn, reading: Reading, page: Page | None, proof: Proof
    ) -> None:
        self._has_found = True
        if layout in self._layouts or len(self._lines) >= _MOST_LINES:
            return
        self._layouts.add(layout)
        said = f"weaver found documents in {_place(turn)}: {_shape(reading)}. It now {self._does}."
        if reading.found.extents[0].labels:
            said += " They are numbered, and so are reordered only under its own labels."
        self._say(f"{said} {self._pin(turn, reading, page, proof)}")

    def _say(self, line: str) -> None:
        """Many tenants may have one layout."""
        if line not in self._lines and len(self._lines) < _MOST_LINES:
            self._lines.add(line)
            logger.warning("%s", line)

    def _pin(self, turn: Turn, reading: Reading, page: Page | None, proof: Proof) -> str:
        tool = _tool(turn)
        described = _as_settings(reading, page, proof, is_result=bool(tool))
        if described is None:
            tagged = self._spell({"tag": "doc"})
            return f"No option describes this layout. To pin it, tag the documents and use {tagged}"
        return f"To pin it: {self._spell(({'tool': tool} if tool else {}) | described)}"


def _tool(turn: Turn) -> str:
    return turn.call.tool if turn.call and _NAME.fullmatch(turn.call.tool) else ""


def _place(turn: Turn) -> str:
    if turn.role == "tool":
        return f"the result of the tool {_tool(turn)}" if _tool(turn) else "a tool's result"
    return "the instructions" if turn.instructs else "the user's message"


def _shape(reading: Reading) -> str:
    if reading.kind is Kind.LIST:
        return (
            "a list in JSON" if reading.found.coding is Coding.JSON else "a list in Python's form"
        )
    shapes = {
        Kind.PARTS: "a text part for each passage",
        Kind.ELEMENTS: "passages in tags",
        Kind.HEADED: "passages under a header each",
        Kind.FOOTED: "passages above a footer each",
        Kind.JOINED: "passages that only white space or a rule joins",
    }
    return shapes[reading.kind]


def _as_settings(
    reading: Reading, page: Page | None, proof: Proof, is_result: bool
) -> _Options | None:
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


def _tag(reading: Reading, page: Page) -> _Options | None:
    labels = reading.found.extents[0].labels
    if not labels:
        return {"tag": reading.form}
    attribute = _ATTRIBUTE.fullmatch(page.text, reading.span[0], labels[0][0])
    return {"tag": f"{reading.form}@{attribute[1]}"} if attribute and len(labels) == 1 else None


def _header(reading: Reading, page: Page, proof: Proof, is_result: bool) -> _Options | None:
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


def _separator(reading: Reading, page: Page, proof: Proof) -> _Options | None:
    """It would also split a document's paragraphs, and take any other words for a document."""
    start, end = reading.span
    is_alone = not (page.text[:start].strip() or page.text[end:].strip())
    if not (is_alone and proof.is_exact and proof.opens and proof.closes):
        return None
    return {"split": re.escape(proof.joiner).replace("\\\n", r"\n").replace("\\\r", r"\r")}


def _lead(lead: str, number: str) -> str:
    return "^ *" + re.escape(lead).replace("\\ ", " ").replace("0", number)

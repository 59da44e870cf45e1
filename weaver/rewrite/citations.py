"""Changes the labels that a text cites, in a way that does not depend on how a stream is cut."""

import re
from collections.abc import Container, Mapping

_CONTEXT = 16
"""Characters before a bracket, which can show it to be a quotation or an index."""

_BRACKET = r"(?:[\[【]|\( ?ID)[^\[\]()【】\n`]{0,80}"
_TOKEN = re.compile(rf"`{{1,16}}|~{{3,16}}|\n|{_BRACKET}[\])】]")
_UNFINISHED = re.compile(rf"(?:~{{1,2}}|\( ?I?|{_BRACKET})\Z")
_COMMAS = r",;\uff0c\u3001"
_WORD = r"(?:\^|(?:ID|(?i:source|doc|document)s?)\s*[:\uff1a]?\s*)"
_ITEM = rf"\s*{_WORD}?[0-9]+(?:#[^{_COMMAS}]*|(?:[-\u2013][0-9]+)?\s*)"
_CITATION = re.compile(rf".{_ITEM}(?:[{_COMMAS}]{_ITEM})*.")
_NUMBER = re.compile(rf"#[^{_COMMAS}]*|([0-9]+)(?:[-\u2013]([0-9]+))?")
_INDEXED = re.compile(r"(?:(?<![\w'])[a-z]|[a-z]\w*[._][a-z]\w*)(?:\[[0-9]+\])*\Z", re.ASCII)
_LINE_START = re.compile(r"(?:\A|\n)[ \t>]*\Z")
_QUOTED = re.compile(r"[\[(【][^\[\]()【】\n`]{1,80}[\])】]")


class Quotes:
    """Each bracket that the documents have of their own, with the text before it.

    They are looked for only when an answer cites something, which is after its first token.
    """

    def __init__(self, *documents: str) -> None:
        self._unread, self._found = list(documents), set[str]()

    def add(self, documents: str) -> None:
        self._unread.append(documents)

    def __contains__(self, quotation: object) -> bool:
        while self._unread:
            brackets = _QUOTED.finditer(text := self._unread.pop(), _CONTEXT)
            self._found.update(text[each.start() - _CONTEXT : each.end()] for each in brackets)
        return quotation in self._found


class Citations:
    """Reads [1], [1, 2], [1#x], [ID:0] and their like, but not in code, nor in `quoted` text."""

    def __init__(self, labels: Mapping[str, str], quoted: Container[str] = ()) -> None:
        self._labels, self._quoted = labels, quoted
        self._past = self._held = ""
        self._code = ""  # the run of marks that opened the Markdown code in which the text is
        self._fenced = False

    def feed(self, piece: str, last: bool = False) -> str:
        """Return as much as can be told so far. The `last` piece brings the rest."""
        text, at = self._past + self._held + piece, len(self._past)
        out, end = list[str](), len(text)
        for token in _TOKEN.finditer(text, at):
            if not last and token.end() == len(text) and token[0][0] in "`~":
                end = token.start()  # the run may go on
                break
            before = text[max(token.start() - _CONTEXT, 0) : token.start()]
            out += text[at : token.start()], self._token(token[0], before)
            at = token.end()
        else:
            if not last and (unfinished := _UNFINISHED.search(text, max(at, end - 90))):
                end = unfinished.start()
        self._past, self._held = text[max(end - _CONTEXT, 0) : end], text[end:]
        return "".join(out) + text[at:end]

    def _token(self, mark: str, before: str) -> str:
        if self._code:
            if mark.startswith(self._code) if self._fenced else mark in (self._code, "\n"):
                self._code = ""
        elif mark[0] in "`~":
            self._fenced = len(mark) >= 3 and bool(_LINE_START.search(before))
            self._code = mark if self._fenced or mark[0] == "`" else ""
        elif _CITATION.fullmatch(mark) and not (
            before + mark in self._quoted or ("ID" not in mark and _INDEXED.search(before))
        ):
            return _NUMBER.sub(self._numbers, mark)
        return mark

    def _numbers(self, found: re.Match[str]) -> str:
        if found[2] is None:
            return self._labels.get(found[0], found[0])
        first, last = int(found[1]), int(found[2])
        span = list(map(str, range(first, last + 1))) if last - first < 20 else []
        mapped = [self._labels.get(label, label) for label in span]
        return found[0] if mapped == span else ", ".join(mapped)

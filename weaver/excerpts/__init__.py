"""Excerpts: chunks cut down to the passages that may answer a query.

This module writes one out. `cutter` chooses the passages, and loads numpy.
"""

import re

from weaver.core.cuts import Spans

MARK = "[…]"
_JSON = re.compile(r"\s*+(?:\{\s*+[\"}]|\[\s*+[\"{\[\]])")


def is_json(text: str) -> bool:
    """Tell whether a text looks like JSON, which a mark would break."""
    return _JSON.match(text) is not None and text.rstrip().endswith(("]", "}"))


def render(text: str, spans: Spans) -> str:
    """Return those spans of `text` verbatim, with a mark wherever something is left out.

    The result never equals `text`, so an excerpt cannot be taken for the whole.
    """
    spans = tuple(span for span in spans if span[0] < span[1])
    parts = list[str]()
    done = 0
    for start, end in (*spans, (len(text), len(text))):
        gap = text[done:start]
        if gap.strip():
            before = _space(gap[: len(gap) - len(gap.lstrip())]) if done else ""
            after = _space(gap[len(gap.rstrip()) :]) if start < end else ""
            gap = before + MARK + after
        parts += gap, text[start:end]
        done = end
    excerpt = "".join(parts) if spans else MARK
    return f"{excerpt}\n\n{MARK}" if excerpt == text else excerpt


def _space(original: str) -> str:
    """Next to a table, a list or a fence, only a blank line keeps the mark from joining it."""
    return "\n\n" if "\n" in original or "\r" in original else " "

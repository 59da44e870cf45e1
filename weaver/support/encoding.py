"""Text files as people save them. An encoding is declared or named, never guessed."""

import contextlib
import json
import re
from pathlib import Path

from weaver.errors import WeaverError

_NOT_TEXT = re.compile(r"\0|\x1b\$[(-+@-B]|(?:[\x01-\x07\x0e-\x1a].){4}")
"""Binary data, UTF-16 with no byte order mark and ISO 2022 can all be valid UTF-8."""


class EncodingError(WeaverError):
    """A file's bytes are not text in the expected encoding."""


def declared_encoding(start: bytes) -> str:
    """Return the encoding that a file's byte order mark declares, or else UTF-8."""
    return name if (name := json.detect_encoding(start)) in ("utf-16", "utf-32") else "utf-8-sig"


def read_text(path: Path, max_bytes: int, named: str | None = None) -> str:
    """Read a whole file, with any kind of line end. `named` is for files that are not UTF."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise WeaverError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > max_bytes:
        raise WeaverError(f"{path} is larger than the limit of {max_bytes >> 20} MiB")
    for encoding in filter(None, (declared_encoding(data), named)):
        with contextlib.suppress(UnicodeError):
            if not _NOT_TEXT.search(text := data.decode(encoding)):
                return text.replace("\r\n", "\n").replace("\r", "\n")
    tried = f"UTF-8 or {named}" if named else "UTF-8"
    raise EncodingError(f"{path} is not {tried} text: save it as UTF-8")

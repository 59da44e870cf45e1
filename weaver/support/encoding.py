"""Text files as people save them. An encoding is known or named, never guessed."""

import codecs
import re
from pathlib import Path

from weaver.errors import WeaverError


class EncodingError(WeaverError):
    """A file's bytes are not text in the expected encoding."""


_CONTROL = re.compile("[\x01-\x07\x0e-\x1a]")
_MARKS = (  # UTF-32 first: its little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def declared_encoding(start: bytes) -> str:
    """Return the encoding that a file's byte order mark declares, or else UTF-8."""
    return next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8-sig")


def read_text(path: Path, max_bytes: int, fallback: str | None = None) -> str:
    """Read a whole file, with any kind of line end. `fallback` is for files that are not UTF."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise WeaverError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > max_bytes:
        raise WeaverError(f"{path} is larger than the limit of {max_bytes >> 20} MiB")
    for encoding in filter(None, (declared_encoding(data), fallback)):
        try:
            text = data.decode(encoding)
        except UnicodeError:
            continue
        # Else it is binary data, UTF-16 without its mark, or an encoding made of escape codes.
        if (
            "\0" not in text
            and len(_CONTROL.findall(text, 0, 4096)) <= 1 + min(len(text), 4096) // 50
        ):
            return text.replace("\r\n", "\n").replace("\r", "\n")
    tried = f"UTF-8 or {fallback}" if fallback else "UTF-8"
    raise EncodingError(f"{path} is not {tried} text: save it as UTF-8")

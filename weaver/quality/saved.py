"""The replies so far. No prompt is asked twice, and a file lets a run go on later."""

import hashlib
import json
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path

from weaver.errors import WeaverError

_HEADER = b'{"weaver_answers": 1}\n'


def key_of(reader: str, texts: Iterable[str]) -> str:
    """`reader` names all that an answer depends on beside its prompt, such as the model."""
    spelled = json.dumps([reader, *texts])
    return hashlib.sha256(spelled.encode()).hexdigest()[:32]


class Saved:
    def __init__(self, path: Path | None) -> None:
        self.known = _load(path) if path else {}
        self._path = path
        self._lock = threading.Lock()

    def keep(self, replies: Mapping[str, str]) -> None:
        with self._lock:
            self.known |= replies
            if self._path:
                with self._path.open("a", encoding="ascii") as file:
                    file.write(json.dumps(replies) + "\n")


def _load(path: Path) -> dict[str, str]:
    """Start the file if it is new, and drop a last line that an interrupted run left torn."""
    known: dict[str, str] = {}
    with path.open("a+b") as file:
        file.seek(0)
        if not (header := file.readline(100)):
            file.write(_HEADER)
        elif header.rstrip() != _HEADER.rstrip():
            raise WeaverError(f"{path} is not a file of answers that `weaver quality` wrote")
        for number, line in enumerate(file.readlines(), 2):
            if not line.endswith(b"\n"):
                file.truncate(file.tell() - len(line))
                break
            try:
                known |= {key: "" + answer for key, answer in json.loads(line).items()}
            except (ValueError, TypeError, AttributeError, RecursionError):
                raise WeaverError(f"{path}, line {number} is damaged") from None
    return known

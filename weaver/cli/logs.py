"""The proxy's log: each line has a time and a level, as text or as JSON."""

import json
import logging
from datetime import UTC, datetime

from weaver.support.faults import logger


class _Lines(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = super().format(record)
        if not self._as_json:
            return f"{time} {record.levelname} {message}"
        line = {"time": time, "level": record.levelname, "logger": record.name, "message": message}
        return json.dumps(line)


def start_log(as_json: bool) -> None:
    """This covers uvicorn's lines and Python's warnings too."""
    for handler in logging.getLogger().handlers:
        if type(handler) is logging.StreamHandler:
            handler.setFormatter(_Lines(as_json))
    logging.captureWarnings(True)
    logger.setLevel(logging.INFO)

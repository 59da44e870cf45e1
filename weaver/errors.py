"""Errors that a user can act on. The command line prints them without a traceback."""

import importlib
import numbers
from types import ModuleType


class WeaverError(Exception):
    """Something outside weaver needs fixing, and the message says what."""


class SettingsError(WeaverError, ValueError):
    """A setting is unknown or out of range."""


class LoggableError(ValueError):
    """A fault whose message holds no text of the user's, and so may be logged."""


class NothingToGoOn(LoggableError):
    """The query gives no ground to prefer one sentence to another, so nothing should be cut."""


class RefusedError(Exception):
    """A request that is not sent on. Its arguments are a status and a message, for the client."""

    @property
    def body(self) -> dict[str, object]:
        cause = {"type": "proxy_error", "message": f"weaver: {self.args[1]}"}
        return {"type": "error", "error": cause}


class MissingExtraError(WeaverError, ImportError):
    """An optional dependency is not installed."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'{error.name} is not installed. Install it with: pip install "rag-weaver[{extra}]"'
        ) from error


def check_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 0:
        raise SettingsError(f"{name} should be a whole number of 0 or more, not {value!r}")
    return int(value)


def first_line(error: object) -> str:
    """Cut another library's message down to one line of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__

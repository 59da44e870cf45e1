"""Wire formats, with one module for each."""

from typing import Any

from weaver.formats import usage
from weaver.formats.chat import Chat, Completions
from weaver.formats.messages import Messages
from weaver.formats.ollama import Ollama
from weaver.formats.responses import Responses
from weaver.formats.wire import WireFormat

FORMATS: tuple[WireFormat, ...] = (Chat(), Completions(), Messages(), Responses(), Ollama())

_READERS = (*dict.fromkeys(each.usage for each in FORMATS), usage.of_other_sdks)
_HOLDERS = "usage", "usage_metadata", "usageMetadata", "timings", "meta_info"


def format_at(path: str) -> WireFormat | None:
    """Return the format of a POST to that path."""
    fitting = (each for each in FORMATS if path.endswith(each.path))
    return max(fitting, key=lambda each: len(each.path), default=None)


def read_usage(reply: Any) -> usage.Counts:
    """Take any format's reply, last event or the usage in either; as a mapping or an object."""
    # Anthropic's first event, and the last of OpenAI's Responses, hold a whole reply.
    reply = usage.get(reply, "message.usage") or usage.get(reply, "response.usage") or reply
    holders = (reply, *(usage.get(reply, name) for name in _HOLDERS))
    found = [read(each) for each in holders if each is not None for read in _READERS]
    known = [each for each in found if each.cached is not None]
    return next(iter(known or (each for each in found if each.prompt is not None)), usage.Counts())

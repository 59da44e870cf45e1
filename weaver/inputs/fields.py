"""Where an item keeps its text.

An item's fields are its own, and those of the mapping in which a store wraps them, down to one
more level. Its text is the field that has a text's name, or else the only field that can be a text.
"""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from weaver.inputs.tokens import estimate

TEXT_FIELDS = ("text", "content", "page_content")
_WRAPPERS = ("payload", "metadata", "fields", "entity", "properties", "_source")
_TEXT_ENDINGS = ("text", "content", "body")
_LABEL_ENDINGS = (
    *("title", "heading", "name", "author", "source", "path", "url", "query"),
    *("alt_text", "alttext"),
)
_HOLDS_NO_TEXT = frozenset([int, float, bool, type(None)])

_LETTERS = re.compile(r"[^\W\d_]{2}")
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]")  # Thai to Khmer; CJK
_PASSAGE_TOKENS = 16

Path = tuple[tuple[object, object], ...]
"""Each step is a record and a key in it."""


class Field(NamedTuple):
    """A string in an item."""

    value: str
    name: str  # in lower case; empty in a row that has no names
    path: Path  # from the item to the string


def own_fields(item: Any) -> tuple[str | None, Any, Any]:
    """Return the text, id and `tokens` that an item has under those names."""
    if isinstance(item, str):
        return item, None, None
    if isinstance(item, dict):
        get: Callable[[str], Any] = item.get
    elif type(item) is tuple:
        return None, None, None
    elif hasattr(item, "get_content") and hasattr(item, "node_id"):  # LlamaIndex's, with metadata
        return item.get_content(metadata_mode="llm"), item.node_id, None
    else:
        get = getter(item)
    for field in TEXT_FIELDS:
        if isinstance(text := get(field), str):
            return text, get("id"), get("tokens")
    return None, get("id"), get("tokens")


def unpaired(item: Any) -> Any:
    """Return the first of an `(item, score)` pair or of a row of one column, or else None."""
    if type(item) is not tuple and not _is_row(item):
        return None
    if len(item) == 2 and (item[1] is None or _is_score(item[1])):
        return item[0]
    return item[0] if len(item) == 1 and not isinstance(item, list) else None


def store_id(item: Any) -> Any:
    get = getter(item)
    return get("uuid") if (id_ := get("_id")) is None else id_


def is_bare_id(item: dict[Any, Any]) -> bool:
    """Tell quickly that there is nothing to search, as in an id with its score."""
    for key, value in item.items():
        if key != "id" and type(value) not in _HOLDS_NO_TEXT:
            return False
    return True


def wrappers(item: Any) -> list[tuple[str, Any]]:
    """Return the name and value of each wrapper that is not empty."""
    found: list[tuple[str, Any]] = []
    if type(item) is tuple or (type(item) is dict and item.keys().isdisjoint(_WRAPPERS)):
        return found
    get = getter(item)
    for name in _WRAPPERS:
        if (record := get(name)) is not None and (not hasattr(record, "__len__") or len(record)):
            found.append((name, record))
    return found


def possible_texts(item: Any, wrapped: Iterable[tuple[str, Any]]) -> list[Field]:
    """Return the fields that can be the text, of an item that has none under a text's name."""
    found = _strings(item, ())
    for wrapper, record in wrapped:
        if _has_keys(record):
            found += _strings(record, ((item, wrapper),))
    if found:
        found = [field for field in found if field.name in TEXT_FIELDS] or _unnamed(found)
    return list({field.value: field for field in found}.values()) if len(found) > 1 else found


def _unnamed(found: list[Field]) -> list[Field]:
    likely, others = [], []
    for field in found:
        if field.name.endswith(_LABEL_ENDINGS):
            continue
        if field.name.endswith(_TEXT_ENDINGS):
            likely.append(field)
        elif _has_words(field.value):
            others.append(field)
    if likely and others and not any(_is_passage(field.value) for field in likely):
        return likely + others  # the ending of a name, as in `context`, is too little to go by
    # A few words under a name such as `category` are no text. Nor are they passed over for a
    # longer field whose name says nothing, since they may be a short answer to a long question.
    passages = [field for field in others if not field.name or _is_passage(field.value)]
    return likely + passages if likely or not passages else others


def _has_words(value: str) -> bool:
    """An id, a URL, a time or a vector has none."""
    spaced = len(value.split(maxsplit=1)) > 1
    return bool(_LETTERS.search(value) if spaced else _UNSPACED.search(value))


def _is_passage(value: str) -> bool:
    value = value.rstrip()
    is_sentence = value.endswith("。") or (value.endswith(".") and value.count(" ") > 1)
    return is_sentence or estimate(value[:200]) >= _PASSAGE_TOKENS


def _strings(record: Any, path: Path, within: str = "") -> list[Field]:
    """In a wrapper, a list of one string is that string, and a mapping's fields are `a.b`."""
    found = []
    for key, value in _entries(record):
        if type(value) in _HOLDS_NO_TEXT or key == "id" or not (path or isinstance(value, str)):
            continue
        name = key.lower() if isinstance(key, str) else ""
        if name.startswith("_"):  # such a field is the store's or a framework's own
            continue
        here = (*path, (record, key))
        if isinstance(value, str):
            found.append(Field(value, within + name, here))
        elif isinstance(value, list):
            if len(value) == 1 and isinstance(value[0], str):
                found.append(Field(value[0], within + name, (*here, (value, 0))))
        elif not within and _has_keys(value) and not name.endswith(_LABEL_ENDINGS):
            found += _strings(value, here, f"{name}.")
    return found


def _entries(record: Any) -> Iterable[tuple[Any, Any]]:
    if type(record) is tuple:
        return enumerate(record)
    if isinstance(record, (dict, Mapping)):
        return record.items()
    if _is_row(record):
        names = record.keys() if _has_keys(record) else attribute(record, "_fields")
        return zip(names, record, strict=False) if names else enumerate(record)
    if _has_keys(record):
        return ((key, record[key]) for key in record.keys())  # noqa: SIM118
    if names := attribute(record, "__dataclass_fields__") or attribute(record, "__struct_fields__"):
        return ((name, attribute(record, name)) for name in names)
    own = attribute(record, "__dict__") or (record.to_dict() if hasattr(record, "to_dict") else {})
    return list(own.items())


def getter(record: Any) -> Callable[[str], Any]:
    """Return a function from a field's name to its value, or to None."""
    if isinstance(record, dict):
        return record.get
    if hasattr(record, "keys") and not hasattr(record, "page_content"):
        if isinstance(record, Mapping):
            return record.get
        if _is_row(record):
            return dict(_entries(record)).get
    return functools.partial(attribute, record)


def attribute(item: object, name: str) -> Any:
    return getattr(item, name, None)


def spelled(field: Field) -> str:
    """Write the expression that takes `field` from an item called `hit`."""
    return "hit" + "".join(step(record, key) for record, key in field.path)


def step(record: object, key: object) -> str:
    """Write the look-up of a key. One that is not like a name may be anyone's text."""
    if type(key) is int:
        return f"[{key}]"
    if not (isinstance(key, str) and key.isascii() and key.isidentifier() and len(key) <= 40):
        return "[...]"
    return f'["{key}"]' if isinstance(record, Mapping) or not hasattr(record, key) else f".{key}"


def _has_keys(record: object) -> bool:
    return hasattr(record, "keys") and callable(attribute(type(record), "keys"))


def _is_row(item: object) -> bool:
    return isinstance(item, Sequence) and not isinstance(item, str | bytes | bytearray)


def _is_score(value: object) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, str)  # as NumPy's strings have it

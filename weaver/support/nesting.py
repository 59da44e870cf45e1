"""The limit on how deep JSON may nest."""

MAX_DEPTH = 100


def too_deep(value: object, limit: int = MAX_DEPTH) -> bool:
    """Tell whether a container lies `limit` levels below the value."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limit):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [v for values in inner for v in values if type(v) in (dict, list)]):
            return False
    return True

"""Reading JSON from a server, in which any field may be missing, null or of another type."""

import json
from typing import Any, NoReturn

from agentgraph.support.text import encodable

Json = dict[str, Any]
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


def as_dict(value: object) -> Json:
    """`value` if it is an object, else an empty one."""
    return value if isinstance(value, dict) else {}


def as_dicts(value: object) -> list[Json]:
    """The objects in `value`, if it is a list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_text(value: object) -> str:
    """`value` if it is a string, else ""."""
    return value if isinstance(value, str) else ""


def first_count(*values: object) -> int:
    """The first of `values` that is a positive number, else 0."""
    for value in values:
        if isinstance(value, (int, float)) and 0 < value < 2**63:
            return int(value)
    return 0


def to_text(value: object) -> str:
    """`value` as compact JSON."""
    return encodable(_ENCODER.encode(value))


def arguments_text(value: object) -> str:
    """A call's arguments as text, also where the server sent the object itself."""
    return "" if value is None else value if isinstance(value, str) else to_text(value)


def json_or_text(text: str) -> Any:
    """The JSON value in `text`, or `text` itself if it holds none."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def parse_object(text: str) -> Json | None:
    """The object that `text` holds, if it is strictly JSON."""
    try:
        value = _STRICT_DECODER.decode(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_STRICT_DECODER = json.JSONDecoder(parse_constant=_refuse)

"""Keeping secrets out of the JSON that effects and questions put in the journal."""

from typing import Any

from agentgraph.state.patch import Patch, diff, whole
from agentgraph.support.secrets import MASK, for_a_person, names_a_secret, redact, without

_SMALL_ARGUMENTS = 400
_SCHEMA_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")


def arguments_patch(earlier: Any, arguments: dict[str, Any], secrets: list[str]) -> Patch:
    """The journal's form of `arguments`, without secrets.

    Large ones are stored as a patch of the `earlier` call's, or a growing prompt would cost its square.
    """
    patch = whole(arguments)
    if earlier is not None and _room_left(arguments, _SMALL_ARGUMENTS) < 0:
        patch = list(diff(earlier, arguments, []))
    for change in patch:
        path = change["path"]
        change["path"] = for_a_person(path, secrets)
        if "value" in change:
            is_secret = any(names_a_secret(str(part)) for part in path)
            change["value"] = masked(change["value"], secrets, is_secret)
    return patch


def _room_left(value: Any, room: int) -> int:
    """Roughly the characters of `room` that JSON leaves free, looking no further once there are none."""
    for item in value.values() if type(value) is dict else value:
        if type(item) is list or type(item) is dict:
            room = _room_left(item, room - 1)
        else:
            room -= 11 + (len(item) if type(item) is str else 0)
        if room < 0:
            break
    return room


def masked(value: Any, secrets: list[str], is_secret: bool = False) -> Any:
    """JSON without keys, and without any text under a name such as `password`."""
    if type(value) is str:
        return MASK if is_secret else value and redact(value, secrets)
    if type(value) is dict:
        return {
            without(secrets, key): masked(
                item, secrets, is_secret or (names_a_secret(key) and not _is_schema(item))
            )
            for key, item in value.items()
        }
    return [masked(item, secrets, is_secret) for item in value] if type(value) is list else value


def _is_schema(value: Any) -> bool:
    """Whether this describes a tool's parameter. Credentials have a `type` too, such as "bearer"."""
    kind = value.get("type") if type(value) is dict else None
    return (kind[0] if type(kind) is list and kind else kind) in _SCHEMA_TYPES

"""Names for what comes from deps, which stand in the journal in the place of the values."""

from collections.abc import Iterable, Mapping
from itertools import islice
from operator import is_
from typing import Any

_MOST_SETTINGS = 64
_DATA = (str, bytes, list, tuple, dict, set, frozenset)


def name_of_object(value: Any, deps: Any) -> str | None:
    """The name of a live object, if it is `deps` or one of its members."""
    if value is None or isinstance(value, str | int | float | list | tuple | dict | set):
        return "<deps>" if value is deps and isinstance(value, dict) else None
    if value is deps:
        return "<deps>"
    return next((f"<deps.{name}>" for name, held in _members(deps) if held is value), None)


def with_names(value: Any, deps: Any) -> Any:
    """`value` with names for its texts and containers from `deps`, or itself if it has none."""
    if not isinstance(value, _DATA):
        return value
    return _named(value, _data_in(deps))


def _members(holder: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(holder, Mapping):
        return holder.items()
    slots = getattr(type(holder), "_fields", None) or getattr(type(holder), "__slots__", ())
    return [
        *getattr(holder, "__dict__", {}).items(),
        *((name, getattr(holder, name, None)) for name in slots if not name.startswith("__")),
    ]


def _data_in(deps: Any) -> dict[int, str]:
    """The names of the data in `deps` and in its members, such as settings, by their ids."""
    found = [("deps", deps)]
    for name, member in islice(_members(deps), _MOST_SETTINGS):
        found.append((f"deps.{name}", member))
        if not isinstance(member, str | int | float | None):
            inner = islice(_members(member), _MOST_SETTINGS)
            found += ((f"deps.{name}.{part}", value) for part, value in inner)
    # Python has one object for all empty values, and one for each character.
    return {
        id(value): f"<{name}>"
        for name, value in reversed(found)
        if isinstance(value, _DATA) and len(value) > isinstance(value, str | bytes)
    }


def _named(value: Any, names: dict[int, str]) -> Any:
    if name := names.get(id(value)):
        return name
    if not names or type(value) not in (list, tuple, dict):
        return value
    items = list(value.values()) if type(value) is dict else value
    renamed = [_named(item, names) for item in items]
    if all(map(is_, items, renamed)):
        return value
    return dict(zip(value, renamed, strict=True)) if type(value) is dict else renamed

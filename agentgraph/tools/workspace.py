"""Data that tools share and the model never sees."""

import json
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from hashlib import sha256
from math import isfinite
from typing import Any

from agentgraph.errors import StateError
from agentgraph.state.codec import MAX_DEPTH
from agentgraph.state.copying import clone
from agentgraph.state.patch import Patch, apply, diff, identical, starts_with
from agentgraph.support.text import encodable


class LiveObjectError(StateError):
    """A workspace holds an object that its store cannot keep."""


class Workspace(MutableMapping[str, Any]):
    """A tool with a parameter of this type gets the agent's shared data, as a mapping.

    JSON data is copied as it is read, so the changes of a call that fails are dropped. Any other
    object is passed by reference.
    """

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._values = dict(values or {})
        self._shared = set(self._values)

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        if key in self._shared:
            self._shared.remove(key)
            if is_json(value):
                value = self._values[key] = clone(value)
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        if not isinstance(key, str):
            raise TypeError(f"A workspace's keys are strings, not {key!r}.")
        self._values[key] = value
        self._shared.discard(key)

    def __delitem__(self, key: str) -> None:
        del self._values[key]

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Workspace({self._values!r})"


def split(
    values: Mapping[str, Any],
    objects: dict[str, Any],
    durable: bool,
    known: Mapping[str, Any] | None = None,
) -> tuple[dict[str, Any], dict[str, str]]:
    """A workspace's JSON data, and a handle for each live object, which goes into `objects`.

    A value that is the very one in `known` is JSON already.
    """
    data, handles = {}, {}
    for key, value in (values._values if isinstance(values, Workspace) else values).items():
        if (known and known.get(key, ...) is value) or is_json(value):
            data[key] = value
        elif durable:
            raise LiveObjectError(
                f"workspace[{key!r}] holds a {type(value).__name__} that is not plain JSON data, so a "
                "durable store cannot keep it. Convert it, or bind it to the tool with functools.partial."
            )
        else:
            handles[key] = f"{type(value).__name__}:{key}:{_number(value, objects)}"
            objects[handles[key]] = value
    return data, handles


def _number(value: Any, objects: dict[str, Any]) -> int:
    """A number for a live object. Unlike its address, it is the same in a replay."""
    for handle, held in objects.items():
        if held is value:
            return int(handle.rpartition(":")[2])
    return len(objects)


def join(
    data: Mapping[str, Any], handles: Mapping[str, str], objects: Mapping[str, Any]
) -> dict[str, Any]:
    """The inverse of `split`."""
    for key, handle in handles.items():
        if handle not in objects:
            raise LiveObjectError(
                f"workspace[{key!r}] was a live object, which this agent does not have. "
                "Go on with the agent that began the run."
            )
    return {**data, **{key: objects[handle] for key, handle in handles.items()}}


def is_json(value: Any, depth: int = MAX_DEPTH - 5) -> bool:
    """Whether `value` comes back from JSON exactly as it is."""
    cls = type(value)
    if cls is list:
        return depth > 0 and all(is_json(item, depth - 1) for item in value)
    if cls is dict:
        return depth > 0 and all(
            type(key) is str and is_json(key) and is_json(item, depth - 1)
            for key, item in value.items()
        )
    if cls is str:
        return bool(encodable(value) == value)
    return value is None or cls is int or cls is bool or (cls is float and isfinite(value))


def merged(before: Any, after: Any, now: Any) -> Any:
    """`now` with the changes from `before` to `after`. Where both changed one value, `after` wins."""
    if identical(before, after):
        return dict(now) if type(now) is dict else now
    if type(before) is type(after) is type(now) is dict:
        both = {key: value for key, value in now.items() if key in after or key not in before}
        for key, value in after.items():
            if identical(before.get(key, ...), value):
                continue
            # A list or dict that both runs began counts as one that both added to.
            empty = type(value)() if type(value) in (list, dict) else ...
            both[key] = merged(before.get(key, empty), value, now[key]) if key in now else value
        return both
    if type(before) is type(after) is type(now) is list and starts_with(after, before):
        return now + after[len(before) :]
    return after


@dataclass
class Meanwhile:
    """How a workspace went from `before` to `now` while a run was paused."""

    before: dict[str, Any]
    now: dict[str, Any]
    is_taken_in: bool = False

    def upon(self, own: dict[str, Any]) -> dict[str, Any]:
        """The run's `own` workspace, with those changes merged in unless it has them already."""
        return own if self.is_taken_in else merged(self.before, own, self.now)


def digest(values: Mapping[str, Any]) -> str:
    """A hash of a workspace's data, and of the types of its live objects."""
    data = {key: value if is_json(value) else type(value).__name__ for key, value in values.items()}
    return sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


def changes(before: dict[str, Any], after: dict[str, Any]) -> Patch:
    """What a call did to the workspace's data, as the journal keeps it."""
    return list(diff(before, after, []))


def with_changes(data: dict[str, Any], patch: Patch) -> dict[str, Any]:
    """`data`, edited in place by a call's `changes`."""
    return apply(data, patch)  # type: ignore[no-any-return]

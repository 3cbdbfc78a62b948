"""What the engine reads in deps: names that stand in the journal for values, and secrets."""

from collections.abc import Iterable
from dataclasses import is_dataclass
from itertools import islice
from operator import is_
from types import ModuleType
from typing import Any

from pydantic import BaseModel

from agentgraph.state.log import Log, peek
from agentgraph.support.makers import ManagedDeps
from agentgraph.support.secrets import (
    SECRETS_OF_ITS_RUN,
    in_deps,
    members_of,
    secrets_in,
)

_MOST_SETTINGS = 64
_MOST_OBJECTS = 128
_DATA = (str, bytes, list, Log, tuple, dict, set, frozenset)


class Secrets:
    """The secrets in a graph's deps, and in those of the graphs that called it."""

    def __init__(self, deps: Any) -> None:
        self._deps = deps.given if isinstance(deps, ManagedDeps) else deps
        self._above = in_deps.get()
        self._found: dict[str, str] | None = None

    def names(self) -> dict[str, str]:
        """Each secret's place. Near the top they are read anew, since a node may renew a token."""
        if self._found is None or self._deps is None:
            self._found = {} if self._deps is None else secrets_in(self._deps)
        else:
            self._found = self._found | secrets_in(self._deps, 2, _MOST_SETTINGS)
        above = self._above.names() if isinstance(self._above, Secrets) else {}
        return above | self._found

    def __call__(self) -> Iterable[str]:
        return self.names()

    def __reduce__(self) -> Any:
        """An error that is pickled or copied takes no deps along."""
        return Secrets, (None,)

    def mark(self, error: BaseException) -> None:
        """Let whoever reports an error that leaves this graph mask it too."""
        if self._deps is not None:
            vars(error).setdefault(SECRETS_OF_ITS_RUN, self)


def with_secrets_named(value: Any) -> Any:
    """`value` with names for the deps' secrets inside its texts, or itself if it has none.

    It is for a digest that a new key does not change.
    """
    secrets = in_deps.get()
    if not (isinstance(secrets, Secrets) and (names := secrets.names())):
        return value
    longest_first = sorted(names, key=len, reverse=True)

    def named(part: Any) -> Any:
        if isinstance(part, str):
            for secret in longest_first:
                part = part.replace(secret, names[secret]) if secret in part else part
            return part
        if type(part) in (list, Log, tuple):
            members: dict[Any, Any] = dict(enumerate(part))
        elif type(part) is dict or isinstance(part, BaseModel):
            members = dict(part)
        # A request to a model would cost its whole history at each call.
        elif is_dataclass(part) and not type(part).__module__.startswith("agentgraph.models"):
            members = dict(members_of(part))
        else:
            return part
        renamed = {name: named(member) for name, member in members.items()}
        return part if all(map(is_, members.values(), renamed.values())) else renamed

    return named(value)


def name_of_object(value: Any, deps: Any) -> str | None:
    """The name of a live object, if it is `deps` or one of its members."""
    if value is None or isinstance(value, str | int | float | list | Log | tuple | dict | set):
        return "<deps>" if value is deps and isinstance(value, dict) else None
    if value is deps:
        return "<deps>"
    return next((f"<deps.{name}>" for name, held in members_of(deps) if held is value), None)


def path_in(deps: Any, value: Any) -> str | None:
    """Where `deps` holds a live object, such as `deps.banks.0`, if that is near enough to find."""
    found = [("deps", deps)]
    for path, held in found:
        if held is value:
            return path
        if len(found) < _MOST_OBJECTS:
            members = enumerate(held) if isinstance(held, list | tuple) else members_of(held)
            found += (
                (f"{path}.{name}", member)
                for name, member in islice(members, _MOST_SETTINGS)
                if not isinstance(member, str | int | float | type | ModuleType | None)
            )
    return None


def with_names(value: Any, deps: Any) -> Any:
    """`value` with names for its texts and containers from `deps`, or itself if it has none."""
    if not isinstance(value, _DATA):
        return value
    return _named(value, _data_in(deps))


def _data_in(deps: Any) -> dict[int, str]:
    """The names of the data in `deps` and in its members, such as settings, by their ids."""
    found = [("deps", deps)]
    for name, member in islice(members_of(deps), _MOST_SETTINGS):
        found.append((f"deps.{name}", member))
        if not isinstance(member, str | int | float | None):
            inner = islice(members_of(member), _MOST_SETTINGS)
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
    if not names or type(value) not in (list, Log, tuple, dict):
        return value
    items = value.values() if type(value) is dict else peek(value) if type(value) is Log else value
    renamed = [_named(item, names) for item in items]
    if all(map(is_, items, renamed)):
        return value
    return dict(zip(value, renamed, strict=True)) if type(value) is dict else renamed

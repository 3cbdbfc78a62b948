"""Deps: making them from a run's tags, and telling whether two are the same."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
)
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from hashlib import sha256
from pathlib import PurePath
from types import NoneType, SimpleNamespace
from typing import Any, Self
from uuid import UUID

from pydantic import Secret, SecretStr

from agentgraph.errors import GraphError
from agentgraph.support.secrets import secrets_in

_SCALARS = (str, bytes, int, float, NoneType, Decimal, UUID, Enum, date, time, timedelta, PurePath)
_DEEPEST, _MOST_ITEMS, _MOST_MEMBERS = 5, 64, 2000
_PROCESS = os.urandom(8).hex()
passed_down: ContextVar[Any] = ContextVar("passed_down", default=None)
"""What `ManagedDeps` hand to all the code in their run, and to the runs that are nested in it."""


class ManagedDeps:
    """Base of deps that a layer above the engine builds around the user's own, which are `given`.

    This is all that the engine asks of such deps. `first_state(state, store)` is for a run that
    waits in line: it gives the state to begin with, or None while the run must go on waiting.
    """

    given: Any = None
    first_state: Callable[[Any, Any], Any] | None = None

    def with_given(self, given: Any) -> Self:
        """A copy of these deps that holds `given` as the user's."""
        raise NotImplementedError

    def around(
        self, run: Any, meter: Callable[[], Any], steps: Callable[[Self], Awaitable[Any]]
    ) -> Awaitable[Any]:
        """Await a graph's `steps` on these deps, or on a copy. `meter` gives what that graph has spent."""
        return steps(self)

    def drift_from(self, state: Any) -> Iterable[str]:
        """Why a stored run with this state cannot go on with these deps, if it cannot."""
        return ()

    def replaced_run(self, state: Mapping[str, Any], name: str, arguments: Any) -> str | None:
        """The id of a run that has made this irreversible call, and that the run with `state` replaces."""
        return None


@dataclass(frozen=True)
class Maker:
    """What `bind(make=...)` keeps in the place of deps. Any `template` is put around what it makes."""

    make: Callable[[dict[str, str]], Any]
    template: ManagedDeps | None = None

    @asynccontextmanager
    async def made(
        self, tags: dict[str, str], invoke: Callable[..., Awaitable[Any]]
    ) -> AsyncIterator[Any]:
        """The deps, for as long as the run is advanced. `invoke` calls sync code."""
        async with AsyncExitStack() as stack:
            deps = await invoke(self.make, dict(tags))
            if isinstance(deps, AbstractAsyncContextManager):
                deps = await stack.enter_async_context(deps)
            elif isinstance(manager := deps, AbstractContextManager):
                deps = await invoke(manager.__enter__)
                stack.push_async_exit(partial(invoke, manager.__exit__))
            if deps is None:
                raise GraphError("bind(make=...) gave None. Return the deps, or yield them.")
            yield deps if self.template is None else self.template.with_given(deps)


def check_deps_type(owner: str, deps: Any) -> None:
    """Refuse an object where the constructor of `owner` wants the type of its deps."""
    if not (deps is None or isinstance(deps, type) or hasattr(deps, "__origin__")):
        raise GraphError(
            f"{owner}(deps=...) takes the class {type(deps).__name__}. Pass the object to run()."
        )


def bound(deps: Any, make: Any) -> Any:
    """Check the arguments of `bind`, and give the deps, or a `Maker` for `make`."""
    if make is not None and (deps is not None or not callable(make)):
        raise GraphError("bind takes deps, or make= with a function from a run's tags to deps.")
    return deps if make is None else Maker(make)


def fingerprint(deps: Any, with_secrets: bool = True, by_identity: bool = False) -> str:
    """A hash that is equal for deps of one class with equal data and the very same live objects."""
    hidden = {} if with_secrets else secrets_in(deps)
    left = _MOST_MEMBERS

    def parts(value: Any, depth: int) -> Iterator[Any]:
        nonlocal left
        cls, left = type(value), left - 1
        yield cls.__qualname__
        if isinstance(value, SecretStr | Secret):
            value = value.get_secret_value()
        if isinstance(value, _SCALARS):
            yield hidden.get(value, value) if isinstance(value, str) else value
        elif depth and left > 0 and (members := _contents(value)) is not None:
            yield len(members)
            for member in members:
                yield from parts(member, depth - 1)
        else:
            yield _PROCESS, os.getpid(), id(value)

    text = ascii(list(parts(deps, 0 if by_identity else _DEEPEST)))
    return sha256(text.encode()).hexdigest()[:16]


def _contents(value: Any) -> list[Any] | None:
    """All that a small container or a plain object holds. None if it has more than Python shows."""
    cls: Any = type(value)
    if cls in (dict, list, tuple, set, frozenset) or (
        isinstance(value, tuple) and hasattr(cls, "_fields")
    ):
        if len(value) > _MOST_ITEMS:
            return None
        if cls is dict:
            return [part for pair in list(value.items()) for part in pair]
        return sorted(value, key=repr) if cls in (set, frozenset) else list(value)
    if cls is SimpleNamespace or _is_plain(value):
        state: Any = object.__getstate__(value)
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        held = {**(attributes or {}), **(slots or {})}
        held.pop("__pydantic_fields_set__", None)
        return [part for pair in sorted(held.items()) for part in pair]
    return None


def _is_plain(value: Any) -> bool:
    """Whether its attributes are all that an object is. Pickling refuses one with more, as a socket."""
    cls = type(value)
    own = (
        name
        for name in ("__new__", "__reduce__", "__reduce_ex__")
        if getattr(cls, name) is not getattr(object, name)
    )
    if cls is object or any(own):
        return False
    try:
        return bool(value.__reduce_ex__(2))
    except Exception:
        return False

"""Deps that are made from a run's tags, wherever the run is started or taken up."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
)
from dataclasses import dataclass
from functools import partial
from typing import Any

from agentgraph.errors import GraphError


@dataclass(frozen=True)
class Maker:
    """What `bind(make=...)` keeps in the place of deps. An agent's `template` is filled in with them."""

    make: Callable[[dict[str, str]], Any]
    template: Any = None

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


def bound(deps: Any, make: Any) -> Any:
    """What `bind` keeps of its arguments."""
    if make is not None and (deps is not None or not callable(make)):
        raise GraphError("bind takes deps, or make= with a function from a run's tags to deps.")
    return deps if make is None else Maker(make)

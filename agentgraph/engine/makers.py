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
    """What `bind(make=...)` keeps in the place of deps."""

    make: Callable[[dict[str, str]], Any]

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
            yield deps

"""A function that says which calls of a tool need approval."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, get_args

from agentgraph.errors import GraphError
from agentgraph.support.functions import resolve
from agentgraph.tools.signature import FromDeps, Signature


class Predicate:
    """It gets the `arguments` that it names, and the deps as `Deps[...]` or by the tool's name for them."""

    def __init__(
        self,
        fn: Callable[..., Any],
        tool: str,
        arguments: Collection[str] | None,
        signature: Signature,
    ) -> None:
        self._fn = fn
        self._defaults = {n: v for n, v in signature.withheld.items() if n in signature.shown}
        every = inspect.signature(fn).parameters.values()
        named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in every)
        self._names = {p.name for p in named}
        self.deps_names = {
            p.name
            for p in named
            if p.name in signature.deps_types or FromDeps in get_args(resolve(p.annotation, fn))
        }
        for p in named:
            is_known = p.name in self.deps_names or arguments is None or p.name in arguments
            if not is_known and p.default is p.empty:
                raise GraphError(
                    f"The approval predicate of the tool {tool!r} takes {p.name!r}, which is not one of "
                    f"its arguments ({', '.join(sorted(arguments or ()))}). "
                    "Name one, or annotate it as Deps[...]."
                )

    def bind(self, values: Mapping[str, Any], deps: Any) -> Callable[[], Any]:
        """Its call on validated arguments."""
        values = {**self._defaults, **values}
        given = {name: v for name, v in values.items() if self._takes_all or name in self._names}
        return functools.partial(self._fn, **given | dict.fromkeys(self.deps_names, deps))

"""A tool's function as the agent sees it: what the model supplies, and what the agent does."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import Annotated, Any, TypeVar, get_args, get_origin

from pydantic import PydanticUserError
from pydantic.fields import FieldInfo

from agentgraph.engine.context import Context
from agentgraph.errors import GraphError
from agentgraph.graph.hints import resolve
from agentgraph.support.secrets import names_a_secret, redact
from agentgraph.tools import schemas
from agentgraph.tools.parameters import (
    Parameters,
    TypedParameters,
    declared_parameters,
    explicit_parameters,
)
from agentgraph.tools.workspace import Workspace


class IdempotencyKey(str):
    """A tool's parameter of this type gets a value that is the same each time one call is tried."""


@dataclass(frozen=True)
class Caller:
    """What a tool that runs a child graph gets: the calling node's `ctx`, and the call's key."""

    ctx: Context[Any]
    key: str


class FromDeps:
    """The mark in `Deps`."""


T = TypeVar("T")
Deps = Annotated[T, FromDeps]
_SUPPLIED = (Workspace, IdempotencyKey, Caller, FromDeps)


class Signature:
    """Splits a function's parameters into the model's and those that the agent supplies."""

    def __init__(self, fn: Callable[..., Any], name: str) -> None:
        self._fn = fn
        self._owner = f"The tool {name!r}"
        every = list(inspect.signature(fn).parameters.values())
        self.is_method = (
            inspect.isfunction(fn) and bool(every) and every[0].name == "self" and _in_class(fn)
        )
        # What a partial has bound, or a key given as a default, is never the model's to see or set.
        defaults = {
            p.name: p.default.default if isinstance(p.default, FieldInfo) else p.default
            for p in every
        }
        self._secrets = {name: v for name, v in defaults.items() if _holds_secret(name, v)}
        self._bound = {*self._secrets, *(fn.keywords if isinstance(fn, functools.partial) else ())}
        self._positional = [p for p in every[self.is_method :] if p.kind is p.POSITIONAL_ONLY]
        self._named = {
            p.name: p
            for p in every[self.is_method :]
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in self._bound
        }
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in every)
        self._hints = {name: self._hint(parameter) for name, parameter in self._named.items()}
        self._supplied = {
            n: kind for n, hint in self._hints.items() if (kind := _supplied_kind(hint))
        }
        self.uses_workspace = Workspace in self._supplied.values()
        self.uses_key = IdempotencyKey in self._supplied.values()
        self.deps_types = {
            n: get_args(self._hints[n])[0] for n, kind in self._supplied.items() if kind is FromDeps
        }
        self.delegates = Caller in self._supplied.values()
        self._packed: tuple[str, TypedParameters] | None = None

    def _hint(self, parameter: Parameter) -> Any:
        try:
            return resolve(parameter.annotation, self._fn)
        except NameError as error:
            raise GraphError(
                f"{self._owner} has an annotation that cannot be read: {error}. "
                "Import or define that name at the top of its module."
            ) from None

    def parameters(
        self, given: Any, example: Mapping[str, Any] | None, described: Mapping[str, str | None]
    ) -> Parameters:
        """The model's parameters: those `given`, else like `example`, else from the annotations."""
        own = {name: p for name, p in self._named.items() if name not in self._supplied}
        try:
            if given is not None:
                parameters = explicit_parameters(given, f"{self._owner}'s `parameters`")
            else:
                hints = (
                    {n: schemas.type_like(v, n) for n, v in example.items()}
                    if example is not None
                    else {n: self._hints[n] for n in own}
                )
                fields = {
                    n: (hint, _default(own.get(n)), described.get(n)) for n, hint in hints.items()
                }
                parameters = declared_parameters(fields, self._takes_any and example is None)
        except PydanticUserError as error:
            raise GraphError(
                f"{self._owner} has a parameter that JSON cannot supply. Bind it with "
                f"functools.partial, or keep it in the workspace. {str(error).splitlines()[0]}"
            ) from None
        if isinstance(parameters, TypedParameters) and [self._hints[n] for n in own] == [given]:
            self._packed = next(iter(own)), parameters
        else:
            self._match(parameters, own)
        return parameters

    def _match(self, parameters: Parameters, own: Mapping[str, Parameter]) -> None:
        names = parameters.passes
        for name in sorted(names - own.keys()):
            if not self._takes_any or name in self._supplied or name in self._bound:
                raise GraphError(
                    f"{self._owner} describes {name!r}, which its function does not take."
                )
        for name, parameter in own.items():
            if name not in names and parameter.default is Parameter.empty:
                raise GraphError(
                    f"{self._owner} needs {name!r}. Describe it, or give it a default."
                )

    def bind(self, values: Mapping[str, Any], supplies: Mapping[type, Any]) -> Callable[[], Any]:
        """The function's call on the model's `values` and the agent's `supplies`."""
        if self._packed:
            name, parameters = self._packed
            values = {name: parameters.instance(values)}
        kwargs = {
            name: value
            for name, value in values.items()
            if name in self._named or (self._takes_any and name not in self._bound)
        }
        kwargs |= self._secrets
        kwargs |= {name: supplies[kind] for name, kind in self._supplied.items()}
        args = [kwargs.pop(p.name, p.default) for p in self._positional]
        return functools.partial(self._fn, *args, **kwargs)


def _default(parameter: Parameter | None) -> Any:
    return ... if parameter is None or parameter.default is Parameter.empty else parameter.default


def _holds_secret(name: str, value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(_holds_secret(str(key), item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return any(_holds_secret(name, item) for item in value)
    is_text = isinstance(value, str) and bool(value)
    return is_text and (names_a_secret(name) or redact(value) != value)


def _supplied_kind(hint: Any) -> type | None:
    options = (hint,) if get_origin(hint) is None else get_args(hint)
    return next((kind for kind in _SUPPLIED if any(option is kind for option in options)), None)


def _in_class(fn: Callable[..., Any]) -> bool:
    scope = fn.__qualname__.rpartition(".")[0]
    return bool(scope) and not scope.endswith("<locals>")

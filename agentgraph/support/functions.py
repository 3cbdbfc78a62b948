"""Users' functions: what their partials and wrappers call, and whether they wait or block."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, SimpleNamespace
from typing import Any, TypeVar, cast, get_type_hints

from agentgraph.errors import GraphError

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)
_never_blocking: list[Function] = []


class ManagedEffect:
    """Base of an effect's function that agentgraph makes, such as a model's or a tool's call.

    Its arguments are data that it never edits. The attributes are its options:

    - `function` is the user's function that it calls, which is known by this effect's name.
    - With `takes_key`, the engine sets `idempotency_key` before each call.
    - `partial_result` lets a cancel cut the call off, and gives what the journal keeps of it.
    - One that `stays_inside` the process is given no faults by `explore`.
    """

    __name__: str
    function: Function | None = None
    takes_key = False
    idempotency_key: str | None = None
    partial_result: Callable[[], str] | None = None
    stays_inside = False


def name_of(fn: Function) -> str:
    """What to call a function, partial or callable object."""
    if isinstance(fn, functools.partial):
        return name_of(fn.func)
    return getattr(fn, "__name__", type(fn).__name__)


def is_async(fn: Function) -> bool:
    """Whether calling `fn` only makes a coroutine."""
    if type(fn) is FunctionType and fn.__code__.co_flags & inspect.CO_COROUTINE:
        return True
    if isinstance(fn, functools.partial):
        return is_async(fn.func)
    return inspect.iscoroutinefunction(type(fn).__call__) or inspect.iscoroutinefunction(fn)


def never_blocks(fn: F) -> F:
    """Mark a sync node of our own that only computes, so that it needs no thread."""
    _never_blocking.append(fn)
    return fn


def may_block(fn: Function) -> bool:
    """Whether `fn` lacks the mark of `never_blocks`, which no wrapper of it inherits."""
    return fn not in _never_blocking


def defining_function(fn: Callable[..., Any]) -> Callable[..., Any]:
    """The function whose source defines a partial, method, wrapper or callable object."""
    while True:
        if isinstance(fn, functools.partial):
            fn = fn.func
        elif inspect.ismethod(fn):
            fn = fn.__func__
        elif (inner := inspect.unwrap(fn)) is not fn:
            fn = inner
        elif not inspect.isclass(fn) and inspect.isfunction(type(fn).__call__):
            fn = type(fn).__call__
        else:
            return cast(Callable[..., Any], fn)


def layers_of(fn: Any) -> Iterator[Any]:
    """`fn`, then each callable under its partials and wrappers."""
    while fn is not None:
        yield fn
        fn = (
            fn.func
            if isinstance(fn, functools.partial)
            else inspect.getattr_static(fn, "__wrapped__", None)
        )


async def awaited(value: Any) -> Any:
    """`value`, awaited if it can be."""
    return await value if inspect.isawaitable(value) else value


def checked_listeners(*given: F | None) -> list[F]:
    """The listeners among `given`, unless calling one would not run it."""
    listeners = list(filter(None, given))
    if any(map(is_async, listeners)):
        raise GraphError("on_event takes a plain function. To await events, use astream.")
    return listeners


def resolve(annotation: Any, fn: Callable[..., Any], names: Mapping[str, Any] | None = None) -> Any:
    """The type that one of `fn`'s annotations names; Any if it has none.

    `names` are tried after `fn`'s own module and closure. Raises NameError for an unknown name.
    """
    if annotation is inspect.Parameter.empty:
        return Any
    source = defining_function(fn)
    module = getattr(source, "__globals__", {})
    local = {name: value for name, value in (names or {}).items() if name not in module}
    if inspect.isfunction(source):
        for name, cell in zip(source.__code__.co_freevars, source.__closure__ or (), strict=True):
            try:
                local[name] = cell.cell_contents
            except ValueError:
                continue
    holder = SimpleNamespace(__annotations__={"value": annotation})
    return get_type_hints(holder, module, local, include_extras=True)["value"]

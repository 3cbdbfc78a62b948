"""An effect's identity: its function's name and result type, and its arguments as JSON."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Mapping
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any, get_args, get_origin
from weakref import WeakKeyDictionary

from pydantic import PydanticUserError

from agentgraph.engine.forms import form_of, hash_of
from agentgraph.engine.hooks import Intent
from agentgraph.errors import GraphError
from agentgraph.graph.hints import defining_function, layers_of, resolve
from agentgraph.graph.nodes import name_of
from agentgraph.state.codec import Codec


@dataclass(frozen=True, slots=True)
class _Callee:
    parameters: tuple[str, ...]
    result: Codec


_callees: WeakKeyDictionary[Callable[..., Any], _Callee] = WeakKeyDictionary()


def intent_of(
    key: str,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    idempotent: bool,
    deps: Any,
) -> Intent:
    """What identifies this call of `fn`."""
    while isinstance(fn, functools.partial):
        args, kwargs = (*fn.args, *args), {**fn.keywords, **kwargs}
        fn = fn.func
    callee = _callee(fn)
    names = callee.parameters[not inspect.isfunction(fn) :]
    positional = [names[i] if i < len(names) else str(i) for i in range(len(args))]
    arguments, hashables = {}, []
    for name, value in (*zip(positional, args, strict=True), *sorted(kwargs.items())):
        value = _stand_for_deps(value, deps) or value
        arguments[name], hashable = form_of(value, f"The argument {name} of the effect {key!r}")
        hashables.append(hashable)
    # Positional names stay out, so that renaming one does not make a finished effect look new.
    digest = hash_of([hashables, sorted(kwargs)])
    return Intent(key, name_of(fn), digest, arguments, idempotent, callee.result)


def _stand_for_deps(value: Any, deps: Any) -> str | None:
    """A live object from deps is named, never stored."""
    if value is None or isinstance(value, str | int | float | list | tuple | dict | set):
        return "<deps>" if value is deps and isinstance(value, dict) else None
    if value is deps:
        return "<deps>"
    for name in [*getattr(deps, "__dict__", ()), *getattr(deps, "__slots__", ())]:
        if getattr(deps, name, None) is value:
            return f"<deps.{name}>"
    for name, held in deps.items() if isinstance(deps, Mapping) else ():
        if held is value:
            return f"<deps.{name}>"
    return None


def _callee(fn: Callable[..., Any]) -> _Callee:
    cls = type(fn)
    # Most are plain functions, methods or callable objects, which are found with no unwrapping.
    plain = fn if cls is FunctionType else fn.__func__ if cls is MethodType else cls.__call__  # type: ignore[attr-defined]
    if type(plain) is FunctionType and (known := _callees.get(plain)):
        return known
    _refuse_tool(fn)
    source = defining_function(fn)
    if not inspect.isfunction(source):
        return _Callee((), _codec(source if inspect.isclass(source) else Any))
    code = source.__code__
    callee = _Callee(code.co_varnames[: code.co_argcount], _result_codec(source))
    if type(plain) is FunctionType and defining_function(plain) is source:
        _callees[plain] = callee
    return callee


def _refuse_tool(fn: Callable[..., Any]) -> None:
    for layer in layers_of(fn):
        if "requires_approval" in getattr(layer, "__dict__", ()):  # `Tool` is above the runtime
            name = name_of(layer)
            raise GraphError(
                f"As an effect, the tool {name!r} would lose its approval, retry and timeout, which "
                f"only an agent applies. Pass its function, {name}.fn, and approve with ctx.ask."
            )


def _result_codec(fn: Callable[..., Any]) -> Codec:
    try:
        hint = resolve(fn.__annotations__.get("return", inspect.Parameter.empty), fn)
    except NameError as error:
        raise GraphError(
            f"The return annotation of {name_of(fn)} cannot be read: {error}. "
            "Import or define that name at the top of its module."
        ) from None
    return _codec(get_args(hint)[-1] if get_origin(hint) in (Awaitable, Coroutine) else hint)


def _codec(hint: Any) -> Codec:
    try:
        return codec_for(hint, "the effect's result")
    except PydanticUserError:
        raise GraphError(
            f"An effect cannot return {hint!r}, since its result goes into the journal. "
            "Wrap it in a function that returns JSON data."
        ) from None


def codec_for(hint: Any, name: str) -> Codec:
    """A codec, built once for each type."""
    # The text is in the key because `int | str == str | int`, and they validate differently.
    return (
        _cached_codec(hint, repr(hint), name) if isinstance(hint, Hashable) else Codec(hint, name)
    )


@functools.lru_cache(maxsize=512)
def _cached_codec(hint: Any, _: str, name: str) -> Codec:
    return Codec(hint, name)

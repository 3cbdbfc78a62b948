"""An effect's identity: its function's name and result type, and its arguments as JSON."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Mapping
from contextlib import suppress
from datetime import date
from decimal import Decimal
from enum import Enum
from operator import is_
from pathlib import PurePath
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any, get_args, get_origin
from uuid import UUID
from weakref import WeakKeyDictionary

from pydantic import PydanticUserError

from agentgraph.engine.deps import name_of_object, path_in, with_names, with_secrets_named
from agentgraph.engine.digests import form_of, hash_of
from agentgraph.errors import GraphError, StateError
from agentgraph.journal.rules import Call
from agentgraph.state.codec import Codec
from agentgraph.state.copying import clone
from agentgraph.state.patch import Patch, diff, whole
from agentgraph.state.state import State
from agentgraph.support.functions import (
    ManagedEffect,
    defining_function,
    layers_of,
    name_of,
    resolve,
)
from agentgraph.support.secrets import masked, names_a_secret

_SMALL_ARGUMENTS = 400
_Callee = tuple[tuple[str, ...], Codec]
"""A function's parameters, and the codec of its result."""
_PLAIN = (str, bytes, int, float, NoneType, Decimal, UUID, date, PurePath, Enum)
Mutable = dict[int | str, tuple[str, Any]]
"""By position or keyword, the arguments that are lists, dicts or records: their names and forms."""
_callees: WeakKeyDictionary[Callable[..., Any], _Callee] = WeakKeyDictionary()


class Capability:
    """Base of `Context`, which a function may capture and still be the same function."""

    __slots__ = ()


def call_of(
    key: str,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    deps: Any,
) -> tuple[Call, Mutable]:
    """What identifies this call of `fn`, and the arguments that it could edit.

    What comes from deps is named, never stored.
    """
    parameters, result = _callee(fn)
    names = parameters[not inspect.isfunction(fn) :]
    positional = [names[i] if i < len(names) else str(i) for i in range(len(args))]
    is_managed = isinstance(fn, ManagedEffect)
    deps = None if is_managed else deps
    arguments, by_value, by_name, mutable = {}, [], [], Mutable()
    given = (*zip(positional, args, strict=True), *sorted(kwargs.items()))
    for index, (name, value) in enumerate(given):
        if type(value) in (int, bool, NoneType):
            arguments[name] = value
            by_value.append(value)
            by_name.append(value)
            continue
        what = f"The argument {name} of the effect {key!r}"
        value = value if deps is None else name_of_object(value, deps) or value
        form = named = form_of(value, what)
        renamed = value if deps is None else with_names(value, deps)
        if renamed is not value:
            named = form_of(renamed, what)
        arguments[name] = named[0]
        if deps is not None and (keyless := with_secrets_named(renamed)) is not renamed:
            named = form_of(keyless, what)
        by_value.append(form[1])
        by_name.append(named[1])
        # What deps hold is the effect's to edit.
        if type(form[0]) in (list, dict) and not (is_managed or path_in(deps, value)):
            mutable[index if index < len(args) else name] = name, form[1]
    # Positional names stay out, so that renaming one does not make a finished effect look new.
    digest = hash_of([by_value, sorted(kwargs)])
    alias = None if all(map(is_, by_value, by_name)) else hash_of([by_name, sorted(kwargs)])
    return Call("effect", key, name_of(fn), digest, arguments, result, alias=alias), mutable


def unwrapped(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """The same call without partials."""
    while isinstance(fn, functools.partial):
        args, kwargs = (*fn.args, *args), {**fn.keywords, **kwargs}
        fn = fn.func
    return fn, args, kwargs


def copied(
    args: tuple[Any, ...], kwargs: dict[str, Any], mutable: Mutable
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments with copies of the `mutable` ones, which other branches may edit meanwhile."""
    return (
        tuple(clone(value) if i in mutable else value for i, value in enumerate(args)),
        {name: clone(value) if name in mutable else value for name, value in kwargs.items()},
    )


def edited(args: tuple[Any, ...], kwargs: dict[str, Any], mutable: Mutable) -> str | None:
    """The name of an argument that is not as it was before the call, if any."""
    for place, (name, before) in mutable.items():
        with suppress(StateError):
            if form_of(args[place] if isinstance(place, int) else kwargs[place], name)[1] == before:
                continue
        return name
    return None


def describe_function(fn: Any, deps: Any) -> tuple[str, str | None, tuple[object, ...]]:
    """A name for `fn` that holds in any process, where `deps` has its objects, and those objects.

    The objects are what it is bound to or has captured. Captured texts and numbers are in the name.
    """
    if isinstance(fn, ManagedEffect):
        name = _defined_as(defining_function(fn.function) if fn.function else fn)
        return name, f"tool:{fn.__name__}", ()
    name, values = _defined_as(fn), []
    if type(fn) is FunctionType and "<" not in name:  # the commonest, which captures nothing
        return name, None, ()
    objects: list[object] = []
    for value in (fn, *captured_by(fn)):
        if isinstance(value, _PLAIN):
            values.append(repr(value))
        elif isinstance(value, MethodType | BuiltinMethodType):
            objects.append(value.__self__)
        elif not isinstance(value, FunctionType | State | ModuleType | Capability):
            objects.append(value)
        if value is not fn and inspect.isroutine(value):
            values.append(_defined_as(value))
    paths = [path_in(deps, held) for held in objects] if deps is not None else [None]
    holder = f"{type(deps).__name__}:{','.join(map(str, paths))}" if paths and all(paths) else None
    if getattr(fn, "__name__", None) == "<lambda>" and type(fn) is FunctionType:
        constants = [repr(c) for c in fn.__code__.co_consts if isinstance(c, _PLAIN)]
        values += [*fn.__code__.co_names, *constants]
        objects.append(fn.__code__)
    return f"{name} {hash_of(ascii(values))[:12]}" if values else name, holder, tuple(objects)


def captured_by(fn: Any) -> list[Any]:
    """The values that a function which was defined inside another has taken along."""
    if type(fn) is not FunctionType or "<" not in fn.__qualname__:
        return []
    values = list(fn.__defaults__ or ())
    for cell in fn.__closure__ or ():
        with suppress(ValueError):  # a variable that is not set yet
            values.append(cell.cell_contents)
    return values


def _defined_as(fn: Any) -> str:
    named = fn if hasattr(fn, "__qualname__") else type(fn)
    return f"{getattr(named, '__module__', None) or ''}.{named.__qualname__}".lstrip(".")


def _callee(fn: Callable[..., Any]) -> _Callee:
    cls = type(fn)
    # Most are plain functions, methods or callable objects, which are found with no unwrapping.
    plain = fn if cls is FunctionType else fn.__func__ if cls is MethodType else cls.__call__  # type: ignore[attr-defined]
    if type(plain) is FunctionType and (known := _callees.get(plain)):
        return known
    _refuse_tool(fn)
    source = defining_function(fn)
    if not inspect.isfunction(source):
        return (), _codec(source if inspect.isclass(source) else Any)
    code = source.__code__
    callee = code.co_varnames[: code.co_argcount], _result_codec(source)
    if type(plain) is FunctionType and defining_function(plain) is source:
        _callees[plain] = callee
    return callee


def _refuse_tool(fn: Callable[..., Any]) -> None:
    for layer in layers_of(fn):
        if "requires_approval" in getattr(layer, "__dict__", ()):  # `Tool` is above the engine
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
        codec = codec_for(hint, "the effect's result")
    except PydanticUserError:
        raise GraphError(
            f"An effect cannot return {hint!r}, since its result goes into the journal. "
            "Wrap it in a function that returns JSON data."
        ) from None
    if codec.unstorable:
        raise GraphError(f"An effect cannot return {hint!r}: {' '.join(codec.unstorable)}")
    return codec


def codec_for(hint: Any, name: str) -> Codec:
    """A codec, built once for each type."""
    # The text is in the key because `int | str == str | int`, and they validate differently.
    return (
        _cached_codec(hint, repr(hint), name) if isinstance(hint, Hashable) else Codec(hint, name)
    )


@functools.lru_cache(maxsize=512)
def _cached_codec(hint: Any, _: str, name: str) -> Codec:
    return Codec(hint, name)


def arguments_patch(earlier: Any, arguments: dict[str, Any], secrets: list[str]) -> Patch:
    """The journal's form of `arguments`, without secrets.

    Large ones are stored as a patch of the `earlier` call's, or a growing prompt would cost its square.
    """
    patch = whole(arguments)
    if earlier is not None and _room_left(arguments, _SMALL_ARGUMENTS) < 0:
        patch = list(diff(earlier, arguments, []))
    for change in patch:
        path = change["path"]
        change["path"] = masked(path, secrets, only_known=True)
        if "value" in change:
            is_secret = any(names_a_secret(str(part)) for part in path)
            change["value"] = masked(change["value"], secrets, is_secret=is_secret)
    return patch


def _room_left(value: Any, room: int) -> int:
    """Roughly the characters of `room` that JSON leaves free, looking no further once there are none."""
    for item in value.values() if type(value) is dict else value:
        if type(item) is list or type(item) is dict:
            room = _room_left(item, room - 1)
        else:
            room -= 11 + (len(item) if type(item) is str else 0)
        if room < 0:
            break
    return room

"""An effect's identity: its function's name and result type, and its arguments as JSON."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Mapping
from operator import is_
from types import FunctionType, MethodType, NoneType
from typing import Any, get_args, get_origin
from weakref import WeakKeyDictionary

from pydantic import PydanticUserError

from agentgraph.engine.deps import name_of_object, with_names, with_secrets_named
from agentgraph.engine.forms import form_of, hash_of
from agentgraph.errors import GraphError
from agentgraph.journal.rules import Call
from agentgraph.state.codec import Codec
from agentgraph.state.patch import Patch, diff, whole
from agentgraph.support.functions import defining_function, layers_of, name_of, resolve
from agentgraph.support.secrets import masked, names_a_secret

_SMALL_ARGUMENTS = 400
_Callee = tuple[tuple[str, ...], Codec]
"""A function's parameters, and the codec of its result."""
_callees: WeakKeyDictionary[Callable[..., Any], _Callee] = WeakKeyDictionary()


def call_of(
    key: str,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    idempotent: bool,
    deps: Any,
) -> Call:
    """What identifies this call of `fn`. What comes from deps is named, never stored."""
    while isinstance(fn, functools.partial):
        args, kwargs = (*fn.args, *args), {**fn.keywords, **kwargs}
        fn = fn.func
    parameters, result = _callee(fn)
    names = parameters[not inspect.isfunction(fn) :]
    positional = [names[i] if i < len(names) else str(i) for i in range(len(args))]
    is_tool = type(fn) is not FunctionType and hasattr(type(fn), "doubts_by_name")
    deps = None if is_tool else deps  # its arguments are the model's
    arguments, by_value, by_name = {}, [], []
    for name, value in (*zip(positional, args, strict=True), *sorted(kwargs.items())):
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
    # Positional names stay out, so that renaming one does not make a finished effect look new.
    digest = hash_of([by_value, sorted(kwargs)])
    alias = None if all(map(is_, by_value, by_name)) else hash_of([by_name, sorted(kwargs)])
    return Call("effect", key, name_of(fn), digest, arguments, result, idempotent, alias, is_tool)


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

"""An effect's identity: its function's name and result type, and its arguments as JSON."""

import functools
import hashlib
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, get_args, get_origin
from weakref import WeakKeyDictionary

from pydantic import PydanticUserError
from pydantic_core import from_json, to_json

from agentgraph.errors import GraphError, StateError
from agentgraph.graph.hints import defining_function, resolve
from agentgraph.graph.nodes import name_of
from agentgraph.runtime.world import Intent
from agentgraph.state.codec import Codec, check_depth
from agentgraph.state.patch import Patch, diff
from agentgraph.text import MASK, SECRET_NAME, redact

_SMALL_ARGUMENTS = 400


@dataclass(frozen=True, slots=True)
class _Callee:
    parameters: tuple[str, ...]
    result: Codec


_callees: WeakKeyDictionary[Callable[..., Any], _Callee] = WeakKeyDictionary()


def digest_of(*values: Any) -> str:
    """A hash of JSON values, whatever the order of their keys."""
    return hashlib.sha256(to_json(_sorted(list(values)))).hexdigest()[:32]


def _sorted(value: Any) -> Any:
    if type(value) is dict:
        return {key: _sorted(value[key]) for key in sorted(value)}
    return [_sorted(item) for item in value] if type(value) is list else value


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
    names = callee.parameters[inspect.ismethod(fn) or not inspect.isroutine(fn) :]
    named = {names[i] if i < len(names) else str(i): value for i, value in enumerate(args)}
    arguments = {
        name: _stand_for_deps(value, deps)
        or as_json(value, f"The argument {name} of the effect {key!r}")
        for name, value in {**named, **kwargs}.items()
    }
    # Parameter names stay out, so that renaming one does not make a finished effect look new.
    values = list(arguments.values())
    digest = digest_of(values[: len(args)], {name: arguments[name] for name in kwargs})
    return Intent(key, name_of(fn), digest, arguments, idempotent, callee.result)


def as_json(value: Any, name: str) -> Any:
    """`value` as JSON that is the same in every process."""
    if value is None or type(value) in (bool, int):
        return value
    try:
        text = to_json(
            _steady(value), bytes_mode="base64", inf_nan_mode="strings", fallback=_name_callable
        )
        data = from_json(text)
    except ValueError as error:
        raise StateError(
            f"{name} is not JSON data ({redact(str(error))}), so a change in it could not be told. "
            "Pass data, or keep the object in deps."
        ) from None
    check_depth(data, name)
    return data


def _steady(value: Any) -> Any:
    """Put sets in order, and leave iterators unread."""
    if isinstance(value, set | frozenset):
        return sorted(map(_steady, value), key=repr)
    if isinstance(value, Iterator):
        raise ValueError("it is an iterator, which can be read only once")
    if type(value) in (list, tuple):
        return [_steady(item) for item in value]
    if type(value) is dict:
        return {key: _steady(item) for key, item in value.items()}
    return value


def _name_callable(value: Any) -> str:
    if callable(value):
        return f"<{name_of(value)}>"
    raise ValueError(f"it holds a {type(value).__name__}")


def _stand_for_deps(value: Any, deps: Any) -> str | None:
    """A live object from deps is named, never stored."""
    if value is None or isinstance(value, str | int | float | list | tuple | dict | set):
        return "<deps>" if value is deps and isinstance(value, dict) else None
    if value is deps:
        return "<deps>"
    for name in [*getattr(deps, "__dict__", ()), *getattr(deps, "__slots__", ())]:
        if getattr(deps, name, None) is value:
            return f"<deps.{name}>"
    return None


def _callee(fn: Callable[..., Any]) -> _Callee:
    source = defining_function(fn)
    if not inspect.isfunction(source):
        return _Callee((), _codec(source if inspect.isclass(source) else Any))
    if source not in _callees:
        code = source.__code__
        _callees[source] = _Callee(code.co_varnames[: code.co_argcount], _result_codec(source))
    return _callees[source]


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


def arguments_patch(earlier: Any, arguments: dict[str, Any], secrets: list[str]) -> Patch:
    """The journal's form of `arguments`, without secrets.

    Large ones are stored as a patch of the `earlier` call's, or a growing prompt would cost its square.
    """
    patch: Patch = [{"op": "set", "path": [], "value": arguments}]
    if earlier is not None and len(to_json(arguments)) > _SMALL_ARGUMENTS:
        patch = list(diff(earlier, arguments, []))
    for change in patch:
        if "value" in change:
            change["value"] = masked(change["value"], secrets, *change["path"][-1:])
    return patch


def masked(value: Any, secrets: list[str], name: str | int = "", *, by_name: bool = True) -> Any:
    """JSON without known keys and, `by_name`, without the text under a name such as `password`."""
    if type(value) is str:
        return MASK if by_name and SECRET_NAME.search(str(name)) else redact(value, secrets)
    if type(value) is dict:
        return {key: masked(item, secrets, key, by_name=by_name) for key, item in value.items()}
    if type(value) is list:
        return [masked(item, secrets, by_name=by_name) for item in value]
    return value

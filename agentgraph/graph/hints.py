"""Reading a function's annotations."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, Union, cast, get_args, get_origin, get_type_hints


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


def labels_of(hint: Any) -> list[Any] | None:
    """The values that a return type allows, or None if it does not list them."""
    hint = getattr(hint, "__value__", hint)  # a `type` statement
    if hint is NoneType:
        return [None]
    if isinstance(hint, type) and issubclass(hint, Enum):
        return [member.value for member in hint]
    if get_origin(hint) is Literal:
        return [plain(label) for label in get_args(hint)]
    if get_origin(hint) in (Union, UnionType):
        parts = [labels_of(part) for part in get_args(hint)]
        return None if None in parts else [label for part in parts for label in part or ()]
    return None


def plain(label: Any) -> Any:
    """A label, with an enum member replaced by its value."""
    return label.value if isinstance(label, Enum) else label

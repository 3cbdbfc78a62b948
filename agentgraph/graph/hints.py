"""Reading a function's annotations."""

import inspect
from collections.abc import Callable, Mapping
from enum import Enum
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from agentgraph.support.functions import defining_function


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

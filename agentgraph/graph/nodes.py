"""The words that a graph is written in: `END`, `node`, `Guard`, `Ensure` and `Migration`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import Enum
from types import NoneType, UnionType
from typing import (
    TYPE_CHECKING,
    Any,
    Final,
    Literal,
    Protocol,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    overload,
)

from agentgraph.errors import GraphError
from agentgraph.support.functions import Function, is_async, name_of

if TYPE_CHECKING:
    from tenacity import BaseRetrying

F = TypeVar("F", bound=Function)


class End(Enum):
    """The type of `END`."""

    END = "END"

    def __repr__(self) -> str:
        return "END"


END: Final = End.END


class Planned(Protocol):
    """A graph, or anything that runs as one."""

    @property
    def plan(self) -> Any:
        """Its checked table."""


@dataclass(frozen=True)
class Guard:
    """Every visit to `protects` must come by way of the edge `label` of `node`."""

    node: Function
    label: str | None
    _: KW_ONLY
    protects: Function


@dataclass(frozen=True, kw_only=True)
class Ensure:
    """Once `after` has left by an ordinary edge, so must one of `reaches`, on every way to END."""

    after: Function
    reaches: Function | Sequence[Function]


@dataclass(frozen=True, kw_only=True)
class Migration:
    """How runs that were stored before a change of code catch up with it.

    `state` edits the stored JSON, in place or by returning the new one. `nodes` maps old names to
    new ones, and to None for a node that is gone. `renamed_from` is the graph's or agent's old
    name. `reworded` has the keys of questions whose answers hold under their new prompts, and
    `tools` the names of an agent's tools whose approvals hold for their new functions.
    """

    state: Callable[[dict[str, Any]], dict[str, Any] | None] | None = None
    nodes: Mapping[str, str | None] = field(default_factory=dict)
    renamed_from: str | None = None
    reworded: Sequence[str] = ()
    tools: Sequence[str] = ()

    def __post_init__(self) -> None:
        if isinstance(self.reworded, str) or isinstance(self.tools, str):
            raise GraphError('A Migration takes lists of names, as in reworded=["refund"].')


@dataclass(frozen=True)
class NodeOptions:
    """A node's own function and what `node` adds to it."""

    fn: Function
    name: str
    retry: BaseRetrying | None = None
    timeout: float | None = None
    calls: tuple[Planned, ...] = ()


@overload
def node(
    fn: F,
    *,
    name: str | None = None,
    retry: BaseRetrying | None = None,
    timeout: float | None = None,
    calls: Sequence[Planned] = (),
) -> F: ...
@overload
def node(
    *,
    name: str | None = None,
    retry: BaseRetrying | None = None,
    timeout: float | None = None,
    calls: Sequence[Planned] = (),
) -> Callable[[F], F]: ...
def node(
    fn: Function | None = None,
    *,
    name: str | None = None,
    retry: BaseRetrying | None = None,
    timeout: float | None = None,
    calls: Sequence[Planned] = (),
) -> Any:
    """`fn` with options for its place in a graph. Also a decorator; the result is still callable.

    `retry` is a `tenacity.Retrying`, `timeout` is in seconds for each attempt, and `calls` lists
    the child graphs to draw with it.
    """
    if fn is None:
        return functools.partial(node, name=name, retry=retry, timeout=timeout, calls=calls)
    if not callable(fn):
        raise GraphError(f"node() takes a function, not {fn!r}. Give a name as node(fn, name=...).")
    given = node_options(fn)
    wrapper = _wrap(fn)
    options = NodeOptions(
        fn,
        given.name if name is None else name,
        given.retry if retry is None else retry,
        given.timeout if timeout is None else timeout,
        tuple(calls) or given.calls,
    )
    vars(wrapper)["__node__"] = wrapper, options
    return wrapper


def _wrap(fn: Function) -> Function:
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await fn(*args, **kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    return functools.wraps(fn)(call_async if is_async(fn) else call)


def node_options(fn: Function) -> NodeOptions:
    """The options of a function, whether or not it went through `node`."""
    wrapper, options = getattr(fn, "__node__", (None, None))
    if options is None:
        return NodeOptions(fn, name_of(fn))
    # A method or a further decorator carries the options along, and must itself be what runs.
    return cast(NodeOptions, options if wrapper is fn else replace(options, fn=fn))


def labels_of(hint: Any) -> list[Any] | None:
    """The values that a return type allows, or None if it does not list them."""
    hint = getattr(hint, "__value__", hint)  # a `type` statement
    if hint is NoneType:
        return [None]
    if isinstance(hint, type) and issubclass(hint, Enum):
        return [member.value for member in hint]
    if get_origin(hint) is Literal:
        return [label_value(label) for label in get_args(hint)]
    if get_origin(hint) in (Union, UnionType):
        parts = [labels_of(part) for part in get_args(hint)]
        return None if None in parts else [label for part in parts for label in part or ()]
    return None


def label_value(label: Any) -> Any:
    """A label, with an enum member replaced by its value."""
    return label.value if isinstance(label, Enum) else label

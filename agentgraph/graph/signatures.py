"""Checking one node's function against the graph that it is put in."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from agentgraph.graph.hints import labels_of, resolve
from agentgraph.graph.nodes import NodeOptions
from agentgraph.support.functions import is_async
from agentgraph.support.retrying import policy_problem


@dataclass(frozen=True)
class NodeSignature:
    """What a node takes and returns. `labels` is None where its annotation does not list them."""

    takes_context: bool
    labels: list[Any] | None
    problems: list[str]


def read_signature(options: NodeOptions, state: type, deps: Any) -> NodeSignature:
    """Inspect a node for a graph over `state` and `deps`."""
    fn, name = options.fn, options.name
    signature = inspect.signature(fn)
    known = {cls.__name__: cls for t in (state, deps) for cls in getattr(t, "__mro__", ())}
    problems = list(_option_problems(options))

    def hint(annotation: Any) -> Any:
        try:
            return resolve(annotation, fn, known)
        except NameError as error:
            problems.append(
                f"{name} has an annotation that cannot be read: {error}. "
                "Import or define that name at the top of its module."
            )
            return Any

    positional = [p for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    takes_context = len(positional) > 1 and (
        positional[1].default is inspect.Parameter.empty
        or "Context" in str(positional[1].annotation)
    )
    try:
        signature.bind(*[None] * (1 + takes_context))
    except TypeError:
        problems.append(f"{name} must take (state) or (state, ctx). Put anything else in deps.")
    if positional and not _accepts(wanted := hint(positional[0].annotation), state):
        problems.append(
            f"{name} takes the state {_name(wanted)}, but this graph's state is {state.__name__}. "
            f"Annotate it with {state.__name__}."
        )
    if takes_context:
        if not is_async(fn):
            problems.append(f"{name} takes ctx, so it must be async. Write `async def {name}`.")
        problems += _context_problems(name, hint(positional[1].annotation), deps)
    returns = hint(signature.return_annotation)
    labels = labels_of(returns)
    if labels is None and not _accepts(returns, str):
        problems.append(
            f"{name} returns {_name(returns)}, but a node edits its state in place and returns "
            'the label of an edge. Declare `-> Literal["a", "b"]` or `-> None`.'
        )
    return NodeSignature(takes_context, labels, problems)


def _context_problems(name: str, hint: Any, deps: Any) -> Iterator[str]:
    if hint is not Any and not hasattr(get_origin(hint) or hint, "effect"):
        yield f"{name}'s second parameter is {_name(hint)}. Annotate it with Context[{_name(deps)}]."
    elif (wanted := next(iter(get_args(hint)), Any)) is not NoneType and not _accepts(wanted, deps):
        yield (
            f"{name} needs deps of type {_name(wanted)}, but this graph's deps are {_name(deps)}. "
            f"Build the graph with deps={_name(wanted)}, or change the annotation."
        )


def _option_problems(options: NodeOptions) -> Iterator[str]:
    name, timeout = options.name, options.timeout
    if not isinstance(name, str) or not name.strip() or name == "END":
        yield f"{name!r} cannot name a node. Choose another with node(fn, name=...)."
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        yield f"{name} has the timeout {timeout!r}. Give a positive number of seconds."
    if problem := policy_problem(options.retry):
        yield f"{name} {problem}"
    for child in options.calls:
        if not hasattr(child, "plan"):
            yield f"{name} lists {child!r} in calls. List only graphs and agents."


def _accepts(wanted: Any, given: Any) -> bool:
    """False only where a `given` is surely no `wanted`."""
    if get_origin(wanted) in (Union, UnionType):
        return any(_accepts(option, given) for option in get_args(wanted))
    wanted, given = get_origin(wanted) or wanted, get_origin(given) or given
    if wanted is Any or not isinstance(wanted, type) or not isinstance(given, type):
        return True
    if getattr(wanted, "_is_protocol", False):
        return given is not NoneType
    return issubclass(given, wanted)


def _name(hint: Any) -> str:
    return "None" if hint is NoneType else getattr(hint, "__name__", str(hint))

"""Tools that are a child of the run that calls them: a graph, an agent, or a function as a node."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from pydantic import TypeAdapter, ValidationError, create_model

from agentgraph.api.graph import Graph
from agentgraph.engine.context import Context
from agentgraph.graph.nodes import END, node
from agentgraph.state.inputs import Inputs
from agentgraph.state.state import State
from agentgraph.support.makers import ManagedDeps
from agentgraph.tools import schemas
from agentgraph.tools.parameters import ArgumentError, TypedParameters
from agentgraph.tools.results import ToolResult
from agentgraph.tools.signature import CallSite


@runtime_checkable
class Delegate(Protocol):
    """An agent. This package is below `agentgraph.agent`, so it cannot name the class."""

    def delegation(self) -> Callable[..., Any]:
        """The function of the tool that it makes, which takes a `CallSite`."""


def graph_function(graph: Graph[Any, Any]) -> Callable[..., Any]:
    """The function that runs `graph`."""
    graph.deps_for(None)  # raises unless it is bound to the deps that it needs

    async def run(site: CallSite, /, **fields: Any) -> Any:
        return await site.ctx.call(site.key, graph, fields)

    run.__name__, run.__doc__ = graph.shape.name, vars(graph.state_type).get("__doc__")
    return run


class NodeCall(State):
    """One call of a tool that runs as a node."""

    arguments: dict[str, Any]
    tool_result: ToolResult | str | None = None


@dataclass
class NodeBody(ManagedDeps):
    """The deps of that node: the tool's `call`, and the user's deps, which are `given` to it."""

    call: Callable[[Context[Any]], Awaitable[ToolResult | str]]
    given: Any = None


async def _run_body(state: NodeCall, ctx: Context[NodeBody]) -> None:
    state.tool_result = await ctx.deps.call(ctx.with_deps(ctx.deps.given))


def node_graph(name: str, retry: Any, timeout: float | None) -> Graph[NodeCall, NodeBody]:
    """The graph whose one node is a tool. As a child, each call has its own keys and runs to its end once."""
    body = node(_run_body, name=name, retry=retry, timeout=timeout)
    return Graph(NodeCall, {body: END}, deps=NodeBody, name=name)


def result_in(state: dict[str, Any]) -> Any:
    """The result in a child's JSON state, if that child is a tool that ran as a node. Else None."""
    return state.get("tool_result") if state.keys() == {*NodeCall.model_fields} else None


class GraphParameters(TypedParameters):
    """The fields of a graph's state that have no default, and those that `input` names."""

    def __init__(self, graph: Graph[Any, Any], input: Sequence[str]) -> None:
        self._inputs = Inputs(graph.state_type, input, "Arguments")
        named = {path.partition(".")[0] for path in input}
        fields: dict[str, Any] = {
            name: (field.annotation, field)
            for name, field in graph.state_type.model_fields.items()
            if field.is_required() or named & {name, "*"}
        }
        super().__init__(create_model("Arguments", **fields))
        self._optional = {name for name, (_, field) in fields.items() if not field.is_required()}
        shown = schemas.schema_of(TypeAdapter(self._inputs.hint))
        self.schema = {k: v for k, v in shown.items() if k in self.schema or k == "$defs"}
        self.schema["properties"] = {
            name: part for name, part in shown["properties"].items() if name in (self.names or ())
        }

    def check_sent(self, given: dict[str, Any]) -> None:
        """Refuse arguments that set a closed field. Approved ones are not checked: they show all."""
        try:
            self._inputs.check(given, takes_defaults=True)
        except ValidationError as error:
            raise ArgumentError(schemas.complaints(error)) from None

    def validate(self, given: dict[str, Any]) -> dict[str, Any]:
        """See `Parameters`. A default is left to the state, which makes a random one only once."""
        values = super().validate(given)
        unsent = self._optional - getattr(values, "sent", set())
        return {name: value for name, value in values.items() if name not in unsent}

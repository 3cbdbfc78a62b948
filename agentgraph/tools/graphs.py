"""A graph or an agent as a tool: a child of the run that calls it."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from pydantic import create_model

from agentgraph.api.graph import Graph
from agentgraph.tools.signature import CallSite


@runtime_checkable
class Delegate(Protocol):
    """An agent, as this layer knows one."""

    def delegation(self) -> Callable[..., Any]:
        """The function of the tool that it makes, which takes a `CallSite`."""


def graph_function(graph: Graph[Any, Any]) -> tuple[Callable[..., Any], type]:
    """The function that runs `graph`, and the parameters that the model may set.

    Those are the state's fields without a default. Any other, such as `paid`, is the graph's own.
    """
    graph.deps_for(None)  # raises unless it is bound to the deps that it needs

    async def run(site: CallSite, /, **fields: Any) -> Any:
        return await site.ctx.call(site.key, graph, fields)

    cls = graph.state_type
    run.__name__, run.__doc__ = graph.shape.name, vars(cls).get("__doc__")
    required: dict[str, Any] = {
        name: (field.annotation, field)
        for name, field in cls.model_fields.items()
        if field.is_required()
    }
    return run, create_model("Arguments", **required)

"""Hand-offs: the tables of several agents as one graph, with an edge wherever one may call on another."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agentgraph.agent.approving import approve
from agentgraph.agent.deps import AgentDeps
from agentgraph.agent.state import AgentState
from agentgraph.agent.tool_calls import act, observe
from agentgraph.api.graph import Graph
from agentgraph.engine.context import Context
from agentgraph.errors import GraphError
from agentgraph.graph.nodes import END, Guard, node, node_options
from agentgraph.tools.tool import Tool, legal_names

MAX_HANDOFFS = 5
_TRANSFER = "transfer_to_"
_NO_MORE = "This conversation cannot be handed on again now. Answer the user yourself."
AgentGraph = Graph[AgentState, AgentDeps]
Function = Callable[..., Any]


@functools.lru_cache(maxsize=256)
def transfer_tool(name: str, instructions: str) -> Tool[..., Any]:
    """What a model calls to hand the conversation to the agent `name`."""

    async def transfer() -> str:
        return f"The agent {name} has the conversation now."

    vars(transfer)["stays_inside"] = True
    about = instructions and f" Its instructions: {instructions}"
    description = f"Hand the conversation to the agent {name}.{about}"
    return Tool(transfer, name=_transfer_to(name), description=description, idempotent=True)


def _transfer_to(agent: str) -> str:
    return legal_names([agent], _TRANSFER)[agent]


def check_ceilings(lead: AgentDeps) -> None:
    """Raise if an agent that is handed the conversation has a ceiling that the lead's limits lack."""
    for member in lead.members.values():
        for name in ("run_tokens", "run_cost"):
            own, kept = getattr(member.limits, name), getattr(lead.limits, name)
            if own is not None and (kept is None or kept > own):
                raise GraphError(
                    f"{member.name} has {name}={own}, but after a hand-off the limits are "
                    f"{lead.name}'s. Give {lead.name} that limit too."
                )


def team_graph(
    graphs: Mapping[str, AgentGraph], targets: Mapping[str, Sequence[str]]
) -> AgentGraph:
    """One graph of the agents' `graphs`. The first is that of the agent that is called."""
    lead = next(iter(graphs))
    nodes = {
        (name, node_options(key).name): _as_member(graph, key, name, name == lead, targets[name])
        for name, graph in graphs.items()
        for key in graph.table
    }
    starts = {name: nodes[name, graph.shape.nodes[0]] for name, graph in graphs.items()}

    async def route(state: AgentState) -> str:
        """Go to the agent that has the conversation."""
        if state.active not in starts:
            state.active = lead
        elif state.active != lead and state.tool_choice not in ("none", "required"):
            state.tool_choice = "auto"  # it may name a tool that only the lead has
        return state.active

    table: dict[Any, Any] = {route: starts}
    guards = []
    for name, graph in graphs.items():
        if not issubclass(graphs[lead].state_type, graph.state_type):
            raise GraphError(
                f"{lead} hands off to {name}, so give it state={graph.state_type.__name__} too."
            )
        own = {node_options(key).fn: nodes[name, node_options(key).name] for key in graph.table}
        if targets[name] and observe not in own:
            raise GraphError(f"{name} has hand-offs, so its table needs the node observe.")
        for key, row in graph.table.items():
            table[twin := nodes[name, node_options(key).name]] = {
                label: END if to is END else nodes[name, graph.plan.name_of(to)]
                for label, to in (row if isinstance(row, dict) else {None: row}).items()
            }
            if node_options(key).fn is observe:
                table[twin] |= {f"to {other}": starts[other] for other in targets[name]}
            elif node_options(key).fn is act:
                guards.append(Guard(own[approve], "approved", protects=twin))
    first = graphs[lead]
    return Graph(
        first.state_type,
        table,
        deps=AgentDeps,
        guards=guards,
        migrations=first.plan.migrations,
        name=lead,
    )


def _as_member(
    graph: AgentGraph, key: Function, member: str, is_lead: bool, targets: Sequence[str]
) -> Function:
    """The node `key` of one agent, under its name in the team's graph and with its own deps."""
    options = node_options(key)
    fn = options.fn
    if fn is observe and targets:
        fn = functools.partial(_observe_and_hand_on, targets={_transfer_to(t): t for t in targets})
    elif not is_lead and graph.plan.nodes[options.name].takes_context:

        @functools.wraps(options.fn)
        async def fn(state: AgentState, ctx: Context[AgentDeps]) -> Any:
            deps = ctx.deps.member(member)
            return await deps.take_steps(
                ctx, ctx.spent, lambda ready: options.fn(state, ctx.with_deps(ready))
            )

    name = options.name if is_lead else f"{member}.{options.name}"
    return node(fn, name=name, retry=options.retry, timeout=options.timeout, calls=options.calls)


def _observe_and_hand_on(state: AgentState, *, targets: Mapping[str, str]) -> str:
    chosen = None
    for call in state.calls:
        name, result = targets.get(call.name), state.results.get(call.id)
        if name and result and not result.is_error:
            if chosen or state.handoffs >= MAX_HANDOFFS:
                state.refuse(call, _NO_MORE)
            else:
                chosen, state.active, state.handoffs = name, name, state.handoffs + 1
    label = observe(state)
    return f"to {chosen}" if chosen and label == "continue" else label

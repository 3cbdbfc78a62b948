"""The two agents' control flow, whole."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import Any

from agentgraph.agent import general, react
from agentgraph.agent.approving import approve
from agentgraph.agent.compaction import compact
from agentgraph.agent.deps import AgentDeps
from agentgraph.agent.state import AgentState
from agentgraph.agent.tool_calls import act, observe
from agentgraph.api.graph import Graph, Table
from agentgraph.errors import GraphError
from agentgraph.graph.nodes import END, Guard, Migration, node_options

REACT: Table[AgentState, AgentDeps] = {
    react.think: {"tools": approve, "finalAnswer": react.finalize},
    approve: {"approved": act, "denied": observe},
    act: observe,
    observe: {"continue": react.think, "limit": react.finalize},
    react.finalize: END,
}

AGENT: Table[AgentState, AgentDeps] = {
    general.think: {"tools": approve, "answer": general.finalize},
    approve: {"approved": act, "denied": observe},
    act: observe,
    observe: {"continue": general.think, "limit": general.finalize},
    general.finalize: END,
}


def agent_graph(
    state: type[AgentState],
    table: Table[Any, AgentDeps],
    migrations: Sequence[Migration],
    name: str,
    has_budget: bool,
) -> Graph[AgentState, AgentDeps]:
    """The graph of a table, in which no call can reach `act` but through `approve`."""
    if state is AgentState and not migrations and (table is AGENT or table is REACT):
        return _standard_graph(table is REACT, name, has_budget)
    if not (isinstance(state, type) and issubclass(state, AgentState)):
        raise GraphError(f"An agent's state is a subclass of AgentState, not {state!r}.")
    _check_one_kind(table)
    acting = [row for row in table if callable(row) and node_options(row).fn is act] or [act]
    guards = [Guard(approve, "approved", protects=row) for row in acting]
    table = _with_compaction(table) if has_budget and compact not in table else table
    migrations = list(map(_forgetting_tools, migrations))
    return Graph(state, table, deps=AgentDeps, guards=guards, migrations=migrations, name=name)


def _check_one_kind(table: Table[Any, AgentDeps]) -> None:
    """Raise if a table mixes `Agent`'s `think` and `finalize` with their namesakes of `ReActAgent`."""
    rows = (row.values() if isinstance(row, dict) else [row] for row in table.values())
    nodes = [node_options(node).fn for node in chain(table, *rows) if callable(node)]
    has_general = general.think in nodes or general.finalize in nodes
    if has_general and (react.think in nodes or react.finalize in nodes):
        raise GraphError(
            "This table mixes two agents' nodes. think and finalize in agentgraph.agent are "
            "ReActAgent's, and Agent's are in agentgraph.agent.general. Take both from one place."
        )


def _forgetting_tools(migration: Migration) -> Migration:
    """`migration`, which also forgets what functions its `tools` called, so that new ones may stand in."""

    def edit(state: dict[str, Any]) -> dict[str, Any] | None:
        for name in migration.tools:
            state.get("functions", {}).pop(name, None)
        return migration.state(state) if migration.state else None

    return replace(migration, state=edit) if migration.tools else migration


@lru_cache(maxsize=64)
def _standard_graph(is_react: bool, name: str, has_budget: bool) -> Graph[AgentState, AgentDeps]:
    return agent_graph(AgentState, dict(REACT if is_react else AGENT), (), name, has_budget)


def _with_compaction(table: Table[Any, AgentDeps]) -> Table[Any, AgentDeps]:
    """`table` with `compact` on every way into `think`."""
    thinking = next((row for row in table if node_options(row).name == "think"), None)
    if thinking is None:
        raise GraphError(
            "A context budget needs a node named think. Or put `compact` in the table yourself."
        )

    def redirect(row: Any) -> Any:
        if isinstance(row, dict):
            return {label: redirect(target) for label, target in row.items()}
        return compact if row in (thinking, node_options(thinking).fn) else row

    changed: Table[Any, AgentDeps] = {}
    for fn, row in table.items():
        if fn is thinking:
            changed[compact] = {"fits": thinking, "trimmed": thinking, "summarized": thinking}
        changed[fn] = redirect(row)
    return changed

"""The state and the deps of the agents' nodes, in one line each, and an agent for a test to run."""

from typing import Any

from agentgraph.agent import AgentDeps, AgentState
from agentgraph.agent.approvals import Approver
from agentgraph.agent.output import output_for
from agentgraph.models import Message, Model, ToolCall
from agentgraph.testing.scripted import ScriptedModel
from agentgraph.tools.parameters import as_shown, read_arguments
from agentgraph.tools.tool import Tools, by_name


def agent_state(
    *reply: str | ToolCall, query: str = "Go ahead.", approved: Tools = (), **fields: Any
) -> AgentState:
    """The state in which the model has just answered `query` with these calls or this text.

    With no `reply`, it has yet to be asked. Calls of the `approved` tools have passed `approve`.
    `fields` sets other fields, such as `workspace`.
    """
    messages = [Message(role="user", text=query)]
    if reply:
        messages.append(ScriptedModel().reply_for(reply).message)
    tools = by_name(approved)
    approvals = {
        call.id: as_shown(
            read_arguments(call.arguments, tools[call.name].parameters, may_drop=False)[0]
        )
        for call in messages[-1].tool_calls
        if call.name in tools
    }
    usual = {"messages": messages, "iterations": len(messages) - 1, "approved": approvals}
    return AgentState.model_validate(usual | fields)


def agent_deps(
    tools: Tools = (),
    *,
    model: Model | None = None,
    system_prompt: str = "",
    approver: Approver | None = None,
    response_format: Any = "text",
    deps: Any = None,
) -> AgentDeps:
    """An agent's deps. By default the model has an empty script, and approvals pause.

    `deps` is what its tools' `Deps` parameters get.
    """
    return AgentDeps(
        model=ScriptedModel() if model is None else model,
        tools=by_name(tools),
        system_prompt=system_prompt,
        approver=approver,
        output=output_for(response_format),
        given=deps,
    )

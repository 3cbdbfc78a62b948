"""What the ReAct agent adds to each of its requests."""

from agentgraph.agent import prompts
from agentgraph.agent.consulting import system_message
from agentgraph.agent.state import AgentDeps, AgentState
from agentgraph.agent.window import estimate_request
from agentgraph.models import Message, Model, Request, ToolSpec

FINAL_ANSWER = ToolSpec("finalAnswer", prompts.FINAL_ANSWER_DESCRIPTION)


def reserved_tokens(model: Model) -> int:
    """What ReAct adds to a request, beside the user's system prompt, tools and history."""
    step = Message(role="user", text=prompts.answer_prompt("") * 4)
    return estimate_request(Request([*react_preamble(AgentDeps(model)), step], [FINAL_ANSWER]))


def react_preamble(deps: AgentDeps) -> list[Message]:
    """The messages that come before the history."""
    # A small model needs to see the steps done once, or it answers from memory.
    example = prompts.EXAMPLE if getattr(deps.model, "wants_example", False) else ()
    return [*system_message(deps.system_prompt, prompts.REACT_SYSTEM), *example]


def react_tools(state: AgentState, deps: AgentDeps) -> list[ToolSpec]:
    """The tools that the model is offered."""
    offered = () if state.tool_choice == "none" else deps.tools.values()
    return [*(tool.spec for tool in offered), FINAL_ANSWER]

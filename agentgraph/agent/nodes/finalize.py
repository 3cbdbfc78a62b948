"""`Agent`'s `finalize` node."""

import warnings

from agentgraph.agent.state import AgentState
from agentgraph.errors import AgentGraphWarning


def finalize(state: AgentState) -> None:
    """Take the last reply as the answer, or warn that the limit came first."""
    if state.is_answered:
        return
    last = state.messages[-1]
    if last.role == "assistant":
        state.answer = last.text
    else:
        warnings.warn(
            f"The agent reached max_iterations={state.max_iterations} before the model answered, so "
            "its output is only the text so far. Raise the limit, or run it again to go on.",
            AgentGraphWarning,
            stacklevel=1,
        )

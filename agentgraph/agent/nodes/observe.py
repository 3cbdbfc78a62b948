"""The `observe` node."""

from typing import Literal

from agentgraph.agent.state import AgentState
from agentgraph.models import Message


def observe(state: AgentState) -> Literal["continue", "limit"]:
    """Hand the round's results to the model: exactly one for each call."""
    calls = state.calls
    for call in calls:
        if call.id not in state.results:
            state.refuse(call, "This call did not run.")
    if state.doubts:  # a person has weighed these
        weighed = {call.name for call in calls if call.id in state.approved}
        state.doubts = [name for name in state.doubts if name not in weighed]
    state.messages += [state.results[call.id] for call in calls]
    if state.remarks:
        state.messages.append(Message(role="user", text="\n".join(state.remarks)))
    state.results, state.approved, state.remarks, state.edited = {}, {}, [], []
    return "limit" if state.iterations >= state.max_iterations else "continue"

"""Messages that reach a thread's turn while it runs."""

from dataclasses import dataclass

from agentgraph.agent.state import AgentDeps, AgentState
from agentgraph.engine.context import Context
from agentgraph.models import Message

STEER = "steer"


@dataclass(frozen=True)
class Steering:
    """The event. The message's own turn knows by `token` that an earlier one has taken it."""

    token: str
    message: Message


async def hear(state: AgentState, ctx: Context[AgentDeps]) -> None:
    """Add the messages that have come to the history."""
    for steering in await ctx.receive_new(STEER, Steering, fresh=True) if state.thread else ():
        if steering.token not in state.heard:
            state.heard[steering.token] = None
            state.messages.append(steering.message)
            state.additions.append(steering.message.text)

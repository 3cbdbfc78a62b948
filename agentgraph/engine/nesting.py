"""Runs that a node starts by itself, as `agent.run(...)`, and which its journal knows nothing of.

A node with a `ctx` runs again from its top after every pause, and such a run would start again with
it. So that run may do nothing irreversible. Inside an effect it is journaled, and free to.
"""

from __future__ import annotations

from contextvars import ContextVar, Token
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agentgraph.engine.attempt import Attempt

# The attempt whose own code is running, or None within the work that its `ctx` journals.
running_node: ContextVar[Attempt | None] = ContextVar("running_node", default=None)


def restore(token: Token[Attempt | None]) -> None:
    """Undo a `running_node.set`."""
    try:  # noqa: SIM105  (`suppress` would cost more than the rest, on every effect)
        running_node.reset(token)
    except ValueError:  # an abandoned coroutine, which the garbage collector closes from elsewhere
        pass


def refuse_effect(starter: Attempt | None, name: str) -> None:
    """End the run of `starter`, if that is still under way, before a run it started calls `name`."""
    if starter and not starter.closed:
        starter.misuse(
            f"starts a run of its own, which would call {name} again each time the node runs. "
            "Use agent.call(ctx, key, query) or ctx.call(key, graph, state), "
            "or start that run inside a ctx.effect."
        )

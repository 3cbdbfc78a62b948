"""Which run the present code is a part of, for what a node does without its `ctx`.

A run that a node starts by itself, as `agent.run(...)`, is not in that node's journal, and starts
again whenever the node does. So it may do nothing irreversible. Inside an effect it is free to.
What it spends on models counts for the run around it too, and a cancel of that run stops it.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import NoReturn, Protocol

from agentgraph.engine.executors import Executor
from agentgraph.engine.signals import Halt, Signal
from agentgraph.errors import GraphError
from agentgraph.journal.steps import Address
from agentgraph.journal.usage import Charge, Usage


class Host(Protocol):
    """A `Session`, as the code inside its nodes needs it."""

    executor: Executor
    starter: "Place | None"
    model_calls: dict["Place", list[tuple[Usage, Charge]]]

    def halt(self, signal: Signal) -> NoReturn: ...
    def read_cancel(self) -> bool: ...


@dataclass(slots=True, eq=False)
class Place:
    """The code of a node, or of one of its calls of `ctx`, for as long as that `is_running`.

    One that `is_cut_off` was interrupted or timed out, though its code may go on in a thread.
    It `has_acted` if a run that it started has begun an irreversible effect.
    """

    node: str
    host: Host
    address: Address
    is_journaled: bool = False
    is_running: bool = True
    is_cut_off: bool = False
    has_acted: bool = False

    def holds(self, executor: Executor) -> bool:
        """Whether a run that begins on `executor`, in this place's context, is a part of it.

        A task that outlives the place is on its own. Only in another thread can its own code go on.
        """
        is_elsewhere = executor.caller_thread != self.host.executor.caller_thread
        return self.is_running or (self.is_cut_off and is_elsewhere)

    def refuse(self, problem: str) -> None:
        """Fail the run with a `GraphError`, unless this node or call has already ended."""
        if self.is_running:
            self.host.halt(Halt(GraphError(f"{self.node} {problem}")))

    def admit(self, effect: str) -> None:
        """Allow an irreversible effect of a run that was started here, but only inside an effect."""
        if not self.is_journaled:
            self.refuse(
                f"starts a run of its own, which would call {effect} again each time the node runs. "
                "Use agent.call(ctx, key, query) or ctx.call(key, graph, state), "
                "or start that run inside a ctx.effect."
            )

    def is_cancelled(self) -> bool:
        """Whether the runs that were started here must stop. It blocks while it asks a store."""
        return self.is_cut_off or (self.is_running and self.host.read_cancel())

    def count(self, usage: Usage, charge: Charge) -> None:
        """Count a model call that was made here, for this run and those around it, from any thread."""
        if self.is_running:
            self.host.model_calls.setdefault(self, []).append((usage, charge))
            if self.host.starter:
                self.host.starter.count(usage, charge)


inside: ContextVar[Place | None] = ContextVar("inside", default=None)

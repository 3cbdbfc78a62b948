"""Which run the present code is a part of, for what a node does without its `ctx`.

A run that a node starts by itself, as `agent.run(...)`, is not in that node's journal, and starts
again whenever the node does. So it may do nothing irreversible. Inside an effect it is free to.
What it spends on models counts for the run around it too.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from decimal import Decimal
from typing import NoReturn

from agentgraph.engine.signals import Halt, Signal
from agentgraph.errors import GraphError
from agentgraph.journal.usage import NOTHING, Charge, Usage


@dataclass(slots=True, eq=False)
class Place:
    """The code of a node, or of one of its calls of `ctx`, for as long as that `is_running`."""

    node: str
    halt: Callable[[Signal], NoReturn]
    meter: "Meter"
    is_journaled: bool = False
    is_running: bool = True
    has_acted: bool = False

    def refuse(self, problem: str) -> None:
        """Fail the run with a `GraphError`, unless this node or call has already ended."""
        if self.is_running:
            self.halt(Halt(GraphError(f"{self.node} {problem}")))

    def admit(self, effect: str) -> None:
        """Allow an irreversible effect of a run that was started here, but only inside an effect."""
        self.has_acted = True
        if not self.is_journaled:
            self.refuse(
                f"starts a run of its own, which would call {effect} again each time the node runs. "
                "Use agent.call(ctx, key, query) or ctx.call(key, graph, state), "
                "or start that run inside a ctx.effect."
            )

    def count(self, usage: Usage, charge: Charge) -> None:
        """Count a model call that was made here, for this run and those around it."""
        if self.is_running:
            self.meter.calls.setdefault(self, []).append((usage, charge))
            if self.meter.starter:
                self.meter.starter.count(usage, charge)


class Meter:
    """A run's model calls that are no effects of its own, until they are journaled.

    Any thread may add one. `starter` is the place in another run that started this one.
    """

    __slots__ = ("calls", "starter")

    def __init__(self, starter: Place | None) -> None:
        self.calls: dict[Place, list[tuple[Usage, Charge]]] = {}
        self.starter = starter

    def total(self) -> tuple[Usage, Decimal]:
        """Their tokens, and the costs that are known."""
        calls = [call for made in list(self.calls.values()) for call in made]
        known = sum((charge.cost or NOTHING for _, charge in calls), NOTHING)
        return sum((usage for usage, _ in calls), Usage()), known


inside: ContextVar[Place | None] = ContextVar("inside", default=None)

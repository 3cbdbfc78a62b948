"""What an agent passes down to the graphs and agents that it calls as tools, at any depth."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from agentgraph.agent.limits import Limits
from agentgraph.agent.state import AgentDeps
from agentgraph.engine.context import Context


class Inherited(NamedTuple):
    """The caller's ceilings, and its own list of the tools in doubt, which a sub-agent may shorten."""

    limits: Limits
    doubts: list[str]


# Not in the deps, since a graph between two agents has its own.
_passed: ContextVar[tuple[str, Inherited] | None] = ContextVar("inherited", default=None)


@contextmanager
def passing_down(ctx: Context[AgentDeps], doubts: list[str]) -> Iterator[None]:
    """Have the children that begin in this block inherit from the agent of `ctx`."""
    before = _passed.get()
    _passed.set((ctx.run_id, Inherited(ctx.deps.limits, doubts)))
    try:
        yield
    finally:
        _passed.set(before)


def inherited(ctx: Context[Any]) -> Inherited:
    """What holds for a model or an agent that the node of `ctx` calls."""
    passed = _passed.get()
    above = passed[1] if passed and passed[0] == ctx.run_id else Inherited(Limits(), [])
    return above._replace(limits=ctx.deps.limits) if isinstance(ctx.deps, AgentDeps) else above

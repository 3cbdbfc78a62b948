"""The deps of an agent's graph, and what it passes down to the graphs and agents that it calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from agentgraph.agent.approvals import Approver, ask_user
from agentgraph.agent.limits import Limits
from agentgraph.agent.output import TEXT, Output
from agentgraph.agent.state import AgentState
from agentgraph.api.store import Store
from agentgraph.engine.context import Context
from agentgraph.models import Model
from agentgraph.support.makers import ManagedDeps
from agentgraph.tools.origin import Origin
from agentgraph.tools.tool import Tool
from agentgraph.tools.workspace import Meanwhile

SystemPrompt = str | Callable[[Any], str]


@dataclass(frozen=True)
class AgentDeps(ManagedDeps):
    """The live objects of an agent's run. `given` is the `deps` that its caller passed.

    With `streaming`, the model's text is emitted as it comes, if anyone listens. `members` are the
    agents that the conversation can be handed to.
    """

    model: Model
    tools: dict[str, Tool[..., Any]] = field(default_factory=dict)
    system_prompt: str = ""
    approver: Approver | None = None
    output: Output = TEXT
    streaming: bool = False
    objects: dict[str, Any] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    reserved_tokens: int = 0
    given: Any = None
    bound_type: Any = None  # of the deps that its agent is bound to, if those are given
    name: str = ""
    owner: int | None = None
    make_prompt: Callable[[Any], str] | None = None
    chooses_model: bool = False
    members: dict[str, AgentDeps] = field(default_factory=dict)
    meanwhile: Meanwhile | None = None
    first_state: Callable[[AgentState, Store], AgentState | None] | None = None

    def with_given(self, given: Any) -> AgentDeps:
        """These deps with the caller's, and the system prompt that is made from those."""
        prompt = self.make_prompt(given) if self.make_prompt else self.system_prompt
        return replace(self, given=given, system_prompt=prompt)

    def under(self, above: AgentDeps) -> AgentDeps:
        """These deps, with the model and approver of the agent `above` unless they have their own."""
        return replace(
            self,
            model=above.model if self.chooses_model else self.model,
            approver=above.approver if self.approver is ask_user else self.approver,
        )

    def member(self, name: str) -> AgentDeps:
        """The deps of an agent that was handed the conversation. The run's options stay."""
        shared: dict[str, Any] = {
            n: getattr(self, n) for n in ("output", "objects", "limits", "meanwhile")
        }
        return replace(self.members[name], **shared).under(self).with_given(self.given)

    def every_tool(self) -> dict[str, Tool[..., Any]]:
        """Its tools, then those of its members as `member.tool`."""
        return self.tools | {
            f"{member}.{name}": tool
            for member, deps in self.members.items()
            for name, tool in deps.tools.items()
        }

    def functions(self) -> dict[str, Origin]:
        """Which function each tool that needs approval calls. A stored approval holds only for that."""
        return {
            name: replace(tool.origin, owner=self.owner) if tool.origin.is_bound else tool.origin
            for name, tool in self.every_tool().items()
            if tool.requires_approval != "never"
        }

    def drift_from(self, state: AgentState) -> Iterator[str]:
        """Name each thing that a stored run began with, and that these deps lack."""
        tools, now = self.every_tool(), self.functions()
        for name in state.tools:
            if name not in tools:
                yield f"the tool {name} is gone, so put it back or pass tools="
        for name, then in state.functions.items():
            origin = now.get(name) or (tools[name].origin if name in tools else then)
            if not origin.may_be(then):
                whose = ", in an unnamed agent with another system prompt" * (
                    origin.owner != then.owner
                )
                yield (
                    f"the tool {name} was the function {then.module}.{then.name}{whose}, so go on with "
                    f"that agent, or if this one may take its approvals, add Migration(tools=[{name!r}])"
                )
        if state.structured and self.output is TEXT:
            yield "it was begun with a response_format, so pass that again"
        for key, handle in state.live.items():
            if handle not in self.objects:
                yield f"workspace[{key!r}] is a live object that only the agent that began it has"


def fits(given: Any, wanted: Any) -> bool:
    """Whether deps of the type `given` may serve as `wanted`. What cannot be checked passes."""
    if given is None or not (isinstance(given, type) and isinstance(wanted, type)):
        return given is not None
    return wanted is Any or getattr(wanted, "_is_protocol", False) or issubclass(given, wanted)


def shared_by(ctx: Context[Any], wanted: Any) -> Any:
    """The user's deps of the node that calls an agent, if they can be of the type `wanted`."""
    given = ctx.deps.given if isinstance(ctx.deps, AgentDeps) else ctx.deps
    return given if fits(type(given), wanted) else None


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
    """The limits and doubts that hold for a model or an agent which the node of `ctx` calls."""
    passed = _passed.get()
    above = passed[1] if passed and passed[0] == ctx.run_id else Inherited(Limits(), [])
    return above._replace(limits=ctx.deps.limits) if isinstance(ctx.deps, AgentDeps) else above

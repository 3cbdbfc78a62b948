"""The deps of an agent's graph, and what it passes down to the graphs and agents that it calls."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, get_origin

from agentgraph.agent.approvals import Approver, ask_user
from agentgraph.agent.limits import Ceiling, Limits, Meter, Running
from agentgraph.agent.output import TEXT, Output
from agentgraph.agent.state import AgentState, may_be_same, overlap
from agentgraph.api.store import Store
from agentgraph.engine.context import Context
from agentgraph.errors import GraphError
from agentgraph.models import Model
from agentgraph.support.context_vars import restore
from agentgraph.support.functions import is_async, resolve
from agentgraph.support.makers import ManagedDeps, passed_down
from agentgraph.support.read_only import reader
from agentgraph.tools.origin import Origin
from agentgraph.tools.tool import Tool
from agentgraph.tools.workspace import Meanwhile

SystemPrompt = str | Callable[..., str | Awaitable[str]]


class Prompt:
    """A function that gives the system prompt of `agent`, from the deps, a `ctx` or both."""

    def __init__(self, fn: Callable[..., Any], agent: str, suffix: str = "") -> None:
        self._fn = fn
        self._agent = agent
        self._suffix = suffix
        try:
            every = list(inspect.signature(fn).parameters.values())
        except ValueError:  # such as `str`
            every = [inspect.Parameter("deps", inspect.Parameter.POSITIONAL_ONLY)]
        # The only parameter of a sync function is the deps, whatever its name.
        by_name = is_async(fn) or len(every) > 1
        self._context = next((p for p in every if self._is_context(p, by_name)), None)
        self.takes_context = self._context is not None
        self.takes_deps = len(every) > self.takes_context
        self._is_context_first = self.takes_context and every[0] is self._context

    def _is_context(self, parameter: inspect.Parameter, by_name: bool) -> bool:
        try:
            hint = resolve(parameter.annotation, self._fn)
        except NameError:
            hint = Any
        is_named_so = by_name and hint is Any and parameter.name == "ctx"
        return is_named_so or (get_origin(hint) or hint) is Context

    async def text(self, run: Running, deps: Any) -> str:
        """Call the function for the prompt. If it `takes_context`, `run` must be a `Context`."""
        args, kwargs = [deps] * self.takes_deps, {}
        if self._context and self._is_context_first:
            args.insert(0, run)
        elif self._context:
            kwargs[self._context.name] = run
        if not isinstance(text := await run.invoke(self._fn, *args, **kwargs), str):
            raise GraphError(
                f"The system prompt of {self._agent} gave a {type(text).__name__}. Return a string."
            )
        return "\n\n".join(filter(None, [text, self._suffix]))


@dataclass(frozen=True)
class AgentDeps(ManagedDeps):
    """The live objects of an agent's run. `given` is the `deps` that its caller passed.

    With `streaming`, the model's text is emitted as it comes, if anyone listens. `members` are the
    agents that the conversation can be handed to. `middleware` is that of its own team.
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
    prompt: Prompt | None = None
    prompts: dict[str, str] = field(default_factory=dict)  # made from `given`, by agent
    middleware: tuple[Any, ...] = ()
    chooses_model: bool = False
    members: dict[str, AgentDeps] = field(default_factory=dict)
    meanwhile: Meanwhile | None = None
    first_state: Callable[[AgentState, Store], AgentState | None] | None = None

    def with_given(self, given: Any) -> AgentDeps:
        """A copy that holds `given` as the user's deps."""
        return replace(self, given=given)

    def around(
        self, run: Running, meter: Meter, steps: Callable[[Self], Awaitable[Any]]
    ) -> Awaitable[Any]:
        """Await a run's `steps` with no prompts cached, since a bound graph gives all runs one deps."""
        own = replace(self, prompts={}) if self.prompt or self.members else self
        return own.take_steps(run, meter, steps)

    async def take_steps(
        self, run: Running, meter: Meter, steps: Callable[[Self], Awaitable[Any]]
    ) -> Any:
        """Make the system prompt, and have all that its `steps` call inherit from this agent."""
        deps = self
        if self.prompt and not self.prompt.takes_context:
            if self.name not in self.prompts:
                self.prompts[self.name] = await self.prompt.text(run, self.given)
            deps = replace(self, system_prompt=self.prompts[self.name])
        with passing_down(_from_above(run).through(deps, run, meter)):
            return await steps(deps)

    def under(self, above: AgentDeps) -> AgentDeps:
        """These deps, with the model and approver of the agent `above` unless they have their own."""
        return replace(
            self,
            model=above.model if self.chooses_model else self.model,
            approver=above.approver if self.approver is ask_user else self.approver,
        )

    def member(self, name: str) -> AgentDeps:
        """The deps of an agent that was handed the conversation. The run's options stay."""
        names = ("output", "objects", "limits", "meanwhile", "given", "prompts")
        return replace(self.members[name], **{n: getattr(self, n) for n in names}).under(self)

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

    def replaced_run(self, state: Mapping[str, Any], name: str, arguments: Any) -> str | None:
        """The turn whose call this one would repeat, among the `replaced_calls` in a turn's JSON."""
        for then in state.get("replaced_calls", ()):
            is_same = overlap if then["shares"] == "one" else may_be_same
            if then["name"] == name and (
                then["shares"] == "none" or is_same(then["arguments"], arguments)
            ):
                return str(then["run"])
        return None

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


class Rule(NamedTuple):
    """Middleware, with the user's deps and any `read_only` tool of the agent that has it."""

    middleware: Any
    name: str
    deps: Any
    reader: str | None


class Inherited(NamedTuple):
    """What holds for the models and agents below an `agent` of the run `run_id`.

    `doubts` is that agent's own list of the tools in doubt, which a sub-agent may shorten.
    `ceilings` are those of each run that this code is a part of. If it is `quiet`, no text streams.
    """

    run_id: str = ""
    agent: AgentDeps | None = None
    doubts: list[str] | None = None
    rules: tuple[Rule, ...] = ()
    ceilings: tuple[Ceiling, ...] = ()
    quiet: bool = False

    def through(self, agent: AgentDeps, run: Running, meter: Meter) -> Inherited:
        """What holds below one more agent."""
        rules, ceilings = self.rules, self.ceilings
        for middleware in agent.middleware:
            if not any(rule.middleware is middleware for rule in rules):
                cls = type(middleware).__name__
                twins = sum(type(rule.middleware).__name__ == cls for rule in rules)
                name = f"{cls}:{twins + 1}" if twins else cls
                rules += (Rule(middleware, name, agent.given, reader.get()),)
        if agent.limits.run_tokens or agent.limits.run_cost:
            ceilings += (Ceiling(agent.name, agent.limits, meter),)
        return Inherited(run.run_id, agent, self.doubts, rules, ceilings, self.quiet)


@contextmanager
def passing_down(passed: Inherited) -> Iterator[None]:
    """Have all that begins in this block inherit `passed`."""
    # Not in the deps, since a graph or a tool between two agents has its own.
    token = passed_down.set(passed)
    try:
        yield
    finally:
        restore(passed_down, token)


def _from_above(run: Running) -> Inherited:
    passed: Inherited = passed_down.get() or Inherited(run.run_id)
    if passed.run_id == run.run_id:
        return passed
    # A nested run is no way round a rule or a ceiling.
    return Inherited(run.run_id, rules=passed.rules, ceilings=passed.ceilings)


def inherited(ctx: Context[Any]) -> Inherited:
    """What holds for a model, a tool or an agent that the code with this `ctx` calls."""
    above, deps = _from_above(ctx), ctx.deps
    is_own = isinstance(deps, AgentDeps) and deps is not above.agent  # as after `ctx.with_deps`
    return above.through(deps, ctx, ctx.spent) if is_own else above


async def with_prompt(ctx: Context[AgentDeps]) -> Context[AgentDeps]:
    """`ctx` with the system prompt for this visit, if that comes from a function that takes a `ctx`."""
    deps = ctx.deps
    if not (deps.prompt and deps.prompt.takes_context):
        return ctx
    with passing_down(inherited(ctx)._replace(quiet=True)):
        text = await deps.prompt.text(ctx.with_prefix("prompt").with_deps(deps.given), deps.given)
    return ctx.with_deps(replace(deps, system_prompt=text))

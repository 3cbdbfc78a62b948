"""One call of an agent's verb: its options in, the graph's arguments out, the run absorbed."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self, TypedDict

from agentgraph.agent.approvals import ask_user
from agentgraph.agent.conversation import Conversation, closed_state
from agentgraph.agent.display import Display, Update
from agentgraph.agent.output import TEXT, output_for
from agentgraph.agent.reply import AgentRun
from agentgraph.agent.settings import AgentSettings, DisplayMode
from agentgraph.agent.state import AgentDeps, AgentState
from agentgraph.api.graph import Graph
from agentgraph.api.run import Run, RunRef, Store
from agentgraph.api.streams import AsyncStream, Stream
from agentgraph.engine.context import Context
from agentgraph.errors import ConflictError, GraphError, StateError, StepLimitError, StoreError
from agentgraph.journal.events import Event, Listener
from agentgraph.models import Image, Message, Model
from agentgraph.models.history import history_problem
from agentgraph.support.functions import checked_listeners
from agentgraph.tools.tool import Tools, by_name
from agentgraph.tools.workspace import join, split


class Options(TypedDict, total=False):
    """What any one call may set, leaving the agent as it is. `on_event` gets each of its events."""

    tools: Tools | None
    response_format: Any
    display: DisplayMode | None
    on_event: Listener | None


class QueryOptions(Options, total=False):
    """What a query may set besides."""

    tool_choice: str | None
    max_iterations: int | None
    images: Sequence[Image]


class RunOptions(QueryOptions, total=False):
    """What a run of its own may set besides. `after` is a run whose conversation it continues."""

    after: RunRef | None
    key: str | None
    tags: Mapping[str, str] | None
    pause_before: Sequence[Any]


class Call:
    """Checks the options as it is made. As a context, it hands even a failed run to the conversation."""

    def __init__(
        self, agent: AgentSettings, options: Mapping[str, Any], streaming: bool = False
    ) -> None:
        if unknown := options.keys() - RunOptions.__optional_keys__:
            raise TypeError(
                f"There is no option {min(unknown)!r}. Use {', '.join(sorted(RunOptions.__optional_keys__))}."
            )
        if not isinstance(agent.store, Store | None):
            raise StoreError(
                f"store= takes a Store, not a {type(agent.store).__name__}. Pass open_store(path)."
            )
        self._agent = agent
        self._given = given = {name: value for name, value in options.items() if value is not None}
        tools = by_name(given.get("tools", agent.tools))
        if agent.skills:
            tools = by_name([*tools.values(), *agent.skills.tools])
        self._limit = given.get("max_iterations", agent.max_iterations)
        self._choice = given.get("tool_choice", "auto")
        mode = given.get("display", agent.display)
        if problem := _problem(agent, tools, self._choice, self._limit, mode):
            raise GraphError(problem)
        self._display = Display(agent.labels) if mode == "detailed" else None
        self._listeners = checked_listeners(self._display, given.get("on_event"))
        self.deps = AgentDeps(
            agent.model,
            tools,
            "\n\n".join(
                filter(None, [agent.system_prompt, agent.skills.prompt if agent.skills else ""])
            ),
            agent.approver,
            output_for(given.get("response_format", agent.response_format)),
            streaming or mode == "detailed" or "on_event" in given,
            limits=agent.limits,
            reserved_tokens=agent.reserved_tokens() if agent.limits.context_tokens else 0,
            is_named=agent.is_named,
        )
        self._is_new = False
        self._run: AgentRun | None = None
        self._stream: Stream[Run[AgentState]] | AsyncStream[Run[AgentState]] | None = None

    def starting(self, query: str) -> dict[str, Any]:
        """The arguments of the graph's `run`."""
        agent, conversation = self._agent, self._agent.conversation
        after, store = self._given.get("after"), agent.store
        earlier: Conversation | AgentState
        if after is None:
            self._is_new, after, earlier = True, self._last_stored(), conversation
            workspace, usage = conversation.workspace, conversation.usage
        else:
            after = agent.unbound.bind(self.deps).load(after, store=store)
            earlier = closed_state(after)
            workspace = join(earlier.workspace, earlier.live, conversation.objects)
            usage = earlier.earlier_usage + after.usage
        _check_history(earlier.messages)
        store = store or (after.store if after else None)
        durable = bool(store and store.durable)
        state = self._state(
            query, earlier.messages, workspace, durable, earlier_usage=usage, window=earlier.window
        )
        if self._display:
            self._display.show(Update("query", query))
        max_steps = max(Graph.DEFAULT_MAX_STEPS, self._limit * len(agent.unbound.shape.nodes) + 1)
        passed: dict[str, Any] = {
            name: self._given[name]
            for name in ("key", "tags", "pause_before")
            if name in self._given
        }
        return {
            "state": state,
            "after": after,
            "max_steps": max_steps,
            **passed,
            **self._common(store),
        }

    async def astarting(self, query: str) -> dict[str, Any]:
        """`starting`, off the event loop if it reads an earlier run from a disk."""
        store = self._agent.store
        if "after" in self._given or (store and store.durable and self._agent.messages):
            return await asyncio.to_thread(self.starting, query)
        return self.starting(query)

    async def as_child(
        self, graph: Graph[AgentState, AgentDeps], ctx: Context[Any], key: str, query: str
    ) -> Any:
        """Answer `query` in a new conversation inside the run that `ctx` belongs to."""
        agent, deps = self._agent, self.deps
        above = ctx.deps
        if not isinstance(above, AgentDeps):
            above = AgentDeps(above if isinstance(above, Model) else deps.model)
        own_ceiling = deps.limits.run_tokens and deps.limits.run_tokens + ctx.usage.total_tokens
        ceiling = min(filter(None, [above.limits.run_tokens, own_ceiling]), default=None)
        deps = replace(
            deps,
            model=above.model if agent.chooses_model else deps.model,
            approver=above.approver if deps.approver is ask_user else deps.approver,
            streaming=above.streaming,
            limits=replace(deps.limits, run_tokens=ceiling),
        )
        given = self._state(query, [], agent.workspace, ctx.durable)
        # The query identifies the call, so that it goes on after a change to the agent's options.
        given.model_fields_set.intersection_update({"messages"})
        state = await ctx.call(key, graph, given, deps=deps)
        if state.answer is None:
            raise StepLimitError(
                f"{agent.name} reached max_iterations={self._limit} before it had an answer."
            )
        return deps.output.parse(state.answer)

    def _state(
        self,
        query: str,
        history: Sequence[Message],
        workspace: Mapping[str, Any],
        durable: bool,
        **carried: Any,
    ) -> AgentState:
        if not isinstance(query, str):
            raise TypeError(
                f"A query is a string, not a {type(query).__name__}. "
                "Pass a history as Agent(messages=[...]), and images as images=[...]."
            )
        data, live = split(workspace, self.deps.objects, durable)
        images = tuple(self._given.get("images", ()))
        cls: type[AgentState] = self._agent.unbound.state_type
        return cls(
            messages=[*history, Message(role="user", text=query, images=images)],
            first=len(history),
            workspace=data,
            live=live,
            tools=tuple(self.deps.tools),
            functions=self.deps.functions(),
            tool_choice=self._choice,
            structured=self.deps.output is not TEXT,
            max_iterations=self._limit,
            **carried,
        )

    def _last_stored(self) -> Run[AgentState] | None:
        """The agent's last run, if the next can build on it."""
        last, store = self._agent.conversation.last, self._agent.store
        if last is None or not self._agent.messages or store not in (None, last.store):
            return None
        return last if last.id in last.store else None

    def continuing(self, run: RunRef) -> dict[str, Any]:
        """The arguments of the graph's `resume`, `recover` and `fork`."""
        conversation = self._agent.conversation
        run_id = run.id if isinstance(run, Run) else run
        self.deps = replace(self.deps, objects=dict(conversation.objects))
        if known := conversation.unfinished.get(run_id):
            self.deps = replace(self.deps, objects=known.deps.objects)
            if "tools" in known.overridden - self._given.keys():
                self.deps = replace(self.deps, tools=known.deps.tools)
            if "response_format" in known.overridden - self._given.keys():
                self.deps = replace(self.deps, output=known.deps.output)
            self._given = dict.fromkeys(known.overridden) | self._given
        return {"id": run, **self._common(self._agent.store)}

    def forked(self, changes: Mapping[str, Any] | None) -> dict[str, Any]:
        """A fork's changes to the state. It asks anew, about this agent's functions."""
        return {"functions": self.deps.functions(), **(changes or {})}

    def _common(self, store: Store | None) -> dict[str, Any]:
        listener = self._listen if self._listeners else None
        return {"deps": self.deps, "store": store, "on_event": listener}

    def _listen(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)

    def follow(self, stream: Stream[Run[AgentState]] | AsyncStream[Run[AgentState]]) -> None:
        """Take the run from `stream`."""
        self._stream = stream

    def run_so_far(self) -> AgentRun | None:
        """The run, once it has begun."""
        if self._run is None and self._stream is not None:
            with suppress(ConflictError):
                return self.wrap(self._stream.run)
        return self._run

    def wrap(self, run: Run[AgentState]) -> AgentRun:
        """`run` with its output."""
        return AgentRun(run, self.deps.output, self._agent.answers_last)

    def finish(self, run: Run[AgentState]) -> AgentRun:
        """Note the run that the graph returned."""
        self._run = self.wrap(run)
        return self._run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        failed = getattr(error, "run", None)
        if isinstance(failed, Run):
            vars(error)["run"] = self.finish(failed)
        self._run = self.run_so_far()
        if self._run and (self._run.is_new or "key" not in self._given):
            overridden = self._given.keys() & {"tools", "response_format"}
            self._agent.conversation.absorb(self._run, self.deps, overridden, self._is_new)


def _problem(
    agent: AgentSettings, tools: Mapping[str, Any], choice: Any, limit: Any, display: Any
) -> str | None:
    if reserved := agent.reserved_tools & tools.keys():
        return f"{type(agent).__name__} has its own tool {min(reserved)}. Give yours another name."
    if not (agent.approver is None or callable(agent.approver)):
        return (
            f"approver is a function, not {agent.approver!r}. "
            "Pass one that takes (tool, arguments), or None to pause the run."
        )
    if type(limit) is not int or limit < 1:
        return f"max_iterations must be a positive integer, not {limit!r}."
    if display not in ("detailed", "off"):
        return f'display must be "detailed" or "off", not {display!r}.'
    if choice not in ("auto", "none") and not tools:
        return f"tool_choice={choice!r} forces a call, but there are no tools. Give the agent one."
    if choice not in ("auto", "none", "required", *tools):
        return f"tool_choice={choice!r} names no tool. Use auto, none, required or: {', '.join(tools)}."
    return None


def _check_history(messages: Sequence[Any]) -> None:
    for message in messages:
        if not isinstance(message, Message):
            raise StateError(
                f"The history holds a {type(message).__name__}. Use Message(role=..., text=...)."
            )
    if problem := history_problem(messages):
        raise StateError(
            f"No provider would accept this history: {problem}. Mend agent.messages, or reset it."
        )

"""`Agent` and `ReActAgent`: a conversation in front of a graph."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from hashlib import sha256
from itertools import islice
from os import PathLike
from types import NoneType
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, Self, Unpack, overload
from zlib import crc32

from typing_extensions import TypeVar

from agentgraph.agent.approvals import Approver, ask_user
from agentgraph.agent.conversation import Conversation
from agentgraph.agent.deps import AgentDeps, Prompt, SystemPrompt, fits, shared_by
from agentgraph.agent.display import Display, Kind
from agentgraph.agent.handoffs import AgentGraph, check_ceilings, team_graph, transfer_tool
from agentgraph.agent.job import Continuation, Fork, NewRun, Query, Setup, Turn, run_as_child
from agentgraph.agent.limits import Limits, price_problem
from agentgraph.agent.middleware import Middleware, checked_middleware, wanted_deps
from agentgraph.agent.options import (
    D,
    DisplayMode,
    Options,
    PlainQueryOptions,
    PlainRunOptions,
    PlainSettings,
    QueryOptions,
    RunOptions,
    StoredRunOptions,
    check_names,
    check_no_listeners,
    check_options,
    check_thread_options,
)
from agentgraph.agent.output import AgentRun, O_co, S_co, output_for
from agentgraph.agent.react import FINAL_ANSWER, reserved_tokens
from agentgraph.agent.state import AgentState
from agentgraph.agent.tables import AGENT, REACT, agent_graph
from agentgraph.agent.threads import ThreadOwner, history, state_after_line
from agentgraph.api import verbs
from agentgraph.api.forms import BaseJob, astreaming, awaitable, blocking, streaming
from agentgraph.api.graph import Graph, Table
from agentgraph.api.lookup import checked_store
from agentgraph.api.run import Run, RunRef
from agentgraph.api.store import Store, open_store
from agentgraph.engine.context import Context
from agentgraph.errors import GraphError
from agentgraph.graph.nodes import Migration
from agentgraph.journal.usage import Usage
from agentgraph.models import Message, Model, resolve_model
from agentgraph.stores.base import RunInfo
from agentgraph.support.functions import checked_listeners, name_of
from agentgraph.support.makers import bound, check_deps_type, fingerprint
from agentgraph.support.text import checked_name
from agentgraph.tools.origin import origin_of
from agentgraph.tools.signature import CallSite, Deps
from agentgraph.tools.skills import Skills
from agentgraph.tools.tool import Tool, Tools, by_name
from agentgraph.tools.workspace import digest

if TYPE_CHECKING:
    from agentgraph.view import Picture

T = TypeVar("T")
A = TypeVar("A", bound="Agent")
# The deps and the state, as the constructor learns them.
E = TypeVar("E", default=Any)
Z = TypeVar("Z", bound=AgentState, default=AgentState)


class Agent(Generic[O_co, D, S_co]):
    """Calls tools until the model replies with text. Its history, workspace and usage carry over.

    Args:
        model: A model, or a string such as `"openai:gpt-4.1-mini"`, `"ollama:NAME"` or `"local"`.
        system_prompt: A text, or a function of the deps, of a `ctx` or of both, sync or async.
        tools: One tool or several. A bare function is a tool.
        approver: Decides on calls that need approval. The default asks in the terminal or notebook.
            With None, or nobody to ask, the run pauses.
        max_iterations: The most model calls in one run.
        display: `detailed` prints calls, results and text as they come; `off` prints nothing.
        store: Where runs are kept, so that another process can go on with them.
        skills: A folder of skills, which the model reads as it needs them.
        limits: Budgets for a request's context, a tool's result and a run's tokens.
        table, state, migrations: A changed copy of the agent's table, and a subclass of its state.
        name: What its runs are listed under, and its name as a tool.
        deps: The type of the object that tools, predicates, middleware and a prompt are given.
        handoffs: The agents that it may hand the conversation to.
        middleware: Rules around every model call and tool call, of hand-offs and sub-agents too.
    """

    default_table: ClassVar[Table[AgentState, AgentDeps]] = AGENT
    default_max_iterations: ClassVar[int] = 25
    labels: ClassVar[dict[Kind, str]] = {
        "text": "",
        "answer": "[Answer] ",
        "call": "[Call] ",
        "result": "[Result] ",
        "context": "[Context] ",
    }
    reserved_tools: ClassVar[frozenset[str]] = frozenset()
    answers_last: ClassVar[bool] = False

    @overload
    def __init__(
        self: Agent[str, E, Z],
        model: str | Model,
        system_prompt: SystemPrompt = "",
        tools: Tools = (),
        *,
        response_format: Literal["text"] = "text",
        **options: Unpack[PlainSettings[E, Z]],
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[T, E, Z],
        model: str | Model,
        system_prompt: SystemPrompt = "",
        tools: Tools = (),
        *,
        response_format: type[T],
        **options: Unpack[PlainSettings[E, Z]],
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[Any, E, Z],
        model: str | Model,
        system_prompt: SystemPrompt = "",
        tools: Tools = (),
        *,
        response_format: Any,
        **options: Unpack[PlainSettings[E, Z]],
    ) -> None: ...
    def __init__(
        self,
        model: str | Model,
        system_prompt: SystemPrompt = "",
        tools: Tools = (),
        *,
        messages: Iterable[Message] = (),
        workspace: Mapping[str, Any] | None = None,
        response_format: Any = "text",
        approver: Approver | None = ask_user,
        max_iterations: int | None = None,
        display: DisplayMode = "detailed",
        store: Store | None = None,
        skills: Skills | str | PathLike[str] | None = None,
        limits: Limits | None = None,
        table: Table[Any, AgentDeps] | None = None,
        state: type[AgentState] = AgentState,
        migrations: Sequence[Migration] = (),
        name: str | None = None,
        deps: Any = None,
        handoffs: Iterable[Any] = (),
        middleware: Iterable[Middleware[Any]] = (),
    ) -> None:
        check_deps_type("Agent", deps)
        if not isinstance(system_prompt, str | None) and not _is_prompt(system_prompt, deps):
            raise GraphError(
                "An agent's second argument is its system prompt: a string, a function of a ctx, or "
                "with deps= a function of the deps. Pass tools as tools=[...]."
            )
        self.middleware = checked_middleware(middleware)
        self.deps_type = deps
        self.bound_deps: Any = None
        self.handoffs: list[Agent] = [handoffs] if isinstance(handoffs, Agent) else list(handoffs)
        self.model = model
        self.system_prompt = system_prompt
        self.tools = list(by_name(tools).values())
        self.response_format = response_format
        self.approver = approver
        self.max_iterations = (
            self.default_max_iterations if max_iterations is None else max_iterations
        )
        self.display = display
        self.store = store
        self.conversation = Conversation(messages, workspace or {})
        self._own_store = open_store()
        self.is_named = bool(name)
        self.name = name or type(self).__name__
        self.skills = skills if isinstance(skills, Skills | None) else Skills(skills)
        self._limits = limits or Limits()
        self.has_own_table = table is not None
        table = self.default_table if table is None else table
        self._graph_with = cache(partial(agent_graph, state, table, migrations, self.name))
        self._middleware_tools: tuple[list[Middleware[Any]], list[Tool[..., Any]]] = [], []
        self._team: tuple[Any, AgentGraph | None] = None, None
        self.setup()  # so that a bad option raises here

    # Its settings and conversation.

    @property
    def model(self) -> Model:
        """The model. It can be set to a model or a string."""
        return self._model

    @model.setter
    def model(self, model: str | Model) -> None:
        self.chooses_model = isinstance(model, str) and model == "auto"
        self._model = resolve_model(model)

    @property
    def messages(self) -> list[Message]:
        """The history, without the system prompt. It can be edited or replaced."""
        return self.conversation.messages

    @messages.setter
    def messages(self, messages: Iterable[Message]) -> None:
        self.conversation.messages = list(messages)

    @property
    def workspace(self) -> dict[str, Any]:
        """The data that its tools share."""
        return self.conversation.workspace

    @workspace.setter
    def workspace(self, workspace: Mapping[str, Any]) -> None:
        self.conversation.workspace = dict(workspace)

    @property
    def usage(self) -> Usage:
        """The tokens of all its runs, failed ones included."""
        return self.conversation.usage

    @property
    def context_tokens(self) -> int:
        """The input tokens of its last request, as the provider counted them."""
        return self.conversation.window.used

    @property
    def limits(self) -> Limits:
        """What it may send and spend."""
        return self._limits

    def reserved_tokens(self) -> int:
        """What its own prompts take of a context budget."""
        return 0

    def reset(self) -> None:
        """Forget the history. The workspace and usage stay."""
        self.conversation.reset()

    def bind(
        self, deps: D | None = None, *, make: Callable[[dict[str, str]], Any] | None = None
    ) -> Self:
        """A copy with deps of its own, as `Graph.bind` gives. Other deps begin a new conversation."""
        given = bound(deps, make)
        twin = copy.copy(self) if self.conversation.is_for(given) else anew(self)
        twin.bound_deps = given
        return twin

    def __copy__(self) -> Self:
        """An agent with the same options, whose conversation goes on apart from this one's."""
        return self._with(self.conversation.copy())

    def _with(self, conversation: Conversation) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin.conversation = conversation
        return twin

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} {self.name}: {', '.join(by_name(self.tools)) or 'no tools'}>"
        )

    # Its graph.

    @property
    def graph(self) -> Graph[AgentState, AgentDeps]:
        """Its graph, bound to its model and tools. One that needs deps runs only after `agent.bind`."""
        setup = self.setup()
        if self.deps_type is not None and self.bound_deps is None:
            return setup.graph.bind(make=lambda _: setup.live_deps())  # which raises
        deps: Any = setup.live_deps()
        return setup.graph.bind(deps)

    @property
    def plan(self) -> Any:
        """Its graph's checked table."""
        return self.unbound.plan

    @property
    def unbound(self) -> AgentGraph:
        """Its graph, with those of the agents that it can hand off to."""
        has_budget = self._limits.context_tokens is not None
        if not self.handoffs:
            return self._graph_with(has_budget)
        team = self.team()
        graphs = {name: agent._graph_with(has_budget) for name, agent in team.items()}
        targets = {name: [other.name for other in agent.handoffs] for name, agent in team.items()}
        made_of, graph = self._team
        if graph is None or made_of != (graphs, targets):
            self._team = (graphs, targets), (graph := team_graph(graphs, targets))
        return graph

    def team(self) -> dict[str, Agent]:
        """This agent, then each that its conversation can come to, by name."""
        team: dict[str, Agent] = {self.name: self}
        for agent in (found := list(team.values())):
            for other in agent.handoffs:
                if not (isinstance(other, Agent) and other.is_named):
                    raise GraphError(
                        f"{agent.name} can hand off only to an Agent that has a name=."
                    )
                if other.name not in team:
                    found.append(team.setdefault(other.name, other))
                elif other._graph_with is not team[other.name]._graph_with:  # which copies share
                    raise GraphError(
                        f"Two agents that hand off have the name {other.name}. Rename one."
                    )
        return team

    def draw(self, path: str | PathLike[str] | None = None) -> Picture:
        """Its graph's picture, saved if there is a `path`."""
        return self.unbound.draw(path)

    # Its verbs. Each is a method that builds a job, and the forms that users call are made from that.

    def job(self, query: str, **options: Unpack[RunOptions[D]]) -> NewRun:
        """The job that answers `query`. Nothing is done or stored yet."""
        setup = self.setup(options)
        _check_prices(self, setup.deps.tools.values(), setup.deps.model, self.limits)
        if "thread" not in setup.options:
            return Query(setup, query)
        # A changed table may guard or edit a query, which a steering message would get round.
        may_steer = not any(agent.has_own_table for agent in self.team().values())
        return Turn(setup, query, self._as_owner(setup.deps), may_steer)

    def _run(self, query: str, **options: Unpack[RunOptions[D]]) -> BaseJob[AgentRun[O_co, S_co]]:
        """Answer `query`. The options hold for this run alone.

        With a `thread`, the conversation is the one that the store has under that name, and the
        agent is left as it is. `if_busy` says what to do if that is in the middle of a turn. To
        `replace` a turn takes it and the later ones out of the history.
        """
        return self.job(query, **options)

    stream, astream = streaming(_run, "stream"), astreaming(_run, "astream")

    if TYPE_CHECKING:  # the output's type depends on `response_format`, which takes overloads

        @overload
        def run(
            self, query: str, *, response_format: None = None, **options: Unpack[PlainRunOptions[D]]
        ) -> AgentRun[O_co, S_co]: ...
        @overload
        def run(
            self, query: str, *, response_format: type[T], **options: Unpack[PlainRunOptions[D]]
        ) -> AgentRun[T, S_co]: ...
        @overload
        def run(
            self, query: str, *, response_format: Any, **options: Unpack[PlainRunOptions[D]]
        ) -> AgentRun[Any, S_co]: ...
        def run(self, query: str, **options: Any) -> Any: ...

        @overload
        async def arun(
            self, query: str, *, response_format: None = None, **options: Unpack[PlainRunOptions[D]]
        ) -> AgentRun[O_co, S_co]: ...
        @overload
        async def arun(
            self, query: str, *, response_format: type[T], **options: Unpack[PlainRunOptions[D]]
        ) -> AgentRun[T, S_co]: ...
        @overload
        async def arun(
            self, query: str, *, response_format: Any, **options: Unpack[PlainRunOptions[D]]
        ) -> AgentRun[Any, S_co]: ...
        async def arun(self, query: str, **options: Any) -> Any: ...
    else:
        run, arun = blocking(_run), awaitable(_run)

    def _resume(
        self,
        id: RunRef,
        answers: Mapping[str, Any],
        *,
        by: str | None = None,
        **options: Unpack[StoredRunOptions[D]],
    ) -> BaseJob[AgentRun[O_co, S_co]]:
        """Go on with a paused run. An approval is answered with a `Decision` or a bool."""
        verb = partial(verbs.resume, answers=answers, by=by)
        return Continuation(self.setup(options, StoredRunOptions), id, verb)

    resume, aresume = blocking(_resume), awaitable(_resume)
    stream_resume, astream_resume = streaming(_resume), astreaming(_resume)

    def _recover(
        self, id: RunRef, **options: Unpack[StoredRunOptions[D]]
    ) -> BaseJob[AgentRun[O_co, S_co]]:
        """Go on with a run that crashed, failed or was cancelled."""
        verb = partial(verbs.recover, max_steps=None)
        return Continuation(self.setup(options, StoredRunOptions), id, verb)

    recover, arecover = blocking(_recover), awaitable(_recover)
    stream_recover, astream_recover = streaming(_recover), astreaming(_recover)

    def _send(
        self,
        id: RunRef,
        name: str,
        value: Any,
        *,
        idempotency_key: str | None = None,
        **options: Unpack[StoredRunOptions[D]],
    ) -> BaseJob[AgentRun[O_co, S_co]]:
        """Store an event for a run, and go on with the run if it waits for it."""
        verb = partial(verbs.send, name=name, value=value, key=idempotency_key)
        return Continuation(self.setup(options, StoredRunOptions), id, verb)

    send, asend = blocking(_send), awaitable(_send)

    def _wait(
        self, id: RunRef, *, timeout: float | None = None, **options: Unpack[StoredRunOptions[D]]
    ) -> BaseJob[AgentRun[O_co, S_co]]:
        """Wake a run as its timers and events come, until it is done or needs a person."""
        verb = partial(verbs.Wait, timeout=timeout)
        return Continuation(
            self.setup(options, StoredRunOptions), id, verb, blocks_conversation=False
        )

    wait, await_run = blocking(_wait), awaitable(_wait, "await_run")

    def _fork(
        self,
        id: RunRef,
        *,
        at: int,
        changes: Mapping[str, Any] | None = None,
        **options: Unpack[StoredRunOptions[D]],
    ) -> BaseJob[AgentRun[O_co, S_co]]:
        """Go on from step `at` of a run in a new one, with this agent's model and tools.

        Calls after that step are made again, irreversible ones too.
        """
        return Fork(self.setup(options, StoredRunOptions), id, at, changes or {})

    fork, afork = blocking(_fork), awaitable(_fork)

    def _replay(
        self, run: Run[Any], **options: Unpack[Options[D]]
    ) -> BaseJob[AgentRun[O_co, S_co]]:
        """Run today's prompts and nodes on a recorded run's replies, results and answers."""
        check_no_listeners(options, "replay")
        return self.setup(options, Options).replay(run)

    replay, areplay = blocking(_replay), awaitable(_replay)

    def load(self, id: RunRef, **options: Unpack[StoredRunOptions[D]]) -> AgentRun[O_co, S_co]:
        """A stored run. `DriftError` if this agent could not go on with it."""
        check_no_listeners(options, "load")
        setup = self.setup(options, StoredRunOptions)
        setup.prepare_to_continue(id)
        return setup.load(id)

    # As a child of another run.

    @overload
    async def call(
        self,
        ctx: Context[Any],
        key: str,
        query: str,
        *,
        response_format: None = None,
        quiet: bool = False,
        **options: Unpack[PlainQueryOptions[D]],
    ) -> O_co: ...
    @overload
    async def call(
        self,
        ctx: Context[Any],
        key: str,
        query: str,
        *,
        response_format: type[T],
        quiet: bool = False,
        **options: Unpack[PlainQueryOptions[D]],
    ) -> T: ...
    @overload
    async def call(
        self,
        ctx: Context[Any],
        key: str,
        query: str,
        *,
        response_format: Any,
        quiet: bool = False,
        **options: Unpack[PlainQueryOptions[D]],
    ) -> Any: ...
    async def call(
        self,
        ctx: Context[Any],
        key: str,
        query: str,
        *,
        quiet: bool = False,
        **options: Unpack[QueryOptions[D]],
    ) -> Any:
        """From a node: the output for `query`, worked out as the child `key` of the node's run.

        It is a new conversation with nothing of the agent's own runs, and leaves the agent as it is. If
        its model is "auto", it uses that of the agent above, or the node's deps if they are a model.
        Its text streams unless it is `quiet`.
        """
        check_no_listeners(options, "call")
        setup = self.setup(options, QueryOptions, shared_by(ctx, self.deps_type))
        return await run_as_child(setup, ctx, key, query, quiet)

    def delegation(self) -> Callable[..., Any]:
        """The function that `tool(agent)` wraps, which gives this agent a task."""

        async def delegate(site: CallSite, query: str, deps: Any = None) -> Any:
            return await self.call(site.ctx, site.key, query)

        # So that an agent above it that has no such deps is refused as it is built.
        wanted = self.deps_type if self.bound_deps is None else None
        marked: Any = Deps
        delegate.__annotations__ = {"site": CallSite, "query": str, "deps": marked[wanted]}
        vars(delegate)["delegates_to"] = self
        delegate.__name__ = self.name
        delegate.__doc__ = f"Give a task to an agent with these instructions: {_instructions(self)}"
        return delegate

    # Its threads.

    @property
    def thread_store(self) -> Store:
        """Where its threads are: in its `store`, or else in memory for as long as the agent lasts."""
        return self.store or self._own_store

    def history(self, thread: str, *, store: Store | None = None) -> list[Message]:
        """All the messages of one of its threads, as a provider would accept them."""
        return history(self._store_with(thread, store), thread)

    async def ahistory(self, thread: str, *, store: Store | None = None) -> list[Message]:
        """The async twin of `history`."""
        return await asyncio.to_thread(self.history, thread, store=store)

    def threads(
        self,
        *,
        tags: Mapping[str, str] | None = None,
        limit: int | None = None,
        offset: int = 0,
        store: Store | None = None,
    ) -> list[RunInfo]:
        """Its threads with these `tags`, newest first. Each is its last turn, or one that is paused."""
        store = checked_store(store) or self.thread_store
        if self.is_named:
            return store.threads(graph=self.name, tags=tags, limit=limit, offset=offset)
        owner = self._as_owner(self.setup().deps)
        own = (t for t in store.threads(graph=self.name, tags=tags) if owner.has(store.load(t.id)))
        return list(islice(own, offset, None if limit is None else offset + limit))

    def delete_thread(self, thread: str, *, store: Store | None = None) -> list[str]:
        """Delete one of its threads, with any forks, and give the ids that went."""
        return self._store_with(thread, store).delete_thread(thread)

    def _store_with(self, thread: str, given: Store | None) -> Store:
        store = checked_store(given) or self.thread_store
        for last in store.runs(thread=checked_name(thread, "A thread"), limit=1):
            self._as_owner(self.setup().deps).check(store.load(last.id))
        return store

    def _as_owner(self, deps: AgentDeps) -> ThreadOwner:
        earlier_names = [migration.renamed_from for migration in self.plan.migrations]
        return ThreadOwner(self.name, earlier_names, self._identity(), deps.owner)

    def _identity(self) -> str:
        """What tells an agent with no name from another: a hash of its prompt, tools and beginning."""
        if self.is_named:
            return ""
        prompt = self.system_prompt
        origin = origin_of(prompt) if callable(prompt) else None
        parts = [
            (origin.name, origin.code) if origin else prompt or "",
            sorted(by_name(self.tools)),
            sorted(other.name for other in self.handoffs),
            [message.text for message in self.conversation.opening],
            digest(self.conversation.first_workspace),
        ]
        return sha256(ascii(parts).encode()).hexdigest()[:16]

    # From its settings to what a run needs.

    def setup(
        self, options: Mapping[str, Any] = {}, allowed: type = RunOptions, shared: Any = None
    ) -> Setup:
        """Its settings with one call's `options` on top. Raises if any is bad, or not `allowed`.

        The user's deps are those in the options, else the bound ones, else a calling node's `shared`.
        """
        check_names(options, allowed)
        options = {name: value for name, value in options.items() if value is not None}
        store = checked_store(options.get("store", self.store))
        given = options.get("deps", shared if self.bound_deps is None else self.bound_deps)
        is_bound = given is not None and given is self.bound_deps
        members = list(self.team().values())[1:]
        own = self._own_deps(self, options.get("tools", self.tools))
        if "model" in options:
            own = replace(own, model=resolve_model(options["model"]), chooses_model=False)
        deps = replace(
            own,
            output=output_for(options.get("response_format", self.response_format)),
            members={member.name: member._own_deps(self, member.tools) for member in members},
            bound_type=(self.deps_type or object) if is_bound else None,
            first_state=state_after_line,
        )
        limit = options.get("max_iterations", self.max_iterations)
        mode = options.get("display", self.display)
        check_options(deps.tools, options.get("tool_choice", "auto"), limit, mode)
        check_thread_options(options)
        check_ceilings(deps)
        _check_bound_members(self, members, given)
        display = Display(self.labels) if mode == "detailed" else None
        return Setup(
            graph=self.unbound,
            deps=deps,
            given=given,
            deps_type=self.deps_type,
            options=options,
            overridden=options.keys() & {"model", "tools", "response_format"},
            max_iterations=limit,
            store=store,
            thread_store=store or self.thread_store,
            conversation=self.conversation,
            display=display,
            listeners=checked_listeners(display, options.get("on_event")),
            answers_last=self.answers_last,
        )

    def _own_deps(self, lead: Agent, given: Tools) -> AgentDeps:
        """This agent's model, prompt and `given` tools, for a run that begins with `lead`."""
        tools = by_name(given)
        if self.skills or self.handoffs or self.middleware:
            transfers = (transfer_tool(other.name, _instructions(other)) for other in self.handoffs)
            skills = self.skills.tools if self.skills else ()
            tools = by_name([*tools.values(), *self._added_tools(), *skills, *transfers])
        if reserved := self.reserved_tools & tools.keys():
            raise GraphError(
                f"{type(self).__name__} has its own tool {min(reserved)}. Give yours another name."
            )
        if not (self.approver is None or callable(self.approver)):
            raise GraphError(
                f"approver is a function, not {self.approver!r}. "
                "Pass one that takes (tool, arguments), or None to pause the run."
            )
        _check_deps_type(f"The agent {self.name}", self.deps_type, lead)
        for tool in tools.values():
            for wanted in tool.deps_types:
                _check_deps_type(f"The tool {tool.name}", wanted, self)
        for middleware in self.middleware:
            _check_deps_type(type(middleware).__name__, wanted_deps(middleware), self)
        prompt, skills_prompt = self.system_prompt, self.skills.prompt if self.skills else ""
        fixed = "" if callable(prompt) else "\n\n".join(filter(None, [prompt, skills_prompt]))
        known_by = name_of(prompt) if callable(prompt) else fixed  # if it has no name
        return AgentDeps(
            self.model,
            tools,
            fixed,
            self.approver,
            streaming=True,
            limits=self.limits,
            reserved_tokens=self.reserved_tokens() if lead.limits.context_tokens else 0,
            name=self.name,
            owner=None if self.is_named else crc32(known_by.encode(errors="replace")),
            prompt=Prompt(prompt, self.name, skills_prompt) if callable(prompt) else None,
            middleware=self._middleware_under(lead),
            chooses_model=self.chooses_model,
        )

    def _added_tools(self) -> list[Tool[..., Any]]:
        """The tools of its middleware, which are made anew only if that has changed."""
        if list(map(id, self._middleware_tools[0])) != list(map(id, self.middleware)):
            every = checked_middleware(self.middleware)
            self._middleware_tools = (
                every,
                [t for one in every for t in by_name(one.tools).values()],
            )
        return self._middleware_tools[1]

    def _middleware_under(self, lead: Agent) -> tuple[Middleware[Any], ...]:
        """Its own middleware, and that of each agent of the team from which hand-offs lead to it."""
        ruling = (agent for agent in lead.team().values() if agent.middleware)
        return tuple(m for agent in ruling if self.name in agent.team() for m in agent.middleware)


class ReActAgent(Agent[O_co, D, S_co]):
    """Thinks, acts and observes in steps, until the model calls `finalAnswer`.

    It takes the same options as `Agent`. `max_iterations` counts steps, and a run that uses them up
    raises `StepLimitError`.
    """

    if TYPE_CHECKING:

        @overload
        def __init__(
            self: ReActAgent[str, E, Z],
            model: str | Model,
            system_prompt: SystemPrompt = "",
            tools: Tools = (),
            *,
            response_format: Literal["text"] = "text",
            **options: Unpack[PlainSettings[E, Z]],
        ) -> None: ...
        @overload
        def __init__(
            self: ReActAgent[T, E, Z],
            model: str | Model,
            system_prompt: SystemPrompt = "",
            tools: Tools = (),
            *,
            response_format: type[T],
            **options: Unpack[PlainSettings[E, Z]],
        ) -> None: ...
        @overload
        def __init__(
            self: ReActAgent[Any, E, Z],
            model: str | Model,
            system_prompt: SystemPrompt = "",
            tools: Tools = (),
            *,
            response_format: Any,
            **options: Unpack[PlainSettings[E, Z]],
        ) -> None: ...
        def __init__(self, *args: Any, **options: Any) -> None: ...

    default_table = REACT
    default_max_iterations = 10
    labels: ClassVar[dict[Kind, str]] = {
        "query": "User: ",
        "thought": "[Thought] ",
        "call": "[Action] ",
        "result": "[Observation] ",
        "answer": "[Answer] ",
        "context": "[Context] ",
    }
    reserved_tools = frozenset({FINAL_ANSWER.name})
    answers_last = True

    def reserved_tokens(self) -> int:
        return reserved_tokens(self.model)


def anew(agent: A) -> A:
    """A copy with the messages and workspace that `agent` was made with."""
    return agent._with(agent.conversation.anew())


def unattended(agent: Agent, store: Store | None = None) -> Agent:
    """A copy that shares no conversation, prints nothing, and pauses where it would prompt."""
    twin = copy.copy(agent)
    twin.store, twin.display = store or twin.store, "off"
    if twin.approver is ask_user:
        twin.approver = None
    return twin


def _is_prompt(fn: Any, deps: Any) -> bool:
    """Whether `fn` can give a system prompt, and is no tool that was put in its place."""
    if not callable(fn) or isinstance(fn, Tool):
        return False
    prompt = Prompt(fn, "")
    return deps is not None or (prompt.takes_context and not prompt.takes_deps)


def _instructions(agent: Agent) -> str:
    """What another model is told of an agent: its system prompt, or that function's docstring."""
    prompt = agent.system_prompt
    return (getattr(prompt, "__doc__", "") if callable(prompt) else prompt) or ""


def _check_deps_type(user: str, wanted: Any, agent: Agent) -> None:
    if wanted not in (None, NoneType) and not fits(agent.deps_type, wanted):
        name = getattr(wanted, "__name__", wanted)
        raise GraphError(f"{user} needs deps of type {name}. Make {agent.name} with deps={name}.")


def _check_bound_members(lead: Agent, members: list[Agent], deps: Any) -> None:
    """Raise if an agent that is handed the conversation is bound to other deps than the run's."""
    for member in members if deps is not None else ():
        own = member.bound_deps
        if own is not None and own is not deps and fingerprint(own) != fingerprint(deps):
            raise GraphError(
                f"{member.name} is bound to deps of its own, but after a hand-off the deps are "
                f"{lead.name}'s. Hand off to the agent without bind, or make it a tool."
            )


def _check_prices(
    agent: Agent,
    tools: Iterable[Tool[..., Any]],
    model: Model,
    limits: Limits,
    callers: tuple[Agent, ...] = (),
) -> None:
    """Raise if a `run_cost` holds for a model with no price, here or in an agent below."""
    for member in agent.team().values():
        has_given_model = member.chooses_model or (member is agent and not callers)
        own = model if has_given_model else member.model
        if problem := price_problem(limits, own):
            raise GraphError(problem)
        for tool in tools if member is agent else member.tools:
            below = getattr(tool.fn, "delegates_to", None)
            if isinstance(below, Agent) and below not in callers:
                ceiling = limits if limits.run_cost else below.limits
                _check_prices(below, below.tools, own, ceiling, (*callers, agent))

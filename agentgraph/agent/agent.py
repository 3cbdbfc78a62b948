"""`Agent` and `ReActAgent`: a conversation in front of a graph."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Callable
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar, Unpack, overload

from agentgraph.agent.approvals import ask_user
from agentgraph.agent.call import Call
from agentgraph.agent.checks import check_thread, check_unheard, checked_store, has_thread
from agentgraph.agent.deps import AgentDeps, SystemPrompt
from agentgraph.agent.display import Kind
from agentgraph.agent.equipping import instructions
from agentgraph.agent.options import (
    PlainQueryOptions,
    PlainRunOptions,
    PlainSettings,
    QueryOptions,
    RunOptions,
)
from agentgraph.agent.output import AgentRun, O_co
from agentgraph.agent.react import FINAL_ANSWER, reserved_tokens
from agentgraph.agent.state import AgentState
from agentgraph.agent.tables import REACT
from agentgraph.agent.threads import history
from agentgraph.agent.verbs import AgentVerbs
from agentgraph.api.graph import Graph
from agentgraph.api.run import Run
from agentgraph.api.store import Store
from agentgraph.api.streams import AsyncStream, Stream
from agentgraph.engine.context import Context
from agentgraph.models import Message, Model
from agentgraph.stores.base import RunInfo
from agentgraph.support.text import checked_name
from agentgraph.tools.signature import CallSite, Deps
from agentgraph.tools.tool import Tools

T = TypeVar("T")


class Agent(AgentVerbs[O_co]):
    """Calls tools until the model replies with text. Its history, workspace and usage carry over.

    Args:
        model: A model, or a string such as `"openai:gpt-4.1-mini"`, `"ollama:NAME"` or `"local"`.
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
        deps: The type of the object that tools, predicates and a `system_prompt` function are given.
        handoffs: The agents that it may hand the conversation to.
    """

    if TYPE_CHECKING:

        @overload
        def __init__(
            self: Agent[str],
            model: str | Model,
            system_prompt: SystemPrompt = "",
            tools: Tools = (),
            *,
            response_format: Literal["text"] = "text",
            **options: Unpack[PlainSettings],
        ) -> None: ...
        @overload
        def __init__(
            self: Agent[T],
            model: str | Model,
            system_prompt: SystemPrompt = "",
            tools: Tools = (),
            *,
            response_format: type[T],
            **options: Unpack[PlainSettings],
        ) -> None: ...
        @overload
        def __init__(
            self: Agent[Any],
            model: str | Model,
            system_prompt: SystemPrompt = "",
            tools: Tools = (),
            *,
            response_format: Any,
            **options: Unpack[PlainSettings],
        ) -> None: ...
        def __init__(self, *args: Any, **options: Any) -> None: ...

    def _check(self) -> None:
        Call(self, {})

    @property
    def graph(self) -> Graph[AgentState, AgentDeps]:
        """Its graph, bound to its model and tools. One that needs deps runs only after `agent.bind`."""
        call = Call(self, {})
        if self.deps_type is None or self.bound_deps is not None:
            return call.graph()
        return self.unbound.bind(make=lambda _: call.graph())  # which raises

    @property
    def plan(self) -> Any:
        """Its graph's checked table."""
        return self.unbound.plan

    @overload
    def run(
        self, query: str, *, response_format: None = None, **options: Unpack[PlainRunOptions]
    ) -> AgentRun[O_co]: ...
    @overload
    def run(
        self, query: str, *, response_format: type[T], **options: Unpack[PlainRunOptions]
    ) -> AgentRun[T]: ...
    @overload
    def run(
        self, query: str, *, response_format: Any, **options: Unpack[PlainRunOptions]
    ) -> AgentRun[Any]: ...
    def run(self, query: str, **options: Unpack[RunOptions]) -> AgentRun:
        """Answer `query`. The options hold for this run alone.

        With a `thread`, the conversation is the one that the store has under that name, and the
        agent is left as it is. `if_busy` says what to do if that is in the middle of a turn.
        """
        call = Call(self, options)
        return self._do(call, _is_own(options), lambda: call.graph().run(**call.starting(query)))

    @overload
    async def arun(
        self, query: str, *, response_format: None = None, **options: Unpack[PlainRunOptions]
    ) -> AgentRun[O_co]: ...
    @overload
    async def arun(
        self, query: str, *, response_format: type[T], **options: Unpack[PlainRunOptions]
    ) -> AgentRun[T]: ...
    @overload
    async def arun(
        self, query: str, *, response_format: Any, **options: Unpack[PlainRunOptions]
    ) -> AgentRun[Any]: ...
    async def arun(self, query: str, **options: Unpack[RunOptions]) -> AgentRun:
        """The async twin of `run`."""
        call = Call(self, options)

        async def start() -> Run[Any]:
            return await call.graph().arun(**await call.astarting(query))

        return await self._ado(call, _is_own(options), start)

    def stream(self, query: str, **options: Unpack[RunOptions]) -> Stream[AgentRun[O_co]]:
        """Like `run`, but yield its events, with the text as it comes in `Progress` events."""
        call = Call(self, options)
        return self._stream(
            call, _is_own(options), lambda: call.graph().stream(**call.starting(query))
        )

    def astream(self, query: str, **options: Unpack[RunOptions]) -> AsyncStream[AgentRun[O_co]]:
        """The async twin of `stream`."""
        call = Call(self, options)

        async def start() -> AsyncStream[Any]:
            return call.graph().astream(**await call.astarting(query))

        return self._astream(call, _is_own(options), start)

    @overload
    async def call(
        self,
        ctx: Context[Any],
        key: str,
        query: str,
        *,
        response_format: None = None,
        quiet: bool = False,
        **options: Unpack[PlainQueryOptions],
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
        **options: Unpack[PlainQueryOptions],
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
        **options: Unpack[PlainQueryOptions],
    ) -> Any: ...
    async def call(
        self,
        ctx: Context[Any],
        key: str,
        query: str,
        *,
        quiet: bool = False,
        **options: Unpack[QueryOptions],
    ) -> Any:
        """From a node: the output for `query`, worked out as the child `key` of the node's run.

        It is a new conversation with nothing of the agent's own runs, and leaves the agent as it is. If
        its model is "auto", it uses that of the agent above, or the node's deps if they are a model.
        Its text streams unless it is `quiet`.
        """
        check_unheard(options, "call")
        return await Call(self, options, QueryOptions).as_child(ctx, key, query, quiet)

    def delegation(self) -> Callable[..., Any]:
        """The function of the tool that this agent makes."""

        async def delegate(site: CallSite, query: str, deps: Any = None) -> Any:
            return await self.call(site.ctx, site.key, query)

        # So that an agent above it that has no such deps is refused as it is built.
        wanted = self.deps_type if self.bound_deps is None else None
        marked: Any = Deps
        delegate.__annotations__ = {"site": CallSite, "query": str, "deps": marked[wanted]}
        vars(delegate)["delegates_to"] = self
        delegate.__name__ = self.name
        delegate.__doc__ = f"Give a task to an agent with these instructions: {instructions(self)}"
        return delegate

    def history(self, thread: str, *, store: Store | None = None) -> list[Message]:
        """All the messages of one of its threads, as a provider would accept them."""
        return history(self._store_with(thread, store), thread)

    async def ahistory(self, thread: str, *, store: Store | None = None) -> list[Message]:
        """The async twin of `history`."""
        return await asyncio.to_thread(self.history, thread, store=store)

    def threads(
        self, *, limit: int | None = None, offset: int = 0, store: Store | None = None
    ) -> list[RunInfo]:
        """The last turn of each of its threads, newest first."""
        store = checked_store(store) or self.thread_store
        if self.is_named:
            return store.threads(graph=self.name, limit=limit, offset=offset)
        own = (t for t in store.threads(graph=self.name) if has_thread(self, store.load(t.id)))
        return list(islice(own, offset, None if limit is None else offset + limit))

    def delete_thread(self, thread: str, *, store: Store | None = None) -> list[str]:
        """Delete one of its threads, with any forks, and give the ids that went."""
        return self._store_with(thread, store).delete_thread(thread)

    def _store_with(self, thread: str, given: Store | None) -> Store:
        store = checked_store(given) or self.thread_store
        for last in store.runs(thread=checked_name(thread, "A thread"), limit=1):
            check_thread(self, store.load(last.id))
        return store


def _is_own(options: RunOptions) -> bool:
    return options.get("thread") is None


class ReActAgent(Agent[O_co]):
    """Thinks, acts and observes in steps, until the model calls `finalAnswer`.

    It takes the same options as `Agent`. `max_iterations` counts steps, and a run that uses them up
    raises `StepLimitError`.
    """

    if TYPE_CHECKING:

        @overload
        def __init__(
            self: ReActAgent[str],
            model: str | Model,
            system_prompt: SystemPrompt = "",
            tools: Tools = (),
            *,
            response_format: Literal["text"] = "text",
            **options: Unpack[PlainSettings],
        ) -> None: ...
        @overload
        def __init__(
            self: ReActAgent[T],
            model: str | Model,
            system_prompt: SystemPrompt = "",
            tools: Tools = (),
            *,
            response_format: type[T],
            **options: Unpack[PlainSettings],
        ) -> None: ...
        @overload
        def __init__(
            self: ReActAgent[Any],
            model: str | Model,
            system_prompt: SystemPrompt = "",
            tools: Tools = (),
            *,
            response_format: Any,
            **options: Unpack[PlainSettings],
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


def unattended(agent: Agent, store: Store | None = None) -> Agent:
    """A copy that shares no conversation, prints nothing, and pauses where it would prompt."""
    twin = copy.copy(agent)
    twin.store, twin.display = store or twin.store, "off"
    if twin.approver is ask_user:
        twin.approver = None
    return twin

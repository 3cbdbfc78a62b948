"""`Agent` and `ReActAgent`: a conversation in front of a graph."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, ClassVar, Self, Unpack

from agentgraph.agent.approvals import Approver, ask_user
from agentgraph.agent.call import Call, DisplayMode, Options, RunOptions
from agentgraph.agent.conversation import Conversation
from agentgraph.agent.display import Kind
from agentgraph.agent.react import FINAL_ANSWER, reserved_tokens
from agentgraph.agent.reply import AgentRun
from agentgraph.agent.state import AgentDeps, AgentState
from agentgraph.agent.tables import AGENT, REACT, agent_graph
from agentgraph.agent.turns import Turns
from agentgraph.agent.window import Limits
from agentgraph.api.graph import Graph, Table
from agentgraph.api.locating import RunRef
from agentgraph.api.run import Run
from agentgraph.api.store import Store
from agentgraph.api.streams import AsyncStream, Stream
from agentgraph.engine.context import Context
from agentgraph.errors import GraphError
from agentgraph.graph.nodes import Migration
from agentgraph.graph.plan import Plan
from agentgraph.journal.events import Event
from agentgraph.journal.usage import Usage
from agentgraph.models import Message, Model, resolve_model
from agentgraph.tools.signature import Caller
from agentgraph.tools.skills import Skills
from agentgraph.tools.tool import Tools, by_name

if TYPE_CHECKING:
    from agentgraph.view import Picture


class Agent:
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
    """

    default_table: ClassVar[Table[AgentState, AgentDeps]] = AGENT
    default_max_iterations: ClassVar[int] = 25
    labels: ClassVar[dict[Kind, str]] = {
        "text": "",
        "call": "[Call] ",
        "result": "[Result] ",
        "context": "[Context] ",
    }
    reserved_tools: ClassVar[frozenset[str]] = frozenset()
    answers_last: ClassVar[bool] = False

    def __init__(
        self,
        model: str | Model,
        system_prompt: str = "",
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
    ) -> None:
        if not isinstance(system_prompt, str | None):
            raise GraphError(
                "An agent's second argument is its system prompt. Pass tools as tools=[...]."
            )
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
        self._turns = Turns()
        self.name = name or type(self).__name__
        self.skills = skills if isinstance(skills, Skills | None) else Skills(skills)
        self._limits = limits or Limits()
        table = self.default_table if table is None else table
        has_budget = self._limits.context_tokens is not None
        self._graph = agent_graph(state, table, migrations, self.name, has_budget)
        Call(self, {})  # so that a bad option raises here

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

    @property
    def graph(self) -> Graph[AgentState, AgentDeps]:
        """Its graph, bound to its model and tools."""
        return self._graph.bind(Call(self, {}).deps)

    @property
    def plan(self) -> Plan:
        """Its graph's checked table."""
        return self._graph.plan

    def __copy__(self) -> Self:
        """An agent with the same options, whose conversation goes on apart from this one's."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin.conversation, twin._turns = Conversation(self.messages, self.workspace), Turns()
        return twin

    def reset(self) -> None:
        """Forget the history. The workspace and usage stay."""
        self.conversation.messages = []
        self.conversation.last = None

    def draw(self, path: str | PathLike[str] | None = None) -> Picture:
        """Its graph's picture, saved if there is a `path`."""
        return self._graph.draw(path)

    def run(self, query: str, **options: Unpack[RunOptions]) -> AgentRun:
        """Answer `query`. The options hold for this run alone. Runs at once take turns."""
        with self._turns.take(), Call(self, options) as call:
            return call.finish(self._graph.run(**call.starting(query)))

    async def arun(self, query: str, **options: Unpack[RunOptions]) -> AgentRun:
        """The async twin of `run`."""
        async with self._turns.atake():
            with Call(self, options) as call:
                return call.finish(await self._graph.arun(**await call.astarting(query)))

    def stream(self, query: str, **options: Unpack[RunOptions]) -> Stream[AgentRun]:
        """Like `run`, but yield its events, with the text as it comes in `Progress` events."""
        call = Call(self, options, streaming=True)

        def events() -> Generator[Event, None, None]:
            with self._turns.take(), call, self._graph.stream(**call.starting(query)) as stream:
                call.follow(stream)
                yield from stream

        return Stream(events(), call.run_so_far)

    def astream(self, query: str, **options: Unpack[RunOptions]) -> AsyncStream[AgentRun]:
        """The async twin of `stream`."""
        call = Call(self, options, streaming=True)

        async def events() -> AsyncGenerator[Event, None]:
            async with self._turns.atake():
                with call:
                    async with self._graph.astream(**await call.astarting(query)) as stream:
                        call.follow(stream)
                        async for event in stream:
                            yield event

        return AsyncStream(events(), call.run_so_far)

    async def call(
        self, ctx: Context[Any], key: str, query: str, **options: Unpack[RunOptions]
    ) -> Any:
        """From a node: the output for `query`, worked out as the child `key` of the node's run.

        It is a new conversation on a copy of the workspace, and leaves the agent as it is. If
        its model is "auto", it uses that of the agent above, or the node's deps if they are a model.
        """
        return await Call(self, options).as_child(self._graph, ctx, key, query)

    def delegation(self) -> Callable[..., Any]:
        """The function of the tool that this agent makes."""

        async def delegate(caller: Caller, query: str) -> Any:
            return await self.call(caller.ctx, caller.key, query)

        delegate.__name__ = self.name
        delegate.__doc__ = f"Give a task to an agent with these instructions: {self.system_prompt}"
        return delegate

    def resume(
        self,
        id: RunRef,
        answers: Mapping[str, Any],
        *,
        by: str | None = None,
        **options: Unpack[Options],
    ) -> AgentRun:
        """Go on with a paused run. An approval is answered with a `Decision` or a bool."""
        with self._turns.take(), Call(self, options) as call:
            return call.finish(self._graph.resume(answers=answers, by=by, **call.continuing(id)))

    async def aresume(
        self,
        id: RunRef,
        answers: Mapping[str, Any],
        *,
        by: str | None = None,
        **options: Unpack[Options],
    ) -> AgentRun:
        """The async twin of `resume`."""
        async with self._turns.atake():
            with Call(self, options) as call:
                return call.finish(
                    await self._graph.aresume(answers=answers, by=by, **call.continuing(id))
                )

    def recover(self, id: RunRef, **options: Unpack[Options]) -> AgentRun:
        """Go on with a run that crashed, failed or was cancelled."""
        with self._turns.take(), Call(self, options) as call:
            return call.finish(self._graph.recover(**call.continuing(id)))

    async def arecover(self, id: RunRef, **options: Unpack[Options]) -> AgentRun:
        """The async twin of `recover`."""
        async with self._turns.atake():
            with Call(self, options) as call:
                return call.finish(await self._graph.arecover(**call.continuing(id)))

    def fork(
        self,
        id: RunRef,
        *,
        at: int,
        changes: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> AgentRun:
        """Go on from step `at` of a run in a new one, with this agent's model and tools."""
        with self._turns.take(), Call(self, options) as call:
            return call.finish(self._graph.fork(at=at, changes=changes, **call.continuing(id)))

    async def afork(
        self,
        id: RunRef,
        *,
        at: int,
        changes: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> AgentRun:
        """The async twin of `fork`."""
        async with self._turns.atake():
            with Call(self, options) as call:
                return call.finish(
                    await self._graph.afork(at=at, changes=changes, **call.continuing(id))
                )

    def replay(self, run: Run[Any], **options: Unpack[Options]) -> AgentRun:
        """Run today's prompts and nodes on a recorded run's replies, results and answers."""
        __tracebackhide__ = True
        call = Call(self, options)
        return call.wrap(self._graph.replay(run, deps=call.deps))

    async def areplay(self, run: Run[Any], **options: Unpack[Options]) -> AgentRun:
        """The async twin of `replay`."""
        __tracebackhide__ = True
        call = Call(self, options)
        return call.wrap(await self._graph.areplay(run, deps=call.deps))

    def load(self, id: RunRef, **options: Unpack[Options]) -> AgentRun:
        """A stored run. `DriftError` if this agent could not go on with it."""
        call = Call(self, options)
        store = call.continuing(id)["store"]
        return call.wrap(self._graph.bind(call.deps).load(id, store=store))


class ReActAgent(Agent):
    """Thinks, acts and observes in steps, until the model calls `finalAnswer`.

    It takes the same options as `Agent`. `max_iterations` counts steps, and a run that uses them up
    raises `StepLimitError`.
    """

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

"""`Agent` and `ReActAgent`: a conversation in front of a graph."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Unpack

from agentgraph.agent.call import Call, Options, QueryOptions, RunOptions
from agentgraph.agent.display import Kind
from agentgraph.agent.react import FINAL_ANSWER, reserved_tokens
from agentgraph.agent.reply import AgentRun
from agentgraph.agent.settings import AgentSettings
from agentgraph.agent.state import AgentDeps, AgentState
from agentgraph.agent.tables import REACT
from agentgraph.api.graph import Graph
from agentgraph.api.run import Run, RunRef
from agentgraph.api.streams import AsyncStream, Stream
from agentgraph.engine.context import Context
from agentgraph.journal.events import Event
from agentgraph.tools.signature import Caller

if TYPE_CHECKING:
    pass


class Agent(AgentSettings):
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

    def _check(self) -> None:
        Call(self, {})

    @property
    def graph(self) -> Graph[AgentState, AgentDeps]:
        """Its graph, bound to its model and tools."""
        return self.unbound.bind(Call(self, {}).deps)

    @property
    def plan(self) -> Any:
        """Its graph's checked table."""
        return self.unbound.plan

    def run(self, query: str, **options: Unpack[RunOptions]) -> AgentRun:
        """Answer `query`. The options hold for this run alone. Runs at once take turns."""
        with self._turns.take(), Call(self, options) as call:
            return call.finish(self.unbound.run(**call.starting(query)))

    async def arun(self, query: str, **options: Unpack[RunOptions]) -> AgentRun:
        """The async twin of `run`."""
        async with self._turns.atake():
            with Call(self, options) as call:
                return call.finish(await self.unbound.arun(**await call.astarting(query)))

    def stream(self, query: str, **options: Unpack[RunOptions]) -> Stream[AgentRun]:
        """Like `run`, but yield its events, with the text as it comes in `Progress` events."""
        call = Call(self, options, streaming=True)

        def events() -> Generator[Event, None, None]:
            with self._turns.take(), call, self.unbound.stream(**call.starting(query)) as stream:
                call.follow(stream)
                yield from stream

        return Stream(events(), call.run_so_far)

    def astream(self, query: str, **options: Unpack[RunOptions]) -> AsyncStream[AgentRun]:
        """The async twin of `stream`."""
        call = Call(self, options, streaming=True)

        async def events() -> AsyncGenerator[Event, None]:
            async with self._turns.atake():
                with call:
                    async with self.unbound.astream(**await call.astarting(query)) as stream:
                        call.follow(stream)
                        async for event in stream:
                            yield event

        return AsyncStream(events(), call.run_so_far)

    async def call(
        self, ctx: Context[Any], key: str, query: str, **options: Unpack[QueryOptions]
    ) -> Any:
        """From a node: the output for `query`, worked out as the child `key` of the node's run.

        It is a new conversation on a copy of the workspace, and leaves the agent as it is. If
        its model is "auto", it uses that of the agent above, or the node's deps if they are a model.
        """
        return await Call(self, options).as_child(self.unbound, ctx, key, query)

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
            return call.finish(self.unbound.resume(answers=answers, by=by, **call.continuing(id)))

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
                    await self.unbound.aresume(answers=answers, by=by, **call.continuing(id))
                )

    def send(
        self,
        id: RunRef,
        name: str,
        value: Any,
        *,
        idempotency_key: str | None = None,
        **options: Unpack[Options],
    ) -> AgentRun:
        """Store an event for a run, and go on with the run if it waits for it."""
        with self._turns.take(), Call(self, options) as call:
            sent = {"name": name, "value": value, "idempotency_key": idempotency_key}
            return call.finish(self.unbound.send(**sent, **call.continuing(id)))

    async def asend(
        self,
        id: RunRef,
        name: str,
        value: Any,
        *,
        idempotency_key: str | None = None,
        **options: Unpack[Options],
    ) -> AgentRun:
        """The async twin of `send`."""
        async with self._turns.atake():
            with Call(self, options) as call:
                sent = {"name": name, "value": value, "idempotency_key": idempotency_key}
                return call.finish(await self.unbound.asend(**sent, **call.continuing(id)))

    def wait(
        self, id: RunRef, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AgentRun:
        """Wake a run as its timers and events come, until it is done or needs a person."""
        with Call(self, options) as call:
            return call.finish(self.unbound.wait(timeout=timeout, **call.continuing(id)))

    async def await_run(
        self, id: RunRef, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AgentRun:
        """The async twin of `wait`."""
        with Call(self, options) as call:
            return call.finish(await self.unbound.await_run(timeout=timeout, **call.continuing(id)))

    def recover(self, id: RunRef, **options: Unpack[Options]) -> AgentRun:
        """Go on with a run that crashed, failed or was cancelled."""
        with self._turns.take(), Call(self, options) as call:
            return call.finish(self.unbound.recover(**call.continuing(id)))

    async def arecover(self, id: RunRef, **options: Unpack[Options]) -> AgentRun:
        """The async twin of `recover`."""
        async with self._turns.atake():
            with Call(self, options) as call:
                return call.finish(await self.unbound.arecover(**call.continuing(id)))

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
            return call.finish(
                self.unbound.fork(at=at, changes=call.forked(changes), **call.continuing(id))
            )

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
                    await self.unbound.afork(
                        at=at, changes=call.forked(changes), **call.continuing(id)
                    )
                )

    def replay(self, run: Run[Any], **options: Unpack[Options]) -> AgentRun:
        """Run today's prompts and nodes on a recorded run's replies, results and answers."""
        __tracebackhide__ = True
        call = Call(self, options)
        return call.wrap(self.unbound.replay(run, deps=call.deps))

    async def areplay(self, run: Run[Any], **options: Unpack[Options]) -> AgentRun:
        """The async twin of `replay`."""
        __tracebackhide__ = True
        call = Call(self, options)
        return call.wrap(await self.unbound.areplay(run, deps=call.deps))

    def load(self, id: RunRef, **options: Unpack[Options]) -> AgentRun:
        """A stored run. `DriftError` if this agent could not go on with it."""
        call = Call(self, options)
        store = call.continuing(id)["store"]
        return call.wrap(self.unbound.bind(call.deps).load(id, store=store))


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

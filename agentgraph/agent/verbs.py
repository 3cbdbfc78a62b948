"""The verbs with which an agent goes on with a stored run."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping
from contextlib import AbstractContextManager, AsyncExitStack, nullcontext
from typing import Any, Generic, Unpack
from weakref import ref

from agentgraph.agent.call import Call
from agentgraph.agent.checks import check_unheard
from agentgraph.agent.options import Options, StoredRunOptions
from agentgraph.agent.output import AgentRun, O_co
from agentgraph.agent.run_queue import aclose_left, close_left, under_way, unless_stuck
from agentgraph.agent.settings import AgentSettings
from agentgraph.api.run import Run, RunRef
from agentgraph.api.streams import AsyncStream, Stream
from agentgraph.journal.events import Event

Answers = Mapping[str, Any]


class AgentVerbs(AgentSettings, Generic[O_co]):
    """The base of `Agent`. Calls that touch its own conversation take turns, and no others wait."""

    def _take(self, call: Call, is_own: bool) -> AbstractContextManager[None]:
        return self._queue.take() if is_own else _watched(call, blocks=True)

    def _conversation_of(self, call: Call, is_own: bool) -> object:
        return self._queue if is_own else call.place or call

    def _do(self, call: Call, is_own: bool, verb: Callable[[], Run[Any]]) -> AgentRun:
        close_left(self._conversation_of(call, is_own))
        with self._take(call, is_own), call:
            while True:
                with call.racing():
                    return call.finish(verb())

    async def _ado(
        self, call: Call, is_own: bool, verb: Callable[[], Awaitable[Run[Any]]]
    ) -> AgentRun:
        await aclose_left(self._conversation_of(call, is_own))
        async with self._queue.atake() if is_own else nullcontext():
            with _watched(call, blocks=False), call:
                while True:
                    with call.racing():
                        return call.finish(await verb())

    def _stream(
        self, call: Call, is_own: bool, verb: Callable[[], Stream[Any]]
    ) -> Stream[AgentRun]:
        def events() -> Generator[Event, None, None]:
            close_left(conversation := self._conversation_of(call, is_own))
            with under_way(conversation, opened), self._take(call, is_own), call:
                while True:
                    with call.racing(), verb() as stream:
                        call.follow(stream)
                        yield from stream
                        return

        opened = ref(made := Stream(events(), call.run_so_far))
        return made

    def _astream(
        self, call: Call, is_own: bool, verb: Callable[[], Awaitable[AsyncStream[Any]]]
    ) -> AsyncStream[AgentRun]:
        async def events() -> AsyncGenerator[Event, None]:
            await aclose_left(conversation := self._conversation_of(call, is_own))
            async with AsyncExitStack() as held:
                held.enter_context(under_way(conversation, opened))
                await held.enter_async_context(self._queue.atake() if is_own else nullcontext())
                with _watched(call, blocks=False), call:
                    while True:
                        with call.racing():
                            async with await verb() as stream:
                                call.follow(stream)
                                async for event in stream:
                                    yield event
                                return

        opened = ref(made := AsyncStream(events(), call.run_so_far))
        return made

    def _on(
        self, id: RunRef, options: StoredRunOptions, verb: str, **arguments: Any
    ) -> tuple[Call, bool, Callable[[], Any]]:
        """What `_do` and its kin take, for one of the graph's verbs."""
        call = Call(self, options, StoredRunOptions)

        def go() -> Any:
            given = (
                call.forking(id, arguments["changes"])
                if "changes" in arguments
                else call.continuing(id)
            )
            return getattr(call.graph(), verb)(**arguments | given)

        async def open_stream() -> Any:
            return go()

        # A wait may be long, and would hold up every other run.
        is_own = "timeout" not in arguments and self.conversation.has(
            id.id if isinstance(id, Run) else id
        )
        return call, is_own, open_stream if verb.startswith("astream") else go

    def resume(
        self,
        id: RunRef,
        answers: Answers,
        *,
        by: str | None = None,
        **options: Unpack[StoredRunOptions],
    ) -> AgentRun[O_co]:
        """Go on with a paused run. An approval is answered with a `Decision` or a bool."""
        return self._do(*self._on(id, options, "resume", answers=answers, by=by))

    async def aresume(
        self,
        id: RunRef,
        answers: Answers,
        *,
        by: str | None = None,
        **options: Unpack[StoredRunOptions],
    ) -> AgentRun[O_co]:
        """The async twin of `resume`."""
        return await self._ado(*self._on(id, options, "aresume", answers=answers, by=by))

    def stream_resume(
        self,
        id: RunRef,
        answers: Answers,
        *,
        by: str | None = None,
        **options: Unpack[StoredRunOptions],
    ) -> Stream[AgentRun[O_co]]:
        """`resume` as a stream."""
        return self._stream(*self._on(id, options, "stream_resume", answers=answers, by=by))

    def astream_resume(
        self,
        id: RunRef,
        answers: Answers,
        *,
        by: str | None = None,
        **options: Unpack[StoredRunOptions],
    ) -> AsyncStream[AgentRun[O_co]]:
        """The async twin of `stream_resume`."""
        return self._astream(*self._on(id, options, "astream_resume", answers=answers, by=by))

    def recover(self, id: RunRef, **options: Unpack[StoredRunOptions]) -> AgentRun[O_co]:
        """Go on with a run that crashed, failed or was cancelled."""
        return self._do(*self._on(id, options, "recover"))

    async def arecover(self, id: RunRef, **options: Unpack[StoredRunOptions]) -> AgentRun[O_co]:
        """The async twin of `recover`."""
        return await self._ado(*self._on(id, options, "arecover"))

    def stream_recover(
        self, id: RunRef, **options: Unpack[StoredRunOptions]
    ) -> Stream[AgentRun[O_co]]:
        """`recover` as a stream."""
        return self._stream(*self._on(id, options, "stream_recover"))

    def astream_recover(
        self, id: RunRef, **options: Unpack[StoredRunOptions]
    ) -> AsyncStream[AgentRun[O_co]]:
        """The async twin of `stream_recover`."""
        return self._astream(*self._on(id, options, "astream_recover"))

    def send(
        self,
        id: RunRef,
        name: str,
        value: Any,
        *,
        idempotency_key: str | None = None,
        **options: Unpack[StoredRunOptions],
    ) -> AgentRun[O_co]:
        """Store an event for a run, and go on with the run if it waits for it."""
        return self._do(
            *self._on(id, options, "send", name=name, value=value, idempotency_key=idempotency_key)
        )

    async def asend(
        self,
        id: RunRef,
        name: str,
        value: Any,
        *,
        idempotency_key: str | None = None,
        **options: Unpack[StoredRunOptions],
    ) -> AgentRun[O_co]:
        """The async twin of `send`."""
        return await self._ado(
            *self._on(id, options, "asend", name=name, value=value, idempotency_key=idempotency_key)
        )

    def wait(
        self, id: RunRef, *, timeout: float | None = None, **options: Unpack[StoredRunOptions]
    ) -> AgentRun[O_co]:
        """Wake a run as its timers and events come, until it is done or needs a person."""
        return self._do(*self._on(id, options, "wait", timeout=timeout))

    async def await_run(
        self, id: RunRef, *, timeout: float | None = None, **options: Unpack[StoredRunOptions]
    ) -> AgentRun[O_co]:
        """The async twin of `wait`."""
        return await self._ado(*self._on(id, options, "await_run", timeout=timeout))

    def fork(
        self,
        id: RunRef,
        *,
        at: int,
        changes: Mapping[str, Any] | None = None,
        **options: Unpack[StoredRunOptions],
    ) -> AgentRun[O_co]:
        """Go on from step `at` of a run in a new one, with this agent's model and tools."""
        return self._do(*self._on(id, options, "fork", at=at, changes=changes))

    async def afork(
        self,
        id: RunRef,
        *,
        at: int,
        changes: Mapping[str, Any] | None = None,
        **options: Unpack[StoredRunOptions],
    ) -> AgentRun[O_co]:
        """The async twin of `fork`."""
        return await self._ado(*self._on(id, options, "afork", at=at, changes=changes))

    def replay(self, run: Run[Any], **options: Unpack[Options]) -> AgentRun[O_co]:
        """Run today's prompts and nodes on a recorded run's replies, results and answers."""
        __tracebackhide__ = True
        check_unheard(options, "replay")
        call = Call(self, options, Options)
        return call.wrap(call.graph(is_read=True).replay(run))

    async def areplay(self, run: Run[Any], **options: Unpack[Options]) -> AgentRun[O_co]:
        """The async twin of `replay`."""
        __tracebackhide__ = True
        check_unheard(options, "areplay")
        call = Call(self, options, Options)
        return call.wrap(await call.graph(is_read=True).areplay(run))

    def load(self, id: RunRef, **options: Unpack[StoredRunOptions]) -> AgentRun[O_co]:
        """A stored run. `DriftError` if this agent could not go on with it."""
        check_unheard(options, "load")
        call = Call(self, options, StoredRunOptions)
        call.continuing(id)
        return call.wrap(call.load(id))


def _watched(call: Call, blocks: bool) -> AbstractContextManager[None]:
    return unless_stuck(call.place, blocks) if call.place else nullcontext()

"""The sync, async and stream forms of a verb, all made from one method that builds its job.

`resume, aresume = blocking(_resume), awaitable(_resume)` gives two methods with the parameters of
`_resume`, for `help()` and for type checkers alike.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Sequence
from contextlib import suppress
from typing import Any, Generic, ParamSpec, Self, TypeVar
from weakref import ref

from agentgraph.api.streams import AsyncStream, BaseStream, QueueExecutor, Stream
from agentgraph.engine.executors import DetachedExecutor, DrivenExecutor, Executor, InlineExecutor
from agentgraph.journal.events import Event, Listener

__tracebackhide__ = True  # pytest leaves this file's frames out of a failure's report

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
F = TypeVar("F", bound=Callable[..., Any])


class BaseJob(ABC, Generic[R_co]):
    """One call of a verb. A subclass writes its work once, as `on`, and gets the four ways to do it."""

    listeners: Sequence[Listener | None] = ()
    opened_as: ref[BaseStream[Any]] | None = None
    """Its stream, if it has one. Weak, since dropping a stream cancels its run."""

    @abstractmethod
    async def on(self, executor: Executor) -> R_co:
        """Do the work, with sync code and calls to the store going through `executor`."""

    @property
    def run(self) -> R_co | None:
        """The run so far, once the job has begun to advance one."""
        return None

    @property
    def needs_loop(self) -> bool:
        """Whether `on` may have to wait. If not, it is done without an event loop, which is faster."""
        return True

    def with_listener(self, listener: Listener | None) -> Self:
        """This job, telling `listener` of each event."""
        self.listeners = (listener,)
        return self

    def begin(self, blocks: bool) -> None:
        """Called before `on`, in the caller's own thread or task. A sync caller `blocks` its thread."""

    def end(self, error: BaseException | None) -> None:
        """Called there after `on`, with any error that ended it."""
        if error is not None:
            self.put_run_on(error)

    def put_run_on(self, error: BaseException) -> None:
        """Set `error.run`, so that whoever catches it can look at the run or recover it."""
        if run := self.run:
            with suppress(AttributeError):
                object.__setattr__(error, "run", run)

    def wait(self) -> R_co:
        """Do the job for a sync caller."""
        with _Doing(self, blocks=True):
            executor = (DrivenExecutor if self.needs_loop else InlineExecutor)(*self.listeners)
            return executor.run(self.on(executor))

    async def await_(self) -> R_co:
        """Do the job for an async caller. Listeners are called on the caller's loop."""
        with _Doing(self, blocks=False):
            if self.needs_loop or any(self.listeners):
                return await self.on(Executor(*self.listeners))
            executor = DetachedExecutor()
            return await executor.run_in_thread(self.on(executor))

    def stream(self) -> Stream[R_co]:
        """Do the job as a sync caller reads its events."""
        self.opened_as = ref(stream := Stream[R_co](self._events(), lambda: self.run))
        return stream

    def astream(self) -> AsyncStream[R_co]:
        """Do the job as an async caller reads its events."""
        self.opened_as = ref(stream := AsyncStream[R_co](self._async_events(), lambda: self.run))
        return stream

    def _events(self) -> Generator[Event, None, None]:
        with _Doing(self, blocks=True):
            executor = DrivenExecutor(*self.listeners, streaming=True)
            yield from executor.drive(self.on(executor))

    async def _async_events(self) -> AsyncGenerator[Event, None]:
        with _Doing(self, blocks=False):
            executor = QueueExecutor(*self.listeners)
            task = asyncio.create_task(self.on(executor))
            task.add_done_callback(executor.end)
            try:
                while event := await executor.queue.get():
                    yield event
                    executor.queue.task_done()
            except BaseException:
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)
                raise
            await task


class _Call(BaseJob[R]):
    def __init__(self, call: Callable[[], Coroutine[Any, Any, R]]) -> None:
        self._call = call

    async def on(self, executor: Executor) -> R:
        return await self._call()


def as_job(fn: Callable[P, Coroutine[Any, Any, R]]) -> Callable[P, BaseJob[R]]:
    """Decorates an async method that advances no run, so that the forms can be made from it too."""

    @functools.wraps(fn)
    def build(*args: P.args, **kwargs: P.kwargs) -> BaseJob[R]:
        return _Call(functools.partial(fn, *args, **kwargs))

    return build


class _Doing:
    """Calls a job's `begin` and `end`. `contextmanager` would fail on an exception that is frozen."""

    def __init__(self, job: BaseJob[Any], blocks: bool) -> None:
        self._job = job
        self._blocks = blocks

    def __enter__(self) -> None:
        self._job.begin(self._blocks)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._job.end(error)


def blocking(build: Callable[P, BaseJob[R]]) -> Callable[P, R]:
    """The sync form of a verb. It has the docstring of `build`, and its name without the underscore."""

    def form(*args: P.args, **kwargs: P.kwargs) -> R:
        return build(*args, **kwargs).wait()

    described = _described(form, build, _verb(build), build.__doc__)
    # Python names a function by this when it is given wrong arguments.
    inspect.unwrap(build).__qualname__ = described.__qualname__
    return described


def awaitable(
    build: Callable[P, BaseJob[R]], name: str = ""
) -> Callable[P, Coroutine[Any, Any, R]]:
    """The async form of a verb, such as `aresume`."""

    async def form(*args: P.args, **kwargs: P.kwargs) -> R:
        return await build(*args, **kwargs).await_()

    verb = _verb(build)
    return _described(form, build, name or f"a{verb}", f"The async twin of `{verb}`.")


def streaming(build: Callable[P, BaseJob[R]], name: str = "") -> Callable[P, Stream[R]]:
    """The stream form of a verb, such as `stream_resume`."""

    def form(*args: P.args, **kwargs: P.kwargs) -> Stream[R]:
        return build(*args, **kwargs).stream()

    verb = _verb(build)
    doc = (
        f"Like `{verb}`, but yield the events, `Progress` included. The stream's `run` is the run."
    )
    return _described(form, build, name or f"stream_{verb}", doc, "Stream[{}]")


def astreaming(build: Callable[P, BaseJob[R]], name: str = "") -> Callable[P, AsyncStream[R]]:
    """The async stream form of a verb, such as `astream_resume`."""

    def form(*args: P.args, **kwargs: P.kwargs) -> AsyncStream[R]:
        return build(*args, **kwargs).astream()

    name = name or f"astream_{_verb(build)}"
    return _described(form, build, name, f"The async twin of `{name[1:]}`.", "AsyncStream[{}]")


def _verb(build: Callable[..., Any]) -> str:
    return build.__name__.removeprefix("_")


def _described(
    form: F, build: Callable[..., Any], name: str, doc: str | None, returns: str = "{}"
) -> F:
    """`form` as `help()` is to show it: with the parameters of `build`, and its own name and result."""
    functools.update_wrapper(form, build)
    form.__name__, form.__doc__ = name, doc
    form.__qualname__ = ".".join([*build.__qualname__.split(".")[:-1], name])
    signature = inspect.signature(build)
    result = returns.format(re.sub(r"^BaseJob\[(.*)\]$", r"\1", signature.return_annotation))
    form.__annotations__ = build.__annotations__ | {"return": result}
    vars(form)["__signature__"] = signature.replace(return_annotation=result)
    return form

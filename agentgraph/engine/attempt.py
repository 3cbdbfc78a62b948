"""One try of one node: the bookkeeping behind its `ctx`."""

from __future__ import annotations

import asyncio
import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from agentgraph.engine.forms import digest_of
from agentgraph.engine.nesting import restore, running_node
from agentgraph.engine.signals import Halt, Pause, Signal, Stop
from agentgraph.engine.trail import Trail, label_of
from agentgraph.errors import GraphError, StateError
from agentgraph.journal.events import Aside, Stored
from agentgraph.journal.steps import Scope, Step

if TYPE_CHECKING:
    from agentgraph.engine.loop import Execution

T = TypeVar("T")


class Attempt:
    """Makes sure that a node can neither swallow a signal nor leave work running behind it."""

    def __init__(self, execution: Execution, scope: Scope, step: Step, deps: Any) -> None:
        self.execution = execution
        self.scope = scope
        self.step = step
        self.deps = deps
        self.waiting: list[str] = []
        self.gathers = 0
        self.closed = False
        self._trail = Trail(step.activity)
        self._task = asyncio.current_task()
        self._callers_error = sys.exception()
        self._keys: set[tuple[str, str]] = set()
        self._unstarted: dict[str, Coroutine[Any, Any, Any]] = {}
        self._running: dict[asyncio.Future[None], asyncio.Task[Any] | None] = {}
        self._paused_tasks: set[asyncio.Task[Any] | None] = set()
        self._raised: list[tuple[str, Exception]] = []
        self._unhandled: set[str] = set()

    def add(self, event: Stored) -> None:
        """Add an event to this graph's part of the journal."""
        event.scope = self.scope.number
        self.execution.writer.add(event)

    def identify(self, *parts: Any) -> str:
        """A name for something in this visit that is the same whenever the visit runs again."""
        place = [list(call) for call in self.scope.address]
        return digest_of(self.execution.writer.run_id, place, self.step.index, *parts)

    def misuse(self, problem: str) -> NoReturn:
        """End the run over a mistake in the node's code."""
        self.execution.halt(Halt(GraphError(f"{self.step.node} {problem}")))

    def guarded(self, prepare: Callable[[], T]) -> T:
        """Run the engine's own checks, whose errors are mistakes that no handler should hide."""
        try:
            return prepare()
        except (GraphError, StateError) as error:
            raise Halt(error) from None

    def begin(
        self, kind: str, key: str, work: Callable[[], Awaitable[T]]
    ) -> Coroutine[Any, Any, T]:
        """Reserve `key`, and give the coroutine that does `work` under it."""
        if not isinstance(key, str) or not key:
            self.misuse(
                f"calls ctx.{kind} with the key {key!r}. Give a name as the first argument."
            )
        if (kind, key) in self._keys:
            self.misuse(
                f"uses the key {key!r} twice in one visit. Give each ctx.{kind} its own, "
                f'such as f"{key}:{{i}}".'
            )
        self._keys.add((kind, key))
        label = label_of(kind, key)
        self._trail.reach(label)
        self._unstarted[label] = coroutine = self._scope(label, key, work)
        return coroutine

    async def _scope(self, label: str, key: str, work: Callable[[], Awaitable[T]]) -> T:
        self._unstarted.pop(label, None)
        if self.closed:
            raise asyncio.CancelledError(f"{label} began after {self.step.node} had ended")
        self.execution.check()
        task = asyncio.current_task()
        if task in self._paused_tasks:
            raise Pause(self.waiting)
        self._unhandled.clear()
        done = asyncio.get_running_loop().create_future()
        self._running[done] = task
        token = running_node.set(None)
        try:
            return await work()
        except Pause as pause:
            self.pause(pause.waiting)
        except (Halt, Stop) as signal:
            self.execution.halt(signal)
        except Exception as error:
            self._raised.append((key, error))
            self._unhandled.add(key)
            raise
        finally:
            restore(token)
            del self._running[done]
            done.set_result(None)

    def aside(self) -> Aside:
        """Why the call now being made might come at another point, or not at all, the next time."""
        if sys.exception() is not self._callers_error:
            return "error"
        return "branch" if self._is_in_branch() else None

    def _is_in_branch(self) -> bool:
        return bool(self.gathers) or asyncio.current_task() is not self._task

    def passed_over(self, key: str | None = None, answers_only: bool = False) -> str | None:
        """What the node did earlier in this visit, and should have come to before anything new.

        Branches that run side by side have no such order.
        """
        return None if self._is_in_branch() else self._trail.passed_over(key, answers_only)

    def pause(self, waiting: list[str]) -> NoReturn:
        """Stop the present branch of the node until these questions are answered."""
        if waiting is not self.waiting:
            self.waiting += waiting
        self._paused_tasks.add(asyncio.current_task())
        raise Pause(self.waiting)

    def enter_branch(self) -> None:
        """Let this task go on with the next branch of a gather, though the last one paused."""
        self._paused_tasks.discard(asyncio.current_task())

    def is_paused_here(self) -> bool:
        """Whether this task already met an open question."""
        return asyncio.current_task() in self._paused_tasks

    async def run(self, body: Awaitable[T]) -> T:
        """Await the node. Whatever it does, it ends with nothing of its own still running."""
        token = running_node.set(self)
        try:
            try:
                result = await body
            except BaseExceptionGroup as group:
                _, errors = group.split(Signal)
                if errors is None:
                    self.execution.check()
                    raise Pause(self.waiting) from None
                raise (group if isinstance(group, Exception) else errors) from None
            finally:
                restore(token)
        except (Exception, Signal):
            await self._close()
            self.execution.check()
            raise
        except BaseException:
            await self._close(cancel=True)
            raise
        forgotten = await self._close()
        self.execution.check()
        if self.waiting:
            raise Pause(self.waiting)
        if forgotten:
            self.misuse(f"never awaited {forgotten[0]}. Put `await` before it.")
        if unread := self._trail.unread_answer(self.step.node):
            raise Halt(unread)
        return result

    async def _close(self, cancel: bool = False) -> list[str]:
        self.closed = True
        try:
            if self._running and not cancel:
                await asyncio.wait(list(self._running))
        finally:
            for task in self._running.values():
                if task:
                    task.cancel()
            if self._running:
                await asyncio.wait(list(self._running))
            forgotten = [
                label
                for label, coroutine in self._unstarted.items()
                if inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED
            ]
            for label in forgotten:
                self._unstarted[label].close()
        return forgotten

    def blame(self, error: Exception, others: list[BaseException]) -> None:
        """Count the errors of a gather's other branches as causes of the one that it raises."""
        causes = {id(cause) for other in others for cause in _causes(other, set())}
        self._raised += [(key, error) for key, raised in self._raised if id(raised) in causes]

    def culprits(self, error: BaseException) -> list[str]:
        """The keys that may run again after `error`: its causes, and failures that nothing followed.

        One whose error the node handled by doing something else stays failed. Otherwise a payment
        that failed over to a second bank could go through at both.
        """
        causes = {id(cause) for cause in _causes(error, set())}
        return [
            key for key, raised in self._raised if id(raised) in causes or key in self._unhandled
        ]


def _causes(error: BaseException | None, seen: set[int]) -> list[BaseException]:
    if error is None or id(error) in seen:
        return []
    seen.add(id(error))
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return [
        error,
        *(cause for link in (error.__cause__, *members) for cause in _causes(link, seen)),
    ]

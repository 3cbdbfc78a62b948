"""One try of one node: its keys, its tasks and its branches."""

import asyncio
import inspect
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from traceback import walk_tb
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

from agentgraph.engine.branches import (
    TURNS_TO_SETTLE,
    Contender,
    ResultOrder,
    contenders,
    current_contender,
    moving,
)
from agentgraph.engine.digests import digest_of
from agentgraph.engine.nesting import Place, inside
from agentgraph.engine.session import Session
from agentgraph.engine.signals import Halt, Lost, Pause, Signal, Stop
from agentgraph.errors import GraphError, StateError
from agentgraph.journal.events import Aside, Stored
from agentgraph.journal.rules import recorded_calls
from agentgraph.journal.steps import Activity, Scope, Step, label_of
from agentgraph.state.codec import Codec
from agentgraph.support.context_vars import restore

T = TypeVar("T")
Task = asyncio.Task[Any] | None
# The index of each branch of `ctx.gather` that the present code is in, from the node down.
_branch: ContextVar[tuple[int, ...]] = ContextVar("branch", default=())
_LEAST_PATIENCE, _MOST_PATIENCE = 0.25, 10.0
_TASK_DEPTH = 3  # how deep the node's own tasks are taken to nest
_WAITS = ("ask", "sleep", "receive")


class _Begun(NamedTuple, Generic[T]):
    """A call of `ctx`, such as `kind` "effect", and whether it was made in an exception's handler."""

    kind: str
    key: str
    label: str
    work: Callable[[Aside], Awaitable[T]]
    is_handling: bool


class Attempt:
    """Makes sure that a node can neither swallow a signal nor leave work running behind it.

    If it `is_rehearsal`, the node runs once more, and that attempt is given this one as its
    `rehearsal`. The node also runs once more if it `has_stale_key`, to take a new idempotency key.
    """

    def __init__(
        self, session: Session, scope: Scope, step: Step, deps: Any, rehearsal: "Attempt | None"
    ) -> None:
        self.session = session
        self.scope = scope
        self.step = step
        self.deps = deps
        self.waiting: list[str] = []
        self.awaited: dict[str, Codec] = {}  # the type of each event that it is waiting for
        self._has_held = False
        self.has_stale_key = False
        session.issued_keys.pop(scope.number, None)
        self.ahead = (
            recorded_calls(step.activity) if len(session.record.events) > step.events else {}
        )
        self._rehearsed = rehearsal is not None
        self._emitted: Counter[tuple[int, ...]] | None = Counter() if self.ahead else None
        if rehearsal:
            self.ahead = {
                label: own for label, own in self.ahead.items() if label in rehearsal.ahead
            }
            self._emitted = rehearsal._emitted
        self._order: ResultOrder | None = None
        recorded = session.hooks.recorded(scope, step)
        if recorded.has_branches:
            self._order = ResultOrder(recorded, self.patience())
        self._caught_up: asyncio.Event | None = None
        self._closed = False
        self._lost: list[asyncio.Future[Any]] = []  # what the calls of losing branches await
        self._own_tasks: set[Task] = {asyncio.current_task()}
        self._workers: dict[Task, int] = {}  # the gathers that each is running branches for
        self._callers: dict[Task, Task] = {}  # of each sheltered task
        self._paused_tasks: set[Task] = set()
        self._paused_branches: set[tuple[int, ...]] = set()
        self._callers_error = sys.exception()
        self._keys: set[str] = set()
        self._repeats: dict[str, int] = {}
        self._receivers: dict[str, Task] = {}
        self._unstarted: dict[str, Coroutine[Any, Any, Any]] = {}
        self._labels: dict[object, list[str]] = {}  # of the calls behind each coroutine's result
        self._running: dict[asyncio.Future[Any], Task] = {}
        self._raised: list[tuple[str, Exception, Task]] = []
        self._unhandled: set[str] = set()

    @property
    def is_rehearsal(self) -> bool:
        """Whether it held a branch back, and no pause kept it from showing what the node comes to."""
        return self._has_held and not (self.waiting and self.ahead)

    def add(self, event: Stored) -> None:
        """Add an event to this graph's part of the journal."""
        event.scope = self.scope.number
        self.session.add(event)

    def identify(self, *parts: Any) -> str:
        """A name for something in this visit that is the same whenever the visit runs again."""
        place = [list(call) for call in self.scope.address]
        run = self.session.run_id + (self.session.record.start.nonce or "")
        return digest_of(run, place, self.step.index, *parts)

    def misuse(self, problem: str) -> NoReturn:
        """End the run over a mistake in the node's code."""
        self.session.halt(Halt(GraphError(f"{self.step.node} {problem}")))

    def guarded(self, prepare: Callable[[], T]) -> T:
        """Run the engine's own checks, whose errors are mistakes that no handler should hide."""
        try:
            return prepare()
        except (GraphError, StateError) as error:
            raise Halt(error) from None

    async def run(self, body: Awaitable[T]) -> T:
        """Await the node. Whatever it does, it ends with nothing of its own still running."""
        token = _branch.set(())
        try:
            try:
                result = await body
            except BaseExceptionGroup as group:
                raise self.unwrapped(group) from None
            finally:
                restore(_branch, token)
        except (Exception, Signal) as raised:
            await self._close()
            self._refuse_wait_for(raised)
            self.session.check()
            raise
        except BaseException:
            await self._close(cancel=True)
            raise
        forgotten = await self._close()
        self.session.check()
        if self.waiting or self._has_held or self.has_stale_key:
            raise Pause(self.waiting)
        if forgotten:
            self.misuse(f"never awaited {forgotten[0]}. Put `await` before it.")
        return result

    def unwrapped(self, error: BaseException) -> BaseException:
        """What a TaskGroup raised, without signals. The attempt and the session remember those."""
        self._refuse_wait_for(error)
        if isinstance(error, Exception) or not isinstance(error, BaseExceptionGroup):
            return error
        return error.split(Signal)[1] or Pause(self.waiting)

    def _refuse_wait_for(self, error: BaseException) -> None:
        """A pause ends `asyncio.wait_for` at once, so its timeout would never be a deadline."""
        for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
            self._refuse_wait_for(member)
        if isinstance(error, Pause) and (wait := error.wait):
            frames = walk_tb(error.__traceback__)
            if any(frame.f_code is asyncio.wait_for.__code__ for frame, _ in frames):
                with suppress(Halt):  # the session raises it again at its next check
                    self.misuse(
                        f"has {wait} inside asyncio.wait_for, whose timeout does not outlast a "
                        "pause. Give the wait a timeout=, or use ctx.race with ctx.sleep."
                    )

    def _refuse_asyncio_wait(self, label: str) -> None:
        """`asyncio.wait` takes a task that has paused for one that has finished."""
        for task in self._own_tasks:
            awaited: Any = task and task.get_coro()
            while inspect.iscoroutine(awaited):
                if awaited.cr_code is asyncio.wait.__code__ and not self._closed:
                    self.misuse(
                        f"has {label} in a task under asyncio.wait, which cannot outlast a pause. "
                        "Use ctx.race for the first of several waits, or ctx.gather for all."
                    )
                awaited = awaited.cr_await

    async def _close(self, cancel: bool = False) -> list[str]:
        self._closed = True
        for standing in self._lost:
            standing.cancel()
        if self._order:
            self._order.stop_waiting()
        if self._caught_up:
            self._caught_up.set()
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
            self._labels.clear()
        return forgotten

    def next_key(self, name: str) -> str:
        """The key of the next `receive` or `race` of `name`. Each branch and handler counts its own."""
        place = [
            *map(str, _branch.get()),
            *["error"] * (sys.exception() is not self._callers_error),
        ]
        series, task = f"{name} #{'.'.join([*place, ''])}", asyncio.current_task()
        if task not in self._own_tasks and self._receivers.setdefault(series, task) is not task:
            self.misuse(f"waits for {name!r} in two tasks, which could swap. Use ctx.gather.")
        count = self._repeats[series] = self._repeats.get(series, 0) + 1
        return f"{series}{count}" if place or count > 1 else name

    def begin(
        self, kind: str, key: str, work: Callable[[Aside], Awaitable[T]]
    ) -> Coroutine[Any, Any, T]:
        """Reserve `key`, and give the coroutine that does `work` under it."""
        if not isinstance(key, str) or not key:
            self.misuse(
                f"calls ctx.{kind} with the key {key!r}. Give a name as the first argument."
            )
        if (label := label_of(kind, key)) in self._keys:
            self.misuse(
                f"uses the key {key!r} twice in one visit. Give each ctx.{kind} its own, "
                f'such as f"{key}:{{i}}".'
            )
        self._keys.add(label)
        self.ahead.pop(label, None)
        if self._caught_up and not self.ahead:
            self._caught_up.set()
        is_handling = sys.exception() is not self._callers_error
        coroutine = self._start(_Begun(kind, key, label, work, is_handling))
        self._unstarted[label], self._labels[coroutine] = coroutine, [label]
        return coroutine

    def is_behind(self) -> bool:
        """Whether the node has yet to come to some call that it made before in this visit."""
        marks = self.step.activity.marks()
        return any(mark.expected and label not in self._keys for label, _, mark in marks)

    def check(self, label: str) -> None:
        """Raise if the run must stop, or if the call `label` is in a branch that has lost a race."""
        self.session.check()
        if racing := contenders(self.session):
            self._check_races([c for c in racing if not c.may_begin], label)

    def _check_races(self, racing: list[Contender], label: str) -> None:
        if any(c.has_lost and (c.attempt is not self or label not in c.may_use) for c in racing):
            raise Lost

    async def _start(self, call: _Begun[T]) -> T:
        if asyncio.current_task() not in self._own_tasks:
            self.count_branches(0)
        if not (self._order or self.session.has_branches):
            return await self._perform(call)
        try:
            return await self._among_branches(call)
        except Lost:
            # It stands until its race cancels it. An error would have a TaskGroup cut off the rest.
            self._lost.append(standing := asyncio.Future[T]())
            return await standing

    async def _among_branches(self, call: _Begun[T]) -> T:
        """Make a call unless its branch has lost a race, and hand its outcome over in its turn."""
        kind, label = call.kind, call.label
        racing = contenders(self.session)
        if cancelled := [contender for contender in racing if contender.is_cancelled]:
            task = asyncio.current_task()
            if task and task.cancelling():  # it is cleaning up, as in a `finally`
                if kind in (*_WAITS, "race"):
                    self.misuse(
                        f"comes to {label} in a branch that has lost a race. Wait after the race."
                    )
                current_contender.set(cancelled[-1].outer)
                racing = contenders(self.session)
        own = [contender for contender in racing if contender.attempt is self]
        self._unstarted.pop(label, None)
        for contender in own:
            contender.calls[label] = False
        # A race's own branches may have used results before this one lost.
        if racing and kind != "race":
            self._check_races([c for c in racing if kind in _WAITS or not c.may_begin], label)
        try:
            result = await self._perform(call)
        except Exception:
            await self._deliver(label, racing, own)
            raise
        except BaseException:
            if self._order:
                self._order.cancel(label)
            raise
        await self._deliver(label, racing, own)
        return result

    async def _deliver(self, label: str, racing: list[Contender], own: list[Contender]) -> None:
        """Return when the node is to get the outcome of a call."""
        if self._order:
            # Each gather or task that ends with this call takes some turns to hand its result on.
            is_own = asyncio.current_task() in self._own_tasks
            depth = len(_branch.get()[1:]) + (0 if is_own else _TASK_DEPTH)
            if turn := self._order.turn(label, TURNS_TO_SETTLE * depth):
                with moving(racing):
                    await turn
        if racing:
            self._check_races(racing, label)
        for contender in own:
            contender.calls[label] = True
            contender.may_use.discard(label)
            contender.changed.set()

    async def _perform(self, call: _Begun[T]) -> T:
        """Make a call unless its task has paused. One in a task of the node's own is sheltered."""
        kind, key, label, work, is_handling = call
        self._unstarted.pop(label, None)
        task = asyncio.current_task()
        if task in self._paused_tasks or (
            self._paused_branches
            and any(_branch.get()[: len(b)] == b for b in self._paused_branches)
        ):
            raise Pause(self.waiting)
        if self._closed:
            raise asyncio.CancelledError(f"{label} began after {self.step.node} had ended")
        self.session.check()
        self._unhandled.clear()
        is_own = task in self._own_tasks
        aside: Aside = "task" if not is_own else "branch" if _branch.get() else None
        tracked = self._track(kind, key, work, "error" if is_handling else aside, task)
        if is_own:
            self._running[done := asyncio.get_running_loop().create_future()] = task
            try:
                return await tracked
            finally:
                del self._running[done]
                done.set_result(None)
        # A TaskGroup cancels the rest when one task pauses or fails, which would leave them in doubt.
        sheltered = asyncio.ensure_future(tracked)
        self._running[sheltered], self._callers[sheltered] = sheltered, task
        sheltered.add_done_callback(self._running.pop)
        try:
            return await asyncio.shield(sheltered)
        except asyncio.CancelledError:
            sheltered.add_done_callback(lambda done: done.cancelled() or done.exception())
            if not self._is_unwinding():
                sheltered.cancel()
                await asyncio.wait([sheltered])
            raise

    async def _track(
        self, kind: str, key: str, work: Callable[[Aside], Awaitable[T]], aside: Aside, caller: Task
    ) -> T:
        # The branches of a race are the node's own code, which runs again.
        session = self.session
        place = Place(self.step.node, session, self.scope.address, is_journaled=kind != "race")
        token = inside.set(place)
        try:
            return await work(aside)
        except Pause as pause:
            wait = label_of(kind, key) if kind in (*_WAITS, "race") else None
            if wait and caller not in self._own_tasks:
                self._refuse_asyncio_wait(wait)
            self._pause(pause.waiting, caller, wait)
        except (Halt, Stop) as signal:
            self.session.halt(signal)
        except Exception as error:
            self._raised.append((key, error, caller))
            self._unhandled.add(key)
            raise
        except BaseException:
            place.is_cut_off = True
            raise
        finally:
            if self._order and caller and caller not in self._own_tasks and not caller.cancelling():
                self._order.reserve(label_of(kind, key))
            place.is_running = False
            if session.model_calls:
                session.add_model_calls(place, self.scope.number, key if kind == "effect" else None)
            restore(inside, token)

    def _is_unwinding(self) -> bool:
        """Whether a pause, or the error of some call, is on its way out of the node."""
        return bool(self._paused_tasks) or any(
            task is not None
            and (
                task.done() and not task.cancelled() and task.exception() is not None
                if task not in self._own_tasks
                else key in self._unhandled
            )
            for key, _, task in self._raised
        )

    def _pause(self, waiting: list[str], task: Task, wait: str | None) -> NoReturn:
        if waiting is not self.waiting:
            self.waiting += waiting
        self._paused_tasks.add(task)
        if self.waiting and task not in self._own_tasks and not self._workers.get(task):
            self._paused_branches.add(_branch.get())  # any task there may be awaiting this one
        raise Pause(self.waiting, wait)

    def forget_withdrawn(self) -> None:
        """Stop waiting for the questions of branches that have lost a race."""
        questions = self.session.record.questions
        self.waiting[:] = [id for id in self.waiting if not questions[id].lost_race]

    async def wait_for_recorded_calls(self) -> None:
        """Hold new work back while other branches may yet come to the calls that are `ahead`.

        A branch of `ctx.gather` gives way, and the node runs once more.
        """
        if self._rehearsed:
            return
        caller = self._callers.get(asyncio.current_task())
        if not self._workers.get(caller):  # or else its gather does the waiting
            await self._wait_for_tasks(caller is not None)
        if self.ahead and (self._closed or _branch.get()):
            self._has_held = True
            raise Pause([])

    async def _wait_for_tasks(self, is_in_one: bool) -> None:
        """Give the node's own tasks some time to come to the calls that are `ahead`."""
        marks = self.step.activity.marks()
        if (
            self.ahead
            and not self._closed
            and (is_in_one or any(m.aside == "task" for *_, m in marks))
        ):
            self._caught_up = self._caught_up or asyncio.Event()
            with suppress(TimeoutError):
                async with asyncio.timeout(self.patience()):
                    await self._caught_up.wait()

    def patience(self) -> float:
        """Nobody can tell when tasks are stuck, so they get twice the time that the visit has taken."""
        taken = self.session.hooks.now() - self.step.started
        return min(_LEAST_PATIENCE + 2 * taken, _MOST_PATIENCE)

    def emit_place(self) -> str | None:
        """Which of the node's own emits this is. One inside an effect does not come again with the node."""
        if (place := inside.get()) and place.is_journaled:
            return None
        series = "".join(f"{index}." for index in _branch.get())
        count = self._repeats[series] = self._repeats.get(series, 0) + 1
        return f"{series}{count}"

    def is_echo(self) -> bool:
        """Whether the rehearsal already emitted what the node's own code emits now."""
        if self._emitted is None or ((place := inside.get()) and place.is_journaled):
            return False
        self._emitted[_branch.get()] += -1 if self._rehearsed else 1
        return self._rehearsed and self._emitted[_branch.get()] >= 0

    def count_branches(self, change: int) -> None:
        """Count the branches that begin to work or, with a negative number, that stop."""
        self.session.has_branches = True
        self._order = self._order or ResultOrder(Activity(), self.patience())
        self._order.count_branches(change)

    @contextmanager
    def in_branch(self, caller: Task, index: int) -> Iterator[None]:
        """Have the present task run a branch of the gather or race that `caller` awaits."""
        task = asyncio.current_task()
        if caller in self._own_tasks:
            self._own_tasks.add(task)
        self._workers[task] = self._workers.get(task, 0) + 1
        token = _branch.set((*_branch.get(), index))
        try:
            yield
        finally:
            restore(_branch, token)
            self._workers[task] -= 1
            self._paused_tasks.discard(task)

    def gather(
        self, branches: Sequence[Awaitable[Any]], limit: int | None
    ) -> Coroutine[Any, Any, list[Any]]:
        """The results in order.

        A branch that pauses stops no other. After one fails, those under way finish and no more begin.
        """
        labels = [
            label
            for branch in filter(inspect.iscoroutine, branches)
            for label in self._labels.get(branch, ())
        ]
        coroutine = self._gather(branches, limit, labels)
        self._labels[coroutine] = labels
        return coroutine

    async def _gather(
        self, branches: Sequence[Awaitable[Any]], limit: int | None, labels: list[str]
    ) -> list[Any]:
        results: list[Any] = [None] * len(branches)
        errors: dict[int, BaseException] = {}
        queue = iter(self.session.hooks.branch_order(len(branches)))
        caller, pause = asyncio.current_task(), None
        workers = at_work = min(limit or len(branches), len(branches))

        async def work(drain: bool) -> None:
            nonlocal pause, at_work
            try:
                for index in queue:
                    try:
                        with self.in_branch(caller, index):
                            results[index] = await branches[index]
                    except (Exception, Signal, BaseExceptionGroup) as raised:
                        if isinstance(error := self.unwrapped(raised), Pause):
                            pause = pause if pause and pause.wait else error
                        else:
                            errors[index] = error
                    if errors or not drain:
                        return
            finally:
                if at_work := at_work - 1:  # the last one hands over to the caller
                    self.count_branches(-1)

        try:
            if caller in self._paused_tasks:
                raise Pause(self.waiting)
            if workers == 1:
                await work(drain=True)
            elif workers:
                self.count_branches(workers - 1)
                async with asyncio.TaskGroup() as group:
                    for _ in range(workers):
                        group.create_task(work(drain=workers < len(branches)))
        except asyncio.CancelledError:
            self._leave_unused(labels)
            raise
        finally:
            for index in queue:
                if isinstance(unbegun := branches[index], Coroutine):
                    unbegun.close()
        self.session.check()
        if errors:
            first, *others = (errors[index] for index in sorted(errors))
            if isinstance(first, Exception):  # the errors of the other branches count as its causes
                self._raised += [(key, first, caller) for key in self._keys_that_raised(others)]
            raise first
        if pause:
            self._leave_unused(labels)
            if self._has_held and caller not in self._own_tasks and not self._workers.get(caller):
                await self._wait_for_tasks(is_in_one=True)
            self._pause([], caller, pause.wait)
        return results

    def _leave_unused(self, labels: list[str]) -> None:
        """Tell races that the results of these calls went into a gather that did not hand them on."""
        for contender in contenders(self.session):
            if contender.attempt is self:
                contender.calls |= dict.fromkeys(contender.calls.keys() & labels, False)

    @property
    def has_failed_branch(self) -> bool:
        """Whether an error may have kept other branches from their calls."""
        return bool(self._raised and (self._workers or self._callers))

    def culprits(self, error: BaseException) -> list[str]:
        """The keys that may run again after `error`: its causes, and failures that nothing followed.

        One whose error the node handled by doing something else stays failed. Otherwise a payment
        that failed over to a second bank could go through at both.
        """
        return sorted({*self._keys_that_raised([error]), *self._unhandled})

    def _keys_that_raised(self, errors: list[BaseException]) -> list[str]:
        """The keys of the calls that raised these errors, or their causes."""
        pending, seen = list(errors), set()
        for error in pending:
            if id(error) not in seen:
                seen.add(id(error))
                pending += error.exceptions if isinstance(error, BaseExceptionGroup) else ()
                pending += [] if error.__cause__ is None else [error.__cause__]
        return [key for key, raised, _ in self._raised if id(raised) in seen]

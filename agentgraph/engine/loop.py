"""The step loop."""

import inspect
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NoReturn

from agentgraph.engine.hooks import Hooks
from agentgraph.engine.nesting import running_node
from agentgraph.engine.session import Writer
from agentgraph.engine.signals import Halt, Pause, Signal, Stop, Suspend
from agentgraph.engine.visit import Visit
from agentgraph.errors import StepLimitError
from agentgraph.graph.nodes import is_async
from agentgraph.graph.plan import Plan
from agentgraph.graph.shape import Shape
from agentgraph.journal.events import RunStopped, StepFinished
from agentgraph.journal.failure import Failure
from agentgraph.journal.steps import Scope
from agentgraph.stores.base import UnreachableError
from agentgraph.support.secrets import known_secrets, secrets_in_environment

# Called with every finished step in this process. Edge coverage listens here.
step_observers: list[Callable[[Plan, StepFinished], None]] = []


class Execution:
    """One owner's turn with a run: from its start or resumption until it stops."""

    def __init__(self, writer: Writer, hooks: Hooks) -> None:
        self.writer = writer
        self.hooks = hooks
        self.starter = running_node.get()
        self.shapes: dict[int, tuple[int, Shape]] = {}
        self.latest_arguments: dict[str, dict[str, Any]] = {}
        self._halted: Signal | None = None

    async def run(self, plan: Plan, state: Any, deps: Any) -> None:
        """Advance the run until it stops, and journal how. Raises the error of one that fails."""
        error: Exception | None = None
        stopped: RunStopped | None
        try:
            try:
                await self.writer.flush()
                await self.advance(plan, self.writer.record.top, state, deps)
                stopped = RunStopped(status="done")
            except Pause as pause:
                stopped = RunStopped(status="paused", waiting=list(dict.fromkeys(pause.waiting)))
            except Suspend:
                stopped = None
            except Stop:
                stopped = RunStopped(status="cancelled")
            except (Halt, Exception) as raised:
                error = raised.error if isinstance(raised, Halt) else raised
                stopped = RunStopped(status="failed", error=Failure.of(error))
                if isinstance(raised, Halt) and raised.waiting:
                    stopped = RunStopped(status="paused", waiting=raised.waiting)
                elif isinstance(raised, Halt) and isinstance(error, UnreachableError):
                    stopped = None
            if stopped:
                self.writer.add(stopped)
            try:
                await self.writer.flush(sync=True)
            except Halt as halt:
                error = halt.error if error is None else error
        except BaseException as interruption:
            await self.writer.abandon(interruption)
            raise
        if error is not None:
            raise error

    async def advance(self, plan: Plan, scope: Scope, state: Any, deps: Any) -> None:
        """Take steps until `scope` reaches END."""
        writer, hooks = self.writer, self.hooks
        error = scope.arrived_by.rebuild() if scope.arrived_by else None
        while step := scope.current:
            self.check()
            hooks.entering(scope, step)
            if step.index >= writer.record.max_steps:
                raise StepLimitError(
                    f"Run {writer.run_id} reached max_steps={writer.record.max_steps} before "
                    f"{step.node}. Look for a loop that never ends, or raise max_steps."
                )
            visit = Visit(self, plan, scope, step, state, deps, error)
            edge, error = await visit.run()
            state = visit.state
            event = StepFinished(
                scope=scope.number,
                node=step.node,
                edge=edge.label,
                target=edge.target,
                patch=visit.patch,
                error=None if error is None else Failure.of(error),
            )
            writer.add(event)
            await writer.flush()
            hooks.left(scope, step)
            for observer in step_observers:
                observer(plan, event)
            await writer.executor.between_steps()

    def halt(self, signal: Signal) -> NoReturn:
        """Raise `signal`, and again at every later check, in case the node swallows it."""
        self._halted = self._halted or signal
        raise self._halted

    def check(self) -> None:
        """Raise if the run must stop."""
        if self._halted or self.writer.cancel_requested:
            self.halt(Stop())

    def still_waiting(self) -> list[str]:
        """The questions that the run was paused on, and that have no answer yet."""
        return [
            id for id in self.writer.waited_for if not self.writer.record.questions[id].answered
        ]

    @property
    def secrets(self) -> list[str]:
        """The keys to keep out of the journal. A model registers its own only as it is first used."""
        return known_secrets(self._environment)

    @cached_property
    def _environment(self) -> set[str]:
        return secrets_in_environment()

    async def invoke(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a sync or async function, without blocking a shared loop."""
        if is_async(fn):
            return await fn(*args, **kwargs)
        return await self.settle(await self.writer.executor.call(partial(fn, *args, **kwargs)))

    @staticmethod
    async def settle(value: Any) -> Any:
        """`value`, awaited if it can be."""
        return await value if inspect.isawaitable(value) else value

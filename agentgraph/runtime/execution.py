"""The step loop."""

import inspect
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NoReturn

from agentgraph.errors import StepLimitError
from agentgraph.graph.nodes import is_async
from agentgraph.graph.plan import Plan
from agentgraph.graph.shape import Shape
from agentgraph.journal.events import RunStopped, StepFinished
from agentgraph.journal.failure import Failure
from agentgraph.journal.steps import Track
from agentgraph.redaction import known_secrets, secrets_in_environment
from agentgraph.runtime.nesting import running_node
from agentgraph.runtime.signals import Halt, Pause, Signal, Stop, Suspend
from agentgraph.runtime.visit import Visit
from agentgraph.runtime.world import World
from agentgraph.runtime.writer import Writer
from agentgraph.stores.base import UnreachableError

# Called with every finished step in this process. Edge coverage listens here.
step_observers: list[Callable[[Plan, StepFinished], None]] = []


class Execution:
    """One owner's turn with a run: from its start or resumption until it stops."""

    def __init__(self, writer: Writer, world: World) -> None:
        self.writer = writer
        self.world = world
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

    async def advance(self, plan: Plan, track: Track, state: Any, deps: Any) -> None:
        """Take steps until `track` reaches END."""
        writer, world = self.writer, self.world
        error = track.arrived_by.rebuild() if track.arrived_by else None
        while step := track.current:
            self.check()
            world.entering(track, step)
            if step.index >= writer.record.max_steps:
                raise StepLimitError(
                    f"Run {writer.run_id} reached max_steps={writer.record.max_steps} before "
                    f"{step.node}. Look for a loop that never ends, or raise max_steps."
                )
            visit = Visit(self, plan, track, step, state, deps, error)
            edge, error = await visit.run()
            state = visit.state
            event = StepFinished(
                scope=track.scope,
                node=step.node,
                edge=edge.label,
                target=edge.target,
                patch=visit.patch,
                error=None if error is None else Failure.of(error),
            )
            writer.add(event)
            await writer.flush()
            world.left(track, step)
            for observer in step_observers:
                observer(plan, event)
            await writer.host.between_steps()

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
        return await self.settle(await self.writer.host.call(partial(fn, *args, **kwargs)))

    @staticmethod
    async def settle(value: Any) -> Any:
        """`value`, awaited if it can be."""
        return await value if inspect.isawaitable(value) else value

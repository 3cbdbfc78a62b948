"""A run while one caller owns it: its writes to the store, its stop flag and its hooks."""

from __future__ import annotations

from asyncio import CancelledError, Future, get_running_loop, shield
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cached_property, partial
from time import monotonic
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from agentgraph.engine.executors import Executor
from agentgraph.engine.hooks import NO_HOOKS, Hooks, confinement
from agentgraph.engine.nesting import Place, inside
from agentgraph.engine.progress import KEEP_PROGRESS, ProgressWriter
from agentgraph.engine.signals import Halt, Signal, Stop
from agentgraph.errors import AgentGraphError, EffectError, FatalError
from agentgraph.graph.shape import Shape
from agentgraph.journal.events import (
    Emitted,
    Event,
    RunStarted,
    RunStopped,
    Stored,
    TokensUsed,
    encode,
)
from agentgraph.journal.failure import Failure
from agentgraph.journal.fold import Cached, Inheritance, Record
from agentgraph.journal.steps import Address, Effect, known
from agentgraph.journal.storage import Encoder
from agentgraph.journal.usage import Charge, Spent, Usage
from agentgraph.stores.base import Backend
from agentgraph.stores.last_turns import keep_turn
from agentgraph.stores.loading import load_mail, load_recent
from agentgraph.stores.writing import Writer, create
from agentgraph.support.context_vars import restore
from agentgraph.support.functions import awaited, is_async
from agentgraph.support.makers import ManagedDeps
from agentgraph.support.retrying import with_retries
from agentgraph.support.secrets import known_secrets, secrets_in_environment

if TYPE_CHECKING:
    from tenacity import BaseRetrying

T = TypeVar("T")
_LOOK_SECONDS = 0.08  # between two looks for a cancel of the run around this one


class Session:
    """`add` applies an event to the record at once; `flush` stores and publishes what was added."""

    record: Record
    writer: Writer

    def __init__(
        self, backend: Backend, executor: Executor, run_id: str, hooks: Hooks = NO_HOOKS
    ) -> None:
        self.backend = backend
        self.durable = backend.durable
        self.executor = executor
        self.run_id = run_id
        self.hooks = hooks if hooks.is_backtest else confinement() or hooks
        place = inside.get()
        self.starter = place if place and place.holds(executor) else None  # in another run
        self.is_cut_off = False  # whether it is stopping because that run is
        self._last_look = 0.0, 0  # at that run: the time, and `Writer.requests`

        # How the run was opened.
        self.for_workers = False  # whether a run that it creates is left to them
        self.is_private = False  # whether the run is new, and was given no store and no key
        self.has_created = False
        self.has_owned = False  # or else it only reads
        self.was_queued = False  # whether a worker found it running, and not asked to stop
        self.waited_for: list[str] = []  # the questions that it stood at
        self.managed: ManagedDeps | None = None  # the deps of the run's own graph, if they are such

        # What this process knows beyond the journal.
        self.model_calls: dict[Place, list[tuple[Usage, Charge]]] = {}  # that are no effects
        self.shapes: dict[int, tuple[int, Shape]] = {}  # by id, with the first scope to have it
        self.latest_arguments: dict[str, dict[str, Any]] = {}  # by series
        self.objects: dict[Effect, tuple[object, ...]] = {}  # see `rules.Objects`
        self.issued_keys: dict[int, dict[str, str]] = {}  # of each scope's attempt, by name
        self.muted: set[int] = set()  # the scopes whose progress goes to nobody
        self.has_branches = False

        self.progress: ProgressWriter | None = None
        self._last_flush: Future[None] | None = None
        self._halted: Signal | None = None
        self._encoder = Encoder()
        self._published = 0

    async def create(self, start: RunStarted, inherited: Inheritance) -> None:
        """Begin a new run."""
        start.run_id, start.at = self.run_id, self.hooks.now()
        line, record, backend = encode(start), Record(start, inherited), self.backend

        def own() -> None:
            self.writer = Writer(backend, record, create(backend, record, line, self.for_workers))
            self.record, self.has_owned, self.has_created = record, not self.for_workers, True

        await self.use_store(own)

    async def claim(self, token: int | None = None) -> None:
        """Take over a stored run, and only then read it. `token` is that of a claim already made."""

        def claim() -> None:
            backend = self.backend
            held = backend.claim(self.run_id) if token is None else token
            try:
                record = load_recent(backend, self.run_id)
                self.record, self.writer = record, Writer(backend, record, held)
                self.has_owned = True
            except BaseException:
                with suppress(AgentGraphError):
                    backend.release(self.run_id, held)
                raise
            if record.cached:
                self.latest_arguments = dict(record.cached.arguments)
            self._published, self.waited_for = len(record.events), list(record.waiting)
            self._encoder = Encoder(known(record.events))

        await self.use_store(claim)

    def keep_turn(self, state: Any) -> None:
        """If the run is a turn, keep it and its `state` for whoever in this process goes on from here."""
        if self.record.start.turn and not self.record.is_in_line:
            self.record.cached = Cached(state, self.latest_arguments)
            keep_turn(self.backend, self.record)

    async def let_rest(self) -> None:
        """Save the run's status, so that workers stop treating it as due."""
        if self.has_owned and self.record.waiting:
            await self.use_store(self.store_now)

    async def load(self, run_id: str) -> Record:
        """Read another run from the same store, from its snapshot on."""
        return await self.use_store(lambda: load_recent(self.backend, run_id))

    async def collect_mail(self, only_fresh: bool = False) -> None:
        """Journal the events that were sent to the run since it last looked.

        If `only_fresh` ones matter, which came after it went on, a recent commit tells if there are any.
        """
        if only_fresh and self.durable and not (self.writer.may_have_mail or self.writer.is_due):
            return
        for event in await self.use_store(partial(load_mail, self.backend, self.record)):
            if event.number > self.record.mailbox.count:  # another branch may have looked too
                self.add(event)

    def add(self, event: Stored) -> None:
        """Append `event` to the run's record. The next `flush` stores it."""
        if self.progress and self.progress.pending and type(event) is not Emitted:
            self._add_progress()
        record = self.record
        event.run_id, event.seq, event.at = self.run_id, len(record.events), self.hooks.now()
        self.writer.lines.append(self._encoder.encode(event))
        record.apply(event)

    def add_model_calls(self, place: Place, scope: int, key: str | None = None) -> None:
        """Journal the model calls that were made at `place`, within any effect `key`."""
        for usage, charge in self.model_calls.pop(place, ()):
            self.add(TokensUsed(scope=scope, key=key, usage=usage, charge=charge))

    @property
    def usage(self) -> Usage:
        """The tokens used so far."""
        return sum((usage for usage, _ in self._unjournaled_calls(())), self.record.usage)

    def spent(self, address: Address) -> Spent:
        """What the graph at `address` has spent so far, with its children."""
        spent = self.record.spent(address)
        for call in self._unjournaled_calls(address):
            spent = spent.plus(*call)
        return spent

    def _unjournaled_calls(self, address: Address) -> list[tuple[Usage, Charge]]:
        places = list(self.model_calls.items())  # other threads add to it
        return [c for at, calls in places if at.address[: len(address)] == address for c in calls]

    def replaced_run(self, name: str, arguments: dict[str, Any]) -> str | None:
        """The id of a run that this one takes the place of, if that made this irreversible call."""
        state = self.record.top.state
        return self.managed.replaced_run(state, name, arguments) if self.managed else None

    def keep_progress(self, has_loop: bool) -> None:
        """From now on, journal what nodes emit, if the run's tags ask for that."""
        if has_loop and KEEP_PROGRESS in self.record.start.tags:
            self.progress = ProgressWriter(self._store_progress)

    def _add_progress(self) -> None:
        for event in self.progress.take(self.secrets) if self.progress else ():
            self.add(event)

    async def _store_progress(self) -> None:
        if self.record.status == "running":
            self._add_progress()
            await self.flush()

    async def flush(self, sync: bool = False) -> None:
        """Store what was added; with `sync`, so that it survives a power cut."""
        writer = self.writer
        if sync:
            writer.sync_wanted = len(self.record.events)
        try:
            if not self.durable:
                writer.store()
            elif self.has_branches:
                await self._store_in_order()
            elif sync or writer.lines:
                writer.mark()
                await self.executor.wait_for_store(writer.store_marked)
            if self.executor.listeners:
                self._publish()
            if self.starter and self.record.status == "running" and (sync or self._is_look_due()):
                await self._look_at_starter()
        except Exception as error:
            raise Halt(error) from None

    async def flush_soon(self) -> None:
        """Store what was added within 100 ms. It is for work that a crash may make the run repeat.

        Branches go on in order, so none passes another's commit. Listeners hear only of what is
        stored, so only a served run, whose events reach them in batches anyway, lets them wait.
        """
        may_wait = self.durable and (self.progress or not self.executor.listeners)
        if (
            may_wait
            and (not self._last_flush or self._last_flush.done())
            and not (self.writer.is_due or (self.starter and self._is_look_due()))
        ):
            self.writer.defer()
            if self.progress:
                self.progress.store_later()
        else:
            await self.flush()

    async def _store_in_order(self) -> None:
        """Store, and return after all who called earlier, so that branches go on in the journal's order."""
        earlier, mine = self._last_flush, get_running_loop().create_future()
        self._last_flush = mine
        try:
            self.writer.mark()
            await self.executor.wait_for_store(self.writer.store_marked)
            if earlier and not earlier.done():
                await shield(earlier)
        finally:
            mine.set_result(None)

    def halt(self, signal: Signal) -> NoReturn:
        """Raise `signal`, and again at every later check, in case the node swallows it."""
        self._halted = self._halted or signal
        raise self._halted

    def check(self) -> None:
        """Raise if the run must stop."""
        if self._halted or self.writer.cancel_requested:
            self.halt(Stop())

    async def is_cancelled(self) -> bool:
        """Ask the store whether the run must stop, as each write does anyway."""
        await self._look_at_starter()
        return self.is_cut_off or await self.use_store(self.read_own_cancel)

    def read_own_cancel(self) -> bool:
        """Whether the store has a cancel for this very run. It blocks."""
        if self.backend.is_asked_to_cancel(self.run_id):
            self.writer.cancel_requested = True
        return self.writer.cancel_requested

    def read_cancel(self) -> bool:
        """Whether this run, or any that it is nested in, was cancelled. It blocks."""
        return self.read_own_cancel() or bool(self.starter and self.starter.is_cancelled())

    def _is_look_due(self) -> bool:
        at, requests = self._last_look
        return monotonic() - at >= _LOOK_SECONDS or requests != Writer.requests

    async def _look_at_starter(self) -> None:
        """Stop at the next check if the run around this one was cancelled. No commit tells of that."""
        self._last_look = monotonic(), Writer.requests
        if self.starter is not None and await self.executor.wait_for_store(
            self.starter.is_cancelled
        ):
            self.is_cut_off, self._halted = True, self._halted or Stop()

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
        return await awaited(await self.executor.call(partial(fn, *args, **kwargs)))

    async def retry(
        self,
        policy: BaseRetrying,
        attempt: Callable[[], Awaitable[T]],
        on_retry: Callable[[Exception], Awaitable[None]],
        spent: int,
    ) -> T:
        """Run `attempt` under a user's retry policy. A call that a person gave up is not retried."""
        return await with_retries(
            policy,
            attempt,
            may_retry=lambda error: not isinstance(error, EffectError | FatalError),
            on_retry=on_retry,
            sleep=self.hooks.sleep,
            invoke=self.invoke,
            spent=spent,
        )

    def publish(self, event: Event) -> None:
        """Pass `event` to the listeners. A run that one of them starts does not count as nested."""
        token = inside.set(None)
        try:
            self.executor.publish(event)
        finally:
            restore(inside, token)

    async def abandon(self, interruption: BaseException) -> None:
        """Store the run as cancelled after an interruption, such as Ctrl-C, at any line."""

        def stop() -> None:
            self.writer.store()
            self.record = self.writer.record = load_recent(self.backend, self.run_id)
            if self.record.status == "running":
                self.add(RunStopped(status="cancelled", error=Failure.of(interruption)))
                self.store_now()

        # If the store fails too, the run counts as crashed and the interruption is what matters.
        with suppress(AgentGraphError):
            await self.wind_up(stop, interruption)
            self._publish()

    async def release_after(self, error: BaseException | None) -> None:
        """Give up the run after `error`, if any, without waiting where that error forbids it."""
        if self.has_owned and not self.writer.has_let_go:
            await self.wind_up(self.writer.release, error)

    async def wind_up(self, fn: Callable[[], None], error: BaseException | None) -> None:
        """Make a call to the store after `error`, without waiting where that error forbids it."""
        if isinstance(error, Exception | CancelledError | None):
            await self.use_store(fn)
        else:  # Ctrl-C, or a coroutine that is being closed, which may not wait
            fn()

    def store_now(self) -> None:
        """Store what was added so that it survives a power cut, blocking the caller."""
        self.writer.sync_wanted = len(self.record.events)
        self.writer.store()

    def release(self) -> None:
        """Give up the run, however it ended."""
        if self.has_owned:
            self.writer.release()

    async def use_store(self, fn: Callable[[], T]) -> T:
        """Make a call to the store without blocking a shared loop."""
        return await self.executor.wait_for_store(fn) if self.durable else fn()

    def _publish(self) -> None:
        events, writer = self.record.events, self.writer
        while self._published < writer.stored:
            self._published += 1
            self.publish(events[self._published - 1])

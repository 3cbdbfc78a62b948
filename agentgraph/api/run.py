"""A run as its journal tells it, and the store that gives runs. Neither needs a user's code."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from decimal import Decimal
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from agentgraph.api.journals import Journals
from agentgraph.engine.session import Session
from agentgraph.errors import ConflictError, StoreError
from agentgraph.executors.sync import InlineExecutor
from agentgraph.journal.events import Parent, RunStopped, Status, Stored
from agentgraph.journal.failure import Failure
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Effect, Question, Step
from agentgraph.journal.texts import Encoder
from agentgraph.journal.usage import Usage
from agentgraph.state.codec import Codec
from agentgraph.stores.base import Backend
from agentgraph.stores.files import read_journal
from agentgraph.stores.labels import labels_of, position_of
from agentgraph.stores.loading import load_record
from agentgraph.stores.memory import MemoryBackend
from agentgraph.support.extras import how_to_install

if TYPE_CHECKING:
    from agentgraph.view import Picture

S_co = TypeVar("S_co", covariant=True)


class NodePath(list[str]):
    """A list of node names that knows its run, so that a failed assertion can show the steps."""

    record: Record


class Run(Generic[S_co]):
    """A run's status, state, steps and questions. `record` is the fold that they are read from.

    It `is_new` if the call that gave it also started it, as the first with its key does.
    """

    def __init__(
        self, record: Record, store: Store, codec: Codec | None = None, is_new: bool = False
    ) -> None:
        self.record = record
        self.store = store
        self.codec = codec
        self.is_new = is_new
        self._decoded: tuple[int, Any] = (0, None)

    @property
    def _shown(self) -> Record:
        self.record.is_shown = True
        return self.record

    @property
    def id(self) -> str:
        """What `resume`, `recover` and `store.load` know it by."""
        return self.record.id

    @property
    def status(self) -> Status:
        """`running`, `paused`, `waiting`, `done`, `failed` or `cancelled`."""
        return self.record.status

    @property
    def state(self) -> S_co:
        """The state after the last finished step. From `store.load`, it is a dict of JSON."""
        if self._decoded[0] != len(self.record.events):
            self._decoded = len(self.record.events), self.state_before(-1)
        return self._decoded[1]  # type: ignore[no-any-return]

    def state_before(self, step: int) -> S_co:
        """The state that `steps[step]` was given."""
        top = self.record.top
        index = range(len(top.steps) + 1)[step]
        if self.codec is None:
            return top.state_before(index)  # type: ignore[return-value]
        if index == len(top.steps):
            return self.codec.decode(top.state, top.details)  # type: ignore[no-any-return]
        return self.codec.decode(top.state_before(index), top.details_before(index))  # type: ignore[no-any-return]

    @property
    def steps(self) -> list[Step]:
        """The finished steps."""
        return list(self._shown.top.steps)

    @property
    def path(self) -> list[str]:
        """The names of the nodes of `steps`."""
        path = NodePath(step.node for step in self.record.top.steps)
        path.record = self.record
        return path

    @property
    def current(self) -> Step | None:
        """The step that the run paused, failed or stopped in. None once it is done."""
        return self._shown.top.current

    @property
    def questions(self) -> list[Question]:
        """The questions that a paused run waits for."""
        return [question for question in self._shown.waits if question.is_for_a_person]

    @property
    def waits(self) -> list[Question]:
        """All that it waits for: people, timers and events."""
        return self._shown.waits

    @property
    def wakes_at(self) -> float | None:
        """The Unix time of the first deadline that it waits for."""
        return self.record.wakes_at

    @property
    def key(self) -> str | None:
        """The key that it was started with."""
        return self.record.start.key

    @property
    def thread(self) -> str | None:
        """The thread that it is a turn of."""
        return self.record.start.turn.thread if self.record.start.turn else None

    @property
    def tags(self) -> dict[str, str]:
        """The tags that it was started with."""
        return dict(self.record.start.tags)

    @property
    def in_doubt(self) -> list[Effect]:
        """The irreversible effects that may or may not have taken place, even once it is done."""
        return [e for step in self._shown.top.every_step() for e in step.effects if e.in_doubt]

    @property
    def passed_over(self) -> list[tuple[str, str]]:
        """The name of each event that had the wrong shape for its node, and what was wrong."""
        return [(name, reason) for (name, _), reason in self.record.mailbox.rejected.items()]

    @property
    def usage(self) -> Usage:
        """The tokens of all its model calls, children included."""
        return self.record.usage

    @property
    def usage_by_model(self) -> dict[str, Usage]:
        """`usage`, by the name of the model that answered."""
        return dict(self.record.bill.by_model)

    @property
    def cost(self) -> Decimal | None:
        """What `usage` cost in US dollars, or None if a model's price is not known."""
        return self.record.bill.cost

    @property
    def error(self) -> Failure | None:
        """What failed or interrupted it."""
        return self.record.error

    @property
    def parent(self) -> Parent | None:
        """The run that it follows or was forked from."""
        return self.record.start.parent

    @property
    def events(self) -> list[Stored]:
        """Its journal."""
        return list(self._shown.events)

    def draw(self, path: str | PathLike[str] | None = None) -> Picture:
        """The graph with this run's path on it, saved if there is a `path`, by its suffix.

        With `.html` that is a self-contained page that steps through the run.
        """
        from agentgraph.view import draw_run

        return draw_run(self.record, path, standings=self._standings())

    def _standings(self) -> dict[str, str]:
        with suppress(StoreError):  # a run stays readable once its store is closed
            if self.status == "running":
                return {self.id: self.store.info(self.id).standing}
        return {}

    def _repr_svg_(self) -> str:
        return self.draw().svg

    def _repr_html_(self) -> str:
        from agentgraph.view.page import notebook_frame

        return notebook_frame(self.record, self._standings())

    if not TYPE_CHECKING:  # so that type checkers still find a misspelt name

        def __getattr__(self, name: str) -> Any:
            if name == "output" and not hasattr(type(self), name):
                raise AttributeError("Only an agent's run has an output. Read run.state.")
            return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        where = f" at {self.current.node}" if self.current else ""
        return f"<Run {self.id} {self.status}{where}, {len(self.record.top.steps)} steps>"


RunRef = str | Run[Any]


class Store(Journals):
    """A place for runs. Get one from `open_store`."""

    def load(self, id: str) -> Run[dict[str, Any]]:
        """A run, with its state as JSON. `graph.load` gives the typed state."""
        return Run(load_record(self.backend, id), self)

    def cancel(
        self, id: str, *, for_good: bool = False, at_rest: bool = False
    ) -> Run[dict[str, Any]]:
        """Cancel a run. One that is being advanced stops before its next effect or step.

        With `for_good`, one that has no owner can never be recovered. If it failed, it stays failed.
        With `at_rest`, one that is being advanced is left alone, and that is a `ConflictError`.
        """
        session = Session(self.backend, executor := InlineExecutor(), id)
        try:
            if at_rest:
                executor.run(session.claim())
            while not at_rest and not self._claim_or_ask_to_cancel(session, executor):
                if self.info(id).owned:
                    return self.load(id)
            record = session.record
            if record.status == "done":
                raise ConflictError(f"Run {id} is done, so there is nothing to cancel.")
            if not record.is_closed and (for_good or record.status != "cancelled"):
                has_failed = for_good and record.status == "failed"
                error = record.error if has_failed else None
                session.add(
                    RunStopped(
                        status="failed" if has_failed else "cancelled",
                        error=error,
                        for_good=for_good,
                    )
                )
                session.store_now()
            return Run(record, self)
        finally:
            session.release()

    def _claim_or_ask_to_cancel(self, session: Session, executor: InlineExecutor) -> bool:
        try:
            executor.run(session.claim())
        except ConflictError:
            self.backend.request_cancel(session.run_id)
            return False
        return True

    def import_run(self, path: str | PathLike[str]) -> Run[dict[str, Any]]:
        """Add the run in an exported file."""
        record = read_journal(Path(path))
        lines, position = list(map(Encoder().encode, record.events)), position_of(record)
        token = self.backend.create(
            record.id, record.start.shape.name, None, lines, position, labels_of(record)
        )
        self.backend.release(record.id, token)
        return Run(record, self)


def open_store(location: str | PathLike[str] = ":memory:") -> Store:
    """Open the store in a SQLite file or at a `postgresql://` URL, making it if need be.

    `:memory:` gives a new store that lasts as long as this process.
    """
    location = os.fspath(location)
    if location == ":memory:":
        return Store(MemoryBackend())
    if location.startswith(("postgresql://", "postgres://")):
        return Store(_postgres_backend(location))
    if scheme := re.match(r"[a-z][a-z0-9+]+://", location, re.IGNORECASE):
        raise StoreError(
            f"There is no store for {scheme.group()} URLs. "
            "Give the path of a file, or a postgresql:// URL."
        )
    from agentgraph.stores.sqlite import SqliteBackend

    return Store(SqliteBackend(Path(location)))


def _postgres_backend(url: str) -> Backend:
    try:
        from agentgraph.stores.postgres import PostgresBackend
    except ImportError:
        raise StoreError(
            f"A PostgreSQL store needs the postgres extra. {how_to_install('postgres')}"
        ) from None
    return PostgresBackend(url)


def load_run(path: str | PathLike[str]) -> Run[dict[str, Any]]:
    """The run in an exported file, in a store of its own in memory."""
    return open_store().import_run(path)

"""A run, as its journal tells it."""

from __future__ import annotations

from os import PathLike
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from agentgraph.journal.events import Parent, Status, Stored
from agentgraph.journal.failure import Failure
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Question, Step
from agentgraph.journal.usage import Usage
from agentgraph.state.codec import Codec
from agentgraph.state.values import clone

if TYPE_CHECKING:
    from agentgraph.api.store import Store
    from agentgraph.view import Picture

S_co = TypeVar("S_co", covariant=True)


class NodePath(list[str]):
    """A list of node names that knows its run, so that a failed assertion can show the steps."""

    record: Record


class Run(Generic[S_co]):
    """A run's status, state, steps and questions. `record` is the fold that they are read from."""

    def __init__(self, record: Record, store: Store, codec: Codec | None = None) -> None:
        self.record = record
        self.store = store
        self._codec = codec
        self._decoded: tuple[int, Any] = (0, None)

    @property
    def id(self) -> str:
        """What `resume`, `recover` and `store.load` know it by."""
        return self.record.id

    @property
    def status(self) -> Status:
        """`running`, `paused`, `done`, `failed` or `cancelled`."""
        return self.record.status

    @property
    def state(self) -> S_co:
        """The state after the last finished step. From `store.load`, it is a dict of JSON."""
        if self._decoded[0] != len(self.record.events):
            self._decoded = len(self.record.events), self._decode(self.record.top.state)
        return self._decoded[1]  # type: ignore[no-any-return]

    def state_before(self, step: int) -> S_co:
        """The state that `steps[step]` was given."""
        return self._decode(self.record.top.state_before(range(len(self.steps) + 1)[step]))  # type: ignore[no-any-return]

    def _decode(self, document: dict[str, Any]) -> Any:
        return self._codec.decode(document) if self._codec else clone(document)

    @property
    def steps(self) -> list[Step]:
        """The finished steps."""
        return list(self.record.top.steps)

    @property
    def path(self) -> list[str]:
        """The names of the nodes of `steps`."""
        path = NodePath(step.node for step in self.record.top.steps)
        path.record = self.record
        return path

    @property
    def current(self) -> Step | None:
        """The step that the run paused, failed or stopped in. None once it is done."""
        return self.record.top.current

    @property
    def questions(self) -> list[Question]:
        """The questions that a paused run waits for."""
        return [self.record.questions[id] for id in self.record.waiting]

    @property
    def usage(self) -> Usage:
        """The tokens of all its model calls, children included."""
        return self.record.usage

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
        return list(self.record.events)

    def draw(self, path: str | PathLike[str] | None = None) -> Picture:
        """The graph with this run's path on it, saved if there is a `path`, by its suffix.

        With `.html` that is a self-contained page that steps through the run.
        """
        from agentgraph.view import draw_run

        return draw_run(self.record, path)

    def _repr_svg_(self) -> str:
        return self.draw().svg

    def _repr_html_(self) -> str:
        from agentgraph.view.page import notebook_frame

        return notebook_frame(self.record)

    if not TYPE_CHECKING:  # so that type checkers still find a misspelt name

        def __getattr__(self, name: str) -> Any:
            if name == "output" and not hasattr(type(self), name):
                raise AttributeError("Only an agent's run has an output. Read run.state.")
            return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        where = f" at {self.current.node}" if self.current else ""
        return f"<Run {self.id} {self.status}{where}, {len(self.record.top.steps)} steps>"

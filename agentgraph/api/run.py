"""A run as its journal tells it. Reading one needs none of a user's code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from os import PathLike
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from agentgraph.errors import StoreError
from agentgraph.journal.events import Parent, Status, Stored
from agentgraph.journal.failure import Failure
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Effect, Question, Step, known
from agentgraph.journal.usage import Usage
from agentgraph.state.codec import Codec

if TYPE_CHECKING:
    from agentgraph.api.store import Store
    from agentgraph.view import Picture
    from agentgraph.view.diagram import Finding

S_co = TypeVar("S_co", covariant=True)


class NodePath(list[str]):
    """A list of node names that knows its run, so that a failed assertion can show the steps."""

    record: Record


class Run(Generic[S_co]):
    """A run's status, state, steps and questions.

    They are read from `recent`, the fold of its events since its snapshot, if it has one. What needs
    older events, such as `steps`, `path` and `events`, loads those from the store when first used.

    It `is_new` if the call that gave it also started it, as the first with its key does.
    """

    def __init__(
        self, record: Record, store: Store, codec: Codec | None = None, is_new: bool = False
    ) -> None:
        self.recent = record
        self.store = store
        self.codec = codec
        self.is_new = is_new
        self._decoded: tuple[int, Any] = (0, None)
        self._whole: Record | None = None
        self._finding: Finding | None = None  # if `explore` found it to be a counterexample

    @property
    def record(self) -> Record:
        """The fold of all its events."""
        recent = self.recent
        if not recent.skipped:
            return recent
        whole, self._whole = self._whole, None  # so that no two threads add to the same one
        whole = whole or self.store._load_skipped(recent)
        for event in recent.events[len(whole.events) :]:
            whole.apply(event)
        for change in recent.previews[len(whole.previews) :]:
            whole.preview(change)
        self._whole = whole
        return whole

    def record_with(self, questions: Iterable[str]) -> Record:
        """`recent` if it has the questions with these ids, and else `record`."""
        return self.recent if all(id in self.recent.questions for id in questions) else self.record

    @property
    def id(self) -> str:
        """What `resume`, `recover` and `store.load` know it by."""
        return self.recent.id

    @property
    def status(self) -> Status:
        """`running`, `paused`, `waiting`, `done`, `failed` or `cancelled`."""
        return self.recent.status

    @property
    def state(self) -> S_co:
        """The state after the last finished step. From `store.load`, it is a dict of JSON."""
        if self._decoded[0] != len(self.recent.events):
            self._decoded = len(self.recent.events), self.state_before(-1)
        return self._decoded[1]  # type: ignore[no-any-return]

    def state_before(self, step: int) -> S_co:
        """The state that `steps[step]` was given."""
        index = range((count := len(self.recent.top.steps)) + 1)[step]
        top = (self.recent if index == count else self.record).top
        if self.codec is None:
            return top.state_before(index)  # type: ignore[return-value]
        if index == len(top.steps):
            return self.codec.decode(top.state, top.details)  # type: ignore[no-any-return]
        return self.codec.decode(top.state_before(index), top.details_before(index))  # type: ignore[no-any-return]

    @property
    def steps(self) -> list[Step]:
        """The finished steps."""
        return list(self.record.top.steps)

    def _steps_newest_first(self) -> Iterator[Step]:
        """The finished steps. Those before the snapshot are loaded only if they are reached."""
        steps = self.recent.top.steps
        at_hand = list(reversed(known(steps)))
        yield from at_hand
        yield from reversed(self.record.top.steps[: len(steps) - len(at_hand)])

    @property
    def path(self) -> list[str]:
        """The names of the nodes of `steps`."""
        path = NodePath(step.node for step in self.record.top.steps)
        path.record = self.record
        return path

    @property
    def current(self) -> Step | None:
        """The step that the run paused, failed or stopped in. None once it is done."""
        return self.recent.top.current

    @property
    def questions(self) -> list[Question]:
        """The questions that a paused run waits for."""
        return [question for question in self.recent.waits if question.is_for_a_person]

    @property
    def waits(self) -> list[Question]:
        """All that it waits for: people, timers and events."""
        return self.recent.waits

    @property
    def wakes_at(self) -> float | None:
        """The Unix time of the first deadline that it waits for."""
        return self.recent.wakes_at

    @property
    def key(self) -> str | None:
        """The key that it was started with."""
        return self.recent.start.key

    @property
    def thread(self) -> str | None:
        """The thread that it is a turn of."""
        return self.recent.start.turn.thread if self.recent.start.turn else None

    @property
    def tags(self) -> dict[str, str]:
        """The tags that it was started with."""
        return dict(self.recent.start.tags)

    @property
    def in_doubt(self) -> list[Effect]:
        """The irreversible effects that may or may not have taken place, even once it is done."""
        return [e for step in self.record.top.every_step() for e in step.effects if e.in_doubt]

    @property
    def passed_over(self) -> list[tuple[str, str]]:
        """The name of each event that had the wrong shape for its node, and what was wrong."""
        return [(name, reason) for (name, _), reason in self.recent.mailbox.rejected.items()]

    @property
    def usage(self) -> Usage:
        """The tokens of all its model calls, children included."""
        return self.recent.usage

    @property
    def usage_by_model(self) -> dict[str, Usage]:
        """`usage`, by the name of the model that answered."""
        return dict(self.recent.bill.by_model)

    @property
    def cost(self) -> Decimal | None:
        """What `usage` cost in US dollars, or None if a model's price is not known."""
        return self.recent.bill.cost

    @property
    def error(self) -> Failure | None:
        """What failed or interrupted it."""
        return self.recent.error

    @property
    def parent(self) -> Parent | None:
        """The run that it follows or was forked from."""
        return self.recent.start.parent

    @property
    def events(self) -> list[Stored]:
        """Its journal."""
        return list(self.record.events)

    def draw(self, path: str | PathLike[str] | None = None) -> Picture:
        """The graph with this run's path on it, saved if there is a `path`, by its suffix.

        With `.html` that is a self-contained page that steps through the run.
        """
        from agentgraph.view import draw_run

        return draw_run(
            self.record,
            path,
            standings=self._standings(),
            backend=self.store.backend,
            finding=self._finding,
        )

    def _standings(self) -> Mapping[str, str]:
        from agentgraph.view.status import standings_of

        with suppress(StoreError):  # a run stays readable once its store is closed
            if self.status == "running" or self.parent:
                return standings_of([self.store.info(self.id)], self.store.backend)
        return {}

    def _repr_svg_(self) -> str:
        return self.draw().svg

    def _repr_html_(self) -> str:
        from agentgraph.view.page import notebook_frame
        from agentgraph.view.turns import saved_page

        return notebook_frame(
            self.id, saved_page(self.record, self._standings(), self.store.backend, self._finding)
        )

    if not TYPE_CHECKING:  # so that type checkers still find a misspelt name

        def __getattr__(self, name: str) -> Any:
            if name == "output" and not hasattr(type(self), name):
                raise AttributeError("Only an agent's run has an output. Read run.state.")
            return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        where = f" at {self.current.node}" if self.current else ""
        return f"<Run {self.id} {self.status}{where}, {len(self.recent.top.steps)} steps>"


RunRef = str | Run[Any]

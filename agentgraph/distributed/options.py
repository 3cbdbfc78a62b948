"""What both kinds of worker are given."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from agentgraph.distributed.schedule import Schedule, checked_schedules
from agentgraph.distributed.subjects import Subject, check_deps, name_of
from agentgraph.errors import GraphError
from agentgraph.journal.events import Listener
from agentgraph.support.functions import checked_listeners

GRACE_SECONDS, SLICE_SECONDS = 25, 60


@dataclass(frozen=True)
class WorkerOptions:
    """A worker's graphs and agents by name, and the options that `Worker` describes."""

    subjects: dict[str, Subject]
    concurrency: int
    schedules: list[Schedule]
    listeners: list[Listener]
    grace: float
    slice_seconds: float

    @classmethod
    def checked(
        cls,
        subjects: Iterable[Subject],
        concurrency: int,
        schedules: Sequence[Schedule],
        *listeners: Listener | None,
        grace: float = GRACE_SECONDS,
        slice_seconds: float = SLICE_SECONDS,
    ) -> "WorkerOptions":
        """Check a user's arguments. A schedule's graph or agent joins the `subjects`."""
        named: dict[str, Subject] = {}
        for subject in subjects:
            if named.setdefault(name := name_of(subject), subject) is not subject:
                raise _same_name(name)
        schedules = checked_schedules(schedules)
        for subject in (schedule.subject for schedule in schedules):
            # The one among the subjects may be the same with its deps bound.
            if named.setdefault(name := name_of(subject), subject).plan.shape != subject.plan.shape:
                raise _same_name(name)
        check_deps(named.values())
        if not named or type(concurrency) is not int or concurrency < 1:
            raise GraphError("A worker needs a graph or an agent, and a concurrency of 1 or more.")
        if min(grace, slice_seconds) < 0:
            raise GraphError("A worker's grace and turn_seconds are seconds, from 0 up.")
        return cls(
            named, concurrency, schedules, checked_listeners(*listeners), grace, slice_seconds
        )


def _same_name(name: str) -> GraphError:
    return GraphError(f"Two targets are called {name}. Give one another name=.")

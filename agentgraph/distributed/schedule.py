"""Runs that start by the clock."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from functools import cached_property
from itertools import takewhile
from math import inf
from typing import Any, NoReturn
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import BaseModel

from agentgraph.api.graph import Graph
from agentgraph.api.store import Store, checked_tags
from agentgraph.distributed.subjects import Subject, log, name_of, submit
from agentgraph.engine.digests import digest_of
from agentgraph.errors import ConflictError, GraphError
from agentgraph.journal.failure import Failure
from agentgraph.stores.base import tick_key
from agentgraph.support.text import checked_name
from agentgraph.support.threads import in_thread

_LOOK_SECONDS, _RETRY_SECONDS = 1, 5
_LONGEST_NAME = 200
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


@dataclass(frozen=True)
class Schedule:
    """Starts a run on `given`, a graph's state or an agent's query, at each tick of `cron`.

    Args:
        cron: Minute, hour, day, month and weekday, as in a crontab, or a name such as "@daily".
            Seconds may come first.
        zone: Whose clock to go by, such as "Europe/Berlin".
        tags: Those of its runs.
        name: Keeps it the same schedule when the other arguments change.
    """

    subject: Subject
    cron: str
    given: Any
    zone: str = "UTC"
    _: KW_ONLY
    tags: Mapping[str, str] = field(default_factory=dict)
    name: str | None = None

    def __post_init__(self) -> None:
        name_of(self.subject)
        checked_tags(self.tags)
        if isinstance(self.subject, Graph):
            self.subject.plan.drafts.adopt(self.given)
        elif not isinstance(self.given, str):
            raise GraphError(f"An agent's query is a string, not a {type(self.given).__name__}.")
        if len(checked_name(self.id, "A schedule's name")) > _LONGEST_NAME:
            raise GraphError(f"Give the schedule a name= of at most {_LONGEST_NAME} characters.")
        try:
            ZoneInfo(self.zone)
        except (LookupError, ValueError, TypeError, OSError):
            raise GraphError(
                f'{self.zone!r} is no time zone. Give a name such as "Europe/Berlin".'
            ) from None
        try:
            next(self.ticks(time.time()))
        except (CronSimError, StopIteration, AttributeError) as error:
            raise GraphError(
                f"{self.cron!r} is no cron expression ({str(error) or 'it never ticks'}). "
                'Give minute, hour, day, month and weekday, as in "0 3 * * *", or a name such as "@daily".'
            ) from None
        fields = self.cron.split()
        if len(fields) > 5 and self.zone != "UTC" and not fields[2].startswith("*"):
            raise GraphError(
                f"With seconds, {self.cron!r} could tick twice or never on the day that the clocks "
                "change. Leave out its first field."
            )

    @property
    def _expression(self) -> str:
        return _NICKNAMES.get(str(self.cron).strip().lower(), self.cron)

    @cached_property
    def id(self) -> str:
        """The name by which a store knows it, which is the same in every process."""
        if self.name is not None:
            return self.name
        given = self.given
        if isinstance(given, BaseModel):  # a default may be the time, or a random id
            given = given.model_dump(exclude_unset=True, warnings=False)
        digest = digest_of(self._expression, self.zone, given, dict(self.tags))
        return f"{name_of(self.subject)}-{digest[:12]}"

    def ticks(self, after: float) -> Iterator[float]:
        """The times of its ticks past the time `after`."""
        ticks = CronSim(self._expression, datetime.fromtimestamp(after, ZoneInfo(self.zone)))
        # In an hour that is repeated, the first may be one from that hour's first pass.
        return (at for tick in ticks if (at := tick.timestamp()) > after)

    def last_tick(self, after: float, until: float) -> float | None:
        """The time of its last tick between two times. A long gap costs little more than a short."""
        span = 1
        while True:
            start = max(after, until - span)
            last = max(takewhile(lambda at: at <= until, self.ticks(start)), default=None)
            if last is not None or start == after:
                return last
            span *= 2


def checked_schedules(schedules: Sequence[Schedule]) -> list[Schedule]:
    """`schedules` as a list, unless one is no `Schedule` or is there twice."""
    if not isinstance(schedules, Sequence) or not all(isinstance(s, Schedule) for s in schedules):
        raise GraphError('schedules is a list, such as [Schedule(graph, "0 3 * * *", state)].')
    ids = [schedule.id for schedule in schedules]
    if len(set(ids)) < len(ids):
        raise GraphError(
            f"The schedule {max(ids, key=ids.count)} is there twice. Give one another name=."
        )
    return list(schedules)


def start_if_due(schedule: Schedule, store: Store) -> tuple[str | None, float]:
    """Store the run of the last tick, if it has had none. Gives its id, and the next tick's time.

    The store notes a tick in the transaction that adds its run, and refuses that tick ever after.
    """
    now, run_id = time.time(), None
    tick = schedule.last_tick(store.backend.last_tick(schedule.id, now), now)
    if tick is not None:
        options = {"key": tick_key(schedule.id, tick), "tags": schedule.tags}
        with suppress(ConflictError):  # another worker was first
            run_id = submit(schedule.subject, schedule.given, store, options)
    return run_id, next(schedule.ticks(now), inf)


async def keep_schedule(
    schedule: Schedule, store: Store, started: Callable[[str], Awaitable[object]]
) -> NoReturn:
    """Start a run at each tick, and pass its id to `started`, until cancelled."""
    while True:
        try:
            run_id, due = await in_thread(start_if_due, schedule, store)
            if run_id:
                await started(run_id)
        except Exception as error:
            log.warning("The schedule %s will be tried again: %s", schedule.id, Failure.of(error))
            due = time.time() + _RETRY_SECONDS
        # A sleep does not notice when the clock is set, or the machine is suspended.
        while (seconds := due - time.time()) > 0:
            await asyncio.sleep(min(seconds, _LOOK_SECONDS))

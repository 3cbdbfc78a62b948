"""When each thing happened. The fold keeps only how long a step and an effect's last try took."""

from collections import Counter, defaultdict
from typing import Any

from agentgraph.journal import events as ev
from agentgraph.journal.fold import Record

Place = tuple[int, int]  # a scope's number and a step's index


class Timing:
    """Times in seconds since the run began. An interval that has not ended has None for its end."""

    def __init__(self, record: Record) -> None:
        self._start = record.start.at
        self.begins: dict[Place, float] = {(0, 0): 0.0}
        self.last_events: dict[Place, int] = {}
        self.failures: defaultdict[Place, list[float]] = defaultdict(list)
        # By place, key and digest: each try's start, its end, and whether it raised.
        self.tries: defaultdict[tuple[int, int, str, str], list[list[Any]]] = defaultdict(list)
        self.stops: list[list[Any]] = []  # when the run stopped, when it went on, and its status
        self._indexes = Counter[int]()
        before: ev.Stored = record.start
        for event in record.events:
            self._take(event, before)
            before = before if isinstance(event, ev.EventReceived | ev.QuestionAnswered) else event

    def since_start(self, at: float) -> float:
        """A time of the journal's."""
        return round(at - self._start, 5)

    def _take(self, event: ev.Stored, before: ev.Stored) -> None:
        place, at = (event.scope, self._indexes[event.scope]), self.since_start(event.at)
        self.last_events[place] = event.seq
        if type(event) is ev.StepFinished:
            self._indexes[event.scope] += 1
            self.begins[event.scope, place[1] + 1] = at
            return
        match event:
            case ev.ChildStarted():
                self.begins[event.child, 0] = at
            case ev.AttemptFailed():
                self.failures[place].append(at)
            case ev.EffectStarted():
                self.tries[*place, event.key, event.digest].append([at, None, False])
            case ev.EffectFinished() | ev.EffectFailed():
                has_raised = isinstance(event, ev.EffectFailed) and event.error is not None
                self.tries[*place, event.key, event.digest][-1][1:] = at, has_raised
            case ev.RunStopped() if not self._is_stopped:
                self.stops.append([at, None, event.status])
            case ev.RunResumed() if self._is_stopped:
                self.stops[-1][1] = at
            case ev.RunResumed():
                self.stops.append([self.since_start(before.at), at, "crashed"])

    @property
    def _is_stopped(self) -> bool:
        return bool(self.stops) and self.stops[-1][1] is None

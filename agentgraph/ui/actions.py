"""What people have asked for, and what has come of it. Those for one run take turns."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from agentgraph.errors import AgentGraphError, ConflictError, StoreError
from agentgraph.journal.failure import Failure

_MOST_KEPT = 1000


@dataclass(slots=True)
class Action:
    """`work` gives the id of the run once that is going. Two with one `claim` cannot both wait."""

    number: int
    work: Callable[[], str] = field(repr=False)
    claim: str | None
    run: str | None = None
    error: str | None = None


class Actions:
    """A queue for each name, with a thread for as long as it has work."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._numbers = count(1)
        self._queues: dict[str, deque[Action]] = {}
        self._kept: dict[int, Action] = {}

    def add(self, queue: str, work: Callable[[], str], claim: str | None = None) -> int:
        """Have `work` done after all that is in `queue`, and give its number at once."""
        with self._lock:
            waiting = self._queues.setdefault(queue, deque())
            if claim and any(other.claim == claim for other in waiting):
                raise ConflictError("This has been sent already, and is on its way to the run.")
            waiting.append(action := Action(next(self._numbers), work, claim))
            self._kept[action.number] = action
            self._kept.pop(action.number - _MOST_KEPT, None)
            if len(waiting) == 1:
                threading.Thread(target=self._work_off, args=[queue], daemon=True).start()
        return action.number

    def get(self, number: int) -> Action:
        """The action with this number."""
        if (action := self._kept.get(number)) is None:
            raise StoreError("The server no longer knows of this request. Look at the run.")
        return action

    def _work_off(self, queue: str) -> None:
        waiting = self._queues[queue]
        while True:
            action, run, problem = waiting[0], None, None
            try:
                run = action.work()
            except Exception as error:
                problem = str(error if isinstance(error, AgentGraphError) else Failure.of(error))
            with self._lock:
                action.run, action.error = run, problem
                waiting.popleft()
                if not waiting:
                    del self._queues[queue]
                    return

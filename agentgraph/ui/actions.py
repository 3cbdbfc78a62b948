"""What people have asked for, and what has come of it."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from itertools import count

from agentgraph.errors import ConflictError, StoreError

_MOST_KEPT = 1000
Outcome = Future[dict[str, str]]
"""Comes to hold the id of the `run` once that is going, or else a `refusal`."""


class Actions:
    """Only their outcomes are kept here, so a server that stops loses no request."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._numbers = count(1)
        self._claims: set[Hashable] = set()
        self._kept: dict[int, Outcome] = {}

    def add(self, begin: Callable[[], Outcome], claim: Hashable = None) -> int:
        """Begin an action and give its number. Two with one `claim` cannot both be under way."""
        with self._lock:
            number = next(self._numbers)
            if (claim := claim or number) in self._claims:
                raise ConflictError("This has been sent already, and is on its way to the run.")
            self._claims.add(claim)
        try:
            outcome = self._kept[number] = begin()
        except BaseException:
            self._claims.remove(claim)
            raise
        outcome.add_done_callback(lambda _: self._claims.remove(claim))
        self._kept.pop(number - _MOST_KEPT, None)
        return number

    def get(self, number: int) -> Outcome:
        """The outcome of the action with this number."""
        if (outcome := self._kept.get(number)) is None:
            raise StoreError("The server no longer knows of this request. Look at the run.")
        return outcome

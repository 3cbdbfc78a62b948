"""Carrying out what people ask for on the pages, so that stopping the server loses none of it.

An action is stored for workers at once, or else handed to a process that runs this file. That
gives the user's code its own working folder, today's modules and a fresh conversation. It has no
terminal to prompt on, and it outlives the server. It reads one job from stdin, and writes one line
to stdout: the id of the `run` once that is going, or else a `refusal`.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Hashable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from math import inf
from typing import Any, TextIO

from agentgraph import (
    AgentGraphError,
    ConflictError,
    Failure,
    Run,
    RunInfo,
    Store,
    StoreError,
    open_store,
)
from agentgraph.distributed import Client
from agentgraph.support.secrets import redact
from agentgraph.support.text import visible
from agentgraph.targets.actions import (
    Action,
    Answer,
    BusyError,
    Fork,
    NoWorkersError,
    Recover,
    Send,
    Wait,
    goes_to_workers,
    run_to_change,
)
from agentgraph.targets.target import NoCodeError, Origin, target_in_its_folder
from agentgraph.ui.rerun_prompt import RerunPrompt
from agentgraph.view.status import is_overdue

Json = dict[str, Any]
Outcome = Future[dict[str, str]]

_MOST_KEPT = 1000
_NAME_THE_CODE = "name its code: agentgraph ui file.py:name"
_ADD_WORKERS = f"Add --workers to leave it to workers, or {_NAME_THE_CODE}"
_REACH_WORKERS = (
    "To reach them, start agentgraph ui with --workers, or with --temporal ADDRESS if they use "
    "Temporal."
)
_JUST_BEHIND = "Another was just ahead of this request, so this one was dropped."
_SILENCE = "The run's code exited as it was loaded. See the server's terminal."


class Cancel:
    """A request to cancel a run. It is no `Action`, since it needs neither code nor workers."""


@dataclass(frozen=True)
class Wake(Wait):
    """Go on with a run whose deadline has passed or whose event has come, until it stops again."""

    needs_code = True
    timeout: float | None = 0

    def check(self, run: Run[Any], info: RunInfo) -> None:
        """The run must be overdue."""
        if not is_overdue(info):
            raise ConflictError(f"Run {info.id} is {info.standing}, and is not overdue.")


_ACTIONS = {cls.__name__: cls for cls in (Answer, Send, Recover, Wake, Fork, RerunPrompt)}


class Actor:
    """Starts actions on the runs of the store at `location`, and keeps their outcomes by number.

    `targets` has the code, by graph name, for runs that have none on record.
    """

    def __init__(
        self, store: Store, location: str, targets: Mapping[str, str], workers: Client | None = None
    ) -> None:
        self._store = store
        self._location = location
        self._targets = targets
        self._workers = workers
        self._lock = threading.Lock()
        self._numbers = count(1)
        self._under_way: set[Hashable] = set()
        self._outcomes: dict[int, Outcome] = {}
        self._by_key: dict[Hashable, int] = {}

    def obstacle(self, action: type[Action], info: RunInfo) -> str | None:
        """Why this server cannot do that kind of action to a run, if it cannot."""
        try:
            self._workers_for(action, info)
        except ConflictError as error:
            return str(error)
        return None

    def start(self, id: str, action: Action | Cancel, key: str | None = None) -> Json:
        """Refuse an action, or start it and give the number by which the page asks how it went.

        A request that comes again with the same `key` gets the first one's number, and does nothing.
        """
        info, outcome = run_to_change(self._store, id), Outcome()
        with self._lock:
            number = next(self._numbers)
            first = self._by_key.setdefault((info.id, type(action).__name__, key or number), number)
            if first != number:
                return {"action": first}
            self._outcomes[number] = outcome
            if len(self._outcomes) > _MOST_KEPT:
                del self._outcomes[self._by_key.pop(next(iter(self._by_key)))]
        try:
            self._begin(action, info, outcome)
        except Exception as error:
            outcome.set_result({"refusal": _text_of(error)})
            raise
        return {"action": number}

    def progress(self, number: int) -> Json:
        """How an action went: it has a `run` once that is going, or else a `refusal`."""
        if (outcome := self._outcomes.get(number)) is None:
            raise StoreError("The server no longer knows of this request. Look at the run.")
        return {"run": None, "refusal": None} | (outcome.result() if outcome.done() else {})

    def _begin(self, action: Action | Cancel, info: RunInfo, outcome: Outcome) -> None:
        if isinstance(action, Cancel):
            outcome.set_result({"run": (self._workers or self._store).cancel(info.id).id})
            return
        workers, run = self._workers_for(type(action), info), self._store.load(info.id)
        action.check(run, info)
        with self._lock:
            if (claim := _claim(action, info) or outcome) in self._under_way:
                raise ConflictError(_JUST_BEHIND)
            self._under_way.add(claim)
        outcome.add_done_callback(lambda _: self._under_way.remove(claim))
        self._hand_over(action, run, info, workers, outcome)

    def _workers_for(self, action: type[Action], info: RunInfo) -> Client | None:
        """The client to store an action with, or None if the run's own code is to do it."""
        if action is Wake and info.scheduled:
            raise ConflictError("It belongs to workers, and none has woken it. Start one.")
        has_workers, has_code = self._workers is not None, info.graph in self._targets
        try:
            is_theirs = goes_to_workers(action, info, has_workers=has_workers, has_code=has_code)
        except (NoWorkersError, NoCodeError) as error:
            if action is Send:  # an event keeps until someone goes on with the run
                return Client(self._store)
            if action.needs_code:
                verb = "wake" if action is Wake else "fork"
                raise ConflictError(f"To {verb} this run, {_NAME_THE_CODE}") from None
            advice = _REACH_WORKERS if isinstance(error, NoWorkersError) else _ADD_WORKERS
            raise ConflictError(f"{error} {advice}") from None
        return self._workers if is_theirs else None

    def _hand_over(
        self, action: Action, run: Run[Any], info: RunInfo, workers: Client | None, outcome: Outcome
    ) -> None:
        """Return once the action is in the store, or with a process that outlives the server."""
        if workers:
            with suppress(BusyError):
                _with_patience(action, 0).by_workers(run, workers)
                outcome.set_result({"run": run.id})
                return
        _start_process(
            outcome,
            {
                "store": self._location,
                "id": run.id,
                "action": type(action).__name__,
                "fields": vars(_with_patience(action, inf)),
                "by_workers": workers is not None,
                "temporal": workers and workers.temporal,
                "target": None if Origin.of(info) else self._targets.get(info.graph),
            },
        )


def _claim(action: Action, info: RunInfo) -> Hashable:
    """What two actions have in common if they must not both be under way, as after two clicks."""
    if isinstance(action, Answer):
        return info.id, *action.answers
    return (info.id, Recover) if isinstance(action, Recover | Wake) else None


def _with_patience(action: Action, seconds: float) -> Action:
    """The server never waits for a busy run, and a process waits as long as it takes."""
    return replace(action, patience=seconds) if isinstance(action, Answer) else action


def _start_process(outcome: Outcome, job: Json) -> None:
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "agentgraph.ui.actions"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )

    def read_outcome() -> None:
        assert process.stdout
        with process.stdout:
            line = process.stdout.readline()
        outcome.set_result(json.loads(line) if line else {"refusal": _SILENCE})
        process.wait()

    threading.Thread(target=read_outcome, daemon=True).start()
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin:
        process.stdin.write(json.dumps(job).encode())


def main() -> None:
    """Do the job on stdin. Whatever the user's code prints goes to stderr."""
    job, server = json.load(sys.stdin), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        _do(job, server)
    except Exception as error:
        text = _text_of(error)
        if server.closed:
            print(visible(f"A run stopped: {text}"), file=sys.stderr)
        _tell(server, refusal=text)


def _text_of(error: Exception) -> str:
    return redact(str(error if isinstance(error, AgentGraphError) else Failure.of(error)))


def _do(job: Json, server: TextIO) -> None:
    action = _ACTIONS[job["action"]](**job["fields"])
    with open_store(job["store"]) as store:
        run = store.load(job["id"])
        if job["by_workers"]:
            action.by_workers(run, Client(store, job["temporal"]))
        else:
            with target_in_its_folder(store.info(run.id), job["target"]) as target:
                if target.agent:
                    target.agent.display = "off"
                action.by_code(run, target, lambda event: _tell(server, run=event.run_id))
        _tell(server, run=run.id)  # if the action was only stored, no event has told of it


def _tell(server: TextIO, **outcome: str) -> None:
    """Write the outcome, unless one was written before. The server may be gone by now."""
    if not server.closed:
        with suppress(BrokenPipeError), server:
            print(json.dumps(outcome), file=server)


if __name__ == "__main__":
    main()

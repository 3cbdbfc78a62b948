"""Taking runs further: through their workers, or with code that the user named or ran."""

import json
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from agentgraph.api.store import Store
from agentgraph.distributed import Client
from agentgraph.errors import ConflictError
from agentgraph.stores.base import RunInfo
from agentgraph.targets.target import Origin
from agentgraph.ui.actions import Outcome

Verb = Literal["resume", "recover", "send", "fork", "retake"]
_NAME_THE_CODE = "name its code: agentgraph ui file.py:name"
_SILENCE = "The run's code exited as it was loaded. See the server's terminal."


class Advancer:
    """Works on the store at `location`. `targets` has the code, by graph name, of runs with none.

    A `scheduled` run goes on only through `workers`. So does one whose code is not on record, if
    there are any.
    When a verb returns, its request is in the store or with a process that outlives the server.
    """

    def __init__(
        self, location: str, targets: Mapping[str, str], workers: Client | None = None
    ) -> None:
        self._location = location
        self._targets = targets
        self._workers = workers

    def obstacles(self, info: RunInfo) -> dict[str, str | None]:
        """Why a run cannot go on from here, and why it cannot be forked, where that is so."""
        has_code = Origin.of(info) or info.graph in self._targets
        going_on = None
        if self._workers_of(info):
            pass
        elif info.scheduled:
            going_on = (
                "This run belongs to workers. To reach them, start agentgraph ui with "
                "--workers, or with --temporal ADDRESS if they use Temporal."
            )
        elif not has_code:
            going_on = (
                "This run was imported or started from Python, so its code is not on record. "
                f"Add --workers to leave it to workers, or {_NAME_THE_CODE}"
            )
        forking = None if has_code else f"To fork this run, {_NAME_THE_CODE}"
        return {"going_on": going_on, "forking": forking}

    def require(self, info: RunInfo, what: Literal["going_on", "forking"]) -> None:
        """Raise the obstacle, if there is one."""
        if obstacle := self.obstacles(info)[what]:
            raise ConflictError(obstacle)

    def resume(self, info: RunInfo, answers: dict[str, Any], by: str) -> Outcome:
        """Answer a run, which an earlier answer may have set going for a while."""
        if workers := self._workers_of(info):
            with suppress(ConflictError):
                workers.answer(info.id, answers, by=by)
                return _going(info)
            way = {"temporal": workers.temporal}
            return self._hand_over(info, "resume", {"answers": answers, "by": by}, way)
        return self.start(info, "resume", answers=answers, by=by)

    def recover(self, info: RunInfo, max_steps: int | None) -> Outcome:
        """Go on with a run that has stopped short."""
        if workers := self._workers_of(info):
            workers.recover(info.id, max_steps=max_steps)
            return _going(info)
        return self.start(info, "recover", max_steps=max_steps)

    def send(self, store: Store, info: RunInfo, name: str, value: Any) -> Outcome:
        """Send an event. Without workers or code it is only stored, for whoever next has the run."""
        if self._workers_of(info) or self.obstacles(info)["going_on"]:
            (self._workers or Client(store)).send(info.id, name, value)
            return _going(info)
        return self.start(info, "send", name=name, value=value)

    def cancel(self, store: Store, info: RunInfo) -> None:
        """Cancel a run, which needs no code."""
        (self._workers_of(info) or store).cancel(info.id)

    def start(self, info: RunInfo, verb: Verb, **options: Any) -> Outcome:
        """Call a verb on the run's code, in a new process."""
        target = None if Origin.of(info) else self._targets[info.graph]
        return self._hand_over(info, verb, options, {"target": target})

    def _workers_of(self, info: RunInfo) -> Client | None:
        return self._workers if info.scheduled or not Origin.of(info) else None

    def _hand_over(
        self, info: RunInfo, verb: Verb, options: dict[str, Any], way: dict[str, Any]
    ) -> Outcome:
        job = {"store": self._location, "id": info.id, "verb": verb, "options": options, **way}
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "agentgraph.ui.process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        threading.Thread(target=_hear, args=[process, outcome := Outcome()], daemon=True).start()
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(json.dumps(job).encode())
        return outcome


def _hear(process: "subprocess.Popen[bytes]", outcome: Outcome) -> None:
    assert process.stdout
    with process.stdout:
        line = process.stdout.readline()
    outcome.set_result(json.loads(line) if line else {"refusal": _SILENCE})
    process.wait()


def _going(info: RunInfo) -> Outcome:
    (outcome := Outcome()).set_result({"run": info.id})
    return outcome

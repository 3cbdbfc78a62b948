"""Taking runs further: through their workers, or with code that the user named or ran."""

import json
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any, Literal

from agentgraph.api.run import Store
from agentgraph.distributed import Client
from agentgraph.errors import ConflictError
from agentgraph.stores.base import RunInfo
from agentgraph.targets.target import Origin

Verb = Literal["resume", "recover", "send", "fork", "retake"]
_NAME_THE_CODE = "name its code: agentgraph ui file.py:name"


class Advancer:
    """Works on the store at `location`. `targets` has the code, by graph name, of runs with none.

    With `workers`, a run whose code is not on record is theirs, and so is any that they have had.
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
        elif info.scheduled and "://" in self._location and not Origin.of(info):
            going_on = (
                "This run belongs to workers. To reach them, start agentgraph ui with "
                "--temporal ADDRESS, or with --workers if they use no Temporal."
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

    def resume(self, info: RunInfo, answers: dict[str, Any], by: str) -> str:
        """Answer a paused run. Like the other verbs, it gives the id as soon as the run is going."""
        if workers := self._workers_of(info):
            workers.answer(info.id, answers, by=by)
            return info.id
        return self.start(info, "resume", answers=answers, by=by)

    def recover(self, info: RunInfo, max_steps: int | None) -> str:
        """Go on with a run that has stopped short."""
        if workers := self._workers_of(info):
            workers.recover(info.id, max_steps=max_steps)
            return info.id
        return self.start(info, "recover", max_steps=max_steps)

    def send(self, store: Store, info: RunInfo, name: str, value: Any) -> str:
        """Send an event. Without workers or code it is only stored, for whoever next has the run."""
        if self._workers_of(info) or self.obstacles(info)["going_on"]:
            (self._workers or Client(store)).send(info.id, name, value)
            return info.id
        return self.start(info, "send", name=name, value=value)

    def cancel(self, store: Store, info: RunInfo) -> None:
        """Cancel a run, which needs no code."""
        (self._workers_of(info) or store).cancel(info.id)

    def _workers_of(self, info: RunInfo) -> Client | None:
        return self._workers if info.scheduled or not Origin.of(info) else None

    def start(self, info: RunInfo, verb: Verb, **options: Any) -> str:
        """Call a verb on the run's code, in a new process."""
        job = {
            "store": self._location,
            "id": info.id,
            "target": None if Origin.of(info) else self._targets[info.graph],
            "verb": verb,
            "options": options,
        }
        worker = subprocess.Popen(
            [sys.executable, "-P", "-m", "agentgraph.ui.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        threading.Thread(target=worker.wait, daemon=True).start()
        assert worker.stdin and worker.stdout
        with worker.stdin:
            worker.stdin.write(json.dumps(job).encode())
        with worker.stdout:
            outcome = json.loads(worker.stdout.readline() or "{}")
        if "id" not in outcome:
            silence = "The run's code exited as it was loaded. See the server's terminal."
            raise ConflictError(outcome.get("error", silence))
        return str(outcome["id"])

"""Resuming, recovering and forking runs, with code that the user named or ran and no other."""

import json
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any, Literal

from agentgraph.errors import ConflictError
from agentgraph.stores.base import RunInfo
from agentgraph.targets.target import Origin


class Advancer:
    """Works on the store at `location`. `targets` has the code, by graph name, of runs with none."""

    def __init__(self, location: str, targets: Mapping[str, str]) -> None:
        self._location = location
        self._targets = targets

    def obstacle(self, info: RunInfo) -> str | None:
        """Why a run cannot be taken up from here, if it cannot."""
        if info.scheduled and "://" in self._location and not Origin.of(info):
            return (
                "This run belongs to workers. Use the command line, "
                "with --temporal to answer or recover it, or --target to fork it."
            )
        if Origin.of(info) or info.graph in self._targets:
            return None
        return (
            "This run was imported or started from Python, so its code is not on record. "
            "To answer, recover or fork it, name the code: agentgraph ui file.py:name"
        )

    def start(
        self, info: RunInfo, verb: Literal["resume", "recover", "fork"], **options: Any
    ) -> str:
        """Call a `Target`'s verb in a new process. Gives the id of the run as soon as it is going."""
        if obstacle := self.obstacle(info):
            raise ConflictError(obstacle)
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

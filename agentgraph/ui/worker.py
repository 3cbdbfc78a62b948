"""The process that advances one run: a job on stdin, one line of outcome on stdout.

A process of its own gives the user's code its working folder, today's modules and a fresh
conversation. It has no terminal to prompt on, and it outlives a server that is stopped.
"""

import json
import os
import sys
from contextlib import suppress
from functools import partial
from typing import Any, TextIO

from agentgraph.api.run import open_store
from agentgraph.errors import AgentGraphError
from agentgraph.journal.events import Event
from agentgraph.journal.failure import Failure
from agentgraph.support.secrets import redact
from agentgraph.support.text import visible
from agentgraph.targets.target import Origin, target_of
from agentgraph.ui.retaking import retake


def _work(job: dict[str, Any], outcome: TextIO) -> None:
    def announce(event: Event) -> None:
        _tell(outcome, id=event.run_id)

    with open_store(job["store"]) as store:
        info = store.find(job["id"])
        if origin := Origin.of(info):
            os.chdir(origin.folder)
        target = target_of(info, job["target"])
        if target.agent:
            target.agent.display = "off"
        verb = partial(retake, target) if job["verb"] == "retake" else getattr(target, job["verb"])
        verb(info.id, **job["options"], store=store, on_event=announce)
        _tell(outcome, id=info.id)  # an event for a run that another has is only stored


def _tell(outcome: TextIO, **facts: str) -> None:
    """Only the first call says anything. The server may be gone by then."""
    if not outcome.closed:
        with suppress(BrokenPipeError), outcome:
            print(json.dumps(facts), file=outcome)


def main() -> None:
    """Do the job. Whatever the user's code prints goes to stderr."""
    job, outcome = json.load(sys.stdin), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        _work(job, outcome)
    except Exception as error:
        text = redact(str(error if isinstance(error, AgentGraphError) else Failure.of(error)))
        if outcome.closed:
            print(visible(f"A run stopped: {text}"), file=sys.stderr)
        _tell(outcome, error=text)


if __name__ == "__main__":
    main()

"""The process that advances one run: a job on stdin, one line of outcome on stdout.

A process of its own gives the user's code its working folder, today's modules and a fresh
conversation. It has no terminal to prompt on, and it outlives a server that is stopped.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TextIO

from agentgraph.api.store import Store, open_store
from agentgraph.distributed import Client
from agentgraph.errors import AgentGraphError, ConflictError
from agentgraph.journal.events import Event
from agentgraph.journal.failure import Failure
from agentgraph.stores.base import RunInfo
from agentgraph.stores.live_status import Polling
from agentgraph.support.secrets import redact
from agentgraph.support.text import visible
from agentgraph.targets.target import Origin, target_of
from agentgraph.ui.rerun_prompt import retake


def _work(job: dict[str, Any], outcome: TextIO) -> None:
    with open_store(job["store"]) as store:
        info = store.find(job["id"])
        verb = partial(_verb(job, store, info, outcome), info.id, **job["options"])
        if job["verb"] == "resume":
            _when_at_rest(verb, store, info.id, outcome)
        else:
            verb()
        _tell(outcome, run=info.id)  # if the request was only stored, no event has told of it


def _verb(job: dict[str, Any], store: Store, info: RunInfo, outcome: TextIO) -> Callable[..., Any]:
    if "temporal" in job:  # an answer for workers
        return Client(store, job["temporal"]).answer

    def announce(event: Event) -> None:
        _tell(outcome, run=event.run_id)

    if origin := Origin.of(info):
        os.chdir(origin.folder)
    target = target_of(info, job["target"])
    if target.agent:
        target.agent.display = "off"
    verb = partial(retake, target) if job["verb"] == "retake" else getattr(target, job["verb"])
    return partial(verb, store=store, on_event=announce)


def _when_at_rest(answer: Callable[[], Any], store: Store, id: str, outcome: TextIO) -> None:
    """Other answers may set the run going. It comes back to this one's question."""
    while True:
        polling = Polling()
        while (before := store.info(id)).standing in ("running", "queued") or before.owned:
            time.sleep(polling.pause())
        try:
            answer()
            return
        except ConflictError:
            if outcome.closed or store.info(id) == before:  # so no other answer was just ahead
                raise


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
        _tell(outcome, refusal=text)


if __name__ == "__main__":
    main()

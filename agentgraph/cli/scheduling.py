"""What `--temporal` does: leave the run to the workers, and follow its journal."""

from __future__ import annotations

import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from typer import Exit

from agentgraph import AgentGraphError, AnswerError, Store
from agentgraph.cli.advancing import Outcome, note_step
from agentgraph.cli.errors import ExitCode, UsageError
from agentgraph.cli.output import note
from agentgraph.cli.stores import command_line
from agentgraph.journal.events import AnswerRejected

if TYPE_CHECKING:
    from agentgraph.distributed import Client

_QUIET_SECONDS = 3


def require_shared(location: str) -> None:
    """Refuse a store that workers cannot share, before opening it makes a file."""
    if "://" not in location:
        raise UsageError(
            "With Temporal, workers share their runs through PostgreSQL. Add --store postgresql://USER@HOST/DATABASE."
        )


def client_for(store: Store, temporal: str | None, *local_options: str | None) -> Client:
    """A client. `local_options` are those that choose code or a model, which is up to the workers."""
    if any(local_options):
        raise UsageError(
            "With --temporal or --detach, the workers choose the code and the model. "
            "Leave out --target and --model, or give them to agentgraph worker."
        )
    from agentgraph.distributed import Client

    return Client(store, temporal)


def follow(client: Client, id: str, start: int, location: str) -> Outcome:
    """Show a run's steps from event `start` until it stops, as if it ran here."""
    error: Exception | None = None
    explainer = threading.Timer(_QUIET_SECONDS, _note_obstacle, [client, id])
    explainer.daemon = True
    explainer.start()
    try:
        note(f"Run {id} is with the workers.")
        for event in client.stream(id, start=start):
            note_step(event)
            if isinstance(event, AnswerRejected):
                error = AnswerError(f"The question is still open, because {event.reason}.")
        run = client.load(id)
    except KeyboardInterrupt:
        note(f"\nThe run goes on. To stop it: {command_line(location, 'cancel', id)}")
        raise Exit(ExitCode.INTERRUPTED) from None
    finally:
        explainer.cancel()
    return Outcome(run, AgentGraphError(str(run.error)) if run.status == "failed" else error)


def _note_obstacle(client: Client, id: str) -> None:
    with suppress(AgentGraphError):
        if obstacle := client.obstacle(id):
            note(f"Waiting: {obstacle}")

"""What `--temporal` does: leave the run to the workers, and follow its journal."""

from __future__ import annotations

import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from typer import Exit

from agentgraph import AgentGraphError, AnswerError, Run, Store
from agentgraph.cli.advancing import Outcome, Presentation, note_step
from agentgraph.cli.errors import ExitCode, UsageError
from agentgraph.cli.output import note, readable_json
from agentgraph.cli.stores import command_line
from agentgraph.journal.events import AnswerRejected, StepFinished
from agentgraph.targets import Target

if TYPE_CHECKING:
    from agentgraph.distributed import Client

_QUIET_SECONDS = 3


def require_shared(location: str) -> None:
    """Refuse a store that workers cannot share, before opening it makes a file."""
    if "://" not in location:
        raise UsageError(
            "Workers share their runs through PostgreSQL. Add --store postgresql://USER@HOST/DATABASE."
        )


def client_for(store: Store, temporal: str, *local_options: str | None) -> Client:
    """A client. `local_options` are those that choose code or a model, which is up to the workers."""
    if any(local_options):
        raise UsageError(
            "With --temporal, the workers choose the code and the model. "
            "Leave out --target and --model, or give them to agentgraph worker."
        )
    from agentgraph.distributed import Client

    return Client(store, temporal)


def follow(
    presentation: Presentation, client: Client, id: str, start: int, target: Target | None = None
) -> NoReturn:
    """Show a run from event `start` until it stops, as if it ran here, and exit."""
    error: Exception | None = None
    explainer = threading.Timer(_QUIET_SECONDS, _note_obstacle, [client, id])
    explainer.daemon = True
    explainer.start()
    try:
        note(f"Run {id} is with the workers.")
        for event in client.stream(id, start=start):
            if isinstance(event, StepFinished) and not event.scope:
                note_step(event)
            elif isinstance(event, AnswerRejected):
                error = AnswerError(f"The question is still open, because {event.reason}.")
        run: Run[Any] = client.wait(id)
    except KeyboardInterrupt:
        note(f"\nThe run goes on. To stop it: {command_line(presentation.location, 'cancel', id)}")
        raise Exit(ExitCode.INTERRUPTED) from None
    finally:
        explainer.cancel()
    if run.status == "failed":
        error = AgentGraphError(str(run.error))
    state = run.record.top.state
    # With no code at hand, only its fields tell an agent's state from a graph's.
    result = state["answer"] if {"messages", "answer"} <= state.keys() else readable_json(state)
    if target and target.agent and run.status == "done":
        run = target.load(id, store=run.store)
    presentation.conclude(Outcome(run, error), str(Path.cwd()), result)


def _note_obstacle(client: Client, id: str) -> None:
    with suppress(AgentGraphError):
        if obstacle := client.obstacle(id):
            note(f"Waiting: {obstacle}")

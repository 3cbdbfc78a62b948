"""`agentgraph worker`."""

import logging
from typing import Annotated

from typer import Argument, Option

from agentgraph import open_store
from agentgraph.cli.advancing import load_unattended
from agentgraph.cli.options import DEFAULT_STORE, ModelOption, StoreOption
from agentgraph.cli.output import flattened, note
from agentgraph.cli.scheduling import require_shared


def worker(
    names: Annotated[
        list[str],
        Argument(
            metavar="TARGET...",
            help="The graphs and agents to run. Name a function that returns one to give it deps.",
        ),
    ],
    temporal: Annotated[
        str | None, Option(metavar="ADDRESS", help="Temporal's HOST:PORT, for many machines.")
    ] = None,
    once: Annotated[bool, Option("--once", help="Do what is due and exit, as for cron.")] = False,
    heartbeat: Annotated[
        float,
        Option(
            min=0.1, metavar="SECONDS", help="With --temporal: the time between a run's heartbeats."
        ),
    ] = 0.5,
    concurrency: Annotated[
        int, Option(min=1, metavar="N", help="The most runs of each target at once.")
    ] = 50,
    grace: Annotated[
        float, Option(min=0, metavar="SECONDS", help="How long steps get to finish on SIGTERM.")
    ] = 25,
    model: ModelOption = None,
    location: StoreOption = DEFAULT_STORE,
) -> None:
    """Start queued runs, wake due ones and recover crashed ones, until SIGTERM."""
    from agentgraph.distributed import Worker

    if temporal is not None:
        require_shared(location)
    subjects = load_unattended(names, model)
    log = logging.getLogger("agentgraph.worker")
    log.setLevel(logging.INFO)
    log.addHandler(_Notes())
    log.propagate = False
    with open_store(location) as store:
        Worker(
            *subjects,
            store=store,
            temporal=temporal,
            concurrency=concurrency,
            grace=grace,
            heartbeat=heartbeat,
        ).serve(once=once)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(flattened(record.getMessage()))

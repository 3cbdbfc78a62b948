"""`agentgraph worker`."""

import io
import logging
import sys
from typing import Annotated

from typer import Argument, Option

from agentgraph import open_store
from agentgraph.cli.advancing import announce_model
from agentgraph.cli.options import DEFAULT_STORE, ModelOption, StoreOption
from agentgraph.cli.output import note, one_line
from agentgraph.cli.scheduling import require_shared
from agentgraph.targets.target import load_target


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
    from agentgraph.models.resolve import settled_auto

    if temporal is not None:
        require_shared(location)
    sys.stdin = io.StringIO()  # nobody is there, so code that would prompt must not wait
    targets = [load_target(name, model) for name in names]
    for target in targets:
        announce_model(target)
    settled_auto.set(targets[0].origin.model)
    log = logging.getLogger("agentgraph.worker")
    log.setLevel(logging.INFO)
    log.addHandler(_Notes())
    log.propagate = False
    with open_store(location) as store:
        subjects = (target.subject for target in targets)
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
        note(one_line(record.getMessage()))

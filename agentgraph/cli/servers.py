"""`agentgraph ui`, `serve` and `worker`, which run until they are stopped.

Each imports its server only when it is called, so that no other command waits for that.
"""

import io
import logging
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

import agentgraph
from agentgraph import Graph, Store, open_store
from agentgraph.cli.options import (
    DEFAULT_STORE,
    MCPOption,
    ModelOption,
    StoreOption,
    TemporalOption,
    existing_store,
    refuse_with_workers,
    require_shared,
)
from agentgraph.cli.output import UsageError, flattened, note, say
from agentgraph.cli.reports import announce_model
from agentgraph.support.extras import how_to_install
from agentgraph.support.listening import listening_socket
from agentgraph.targets.target import load_code, load_target, load_value
from agentgraph.view import Metrics

_LOOPBACK = "127.0.0.1"
_SHORTEST_TOKEN = 16


@dataclass(frozen=True, kw_only=True)
class UnattendedOptions:
    """The options of `serve` and `worker`, which advance runs with nobody at the terminal."""

    schedules: Annotated[
        list[str] | None,
        Option(
            "--schedule", metavar="MODULE:NAME", help="A Schedule, or a list of them. Repeatable."
        ),
    ] = None
    metrics: Annotated[
        bool, Option("--metrics", help="Give metrics to OpenTelemetry's global meter provider.")
    ] = False
    model: ModelOption = None
    mcp: MCPOption = None
    location: StoreOption = DEFAULT_STORE

    def load(self, context: Context, names: list[str]) -> list[Any]:
        """Load these graphs and agents, and take away their standard input.

        Each agent has the tools of the `mcp` config until the command ends.
        """
        from agentgraph.models.resolve import settled_auto

        sys.stdin = io.StringIO()  # nobody is there, so code that would prompt must not wait
        targets = [load_target(name, self.model) for name in names]
        for target in targets:
            announce_model(target)
        # With no agent among them, a graph refuses the config.
        for target in [target for target in targets if target.agent] or targets:
            context.with_resource(target.with_mcp(self.mcp).connected())
        settled_auto.set(targets[0].origin.model)
        return [target.subject for target in targets]

    def for_worker(self, store: Store) -> dict[str, Any]:
        """The arguments that a `Worker` and `make_app` take alike."""
        schedules: list[Any] = []
        for name in self.schedules or ():
            if (value := load_value(name, Path.cwd())) is None:
                raise UsageError(f"{name} is no Schedule. Name one as file.py:name or module:name.")
            schedules += value if isinstance(value, list | tuple) else [value]
        on_event = Metrics(store) if self.metrics else None
        return {"store": store, "schedules": schedules, "on_event": on_event}


def ui(
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="[TARGET]...",
            help="The code for answering, recovering and forking runs that were started from Python.",
        ),
    ] = None,
    port: Annotated[
        int, Option(min=0, max=65535, metavar="N", help="The port; by default any free one.")
    ] = 0,
    workers: Annotated[
        bool,
        Option(
            "--workers", help="Leave runs that were started from Python to the store's workers."
        ),
    ] = False,
    temporal: TemporalOption = None,
    location: StoreOption = DEFAULT_STORE,
) -> None:
    """Browse, answer, recover and fork runs in a web browser."""
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise UsageError(f"The web interface needs the ui extra. {how_to_install('ui')}")
    from agentgraph.ui.actions import Actor
    from agentgraph.ui.server import Server

    targets = _by_graph_name(names or [])
    # The default store is made, so that a first run can be watched as it happens.
    with (open_store if location == DEFAULT_STORE else existing_store)(location) as store:
        client = agentgraph.Client(store, temporal) if workers or temporal else None
        server = Server(store, Actor(store, location, targets, client), port)
        with suppress(KeyboardInterrupt):
            say(server.url)
            note(
                "Open that URL. Whoever has it can approve this store's runs. Ctrl-C stops the server."
            )
            server.serve()


def _by_graph_name(names: list[str]) -> dict[str, str]:
    targets: dict[str, str] = {}
    for name in names:
        subject, code, _ = load_code(name, Path.cwd())
        graph = subject.plan.shape.name
        if targets.setdefault(graph, code) != code:
            raise UsageError(
                f"{targets[graph]} and {code} are both called {graph}, so their runs cannot be "
                "told apart. Give one another name=."
            )
    return targets


def serve(
    context: Context,
    names: Annotated[
        list[str],
        Argument(metavar="TARGET...", help="The graphs, agents or Served graphs to serve."),
    ],
    port: Annotated[
        int, Option(min=0, max=65535, metavar="N", help="The port; 0 takes any free one.")
    ] = 8000,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Another address needs --authenticate.")
    ] = _LOOPBACK,
    authenticate: Annotated[
        str | None,
        Option(metavar="MODULE:NAME", help="Your function from a request to a Caller or None."),
    ] = None,
    concurrency: Annotated[
        int | None, Option(min=1, metavar="N", help="The most runs of each target at once.")
    ] = None,
    temporal: TemporalOption = None,
    *,
    options: UnattendedOptions,
) -> None:
    """Serve graphs and agents over HTTP, until SIGTERM."""
    try:
        from agentgraph.serve import make_app
    except ImportError as error:
        raise UsageError(str(error)) from None
    import uvicorn

    if host != _LOOPBACK and authenticate is None:
        raise UsageError(
            f"One token is too little for a server on {host}. Add --authenticate MODULE:NAME."
        )
    if temporal is not None:
        refuse_with_workers(options.model, options.mcp)
        require_shared(options.location)
    subjects = [
        _as_served(name, subject, shows_all=authenticate is None)
        for name, subject in zip(names, options.load(context, names), strict=True)
    ]
    check = _by_token() if authenticate is None else load_value(authenticate, Path.cwd())
    if not callable(check):
        raise UsageError(f"{authenticate} is no function. Name one as file.py:name or module:name.")
    with (
        _logging(logging.WARNING),
        open_store(options.location) as store,
        listening_socket(host, port) as listener,
    ):
        app = make_app(
            *subjects,
            authenticate=check,
            temporal=temporal,
            show_errors=authenticate is None,
            concurrency=concurrency,
            **options.for_worker(store),
        )
        address = f"[{host}]" if ":" in host else host
        say(f"http://{address}:{listener.getsockname()[1]}")
        note("Its routes are described at /docs. Ctrl-C stops the server.")
        config = uvicorn.Config(
            app, log_config=None, log_level="warning", ws="none", timeout_graceful_shutdown=1
        )
        uvicorn.Server(config).run([listener])


def _as_served(name: str, subject: Any, shows_all: bool) -> Any:
    """How to serve a target: as its `Served` says, if it is one. The operator may see all of a graph."""
    from agentgraph.serve import Served

    if isinstance(named := load_value(name, Path.cwd()), Served):
        return replace(named, subject=subject)
    members = load_value(f"{name}:__dict__", Path.cwd()) if name.endswith(".py") else {}
    for member, value in members.items():
        if isinstance(value, Served):
            raise UsageError(f"{name} says how to serve it. Name that, as in {name}:{member}.")
    if shows_all and isinstance(subject, Graph):
        fields, nodes = list(subject.state_type.model_fields), list(subject.plan.nodes)
        return Served(subject, input=["*"], output=fields, stream=nodes)
    return subject


def _by_token() -> Any:
    """An `authenticate` that lets whoever has one token do everything."""
    from agentgraph.serve import Caller

    if not (token := os.environ.get("AGENTGRAPH_TOKEN", "").strip()):
        token = secrets.token_urlsafe(24)
        print(f"Send the header: Authorization: Bearer {token}", file=sys.stderr)
    elif len(token) < _SHORTEST_TOKEN:
        raise UsageError(f"AGENTGRAPH_TOKEN must have {_SHORTEST_TOKEN} characters or more.")

    operator = Caller(
        "operator", may_answer=True, may_send=True, may_edit=True, may_cancel=True, max_runs=None
    )

    async def check(request: Any) -> Caller | None:
        given = request.headers.get("authorization", "").partition(" ")[2].strip()
        return operator if secrets.compare_digest(given.encode(), token.encode()) else None

    return check


def worker(
    context: Context,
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
    *,
    options: UnattendedOptions,
) -> None:
    """Start queued runs, wake due ones and recover crashed ones, until SIGTERM."""
    if temporal is not None:
        require_shared(options.location)
    subjects = options.load(context, names)
    with _logging(logging.INFO), open_store(options.location) as store:
        agentgraph.Worker(
            *subjects,
            temporal=temporal,
            concurrency=concurrency,
            grace=grace,
            heartbeat=heartbeat,
            **options.for_worker(store),
        ).serve(once=once)


class _LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        at = datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds")
        note(f"{at} {record.levelname} {flattened(self.format(record))}")


@contextmanager
def _logging(level: int) -> Iterator[None]:
    """Print agentgraph's log, and any warning that nobody handles, with a time and a level."""
    log, last_resort = logging.getLogger("agentgraph"), logging.lastResort
    log.setLevel(level)
    log.addHandler(handler := _LogLines())
    log.propagate, logging.lastResort = False, _LogLines(logging.WARNING)
    try:
        yield
    finally:
        log.setLevel(logging.NOTSET)
        log.removeHandler(handler)
        log.propagate, logging.lastResort = True, last_resort

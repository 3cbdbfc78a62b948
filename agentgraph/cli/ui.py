"""`agentgraph ui`."""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from agentgraph import open_store
from agentgraph.cli.errors import UsageError
from agentgraph.cli.options import DEFAULT_STORE, StoreOption, TemporalOption
from agentgraph.cli.output import note, say
from agentgraph.cli.scheduling import client_for
from agentgraph.cli.stores import existing_store
from agentgraph.support.extras import how_to_install
from agentgraph.targets.code import load_code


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
    from agentgraph.ui.advancing import Advancer
    from agentgraph.ui.server import Server

    targets = _by_graph_name(names or [])
    # The default store is made, so that a first run can be watched as it happens.
    with (open_store if location == DEFAULT_STORE else existing_store)(location) as store:
        client = client_for(store, temporal) if workers or temporal else None
        server = Server(store, Advancer(location, targets, client), port)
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

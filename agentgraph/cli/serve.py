"""`agentgraph serve`."""

import os
import secrets
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from agentgraph import Graph, open_store
from agentgraph.cli.advancing import load_unattended
from agentgraph.cli.errors import UsageError
from agentgraph.cli.options import DEFAULT_STORE, ModelOption, StoreOption, TemporalOption
from agentgraph.cli.output import note, say
from agentgraph.support.listening import listening_socket
from agentgraph.targets.code import load_value

_LOOPBACK = "127.0.0.1"
_SHORTEST_TOKEN = 16


def serve(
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
    temporal: TemporalOption = None,
    model: ModelOption = None,
    location: StoreOption = DEFAULT_STORE,
) -> None:
    """Serve graphs and agents over HTTP, until SIGTERM."""
    try:
        from agentgraph.serve import Served, make_app
    except ImportError as error:
        raise UsageError(str(error)) from None
    import uvicorn

    if host != _LOOPBACK and authenticate is None:
        raise UsageError(
            f"One token is too little for a server on {host}. Add --authenticate MODULE:NAME."
        )
    if temporal is not None and model is not None:
        raise UsageError("With --temporal, the workers call the model. Give --model to them.")
    subjects = load_unattended(names, model)
    for index, (name, subject) in enumerate(zip(names, subjects, strict=True)):
        if isinstance(named := load_value(name, Path.cwd()), Served):
            subjects[index] = replace(named, subject=subject)
        elif name.endswith(".py") and (unused := _served_in(name)):
            raise UsageError(f"{name} says how to serve it. Name that, as in {name}:{unused[0]}.")
        elif authenticate is None and isinstance(subject, Graph):  # the operator may see all
            fields, nodes = list(subject.state_type.model_fields), list(subject.plan.nodes)
            subjects[index] = Served(subject, input=["*"], output=fields, stream=nodes)
    check = _by_token() if authenticate is None else load_value(authenticate, Path.cwd())
    if not callable(check):
        raise UsageError(f"{authenticate} is no function. Name one as file.py:name or module:name.")
    with open_store(location) as store, listening_socket(host, port) as listener:
        app = make_app(
            *subjects,
            store=store,
            authenticate=check,
            temporal=temporal,
            show_errors=authenticate is None,
        )
        say(f"http://{host}:{listener.getsockname()[1]}")
        note("Its routes are described at /docs. Ctrl-C stops the server.")
        config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=1)
        uvicorn.Server(config).run([listener])


def _served_in(file: str) -> list[str]:
    from agentgraph.serve import Served

    members = load_value(f"{file}:__dict__", Path.cwd())
    return [name for name, value in members.items() if isinstance(value, Served)]


def _by_token() -> Any:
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

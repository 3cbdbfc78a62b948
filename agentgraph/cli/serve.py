"""`agentgraph serve`."""

import io
import os
import pkgutil
import secrets
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from agentgraph import Graph, open_store
from agentgraph.cli.advancing import announce_model
from agentgraph.cli.errors import UsageError
from agentgraph.cli.options import DEFAULT_STORE, ModelOption, StoreOption
from agentgraph.cli.output import note, say
from agentgraph.support.listening import listening_socket
from agentgraph.targets.target import load_target

_LOOPBACK = "127.0.0.1"
_SHORTEST_TOKEN = 16


def serve(
    names: Annotated[
        list[str], Argument(metavar="TARGET...", help="The graphs and agents to serve.")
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
    temporal: Annotated[
        str | None, Option(metavar="ADDRESS", help="Leave the runs to Temporal's workers.")
    ] = None,
    model: ModelOption = None,
    location: StoreOption = DEFAULT_STORE,
) -> None:
    """Serve graphs and agents over HTTP, until SIGTERM."""
    try:
        from agentgraph.serve import Served, make_app
    except ImportError as error:
        raise UsageError(str(error)) from None
    import uvicorn

    from agentgraph.models.resolve import settled_auto

    if host != _LOOPBACK and authenticate is None:
        raise UsageError(
            f"One token is too little for a server on {host}. Add --authenticate MODULE:NAME."
        )
    sys.stdin = io.StringIO()  # nobody is there, so code that would prompt must not wait
    targets = [load_target(name, model) for name in names]
    for target in targets:
        announce_model(target)
    settled_auto.set(targets[0].origin.model)
    subjects: list[Any] = [target.subject for target in targets]
    if authenticate is None:  # whoever has the token is the operator, and may see all
        subjects = [
            Served(s, input=list(s.state_type.model_fields), output=list(s.state_type.model_fields))
            if isinstance(s, Graph)
            else s
            for s in subjects
        ]
    check = _by_token() if authenticate is None else _load(authenticate)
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


def _by_token() -> Any:
    from agentgraph.serve import Caller

    if not (token := os.environ.get("AGENTGRAPH_TOKEN", "").strip()):
        token = secrets.token_urlsafe(24)
        print(f"Send the header: Authorization: Bearer {token}", file=sys.stderr)
    elif len(token) < _SHORTEST_TOKEN:
        raise UsageError(f"AGENTGRAPH_TOKEN must have {_SHORTEST_TOKEN} characters or more.")

    async def check(request: Any) -> Caller | None:
        given = request.headers.get("authorization", "").partition(" ")[2].strip()
        return (
            Caller("operator", may_answer=True)
            if secrets.compare_digest(given.encode(), token.encode())
            else None
        )

    return check


def _load(name: str) -> Any:
    source, _, attribute = name.rpartition(":")
    path = Path(source).resolve()
    sys.path.append(str(path.parent if source.endswith(".py") else Path.cwd()))
    try:
        return pkgutil.resolve_name(
            f"{path.stem if source.endswith('.py') else source}:{attribute}"
        )
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"{name} cannot be loaded: {error}. Name a function as MODULE:NAME or FILE.py:NAME."
        ) from None

"""The server on loopback, and its routes. GET only reads, and each POST acts on one run."""

import secrets
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar

import pydantic
import uvicorn
from pydantic import BaseModel, Field, StrictInt, ValidationError
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from agentgraph.api.store import Store
from agentgraph.errors import AgentGraphError, ConflictError, StoreError
from agentgraph.support.listening import listening_socket
from agentgraph.targets.actions import Action, Answer, Fork, Recover, Send
from agentgraph.ui.actions import Actor, Cancel, Wake
from agentgraph.ui.auth import Auth
from agentgraph.ui.pages import Count, ForkQuery, Json, ListQuery, Reader, RunId, RunQuery, Text
from agentgraph.ui.rerun_prompt import RerunPrompt
from agentgraph.view.page import read_assets, viewer_page

_HOST = "127.0.0.1"
_SCRIPTS = (
    *("server.js", "fields.js", "form.js", "answers.js", "cards.js", "filters.js"),
    *("runs.js", "inbox.js", "verbs.js", "rerun.js", "run.js", "app.js"),
)
M = TypeVar("M", bound=BaseModel)
N = TypeVar("N", bound="_Body")


class _ActionNumber(BaseModel):
    number: int


class _Body(RunId):
    """A request to act. A repeat with the same `key` does nothing."""

    key: Annotated[Text, Field(min_length=1)] | None = None


class _AnswerBody(_Body):
    question: str
    answer: pydantic.Json[Any]  # as text, so that the browser rounds no number


class _RecoverBody(_Body):
    max_steps: Count | None = None


class _SendBody(_Body):
    name: str
    value: pydantic.Json[Any]


class _ForkBody(_Body):
    at: StrictInt
    changes: pydantic.Json[dict[str, Any]]


class _RerunBody(_Body):
    call: StrictInt
    texts: dict[int, str]


class Server:
    """The web interface over a store. It listens once it is made, on any free port if given 0."""

    def __init__(self, store: Store, actor: Actor, port: int = 0) -> None:
        self._socket = listening_socket(_HOST, port)
        token = secrets.token_urlsafe(24)
        self.url = f"http://{_HOST}:{self._socket.getsockname()[1]}/?token={token}"
        # An access log would hold the token.
        config = uvicorn.Config(
            _create_app(store, token, actor),
            access_log=False,
            log_config=None,
            lifespan="off",
            ws="none",
            proxy_headers=False,
        )
        self._server = uvicorn.Server(config)

    def serve(self) -> None:
        """Answer requests until Ctrl-C or `stop`."""
        with self._socket:
            self._server.run([self._socket])

    def stop(self) -> None:
        """End `serve`, from another thread."""
        self._server.should_exit = True


def _create_app(store: Store, token: str, actor: Actor) -> ASGIApp:
    reader = Reader(store, actor)
    script = read_assets("agentgraph.ui", _SCRIPTS)
    style = read_assets("agentgraph.ui", ["ui.css", "forms.css"])
    shell = viewer_page(
        "agentgraph", {"store": store.backend.name}, script, style, may_connect=True
    )

    def download(request: Request) -> Response:
        page = reader.saved(request.path_params["id"])
        return HTMLResponse(page, headers={"Content-Disposition": "attachment"})

    def get(path: str, model: type[M], handle: Callable[[M], Json]) -> Route:
        endpoint = _endpoint(model, lambda given: handle(given) | {"waiting": reader.waiting()})
        return Route(f"/api/{path}", endpoint)

    def act(verb: str, model: type[N], action: Callable[[N], Action | Cancel]) -> Route:
        endpoint = _endpoint(model, lambda given: actor.start(given.id, action(given), given.key))
        return Route(f"/api/runs/{{id}}/{verb}", endpoint, methods=["POST"])

    routes = [
        Route("/", lambda _: HTMLResponse(shell)),
        Route("/runs/{id}.html", download),
        get("runs", ListQuery, reader.runs),
        get("inbox", ListQuery, reader.inbox),
        get("runs/{id}", RunQuery, reader.run),
        get("runs/{id}/past", RunId, reader.past),
        get("runs/{id}/repeats", ForkQuery, reader.repeats),
        get("actions/{number}", _ActionNumber, lambda q: actor.progress(q.number)),
        act("answer", _AnswerBody, lambda q: Answer({q.question: q.answer}, "agentgraph ui")),
        act("recover", _RecoverBody, lambda q: Recover(q.max_steps)),
        act("wake", _Body, lambda _: Wake()),
        act("send", _SendBody, lambda q: Send(q.name, q.value, q.key)),
        act("fork", _ForkBody, lambda q: Fork(q.at, q.changes)),
        act("rerun", _RerunBody, lambda q: RerunPrompt(q.call, list(q.texts.items()))),
        act("cancel", _Body, lambda _: Cancel()),
    ]
    return Auth(Starlette(routes=routes, exception_handlers={AgentGraphError: _refuse}), token)


def _endpoint(
    model: type[M], handle: Callable[[M], Json]
) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        try:
            fields = await request.json() if request.method == "POST" else request.query_params
            given = model.model_validate({**fields, **request.path_params})
        except ValidationError as error:
            problem = error.errors()[0]
            raise AgentGraphError(f"Check the {problem['loc'][0]}: {problem['msg']}.") from None
        except (ValueError, TypeError):
            raise AgentGraphError("Send a JSON object.") from None
        body = await run_in_threadpool(lambda: to_json(handle(given)))
        return Response(body, media_type="application/json")

    return endpoint


def _refuse(_: Request, error: Exception) -> Response:
    status = (
        409 if isinstance(error, ConflictError) else 404 if isinstance(error, StoreError) else 400
    )
    return JSONResponse({"error": str(error)}, status)

"""The server on loopback, and its routes. GET only reads, and each POST acts on one run."""

import secrets
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal, TypeVar

import pydantic
import uvicorn
from pydantic import BaseModel, BeforeValidator, Field, StrictInt, ValidationError
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from agentgraph.api.store import Store
from agentgraph.errors import AgentGraphError, ConflictError, StoreError
from agentgraph.stores.live_status import Standing
from agentgraph.support.listening import listening_socket
from agentgraph.targets.actions import Action, Answer, Fork, Recover, Send
from agentgraph.ui.actions import Actor, Cancel
from agentgraph.ui.auth import Auth
from agentgraph.ui.pages import Json, Reader
from agentgraph.ui.rerun_prompt import RerunPrompt
from agentgraph.view.page import read_assets, viewer_page
from agentgraph.view.status import standings_of
from agentgraph.view.turns import saved_page

_HOST = "127.0.0.1"
_SCRIPTS = (
    *("server.js", "fields.js", "form.js", "answers.js", "cards.js", "filters.js"),
    *("runs.js", "inbox.js", "verbs.js", "retake.js", "run.js", "app.js"),
)
_Count = Annotated[int, Field(ge=0, lt=2**40)]
_Text = Annotated[str, Field(max_length=1000, pattern=r"^[^\x00]*$")]
M = TypeVar("M", bound=BaseModel)
N = TypeVar("N", bound="_Body")


class _Watched(BaseModel):
    watch: Annotated[list[_Text], BeforeValidator(str.split)] = []


class _ListQuery(_Watched):
    status: Standing | Literal["", "doubt"] = ""
    graph: _Text = ""
    search: _Text = ""
    thread: _Text = ""
    page: _Count = 0


class _RunId(BaseModel):
    id: str


class _RunQuery(_RunId, _Watched):
    seen: _Count = 0
    layout: _Count = 0
    status: str = ""
    overdue: _Count = 0


class _ActionNumber(BaseModel):
    number: int


class _ForkQuery(_RunId):
    at: int


class _Body(_RunId):
    key: Annotated[_Text, Field(min_length=1)] | None = (
        None  # a repeat with the same key does nothing
    )


class _AnswerBody(_Body):
    question: str
    answer: pydantic.Json[Any]  # as text, so that the browser rounds no number


class _RecoverBody(_Body):
    max_steps: _Count | None = None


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
        info = store.find(request.path_params["id"])
        standings = standings_of([info], store.backend)
        page = saved_page(store.load(info.id).record, standings, store.backend)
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
        get(
            "runs", _ListQuery, lambda q: reader.runs(q.status, q.graph, q.search, q.thread, q.page)
        ),
        get(
            "inbox",
            _ListQuery,
            lambda q: reader.inbox(q.graph, q.search, q.thread, q.page, q.watch),
        ),
        get(
            "runs/{id}",
            _RunQuery,
            lambda q: reader.run(q.id, q.seen, q.layout, (q.status, q.overdue), q.watch),
        ),
        get("runs/{id}/past", _RunId, lambda q: reader.past(q.id)),
        get("runs/{id}/repeats", _ForkQuery, lambda q: reader.repeats(q.id, q.at)),
        get("actions/{number}", _ActionNumber, lambda q: actor.progress(q.number)),
        act("answer", _AnswerBody, lambda q: Answer({q.question: q.answer}, "agentgraph ui")),
        act("recover", _RecoverBody, lambda q: Recover(q.max_steps)),
        act("send", _SendBody, lambda q: Send(q.name, q.value, q.key)),
        act("fork", _ForkBody, lambda q: Fork(q.at, q.changes)),
        act("retake", _RerunBody, lambda q: RerunPrompt(q.call, list(q.texts.items()))),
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

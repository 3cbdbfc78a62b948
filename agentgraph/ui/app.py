"""The routes. GET only reads, and each POST hands one job to a worker."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar

import pydantic
from pydantic import BaseModel, Field, StrictInt, ValidationError
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from agentgraph.api.run import Store
from agentgraph.errors import AgentGraphError, ConflictError, StoreError
from agentgraph.journal.events import Status
from agentgraph.ui.advancing import Advancer
from agentgraph.ui.gate import Gate
from agentgraph.ui.reading import Json, Reader
from agentgraph.view.page import read_assets, run_page, viewer_page

_SCRIPTS = ("server.js", "runs.js", "inbox.js", "run.js", "app.js")
_Count = Annotated[int, Field(ge=0, lt=2**40)]
M = TypeVar("M", bound=BaseModel)


class _Listing(BaseModel):
    status: Status | None = None
    graph: str = ""
    prefix: str = ""
    page: _Count = 0


class _Naming(BaseModel):
    id: str


class _Viewing(_Naming):
    seen: _Count = 0


class _Answering(_Naming):
    question: str
    answer: pydantic.Json[Any]  # as text, so that the browser rounds no number


class _Forking(_Naming):
    at: StrictInt
    changes: pydantic.Json[dict[str, Any]]


def create_app(store: Store, token: str, advancer: Advancer) -> ASGIApp:
    """The ASGI app over a store."""
    reader = Reader(store, advancer)
    script, style = read_assets("agentgraph.ui", _SCRIPTS), read_assets("agentgraph.ui", ["ui.css"])
    shell = viewer_page(
        "agentgraph", {"store": store.backend.name}, script, style, may_connect=True
    )

    def answer(given: _Answering) -> Json:
        info = store.find(given.id)
        if given.question not in store.load(info.id).record.waiting:
            raise ConflictError("This question is no longer open. Open the run to see why.")
        answers = {given.question: given.answer}
        return {"id": advancer.start(info, "resume", answers=answers, by="agentgraph ui")}

    def recover(given: _Naming) -> Json:
        return {"id": advancer.start(store.find(given.id), "recover")}

    def fork(given: _Forking) -> Json:
        info = store.find(given.id)
        return {"id": advancer.start(info, "fork", at=given.at, changes=given.changes)}

    def download(request: Request) -> Response:
        record = store.load(store.find(request.path_params["id"]).id).record
        return HTMLResponse(run_page(record), headers={"Content-Disposition": "attachment"})

    def route(path: str, model: type[M], handle: Callable[[M], Json], method: str = "GET") -> Route:
        endpoint = _endpoint(model, lambda given: handle(given) | {"waiting": reader.waiting()})
        return Route(f"/api/{path}", endpoint, methods=[method])

    routes = [
        Route("/", lambda _: HTMLResponse(shell)),
        Route("/runs/{id}.html", download),
        route("runs", _Listing, lambda q: reader.runs(q.status, q.graph, q.prefix, q.page)),
        route("inbox", _Listing, lambda q: reader.inbox(q.page)),
        route("runs/{id}", _Viewing, lambda q: reader.run(q.id, q.seen)),
        route("runs/{id}/answer", _Answering, answer, "POST"),
        route("runs/{id}/recover", _Naming, recover, "POST"),
        route("runs/{id}/fork", _Forking, fork, "POST"),
    ]
    return Gate(Starlette(routes=routes, exception_handlers={AgentGraphError: _refuse}), token)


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

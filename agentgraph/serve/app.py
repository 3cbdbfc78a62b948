"""`make_app`, its routes, and the checks that every request passes first."""

import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial, reduce
from operator import or_
from typing import Annotated, Any

from fastapi import APIRouter, Body, FastAPI, Header, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from fastapi.sse import KEEPALIVE_COMMENT, format_sse_event
from pydantic import BaseModel, Field, ValidationError, create_model
from pydantic_core import from_json, to_json
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from agentgraph import Agent, AgentGraphError, GraphError, Schedule, StateError, Store
from agentgraph.distributed.subjects import Subject
from agentgraph.journal.events import Listener, Status
from agentgraph.serve.ag_ui import add_ag_ui
from agentgraph.serve.callers import Caller
from agentgraph.serve.served import Served
from agentgraph.serve.service import Service, as_refusal
from agentgraph.serve.streams import Feed, event_stream
from agentgraph.state.codec import check_depth
from agentgraph.stores.base import impatient
from agentgraph.stores.loading import step_before
from agentgraph.support.functions import is_async
from agentgraph.support.numbers import exact_json
from agentgraph.support.retrying import settled
from agentgraph.support.threads import in_thread

Authenticate = Callable[[Request], Caller | Awaitable[Caller | None] | None]


class Accepted(BaseModel):
    """The request is stored, and the run goes on by itself."""

    id: str


class OpenQuestion(BaseModel):
    """Unless you may answer it, you get only its `id`. `refused` says why an answer was not taken."""

    id: str
    prompt: str | None
    about: Any
    answer_schema: dict[str, Any] | None = Field(alias="schema")
    deadline: float | None
    may_answer: bool
    refused: str | None


def make_app(
    *subjects: Subject | Served,
    store: Store,
    authenticate: Authenticate,
    temporal: str | None = None,
    max_runs: int = 2000,
    max_body: int = 2**20,
    show_errors: bool = False,
    concurrency: int | None = None,
    schedules: Sequence[Schedule] = (),
    on_event: Listener | None = None,
) -> FastAPI:
    """An ASGI app that serves these graphs and agents, each under its name.

    Args:
        authenticate: A function, sync or async, from a request to a `Caller`, or None for a 401.
        temporal: Temporal's HOST:PORT, to leave the runs to its workers. Else the app has its own.
        max_runs: The most of their runs that may be queued or running. More get a 429.
        max_body: The most bytes in a request. More get a 413.
        show_errors: Tell a run's caller the error that failed it.
        concurrency: The most runs of each that its worker advances at once. By default `max_runs`.
        schedules: As for a `Worker`.
        on_event: Gets each event of the runs that its worker advances.
    """
    served = {
        one.name: one for one in (s if isinstance(s, Served) else Served(s) for s in subjects)
    }
    if not subjects or len(served) < len(subjects):
        raise GraphError(
            "make_app takes one or more graphs or agents, each with a name of its own."
        )
    if not callable(authenticate):
        raise GraphError(
            "authenticate is a function from a request to a Caller, or to None for a stranger."
        )
    for option, limit in [("max_runs", max_runs), ("max_body", max_body)]:
        if type(limit) is not int or limit < 1:
            raise GraphError(f"{option} must be a positive integer, not {limit!r}.")
    service = Service(
        served, store, temporal, max_runs, show_errors, concurrency, schedules, on_event
    )

    @asynccontextmanager
    async def lifespan(_: Any) -> AsyncIterator[None]:
        service.start_worker()
        try:
            yield
        finally:
            await in_thread(service.stop_worker)

    app = FastAPI(title=", ".join(served), lifespan=lifespan, redoc_url=None)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=max_body)
    weakref.finalize(app, service.stop_worker, wait=False)

    @app.get("/health", responses={503: {"description": "It cannot take runs."}})
    async def health() -> Response:
        """200 if the store answers and the worker lives. It needs no sign-in."""
        with impatient():
            status = 200 if await service.is_healthy() else 503
        return Response(status_code=status, headers={"Cache-Control": "no-store"})

    # An app that is mounted in another gets no lifespan, so a request starts the worker too.
    app.router.route_class = _authenticated_route(authenticate, service.start_worker)
    for one in served.values():
        _add_start(app.router, service, one)
        if isinstance(one.subject, Agent):
            add_ag_ui(app.router, service, one)
    _add_runs(app.router, service)
    return app


def _add_start(router: APIRouter, service: Service, served: Served) -> None:
    async def start(request: Request, body: Any) -> Accepted:
        options = {name: value for name, value in body if value is not None}
        given, key = options.pop("input"), options.pop("key", None)
        return Accepted(
            id=await service.start(
                served, request.state.caller, given, [key] if key else [], **options
            )
        )

    start.__annotations__["body"] = served.start_type
    router.post(f"/{served.name}/runs", status_code=202, summary=f"Start a run of {served.name}")(
        start
    )


def _add_runs(router: APIRouter, service: Service) -> None:
    views = [
        create_model(
            f"{name} run",
            id=str,
            name=str,
            status=Status,
            output=served.output_type | None if served.output_type else None,
            truncated=bool,
            questions=list[OpenQuestion],
            error=str | None,
        )
        for name, served in service.served.items()
    ]

    @router.get("/runs/{id}", responses={200: {"model": reduce(or_, views)}})
    async def show(request: Request, id: str) -> Response:
        """A run's status, output and questions."""
        return _json(await in_thread(partial(service.view, request.state.caller, id)))

    @router.get("/runs/{id}/events")
    async def events(
        request: Request,
        id: str,
        last_event_id: Annotated[str, Header(pattern=r"^(-1|[0-9]{1,15}(\.[0-9]{1,9})?)$")] = "-1",
    ) -> Response:
        """Server-sent events until the run stops."""
        info = await in_thread(partial(service.own_run, request.state.caller, id))
        served = service.served[info.graph]
        return event_stream(_events(service, served, request.state.caller, info.id, last_event_id))

    @router.get("/questions")
    async def questions(
        request: Request, offset: Annotated[int, Query(ge=0, le=10**9)] = 0
    ) -> Response:
        """The questions that you may answer. `next` is the offset of the next page, if there is one."""
        return _json(await in_thread(partial(service.inbox, request.state.caller, offset)))

    @router.post("/runs/{id}/answers", status_code=202)
    async def answer(
        request: Request, id: str, answers: Annotated[dict[str, Any], Body(min_length=1)]
    ) -> Accepted:
        """Answer questions, by their ids."""
        return Accepted(id=await service.answer(request.state.caller, id, answers))

    @router.post("/runs/{id}/send/{event}", status_code=202)
    async def send(
        request: Request,
        id: str,
        event: str,
        value: Annotated[Any, Body()] = None,
        idempotency_key: Annotated[str | None, Header(min_length=1)] = None,
    ) -> Accepted:
        """Send the body as an event."""
        return Accepted(
            id=await service.send(request.state.caller, id, event, value, idempotency_key)
        )

    @router.post("/runs/{id}/cancel", status_code=202)
    async def cancel(request: Request, id: str) -> Accepted:
        """Cancel a run."""
        return Accepted(id=await service.cancel(request.state.caller, id))


async def _events(
    service: Service, served: Served, caller: Caller, id: str, last_id: str
) -> AsyncIterator[bytes]:
    """A run's server-sent events after the one with `last_id`.

    An id is the number of an event in the journal. If that gave several items, those after the
    first add a dot and their index.
    """
    feed, stop = Feed(served), None
    seq, _, part = last_id.partition(".")
    after = int(seq), int(part or 0)
    start = 0
    if after[0] > 0 and not served.shown_tools:
        start = await in_thread(partial(step_before, service.store.backend, id, after[0]))
    async with aclosing(service.follow(id, start)) as events:
        async for event in events:
            if event is None:
                yield KEEPALIVE_COMMENT
                continue
            for index, item in enumerate(feed.items_for(event)):
                if (event.seq, index) > after:
                    # Hold a stop back, and drop it if the run has gone on since.
                    stop = event.seq if item[0] == "stop" else None
                    if stop is None:
                        yield _sse(*item, f"{event.seq}.{index}" if index else str(event.seq))
    if stop is not None:
        yield _sse("stop", await in_thread(partial(service.view, caller, id)), str(stop))


def _sse(kind: str, data: Any, id: str) -> bytes:
    return format_sse_event(data_str=to_json(data).decode(), event=kind, id=id)


def _json(data: Any) -> Response:
    return Response(
        to_json(data), media_type="application/json", headers={"Cache-Control": "no-store"}
    )


class _Request(Request):
    async def json(self) -> Any:
        try:
            check_depth(from_json(body := await self.body(), allow_inf_nan=False), "it")
            return exact_json(body)
        except (ValueError, StateError) as error:
            raise HTTPException(422, f"The body cannot be read as JSON: {error}") from None


def _authenticated_route(
    authenticate: Authenticate, on_request: Callable[[], None]
) -> type[APIRoute]:
    """A class of route that signs its caller in before it reads a body, and words refusals."""

    async def caller_of(request: Request) -> Caller:
        found = await settled(
            authenticate(request)
            if is_async(authenticate)
            else await in_thread(partial(authenticate, request))
        )
        if found is None:
            raise HTTPException(401, "Sign in first.", {"WWW-Authenticate": "Bearer"})
        if not isinstance(found, Caller):
            raise TypeError(f"authenticate gave a {type(found).__name__}. Return a Caller or None.")
        return found

    class Route(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle = super().get_route_handler()

            async def guard(given: Request) -> Response:
                on_request()
                request = _Request(given.scope, given.receive)
                request.state.caller = await caller_of(request)
                # Another site's page can post with the caller's cookies, but not as JSON.
                is_json = (
                    "json" in request.headers.get("content-type", "").partition(";")[0].lower()
                )
                is_a_browsers_post = request.method == "POST" and "origin" in request.headers
                if (self.body_field or is_a_browsers_post) and not is_json:
                    raise HTTPException(415, "Send the header Content-Type: application/json.")
                try:
                    with impatient():
                        return await handle(request)
                except (RequestValidationError, ValidationError) as error:
                    problems = [
                        {"loc": p["loc"], "msg": p["msg"], "type": p["type"]}
                        for p in error.errors()[:20]
                    ]
                    return JSONResponse({"detail": problems}, 422)
                except AgentGraphError as error:
                    raise as_refusal(error) from None

            return guard

    return Route

"""`make_app`, its routes, and the checks that every request passes first."""

import asyncio
import signal
import threading
import weakref
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterator,
    Sequence,
)
from contextlib import aclosing, asynccontextmanager, contextmanager
from functools import partial, reduce
from operator import or_
from typing import Annotated, Any

from fastapi import (
    APIRouter,
    Body,
    Depends,
    FastAPI,
    Header,
    HTTPException,
    Request,
    Response,
)
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from fastapi.sse import format_sse_event
from pydantic import BaseModel, Field, ValidationError, create_model
from pydantic_core import from_json, to_json
from starlette.types import ASGIApp

from agentgraph import (
    Agent,
    AgentGraphError,
    Client,
    Failure,
    GraphError,
    Schedule,
    StateError,
    Store,
)
from agentgraph.distributed.options import WorkerOptions
from agentgraph.distributed.subjects import Subject
from agentgraph.engine.hooks import own_code
from agentgraph.journal.events import Listener, Status
from agentgraph.serve.ag_ui import add_ag_ui
from agentgraph.serve.ai_sdk import add_ai_sdk
from agentgraph.serve.attachments import attachments_in
from agentgraph.serve.callers import Caller, log
from agentgraph.serve.chat import Chat
from agentgraph.serve.served import Served
from agentgraph.serve.service import Service, as_refusal
from agentgraph.serve.streams import REJOIN_ROUTE, EventStream, Feed, json_response
from agentgraph.serve.threads import Offset, add_threads
from agentgraph.serve.worker import AppWorker
from agentgraph.state.codec import check_depth
from agentgraph.state.schema import load_validator
from agentgraph.stores.base import impatient
from agentgraph.stores.loading import step_before
from agentgraph.support.functions import awaited, is_async
from agentgraph.support.numbers import exact_json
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


class Inbox(BaseModel):
    """`next` is the `offset` of the next page, if there is one."""

    class Entry(OpenQuestion):
        """A question, with its run and who started that."""

        run: str
        caller: str | None

    questions: list[Entry]
    next: int | None


class Refusal(BaseModel):
    """Why the request was refused, in words or for each bad field."""

    class Problem(BaseModel):
        """`loc` is the path to the field."""

        loc: list[str | int]
        msg: str
        type: str

    detail: str | list[Problem]


_REFUSALS: dict[int | str, dict[str, Any]] = {
    status: {"model": Refusal, "description": description}
    for status, description in {
        "401": "You are not signed in.",
        "422": "The input is bad.",
        "4XX": "Not allowed (403), not yours (404), not now (409), too large (413), "
        "not JSON (415), or too many runs (429).",
        "503": "The store cannot be reached, or the server is stopping.",
    }.items()
}


def make_app(
    *subjects: Subject | Served,
    store: Store,
    authenticate: Authenticate,
    temporal: str | None = None,
    max_runs: int = 2000,
    max_body: int = 2**20,
    max_files: int = 8 * 2**20,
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
        max_files: The most bytes in the files of one message to an agent. A request to an agent may
            have four times that beside `max_body`, since front ends send earlier files again.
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
    for option, limit in [("max_runs", max_runs), ("max_body", max_body), ("max_files", max_files)]:
        if type(limit) is not int or limit < 1:
            raise GraphError(f"{option} must be a positive integer, not {limit!r}.")
    client, options = Client(store, temporal), None
    if temporal is None:
        slots = max_runs if concurrency is None else concurrency
        own = [one.subject for one in served.values()]
        options = WorkerOptions.checked(own, slots, schedules, on_event)
    elif concurrency is not None or schedules or on_event:
        raise GraphError(
            "With temporal=, the app has no worker of its own. "
            "Give concurrency, schedules and on_event to the Workers."
        )
    worker = AppWorker(store, options)
    service = Service(served, store, client, worker, max_runs, show_errors)
    load_validator()  # or the first answer would wait for it

    @asynccontextmanager
    async def lifespan(_: Any) -> AsyncIterator[None]:
        worker.start()
        try:
            with _stopping_on_signals(worker):
                yield
        finally:
            await in_thread(worker.stop)

    app = FastAPI(title=", ".join(served), lifespan=lifespan, redoc_url=None)
    app.add_middleware(_as_own_code)
    weakref.finalize(app, worker.begin_to_stop)

    @app.get(
        "/health", response_class=Response, responses={503: {"description": "It cannot take runs."}}
    )
    async def health() -> Response:
        """200 if the store answers and the worker lives. It needs no sign-in."""
        with impatient():
            status = 200 if await worker.is_healthy() else 503
        return Response(status_code=status, headers={"Cache-Control": "no-store"})

    def router(max_bytes: int) -> APIRouter:
        sign_in = HTTPBearer(
            auto_error=False, description="For `authenticate`, if it takes tokens."
        )
        route = _authenticated_route(authenticate, worker, max_bytes)
        return APIRouter(route_class=route, responses=_REFUSALS, dependencies=[Depends(sign_in)])

    plain, with_files = router(max_body), router(max_body + 4 * max_files)
    for one in served.values():
        if isinstance(one.subject, Agent):
            chat = Chat(service, one, max_body, max_files)
            _add_start(with_files, service, one, chat)
            add_threads(with_files, chat.threads)
            add_ag_ui(with_files, chat)
            add_ai_sdk(with_files, chat)
        else:
            _add_start(plain, service, one, None)
    _add_runs(plain, service)
    app.include_router(with_files)
    app.include_router(plain)
    return app


def _as_own_code(app: ASGIApp) -> ASGIApp:
    """Let requests write while a backtest runs in this process."""

    async def call(*arguments: Any) -> None:
        with own_code():
            await app(*arguments)

    return call


@contextmanager
def _stopping_on_signals(worker: AppWorker) -> Iterator[None]:
    """Stop `worker` on SIGINT or SIGTERM. ASGI would tell of them only once all streams have ended."""
    loop, numbers = asyncio.get_running_loop(), (signal.SIGINT, signal.SIGTERM)
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {n: then for n in numbers if is_main and callable(then := signal.getsignal(n))}

    def stop(number: int, frame: Any) -> None:
        loop.call_soon_threadsafe(worker.begin_to_stop)
        handlers[signal.Signals(number)](number, frame)

    for number in handlers:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _add_start(router: APIRouter, service: Service, served: Served, chat: Chat | None) -> None:
    async def start(request: Request, body: Any) -> Accepted:
        caller, options = request.state.caller, {n: v for n, v in body if v is not None}
        given, key = options.pop("input"), options.pop("key", None)
        if chat:
            files = attachments_in(images=options.pop("images"), documents=options.pop("documents"))
            options |= chat.checked_input(given, files)
        if "replace" in options:
            options["replace"] = (await in_thread(service.own_run, caller, body.replace)).id
        return Accepted(
            id=await service.start(served, caller, given, [key] if key else [], **options)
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
        return json_response(await in_thread(service.view, request.state.caller, id))

    @router.get("/runs/{id}/events", **REJOIN_ROUTE)
    async def events(
        request: Request,
        id: str,
        last_event_id: Annotated[str, Header(pattern=r"^(-1|[0-9]{1,15}(\.[0-9]{1,9})?)$")] = "-1",
    ) -> Response:
        """Server-sent events until the run stops, or 204 if you have had that stop."""
        info = await in_thread(service.own_run, request.state.caller, id)
        served, last = service.served[info.graph], int(last_event_id.partition(".")[0])
        read_next = partial(service.store.backend.read, info.id, last + 1, last + 2)
        if last >= 0 and not info.is_due and await in_thread(read_next) == []:
            return Response(status_code=204)  # or an EventSource would come back for ever
        return EventStream(_events(service, served, request.state.caller, info.id, last_event_id))

    @router.get("/questions", responses={200: {"model": Inbox}})
    async def questions(request: Request, offset: Offset = 0) -> Response:
        """The questions that you may answer."""
        return json_response(await in_thread(service.inbox, request.state.caller, offset))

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

    @router.post("/runs/{id}/recover", status_code=202)
    async def recover(request: Request, id: str) -> Accepted:
        """Try your failed turn again, from where it failed."""
        return Accepted(id=await service.recover(request.state.caller, id))


async def _events(
    service: Service, served: Served, caller: Caller, id: str, last_id: str
) -> AsyncGenerator[bytes, None]:
    """A run's server-sent events after the one with `last_id`.

    An id is the number of an event in the journal. If that gave several items, those after the
    first add a dot and their index.
    """
    feed, stop = Feed(served), None
    seq, _, part = last_id.partition(".")
    after = int(seq), int(part or 0)
    try:
        start = 0
        if after[0] > 0 and not served.shown_tools:
            start = await in_thread(step_before, service.store.backend, id, after[0])
        async with aclosing(service.worker.follow(id, start)) as events:
            async for event in events:
                for index, item in enumerate(feed.items_for(event)):
                    if (event.seq, index) > after:
                        # Hold a stop back, and drop it if the run has gone on since.
                        stop = event.seq if item[0] == "stop" else None
                        if stop is None:
                            yield _sse(*item, f"{event.seq}.{index}" if index else str(event.seq))
        if stop is not None:
            run = await in_thread(service.typed, served.name, id)
            yield _sse("stop", await in_thread(service.view_of, caller, run), str(stop))
    except AgentGraphError as error:  # the client rejoins, and learns what is wrong
        if not service.worker.is_stopping:
            log.error("A stream failed: %s", Failure.of(error))


def _sse(kind: str, data: Any, id: str) -> bytes:
    return format_sse_event(data_str=to_json(data).decode(), event=kind, id=id)


class _Request(Request):
    """A request whose body has at most `max_bytes`, and whose JSON keeps every digit of a number."""

    max_bytes: int

    async def stream(self) -> AsyncGenerator[bytes, None]:
        stated, size = self.headers.get("content-length", ""), 0
        problem = HTTPException(413, f"Content Too Large: the limit is {self.max_bytes} bytes.")
        if stated.isdecimal() and float(stated) > self.max_bytes:
            raise problem
        async for chunk in super().stream():
            if (size := size + len(chunk)) > self.max_bytes:
                raise problem
            yield chunk

    async def json(self) -> Any:
        try:
            check_depth(from_json(body := await self.body(), allow_inf_nan=False), "it")
            return exact_json(body)
        except (ValueError, StateError) as error:
            raise HTTPException(422, f"The body cannot be read as JSON: {error}") from None


def _is_cross_site_post(request: Request) -> bool:
    is_same_origin = request.headers.get("sec-fetch-site") == "same-origin"
    return request.method == "POST" and "origin" in request.headers and not is_same_origin


def _authenticated_route(
    authenticate: Authenticate, worker: AppWorker, max_bytes: int
) -> type[APIRoute]:
    """A class of route that signs its caller in before it reads a body, and turns errors into 4xx."""

    async def caller_of(request: Request) -> Caller:
        found = await awaited(
            authenticate(request)
            if is_async(authenticate)
            else await in_thread(authenticate, request)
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
                worker.start()  # an app that is mounted in another gets no lifespan
                request = _Request(given.scope, given.receive)
                request.max_bytes = max_bytes
                request.state.caller = await caller_of(request)
                if worker.is_stopping and request.method != "GET":
                    raise HTTPException(
                        503, "The server is stopping. Try again.", {"Retry-After": "1"}
                    )
                # Another site's page can post with the caller's cookies, but not as JSON.
                media_type = request.headers.get("content-type", "").partition(";")[0].lower()
                if (self.body_field or _is_cross_site_post(request)) and "json" not in media_type:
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

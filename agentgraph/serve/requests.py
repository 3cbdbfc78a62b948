"""What every request passes first, and what a refusal looks like."""

import logging
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.routing import APIRoute
from pydantic import ValidationError
from pydantic_core import from_json

from agentgraph import AgentGraphError, AnswerError, ConflictError, Failure, GraphError, StateError
from agentgraph.serve.callers import Caller
from agentgraph.state.codec import check_depth
from agentgraph.support.functions import is_async
from agentgraph.support.numbers import exact_json
from agentgraph.support.retrying import settled
from agentgraph.support.threads import in_thread

Authenticate = Callable[[Request], Caller | Awaitable[Caller | None] | None]


class _Request(Request):
    async def json(self) -> Any:
        try:
            check_depth(from_json(body := await self.body(), allow_inf_nan=False), "it")
            return exact_json(body)
        except (ValueError, StateError) as error:
            raise HTTPException(422, f"The body cannot be read as JSON: {error}") from None


def guarded_route(authenticate: Authenticate, on_request: Callable[[], None]) -> type[APIRoute]:
    """A kind of route that knows its caller before it reads a body."""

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


def as_refusal(error: AgentGraphError) -> HTTPException:
    """What to tell a caller. Trouble of the server's own goes only to its log."""
    if isinstance(error, ConflictError | AnswerError | StateError | GraphError):
        return HTTPException(409 if isinstance(error, ConflictError) else 422, str(error))
    logging.getLogger("agentgraph").error("A request failed: %s", Failure.of(error))
    return HTTPException(503, "The server cannot do this now. Try again.", {"Retry-After": "5"})


def event_stream(body: Any) -> StreamingResponse:
    """A response of server-sent events, which no proxy should hold back."""
    return StreamingResponse(
        body,
        media_type="text/event-stream",
        headers={"Cache-Control": "no-store", "X-Accel-Buffering": "no"},
    )

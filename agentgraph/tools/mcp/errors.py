"""What went wrong with an MCP request, and whether a call may have taken place even so."""

import httpx2
import mcp
from mcp import types
from mcp.shared.exceptions import ConnectionClosedError
from pydantic import ValidationError

from agentgraph.errors import InDoubtError, MCPError, MCPRefusedError
from agentgraph.support.secrets import redact
from agentgraph.support.text import shorten, visible
from agentgraph.tools.mcp.transports import Transport

_BEFORE_SENDING = (
    httpx2.ConnectError,
    httpx2.ConnectTimeout,
    httpx2.PoolTimeout,
    httpx2.ProxyError,
)
# The SDK and proxies use these codes for an answer that was lost or could not be read, and a
# server's internal error may have come after the tool did its work.
_NO_ANSWER = {
    types.CONNECTION_CLOSED,
    types.REQUEST_TIMEOUT,
    types.PARSE_ERROR,
    types.INTERNAL_ERROR,
}
# With these, the protocol refuses a call before any tool runs. Other codes may be a tool's own.
_NOT_RUN = {types.INVALID_PARAMS, types.METHOD_NOT_FOUND}
_HINTS = {
    401: " Check the credentials in `headers`.",
    403: " Check the credentials in `headers`.",
    404: " Check the URL, which often ends in /mcp.",
    405: " Check the URL, which often ends in /mcp.",
}


def connect_failure(
    transport: Transport, error: BaseException, responses: list[httpx2.Response]
) -> MCPError:
    """The error for a server that did not start or answer."""
    return MCPRefusedError(
        f"Cannot connect to the MCP server {transport.label}: "
        f"{_reason(error, responses)}{transport.stderr_tail()}"
    )


def call_failure(
    transport: Transport, error: Exception, responses: list[httpx2.Response]
) -> MCPError | InDoubtError:
    """The error for a call without a result: refused, failed, or in doubt if it got no answer."""
    reason = _reason(error, responses)
    if not responses and isinstance(error.__cause__, _BEFORE_SENDING):
        return MCPRefusedError(f"The call did not reach the MCP server {transport.label}: {reason}")
    # On the older transport, the answer comes on another stream than the request's own.
    own = [] if transport.is_sse else responses
    if isinstance(error, mcp.MCPError) and _is_answer(error, own):
        if _ran_nothing(error, own):
            return MCPRefusedError(f"The MCP server {transport.label} refused the call: {reason}")
        return MCPError(f"The MCP server {transport.label} answered with an error: {reason}")
    return InDoubtError(
        f"The MCP server {transport.label} gave no result, and the call may have taken place: "
        f"{reason}{transport.stderr_tail()}"
    )


def _is_answer(error: mcp.MCPError, responses: list[httpx2.Response]) -> bool:
    """Whether `error` is the server's verdict on the call, as opposed to a lost answer."""
    if isinstance(error, ConnectionClosedError):
        return False
    if responses:
        last = responses[-1]
        if last.is_client_error or last.is_redirect:
            return True
        # A gateway's 502 or 504, or a web page, says nothing of what the server behind it did.
        kind = last.headers.get("content-type", "").lower()
        if last.status_code != 200 or not kind.startswith(
            ("application/json", "text/event-stream")
        ):
            return False
    return error.code not in _NO_ANSWER


def _ran_nothing(error: mcp.MCPError, responses: list[httpx2.Response]) -> bool:
    """Whether the server's answer shows that the tool was never started."""
    if any(response.is_success for response in responses[:-1]):  # a call of several round trips
        return False
    if responses and not responses[-1].is_success:
        return responses[-1].status_code not in (408, 409)
    return error.code in _NOT_RUN


def _reason(error: BaseException, responses: list[httpx2.Response]) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    hint, refusal = "", responses[-1] if responses and responses[-1].is_error else None
    cause = error if isinstance(error, httpx2.RequestError) else error.__cause__
    if isinstance(cause, httpx2.RequestError) and refusal is None:
        text = str(cause) or type(cause).__name__
        hint = " Check that the server is running."
    elif isinstance(error, ConnectionClosedError) and refusal is None:
        text = "the connection closed"
    elif isinstance(error, ValidationError):
        text = "its answer does not follow the protocol"
    elif isinstance(error, FileNotFoundError | PermissionError | NotADirectoryError):
        text, hint = str(error), " Check the command and `cwd`."
    elif refusal is not None:
        said = error if isinstance(error, mcp.MCPError) else refusal.reason_phrase
        text, hint = f"HTTP {refusal.status_code}, {said}", _HINTS.get(refusal.status_code, "")
    else:
        text = str(error) or type(error).__name__
    return f"{shorten(visible(redact(text)), 1000).rstrip('.')}.{hint}"

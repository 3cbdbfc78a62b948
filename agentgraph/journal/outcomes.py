"""What an error shows about the call that raised it. Classes are known by name, not imported."""

import re
from contextlib import suppress
from functools import reduce
from traceback import walk_tb
from typing import Any, Literal

from agentgraph.errors import RefusedError

ErrorOutcome = Literal["refused", "failed", "in_doubt"]
"""It did not take place; nothing says whether it did; or there is reason to think that it may have."""

_FROM_SAFEST: tuple[ErrorOutcome, ...] = ("refused", "failed", "in_doubt")
_MOST_LINKS = 50
_NO_CONNECTION = re.compile(
    "ConnectionRefusedError|gaierror|SSLCertVerificationError|SMTPConnectError"  # Python's own
    "|ConnectError|ConnectTimeout(Error)?|PoolTimeout|NewConnectionError"  # httpx, requests, urllib3
    "|ClientConnectorError|ConnectionTimeoutError|EndpointConnectionError"  # aiohttp, botocore
)
_NO_ANSWER = re.compile(
    ".*(Timeout|TimedOut|DeadlineExceeded|Disconnected|ConnectionClosed).*|InDoubtError|CutOffError"
    "|Connection(Reset|Aborted)Error|BrokenPipeError|SSLEOFError|IncompleteRead(Error)?"
    "|ReadError|WriteError|RemoteProtocolError|ClientPayloadError|ChunkedEncodingError"
    "|BrokenResourceError|EndOfStream"
)
# These clients have one class for many faults, and tell them apart in words.
_BY_MESSAGE: dict[str, dict[ErrorOutcome, str]] = {
    "psycopg.OperationalError": {
        "refused": "^connection (failed|timeout expired|is bad)|^failed to resolve host",
        "in_doubt": "connection|EOF detected",
    },
    "grpc.RpcError": {
        "refused": r"^.*\s+status = StatusCode\.(INVALID_ARGUMENT|NOT_FOUND|PERMISSION_DENIED"
        r'|UNAUTHENTICATED|FAILED_PRECONDITION|UNAVAILABLE\s+details = "failed to connect)',
        "in_doubt": r"^.*\s+status = StatusCode\.(DEADLINE_EXCEEDED|UNAVAILABLE|INTERNAL|UNKNOWN"
        "|CANCELLED|DATA_LOSS)",
    },
}
_REDIRECTING = ("resolve_redirects", "http_error_302")  # the functions of requests and urllib
_STATUS_PATHS = (
    ("status_code",),
    ("http_status",),
    ("status",),
    ("response", "status_code"),
    ("response", "status"),
    ("response", "ResponseMetadata", "HTTPStatusCode"),
)


def outcome_of(error: BaseException, outside: BaseException | None = None) -> ErrorOutcome:
    """Judge `error` by itself and its causes. `outside` was being handled before the call began."""
    return _judge(error, {id(outside)})


def worst(*outcomes: ErrorOutcome) -> ErrorOutcome:
    """The outcome that leaves the most room for the call to have taken place."""
    return max(outcomes, key=_FROM_SAFEST.index)


def _judge(error: BaseException | None, above: set[int]) -> ErrorOutcome:
    if error is None or id(error) in above or len(above) > _MOST_LINKS:
        return "failed"
    if isinstance(error, RefusedError):
        return "refused"
    above = above | {id(error)}
    if isinstance(error, BaseExceptionGroup):
        return worst(*(_judge(member, above) for member in error.exceptions))
    names = _names(error)
    earlier = _before(error)
    shown: ErrorOutcome | None
    if _made_no_connection(error):
        shown = "refused"
        if (cause := error.__cause__) and not _made_no_connection(cause):
            earlier = _before(cause)  # the cause, such as a timeout of connecting, is part of it
    elif "APIConnectionError" in names:
        shown = None  # an SDK's wrapper, even of a timeout, whose cause says more
    else:
        shown = _by_message(error) or _by_status(error, names)
        if shown is None and any(map(_NO_ANSWER.fullmatch, names)):
            shown = "in_doubt"
    behind = _judge(earlier, above)
    if behind == "in_doubt":
        return behind
    if _follows_a_redirect(error):  # so the first request was taken
        return worst(shown or "failed", "failed")
    if shown:
        return shown
    # An error that merely came while a refusal was being handled may follow a second try.
    if behind == "refused" and any(earlier is held for held in (error.__cause__, *error.args)):
        return "refused"
    return "in_doubt" if any(name.endswith("ConnectionError") for name in names) else "failed"


def _names(error: BaseException) -> list[str]:
    return [cls.__name__ for cls in type(error).__mro__]


def _before(error: BaseException) -> BaseException | None:
    return error.__cause__ if error.__suppress_context__ else error.__context__


def _made_no_connection(error: BaseException) -> bool:
    return any(map(_NO_CONNECTION.fullmatch, _names(error)))


def _follows_a_redirect(error: BaseException) -> bool:
    if _read(error, ("response", "history")) or _read(error, ("history",)):
        return True
    return any(frame.f_code.co_name in _REDIRECTING for frame, _ in walk_tb(error.__traceback__))


def _by_message(error: BaseException) -> ErrorOutcome | None:
    paths = {f"{cls.__module__}.{cls.__name__}" for cls in type(error).__mro__}
    for path in _BY_MESSAGE.keys() & paths:
        for outcome, pattern in _BY_MESSAGE[path].items():
            if re.search(pattern, str(error)):
                return outcome
    return None


def _by_status(error: BaseException, names: list[str]) -> ErrorOutcome | None:
    # Only in the errors of an HTTP client is `code` known to be a status.
    has_code = any("HTTP" in name or "API" in name for name in names)
    for path in (*_STATUS_PATHS, *[("code",)] * has_code):
        if isinstance(status := _read(error, path), int) and 400 <= status < 600:
            if status >= 500 or status == 408:
                return "in_doubt"
            return "failed" if status == 409 else "refused"
    return None


def _read(holder: Any, path: tuple[str, ...]) -> Any:
    with suppress(Exception):  # a property may raise anything
        return reduce(lambda o, n: o[n] if isinstance(o, dict) else getattr(o, n), path, holder)
    return None

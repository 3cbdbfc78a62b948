"""Which errors leave it open whether a call took place. Classes are known by name, not imported."""

import re
from collections.abc import Sequence

_TIMEOUT = re.compile("Timeout|TimedOut|DeadlineExceeded")
_LOST_ON_THE_WAY = frozenset(
    {
        "InDoubtError",
        # The standard library's
        *("ConnectionResetError", "ConnectionAbortedError", "BrokenPipeError", "SSLEOFError"),
        *("IncompleteRead", "IncompleteReadError", "SMTPServerDisconnected"),
        # httpx, aiohttp, requests, botocore, anyio and websockets
        *("ReadError", "WriteError", "RemoteProtocolError", "ServerDisconnectedError"),
        *("ClientPayloadError", "ChunkedEncodingError", "ConnectionClosedError"),
        *("BrokenResourceError", "EndOfStream", "ConnectionClosed"),
    }
)
_GATEWAY_GOT_NO_ANSWER = (502, 504)


def names_a_doubt(classes: Sequence[str]) -> bool:
    """Whether an exception of these classes is a timeout or a connection lost on the way."""
    names = [path.rpartition(".")[2] for path in classes]
    if "NewConnectionError" in names:  # urllib3 files a refused connection under timeouts
        return False
    return any(name in _LOST_ON_THE_WAY or _TIMEOUT.search(name) for name in names)


def is_from_a_gateway(error: BaseException) -> bool:
    """Whether this is how an HTTP client reports that a proxy lost the answer."""
    holders = vars(error), getattr(vars(error).get("response"), "__dict__", {})
    statuses = (
        holder.get(name) for holder in holders for name in ("status_code", "status", "code")
    )
    return any(type(status) is int and status in _GATEWAY_GOT_NO_ANSWER for status in statuses)

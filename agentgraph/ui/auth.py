"""Who may talk to the server. It can approve payments, so every request has to prove itself."""

from secrets import compare_digest

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LOOPBACK_NAMES = ("127.0.0.1", "localhost")
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",  # the page itself carries the rest
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Auth:
    """Lets a request through only with the token, a loopback Host and no foreign Origin.

    The token stays in the URL. A cookie would also go to every other port of this machine.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refusal = self._refusal(Request(scope))
        app = PlainTextResponse(refusal, 403) if refusal else self._app
        await app(scope, receive, send_with_headers)

    def _refusal(self, request: Request) -> str | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        # Any port will do, so that a tunnel can forward another one.
        name, _, port = host.partition(":")
        if name not in _LOOPBACK_NAMES or (port and not port.isdecimal()):
            return "This server answers only as 127.0.0.1 or localhost."
        if origin not in (None, f"http://{host}"):
            return "This server answers only its own page."
        if not compare_digest(request.query_params.get("token", "").encode(), self._token):
            return "The token is missing or old. Open the URL that `agentgraph ui` printed."
        return None

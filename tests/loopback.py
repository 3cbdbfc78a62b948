"""A real HTTP server on 127.0.0.1 that plays scripted responses and keeps the requests.

with Loopback(completion("", tool_call("add", a=1, b=2)), completion("3")) as server:
    model = OpenAIChat(base_url=server.url)
    ...
    assert server.requests[1].json["messages"][-1]["role"] == "tool"
"""

import itertools
import json
import socket
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PATIENCE = 10  # Seconds after which a test that waits for something has failed.
_call_numbers = itertools.count(1)


@dataclass
class Received:
    """A request as the server saw it. Header names are in lower case."""

    path: str
    headers: dict
    body: bytes

    @cached_property
    def json(self):
        return json.loads(self.body)


@dataclass
class Response:
    """What to answer. A body that is not text or bytes is an iterable of pieces, sent one by one.

    With `cut`, the connection drops before the body is complete.
    """

    body: object = ""
    status: int = 200
    content_type: str = "application/json"
    headers: dict = field(default_factory=dict)
    cut: bool = False


def json_response(value, status=200, headers=None):
    """`value` as a JSON body."""
    return Response(json.dumps(value), status, headers=headers or {})


def error_response(status, message="It failed.", code=None, headers=None, **fields):
    """An error in OpenAI's shape."""
    return json_response({"error": {"message": message, "code": code, **fields}}, status, headers)


def event(value):
    """One server-sent event that holds `value`: text as it is, anything else as JSON."""
    return f"data: {value if isinstance(value, str) else json.dumps(value)}\n\n"


def event_stream(*values, cut=False):
    """A stream with an event for each value."""
    return Response([event(value) for value in values], content_type="text/event-stream", cut=cut)


def chunk(finish=None, **delta):
    """One chunk of a streamed chat completion."""
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return {"id": "chat-1", "object": "chat.completion.chunk", "choices": [choice]}


def tool_call(name, raw=None, call_id=None, /, **arguments):
    """A call for `completion`. `raw` is the arguments' text, for JSON that is broken."""
    return {
        "id": f"call_{next(_call_numbers)}" if call_id is None else call_id,
        "type": "function",
        "function": {"name": name, "arguments": json.dumps(arguments) if raw is None else raw},
    }


def completion(text="", *calls, finish=None, usage=(10, 5), **fields):
    """A chat completion, streamed if the request asks. `fields` go into its message."""
    finish = finish or ("tool_calls" if calls else "stop")
    counts = {"prompt_tokens": usage[0], "completion_tokens": usage[1], "total_tokens": sum(usage)}
    message = {"role": "assistant", "content": text or None, **fields}
    if calls:
        message["tool_calls"] = calls
    choice = {"index": 0, "message": message, "finish_reason": finish}
    head = {"id": "chat-1", "object": "chat.completion", "created": 0, "model": "loopback"}
    whole = json_response({**head, "choices": [choice], "usage": counts})

    chunks = [chunk(role="assistant", **fields), *(chunk(content=p) for p in _pieces(text))]
    for index, call in enumerate(calls):
        opening = {**call, "index": index, "function": {**call["function"], "arguments": ""}}
        chunks.append(chunk(tool_calls=[opening]))
        for piece in _pieces(call["function"]["arguments"]):
            chunks.append(chunk(tool_calls=[{"index": index, "function": {"arguments": piece}}]))
    streamed = event_stream(*chunks, chunk(finish), {"choices": [], "usage": counts}, "[DONE]")
    return lambda request: streamed if request.json.get("stream") else whole


def _pieces(text, size=4):
    return [text[start : start + size] for start in range(0, len(text), size)]


class Loopback:
    """The server. Each step of its script is a `Response` or a function from request to step.

    `then` answers every request after the script. `connections` counts those ever accepted.
    """

    def __init__(self, *script, then=None):
        self.requests = []
        self.connections = 0
        self.then = then or error_response(400, "The loopback server's script has run out.")
        self._script = deque(script)
        self._open = set()
        self._changed = threading.Condition()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.loopback = self
        self.url = f"http://127.0.0.1:{self._server.server_address[1]}/v1"
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()
        with self._changed:
            for connection in self._open:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def play(self, *script):
        """Add steps to the script."""
        self._script.extend(script)

    def all_closed(self):
        """Wait for clients to close every connection, and tell whether they did."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._open, PATIENCE)

    def _answer(self, request):
        with self._changed:
            self.requests.append(request)
            step = self._script.popleft() if self._script else self.then
        while callable(step):
            step = step(request)
        return step

    def _opened(self, connection):
        with self._changed:
            self.connections += 1
            self._open.add(connection)

    def _closed(self, connection):
        with self._changed:
            self._open.discard(connection)
            self._changed.notify_all()


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def server_bind(self):
        # The base class also looks up the host's name, which can take seconds.
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.loopback._opened(self.connection)
        try:
            with suppress(ConnectionError):
                super().handle()
        finally:
            self.server.loopback._closed(self.connection)

    def do_POST(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        response = self.server.loopback._answer(Received(self.path, headers, body))
        fields = {"Content-Type": response.content_type, **response.headers}
        if isinstance(response.body, str | bytes):
            content = _as_bytes(response.body)
            fields["Content-Length"] = len(content) + response.cut
            self.wfile.write(_head(response.status, fields) + content)
        else:
            self.wfile.write(_head(response.status, {**fields, "Transfer-Encoding": "chunked"}))
            for piece in filter(None, map(_as_bytes, response.body)):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
            if not response.cut:
                self.wfile.write(b"0\r\n\r\n")
        self.close_connection |= response.cut

    do_GET = do_POST


def _head(status, fields):
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"HTTP/1.1 {status} Scripted\r\n{lines}\r\n".encode()


def _as_bytes(piece):
    return piece.encode() if isinstance(piece, str) else piece

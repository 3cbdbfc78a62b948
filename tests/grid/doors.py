"""The ways in, each with the same verbs: start, replace, answer, send, cancel and recover.

A verb returns once its request is taken, or raises `Refused`. `rest` waits for what follows. Every
door names a run by its key wherever it can.
"""

import asyncio
import copy
import json
import socket
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from urllib.parse import quote

import httpx2
import pytest

from agentgraph import AgentGraphError, Client, Worker, open_store
from agentgraph.agent import Update
from tests.cli.driving import cli
from tests.grid.depths import DEPTHS, Customer, Task
from tests.servers import eventually


class Refused(Exception):
    """A door did not take a request."""


@dataclass
class Turn:
    """A customer's message. Its `key` and `thread` are unique among theirs alone."""

    depth: str
    customer: Customer
    text: str
    key: str
    thread: str | None
    earlier: list = field(default_factory=list)  # the turns before it
    shown: list = field(default_factory=list)  # what its door has shown as it ran
    hang_up = None  # while a call or a request is following it, what gives that up

    @property
    def subject(self):
        return copy.copy(DEPTHS[self.depth])  # as another process would have it

    @property
    def given(self):
        """What its run starts from."""
        return Task(query=self.text) if self.depth == "graph" else self.text

    @property
    def given_as_json(self):
        return {"query": self.text} if self.depth == "graph" else self.text

    @property
    def tags(self):
        return {"caller": self.customer.name}

    @property
    def name(self):
        """Its key in a store that others share."""
        return f"{self.customer.name} {self.key}"

    @property
    def labels(self):
        thread = self.thread and f"{self.customer.name} {self.thread}"
        return {"key": self.name, "tags": self.tags} | ({"thread": thread} if thread else {})


class Door:
    def __init__(self, stack, request, folder):
        self.location = str(folder / f"{type(self).__name__}.db")
        self.store = stack.enter_context(open_store(self.location))

    def info(self, turn):
        """Where the customer's latest run stands."""
        return self.store.runs(tags=turn.tags, limit=1)[0]

    def rest(self, turn):
        """The run, once it has gone as far as it can."""
        eventually(lambda: not ((info := self.info(turn)).is_due or info.owned))
        return self.store.load(self.info(turn).id)

    def take_over(self, turn):
        """Go on with a run whose process has died."""
        self.recover(turn)

    def shown(self, turn):
        """All that the customer has been shown."""
        return str([*turn.shown, self.rest(turn).state["answer"]])


@contextmanager
def refusing():
    try:
        yield
    except AgentGraphError as error:
        raise Refused(error) from error


class Sync(Door):
    def start(self, turn, **options):
        self.call(turn, "run", turn.given, **turn.labels, **options)

    def replace(self, turn, old):
        self.start(turn, replace=old.name)

    def answer(self, turn, question, value):
        self.call(turn, "resume", turn.name, {question.id: value}, by=turn.customer.name)

    def send(self, turn, name, value, key):
        self.call(turn, "send", turn.name, name, value, idempotency_key=key)

    def recover(self, turn):
        self.call(turn, "recover", turn.name)

    def cancel(self, turn):
        with refusing():
            turn.hang_up() if turn.hang_up else self.store.cancel(turn.name)

    def call(self, turn, verb, *args, **options):
        events = []
        with refusing():
            try:
                self.invoke(turn, verb, events.append, *args, store=self.store, **options)
            except Exception as error:
                if not (events and getattr(error, "run", None)):  # or else the run has failed
                    raise
        turn.shown += [e.data for e in events if isinstance(getattr(e, "data", None), Update)]

    def invoke(self, turn, verb, hear, *args, **options):
        getattr(turn.subject, verb)(*args, on_event=hear, **options)


class Async(Sync):
    """Cancels a run that is under way by cancelling its task."""

    def invoke(self, turn, verb, hear, *args, **options):
        async def main():
            loop, task = asyncio.get_running_loop(), asyncio.current_task()

            async def cancel():
                task.cancel()

            turn.hang_up = lambda: asyncio.run_coroutine_threadsafe(cancel(), loop).result()
            await getattr(turn.subject, f"a{verb}")(*args, on_event=hear, **options)

        with suppress(asyncio.CancelledError):
            try:
                asyncio.run(main())
            finally:
                turn.hang_up = None


class Stream(Sync):
    """Cancels a run that is under way by leaving its stream."""

    def invoke(self, turn, verb, hear, *args, **options):
        left = []
        if turn.depth != "own_run":  # whose events are not in this stream, so the store is asked
            turn.hang_up = lambda: left.append(True)
        method = getattr(turn.subject, "stream" if verb == "run" else f"stream_{verb}")
        try:
            with method(*args, **options) as stream:
                for event in stream:
                    hear(event)
                    if left:
                        break
        finally:
            turn.hang_up = None


class Command(Door):
    def start(self, turn):
        labels = turn.labels | {"tags": None, "tag": f"caller={turn.customer.name}"}
        options = [f"--{name}={value}" for name, value in labels.items() if value]
        given = json.dumps(turn.given_as_json) if turn.depth == "graph" else turn.text
        self.command(turn, "run", f"tests.grid.depths:{turn.depth}", given, *options)

    def replace(self, turn, old):
        target, thread = f"tests.grid.depths:{turn.depth}", turn.labels["thread"]
        self.command(turn, "chat", target, "--thread", thread, stdin="/retry\n")

    def answer(self, turn, question, value):
        options = ["--question", question.id, "--by", turn.customer.name]
        self.command(turn, "answer", turn.name, json.dumps(value), *options)

    def send(self, turn, name, value, key):
        self.command(turn, "send", turn.name, name, json.dumps(value), "--idempotency-key", key)

    def recover(self, turn):
        self.command(turn, "recover", turn.name)

    def cancel(self, turn):
        self.command(turn, "cancel", turn.name)

    def command(self, turn, *words, **options):
        drawing = [] if words[0] in ("chat", "cancel") else ["--draw", "run.dot"]  # needs no layout
        result = cli(*words, *drawing, "--store", self.location, code=None, **options)
        turn.shown.append(result.output)
        if result.exit_code == 2:
            raise Refused(result.output)


class EmbeddedWorker(Door):
    def __init__(self, stack, request, folder):
        super().__init__(stack, request, folder)
        self.client = Client(self.store)

    def rest(self, turn):
        Worker(DEPTHS[turn.depth], store=self.store).serve(once=True)
        return super().rest(turn)

    def take_over(self, turn):
        """A worker does so unasked."""

    def start(self, turn, **options):
        self.client.submit(turn.subject, turn.given, **turn.labels, **options)

    def replace(self, turn, old):
        self.start(turn, replace=old.name)

    def answer(self, turn, question, value):
        with refusing():
            self.client.answer(turn.name, {question.id: value}, by=turn.customer.name)

    def send(self, turn, name, value, key):
        with refusing():
            self.client.send(turn.name, name, value, idempotency_key=key)

    def recover(self, turn):
        with refusing():
            self.client.recover(turn.name)

    def cancel(self, turn):
        with refusing():
            self.client.cancel(turn.name)


class TemporalWorker(EmbeddedWorker):
    def __init__(self, stack, request, folder):
        self.location = url = request.getfixturevalue("postgres").new_database()
        temporal = request.getfixturevalue("temporal")
        from tests.distributed.fleet import serving

        # So that no developer's own profile is read.
        stack.enter_context(pytest.MonkeyPatch.context()).setenv(
            "TEMPORAL_CONFIG_FILE", str(folder / "temporal.toml")
        )
        self.store = stack.enter_context(open_store(url))
        self.client = Client(self.store, temporal.address)
        stack.enter_context(serving(url, temporal, *DEPTHS.values()))

    rest = Door.rest

    def take_over(self, turn):
        with suppress(Refused):  # since the sweep, which comes once a minute, was first
            self.recover(turn)


class Inbox(EmbeddedWorker):
    """The requests of the web interface's pages, on runs that a program has left to workers."""

    def __init__(self, stack, request, folder):
        super().__init__(stack, request, folder)
        pytest.importorskip("agentgraph.ui.server", reason="needs the ui extra")
        from tests.ui.serving import serving
        from tests.ui.test_server import client_for

        url = stack.enter_context(serving(self.store, workers=self.client))
        self.http = stack.enter_context(client_for(url))

    def answer(self, turn, question, value):
        self.post(turn, "answer", question=question.id, answer=json.dumps(value))

    def send(self, turn, name, value, key):
        self.post(turn, "send", name=name, value=json.dumps(value))

    def recover(self, turn):
        self.post(turn, "recover")

    def cancel(self, turn):
        self.post(turn, "cancel")

    def post(self, turn, verb, **body):
        _taken(self.http.post(f"/api/runs/{turn.name}/{verb}", json=body))


def _taken(response):
    if response.is_client_error:
        raise Refused(response.status_code, response.read().decode())
    return response.raise_for_status()


def _authenticate(request):
    from agentgraph.serve import Caller

    name = request.headers["authorization"].removeprefix("Bearer ")
    return Caller(
        name, may_answer=lambda run, _: run.tags["caller"] == name, may_send=True, may_cancel=True
    )


class Http(Door):
    def __init__(self, stack, request, folder):
        self.site = request.getfixturevalue("site")
        self.location, self.store = str(folder / "served.db"), self.site.store

    @staticmethod
    def serving(folder):
        pytest.importorskip(
            "agentgraph.serve", reason="needs the serve extra", exc_type=ImportError
        )
        from agentgraph.serve import Served
        from tests.serve.serving import serving

        served = [
            Served(subject, output=["answer"])
            if name == "graph"
            else Served(subject, show_tools=[one.name for one in subject.tools])
            for name, subject in DEPTHS.items()
        ]
        return serving(*served, location=str(folder / "served.db"), authenticate=_authenticate)

    def request(self, turn, method, path, body=None, headers=(), stream=False):
        http, signed = self.site[""].http, {"Authorization": f"Bearer {turn.customer.name}"}
        request = http.build_request(method, path, json=body, headers=signed | dict(headers))
        return _taken(http.send(request, stream=stream))

    def start(self, turn, **options):
        body = {"input": turn.given_as_json, "key": turn.key, **options}
        body |= {"thread": turn.thread} if turn.thread else {}
        self.request(turn, "POST", f"/{turn.depth}/runs", body)

    def replace(self, turn, old):
        self.start(turn, replace=old.key)

    def path(self, turn):
        return f"/runs/{turn.key}"

    def answer(self, turn, question, value):
        self.request(turn, "POST", f"{self.path(turn)}/answers", {question.id: value})

    def send(self, turn, name, value, key):
        self.request(
            turn, "POST", f"{self.path(turn)}/send/{name}", value, {"Idempotency-Key": key}
        )

    def recover(self, turn):
        self.request(turn, "POST", f"{self.path(turn)}/recover")

    def cancel(self, turn):
        self.request(turn, "POST", f"{self.path(turn)}/cancel")

    def take_over(self, turn):
        """The server's worker does so unasked."""

    def reaches(self, turn, theirs, question):
        """Requests of this turn's customer that name someone else's run, by its id or its key."""
        for name in (theirs.id, theirs.key):
            path, start = f"/runs/{quote(name, safe='')}", {"input": turn.text, "thread": "t"}
            yield partial(self.request, turn, "GET", path)
            yield partial(self.request, turn, "POST", f"{path}/answers", {question.id: True})
            yield partial(self.request, turn, "POST", f"{path}/cancel")
            if turn.depth != "graph":
                yield partial(
                    self.request, turn, "POST", f"/{turn.depth}/runs", start | {"replace": name}
                )

    def shown(self, turn):
        paths = [f"{self.path(turn)}/events"]
        paths += [f"/{turn.depth}/threads/{turn.thread}"] if turn.thread else []
        return str([*turn.shown, *(self.request(turn, "GET", path).text for path in paths)])


class Chat(Http):
    """Stops a turn that is under way by closing its request. Only approvals go by the protocol."""

    def path(self, turn):
        return f"/runs/{self.info(turn).id}"

    def talk(self, turn, body):
        path = f"/{turn.depth}/{self.route}"
        response = self.request(turn, "POST", path, body, stream=True)
        connection = response.extensions["network_stream"].get_extra_info("socket")
        before, turn.hang_up = turn.hang_up, partial(connection.shutdown, socket.SHUT_RDWR)
        try:
            text = response.read().decode()
        except httpx2.RemoteProtocolError:  # as after hanging up
            text = ""
        finally:
            turn.hang_up = before
        if '"code":"refused"' in text:
            raise Refused(text)
        turn.shown.append(text)

    def answer(self, turn, question, value):
        if not isinstance(value, bool):
            return super().answer(turn, question, value)
        return self.approve(turn, f"{self.info(turn).id}.{question.id}", value)

    def reaches(self, turn, theirs, question):
        for name in (theirs.id, theirs.key):
            yield partial(self.approve, turn, f"{name}.{question.id}", True)

    def cancel(self, turn):
        if not self.info(turn).is_due:
            return super().cancel(turn)
        eventually(lambda: turn.hang_up)()
        return eventually(lambda: self.store.backend.is_asked_to_cancel(self.info(turn).id))


class AgUi(Chat):
    route, attempts = "ag-ui", count()

    def body(self, turn, attempt):
        said = [{"id": t.key, "role": "user", "content": t.text} for t in (*turn.earlier, turn)]
        return {"threadId": turn.thread or "t", "runId": str(attempt), "messages": said}

    def start(self, turn):
        self.talk(turn, self.body(turn, turn.key))

    def replace(self, turn, old):
        self.talk(turn, self.body(old, next(self.attempts)))

    def approve(self, turn, id, value):
        resume = [{"interruptId": id, "status": "resolved", "payload": {"approved": value}}]
        self.talk(turn, self.body(turn, next(self.attempts)) | {"resume": resume})


class AiSdk(Chat):
    route = "ai-sdk"

    def start(self, turn, **more):
        message = {"id": turn.key, "role": "user", "parts": [{"type": "text", "text": turn.text}]}
        self.talk(turn, {"id": turn.thread or "t", "messages": [message], **more})

    def replace(self, turn, old):
        self.start(old, trigger="regenerate-message")

    def approve(self, turn, id, value):
        approval = {"id": id, "approved": value}
        part = {"type": "tool-refund", "state": "approval-responded", "approval": approval}
        message = {"id": id.partition(".")[0], "role": "assistant", "parts": [part]}
        self.talk(turn, {"id": turn.thread or "t", "messages": [message]})


DOORS = {
    "sync": Sync,
    "async": Async,
    "stream": Stream,
    "command": Command,
    "inbox": Inbox,
    "http": Http,
    "ag_ui": AgUi,
    "ai_sdk": AiSdk,
    "embedded_worker": EmbeddedWorker,
    "temporal_worker": TemporalWorker,
}

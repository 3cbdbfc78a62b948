"""Streaming a run to its caller.

`Follower` gives a journal's events as they are stored. `Feed` turns them into the items that the
caller may see: text, progress, tool calls and stops, each once. A route puts those in its format,
and an `EventStream` sends them.
"""

import asyncio
import threading
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, Protocol

from fastapi.responses import Response, StreamingResponse
from fastapi.sse import KEEPALIVE_COMMENT
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from agentgraph import Agent, StateError, Store, StoreError
from agentgraph.agent.display import ASIDE
from agentgraph.journal import events as ev
from agentgraph.serve.served import Served
from agentgraph.stores.last_turns import finished_turn
from agentgraph.stores.live_status import Polling
from agentgraph.stores.loading import decoded
from agentgraph.support.threads import in_thread

_PAGE = 200
_PAGE_BYTES = 2**18
_READS_AT_ONCE = 4
_LOOK_SECONDS = 5
KEEPALIVE_SECONDS = 10
_EVENTS = {"description": "Server-sent events.", "content": {"text/event-stream": {"schema": {}}}}
STREAM_ROUTE: dict[str, Any] = {"response_class": Response, "responses": {200: _EVENTS}}
REJOIN_ROUTE: dict[str, Any] = STREAM_ROUTE | {
    "responses": {200: _EVENTS, 204: {"description": "There is nothing more."}}
}
"""The options of a route that gives an `EventStream`, and of one that may have none to give."""
Item = tuple[str, dict[str, Any]]


@dataclass
class _Visit:
    """What one visit to a node has emitted. A node that runs again emits it all again."""

    texts: dict[str, tuple[str, int]] = field(default_factory=dict)  # an id and a length, by key
    sent: dict[str, int] = field(default_factory=dict)  # a hash, by place
    retracted: set[str] = field(default_factory=set)  # keys whose text may be emitted again
    is_retrying: bool = False


class Feed:
    """Turns a run's events, in order, into the items that its caller may see.

    It needs them all, or if it shows no tools, all from a step of the run's own graph on.

    The caller gets models' text from the `stream` nodes, and from the children that those call.
    An agent that `streams_replies` adds its own, and nothing of its sub-agents'.
    """

    def __init__(self, served: Served) -> None:
        self._served = served
        self._node: str | None = None  # that the run itself is in
        self._visits: defaultdict[int, _Visit] = defaultdict(_Visit)
        self._calls: dict[str, bool] = {}  # whether each that was shown has its result, by id

    def items_for(self, event: ev.Stored) -> list[Item]:
        """What to send for the next event."""
        item = self._item_for(event) if self._is_for_the_caller(event) else None
        if isinstance(event, ev.StepFinished) and not event.scope and self._served.shown_tools:
            return list(self._tool_items(event))
        return [item] if item else []

    def _item_for(self, event: ev.Stored) -> Item | None:
        visit = self._visits[event.scope]
        match event:
            case (
                ev.Emitted(key=str(key), data="retract") | ev.EffectFailed(key=key, retrying=False)
            ):
                visit.retracted.add(key)
                return _retraction(visit, key)
            case ev.Emitted(key=str(key)) if key:
                return None if key in visit.retracted else _text(visit, key, event)
            case ev.Emitted():
                if event.place:
                    then = visit.sent.get(event.place)
                    now = visit.sent[event.place] = hash(to_json([event.data, event.text]))
                    # A retry may have something new to say, such as that it is one.
                    if then is not None and (then == now or not visit.is_retrying):
                        return None
                if event.key is not None:  # an `Update` of the node's own making
                    return "text", {"id": str(event.seq), "text": event.text}
                return "progress", {"data": event.data}
            case ev.EffectStarted():
                visit.retracted.discard(event.key)
                return _retraction(visit, event.key)
            case ev.StepFinished():
                del self._visits[event.scope]
            case ev.RunResumed() | ev.AttemptFailed():
                visit.is_retrying = isinstance(event, ev.AttemptFailed)
            case ev.RunStopped():
                return "stop", {"status": event.status}
        return None

    def _is_for_the_caller(self, event: ev.Stored) -> bool:
        is_named = self._node in self._served.streamed_nodes
        match event:
            case ev.RunStarted(node=node) | ev.CodeChanged(node=node) if not event.scope:
                self._node = node
            case ev.StepFinished() if not event.scope:
                self._node = event.target
            case ev.Emitted(key=str(), data="retract"):
                return True
            case ev.Emitted(key=str()) if event.data == ASIDE:
                return is_named and not event.scope
            case ev.Emitted() if event.scope:
                is_a_graphs = not isinstance(self._served.subject, Agent)
                return is_named or (event.key is None and is_a_graphs)
            case ev.Emitted(key=str(key)) if key:
                return is_named or self._served.streams_replies
        return True

    def _tool_items(self, event: ev.StepFinished) -> Iterator[Item]:
        """Tool calls and results as they enter the history, which is after any node has edited them."""
        for message in messages_added_by(event):
            for call in message.get("tool_calls", ()):
                if call["name"] in self._served.shown_tools and call["id"] not in self._calls:
                    self._calls[call["id"]] = False
                    yield "tool_call", {n: call[n] for n in ("id", "name", "arguments")}
            if self._calls.get(id := message.get("tool_call_id", "")) is False:
                self._calls[id] = True
                # An error's text stays on the server, as a run's does.
                is_error = bool(message.get("is_error"))
                text = "" if is_error else message.get("text", "")
                yield "tool_result", {"id": id, "text": text, "is_error": is_error}


def messages_added_by(step: ev.StepFinished) -> Iterator[dict[str, Any]]:
    """What a step of an agent added to its history."""
    for change in step.patch:
        if change["path"] == ["messages"]:
            yield from change.get("value") or ()


def _retraction(visit: _Visit, key: str) -> Item | None:
    return ("retract", {"id": visit.texts.pop(key)[0]}) if key in visit.texts else None


def _text(visit: _Visit, key: str, event: ev.Emitted) -> Item | None:
    if not event.text:
        return None
    id, length = visit.texts.get(key, (str(event.seq), 0))
    # A reply that comes from the journal is emitted whole, though some of it may have been sent.
    text = event.text if event.more else event.text[length:]
    visit.texts[key] = id, length + len(text)
    return ("text", {"id": id, "text": text}) if text else None


class _Reader:
    """One stream's buffer of events, up to `_PAGE_BYTES`. What does not fit is read from the store."""

    def __init__(self) -> None:
        self.events: deque[tuple[ev.Stored, int]] = deque()  # each with the bytes heard up to it
        self.heard = self.taken = 0
        self.last = -1  # the number of the last event, whether it fitted or not
        self.count = 8  # of the lines to ask the store for, which follows their size
        self.woken = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._is_waking = False

    def wake(self) -> None:
        """Set `woken` from any thread, once for a batch of events."""
        if not self._is_waking:
            self._is_waking = True
            with suppress(RuntimeError):  # its loop has closed
                self._loop.call_soon_threadsafe(self._set)

    def _set(self) -> None:
        self._is_waking = False
        self.woken.set()

    def put(self, event: ev.Stored, size: int) -> None:
        self.last = event.seq
        if self.heard - self.taken + size <= _PAGE_BYTES:
            self.heard += size
            self.events.append((event, self.heard))

    def take(self, seq: int) -> list[ev.Stored]:
        """Empty the buffer, and give its events from `seq` on.

        Gives none, so that the store is read, if one is missing or the run may go on after a stop.
        """
        events = []
        for _ in range(len(self.events)):
            event, self.taken = self.events.popleft()
            if event.seq >= seq:
                events.append(event)
        is_whole = [event.seq for event in events] == list(range(seq, seq + len(events)))
        if not (events and is_whole):
            return []
        return events if _is_the_end(events[-1]) or events[-1].kind != "run_stopped" else []


def _is_the_end(event: ev.Stored) -> bool:
    return isinstance(event, ev.RunStopped) and event.status == "done"


class Follower:
    """Follows the journals of a store for any number of readers. A slow reader holds no run back."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._readers: dict[str, tuple[_Reader, ...]] = {}
        self._lock = threading.Lock()
        self._reading = threading.Semaphore(_READS_AT_ONCE)
        self.is_closed = False

    def close(self) -> None:
        """End each `follow` with a `StoreError`."""
        self.is_closed = True
        for readers in list(self._readers.values()):
            for reader in readers:
                reader.wake()

    def hear(self, event: ev.Event) -> None:
        """Pass an event from a worker in this process to its run's readers, from any thread."""
        if isinstance(event, ev.Progress) or not (readers := self._readers.get(event.run_id)):
            return
        try:
            size = len(ev.encode(event))
        except StateError:  # it fits the journal only by pointing at earlier texts
            size = _PAGE_BYTES + 1
        for reader in readers:
            reader.put(event, size)
            if event.kind in ("emitted", "step_finished", "run_stopped"):
                reader.wake()

    async def follow(
        self, id: str, is_heard: Callable[[str], bool], start: int = 0
    ) -> AsyncGenerator[ev.Stored, None]:
        """A run's events from `start` until it stops.

        While a run `is_heard`, `hear` gets its events. Otherwise the store is polled for them.
        """
        reader = _Reader()
        with self._lock:
            self._readers[id] = (*self._readers.get(id, ()), reader)
        try:
            seq, polling = start, Polling()
            while True:
                reader.woken.clear()
                if self.is_closed:
                    raise StoreError("The server is stopping.")
                events, has_more, has_stopped = reader.take(seq), False, False
                if events:
                    has_more, has_stopped = reader.last > events[-1].seq, _is_the_end(events[-1])
                else:
                    events, has_more, has_stopped = await in_thread(self._read, reader, id, seq)
                for event in events:
                    yield event
                seq += len(events)
                if has_stopped and not has_more:
                    return
                if events:
                    polling.reset()
                if has_more:
                    seconds = 0.0
                elif is_heard(id):
                    seconds = _LOOK_SECONDS
                else:
                    seconds = polling.pause()
                with suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await reader.woken.wait()
        finally:
            with self._lock:
                if others := tuple(other for other in self._readers.pop(id) if other is not reader):
                    self._readers[id] = others

    def _read(self, reader: _Reader, id: str, seq: int) -> tuple[list[ev.Stored], bool, bool]:
        """A page from `seq` on, whether there may be more, and whether the run had stopped."""
        backend = self._store.backend
        if kept := finished_turn(backend, id):
            return kept.events[seq:], False, True
        # A page may be huge until it is cut to size, so only a few are read at once.
        with self._reading:
            # Read the status first: if the run had stopped by then, the lines include its stop.
            info, asked = self._store.info(id), reader.count
            lines = backend.read(id, seq, seq + asked)
            fitting = bisect_right(list(accumulate(map(len, lines))), _PAGE_BYTES)
            has_more = len(lines) == asked or max(fitting, 1) < len(lines)
            if fitting < len(lines):
                reader.count = max(fitting, 1)
                del lines[reader.count :]
            elif has_more:
                reader.count = min(2 * asked, _PAGE)
            events = decoded(backend, id, lines)
        return events, has_more, not info.is_due


class Watcher(Protocol):
    """Is told when a response begins and ends."""

    def open(self) -> None: ...
    async def close(self, is_abandoned: bool) -> None: ...


class EventStream(StreamingResponse):
    """Server-sent events, with a comment now and then, so that no proxy takes them for dead.

    A `watcher` learns whether the client left early. A server that drops the response is not that.
    """

    def __init__(
        self,
        events: AsyncGenerator[Any, None],
        watcher: Watcher | None = None,
        headers: Mapping[str, str] = {},
    ) -> None:
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no", **headers}
        super().__init__(events, media_type="text/event-stream", headers=headers)
        self._events = events
        self._watcher = watcher

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def put(body: bytes | str, more: bool = True) -> None:
            body = body.encode() if isinstance(body, str) else body
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async def pump() -> None:
            async with aclosing(self._events) as events:
                async for event in events:
                    await put(event)

        if self._watcher:
            self._watcher.open()
        tasks, is_abandoned = [], False
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            tasks = [*map(asyncio.create_task, (pump(), self.listen_for_disconnect(receive)))]
            wait = partial(asyncio.wait, tasks, return_when=asyncio.FIRST_COMPLETED)
            while not (await wait(timeout=KEEPALIVE_SECONDS))[0]:
                await put(KEEPALIVE_COMMENT)
            is_abandoned = not tasks[0].done()
            if not is_abandoned:
                tasks[0].result()
                await put(b"", more=False)
        except OSError:  # as some servers say that the client has gone
            is_abandoned = True
        finally:
            for task in tasks:
                task.cancel()
            if self._watcher:
                await self._watcher.close(is_abandoned)


def json_response(data: Any) -> Response:
    """A response that no cache keeps."""
    return Response(
        to_json(data), media_type="application/json", headers={"Cache-Control": "no-store"}
    )

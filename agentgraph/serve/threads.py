"""A caller's threads with a served agent: finding, listing, reading and deleting them."""

from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any, Literal
from urllib.parse import unquote

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import BaseModel

from agentgraph import Run, RunInfo
from agentgraph.agent.threads import previous_of
from agentgraph.journal.events import Status
from agentgraph.journal.fold import Record
from agentgraph.serve.callers import Caller, owns, scoped_name
from agentgraph.serve.replies import Reply, call_id_of, is_front_end_call, shown_waits, taker_of
from agentgraph.serve.served import RunId, Served
from agentgraph.serve.service import Service
from agentgraph.serve.streams import Item, json_response
from agentgraph.stores.base import CALLER
from agentgraph.stores.loading import load_in_order
from agentgraph.support.threads import in_thread

_BATCH = 50
Offset = Annotated[int, Query(ge=0, le=10**9)]
Limit = Annotated[int, Query(ge=1, le=200)]


class ThreadList(BaseModel):
    """`next` is the `offset` of the next page, if there is one."""

    class Thread(BaseModel):
        """`status` is its last turn's, or `paused` while any is. `title` is its first message."""

        thread: str
        status: Status
        title: str

    threads: list[Thread]
    next: int | None


class History(BaseModel):
    """`next` is the `before` of the page with earlier messages, if there is one."""

    class Said(BaseModel):
        """A message, and the turn that it belongs to."""

        id: str
        role: Literal["user", "assistant", "tool"]
        text: str
        run: str

    messages: list[Said]
    next: str | None


class Threads:
    """One served agent's threads. Each method takes a thread by the name that its caller gave it."""

    def __init__(self, service: Service, served: Served) -> None:
        self.service = service
        self.served = served
        self.store = service.store

    def listing(self, caller: Caller, offset: int, limit: int) -> dict[str, Any]:
        """A page of the caller's threads, newest first."""
        name, tags = self.served.name, {CALLER: caller.name, **caller.tags}
        page = self.store.threads(graph=name, tags=tags, limit=limit + 1, offset=offset)
        prefixes = {scoped_name(name, caller, with_tags=one) for one in (False, True)}
        threads = [
            {"thread": unquote(parts[2]), "status": info.status, "title": self._title(info)}
            for info in page[:limit]
            if (parts := str(info.thread).rpartition("/"))[0] in prefixes and owns(caller, info)
        ]
        return {"threads": threads, "next": offset + limit if page[limit:] else None}

    def _title(self, info: RunInfo) -> str:
        """The first message of a turn's thread, or the one that has replaced that."""
        if info.turn == 1 and info.status != "paused":  # so it is the only turn
            return info.subject
        title: str = self.store.load(info.id).record.top.state["thread"].get("title", "")
        if title:
            return title
        first = self.store.runs(thread=info.thread, offset=self._count_turns(info) - 1, limit=1)
        return first[0].subject if first else ""  # it has just been deleted

    def _count_turns(self, turn: RunInfo) -> int:
        """How many turns this one's thread has, with those that were replaced."""
        last = next(iter(self.store.runs(thread=turn.thread, limit=1)), turn)
        return last.turn or 1

    def last_turn(self, caller: Caller, thread: str) -> RunInfo | None:
        """The last turn of the caller's thread, if it has any."""
        name = self.service.stored_name(self.served.name, caller, "thread", thread)
        for last in self.store.runs(thread=name, limit=1):
            # One with no caller was begun for them by the app's own code.
            if last.graph == self.served.name and (owns(caller, last) or CALLER not in last.tags):
                return last
        return None

    def resumable(self, caller: Caller, thread: str) -> tuple[str, bool] | None:
        """The thread's last turn, and whether closing its stream should stop it.

        None if it has stopped, unless that is for a call that no page has been given.
        """
        last = self.last_turn(caller, thread)
        if not (last and (last.is_due or last.status == "waiting")):
            return None
        run = self.store.load(last.id)
        is_a_pages = bool(front_end_of(run))
        if last.is_due:
            return last.id, is_a_pages
        calls = [call_id_of(run.id, wait) for wait in run.waits if is_front_end_call(wait)]
        return (last.id, False) if is_a_pages and not all(taker_of(run, c) for c in calls) else None

    def _existing(self, caller: Caller, thread: str) -> RunInfo:
        if (last := self.last_turn(caller, thread)) is None:
            raise HTTPException(404, "There is no such thread.")
        return last

    def turns_back_from(self, id: str | None) -> Iterator[Run[Any]]:
        """This turn and those before it in the history, newest first, loaded on demand."""
        batch: dict[str, Record] = {}
        while id is not None:
            yield (run := self.service.typed(self.served.name, id, batch.get(id)))
            id = previous_of(run)
            if id is not None and id not in batch:
                batch = self._batch_until(self.store.info(id))

    def _batch_until(self, turn: RunInfo) -> dict[str, Record]:
        """Load a turn and some before it. One at a time, each would read the whole history."""
        later = self._count_turns(turn) - (turn.turn or 0)
        ids = [one.id for one in self.store.runs(thread=turn.thread, offset=later, limit=_BATCH)]
        return {record.id: record for record in load_in_order(self.store.backend, reversed(ids))}

    def page(
        self, caller: Caller, thread: str, before: str | None, limit: int
    ) -> tuple[list[Run[Any]], str | None]:
        """A thread's last turns `before` one, oldest first, and the `before` of the next page."""
        last = self._existing(caller, thread)
        id: str | None = last.id
        if before is not None:
            if not (before in self.store and self.store.info(before).thread == last.thread):
                raise HTTPException(422, "before must be the id of one of this thread's turns.")
            id = previous_of(self.store.load(before))
        turns = list(islice(self.turns_back_from(id), limit))[::-1]
        return turns, turns[0].id if turns and previous_of(turns[0]) else None

    def transcript(self, caller: Caller, run: Run[Any]) -> Iterator[Item]:
        """All that the caller sees of a stored turn. It begins with a `user` item for each message."""
        state, said = run.record.top.state_before(0), run.record.top.state
        id = front_end_of(run).get("message") or f"{run.id}.user"
        # A message that steered an earlier turn is among that one's additions.
        for message in state["messages"][state["first"] :][:1]:
            yield "user", message | {"id": id}
        for number, text in enumerate(said.get("additions", ())):
            yield "user", {"id": f"{run.id}.user{number}", "text": text}
        reply = Reply(self.served, run.id, shown_waits(caller, run, with_front_end_calls=True))
        for event in run.record.events:
            yield from reply.items_for(event)
        yield from reply.ending(self.service, caller, run)

    def messages(
        self, caller: Caller, thread: str, before: str | None, limit: int
    ) -> dict[str, Any]:
        """A page of the texts in a thread, and of the tools' results that the caller may see."""
        turns, next = self.page(caller, thread, before, limit)
        messages = []
        for run in turns:
            shown: dict[str, tuple[str, list[str]]] = {}
            for kind, data in self.transcript(caller, run):
                if role := {"user": "user", "text": "assistant", "result": "tool"}.get(kind):
                    shown.setdefault(data["id"], (role, []))[1].append(data.get("text", ""))
                elif kind == "retract":
                    shown.pop(data["id"], None)
            messages += [
                {"id": id, "role": role, "text": "".join(pieces), "run": run.id}
                for id, (role, pieces) in shown.items()
            ]
        return {"messages": messages, "next": next}

    def delete(self, caller: Caller, thread: str) -> None:
        """Delete the caller's thread, unless it has the only record of a call that is in doubt."""
        name = str(self._existing(caller, thread).thread)
        for info in self.store.runs(thread=name):
            if info.owned:
                raise HTTPException(409, f"Run {info.id} is under way. Cancel it first.")
            # Loading a turn reads its history, and most turns are known to have ended well.
            if (info.status != "done" or info.problem) and self.store.load(info.id).in_doubt:
                raise HTTPException(
                    409, f"A call in run {info.id} may or may not have taken effect, so it is kept."
                )
        self.store.delete_thread(name, wait=False)


def front_end_of(turn: Run[Any]) -> dict[str, Any]:
    """A turn's `FrontEnd` as JSON, which is empty unless a chat front end began the turn."""
    return turn.record.top.state.get("front_end") or {}


def add_threads(router: APIRouter, threads: Threads) -> None:
    """Add the routes that list, read and delete an agent's threads."""
    path = f"/{threads.served.name}/threads"

    @router.get(path, responses={200: {"model": ThreadList}})
    async def list_threads(request: Request, offset: Offset = 0, limit: Limit = 50) -> Response:
        """Your threads, newest first."""
        return json_response(await in_thread(threads.listing, request.state.caller, offset, limit))

    @router.get(path + "/{thread:path}", responses={200: {"model": History}})
    async def messages(
        request: Request, thread: str, before: RunId | None = None, limit: Limit = 50
    ) -> Response:
        """The messages of the thread's last `limit` turns, oldest first."""
        return json_response(
            await in_thread(threads.messages, request.state.caller, thread, before, limit)
        )

    @router.delete(path + "/{thread:path}", status_code=204, response_class=Response)
    async def delete(request: Request, thread: str) -> None:
        """Delete the thread, unless a turn is under way or has a call in doubt."""
        await in_thread(threads.delete, request.state.caller, thread)

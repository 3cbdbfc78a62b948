"""What a chat front end's request means: send, replace, answer or stop.

A route turns its protocol into a `ChatRequest`. An `Exchange` decides whether that sends, replaces
or answers. Its `ChatResponse` gives items, which the route turns back, and stops the turn if the
request is closed. Nothing of a front end's history is believed: its ids only say which stored turns
the user can see.
"""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncGenerator, Collection, Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from hashlib import sha256
from itertools import islice, takewhile
from typing import Any, Literal
from uuid import uuid4

from fastapi import HTTPException
from pydantic_core import to_json

from agentgraph import AgentGraphError, ConflictError, Question, Run, RunInfo
from agentgraph.agent.react import FINAL_ANSWER
from agentgraph.agent.state import FrontEnd
from agentgraph.engine.answers import answered_already, withdrawn
from agentgraph.models import ToolSpec
from agentgraph.serve.attachments import Attachment, checked_files
from agentgraph.serve.callers import Caller, allows, log
from agentgraph.serve.replies import (
    Reply,
    call_id_of,
    is_front_end_call,
    shown_waits,
    stops_of,
    taker_of,
    waits_of,
)
from agentgraph.serve.served import Served
from agentgraph.serve.service import Service, StaleError, as_json, as_refusal
from agentgraph.serve.streams import Item
from agentgraph.serve.threads import Threads, front_end_of
from agentgraph.support.agent_keys import GIVEN
from agentgraph.support.threads import in_thread
from agentgraph.targets.actions import Send
from agentgraph.tools.tool import LEGAL_NAME
from agentgraph.view.conversation import is_approval

CANCELLED: Any = object()
"""The answer to a question that the user has dismissed."""
_LONGEST_ID = 200
_LOOKS, _PAUSE = 100, 0.02  # at a turn that has been woken, and the seconds between them
# The ids that we give to replies, and to messages that came with none. Each holds its turn's.
_REPLY_ID = re.compile(r"(?:call_)?([0-9a-f]{16})(?:[._]|$)")
_MESSAGE_ID = re.compile(r"[0-9a-f]{16}\.user")
_CHANGED = "This conversation was changed or deleted elsewhere. Reload the page."
_MAY_BE_LATE = (
    "The same request came before, and this one would drop what has been written since. "
    "Reload the page, or change the message. A page that sends a requestId may repeat itself."
)
_INTERRUPT: dict[str, Any] = {"if_busy": "interrupt"}
_STOPPING = "The server is restarting. The turn goes on, so reload the page to see it."


@dataclass(frozen=True)
class UserMessage:
    """A message, under the id that its front end gave it."""

    id: str
    text: str
    files: Sequence[Attachment] = ()

    @property
    def ids(self) -> set[str]:
        """Its id, and its turn's if the id came from our own history."""
        return _with_turns([self.id])

    @property
    def digest(self) -> str:
        """A hash that it keeps when it is sent again, by whichever request."""
        return _digest(self.id, self.text)


@dataclass(frozen=True)
class ChatRequest:
    """A front end's request, whatever its protocol.

    Args:
        message: Its last message, if that is the user's.
        intent: "match" replaces whichever stored turns are missing from the end of what it shows.
        seen: The ids of its other messages and tool calls.
        texts: What the user wrote in those messages.
        replies: The ids of the replies that it shows or names, in order.
        attempt: The request's own id, which tells it from a copy, if it has one.
        answers: By `run.question`, the ids of both.
        results: Those of its own tools, by call id.
    """

    thread: str
    message: UserMessage | None
    intent: Literal["send", "edit", "regenerate", "match"]
    seen: Collection[str]
    texts: Collection[str]
    replies: Sequence[str] = ()
    attempt: str = ""
    answers: Mapping[str, Any] = field(default_factory=dict)
    results: Mapping[str, str] = field(default_factory=dict)
    context: str = ""
    tools: Sequence[ToolSpec] = ()

    @cached_property
    def known(self) -> set[str]:
        """The ids that it has `seen`, with those of the turns that they were made from."""
        return _with_turns(self.seen)

    @cached_property
    def digest(self) -> str:
        """A hash that a copy of this request shares. Without an `attempt`, so may a second click."""
        return _digest(self.intent, self.attempt or self.replies[-1:], self.message)


class Chat:
    """What the requests to one agent share. `max_text` and `max_files` are a message's most bytes."""

    def __init__(self, service: Service, served: Served, max_text: int, max_files: int) -> None:
        self.service = service
        self.served = served
        self.threads = Threads(service, served)
        self.readers: Counter[str] = Counter()  # the open requests of each turn
        self.abandoned: set[str] = set()  # turns that only a repeat of their request still reads
        self._max_text = max_text
        self._max_files = max_files
        self._has_warned = False

    def check_size(self, text: str | bytes, what: str = "a text") -> None:
        """Refuse a text that is too large, though its request is within the limit for files."""
        if len(text.encode() if isinstance(text, str) else text) > self._max_text:
            raise HTTPException(413, f"Content Too Large: {what} may have {self._max_text} bytes.")

    def checked_input(self, text: str, files: Sequence[Attachment]) -> dict[str, Any]:
        """A message's files as the options of a run. Refuses a message that is bad or too large."""
        self.check_size(text)
        return checked_files(files, self._max_files)

    def checked_message(self, request: ChatRequest) -> dict[str, Any]:
        """`checked_input` for a request, whose ids must fit too."""
        message = request.message or UserMessage("none", "")
        for name, id in [("thread", request.thread), ("last message", message.id)]:
            if not 0 < len(id) <= _LONGEST_ID:
                raise HTTPException(
                    422, f"The {name}'s id must have 1 to {_LONGEST_ID} characters."
                )
        return self.checked_input(message.text, message.files)

    def front_end(self, request: ChatRequest, message: str) -> FrontEnd:
        """What a turn gets of the front end: its tools and context only if it is trusted."""
        if not self.served.trust_client:
            if (request.context or request.tools) and not self._has_warned:
                self._has_warned = True
                log.warning(
                    "A front end sent %s tools or context of its own, which are left out. "
                    "Served(agent, trust_client=True) gives them to the model.",
                    self.served.name,
                )
            return FrontEnd(message, request.digest)
        names = {*self.served.tool_names, FINAL_ANSWER.name}
        for spec in request.tools:
            if spec.name in names or not LEGAL_NAME.fullmatch(spec.name):
                raise HTTPException(
                    422,
                    f"tools: {spec.name[:80]!r} must be 1 to 64 letters, digits, _ or -, "
                    "and the name of no other tool.",
                )
            if not (isinstance(spec.parameters, dict) and spec.parameters.get("type") == "object"):
                raise HTTPException(422, f"tools: {spec.name} needs an object's JSON schema.")
            names.add(spec.name)
        self.check_size(to_json([request.context, request.tools]), "tools and context")
        tools, idempotent = tuple(request.tools), tuple(self.served.idempotent_client_tools)
        return FrontEnd(message, request.digest, request.context, tools, idempotent)


class ChatResponse:
    """The items that answer one request: those of the turns that it follows, one after another.

    One that `is_resumed` answers a page that has only asked how its turn stands.
    """

    def __init__(self, chat: Chat, caller: Caller, is_resumed: bool = False) -> None:
        # Other responses share a name, since a request that is sent again never got its reply.
        self._name = uuid4().hex if is_resumed else "request"
        self._chat = chat
        self._service = chat.service
        self._caller = caller
        self._replies: list[Reply] = []
        self._own: set[str] = set()  # the turns that this request has set going

    def join(self, id: str, is_own: bool = False) -> None:
        """Follow a turn from its beginning."""
        self.follow(Reply(self._chat.served, id), is_own)

    def follow(self, reply: Reply, is_own: bool) -> None:
        """Follow a turn as `reply` shows it. Closing the response stops one that `is_own`."""
        self._replies.append(reply)
        if is_own:
            self._own.add(reply.run_id)

    @property
    def run_id(self) -> str:
        """The last turn that it follows."""
        return self._replies[-1].run_id

    async def items(self) -> AsyncGenerator[Item, None]:
        """What the user is to see. The last item is a `stop`, or an `error` of the server's."""
        try:
            for reply in self._replies:
                async with aclosing(self._service.worker.follow(reply.run_id)) as events:
                    async for event in events:
                        for item in reply.items_for(event):
                            yield item
                run = await in_thread(self._service.typed, self._chat.served.name, reply.run_id)
                ending = reply.ending(self._service, self._caller, run)
                for kind, data in await in_thread(list, ending):
                    if kind == "call" and data["is_own"]:
                        data["is_own"] = await self._take(run, data["id"])
                    if kind == "stop" and any(map(is_front_end_call, run.waits)):
                        await self._until_at_rest(run)
                    if kind != "stop" or reply is self._replies[-1]:
                        yield kind, data
        except AgentGraphError as error:
            is_stopping = self._service.worker.is_stopping
            yield "error", {"text": _STOPPING if is_stopping else as_refusal(error).detail}

    async def _take(self, run: Run[Any], call_id: str) -> bool:
        """Whether this response is the one to have the page run a call of its own tool.

        The turn's mail decides, so it holds across tabs, servers and restarts.
        """
        if await in_thread(taker_of, run, call_id) is None:
            with suppress(ConflictError):  # the turn has just ended
                await self._service.act(
                    self._caller, run, Send(GIVEN + call_id, None, self._name), None
                )
        return await in_thread(taker_of, run, call_id) == self._name

    async def _until_at_rest(self, run: Run[Any]) -> None:
        """Mail wakes a turn for a moment, and the page's next request must find it waiting."""
        for _ in range(_LOOKS):  # such a waking adds no event to follow
            if not (await in_thread(self._service.store.info, run.id)).is_due:
                return
            await asyncio.sleep(_PAUSE)

    def open(self) -> None:
        """Note that the response has begun."""
        self._chat.readers.update(reply.run_id for reply in self._replies)

    async def close(self, is_abandoned: bool) -> None:
        """Note that the response is over. If the front end closed it, that is its Stop button."""
        chat, ids = self._chat, [reply.run_id for reply in self._replies]
        if is_abandoned:
            chat.abandoned |= self._own
        chat.readers -= Counter(ids)
        unread = [id for id in ids if id in chat.abandoned and id not in chat.readers]
        chat.abandoned.difference_update(unread)
        if is_abandoned and not self._service.worker.is_stopping:
            for id in unread:
                await in_thread(self._stop, id)

    def _stop(self, id: str) -> None:
        with suppress(AgentGraphError):  # it has just ended, or was deleted
            if self._service.store.info(id).is_due and self._is_theirs_to_stop(id):
                self._service.store.cancel(id, keep_input=True)

    def _is_theirs_to_stop(self, id: str) -> bool:
        """Whether a turn has waited for nobody but this user, so that no one else's answer is undone."""
        run = self._service.store.load(id)
        name = self._caller.name
        return all(is_front_end_call(q) or q.answered_by == name for q in waits_of(run))


class Exchange:
    """Does what one request means. Making it refuses a message that is bad or too large."""

    def __init__(self, chat: Chat, caller: Caller, request: ChatRequest) -> None:
        self._chat = chat
        self._service = chat.service
        self._caller = caller
        self._request = request
        self._options = chat.checked_message(request)  # of the message's turn
        self._response = ChatResponse(chat, caller)
        self._last: RunInfo | None = None  # the thread's last turn

    async def take(self) -> ChatResponse:
        """Store the request's answers and its message, unless a copy of it has done so."""
        request, message = self._request, self._request.message
        if message:
            self._options["front_end"] = self._chat.front_end(request, message.id)
        await in_thread(self._find_last_turn)
        if request.answers or request.results:
            await self._answer_and_send(message)
        elif message and (message.text or message.files):
            await self._send(message)
        else:
            raise HTTPException(422, "messages must end with a message from the user.")
        return self._response

    def _find_last_turn(self) -> None:
        self._last = self._chat.threads.last_turn(self._caller, self._request.thread)

    def _history(self) -> Iterator[Run[Any]]:
        """The turns in the thread's history, newest first."""
        return self._chat.threads.turns_back_from(self._last.id if self._last else None)

    # Sending and replacing.

    async def _send(self, message: UserMessage) -> None:
        """Start the message's turn, at the end or in another's place, unless a copy has done so."""
        key, made = await in_thread(self._key_for, message)
        if made and not (self._request.attempt or self._request.intent == "send"):
            key, made = await in_thread(self._key_for_second_click, message)
        if made:
            self._response.join(made)
        else:
            is_known = key != message.digest
            await self._start(message, key, await in_thread(self._placement, message, is_known))

    async def _start(self, message: UserMessage, key: str, placement: dict[str, Any]) -> None:
        thread, options = self._request.thread, self._options | placement
        id = await self._service.start(
            self._chat.served, self._caller, message.text, [thread, key], thread, **options
        )
        self._response.join(id, is_own=True)

    def _key_for(self, message: UserMessage) -> tuple[str, str | None]:
        """The key of the request's turn, and the id of that turn if it has been made.

        A message's first turn has the message's key, which the store knows even once the turn is
        deleted. Any further turn for that message has its request's.
        """
        request = self._request
        name = partial(
            self._service.stored_name, self._chat.served.name, self._caller, "key", request.thread
        )
        if (first := self._service.keyed(name(message.digest))) is None:
            return message.digest, None
        if self._has_made(self._service.store.load(first)):
            return message.digest, first
        return request.digest, self._service.keyed(name(request.digest))

    def _key_for_second_click(self, message: UserMessage) -> tuple[str, str | None]:
        """`_key_for` an Edit or a Regenerate that has no id, and is just like an earlier one.

        It may be a late copy, so all that it may replace is the reply to that very message.
        """
        self._find_last_turn()  # the earlier one may have been just ahead
        last, is_edit = next(self._history(), None), self._request.intent == "edit"
        if not (last and (replaced := self._replaced(message)) and replaced.id == last.id):
            raise StaleError(_MAY_BE_LATE)
        key = self._request.digest + last.id
        if not self._has_made(last):
            if is_edit or _text_of(last) != message.text:
                raise StaleError(_MAY_BE_LATE)
            return key, None
        if last.status == "running":
            is_copy = not self._service.store.backend.is_asked_to_cancel(last.id)
        else:  # Regenerate asks for another reply, and the same Edit only retries
            is_copy = is_edit and last.status not in ("failed", "cancelled")
        return key, last.id if is_copy else None

    def _has_made(self, turn: Run[Any]) -> bool:
        """Whether this request, or one just like it, made the turn."""
        return bool(front_end_of(turn).get("request") == self._request.digest)

    def _placement(self, message: UserMessage, is_known: bool) -> dict[str, Any]:
        """The options that put the message's turn in its place. One that `is_known` has had a turn."""
        replaced = self._replaced(message)
        if _MESSAGE_ID.match(message.id):
            is_gone = not (replaced and _has_id(replaced, message.ids))
        else:
            is_gone = not replaced and (is_known or self._request.intent == "edit")
        if is_gone or self._is_last_reply_gone():
            raise StaleError(_CHANGED)
        if replaced:
            return {"replace": replaced.id}
        return _INTERRUPT if self._is_awaited() else {}

    def _replaced(self, message: UserMessage) -> Run[Any] | None:
        """The turn whose place the message takes, if any."""
        request, unseen = self._request, []
        if request.intent == "send":
            return next((r for r in islice(self._history(), 1) if _has_id(r, message.ids)), None)
        for run in self._history():
            if _has_id(run, message.ids):
                return run
            if _has_id(run, request.known) or (
                not front_end_of(run) and _text_of(run) in request.texts
            ):
                break
            unseen.append(run)
        else:  # a page that has loaded the history may have given it ids of its own
            unseen = list(takewhile(lambda run: _text_of(run) not in request.texts, unseen))
        if not unseen:
            return None
        if request.intent == "match":
            return unseen[-1]
        turn = unseen[-1] if request.texts else unseen[0]  # it may send only its last message
        return turn if _text_of(turn) == message.text else None

    def _is_last_reply_gone(self) -> bool:
        """Whether the last reply that the front end shows has left the history."""
        found = next(filter(None, map(_REPLY_ID.match, reversed(self._request.replies))), None)
        return found is not None and all(run.id != found[1] for run in self._history())

    def _is_awaited(self) -> bool:
        """Whether a turn waits for this user, who has sent a message instead."""
        if self._last is None:
            return False
        for info in self._service.store.runs(
            thread=self._last.thread, status=("paused", "waiting")
        ):
            run = self._service.typed(info.graph, info.id)
            if any(question.suspects for question in run.questions):
                return False  # a call may have taken place, and someone has yet to find out
            theirs = self._service.questions_in(self._caller, run, only_theirs=True)
            if theirs and self._request.intent == "match":  # AG-UI has a front end say so outright
                ids = ", ".join(f"{run.id}.{question['id']}" for question in theirs)
                raise HTTPException(409, f"This thread has open interrupts. Send resume for {ids}.")
            if theirs or any(map(is_front_end_call, run.waits)):
                return True
        return False

    # Answering.

    async def _answer_and_send(self, message: UserMessage | None) -> None:
        """Store the request's answers, and then its last message if that is a new one."""
        run, answers = await in_thread(self._answered)
        if message is None or not await in_thread(self._is_new, message, run):
            for question, said in answers:
                if _is_overruled(question, said) and await self._may_answer(run, question):
                    raise answered_already(question)
            await self._answer(run, answers)
            return
        # A message that was typed in the place of an answer withdraws the question.
        is_dismissed = all(answer is CANCELLED for _, answer in answers)
        if not is_dismissed:
            await self._answer(run, answers)
        key, made = await in_thread(self._key_for, message)
        if made:
            self._response.join(made)
        else:
            await self._start(message, key, _INTERRUPT if is_dismissed else {})

    def _answered(self) -> tuple[Run[Any], list[tuple[Question, Any]]]:
        """The turn that the request answers, and those of its waits that are named, with answers."""
        request, last = self._request, self._last
        ids = [name.partition(".")[0] for name in request.answers]
        ids = ids or [call.removeprefix("call_").partition("_")[0] for call in request.results]
        run = self._service.load(self._caller, ids[-1])
        waits = waits_of(run)
        asked = {f"{run.id}.{wait.id}": wait for wait in waits if wait.is_for_a_person}
        if not (last and run.thread == last.thread and request.answers.keys() <= asked.keys()):
            raise HTTPException(422, "resume names a question that this thread does not have.")
        answers = [(asked[name], answer) for name, answer in request.answers.items()]
        for wait in filter(is_front_end_call, waits):
            if (id := call_id_of(run.id, wait)) in request.results:
                answers.append((wait, request.results[id]))
        if not answers:
            raise HTTPException(422, "messages ends with the result of no call that was awaited.")
        return run, answers

    def _is_new(self, message: UserMessage, answered: Run[Any]) -> bool:
        """Whether the last message is one to send, and not one that the front end still shows."""
        for run in self._history():
            if _has_id(run, message.ids):
                return run.id != answered.id and self._has_made(run)
            if run.id == answered.id:
                return _has_id(run, self._request.known) or _text_of(run) != message.text
        return True

    async def _may_answer(self, run: Run[Any], question: Question) -> bool:
        return await in_thread(allows, self._caller.may_answer, run, question)

    async def _answer(self, run: Run[Any], given: list[tuple[Question, Any]]) -> None:
        """Store the answers and tool results that are still awaited, and follow the turn from there."""
        caller, service, request = self._caller, self._service, self._request
        ids = {question.id for question, _ in given}
        stop = [stop for stop in stops_of(run) if ids & set(stop.waiting)][-1]
        is_still_there = run.record.events[-1] is stop
        if request.intent == "match" and is_still_there and {q.id for q in run.questions} - ids:
            raise HTTPException(422, "resume must cover every open interrupt.")
        answers, results = dict[str, Any](), dict[str, str]()
        for question, said in given:
            if not is_front_end_call(question):
                answers |= await self._due_answer(run, question, said)
            elif _is_open(run, question):
                self._chat.check_size(said, "a tool's result")
                results[str(question.event)] = said
        if any(answer is CANCELLED for answer in answers.values()):
            await service.cancel(caller, run.id)
        elif answers:
            await self._store_answers(run, answers)
        for event, text in results.items():
            await service.act(caller, run, Send(event, text, event), caller.max_runs)
        shown = await in_thread(shown_waits, caller, run, ids)
        reply = Reply(self._chat.served, run.id, shown, request.seen, stop.seq)
        self._response.follow(reply, is_own=bool(answers or results))

    async def _due_answer(self, run: Run[Any], question: Question, said: Any) -> dict[str, Any]:
        """What to store for a question, by its id. `CANCELLED` stands for giving the turn up.

        Nothing is due for an answer that was sent twice, or that someone else has decided, so the
        request only fetches what followed. One that comes too late is refused as it is stored.
        """
        may, is_dismissed = await self._may_answer(run, question), said is CANCELLED
        is_meant = may and not is_dismissed
        is_denial = may and is_dismissed and is_approval(question)
        answer = as_json(said, question.schema) if is_meant else False if is_denial else None
        self._chat.check_size(to_json(answer), "an answer")
        if question.answered_by == self._caller.name and answer != question.answer:
            raise HTTPException(409, "This question has had another answer.")
        if question.lost_race and is_meant:
            raise withdrawn(question)
        is_due = _is_open(run, question) or (is_meant and not question.answered)
        if question.lost_race or not is_due:
            return {}
        return {question.id: CANCELLED if is_dismissed and not is_denial else answer}

    async def _store_answers(self, run: Run[Any], answers: dict[str, Any]) -> None:
        try:
            await self._service.answer(self._caller, run.id, answers)
        except ConflictError:  # a copy of this request may have been just ahead
            now = (await in_thread(self._service.store.load, run.id)).record.questions
            given = {id: (now[id].answered_by, now[id].answer) for id in answers}
            if given != {id: (self._caller.name, answer) for id, answer in answers.items()}:
                raise


def _digest(*values: Any) -> str:
    return sha256(to_json(values)).hexdigest()[:24]


def _is_open(run: Run[Any], question: Question) -> bool:
    return not (question.answered or question.expired or run.record.is_finished)


def _is_overruled(question: Question, said: Any) -> bool:
    """Whether a person has decided otherwise than `said`."""
    if not (question.is_for_a_person and question.answered) or said is CANCELLED:
        return False
    first, second = (
        a.get("approved") if is_approval(question) and isinstance(a, dict) else a
        for a in (question.answer, as_json(said, question.schema))
    )
    return bool(first != second)


def _has_id(turn: Run[Any], ids: Collection[str]) -> bool:
    return turn.id in ids or front_end_of(turn).get("message") in ids


def _with_turns(ids: Collection[str]) -> set[str]:
    """These ids and their turns'. The id of a message of ours is its turn's, a dot, and more."""
    return {*ids, *(id.partition(".")[0] for id in ids)}


def _text_of(turn: Run[Any]) -> str | None:
    state = turn.record.top.state
    return next((message.get("text", "") for message in state["messages"][state["first"] :]), None)

"""What a chat front end's request means: send, replace, answer or stop.

A route turns its protocol into a `ChatRequest`. An `Exchange` decides whether that sends, replaces
or answers, and stops the turn if the request is closed. It gives items, which the route turns back.
Nothing of a front end's history is believed: its ids only say which stored turns the user can see.
"""

import re
from collections import Counter
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from itertools import islice, takewhile
from typing import Any, Literal

from fastapi import HTTPException
from pydantic_core import to_json

from agentgraph import AgentGraphError, ConflictError, Question, Run, RunInfo
from agentgraph.agent.react import FINAL_ANSWER
from agentgraph.agent.state import FrontEnd
from agentgraph.engine.answers import answered_already, withdrawn
from agentgraph.models import ToolSpec
from agentgraph.serve.attachments import Attachment, checked_files
from agentgraph.serve.callers import Caller, allows, log
from agentgraph.serve.replies import Reply, call_id_of, is_front_end_call, shown_waits, stops_of
from agentgraph.serve.served import Served
from agentgraph.serve.service import Service, as_json, as_refusal
from agentgraph.serve.streams import Item
from agentgraph.serve.threads import Threads, front_end_of
from agentgraph.support.threads import in_thread
from agentgraph.targets.actions import Send
from agentgraph.tools.tool import LEGAL_NAME
from agentgraph.view.conversation import is_approval

CANCELLED: Any = object()
"""The answer to a question that the user has dismissed."""
_LONGEST_ID = 200
_OUR_ID = re.compile(r"(?:call_)?([0-9a-f]{16})(?:[._]|$)")  # of a reply, and in it its turn's
_STOPPING = "The server is restarting. The turn goes on, so reload the page to see it."


class StaleError(HTTPException):
    """A front end shows what is not in the thread, so its user cannot know what a request would do."""

    def __init__(self) -> None:
        super().__init__(
            409, "This conversation was changed or deleted elsewhere. Reload the page."
        )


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


@dataclass(frozen=True)
class ChatRequest:
    """A front end's request, whatever its protocol.

    Args:
        message: Its last message, if that is the user's.
        intent: "match" replaces whichever stored turns are missing from the end of what it shows.
        seen: The ids of its other messages and tool calls.
        texts: What the user wrote in those messages.
        replies: The ids of the replies that it shows or names, in order.
        attempt: Tells a new request from a copy, if the protocol can.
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
        """A hash that only a copy of this request shares."""
        return sha256(to_json([self.intent, self.attempt, self.message])).hexdigest()[:24]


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
        return FrontEnd(message, request.digest, request.context, tuple(request.tools))


class Exchange:
    """One request of a front end, and the items of its response."""

    def __init__(self, chat: Chat, caller: Caller) -> None:
        self._chat = chat
        self._service = chat.service
        self._threads = chat.threads
        self._caller = caller
        self._replies: list[Reply] = []
        self._own: set[str] = set()  # the turns that this request has set going

    def join(self, id: str, is_own: bool = False) -> None:
        """Have the response follow a turn from its beginning. Closing it stops one that `is_own`."""
        self._follow(Reply(self._chat.served, id), is_own)

    def _follow(self, reply: Reply, is_own: bool) -> None:
        self._replies.append(reply)
        if is_own:
            self._own.add(reply.run_id)

    @property
    def run_id(self) -> str:
        """The last turn that the response follows."""
        return self._replies[-1].run_id

    async def take(self, request: ChatRequest, files: dict[str, Any]) -> None:
        """Store the request's answers, or its message and `files`, unless a copy of it has done so."""
        message, options = request.message, files
        if message:
            options = files | {"front_end": self._chat.front_end(request, message.id)}
        last = await in_thread(self._threads.last_turn, self._caller, request.thread)
        if not (request.answers or request.results):
            if message is None or not (message.text or message.files):
                raise HTTPException(422, "messages must end with a message from the user.")
            return await self._send(request, message, options, last)
        run, answers = await in_thread(self._answered, request, last)
        if message is None or not await in_thread(self._is_new, request, message, run, last):
            for question, said in answers:
                may = self._caller.may_answer
                if _is_overruled(question, said) and await in_thread(allows, may, run, question):
                    raise answered_already(question)
            return await self._answer(request, run, answers)
        # A message that was typed in the place of an answer withdraws the question.
        is_dismissed = all(answer is CANCELLED for _, answer in answers)
        if not is_dismissed:
            await self._answer(request, run, answers)
        key = [request.thread, request.digest]
        if first := await in_thread(self._service.keyed, self._chat.served, self._caller, key):
            return self.join(first)
        options = options | {"if_busy": "interrupt"} if is_dismissed else options
        return await self._start(request, message, key, options)

    # Sending and replacing.

    async def _send(
        self,
        request: ChatRequest,
        message: UserMessage,
        options: dict[str, Any],
        last: RunInfo | None,
    ) -> None:
        """Start the message's turn, at the end or in another's place, unless a copy has done so."""
        key = [request.thread, request.digest]
        if replaced := await in_thread(self._replaced, request, message, last):
            if await in_thread(self._is_copy, request, replaced, last):
                return self.join(replaced.id)
            options = options | {"replace": replaced.id}
            if not request.attempt and request.intent != "send":
                key[1] += replaced.id  # the same request may come again for each new reply
        if first := await in_thread(self._service.keyed, self._chat.served, self._caller, key):
            return self.join(first)
        if await in_thread(self._is_stale, request, last):
            raise StaleError
        if last and not replaced and await in_thread(self._interrupts, request, last):
            options = options | {"if_busy": "interrupt"}
        return await self._start(request, message, key, options)

    async def _start(
        self, request: ChatRequest, message: UserMessage, key: list[str], options: dict[str, Any]
    ) -> None:
        id = await self._service.start(
            self._chat.served, self._caller, message.text, key, request.thread, **options
        )
        self.join(id, is_own=True)

    def _replaced(
        self, request: ChatRequest, message: UserMessage, last: RunInfo | None
    ) -> Run[Any] | None:
        """The turn whose place the message takes, if any."""
        turns = self._threads.turns_back_from(last.id if last else None)
        if request.intent == "send":
            return next((run for run in islice(turns, 1) if _has_id(run, message.ids)), None)
        unseen = []
        for run in turns:
            if _has_id(run, message.ids):
                return run
            if _has_id(run, request.known) or (
                not front_end_of(run) and _text_of(run) in request.texts
            ):
                break
            unseen.append(run)
        else:  # a page that has loaded the history may have given it ids of its own
            unseen = list(takewhile(lambda run: _text_of(run) not in request.texts, unseen))
        if request.intent != "match" and unseen:  # it may have sent only its last message
            is_whole = bool(request.texts) or len(unseen) == 1
            return unseen[-1] if is_whole and _text_of(unseen[-1]) == message.text else None
        return unseen[-1] if unseen else None

    def _is_copy(self, request: ChatRequest, turn: Run[Any], last: RunInfo | None) -> bool:
        """Whether this request made `turn`. Regenerate, once that has stopped, asks for another."""
        if front_end_of(turn).get("request") != request.digest:
            return False
        if request.attempt or request.intent == "send":
            return True
        if request.intent == "edit" and last and last.id != turn.id:
            return False  # the same edit again is how a user drops what followed it
        if turn.status == "running":
            return not self._service.store.backend.is_asked_to_cancel(turn.id)
        return request.intent == "edit" and turn.status not in ("failed", "cancelled")

    def _is_stale(self, request: ChatRequest, last: RunInfo | None) -> bool:
        """Whether its last reply has left the history, or it edits a thread that does not exist."""
        for found in filter(None, map(_OUR_ID.match, reversed(request.replies))):
            turns = self._threads.turns_back_from(last.id if last else None)
            return all(run.id != found[1] for run in turns)
        return last is None and request.intent == "edit"

    def _interrupts(self, request: ChatRequest, last: RunInfo) -> bool:
        """Whether a turn waits for this user, who has sent a message instead."""
        for info in self._service.store.runs(thread=last.thread, status=("paused", "waiting")):
            run = self._service.typed(info.graph, info.id)
            if any(question.suspects for question in run.questions):
                return False  # a call may have taken place, and someone has yet to find out
            theirs = self._service.questions_in(self._caller, run, only_theirs=True)
            if theirs and request.intent == "match":  # AG-UI has a front end say so outright
                ids = ", ".join(f"{run.id}.{question['id']}" for question in theirs)
                raise HTTPException(409, f"This thread has open interrupts. Send resume for {ids}.")
            if theirs or any(map(is_front_end_call, run.waits)):
                return True
        return False

    # Answering.

    def _answered(
        self, request: ChatRequest, last: RunInfo | None
    ) -> tuple[Run[Any], list[tuple[Question, Any]]]:
        """The turn that the request answers, and those of its waits that are named, with answers."""
        ids = [name.partition(".")[0] for name in request.answers]
        ids = ids or [call.removeprefix("call_").partition("_")[0] for call in request.results]
        run = self._service.load(self._caller, ids[-1])
        waits = {id: run.record.questions[id] for stop in stops_of(run) for id in stop.waiting}
        asked = {f"{run.id}.{id}": q for id, q in waits.items() if q.is_for_a_person}
        if not (last and run.thread == last.thread and request.answers.keys() <= asked.keys()):
            raise HTTPException(422, "resume names a question that this thread does not have.")
        answers = [(asked[name], answer) for name, answer in request.answers.items()]
        for wait in filter(is_front_end_call, waits.values()):
            if (id := call_id_of(run.id, wait)) in request.results:
                answers.append((wait, request.results[id]))
        if not answers:
            raise HTTPException(422, "messages ends with the result of no call that was awaited.")
        return run, answers

    def _is_new(
        self, request: ChatRequest, message: UserMessage, answered: Run[Any], last: RunInfo | None
    ) -> bool:
        """Whether the last message is one to send, and not one that the front end still shows."""
        for run in self._threads.turns_back_from(last.id if last else None):
            if _has_id(run, message.ids):
                return run.id != answered.id and self._is_copy(request, run, last)
            if run.id == answered.id:
                return _has_id(run, request.known) or _text_of(run) != message.text
        return True

    async def _answer(
        self, request: ChatRequest, run: Run[Any], given: list[tuple[Question, Any]]
    ) -> None:
        """Store the answers and tool results that are still awaited, and follow the turn from there."""
        caller, service = self._caller, self._service
        ids = {question.id for question, _ in given}
        stop = [stop for stop in stops_of(run) if ids & set(stop.waiting)][-1]
        is_still_there = run.record.events[-1] is stop
        if request.intent == "match" and is_still_there and {q.id for q in run.questions} - ids:
            raise HTTPException(422, "resume must cover every open interrupt.")
        answers, results, gives_up = {}, dict[str, str](), False
        for question, said in given:
            is_open = not (question.answered or question.expired or run.record.is_finished)
            if is_front_end_call(question):
                if is_open:
                    self._chat.check_size(said, "a tool's result")
                    results[str(question.event)] = said
                continue
            may = await in_thread(allows, caller.may_answer, run, question)
            is_denial = said is CANCELLED and may and is_approval(question)
            answer = False if is_denial else None if said is CANCELLED else said
            answer = as_json(answer, question.schema) if may else None
            self._chat.check_size(to_json(answer), "an answer")
            if question.answered_by == caller.name and answer != question.answer:
                raise HTTPException(409, "This question has had another answer.")
            is_meant = may and said is not CANCELLED
            if question.lost_race:
                if is_meant:
                    raise withdrawn(question)
            # One that comes too late is refused as at any other door. One that was sent twice, or
            # that someone else has decided, only fetches what followed.
            elif is_open or (is_meant and not question.answered):
                gives_up |= said is CANCELLED and not is_denial
                answers[question.id] = answer
        if gives_up:
            await service.cancel(caller, run.id)
        elif answers:
            await self._store_answers(run, answers)
        for event, text in results.items():
            await service.act(caller, run, Send(event, text, event), caller.max_runs)
        shown = await in_thread(shown_waits, caller, run, ids)
        reply = Reply(self._chat.served, run.id, shown, request.seen, stop.seq)
        self._follow(reply, is_own=bool(answers or results))

    async def _store_answers(self, run: Run[Any], answers: dict[str, Any]) -> None:
        try:
            await self._service.answer(self._caller, run.id, answers)
        except ConflictError:  # a copy of this request may have been just ahead
            now = (await in_thread(self._service.store.load, run.id)).record.questions
            given = {id: (now[id].answered_by, now[id].answer) for id in answers}
            if given != {id: (self._caller.name, answer) for id, answer in answers.items()}:
                raise

    # The response, and stopping.

    async def items(self) -> AsyncGenerator[Item, None]:
        """What the user is to see. The last item is a `stop`, or an `error` of the server's."""
        try:
            for reply in self._replies:
                async with aclosing(self._service.follow(reply.run_id)) as events:
                    async for event in events:
                        for item in reply.items_for(event):
                            yield item
                for item in await in_thread(self._ending, reply):
                    if item[0] != "stop" or reply is self._replies[-1]:
                        yield item
        except AgentGraphError as error:
            is_stopping = self._service.is_stopping
            yield "error", {"text": _STOPPING if is_stopping else as_refusal(error).detail}

    def _ending(self, reply: Reply) -> list[Item]:
        run = self._service.typed(self._chat.served.name, reply.run_id)
        return list(reply.ending(self._service, self._caller, run))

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
        if is_abandoned and not self._service.is_stopping:
            for id in unread:
                await in_thread(self._stop, id)

    def _stop(self, id: str) -> None:
        with suppress(AgentGraphError):  # it has just ended, or was deleted
            if self._service.store.info(id).is_due and self._is_theirs_to_stop(id):
                self._service.store.cancel(id, keep_input=True)

    def _is_theirs_to_stop(self, id: str) -> bool:
        """Whether a turn has waited for nobody but this user, so that no one else's answer is undone."""
        run = self._service.store.load(id)
        waits = (run.record.questions[wait] for stop in stops_of(run) for wait in stop.waiting)
        return all(is_front_end_call(q) or q.answered_by == self._caller.name for q in waits)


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

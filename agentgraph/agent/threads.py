"""Threads: conversations that live in a store, as a line of runs.

A turn is a run with a number in its thread, and a store lets only one run have each number. That is
the only lock. A turn that finds the one before it at work is stored all the same, `in_line`, and
gets its history once that one has stopped. Earlier turns are read as JSON, so no deploy can make a
thread unreadable.

Each turn names the one that it follows. One that replaces others skips them, so they leave the
history, and it takes over the list of what they did that cannot be undone.
"""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any, Literal

from pydantic_core import from_json, to_json

from agentgraph.agent.deps import AgentDeps
from agentgraph.agent.history_repair import LIST_WITHDRAWN, NOTED, close, is_open, state_from
from agentgraph.agent.state import AgentState, IfBusy, ReplacedCall, Thread, may_be_same
from agentgraph.agent.tool_calls import already_made
from agentgraph.api.run import Run, RunRef
from agentgraph.api.store import Store, is_withdrawn, withdrawal_of
from agentgraph.api.verbs import draft_left_by, load_turn
from agentgraph.engine.context import Context
from agentgraph.errors import ConflictError, DriftError, GraphError
from agentgraph.journal.events import Turn
from agentgraph.journal.steps import Effect
from agentgraph.models import Message, ToolCall
from agentgraph.stores.base import RunInfo
from agentgraph.support.secrets import MASK
from agentgraph.support.text import shorten

# A turn stores only what it adds, so reading one means reading those that it builds on. Once they
# outweigh the conversation, a turn stores all of it. So neither reading nor the store grows faster.
_BYTES_PER_TURN, _BYTES_PER_MESSAGE = 1024, 128
_BYTES_OF_SETUP = 8192  # the shape, the tools and the prompt, which such a turn stores too
_CARRIED = ("messages", "workspace", "window", "trusted", "doubts", "active", "heard", "read_only")
_REPLACED = (
    "[A part of this conversation was withdrawn here. It made calls that cannot be undone, "
    "which are listed next. Do not repeat them.]"
)
STEER = "steer"
"""The name of the event that brings a message to a running turn."""
Read = Callable[[str], Run[Any]]


class _BusyError(Exception):
    """A turn is at work."""


@dataclass(frozen=True)
class ThreadOwner:
    """An agent, as far as that tells its threads from those of another.

    One with no name of its own is known by its `identity`, a hash of its prompt, tools and beginning.
    Threads of format 2 have only the hash of its `prompt`.
    """

    name: str
    earlier_names: Collection[str | None]
    identity: str
    prompt: int | None

    def has(self, last: Run[Any]) -> bool:
        """Whether the thread with this `last` turn, which is under the agent's name, is its own."""
        if not self.identity:
            return True
        state = last.record.top.state
        if then := state["thread"].get("agent"):
            return bool(then == self.identity)
        return state.get("owner") in (None, self.prompt)

    def check(self, last: Run[Any]) -> None:
        """Raise unless the thread with this `last` turn is its own."""
        name = last.record.start.shape.name
        if name in self.earlier_names:
            return
        if name != self.name:
            raise DriftError(
                f"The thread {last.thread!r} belongs to {name}, and this is {self.name}. Use "
                f"another thread, or if that agent was renamed, add Migration(renamed_from={name!r})."
            )
        if not self.has(last):
            raise DriftError(
                f"The thread {last.thread!r} belongs to an unnamed agent with another prompt, tools or "
                "beginning. Use another thread, or if this is that agent, give it name= and "
                f"migrations=[Migration(renamed_from={name!r})]."
            )


def next_turn(
    store: Store,
    own: AgentState,
    last: RunInfo | None,
    owner: ThreadOwner,
    is_repeat: Callable[[], bool],
    may_steer: Callable[[Run[Any]], bool],
    replaced: RunRef | None = None,
) -> dict[str, Any]:
    """The arguments of `verbs.start` for a new turn after `last`, the thread's last one.

    `own` is the state that it would have as a first turn. If an earlier turn is at work, this does
    what `if_busy` says, unless the message `is_repeat` of one that already has its run.
    A turn that is `replaced` is stopped, with the later ones.
    """
    thread, said = _thread_of(own), sha256(to_json(own.messages[-1])).hexdigest()[:16]
    if last is None:
        if replaced is not None:
            raise _no_such_turn(replaced)
        own.thread = replace(thread, said=said)
        return {"given": own, "turn": Turn(thread.name, 1)}
    owner.check(latest := load_turn(store, last.id))
    title, runs = _stored_thread(latest).get("title", ""), {last.id: latest}
    own.thread = thread = replace(thread, said=said, previous=last.id, title=title)
    turn = Turn(thread.name, (last.turn or 0) + 1, in_line=True)
    if is_repeat():  # its key has a run, which it must not disturb
        return {"given": own, "turn": turn}
    if replaced is not None:
        own.thread = thread = _in_place_of(replaced, own, store, runs)
    try:
        state = _after_earlier_turns(own, store, runs)
        turn = replace(turn, in_line=False)
    except _BusyError:
        if thread.replaces:
            return {"given": own, "turn": turn, "tags": last.tags}
        if thread.if_busy == "steer" and (reader := _steer(store, own, may_steer)):
            turn = replace(turn, sent_to=(reader, STEER, thread.token))
        # Most of the history that it will get is known, and need not be stored a second time.
        so_far = _state_of(runs[last.id])
        state = _with(
            own,
            messages=[*so_far.messages, own.messages[-1]],
            first=len(so_far.messages),
            workspace=so_far.workspace,
        )
    chain = _stored_thread(latest)["chain"] + 1
    builds_on = chain * _BYTES_PER_TURN < _bytes_to_store(state)
    state.thread = replace(_thread_of(state), chain=chain if builds_on else 0)
    after = runs[last.id] if builds_on else None
    return {"given": state, "turn": turn, "after": after, "tags": last.tags}


def _bytes_to_store(state: AgentState) -> int:
    """About what a turn takes that stores its whole conversation."""
    size = _BYTES_OF_SETUP + len(to_json(state.workspace))
    for message in state.messages:
        size += _BYTES_PER_MESSAGE + len(message.text)
        for document in message.documents:
            size += len(document.url) + len(document.text)
        for image in message.images:
            size += len(image.url)
    return size


def state_after_line(own: AgentState, store: Store) -> AgentState | None:
    """The state that a turn in line begins with, or None while one before it is at work."""
    with suppress(_BusyError):
        return _after_earlier_turns(own, store, {})
    return None


def _in_place_of(
    replaced: RunRef, own: AgentState, store: Store, runs: dict[str, Run[Any]]
) -> Thread:
    """The `Thread` of `own`, for a turn in the place of `replaced`. Raises if it cannot be one."""
    thread, id = _thread_of(own), replaced.id if isinstance(replaced, Run) else replaced
    if not (isinstance(id, str) and id in store and store.info(id).thread == thread.name):
        raise _no_such_turn(replaced)
    target = store.load(id)
    assert target.record.start.turn is not None
    if sent := target.record.start.turn.sent_to:
        reader = store.load(sent[0]).record
        if reader.status == "running" or reader.mailbox.has_read(*sent[1:]):
            raise ConflictError(f"The message of run {id} steered run {sent[0]}. Replace that one.")
    kept = previous_of(target)
    number = (store.info(kept).turn or 0) if kept else 0
    count = (store.info(str(thread.previous)).turn or 0) - number
    later = [info.id for info in store.runs(thread=thread.name, limit=count)]
    if later[0] != thread.previous:
        raise ConflictError("This thread has just had another message. Try again.")
    runs |= {id: store.load(id) for id in later if id not in runs}
    place: str | None = thread.previous
    while place and place in later:
        place = previous_of(runs[place])
    if place != kept:
        raise ConflictError(f"Run {id} left the history when an earlier turn was replaced.")
    title = thread.title if kept else shorten(" ".join(own.messages[-1].text.split()), 100)
    return replace(thread, previous=kept, replaces=tuple(reversed(later)), title=title)


def previous_of(turn: Run[Any]) -> str | None:
    """The id of the turn before this one in the history."""
    return _stored_thread(turn)["previous"]  # type: ignore[no-any-return]


def _no_such_turn(replaced: RunRef) -> GraphError:
    return GraphError(
        f"replace takes the id or key of one of this thread's turns, not {replaced!r}."
    )


def _after_earlier_turns(own: AgentState, store: Store, runs: dict[str, Run[Any]]) -> AgentState:
    """`own` with its history, once the turns that it replaces are stopped. Raises `_BusyError`."""
    thread = _thread_of(own)
    for id in reversed(thread.replaces):  # all are told to stop before any is waited for
        with suppress(_BusyError):
            _stopped_turn(store, "refuse" if thread.if_busy == "refuse" else "interrupt", runs, id)

    def read(id: str) -> Run[Any]:
        if_busy = "interrupt" if id in thread.replaces else thread.if_busy
        return _stopped_turn(store, if_busy, runs, id)

    return _with_history(own, read)


def history(store: Store, thread: str) -> list[Message]:
    """All the messages of a thread."""
    if not (turns := store.runs(thread=thread, limit=1)):
        return []
    past, _ = _conversation_until(turns[0].id, store.load)
    return whole_history(past, store, may_lack=True)


def whole_history(past: AgentState, store: Store, may_lack: bool = False) -> list[Message]:
    """The messages of a turn's state, after those that its long thread has dropped.

    For a turn that was imported alone this raises `StoreError`, unless the store `may_lack` those.
    """
    parts = [past.messages]
    while (earlier := _thread_of(past).earlier) and (not may_lack or earlier[0] in store):
        id, count = earlier
        past, _ = _conversation_until(id, store.load)
        parts.append(past.messages[:count])
    return [message for part in reversed(parts) for message in part]


def _steer(store: Store, own: AgentState, may_steer: Callable[[Run[Any]], bool]) -> str | None:
    """Send the message of `own` to the turn that is running, if `may_steer` allows it. Gives its id."""
    thread = _thread_of(own)
    for running in store.runs(thread=thread.name, status="running")[-1:]:
        if not may_steer(store.load(running.id)):
            break
        with suppress(ConflictError):  # it has just ended
            store.send(
                running.id,
                STEER,
                Steering(thread.token, own.messages[-1]),
                idempotency_key=thread.token,
            )
            return running.id
    return None


def _stopped_turn(store: Store, if_busy: IfBusy, runs: dict[str, Run[Any]], id: str) -> Run[Any]:
    """Load a turn that a later one can follow: it has ended for good, or is paused or waiting.

    One that crashed or failed is ended here. Raises `_BusyError` for one that is at work.
    """
    if id in runs and runs[id].status == "done":
        return runs[id]
    if if_busy == "interrupt" or store.info(id).standing not in ("running", "queued"):
        run = store.load(id)
        is_kept = is_open(run) and if_busy != "interrupt" and not _should_end(run)
        if not (run.status == "done" or run.record.is_closed or is_kept):
            try:
                run = store.cancel(
                    id, for_good=True, at_rest=if_busy != "interrupt", keep_input=True
                )
            except ConflictError:  # it has just gone on
                run = store.load(id)
        if run.status == "done" or run.record.is_closed or (is_kept and if_busy != "refuse"):
            runs[id] = run
            return run
    if if_busy == "refuse":
        raise ConflictError(
            f"This thread is busy with run {id}. Try again later, or use another if_busy."
        )
    raise _BusyError


def _should_end(run: Run[Any]) -> bool:
    """Whether to end a paused turn: its questions have expired, or it was made beside an open turn."""
    now = time.time()
    is_late = all(question.is_for_a_person and question.is_overdue(now) for question in run.waits)
    return is_late or bool(_stored_thread(run)["beside"])


def _with_history(own: AgentState, read: Read) -> AgentState:
    """`own` with the history, workspace and approvals that the turns before it have left."""
    thread = _thread_of(own)
    if thread.previous:
        past, source = _conversation_until(thread.previous, read)
    else:
        past, source = _before_first_turn(own), ""
    window, earlier, beside = past.window, _thread_of(past).earlier, _thread_of(past).beside
    if window.start and not beside:
        past.messages, earlier = past.messages[window.start :], (source, window.start)
        past.window = replace(window, start=0, dropped=True)
    _add_replaced_calls(past, thread, read)
    answer = past.heard.get(thread.token)
    if not _add_query(past, own) and answer is None and past.messages[-1].role == "assistant":
        answer = past.messages[-1].text
    shares: Literal["one", "all"] = "one" if thread.replaces else "all"
    queries = (i for i in reversed(range(len(past.messages))) if past.messages[i].role == "user")
    return _with(
        own,
        **{name: getattr(past, name) for name in _CARRIED},
        replaced_calls=[
            replace(call, shares="none" if call.said == thread.said else shares)
            for call in past.replaced_calls
        ],
        first=next(queries, 0) if answer is None else len(past.messages),
        answer=answer,
        thread=replace(thread, earlier=earlier, beside=beside),
    )


def _before_first_turn(own: AgentState) -> AgentState:
    """What a thread has before its first turn, from the state of one that has not got its history."""
    return _with(own, messages=own.messages[: own.first], heard={})


def _add_replaced_calls(past: AgentState, thread: Thread, read: Read) -> None:
    """Add to `past` what the turns that this one replaces did that cannot be undone."""
    made: list[Effect] = []
    states: list[dict[str, Any]] = []
    for run in map(read, thread.replaces):
        made += (effects := run.record.top.binding_effects())
        said = _stored_thread(run).get("said", "")
        states += (scope.state for scope in run.record.scopes)
        past.replaced_calls = [
            *past.replaced_calls,
            *(ReplacedCall(run.id, effect.name, _arguments(effect), said) for effect in effects),
        ]
        if effects and (run.current or run.in_doubt):
            past.doubts = sorted({*past.doubts, *_history_of(run)[0].doubts})
    if listing := already_made(made, states):
        # Arguments and results may hold anyone's words, so they must not come as the user's.
        call = ToolCall(f"call_{thread.token}", LIST_WITHDRAWN)
        past.messages += [
            Message(role="user", text=_REPLACED),
            Message(role="assistant", tool_calls=(call,)),
            Message(role="tool", text=listing, tool_call_id=call.id),
            Message(role="assistant", text=NOTED),
        ]


def _arguments(effect: Effect) -> dict[str, Any]:
    """An effect's arguments, or a tool's, with a mask for each idempotency key."""
    given = effect.arguments
    is_a_tool = (effect.holder or "tool:").startswith("tool:") and list(given) == ["arguments"]
    if is_a_tool and isinstance(given["arguments"], dict):
        return given["arguments"]
    text = to_json(given).decode()
    for key in effect.keys.values():
        text = text.replace(key, MASK)
    return from_json(text)  # type: ignore[no-any-return]


def _add_query(past: AgentState, own: AgentState) -> bool:
    """Add a turn's message to `past`, unless an earlier turn was steered by it. True if it was added."""
    if is_new := past.heard.pop(_thread_of(own).token, ...) is ...:
        past.messages.append(own.messages[own.first])
    return is_new


def _conversation_until(id: str, read: Read) -> tuple[AgentState, str]:
    """The conversation up to the end of a turn, and the id of the last turn in it that began.

    Turns that were made beside a paused one go after its messages while it is paused, and before
    its open calls once it has gone on.
    """
    unbegun = []
    while (run := read(id)).record.is_in_line:
        unbegun.append((own := _state_of(run), is_withdrawn(run)))
        if (previous := _thread_of(own).previous) is None:
            past, split = _before_first_turn(own), 0
            break
        id = previous
    else:
        past, split = _history_of(run)
    thread, beside = _thread_of(past), None
    if thread.beside:
        main, (_, split, start) = read(thread.beside[0]), thread.beside
        meanwhile, heard, window = past.messages[start:], past.heard, past.window
        calls, doubts, active = past.replaced_calls, past.doubts, past.active
        past, run = _history_of(main)[0], main
        past.heard |= heard
        past.replaced_calls += [call for call in calls if call not in past.replaced_calls]
        past.doubts = sorted({*past.doubts, *(doubts if calls else ())})
        if past.read_only and len(past.messages) == start:  # it has not moved
            past.window, past.active = window, active  # so any summary or hand-off holds
    else:
        meanwhile = []
    if past.read_only:
        beside = run.id, split, len(past.messages)
        past.messages += meanwhile
    elif meanwhile:
        past.messages[split:split] = meanwhile
        if past.window.start > split:
            past.window = replace(past.window, start=past.window.start + len(meanwhile))
    past.thread = replace(thread, beside=beside)
    for own, is_cancelled in reversed(unbegun):
        _add_replaced_calls(past, _thread_of(own), read)
        if is_cancelled:
            past.heard.pop(_thread_of(own).token, None)
        else:
            _add_query(past, own)
    return past, id


def _history_of(run: Run[Any]) -> tuple[AgentState, int]:
    """A turn's state with a result for every call, and how many messages precede any open call."""
    state = _state_of(run)
    if state.first == len(state.messages) - 1 and is_withdrawn(run):
        state.messages.pop()
    split = len(state.messages) - bool(state.calls)
    state.read_only = is_open(run) or run.status == "running"
    if run.status == "done":
        state.heard = {
            token: state.answer if said is None else said for token, said in state.heard.items()
        }
    # A call that a person let it make again is in the history, like any other.
    for effect in run.record.top.binding_effects() if state.replaced_calls else ():
        state.replaced_calls = [
            call
            for call in state.replaced_calls
            if not (effect.status == "done" and call.name == effect.name)
            or not may_be_same(call.arguments, _arguments(effect))
        ]
    return close(state, run), split


def _state_of(run: Run[Any]) -> AgentState:
    return draft_left_by(run, AgentState) or state_from(run.record.top.state)


def _with(own: AgentState, **changes: Any) -> AgentState:
    return own.model_copy(update=changes)


def _stored_thread(turn: Run[Any]) -> Any:
    """The JSON of a turn's `Thread`, which costs no decoding of its state."""
    return turn.record.top.state["thread"]


def _thread_of(state: AgentState) -> Thread:
    assert state.thread is not None
    return state.thread


@dataclass(frozen=True)
class Steering:
    """A message for a running turn. By `token`, the message's own turn knows that it was taken."""

    token: str
    message: Message


async def add_steering(state: AgentState, ctx: Context[AgentDeps]) -> None:
    """Add to the history any messages that were sent to steer this turn, and not cancelled."""
    for steering in await ctx.receive_new(STEER, Steering, fresh=True) if state.thread else ():
        is_cancelled = await ctx.receive_new(withdrawal_of(steering.token), str)
        if not is_cancelled and steering.token not in state.heard:
            state.heard[steering.token] = None
            state.messages.append(steering.message)
            state.additions.append(steering.message.text)

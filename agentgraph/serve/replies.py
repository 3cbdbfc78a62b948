"""What the user of a chat sees of a turn: its texts, tool calls and results, and how it stopped."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from pydantic_core import to_json

from agentgraph import Question, Run
from agentgraph.agent.history_repair import close, state_from
from agentgraph.journal import events as ev
from agentgraph.serve.callers import Caller, allows
from agentgraph.serve.served import Served
from agentgraph.serve.service import Service
from agentgraph.serve.streams import Feed, Item, messages_added_by
from agentgraph.stores.base import ENDED
from agentgraph.stores.loading import load_mail
from agentgraph.support.agent_keys import FRONT_END, GIVEN
from agentgraph.support.secrets import redact
from agentgraph.view.conversation import is_approval

NO_RESULT = "No result."
# In the place of a question about a call that may be a repeat, whose words are for an operator.
_HELD_UP = {"may_answer": False, "prompt": "A person has to check this before it can go on."}


class Reply:
    """Turns a turn's events into what a chat shows, with ids that no other turn has.

    The kinds of item are `text`, `retract`, `progress`, `call`, `result`, `step` and `stop`. A
    `step` comes before the calls that wait for the user.

    Args:
        waits: Earlier approvals and waits, whose calls are shown beside those of `show_tools`.
        seen: The ids of calls that the front end has already.
        after: The number of the last event that it has had the items of.
    """

    def __init__(
        self,
        served: Served,
        run_id: str,
        waits: Sequence[Question] = (),
        seen: Collection[str] = (),
        after: int = -1,
    ) -> None:
        self.run_id = run_id
        self._served = served
        self._feed = Feed(served)
        self._waits = {wait.id: wait for wait in waits}
        self._seen = seen
        self._after = after
        self._texts: dict[str, list[str]] = {}
        self._calls: dict[str, dict[str, Any]] = {}  # every call, shown or not
        self._held: list[str] = []  # calls to show once they may run
        self._has_result: dict[str, bool] = {}  # for each call that is shown
        self._denied: set[str] = set()

    def items_for(self, event: ev.Stored) -> list[Item]:
        """What to show for the next event."""
        items: list[Item] = []
        for kind, data in self._feed.items_for(event):
            if kind == "progress":
                items.append((kind, data))
            elif kind in ("text", "retract"):
                id = f"{self.run_id}.{data['id']}"
                items.append((kind, data | {"id": id}))
                if kind == "text":
                    self._texts.setdefault(id, []).append(data["text"])
                else:
                    del self._texts[id]
        items += self._tool_items(event)
        return items if event.seq > self._after else []

    def _tool_items(self, event: ev.Stored) -> Iterator[Item]:
        if isinstance(event, ev.QuestionAsked) and event.id in self._waits:
            yield from self._call_for(self._waits[event.id])
        elif isinstance(event, ev.QuestionAnswered) and (wait := self._waits.get(event.id)):
            said = event.answer
            if (said.get("approved") if isinstance(said, dict) else said) is False:
                self._denied.add(call_id_of(self.run_id, wait))
        elif isinstance(event, ev.StepFinished):
            yield from self._step_items(event)

    def _step_items(self, step: ev.StepFinished) -> Iterator[Item]:
        """The calls that a step has cleared to run, and the results that it has added."""
        if not step.scope and step.node.rpartition(".")[2] == "approve":
            held, self._held = self._held, []
            for id in held:
                yield from self._call(id, self._calls[id]["name"], self._calls[id]["arguments"])
        # A child is known to be an agent only if it has asked for an approval.
        if step.scope and all(wait.scope != step.scope for wait in self._waits.values()):
            return
        for message in messages_added_by(step):
            for call in message.get("tool_calls", ()):
                id = _call_id(self.run_id, step.scope, call["id"])
                self._calls[id] = call
                if not step.scope and call["name"] in self._served.shown_tools:
                    self._held.append(id)
            id = _call_id(self.run_id, step.scope, message.get("tool_call_id", ""))
            yield from self._result(id, message.get("text", ""), message.get("is_error", False))

    def _call_for(self, wait: Question) -> Iterator[Item]:
        id = call_id_of(self.run_id, wait)
        if is_front_end_call(wait):
            return self._call(
                id, self._calls[id]["name"], self._calls[id]["arguments"], is_own=True
            )
        return self._call(id, wait.about["tool"], to_json(wait.about["arguments"]).decode())

    def _call(self, id: str, name: str, arguments: str, is_own: bool = False) -> Iterator[Item]:
        if id not in self._has_result:
            self._has_result[id] = False
            if id not in self._seen:
                yield "call", {"id": id, "name": name, "arguments": arguments, "is_own": is_own}

    def _result(self, id: str, text: str, is_error: bool) -> Iterator[Item]:
        if self._has_result.get(id) is False:
            self._has_result[id] = True
            outcome = "denied" if id in self._denied else "failed" if is_error else "done"
            # An error's text stays on the server, as a run's does.
            yield "result", {"id": id, "text": NO_RESULT if is_error else text, "outcome": outcome}

    def ending(self, service: Service, caller: Caller, run: Run[Any]) -> Iterator[Item]:
        """The last items. The `stop` is the run's view, with the `calls` that wait for the user."""
        view, state = service.view_of(caller, run), run.record.top.state
        if run.status in ENDED and not all(self._has_result.values()):
            for message in close(state_from(state), run).messages[state["first"] :]:
                id = _call_id(run.id, 0, message.tool_call_id)
                yield from self._result(id, message.text, message.is_error)
            for id in list(self._has_result):
                yield from self._result(id, "", is_error=True)
        # A front end shows messages, so an answer that did not stream comes as one.
        if run.status == "done" and state["answer"] and state["first"] < len(state["messages"]):
            last = "".join(next(reversed(self._texts.values()), ()))
            is_another = last != state["answer"] and redact(last) != redact(state["answer"])
            if not last or (self._served.streams_replies and is_another):
                yield "text", {"id": f"{run.id}.output", "text": state["answer"]}
        view["questions"] = [
            dict.fromkeys(one) | _HELD_UP | {"id": one["id"]}
            if run.record.questions[one["id"]].in_doubt is not None
            else one
            for one in view["questions"]
        ]
        theirs = {question["id"] for question in view["questions"] if question["may_answer"]}
        waits = [
            q for q in run.waits if is_front_end_call(q) or (q.id in theirs and is_approval(q))
        ]
        if calls := [item for wait in waits for item in self._call_for(wait)]:
            yield from [("step", {}), *calls]
        yield "stop", view | {"calls": {q.id: call_id_of(run.id, q) for q in waits}}


def shown_waits(
    caller: Caller,
    run: Run[Any],
    answered: Collection[str] = (),
    with_front_end_calls: bool = False,
) -> list[Question]:
    """The earlier waits of a turn whose calls the caller was shown."""
    ids = {wait.id for wait in waits_of(run)} - {wait.id for wait in run.waits}
    return [
        wait
        for wait in (run.record.questions[id] for id in ids.union(answered))
        if (with_front_end_calls and is_front_end_call(wait))
        or (is_approval(wait) and allows(caller.may_answer, run, wait))
    ]


def stops_of(run: Run[Any]) -> list[ev.RunStopped]:
    """The event for each time that a run has stopped."""
    return [event for event in run.record.events if isinstance(event, ev.RunStopped)]


def waits_of(run: Run[Any]) -> list[Question]:
    """All the questions and events that a run has ever stopped for."""
    ids = dict.fromkeys(id for stop in stops_of(run) for id in stop.waiting)
    return [run.record.questions[id] for id in ids]


def is_front_end_call(wait: Question) -> bool:
    """Whether a turn waits here for the result of one of the front end's own tools."""
    return not wait.scope and (wait.event or "").startswith(FRONT_END)


def taker_of(run: Run[Any], call_id: str) -> str | None:
    """The first response that set out to give this call to a front end, if any has."""
    name, record = GIVEN + call_id, run.record
    mail = [*record.mailbox.named(name), *load_mail(run.store.backend, record)]
    return next((event.key for event in mail if event.name == name), None)


def call_id_of(run: str, wait: Question) -> str:
    """The id by which a front end knows the tool call that an approval or a wait is about."""
    if is_front_end_call(wait):
        return _call_id(run, wait.scope, str(wait.event).removeprefix(FRONT_END))
    return _call_id(run, wait.scope, wait.about["call_id"])


def _call_id(run: str, scope: int, call: str) -> str:
    return f"call_{run}_{scope}_{call}"

"""What each POST does. It checks what it can at once, and leaves slow work to an action."""

import time
from functools import partial
from typing import Any

from agentgraph.api.store import Store
from agentgraph.engine.answers import checked_answer, event_for
from agentgraph.errors import AnswerError, ConflictError
from agentgraph.state.schema import violation
from agentgraph.ui.actions import Actions
from agentgraph.ui.advancing import Advancer, Verb
from agentgraph.ui.pages import arguments_schema, state_of
from agentgraph.ui.recovery import recovery_of

Json = dict[str, Any]


class Actor:
    """Each verb gives the number of an action, which the page then asks about."""

    def __init__(self, store: Store, advancer: Advancer) -> None:
        self._store = store
        self._advancer = advancer
        self._actions = Actions()

    def progress(self, number: int) -> Json:
        """An action has a `run` once that is going, or else a `refusal`."""
        outcome = self._actions.get(number)
        return {"run": None, "refusal": None} | (outcome.result() if outcome.done() else {})

    def answer(self, id: str, question_id: str, answer: Any) -> Json:
        """Answer a question, as soon as the run is at rest."""
        info = self._store.find(id)
        self._advancer.require(info, "going_on")
        record = self._store.load(info.id).record
        question = record.questions.get(question_id)
        if not (question and question.is_for_a_person and state_of(record, question) == "open"):
            raise ConflictError("This question is no longer open. Open the run to see why.")
        checked_answer(question, answer)
        edited = answer.get("arguments") if isinstance(answer, dict) else None
        schema = edited is not None and arguments_schema(record, question)
        if schema and (problem := violation(schema, edited)):
            raise AnswerError(f"The tool cannot take these arguments: {problem}.")
        begin = partial(self._advancer.resume, info, {question_id: answer}, "agentgraph ui")
        return {"action": self._actions.add(begin, claim=(info.id, question_id))}

    def recover(self, id: str, max_steps: int | None) -> Json:
        """Go on with a run that failed, crashed or was cancelled."""
        info = self._store.find(id)
        self._advancer.require(info, "going_on")
        recovery = recovery_of(self._store.load(info.id).record, info.standing)
        if recovery is None:
            raise ConflictError(
                f"Run {info.id} is {info.standing}, so there is nothing to recover."
            )
        if recovery["obstacle"]:
            raise ConflictError(recovery["obstacle"])
        if recovery["limit"] and (max_steps or 0) <= recovery["limit"]:
            raise ConflictError(
                f"Give a limit above the {recovery['limit']} steps that it has taken."
            )
        begin = partial(self._advancer.recover, info, max_steps)
        return {"action": self._actions.add(begin, claim=(info.id, "recover"))}

    def send(self, id: str, name: str, value: Any) -> Json:
        """Send an event."""
        info = self._store.find(id)
        event_for(self._store.load(info.id).record, name, value, None, time.time())
        begin = partial(self._advancer.send, self._store, info, name, value)
        return {"action": self._actions.add(begin)}

    def cancel(self, id: str) -> Json:
        """Cancel a run. This one needs no action."""
        self._advancer.cancel(self._store, self._store.find(id))
        return {}

    def fork(self, id: str, at: int, changes: Json) -> Json:
        """Start a new run from a step."""
        return self._branch(id, "fork", at=at, changes=changes)

    def retake(self, id: str, call: int, texts: dict[int, str]) -> Json:
        """Make a model call again in a fork, with new texts for some of its messages."""
        return self._branch(id, "retake", call=call, texts=list(texts.items()))

    def _branch(self, id: str, verb: Verb, **options: Any) -> Json:
        info = self._store.find(id)
        self._advancer.require(info, "forking")
        return {"action": self._actions.add(partial(self._advancer.start, info, verb, **options))}

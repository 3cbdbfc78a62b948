"""An agent's tool calls, followed through the patches of its state."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from agentgraph.journal.steps import Scope, Step
from agentgraph.journal.summary import is_agent
from agentgraph.view.effects import is_message


class Refusal(NamedTuple):
    """A call that did not run, with what the model was told. It leaves no effect in the journal."""

    id: str
    name: str
    arguments: str
    reason: str


def calls_by_key(message: Any) -> dict[str, dict[str, Any]]:
    """A message's calls by the key of their effect or child: `add`, then `add:2` for a second."""
    calls, counts = {}, Counter[str]()
    for call in message["tool_calls"] if is_message(message) else ():
        counts[name := call["name"]] += 1
        calls[name if counts[name] == 1 else f"{name}:{counts[name]}"] = call
    return calls


def refusals_in(scope: Scope) -> dict[Step, list[Refusal]]:
    """The calls that each step of an agent refused: denied, unknown, or with bad arguments."""
    if not is_agent(scope.shape):
        return {}
    refusals: dict[Step, list[Refusal]] = {}
    open_calls: dict[str, tuple[str, dict[str, Any]]] = {}

    def note_calls(message: Any) -> None:
        open_calls.update({call["id"]: (key, call) for key, call in calls_by_key(message).items()})

    if scope.visits and scope.visits[0].node != scope.shape.nodes[0]:  # a fork, in mid-round
        note_calls(next(reversed(scope.state_before(0)["messages"]), None))
    for step in scope.steps:
        changes = [c for c in step.patch if c["path"][:1] in (["messages"], ["results"])]
        for message in _messages([change.get("value") for change in changes]):
            note_calls(message)
            if message.get("is_error") and (found := open_calls.pop(message["tool_call_id"], None)):
                key, call = found
                raised = any(effect.key == key and effect.errors for effect in step.effects)
                if not raised and not any(child.route[-1] == key for child in step.children):
                    refusal = Refusal(call["id"], call["name"], call["arguments"], message["text"])
                    refusals.setdefault(step, []).append(refusal)
    return refusals


def _messages(value: Any) -> Iterator[dict[str, Any]]:
    if is_message(value):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _messages(item)

"""What a conversation looks like in a journal: messages, model calls and tool calls."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeGuard

from agentgraph.graph.shape import Shape
from agentgraph.journal.steps import Effect, Scope, Step
from agentgraph.state.copying import clone
from agentgraph.state.patch import apply

Kind = Literal["model", "tool", "effect"]
_OF_A_CALL = {"id", "name", "arguments"}
_CHECKS = {("validate", "validate"), ("validate", "edited"), ("requires_approval", "check")}


def is_agent(shape: Shape) -> bool:
    """Whether a graph's state is a conversation."""
    return shape.summary is not None and shape.summary.input == ("messages", "first", "text")


def is_unnamed(shape: Shape) -> bool:
    """Whether this is an agent that has only its class for a name."""
    return shape.name in ("Agent", "ReActAgent") and is_agent(shape)


def tools_of(scope: Scope) -> tuple[str, ...]:
    """The names of an agent's tools. Any other graph has none."""
    return tuple(map(str, scope.state.get("tools", ()))) if is_agent(scope.shape) else ()


def is_shown(effect: Effect) -> bool:
    """False for an agent's check of the arguments that it is about to ask about."""
    return (effect.name, effect.key.partition(" ")[0]) not in _CHECKS


def shown_effects(step: Step) -> list[Effect]:
    """A step's effects, as a person should see them."""
    return list(filter(is_shown, step.effects))


def model_of(effect: Effect) -> str | None:
    """The name of the model that replied, if the journal has it."""
    name = effect.result.get("model") if reply_of(effect) else None
    return name if isinstance(name, str) and name else None


def reply_of(effect: Effect) -> dict[str, Any] | None:
    """The message that a model call returned. None for any other result."""
    match effect.result:
        case {"message": message, "finish": _} if is_message(message):
            return message
    return None


def kind_of(effect: Effect, arguments: dict[str, Any]) -> Kind:
    """What an effect with these arguments is."""
    match arguments:
        case {"request": {"messages": [*_, last], "tool_choice": str()}} if is_message(last):
            return "model"
        case {"arguments": _, **others} if not others:
            is_named_so = effect.key.partition(":")[0] == effect.name
            if is_named_so and isinstance(tool_text(effect), str | None):
                return "tool"
    return "effect"


def is_message(value: Any) -> TypeGuard[dict[str, Any]]:
    """Whether this is the JSON of a `Message`."""
    match value:
        case {"role": str(), "text": str(), "tool_calls": list(calls)}:
            return all(isinstance(call, dict) and call.keys() >= _OF_A_CALL for call in calls)
    return False


def tool_text(effect: Effect) -> Any:
    """What a tool call gave the model, without its images and its changes to the workspace."""
    result = effect.result
    return result.get("text", result) if isinstance(result, dict) else result


class ArgumentReader:
    """Gives effects' arguments in turn. `Effect.arguments` would apply every earlier patch anew."""

    def __init__(self) -> None:
        self._newest: dict[Effect, Any] = {}  # of each chain of patches

    def read(self, effect: Effect) -> dict[str, Any]:
        """The arguments of `effect`. They hold until the next call."""
        patches = []
        link: Any = effect
        while isinstance(link, Effect) and link not in self._newest:
            patches.append(link.patch)
            link = link.base
        arguments = self._newest.pop(link) if isinstance(link, Effect) else clone(link)
        for patch in reversed(patches):
            arguments = apply(arguments, patch)
        self._newest[effect] = arguments
        return arguments if isinstance(arguments, dict) else {}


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

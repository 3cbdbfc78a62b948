"""A tool call on its way through `approve` and `act`, and reading its arguments."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from agentgraph.agent.deps import AgentDeps
from agentgraph.agent.display import Update
from agentgraph.agent.middleware import ToolUse
from agentgraph.agent.state import AgentState
from agentgraph.engine.context import Context
from agentgraph.models import ToolCall
from agentgraph.support.functions import ManagedEffect
from agentgraph.support.secrets import MASK
from agentgraph.tools.parameters import ArgumentError, as_shown, read_arguments
from agentgraph.tools.tool import Tool


def keyed(calls: Iterable[ToolCall]) -> Iterable[tuple[str, ToolCall]]:
    """Each call with the key of its question and effect: `add`, then `add:2` for a second `add`."""
    counts: dict[str, int] = {}
    for call in calls:
        count = counts[call.name] = counts.get(call.name, 0) + 1
        yield (call.name if count == 1 else f"{call.name}:{count}"), call


class PendingCall(NamedTuple):
    """The model's `call` of a `tool`, in the node with this `state` and `ctx`. `key` is from `keyed`.

    Its arguments have two forms: the *values* that the function gets, and their JSON, which is
    *shown* to a person and kept in the journal.
    """

    state: AgentState
    ctx: Context[AgentDeps]
    key: str
    call: ToolCall
    tool: Tool[..., Any]

    def refuse(self, reason: str) -> None:
        """Keep it from running, and tell the model and any listeners why."""
        self.state.refuse(self.call, reason)
        self.ctx.emit(Update("result", reason))

    def read(self) -> tuple[dict[str, Any], list[str]]:
        """Its validated values, and the names that were dropped. Raises `ArgumentError`."""
        tool = self.tool
        may_drop = tool.read_only and not tool.final
        return read_arguments(self.call.arguments, tool.parameters, may_drop, self.may_hold_mask())

    def may_hold_mask(self) -> bool:
        """Whether its arguments have the mask for secrets as plain text: the model has seen none masked."""
        return MASK in self.call.arguments and not (
            MASK in self.state.window.summary
            or any(
                MASK in text
                for message in self.state.messages
                if message.role == "tool" and not message.is_verbatim
                for text in (message.text, *(document.text for document in message.documents))
            )
        )

    async def shown(self) -> dict[str, Any] | None:
        """Its valid arguments as JSON, or None. They are the same each time the node runs."""
        key, arguments = f"validate {self.key}", self.call.arguments
        return await self.ctx.effect(key, _Validation(self), arguments, read_only=True)

    def values_of(self, shown: dict[str, Any]) -> dict[str, Any]:
        """The values to run it with, given the JSON that was `shown`. Raises `ArgumentError`.

        They are read from the call if they can be, since a validator must not convert a value twice.
        """
        values = self.read()[0]
        if as_shown(values) != shown:  # they were edited, or have a default such as the time
            with suppress(ArgumentError):
                values = self.tool.parameters.validate(shown)
            if as_shown(values) != shown:
                raise ArgumentError("they have not been approved")
        return values

    def as_use(self, values: dict[str, Any]) -> ToolUse:
        """What middleware is given for it, with these `values`."""
        state = self.state
        return ToolUse(self.tool, dict(values), tuple(state.messages), state.window.dropped)


class _Validation(ManagedEffect):
    """Validates a call's arguments. As an effect, it keeps a default such as the time on resuming."""

    __name__ = "validate"
    stays_inside = True  # so `explore` gives it no faults

    def __init__(self, pending: PendingCall) -> None:
        self._pending = pending

    async def __call__(self, arguments: str) -> dict[str, Any] | None:
        try:
            return as_shown(self._pending.read()[0])
        except ArgumentError:
            return None

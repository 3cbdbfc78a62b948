"""The state and the deps of an agent's graph."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self
from zlib import crc32

from agentgraph.agent.approvals import Approver
from agentgraph.agent.output import TEXT, Output
from agentgraph.agent.window import Limits, Window
from agentgraph.errors import StepLimitError
from agentgraph.journal.usage import Usage
from agentgraph.models import Message, Model, ToolCall
from agentgraph.state.base import State
from agentgraph.tools.origin import Origin
from agentgraph.tools.tool import Tool


class AgentState(State):
    """A conversation, and how far this run has come in it. Subclass it to add fields."""

    messages: list[Message] = []
    workspace: dict[str, Any] = {}
    live: dict[str, str] = {}
    """Handles for the workspace's objects that are not JSON."""
    earlier_usage: Usage = Usage()
    """The tokens of the conversation's earlier runs."""
    window: Window = Window()
    """How much of `messages` goes to the model, and the size of the last request."""

    first: int = 0
    """The index of this run's query in `messages`."""
    tools: tuple[str, ...] = ()
    functions: dict[str, Origin] = {}
    """What was behind each tool that needs approval when the run began."""
    tool_choice: str = "auto"
    structured: bool = False
    max_iterations: int = 25
    iterations: int = 0

    approved: dict[str, dict[str, Any]] = {}
    """The arguments that were approved in this round, by call id."""
    results: dict[str, Message] = {}
    """This round's results by call id. A call that has one does not run."""
    remarks: list[str] = []
    """What the user said with an approval, for the model to read after the results."""
    trusted: dict[str, str] = {}
    """The tools that need no further approval, each with the id of the run for which that holds."""

    answer: str | None = None
    """The final text. It stays None in a run that ends at its limit."""

    @property
    def query(self) -> str:
        """What the user asked in this run."""
        return self.messages[self.first].text if self.first < len(self.messages) else ""

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        """The calls that the model has just asked for."""
        return self.messages[-1].tool_calls if self.messages else ()

    def differs_as_input(self, earlier: Self, chosen: Collection[str]) -> list[str]:
        """Only the query counts, since the conversation has moved on by the second call."""
        return [] if self.messages[self.first] == earlier.messages[earlier.first] else ["query"]

    def iterations_left(self) -> int:
        """How many more there may be. Raises if a changed table comes back to `think` with none."""
        if self.iterations >= self.max_iterations:
            raise StepLimitError(
                f"The agent came back to think after max_iterations={self.max_iterations}. "
                "Raise the limit, or have your node give way when state.iterations reaches it."
            )
        return self.max_iterations - self.iterations

    def refuse(self, call: ToolCall, reason: str) -> None:
        """Keep `call` from running, and tell the model why."""
        self.results[call.id] = Message(
            role="tool", text=reason, tool_call_id=call.id, is_error=True
        )


@dataclass(frozen=True)
class AgentDeps:
    """The live objects of an agent's run. With `streaming`, the model's text is emitted as it comes."""

    model: Model
    tools: dict[str, Tool[..., Any]] = field(default_factory=dict)
    system_prompt: str = ""
    approver: Approver | None = None
    output: Output = TEXT
    streaming: bool = False
    objects: dict[str, Any] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    reserved_tokens: int = 0
    is_named: bool = True

    def functions(self) -> dict[str, Origin]:
        """What is behind each tool that needs approval."""
        owner = None if self.is_named else crc32(self.system_prompt.encode(errors="replace"))
        return {
            name: replace(tool.origin, owner=owner) if tool.origin.is_bound else tool.origin
            for name, tool in self.tools.items()
            if tool.requires_approval != "never"
        }

    def drift_from(self, state: AgentState) -> Iterator[str]:
        """What a stored run was begun with, and these deps lack."""
        for name in state.tools:
            if name not in self.tools:
                yield f"the tool {name} is gone, so put it back or pass tools="
        now = self.functions()
        for name, then in state.functions.items():
            origin = now.get(name) or (self.tools[name].origin if name in self.tools else then)
            if not origin.may_be(then):
                whose = ", in an unnamed agent with another system prompt" * (
                    origin.owner != then.owner
                )
                yield (
                    f"the tool {name} was the function {then.module}.{then.name}{whose}, so go on with "
                    f"that agent, or if this one may take its approvals, add Migration(tools=[{name!r}])"
                )
        if state.structured and self.output is TEXT:
            yield "it was begun with a response_format, so pass that again"
        for key, handle in state.live.items():
            if handle not in self.objects:
                yield f"workspace[{key!r}] is a live object that only the agent that began it has"

"""The state and the deps of an agent's graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from agentgraph.agent.approvals import Approver, ask_user
from agentgraph.agent.limits import Limits
from agentgraph.agent.output import TEXT, Output
from agentgraph.agent.window import Window
from agentgraph.api.store import Store
from agentgraph.errors import StepLimitError
from agentgraph.journal.usage import Usage
from agentgraph.models import Message, Model, ToolCall
from agentgraph.state.state import State
from agentgraph.tools.origin import Origin
from agentgraph.tools.tool import Tool
from agentgraph.tools.workspace import Meanwhile

IfBusy = Literal["queue", "refuse", "interrupt", "steer"]
SystemPrompt = str | Callable[[Any], str]


@dataclass(frozen=True)
class Thread:
    """How a turn stands to the others of its thread.

    `previous` is the id of the turn before it, and `chain` is how many its journal builds on.
    `earlier` is the turn that has the messages which this one has dropped, and their number.
    `beside` is a turn that is still open, the place in its messages for those made meanwhile, and
    where those begin in this turn's. `said` is a hash of its message, which a turn that has steered
    another may not have. `agent` is a hash of what an unnamed agent is made of, and `deps` has
    hashes by which a later message knows whether it comes with the same deps.
    """

    name: str
    previous: str | None = None
    if_busy: IfBusy = "queue"
    token: str = ""
    said: str = ""
    chain: int = 0
    earlier: tuple[str, int] | None = None
    beside: tuple[str, int, int] | None = None
    agent: str = ""
    deps: tuple[str, ...] = ()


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
    origin: str = ""
    """A hash of the workspace that the conversation began with."""
    doubts: list[str] = []
    """The tools whose call in an earlier run may or may not have taken effect."""
    active: str = ""
    """The agent that has the conversation, where there are hand-offs."""
    thread: Thread | None = None
    heard: dict[str, str | None] = {}
    """The tokens of later turns whose messages were steered into an earlier one, with its answer."""

    first: int = 0
    """The index of this run's query in `messages`."""
    additions: list[str] = []
    """The texts that were steered into this run."""
    tools: tuple[str, ...] = ()
    functions: dict[str, Origin] = {}
    """What was behind each tool that needs approval when the run began."""
    owner: int | None = None
    """For an agent with no name, a hash of its system prompt."""
    read_only: bool = False
    """Whether an earlier turn is still open, so that this one may change nothing."""
    tool_choice: str = "auto"
    structured: bool = False
    max_iterations: int = 25
    iterations: int = 0
    handoffs: int = 0

    approved: dict[str, dict[str, Any]] = {}
    """The arguments that were approved in this round, by call id."""
    edited: list[str] = []
    """The ids of the calls among those whose arguments a person changed."""
    results: dict[str, Message] = {}
    """This round's results by call id. A call that has one does not run."""
    remarks: list[str] = []
    """What the user said with an approval, for the model to read after the results."""
    trusted: dict[str, str] = {}
    """The tools that need no further approval, each with the run or function for which that holds."""

    answer: str | None = None
    """The final text. It stays None in a run that ends at its limit."""

    @property
    def query(self) -> str:
        """What the user asked in this run."""
        asked = (message.text for message in self.messages[self.first : self.first + 1])
        return "\n".join([*asked, *self.additions])

    @property
    def is_answered(self) -> bool:
        """Whether the turn that this one steered has left it nothing to do."""
        return self.answer is not None and self.first >= len(self.messages)

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        """The calls that the model has just asked for."""
        return self.messages[-1].tool_calls if self.messages else ()

    def differs_as_input(self, earlier: Self, chosen: Collection[str]) -> list[str]:
        """The history does not count, since it has moved on by the second call."""
        now, then = (
            {
                "query": s.thread.said if s.thread else s.messages[s.first],
                "thread": s.thread and s.thread.name,
                "the unnamed agent's prompt": s.owner,
            }
            for s in (self, earlier)
        )
        return [name for name in now if now[name] != then[name]]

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
    """The live objects of an agent's run. `given` is the `deps` that its caller passed.

    With `streaming`, the model's text is emitted as it comes, if anyone listens. `members` are the
    agents that the conversation can be handed to.
    """

    model: Model
    tools: dict[str, Tool[..., Any]] = field(default_factory=dict)
    system_prompt: str = ""
    approver: Approver | None = None
    output: Output = TEXT
    streaming: bool = False
    objects: dict[str, Any] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    reserved_tokens: int = 0
    given: Any = None
    bound_type: Any = None  # of the deps that its agent is bound to, if those are given
    name: str = ""
    owner: int | None = None
    make_prompt: Callable[[Any], str] | None = None
    chooses_model: bool = False
    members: dict[str, AgentDeps] = field(default_factory=dict)
    meanwhile: Meanwhile | None = None
    take_turn: Callable[[Any, Store], AgentState | None] | None = None

    def with_given(self, given: Any) -> AgentDeps:
        """These deps with the caller's, and the system prompt that is made from those."""
        prompt = self.make_prompt(given) if self.make_prompt else self.system_prompt
        return replace(self, given=given, system_prompt=prompt)

    def under(self, above: AgentDeps) -> AgentDeps:
        """These deps with the model and approver of the agent `above`, where it has chosen none."""
        return replace(
            self,
            model=above.model if self.chooses_model else self.model,
            approver=above.approver if self.approver is ask_user else self.approver,
        )

    def member(self, name: str) -> AgentDeps:
        """The deps of an agent that was handed the conversation. The run's options stay."""
        shared: dict[str, Any] = {
            n: getattr(self, n) for n in ("output", "objects", "limits", "meanwhile")
        }
        return replace(self.members[name], **shared).under(self).with_given(self.given)

    def every_tool(self) -> dict[str, Tool[..., Any]]:
        """Its tools, then those of its members as `member.tool`."""
        return self.tools | {
            f"{member}.{name}": tool
            for member, deps in self.members.items()
            for name, tool in deps.tools.items()
        }

    def functions(self) -> dict[str, Origin]:
        """What is behind each tool that needs approval."""
        return {
            name: replace(tool.origin, owner=self.owner) if tool.origin.is_bound else tool.origin
            for name, tool in self.every_tool().items()
            if tool.requires_approval != "never"
        }

    def drift_from(self, state: AgentState) -> Iterator[str]:
        """What a stored run was begun with, and these deps lack."""
        tools, now = self.every_tool(), self.functions()
        for name in state.tools:
            if name not in tools:
                yield f"the tool {name} is gone, so put it back or pass tools="
        for name, then in state.functions.items():
            origin = now.get(name) or (tools[name].origin if name in tools else then)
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

"""The state of an agent's graph."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal, Self

from agentgraph.agent.window import Window
from agentgraph.errors import StepLimitError
from agentgraph.graph.shape import Summary
from agentgraph.journal.usage import Usage
from agentgraph.models import Message, ToolCall, ToolSpec
from agentgraph.state.state import State
from agentgraph.support.secrets import MASK
from agentgraph.tools.origin import Origin

IfBusy = Literal["queue", "refuse", "interrupt", "steer"]


@dataclass(frozen=True)
class Thread:
    """What a turn stores about its place in its thread.

    `previous` is the id of the turn before it, and `chain` is how many its journal builds on.
    `earlier` is the turn that has the messages which this one has dropped, and their number.
    `beside` is a turn that is still open, the place in its messages for those made meanwhile, and
    where those begin in this turn's. `said` is a hash of its message, which a turn that has steered
    another may not have. `agent` is a hash of what an unnamed agent is made of, and `deps` has
    hashes by which a later message knows whether it comes with the same deps.

    A turn that `replaces` others has their ids, and its `previous` is the last turn that stays.
    `title` is how the history begins, if the thread's first turn was replaced.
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
    replaces: tuple[str, ...] = ()
    title: str = ""


@dataclass(frozen=True)
class ReplacedCall:
    """An irreversible call by a turn that has been replaced. To make it again takes a person.

    `said` is the hash of that turn's message. `shares` is how many of its arguments a call of the
    present turn must share to count as the same, since a model seldom words one alike twice.
    """

    run: str
    name: str
    arguments: dict[str, Any]
    said: str
    shares: Literal["all", "one", "none"] = "all"


def may_be_same(then: Any, now: Any) -> bool:
    """Whether two calls' arguments may mean the same. What one leaves out or masks may be anything."""
    if isinstance(then, dict) and isinstance(now, dict):
        return all(may_be_same(then[name], now[name]) for name in then.keys() & now.keys())
    if isinstance(then, list) and isinstance(now, list):
        return len(then) == len(now) and all(map(may_be_same, then, now))
    with suppress(ArithmeticError):  # 5, 5.0 and "5"
        return Decimal(str(then)) == Decimal(str(now))
    return MASK in str(then) or str(then).strip().casefold() == str(now).strip().casefold()


def overlap(then: Any, now: Any) -> bool:
    """Whether two calls' arguments may mean the same in any one place, at any depth."""
    if isinstance(then, list) and isinstance(now, list) and then and now:
        return any(map(overlap, then, now))
    if isinstance(then, dict) and isinstance(now, dict) and (names := then.keys() & now.keys()):
        return any(overlap(then[name], now[name]) for name in names)
    return may_be_same(then, now)


@dataclass(frozen=True)
class FrontEnd:
    """What a chat front end sent with a turn's message.

    `message` is the id that it gave the message, and `request` a hash by which a repeat is known.
    The model gets its `context` and its `tools`, for this turn alone. Those that are not
    `idempotent` count as irreversible.
    """

    message: str
    request: str
    context: str = ""
    tools: tuple[ToolSpec, ...] = ()
    idempotent: tuple[str, ...] = ()


class AgentState(State):
    """A conversation, and how far this run has come in it. Subclass it to add fields.

    `messages` lacks the system prompt, and has this run's query at the index `first`. `answer` is the
    final text, if there is one. `approved` and `results` have this round's arguments and results by
    call id, and a call that has a result does not run. `active` names the agent after a hand-off.
    """

    __summary__ = Summary(
        input=("messages", "first", "text"),
        output="answer",
        count="iterations",
        limit="max_iterations",
    )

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
    replaced_calls: list[ReplacedCall] = []
    """What replaced turns did that cannot be undone. Every effect of the run is checked against it."""
    active: str = ""
    """The agent that has the conversation, where there are hand-offs."""
    thread: Thread | None = None
    heard: dict[str, str | None] = {}
    """The tokens of later turns whose messages were steered into an earlier one, with its answer."""

    first: int = 0
    """The index of this run's query in `messages`."""
    front_end: FrontEnd | None = None
    additions: list[str] = []
    """The texts that were steered into this run."""
    tools: tuple[str, ...] = ()
    functions: dict[str, Origin] = {}
    """The function of each tool that needs approval, as it was when the run began."""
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

    is_screened: bool = False
    """Whether middleware checks results, so that the model may not get one straight from the journal."""

    answer: str | None = None
    """The final text, which a node or a final tool may set. It stays None at the run's limit."""
    is_final: bool = False
    """Whether a final tool has just set the answer."""

    @property
    def query(self) -> str:
        """What the user asked in this run."""
        asked = (message.text for message in self.messages[self.first : self.first + 1])
        return "\n".join([*asked, *self.additions])

    @property
    def is_answered(self) -> bool:
        """Whether a final tool has answered, or an earlier turn that this turn's message steered."""
        return self.answer is not None and (self.is_final or self.first >= len(self.messages))

    def keeps_answer(self) -> bool:
        """For `think`: whether to go on without the model. If not, any earlier answer is dropped."""
        is_kept, self.is_final = self.is_answered, False
        if not is_kept:
            self.answer = None
        return is_kept

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        """The calls that the model has just asked for."""
        return self.messages[-1].tool_calls if self.messages else ()

    @property
    def front_end_tools(self) -> tuple[ToolSpec, ...]:
        """The tools that the user's front end runs itself."""
        return self.front_end.tools if self.front_end else ()

    @property
    def front_end_context(self) -> list[Message]:
        """What that front end says of its page. It comes as the user's words, and not as ours."""
        said = self.front_end and self.front_end.context
        return [Message(role="user", text=f"[From the page that I am on]\n{said}")] if said else []

    def differs_as_input(self, earlier: Self, chosen: Collection[str]) -> list[str]:
        """What differs between two runs with the same key. Not the history, which has moved on."""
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
        """How many more times it may think. Raises if a changed table comes back to `think` with none."""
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

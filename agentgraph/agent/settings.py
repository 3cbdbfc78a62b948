"""What an agent is made of, apart from its verbs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from agentgraph.agent.approvals import Approver, ask_user
from agentgraph.agent.conversation import Conversation
from agentgraph.agent.display import Kind
from agentgraph.agent.state import AgentDeps, AgentState
from agentgraph.agent.tables import AGENT, agent_graph
from agentgraph.agent.turns import Turns
from agentgraph.agent.window import Limits
from agentgraph.api.graph import Table
from agentgraph.api.run import Store
from agentgraph.errors import GraphError
from agentgraph.graph.nodes import Migration
from agentgraph.journal.usage import Usage
from agentgraph.models import Message, Model, resolve_model
from agentgraph.tools.skills import Skills
from agentgraph.tools.tool import Tools, by_name

if TYPE_CHECKING:
    from agentgraph.view import Picture


DisplayMode = Literal["detailed", "off"]


class AgentSettings:
    """The options and the conversation of an `Agent`."""

    default_table: ClassVar[Table[AgentState, AgentDeps]] = AGENT
    default_max_iterations: ClassVar[int] = 25
    labels: ClassVar[dict[Kind, str]] = {
        "text": "",
        "call": "[Call] ",
        "result": "[Result] ",
        "context": "[Context] ",
    }
    reserved_tools: ClassVar[frozenset[str]] = frozenset()
    answers_last: ClassVar[bool] = False

    def __init__(
        self,
        model: str | Model,
        system_prompt: str = "",
        tools: Tools = (),
        *,
        messages: Iterable[Message] = (),
        workspace: Mapping[str, Any] | None = None,
        response_format: Any = "text",
        approver: Approver | None = ask_user,
        max_iterations: int | None = None,
        display: DisplayMode = "detailed",
        store: Store | None = None,
        skills: Skills | str | PathLike[str] | None = None,
        limits: Limits | None = None,
        table: Table[Any, AgentDeps] | None = None,
        state: type[AgentState] = AgentState,
        migrations: Sequence[Migration] = (),
        name: str | None = None,
    ) -> None:
        if not isinstance(system_prompt, str | None):
            raise GraphError(
                "An agent's second argument is its system prompt. Pass tools as tools=[...]."
            )
        self.model = model
        self.system_prompt = system_prompt
        self.tools = list(by_name(tools).values())
        self.response_format = response_format
        self.approver = approver
        self.max_iterations = (
            self.default_max_iterations if max_iterations is None else max_iterations
        )
        self.display = display
        self.store = store
        self.conversation = Conversation(messages, workspace or {})
        self._turns = Turns()
        self.is_named = bool(name)
        self.name = name or type(self).__name__
        self.skills = skills if isinstance(skills, Skills | None) else Skills(skills)
        self._limits = limits or Limits()
        table = self.default_table if table is None else table
        has_budget = self._limits.context_tokens is not None
        self.unbound = agent_graph(state, table, migrations, self.name, has_budget)
        self._check()

    def _check(self) -> None:
        """Raise if an option is bad."""

    @property
    def model(self) -> Model:
        """The model. It can be set to a model or a string."""
        return self._model

    @model.setter
    def model(self, model: str | Model) -> None:
        self.chooses_model = isinstance(model, str) and model == "auto"
        self._model = resolve_model(model)

    @property
    def messages(self) -> list[Message]:
        """The history, without the system prompt. It can be edited or replaced."""
        return self.conversation.messages

    @messages.setter
    def messages(self, messages: Iterable[Message]) -> None:
        self.conversation.messages = list(messages)

    @property
    def workspace(self) -> dict[str, Any]:
        """The data that its tools share."""
        return self.conversation.workspace

    @workspace.setter
    def workspace(self, workspace: Mapping[str, Any]) -> None:
        self.conversation.workspace = dict(workspace)

    @property
    def usage(self) -> Usage:
        """The tokens of all its runs, failed ones included."""
        return self.conversation.usage

    @property
    def context_tokens(self) -> int:
        """The input tokens of its last request, as the provider counted them."""
        return self.conversation.window.used

    @property
    def limits(self) -> Limits:
        """What it may send and spend."""
        return self._limits

    def reserved_tokens(self) -> int:
        """What its own prompts take of a context budget."""
        return 0

    def __copy__(self) -> Self:
        """An agent with the same options, whose conversation goes on apart from this one's."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin.conversation, twin._turns = Conversation(self.messages, self.workspace), Turns()
        return twin

    def reset(self) -> None:
        """Forget the history. The workspace and usage stay."""
        self.conversation.messages = []
        self.conversation.last = None

    def draw(self, path: str | PathLike[str] | None = None) -> Picture:
        """Its graph's picture, saved if there is a `path`."""
        return self.unbound.draw(path)

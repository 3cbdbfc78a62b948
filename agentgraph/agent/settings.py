"""What an agent is made of, apart from its verbs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from os import PathLike
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from agentgraph.agent.approvals import Approver, ask_user
from agentgraph.agent.conversation import Conversation
from agentgraph.agent.deps import AgentDeps, SystemPrompt
from agentgraph.agent.display import Kind
from agentgraph.agent.handoffs import AgentGraph, team_graph
from agentgraph.agent.limits import Limits
from agentgraph.agent.options import DisplayMode
from agentgraph.agent.run_queue import RunQueue
from agentgraph.agent.state import AgentState
from agentgraph.agent.tables import AGENT, agent_graph
from agentgraph.api.graph import Table
from agentgraph.api.store import Store, open_store
from agentgraph.errors import GraphError
from agentgraph.graph.nodes import Migration
from agentgraph.journal.usage import Usage
from agentgraph.models import Message, Model, resolve_model
from agentgraph.support.makers import bound
from agentgraph.tools.skills import Skills
from agentgraph.tools.tool import Tool, Tools, by_name

if TYPE_CHECKING:
    from agentgraph.view import Picture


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
        system_prompt: SystemPrompt = "",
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
        deps: Any = None,
        handoffs: Iterable[AgentSettings] = (),
    ) -> None:
        if not (deps is None or isinstance(deps, type) or hasattr(deps, "__origin__")):
            raise GraphError(
                f"Agent(deps=...) takes the class {type(deps).__name__}. Pass the object to run()."
            )
        is_made = (
            deps is not None and callable(system_prompt) and not isinstance(system_prompt, Tool)
        )
        if not (is_made or isinstance(system_prompt, str | None)):
            raise GraphError(
                "An agent's second argument is its system prompt: a string, or with deps= a function "
                "of the deps. Pass tools as tools=[...]."
            )
        self.deps_type = deps
        self.bound_deps: Any = None
        self.handoffs = [handoffs] if isinstance(handoffs, AgentSettings) else list(handoffs)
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
        self.thread_start = self.conversation.opening, self.conversation.first_workspace
        self._queue = RunQueue()
        self._own_store = open_store()
        self.is_named = bool(name)
        self.name = name or type(self).__name__
        self.skills = skills if isinstance(skills, Skills | None) else Skills(skills)
        self._limits = limits or Limits()
        self.has_own_table = table is not None
        table = self.default_table if table is None else table
        self._graph_with = cache(partial(agent_graph, state, table, migrations, self.name))
        self._team: tuple[Any, AgentGraph | None] = None, None
        self._check()

    @property
    def unbound(self) -> AgentGraph:
        """Its graph, with those of the agents that it can hand off to."""
        has_budget = self._limits.context_tokens is not None
        if not self.handoffs:
            return self._graph_with(has_budget)
        team = self.team()
        graphs = {name: agent._graph_with(has_budget) for name, agent in team.items()}
        targets = {name: [other.name for other in agent.handoffs] for name, agent in team.items()}
        made_of, graph = self._team
        if graph is None or made_of != (graphs, targets):
            self._team = (graphs, targets), (graph := team_graph(graphs, targets))
        return graph

    def team(self) -> dict[str, AgentSettings]:
        """This agent, then each that its conversation can come to, by name."""
        team = {self.name: self}
        for agent in (found := [self]):
            for other in agent.handoffs:
                if not (isinstance(other, AgentSettings) and other.is_named):
                    raise GraphError(
                        f"{agent.name} can hand off only to an Agent that has a name=."
                    )
                if other.name not in team:
                    found.append(team.setdefault(other.name, other))
                elif other._graph_with is not team[other.name]._graph_with:  # which copies share
                    raise GraphError(
                        f"Two agents that hand off have the name {other.name}. Rename one."
                    )
        return team

    @property
    def thread_store(self) -> Store:
        """Where its threads are: in its `store`, or else in memory for as long as the agent lasts."""
        return self.store or self._own_store

    def bind(
        self, deps: Any = None, *, make: Callable[[dict[str, str]], Any] | None = None
    ) -> Self:
        """A copy with deps of its own, as `Graph.bind` gives. It gets no conversation of other deps."""
        given = bound(deps, make)
        twin = copy.copy(self) if self.conversation.is_for(given) else anew(self)
        twin.bound_deps = given
        return twin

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
        return self._with(self.conversation.copy())

    def _with(self, conversation: Conversation) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin.conversation, twin._queue = conversation, RunQueue()
        return twin

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} {self.name}: {', '.join(by_name(self.tools)) or 'no tools'}>"
        )

    def reset(self) -> None:
        """Forget the history. The workspace and usage stay."""
        self.conversation.reset()

    def draw(self, path: str | PathLike[str] | None = None) -> Picture:
        """Its graph's picture, saved if there is a `path`."""
        return self.unbound.draw(path)


A = TypeVar("A", bound=AgentSettings)


def anew(agent: A) -> A:
    """A copy with the messages and workspace that `agent` was made with."""
    return agent._with(agent.conversation.anew())

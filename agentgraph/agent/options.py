"""The options of an agent, and of its verbs."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

from agentgraph.agent.approvals import Approver
from agentgraph.agent.deps import AgentDeps
from agentgraph.agent.limits import Limits
from agentgraph.agent.state import AgentState, IfBusy
from agentgraph.api.graph import Table
from agentgraph.api.run import RunRef
from agentgraph.api.store import Store
from agentgraph.graph.nodes import Migration
from agentgraph.journal.events import Listener
from agentgraph.models import Document, Image, Message
from agentgraph.tools.skills import Skills
from agentgraph.tools.tool import Tools

DisplayMode = Literal["detailed", "off"]

# Those that are `Plain` lack `response_format`, so that an overload can give it a type.


class PlainSettings(TypedDict, total=False):
    """See `Agent`."""

    messages: Iterable[Message]
    workspace: Mapping[str, Any] | None
    approver: Approver | None
    max_iterations: int | None
    display: DisplayMode
    store: Store | None
    skills: Skills | str | PathLike[str] | None
    limits: Limits | None
    table: Table[Any, AgentDeps] | None
    state: type[AgentState]
    migrations: Sequence[Migration]
    name: str | None
    deps: Any
    handoffs: Iterable[Any]


class _PlainOptions(TypedDict, total=False):
    tools: Tools | None
    display: DisplayMode | None
    on_event: Listener | None
    deps: Any


class PlainQueryOptions(_PlainOptions, total=False):
    """See `QueryOptions`."""

    tool_choice: str | None
    max_iterations: int | None
    images: Sequence[Image]
    documents: Sequence[Document]


class PlainRunOptions(PlainQueryOptions, total=False):
    """See `RunOptions`."""

    store: Store | None
    after: RunRef | None
    key: str | None
    tags: Mapping[str, str] | None
    pause_before: Sequence[Any]
    thread: str | None
    if_busy: IfBusy


class Options(_PlainOptions, total=False):
    """What any one call may set, leaving the agent as it is. `on_event` gets each of its events."""

    response_format: Any


class StoredRunOptions(Options, total=False):
    """What a verb on a stored run may set besides."""

    store: Store | None


class QueryOptions(Options, PlainQueryOptions, total=False):
    """What a query may set besides."""


class RunOptions(QueryOptions, PlainRunOptions, total=False):
    """What a run of its own may set besides. It continues a `thread`, or the run that it is `after`."""

"""The options of an agent, and of its verbs, and their checks."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Generic, Literal, TypedDict, get_args

from typing_extensions import TypeVar

from agentgraph.agent.approvals import Approver
from agentgraph.agent.deps import AgentDeps
from agentgraph.agent.limits import Limits
from agentgraph.agent.middleware import Middleware
from agentgraph.agent.state import AgentState, FrontEnd, IfBusy
from agentgraph.api.graph import Table
from agentgraph.api.run import RunRef
from agentgraph.api.store import Store
from agentgraph.errors import GraphError
from agentgraph.graph.nodes import Migration
from agentgraph.journal.events import Listener
from agentgraph.models import Document, Image, Message, Model
from agentgraph.support.text import checked_name
from agentgraph.tools.skills import Skills
from agentgraph.tools.tool import Tools

DisplayMode = Literal["detailed", "off"]
D = TypeVar("D", default=Any)
S = TypeVar("S", bound=AgentState, default=AgentState)

# Those that are `Plain` lack `response_format`, so that an overload can give it a type.


class PlainSettings(TypedDict, Generic[D, S], total=False):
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
    state: type[S]
    migrations: Sequence[Migration]
    name: str | None
    deps: type[D] | None
    handoffs: Iterable[Any]
    middleware: Iterable[Middleware[Any]]


class _PlainOptions(TypedDict, Generic[D], total=False):
    model: str | Model | None
    tools: Tools | None
    display: DisplayMode | None
    on_event: Listener | None
    deps: D | None


class PlainQueryOptions(_PlainOptions[D], total=False):
    """See `QueryOptions`."""

    tool_choice: str | None
    max_iterations: int | None
    images: Sequence[Image]
    documents: Sequence[Document]


class PlainRunOptions(PlainQueryOptions[D], total=False):
    """See `RunOptions`."""

    store: Store | None
    after: RunRef | None
    key: str | None
    tags: Mapping[str, str] | None
    pause_before: Sequence[Any]
    thread: str | None
    if_busy: IfBusy
    replace: RunRef | None
    front_end: FrontEnd | None  # which `make_app` passes


class Options(_PlainOptions[D], total=False):
    """What any one call may set, leaving the agent as it is. `on_event` gets each of its events."""

    response_format: Any


class StoredRunOptions(Options[D], total=False):
    """What a verb on a stored run may set besides."""

    store: Store | None


class QueryOptions(Options[D], PlainQueryOptions[D], total=False):
    """What a query may set besides."""


class RunOptions(QueryOptions[D], PlainRunOptions[D], total=False):
    """What a run of its own may set besides. It continues a `thread`, or the run that it is `after`."""


def check_names(options: Mapping[str, Any], kind: Any) -> None:
    """Raise unless the `TypedDict` `kind` has each of these options."""
    if unknown := options.keys() - kind.__optional_keys__:
        names = ", ".join(sorted(kind.__optional_keys__))
        raise TypeError(f"There is no option {min(unknown)!r}. Use {names}.")


def check_no_listeners(options: Mapping[str, Any], verb: str) -> None:
    """Raise if `on_event` or `display` is given to a verb that has no events to show."""
    if options.get("on_event") is not None or options.get("display") not in (None, "off"):
        raise TypeError(
            f"agent.{verb} has no events to give, so it takes neither on_event nor display. "
            "Pass them to the verb that advances the whole run."
        )


def check_options(tools: Mapping[str, Any], choice: Any, limit: Any, display: Any) -> None:
    """Raise if the tool choice, `max_iterations` or the display is bad."""
    if type(limit) is not int or limit < 1:
        raise GraphError(f"max_iterations must be a positive integer, not {limit!r}.")
    if display not in ("detailed", "off"):
        raise GraphError(f'display must be "detailed" or "off", not {display!r}.')
    if choice not in ("auto", "none") and not tools:
        raise GraphError(
            f"tool_choice={choice!r} forces a call, but there are no tools. Give the agent one."
        )
    if choice not in ("auto", "none", "required", *tools):
        raise GraphError(
            f"tool_choice={choice!r} names no tool. Use auto, none, required or: {', '.join(tools)}."
        )


def check_thread_options(given: Mapping[str, Any]) -> None:
    """Raise if `thread`, `if_busy`, `replace` and `after` are bad, or do not go together."""
    if given.get("if_busy", "queue") not in get_args(IfBusy):
        modes = ", ".join(get_args(IfBusy))
        raise GraphError(f"if_busy cannot be {given['if_busy']!r}. Use {modes}.")
    if "thread" in given:
        checked_name(given["thread"], "A thread")
        if "after" in given:
            raise GraphError(
                "A thread goes on from its last turn. Give thread= or after=, not both."
            )
        if "replace" in given and given.get("if_busy") == "steer":
            raise GraphError("A message that replaces a turn cannot steer one. Leave out if_busy.")
    elif stray := given.keys() & {"if_busy", "replace"}:
        raise GraphError(f"{min(stray)} is for threads. Pass thread= too.")


def attachments(given: Any, option: str, kind: type) -> tuple[Any, ...]:
    """The images or documents of a query."""
    items = tuple(given) if isinstance(given, Iterable) else (None,)
    if not all(isinstance(item, kind | dict) for item in items):
        raise TypeError(
            f"{option}= takes a list of {kind.__name__}. Write images=[Image.from_file(path)] "
            "for a picture, and documents=[Document.from_file(path)] for a PDF or a text."
        )
    return items

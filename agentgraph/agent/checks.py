"""What can be found wrong with a call of an agent before its run begins."""

from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any, get_args

from agentgraph.agent.equipping import equip
from agentgraph.agent.limits import Limits, price_problem
from agentgraph.agent.settings import AgentSettings
from agentgraph.agent.state import IfBusy
from agentgraph.api.run import Run
from agentgraph.api.store import Store
from agentgraph.errors import DriftError, GraphError, StateError, StoreError
from agentgraph.models import Message, Model
from agentgraph.models.messages import history_problem
from agentgraph.support.makers import fingerprint
from agentgraph.support.text import checked_name
from agentgraph.tools.origin import origin_of
from agentgraph.tools.tool import Tool, by_name
from agentgraph.tools.workspace import digest


def check_names(options: Mapping[str, Any], kind: Any) -> None:
    """Raise unless the `TypedDict` `kind` has each of these options."""
    if unknown := options.keys() - kind.__optional_keys__:
        names = ", ".join(sorted(kind.__optional_keys__))
        raise TypeError(f"There is no option {min(unknown)!r}. Use {names}.")


def check_unheard(options: Mapping[str, Any], verb: str) -> None:
    """Raise if a verb that gives no events of its own was asked to show them."""
    if options.get("on_event") is not None or options.get("display") not in (None, "off"):
        raise TypeError(
            f"agent.{verb} has no events to give, so it takes neither on_event nor display. "
            "Pass them to the verb that advances the whole run."
        )


def check_ceilings(lead: AgentSettings) -> None:
    """Raise if an agent that is handed the conversation has a ceiling that the lead's limits lack."""
    for member in lead.team().values():
        for name in ("run_tokens", "run_cost"):
            own, kept = getattr(member.limits, name), getattr(lead.limits, name)
            if own is not None and (kept is None or kept > own):
                raise GraphError(
                    f"{member.name} has {name}={own}, but after a hand-off the limits are "
                    f"{lead.name}'s. Give {lead.name} that limit too."
                )


def check_bound_members(lead: AgentSettings, deps: Any) -> None:
    """Raise if an agent that is handed the conversation is bound to other deps than the run's."""
    for member in list(lead.team().values())[1:]:
        own = member.bound_deps
        if own is not None and own is not deps and fingerprint(own) != fingerprint(deps):
            raise GraphError(
                f"{member.name} is bound to deps of its own, but after a hand-off the deps are "
                f"{lead.name}'s. Hand off to the agent without bind, or make it a tool."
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
    """Raise if `thread`, `if_busy` and `after` are bad, or do not go together."""
    if given.get("if_busy", "queue") not in get_args(IfBusy):
        modes = ", ".join(get_args(IfBusy))
        raise GraphError(f"if_busy cannot be {given['if_busy']!r}. Use {modes}.")
    if "thread" in given:
        checked_name(given["thread"], "A thread")
        if "after" in given:
            raise GraphError(
                "A thread goes on from its last turn. Give thread= or after=, not both."
            )
    elif "if_busy" in given:
        raise GraphError("if_busy is for threads. Pass thread= too.")


def checked_store(store: Store | None) -> Store | None:
    """`store`, unless it is something else, such as a path."""
    if not isinstance(store, Store | None):
        raise StoreError(
            f"store= takes a Store, not a {type(store).__name__}. Pass open_store(path)."
        )
    return store


def makeup(agent: AgentSettings) -> str:
    """What tells an agent with no name from another: a hash of its prompt, tools and beginning."""
    if agent.is_named:
        return ""
    prompt, (messages, workspace) = agent.system_prompt, agent.thread_start
    origin = origin_of(prompt) if callable(prompt) else None
    parts = [
        (origin.name, origin.code) if origin else prompt or "",
        sorted(by_name(agent.tools)),
        sorted(other.name for other in agent.handoffs),
        [message.text for message in messages],
        digest(workspace),
    ]
    return sha256(ascii(parts).encode()).hexdigest()[:16]


def has_thread(agent: AgentSettings, last: Run[Any]) -> bool:
    """Whether the thread with this `last` turn, which is under the agent's name, is its own."""
    if agent.is_named:
        return True
    state = last.record.top.state
    if then := state["thread"].get("agent"):
        return bool(then == makeup(agent))
    return state.get("owner") in (None, equip(agent, {}).owner)  # all that format 2 knows


def check_thread(agent: AgentSettings, last: Run[Any]) -> None:
    """Raise unless the thread with this `last` turn belongs to `agent`."""
    name = last.record.start.shape.name
    if name in (m.renamed_from for m in agent.unbound.plan.migrations):
        return
    if name != agent.name:
        raise DriftError(
            f"The thread {last.thread!r} belongs to {name}, and this is {agent.name}. Use another "
            f"thread, or if that agent was renamed, add Migration(renamed_from={name!r})."
        )
    if not has_thread(agent, last):
        raise DriftError(
            f"The thread {last.thread!r} belongs to an unnamed agent with another prompt, tools or "
            "beginning. Use another thread, or if this is that agent, give it name= and "
            f"migrations=[Migration(renamed_from={name!r})]."
        )


def check_history(messages: Sequence[Any]) -> None:
    """Raise unless a provider would accept these messages."""
    for message in messages:
        if not isinstance(message, Message):
            raise StateError(
                f"The history holds a {type(message).__name__}. Use Message(role=..., text=...)."
            )
    if problem := history_problem(messages):
        raise StateError(
            f"No provider would accept this history: {problem}. Mend agent.messages, or reset it."
        )


def check_prices(
    agent: AgentSettings,
    tools: Iterable[Tool[..., Any]],
    model: Model,
    limits: Limits,
    callers: tuple[AgentSettings, ...] = (),
) -> None:
    """Raise if a `run_cost` holds for a model with no price, here or in an agent below."""
    for member in agent.team().values():
        own = model if member.chooses_model else member.model
        if problem := price_problem(limits, own):
            raise GraphError(problem)
        for tool in tools if member is agent else member.tools:
            below = getattr(tool.fn, "delegates_to", None)
            if isinstance(below, AgentSettings) and below not in callers:
                ceiling = limits if limits.run_cost else below.limits
                check_prices(below, below.tools, own, ceiling, (*callers, agent))


def attachments(given: Any, option: str, kind: type) -> tuple[Any, ...]:
    """The images or documents of a query."""
    items = tuple(given) if isinstance(given, Iterable) else (None,)
    if not all(isinstance(item, kind | dict) for item in items):
        raise TypeError(
            f"{option}= takes a list of {kind.__name__}. Write images=[Image.from_file(path)] "
            "for a picture, and documents=[Document.from_file(path)] for a PDF or a text."
        )
    return items

"""The deps of an agent's graph, made from its settings."""

from collections.abc import Mapping
from dataclasses import replace
from types import NoneType
from typing import Any
from zlib import crc32

from agentgraph.agent.deps import AgentDeps
from agentgraph.agent.handoffs import transfer_tool
from agentgraph.agent.output import output_for
from agentgraph.agent.settings import AgentSettings
from agentgraph.agent.threads import take_turn
from agentgraph.errors import GraphError
from agentgraph.support.functions import name_of
from agentgraph.tools.tool import Tools, by_name


def equip(agent: AgentSettings, options: Mapping[str, Any]) -> AgentDeps:
    """All that a run with these options needs, but for the caller's own deps."""
    others = list(agent.team().values())[1:]
    return replace(
        _of_one(agent, agent, options.get("tools", agent.tools)),
        output=output_for(options.get("response_format", agent.response_format)),
        members={other.name: _of_one(other, agent, other.tools) for other in others},
        take_turn=take_turn,
    )


def _of_one(agent: AgentSettings, lead: AgentSettings, given: Tools) -> AgentDeps:
    tools = by_name(given)
    if agent.skills or agent.handoffs:
        transfers = (transfer_tool(other.name, instructions(other)) for other in agent.handoffs)
        tools = by_name(
            [*tools.values(), *(agent.skills.tools if agent.skills else ()), *transfers]
        )
    if reserved := agent.reserved_tools & tools.keys():
        raise GraphError(
            f"{type(agent).__name__} has its own tool {min(reserved)}. Give yours another name."
        )
    if not (agent.approver is None or callable(agent.approver)):
        raise GraphError(
            f"approver is a function, not {agent.approver!r}. "
            "Pass one that takes (tool, arguments), or None to pause the run."
        )
    _check_deps(f"The agent {agent.name}", agent.deps_type, lead)
    for tool in tools.values():
        for wanted in tool.deps_types:
            _check_deps(f"The tool {tool.name}", wanted, agent)
    prompt = agent.system_prompt

    def make_prompt(deps: Any) -> str:
        if not isinstance(text := prompt(deps) if callable(prompt) else prompt or "", str):
            raise GraphError(
                f"The system prompt of {agent.name} gave a {type(text).__name__}. Return a string."
            )
        return "\n\n".join(filter(None, [text, agent.skills.prompt if agent.skills else ""]))

    fixed = "" if callable(prompt) else make_prompt(None)
    identity = name_of(prompt) if callable(prompt) else fixed  # of an agent that has no name
    return AgentDeps(
        agent.model,
        tools,
        fixed,
        agent.approver,
        streaming=True,
        limits=agent.limits,
        reserved_tokens=agent.reserved_tokens() if lead.limits.context_tokens else 0,
        name=agent.name,
        owner=None if agent.is_named else crc32(identity.encode(errors="replace")),
        make_prompt=make_prompt if callable(prompt) else None,
        chooses_model=agent.chooses_model,
    )


def instructions(agent: AgentSettings) -> str:
    """What another model is told of an agent. A prompt that is made from deps tells by its docstring."""
    prompt = agent.system_prompt
    return (getattr(prompt, "__doc__", "") if callable(prompt) else prompt) or ""


def fits(given: Any, wanted: Any) -> bool:
    """False only where the type `given` is surely no `wanted`."""
    if given is None or not (isinstance(given, type) and isinstance(wanted, type)):
        return given is not None
    return wanted is Any or getattr(wanted, "_is_protocol", False) or issubclass(given, wanted)


def _check_deps(user: str, wanted: Any, agent: AgentSettings) -> None:
    if wanted not in (None, NoneType) and not fits(agent.deps_type, wanted):
        name = getattr(wanted, "__name__", wanted)
        raise GraphError(f"{user} needs deps of type {name}. Make {agent.name} with deps={name}.")

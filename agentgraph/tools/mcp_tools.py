"""From the tools that an MCP server lists to `Tool`s, on the user's terms."""

from __future__ import annotations

import hashlib
import re
import warnings
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import TYPE_CHECKING, Any

from agentgraph.errors import AgentGraphWarning, GraphError
from agentgraph.models.messages import Image
from agentgraph.support.secrets import redact
from agentgraph.support.text import encodable, shorten, visible
from agentgraph.tools.parameters import SchemaParameters
from agentgraph.tools.tool import Approval, Tool

if TYPE_CHECKING:
    from mcp.types import Tool as Listed

Content = str | list[str | Image]
Sender = Callable[[str, dict[str, Any]], Awaitable[Content]]
_LONGEST_NAME = 64


@dataclass(frozen=True)
class ToolRules:
    """The options of `MCPServer` that shape its tools."""

    only: Collection[str] | None
    prefix: str
    requires_approval: Approval | Mapping[str, Approval]
    read_only: bool | Collection[str]
    idempotent: bool | Collection[str]
    timeout: float | None

    def __post_init__(self) -> None:
        for option, blanket in {"only": NoneType, "read_only": bool, "idempotent": bool}.items():
            names = getattr(self, option)
            # `in` would match any part of a string, and take a dict's False for a yes.
            is_list = isinstance(names, Collection) and not isinstance(names, str | Mapping)
            if not (is_list or isinstance(names, blanket)):
                raise GraphError(f'{option} takes a list of names, as in {option}=["search"].')

    def tools(self, listing: Sequence[Listed], send: Sender) -> tuple[Tool[..., Any], ...]:
        """A tool for each wanted entry of `listing`, whose calls go to `send`."""
        self._check_names([listed.name for listed in listing])
        tools, origins = [], dict[str, str]()
        for listed in listing:
            if self.only is not None and listed.name not in self.only:
                continue
            name = _legal_name(self.prefix + listed.name)
            if name in origins:
                raise GraphError(
                    f"The MCP tools {origins[name]!r} and {listed.name!r} would both have the name "
                    f"{name!r}. Leave one out with only=[...]."
                )
            origins[name] = listed.name
            if parameters := self._parameters(listed):
                tools.append(self._tool(listed, name, parameters, send))
        return tuple(tools)

    def _check_names(self, known: list[str]) -> None:
        for option in ("only", "requires_approval", "read_only", "idempotent"):
            named = getattr(self, option)
            if isinstance(named, str | bool | None):
                continue
            for name in named:
                if name not in known:
                    raise GraphError(
                        f"{option} names {name!r}, which the MCP server does not have. "
                        f"Its tools are: {visible(shorten(', '.join(known), 2000)) or 'none'}."
                    )

    def _parameters(self, listed: Listed) -> SchemaParameters | None:
        schema = listed.input_schema
        if "properties" not in schema:  # it names no argument, so none can be dropped as unknown
            schema = {"additionalProperties": True} | schema
        try:
            return SchemaParameters(schema, f"The schema of the MCP tool {listed.name!r}")
        except GraphError as error:
            if self.only is not None:
                raise
            # The user cannot mend another's server, and its other tools are still of use.
            warnings.warn(
                f"{visible(str(error))} The tool is left out.", AgentGraphWarning, stacklevel=1
            )
            return None

    def _tool(
        self, listed: Listed, name: str, parameters: SchemaParameters, send: Sender
    ) -> Tool[..., Any]:
        async def call(**arguments: Any) -> Content:
            return await send(listed.name, arguments)

        call.__name__ = name  # what the journal calls it when a node uses it as an effect
        approval = self.requires_approval
        if isinstance(approval, Mapping):
            approval = approval.get(listed.name, "always")
        return Tool(
            call,
            name=name,
            description=encodable(redact(listed.description or listed.title or "")),
            parameters=parameters,
            requires_approval=approval,
            read_only=_covers(self.read_only, listed.name),
            idempotent=_covers(self.idempotent, listed.name),
            timeout=self.timeout,
        )


def _covers(choice: bool | Collection[str], name: str) -> bool:
    return choice if isinstance(choice, bool) else name in choice


def _legal_name(name: str) -> str:
    """A name that providers accept. It is the same in every process, since journals hold it."""
    legal = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if name.isascii() and 0 < len(legal) <= _LONGEST_NAME:
        return legal
    # What tells this name from its neighbours may be the very part that is lost.
    digest = hashlib.sha256(ascii(name).encode()).hexdigest()[:8]
    return f"{legal[: _LONGEST_NAME - len(digest) - 1]}_{digest}"

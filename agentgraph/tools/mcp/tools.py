"""Making `Tool`s of what an MCP server lists: repairing schemas, and applying the user's options."""

from __future__ import annotations

import warnings
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from types import NoneType
from typing import Any

from agentgraph.errors import AgentGraphWarning, GraphError
from agentgraph.models.messages import Image
from agentgraph.models.schemas import object_schema
from agentgraph.support.secrets import redact
from agentgraph.support.text import encodable, shorten, visible
from agentgraph.tools.parameters import ServerParameters
from agentgraph.tools.schemas import checked_schema
from agentgraph.tools.tool import Approval, Tool, legal_names

Content = str | list[str | Image]
Sender = Callable[[str, dict[str, Any]], Awaitable[Content]]
# The keywords whose value is a schema, a list of them, or an object of them.
_ONE = {"items", "additionalItems", "additionalProperties", "not", "if", "then", "else", "contains"}
_MANY = {"items", "prefixItems", "anyOf", "oneOf", "allOf"}
_NAMED = {"properties", "patternProperties", "$defs", "definitions"}
_IN_A_CONFIG = {
    "only": " (or a config's includeTools)",
    "without": " (or a config's excludeTools or disabledTools)",
}


@dataclass
class Listing:
    """A server's usable `tools` (description and schema), and the others' `problems`, by name."""

    tools: dict[str, tuple[str, dict[str, Any]]] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)

    def take(self, entries: list[Any]) -> list[dict[str, Any]]:
        """Add a page as the server sent it, and give its usable entries in the protocol's form."""
        usable = []
        for entry in entries:
            name = entry.get("name") if isinstance(entry, dict) else None
            if not isinstance(name, str):
                self.problems[""] = "An MCP server lists a tool with no name."
                continue
            try:
                schema = _repaired_schema(
                    entry.get("inputSchema"), f"The schema of the MCP tool {name!r}"
                )
            except GraphError as error:
                self.problems[name] = str(error)
                continue
            texts = (entry.get(key) for key in ("description", "title"))
            about = next((text for text in texts if text and isinstance(text, str)), "")
            self.tools.setdefault(name, (about, schema))
            usable.append({"name": name, "inputSchema": schema})
        return usable


@dataclass(frozen=True)
class MCPToolOptions:
    """The options of `MCPServer` that shape its tools."""

    only: Collection[str] | None
    without: Collection[str]
    prefix: str
    requires_approval: Approval | Mapping[str, Approval]
    read_only: bool | Collection[str]
    idempotent: bool | Collection[str]
    timeout: float | None

    def __post_init__(self) -> None:
        others: Any = {"only": NoneType, "without": (), "read_only": bool, "idempotent": bool}
        for option, other_type in others.items():
            names = getattr(self, option)
            if not (is_list(names) or isinstance(names, other_type)):
                raise GraphError(f'{option} takes a list of names, as in {option}=["search"].')

    def tools(self, listing: Listing, send: Sender) -> tuple[Tool[..., Any], ...]:
        """A tool for each wanted entry of `listing`, whose calls go to `send`."""
        self._check_names([*listing.tools, *listing.problems])
        for name, problem in listing.problems.items():
            if self._wants(name) and name not in listing.tools:
                if self.only is not None:
                    raise GraphError(visible(problem))
                # The user cannot mend another's server, and its other tools are still of use.
                warnings.warn(
                    f"{visible(problem)} The tool is left out.", AgentGraphWarning, stacklevel=1
                )
        names = legal_names(filter(self._wants, listing.tools), self.prefix)
        return tuple(
            self._tool(own, name, *listing.tools[own], send) for own, name in names.items()
        )

    def _wants(self, name: str) -> bool:
        return (self.only is None or name in self.only) and name not in self.without

    def _check_names(self, known: list[str]) -> None:
        for option in ("only", "without", "requires_approval", "read_only", "idempotent"):
            named = getattr(self, option)
            for name in () if isinstance(named, str | bool | None) else named:
                if name not in known:
                    raise GraphError(
                        f"{option}{_IN_A_CONFIG.get(option, '')} names {name!r}, which the MCP "
                        "server does not have. Correct or remove that name. "
                        f"Its tools are: {visible(shorten(', '.join(known), 2000)) or 'none'}."
                    )

    def _tool(
        self, own: str, name: str, description: str, schema: dict[str, Any], send: Sender
    ) -> Tool[..., Any]:
        async def call(**arguments: Any) -> Content:
            return await send(own, arguments)

        call.__name__ = name  # what the journal calls it when a node uses it as an effect
        approval = self.requires_approval
        if isinstance(approval, Mapping):
            approval = approval.get(own, "always")
        return Tool(
            call,
            name=name,
            description=encodable(redact(description)),
            parameters=ServerParameters(schema),
            requires_approval=approval,
            read_only=_covers(self.read_only, own),
            idempotent=_covers(self.idempotent, own),
            timeout=self.timeout,
        )


def is_list(names: Any) -> bool:
    """Whether `in` is right for `names`. It matches any part of a string, and a dict's key for False."""
    return isinstance(names, Collection) and not isinstance(names, str | Mapping)


def _covers(choice: bool | Collection[str], name: str) -> bool:
    return choice if isinstance(choice, bool) else name in choice


def _repaired_schema(given: Any, owner: str) -> dict[str, Any]:
    """`given` as a schema that providers accept, since one bad tool would fail every request."""
    if not isinstance(given, dict | None):
        raise GraphError(f"{owner} is no JSON object.")
    try:
        schema = _as_draft_2020(given or {})
        if "properties" not in schema:
            schema = {"additionalProperties": True} | schema
        dialect = schema.pop("$schema", None)
        schema = checked_schema(object_schema(schema), owner, is_ours=False)
    except RecursionError:
        raise GraphError(f"{owner} is nested too deeply.") from None
    if schema["type"] != "object":
        raise GraphError(f"{owner} does not describe an object.")
    # One that needed no mending goes to the model as it came.
    is_same = dialect and schema == {k: v for k, v in (given or {}).items() if k != "$schema"}
    return object_schema(given) if is_same and given else schema


def _as_draft_2020(schema: Any) -> Any:
    """`schema` in JSON Schema 2020-12, from any older draft, and without keywords that are null."""
    if not isinstance(schema, dict):
        return schema
    new: dict[str, Any] = {}
    for key, value in schema.items():
        if key in _MANY and isinstance(value, list):
            new["prefixItems" if key == "items" else key] = list(map(_as_draft_2020, value))
        elif key in _NAMED and isinstance(value, dict):
            new[key] = {name: _as_draft_2020(part) for name, part in value.items()}
        elif value is not None or key in ("default", "const"):
            new[key] = _as_draft_2020(value) if key in _ONE else value
    if isinstance(schema.get("items"), list) and "additionalItems" in new:
        new["items"] = new.pop("additionalItems")
    for bound, flag in {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}.items():
        if isinstance(new.get(flag), bool) and new.pop(flag) and bound in new:
            new[flag] = new.pop(bound)
    if isinstance(new.get("required"), bool):  # its parent takes this over
        del new["required"]
    if isinstance(properties := schema.get("properties"), dict):
        marked = [
            n for n, p in properties.items() if isinstance(p, dict) and p.get("required") is True
        ]
        if marked and isinstance(required := new.get("required", []), list):
            new["required"] = required + [name for name in marked if name not in required]
    elif properties == []:  # an empty object, as PHP writes it
        new["properties"] = {}
    return new

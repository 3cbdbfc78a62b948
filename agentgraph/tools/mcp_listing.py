"""The tools that a server lists, each mended or left out by itself."""

from dataclasses import dataclass, field
from typing import Any

from agentgraph.errors import GraphError
from agentgraph.tools.schemas import checked_schema

_ONE = {"items", "additionalItems", "additionalProperties", "not", "if", "then", "else", "contains"}
_MANY = {"items", "prefixItems", "anyOf", "oneOf", "allOf"}
_NAMED = {"properties", "patternProperties", "$defs", "definitions"}


@dataclass
class Listing:
    """Each tool's description and schema, or why it cannot be used, by its name."""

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
                schema = _usable(entry.get("inputSchema"), f"The schema of the MCP tool {name!r}")
            except GraphError as error:
                self.problems[name] = str(error)
                continue
            texts = (entry.get(key) for key in ("description", "title"))
            about = next((text for text in texts if text and isinstance(text, str)), "")
            self.tools.setdefault(name, (about, schema))
            usable.append({"name": name, "inputSchema": schema})
        return usable


def _usable(given: Any, owner: str) -> dict[str, Any]:
    """A schema that a provider accepts. One that it refused would fail every request."""
    if not isinstance(given, dict | None):
        raise GraphError(f"{owner} is no JSON object.")
    try:
        schema = _current(given or {})
        if "properties" not in schema:
            schema = {"additionalProperties": True} | schema
        dialect = schema.pop("$schema", None)
        schema = checked_schema({"type": "object", "properties": {}} | schema, owner, is_ours=False)
    except RecursionError:
        raise GraphError(f"{owner} is nested too deeply.") from None
    if schema["type"] != "object":
        raise GraphError(f"{owner} does not describe an object.")
    # One that needed no mending goes to the model as it came.
    is_same = dialect and schema == {k: v for k, v in (given or {}).items() if k != "$schema"}
    return {"type": "object", "properties": {}} | given if is_same and given else schema


def _current(schema: Any) -> Any:
    """`schema` in JSON Schema 2020-12, from any older draft, and without keywords that are null."""
    if not isinstance(schema, dict):
        return schema
    new: dict[str, Any] = {}
    for key, value in schema.items():
        if key in _MANY and isinstance(value, list):
            new["prefixItems" if key == "items" else key] = list(map(_current, value))
        elif key in _NAMED and isinstance(value, dict):
            new[key] = {name: _current(part) for name, part in value.items()}
        elif value is not None or key in ("default", "const"):
            new[key] = _current(value) if key in _ONE else value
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

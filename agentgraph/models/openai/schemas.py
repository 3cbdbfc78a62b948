"""JSON schemas as hosted models want them."""

from agentgraph.models.openai.wire import Json, as_dict

# Strict mode refuses a schema with a keyword that it does not know.
_STRICT_KEYWORDS = frozenset(
    {"type", "title", "description", "enum", "const", "items", "anyOf", "$ref", "$defs"}
    | {"properties", "required", "additionalProperties"}
)


def object_schema(schema: Json) -> Json:
    """`schema` with the `type` and `properties` that servers require even of an empty object."""
    return {"type": "object", "properties": {}, **schema}


def is_strict(schema: object) -> bool:
    """Whether strict mode accepts `schema` as it is: closed objects with no optional field."""
    if not isinstance(schema, dict) or not schema.keys() <= _STRICT_KEYWORDS:
        return False
    if "$ref" in schema:
        return len(schema) == 1
    if "type" not in schema and "anyOf" not in schema:
        return False
    kind, properties = schema.get("type", ()), as_dict(schema.get("properties"))
    if "object" in kind and (
        schema.get("additionalProperties") is not False
        or set(schema.get("required", ())) != properties.keys()
    ):
        return False
    parts = [*properties.values(), *schema.get("anyOf", ()), *as_dict(schema.get("$defs")).values()]
    if "array" in kind:
        parts.append(schema.get("items"))
    return all(map(is_strict, parts))

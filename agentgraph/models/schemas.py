"""JSON schemas as hosted models want them. A reply is still checked against the original."""

from collections.abc import Callable, Iterator
from typing import Any

from agentgraph.models.json_values import Json, as_dict, as_dicts, to_text

_MAPS = ("properties", "$defs", "definitions")
_UNIONS = ("anyOf", "oneOf", "allOf")
_LISTS = (*_UNIONS, "prefixItems")
_SINGLES = ("items", "additionalProperties")
_MOST_INLINED = 200
# Strict mode refuses a schema with a keyword that it does not know.
_STRICT_KEYWORDS = frozenset(
    {"type", "title", "description", "enum", "const", "items", "anyOf", "$ref", "$defs"}
    | {"properties", "required", "additionalProperties"}
)


def object_schema(schema: Json) -> Json:
    """`schema` with the `type` and `properties` that servers require even of an empty object."""
    return {"type": "object", "properties": {}, **schema}


def with_parts(schema: Json, change: Callable[[Json], Json]) -> Json:
    """`schema` with `change` applied to each schema right inside it."""

    def changed(part: Any) -> Any:
        return change(part) if isinstance(part, dict) else part

    result = dict(schema)
    for keyword, value in schema.items():
        if keyword in _MAPS and isinstance(value, dict):
            result[keyword] = {name: changed(part) for name, part in value.items()}
        elif keyword in _LISTS and isinstance(value, list):
            result[keyword] = list(map(changed, value))
        elif keyword in _SINGLES:
            result[keyword] = changed(value)
    return result


def parts_of(schema: Json) -> Iterator[Json]:
    """`schema` and every schema inside it."""
    yield schema
    for keyword, value in schema.items():
        if keyword in (*_MAPS, *_LISTS, *_SINGLES):
            inside = list(as_dict(value).values()) if keyword in _MAPS else value
            for part in as_dicts(inside if isinstance(inside, list) else [inside]):
                yield from parts_of(part)


def inlined(schema: Json) -> Json | None:
    """`schema` with each `$ref` replaced by its target. None if that is endless, or too large."""
    targets = {
        f"#/{keyword}/{name}": part
        for keyword in _MAPS[1:]
        for name, part in as_dict(schema.get(keyword)).items()
    }
    left = _MOST_INLINED

    def expand(part: Json, within: tuple[str, ...] = ()) -> Json:
        nonlocal left
        if (reference := part.get("$ref")) is None:
            return with_parts(part, lambda inner: expand(inner, within))
        if (left := left - 1) < 0 or reference in within:
            raise LookupError(reference)
        beside = {keyword: value for keyword, value in part.items() if keyword != "$ref"}
        return expand(as_dict(targets[str(reference)]) | beside, (*within, reference))

    try:
        return expand({k: value for k, value in schema.items() if k not in _MAPS[1:]})
    except LookupError:
        return None


def in_words(schema: Json, keywords: set[str]) -> Json:
    """`schema` with these keywords moved into its description, where the model still reads them."""
    moved = {keyword: value for keyword, value in schema.items() if keyword in keywords}
    if not moved:
        return schema
    kept = {keyword: value for keyword, value in schema.items() if keyword not in keywords}
    return kept | {"description": f"{schema.get('description', '')} {to_text(moved)}".strip()}


def portable(schema: Json) -> Json:
    """An object's schema in the shape that every server takes whole.

    Ollama drops `$ref`, `const` and `oneOf`. OpenAI refuses an array with no `items`. OpenAI and
    Anthropic refuse a choice at the top.
    """
    schema = object_schema(_plain(inlined(schema) or schema))
    for keyword in _UNIONS:
        for branch in as_dicts(schema.get(keyword)):
            known = as_dict(schema["properties"])
            added = as_dict(branch.get("properties"))
            schema["properties"] = known | {n: _either(known.get(n), p) for n, p in added.items()}
    return in_words(schema, {*_UNIONS, "not", "enum"})


def _either(one: Any, other: Any) -> Any:
    return other if one in (None, other) else {"anyOf": [one, other]}


def _plain(schema: Json) -> Json:
    schema = with_parts(schema, _plain)
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if "oneOf" in schema and "anyOf" not in schema:
        schema["anyOf"] = schema.pop("oneOf")
        schema.pop("discriminator", None)
    kind = schema.get("type")
    if "array" in (kind if isinstance(kind, list) else [kind]) and "items" not in schema:
        places = as_dicts(schema.get("prefixItems"))
        kinds = list({to_text(place): place for place in places}.values())
        # After a tuple's places there is no room, or room for anything.
        is_tuple = kinds and schema.get("maxItems") == len(places)
        schema["items"] = {} if not is_tuple else {"anyOf": kinds} if kinds[1:] else kinds[0]
    return schema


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

"""A graph as plain data: what a journal records of it, and what a picture needs."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Edge:
    """A way out of a node. No `label` is its only way out; no `target` is END."""

    source: str
    label: str | None
    target: str | None
    on_error: bool = False


@dataclass(frozen=True, slots=True)
class GuardShape:
    """The edge `label` of `node` must be crossed before every visit to `protects`."""

    node: str
    label: str | None
    protects: str


@dataclass(frozen=True, slots=True)
class Summary:
    """Where a state keeps what lists and pictures say of its run. Its class declares it as `__summary__`.

    `input` is the path to the input's text; a step into a list names the field that has the index.
    `output` is a field. A run that ends with no output, once its field `count` has reached its field
    `limit`, has no answer.
    """

    input: tuple[str, ...]
    output: str
    count: str
    limit: str


@dataclass(frozen=True, slots=True)
class Shape:
    """A graph without its code. The first node is the start.

    `fields` outlines the state's JSON schema, `version` counts the graph's migrations, and `calls`
    holds the child graphs that nodes declare. A change of `summary` is no change of code.
    """

    name: str
    nodes: tuple[str, ...]
    edges: tuple[Edge, ...]
    guards: tuple[GuardShape, ...] = ()
    fields: dict[str, Any] = field(default_factory=dict)
    version: int = 0
    calls: dict[str, tuple["Shape", ...]] = field(default_factory=dict)
    summary: Summary | None = field(default=None, compare=False)


def add_summary(shape: dict[str, Any]) -> None:
    """Complete the JSON of a shape of format 1 or 2. Those tell an agent by its state's fields."""
    schema = shape.get("fields", {})
    state = schema.get("$defs", {}).get(schema.get("$ref", "").rpartition("/")[2], schema)
    if {"messages", "first", "max_iterations", "answer"}.issubset(state.get("properties", ())):
        shape["summary"] = Summary(
            ("messages", "first", "text"), "answer", "iterations", "max_iterations"
        )
    for called in shape.get("calls", {}).values():
        for child in called:
            add_summary(child)

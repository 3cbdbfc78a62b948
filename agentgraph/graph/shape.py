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
class Shape:
    """A graph without its code. The first node is the start.

    `fields` outlines the state's JSON schema, `version` counts the graph's migrations, and `calls`
    holds the child graphs that nodes declare.
    """

    name: str
    nodes: tuple[str, ...]
    edges: tuple[Edge, ...]
    guards: tuple[GuardShape, ...] = ()
    fields: dict[str, Any] = field(default_factory=dict)
    version: int = 0
    calls: dict[str, tuple["Shape", ...]] = field(default_factory=dict)

"""Keys and tags: a caller's own names for a run."""

import hashlib
from collections.abc import Mapping
from typing import Any

from agentgraph.engine.drift import carry_over
from agentgraph.errors import ConflictError, GraphError
from agentgraph.graph.plan import Plan
from agentgraph.journal.fold import Record
from agentgraph.support.text import checked_name

_MOST_TAGS = 32


def checked_tags(tags: Mapping[str, str]) -> dict[str, str]:
    """`tags` as a dict of their own."""
    if not isinstance(tags, Mapping) or len(tags) > _MOST_TAGS:
        raise GraphError(
            f'tags is a dict of at most {_MOST_TAGS} strings, such as {{"tenant": "acme"}}.'
        )
    return {
        checked_name(name, "A tag's name"): checked_name(value, f"The tag {name}")
        for name, value in tags.items()
    }


def ids_for(plan: Plan, key: str) -> list[str]:
    """The id that a key fixes, then those that it fixed under the graph's earlier names."""
    names = [plan.shape.name, *(m.renamed_from for m in plan.migrations if m.renamed_from)]
    seeds = (f"{name}\0{key}".encode(errors="surrogatepass") for name in names)
    return [hashlib.sha256(seed).hexdigest()[:16] for seed in seeds]


def refuse_other_input(plan: Plan, record: Record, given: Any, tags: dict[str, str] | None) -> None:
    """Raise unless the run that has a key was started with the state `given`, and with any `tags`."""
    first = record.after(1).top
    then, _, _ = carry_over(plan, first.shape, first.state, record.id, first.details)
    now, _ = plan.drafts.adopt(given)
    names = now.differs_as_input(
        then, given.keys() if isinstance(given, dict) else given.model_fields_set
    )
    differing = [*names, *(["tags"] if tags is not None and tags != record.start.tags else [])]
    if differing:
        raise ConflictError(
            f"This key belongs to run {record.id}, which was started with other values for: "
            f"{', '.join(differing)}. Give the same input, or another key."
        )

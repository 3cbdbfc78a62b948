"""Listing runs by how they stand, which for a running one only its owner can tell."""

from collections.abc import Collection
from dataclasses import replace
from itertools import islice
from typing import Any, Literal

from agentgraph.journal.events import Status
from agentgraph.stores.base import Backend, Query, RunInfo

Standing = Status | Literal["crashed", "queued"]


def runs_standing(backend: Backend, wanted: Collection[str], query: Query) -> list[RunInfo]:
    """The runs that match `query`, and whose `standing` is among those `wanted`, if any are."""
    stored: list[Any] = ["running" if name in ("crashed", "queued") else name for name in wanted]
    if "running" not in stored:
        return backend.runs(replace(query, statuses=stored))
    found = backend.runs(replace(query, statuses=stored, limit=None, offset=0))
    matching = (info for info in found if info.standing in wanted)
    return list(islice(islice(matching, query.offset, None), query.limit))

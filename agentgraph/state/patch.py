"""Patches: the difference between two JSON documents, as the journal stores it."""

from collections.abc import Iterator
from itertools import takewhile
from operator import is_
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from agentgraph.state.comparing import identical, starts_with
from agentgraph.state.values import clone

Path = list[str | int]
SHORT_TEXT = 80


class Change(TypedDict):
    """One edit. `splice` puts the items in `value` in the place of those from `start` to `stop`."""

    op: Literal["set", "append", "splice", "remove"]
    path: Path
    value: NotRequired[Any]
    start: NotRequired[int]
    stop: NotRequired[int]


Patch = list[Change]


def whole(document: Any) -> Patch:
    """The patch that gives `document`, whatever came before."""
    return [{"op": "set", "path": [], "value": document}]


def diff(old: Any, new: Any, path: Path) -> Iterator[Change]:
    """The changes that turn `old` into exactly `new`, key order included."""
    cls = type(old) if type(old) is type(new) else None
    if cls is list and old:
        yield from _diff_lists(old, new, path)
    elif cls is list and new:
        yield {"op": "append", "path": path, "value": new}
    elif cls is dict and _keeps_order(old, new):
        for key in old:
            if key not in new:
                yield {"op": "remove", "path": [*path, key]}
        for key, value in new.items():
            if key not in old:
                yield {"op": "set", "path": [*path, key], "value": value}
            elif old[key] is not value:
                yield from diff(old[key], value, [*path, key])
    elif cls is str and SHORT_TEXT < len(old) < len(new) and new.startswith(old):
        yield {"op": "append", "path": path, "value": new[len(old) :]}
    elif not identical(old, new):
        yield {"op": "set", "path": path, "value": new}


def _keeps_order(old: dict[str, Any], new: dict[str, Any]) -> bool:
    kept = [key for key in old if key in new]
    return kept == list(new)[: len(kept)]


def _diff_lists(old: list[Any], new: list[Any], path: Path) -> Iterator[Change]:
    shorter = min(len(old), len(new))
    head, tail = sum(takewhile(bool, map(is_, old, new))), 0
    if head < len(old) and starts_with(new, old):
        head = len(old)
    while head < shorter and identical(old[head], new[head]):
        head += 1
    while tail < shorter - head and identical(old[-1 - tail], new[-1 - tail]):
        tail += 1
    if head == tail == 0 and (dropped := _dropped_from_front(old, new)):
        yield {"op": "splice", "path": path, "start": 0, "stop": dropped, "value": []}
        yield {"op": "append", "path": path, "value": new[len(old) - dropped :]}
        return
    paired = shorter - tail
    edits = [c for i in range(head, paired) for c in diff(old[i], new[i], [*path, i])]
    if sum(edit["op"] == "set" for edit in edits) > max(len(new) // 2, 2):
        yield {"op": "set", "path": path, "value": new}
        return
    yield from edits
    added = new[paired : len(new) - tail]
    if added and not tail:
        yield {"op": "append", "path": path, "value": added}
    elif len(old) != len(new):
        yield {
            "op": "splice",
            "path": path,
            "start": paired,
            "stop": len(old) - tail,
            "value": added,
        }


def _dropped_from_front(old: list[Any], new: list[Any]) -> int:
    """How many items a queue or a sliding window lost, if that is what happened."""
    if not new or new[0] not in old:
        return 0
    start = old.index(new[0])
    return start if identical(old[start:], new[: len(old) - start]) else 0


def apply(document: Any, patch: Patch) -> Any:
    """Edit `document` in place and return it. It shares nothing mutable with `patch`."""
    root = [document]
    for change in patch:
        parent: Any = root
        key: str | int = 0
        for part in change["path"]:
            parent, key = parent[key], part
        op = change["op"]
        if op == "set":
            parent[key] = clone(change["value"])
        elif op == "append":
            parent[key] += clone(change["value"])
        elif op == "splice":
            parent[key][change["start"] : change["stop"]] = clone(change["value"])
        else:
            del parent[key]
    return root[0]

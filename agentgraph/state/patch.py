"""Patches: the difference between two JSON documents, as the journal stores it."""

from collections.abc import Iterator
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from agentgraph.state.comparing import Splice, identical, list_edits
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
    if cls is list:
        yield from _diff_lists(old, new, path)
    elif cls is dict and keeps_order(old, new):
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


def keeps_order(old: dict[Any, Any], new: dict[Any, Any]) -> bool:
    """Whether the keys that `new` has kept come first, in their old order."""
    kept = list(filter(new.__contains__, old))
    return kept == list(new)[: len(kept)]


def _diff_lists(old: list[Any], new: list[Any], path: Path) -> Patch:
    replaced, splices = list_edits(old, new)
    edits = [change for i, was, now in replaced for change in diff(was, now, [*path, i])]
    if sum(edit["op"] == "set" for edit in edits) > max(len(new) // 2, 2):
        return [{"op": "set", "path": path, "value": new}]
    return edits + [spliced(path, splice, splice.items) for splice in splices]


def spliced(path: Path, splice: Splice, data: list[Any]) -> Change:
    """The change that makes `splice` in the list at `path`, with `data` for its items."""
    if splice.is_append:
        return {"op": "append", "path": path, "value": data}
    return {"op": "splice", "path": path, "start": splice.start, "stop": splice.stop, "value": data}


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

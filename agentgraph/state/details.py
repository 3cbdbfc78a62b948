"""What a value has beyond its JSON: a time zone, a deque's bound, a model's unset fields.

The journal keeps these beside the JSON, as a tree. At each level, the key "" holds what is to be
said of the value itself, and ".name" the tree of one of its parts. The parts of a sequence, or of a
dict whose keys are not text, go by their order: "[]" is a list with a tree for each, so that it can
be spliced as they are. Formats 1 and 2 have ".0", ".1" and so on in its place.
"""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Iterable
from datetime import datetime, time, timezone
from functools import lru_cache
from itertools import compress
from operator import is_not
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import BaseModel
from pydantic_core import to_json

from agentgraph.errors import StateError
from agentgraph.state.log import Log, peek, seal
from agentgraph.state.patch import Patch, Path, apply, diff, list_edits, spliced, whole

Details = dict[str, Any]
_ITEMS = "[]"
_BARE = frozenset({str, int, float, bool, bytes, type(None)})


def may_have_details(hint: Any, within: tuple[Any, ...] = ()) -> bool:
    """False if the JSON of any value of this type says all."""
    cls, arguments = get_origin(hint) or hint, get_args(hint)
    if cls is Literal or cls is Any or cls is ... or cls is None or hint in within:
        return False
    if cls is Annotated:
        return may_have_details(arguments[0], within)
    if not isinstance(cls, type):  # a union, or an alias or a type variable, which may be anything
        return any(may_have_details(part, within) for part in arguments) if arguments else True
    if issubclass(cls, BaseModel | datetime | time | deque) or "Datetime" in cls.__name__:
        return True
    try:
        parts = [*arguments, *get_type_hints(cls).values()]
    except NameError:
        return True
    return cls is defaultdict or any(may_have_details(part, (*within, hint)) for part in parts)


@lru_cache(maxsize=1024)
def detailed_fields(cls: Any) -> list[str]:
    """The fields of a model or dataclass that may have details."""
    if issubclass(cls, BaseModel):
        return [name for name, f in cls.model_fields.items() if may_have_details(f.annotation)]
    return [f.name for f in dataclasses.fields(cls)] if may_have_details(cls) else []


def _in_order(value: Any) -> Any:
    """The parts of `value` as a list or a log, if they go by their order and not by name."""
    if type(value) is list or type(value) is Log:
        return value
    if isinstance(value, dict):
        return None if {*map(type, value)} <= {str} else list(value.values())
    return list(value) if isinstance(value, list | tuple | deque) else None


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    """Each part of `value` that may have details, with its name or index."""
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    if type(value) is Log:
        return enumerate(peek(value))
    if isinstance(value, dict):
        return (
            (key if type(key) is str else i, item) for i, (key, item) in enumerate(value.items())
        )
    if isinstance(value, set | frozenset):
        return (
            (type(item) in _BARE or to_json(item, fallback=repr).decode(), item) for item in value
        )
    if isinstance(value, BaseModel):
        return ((name, value.__dict__.get(name)) for name in detailed_fields(type(value)))
    if dataclasses.is_dataclass(cls := type(value)):
        return ((name, getattr(value, name)) for name in detailed_fields(cls))
    return ()


def details_of(value: Any, where: str, own: bool = True) -> Details:
    """The details of `value`, or without `own`, of its parts alone. Refuses what cannot be kept."""
    if type(value) in _BARE:
        return {}
    found = {"": note} if own and (note := _note(value, where)) is not None else {}
    if (items := _in_order(value)) is not None:
        trees = [details_of(item, f"{where}.{i}") for i, item in enumerate(peek(items))]
        return found | {_ITEMS: trees} if any(trees) else found
    for name, part in _parts(value):
        if type(part) not in _BARE and (inner := details_of(part, f"{where}.{name}")):
            found[f".{name}"] = inner
    return found


def details_patch(details: Details, old: Any, new: Any, where: str, own: bool = True) -> Patch:
    """The patch that turns `details`, which are those of `old`, into those of `new`.

    Both values are committed, so the parts that did not change are shared, and are passed over.
    """
    if old is new:
        return []
    patch, cls = None, type(new)
    if type(old) is cls and (cls in (list, Log, tuple, deque, dict) or isinstance(new, BaseModel)):
        was, now = _in_order(old), _in_order(new)
        if was is not None and now is not None:
            patch = _items_patch(details, was, now, where)
        elif was is now and _ITEMS not in details:
            patch = _named_patch(details, old, new, where)
    if patch is None:
        fresh = details_of(new, where, own)
        return whole(fresh) if details.keys() != fresh.keys() else list(diff(details, fresh, []))
    if own and cls is not dict and (note := _note(new, where)) != details.get(""):
        patch.append(
            {"op": "remove", "path": [""]}
            if note is None
            else {"op": "set", "path": [""], "value": note}
        )
    return patch


def _items_patch(details: Details, old: Any, new: Any, where: str) -> Patch | None:
    """The patch of a list of trees, or None if that has to be made anew."""
    trees = details.get(_ITEMS)
    if details.keys() - {"", _ITEMS} or (trees is not None and len(trees) != len(old)):
        return None
    replaced, splices = list_edits(old, new)
    patch: Patch = []
    for i, was, now in replaced:
        patch += _below([_ITEMS, i], details_patch(trees[i] if trees else {}, was, now, where))
    for splice in splices:
        added = [details_of(item, where) for item in splice.items]
        if trees is not None or any(added):
            patch.append(spliced([_ITEMS], splice, added))
    return None if patch and trees is None else patch


def _named_patch(details: Details, old: Any, new: Any, where: str) -> Patch:
    """The patch of the trees of a model's fields, or of a dict's values."""
    patch: Patch = []
    cls: Any = type(new)
    if cls is dict:
        names = list(compress(new, map(is_not, new.values(), map(old.get, new))))
        for key in sorted(details.keys() & {f".{name}" for name in old.keys() - new.keys()}):
            patch.append({"op": "remove", "path": [key]})
    else:
        names, old, new = detailed_fields(cls), vars(old), vars(new)
    for name in names:
        if (was := old.get(name)) is not (now := new.get(name)):
            key = f".{name}"
            inner = details_patch(details.get(key, {}), was, now, where + key)
            if key in details:
                patch += _below([key], inner)
            elif inner:
                patch.append({"op": "set", "path": [key], "value": apply({}, inner)})
    return patch


def _below(path: Path, patch: Patch) -> Patch:
    return [{**change, "path": path + change["path"]} for change in patch]


def _note(value: Any, where: str) -> Any:
    """The detail of `value` itself, or None. Raises for one that cannot be kept."""
    if isinstance(value, BaseModel):
        unset = type(value).model_fields.keys() - value.model_fields_set
        return sorted(unset) or None
    if isinstance(value, deque):
        return value.maxlen
    if isinstance(value, datetime | time):
        return _clock_note(value, where) or None
    if isinstance(value, defaultdict):
        return _default_of(value)
    if isinstance(value, dict):
        for key in value:
            if isinstance(key, datetime | time) and "zone" in _clock_note(key, where):
                raise StateError(
                    f"{where} has a key with a time zone, which would not come back from the "
                    "journal. Convert it to UTC."
                )
    return None


def _clock_note(value: datetime | time, where: str) -> Details:
    zone, note = value.tzinfo, dict[str, Any](fold=1) if value.fold else {}
    if isinstance(zone, ZoneInfo) and zone.key:
        note["zone"] = zone.key
    elif zone is not None and (offset := zone.utcoffset(None)) is None:
        raise StateError(
            f"{where} has the time zone {zone!r}, which would come back from the journal as a "
            "fixed offset. Use zoneinfo.ZoneInfo."
        )
    elif type(zone) is timezone and offset is not None and str(zone) != str(timezone(offset)):
        note["name"] = str(zone)
    return note


def surviving(details: Details, old: Any, new: Any) -> Details:
    """The details of the JSON `old` that still hold once a deploy has made it `new`."""
    if old == new or not details:
        return details
    if (trees := details.get(_ITEMS)) is not None:
        if type(old) is type(new) is dict and list(old) == list(new):
            old, new = list(old.values()), list(new.values())
        if not (type(old) is type(new) is list and len(old) == len(new) == len(trees)):
            return {}
        return details | {_ITEMS: list(map(surviving, trees, old, new))}
    if type(old) is type(new) is list and len(old) == len(new):
        old, new = (dict(enumerate(items)) for items in (old, new))
    if not type(old) is type(new) is dict:
        return {}
    parts = {f".{k}": surviving(details.get(f".{k}", {}), old[k], new[k]) for k in old if k in new}
    if type(note := details.get("")) is list:  # of the fields that were never set
        note = [name for name in note if old.get(name) == new.get(name)]
    return {name: part for name, part in (parts | {"": note}).items() if part}


def with_details(value: Any, details: Details | None) -> Any:
    """Give a value that was just read from JSON its details back, but for those that do not fit it."""
    if not details:
        return value
    if len(details) > ("" in details):
        trees = dict(enumerate(details.get(_ITEMS, ())))
        parts = [
            (name, with_details(part, trees.get(i) or details.get(f".{name}")))
            for i, (name, part) in enumerate(_parts(value))
        ]
        value = _with_parts(value, parts)
    note = details.get("")
    if isinstance(value, BaseModel) and type(note) is list:
        value.model_fields_set.difference_update(note)
    elif type(value) is deque and type(note) is int:
        value = deque(value, note)
    elif isinstance(value, datetime | time) and type(note) is dict:
        value = _on_clock(value, note)
    elif isinstance(value, defaultdict) and note not in (None, _default_of(value)):
        raise StateError(
            f"A defaultdict whose default is {note} would come back from the journal with "
            f"{_default_of(value)}. Use a dict, with setdefault."
        )
    return value


def _default_of(value: defaultdict[Any, Any]) -> str:
    # Its factory is code, which pydantic makes anew from the declared type.
    return to_json(value.default_factory and value.default_factory(), fallback=repr).decode()


def _with_parts(value: Any, parts: list[tuple[Any, Any]]) -> Any:
    items = [part for _, part in parts]
    if isinstance(value, dict):
        for key, item in zip(list(value), items, strict=True):
            value[key] = item
    elif type(value) is Log:
        return seal(Log(items))
    elif isinstance(value, list | tuple | deque | set | frozenset):
        return getattr(type(value), "_make", type(value))(items)
    else:
        for name, part in parts:
            object.__setattr__(value, name, part)
    return value


def _on_clock(value: datetime | time, note: Details) -> datetime | time:
    offset, fold = value.utcoffset(), note.get("fold", 0)
    if "zone" in note:
        try:
            zone = ZoneInfo(note["zone"])
        except (ZoneInfoNotFoundError, ValueError):
            raise StateError(
                f"This machine does not know the time zone {note['zone']!r}. Install tzdata."
            ) from None
        local = value.replace(tzinfo=zone, fold=fold)
        # If the zone's rules have changed since, the instant stands.
        if isinstance(value, datetime) and local.utcoffset() != offset:
            return value.astimezone(zone)
        return local
    if "name" in note and offset is not None:
        return value.replace(tzinfo=timezone(offset, note["name"]), fold=fold)
    return value.replace(fold=fold)

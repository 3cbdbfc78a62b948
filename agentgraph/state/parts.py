"""Validating only what changed in a value, as deep as its type lets each part be valid alone."""

from collections.abc import Callable
from functools import cached_property
from itertools import count
from operator import eq
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, RootModel

from agentgraph.state.codec import MAX_DEPTH, Codec
from agentgraph.state.comparing import changed_items, compares_exactly, identical
from agentgraph.state.details import Details, details_of, may_have_details
from agentgraph.state.loans import Loan, items_of, shallow_copy
from agentgraph.state.patch import SHORT_TEXT, Patch, Path, diff
from agentgraph.state.validators import can_take_apart, field_hint, takes_its_own_values
from agentgraph.state.values import is_plain_record

UNCHANGED: Any = object()
_DEEPEST = 6
_ACCESS_HOOKS = {"__setattr__", "__getattribute__", "__copy__", "__get_pydantic_core_schema__"}

Touched = list[tuple[Path, Details]]
"""The new details of each place that a commit has validated."""
Changes = tuple[Patch, Touched]


class Part:
    """A place in a state's type. Values of its `kinds` can be taken apart: a list, dict or model."""

    def __init__(self, hint: Any, name: str, config: ConfigDict, depth: int = 0) -> None:
        self._hint, self._name, self._config, self._depth = hint, name, config, depth
        if get_origin(hint) in (Union, UnionType):
            others = [member for member in get_args(hint) if member is not NoneType]
            hint = others[0] if len(others) == 1 else hint
        cls, arguments = get_origin(hint) or hint, get_args(hint)
        self._item = arguments[-1] if arguments else Any
        self.key_type = arguments[0] if cls is dict and arguments else str
        self._is_detailed = may_have_details(hint)
        self._below: dict[Any, Part] = {}
        self.kinds = _kinds(cls, self.key_type, config) if depth < _DEEPEST else ()
        is_plain = cls is str or (cls is set and self._item in (str, int))
        self._grows = cls if is_plain and not _tidies_text(config) else None
        is_exact = cls is list and compares_exactly(self._item)
        self._is_same: Callable[[Any, Any], bool] = eq if is_exact else identical  # `==` is faster

    @cached_property
    def codec(self) -> Codec:
        """For a whole value."""
        return Codec(self._hint, self._name, self._config, deepest=MAX_DEPTH - self._depth)

    def below(self, value: Any, key: Any) -> "Part":
        """The place of one of `value`'s items or fields."""
        cls = type(value)
        name = None if cls is list or cls is dict else key
        if (part := self._below.get(name)) is None:
            hint, config = (
                (field_hint(cls, name), cls.model_config) if name else (self._item, self._config)
            )
            part = self._below[name] = Part(hint, self._name, config, self._depth + 1)
        return part

    def commit_field(
        self, name: str, old: Any, new: Any, loan: Loan | None, data: Any
    ) -> tuple[Any, Changes]:
        """`_commit` for a field of the state, with what that changes."""
        out: Changes = [], []
        try:
            return self._commit(old, new, loan, data, [name], [f".{name}"], out), out
        except Exception:  # the whole value has the last word, and its error has the whole path
            out = [], []
        return self._commit_whole(loan.end() if loan else new, data, [name], [f".{name}"], out), out

    def _commit(
        self, old: Any, new: Any, loan: Loan | None, data: Any, path: Path, at: Path, out: Changes
    ) -> Any:
        """`new` as a committed value, or `UNCHANGED`. `data` is the JSON of `old`.

        `path` is its place in the state's JSON, and `at` in its details. A `loan` has the edits.
        """
        if loan:
            then, changed, added = loan.originals, list(loan.originals), list(loan.added)
        elif old is new:
            return UNCHANGED
        elif found := self._compare(old, new):
            then, (changed, added) = items_of(old), found
        elif type(old) is type(new) is self._grows and (tail := self._tail(old, new)):
            out[0].append({"op": "append", "path": path, "value": tail})
            return new if type(new) is str else old.union(tail)
        elif type(old) is type(new) and self._is_same(old, new):
            return UNCHANGED
        else:
            return self._commit_whole(new, data, path, at, out)
        now, settled = items_of(new), {}
        is_numbered = changed and self._is_detailed and self.key_type is int
        numbers = dict(zip(now, count())) if is_numbered else {}  # as the details know such keys
        for key in changed:
            inner = loan.inner.get(key) if loan else None
            name = str(key) if type(now) is dict else key
            item = self.below(new, key)._commit(
                then[key],
                now[key],
                inner if inner and not inner.ended else None,
                data[name],
                [*path, name],
                [*at, f".{numbers.get(key, key)}"] if self._is_detailed else at,
                out,
            )
            if item is not UNCHANGED:
                settled[key] = item
        if added:
            settled |= self._add(now, added, path, at, out)
        if loan:  # its items are the committed ones, but for those that the node has had
            for key, item in (then | settled).items():
                now[key] = item
            return new if settled else UNCHANGED
        if not settled:
            return UNCHANGED
        items = items_of(
            merged := old + new[len(old) :] if type(new) is list else shallow_copy(old)
        )
        for key, item in settled.items():
            items[key] = item
        return merged

    def _commit_whole(self, new: Any, data: Any, path: Path, at: Path, out: Changes) -> Any:
        """`_commit`, without taking the value apart."""
        valid, fresh = self.codec.settle(new)
        out[0].extend(diff(data, fresh, path))
        if self._is_detailed:
            out[1].append((at, self.codec.details(valid)))
        return valid

    def _compare(self, old: Any, new: Any) -> tuple[list[Any], list[Any]] | None:
        if type(old) is not type(new) or type(new) not in self.kinds:
            return None
        if isinstance(new, BaseModel):
            is_alike = vars(old).keys() == vars(new).keys() and not new.__pydantic_extra__
            has_same_fields = is_alike and old.model_fields_set == new.model_fields_set
            return (list(vars(new)), []) if has_same_fields else None
        found = changed_items(old, new, self._is_same)
        has_odd_key = (
            found and type(new) is dict and any(type(k) is not self.key_type for k in found[1])
        )
        return None if has_odd_key else found

    def _tail(self, old: Any, new: Any) -> Any:
        """The JSON of what a long text or a set has gained, if that is its only change."""
        if type(new) is str:
            has_grown = SHORT_TEXT < len(old) < len(new) and new.startswith(old)
            return has_grown and self.codec.settle(new[len(old) :])[1]
        added = new - old
        has_grown = len(old) + len(added) == len(new) and {*map(type, added)} == {self._item}
        return has_grown and sorted(self.codec.settle(added)[1])

    def _add(
        self, items: Any, keys: list[Any], path: Path, at: Path, out: Changes
    ) -> dict[Any, Any]:
        """The new items, validated, by index or key."""
        if type(items) is list:
            valid, data = self.codec.settle([items[key] for key in keys])
            out[0].append({"op": "append", "path": path, "value": data})
        else:
            valid, data = self.codec.settle({key: items[key] for key in keys})
            out[0].extend({"op": "set", "path": [*path, k], "value": v} for k, v in data.items())
            valid = valid.values()
        added = dict(zip(keys, valid, strict=True))
        if self._is_detailed:
            for index, (key, item) in enumerate(added.items(), len(items) - len(keys)):
                name = key if type(key) is str else index
                out[1].append(([*at, f".{name}"], details_of(item, self._name)))
        return added


def _tidies_text(config: ConfigDict) -> bool:
    return any(option.startswith("str_") for option in config)


def _kinds(cls: Any, key_type: Any, config: ConfigDict) -> tuple[type, ...]:
    if cls is Any:
        return list, dict
    if cls is dict:
        return (dict,) if key_type is int or (key_type is str and not _tidies_text(config)) else ()
    return (cls,) if cls is list or _is_plain_model(cls) else ()


def _is_plain_model(cls: Any) -> bool:
    """Whether a model is only its fields, each of which is read, set and validated alone."""
    if not (isinstance(cls, type) and issubclass(cls, BaseModel)) or issubclass(cls, RootModel):
        return False
    bases = [base for base in cls.__mro__ if base not in BaseModel.__mro__]
    has_own_access = any(
        name in _ACCESS_HOOKS or isinstance(member, cached_property)
        for base in bases
        for name, member in vars(base).items()
    )
    return (
        cls.__pydantic_complete__
        and is_plain_record(cls)
        and can_take_apart(cls)
        and takes_its_own_values(cls)
        and not has_own_access
        and not any(map(cls.model_config.get, ("frozen", "validate_assignment")))
        and not any(field.frozen for field in cls.model_fields.values())
    )

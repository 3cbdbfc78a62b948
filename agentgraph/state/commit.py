"""A step as a transaction: draft a state, let a node edit it, then validate and store what changed."""

import warnings
from contextlib import suppress
from copy import copy
from functools import cached_property, lru_cache
from itertools import compress
from operator import eq, not_
from types import GenericAlias, NoneType, UnionType
from typing import Any, Generic, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, RootModel

from agentgraph.errors import AgentGraphWarning, StateError
from agentgraph.state.codec import MAX_DEPTH, Codec
from agentgraph.state.copying import clone, copier_for, is_immutable, is_plain_record
from agentgraph.state.details import Details, detailed_fields, details_patch
from agentgraph.state.introspection import (
    can_take_apart,
    can_validate_again,
    field_hint,
    holds_log,
    runs_code_as_made,
    whole_checks,
)
from agentgraph.state.log import Log, peek, seal, sharing
from agentgraph.state.patch import (
    SHORT_TEXT,
    IsSame,
    Patch,
    Path,
    apply,
    compares_exactly,
    diff,
    identical,
    is_exact_record,
    keeps_order,
    list_edits,
    spliced,
)
from agentgraph.state.state import CopyOnRead, S, State, assemble, lazy_draft
from agentgraph.support.secrets import redact

Document = dict[str, Any]
_HUGE = 2**63
UNCHANGED: Any = object()
_DEEPEST_UNTYPED = 6  # each level is compared anew, and has a validator of its own
_ACCESS_HOOKS = {"__getattribute__", "__copy__", "__get_pydantic_core_schema__"}
# The lengths at which copying and comparing a list take some milliseconds.
_LONG_LIST, _LONG_IMMUTABLE_LIST = 5_000, 100_000


class Drafts(Generic[S]):
    """Drafts and commits for one state class. No node can change a committed state.

    A commit validates the fields that changed, or only the parts of them that did, and
    then runs the model's validators. A class that cannot be taken apart like that is validated whole.
    """

    def __init__(self, cls: type[S]) -> None:
        self.cls = cls
        self.whole = Codec(cls, cls.__name__, is_whole=True)
        self.detailed = detailed_fields(cls)
        self._field_by_field = can_take_apart(cls)
        self._checks = whole_checks(cls)
        fields = self._fields = cls.model_fields
        self._copiers = {n: c for n, f in fields.items() if (c := copier_for(f.annotation))}
        hints = {name: field_hint(cls, name) for name in fields}
        self._bare = {name: hint for name, hint in hints.items() if hint is int or hint is bool}
        self._parts = {
            name: Part(hint, f"{cls.__name__}.{name}", cls.model_config, depth=1)
            for name, hint in hints.items()
        }
        self._histories = [
            name
            for name, hint in hints.items()
            if get_origin(hint) is list and any(map(is_exact_record, get_args(hint)))
        ]
        for name in self._copiers:
            setattr(cls, name, CopyOnRead(name))

    def adopt(self, state: object) -> tuple[S, Document]:
        """Validate a caller's state, and give a committed copy of it with its JSON."""
        if type(state) is self.cls:
            assert isinstance(state, State)
            self._refuse_stray_attributes(state)
        elif state is self.cls:
            raise StateError(f"A run takes a state, not its class. Pass {self.cls.__name__}(...).")
        elif not isinstance(state, dict):
            raise StateError(
                f"This graph runs on {self.cls.__name__}, not on {type(state).__name__}. "
                f"Pass a {self.cls.__name__}."
            )
        adopted, document = self.whole.round_trip(state)
        given = state if isinstance(state, dict) else state.__dict__
        for name in self._histories:
            # The same objects as in the last run, so that what is cached for each is found again.
            if type(items := given.get(name)) is list and items == adopted.__dict__[name]:
                adopted.__dict__[name] = items.copy()
        return adopted, document

    def draft(self, state: S) -> S:
        """A private copy of a committed state, for one attempt of one node."""
        return lazy_draft(state, self._copiers) if self._field_by_field else clone(state)

    def commit(self, state: S, document: Document, draft: S) -> tuple[S, Patch]:
        """The state after a node's edits to `draft`, and the patch that takes `document` there."""
        if not self._field_by_field:
            return self._commit_whole(state, document, draft)
        committed, patch = self._commit_fields(state, document, draft)
        if not self._checks or committed is state:
            return committed, patch
        checked = self._check(committed)
        if not self._differs(committed, checked):
            return committed, patch
        # A validator derived a value. It must derive the same when the state is read back.
        committed, more = self._commit_fields(committed, apply(clone(document), patch), checked)
        if more and self._differs(committed, self._check(committed)):
            raise StateError(
                f"A validator of {self.cls.__name__} changes it each time it runs, so it would "
                "not come back equal from the journal. Set that value in a node."
            )
        return committed, patch + more

    def detail_changes(self, before: S, after: S, details: Details) -> Patch | None:
        """The patch that takes `details` from those of one committed state to those of the next."""
        return details_patch(details, before, after, self.cls.__name__, own=False) or None

    def _check(self, state: S) -> S:
        """A draft of `state` that the model's validators have passed, and perhaps edited."""
        draft = lazy_draft(state, self._copiers)
        try:
            for check in self._checks:
                draft = check(draft)
        except (ValueError, AssertionError) as error:
            raise StateError(redact(f"{self.cls.__name__} is invalid: {error}")) from None
        if type(draft) is not self.cls:
            raise StateError(f"A model validator of {self.cls.__name__} must return self.")
        return draft

    def _differs(self, state: S, draft: S) -> bool:
        return any(
            draft.__dict__.get(name) != value
            for name, value in state.__dict__.items()
            if draft.__dict__.get(name) is not value
        )

    def _commit_fields(self, state: S, document: Document, draft: S) -> tuple[S, Patch]:
        old, edited = state.__dict__, draft.__dict__
        if len(edited) != len(old):
            self._refuse_stray_attributes(draft)
        values = {}
        patch: Patch = []
        for name, before in old.items():
            try:
                value = edited[name]
            except KeyError:
                self._refuse_stray_attributes(draft)
            if value is before:
                continue
            if type(value) is self._bare.get(name) and -_HUGE < value < _HUGE:
                # A plain int or bool is valid as it is, and comes back from JSON as it is.
                if value != before:
                    values[name] = value
                    patch.append({"op": "set", "path": [name], "value": value})
                continue
            if type(value) is type(before) in (list, dict) and not (value or before):
                continue
            valid = self._parts[name].commit_field(before, value, document[name], [name], patch)
            if valid is not UNCHANGED:
                values[name] = valid
        return (assemble(self.cls, old | values) if values else state), patch

    def _commit_whole(self, state: S, document: Document, draft: S) -> tuple[S, Patch]:
        self._refuse_stray_attributes(draft)
        values = {name: draft.__dict__[name] for name in self._fields}
        committed, data = self.whole.round_trip(values | (draft.__pydantic_extra__ or {}))
        if runs_code_as_made(self.cls):
            self._refuse_undone_edits(state, draft, committed)
        for name, value in (draft.__pydantic_private__ or {}).items():
            if value != getattr(state, name, None) and value != getattr(committed, name, None):
                raise self._not_a_field(name)
        return committed, list(diff(document, data, []))

    def _refuse_undone_edits(self, state: S, draft: S, committed: S) -> None:
        """Raise if the state's `__init__` or `model_post_init` would overwrite a node's edit."""
        remade = committed
        if not self.cls.__pydantic_custom_init__:  # then validators, which may tidy, are left out
            remade = clone(draft)
            with suppress(Exception):  # it may count on values that only validation gives
                remade.model_post_init(None)
        for name in self._fields:
            edit = draft.__dict__[name]
            if edit not in (state.__dict__[name], committed.__dict__[name], remade.__dict__[name]):
                raise StateError(
                    f"{self.cls.__name__}.{name} is set anew each time the state is made, so a node's "
                    "edit to it would not come back from the journal. Fill it in the first node, or "
                    "only where it has no value yet."
                )

    def _refuse_stray_attributes(self, state: State) -> None:
        fields = self._fields
        if state.__dict__.keys() == fields.keys():
            return
        for name in fields.keys() - state.__dict__.keys():
            raise StateError(f"{self.cls.__name__}.{name} has no value. Assign it one.")
        for name in state.__dict__.keys() - fields.keys():
            if not hasattr(self.cls, name):  # a cached property
                raise self._not_a_field(name)

    def _not_a_field(self, name: str) -> StateError:
        return StateError(
            f"{self.cls.__name__}.{name} is private, so it would not come back from the journal. "
            "Make it a field, or keep it in deps."
        )


@lru_cache(maxsize=256)
def drafts_for(cls: type[S]) -> Drafts[S]:
    """The `Drafts` of a state class, which is built once."""
    return Drafts(cls)


class Part:
    """One place in a state's type, such as a field or the items of a list.

    If its value is a list, log, dict or plain model, a commit validates only the items or fields
    that changed, each through a `Part` of its own. Any other value is validated whole.
    """

    def __init__(self, hint: Any, name: str, config: ConfigDict, depth: int) -> None:
        self._hint, self._name, self._config, self._depth = hint, name, config, depth
        if get_origin(hint) in (Union, UnionType):
            others = [member for member in get_args(hint) if member is not NoneType]
            hint = others[0] if len(others) == 1 else hint
        cls, arguments = get_origin(hint) or hint, get_args(hint)
        self._item = arguments[-1] if arguments else Any
        self._key_type = arguments[0] if cls is dict and arguments else str
        self._fields: dict[str, Part] = {}
        is_too_deep = cls is Any and depth >= _DEEPEST_UNTYPED
        self._kinds = () if is_too_deep else _kinds(cls, self._key_type, config)
        is_plain = cls is str or (cls is set and self._item in (str, int))
        self._grows = cls if is_plain and not _tidies_text(config) else None
        is_exact = cls in (list, Log) and compares_exactly(self._item)
        self._is_same: IsSame = eq if is_exact else identical  # `==` is faster
        self._warns_from = None
        if cls is list and not is_exact_record(self._item):  # an agent's history stays a list
            self._warns_from = _LONG_IMMUTABLE_LIST if is_immutable(self._item) else _LONG_LIST

    @cached_property
    def _codec(self) -> Codec:
        return Codec(self._hint, self._name, self._config, deepest=MAX_DEPTH - self._depth)

    @cached_property
    def _added(self) -> Codec:
        """For the items that a list or a log gains."""
        hint = GenericAlias(list, self._item)
        return Codec(hint, self._name, self._config, deepest=MAX_DEPTH - self._depth)

    @cached_property
    def _items(self) -> "Part":
        return Part(self._item, self._name, self._config, self._depth + 1)

    @cached_property
    def _holds_log(self) -> bool:
        return holds_log(self._codec.core_schema)

    def _field(self, cls: type[BaseModel], name: str) -> "Part":
        if name not in self._fields:
            hint, where = field_hint(cls, name), f"{cls.__name__}.{name}"
            self._fields[name] = Part(hint, where, cls.model_config, self._depth + 1)
        return self._fields[name]

    def commit_field(self, old: Any, new: Any, data: Any, path: Path, patch: Patch) -> Any:
        """`new` as a committed value, or `UNCHANGED`. Its changes are added to `patch`.

        `data` is the JSON of `old`, and `path` its place in the state's JSON.
        """
        length = len(patch)
        try:
            return self._commit(old, new, data, path, patch)
        except AgentGraphWarning:
            raise
        except Exception:  # the whole value has the last word, and its error has the whole path
            del patch[length:]
        return self._commit_whole(new, data, path, patch)

    def _commit(self, old: Any, new: Any, data: Any, path: Path, patch: Patch) -> Any:
        if old is new:
            return UNCHANGED
        cls = type(old)
        if cls in self._kinds:
            if type(new) is list or type(new) is Log:
                if cls is Log or cls is type(new):
                    return self._commit_list(old, new, data, path, patch)
            elif cls is type(new):
                commit = self._commit_dict if cls is dict else self._commit_model
                return commit(old, new, data, path, patch)
        elif cls is type(new) is self._grows and (tail := self._tail(old, new)):
            patch.append({"op": "append", "path": path, "value": tail})
            return new if cls is str else old.union(tail)
        elif identical(old, new):
            return UNCHANGED
        return self._commit_whole(new, data, path, patch)

    def _commit_whole(self, new: Any, data: Any, path: Path, patch: Patch) -> Any:
        valid, fresh = self._codec.round_trip(new)
        patch += diff(data, fresh, path)
        return valid

    def _commit_list(self, old: Any, new: Any, data: Any, path: Path, patch: Patch) -> Any:
        if self._warns_from and min(len(old), len(new)) >= self._warns_from:
            self._warn_of_copy(len(old))
        replaced, splices = list_edits(old, new, self._is_same)
        if not (replaced or splices):
            return UNCHANGED
        if self._is_cheaper_whole(len(replaced), len(old)):
            return self._commit_whole(new, data, path, patch)
        is_log = type(old) is Log
        # Many splices are faster in a list, and a log that has had them has few pages to share.
        merged = sharing(old) if is_log and len(splices) <= 2 else peek(old).copy()
        for index, was, now in replaced:
            item = self._items._commit(was, now, data[index], [*path, index], patch)
            if item is not UNCHANGED:
                merged[index] = item
        for splice in splices:
            valid, fresh = self._added.round_trip(splice.items) if splice.items else ([], [])
            if len(valid) != len(splice.items):
                raise ValueError("a validator left out an item")
            patch.append(spliced(path, splice, fresh))
            if splice.is_append:
                merged.extend(valid)
            else:
                merged[splice.start : splice.stop] = valid
        return seal(merged if type(merged) is Log else Log(merged)) if is_log else merged

    def _commit_dict(self, old: Any, new: Any, data: Any, path: Path, patch: Patch) -> Any:
        removed = [] if old.keys() <= new.keys() else [key for key in old if key not in new]
        keys, size = list(new), len(old) - len(removed)
        kept, added = keys[:size], keys[size:]
        if not keeps_order(old, new) or any(type(key) is not self._key_type for key in added):
            return self._commit_whole(new, data, path, patch)
        was, now = list(map(old.get, kept)), list(new.values())[:size]
        are_same = () if identical(was, now) else map(identical, was, now)
        changed = list(compress(kept, map(not_, are_same)))
        if not (removed or changed or added):
            return UNCHANGED
        if self._is_cheaper_whole(len(changed), len(old)):
            return self._commit_whole(new, data, path, patch)
        merged = old.copy()
        for key in removed:
            del merged[key]
            patch.append({"op": "remove", "path": [*path, str(key)]})
        for key in changed:
            item = self._items._commit(old[key], new[key], data[str(key)], [*path, str(key)], patch)
            if item is not UNCHANGED:
                merged[key] = item
        if added:
            valid, fresh = self._codec.round_trip({key: new[key] for key in added})
            for key, value in fresh.items():
                patch.append({"op": "set", "path": [*path, key], "value": value})
            merged.update(zip(added, valid.values(), strict=True))
        return merged

    def _commit_model(self, old: Any, new: Any, data: Any, path: Path, patch: Patch) -> Any:
        if vars(old).keys() != vars(new).keys() or new.__pydantic_extra__:
            return self._commit_whole(new, data, path, patch)
        changed = {}
        for name, value in vars(new).items():
            part = self._field(type(new), name)
            valid = part._commit(vars(old)[name], value, data[name], [*path, name], patch)
            if valid is not UNCHANGED:
                changed[name] = valid
        if not changed and old.model_fields_set == new.model_fields_set:
            return UNCHANGED
        merged = copy(old)
        vars(merged).update(changed)
        object.__setattr__(merged, "__pydantic_fields_set__", new.model_fields_set.copy())
        return merged

    def _is_cheaper_whole(self, changed: int, size: int) -> bool:
        """Whether so many items changed that one validation of all beats one of each."""
        return changed > max(size // 2, 1) and not self._items._holds_log

    def _tail(self, old: Any, new: Any) -> Any:
        """The JSON of what a long text or a set has gained, if that is its only change."""
        if type(new) is str:
            has_grown = SHORT_TEXT < len(old) < len(new) and new.startswith(old)
            return has_grown and self._codec.round_trip(new[len(old) :])[1]
        added = new - old
        has_grown = len(old) + len(added) == len(new) and {*map(type, added)} == {self._item}
        return has_grown and sorted(self._codec.round_trip(added)[1])

    def _warn_of_copy(self, length: int) -> None:
        self._warns_from = None
        warnings.warn(
            f"{self._name} is a list of {length:,} items, which every step that reads it copies. "
            "Declare it as an agentgraph.Log, which costs a step only the items that it touches. "
            "Stored runs need no migration.",
            AgentGraphWarning,
            stacklevel=1,
        )


def _tidies_text(config: ConfigDict) -> bool:
    return any(option.startswith("str_") for option in config)


def _kinds(cls: Any, key_type: Any, config: ConfigDict) -> tuple[type, ...]:
    """The classes of the values of a type that can be validated a part at a time."""
    if cls is Any:
        return list, dict
    if cls is dict:
        return (dict,) if key_type is int or (key_type is str and not _tidies_text(config)) else ()
    return (cls,) if cls is list or cls is Log or _is_plain_model(cls) else ()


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
        and can_validate_again(cls)
        and not has_own_access
    )

"""A step as a transaction: draft a state, let a node edit it, commit the difference."""

from copy import deepcopy
from functools import lru_cache
from typing import Annotated, Any, Generic, get_args, get_origin

from pydantic import Field
from pydantic.fields import FieldInfo

from agentgraph.errors import StateError
from agentgraph.state.base import CopyOnRead, S, State, assemble, lazy_draft
from agentgraph.state.codec import Codec
from agentgraph.state.patch import Patch, diff
from agentgraph.state.values import compares_exactly, copier_for, identical, starts_with

Document = dict[str, Any]
_DELETED = object()


class Drafts(Generic[S]):
    """Drafts and commits for one state class. A committed state is never changed again.

    Where no validator looks across fields, the whole model is valid exactly when each field is,
    so a commit handles only the fields that changed, and only the new end of a list.
    """

    def __init__(self, cls: type[S]) -> None:
        self.cls = cls
        self.whole = Codec(cls, cls.__name__)
        self._field_by_field = _has_independent_fields(cls)
        self._codecs: dict[str, Codec] = {}
        fields = cls.model_fields
        self._copiers = {n: c for n, f in fields.items() if (c := copier_for(f.annotation))}
        self._appendable = {
            name: _equal_prefix
            if any(map(compares_exactly, get_args(field.annotation)))
            else starts_with
            for name, field in fields.items()
            if _is_plain_list(field)
        }
        for name in self._copiers:
            setattr(cls, name, CopyOnRead(name))

    def adopt(self, state: object) -> tuple[S, Document]:
        """A caller's state as a committed one that shares nothing with it, and its JSON."""
        if type(state) is self.cls:
            assert isinstance(state, State)
            self._refuse_stray_attributes(state)
        elif not isinstance(state, dict):
            raise StateError(
                f"This graph runs on {self.cls.__name__}, not on {type(state).__name__}. "
                f"Pass a {self.cls.__name__}."
            )
        return self.whole.settle(state)

    def draft(self, state: S) -> S:
        """A copy of a committed state for one attempt of one node."""
        return lazy_draft(state, self._copiers) if self._field_by_field else deepcopy(state)

    def commit(self, state: S, document: Document, draft: S) -> tuple[S, Patch]:
        """The state after a node's edits to `draft`, and the patch that takes `document` there."""
        old, edited = state.__dict__, draft.__dict__
        if edited.keys() != old.keys():
            self._refuse_stray_attributes(draft)
        if not self._field_by_field:
            return self._commit_whole(state, document, draft)
        values = {}
        patch: Patch = []
        for name, before in old.items():
            value = edited.get(name, _DELETED)
            if value is before or value is _DELETED:
                continue
            codec = self._codecs.get(name) or self._codec(name)
            extends = type(value) is list and self._appendable.get(name)
            if extends and extends(value, before):
                if len(value) > len(before):
                    tail, data = codec.settle(value[len(before) :])
                    values[name] = before + tail
                    patch.append({"op": "append", "path": [name], "value": data})
            elif not identical(before, value):
                values[name], data = codec.settle(value)
                patch += diff(document[name], data, [name])
        return (assemble(self.cls, old | values) if patch else state), patch

    def _commit_whole(self, state: S, document: Document, draft: S) -> tuple[S, Patch]:
        values = {name: draft.__dict__[name] for name in self.cls.model_fields}
        committed, data = self.whole.settle(values | (draft.__pydantic_extra__ or {}))
        for name, value in (draft.__pydantic_private__ or {}).items():
            if value != getattr(state, name, None) and value != getattr(committed, name, None):
                raise self._not_a_field(name)
        return committed, list(diff(document, data, []))

    def _refuse_stray_attributes(self, state: State) -> None:
        fields = self.cls.model_fields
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

    def _codec(self, name: str) -> Codec:
        field = self.cls.model_fields[name]
        hint: Any = field.rebuild_annotation()
        if field.discriminator is not None:
            hint = Annotated[hint, Field(discriminator=field.discriminator)]
        codec = Codec(hint, f"{self.cls.__name__}.{name}", self.cls.model_config)
        self._codecs[name] = codec
        return codec


@lru_cache(maxsize=256)
def drafts_for(cls: type[S]) -> Drafts[S]:
    """The one `Drafts` of a state class."""
    return Drafts(cls)


def _equal_prefix(items: list[Any], prefix: list[Any]) -> bool:
    """`starts_with`, many times faster, for items whose equality is exact."""
    # Taking the tail off and putting it back costs less than a copy of the head.
    tail = items[len(prefix) :]
    del items[len(prefix) :]
    try:
        return items == prefix
    finally:
        items += tail


def _is_plain_list(field: FieldInfo) -> bool:
    return (get_origin(field.annotation) or field.annotation) is list and not field.metadata


def _has_independent_fields(cls: type[State]) -> bool:
    hooks = cls.__pydantic_decorators__
    return not (
        hooks.model_validators
        or hooks.field_validators
        or hooks.root_validators
        or hooks.validators
        or hooks.model_serializers
        or hooks.field_serializers
        or cls.__pydantic_post_init__
        or cls.__pydantic_custom_init__
        or cls.model_config.get("extra") == "allow"
        or any(field.exclude or field.exclude_if for field in cls.model_fields.values())
        or _sees_other_fields(cls.__pydantic_core_schema__)
    )


def _sees_other_fields(schema: Any) -> bool:
    if isinstance(schema, dict):
        return schema.get("type") == "with-info" or any(map(_sees_other_fields, schema.values()))
    return isinstance(schema, list | tuple) and any(map(_sees_other_fields, schema))

"""A step as a transaction: draft a state, let a node edit it, commit the difference."""

from contextlib import suppress
from functools import lru_cache
from typing import Any, Generic, get_args, get_origin

from agentgraph.errors import StateError
from agentgraph.state.base import CopyOnRead, S, State, assemble, lazy_draft
from agentgraph.state.codec import Codec
from agentgraph.state.comparing import is_exact_record
from agentgraph.state.details import Details, detailed_fields, details_patch
from agentgraph.state.parts import UNCHANGED, Part
from agentgraph.state.patch import Patch, apply, diff
from agentgraph.state.validators import can_take_apart, field_hint, runs_code_as_made, whole_checks
from agentgraph.state.values import clone, copier_for
from agentgraph.support.secrets import redact

Document = dict[str, Any]
_HUGE = 2**63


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
        """A caller's state as a committed one that shares nothing with it, and its JSON."""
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
        adopted, document = self.whole.settle(state)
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
            valid = self._parts[name].commit_field(before, value, document[name], [name], patch)
            if valid is not UNCHANGED:
                values[name] = valid
        return (assemble(self.cls, old | values) if values else state), patch

    def _commit_whole(self, state: S, document: Document, draft: S) -> tuple[S, Patch]:
        self._refuse_stray_attributes(draft)
        values = {name: draft.__dict__[name] for name in self._fields}
        committed, data = self.whole.settle(values | (draft.__pydantic_extra__ or {}))
        if runs_code_as_made(self.cls):
            self._refuse_undone_edits(state, draft, committed)
        for name, value in (draft.__pydantic_private__ or {}).items():
            if value != getattr(state, name, None) and value != getattr(committed, name, None):
                raise self._not_a_field(name)
        return committed, list(diff(document, data, []))

    def _refuse_undone_edits(self, state: S, draft: S, committed: S) -> None:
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
    """The one `Drafts` of a state class."""
    return Drafts(cls)

"""The signatures of a tool and its approval predicate: what the model fills in, and what we do."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import Annotated, Any, Optional, TypeVar, Unpack, get_args, get_origin

import typing_extensions
from pydantic import PydanticUserError
from pydantic.fields import FieldInfo
from pydantic_core import to_json
from typing_extensions import Doc

from agentgraph.engine.context import Context
from agentgraph.errors import GraphError
from agentgraph.support.functions import resolve
from agentgraph.support.secrets import names_a_secret, redact
from agentgraph.tools import schemas
from agentgraph.tools.docstrings import Entry
from agentgraph.tools.parameters import (
    UNSET,
    Declared,
    Parameters,
    TypedParameters,
    declared_parameters,
    explicit_parameters,
)
from agentgraph.tools.workspace import Workspace


class IdempotencyKey(str):
    """A tool's parameter of this type gets a value that stays the same until that call is done."""


@dataclass(frozen=True)
class CallSite:
    """What a tool that runs a child graph gets: the calling node's `ctx`, and the call's key."""

    ctx: Context[Any]
    key: str


class FromDeps:
    """The mark in `Deps`."""


T = TypeVar("T")
Deps = Annotated[T, FromDeps]
_UNPACK = (Unpack, typing_extensions.Unpack)
_SUPPLIED = (Workspace, IdempotencyKey, CallSite, FromDeps, Context)


class Signature:
    """Splits a function's parameters into those `shown` to the model and those `hidden` from it.

    The defaults in `withheld` reach the function, and neither the model nor the journal.
    """

    def __init__(self, fn: Callable[..., Any], name: str) -> None:
        self._fn = fn
        self._owner = f"The tool {name!r}"
        try:
            every = list(inspect.signature(fn).parameters.values())
        except ValueError:
            raise GraphError(
                f"{self._owner} has no signature to read. Call it from a function of your own."
            ) from None
        self.is_method = _is_method(fn, every)
        every = every[self.is_method :]
        defaults = {p.name: _value_of(p.default) for p in every if p.default is not p.empty}
        self.withheld = {
            name: value
            for name, value in defaults.items()
            if _any_text(name, value, _may_be_secret) or not _is_json(value)
        }
        # What a partial has bound, or a known key, is never the model's to see or set.
        self._bound = {
            *(name for name, value in self.withheld.items() if _any_text(name, value, _is_secret)),
            *(fn.keywords if isinstance(fn, functools.partial) else ()),
        }
        self._star = next((p.name for p in every if p.kind is p.VAR_POSITIONAL), None)
        self._positional = [
            p
            for p in every
            if p.kind is p.POSITIONAL_ONLY or (self._star and p.kind is p.POSITIONAL_OR_KEYWORD)
        ]
        self._named = {
            p.name: p for p in every if p.kind is not p.VAR_KEYWORD and p.name not in self._bound
        }
        self._rest = next((p for p in every if p.kind is p.VAR_KEYWORD), None)  # its **kwargs
        self._hints = {name: self._hint(parameter) for name, parameter in self._named.items()}
        self._supplied = {
            n: kind for n, hint in self._hints.items() if (kind := _supplied_kind(hint))
        }
        self.shown = self._named.keys() - self._supplied.keys()
        self.hidden = self._bound | self._supplied.keys()
        self.uses_workspace = Workspace in self._supplied.values()
        self.uses_key = IdempotencyKey in self._supplied.values()
        self.deps_types = {
            n: get_args(self._hints[n])[0] for n, kind in self._supplied.items() if kind is FromDeps
        }
        self.context_deps = [
            next(iter(get_args(self._hints[n])), Any)
            for n, k in self._supplied.items()
            if k is Context
        ]
        self.delegates = CallSite in self._supplied.values()
        self._packed: tuple[str, TypedParameters] | None = None

    def _hint(self, parameter: Parameter) -> Any:
        try:
            return resolve(parameter.annotation, self._fn)
        except Exception as error:  # an annotation is code
            raise GraphError(
                f"{self._owner} has an annotation that cannot be read: {error}. "
                "Import or define that name at the top of its module."
            ) from None

    def parameters(
        self, given: Any, example: Mapping[str, Any] | None, entries: Mapping[str, Entry]
    ) -> Parameters:
        """The model's parameters: those `given`, else like `example`, else from the annotations."""
        own = {name: p for name, p in self._named.items() if name in self.shown}
        try:
            if given is not None:
                parameters = explicit_parameters(given, f"{self._owner}'s `parameters`")
            elif example is not None:
                fields = {n: self._like(n, value, entries.get(n)) for n, value in example.items()}
                parameters = declared_parameters(fields)
            else:
                parameters = self._annotated(own, entries)
        except PydanticUserError as error:
            raise GraphError(
                f"{self._owner} has a parameter that JSON cannot supply. Bind it with "
                f"functools.partial, or keep it in the workspace. {str(error).splitlines()[0]}"
            ) from None
        if isinstance(parameters, TypedParameters) and [self._hints[n] for n in own] == [given]:
            self._packed = next(iter(own)), parameters
        else:
            self._match(parameters, own)
        return parameters

    def _annotated(self, own: Mapping[str, Parameter], entries: Mapping[str, Entry]) -> Parameters:
        if self._rest and list(own) == [self._star] and self._hints[str(self._star)] is Any:
            raise GraphError(
                f"{self._owner} takes only *{self._star} and keywords, which tell a model nothing. "
                "If a decorator made it so, give that functools.wraps. Else pass parameters=."
            )
        fields = {name: self._declared(name, self._hints[name], entries.get(name)) for name in own}
        rest = self._hint(self._rest) if self._rest else None
        if get_origin(rest) in _UNPACK:
            fields, rest = schemas.fields_of(get_args(rest)[0], UNSET) | fields, None
        try:
            return declared_parameters(fields, rest)
        except PydanticUserError:
            # One such as `session: Session = None` is of no use to a model, and is not needed.
            for name in own:
                if own[name].default is not Parameter.empty and not _fits_json(name, fields[name]):
                    self.withheld[name] = _value_of(own[name].default)
                    self._bound.add(name)
                    del fields[name], self._named[name]
            return declared_parameters(fields, rest)

    def _like(self, name: str, example: Any, entry: Entry | None) -> Declared:
        is_whole = type(example) is int and self._hints.get(name) is int
        return self._declared(name, int if is_whole else schemas.type_like(example, name), entry)

    def _declared(self, name: str, hint: Any, entry: Entry | None) -> Declared:
        parameter = self._named.get(name)
        default = (
            ... if parameter is None or parameter.default is Parameter.empty else parameter.default
        )
        description = _description(hint, default, entry)
        if name == self._star:
            return list[hint], UNSET, description
        if _value_of(default) is None and hint is not Any:  # as in `author: str = None`
            hint = _or_none(hint)
        if name in self.withheld:
            limits = default.metadata if isinstance(default, FieldInfo) else ()
            hint, default = Annotated[hint, *limits] if limits else hint, UNSET
        return hint, default, description

    def _match(self, parameters: Parameters, own: Mapping[str, Parameter]) -> None:
        names = parameters.passes
        for name in sorted(names - own.keys()):
            if not self._rest or name in self._supplied or name in self._bound:
                raise GraphError(
                    f"{self._owner} describes {name!r}, which its function does not take."
                )
        for name, parameter in own.items():
            if name not in (*names, self._star) and parameter.default is Parameter.empty:
                raise GraphError(
                    f"{self._owner} needs {name!r}. Describe it, or give it a default."
                )

    def bind(self, values: Mapping[str, Any], supplies: Mapping[type, Any]) -> Callable[[], Any]:
        """The function's call on the model's `values` and the agent's `supplies`."""
        if self._packed:
            name, parameters = self._packed
            values = {name: parameters.instance(values)}
        kwargs = {
            name: value
            for name, value in values.items()
            if name in self._named or (self._rest and name not in self._bound)
        }
        kwargs = self.withheld | kwargs
        kwargs |= {name: supplies[kind] for name, kind in self._supplied.items()}
        args = [kwargs.pop(p.name, p.default) for p in self._positional]
        args += kwargs.pop(self._star, ()) if self._star else ()
        return functools.partial(self._fn, *args, **kwargs)


def _value_of(default: Any) -> Any:
    if not isinstance(default, FieldInfo):
        return default
    return ... if default.is_required() or default.default_factory else default.default


def _or_none(hint: Any) -> Any:
    if get_origin(hint) is Annotated:
        inner, *marks = get_args(hint)
        # A validator is written for the type, and must not be given None.
        if all(isinstance(mark, FieldInfo | Doc | str) for mark in marks):
            return Annotated[_or_none(inner), *marks]
    return Optional[hint]  # noqa: UP045 (not every hint has |)


def _description(hint: Any, default: Any, entry: Entry | None) -> str | None:
    """All that the docstring, the annotation and a `Field` say of a parameter."""
    marks = [*(get_args(hint)[1:] if get_origin(hint) is Annotated else ()), default]
    texts = [entry.text if entry else None]
    texts += [mark for mark in marks[:-1] if isinstance(mark, str)]
    texts += [mark.documentation for mark in marks if isinstance(mark, Doc)]
    texts += [mark.description for mark in marks if isinstance(mark, FieldInfo)]
    # The schema has the type, unless there is no annotation or the docstring lists the choices.
    if entry and entry.type and (hint is Any or not {*entry.type}.isdisjoint("{'\"")):
        texts.append(f"Type: {entry.type}")
    return "\n".join(dict.fromkeys(filter(None, texts))) or None


def _fits_json(name: str, field: Declared) -> bool:
    try:
        declared_parameters({name: field})
    except PydanticUserError:
        return False
    return True


def _is_json(value: Any) -> bool:
    """Whether a default can be written down. An iterator could, but only once."""
    try:
        return value is ... or (not isinstance(value, Iterator) and bool(to_json(value)))
    except Exception:
        return False


def _any_text(name: str, value: Any, test: Callable[[str, str], bool]) -> bool:
    if isinstance(value, Mapping):
        return any(_any_text(str(key), item, test) for key, item in value.items())
    if isinstance(value, list | tuple):
        return any(_any_text(name, item, test) for item in value)
    return isinstance(value, str) and bool(value) and test(name, value)


def _is_secret(name: str, text: str) -> bool:
    return redact(text) != text


def _may_be_secret(name: str, text: str) -> bool:
    return names_a_secret(name) or _is_secret(name, text)


def _supplied_kind(hint: Any) -> type | None:
    options = (hint,) if get_origin(hint) in (None, Context) else get_args(hint)
    options = tuple(get_origin(option) or option for option in options)
    return next((kind for kind in _SUPPLIED if any(option is kind for option in options)), None)


def _is_method(fn: Callable[..., Any], every: list[Parameter]) -> bool:
    """Whether `fn` is a method that is not yet bound to an instance or a class."""
    if not (inspect.isfunction(fn) and every):
        return False
    scope, first = fn.__qualname__.rpartition(".")[0], every[0]
    is_receiver = first.name == "self" or (first.name == "cls" and first.annotation is first.empty)
    return is_receiver and bool(scope) and not scope.endswith("<locals>")


class Predicate:
    """A function that says which calls of a tool need approval.

    It gets the arguments that it names. It gets the deps in a parameter that is annotated
    `Deps[...]`, or has the name that the tool has for them.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        tool: str,
        arguments: Collection[str] | None,
        signature: Signature,
    ) -> None:
        self._fn = fn
        self._defaults = {n: v for n, v in signature.withheld.items() if n in signature.shown}
        every = inspect.signature(fn).parameters.values()
        named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in every)
        self._names = {p.name for p in named}
        self.deps_names = {
            p.name
            for p in named
            if p.name in signature.deps_types or FromDeps in get_args(resolve(p.annotation, fn))
        }
        for p in named:
            is_known = p.name in self.deps_names or arguments is None or p.name in arguments
            if not is_known and p.default is p.empty:
                raise GraphError(
                    f"The approval predicate of the tool {tool!r} takes {p.name!r}, which is not one of "
                    f"its arguments ({', '.join(sorted(arguments or ()))}). "
                    "Name one, or annotate it as Deps[...]."
                )

    def bind(self, values: Mapping[str, Any], deps: Any) -> Callable[[], Any]:
        """The predicate's call on validated arguments, ready to be made."""
        values = {**self._defaults, **values}
        given = {name: v for name, v in values.items() if self._takes_all or name in self._names}
        return functools.partial(self._fn, **given | dict.fromkeys(self.deps_names, deps))

"""An exception as data, and back again without importing anything."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from math import isfinite
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

from pydantic_core import PydanticCustomError, ValidationError

from agentgraph.support.secrets import known_secrets, names_a_secret, redact
from agentgraph.support.text import encodable, shorten

_LONGEST_TEXT = 20_000
_MOST_PARTS = 100
_BUILT_IN = (
    "errno",
    "strerror",
    "filename",
    "filename2",
    "reason",
    "encoding",
    "start",
    "end",
    "name",
    "title",
)


@dataclass(frozen=True, slots=True)
class Failure:
    """An exception's classes, most specific first, and those of its contents that are plain.

    `parts` are the members of a group, or the problems in a pydantic `ValidationError`.
    """

    classes: tuple[str, ...]
    message: str
    args: tuple[Any, ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    parts: tuple["Failure", ...] = ()

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """`error`, with known keys taken out."""
        secrets = known_secrets()

        def clean(value: Any) -> Any:
            if isinstance(value, str):
                return shorten(encodable(redact(value, secrets)), _LONGEST_TEXT)
            return value

        message = clean(_message(error))
        attributes = {
            name: getattr(error, name) for name in _BUILT_IN if _has_built_in(error, name)
        } | vars(error)
        return cls(
            tuple(_path(base) for base in type(error).__mro__ if issubclass(base, BaseException)),
            message,
            tuple(map(clean, error.args)) if all(map(_is_plain, error.args)) else (message,),
            {
                name: clean(value)
                for name, value in attributes.items()
                if _is_plain(value) and not name.startswith("_") and not _is_secret(name, value)
            },
            tuple(islice(cls._parts_of(error), _MOST_PARTS)),
        )

    @classmethod
    def _parts_of(cls, error: BaseException) -> Iterator["Failure"]:
        if isinstance(error, BaseExceptionGroup):
            yield from map(cls.of, error.exceptions)
        elif isinstance(error, ValidationError):
            for problem in error.errors():
                yield cls((problem["type"],), encodable(redact(problem["msg"])), problem["loc"])

    @property
    def name(self) -> str:
        """The name of the exception's class."""
        return self.classes[0].rpartition(".")[2] if self.classes else "Exception"

    def __str__(self) -> str:
        return f"{self.name}: {self.message}" if self.message else self.name

    def rebuild(self) -> Exception:
        """An exception of the nearest class that is loaded, with the same message."""
        loaded = {_path(cls): cls for cls in _family(Exception)}
        for path in self.classes:
            # Classes written in C may refuse to be made or subclassed this way.
            with suppress(LookupError, TypeError, ValueError, AttributeError):
                error = self._fill(loaded[path])
                if _message(error) == self.message or isinstance(error, ValidationError):
                    return error
                members = {"__str__": lambda _: self.message, "__module__": type(error).__module__}
                stand_in = type(type(error).__name__, (type(error),), members)
                stand_in.__qualname__ = type(error).__qualname__
                return self._fill(stand_in)
        return Exception(self.message)

    def _fill(self, cls: type[Exception]) -> Exception:
        if cls is ValidationError:
            problems: list[Any] = [
                {"type": PydanticCustomError(p.classes[0], p.message), "loc": p.args, "input": None}
                for p in self.parts
            ]
            return ValidationError.from_exception_data(self.attributes["title"], problems)
        if issubclass(cls, ExceptionGroup):
            members = [part.rebuild() for part in self.parts]
            return ExceptionGroup.__new__(cls, self.message.rpartition(" (")[0], members)
        error = cls.__new__(cls)
        error.args = self.args
        for name, value in self.attributes.items():
            if not name.startswith("_"):
                object.__setattr__(error, name, value)
        return error


def _is_secret(name: str, value: Any) -> bool:
    """A flag such as `needs_auth` is none, and a resumed node may read it."""
    return names_a_secret(name) and not isinstance(value, bool | None)


def _has_built_in(error: BaseException, name: str) -> bool:
    """Whether `error` has a value in this slot of a class written in C, which `vars` does not show."""
    slot = getattr(type(error), name, None)
    return (
        isinstance(slot, MemberDescriptorType | GetSetDescriptorType)
        and getattr(error, name, None) is not None
    )


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return type(error).__name__


def _path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _family(cls: type[Exception]) -> Iterator[type[Exception]]:
    yield cls
    for subclass in cls.__subclasses__():
        if _path(subclass) != _path(cls):  # a stand-in
            yield from _family(subclass)


def _is_plain(value: Any) -> bool:
    return (
        value is None
        or type(value) in (str, int, bool)
        or (type(value) is float and isfinite(value))
    )

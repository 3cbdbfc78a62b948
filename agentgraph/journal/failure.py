"""An exception as data, and back again without importing anything."""

import ast
import linecache
import os
import re
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache, lru_cache, partial
from math import isfinite
from traceback import walk_tb
from types import FrameType, GetSetDescriptorType, MemberDescriptorType, NoneType
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic_core import PydanticCustomError, ValidationError

from agentgraph.errors import StateError
from agentgraph.journal.usage import stored_unless
from agentgraph.support.secrets import MASK, known_secrets, names_a_secret, redact
from agentgraph.support.text import encodable, shorten

_OUTERMOST, _INNERMOST = 10, 40
_LONGEST_LINE = 300
_OWN_MODULE = re.compile(r"agentgraph\.(?!graphs\b)")
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
# Such as password="…" or "Authorization": "…", written into the source.
_NAMED_TEXT = re.compile(
    r"""(\b[\w-]+)(["'\]]*\s*(?::\s*\w+\s*=|[:=]=?)\s*\w{0,2}(["']))(.*?)(?=\3|$)"""
)
_URL_PASSWORD = re.compile(r"(://[^\s:/@]*:)[^\s/@]+(?=@)")


@dataclass(frozen=True, slots=True)
class Frame:
    """One line of a traceback. One that `is_library` is in Python itself or an installed package."""

    file: str
    line: int
    function: str
    code: str
    is_library: bool


def frames_of(error: BaseException, secrets: list[str]) -> tuple[Frame, ...]:
    """The traceback, outermost first. Of agentgraph's own frames, only one that raised is kept."""
    walked = list(walk_tb(error.__traceback__))
    kept = [place for place in walked[:-1] if not _is_own(place[0])] + walked[-1:]
    del kept[_OUTERMOST:-_INNERMOST]
    return tuple(_frame(frame, line or 0, secrets) for frame, line in kept)


def _is_own(frame: FrameType) -> bool:
    return bool(_OWN_MODULE.match(str(frame.f_globals.get("__name__"))))


def _frame(frame: FrameType, line: int, secrets: list[str]) -> Frame:
    path, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
    code = redact(linecache.getline(path, line).strip(), secrets)
    return _cleaned(path, module, line, frame.f_code.co_name, code)


@lru_cache(maxsize=1024)
def _cleaned(path: str, module: str, line: int, function: str, code: str) -> Frame:
    file = _INSTALLED.sub("", path).removeprefix(_standard_library())
    is_library = file != path or path.startswith("<frozen")
    if module.startswith("agentgraph."):
        file, is_library = f"{module.replace('.', '/')}.py", bool(_OWN_MODULE.match(module))
    file = file.replace(_home(), f"~{os.sep}", 1) if file.startswith(_home()) else file
    code = _URL_PASSWORD.sub(rf"\1{MASK}", shorten(code, _LONGEST_LINE))
    code = _NAMED_TEXT.sub(lambda m: m[1] + m[2] + MASK if names_a_secret(m[1]) else m[0], code)
    return Frame(encodable(file), line, function, encodable(code), is_library)


@cache
def _home() -> str:
    """Left out, so that a run that is passed on does not name its user."""
    return os.path.expanduser("~") + os.sep  # noqa: PTH111 (which never raises)


@cache
def _standard_library() -> str:
    return sysconfig.get_path("stdlib") + os.sep


_LONGEST_TEXT = 20_000
_LONGEST_VALUE = 1_000_000
_MOST_PARTS = 100
_MOST_CAUSES = 16
_DEEPEST = 20
# Fewer names than elsewhere, since a resumed node may need a `page_token` or a `prior_auth`.
_CREDENTIAL = re.compile(
    r"((api|access|private).?key|secret(.?key)?|passw(or)?d|passphrase|authorization|credentials?"
    r"|cookies?|(^_?|(access|refresh|auth|api|bearer|session|id).?)token|^_?auth)$",
    re.I,
)
_BRACKETS: dict[type, str] = {list: "[{}]", tuple: "({})", set: "{{{}}}"}
_WRITTEN_AS_CALLS = (Decimal, UUID, date, datetime, time, timedelta)
_READERS: dict[str, Callable[..., Any]] = {
    **{cls.__name__: cls for cls in (Decimal, UUID, timedelta, set)},
    **{cls.__name__: cls.fromisoformat for cls in (date, datetime, time)},
    "zoned": lambda text, zone: datetime.fromisoformat(text).astimezone(ZoneInfo(zone)),
}
_ARGS = vars(BaseException)["args"]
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
    """An exception's classes, most specific first, and its contents.

    `attributes` has those that are JSON, `literals` those that Python can write out, such as bytes
    or a `Decimal`, and `lost` the names of the rest. `parts` are the members of a group, or the
    problems in a pydantic `ValidationError`. `frames` is the traceback. `unknown` is how format 2
    marked a doubt that the classes did not show.
    """

    classes: tuple[str, ...]
    message: str
    args: tuple[Any, ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    parts: tuple["Failure", ...] = ()
    literals: dict[str, str] = field(default_factory=dict)
    lost: tuple[str, ...] = ()
    cause: "Failure | None" = field(default=None, compare=False)
    unknown: bool = field(default=False, compare=False, repr=False, metadata=stored_unless(False))
    frames: tuple[Frame, ...] = field(default=(), compare=False, repr=False)

    @classmethod
    def of(cls, error: BaseException, outside: BaseException | None = None) -> "Failure":
        """`error` and its causes, with keys taken out. The chain ends before `outside`."""
        return _failure(error, known_secrets(error=error), {id(outside)})

    @property
    def name(self) -> str:
        """The name of the exception's class."""
        return self.classes[0].rpartition(".")[2] if self.classes else "Exception"

    @property
    def members(self) -> tuple["Failure", ...]:
        """The exceptions in it, if it is a group."""
        return self.parts if "builtins.BaseExceptionGroup" in self.classes else ()

    def __str__(self) -> str:
        return f"{self.name}: {self.message}" if self.message else self.name

    def rebuild(self) -> Exception:
        """An exception of the nearest class that is loaded. Reading what it `lost` is an error."""
        loaded = {_path(cls): cls for cls in _family(Exception)}
        for path in self.classes:
            # Classes written in C may refuse to be made or subclassed this way.
            with suppress(LookupError, TypeError, ValueError, AttributeError):
                error = self._fill(loaded[path])
                if isinstance(error, ValidationError) or (
                    _message(error) == self.message and not self.lost
                ):
                    return error
                return self._fill(self._stand_in(type(error)))
        return Exception(self.message)

    def _stand_in(self, cls: type[Exception]) -> type[Exception]:
        members = {name: _Lost(self.name, name) for name in self.lost} | {
            "__str__": lambda _: self.message,
            "__module__": cls.__module__,
            "__qualname__": cls.__qualname__,
            "__failure__": self,
        }
        return type(cls.__name__, (cls,), members)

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
        values = {"args": self.args, **deepcopy(self.attributes)}
        for name, text in self.literals.items():
            with suppress(SyntaxError, RecursionError, ArithmeticError):
                values[name] = ast.literal_eval(_Constructors().visit(ast.parse(text, mode="eval")))
        for name, value in values.items():
            if not name.startswith("__"):
                (_ARGS.__set__ if name == "args" else partial(_set, name))(error, value)
        if self.cause:
            _set("__cause__", error, self.cause.rebuild())
        return error


class _Constructors(ast.NodeTransformer):
    """Evaluates the calls that `_source` writes, and no others."""

    def visit_Call(self, node: ast.Call) -> ast.Constant:
        return ast.Constant(_READERS[ast.unparse(node.func)](*map(ast.literal_eval, node.args)))


class _Lost:
    """An attribute that the journal could not keep. A resumed node must not take it for absent."""

    def __init__(self, owner: str, name: str) -> None:
        self._where = f"{owner}.{name}"

    def __get__(self, error: object, owner: type | None = None) -> Any:
        if error is None:
            return self
        raise StateError(
            f"{self._where} is a live object or a secret, so it did not come back from the journal. "
            "Catch the error inside the effect and return what the node needs, or raise an error "
            "with that as a plain attribute."
        )


def _set(name: str, error: BaseException, value: Any) -> None:
    object.__setattr__(error, name, value)


def _failure(error: BaseException, secrets: list[str], seen: set[int]) -> Failure:
    if isinstance(rebuilt_from := getattr(type(error), "__failure__", None), Failure):
        return rebuilt_from
    seen.add(id(error))

    def clean(text: str) -> str:
        return shorten(encodable(redact(text, secrets)), _LONGEST_TEXT)

    message, args = clean(_message(error)), _ARGS.__get__(error)
    contents = {name: getattr(error, name) for name in _slots(error)} | vars(error)
    if not (plain_args := all(map(_is_plain, args))) and not isinstance(error, BaseExceptionGroup):
        contents["args"] = args
    attributes, literals, lost = {}, {}, []
    for name, value in contents.items():
        if name.startswith("__") or name == "run":  # the engine sets that one anew
            continue
        if (text := _literal(name, value, secrets)) is None:
            lost.append(name)
        elif _is_json(value):
            attributes[name] = deepcopy(value)
        else:
            literals[name] = text
    cause = error.__cause__ if error.__suppress_context__ else error.__context__
    parts: list[Failure] = []
    if isinstance(error, BaseExceptionGroup):
        parts = [_failure(part, secrets, set(seen)) for part in error.exceptions[:_MOST_PARTS]]
    elif isinstance(error, ValidationError):
        problems = error.errors()[:_MOST_PARTS]
        parts = [Failure((p["type"],), clean(p["msg"]), p["loc"]) for p in problems]
    is_linked = cause is not None and id(cause) not in seen and len(seen) < _MOST_CAUSES
    return Failure(
        tuple(_path(base) for base in type(error).__mro__ if issubclass(base, BaseException)),
        message,
        tuple(clean(a) if type(a) is str else a for a in args) if plain_args else (message,),
        attributes,
        tuple(parts),
        literals,
        tuple(lost),
        _failure(cause, secrets, seen) if cause is not None and is_linked else None,
        frames=frames_of(error, secrets),
    )


def _literal(name: str, value: Any, secrets: list[str]) -> str | None:
    """`value` as Python source, if it reads back exactly and holds no secret."""
    if not _is_literal(name, value, _DEEPEST):
        return None
    text = _source(value)
    return (
        text
        if len(text) <= _LONGEST_VALUE and redact(repr(value), secrets) == repr(value)
        else None
    )


def _source(value: Any) -> str:
    cls = type(value)
    if cls is dict:
        return f"{{{', '.join(f'{_source(k)}: {_source(v)}' for k, v in value.items())}}}"
    if cls in _BRACKETS and value:
        return _BRACKETS[cls].format("".join(f"{_source(item)}, " for item in value))
    if cls is timedelta:
        return f"timedelta({value.days}, {value.seconds}, {value.microseconds})"
    if cls is datetime and isinstance(value.tzinfo, ZoneInfo) and value.tzinfo.key:
        return f"zoned({str(value)!a}, {value.tzinfo.key!a})"
    return f"{cls.__name__}({str(value)!a})" if cls in _WRITTEN_AS_CALLS else ascii(value)


def _is_literal(name: object, value: Any, depth: int) -> bool:
    if type(value) not in (bool, NoneType) and _CREDENTIAL.search(str(name)):
        return False
    if _is_plain(value) or type(value) in (bytes, *_WRITTEN_AS_CALLS):
        return True
    if type(value) not in (list, tuple, set, dict) or not depth:
        return False
    if type(value) is dict:
        return all(_is_literal("", k, 1) and _is_literal(k, v, depth - 1) for k, v in value.items())
    return all(_is_literal("", item, depth - 1) for item in value)


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(key) and _is_json(v) for key, v in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    return _is_plain(value) and (type(value) is not str or encodable(value) == value)


def _slots(error: BaseException) -> Iterator[str]:
    """The attributes that `vars` does not show."""
    declared = (name for cls in type(error).__mro__ for name in vars(cls).get("__slots__", ()))
    return (name for name in (*_BUILT_IN, *declared) if _has_built_in(error, name))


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

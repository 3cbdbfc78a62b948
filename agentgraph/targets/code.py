"""From a name such as `quadratic`, `file.py:name` or `module:name` to a graph or an agent."""

from __future__ import annotations

import inspect
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module, invalidate_caches
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple
from zlib import crc32

from agentgraph import AgentGraphError, Graph

if TYPE_CHECKING:
    from agentgraph.agent import Agent

_BUNDLED = "agentgraph.graphs"


class TargetError(AgentGraphError):
    """A target names no graph or agent, or cannot be used as asked."""


class Code(NamedTuple):
    """A graph or an agent, a name for it with no relative path, and its module's `DEFAULT_INPUT`."""

    subject: Graph[Any, Any] | Agent
    name: str
    default_input: Any


def bundled_names() -> list[str]:
    """The examples that run by name."""
    return sorted(module.name for module in pkgutil.iter_modules(import_module(_BUNDLED).__path__))


def load_code(target: str, folder: Path) -> Code:
    """Import `target` as seen from `folder`. What the user's code raises passes through."""
    if target in bundled_names():
        module = import_module(f"{_BUNDLED}.{target}")
        subject = getattr(module, "agent", None) or module.graph
        return Code(subject, target, getattr(module, "DEFAULT_INPUT", None))
    if not is_target(target):
        raise TargetError(
            f"There is no target {target!r}. Use file.py:name, module:name, "
            f"or one of {', '.join(bundled_names())}."
        )
    source, name = _split(target)
    with _refusing_exit(target):
        module, absolute = _module(source, folder)
        name = name or _only_subject(module, source)
        subject = _subject(module, source, name)
    return Code(subject, f"{absolute}:{name}", getattr(module, "DEFAULT_INPUT", None))


def load_value(target: str, folder: Path) -> Any:
    """Whatever `file.py:name` or `module:name` stands for, as it is. None if there is no such name."""
    source, name = _split(target)
    with _refusing_exit(target):
        return (
            getattr(_module(source, folder)[0], name, None) if name and is_target(target) else None
        )


def is_target(text: str) -> bool:
    """Whether `text` has the form of a target. Nothing is imported to tell."""
    source, name = _split(text)
    is_member = all(part.isidentifier() for part in [*source.split("."), name])
    return source.endswith(".py") or is_member or text in bundled_names()


def _split(target: str) -> tuple[str, str]:
    source, _, name = target.rpartition(":")
    return (source, name) if source and not target.endswith(".py") else (target, "")


@contextmanager
def _refusing_exit(target: str) -> Iterator[None]:
    try:
        yield
    except SystemExit:
        raise TargetError(
            f'{target} exits as it is loaded. Put its script part under if __name__ == "__main__".'
        ) from None


def _module(source: str, folder: Path) -> tuple[ModuleType, str]:
    """A file's or a name's module, and a name for it with no relative path."""
    if not source.endswith(".py"):
        return _import(source, folder), source
    path = (folder / Path(source).expanduser()).resolve()
    return _import_file(path), str(path)


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    invalidate_caches()


def _import(name: str, folder: Path) -> ModuleType:
    _search_first(folder)
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and something that it imports is not
        raise TargetError(
            f"There is no module {name!r} in {folder} or installed. For a file, write file.py:name."
        ) from None


def _import_file(path: Path) -> ModuleType:
    """The file's module. As with `import`, its package comes first, and it runs only once."""
    if not path.is_file():
        raise TargetError(f"There is no file {path}. Check the path.")
    name = _module_name(path)
    if package := name.rpartition(".")[0]:
        import_module(package)
    if name not in sys.modules:
        spec = spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = module_from_spec(spec)
        try:
            # Not the spec's loader, whose cache misses an edit made within the same second.
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _module_name(path: Path) -> str:
    """The name that the file's siblings import it by, unless another module has that name."""
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    _search_first(root)
    _search_first(path.parent)
    top = find_spec(parts[0]) if parts[0].isidentifier() and parts[0] != "__main__" else None
    if top and top.origin and Path(top.origin) in (path, root / parts[0] / "__init__.py"):
        return ".".join(parts)
    return f"target_{crc32(bytes(path)):08x}"


def _is_subject(value: object) -> bool:
    if isinstance(value, Graph):
        return True
    from agentgraph.agent import Agent

    return isinstance(value, Agent)


def _subject_names(module: ModuleType) -> list[str]:
    """One name for each graph and agent in a module."""
    found = {id(value): name for name, value in vars(module).items() if _is_subject(value)}
    return list(found.values())


def _only_subject(module: ModuleType, source: str) -> str:
    names = _subject_names(module)
    if not names:
        raise TargetError(
            f"{source} has no Graph or Agent at its top level. Assign one to a name, "
            f"or name a function that returns one: {source}:FUNCTION."
        )
    # A child that another subject declares is not what the file is for.
    plans = {name: getattr(module, name).plan for name in names}
    rows = [row for plan in plans.values() for row in plan.nodes.values()]
    children = {id(child.plan) for row in rows for child in row.options.calls}
    names = [name for name in names if id(plans[name]) not in children]
    if len(names) > 1:
        raise TargetError(f"{source} has {', '.join(names)}. Name one, as in {source}:{names[-1]}.")
    return names[0]


def _subject(module: ModuleType, source: str, name: str) -> Any:
    if not hasattr(module, name):
        names = ", ".join(_subject_names(module))
        advice = f"Use one of: {names}" if names else "Name a Graph, an Agent or a function"
        raise TargetError(f"{source} has no {name!r}. {advice}.")
    value, verb = getattr(module, name), "is"
    if _is_subject(held := getattr(value, "subject", None)):  # a `Served`
        return held
    if callable(value) and not inspect.isclass(value):
        if _needs_arguments(value) or inspect.iscoroutinefunction(value):
            raise TargetError(
                f"{source}:{name} cannot be called to get a Graph or Agent. "
                "Name a plain function without arguments."
            )
        value, verb = value(), "returned"
    if not _is_subject(value):
        raise TargetError(
            f"{source}:{name} {verb} a value of type {type(value).__name__}. "
            "Name a Graph, an Agent, or a function that returns one."
        )
    return value


def _needs_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False

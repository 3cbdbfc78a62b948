"""Loading a graph or an agent by name."""

from __future__ import annotations

import copy
import inspect
import json
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partialmethod
from importlib import import_module, invalidate_caches
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple
from zlib import crc32

from agentgraph import AgentGraphError, Graph, Run, Store
from agentgraph.journal.events import Event, Listener
from agentgraph.stores.base import RunInfo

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


ASKED_FOR = "--model names it"
"""The `model_reason` of a model that the caller named."""
OWN_MODEL = "code"
"""In the place of a model string: the model that the agent's code names."""


@dataclass(frozen=True)
class Origin:
    """Where a run's code is, the folder that it ran in, and its model.

    `model` is what "auto" stands for anywhere in that code. The target's own agent uses it too,
    unless it `keeps_model`. `identity` says what that agent then really talked to. `mcp` is the
    path of a config whose servers add to the agent's tools.
    """

    code: str
    folder: str
    model: str
    keeps_model: bool = False
    identity: str | None = None
    mcp: str | None = None

    @property
    def model_option(self) -> str:
        """What to give `--model` for the same model again."""
        return OWN_MODEL if self.keeps_model else self.model

    @classmethod
    def of(cls, info: RunInfo) -> Origin | None:
        """A run's origin. One that was imported, or started from Python, has none."""
        try:
            return cls(**json.loads(info.target or ""))
        except (ValueError, TypeError):
            return None


@dataclass
class Target:
    """A graph or an agent, ready to run. `model_reason` says why it has its model."""

    subject: Graph[Any, Any] | Agent
    origin: Origin
    default_input: Any
    model_reason: str
    _is_connected: bool = field(default=False, compare=False)

    @property
    def name(self) -> str:
        """The graph name that its runs are listed under."""
        return self.subject.plan.shape.name

    @property
    def agent(self) -> Agent | None:
        """The subject if it is an agent: a copy that only this target uses."""
        return None if isinstance(self.subject, Graph) else self.subject

    def with_mcp(self, config: str | None, folder: Path | None = None) -> Target:
        """This target with the servers in `config`, if there is one, as seen from `folder` or here."""
        if config is None:
            return self
        if self.agent is None:
            raise TargetError(f"{self.name} is a graph, and --mcp gives tools to an agent.")
        path = (folder or Path.cwd()) / Path(config).expanduser()
        return replace(self, origin=replace(self.origin, mcp=str(path)))

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Within this, the agent has the tools of its MCP config. Each verb connects if need be."""
        if self._is_connected or not (agent := self.agent) or self.origin.mcp is None:
            yield
            return
        from agentgraph.tools import MCPServers

        own = agent.tools
        with MCPServers(self.origin.mcp) as servers:
            agent.tools, self._is_connected = [*own, *servers.tools], True
            try:
                yield
            finally:
                agent.tools, self._is_connected = own, False

    def _advance(
        self,
        verb: str,
        /,
        *args: Any,
        store: Store,
        max_steps: int | None = None,
        on_event: Listener | None = None,
        **options: Any,
    ) -> Run[Any]:
        is_signed = False

        def listen(event: Event) -> None:
            nonlocal is_signed
            if not is_signed:  # at once, so that a run that is killed can be recovered
                self.sign(event.run_id, store)
                is_signed = True
            if on_event:
                on_event(event)

        return self._call(verb, store, *args, on_event=listen, **self.limit(max_steps), **options)

    # The subject's own verbs, which take `store` for an agent too, and sign the run.
    run = partialmethod(_advance, "run")
    resume = partialmethod(_advance, "resume")
    send = partialmethod(_advance, "send")
    wait = partialmethod(_advance, "wait")
    recover = partialmethod(_advance, "recover")
    fork = partialmethod(_advance, "fork")

    def load(self, id: str, *, store: Store) -> Run[Any]:
        """A stored run with its typed state. `DriftError` if this code could not go on with it."""
        return self._call("load", store, id)

    def limit(self, max_steps: int | None) -> dict[str, int]:
        """`max_steps` as an option of the subject's verbs."""
        if max_steps is None:
            return {}
        if self.agent:
            raise TargetError("--max-steps is for graphs. An agent's limit is its max_iterations.")
        return {"max_steps": max_steps}

    def replay(self, run: Run[Any]) -> Run[Any]:
        """Run this code on a run's recorded effects and answers."""
        with self.connected(), _auto_means(self.origin.model):
            return self.subject.replay(run)

    def sign(self, id: str, store: Store) -> None:
        """Note in the store that this is the run's code."""
        store.backend.set_target(id, json.dumps(asdict(self.origin)))

    def _call(self, verb: str, store: Store, /, *args: Any, **options: Any) -> Run[Any]:
        with self.connected(), _auto_means(self.origin.model):
            run: Run[Any] = getattr(self.subject, verb)(*args, store=store, **options)
        return run


def load_target(target: str, model: str | None = None, folder: Path | None = None) -> Target:
    """Load a bundled name, `file.py`, `file.py:name` or `module:name`, as seen from `folder` or here.

    An agent gets `model`, else `AGENTGRAPH_MODEL`, else the model that its code names, else OpenAI
    if there is a key, else the embedded one.
    """
    return _load_choosing(target, folder.resolve() if folder else Path.cwd(), model)


def target_of(info: RunInfo, target: str | None = None, model: str | None = None) -> Target:
    """The code and the model that a stored run began with, unless `target` or `model` names others.

    The code's relative paths are meant for `origin.folder`. Changing to it is left to the caller.
    """
    origin = Origin.of(info)
    if origin is None:
        if target is None:
            how = "belongs to workers" if info.scheduled else "was imported or started from Python"
            raise TargetError(
                f"Run {info.id} {how}, so its code is not on record. Name the code with --target."
            )
        return load_target(target, model)
    if target is not None:
        origin = replace(origin, code=target, folder=str(Path.cwd()), mcp=None)
    if model is not None:
        return _load_choosing(origin.code, Path(origin.folder), model).with_mcp(origin.mcp)
    loaded = _load(origin, "the run began with it")
    if origin.identity and loaded.origin.identity not in (None, origin.identity):
        raise TargetError(
            f"Run {info.id} began with {origin.identity}, and would go on with "
            f"{loaded.origin.identity}. Undo that change, or accept it with --model {origin.model_option}."
        )
    return loaded


def _load_choosing(code: str, folder: Path, asked: str | None) -> Target:
    from agentgraph.models import configured_model, default_model, resolve_model

    if asked is None or asked in ("auto", OWN_MODEL):
        model, reason = default_model()
        keeps_model = asked == OWN_MODEL or (asked is None and configured_model() in (None, "auto"))
    else:
        resolve_model(asked)  # a graph would notice a bad name late, or never
        model, reason, keeps_model = asked, ASKED_FOR, False
    target = _load(Origin(code, str(folder), model, keeps_model), reason)
    if target.origin.keeps_model:
        return replace(target, model_reason="the agent's code names it")
    return target


def _load(origin: Origin, reason: str) -> Target:
    with _auto_means(origin.model):
        subject, code, default_input = load_code(origin.code, Path(origin.folder))
    if isinstance(subject, Graph):
        origin = replace(origin, code=code, keeps_model=False, identity=None)
        return Target(subject, origin, default_input, reason)
    agent = copy.copy(subject)
    keeps_model = origin.keeps_model and not agent.chooses_model
    if not keeps_model:
        agent.model = origin.model
    origin = replace(origin, code=code, keeps_model=keeps_model, identity=_identity(agent.model))
    return Target(agent, origin, default_input, reason)


def _identity(model: object) -> str:
    """A model's class, name and host: what must not change unasked in the middle of a run."""
    name, host = getattr(model, "name", ""), getattr(model, "host", "")
    return f"{type(model).__name__}({name})" + (f" at {host}" if host else "")


@contextmanager
def _auto_means(model: str) -> Iterator[None]:
    from agentgraph.models.resolve import settled_auto

    token = settled_auto.set(model)
    try:
        yield
    finally:
        settled_auto.reset(token)

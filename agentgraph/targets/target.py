"""Loading a graph or an agent by a name such as `quadratic`, `file.py:name` or `module:name`.

`load_code` only imports it. `load_target` also chooses its model, and gives a `Target`. A target
stores its `Origin` with each run that it advances, so that `target_of` can load the same code on
the same model later. An origin is no part of the journal, so an imported run never names code.
"""

from __future__ import annotations

import copy
import inspect
import json
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from dataclasses import asdict, dataclass, field, replace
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
ASKED_FOR = "--model names it"
"""The `model_reason` of a model that the caller named."""
OWN_MODEL = "code"
"""In the place of a model string: the model that the agent's code names."""


class TargetError(AgentGraphError):
    """A target names no graph or agent, or cannot be used as asked."""


class NoCodeError(TargetError):
    """A run has no code on record, and the user has named none."""

    @classmethod
    def of(cls, info: RunInfo, advice: str = "") -> NoCodeError:
        """The error for this run."""
        how = "belongs to workers" if info.scheduled else "was imported or started from Python"
        return cls(f"Run {info.id} {how}, so its code is not on record. {advice}".rstrip())


class Code(NamedTuple):
    """A graph or an agent, a `name` that finds it from any folder, and its `DEFAULT_INPUT`."""

    subject: Graph[Any, Any] | Agent
    name: str
    default_input: Any


@dataclass(frozen=True)
class Origin:
    """Where a run's code is, the folder that it ran in, and its model.

    Attributes:
        model: What "auto" stands for anywhere in that code.
        keeps_model: Whether the target's agent uses the model in its code, rather than `model`.
        identity: The class, name and host of the model that the agent did use.
        mcp: The path of a config whose servers add to the agent's tools.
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
    """A graph or an agent with its model and its MCP servers. `model_reason` says why that model."""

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
        """The subject if it is an agent. It is a copy, so changing it leaves the module's alone."""
        return None if isinstance(self.subject, Graph) else self.subject

    def with_mcp(self, config: str | None, folder: Path | None = None) -> Target:
        """This target with the MCP servers of `config`, a path from `folder` or from here."""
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

    def run(
        self,
        given: Any,
        *,
        store: Store,
        max_steps: int | None = None,
        on_event: Listener | None = None,
        **options: Any,
    ) -> Run[Any]:
        """Start a run on a graph's state or an agent's query."""
        options |= self.step_limit(max_steps)
        with self._ready():
            listener = self._recording_origin(store, on_event)
            return self.subject.run(given, store=store, on_event=listener, **options)

    def advance(
        self,
        verb: Callable[..., Run[Any]],
        run: Run[Any],
        /,
        *args: Any,
        on_event: Listener,
        **options: Any,
    ) -> Run[Any]:
        """Call one of the subject's verbs, such as `subject.resume`, on a stored run."""
        with self._ready():
            listener = self._recording_origin(run.store, on_event)
            return verb(run.id, *args, store=run.store, on_event=listener, **options)

    def load(self, id: str, *, store: Store) -> Run[Any]:
        """A stored run with its typed state. `DriftError` if this code could not go on with it."""
        with self._ready():
            return self.subject.load(id, store=store)

    def replay(self, run: Run[Any]) -> Run[Any]:
        """Run this code on a run's recorded effects and answers."""
        with self._ready():
            return self.subject.replay(run)

    def step_limit(self, max_steps: int | None) -> dict[str, int]:
        """`max_steps` as a keyword argument for the subject's verbs, if it is given."""
        if max_steps is None:
            return {}
        if self.agent:
            raise TargetError("--max-steps is for graphs. An agent's limit is its max_iterations.")
        return {"max_steps": max_steps}

    def record_origin(self, id: str, store: Store) -> None:
        """Note in the store that this is the run's code."""
        store.backend.set_target(id, json.dumps(asdict(self.origin)))

    def _recording_origin(self, store: Store, on_event: Listener | None) -> Listener:
        """A listener that records the origin at the first event, so a killed run has it too."""
        is_recorded = False

        def listen(event: Event) -> None:
            nonlocal is_recorded
            if not is_recorded:
                self.record_origin(event.run_id, store)
                is_recorded = True
            if on_event:
                on_event(event)

        return listen

    @contextmanager
    def _ready(self) -> Iterator[None]:
        with self.connected(), _auto_means(self.origin.model):
            yield


def load_target(target: str, model: str | None = None, folder: Path | None = None) -> Target:
    """Load a bundled name, `file.py`, `file.py:name` or `module:name`, as seen from `folder` or here.

    An agent gets `model`, else `AGENTGRAPH_MODEL`, else the model that its code names, else OpenAI
    if there is a key, else the embedded one.
    """
    return _load_on_model(target, folder.resolve() if folder else Path.cwd(), model)


@contextmanager
def target_in_its_folder(
    info: RunInfo, target: str | None = None, model: str | None = None
) -> Iterator[Target]:
    """`target_of`, with the run's own folder as the working folder, unless `target` is given."""
    origin = Origin.of(info)
    folder = Path(origin.folder) if origin and target is None else Path.cwd()
    if not folder.is_dir():
        raise TargetError(
            f"Run {info.id} began in {folder}, which is gone. Name its code with --target."
        )
    with chdir(folder):
        yield target_of(info, target, model)


def target_of(info: RunInfo, target: str | None = None, model: str | None = None) -> Target:
    """The code and the model that a stored run began with, unless `target` or `model` names others.

    This runs code that the store names, so never call it only to show a run.
    """
    origin = Origin.of(info)
    if origin is None:
        if target is None:
            raise NoCodeError.of(info, "Name the code with --target.")
        return load_target(target, model)
    if target is not None:
        origin = replace(origin, code=target, folder=str(Path.cwd()), mcp=None)
    if model is not None:
        return _load_on_model(origin.code, Path(origin.folder), model).with_mcp(origin.mcp)
    loaded = _load(origin, "the run began with it")
    if origin.identity and loaded.origin.identity not in (None, origin.identity):
        raise TargetError(
            f"Run {info.id} began with {origin.identity}, and would go on with "
            f"{loaded.origin.identity}. Undo that change, or accept it with --model {origin.model_option}."
        )
    return loaded


def _load_on_model(code: str, folder: Path, asked: str | None) -> Target:
    """Load code on the model that the user `asked` for, or else on the default one."""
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
    """A model's class, name and host, to notice if one changes in the middle of a run."""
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
    """The value of `file.py:name` or `module:name`, of any type. None if there is no such name."""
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
    """Import a file or a module. Gives it, and its absolute path or its module name."""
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

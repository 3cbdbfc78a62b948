"""A graph or an agent that was loaded by name, with one set of verbs for both kinds.

Each run that a `Target` advances gets an `Origin` in its store, from which `target_of` loads the
same code on the same model later. An origin is no part of the journal, so no import brings one.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partialmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentgraph import Graph, Run, Store
from agentgraph.journal.events import Event, Listener
from agentgraph.stores.base import RunInfo
from agentgraph.targets.code import TargetError, load_code

if TYPE_CHECKING:
    from agentgraph.agent import Agent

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

"""The deps of a child under test. Those that it is bound to may be real, so it never gets them."""

from dataclasses import dataclass
from types import NoneType
from typing import Any

from agentgraph.agent import AgentDeps
from agentgraph.engine.signals import Halt
from agentgraph.models import Model
from agentgraph.replay.missing_deps import Absent
from agentgraph.support.functions import name_of
from agentgraph.support.makers import Maker
from agentgraph.testing.scripted import ScriptError


@dataclass(frozen=True)
class OwnDeps:
    """The `deps` that a test has for a graph of `deps_type`. With `may_lack`, it need have none."""

    deps: Any
    deps_type: Any
    may_lack: bool = False

    def for_child(self, graph: Any, deps: Any, is_bound: bool) -> Any:
        """What a child gets in the place of `deps`."""
        template = deps.template if isinstance(deps, Maker) else deps
        if isinstance(template, AgentDeps):
            bound_type = template.bound_type
        else:
            bound_type = graph.deps_type if is_bound else None
        # In a test's own `AgentDeps`, the children are tools that it chose.
        if bound_type in (None, NoneType, Model) or isinstance(self.deps, AgentDeps):
            return deps
        own = self._of_type(bound_type, graph.shape.name)
        return template.with_given(own) if isinstance(template, AgentDeps) else own

    def _of_type(self, cls: Any, child: str) -> Any:
        fits = self.deps_type in (None, NoneType, cls) or cls in type(self.deps).__mro__
        if fits and self.deps is not None:
            return self.deps
        if self.may_lack:
            return Absent(cls)
        raise Halt(
            ScriptError(
                f"The child {child} is bound to deps, which its effects would run on in every "
                f"trial. Have make_deps give a {name_of(cls)}, or pass it deps from the node."
            )
        )

"""The deps of a child in a trial. Trials repeat effects, so they must never reach real deps."""

from types import NoneType
from typing import Any

from agentgraph.agent import AgentDeps
from agentgraph.engine.signals import Halt
from agentgraph.models import Model
from agentgraph.support.functions import name_of
from agentgraph.support.makers import Maker
from agentgraph.testing.scripted import ScriptError


def deps_in_trial(made: Any, made_for: Any, graph: Any, deps: Any, is_bound: bool) -> Any:
    """What the trial `made` for the deps type `made_for`, in the place of any that a child is bound to."""
    template = deps.template if isinstance(deps, Maker) else deps
    if isinstance(template, AgentDeps):
        bound_type = template.bound_type
    else:
        bound_type = graph.deps_type if is_bound else None
    if bound_type in (None, NoneType, Model):
        return deps
    fits = made_for in (None, NoneType, bound_type) or bound_type in type(made).__mro__
    if made is None or not fits:
        raise Halt(
            ScriptError(
                f"The child {graph.shape.name} is bound to deps, which its effects would run on in "
                f"every trial. Have make_deps give a {name_of(bound_type)}, or pass it deps from the node."
            )
        )
    return template.with_given(made) if isinstance(template, AgentDeps) else made

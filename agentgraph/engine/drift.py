"""Whether a stored run can go on under today's code, and what it takes."""

from collections.abc import Iterator
from typing import Any

from agentgraph.engine.forms import form_of
from agentgraph.errors import DriftError, StateError
from agentgraph.graph.paths import behind, describe_guard
from agentgraph.graph.plan import Plan
from agentgraph.graph.shape import GuardShape, Shape
from agentgraph.journal.events import CodeChanged
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Scope, Step
from agentgraph.state.patch import diff
from agentgraph.state.schema import incompatibilities
from agentgraph.state.values import clone

Renamed = dict[str, str | None]


def catch_up(plan: Plan, scope: Scope, run_id: str, deps: Any) -> tuple[Any, CodeChanged | None]:
    """The scope's state under `plan`, and the event that records any difference.

    Raises `DriftError`, having changed nothing, unless going on is provably fine. Deps with a
    method `drift_from(state)` can name changes of their own, such as a missing tool.
    """
    old, new = scope.shape, plan.shape
    state, document, renamed = carry_over(plan, old, scope.state, run_id)
    node = (renamed.get(scope.current.node) or scope.current.node) if scope.current else None
    if node and old != new:
        if node not in plan.nodes:
            raise _drift(run_id, f"it stands at the node {node}, which the graph does not have")
        if bypassed := list(_bypassed_guards(plan, scope, node, renamed)):
            raise _drift(run_id, *bypassed)
    if node and hasattr(type(deps), "drift_from") and (lacks := list(deps.drift_from(state))):
        raise DriftError(f"Run {run_id} cannot go on with these deps: {'; '.join(lacks)}.")
    patch = list(diff(scope.state, document, []))
    if not patch and old == new:
        return state, None
    kept = {before: after for before, after in renamed.items() if after}
    return state, CodeChanged(scope=scope.number, shape=new, node=node, patch=patch, renamed=kept)


def catch_up_all(plan: Plan, record: Record, deps: Any) -> tuple[Any, list[CodeChanged]]:
    """`catch_up` for a run, and for each child under way whose graph its node declares."""
    changes = []

    def descend(plan: Plan, scope: Scope, deps: Any = None) -> Any:
        state, change = catch_up(plan, scope, record.id, deps)
        if change:
            changes.append(change)
        if scope.current:
            node = plan.nodes[change.node if change and change.node else scope.current.node]
            declared = {child.plan.shape.name: child.plan for child in node.options.calls}
            for child in scope.current.children:
                if child.shape.name in declared:
                    descend(declared[child.shape.name], child)
        return state

    return descend(plan, record.top, deps), changes


def _drift(run_id: str, *problems: str) -> DriftError:
    return DriftError(
        f"Run {run_id} cannot go on under this code: {'; '.join(problems)}. "
        "Undo the change, or add a Migration to the graph."
    )


def carry_over(
    plan: Plan, old: Shape, stored: dict[str, Any], run_id: str
) -> tuple[Any, Any, Renamed]:
    """A state that was stored under `old`, as today's model and its JSON, and the renamed nodes.

    Raises `DriftError` if it does not fit.
    """
    new = plan.shape
    if old.version > new.version:
        raise _drift(
            run_id, f"it has had {old.version} migrations, and the graph has {new.version}"
        )
    migrations = plan.migrations[old.version :]
    names: Renamed = {name: name for name in old.nodes}
    for migration in migrations:
        names = {was: now and migration.nodes.get(now, now) for was, now in names.items()}
    problems = [
        f"the node {now} was removed or renamed"
        for now in names.values()
        if now and now not in plan.nodes
    ]
    renamed = {was: now for was, now in names.items() if was != now}
    edits = [migration.state for migration in migrations if migration.state]
    if not edits and old.fields != new.fields:
        problems += incompatibilities(old.fields, new.fields)
    if problems:
        raise _drift(run_id, *problems)
    data = clone(stored) if edits else stored
    try:
        for edit in edits:
            returned = edit(data)
            data = clone(form_of(data if returned is None else returned, "The migrated state")[0])
    except Exception as error:
        raise _drift(run_id, f"a migration raised {type(error).__name__}: {error}") from None
    try:
        codec = plan.drafts.whole
        state, document = codec.settle(codec.decode(data, strict=True if edits else None))
    except StateError as error:
        raise _drift(run_id, str(error)) from None
    dropped = [
        f"field {'.'.join(map(str, change['path']))!r} would be dropped"
        for change in diff(data, document, [])
        if change["op"] == "remove"
    ]
    if dropped:
        raise _drift(run_id, *dropped)
    return state, document, renamed


def name_today(scope: Scope, step: Step, renamed: Renamed) -> str:
    """The name of a step's node after the migrations that the run has had, and then `renamed`."""
    name = scope.renamed.get(step.node, step.node)
    return renamed.get(name) or name


def _bypassed_guards(plan: Plan, scope: Scope, node: str, renamed: Renamed) -> Iterator[str]:
    for guard in plan.shape.guards:
        if node in behind(plan.shape, guard) and not _holds_pass(scope, guard, renamed):
            yield f"it stands at {node}, past {describe_guard(guard)}, and never took that edge"


def _holds_pass(scope: Scope, guard: GuardShape, renamed: Renamed) -> bool:
    """Whether the run took the guarded edge since it last left the protected node."""
    for step in reversed(scope.steps):
        name = name_today(scope, step, renamed)
        if (name, step.edge) == (guard.node, guard.label):
            return True
        if name == guard.protects:
            break
    return False

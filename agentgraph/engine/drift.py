"""Whether a stored run can go on under today's code, and what it takes."""

from collections.abc import Iterator, Sequence
from typing import Any

from agentgraph.engine.digests import form_of
from agentgraph.errors import DriftError, StateError
from agentgraph.graph.checks import behind, describe_guard
from agentgraph.graph.plan import Plan
from agentgraph.graph.shape import GuardShape, Shape
from agentgraph.journal.events import CodeChanged
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Scope
from agentgraph.state.copying import clone
from agentgraph.state.details import Details, surviving, with_details
from agentgraph.state.patch import diff
from agentgraph.state.schema import incompatibilities
from agentgraph.support.makers import ManagedDeps

Renamed = dict[str, str | None]


def catch_up(
    plan: Plan, scope: Scope, run_id: str, deps: Any, known: Any = None
) -> tuple[Any, CodeChanged | None]:
    """The scope's state under `plan`, and the event that records any difference.

    Raises `DriftError`, having changed nothing, unless going on is provably fine. `ManagedDeps`
    can name changes of their own. `known` is the state, if this process has it at hand.
    """
    old, new = scope.shape, plan.shape
    if scope.current and old.name != new.name and not _is_renamed(plan, old):
        raise DriftError(
            f"Run {run_id} cannot go on under this code: it belongs to {old.name}, and this is "
            f"{new.name}. If that was renamed, add Migration(renamed_from={old.name!r})."
        )
    if type(known) is plan.drafts.cls and old == new:
        state, document, renamed = known, scope.state, Renamed()
    else:
        state, document, renamed = carry_over(plan, old, scope.state, run_id, scope.details)
    node = (renamed.get(scope.current.node) or scope.current.node) if scope.current else None
    if node and old != new:
        if node not in plan.nodes:
            raise _drift(run_id, f"it stands at the node {node}, which the graph does not have")
        if bypassed := list(_bypassed_guards(plan, scope, node, renamed)):
            raise _drift(run_id, *bypassed)
    if node and isinstance(deps, ManagedDeps) and (lacks := list(deps.drift_from(state))):
        raise DriftError(f"Run {run_id} cannot go on with these deps: {'; '.join(lacks)}.")
    patch = [] if document is scope.state else list(diff(scope.state, document, []))
    if not patch and old == new:
        return state, None
    kept = {before: after for before, after in renamed.items() if after}
    return state, CodeChanged(scope=scope.number, shape=new, node=node, patch=patch, renamed=kept)


def _unordered(data: Any) -> Any:
    """JSON with its lists sorted, since each process writes a set in another order."""
    if type(data) is dict:
        return {key: _unordered(item) for key, item in data.items()}
    return sorted(map(_unordered, data), key=repr) if type(data) is list else data


def catch_up_all(plan: Plan, record: Record, deps: Any) -> tuple[Any, list[CodeChanged]]:
    """`catch_up` for a run, and for each child under way whose graph its node declares."""
    changes: list[CodeChanged] = []
    known = record.cached.state if record.cached else None
    return _descend(plan, record.top, record.id, deps, changes, known), changes


def _descend(
    plan: Plan, scope: Scope, run_id: str, deps: Any, changes: list[CodeChanged], known: Any = None
) -> Any:
    state, change = catch_up(plan, scope, run_id, deps, known)
    if change:
        changes.append(change)
    if scope.current:
        node = plan.nodes[change.node if change and change.node else scope.current.node]
        declared = {child.plan.shape.name: child.plan for child in node.options.calls}
        for child in scope.current.children:
            if child.shape.name in declared:
                _descend(declared[child.shape.name], child, run_id, None, changes)
    return state


def _drift(run_id: str, *problems: str) -> DriftError:
    return DriftError(
        f"Run {run_id} cannot go on under this code: {'; '.join(problems)}. "
        "Undo the change, or add a Migration to the graph."
    )


def carry_over(
    plan: Plan, old: Shape, stored: dict[str, Any], run_id: str, details: Details | None = None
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
        state, document = codec.round_trip(codec.decode(data, strict=True if edits else None))
    except StateError as error:
        raise _drift(run_id, str(error)) from None
    patch = list(diff(stored, document, []))
    if not patch or (not edits and _unordered(stored) == _unordered(document)):
        return with_details(state, details), stored, renamed
    dropped = [
        f"field {'.'.join(map(str, change['path']))!r} would be dropped"
        for change in (diff(data, document, []) if edits else patch)
        if change["op"] == "remove"
    ]
    if dropped:
        raise _drift(run_id, *dropped)
    return codec.decode(document, surviving(details or {}, stored, document)), document, renamed


def name_today(scope: Scope, node: str, renamed: Renamed) -> str:
    """The name of a step's node after the migrations that the run has had, and then `renamed`."""
    name = scope.renamed.get(node, node)
    return renamed.get(name) or name


def _bypassed_guards(plan: Plan, scope: Scope, node: str, renamed: Renamed) -> Iterator[str]:
    for guard in plan.shape.guards:
        if node in behind(plan.shape, guard) and not _holds_pass(scope, guard, renamed):
            yield f"it stands at {node}, past {describe_guard(guard)}, and never took that edge"


def _holds_pass(scope: Scope, guard: GuardShape, renamed: Renamed) -> bool:
    """Whether the run took the guarded edge since it last left the protected node."""
    for node, label in scope.edges_taken():
        name = name_today(scope, node, renamed)
        if (name, label) == (guard.node, guard.label):
            return True
        if name == guard.protects:
            break
    return False


def _is_renamed(plan: Plan, old: Shape) -> bool:
    """Whether a migration takes runs of that name to this graph."""
    # A graph with no name of its own goes by its state's, so a change of state covers the name.
    is_unnamed = plan.shape.name == plan.drafts.cls.__name__
    return any(
        migration.renamed_from == old.name or (is_unnamed and migration.state)
        for migration in plan.migrations[old.version :]
    )


def earlier_child(
    same_key: Sequence[Scope], plan: Plan, given: Any, state: Any, run_id: str
) -> Scope | None:
    """The child among these that was given this state."""
    for child in reversed(same_key):
        recorded = child.prologues[0][0]["value"]
        shape = child.first_shape or child.shape
        then, _, _ = carry_over(plan, shape, recorded, run_id, child.details_before(0))
        chosen = _chosen(given) & recorded.keys()
        if all(getattr(then, name) == getattr(state, name) for name in chosen):
            return child
    return None


def _chosen(given: Any) -> set[str]:
    """The fields that the caller set or edited. Defaults are left out, since one may be random."""
    if isinstance(given, dict):
        return set(given)
    return given.model_fields_set | {  # type: ignore[no-any-return]
        name
        for name, field in type(given).model_fields.items()
        if clone(value := getattr(given, name)) is not value
        and value != field.get_default(call_default_factory=True, validated_data=vars(given))
    }


def preview(plan: Plan, record: Record, deps: Any = None) -> None:
    """Apply `plan`'s migrations to `record` in memory, and store nothing."""
    for change in catch_up_all(plan, record, deps)[1]:
        record.preview(change)

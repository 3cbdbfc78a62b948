"""How each verb of a graph opens its run: by creating it, or by claiming it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

from agentgraph.api.job import Job
from agentgraph.api.locating import checked_store, locate, remember
from agentgraph.api.run import Run, RunRef, Store, open_store
from agentgraph.engine.answers import answer_events
from agentgraph.engine.drift import carry_over, catch_up_all, name_today
from agentgraph.engine.hooks import NO_HOOKS, Hooks
from agentgraph.engine.session import Session
from agentgraph.errors import ConflictError, DriftError, GraphError
from agentgraph.graph.paths import behind
from agentgraph.graph.plan import Plan
from agentgraph.journal.events import Parent, QuestionAnswered, RunResumed, RunStarted
from agentgraph.journal.failure import Failure
from agentgraph.journal.fold import Inheritance, Record
from agentgraph.journal.steps import Step
from agentgraph.state.patch import Patch, diff, whole

DEFAULT_MAX_STEPS = 10_000


def start(
    plan: Plan,
    given: Any,
    deps: Any,
    store: Store | None,
    max_steps: int,
    after: RunRef | None = None,
    *,
    node: str | None = None,
    error: Failure | None = None,
    run_id: str | None = None,
    hooks: Hooks = NO_HOOKS,
) -> Job:
    """A new run on the state `given`, at the graph's start or at `node`."""
    _check_limit(max_steps)
    state, document = plan.drafts.adopt(given)
    parent_id, store = locate(after, store) if after is not None else (None, checked_store(store))

    async def opening(session: Session) -> Any:
        parent, inherited = None, Inheritance()
        if parent_id is not None:
            if isinstance(after, Run) and after.store is store and _is_as_stored(after.record):
                record = after.record
            else:
                record = await session.load(parent_id)
            parent, inherited = Parent(parent_id, len(record.events), "after"), record.bequest()
        event = RunStarted(
            shape=plan.shape,
            node=node or plan.shape.nodes[0],
            patch=_opening_patch(inherited, document),
            max_steps=max_steps,
            parent=parent,
            error=error,
            details=plan.drafts.whole.details(state) or None,
        )
        await session.create(event, inherited)
        return state

    return _new_run(plan, deps, store, opening, run_id, hooks)


def _is_as_stored(record: Record) -> bool:
    return record.status == "done" and not record.previewed


def _new_run(
    plan: Plan,
    deps: Any,
    store: Store | None,
    opening: Callable[[Session], Awaitable[Any]],
    run_id: str | None = None,
    hooks: Hooks = NO_HOOKS,
) -> Job:
    job = Job(plan, deps, store or open_store(), run_id or hooks.new_id(), opening, hooks)
    if run_id is None:
        remember(job.run_id, job.store)
    return job


def _opening_patch(inherited: Inheritance, document: dict[str, Any]) -> Patch:
    if inherited.state:
        return list(diff(inherited.state, document, []))
    return whole(document)


def _check_limit(max_steps: int) -> None:
    if type(max_steps) is not int or max_steps < 1:
        raise GraphError(f"max_steps must be a positive integer, not {max_steps!r}.")


def resume(
    plan: Plan,
    run: RunRef,
    answers: Mapping[str, Any],
    by: str | None,
    deps: Any,
    store: Store | None,
) -> Job:
    """Go on with a paused run."""
    run_id, store = locate(run, store)

    async def opening(session: Session) -> Any:
        await session.claim()
        if (status := session.record.status) != "paused":
            advice = "" if status == "done" else " Use recover."
            raise ConflictError(f"Run {run_id} is {_describe(status)}, not paused.{advice}")
        return _go_on(plan, deps, session, answer_events(session.record, answers, by), None)

    return Job(plan, deps, store, run_id, opening)


def recover(plan: Plan, run: RunRef, max_steps: int | None, deps: Any, store: Store | None) -> Job:
    """Go on with a run that crashed, failed or was cancelled."""
    run_id, store = locate(run, store)

    async def opening(session: Session) -> Any:
        await claim_to_recover(session, max_steps)
        return _go_on(plan, deps, session, [], max_steps)

    return Job(plan, deps, store, run_id, opening)


async def claim_to_recover(session: Session, max_steps: int | None) -> None:
    """Claim a run, and refuse it or the new limit unless they are fit for `recover`."""
    if max_steps is not None:
        _check_limit(max_steps)
    await session.claim()
    if (status := session.record.status) in ("paused", "done"):
        advice = " Answer its questions with resume." if status == "paused" else ""
        raise ConflictError(
            f"Run {session.run_id} is {status}, so there is nothing to recover.{advice}"
        )


def take_over(plan: Plan, run_id: str, token: int, deps: Any, store: Store, hooks: Hooks) -> Job:
    """Go on with a running run that the caller has claimed, and holds `token` for."""

    async def opening(session: Session) -> Any:
        await session.claim(token)
        return _go_on(plan, deps, session, [], None)

    return Job(plan, deps, store, run_id, opening, hooks)


def _describe(status: str) -> str:
    return "crashed" if status == "running" else status


def _go_on(
    plan: Plan, deps: Any, session: Session, answers: list[QuestionAnswered], max_steps: int | None
) -> Any:
    state, changes = catch_up_all(plan, session.record, deps)
    for change in changes:
        session.add(change)
    for answer in answers:
        session.add(answer)
    session.add(RunResumed(max_steps=max_steps or session.record.max_steps))
    return state


def fork(
    plan: Plan, run: RunRef, at: int, changes: Mapping[str, Any], deps: Any, store: Store | None
) -> Job:
    """A new run that begins where step `at` of another began."""
    parent_id, store = locate(run, store)

    async def opening(session: Session) -> Any:
        parent = await session.load(parent_id)
        step = _fork_point(plan, parent, at)
        record = parent.after(step.events)
        stored, _, _ = carry_over(
            plan, record.top.shape, record.top.state, parent_id, record.top.details
        )
        state, document = plan.drafts.adopt({**dict(stored), **changes})
        inherited = record.bequest()
        event = RunStarted(
            shape=plan.shape,
            node=step.node,
            patch=_opening_patch(inherited, document),
            max_steps=record.max_steps,
            parent=Parent(parent_id, step.events, "fork", step.index),
            error=record.top.arrived_by,
            details=plan.drafts.whole.details(state) or None,
        )
        await session.create(event, inherited)
        return state

    return _new_run(plan, deps, store, opening)


def _fork_point(plan: Plan, record: Record, at: int) -> Step:
    """Step `at`, or the last one before it that is not already past a guard's edge."""
    visits = record.top.visits
    if type(at) is not int or not -len(visits) <= at < len(visits):
        raise GraphError(
            f"Run {record.id} has no step {at!r}. Give a number from 0 to {len(visits) - 1}."
        )
    _, _, renamed = carry_over(plan, record.top.shape, record.top.state, record.id)
    guarded = {node for guard in plan.shape.guards for node in behind(plan.shape, guard)}
    for step in reversed(visits[: visits[at].index + 1]):
        name = name_today(record.top, step, renamed)
        if name in plan.nodes and name not in guarded:
            return replace(step, node=name)
    raise DriftError(
        f"Run {record.id} has no step before its guards to fork from. Start a new run."
    )
